"""Which reactor gets a connection, and the options of its socket."""

import os
import socket
from collections import Counter
from contextlib import contextmanager

import pytest
from harness import kernel, nvme
from harness.generator import Generator
from harness.target import sock_options
from harness.util import KIB, require, wait_until

NONE, NAPI_ID, INCOMING_CPU = 0, 1, 2


def cores(subsystem):
    return {row["qid"]: row["core"] for row in subsystem.qpairs()}


@contextmanager
def running_on(cpu):
    """On loopback, a connection's incoming CPU is the one that its sender runs on."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {cpu})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("mode", [NONE, NAPI_ID])
def test_connections_with_no_id_go_to_the_least_loaded_reactor(start_target, mode):
    target = start_target(reactors=3, startup=sock_options(enable_placement_id=mode))
    subsystem = target.export(target.null())
    controller = subsystem.connect()
    queues = [controller.io_queue() for _ in range(11)]
    placed = cores(subsystem)
    assert Counter(placed.values()) == {0: 4, 1: 4, 2: 4}
    assert {row["napi_id"] for row in subsystem.qpairs()} == {0}  # loopback has none

    # Taking turns would spread the next four evenly instead of filling the gap.
    emptied = (placed[0] + 1) % 3
    for io in queues:
        if placed[io.qid] == emptied:
            io.close()
    wait_until(lambda: target.connection_count() == 8, "the queues are gone")
    newcomers = [controller.io_queue() for _ in range(4)]
    assert Counter(cores(subsystem).values()) == {0: 4, 1: 4, 2: 4}
    assert all(io.read(0, 1) == bytes(512) for io in newcomers)


def test_connections_from_one_cpu_share_a_reactor(start_target):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    require(len(cpus) == 2, "telling CPUs apart takes two")
    target = start_target(startup=sock_options(enable_placement_id=INCOMING_CPU))
    subsystem = target.export(target.null())
    with running_on(cpus[0]):
        controller = subsystem.connect()
    origins = {0: cpus[0]}
    for cpu in (cpus[index] for index in (0, 0, 1, 0, 1, 1, 0, 0)):
        with running_on(cpu):
            origins[controller.io_queue().qid] = cpu
    pairs = {(origins[qid], core) for qid, core in cores(subsystem).items()}
    assert len(pairs) == len({core for _, core in pairs}) == 2


def test_accepted_sockets_have_the_priority_and_no_delay(start_target):
    target = start_target(transport={"sock_priority": 3})
    io = target.export(target.null()).connect().io_queue()
    with kernel.copy_of_socket(target, target.descriptor_for(io)) as accepted:
        assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY) == 3
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_busy_connections_with_no_id_are_spread_when_others_leave(start_target):
    target = start_target()
    subsystem = target.export(target.malloc())
    fillers = [subsystem.queue() for _ in range(10)]
    for filler in fillers[1::2]:
        filler.close()
    wait_until(lambda: target.connection_count() == 5, "one reactor is empty")

    def busy():
        return [row["busy_connections"] for row in target.rpc("sock_get_placement")["reactors"]]

    with Generator(subsystem, "-V -y -c 4 -q 8 -r 50") as load:
        wait_until(lambda: busy() == [2, 2], "each reactor has half of the load")
        wait_until(lambda: target.rpc("bdev_get_iostat")["bdevs"][0]["num_read_ops"], "there are reads")
    assert load.result["verified"] > 0


def test_a_move_keeps_half_received_and_half_sent_commands(start_target, disk_file, rng):
    target = start_target()
    subsystem = target.export(target.aio(disk_file), target.malloc())
    controller = subsystem.connect()
    queues = [controller.io_queue(receive_buffer=256 * KIB) for _ in range(7)]
    data, before = rng.randbytes(128 * KIB), cores(subsystem)
    stay = [io for io in queues if before[io.qid] != before[0]]
    work = []
    for io in stay:
        for nsid in (1, 2):
            io.write(0, data, nsid)
        # The first large reply is sent without a copy, and no connection moves until its host has taken that.
        assert io.read(0, 256) == data
        write = io.submit(nvme.write(256 * io.qid, data), withhold=True)
        io.wait_r2t(write)
        reads = io.submit_all([nvme.read(0, 256, 1 + n % 2) for n in range(48)])
        cut, raw = io.prepare(nvme.write(7000 + 8 * io.qid, data[: 4 * KIB]))
        io.send(raw[:1000])
        work.append((io, write, reads, cut, raw[1000:]))
    for io in set(queues) - set(stay):
        io.close()
    wait_until(lambda: any(cores(subsystem)[io.qid] == before[0] for io in stay), "one of them has moved")
    for io, write, reads, cut, rest in work:
        io.send(rest)
        io.release(write)
        assert all(io.wait(request).status == 0 for request in (write, cut, *reads))
        assert all(request.data == data for request in reads)
        assert io.read(256 * io.qid, 256) == data and io.read(7000 + 8 * io.qid, 8) == data[: 4 * KIB]
