#!/usr/bin/env python3
"""Makes the same calls about arrays on nvlane and on SPDK's nvmf_tgt, and compares the answers. It then has nvlane
take over arrays that SPDK has written, as docs/moving.md describes. It needs SPDK's daemon, so CI does not run it.
"""

import argparse
import os
import random
import shlex
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness.arrays import Array, member_files, open_files
from harness.host import Queue
from harness.rpc import RpcError
from harness.target import Target
from harness.util import MIB, wait_until
from harness.volumes import Window

UUID = "01234567-89ab-4def-8123-456789abcde"
SIZES = {"a": 4 * MIB, "b": 5 * MIB + 512, "c": 6 * MIB}


def create(level, members="ab", **params):
    strip = {} if "1" in level else {"strip_size_kb": 64}
    return "create", {"name": "r", "raid_level": level, "base_bdevs": list(members)} | strip | params


DELETE = ("delete", {"name": "r", "clear_sb": True})
CALLS = [
    *(
        call
        for level in ("raid0", "concat", "1")
        for superblock in (False, True)
        for call in (create(level, superblock=superblock, uuid=UUID + "f"), create(level), DELETE)
    ),
    DELETE,
    create("raid1", "a"),
    create("raid1", strip_size_kb=64),
    create("raid0", strip_size_kb=3),
    create("raid0", ["a", ""]),
    create("raid1", uuid=UUID + "f"),
    ("add_base_bdev", {"raid_bdev": "r", "base_bdev": "c"}),
    ("add_base_bdev", {"raid_bdev": "x", "base_bdev": "c"}),
    ("remove_base_bdev", {"name": "c"}),
    ("remove_base_bdev", {"name": "b"}),
    ("add_base_bdev", {"raid_bdev": "r", "base_bdev": "c"}),
    DELETE,
    create("raid0", "xy", uuid=UUID + "f"),
    DELETE,
]


def differences(ours, theirs, path=""):
    """Our results may have more keys."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return [line for key in theirs for line in differences(ours.get(key), theirs[key], f"{path}.{key}")]
    if isinstance(theirs, list) and isinstance(ours, list) and len(ours) == len(theirs):
        return [line for i, its in enumerate(theirs) for line in differences(ours[i], its, f"{path}[{i}]")]
    return [] if ours == theirs else [f"{path} is {ours!r}, and {theirs!r} in SPDK"]


def outcome(target, verb, params):
    try:
        answer = target.rpc(f"bdev_raid_{verb}", **params)
    except RpcError as error:
        answer = error.code

    def arrays():
        return target.rpc("bdev_raid_get_bdevs", category="all")

    wait_until(lambda: not any("process" in row for row in arrays()), "no rebuild runs")
    keys = ("name", "product_name", "num_blocks", "block_size", "claimed", "driver_specific")
    disks = {row["name"]: {key: row[key] for key in keys} for row in target.rpc("bdev_get_bdevs")}
    return {"answer": answer, "arrays": arrays(), "disks": disks}


def compare_calls(ours, theirs):
    for target in (ours, theirs):
        for number, (name, size) in enumerate(SIZES.items()):
            target.malloc(size, name=name, uuid=f"{UUID}{number}")
    return [
        f"{verb} {params}: {line}"
        for verb, params in CALLS
        for line in differences(outcome(ours, verb, params), outcome(theirs, verb, params))
    ]


def move_arrays(ours, theirs, folder):
    windows = Window(ours), Window(theirs)
    for level, superblock in (("raid0", False), ("concat", False), ("raid1", False), ("raid1", True)):
        files = member_files(folder, f"{level}{superblock}0", f"{level}{superblock}1")
        data = random.randbytes((3 if level == "raid1" else 8) * MIB)
        old = Array(theirs, open_files(theirs, files), level, superblock=superblock)
        windows[1].write(old.name, 0, data)
        old.delete()
        open_files(ours, files)
        if superblock:
            error = Array(ours).error("create", **create(level, files, superblock=True)[1])
            assert "only SPDK can read" in error.message, error.message
            continue
        new = Array(ours, files, level, force=True)
        assert windows[0].read(new.name, len(data)) == data, level
        new.delete()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="SPDK's nvmf_tgt")
    parser.add_argument("--flags", default="-u --disable-cpumask-locks --no-huge -s 512")
    args = parser.parse_args()
    Queue._check_queue_fields = lambda *_: None  # SPDK leaves the queue's ID out of its responses
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STATE_DIRECTORY"] = folder
        spdk = Target(
            *shlex.split(args.flags), reactors=None, binary=args.peer, transport={"c2h_success": False}
        )
        with Target() as ours, spdk as theirs:
            found = compare_calls(ours, theirs)
            print(*found, f"{len(CALLS)} calls, {len(found)} differences", sep="\n")
            move_arrays(ours, theirs, Path(folder))
            ours.close_hosts()
            theirs.close_hosts()
    print("three arrays have been taken over from SPDK, and its superblock is refused")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
