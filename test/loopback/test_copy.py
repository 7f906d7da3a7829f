"""The Copy command."""

from dataclasses import replace

import pytest
from harness import nvme
from harness.nvme import Status, copy
from harness.sharing import settle
from harness.util import KIB, MIB, wait_until


@pytest.mark.parametrize(("kind", "size"), [("malloc", 512), ("aio", 512), ("uring", 4 * KIB)])
def test_ranges_are_joined_at_the_destination(target, disk_file, rng, kind, size):
    disk = target.malloc() if kind == "malloc" else getattr(target, kind)(disk_file, size)
    io = target.export(disk).connect().io_queue()
    source, blocks, start = rng.randbytes(128 * KIB), 128 * KIB // size, MIB // size
    io.write(0, source, block_size=size)
    many = [(rng.randrange(blocks - 1), rng.randint(1, 2)) for _ in range(128)]
    for ranges in ([(3, 1)], many, [(1, blocks - 1), (5, 2), (0, blocks)]):
        io.run(nvme.write_zeroes(start, 2 * MIB // size))
        io.run(copy(start + 1, ranges, fua=ranges is many))
        wanted = b"".join(source[first * size : (first + count) * size] for first, count in ranges)
        places = range(start, start + len(wanted) // size + 2, blocks)
        found = b"".join(io.read(lba, blocks, block_size=size) for lba in places)
        assert found == (bytes(size) + wanted).ljust(len(found), b"\0")


def test_the_limits_that_identify_gives_hold(target):
    controller = target.export(target.null(512 * MIB)).connect()
    io, ns = controller.io_queue(), controller.namespace()
    assert (controller.identify().ocfs, ns.mssrl, ns.mcl, ns.msrc) == (1, 65535, 128 * MIB // 512, 127)
    most = [(0, ns.mssrl)] * 4 + [(0, 4)]
    io.run(copy(ns.mcl, most))
    for ranges in ([*most, (0, 1)], [(0, ns.mssrl + 1)], [(0, 1)] * 129):
        assert io.status(copy(ns.mcl, ranges)) == Status.COMMAND_SIZE_EXCEEDED


def test_a_wrong_command_copies_nothing(io):
    io.write(0, b"x" * 512)
    good = copy(8, [(0, 1)])
    for command, status in [
        (copy(8, [(0, 1), (8191, 2)]), Status.LBA_OUT_OF_RANGE),
        (copy(8, [(0, 1), ((1 << 64) - 1, 2)]), Status.LBA_OUT_OF_RANGE),
        (copy(8191, [(0, 2)]), Status.LBA_OUT_OF_RANGE),
        (copy((1 << 64) - 1, [(0, 2)]), Status.LBA_OUT_OF_RANGE),
        (copy(8, [(0, 1), (9, 1)]), Status.OVERLAPPING_RANGE),
        (replace(good, dwords=(8, 0, 1)), Status.SGL_LENGTH_INVALID),
        (replace(good, dwords=(8, 0, 1 << 8)), Status.INVALID_FIELD),
    ]:
        assert io.status(command) == status
    assert io.read(8, 1) == io.read(8191, 1) == bytes(512)


@pytest.mark.parametrize("failing", ["read", "write", "flush"])
def test_a_disks_failure_ends_it(target, disk_file, failing):
    disk = target.faulty(target.aio(disk_file))
    io = target.export(disk).connect().io_queue()
    target.inject(disk, failing, "nvme_failure", nvme_sct=2, nvme_sc=0x81)
    assert [io.status(copy(1024, [(0, 512)], fua=True)) for _ in range(2)] == [0x281, Status.SUCCESS]


def test_it_outlives_its_connection_and_lands_before_a_later_write(target):
    disk = target.faulty(target.malloc())
    subsystem = target.export(disk)
    old, new = subsystem.connect().io_queue(), subsystem.connect().io_queue()
    target.inject(disk, "read")
    old.submit(copy(1024, [(0, 512)]))
    settle(old)
    old.reset()
    wait_until(lambda: target.connection_count() == 3, "the queue has closed")
    later = new.submit(nvme.write(1535, b"n" * 512))
    settle(new)
    target.rpc("bdev_error_resume_pending", name=disk)
    new.finish(later)
    assert new.read(1535, 1) == b"n" * 512
