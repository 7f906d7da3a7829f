"""bdev_nvme_attach_controller -t tcp: another daemon's namespace as a local disk, exported again."""

import json
import socket
import time

import pytest
from harness import kernel, nvme
from harness.generator import Generator
from harness.nvme import Status
from harness.remote import (
    PATH_ERROR,
    attach,
    attachment,
    disks,
    outgoing_descriptors,
    path,
    queue_to,
    refusal,
    wait_for_state,
)
from harness.target import CHOOSE_SOCKETS, Subsystem, Target
from harness.util import KIB, MIB, SANITIZED, free_port, require_address, wait_until
from harness.workload import Model

HOST = "nqn.2026-01.org.example:near"
OLD, NEW = b"o" * 512, b"n" * 512


@pytest.fixture(scope="module")
def server():
    with Target(reactors=1) as target:
        yield target


@pytest.fixture
def far(server):
    return server.export(server.malloc(8 * MIB))


@pytest.mark.parametrize(
    "params",
    [
        {"io_queue_size": 3},
        {"hdgst": True, "ddgst": True},
        {"queues_per_core": 2, "separate_write_queues": True},
        {"disable_sq_flow_control": True, "num_io_queues": 1},
    ],
    ids=["shallow", "digests", "many queues", "one queue without responses"],
)
def test_verified_io_passes_through(near, far, params):
    assert attach(near, far, **params) == ["Farn1"]
    far.target.rpc("bdev_reset_iostat")  # it has counted the reads that looked for a store
    subsystem = near.export("Farn1")
    for size in (4096, 131072):
        before = reads_of(near, "Farn1")
        with Generator(subsystem, f"-V -y -c 2 -q 16 -r 50 -s {size}") as load:
            wait_until(lambda goal=before + 50: reads_of(near, "Farn1") > goal, "there are reads")
        assert load.result["verified"]
    wait_until(lambda: reads_of(near, "Farn1") == reads_of(far.target, far.bdevs[0]), "both have counted all")
    assert path(near)["resets"] == 0


def reads_of(target, bdev):
    return target.rpc("bdev_get_iostat", name=bdev)["bdevs"][0]["num_read_ops"]


def test_every_kind_of_command_has_its_effect_on_the_far_disk(near, server, disk_file):
    far = server.export(server.aio(disk_file))
    queue, model = queue_to(near, far), Model(1, MIB)
    for _ in range(8):
        model.run_batch(queue)
    assert disk_file.read_bytes()[:MIB] == model.image


def test_ipv6(near, server):
    require_address("::1")
    far = server.export(server.malloc(), address=("::1", free_port()))
    queue = queue_to(near, far)
    queue.write(0, NEW)
    assert queue.read(0, 1) == NEW and path(near)["trid"]["adrfam"] == "IPv6"
    assert "does not match adrfam" in refusal(near, far, name="Other", subnqn=HOST, adrfam="ipv4")


def test_priority_source_address_and_host_name(near, far):
    attach(near, far, priority="5", hostaddr="127.0.0.9", hostnqn=HOST)
    assert [controller["hostnqn"] for controller in far.controllers()] == [HOST]
    assert [row["peer_address"]["traddr"] for row in far.qpairs()] == ["127.0.0.9"] * 3
    descriptors = outgoing_descriptors(near, far)
    assert len(descriptors) == 3
    for descriptor in descriptors:
        with kernel.copy_of_socket(near, descriptor) as sock:
            assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY) == 5


def test_a_failed_attach_says_why_and_leaves_nothing(near, server, far):
    closed = server.export(server.malloc(), allow_any_host=False)
    nobody = Subsystem(server, far.nqn, ("127.0.0.1", free_port()))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        silent = Subsystem(server, far.nqn, listener.getsockname())
        assert "it does not answer" in refusal(near, silent, fabrics_connect_timeout_us=50000)
        assert not outgoing_descriptors(near, silent)
    assert "Connection refused; is a target listening" in refusal(near, nobody)
    assert "check subnqn" in refusal(near, far, subnqn=far.nqn + "x")
    assert f"does not allow hostnqn '{HOST}'" in refusal(near, closed, hostnqn=HOST)
    assert "subnqn is missing" in refusal(near, far, subnqn="")
    assert "has no namespaces" in refusal(near, far, subnqn=nvme.DISCOVERY_NQN)
    assert "priority 'high'" in refusal(near, far, priority="high")
    assert not near.rpc("bdev_nvme_get_controllers") and not disks(near)
    assert not outgoing_descriptors(near, far) and not outgoing_descriptors(near, closed)
    attach(near, far)
    assert "already exists" in refusal(near, far, name="Twin")


def test_namespaces_are_added_resized_and_removed(near, server, far):
    attach(near, far)
    growing = server.null(MIB)
    far.add_namespace(growing)
    wait_until(lambda: disks(near) == {"Farn1": 16384, "Farn2": 2048}, "there is a second disk")
    controller = near.export("Farn2").connect()
    notice = controller.watch(nvme.NOTICE_NAMESPACES)
    server.rpc("bdev_null_resize", name=growing, new_size=2)
    controller.admin.finish(notice)
    assert controller.namespace().nsze == 4096
    far.rpc("nvmf_subsystem_remove_ns", nsid=1)
    wait_until(lambda: disks(near) == {"Farn2": 4096}, "the first disk is gone")
    assert path(near)["resets"] == 0


def test_an_exported_disk_never_becomes_another(near, server, far):
    attach(near, far)
    exported = near.export("Farn1")
    queue, other = exported.connect().io_queue(), server.malloc()
    queue.write(0, OLD)

    def put_in_place(bdev):
        far.rpc("nvmf_subsystem_remove_ns", nsid=1)
        far.add_namespace(bdev, nsid=1)

    put_in_place(other)
    wait_until(lambda: queue.status(nvme.read(0, 1)) == PATH_ERROR, "the change is seen")
    near.rpc("bdev_nvme_reset_controller", name="Far")
    assert queue.status(nvme.write(0, NEW)) == PATH_ERROR
    with far.connect() as direct:
        assert direct.io_queue().read(0, 1) == bytes(512)

    put_in_place(far.bdevs[0])
    wait_until(lambda: queue.status(nvme.read(0, 1)) == Status.SUCCESS, "the disk is back")
    assert queue.read(0, 1) == OLD

    put_in_place(other)
    exported.rpc("nvmf_subsystem_remove_ns", nsid=1)
    near.rpc("bdev_nvme_reset_controller", name="Far")
    wait_until(lambda: disks(near) == {"Farn1": 8192}, "the new namespace has the name")


def test_a_stuck_far_disk_holds_up_only_its_own_command(near, server):
    faulty = server.faulty(server.malloc())
    queue = queue_to(near, server.export(faulty))
    server.inject(faulty, "write")
    stuck = queue.submit(nvme.write(0, NEW))
    assert queue.read(8, 1) == bytes(512)
    assert queue.is_quiet() and stuck.status is None and path(near)["state"] == "enabled"
    server.inject(faulty, "clear")
    queue.finish(stuck)
    assert queue.read(0, 1) == NEW and path(near)["resets"] == 0


@pytest.mark.parametrize("action", ["reset", "abort"])
def test_a_command_that_times_out_is_repeated_on_a_new_connection(near, server, action):
    near.rpc("bdev_nvme_set_options", timeout_us=100000, action_on_timeout=action, bdev_retry_count=-1)
    faulty = server.faulty(server.malloc())
    queue = queue_to(near, server.export(faulty))
    queue.write(0, OLD)
    server.inject(faulty, "read")
    assert queue.read(0, 1) == OLD
    wait_for_state(near, "enabled", resets=1)
    assert bool(path(near)["aborts"]) == (action == "abort")
    server.inject(faulty, "clear")


def test_a_far_error_reaches_the_host(near, server):
    faulty = server.faulty(server.malloc())
    queue = queue_to(near, server.export(faulty))
    server.inject(faulty, "read", "nvme_failure", nvme_sct=2, nvme_sc=0x81, num=4)
    assert queue.status(nvme.read(0, 1)) == Status.UNRECOVERED_READ_ERROR


def test_verified_io_rides_through_kill_9(near, start_target, disk_file, tmp_path):
    flags = ("--state-file", tmp_path / "state")
    server = start_target(*flags, reactors=1, startup=CHOOSE_SOCKETS)
    attach(near, server.export(server.aio(disk_file)), ddgst=True, separate_write_queues=True)
    with Generator(near.export("Farn1"), f"-V -y -c 2 -q 8 -r 50 -s {32 * KIB}") as load:
        for kills in range(3):
            if kills:
                server.kill()
                server = start_target(*flags, reactors=1)
            wait_for_state(near, "enabled", resets=kills)
            goal = reads_of(near, "Farn1") + 50
            wait_until(lambda goal=goal: reads_of(near, "Farn1") > goal, "there are reads")
    assert load.result["verified"] > 100
    near.close_hosts()
    server.kill()


def test_a_saved_configuration_attaches_again(near, own_target, far, tmp_path):
    params = {"hostnqn": HOST, "hdgst": True, "priority": "3", "separate_write_queues": True}
    params |= {"ctrlr_loss_timeout_sec": -1, "reconnect_delay_sec": 2, "fast_io_fail_timeout_sec": 9}
    attach(near, far, **params)
    (section,) = (part for part in near.configuration()["subsystems"] if part["subsystem"] == "bdev")
    (saved,) = (call["params"] for call in section["config"] if "attach" in call["method"])
    assert saved == attachment(far, **params) | {"trtype": "TCP"}
    (tmp_path / "saved.json").write_text(json.dumps({"subsystems": [section]}))
    other = own_target("-c", tmp_path / "saved.json", reactors=1)
    assert other.rpc("bdev_get_bdevs")[0]["uuid"] == near.rpc("bdev_get_bdevs")[0]["uuid"]


def test_the_state_file_keeps_a_controller_that_is_away(own_target, far, tmp_path):
    def restart(earlier):
        earlier.kill()
        return own_target("--state-file", tmp_path / "state", reactors=1)

    near = own_target("--state-file", tmp_path / "state", reactors=1)
    attach(near, far)
    exported = near.export("Farn1")
    exported.connect().io_queue().write(0, OLD)
    far.rpc("nvmf_subsystem_allow_any_host", allow_any_host=False)
    near = restart(near)
    assert not disks(near) and {"controller Far", "bdev Farn1"} < near.waiting().keys()
    exported.target = near = restart(near)
    far.rpc("nvmf_subsystem_allow_any_host", allow_any_host=True)
    wait_until(lambda: not near.waiting(), "the controller is attached")
    assert exported.connect().io_queue().read(0, 1) == OLD


def test_an_idle_host_uses_no_cpu(near, far):
    queue_to(near, far).write(0, NEW)
    time.sleep(0.05)
    before = near.cpu_seconds()
    time.sleep(0.5)
    assert near.cpu_seconds() - before <= (0.025 if SANITIZED else 0.005)
