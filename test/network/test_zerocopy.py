"""Sending without a copy where packets wait in a queue, get lost and are sent again."""

import random
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from harness import kernel, nvme, pdu, remote
from harness.generator import Generator
from harness.sending import best_way, pinned_memory, sent_bytes
from harness.target import sock_options
from harness.util import KIB, MIB, free_port, wait_until
from harness.veth import HOST_ADDRESS, TARGET_ADDRESS, Veth

FORCED = sock_options(zerocopy_force=True)


@pytest.fixture
def veth():
    with Veth() as veth:
        veth.impair()
        yield veth


def retransmissions():
    names, values = (
        line.split() for line in Path("/proc/self/net/snmp").read_text().splitlines() if "Tcp:" in line
    )
    return int(values[names.index("RetransSegs")])


def run_until_sent(target, load):
    way, earlier = best_way(target), retransmissions()
    with load:
        wait_until(lambda: sent_bytes(target)[way] > 16 * MIB, f"16 MiB are sent {way}")
        wait_until(lambda: retransmissions() > earlier + 20, "packets were sent again")
    assert load.result["verified"] > 0


@pytest.mark.parametrize("kind", ["file", "ram"])
def test_verified_io_with_loss_and_delay(start_target, veth, tmp_path, kind):
    target = start_target(startup=FORCED)
    (tmp_path / "disk").write_bytes(bytes(8 * MIB))
    disk = target.aio(tmp_path / "disk") if kind == "file" else target.malloc(64 * MIB)
    subsystem = target.export(disk, address=(TARGET_ADDRESS, free_port()))
    run_until_sent(target, Generator(subsystem, "-V -y -g -c 4 -q 32 -s 16384 -r 70", veth.on_host))
    wait_until(lambda: target.connection_count() == 0, "the hosts have gone")
    if kind == "file":
        wait_until(lambda: pinned_memory(target) < 8 * MIB, "the idle pool is no longer registered")
        wait_until(
            lambda: all(
                group["buffer_pool_bytes"] <= 16 * MIB
                for group in target.rpc("nvmf_get_stats")["poll_groups"]
            ),
            "the pool has shrunk",
        )


def test_the_initiators_writes_with_loss_delay_and_resets(start_target, veth):
    far = start_target(reactors=1, prepare=veth.enter_host)
    near = start_target(reactors=1, startup=FORCED)
    remote.attach(near, far.export(far.malloc(16 * MIB), address=(HOST_ADDRESS, free_port())), ddgst=True)
    subsystem = near.export("Farn1")
    with Generator(subsystem, "-V -y -c 2 -q 16 -s 65536 -r 30"):
        wait_until(lambda: sent_bytes(near)[best_way(near)] > 4 * MIB, "writes go without a copy")
        near.rpc("bdev_nvme_reset_controller", name="Far")
    run_until_sent(near, Generator(subsystem, "-V -y -c 2 -q 16 -s 65536 -r 30"))
    assert "digest" not in far.log()
    near.stop()
    far.kill()


def test_packets_that_wait_in_a_queue_stay_whole_while_the_target_stops(start_target, veth, rng):
    subprocess.run([*veth.on_host, "tc", "filter", "del", "dev", "nvl-host", "ingress"], check=True)
    target = start_target(reactors=1, startup=sock_options(zerocopy_force=True, zerocopy_threshold=1))
    subsystem = target.export(target.malloc(64 * MIB), address=(TARGET_ADDRESS, free_port()))
    with veth.as_host():
        io = subsystem.connect().io_queue(digests=pdu.HDGST | pdu.DDGST)
    data, way = rng.randbytes(4 * KIB), best_way(target)
    io.write(0, data)
    wait_until(lambda: io.read(0, 8) and sent_bytes(target)[way] > 64 * KIB, f"replies are {way}")

    def send_to_host(count):
        with socket.socket(type=socket.SOCK_DGRAM) as other:
            for _ in range(count):
                other.sendto(bytes(KIB), (HOST_ADDRESS, 9))

    def connections():
        return subprocess.check_output(["ss", "-Htn", "src", f"{TARGET_ADDRESS}:{subsystem.address[1]}"])

    veth.limit_target("800bit")
    send_to_host(40)  # they block the queue
    before, request = sent_bytes(target)[way], io.submit(nvme.read(0, 8))
    wait_until(lambda: sent_bytes(target)[way] > before, "the reply is in the queue")
    target.process.send_signal(signal.SIGTERM)
    wait_until(lambda: b"ESTAB" not in connections(), "the target has closed its connections")
    with suppress(subprocess.TimeoutExpired):
        target.process.wait(2)
    veth.limit_target("400mbit")
    send_to_host(1)  # wakes the queue
    assert io.wait(request).data == data
    assert target.wait_exit() == 0


@pytest.mark.parametrize("sockets", ["posix", "uring"])
@pytest.mark.parametrize("kind", ["file", "ram"])
def test_sends_that_the_kernel_holds_outlive_an_upgrade(start_target, disk_file, rng, sockets, kind):
    options = {"impl_name": sockets, "zerocopy_force": True, "zerocopy_threshold": 1}
    startup = [("sock_set_default_impl", {"impl_name": sockets}), ("sock_impl_set_options", options)]
    target = start_target(reactors=1, startup=startup)
    disk, way = target.aio(disk_file) if kind == "file" else target.malloc(64 * MIB), best_way(target)

    def await_best_way(io):
        before = sent_bytes(target)[way]
        wait_until(lambda: io.read(0, 8) and sent_bytes(target)[way] > before, f"replies are {way}")

    with Veth() as veth:
        subsystem = target.export(disk, address=(TARGET_ADDRESS, free_port()))
        with veth.as_host():
            controller = subsystem.connect()
            io = controller.io_queue()
            stalled = controller.io_queue(digests=pdu.HDGST | pdu.DDGST, receive_buffer=16 * KIB)
        old, new = rng.randbytes(128 * KIB), rng.randbytes(128 * KIB)
        io.write(0, old)
        await_best_way(stalled)
        before = sent_bytes(target)
        reads = stalled.submit_all([nvme.read(8 * n, 8) for n in range(32)])
        wait_until(
            lambda: sum(sent_bytes(target).values()) >= sum(before.values()) + len(old) + 32 * 60,
            "the kernel has the replies",
        )
        assert sent_bytes(target)["copied"] == before["copied"]

        target.upgrade()
        with kernel.copy_of_socket(target, target.descriptor_for(stalled)) as end:
            assert end.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER), "a close must drop the old sends"
        io.write(0, new)
        await_best_way(io)
        for n in range(64):  # these use the buffers and the room for headers again
            assert io.read(8 * (n % 32), 8) == new[n % 32 * 4 * KIB :][: 4 * KIB]
        assert b"".join(stalled.finish(read).data for read in reads) == old
        assert target.idle_cpu_seconds() < 0.1, "the reports of the old sends keep the reactor awake"
        # If reports were matched with the wrong sends, the connection would copy from its 257th send on.
        before = sent_bytes(target)["copied"]
        for _ in range(300):
            assert stalled.read(0, 1) == new[:512]
        assert sent_bytes(target)["copied"] == before
        target.close_hosts()


@pytest.mark.parametrize("kind", ["file", "ram"])
def test_verified_io_with_loss_and_delay_through_upgrades(start_target, veth, disk_file, kind):
    target = start_target(startup=FORCED)
    disk, way = target.aio(disk_file) if kind == "file" else target.malloc(64 * MIB), best_way(target)
    subsystem = target.export(disk, address=(TARGET_ADDRESS, free_port()))
    with Generator(subsystem, "-V -y -g -c 4 -q 32 -s 16384 -r 70", veth.on_host) as load:
        for upgrades_left in reversed(range(4)):
            enough = sent_bytes(target)[way] + 2 * MIB
            wait_until(lambda enough=enough: sent_bytes(target)[way] > enough, f"2 MiB are sent {way}")
            if upgrades_left:
                target.upgrade()
    assert load.result["verified"] > 0


def test_a_ram_disk_of_several_windows(start_target):
    target = start_target(startup=FORCED)
    io = target.export(target.malloc(1030 * MIB)).connect().io_queue(digests=pdu.DDGST)
    border, blocks, way = 1022 * MIB // 512, 128 * KIB // 512, best_way(target)
    starts = [0, border - 2 * blocks, border - 3, border + blocks, 1030 * MIB // 512 - blocks]
    contents = {start: random.Random(start).randbytes(128 * KIB) for start in starts}
    for start, data in contents.items():
        io.write(start, data)

    def is_sent_in_the_best_way(start):
        before = sent_bytes(target)[way]
        assert io.read(start, blocks) == contents[start]
        return sent_bytes(target)[way] > before

    for start in starts:
        wait_until(lambda start=start: is_sent_in_the_best_way(start), f"block {start} is sent {way}")
    requests = io.submit_all([nvme.read(start, blocks) for start in starts])
    assert [io.wait(request).data for request in requests] == list(contents.values())
