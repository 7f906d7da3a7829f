#!/usr/bin/env python3
"""Makes the same random calls and writes on the volumes of nvlane and of SPDK's nvmf_tgt, and compares the answers,
the listings and the data. It then moves a volume from SPDK to nvlane, as docs/moving.md describes.

It avoids only what that page lists as a difference. It needs SPDK's daemon, so CI does not run it.
"""

import argparse
import os
import random
import shlex
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness import nvme
from harness.host import CommandFailed, Queue
from harness.remote import attach
from harness.rpc import RpcError
from harness.storage import sparse_file
from harness.target import Target
from harness.util import MIB, wait_until
from harness.volumes import Window, read, write

CLUSTER = MIB // 4
NAMES = [f"v{number}" for number in range(8)]
DISK_SIZE = 2 * MIB
PARENT, DESTINATION = "parent", "destination"
NO_SHORTCUT = {"c2h_success": False}  # the harness's host insists on a response to each read


class Side:
    """One target, with the store "pool", a disk for external clones, and one for shallow copies."""

    def __init__(self, target):
        self.target, self.window = target, Window(target)

    def set_up(self, parent_data):
        self.target.malloc(48 * MIB, name="base")
        self.target.malloc(DISK_SIZE, name=PARENT)
        self.target.malloc(4 * MIB, name=DESTINATION)
        self.window.write(PARENT, 0, parent_data)
        self.target.rpc("bdev_lvol_create_lvstore", bdev_name="base", lvs_name="pool", cluster_sz=CLUSTER)

    def tear_down(self):
        self.target.rpc("bdev_lvol_delete_lvstore", lvs_name="pool")
        for name in ("base", PARENT, DESTINATION):
            self.target.rpc("bdev_malloc_delete", name=name)

    def call(self, verb, params):
        """The answer, without what is random. An error is its code and its text."""
        try:
            result = self.target.rpc(f"bdev_lvol_{verb}", **params)
        except RpcError as error:
            return error.code, error.message
        return "a UUID" if isinstance(result, str) else result

    def shallow_copy(self, name):
        job = self.call("start_shallow_copy", self.copy_params(name))

        def outcome():
            state = self.call("check_shallow_copy", job)
            return state["state"] != "in progress" and state

        return wait_until(outcome, "the copy ends", interval=0.002)

    def copy_params(self, name):
        return {"src_lvol_name": f"pool/{name}", "dst_bdev_name": DESTINATION}

    def run(self, name, command):
        return self.window.through(f"pool/{name}", lambda: self.window.io.status(command))

    def read(self, disk, size):
        try:
            return self.window.read(disk, size)
        except CommandFailed as failure:
            return str(failure)

    def listing(self):
        def settled():
            (row,) = self.target.rpc("bdev_lvol_get_lvstores")
            return not row.get("is_tidying") and row

        store = wait_until(settled, "the store is tidy", interval=0.002)
        found = {"used": store["total_data_clusters"] - store["free_clusters"]}
        bdevs = {bdev["uuid"]: bdev for bdev in self.target.rpc("bdev_get_bdevs")}
        for row in self.target.rpc("bdev_lvol_get_lvols"):
            bdev = bdevs[row["uuid"]]
            facts = row | bdev["driver_specific"]["lvol"]
            facts |= {key: bdev[key] for key in ("aliases", "product_name", "block_size", "num_blocks")}
            facts["clones"] = sorted(facts.get("clones", []))
            for key in ("uuid", "lvs", "lvol_store_uuid", "external_snapshot_name", "creation_time"):
                facts.pop(key, None)
            found[row["name"]] = facts
        return found


def difference(ours, theirs):
    if isinstance(ours, dict) and isinstance(theirs, dict):
        keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        return {key: difference(ours.get(key), theirs.get(key)) for key in keys}
    if isinstance(ours, bytes) and isinstance(theirs, bytes):
        return f"from byte {len(os.path.commonprefix([ours, theirs]))}"
    return tuple("data" if isinstance(value, bytes) else value for value in (ours, theirs))


class Run:
    def __init__(self, seed, ours, theirs, counts):
        self.rng, self.sides, self.counts = random.Random(seed), (ours, theirs), counts
        self.history, self.volumes = [], {}

    def same(self, what, action):
        ours, theirs = map(action, self.sides)
        assert ours == theirs, f"{what} (nvlane, SPDK): {difference(ours, theirs)}"
        return ours

    def call(self, verb, **params):
        self.history.append(f"{verb} {params}")
        ours, theirs = (side.call(verb, params) for side in self.sides)
        has_failed = isinstance(ours, tuple) and isinstance(theirs, tuple)
        agrees = ours[0] == theirs[0] and theirs[1] in ours[1] if has_failed else ours == theirs
        assert agrees, f"nvlane answers {ours}, and SPDK {theirs}"
        self.counts[f"{verb} refused" if has_failed else verb] += 1

    def pick(self, **wanted):
        """Mostly a volume that has the wanted traits, and sometimes any name."""
        fitting = [name for name, facts in self.volumes.items() if wanted.items() <= facts.items()]
        return self.rng.choice(fitting if fitting and self.rng.random() < 0.85 else NAMES)

    def new_name(self):
        free = [name for name in NAMES if name not in self.volumes]
        return self.rng.choice(free if free and self.rng.random() < 0.9 else NAMES)

    def size_of(self, name):
        return self.volumes[name]["num_blocks"] * 512

    def create(self):
        params = {"size_in_mib": self.rng.choice((1, 2, 2, 2, 3)), "thin_provision": self.rng.random() < 0.7}
        self.call("create", lvs_name="pool", lvol_name=self.new_name(), **params)

    def delete(self):
        if len(self.volumes.get(name := self.pick(), {}).get("clones", [])) < 2:
            self.call("delete", name=f"pool/{name}")

    def has(self, name, trait):
        return self.volumes.get(name, {}).get(trait)

    def ancestors(self, name):
        while name := self.has(name, "base_snapshot"):
            yield name

    def snapshot(self):
        if not self.has(name := self.pick(write=True), "esnap_clone"):
            self.call("snapshot", lvol_name=f"pool/{name}", snapshot_name=self.new_name())

    def clone(self):
        if not self.has(name := self.pick(write=False), "esnap_clone"):
            self.call("clone", snapshot_name=f"pool/{name}", clone_name=self.new_name())

    def clone_bdev(self):
        self.call("clone_bdev", bdev=PARENT, lvs_name="pool", clone_name=self.new_name())

    def rename(self):
        if self.has(name := self.pick(write=True), "write") is not False:
            self.call("rename", old_name=f"pool/{name}", new_name=self.new_name())

    def resize(self):
        name, mib = self.pick(write=True), self.rng.randint(1, 3)
        grows = name in self.volumes and mib * MIB > self.size_of(name)
        uncovers = any(self.size_of(ancestor) > self.size_of(name) for ancestor in self.ancestors(name))
        if not (grows and (uncovers or self.has(name, "esnap_clone"))):
            self.call("resize", name=f"pool/{name}", size_in_mib=mib)

    def set_read_only(self):
        self.call("set_read_only", name=f"pool/{self.pick(write=True)}")

    def inflate(self):
        self.call("inflate", name=f"pool/{self.pick(write=True)}")

    def decouple_parent(self):
        parent = self.has(name := self.pick(clone=True), "base_snapshot")
        if not parent or self.size_of(parent) >= self.size_of(name):
            self.call("decouple_parent", name=f"pool/{name}")

    def set_parent(self):
        child, parent = self.pick(write=True), self.pick(snapshot=True)
        self.call("set_parent", lvol_name=f"pool/{child}", parent_name=f"pool/{parent}")

    def set_parent_bdev(self):
        name = self.pick(write=True)
        if name not in self.volumes or (self.has(name, "write") and self.size_of(name) <= DISK_SIZE):
            self.call("set_parent_bdev", lvol_name=f"pool/{name}", parent_name=PARENT)

    def shallow_copy(self):
        if self.volumes.get(name := self.pick(write=False), {"write": True})["write"]:
            return
        self.history.append(f"shallow copy of {name}")
        self.same("the copy", lambda side: side.shallow_copy(name))
        self.same("its destination", lambda side: side.read(DESTINATION, 3 * MIB))
        self.counts["shallow_copy"] += 1

    def send(self, name, what, command):
        self.history.append(f"{what} of {name}")
        assert self.same("the status", lambda side: side.run(name, command)) == nvme.Status.SUCCESS
        self.counts[what.split()[0]] += 1

    def write(self):
        if self.has(name := self.pick(write=True), "write"):
            blocks = self.rng.choice((1, 8, 8, self.rng.randint(1, 256)))
            lba = self.rng.randrange(self.size_of(name) // 512 - blocks) & self.rng.choice((~0, ~7))
            self.send(name, f"write {lba}+{blocks}", nvme.write(lba, self.rng.randbytes(blocks * 512)))

    def discard(self):
        facts = self.volumes.get(name := self.pick(write=True, clone=False), {})
        if facts.get("write") and not facts["clone"] and not facts["esnap_clone"]:
            lba = self.rng.randrange(self.size_of(name) // CLUSTER) * CLUSTER // 512
            self.send(name, f"discard {lba}", nvme.dataset_management([(lba, CLUSTER // 512)]))

    def compare_data(self, names):
        for name in names:
            self.same(name, lambda side, name=name: side.read(f"pool/{name}", self.size_of(name)))

    def go(self, steps):
        parent_data = self.rng.randbytes(DISK_SIZE)
        for side in self.sides:
            side.set_up(parent_data)
        weights = {
            self.write: 12, self.discard: 2, self.create: 3, self.delete: 5, self.snapshot: 4, self.clone: 2,
            self.clone_bdev: 1, self.rename: 1, self.resize: 2, self.set_read_only: 1, self.inflate: 1,
            self.decouple_parent: 2, self.set_parent: 2, self.set_parent_bdev: 1, self.shallow_copy: 1,
        }  # fmt: skip
        for step in range(1, steps + 1):
            self.rng.choices([*weights], [*weights.values()])[0]()
            self.volumes = self.same("the listing", Side.listing)
            del self.volumes["used"]
            # SPDK's supported_io_types do not follow bdev_lvol_set_read_only.
            for bdev in self.sides[0].target.rpc("bdev_get_bdevs"):
                if facts := self.volumes.get(bdev["aliases"][0].removeprefix("pool/")):
                    facts["write"] = bdev["supported_io_types"]["write"]
            if step % 10 == 0 or step == steps:
                self.compare_data(self.volumes)


class OwnSide(Side):
    def copy_params(self, name):
        return super().copy_params(name) | {"force": True}


def move_a_volume(ours, theirs, folder):
    image, data = sparse_file(folder / "spdk.img", 32 * MIB), os.urandom(4 * MIB)
    theirs.rpc(
        "bdev_lvol_create_lvstore",
        bdev_name=theirs.aio(image, name="old"),
        lvs_name="old",
        clear_method="none",
    )
    theirs.rpc("bdev_lvol_create", lvs_name="old", lvol_name="vm", size_in_mib=4, thin_provision=True)
    subsystem = theirs.export("old/vm")
    write(subsystem.connect().io_queue(), 0, data)

    ours.rpc("bdev_lvol_create_lvstore", bdev_name=ours.malloc(32 * MIB), lvs_name="new")
    (remote,) = attach(ours, subsystem, name="Old")
    ours.rpc("bdev_lvol_clone_bdev", bdev=remote, lvs_name="new", clone_name="vm")
    ours.rpc("bdev_lvol_inflate", name="new/vm")
    ours.rpc("bdev_nvme_detach_controller", name="Old")
    theirs.close_hosts()
    theirs.stop()
    assert read(ours.export("new/vm").connect().io_queue(), len(data)) == data
    refusal = ours.rpc_error("bdev_lvol_create_lvstore", bdev_name=ours.aio(image), lvs_name="over")
    assert "SPDK blobstore" in refusal.message, refusal


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="SPDK's nvmf_tgt")
    parser.add_argument(
        "--flags",
        default="-u --disable-cpumask-locks --no-huge -s 512 --interrupt-mode",
        help="default %(default)s",
    )
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--history", type=int, default=100, help="how many steps a failure shows")
    Queue._check_queue_fields = lambda *_: None  # SPDK leaves the queue's ID out of its responses
    args, counts, failures = parser.parse_args(), Counter(), 0
    with (
        Target() as ours,
        Target(*shlex.split(args.flags), reactors=None, binary=args.peer, transport=NO_SHORTCUT) as theirs,
    ):
        sides = OwnSide(ours), Side(theirs)
        for seed in range(args.first_seed, args.first_seed + args.seeds):
            run = Run(seed, *sides, counts)
            try:
                run.go(args.steps)
            except (AssertionError, RpcError) as error:
                print(*run.history[-args.history :], f"seed {seed}: {error}", "", sep="\n")
                failures += 1
            for side in sides:
                side.tear_down()
        if failures:
            return 1
        with tempfile.TemporaryDirectory() as folder:
            move_a_volume(ours, theirs, Path(folder))
        ours.close_hosts()
    print(
        f"{args.seeds} seeds of {args.steps} steps agree:",
        ", ".join(f"{n} {what}" for what, n in sorted(counts.items())),
    )
    print("a volume has been moved from SPDK")
    return 0


if __name__ == "__main__":
    sys.exit(main())
