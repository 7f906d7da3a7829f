"""Fused Compare and Write."""

from dataclasses import replace

import pytest
from harness import nvme, remote
from harness.nvme import Status, compare_and_write
from harness.sharing import DIFFERENT, DONE, count_up, on_two_reactors, settle, stays_pending
from harness.util import KIB, SANITIZED, wait_until

ZERO, OLD, NEW = bytes(512), b"o" * 512, b"n" * 512


def test_it_writes_only_what_compared_equal(controller, io):
    assert controller.identify().fuses == 1
    assert io.statuses(compare_and_write(5, ZERO[:-1] + b"x", NEW)) == DIFFERENT
    assert io.read(5, 1) == ZERO
    assert io.statuses(compare_and_write(5, ZERO * 16, NEW * 16)) == DONE
    assert io.read(4, 18) == ZERO + NEW * 16 + ZERO


@pytest.mark.parametrize("late", [(0,), (1,), (0, 1), (1, 0)])
def test_pairs_are_made_as_commands_arrive_whenever_their_data_does(io, late):
    commands = compare_and_write(0, ZERO, NEW)
    pair = [io.submit(command, withhold=half in late) for half, command in enumerate(commands)]
    for half in late:
        io.wait_r2t(pair[half])
    assert io.statuses(compare_and_write(1, ZERO, OLD)) == DONE
    for half in late:
        assert io.read(0, 1) == ZERO and [request.status for request in pair] == [None, None]
        io.release(pair[half])
    assert [io.wait(request).status for request in pair] == DONE and io.read(0, 2) == NEW + OLD


COMPARE, WRITE = compare_and_write(0, ZERO, NEW)
MISSING, INVALID = Status.MISSING_FUSED, Status.INVALID_FIELD
MISTAKES = {
    "no first": ([WRITE], [MISSING]),
    "no second": ([COMPARE, nvme.flush()], [MISSING, 0]),
    "apart": ([COMPARE, nvme.flush(), WRITE], [MISSING, 0, MISSING]),
    "two firsts": ([COMPARE, *compare_and_write(9, ZERO, NEW)], [MISSING, 0, 0]),
    "reserved value": ([replace(WRITE, fuse=3)], [INVALID]),
    "other block": ([COMPARE, compare_and_write(1, ZERO, NEW)[1]], [INVALID] * 2),
    "other length": ([COMPARE, compare_and_write(0, ZERO, NEW * 2)[1]], [INVALID] * 2),
    "other namespace": ([COMPARE, replace(WRITE, nsid=2)], [INVALID] * 2),
    "other second": ([COMPARE, replace(nvme.read(0, 1), fuse=2)], [INVALID] * 2),
    "other first": ([replace(nvme.read(0, 1), fuse=1), WRITE], [INVALID, Status.FAILED_FUSED]),
    "out of range": (compare_and_write(1 << 40, ZERO, NEW), [Status.LBA_OUT_OF_RANGE, Status.FAILED_FUSED]),
    "no namespace": (
        compare_and_write(0, ZERO, NEW, nsid=2),
        [Status.INVALID_NAMESPACE, Status.FAILED_FUSED],
    ),
    "too long": (compare_and_write(0, ZERO * 17, NEW * 17), [Status.ATOMIC_UNIT_EXCEEDED] * 2),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_pair_writes_nothing(io, mistake):
    commands, statuses = MISTAKES[mistake]
    assert io.statuses(commands) == statuses
    assert io.read(0, 2) == ZERO * 2 and io.statuses([COMPARE, WRITE]) == DONE


def test_admin_commands_cannot_be_fused(controller):
    pair = [replace(nvme.keep_alive(), fuse=fuse) for fuse in (1, 2)]
    assert controller.admin.statuses(pair) == [INVALID] * 2


def test_a_waiting_half_can_be_aborted_or_left_behind(controller, io):
    first = io.submit(COMPARE)
    second = io.submit(WRITE, withhold=True)
    io.wait_r2t(second)
    assert controller.admin.run(nvme.abort(io.qid, first.cid)).result & 1 == 0
    io.release(second)
    assert (io.wait(first).status, io.wait(second).status) == (Status.ABORT_REQUESTED, Status.FAILED_FUSED)
    io.submit(COMPARE)
    io.wait_r2t(io.submit(WRITE, withhold=True))
    io.reset()
    assert controller.io_queue().statuses([COMPARE, WRITE]) == DONE


def test_a_compare_without_its_write_holds_up_nothing(subsystem, controller, io):
    alone = io.submit(COMPARE)
    other = controller.io_queue()
    other.write(0, OLD)
    assert other.statuses(compare_and_write(0, OLD, NEW)) == DONE
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    io.status(nvme.flush())
    assert io.wait(alone).status in (MISSING, Status.INVALID_NAMESPACE)  # the latter if it came that late


@pytest.mark.parametrize(
    ("failing", "statuses"), [("read", [0x281, Status.FAILED_FUSED]), ("write", [0, 0x281])]
)
def test_a_disks_failure_goes_to_its_half(target, failing, statuses):
    disk = target.faulty(target.malloc())
    io = target.export(disk).connect().io_queue()
    target.inject(disk, failing, "nvme_failure", nvme_sct=2, nvme_sc=0x81)
    assert io.statuses([COMPARE, WRITE]) == statuses and io.statuses([COMPARE, WRITE]) == DONE


def test_it_can_be_withheld(own_target):
    target = own_target(transport={"masked_fuses": ["fcws"]})
    controller = target.export(target.malloc()).connect()
    assert controller.identify().fuses == 0
    assert controller.io_queue().statuses([COMPARE, WRITE]) == [INVALID] * 2


@pytest.fixture
def held(target):
    """Two hosts on two reactors, and a disk that can hold I/O. Block 0 holds OLD."""
    disk = target.faulty(target.malloc())
    one, two = on_two_reactors(target.export(disk))
    one.write(0, OLD)
    return disk, one, two


OTHER_WRITES = {
    "write": ("write", nvme.write(0, ZERO * 2)),
    "zeroes": ("write_zeroes", nvme.write_zeroes(0, 2)),
    "deallocate": ("unmap", nvme.dataset_management([(0, 2)])),
    "copy": ("write", nvme.copy(0, [(8, 2)])),
}


@pytest.mark.parametrize("kind", OTHER_WRITES)
def test_it_waits_for_a_write_that_another_reactor_has_begun(target, held, kind):
    (disk, one, two), (io_type, command) = held, OTHER_WRITES[kind]
    target.inject(disk, io_type)
    earlier = one.submit(command)
    settle(one)
    pair = two.submit_all(compare_and_write(0, OLD, NEW))
    assert two.statuses(compare_and_write(2, ZERO, NEW)) == DONE and stays_pending(two, pair[0])
    target.rpc("bdev_error_resume_pending", name=disk)
    one.finish(earlier)
    assert [two.wait(request).status for request in pair] == DIFFERENT and two.read(0, 1) == ZERO


@pytest.mark.parametrize("kind", OTHER_WRITES)
def test_no_write_lands_between_its_halves(target, held, kind):
    disk, one, two = held
    target.inject(disk, "write")
    pair = one.submit_all(compare_and_write(0, OLD, NEW))
    wait_for_reads(target, disk)
    settle(one)
    later = two.submit(OTHER_WRITES[kind][1])
    two.write(2, NEW)
    assert stays_pending(two, later) and two.read(0, 1) == OLD
    target.rpc("bdev_error_resume_pending", name=disk)
    assert [one.wait(request).status for request in pair] == DONE
    two.finish(later)
    assert two.read(0, 1) == ZERO


def wait_for_reads(target, disk):
    """Until the pair has compared."""
    wait_until(lambda: target.rpc("bdev_get_iostat", name=disk)["bdevs"][0]["num_read_ops"], "it has read")


def test_two_hosts_lose_no_increment(subsystem):
    each = 500 if SANITIZED else 10_000
    assert count_up(on_two_reactors(subsystem), each) == 2 * each


@pytest.mark.parametrize("kind", ["aio", "uring", "stacked", "remote"])
def test_it_is_atomic_on_every_back_end(near, own_target, disk_file, kind):
    if kind == "remote":
        far = own_target(reactors=1)
        (disk,) = remote.attach(near, far.export(far.malloc(block_size=4 * KIB)))
    elif kind == "stacked":
        disk = near.faulty(near.delay(near.malloc(block_size=4 * KIB), 20, 50))
    else:
        disk = getattr(near, kind)(disk_file, 4 * KIB)
    assert count_up(on_two_reactors(near.export(disk)), 64, 4 * KIB) == 128
