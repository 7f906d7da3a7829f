"""Block devices that are unplugged and return. The kernel keeps a loop device that is open, so the daemon gets
a /sys/dev/block of its own, from which the test takes entries. The guest's failover.sh removes real devices."""

import os
from pathlib import Path

import pytest
from harness import kernel, nvme
from harness.arrays import Array, member_files
from harness.util import KIB, MIB, wait_until
from harness.volumes import write

__test__ = "NVL_ALL_ARRAYS" in os.environ  # it waits for five rounds of 2 s, so only the long suite has it
SYSFS = Path("/sys/dev/block")


class Bay:
    def __init__(self, storage, folder):
        self.storage, self.folder = storage, folder
        folder.mkdir()

    def enter(self):
        """A Target's `prepare`."""
        new_mounts, bind, private_tree = 0x20000, 0x1000, 0x44000
        assert kernel.libc.unshare(new_mounts) == 0
        assert kernel.libc.mount(None, b"/", None, private_tree, None) == 0
        assert kernel.libc.mount(bytes(self.folder), bytes(SYSFS), None, bind, None) == 0

    def entry(self, device):
        number = device.stat().st_rdev
        return self.folder / f"{os.major(number)}:{os.minor(number)}"

    def plug(self, image, size=0):
        device = self.storage.loop(image, size=size)
        self.entry(device).symlink_to((SYSFS / self.entry(device).name).resolve())
        return device

    def unplug(self, device):
        self.entry(device).unlink()


@pytest.fixture
def bay(storage, tmp_path):
    return Bay(storage, tmp_path / "sysfs")


def test_only_the_same_device_is_reopened_also_after_an_upgrade(bay, start_target, tmp_path, rng):
    files, data = member_files(tmp_path, "a", "b", "alone", "other"), rng.randbytes(4 * KIB)
    target, name = start_target(prepare=bay.enter), tmp_path / "sdb"
    name.symlink_to(member := bay.plug(files["b"]))
    array = Array(target, [target.aio(files["a"], name="a"), target.aio(name, name="b")])
    array.wait_whole()
    io = target.export("array").connect().io_queue()
    plain = target.export(target.aio(alone := bay.plug(files["alone"]), name="alone")).connect().io_queue()
    write(plain, 0, data)

    bay.unplug(member)
    bay.unplug(alone)
    name.unlink()
    name.symlink_to(bay.plug(files["other"]))
    array.wait_member("b", "failed")
    write(io, MIB, data)
    bay.plug(files["alone"])
    wait_until(lambda: "'alone' has a device again" in target.log(), "the disk is back")
    wait_until(lambda: plain.status(nvme.read(0, 8)) == nvme.Status.SUCCESS, "its host is served")
    assert plain.read(0, 8) == data
    assert plain.status(nvme.flush()) == nvme.Status.WRITE_FAULT
    plain.run(nvme.flush())

    target.upgrade()
    smaller = bay.plug(files["b"], size=2 * MIB)
    wait_until(lambda: "has become smaller" in target.log(), "the device is refused")
    bay.unplug(smaller)
    member = bay.plug(files["b"])
    array.wait_whole()
    assert files["b"].read_bytes()[MIB:].startswith(data)
    assert not any(files["other"].read_bytes())
    bay.unplug(member)
    array.wait_member("b", "failed")
