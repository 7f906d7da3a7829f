"""Disks on files: what reaches the file, and when."""

import fcntl
import os
import struct

import pytest
from harness import nvme
from harness.nvme import Status
from harness.storage import run, sparse_file
from harness.util import KIB, MIB, require


def awaits_writeback(path):
    """Whether the file has data in the page cache that has not been given a place on the disk."""
    fiemap, delayed, extents = 0xC020660B, 4, 64
    buffer = bytearray(struct.pack("<QQIIII", 0, 1 << 62, 0, 0, extents, 0) + bytes(56 * extents))
    with path.open("rb") as file:
        try:
            fcntl.ioctl(file, fiemap, buffer)
        except OSError:
            return False
    (count,) = struct.unpack_from("<I", buffer, 20)
    return any(struct.unpack_from("<I", buffer, 32 + 56 * n + 40)[0] & delayed for n in range(count))


def leave_unsynced_data(path):
    """A sync covers the whole file, so a dirty page of our own shows whether the target asked for one."""
    with path.open("r+b") as file:
        file.seek(3 * MIB)
        file.write(b"d" * 4 * KIB)
    require(awaits_writeback(path), "this file system does not show delayed allocation")


@pytest.mark.parametrize("how", ["flush", "flush all", "exit"])
def test_the_file_is_synced(start_target, disk_file, how):
    target = start_target()
    io = target.export(target.aio(disk_file)).connect().io_queue()
    io.write(0, b"x" * 4 * KIB)
    leave_unsynced_data(disk_file)
    if how == "exit":
        target.stop()
    else:
        io.run(nvme.flush(1 if how == "flush" else nvme.ALL_NAMESPACES))
    assert not awaits_writeback(disk_file)


def test_the_host_sees_what_the_file_held(target, disk_file, rng):
    data = rng.randbytes(64 * KIB)
    disk_file.write_bytes(data)
    controller = target.export(target.aio(disk_file)).connect()
    assert controller.namespace().nsze == 128
    assert controller.io_queue().read(0, 128) == data


@pytest.mark.parametrize("kind", ["aio", "uring"])
def test_a_write_with_fua_is_in_the_file_even_if_the_daemon_is_killed(storage, start_target, kind, rng):
    # A power cut follows. The file system then forgets blocks whose allocation it has not committed.
    image, data = storage.image(), rng.randbytes(8 * KIB)
    path = sparse_file(storage.file_system(image) / "disk")
    run("sync", "--file-system", path)
    target = start_target()
    io = target.export(getattr(target, kind)(path)).connect().io_queue()
    io.write(8, data, fua=True)
    io.write(4096, data)
    target.kill()
    left = (storage.after_power_cut(image) / "disk").read_bytes()
    assert left[8 * 512 :][: len(data)] == data
    require(not any(left[4096 * 512 :]), "something else has synced the file system, so FUA is not proven")


def test_discard_gives_space_back_by_default(target, disk_file):
    io = target.export(target.aio(disk_file)).connect().io_queue()
    for lba in range(0, 4096, 256):
        io.write(lba, b"x" * 128 * KIB)
    io.run(nvme.flush())
    before = disk_file.stat()
    io.run(nvme.dataset_management([(0, 4096)]))
    after = disk_file.stat()
    assert before.st_blocks - after.st_blocks >= 4000 and after.st_size == before.st_size
    assert not any(io.read(0, 256))


def test_the_file_is_opened_for_direct_io(target, disk_file):
    try:
        os.close(os.open(disk_file, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        require(False, "this file system has no O_DIRECT")
    target.aio(disk_file, block_size=4096)
    descriptors = [fd for fd, name in target.open_files().items() if name == str(disk_file)]
    flags = [int(target.proc(f"fdinfo/{fd}").read_text().split()[3], 8) for fd in descriptors]
    assert any(value & os.O_DIRECT for value in flags)


def test_a_file_in_memory_works_too(target, rng):
    # Older kernels refuse O_DIRECT on such a file.
    with os.fdopen(os.memfd_create("disk"), "r+b") as file:
        file.truncate(MIB)
        io = target.export(target.aio(f"/proc/{os.getpid()}/fd/{file.fileno()}")).connect().io_queue()
        data = rng.randbytes(1536)
        io.write(0, data)
        io.run(nvme.dataset_management([(1, 1)]))
        assert io.read(0, 3) == file.read(1536) == data[:512] + bytes(512) + data[1024:]


def test_a_read_only_disk_refuses_every_change(target, disk_file):
    disk_file.write_bytes(b"r" * MIB)
    controller = target.export(target.aio(disk_file, readonly=True)).connect()
    assert controller.namespace().nsattr & 1
    io = controller.io_queue()
    changes = [nvme.write(0, bytes(512)), nvme.write(0, bytes(64 * KIB)), nvme.write_zeroes(0, 1)]
    changes.append(nvme.dataset_management([(0, 8)]))
    assert [io.status(command) for command in changes] == [Status.WRITE_PROTECTED] * 4
    io.run(nvme.compare(0, b"r" * 512))
    assert disk_file.read_bytes() == b"r" * MIB


def test_deleting_the_disk_closes_the_file_and_keeps_it(target, disk_file):
    name = target.aio(disk_file)
    assert str(disk_file) in target.open_files().values()
    target.rpc("bdev_aio_delete", name=name)
    assert str(disk_file) not in target.open_files().values()
    assert disk_file.stat().st_size == 4 * MIB


@pytest.mark.parametrize("kind", ["missing", "directory", "fifo"])
def test_what_cannot_be_a_disk_is_refused_by_name(target, tmp_path, kind):
    path = tmp_path / kind
    if kind != "missing":
        (os.mkdir if kind == "directory" else os.mkfifo)(path)
    assert str(path) in target.rpc_error("bdev_aio_create", name="bad", filename=str(path)).message
    assert target.rpc("bdev_get_bdevs") == []


def test_two_writers_need_shared_on_both(start_target, disk_file):
    first, second = start_target(), start_target()
    create = {"name": "disk", "filename": str(disk_file)}
    first.rpc("bdev_aio_create", **create)
    for shared in (False, True):
        assert "shared: true" in second.rpc_error("bdev_aio_create", shared=shared, **create).message
    first.rpc("bdev_aio_delete", name="disk")
    assert [target.rpc("bdev_aio_create", shared=True, **create) for target in (first, second)] == [
        "disk"
    ] * 2


def test_another_programs_write_lock_counts_and_a_probes_flock_does_not(target, disk_file):
    with disk_file.open("r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX, 1, 100)
        assert "in use" in target.rpc_error("bdev_aio_create", name="disk", filename=str(disk_file)).message
    with disk_file.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        assert target.aio(disk_file)
