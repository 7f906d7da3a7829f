"""Sending without a copy. Loopback always copies in the end, so most of these force it to stay on."""

import os
import resource

import pytest
from harness import nvme, pdu
from harness.generator import Generator
from harness.target import sock_options
from harness.util import KIB, MIB, wait_until
from harness.workload import Model

FORCED = sock_options(zerocopy_force=True, zerocopy_threshold=1)
BLOCKS = 128 * KIB // 512


def zerocopy_sends(target):
    return sum(row["zerocopy_sends"] for row in target.rpc("sock_get_placement")["reactors"])


def buffers_in_use(target):
    return sum(group["buffers_in_use"] for group in target.rpc("nvmf_get_stats")["poll_groups"])


def test_it_turns_itself_off_where_the_kernel_copies(start_target):
    target = start_target()
    io = target.export(target.null()).connect().io_queue()
    io.read(0, 8)
    assert zerocopy_sends(target) == 0  # too small to be worth it
    for _ in range(300):
        assert io.read(0, BLOCKS) == bytes(128 * KIB)
    early = zerocopy_sends(target)
    for _ in range(20):
        io.read(0, BLOCKS)
    assert 0 < early == zerocopy_sends(target)


@pytest.mark.parametrize("options", [{"enable_zerocopy_send_server": False}, {"zerocopy_threshold": MIB}])
def test_it_can_be_kept_off(start_target, options):
    target = start_target(startup=sock_options(zerocopy_force=True, **options))
    assert target.export(target.null()).connect().io_queue().read(0, BLOCKS) == bytes(128 * KIB)
    assert zerocopy_sends(target) == 0


def test_a_ram_disks_own_blocks_are_always_copied(start_target):
    target = start_target(startup=FORCED)
    io = target.export(target.malloc()).connect().io_queue()
    before = zerocopy_sends(target)
    io.read(0, BLOCKS)
    assert zerocopy_sends(target) == before


def test_data_and_digests_are_right_under_load(start_target, disk_file):
    target = start_target(startup=FORCED)
    with Generator(target.export(target.aio(disk_file)), "-V -y -g -c 3 -q 16 -s 65536 -r 70") as load:
        wait_until(lambda: target.rpc("bdev_get_iostat")["bdevs"][0]["num_read_ops"] > 500, "there are reads")
    assert load.result["verified"] > 100 and zerocopy_sends(target) > 10


def limit_pinned_memory():
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (MIB, MIB))


@pytest.mark.parametrize("enobufs", [False, True])
def test_unread_replies_keep_their_data_while_other_io_reuses_buffers(start_target, rng, enobufs):
    """With little memory to pin, the kernel refuses some sends, and one reply goes out both ways."""
    limited = (
        {"prepare": limit_pinned_memory, "user": 65534 if os.geteuid() == 0 else None} if enobufs else {}
    )
    target = start_target(startup=FORCED, reactors=1, **limited)
    content, disk = rng.randbytes(8 * MIB), target.directory / "disk"
    disk.write_bytes(content + bytes(MIB))
    disk.chmod(0o666)
    controller = target.export(target.aio(disk)).connect()
    slow, other = controller.io_queue(digests=pdu.DDGST, receive_buffer=256 * KIB), controller.io_queue()
    requests = slow.submit_all([nvme.read(n * BLOCKS, BLOCKS) for n in range(64)])
    model = Model(rng.random(), MIB, start=8 * MIB)
    for request in requests:
        model.run_batch(other)
        assert slow.wait(request).status == 0
    assert b"".join(request.data for request in requests) == content
    assert zerocopy_sends(target) > 0


def test_buffers_come_back_when_the_target_ends_a_connection_that_holds_them(start_target, disk_file):
    target = start_target(startup=FORCED, reactors=1)
    subsystem = target.export(target.aio(disk_file))
    subsystem.connect().close()
    wait_until(lambda: target.connection_count() == 0, "the first host is gone")
    idle, descriptors = buffers_in_use(target), len(target.open_files())
    io = subsystem.connect().io_queue(receive_buffer=4 * KIB)
    io.submit_all([nvme.read(0, BLOCKS)] * 8)
    wait_until(
        lambda: target.rpc("nvmf_get_stats")["poll_groups"][0]["completed_nvme_io"] == 8, "all are sent"
    )
    assert buffers_in_use(target) > idle + 4  # though their requests have ended
    subsystem.rpc("nvmf_delete_subsystem")
    wait_until(lambda: buffers_in_use(target) <= idle, "the buffers are back")
    wait_until(lambda: len(target.open_files()) < descriptors, "its descriptors and the listener are closed")
