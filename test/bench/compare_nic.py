#!/usr/bin/env python3
"""Measures what one core of nvmf_tgt serves when, as with a NIC, others move its bytes.

Over loopback the sender does the receiver's work and every send is copied, so compare.py cannot see zero-copy.
Here a veth pair at MTU 1500 joins two private network namespaces. The target's receive work runs on core 0 with
the target. The host's, with the copy that stands for the NIC's DMA, runs on core 1 with the load. A brake
leaves the target about a sixth of its core, so that it is always the bottleneck. The figure is IOPS divided by
that share. The threads that serve a file disk may use either core.

It is a model: it has no driver and no DMA, and queues are always full. Trust only its ratios. They move by a
fifth between runs, and more while the machine is slow, so take the median of three runs.

The kernel reports these sends as copied, so nvlane runs with zerocopy_force, and otherwise with its defaults.
The peer counts with the best of peer-{posix,uring}-{copy,zerocopy}; it needs 3,700 hugepages of 2 MiB. The floor
counts with the best of floor-{copy,pin,registered}. Run it as root, on an idle machine with Linux 6.15 or
later. The exit status is 1 when a row misses its bar.
"""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_interface
from pathlib import Path

import contest
from harness.veth import TARGET_ADDRESS, Veth, run

HEATS = 3
RIVALS = [f"floor-{way}" for way in ("copy", "pin", "registered")]
RIVALS += [f"peer-{sockets}-{way}" for sockets in ("posix", "uring") for way in ("copy", "zerocopy")]


@dataclass(frozen=True)
class Row(contest.Row):
    brake: tuple = (5000, 700)  # how long it spins and sleeps, in microseconds


ROWS = {
    "read-4k": Row("null", "-c64 -q32", {"peer": 2.6, "floor": 0.85}),
    "ram-read-4k": Row("malloc", "-c64 -q32", {"peer": 2.6, "floor": 0.85}),
    "ram-read-128k": Row("malloc", "-c16 -q8 -s131072", {"peer": 2.0, "floor": 0.85}, brake=(8000, 500)),
    "ram-mixed-4k": Row("malloc", "-c64 -q32 -r70", {"peer": 2.0, "floor": 0.85}),
    "ram-write-4k": Row("malloc", "-c64 -q32 -r0", {"peer": 1.3, "floor": 0.85}),
    "shallow-4k": Row("malloc", "-c120 -q4", {"peer": 1.9, "floor": 0.85}, brake=(4000, 500)),
    "file-read-4k": Row("file", "-c64 -q32", {"peer": None}),
}


def napi_threads():
    found = set()
    for path in Path("/proc").glob("[0-9]*/comm"):
        with suppress(OSError):
            if path.read_text().startswith("napi/nvl-target"):
                found.add(int(path.parent.name))
    return found


def tune(side, link, setting, value):
    run(
        *side,
        "ip",
        "route",
        "change",
        str(ip_interface(f"{TARGET_ADDRESS}/24").network),
        "dev",
        link,
        "congctl",
        "cubic",
    )
    # Only a sysfs that is mounted within a network namespace shows that namespace's links.
    script = f"mount -t sysfs none /sys; echo {value} >/sys/class/net/{link}/{setting}"
    run(*side, "unshare", "--mount", "sh", "-ec", script)


def divide_work(veth, is_real_time):
    """Gives the target's receive work to a thread on core 0, just below the brake, and the host's to core 1."""
    earlier = napi_threads()
    tune([], "nvl-target", "threaded", 1)
    tune(veth.on_host, "nvl-host", "queues/rx-0/rps_cpus", 2)
    for thread in napi_threads() - earlier or sys.exit(
        "cannot find the kernel's NAPI thread of the veth pair"
    ):
        os.sched_setaffinity(thread, {0})
        if is_real_time:
            os.sched_setscheduler(thread, os.SCHED_FIFO, os.sched_param(1))


def start_rival(stack, rig, disk, name):
    group, *sockets, way = name.split("-")
    if group == "floor":
        return contest.start_floor(stack, rig, disk, way)
    return contest.start_peer(stack, rig, disk, *sockets, enable_zerocopy_send_server=way == "zerocopy")


def start_all(stack, rig, row):
    names = [name for name in RIVALS if contest.takes_part(name, row, rig.options)]
    contest.require_hugepages(names, 900)
    ours = contest.start_ours(stack, rig, row.disk, zerocopy_force=True)
    return {"ours": ours} | {name: start_rival(stack, rig, row.disk, name) for name in names}


def run_row(stack, rig, row):
    contestants = start_all(stack, rig, row)
    # A container may not grant real-time priority, and a smoke run can do without.
    priority = [] if rig.options.smoke else ["chrt", "--fifo", "2"]

    def measure(name):
        """IOPS on a whole core, or 0 if the peer or the floor failed."""
        with contestants[name].turn(0.03), contest.running("brake", *row.brake, prefix=priority) as brake:
            result = contestants[name].load(f"-k {brake.pid} {row.flags}")
            brake.terminate()
            share = float(brake.stdout.read())
        if result:
            return round(result["iops"] / share)
        if name == "ours":
            sys.exit("nvlane failed")
        print(f"note: {name} failed")
        return 0

    # Heats choose the best variant of each group that has several, and only that one goes on.
    groups = [contest.group_of(name) for name in contestants]
    rivals = [name for name in contestants if groups.count(contest.group_of(name)) > 1]
    heats = contest.race(rivals, min(HEATS, rig.options.rounds), measure)
    winners = {contest.best_of(group, heats) for group in groups}
    finalists = [name for name in contestants if name in winners or name not in rivals]
    return contest.judge(row, contest.race(finalists, rig.options.rounds, measure), rig.options)


def main():
    options = contest.prepare(contest.make_parser(__doc__, ROWS, RIVALS, rounds=15, seconds=0.25), ROWS)
    with Veth(queues=1) as veth:
        divide_work(veth, is_real_time=not options.smoke)
        rig = contest.Rig(options, TARGET_ADDRESS, contest.disk_size(options, 1020), veth.on_host)
        return contest.run_rows(rig, ROWS, run_row)


sys.exit(main())
