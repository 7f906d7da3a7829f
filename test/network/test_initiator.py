"""Outgoing connections on real NIC queues. The far target runs in the other namespace."""

import os
import socket

import pytest
from harness import kernel
from harness.generator import Generator
from harness.remote import attach, outgoing_descriptors
from harness.target import sock_options
from harness.util import MIB, free_port, require, wait_until
from harness.veth import HOST_ADDRESS, Veth, busy_polled_packets


@pytest.fixture
def far(start_target):
    with Veth() as veth:
        # Polling takes a veth's packets only if their sender runs at the same time, on another CPU.
        core = f"0@{max(os.sched_getaffinity(0))}"
        server = start_target("--lcores", core, reactors=None, prepare=veth.enter_host)
        yield server.export(server.malloc(16 * MIB), address=(HOST_ADDRESS, free_port()))
        server.kill()


@pytest.fixture
def load_through(start_target, far):
    """Starts a host in a placement mode. Gives it, and the verified I/O that keeps its connections busy."""
    started = []

    def start(mode):
        near = start_target(reactors=1, startup=sock_options(enable_placement_id=mode))
        started.append(near)
        attach(near, far, queues_per_core=8)
        return near, Generator(near.export("Farn1"), "-V -y -c 2 -q 8 -r 50")

    yield start
    for near in started:
        near.stop()


def io_socket_options(near, far, option):
    """Leaves out the admin queue, whose socket no reactor has."""
    values = []
    for descriptor in outgoing_descriptors(near, far):
        with kernel.copy_of_socket(near, descriptor) as sock:
            if sock.getsockname()[1] != admin_port(far):
                values.append(sock.getsockopt(socket.SOL_SOCKET, option))
    assert len(values) == 8
    return set(values)


def admin_port(far):
    (port,) = (int(row["peer_address"]["trsvcid"]) for row in far.qpairs() if not row["qid"])
    return port


def test_mode_0_neither_polls_nor_marks(load_through, far):
    near, load = load_through(0)
    before = busy_polled_packets()
    with load:
        wait_until(lambda: 0 not in io_socket_options(near, far, kernel.SO_INCOMING_NAPI_ID), "there are IDs")
        wait_until(lambda: near.rpc("bdev_get_iostat")["bdevs"][0]["num_read_ops"] > 2000, "there are reads")
    assert busy_polled_packets() == before
    assert (
        io_socket_options(near, far, kernel.SO_BUSY_POLL)
        == io_socket_options(near, far, socket.SO_MARK)
        == {0}
    )


def test_mode_1_polls_the_queues_of_outgoing_connections(load_through, far):
    require(len(os.sched_getaffinity(0)) > 1, "this needs two CPUs")
    near, load = load_through(1)
    before = busy_polled_packets()
    with load:
        wait_until(lambda: io_socket_options(near, far, kernel.SO_BUSY_POLL) == {25}, "every socket polls")
        wait_until(lambda: busy_polled_packets() > before, "polling has taken packets")
        (reactor,) = near.rpc("sock_get_placement")["reactors"]
    ids = io_socket_options(near, far, kernel.SO_INCOMING_NAPI_ID)
    assert {queue["napi_id"] for queue in reactor["queues"]} == ids
    assert io_socket_options(near, far, socket.SO_MARK) == {0}


def test_mode_3_marks_a_reactors_connections_with_one_nic_queue(load_through, far):
    near, load = load_through(3)
    with load:
        wait_until(lambda: 0 not in io_socket_options(near, far, socket.SO_MARK), "every socket has a mark")
        wait_until(lambda: io_socket_options(near, far, kernel.SO_BUSY_POLL) == {25}, "every socket polls")
    (mark,) = io_socket_options(near, far, socket.SO_MARK)
    assert mark in io_socket_options(near, far, kernel.SO_INCOMING_NAPI_ID)
