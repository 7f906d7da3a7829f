"""Writes that only a remote controller's cache has, when that controller has been away."""

import random

import pytest
from harness import nvme
from harness.nvme import Io, Status
from harness.remote import attach, path, wait_for_state
from harness.scripted import BLOCK, NAMESPACE, response
from harness.sharing import host_nqn, on_two_reactors
from harness.util import KIB, MIB, wait_until

DATA = b"d" * BLOCK
WRITE_FAULT = Status.WRITE_FAULT


def interrupt(near, far, lost_block=None):
    """Ends the connections, and perhaps loses one block meanwhile."""
    resets = path(near)["resets"]
    if lost_block is not None:
        far.disk[lost_block * BLOCK : (lost_block + 1) * BLOCK] = b"o" * BLOCK
    far.hang_up()
    wait_for_state(near, "enabled", resets=resets + 1)


def flushes(queue):
    return [queue.status(nvme.flush()) for _ in range(2)]


def test_flush_fails_if_and_only_if_an_unflushed_block_is_lost(scripted, near):
    dice, subsystem = random.Random(14), near.export(*attach(near, scripted))
    queues = on_two_reactors(subsystem)
    for round_number in range(8):
        unflushed = set()
        for _ in range(30):
            lba, count, kind = dice.randrange(400), dice.choice([1, 3, 8, 21]), dice.randrange(8)
            data = dice.randbytes(count * BLOCK)
            write = nvme.write(lba, data, fua=kind == 1) if kind else nvme.write_zeroes(lba, count)
            dice.choice(queues).run(write)
            blocks = set(range(lba, lba + count))
            unflushed = unflushed - blocks if kind == 1 else unflushed | blocks
        is_lost = round_number % 2
        candidates = unflushed if is_lost else set(range(421)) - unflushed
        interrupt(near, scripted, dice.choice(sorted(candidates)))
        assert flushes(queues[0]) == [WRITE_FAULT * is_lost, 0]


def test_a_flush_that_is_outstanding_reports_the_loss(scripted, near):
    queue = near.export(*attach(near, scripted)).connect().io_queue()
    queue.write(0, DATA)
    scripted.script = lambda _, command: b"" if command.qid else None
    flush = queue.submit(nvme.flush())
    wait_until(lambda: scripted.io_commands()[-1].opcode == Io.FLUSH, "the Flush is outstanding")
    scripted.script = lambda *_: None
    interrupt(near, scripted, 0)
    assert (queue.wait(flush).status, flush.do_not_retry) == (WRITE_FAULT, True)


def test_a_second_outage_is_checked_too(scripted, near):
    queue = near.export(*attach(near, scripted)).connect().io_queue()
    queue.write(0, DATA)
    interrupt(near, scripted)
    assert queue.read(0, 1) == DATA
    interrupt(near, scripted, 0)
    assert flushes(queue) == [WRITE_FAULT, 0]


@pytest.mark.parametrize("cause", ["outage", "failed Flush"])
def test_every_host_hears_of_a_loss_once_even_after_a_shutdown(scripted, own_target, cause):
    def connect(number):
        return subsystem.connect(hostnqn=host_nqn(number))

    def fail_one_flush(link, command):
        if command.qid and command.opcode == Io.FLUSH:
            scripted.script = lambda *_: None
            return response(link.framer, command.cid, WRITE_FAULT)

    near = own_target(reactors=1)
    subsystem = near.export(near.delay(*attach(near, scripted)))
    hosts = [connect(number) for number in range(3)]
    queues = [host.io_queue() for host in hosts]
    for lba, queue in enumerate(queues):
        queue.write(lba, DATA)
    if cause == "outage":
        interrupt(near, scripted, 1)
    else:
        scripted.script = fail_one_flush
    hosts[0].admin.run(
        nvme.property_set(nvme.Property.CC, hosts[0].get_property(nvme.Property.CC) | nvme.CC_SHUTDOWN)
    )
    wait_until(lambda: hosts[0].get_property(nvme.Property.CSTS) & nvme.CSTS_FATAL, "the shutdown has failed")
    hosts[0].close()
    assert flushes(connect(3).io_queue()) == [0, 0]
    assert queues[2].status(nvme.flush(nvme.ALL_NAMESPACES)) == WRITE_FAULT
    assert flushes(queues[2]) == [0, 0]
    assert flushes(queues[1]) == flushes(connect(0).io_queue()) == [WRITE_FAULT, 0]


def test_a_host_that_never_flushes_does_not_outgrow_the_journal(scripted, own_target):
    near = own_target(reactors=1)
    scripted.namespaces[1] = NAMESPACE | {"nsze": 8 * MIB // BLOCK}
    scripted.disk = bytearray(8 * MIB)
    queue = near.export(*attach(near, scripted)).connect().io_queue()

    def flush_count():
        return sum(command.opcode == Io.FLUSH for command in scripted.io_commands())

    def has_flushed(count):
        queue.write(0, DATA)
        return flush_count() >= count

    for number in range(1, 4):
        for _ in range(16):  # half a journal
            queue.run(nvme.write_zeroes(0, 4 * MIB // BLOCK))
        wait_until(lambda goal=number: has_flushed(goal), "the initiator flushes by itself")
    queue.write(0, b"d" * 64 * KIB)
    interrupt(near, scripted)
    assert queue.status(nvme.flush()) == Status.SUCCESS and flush_count() <= 7


@pytest.mark.parametrize("far_is", ["there", "away", "back without the write"])
def test_the_daemons_exit_flushes_or_says_that_it_could_not(scripted, start_target, far_is):
    near = start_target(reactors=1)
    queue = near.export(*attach(near, scripted)).connect().io_queue()
    queue.write(0, DATA)
    if far_is == "away":
        scripted.hangs_up = True
        scripted.hang_up()
        wait_for_state(near, "resetting")
    elif far_is != "there":
        interrupt(near, scripted, 0)
        queue.read(0, 1)
    near.close_hosts()
    near.process.terminate()
    assert near.wait_exit() == (far_is == "back without the write")
    assert ("last writes to controller" in near.log()) == (far_is != "there")
    assert (scripted.io_commands()[-1].opcode == Io.FLUSH) == (far_is == "there")
