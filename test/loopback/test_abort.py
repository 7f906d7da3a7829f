"""Abort returns at once and tells the truth. Bit 0 of its result is set if nothing was aborted."""

import pytest
from harness import nvme
from harness.nvme import Status
from harness.util import KIB, MIB


def aborts(controller, qid, cid):
    return not controller.admin.run(nvme.abort(qid, cid)).result & 1


@pytest.mark.parametrize("qid", [0, 1, 2, 0xFFFF])
def test_a_command_that_does_not_exist_is_not_aborted(controller, io, qid):
    assert not aborts(controller, qid, 0x4242)
    assert io.read(0, 1) == bytes(512)


def test_a_held_event_request_is_aborted(controller):
    kept, dropped = controller.watch(0), controller.watch(0)
    assert aborts(controller, 0, dropped.cid)
    assert controller.admin.wait(dropped).status == Status.ABORT_REQUESTED
    assert kept.status is None


def test_another_controllers_command_is_out_of_reach(subsystem, controller):
    request = controller.watch(0)
    assert not aborts(subsystem.connect(), 0, request.cid)
    assert controller.admin.is_quiet()


def test_write_data_may_arrive_after_an_abort(controller, io, rng):
    data = rng.randbytes(16 * KIB)
    request = io.submit(nvme.write(0, data), withhold=True)
    io.wait_r2t(request)
    assert not aborts(controller, io.qid, request.cid)
    io.release(request)
    io.finish(request)
    assert io.read(0, 32) == data


def test_each_verdict_matches_what_becomes_of_the_write(target):
    # Enough withheld data that some of these writes are likely to be waiting for a buffer.
    controller = target.export(target.malloc(16 * MIB)).connect()
    io = controller.io_queue()
    data = b"w" * 128 * KIB
    requests = io.submit_all((nvme.write(256 * n, data) for n in range(127)), withhold=True)
    io.wait_r2t(requests[0])
    verdicts = [n % 3 == 0 and aborts(controller, io.qid, request.cid) for n, request in enumerate(requests)]
    for request in requests:
        io.release(request)
    statuses = [io.wait(request).status for request in requests]
    assert statuses == [Status.ABORT_REQUESTED if aborted else Status.SUCCESS for aborted in verdicts]
    assert [io.read(256 * n, 1) == bytes(512) for n in range(127)] == verdicts
