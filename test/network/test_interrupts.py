"""Deferral and suspension of a NIC queue's interrupt.

A veth's "interrupt" is its peer scheduling its NAPI, and it is masked as a NIC's would be. The tests set a
timeout that is longer than their patience, so a packet that reaches a stopped target has raised an interrupt.
"""

import os
import select
import signal
import socket
import subprocess
import sys
import time

import pytest
from harness import kernel
from harness.generator import Generator
from harness.target import sock_options
from harness.util import MIB, PATIENCE, REPO, free_port, require, wait_until
from harness.veth import TARGET_ADDRESS, Veth, busy_polled_packets, run

sys.path.insert(0, str(REPO / "scripts"))
from nvlane.adq import netlink

OFF, FOR_AN_HOUR = (0, 0, 0), (10, 50_000, 3600 * 10**9)
LOAD = "-V -y -c 4 -q 8 -r 50"


def settings():
    return [tuple(napi.settings.values()) for napi in netlink.napis("nvl-target")]


def set_queues(values):
    for napi in netlink.napis("nvl-target"):
        netlink.set_napi(napi.id, dict(zip(netlink.NAPI_SETTINGS, values, strict=True)))


def nic(queues):
    with Veth(queues) as pair:
        require(settings() == [OFF] * queues, "the settings of single queues need Linux 6.13")
        try:
            set_queues(OFF)
        except PermissionError:
            require(False, "the settings of single queues need the real root")
        # With this, the veth surely takes datagrams through its NAPI.
        run("ethtool", "-K", "nvl-target", "rx-udp-gro-forwarding", "on")
        yield pair


@pytest.fixture
def one_queue():
    yield from nic(1)


@pytest.fixture
def six_queues():
    yield from nic(6)


def serve(start_target, reactors=1, prepare=None, **options):
    target = start_target(startup=sock_options(**options), reactors=reactors, prepare=prepare)
    return target, target.export(target.malloc(16 * MIB), address=(TARGET_ADDRESS, free_port()))


def queues(target, key):
    return [napi_id for row in target.rpc("sock_get_placement")["reactors"] for napi_id in row[key]]


def await_io(target, count=2000):
    def reads():
        return target.rpc("bdev_get_iostat")["bdevs"][0]["num_read_ops"]

    goal = reads() + count
    wait_until(lambda: reads() > goal, "the I/O goes on")


def arrives_while_stopped(veth, target, patience):
    """Whether a datagram gets through the queue while the reactor can poll nothing."""
    kernel.libc.tgkill(target.process.pid, int(next(target.reactor_threads())), signal.SIGSTOP)
    try:
        wait_until(lambda: target.reactor_states() == "T", "the reactor has stopped")
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as listener:
            listener.bind((TARGET_ADDRESS, 0))
            with veth.as_host(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
                sender.sendto(b"x", listener.getsockname())
            return bool(select.select([listener], [], [], patience)[0])
    finally:
        target.process.send_signal(signal.SIGCONT)


def interrupts_while_busy(veth, target, io, patience):
    """This process takes the reactor's CPU at each reply. So the reactor finds input in every turn, and is
    stopped in the middle of one."""
    reactor, own_cpus = int(next(target.reactor_threads())), os.sched_getaffinity(0)
    os.sched_setaffinity(0, os.sched_getaffinity(reactor))
    os.sched_setscheduler(reactor, os.SCHED_IDLE, os.sched_param(0))
    try:
        for _ in range(3):
            io.read(0, 1)
        return arrives_while_stopped(veth, target, patience)
    finally:
        os.sched_setscheduler(reactor, os.SCHED_OTHER, os.sched_param(0))
        os.sched_setaffinity(0, own_cpus)


@pytest.mark.parametrize("options", [{}, {"enable_placement_id": 1}], ids=["default", "mode 1"])
def test_a_busy_queue_raises_no_interrupt_and_wakes_a_reactor_that_sleeps(one_queue, start_target, options):
    target, subsystem = serve(start_target, **options)
    with one_queue.as_host():
        io = subsystem.connect().io_queue()
    assert interrupts_while_busy(one_queue, target, io, PATIENCE)

    # A suspension only keeps a masked interrupt off. So many empty polls keep it masked on a slow machine too.
    set_queues((10**6, *FOR_AN_HOUR[1:]))
    wait_until(lambda: io.read(0, 1) and queues(target, "suspending_queues"), "the target has noticed that")
    wait_until(lambda: not interrupts_while_busy(one_queue, target, io, 0.1), "the queue is suspended")
    set_queues(FOR_AN_HOUR)
    for _ in range(10):
        time.sleep(0.005)  # After so long a sleep, the reactor does not spin before its next.
        io.read(0, 1)
        wait_until(lambda: target.reactor_states() == "S", "the reactor sleeps")
        assert arrives_while_stopped(one_queue, target, PATIENCE)
    assert target.idle_cpu_seconds() <= 0.01

    set_queues(OFF)
    wait_until(lambda: io.read(0, 1) and not queues(target, "suspending_queues"), "the target has noticed")
    assert bool(queues(target, "polled_queues")) == bool(options)


def test_verified_io_goes_on_while_connections_move_between_suspended_queues(six_queues, start_target):
    set_queues(FOR_AN_HOUR)
    target, subsystem = serve(start_target)
    with Generator(subsystem, "-V -y -c 48 -q 1 -r 50", six_queues.on_host) as load:
        wait_until(lambda: len(queues(target, "suspending_queues")) > 4, "one turn cannot poll all queues")
        for count in 6, 2, 5, 1, 6:
            six_queues.use_queues(count)
            for _ in range(5):
                with load.paused():
                    time.sleep(0.005)
                await_io(target, 100)
    assert load.result["verified"] > 1000  # It has waited for every command.


@pytest.mark.parametrize("reason", ["shared", "threaded", "unprivileged"])
def test_by_default_a_queue_is_not_polled_where_that_cannot_help(one_queue, start_target, reason):
    set_queues(FOR_AN_HOUR)
    if reason == "threaded":
        script = "mount -t sysfs none /sys && echo 1 >/sys/class/net/nvl-target/threaded"
        subprocess.run(["unshare", "--mount", "sh", "-c", script], check=True)
    prepare = kernel.refusing(kernel.NO_SO_PREFER_BUSY_POLL) if reason == "unprivileged" else None
    target, subsystem = serve(start_target, reactors=2 if reason == "shared" else 1, prepare=prepare)
    before = busy_polled_packets()
    with Generator(subsystem, LOAD, one_queue.on_host):
        if prepare:
            wait_until(lambda: "without CAP_NET_ADMIN" in target.log(), "the log names the cause")
        else:
            time.sleep(0.8)  # four reviews, of which the second would begin to poll
        assert not queues(target, "polled_queues")
    assert busy_polled_packets() == before


def test_the_options_set_a_queue_until_its_connections_or_the_daemon_end(one_queue, start_target):
    set_queues((0, 7000, 5))
    target, subsystem = serve(start_target, irq_suspend_timeout=20_000_000)
    with Generator(subsystem, LOAD, one_queue.on_host):
        wait_until(lambda: queues(target, "suspending_queues"), "the queue is set")
        assert settings() == [(10, 7000, 20_000_000)]
        set_queues((3, 7000, 20_000_000))
    wait_until(lambda: settings() == [(3, 7000, 5)], "all but the administrator's change is put back")

    load = Generator(subsystem, LOAD, one_queue.on_host)
    try:
        wait_until(lambda: settings() == [(3, 7000, 20_000_000)], "the queue is set again")
        target.stop()
    finally:
        load.process.kill()
        load.process.communicate()
    assert settings() == [(3, 7000, 5)]


def test_an_upgrade_polls_again_and_remembers_what_to_put_back(one_queue, start_target):
    set_queues((0, 7000, 5))
    target, subsystem = serve(start_target, irq_suspend_timeout=20_000_000)
    with Generator(subsystem, LOAD, one_queue.on_host):
        before = wait_until(lambda: queues(target, "suspending_queues"), "the queue is set")
        target.upgrade()
        assert wait_until(lambda: queues(target, "suspending_queues"), "the queue is set again") == before
        assert settings() == [(10, 7000, 20_000_000)]
        await_io(target)
    wait_until(lambda: settings() == [(0, 7000, 5)], "the settings are put back")


def test_options_that_cannot_work_are_reported(one_queue, start_target):
    target, _ = serve(start_target, gro_flush_timeout=9000, enable_placement_id=0)
    assert "have no effect with enable_placement_id 0" in target.log()
    target, subsystem = serve(
        start_target, prepare=kernel.refusing(kernel.NO_GENERIC_NETLINK), gro_flush_timeout=9000
    )
    with Generator(subsystem, LOAD, one_queue.on_host):
        wait_until(lambda: "have no effect on the NIC queue" in target.log(), "the log says so")
        await_io(target)
    assert settings() == [OFF]
