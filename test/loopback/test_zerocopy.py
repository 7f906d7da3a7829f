"""Sending without a copy. Loopback always copies in the end, so most of these force it to stay on."""

import os
import resource

import pytest
from harness import nvme, pdu, remote
from harness.generator import Generator
from harness.sending import best_way, pinned_memory, sent_bytes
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
    assert 0 < zerocopy_sends(target) < 5  # it tries again every 10 s
    assert sent_bytes(target)["copied"] > 290 * 128 * KIB and pinned_memory(target) == 0
    assert target.log().count("the kernel copies them anyway") == 1


@pytest.mark.parametrize("options", [{"enable_zerocopy_send_server": False}, {"zerocopy_threshold": MIB}])
def test_it_can_be_kept_off(start_target, options):
    target = start_target(startup=sock_options(zerocopy_force=True, **options))
    assert target.export(target.null()).connect().io_queue().read(0, BLOCKS) == bytes(128 * KIB)
    assert zerocopy_sends(target) == 0


def test_the_size_of_a_batch_decides(start_target):
    target = start_target(startup=sock_options(zerocopy_force=True), reactors=1)
    io = target.export(target.null()).connect().io_queue()
    for batch in [nvme.read(0, 8)], [nvme.read(0, 1)] * 100:
        assert [io.wait(request).status for request in io.submit_all(batch)] == [0] * len(batch)
    assert zerocopy_sends(target) == 0

    def batch_goes_without_a_copy():
        assert not any(io.wait(request).status for request in io.submit_all([nvme.read(0, 8)] * 32))
        return zerocopy_sends(target)

    wait_until(batch_goes_without_a_copy, "32 replies leave together")


def test_each_kind_of_disk_is_served_in_the_best_way(start_target, disk_file):
    target = start_target(startup=FORCED, reactors=1)
    disks = [target.aio(disk_file), target.malloc(64 * MIB), target.faulty(target.malloc())]
    io, way = target.export(*disks).connect().io_queue(digests=pdu.DDGST), best_way(target)
    for nsid in range(1, len(disks) + 1):
        model, goal = Model(nsid, 2 * MIB, nsid=nsid), sent_bytes(target)[way] + 2 * MIB
        wait_until(
            lambda model=model, goal=goal: model.run_batch(io) or sent_bytes(target)[way] > goal,
            f"namespace {nsid} is sent {way}",
            interval=0,
        )
        model.verify(io)
    assert ("from registered memory" in target.log()) == (way == "registered")


def test_registering_can_be_kept_off(start_target):
    target = start_target(startup=sock_options(zerocopy_force=True, zerocopy_pin_only=True))
    io = target.export(target.null()).connect().io_queue()
    for _ in range(20):
        io.read(0, BLOCKS)
    assert sent_bytes(target)["pinned"] > MIB and not sent_bytes(target)["registered"]
    assert "pinned for each send" in target.log()


def read_until_sent(target, io, way, block=0):
    goal = sent_bytes(target)[way] + 128 * KIB
    wait_until(lambda: io.read(block, BLOCKS) and sent_bytes(target)[way] > goal, f"replies are {way}")


def test_the_log_says_why_a_small_ram_disk_is_not_registered(start_target):
    target = start_target(startup=FORCED, reactors=1)
    read_until_sent(target, target.export(target.malloc()).connect().io_queue(), "pinned")
    assert "pinned for each send" in target.log()


@pytest.mark.parametrize("reactors", [1, 2])
def test_writes_to_blocks_that_a_slow_reader_has_been_lent(start_target, rng, reactors):
    target = start_target(startup=FORCED, reactors=reactors)
    controller = target.export(target.malloc(64 * MIB)).connect()
    slow, writer = controller.io_queue(digests=pdu.DDGST, receive_buffer=16 * KIB), controller.io_queue()
    old = [rng.randbytes(128 * KIB) for _ in range(4)]
    for n, data in enumerate(old):
        writer.write(n * BLOCKS, data)
    read_until_sent(target, slow, best_way(target))
    before = sent_bytes(target)[best_way(target)]
    requests = slow.submit_all([nvme.read(n * BLOCKS, BLOCKS) for n in range(4)])
    wait_until(
        lambda: sent_bytes(target)[best_way(target)] > before + 512 * KIB, "the kernel has the replies"
    )

    new = bytearray(b"".join(old))
    for _ in range(40):
        first, count = rng.randrange(3 * BLOCKS), rng.randint(1, 40)
        zeroes = rng.random() < 0.2
        data = new[first * 512 : (first + count) * 512] = (
            bytes(count * 512) if zeroes else rng.randbytes(count * 512)
        )
        assert (
            writer.status(nvme.write_zeroes(first, count) if zeroes else nvme.write(first, bytes(data))) == 0
        )
    assert b"".join(writer.read(n * BLOCKS, BLOCKS) for n in range(4)) == new
    assert [slow.wait(request).data for request in requests] == old
    read_until_sent(target, slow, best_way(target))
    assert b"".join(slow.read(n * BLOCKS, BLOCKS) for n in range(4)) == new


def test_a_deleted_ram_disk_lasts_until_its_replies_are_read_and_is_then_freed(start_target, rng):
    target = start_target(startup=FORCED, reactors=1)
    way = best_way(target)
    subsystem = target.export(disk := target.malloc(64 * MIB))
    slow, data = subsystem.connect().io_queue(receive_buffer=16 * KIB), rng.randbytes(128 * KIB)
    slow.write(0, data)
    read_until_sent(target, slow, way)
    before = sent_bytes(target)[way]
    requests = slow.submit_all([nvme.read(0, BLOCKS)] * 4)
    wait_until(lambda: sent_bytes(target)[way] > before + 512 * KIB, "the kernel has the replies")
    resident = target.resident_bytes()
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    target.rpc("bdev_malloc_delete", name=disk)
    assert [slow.wait(request).data for request in requests] == [data] * 4
    wait_until(lambda: target.resident_bytes() < resident - 48 * MIB, "the disk's memory is freed")
    wait_until(lambda: pinned_memory(target) < 64 * MIB, "it is not pinned either")


@pytest.mark.parametrize("is_on", [True, False])
def test_the_initiator_sends_writes_in_the_same_way(start_target, is_on):
    far = start_target(reactors=1)
    near = start_target(
        startup=sock_options(
            zerocopy_force=True, enable_zerocopy_send_server=False, enable_zerocopy_send_client=is_on
        ),
        reactors=1,
    )
    remote.attach(near, far.export(far.malloc()), ddgst=True)
    io, model = near.export("Farn1").connect().io_queue(), Model(1, 4 * MIB)
    way = best_way(near) if is_on else "copied"
    wait_until(
        lambda: model.run_batch(io) or sent_bytes(near)[way] > 4 * MIB, f"writes are {way}", interval=0
    )
    model.verify(io)
    assert bool(zerocopy_sends(near)) == is_on
    near.stop()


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
    if enobufs:
        assert not sent_bytes(target)["registered"] and "ulimit -l" in target.log()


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


def test_buffers_come_back_while_later_replies_are_still_unread(start_target, disk_file):
    target = start_target(startup=FORCED, reactors=1)
    io = target.export(target.aio(disk_file)).connect().io_queue(receive_buffer=64 * KIB)
    requests = []
    for n in range(1, 33):  # each in a send of its own, behind others that wait in the kernel
        requests.append(io.submit(nvme.read(0, 72)))
        wait_until(
            lambda n=n: target.rpc("nvmf_get_stats")["poll_groups"][0]["completed_nvme_io"] == n,
            "the reply is sent",
        )
    held = buffers_in_use(target)
    for request in requests[:24]:
        io.wait(request)
    # A send holds two buffers. MSG_ZEROCOPY reports up to 512 KiB together.
    wait_until(lambda: buffers_in_use(target) <= held - 16, "the buffers of read replies are back")
