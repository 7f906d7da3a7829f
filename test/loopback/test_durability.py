"""Flush and FUA on file disks, with the daemon's real sync call held or failed."""

import errno
import os
import struct

import pytest
from harness import nvme, rpc, trap
from harness.nvme import Feature, Property, Status
from harness.target import Target
from harness.util import KIB, require, wait_until

BLOCK = b"d" * 4 * KIB
RWF_DSYNC = 2


@pytest.fixture(params=["aio", "uring"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def calls():
    calls = trap.Trap(trap.FDATASYNC, trap.FALLOCATE, trap.IO_SUBMIT)
    yield calls
    calls.close()


@pytest.fixture(scope="module")
def reusable_targets(calls):
    """One reactor, so that a call which blocked it would stop everything."""
    idle = [Target(reactors=1, prepare=calls.install).start()]
    yield idle
    for target in idle:
        target.stop()


@pytest.fixture
def subsystem(target, disk_file, kind):
    """The file is namespace 1, and a RAM disk is namespace 2."""
    return target.export(getattr(target, kind)(disk_file), target.malloc())


def assert_waits(io, *requests):
    """Other I/O to the same file, and to another disk, overtakes these."""
    io.write(4096, BLOCK)
    assert io.read(4096, 8) == BLOCK and io.read(0, 1, nsid=2) == bytes(512)
    assert io.is_quiet(0.03) and all(request.status is None for request in requests)


def delete_damaged_disk(target, subsystem, kind):
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    assert "may be lost" in target.rpc_error(f"bdev_{kind}_delete", name=subsystem.bdevs[0]).message


@pytest.fixture
def without_aio(calls):
    """Every write is then a worker's, and one with FUA is followed by fdatasync."""
    with calls.failing(trap.IO_SUBMIT, errno.EAGAIN):
        yield


DURABLE = {
    "flush": nvme.flush(),
    "flush all": nvme.flush(nvme.ALL_NAMESPACES),
    "write": nvme.write(0, BLOCK, fua=True),
    "zeroes": nvme.write_zeroes(0, 8, fua=True),
    "read": nvme.read(0, 8, fua=True),
}


@pytest.mark.usefixtures("without_aio")
@pytest.mark.parametrize("name", DURABLE)
def test_the_completion_waits_for_the_sync(target, calls, io, disk_file, name):
    with calls.holding(trap.FDATASYNC) as next_sync:
        request = io.submit(DURABLE[name])
        assert target.open_files()[next_sync().arguments[0]] == str(disk_file)
        assert name != "write" or disk_file.read_bytes().startswith(BLOCK), "the sync came before the data"
        assert_waits(io, request)
    io.finish(request)


@pytest.mark.usefixtures("without_aio")
def test_with_the_write_cache_off_every_write_waits(calls, controller, io):
    controller.set_feature(Feature.WRITE_CACHE, 0)
    with calls.holding(trap.FDATASYNC) as next_sync:
        request = io.submit(nvme.write(0, BLOCK))
        next_sync()
        assert io.is_quiet(0.03)
    io.finish(request)


def test_a_shutdown_ends_only_after_the_sync(calls, controller):
    def is_shut_down():
        return controller.get_property(Property.CSTS) & 0xC == nvme.CSTS_SHUTDOWN_DONE

    with calls.holding(trap.FDATASYNC) as next_sync:
        controller.admin.run(nvme.property_set(Property.CC, nvme.CC_ENABLE | nvme.CC_SHUTDOWN))
        next_sync()
        assert not is_shut_down()
    wait_until(is_shut_down, "the shutdown ends")


def test_a_flush_is_not_served_by_a_sync_that_began_before_it(calls, io):
    with calls.holding(trap.FDATASYNC) as next_sync:
        early = io.submit(nvme.flush())
        first = next_sync()
        io.write(0, BLOCK)
        late = io.submit(nvme.flush())
        assert_waits(io, early, late)
        first.proceed()
        io.finish(early)
        next_sync()
        assert_waits(io, late)
    io.finish(late)


@pytest.mark.usefixtures("without_aio")
@pytest.mark.parametrize("name", DURABLE)
def test_a_failed_sync_is_reported_and_no_later_flush_hides_it(target, subsystem, calls, io, kind, name):
    io.write(64, BLOCK)
    with calls.failing(trap.FDATASYNC, errno.EIO):
        assert io.status(DURABLE[name]) == Status.WRITE_FAULT
    other_host = subsystem.connect().io_queue()
    assert [queue.status(nvme.flush()) for queue in (io, other_host, io)] == [Status.WRITE_FAULT] * 3
    assert io.read(64, 8) == BLOCK and io.status(nvme.flush(2)) == Status.SUCCESS
    assert f"bdev '{subsystem.bdevs[0]}': writes to" in target.log()
    delete_damaged_disk(target, subsystem, kind)


def test_a_flush_beside_the_failing_one_fails_too(target, subsystem, calls, io, kind, disk_file):
    # The kernel tells only one of two callers that pages were lost.
    with calls.holding(trap.FDATASYNC) as next_sync:
        first = io.submit(nvme.flush())
        failing = next_sync()
        with calls.handling(trap.FDATASYNC, trap.Call.proceed):
            second = io.submit(nvme.flush())
            assert_waits(io, first, second)
            failing.fail(errno.ENOSPC)
            assert io.wait(first).status == io.wait(second).status == Status.CAPACITY_EXCEEDED
    delete_damaged_disk(target, subsystem, kind)
    subsystem.add_namespace(getattr(target, kind)(disk_file))
    io.run(nvme.flush())


def test_everything_else_answers_while_a_deletion_syncs(target, subsystem, calls, io, kind):
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    with target.rpc_connection() as deletion:
        with calls.holding(trap.FDATASYNC) as next_sync:
            deletion.send(rpc.request(f"bdev_{kind}_delete", {"name": subsystem.bdevs[0]}))
            next_sync()
            subsystem.connect().admin.run(nvme.keep_alive())
            assert io.read(0, 1, nsid=2) == bytes(512) and len(target.rpc("bdev_get_bdevs")) == 1
        assert deletion.receive()["result"] is True


@pytest.mark.parametrize("command", [nvme.dataset_management([(0, 8)]), nvme.write_zeroes(0, 8)])
def test_fallocate_stays_off_the_reactor(calls, io, command):
    with calls.holding(trap.FALLOCATE) as next_call:
        request = io.submit(command)
        next_call()
        assert_waits(io, request)
    io.finish(request)


@pytest.fixture
def written(target, io, disk_file):
    """Blocks that have their place in a file with direct I/O."""
    require(f"'{disk_file}' allows no direct I/O" not in target.log(), "the file system has no direct I/O")
    io.write(0, BLOCK * 2)
    io.run(nvme.flush())


def first_iocb(memory, call):
    return struct.unpack("Q", os.pread(memory.fileno(), 8, call.arguments[2]))[0]


def flags_given_to_aio(target, calls, write):
    found = []
    with target.proc("mem").open("rb") as memory:

        def look(call):
            found.extend(struct.unpack("I", os.pread(memory.fileno(), 4, first_iocb(memory, call) + 12)))
            call.proceed()

        with calls.handling(trap.IO_SUBMIT, look):
            write()
    require(found, "the file system takes no AIO")
    return found[-1]


@pytest.mark.usefixtures("written")
@pytest.mark.parametrize("fua", [False, True])
def test_a_fua_write_through_aio_asks_the_kernel_to_sync(target, calls, io, fua):
    assert bool(flags_given_to_aio(target, calls, lambda: io.write(0, BLOCK, fua=fua)) & RWF_DSYNC) == fua


@pytest.mark.usefixtures("written")
def test_with_the_write_cache_off_a_write_through_aio_asks_for_it_too(target, calls, controller, io):
    controller.set_feature(Feature.WRITE_CACHE, 0)
    assert flags_given_to_aio(target, calls, lambda: io.write(0, BLOCK)) & RWF_DSYNC


@pytest.mark.usefixtures("written")
def test_a_fua_write_that_the_kernel_fails_counts_as_a_failed_sync(target, subsystem, calls, io, kind):
    with target.proc("mem").open("r+b") as memory:

        def take_buffer_away(call):
            os.pwrite(memory.fileno(), bytes(8), first_iocb(memory, call) + 24)
            call.proceed()

        with calls.handling(trap.IO_SUBMIT, take_buffer_away):
            status = io.status(nvme.write(0, BLOCK, fua=True))
    require(status != Status.SUCCESS, "the file system takes no AIO")
    assert status == io.status(nvme.flush()) == Status.WRITE_FAULT
    delete_damaged_disk(target, subsystem, kind)
