"""What cannot be made at a start waits, is shown, and comes by itself. No host loses a disk meanwhile."""

import itertools
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import nvme
from harness.dhchap import Key
from harness.monitoring import key, scrape, with_metrics
from harness.remote import attach
from harness.restarts import away, marked_file
from harness.sharing import INACCESSIBLE, OPTIMIZED, ana_log
from harness.target import listen_address, nvlane_client
from harness.trap import FDATASYNC, Trap
from harness.util import PATIENCE, REPO, wait_until

HOST = "nqn.2026-01.org.example:one"


@pytest.fixture
def late(tmp_path):
    return marked_file(tmp_path / "late.img", b"L")


@pytest.fixture
def served(restart, late, tmp_path):
    """Namespace 1 is on `late`, and namespace 2 on a file that is always there."""
    target = restart()
    other = marked_file(tmp_path / "other.img", b"O")
    return target.export(target.aio(late, name="late"), target.aio(other, name="other"))


def described(controller):
    namespace = controller.namespace(1)
    return controller.identifiers(1), namespace.nsze, namespace.nguid


def test_a_host_finds_its_late_disk_unchanged_and_its_io_waits(served, restart, late):
    before = described(served.connect())
    with away(late):
        served.target = restart()
        controller = served.connect()
        assert controller.active_namespaces() == [1, 2] and described(controller) == before
        io = controller.io_queue()
        held = io.submit(nvme.write(1, b"w" * 512))
        assert io.read(0, 1, nsid=2) == b"O" * 512 and io.is_quiet()
    io.finish(held)
    assert io.read(0, 2) == b"L" * 512 + b"w" * 512 and not served.target.waiting()


def is_ready(controller, nsid):
    return controller.fetch(nvme.identify(nvme.Cns.INDEPENDENT_NAMESPACE, nsid))[14] & 1


def test_a_late_disk_is_not_ready_and_the_controller_makes_hosts_ask(served, restart, late):
    crims, crto = 1 << 60, 0x68
    with away(late):
        served.target = restart()
        controller = served.connect()
        cap = controller.get_property(nvme.Property.CAP)
        assert cap & crims and controller.get_property(crto)
        assert not is_ready(controller, 1) and is_ready(controller, 2)
    wait_until(lambda: not served.target.waiting(), "the disk comes")
    assert is_ready(controller, 1) and controller.get_property(nvme.Property.CAP) == cap
    assert served.connect().get_property(nvme.Property.CAP) == cap & ~crims


def test_commands_that_wait_for_a_late_disk_cost_nothing(served, restart, late):
    with away(late):
        served.target = restart()
        controller = served.connect()
        queues = [controller.io_queue() for _ in range(20)]
        for io in queues:
            io.submit(nvme.read(0, 1))
            assert io.is_quiet(0.005)
        # Each reactor reviews its connections five times a second, and checks on each once after a reply.
        assert any(served.target.idle_wakeups_per_second() < 25 for _ in range(6))


def test_what_waits_is_shown_with_its_cause_and_saved(served, restart, late):
    saved = served.target.configuration()
    with away(late):
        target = with_metrics(restart)
        assert target.configuration() == saved
        assert target.waiting() == {"bdev late": "not_found", f"namespace {served.nqn} 1": "needs_object"}
        cause = f"cannot open filename '{late}': No such file"
        assert cause in target.cli(nvlane_client(), "ls").stdout
        top = [sys.executable, REPO / "scripts/top.py", "-s", target.socket_path, "--once", "-d", "0.1"]
        assert (
            cause in subprocess.run(top, capture_output=True, text=True, timeout=PATIENCE, check=True).stdout
        )
        page = scrape(target)
        assert key("nvlane_object_waiting_seconds", type="bdev", name="late", reason="not_found") in page
        assert [value for (name, _), value in page.items() if name == "nvlane_waiting_objects"] == [2]
    wait_until(lambda: not target.waiting(), "the disk comes")
    assert "waiting" not in target.cli(nvlane_client(), "ls").stdout
    assert [value for (name, _), value in scrape(target).items() if "waiting" in name] == [0]
    assert target.log().count("bdev 'late' is waiting") == 1


def test_with_ana_the_path_is_inaccessible_until_the_disk_comes(restart, late):
    target = restart()
    subsystem = target.export(target.aio(late), target.null(), ana_reporting=True)
    with away(late):
        subsystem.target = restart()
        controller = subsystem.connect()
        io = controller.io_queue()
        assert [ana_log(controller)[1][group] for group in (1, 2)] == [(INACCESSIBLE, [1]), (OPTIMIZED, [2])]
        assert io.read(0, 1, nsid=2) == bytes(512)
    wait_until(lambda: ana_log(controller)[1][1] == (OPTIMIZED, [1]), "the path is back")
    assert io.read(0, 1) == b"L" * 512


def test_a_stack_and_its_limits_come_with_the_disk_below(restart, late):
    target = restart()
    top = target.faulty(target.delay(target.aio(late)))
    target.rpc("bdev_set_qos_limit", name=top, rw_ios_per_sec=5000)
    subsystem = target.export(top)
    with away(late):
        subsystem.target = target = restart()
        assert not target.rpc("bdev_get_bdevs")
    assert target.rpc("bdev_get_bdevs", name=top, timeout=int(PATIENCE * 1000))
    assert subsystem.connect().io_queue().read(0, 1) == b"L" * 512
    assert target.rpc("bdev_get_bdevs", name=top)[0]["assigned_rate_limits"]["rw_ios_per_sec"] == 5000


def test_a_late_address_is_listened_on(served, restart):
    served.target.kill()
    with socket.create_server(served.address):
        served.target = target = restart()
    wait_until(lambda: served.address[1] in target.listening_ports(), "the listener opens")
    assert served.connect().io_queue().read(0, 1) == b"L" * 512


def test_a_late_remote_target_is_attached(restart, start_target, late):
    far_target = start_target()
    far = far_target.export(far_target.aio(late))
    near = restart()
    exported = near.export(*attach(near, far))
    far.rpc("nvmf_subsystem_remove_listener", listen_address=listen_address(far.address))
    exported.target = restart()
    io = exported.connect().io_queue()
    held = io.submit(nvme.read(0, 1))
    far.listen(*far.address)
    assert io.finish(held).data == b"L" * 512


def test_a_silent_remote_target_holds_up_no_file(restart, start_target, late):
    far_target = start_target()
    far = far_target.export(far_target.null())
    near = restart()
    attach(near, far, fabrics_connect_timeout_us=3_000_000)
    exported = near.export(near.aio(late))
    far_target.kill()
    with socket.create_server(far.address):
        with away(late):
            exported.target = near = restart()
        assert exported.connect().io_queue().read(0, 1) == b"L" * 512
        assert near.null() and "controller Far" in near.waiting()


def test_a_file_that_another_process_still_locks_comes_when_that_ends(served, restart, start_target, late):
    """As after kill -9, when io_uring keeps the old daemon's file open until its I/O has ended."""
    served.target.kill()
    holder = start_target()
    holder.aio(late)
    served.target = restart()
    io = served.connect().io_queue()
    held = io.submit(nvme.read(0, 1))
    holder.stop()
    assert io.finish(held).data == b"L" * 512


def test_a_late_key_is_read(restart, tmp_path):
    target = restart()
    path = tmp_path / "key"
    target.rpc("keyring_file_add_key", name="key", path=Key().write(path))
    with away(path):
        target = restart()
        assert target.rpc("keyring_get_keys")[0]["missing"]
    wait_until(lambda: "missing" not in target.rpc("keyring_get_keys")[0], "the key is read")


def test_removing_a_waiting_namespace_fails_its_io_and_lasts(served, restart, late):
    with away(late):
        served.target = target = restart()
        io = served.connect().io_queue()
        held = io.submit(nvme.read(0, 1))
        served.rpc("nvmf_subsystem_remove_ns", nsid=1)
        assert io.wait(held).status == nvme.Status.INVALID_NAMESPACE
        target.rpc("bdev_aio_delete", name="late")
        assert not target.waiting()
    assert [bdev["name"] for bdev in restart().rpc("bdev_get_bdevs")] == ["other"]


def test_a_file_that_goes_on_after_errors_waits_too(start_target, late, tmp_path):
    first = start_target()
    subsystem = first.export(first.aio(late))
    (saved := tmp_path / "saved.json").write_text(json.dumps(first.configuration()))
    first.stop()
    with away(late):
        subsystem.target = target = start_target("-c", saved, "--json-ignore-init-errors")
    wait_until(lambda: target.rpc("bdev_get_bdevs"), "the disk comes")
    assert subsystem.connect().io_queue().read(0, 1) == b"L" * 512


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("nvmf_subsystem_remove_ns", {"nsid": 1}),
        ("nvmf_subsystem_remove_host", {"host": HOST}),
        ("nvmf_delete_subsystem", {}),
    ],
)
def test_a_draining_removal_holds_up_no_other_change(start_target, method, params):
    target = start_target()
    stuck = target.faulty(target.malloc())
    subsystem, other = target.export(stuck), target.export(target.null(), ana_reporting=True)
    subsystem.rpc("nvmf_subsystem_add_host", host=HOST)
    io = subsystem.connect(hostnqn=HOST).io_queue()
    target.inject(stuck, "write")
    io.submit(nvme.write(0, bytes(512)))
    assert io.is_quiet()
    before = target.rpc("nvmf_get_subsystems")
    with target.rpc_connection() as remover:
        remover.send({"id": 1, "method": method, "params": {"nqn": subsystem.nqn} | params})
        address = listen_address(other.address)
        wait_until(lambda: target.rpc("nvmf_get_subsystems") != before, "the removal has begun")
        other.rpc("nvmf_subsystem_listener_set_ana_state", listen_address=address, ana_state="inaccessible")
        target.null()
        assert "draining" in target.waiting().values()
        target.rpc("bdev_error_resume_pending", name=stuck)
        assert remover.receive()["result"] is True
    assert not target.waiting()


def test_a_removal_that_has_timed_out_ends_by_itself(start_target):
    target = start_target()
    stuck = target.faulty(target.malloc())
    subsystem = target.export(stuck)
    subsystem.rpc("nvmf_subsystem_add_host", host=HOST)
    io = subsystem.connect(hostnqn=HOST).io_queue()
    target.inject(stuck, "write")
    io.submit(nvme.write(0, bytes(512)))
    assert io.is_quiet()
    removal = {"nqn": subsystem.nqn, "host": HOST, "timeout_ms": 1}
    assert target.rpc_error("nvmf_subsystem_remove_host", **removal).reason == "draining"
    target.rpc("bdev_error_resume_pending", name=stuck)
    wait_until(lambda: not target.waiting(), "it has drained")
    assert target.rpc("nvmf_subsystem_remove_host", **removal) is True
    assert target.rpc_error("nvmf_subsystem_remove_host", **removal).reason == "not_found"


def test_a_late_address_is_still_tried_while_its_ana_state_keeps_changing(restart):
    target = restart()
    subsystem = target.export(target.null(), ana_reporting=True)
    target.kill()
    with socket.create_server(subsystem.address):
        target = restart()
        change = {"nqn": subsystem.nqn, "listen_address": listen_address(subsystem.address)}
        states = itertools.cycle(["inaccessible", "optimized"])

        def keep_changing():
            with target.rpc_connection() as client:
                while target.rpc("framework_get_waiting")[0]["seconds"] < 2:
                    client.call("nvmf_subsystem_listener_set_ana_state", ana_state=next(states), **change)

        with ThreadPoolExecutor() as pool:  # one of these is nearly always ahead of an attempt that is due
            for client in [pool.submit(keep_changing) for _ in range(4)]:
                client.result()
    wait_until(lambda: not target.waiting(), "the listener opens")


def test_a_late_port_opens_for_all_of_its_subsystems_at_once(restart):
    """Or else the port would refuse the hosts of the others, as if those did not listen there."""
    target = restart()
    first = target.export(target.null())
    target.export(target.null(), address=first.address)
    newcomer = target.export(target.null())
    target.kill()
    with socket.create_server(first.address):
        newcomer.target = target = restart()
    newcomer.listen(*first.address)
    assert not target.waiting()


def test_limits_can_be_lifted_while_their_disk_closes(start_target, late):
    trap = Trap(FDATASYNC)
    target = start_target(prepare=trap.install)
    disk = target.aio(late)
    target.rpc("bdev_set_qos_limit", name=disk, rw_ios_per_sec=5000)
    with target.rpc_connection() as remover:
        with trap.holding(FDATASYNC) as next_call:
            remover.send({"id": 1, "method": "bdev_aio_delete", "params": {"name": disk}})
            next_call()
            target.rpc("bdev_set_qos_limit", name=disk, rw_ios_per_sec=0)
        assert remover.receive()["result"] is True
    target.stop()
    trap.close()
