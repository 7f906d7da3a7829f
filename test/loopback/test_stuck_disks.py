"""A disk that does not answer holds up only the commands that it has."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import nvme
from harness.nvme import Status
from harness.sharing import settle, stays_pending
from harness.target import listen_address
from harness.util import KIB, wait_until

HOST = "nqn.2026-01.org.example:stuck"
ETIMEDOUT = -110


@pytest.fixture
def disk(target):
    name = target.faulty(target.malloc())
    yield name
    target.inject(name, "clear")


def hold(target, disk, io, io_type, commands):
    """Submits commands, and returns once the disk has them."""
    target.inject(disk, io_type, num=len(commands))
    requests = io.submit_all(commands)
    io.status(nvme.read(0, 1, nsid=99))  # answered at once, but only after those have been read
    return requests


def test_everything_else_answers_while_a_removal_waits(target, disk):
    subsystem = target.export(disk, target.malloc())
    controller = subsystem.connect()
    io = controller.io_queue()
    (stuck,) = hold(target, disk, io, "read", [nvme.read(0, 1)])
    with ThreadPoolExecutor(1) as pool:
        removal = pool.submit(subsystem.rpc, "nvmf_subsystem_remove_ns", nsid=1)
        wait_until(lambda: controller.active_namespaces() == [2], "the namespace is hidden")
        controller.admin.run(nvme.keep_alive())
        assert subsystem.connect().io_queue().read(0, 1, 2) == io.read(0, 1, 2) == bytes(512)
        assert len(subsystem.describe()["namespaces"]) == 1 and len(target.rpc("bdev_get_bdevs")) == 3
        assert io.status(nvme.read(0, 1)) == Status.INVALID_NAMESPACE
        assert not removal.done()
        target.inject(disk, "clear")
        assert removal.result() is True
    assert io.wait(stuck).status == Status.SUCCESS


def test_everything_else_answers_while_a_subsystems_deletion_waits(target, disk):
    doomed = target.export(disk)
    other = target.export(target.malloc(), address=doomed.address)
    controller, io = other.connect(), doomed.connect().io_queue()
    hold(target, disk, io, "read", [nvme.read(0, 1)])
    with ThreadPoolExecutor(1) as pool:
        deletion = pool.submit(doomed.rpc, "nvmf_delete_subsystem")
        io.wait_closed()
        controller.admin.run(nvme.keep_alive())
        assert other.connect().io_queue().read(0, 1) == bytes(512)
        assert [entry.subnqn for entry in other.discovery().discover()] == [other.nqn]
        assert doomed.nqn not in [row["nqn"] for row in target.rpc("nvmf_get_subsystems")]
        assert not deletion.done()
        target.inject(disk, "clear")
        assert deletion.result() is True


def test_abort_answers_at_once_that_the_disk_has_the_command(target, disk):
    controller = target.export(disk).connect()
    io = controller.io_queue()
    (write,) = hold(target, disk, io, "write", [nvme.write(0, b"a" * 512)])
    assert controller.admin.run(nvme.abort(io.qid, write.cid)).result & 1
    target.inject(disk, "clear")
    io.finish(write)
    assert io.read(0, 1) == b"a" * 512


def test_a_stuck_disk_does_not_take_the_buffers_of_another(target, disk):
    controller = target.export(disk, target.faulty(target.malloc())).connect()
    queues = [controller.io_queue() for _ in range(12)]
    target.inject(disk, "read", num=10_000)
    stuck = [(io, io.submit_all([nvme.read(0, 256)] * 100)) for io in queues]
    wait_until(
        lambda: any(row["pending_bdev_io"] for row in target.rpc("nvmf_get_stats")["poll_groups"]),
        "some wait",
    )
    assert all(io.read(0, 256, 2) == bytes(128 * KIB) for io in queues)
    target.inject(disk, "clear")
    assert all(io.wait(request).status == Status.SUCCESS for io, requests in stuck for request in requests)


@pytest.mark.parametrize("same_controller", [True, False])
def test_a_write_waits_for_an_older_one_whose_queue_has_closed(target, disk, same_controller):
    subsystem = target.export(disk)
    controller = subsystem.connect()
    old = controller.io_queue()
    hold(target, disk, old, "write", [nvme.write(7, b"O" * 1024)])
    old.reset()
    wait_until(lambda: len(subsystem.qpairs()) == 1, "the target has seen the reset")
    new = controller.io_queue(qid=1) if same_controller else subsystem.connect().io_queue()
    newer = new.submit(nvme.write(8, b"N" * 512))
    new.write(9, b"e" * 512)  # other blocks do not wait
    assert newer.status is None and new.is_quiet()
    target.inject(disk, "clear")
    new.finish(newer)
    assert new.read(7, 3) == b"O" * 512 + b"N" * 512 + b"e" * 512


def test_a_removal_that_meets_its_deadline_says_so_and_can_be_repeated(target, disk):
    subsystem = target.export(disk, allow_any_host=False)
    subsystem.rpc("nvmf_subsystem_add_host", host=HOST)
    io = subsystem.connect(hostnqn=HOST).io_queue()
    hold(target, disk, io, "write", [nvme.write(0, bytes(512))])
    error = target.rpc_error("nvmf_subsystem_remove_host", nqn=subsystem.nqn, host=HOST, timeout_ms=100)
    assert error.code == ETIMEDOUT and "draining" in error.message
    io.wait_closed()
    target.inject(disk, "clear")
    wait_until(lambda: target.connection_count() == 0, "the host has drained")
    assert subsystem.rpc("nvmf_subsystem_remove_host", host=HOST) is True
    assert (
        "not on the list"
        in target.rpc_error("nvmf_subsystem_remove_host", nqn=subsystem.nqn, host=HOST).message
    )


def test_flush_completes_only_when_the_disk_has_done_it(target, disk):
    io = target.export(disk).connect().io_queue()
    (flush,) = hold(target, disk, io, "flush", [nvme.flush()])
    assert flush.status is None and io.is_quiet()
    target.inject(disk, "clear")
    io.finish(flush)


def test_commands_on_a_disk_follow_their_queue_pair_to_another_reactor(target, disk):
    subsystem = target.export(disk)
    controller = subsystem.connect()
    queues = [controller.io_queue() for _ in range(7)]
    before = {row["qid"]: row["core"] for row in subsystem.qpairs()}
    stay = [io for io in queues if before[io.qid] != before[0]]
    work = [
        (io, hold(target, disk, io, "all", [nvme.write(io.qid, bytes([io.qid]) * 512), nvme.read(99, 64)]))
        for io in stay
    ]
    for io in set(queues) - set(stay):
        io.close()
    wait_until(
        lambda: sum(
            row["core"] == before[0] for row in subsystem.qpairs() if row["qid"] in {io.qid for io in stay}
        ),
        "one has moved",
    )
    target.inject(disk, "clear")
    for io, (write, read) in work:
        assert (io.wait(write).status, io.wait(read).data) == (Status.SUCCESS, bytes(32 * KIB))
        assert io.read(io.qid, 1) == bytes([io.qid]) * 512


def test_writes_that_wait_for_those_of_closed_queues_cost_nothing(target, disk):
    subsystem = target.export(disk)
    batches = [[nvme.write(queue * 100 + i, b"O" * 512) for i in range(100)] for queue in range(32)]
    old = subsystem.connect()
    for batch in batches:
        hold(target, disk, old.io_queue(), "write", batch)
    old.close()
    wait_until(lambda: not subsystem.controllers(), "the target has seen the host leave")
    new = subsystem.connect()
    waiting = []
    for batch in batches:
        io = new.io_queue()
        waiting += [(io, request) for request in io.submit_all(batch)]
        settle(io)
    assert all(request.status is None for _, request in waiting)
    assert target.idle_cpu_seconds() < 0.005
    target.inject(disk, "clear")
    for io, request in waiting:
        io.finish(request)


def test_closed_queues_on_a_stuck_disk_use_up_no_connections_or_controller_ids(start_target):
    target = start_target(transport={"max_connections": 4, "max_controllers": 2})
    disk = target.faulty(target.malloc())
    subsystem = target.export(disk, target.malloc(), min_cntlid=1, max_cntlid=2)
    try:
        for _ in range(8):
            with subsystem.connect() as controller:
                io = controller.io_queue()
                hold(target, disk, io, "read", [nvme.read(0, 1)])
                assert io.read(0, 1, nsid=2) == bytes(512)
            wait_until(lambda: target.connection_count() == 0, "the target has seen the host leave")
    finally:
        target.inject(disk, "clear")


def test_a_disk_that_has_too_many_commands_of_closed_queues_gets_no_more(target, disk):
    def set_state(state):
        address = listen_address(subsystem.address)
        subsystem.rpc("nvmf_subsystem_listener_set_ana_state", listen_address=address, ana_state=state)

    subsystem = target.export(disk, target.malloc(), ana_reporting=True)
    with subsystem.connect() as old:
        for _ in range(41):
            hold(target, disk, old.io_queue(), "read", [nvme.read(0, 1)] * 100)
    wait_until(lambda: target.connection_count() == 0, "the target has seen the host leave")
    wait_until(lambda: "commands of closed queues" in target.log(), "it has counted them")
    controller = subsystem.connect()
    io = controller.io_queue()
    aborted, held = io.submit_all([nvme.read(0, 1)] * 2)
    assert stays_pending(io, held) and io.read(0, 1, nsid=2) == bytes(512)
    controller.admin.run(nvme.abort(io.qid, aborted.cid))
    assert io.wait(aborted).status == Status.ABORT_REQUESTED
    set_state("inaccessible")
    assert io.wait(held).status == Status.ANA_INACCESSIBLE
    set_state("optimized")
    held = io.submit(nvme.read(0, 1))
    assert stays_pending(io, held)
    target.inject(disk, "clear")
    io.finish(held)
