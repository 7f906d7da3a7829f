"""Fused Compare and Write on a disk that has other hosts."""

import pytest
from harness import nvme
from harness.nvme import Io, Status, compare_and_write
from harness.remote import attach, queue_to, wait_for_state
from harness.scripted import response
from harness.sharing import DIFFERENT, DONE, count_up
from harness.util import wait_until

ZERO, OLD, NEW = bytes(512), b"o" * 512, b"n" * 512
INTERRUPTED = [Status.PATH_ERROR, Status.FAILED_FUSED]


@pytest.fixture
def fusing(scripted):
    """It offers fused commands. Each test scripts their answers."""
    scripted.controller |= {"oncs": 0xD, "fuses": 1}
    return scripted


def test_two_gateways_lose_no_increment(near, own_target):
    far = own_target(reactors=1)
    exported = far.export(far.delay(far.malloc(), 200, 200))
    # The small queue makes pairs wait for two free slots.
    queues = [queue_to(near, exported), queue_to(own_target(reactors=1), exported, io_queue_size=5)]
    assert count_up(queues, 100) == 200
    assert queues[0].statuses(compare_and_write(2, OLD, NEW)) == DIFFERENT
    too_long = compare_and_write(2, ZERO * 2, NEW * 2)
    assert queues[0].statuses(too_long) == [Status.ATOMIC_UNIT_EXCEEDED, Status.FAILED_FUSED]
    assert queues[1].read(2, 2) == ZERO * 2
    assert queues[1].statuses(compare_and_write(2, ZERO, NEW)) == DONE


def test_they_are_withheld_if_the_far_controller_has_none(scripted, own_target):
    near = own_target(reactors=1)
    controller = near.export(near.faulty(attach(near, scripted)[0])).connect()
    assert controller.identify().fuses == 0
    assert controller.io_queue().statuses(compare_and_write(0, ZERO, NEW)) == [Status.INVALID_FIELD] * 2
    assert not scripted.io_commands()


def test_none_goes_to_a_controller_that_has_come_back_without_them(fusing, near):
    queue = queue_to(near, fusing)
    fusing.controller["fuses"] = 0
    near.rpc("bdev_nvme_reset_controller", name="Far")
    assert queue.statuses(compare_and_write(0, ZERO, NEW)) == [Status.INVALID_FIELD, Status.FAILED_FUSED]
    assert not fusing.io_commands()


@pytest.mark.parametrize(
    ("left", "is_lost"), [(OLD, False), (NEW, False), (ZERO, True)], ids=["old", "new", "lost"]
)
def test_an_unanswered_pair_is_not_repeated_and_hides_no_loss(fusing, near, left, is_lost):
    queue = queue_to(near, fusing)
    queue.write(0, OLD)
    fusing.script = lambda _, command: b"" if command.qid else None
    pair = queue.submit_all(compare_and_write(0, OLD, NEW))
    wait_until(lambda: len(fusing.io_commands()) == 3, "the pair has arrived")
    fusing.script = lambda *_: None
    fusing.disk[:512] = left
    fusing.hang_up()
    assert [queue.wait(request).status for request in pair] == INTERRUPTED
    assert bool(queue.status(nvme.flush())) == is_lost
    assert queue.read(0, 1) == left
    assert [command.opcode for command in fusing.io_commands()].count(Io.WRITE) == 2


@pytest.mark.parametrize("statuses", [DONE, DIFFERENT], ids=["done", "different"])
def test_a_loss_after_a_pair_fails_the_next_flush(fusing, near, statuses):
    def answer(link, command):
        return (
            response(link.framer, command.cid, statuses[command.opcode == Io.WRITE]) if command.qid else None
        )

    queue = queue_to(near, fusing)
    queue.write(0, OLD)
    fusing.script = answer
    assert queue.statuses(compare_and_write(0, OLD, NEW)) == statuses
    fusing.script = lambda *_: None
    fusing.disk[:512] = OLD if statuses == DONE else ZERO
    fusing.hang_up()
    wait_for_state(near, "enabled", resets=1)
    assert queue.status(nvme.flush()) != Status.SUCCESS
