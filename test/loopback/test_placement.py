"""Which reactor gets a connection, and the options of its socket."""

import ctypes
import os
import socket
from collections import Counter
from contextlib import contextmanager

import pytest
from harness.util import require, wait_until

NONE, NAPI_ID, INCOMING_CPU = 0, 1, 2


def placing(mode):
    implementation = os.environ.get("NVL_SOCK_IMPL") or "posix"
    return [("sock_impl_set_options", {"impl_name": implementation, "enable_placement_id": mode})]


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
    target = start_target(reactors=3, startup=placing(mode))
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
    assert [cores(subsystem)[io.qid] for io in newcomers] == [emptied] * 4
    assert all(io.read(0, 1) == bytes(512) for io in newcomers)


def test_connections_from_one_cpu_share_a_reactor(start_target):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    require(len(cpus) == 2, "telling CPUs apart takes two")
    target = start_target(startup=placing(INCOMING_CPU))
    subsystem = target.export(target.null())
    with running_on(cpus[0]):
        controller = subsystem.connect()
    origins = {0: cpus[0]}
    for cpu in (cpus[index] for index in (0, 0, 1, 0, 1, 1, 0, 0)):
        with running_on(cpu):
            origins[controller.io_queue().qid] = cpu
    pairs = {(origins[qid], core) for qid, core in cores(subsystem).items()}
    assert len(pairs) == len({core for _, core in pairs}) == 2


def targets_end_of(target, queue):
    """A duplicate of the target's socket for this connection."""
    pidfd_getfd, libc = 438, ctypes.CDLL(None, use_errno=True)
    pidfd = os.pidfd_open(target.process.pid)
    try:
        copy = libc.syscall(pidfd_getfd, pidfd, target.descriptor_for(queue), 0)
    finally:
        os.close(pidfd)
    if copy < 0:
        pytest.skip(f"pidfd_getfd: {os.strerror(ctypes.get_errno())}")
    return socket.socket(fileno=copy)


def test_accepted_sockets_have_the_priority_and_no_delay(start_target):
    target = start_target(transport={"sock_priority": 3})
    with targets_end_of(target, target.export(target.null()).connect().io_queue()) as accepted:
        assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY) == 3
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
