"""What the daemon tells systemd, heard on a socket of the test's own."""

import os
import select
import signal
import socket
import time

import pytest
from harness.stalls import reactor_stalled
from harness.target import Target
from harness.util import PATIENCE, wait_until

READY, PET, STOPPING = b"READY=1", b"WATCHDOG=1", b"STOPPING=1"


@pytest.fixture
def manager(monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind("")  # an abstract name of the kernel's choice
        sock.settimeout(PATIENCE)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + sock.getsockname()[1:].decode())
        yield sock


def unread(manager):
    messages = []
    while select.select([manager], [], [], 0)[0]:
        messages.append(manager.recv(100))
    return messages


def test_ready_means_that_the_restored_listeners_serve(manager, tmp_path):
    flags = ["--state-file", tmp_path / "state.json"]
    with Target(*flags) as first:
        address = first.export(first.malloc()).address
    assert unread(manager) == [READY, STOPPING]

    second = Target(*flags).spawn()
    try:
        assert manager.recv(100) == READY
        socket.create_connection(address).close()
        assert len(second.rpc("bdev_get_bdevs")) == 1
    finally:
        second.stop()


def test_with_wait_for_rpc_ready_means_that_the_socket_serves(manager):
    target = Target("--wait-for-rpc").spawn()
    try:
        assert manager.recv(100) == READY
        assert target.rpc("framework_start_init") is True
    finally:
        target.stop()


def test_a_failed_start_is_never_ready(manager, tmp_path):
    assert "missing.json" in Target("-c", tmp_path / "missing.json").refusal()
    assert unread(manager) == []


def test_the_watchdog_is_petted_only_while_every_reactor_turns(manager, monkeypatch, start_target):
    monkeypatch.setenv("WATCHDOG_USEC", "400000")
    target = start_target()
    assert [manager.recv(100) for _ in range(3)] == [READY, PET, PET]
    with reactor_stalled(target, 1):
        earlier = len(target.log())

        def has_noticed():
            unread(manager)
            log = target.log()
            return "has taken no turn" in log[max(log.rfind("turns again"), 0) :]

        wait_until(has_noticed, "the daemon notices")
        time.sleep(0.5)
        unread(manager)
        time.sleep(0.5)
        assert unread(manager) == []
    assert manager.recv(100) == PET
    wait_until(lambda: "turns again" in target.log()[earlier:], "the daemon says so")
    manager.close()


def test_readiness_and_the_watchdog_carry_on_after_an_upgrade(manager, monkeypatch, start_target):
    monkeypatch.setenv("WATCHDOG_USEC", "600000000")
    target = start_target()
    messages = [manager.recv(100)]
    target.upgrade()
    while messages.count(READY) < 2:
        messages.append(manager.recv(100))
    assert set(messages[1:-1]) == {PET}


def test_being_stopped_and_continued_does_not_end_the_daemon(manager, start_target):
    target = start_target()
    assert manager.recv(100) == READY
    target.process.send_signal(signal.SIGSTOP)
    os.waitpid(target.process.pid, os.WUNTRACED)
    target.process.send_signal(signal.SIGCONT)
    time.sleep(0.2)
    assert unread(manager) == [] and target.rpc("bdev_get_bdevs") == []


def test_the_watchdog_of_another_process_is_left_alone(manager, monkeypatch, start_target):
    monkeypatch.setenv("WATCHDOG_USEC", "4000")
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid()))
    target = start_target()
    time.sleep(0.1)
    target.stop()
    assert unread(manager) == [READY, STOPPING]


@pytest.mark.parametrize("name", ["relative", "/" + "x" * 200, "{tmp_path}/missing"])
def test_a_socket_that_cannot_be_used_costs_a_warning(monkeypatch, start_target, tmp_path, name):
    monkeypatch.setenv("NOTIFY_SOCKET", name.format(tmp_path=tmp_path))
    target = start_target()
    target.stop()
    assert target.log().count("NOTIFY_SOCKET") == 1
