#!/usr/bin/env python3
"""4 KiB I/O through one gateway beside fio's rbd engine, in turns, on one image of a Ceph that it starts.

The gateway's reactor runs on core 0. Its host is nvme_perf on core 1, which spins, so it has the lowest priority.
Run it as: NVL_PRIVATE_NETWORK=1 test/guest/vm-net test/bench/ceph.py
"""

import argparse
import json
import random
import resource
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

from harness.ceph import Ceph
from harness.install import output_of
from harness.target import BINARY, Target

WORKLOADS = [("randread", 32), ("randwrite", 32), ("randread", 1), ("randwrite", 1)]


def json_of(argv, env=None):
    output = output_of(*argv, env=env)
    return json.loads(output[output.index("{") :])


def children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def fio(ceph, image, *options):
    """Its IOPS, how many I/Os it did, and its CPU seconds. Like the gateway, it has no cache."""
    argv = ["fio", "--name=job", "--output-format=json", "--ioengine=rbd", f"--pool={ceph.pool}"]
    argv += [f"--rbdname={image}", "--norandommap", *options]
    before = children_cpu_seconds()
    (job,) = json_of(argv, ceph.environment | {"CEPH_ARGS": "--rbd-cache=false"})["jobs"]
    sides = job["read"], job["write"]
    return (
        sum(side["iops"] for side in sides),
        sum(side["total_ios"] for side in sides),
        children_cpu_seconds() - before,
    )


def direct(ceph, image, pattern, depth, seconds):
    """IOPS, and microseconds of CPU for each I/O, less what fio takes to start and stop."""
    job = [f"--rw={pattern}", f"--iodepth={depth}", "--bs=4k"]
    _, _, fixed = fio(ceph, image, *job, "--number_ios=1")
    iops, count, spent = fio(ceph, image, *job, "--time_based", f"--runtime={round(seconds * 1000)}ms")
    return iops, (spent - fixed) * 1e6 / count


def through(subsystem, pattern, depth, seconds):
    """IOPS, and microseconds of CPU for each I/O: the whole gateway's, and its reactor's."""
    target = subsystem.target

    def counters():
        ios = sum(
            row["num_read_ops"] + row["num_write_ops"] for row in target.rpc("bdev_get_iostat")["bdevs"]
        )
        (reactor,) = target.rpc("framework_get_reactors")["reactors"]
        on_cpu = int(target.proc(f"task/{reactor['tid']}/schedstat").read_text().split()[0])
        return ios, target.cpu_seconds() * 1e9, on_cpu

    place = "trtype:TCP traddr:{} trsvcid:{} subnqn:{}".format(*subsystem.address, subsystem.nqn)
    argv = ["chrt", "--idle", "0", BINARY.with_name("nvme_perf"), "--no-huge", "-c", "2", "--json", "--force"]
    argv += ["-r", place, "-o", "4k", "-w", pattern, "-q", str(depth), "-t", str(seconds)]
    before = counters()
    iops = json_of(argv)["iops"]
    count, *times = (end - start for start, end in zip(before, counters(), strict=True))
    return iops, *(time / 1e3 / count for time in times)


def compare(sides, rounds):
    results = [[], []]
    for _ in range(rounds):
        for side in random.sample(range(2), 2):
            results[side].append(sides[side]())
    ratios = [gateway[0] / own[0] for own, gateway in zip(*results, strict=True)]
    (own_iops, own_cpu), (iops, cpu, reactor) = (
        map(statistics.median, zip(*side, strict=True)) for side in results
    )
    return (
        f"IOPS {own_iops:,.0f} fio, {iops:,.0f} gateway, "
        f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"CPU for each I/O {own_cpu:.0f} us fio, {cpu:.0f} us gateway, "
        f"of which its reactor {reactor:.0f} us"
    )


def compare_paths(ceph, arguments):
    """Writes through two gateways at once, beside the same two hosts on one gateway."""

    def iops_of(subsystems, depth):
        with ThreadPoolExecutor(2) as pool:
            runs = pool.map(lambda each: through(each, "randwrite", depth, arguments.seconds), subsystems)
            return sum(iops for iops, *_ in runs)

    with Target("-m", "1", reactors=None) as one, Target("-m", "1", reactors=None) as two:
        for target in one, two:
            ceph.register(target, config_param=dict(arguments.set))
        for kind, options in ("without", ["--image-feature", "layering"]), ("with", []):
            image = ceph.image(128, *options)
            fio(ceph, image, "--rw=write", "--bs=1m", "--iodepth=4")
            first, second = (target.export(ceph.disk(target, image, 4096)) for target in (one, two))
            for depth in 32, 1:
                sides = [first, first], [first, second]
                rounds = [[iops_of(side, depth) for side in sides] for _ in range(arguments.rounds)]
                alone, both = map(statistics.median, zip(*rounds, strict=True))
                print(
                    f"two hosts, {kind} exclusive-lock, depth {depth} each: "
                    f"IOPS {alone:,.0f} on one gateway, {both:,.0f} on two",
                    flush=True,
                )


def compare_with_fio(ceph, arguments):
    with Target("-m", "1", reactors=None) as target:
        image = ceph.image(128, "--image-feature", "layering")
        fio(ceph, image, "--rw=write", "--bs=1m", "--iodepth=4")
        ceph.register(target, config_param=dict(arguments.set))
        subsystem = target.export(ceph.disk(target, image, 4096))
        for pattern, depth in WORKLOADS:
            job = pattern, depth, arguments.seconds
            sides = [partial(direct, ceph, image, *job), partial(through, subsystem, *job)]
            print(f"{pattern}, depth {depth}: {compare(sides, arguments.rounds)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="1..99")
    parser.add_argument("--seconds", type=float, default=3, help="of one run")
    parser.add_argument(
        "--set",
        nargs=2,
        action="append",
        default=[],
        metavar=("OPTION", "VALUE"),
        help="of the gateway's Ceph client",
    )
    parser.add_argument("--two-gateways", action="store_true", help="compare writes through one and two")
    arguments = parser.parse_args()
    with Ceph() as ceph:
        (compare_paths if arguments.two_gateways else compare_with_fio)(ceph, arguments)


main()
