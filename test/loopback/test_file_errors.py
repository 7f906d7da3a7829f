"""What goes wrong with a file reaches the host as the right status, and the disk works again afterwards."""

import errno
import fcntl
import os
import resource
import subprocess
from pathlib import Path

import pytest
from harness import kernel, nvme, trap
from harness.nvme import Log, Status
from harness.target import Target
from harness.util import KIB, MIB, require

BLOCK = b"e" * 4 * KIB
LARGE = b"E" * 128 * KIB


@pytest.fixture(params=["aio", "uring"])
def kind(request):
    return request.param


def serve(target, kind, path):
    return target.export(getattr(target, kind)(path)).connect().io_queue()


def changes(lba):
    writes = [nvme.write(lba, data, fua=fua) for data in (BLOCK, LARGE) for fua in (False, True)]
    return [*writes, nvme.write_zeroes(lba, 8), nvme.dataset_management([(lba, 8)])]


def statuses(io, commands):
    return {io.status(command) for command in commands}


@pytest.fixture
def memory_file():
    """The descriptor and the path of a file that can be sealed."""
    with os.fdopen(os.memfd_create("disk", os.MFD_ALLOW_SEALING), "r+b") as file:
        file.truncate(4 * MIB)
        yield file.fileno(), f"/proc/{os.getpid()}/fd/{file.fileno()}"


def mounting_small_tmpfs(directory):
    """A Target's `prepare`: in namespaces of its own, 1 MiB of space that holds a sparse disk of 4 MiB."""
    probe = subprocess.run(["unshare", "-Urm", "mount", "-t", "tmpfs", "none", directory], check=False)
    require(probe.returncode == 0, "cannot mount a tmpfs in a user namespace")
    new_user_and_mount, uid, gid = 0x10020000, os.geteuid(), os.getegid()

    def prepare():
        assert kernel.libc.unshare(new_user_and_mount) == 0
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {uid} 1"), ("gid_map", f"0 {gid} 1")):
            Path("/proc/self", name).write_text(text)
        assert kernel.libc.mount(b"none", bytes(directory), b"tmpfs", 0, b"size=1m") == 0
        with (directory / "disk").open("wb") as file:
            file.truncate(4 * MIB)

    return prepare


def test_a_full_file_system_is_capacity_exceeded_until_a_discard(own_target, tmp_path, kind):
    target = own_target("--no-huge", prepare=mounting_small_tmpfs(tmp_path))
    io = serve(target, kind, tmp_path / "disk")
    filling = [io.status(nvme.write(256 * n, LARGE)) for n in range(9)]
    assert filling == [Status.SUCCESS] * 8 + [Status.CAPACITY_EXCEEDED]
    assert statuses(io, changes(4096)[:-1]) == {Status.CAPACITY_EXCEEDED}
    assert "No space left on device" in target.log()
    io.write(0, BLOCK, fua=True)  # these blocks have their space
    io.run(nvme.flush())
    assert io.read(0, 16) == BLOCK + LARGE[: len(BLOCK)] and not any(io.read(4096, 256))
    io.run(nvme.dataset_management([(0, 512)]))
    io.write(4096, LARGE)
    assert io.read(4096, 256) == LARGE


def test_a_limit_on_file_sizes_is_capacity_exceeded_and_kills_nobody(own_target, disk_file, kind):
    target = own_target()
    io = serve(target, kind, disk_file)
    io.write(2048, LARGE, fua=True)  # so that the first attempts at these blocks fail too
    before = resource.prlimit(target.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(target.process.pid, resource.RLIMIT_FSIZE, (MIB, before[1]))
    across_the_limit = nvme.write(2040, LARGE)
    assert statuses(io, [*changes(2048)[:4], *changes(4096)[:4], across_the_limit]) == {
        Status.CAPACITY_EXCEEDED
    }
    io.write(0, BLOCK)
    io.run(nvme.flush())
    resource.prlimit(target.process.pid, resource.RLIMIT_FSIZE, before)
    io.write(4096, LARGE, fua=True)
    assert io.read(4096, 256) == LARGE


def test_a_state_file_over_that_limit_is_an_error_and_not_a_signal(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 * KIB, 2 * KIB))

    assert "File too large" in Target("--state-file", tmp_path / "state.json", prepare=limit).refusal()


@pytest.mark.parametrize("size", [MIB, MIB + 100], ids=["at a block's end", "within a block"])
def test_a_shrunken_file_is_out_of_range_and_does_not_grow_again(target, disk_file, kind, size):
    subsystem = target.export(getattr(target, kind)(disk_file))
    controller = subsystem.connect()
    io = controller.io_queue()
    io.write(2040, LARGE, fua=True)
    os.truncate(disk_file, size)
    for lba in (2044, 2048, 4096):
        commands = [nvme.read(lba, 8), nvme.read(lba, 256), nvme.compare(lba, BLOCK), *changes(lba)]
        assert statuses(io, commands) == {Status.LBA_OUT_OF_RANGE}
    assert io.status(nvme.write(2048, bytes(512))) == Status.LBA_OUT_OF_RANGE
    assert disk_file.stat().st_size == size and io.read(2040, 8) == LARGE[: len(BLOCK)]
    assert "it has shrunk" in target.log()
    target.rpc(f"bdev_{kind}_rescan", name=subsystem.bdevs[0])
    assert controller.namespace().nsze == 2048


def test_a_file_that_has_become_read_only_is_write_protected(target, memory_file, kind):
    descriptor, path = memory_file
    io = serve(target, kind, path)
    io.write(0, BLOCK)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
    assert statuses(io, changes(0)) == {Status.WRITE_PROTECTED}
    assert io.read(0, 8) == BLOCK


@pytest.fixture
def calls():
    calls = trap.Trap(trap.PREAD, trap.PWRITE, trap.FALLOCATE, trap.IO_SUBMIT)
    yield calls
    calls.close()


def test_an_io_error_is_a_media_error_of_that_command_alone(calls, own_target, disk_file, kind):
    target = own_target(prepare=calls.install)
    controller = target.export(getattr(target, kind)(disk_file)).connect()
    io = controller.io_queue()
    with calls.failing(trap.IO_SUBMIT, errno.EIO):  # a worker then tries the write
        with calls.failing(trap.PWRITE, errno.EIO), calls.failing(trap.FALLOCATE, errno.EIO):
            assert statuses(io, changes(0)) == {Status.WRITE_FAULT}
        with calls.failing(trap.PWRITE, errno.EDQUOT):
            assert io.status(nvme.write(0, BLOCK)) == Status.CAPACITY_EXCEEDED
    os.truncate(disk_file, MIB)  # the first read falls short, and a worker's meets the error
    with calls.failing(trap.PREAD, errno.EIO):
        failed = [io.execute(command) for command in (nvme.read(2044, 8), nvme.compare(2044, BLOCK))]
    assert [(request.status, request.data) for request in failed] == [
        (Status.UNRECOVERED_READ_ERROR, b"")
    ] * 2
    assert nvme.unpack(nvme.SMART, controller.log(Log.SMART, 512)).media_errors == len(changes(0)) + 2
    assert f"cannot write '{disk_file}' at byte 0: Input/output error" in target.log()
    io.write(0, BLOCK)
    io.run(nvme.flush())
    assert io.read(0, 8) == BLOCK


def test_the_error_disk_fails_a_file_disks_commands_and_leaves_the_file(target, disk_file, kind):
    disk = target.faulty(getattr(target, kind)(disk_file))
    io = target.export(disk).connect().io_queue()
    target.inject(disk, "all", "failure", num=100)
    assert statuses(io, [*changes(0), nvme.read(0, 8), nvme.flush()]) == {Status.INTERNAL_ERROR}
    target.inject(disk, "clear")
    assert not any(io.read(0, 256)) and not any(disk_file.read_bytes()[: len(LARGE)])
