#!/usr/bin/env python3
"""Measures arrays of two disks beside SPDK's, over loopback.

Run it as root on an idle machine; it works like compare.py. The peer needs 1,000 hugepages of 2 MiB. Files are
made in --directory, which must take direct I/O. Mirrors have superblocks, so nvlane's write their bitmaps.

  read, write   4 KiB at random; `file` is a mirror of files, and SPDK's has no bitmap
  cold          the first write to a region, which sets its bit, beside a later one (`warm`), one at a time
  return        until a member that has missed 1% of the regions is current; `full` rebuilds a new member
"""

import os
import sys
import tempfile
import time

import contest
from contest import BLOCK_SIZE, Row
from harness import nvme
from harness.util import MIB, wait_until
from sides import READS, WRITES, Side, names_of, race_loads, use_loopback, write_blocks

NAME = "Array"

ROWS = {
    f"{level}-{what}": Row("ram", flags, {"peer": 1.2})
    for level in ("raid0", "concat", "raid1")
    for what, flags in (("read", READS), ("write", WRITES))
}
ROWS["file-write"] = Row("file", WRITES, {"peer": None})
ROWS["file-cold"] = Row("file", "", {"warm": None}, "write_us")
ROWS |= {f"{kind}-return": Row(kind, "", {"full": 20}, "current_us") for kind in ("ram", "file")}


def describe(side):
    return side.target.rpc("bdev_raid_get_bdevs", category="all")[0]


def wait_for_members(side):
    def are_equal():
        array = describe(side)
        return "process" not in array and not array.get("degraded")

    wait_until(are_equal, "the members are equal", interval=0.0002)


def create(side, level, members):
    layout = {"superblock": True} if level == "raid1" else {"strip_size_kb": 64}
    side.target.rpc("bdev_raid_create", name=NAME, raid_level=level, base_bdevs=members, **layout)
    wait_for_members(side)


def make_array(side, kind, level, member_size):
    members = [side.disk(kind, member_size) for _ in range(2)]
    create(side, level, members)
    return members


def clean_bitmap(side, subsystem, members):
    """Closing the mirror does that at once."""
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    side.target.rpc("bdev_raid_delete", name=NAME)
    create(side, "raid1", members)
    subsystem.add_namespace(NAME, nsid=1)
    wait_until(lambda: not describe(side)["dirty_regions"], "the bitmap is clean")


def measure_load(stack, rig, row, level):
    contestants = {}
    for name in names_of(rig, row):
        side = Side(stack, rig, name == "peer")
        make_array(side, row.disk, level, rig.disk_size // (1 if level == "raid1" else 2))
        contestants[name] = side.contestant(side.filled(NAME))
    return race_loads(rig, row, contestants)


def filled_mirror(stack, rig, row):
    """Gives the side, the subsystem, the members, an I/O queue and the offsets of the regions."""
    side = Side(stack, rig, False)
    members = make_array(side, row.disk, "raid1", 2 * rig.disk_size)
    subsystem = side.filled(NAME)
    queue = subsystem.connect().io_queue()
    size = side.target.rpc("bdev_get_bdevs", name=NAME)[0]["num_blocks"] * BLOCK_SIZE
    return side, subsystem, members, queue, range(0, size, describe(side)["region_size"])


def measure_cold_writes(stack, rig, row):
    side, subsystem, members, queue, regions = filled_mirror(stack, rig, row)

    def time_write(offset):
        command = nvme.write(offset // BLOCK_SIZE, bytes(BLOCK_SIZE), block_size=BLOCK_SIZE)
        began = time.perf_counter()
        if queue.status(command):
            sys.exit("a write failed")
        return round((time.perf_counter() - began) * 1e6)

    clean_bitmap(side, subsystem, members)
    cold, warm = zip(*((time_write(at), time_write(at + MIB // 2)) for at in regions[:-1]), strict=True)
    return {"ours": cold, "warm": warm}


def measure_return(stack, rig, row):
    side, subsystem, members, queue, regions = filled_mirror(stack, rig, row)
    missed = regions[::100]

    def measure(name):
        clean_bitmap(side, subsystem, members)
        side.target.rpc("bdev_raid_remove_base_bdev", name=members[1])
        write_blocks(queue, missed)
        if name == "full":
            side.target.rpc(f"bdev_{'malloc' if row.disk == 'ram' else 'aio'}_delete", name=members[1])
            members[1] = side.disk(row.disk, 2 * rig.disk_size)
        began = time.perf_counter()
        side.target.rpc("bdev_raid_add_base_bdev", raid_bdev=NAME, base_bdev=members[1])
        wait_for_members(side)
        return round((time.perf_counter() - began) * 1e6)

    return contest.race(("ours", "full"), min(rig.options.rounds, 5), measure)


def run_row(stack, rig, row):
    subject, _, what = next(name for name, other in ROWS.items() if other is row).partition("-")
    if what == "return":
        figures = measure_return(stack, rig, row)
    elif what == "cold":
        figures = measure_cold_writes(stack, rig, row)
    else:
        figures = measure_load(stack, rig, row, "raid1" if subject == "file" else subject)
    return contest.judge(row, figures, rig.options)


def main():
    parser = contest.make_parser(__doc__, ROWS, ("peer",), rounds=21, seconds=0.1)
    parser.add_argument("--directory", default="/var/tmp", help="for the files; /var/tmp if left out")
    options = contest.prepare(parser, ROWS)
    with tempfile.TemporaryDirectory(dir=options.directory) as os.environ["STATE_DIRECTORY"]:  # side files
        return contest.run_rows(use_loopback(options, 512), ROWS, run_row)


sys.exit(main())
