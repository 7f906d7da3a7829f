"""The process: flags, its RPC socket, privileges, signals and idleness."""

import os
import signal
import stat
import time

import pytest
from harness import nvme
from harness.host import Closed
from harness.nvme import Status
from harness.target import Target
from harness.util import KIB, MIB, SANITIZED

NOBODY = 65534
CPUS = sorted(os.sched_getaffinity(0))[:2]


def serves_io(target):
    io = target.export(target.malloc()).connect().io_queue()
    io.write(0, b"s" * 16 * KIB)
    return io.read(0, 32) == b"s" * 16 * KIB


@pytest.mark.parametrize(
    ("flag", "words"), [("--help", ["--cpumask", "--rpc-socket", "--export", "--listen"]), ("-v", ["nvlane"])]
)
def test_help_and_version(flag, words):
    target = Target(flag).spawn()
    assert target.wait_exit() == 0
    assert all(word in target.log() for word in words)


@pytest.mark.parametrize(
    "flags",
    [
        ["--frobnicate"],
        ["stray"],
        ["-m", "0xZZ"],
        ["-m", "0x0"],
        ["-m", "[3-1"],
        ["-m", "[9999]"],
        ["--lcores", "0@@"],
        ["-s", "plenty"],
        ["-r", "/tmp/" + "long" * 30],
    ],
    ids=lambda flags: " ".join(flags)[:16],
)
def test_a_bad_flag_is_refused_with_its_value(flags):
    assert flags[-1] in Target(*flags, reactors=None).refusal()


@pytest.mark.parametrize("mask", [hex(sum(1 << cpu for cpu in CPUS)), str(CPUS).replace(" ", "")])
def test_each_core_of_the_mask_gets_a_pinned_reactor(start_target, mask):
    target = start_target("-m", mask, reactors=None)
    assert [reactor["lcore"] for reactor in target.rpc("framework_get_reactors")["reactors"]] == CPUS
    affinities = [os.sched_getaffinity(int(task.name)) for task in target.proc("task").iterdir()]
    assert all({cpu} in affinities for cpu in CPUS)


@pytest.mark.parametrize(
    "flags",
    [
        "--no-huge -s 512 -u --disable-cpumask-locks --interrupt-mode -p 1 -d --silence-noticelog",
        "--master-core 0 --no-pci --max-delay 100 --num-trace-entries 0",
    ],
    ids=["current", "old"],
)
def test_spdks_flags_are_accepted(start_target, flags):
    assert serves_io(start_target(*flags.split()))


def test_it_runs_as_an_ordinary_user_with_no_flags(start_target):
    target = start_target(reactors=None, user=NOBODY if os.geteuid() == 0 else None)
    assert target.socket_path.stat().st_uid != 0
    assert len(target.rpc("framework_get_reactors")["reactors"]) == 1
    assert serves_io(target)


def test_a_ram_disk_may_be_larger_than_the_memory_set_aside_at_start(start_target):
    target = start_target("--no-huge", "-s", "256")
    io = target.export(target.malloc(512 * MIB)).connect().io_queue()
    last = 512 * MIB // 512 - 1
    io.write(last, b"l" * 512)
    assert io.read(last, 1) == b"l" * 512


def test_only_the_owner_can_use_the_rpc_socket_whatever_the_umask(start_target):
    umask = os.umask(0)
    try:
        target = start_target()
    finally:
        os.umask(umask)
    assert stat.S_IMODE(target.socket_path.stat().st_mode) == 0o600


def test_a_second_daemon_cannot_take_the_socket(target):
    name = target.null()
    assert str(target.socket_path) in Target(rpc_socket=target.socket_path).refusal()
    assert [bdev["name"] for bdev in target.rpc("bdev_get_bdevs")] == [name]


def test_the_socket_and_port_of_a_killed_daemon_are_taken_over(start_target):
    first = start_target()
    subsystem = first.export(first.null())
    subsystem.connect()
    first.process.kill()
    first.process.wait()
    assert first.socket_path.exists()
    second = start_target(rpc_socket=first.socket_path)
    assert second.export(second.null(), address=subsystem.address).connect().active_namespaces() == [1]
    second.stop()
    assert not first.socket_path.exists()
    first.kill()


def test_a_file_in_the_sockets_place_is_not_deleted(target):
    path = target.directory / "precious"
    path.write_text("kept")
    assert str(path) in Target(rpc_socket=path).refusal()
    assert path.read_text() == "kept"


def test_targets_run_side_by_side_on_the_same_cores(start_target):
    first, second = start_target(), start_target()
    assert serves_io(first) and serves_io(second)
    first.stop()
    assert serves_io(second)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
def test_a_signal_finishes_the_io_in_flight(start_target, disk_file, rng, how):
    target = start_target()
    controller = target.export(target.aio(disk_file)).connect()
    controller.watch(nvme.NOTICE_NAMESPACES)
    io = controller.io_queue()
    data = rng.randbytes(100 * 4 * KIB)
    writes = io.submit_all(nvme.write(8 * n, data[4 * KIB * n :][: 4 * KIB]) for n in range(100))
    # Commands are taken in order, so an answer to this one shows that the target has all the writes.
    io.execute(nvme.read(0, 1, nsid=9))
    target.process.send_signal(how)
    assert [io.wait(request).status for request in writes] == [Status.SUCCESS] * 100
    with pytest.raises(Closed):
        io.step()
    assert target.wait_exit() == 0
    assert disk_file.read_bytes().startswith(data)


def test_stalled_hosts_and_clients_do_not_hold_up_the_exit(start_target):
    target = start_target()
    subsystem = target.export(target.malloc())
    controller = subsystem.connect()
    withholding, deaf = controller.io_queue(), controller.io_queue(receive_buffer=16 * KIB)
    deaf.submit_all([nvme.read(0, 256)] * 127)
    withholding.wait_r2t(withholding.submit(nvme.write(0, bytes(512)), withhold=True))
    subsystem.queue(handshake=False)
    with target.rpc_connection() as client:
        client.send({"id": 1, "method": "bdev_get_bdevs", "params": {"name": "never", "timeout": 600_000}})
        target.rpc("spdk_get_version")
        target.stop()
    assert target.process.returncode == 0


def test_kill_instance_answers_and_then_exits(start_target):
    target = start_target()
    assert "SIGFOO" in target.rpc_error("spdk_kill_instance", sig_name="SIGFOO").message
    assert target.rpc("spdk_kill_instance", sig_name="SIGTERM") is True
    assert target.wait_exit() == 0


def test_an_idle_target_with_hosts_uses_at_most_a_hundredth_of_a_core(start_target, disk_file):
    target = start_target()
    subsystem = target.export(target.malloc(), target.aio(disk_file))
    controllers = [subsystem.connect(kato=60_000) for _ in range(4)]
    queues = [controller.io_queue() for controller in controllers for _ in range(4)]
    for io in queues:
        io.write(0, b"i" * 512, nsid=1)
        io.write(0, b"i" * 512, nsid=2)
    time.sleep(0.3)  # reactors spin for a moment after their last work
    start, used = time.monotonic(), target.cpu_seconds()
    time.sleep(1.5)
    share = (target.cpu_seconds() - used) / (time.monotonic() - start)
    assert share <= 0.01 or SANITIZED
    assert all(io.read(0, 1, nsid=2) == b"i" * 512 for io in queues)


def test_an_iova_mode_that_cannot_be_had_is_explained(start_target):
    assert "neither va nor pa" in Target("--iova-mode", "pe").refusal()
    assert "pa has no effect: it needs free hugepages" in start_target("--no-huge", "--iova-mode", "pa").log()
