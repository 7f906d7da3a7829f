"""The daemon and nvme_perf under a preloaded TCP stack: test/preload/stack.c, which has VPP's limits."""

import json
import os
import subprocess
import time
from functools import partial

import pytest
from harness import monitoring, nvme, remote, tls
from harness.host import HOST_NQN
from harness.nvme import Status
from harness.sharing import on_two_reactors, settle
from harness.stalls import reactor_stalled
from harness.target import BINARY, Target
from harness.util import KIB, MIB, PATIENCE, free_port, wait_until
from harness.workload import Model

STACK = BINARY.parents[1] / "test" / "preloaded_stack.so"
PRELOAD = {
    "LD_PRELOAD": str(STACK),
    "ASAN_OPTIONS": f"verify_asan_link_order=0 {os.environ.get('ASAN_OPTIONS', '')}",
}
KEY = tls.Psk(bytes(range(32)))
OLD, NEW = b"o" * 512, b"n" * 512


def preload(**more):
    os.environ.update(PRELOAD | more)


@pytest.fixture
def start_preloaded(start_target):
    targets = []

    def start(*flags, **options):
        targets.append(start_target(*flags, prepare=preload, **options))
        return targets[-1]

    yield start
    for target in targets:  # or the daemon would give them a second to close
        target.close_hosts()


def spinning_threads(target):
    """Those that can run. One that only wakes now and then is soon seen asleep."""
    return [task for task in target.proc("task").iterdir() if ") R " in (task / "stat").read_text()]


def exercise(*queues):
    model = Model(1, 2 * MIB)
    for _ in range(8):
        model.run_batch(*queues)
    model.verify(queues[0])


def test_it_serves_on_every_reactor_whatever_sockets_are_asked_for(start_preloaded):
    asked = {"enable_placement_id": 1, "zerocopy_force": True, "zerocopy_threshold": 1}
    target = start_preloaded(
        startup=[("sock_impl_set_options", {"impl_name": "posix", **asked})], transport={"sock_priority": 3}
    )
    subsystem = target.export(target.malloc())
    controller = subsystem.connect(subsystem.listen(sock_impl="uring"))
    exercise(controller.io_queue(), controller.io_queue())
    assert {qpair["core"] for qpair in subsystem.qpairs()} == {0, 1}
    assert target.rpc("sock_get_default_impl") == {"impl_name": "posix"}
    assert f"TCP goes through {STACK}" in target.log()
    assert "the socket priority 3 has no effect" in target.log()


def test_the_kernels_sockets_are_not_taken_for_a_stack(target):
    assert "TCP goes through" not in target.log()


def test_a_host_that_closes_is_noticed_and_nothing_spins_for_an_idle_one(start_preloaded):
    target = start_preloaded(reactors=1)
    subsystem = target.export(target.malloc())
    with target.own_hosts():
        io = subsystem.connect().io_queue()
        wait_until(lambda: not spinning_threads(target), "no thread spins")
        io.write(0, NEW)
    wait_until(lambda: target.connection_count() == 0, "the target has freed every connection")


def test_an_upgrade_is_refused_because_the_connections_would_end(start_preloaded):
    target = start_preloaded()
    subsystem = target.export(target.malloc())
    io = subsystem.connect().io_queue()
    assert "restart the target instead" in str(target.rpc_error("framework_upgrade"))
    assert io.read(0, 1) == subsystem.connect().io_queue().read(0, 1)


def test_more_sockets_than_one_poll_takes(start_preloaded):
    target = start_preloaded(reactors=1)
    controller = target.export(target.malloc()).connect()
    queues = [controller.io_queue() for _ in range(66)]
    for lba, io in enumerate(queues):
        io.write(lba, bytes([lba]) * 512)
    assert queues[0].read(0, 66) == b"".join(bytes([lba]) * 512 for lba in range(66))


def test_a_pause_in_the_data_of_a_write_is_not_the_end_of_the_connection(start_preloaded):
    """A read that fills its buffer is followed by a recvmsg, which gives 0 here if nothing more has come."""
    target = start_preloaded(reactors=1)
    controller = target.export(target.malloc()).connect()
    io, other = controller.io_queue(), controller.io_queue()
    write = io.submit(nvme.write(0, NEW * 128), withhold=True)
    stream, read_ahead = b"".join(io.data_pdus(write, io.wait_r2t(write))), 4 * KIB + 512
    io.send(stream[:read_ahead])
    settle(other)
    io.send(stream[read_ahead:])
    io.finish(write)
    assert other.read(0, 128) == NEW * 128


def test_a_write_that_lies_unread_on_a_stalled_reactor_undoes_no_newer_one(start_preloaded):
    """The stack does not tell when bytes have arrived."""
    target = start_preloaded()
    alive, dead = on_two_reactors(target.export(target.malloc()))
    with reactor_stalled(target, 1):
        old = dead.submit(nvme.write(8, OLD))
        time.sleep(0.5)  # the shortest wait after which a host may give a write up
        newer = alive.submit(nvme.write(8, NEW))
        alive.is_quiet(0.2)
    assert dead.wait(old).status == Status.PATH_ERROR
    if alive.wait(newer).status == Status.PATH_ERROR:
        alive.write(8, NEW)
    assert alive.read(8, 1) == NEW
    dead.write(8, OLD)


def test_metrics(start_preloaded):
    target = monitoring.with_metrics(start_preloaded)
    target.export(target.malloc(name="Counted"))
    assert 'Counted"' in monitoring.get(target.metrics_address)


def test_the_initiator_attaches_and_reconnects(start_preloaded, subsystem):
    near = start_preloaded()
    port = str(free_port())
    assert "is a target listening there?" in remote.refusal(near, subsystem, trsvcid=port)
    bridge = near.keep(tls.Wiretap(subsystem.address))
    io = remote.queue_to(near, subsystem, trsvcid=str(bridge.address[1]), reconnect_delay_sec=1)
    exercise(io)
    io.run(nvme.flush())
    bridge.cut()
    remote.wait_for_state(near, "enabled", resets=1)
    io.write(0, NEW)
    assert subsystem.connect().io_queue().read(0, 1) == NEW


def test_the_initiator_follows_a_discovery_service(start_preloaded, subsystem):
    near, (host, port) = start_preloaded(reactors=1), subsystem.address
    near.rpc("bdev_nvme_start_discovery", name="Auto", trtype="tcp", traddr=host, trsvcid=str(port))
    wait_until(lambda: "Auto0n1" in remote.disks(near), "its disk is attached")
    near.rpc("bdev_nvme_stop_discovery", name="Auto")


@pytest.mark.parametrize("has_tls", [False, True], ids=["plain", "tls"])
def test_nvme_perf_verifies_with_the_stack_at_both_ends(start_preloaded, has_tls):
    target = start_preloaded()
    subsystem = tls.export(target, KEY, target.malloc()) if has_tls else target.export(target.malloc())
    place = "trtype:TCP traddr:{} trsvcid:{}".format(*subsystem.address)
    argv = [BINARY.with_name("nvme_perf"), "-r", f"{place} subnqn:{subsystem.nqn} hostnqn:{HOST_NQN}"]
    argv += [
        "--no-huge",
        "--json",
        "--verify",
        "-q",
        "8",
        "-o",
        "64k",
        "-w",
        "randrw",
        "-M",
        "50",
        "-t",
        "0.1",
    ]
    argv += ["--psk-path", KEY.write(target.directory / "psk")] if has_tls else []
    done = subprocess.run(
        argv, env=os.environ | PRELOAD, capture_output=True, text=True, timeout=PATIENCE, check=False
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["verified"] > 0 and result["errors"] == 0


def test_a_stack_whose_numbers_the_kernel_could_give_too_is_refused():
    log = Target(prepare=partial(preload, FIRST_SOCKET="32")).refusal()
    assert f"{STACK} numbers its sockets from" in log and "LDP_SID_BIT" in log
