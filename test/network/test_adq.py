"""Placement and busy polling over real NIC queues, judged by the kernel's own IDs and counters."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path

import pytest
from harness import kernel
from harness.generator import Generator
from harness.target import SOCK_IMPL, sock_options
from harness.util import MIB, PATIENCE, free_port, require, wait_until
from harness.veth import TARGET_ADDRESS, Veth, busy_polled_packets

VERIFIED = "-V -y -g -c 16 -q 4 -r 50"


@pytest.fixture
def veth():
    with Veth() as pair:
        yield pair


def serve(start_target, disk=None, mode=1, options=None, **more):
    target = start_target(startup=sock_options(enable_placement_id=mode, **options or {}), **more)
    bdev = target.aio(disk) if disk else target.malloc(16 * MIB)
    return target, target.export(bdev, address=(TARGET_ADDRESS, free_port()))


def kernels_view(target, subsystem):
    """For each I/O queue: its socket's NAPI ID as the kernel has it, and its row in the target's list."""
    view = []
    for row in subsystem.qpairs():
        if row["qid"]:
            descriptor = target.descriptor_for_port(int(row["peer_address"]["trsvcid"]))
            with kernel.copy_of_socket(target, descriptor) as sock:
                view.append((sock.getsockopt(socket.SOL_SOCKET, kernel.SO_INCOMING_NAPI_ID), row))
    return view


def assert_no_queue_is_shared(target, subsystem, most_queues):
    view = kernels_view(target, subsystem)
    ids = {napi_id for napi_id, _ in view}
    assert len(view) == 16 and 0 not in ids and len(ids) <= most_queues
    assert len({(napi_id, row["core"]) for napi_id, row in view}) == len(ids), view
    assert all(napi_id == row["napi_id"] for napi_id, row in view)
    assert len({row["core"] for _, row in view}) == min(len(ids), 2)


def await_placement(target, subsystem, most_queues):
    """How soon it comes is for the unit tests, which have a clock of their own."""
    time.sleep(2)  # for the flows to come on their new queues
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with suppress(AssertionError):
            return assert_no_queue_is_shared(target, subsystem, most_queues)
        time.sleep(0.2)
    return assert_no_queue_is_shared(target, subsystem, most_queues)


def has_settled(target):
    earlier = moves(target)
    time.sleep(1)
    return earlier == moves(target)


def moves(target):
    reactors = target.rpc("sock_get_placement")["reactors"]
    assert sum(row["moves_in"] for row in reactors) == sum(row["moves_out"] for row in reactors)
    return sum(row["moves_in"] for row in reactors)


@pytest.mark.parametrize("size", [4096, 32768])
@pytest.mark.parametrize("on_file", [False, True], ids=["malloc", "aio"])
def test_queue_pairs_follow_their_nic_queues_under_verified_io(veth, start_target, disk_file, on_file, size):
    target, subsystem = serve(start_target, disk_file if on_file else None)
    with Generator(subsystem, f"{VERIFIED} -s {size}", veth.on_host) as load:
        await_placement(target, subsystem, 4)
        before = moves(target)
        # Flows hash to queues by chance, so only the step to one queue is sure to move any.
        for queues in (3, 1, 2):
            veth.use_queues(queues)
            await_placement(target, subsystem, queues)
        wait_until(lambda: has_settled(target), "the moves end")
        assert before < moves(target)
        wait_until(
            lambda: target.rpc("bdev_get_iostat")["bdevs"][0]["num_read_ops"] > 1000, "there are reads"
        )
    assert load.result["verified"] > 1000


def test_reactors_without_a_queue_are_reported(veth, start_target):
    veth.use_queues(1)
    target, subsystem = serve(start_target, mode=True, reactors=3)
    with Generator(subsystem, "-y -c 4 -q 1", veth.on_host):
        wait_until(
            lambda: len(target.rpc("sock_get_placement")["idle_reactors"]) == 2, "one reactor has it all"
        )
        report = target.rpc("sock_get_placement")
        ((napi_id, row), *_) = kernels_view(target, subsystem)
    owner = report["reactors"][row["core"]]
    assert report["placement_mode"] == 1 and report["impl_name"] == SOCK_IMPL
    assert owner["queues"] == [{"napi_id": napi_id, "connections": 5}] and owner["connections"] == 5
    assert sorted([row["core"], *report["idle_reactors"]]) == [0, 1, 2]


def busy_connections(target):
    return [row["busy_connections"] for row in target.rpc("sock_get_placement")["reactors"]]


def test_by_default_queues_are_grouped_only_while_that_leaves_no_reactor_idle(veth, start_target):
    target = start_target()
    subsystem = target.export(target.malloc(16 * MIB), address=(TARGET_ADDRESS, free_port()))
    before = busy_polled_packets()
    with Generator(subsystem, VERIFIED, veth.on_host) as load:
        await_placement(target, subsystem, 4)
        veth.use_queues(1)
        wait_until(
            lambda: (
                len({napi_id for napi_id, _ in kernels_view(target, subsystem)}) == 1
                and busy_connections(target) == [8, 8]
                and has_settled(target)
            ),
            "the one queue is spread over both reactors",
        )
        veth.use_queues(4)
        await_placement(target, subsystem, 4)
    assert load.result["verified"] > 1000 and busy_polled_packets() == before


def polled_during_load(veth, subsystem):
    before = busy_polled_packets()
    Generator(subsystem, "-V -y -c 16 -q 2 -r 50 -t 1", veth.on_host).wait()
    return busy_polled_packets() - before


@pytest.mark.parametrize("queues", [1, 4])
@pytest.mark.parametrize("old_kernel", [False, True], ids=["new", "before 6.9"])
def test_busy_polling_needs_no_sysctl_and_ends_when_idle(veth, start_target, queues, old_kernel):
    for sysctl in Path("/proc/sys/net/core").glob("busy_*"):
        require(sysctl.read_text() == "0\n", f"{sysctl} must be 0")
    veth.use_queues(queues)
    target, subsystem = serve(
        start_target, reactors=1, prepare=kernel.refusing(kernel.BEFORE_6_9) if old_kernel else None
    )
    (reactor,) = target.rpc("sock_get_placement")["reactors"]
    assert reactor["polling"] in (["socket"] if old_kernel else ["socket", "epoll"])
    assert f"busy-polls its NIC queues through {reactor['polling']}" in target.log()
    # Polling takes a veth's packets only if their sender runs at the same time, on another CPU.
    elsewhere = [*veth.on_host, "taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
    before = busy_polled_packets()
    with Generator(subsystem, "-V -y -c 16 -q 2 -r 50", elsewhere):
        wait_until(lambda: busy_polled_packets() > before, "polling has taken packets")

    with Generator(subsystem, "-y -c 4 -q 1", veth.on_host) as load, load.paused():
        time.sleep(0.2)
        before = target.cpu_seconds()
        time.sleep(1)
        assert target.cpu_seconds() - before <= 0.01


@pytest.mark.parametrize("mode, usecs", [(0, 25), (2, 25), (1, 0)])
def test_only_mode_1_polls(veth, start_target, mode, usecs):
    target, subsystem = serve(start_target, mode=mode, options={"busy_poll_usecs": usecs})
    assert polled_during_load(veth, subsystem) == 0
    assert {row["polling"] for row in target.rpc("sock_get_placement")["reactors"]} == {"off"}


def test_time_and_preference_reach_the_sockets(veth, start_target):
    so_prefer_busy_poll = 69
    options = {"busy_poll_usecs": 7, "busy_poll_budget": 32, "prefer_busy_poll": True}
    target, subsystem = serve(start_target, options=options, reactors=1)
    with Generator(subsystem, "-V -y -c 1 -r 50", veth.on_host):
        time.sleep(1)
        port = int(subsystem.qpairs()[-1]["peer_address"]["trsvcid"])
        with kernel.copy_of_socket(target, target.descriptor_for_port(port)) as sock:
            assert sock.getsockopt(socket.SOL_SOCKET, kernel.SO_BUSY_POLL) == 7
            assert sock.getsockopt(socket.SOL_SOCKET, so_prefer_busy_poll) == (
                "no effect" not in target.log()
            )


def test_a_kernel_that_allows_no_polling_is_named_with_the_remedy(veth, start_target):
    target, subsystem = serve(
        start_target, prepare=kernel.refusing(kernel.BEFORE_6_9 + kernel.NO_SO_BUSY_POLL)
    )
    assert {row["polling"] for row in target.rpc("sock_get_placement")["reactors"]} == {"unavailable"}
    assert "net.core.busy_read" in target.log()
    assert polled_during_load(veth, subsystem) == 0
