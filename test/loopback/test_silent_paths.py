"""A host gives up a path without the target seeing it, and writes again. The old write must not undo that."""

import time

import pytest
from harness import nvme
from harness.nvme import Status
from harness.restarts import away, marked_file
from harness.sharing import DONE, on_two_reactors, settle, stays_pending
from harness.stalls import process_stalled, reactor_stalled
from harness.util import KIB, wait_until

OLD, NEW, ZEROS = b"o" * 512, b"n" * 512, bytes(512)
WRITES = {
    "write": [nvme.write(8, OLD)],
    "zeroes": [nvme.write_zeroes(8, 1)],
    "discard": [nvme.dataset_management([(8, 1)])],
    "copy": [nvme.copy(8, [(0, 1)])],
    "fused": nvme.compare_and_write(8, ZEROS, OLD),
}


def time_out():
    """The shortest wait after which a host may give a write up. A longer one does no harm."""
    time.sleep(0.5)


@pytest.fixture
def faulty(target):
    """Makes error disks, which let go of their I/O when the test ends."""
    made = []

    def make(lower):
        made.append(target.faulty(lower))
        return made[-1]

    yield make
    for name in made:
        target.inject(name, "clear")


def test_each_kind_of_slow_write_holds_back_each_kind_of_later_one(target, faulty):
    cases = []
    for old, new in zip(WRITES, [*WRITES][1:] + ["write"], strict=True):
        disk = faulty(target.malloc())
        dead, alive = on_two_reactors(target.export(disk))
        target.inject(disk, {"zeroes": "write_zeroes", "discard": "unmap"}.get(old, "write"))
        dead.submit_all(WRITES[old])
        settle(dead)
        cases.append((disk, alive, new))
    time_out()
    for disk, alive, new in cases:
        requests = alive.submit_all(WRITES[new])
        alive.write(9, NEW)  # other blocks do not wait
        assert stays_pending(alive, requests[-1]), new
        target.inject(disk, "clear")
        assert [alive.wait(request).status for request in requests] == DONE[: len(requests)]


def test_a_discard_of_scattered_blocks_is_not_ordered_with_those_in_between(target, faulty):
    disk = faulty(target.malloc())
    one, other = on_two_reactors(target.export(disk))
    target.inject(disk, "write")
    slow = one.submit(nvme.write(50, OLD))
    withheld = one.submit(nvme.write(64, OLD * 32), withhold=True)
    one.wait_r2t(withheld)
    time_out()
    other.run(nvme.dataset_management([(49, 1), (51, 1), (900, 1)]))
    one.release(withheld)
    one.finish(withheld)
    target.inject(disk, "unmap")
    discard = one.submit(nvme.dataset_management([(200, 8), (20, 0), (8, 2)]))
    settle(one)
    time_out()
    for lba, count in (10, 20), (199, 1):
        other.write(lba, NEW * count)
    held = other.submit_all([nvme.write(9, NEW), nvme.write(207, NEW)])
    assert all(stays_pending(other, request) for request in held)
    target.inject(disk, "clear")
    for io, request in (one, slow), (one, discard), (other, held[0]), (other, held[1]):
        io.finish(request)
    assert other.read(9, 1) == other.read(207, 1) == NEW


@pytest.mark.parametrize("waits_for", ["limit", "lock"])
def test_a_write_that_waits_in_the_target_holds_back_later_ones(target, faulty, waits_for):
    disk = faulty(target.malloc())
    dead, alive = on_two_reactors(target.export(disk))
    if waits_for == "limit":
        target.rpc("bdev_set_qos_limit", name=disk, w_mbytes_per_sec=1)
        ahead = dead.submit_all([nvme.write(2048, bytes(128 * KIB))] * 16)
        dead.wait_r2t(ahead[-1])
    else:
        target.inject(disk, "write")
        dead.submit(nvme.copy(7, [(0, 1)]))
    dead.submit(nvme.write(7, OLD * 2))
    settle(dead)
    time_out()
    newer = alive.submit(nvme.write(8, NEW))
    alive.is_quiet(0.4)  # time to overtake
    target.rpc("bdev_set_qos_limit", name=disk, w_mbytes_per_sec=0)
    target.inject(disk, "clear")
    alive.finish(newer)
    wait_until(lambda: alive.read(7, 1) == OLD, "the old write has landed")
    assert alive.read(8, 1) == NEW


def test_a_slow_write_holds_back_those_of_another_subsystem_on_the_same_file(target, faulty, tmp_path):
    path = marked_file(tmp_path / "disk.img", b"L")
    disk = faulty(target.aio(path, shared=True))
    dead = target.export(disk).connect().io_queue()
    alive = target.export(target.aio(path, shared=True)).connect().io_queue()
    target.inject(disk, "write")
    old = dead.submit(nvme.write(8, OLD))
    settle(dead)
    time_out()
    newer = alive.submit(nvme.write(8, NEW))
    assert stays_pending(alive, newer)
    target.inject(disk, "clear")
    dead.finish(old)
    alive.finish(newer)
    assert alive.read(8, 1) == NEW


def test_a_write_on_a_reactor_that_stalls_before_it_is_slow(target, faulty):
    disk = faulty(target.malloc())
    alive, dead = on_two_reactors(target.export(disk))
    target.inject(disk, "write")
    old = dead.submit(nvme.write(8, OLD))
    settle(dead)
    with reactor_stalled(target, 1):
        time_out()
        newer = alive.submit(nvme.write(8, NEW))
        assert stays_pending(alive, newer)
    assert stays_pending(alive, newer)
    target.inject(disk, "clear")
    dead.finish(old)
    alive.finish(newer)
    assert alive.read(8, 1) == NEW


def write_until_taken(io, request):
    """As a host does after a path error."""
    if io.wait(request).status == Status.PATH_ERROR:
        io.run(request.command)
    else:
        io.finish(request)


def test_a_write_that_lies_unread_on_a_stalled_reactor(target):
    subsystem = target.export(target.malloc())
    alive, dead = on_two_reactors(subsystem)
    with reactor_stalled(target, 1):
        old = dead.submit(nvme.write(8, OLD))
        time_out()
        newer = alive.submit(nvme.write(8, NEW))
        alive.is_quiet(1)
    assert dead.wait(old).status == Status.PATH_ERROR
    write_until_taken(alive, newer)
    assert alive.read(8, 1) == NEW
    dead.write(8, OLD)  # had the host still been there, its retry would work


def test_writes_that_lie_unread_in_a_stalled_process(start_target):
    target = start_target(reactors=1)
    subsystem = target.export(target.malloc())
    alive, dead = subsystem.connect().io_queue(), subsystem.connect().io_queue()
    with process_stalled(target):
        alive.submit(nvme.flush())  # puts this path first in the reactor's next turn
        old = dead.submit(nvme.write(8, OLD))
        time_out()
        newer = alive.submit(nvme.write(8, NEW))
    alive.finish(newer)
    dead.wait(old)
    assert alive.read(8, 1) == NEW


def test_a_stall_fails_no_write_of_the_only_writer(target):
    controller = target.export(target.malloc()).connect()
    first, second = controller.io_queue(), controller.io_queue()
    with process_stalled(target):
        second.submit(nvme.flush())
        early = first.submit(nvme.write(8, OLD))
        time_out()
        late = second.submit(nvme.write(9, NEW))
    second.finish(late)
    first.finish(early)


def test_a_write_whose_data_comes_after_a_newer_write_to_its_blocks(target):
    dead, alive = on_two_reactors(target.export(target.malloc()))
    overtaken, beside = (dead.submit(nvme.write(lba, OLD * 16), withhold=True) for lba in (0, 16))
    dead.wait_r2t(beside)
    time_out()
    settle(dead)
    alive.write(8, NEW)
    dead.release(overtaken)
    dead.release(beside)
    assert dead.wait(overtaken).status == Status.PATH_ERROR
    dead.finish(beside)
    assert alive.read(8, 9) == NEW + ZEROS * 7 + OLD


def test_writes_that_are_held_for_a_late_disk(restart, tmp_path):
    target = restart()
    path = marked_file(tmp_path / "late.img", b"L")
    subsystem = target.export(target.aio(path))
    with away(path):
        subsystem.target = restart()
        pairs = [[subsystem.connect().io_queue() for _ in range(2)] for _ in range(4)]
        # Which queue is served first is not known, so there are pairs in both orders.
        pairs = [pair[:: (-1) ** lba] for lba, pair in enumerate(pairs)]
        olds = [dead.submit(nvme.write(lba, OLD)) for lba, (dead, _) in enumerate(pairs)]
        for dead, _ in pairs:
            settle(dead)
        time_out()
        news = [alive.submit(nvme.write(lba, NEW)) for lba, (_, alive) in enumerate(pairs)]
    for (dead, alive), old, newer in zip(pairs, olds, news, strict=True):
        dead.wait(old)
        write_until_taken(alive, newer)
    assert pairs[0][1].read(0, 4) == NEW * 4
