"""Stores and volumes of the daemon under test."""

from . import nvme
from .util import KIB, MIB, wait_until

CLUSTER = 64 * KIB  # small, so that little I/O crosses many clusters


class Store:
    """Volumes are given by their names within the store. After a restart, set `target`."""

    def __init__(self, target, disk, name="pool", cluster=CLUSTER, **params):
        self.target, self.disk, self.name = target, disk, name
        self.uuid = self.rpc("create_lvstore", bdev_name=disk, lvs_name=name, cluster_sz=cluster, **params)

    def __truediv__(self, volume):
        return f"{self.name}/{volume}"

    def rpc(self, verb, /, **params):
        return self.target.rpc(f"bdev_lvol_{verb}", **params)

    def error(self, verb, /, **params):
        return self.target.rpc_error(f"bdev_lvol_{verb}", **params)

    def describe(self):
        (row,) = self.rpc("get_lvstores", uuid=self.uuid)
        return row

    def volumes(self):
        return {row["name"]: row for row in self.rpc("get_lvols", lvs_uuid=self.uuid)}

    def bdev(self, volume):
        (row,) = self.target.rpc("bdev_get_bdevs", name=self / volume)
        return row

    def create(self, volume, size=MIB, thin=True):
        return self.rpc("create", lvs_name=self.name, lvol_name=volume, size=size, thin_provision=thin)

    def snapshot(self, volume, name):
        return self.rpc("snapshot", lvol_name=self / volume, snapshot_name=name)

    def clone(self, snapshot, name):
        return self.rpc("clone", snapshot_name=self / snapshot, clone_name=name)

    def delete(self, volume):
        self.rpc("delete", name=self / volume)

    def shallow_copy(self, snapshot, disk, **params):
        """Gives the last state of the copy."""
        job = self.rpc("start_shallow_copy", src_lvol_name=self / snapshot, dst_bdev_name=disk, **params)

        def outcome():
            state = self.rpc("check_shallow_copy", **job)
            return state["state"] != "in progress" and state

        return wait_until(outcome, "the copy ends")


class Window:
    """A subsystem through which a test looks at one disk after another."""

    PIECE = 128 * KIB

    def __init__(self, target):
        self.subsystem = target.export()
        self.io = self.subsystem.connect().io_queue()

    def through(self, disk, action):
        self.subsystem.add_namespace(disk, nsid=1)
        try:
            return action()
        finally:
            self.subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)

    def write(self, disk, offset, data):
        self.through(disk, lambda: write(self.io, offset, data))

    def read(self, disk, size=MIB):
        return self.through(disk, lambda: read(self.io, size))


def write(io, offset, data, nsid=1):
    for at in range(0, len(data), Window.PIECE):
        io.write((offset + at) // 512, data[at : at + Window.PIECE], nsid=nsid)


def read(io, size=MIB, nsid=1):
    pieces = [
        nvme.read(at // 512, min(Window.PIECE, size - at) // 512, nsid) for at in range(0, size, Window.PIECE)
    ]
    return b"".join(bytes(io.run(piece).data) for piece in pieces)
