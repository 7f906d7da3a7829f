#!/usr/bin/env python3
"""What TLS costs: nvme_perf against one target's plain and secure listeners, in turns. It needs two cores.

The target runs on core 0 and serves a RAM disk; nvme_perf runs on core 1.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import tls
from harness.host import HOST_NQN
from harness.target import BINARY, Target
from harness.util import MIB, PATIENCE

WORKLOADS = {
    "4 KiB reads, depth 128": "-o 4k -q 128 -w randread",
    "4 KiB writes, depth 128": "-o 4k -q 128 -w randwrite",
    "4 KiB reads, depth 1": "-o 4k -q 1 -w randread",
    "128 KiB reads, depth 32": "-o 128k -q 32 -w randread",
    "128 KiB writes, depth 32": "-o 128k -q 32 -w randwrite",
}


def measure(subsystem, flags):
    """IOPS, and microseconds of the target's CPU time for each I/O."""
    target = subsystem.target

    def served():
        (row,) = target.rpc("bdev_get_iostat", name=subsystem.bdevs[0])["bdevs"]
        return row["num_read_ops"] + row["num_write_ops"]

    place = "trtype:TCP traddr:{} trsvcid:{} ".format(*subsystem.address)
    argv = [BINARY.with_name("nvme_perf"), "--no-huge", "-c", "2", "--json", *flags.split()]
    argv += ["-r", f"{place} subnqn:{subsystem.nqn} hostnqn:{HOST_NQN}"]
    count, seconds = served(), target.cpu_seconds()
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)
    if done.returncode:
        sys.exit(f"nvme_perf failed:\n{done.stderr}")
    spent = target.cpu_seconds() - seconds
    return json.loads(done.stdout)["iops"], spent * 1e6 / (served() - count)


def compare(sides, flags, rounds):
    results = [[], []]
    for _ in range(rounds):
        for side in random.sample(range(2), 2):
            results[side].append(measure(sides[side][0], f"{flags} {sides[side][1]}"))
    ratios = [secure[0] / plain[0] for plain, secure in zip(*results, strict=True)]
    iops, cpu = ([statistics.median(row[column] for row in side) for side in results] for column in (0, 1))
    return (
        f"IOPS {iops[0]:,.0f} plain, {iops[1]:,.0f} TLS, "
        f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"target CPU for each I/O {cpu[0]:.1f} us plain, {cpu[1]:.1f} us TLS"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=7, metavar="1..99")
    parser.add_argument("--seconds", type=float, default=0.5, help="of one run")
    arguments = parser.parse_args()
    psk = tls.Psk(os.urandom(32))
    with Target("-m", "1", reactors=None) as target:
        plain = target.export(target.malloc(64 * MIB, 4096))
        secure = tls.export(target, psk, target.malloc(64 * MIB, 4096))
        sides = [(plain, ""), (secure, f"--psk-path {psk.write(target.directory / 'key')}")]
        for name, flags in WORKLOADS.items():
            line = compare(sides, f"{flags} -t {arguments.seconds} --force", arguments.rounds)
            print(f"{name}: {line}", flush=True)


main()
