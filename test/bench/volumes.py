#!/usr/bin/env python3
"""Measures volumes beside the bare disk and beside SPDK's volumes, over loopback.

Run it as root on an idle machine; it works like compare.py. The peer needs 2,000 hugepages of 2 MiB. Files are
made in --directory, which must take direct I/O and a sparse file of 2 TiB. Clusters have the default of 4 MiB.

  read, write   4 KiB at random, to a volume that has been written in full
  chain         the same reads after 64 snapshots, with a few writes after each; `flat` has no snapshot
  deep          the same on a small volume, with a write to every cluster after each snapshot
  first         as many 4 KiB random writes as the volume has clusters, after a snapshot
  thin          the same on an empty thin volume, one at a time
  open          from creating the disk until its 1,000 volumes with 100,000 clusters are there, after kill -9
  memory        what the daemon grows by for each TiB of thick volumes
"""

import itertools
import random
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import contest
import sides
from contest import BLOCK_SIZE, Row
from harness.util import MIB
from sides import READS, WRITES, names_of, race_loads, sparse_file, write_blocks

CLUSTER, TIB = 4 * MIB, 1 << 40

ROWS = {}
for kind in ("ram", "file"):
    ROWS |= {
        f"{kind}-read": Row(kind, READS, {"bare": 0.95, "peer": None}),
        f"{kind}-write": Row(kind, WRITES, {"bare": 0.95, "peer": None}),
        f"{kind}-chain": Row(kind, READS, {"flat": 0.9, "peer": None}),
        f"{kind}-deep": Row(kind, READS, {"flat": 0.9, "peer": None}),
        f"{kind}-first": Row(kind, WRITES, {"peer": 10}),
        f"{kind}-thin": Row(kind, "-c1 -q1 -r0", {"peer": None}, "mean_us"),
    }
ROWS["file-open"] = Row("file", "", {"peer": 10}, "open_us")
ROWS["file-memory"] = Row("file", "", {}, "mib_per_tib")


class Side(sides.Side):
    def lvol(self, verb, **params):
        return self.target.rpc(f"bdev_lvol_{verb}", **params)

    def store(self, disk):
        self.lvol("create_lvstore", bdev_name=disk, lvs_name="pool", clear_method="none")

    def volume(self, name, size, thin=True):
        return self.lvol(
            "create", lvs_name="pool", lvol_name=name, size_in_mib=size // MIB, thin_provision=thin
        )


def measure_overwrites(stack, rig, row):
    contestants = {}
    for name in names_of(rig, row):
        side = Side(stack, rig, name == "peer")
        side.store(side.disk(row.disk, rig.disk_size + 32 * MIB))
        exports = {name: side.filled(side.volume("v", rig.disk_size))}
        if name == "ours":
            exports["bare"] = side.filled(side.disk(row.disk, rig.disk_size))
        contestants |= {label: side.contestant(subsystem) for label, subsystem in exports.items()}
    return race_loads(rig, row, contestants)


def measure_chain(stack, rig, row, size, writes):
    """After each snapshot, `writes` different clusters get a write."""
    contestants, depth = {}, 4 if rig.options.smoke else 64
    for name in names_of(rig, row):
        side, chooser = Side(stack, rig, name == "peer"), random.Random(1)
        side.store(side.disk(row.disk, 2 * size + depth * writes * CLUSTER + 64 * MIB))
        exports = {name: side.filled(side.volume("v", size))}
        with side.target.own_hosts():
            queue = exports[name].connect().io_queue()
            for number in range(depth):
                side.lvol("snapshot", lvol_name="pool/v", snapshot_name=f"s{number}")
                starts = chooser.sample(range(0, size, CLUSTER), writes)
                write_blocks(queue, [start + chooser.randrange(0, CLUSTER, BLOCK_SIZE) for start in starts])
        if name == "ours":
            exports["flat"] = side.filled(side.volume("flat", size))
        contestants |= {label: side.contestant(subsystem) for label, subsystem in exports.items()}
    return race_loads(rig, row, contestants)


def measure_first_writes(stack, rig, row, has_snapshot):
    """Each turn has a new clone of a full snapshot, which is what a volume is after its snapshot."""
    prepared = {}
    for name in names_of(rig, row):
        side = Side(stack, rig, name == "peer")
        side.store(side.disk(row.disk, 2 * rig.disk_size + 64 * MIB))
        subsystem = side.filled(side.volume("v", rig.disk_size))
        if has_snapshot:
            side.lvol("snapshot", lvol_name="pool/v", snapshot_name="s")
        prepared[name] = side, subsystem, side.contestant(subsystem)

    def measure(name):
        side, subsystem, contestant = prepared[name]
        with contestant.turn(0.02):
            subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
            side.lvol("delete", name="pool/v")
            if has_snapshot:
                side.lvol("clone", snapshot_name="pool/s", clone_name="v")
            else:
                side.volume("v", rig.disk_size)
            subsystem.add_namespace("pool/v", nsid=1)
            result = contestant.load(f"{row.flags} -N{rig.disk_size // CLUSTER}")
            return (result or sys.exit(f"{name} failed"))[row.figure]

    return contest.race(prepared, min(rig.options.rounds, 7), measure)


def make_crashed_store(stack, rig, is_peer, volumes, clusters):
    kept = Path(rig.options.directory, f"crashed-{volumes}-{'peer' if is_peer else 'ours'}")
    if rig.options.keep and kept.exists():
        return kept
    path = sparse_file(stack, rig, (volumes * clusters * 21 // 20 + 16) * CLUSTER)
    with ExitStack() as inner:
        side = Side(inner, rig, is_peer)
        side.store(side.target.aio(path, BLOCK_SIZE))
        subsystem = side.target.export()
        queue = subsystem.connect().io_queue()
        for number in range(volumes):
            # Writing would add nothing to SPDK's metadata. It gives each of nvlane's clusters a bitmap.
            volume = side.volume(f"v{number}", clusters * CLUSTER, thin=not is_peer)
            if not is_peer:
                subsystem.add_namespace(volume, nsid=1)
                write_blocks(queue, range(0, clusters * CLUSTER, CLUSTER))
                subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    return path.rename(kept) if rig.options.keep else path


def measure_opening(stack, rig, row):
    volumes, clusters = (10, 10) if rig.options.smoke else (1000, 100)
    paths = {
        name: make_crashed_store(stack, rig, name == "peer", volumes, clusters) for name in names_of(rig, row)
    }

    def measure(name):
        with ExitStack() as inner:
            side, began = Side(inner, rig, name == "peer"), time.monotonic()
            side.target.aio(paths[name], BLOCK_SIZE)
            side.target.rpc("bdev_wait_for_examine")
            side.target.rpc("bdev_get_bdevs", name=f"pool/v{volumes - 1}")
            elapsed = time.monotonic() - began
            if (
                sum(volume["num_allocated_clusters"] for volume in side.lvol("get_lvols"))
                != volumes * clusters
            ):
                sys.exit(f"{name} has lost clusters")
            return round(elapsed * 1e6)

    return contest.race(paths, min(rig.options.rounds, 3), measure)


def measure_memory(stack, rig):
    side, sizes, step = Side(stack, rig, False), [], TIB // (1024 if rig.options.smoke else 2)
    side.store(side.disk("file", 4 * step))
    for number in range(4):
        sizes.append(int(side.target.proc("status").read_text().split("RssAnon:")[1].split()[0]) / 1024)
        side.volume(f"v{number}", step, thin=number == 3)
    return [(after - before) * TIB / step for before, after in itertools.pairwise(sizes)]


def run_row(stack, rig, row):
    what = next(name for name, other in ROWS.items() if other is row).partition("-")[2]
    if what == "memory":
        steps = measure_memory(stack, rig)
        return [
            f"ours {statistics.median(steps):.1f}",
            "by step " + "/".join(f"{n:.1f}" for n in steps),
        ], True
    if what == "open":
        figures = measure_opening(stack, rig, row)
    elif what in ("first", "thin"):
        figures = measure_first_writes(stack, rig, row, what == "first")
    elif what == "chain":
        figures = measure_chain(stack, rig, row, rig.disk_size, 2)
    elif what == "deep":
        figures = measure_chain(stack, rig, row, 4 * CLUSTER, 4)
    else:
        figures = measure_overwrites(stack, rig, row)
    return contest.judge(row, figures, rig.options)


def main():
    parser = contest.make_parser(__doc__, ROWS, ("peer",), rounds=21, seconds=0.1)
    parser.add_argument("--directory", default="/var/tmp", help="for the files; /var/tmp if left out")
    parser.add_argument(
        "--keep", action="store_true", help="keep the stores of `open`, which are slow to make"
    )
    options = contest.prepare(parser, ROWS)
    return contest.run_rows(sides.use_loopback(options, 512), ROWS, run_row)


sys.exit(main())
