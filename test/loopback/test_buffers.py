"""Shortage means waiting, slow readers are served, and no buffer shows its earlier contents."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import nvme, pdu
from harness.nvme import Cns, Log, Status
from harness.util import KIB, MIB

LARGEST = 128 * KIB
MARK = b"\xa5SECRET\x5a"


def soil_buffers(controller):
    """Pass a known pattern through buffers of every size on every reactor, and return the queues."""
    queues = [controller.io_queue() for _ in range(4)]
    for io in queues:
        for size in (512, 4 * KIB, 8 * KIB, 32 * KIB, LARGEST):
            for request in io.submit_all([nvme.write(0, MARK * (size // 8)), nvme.read(0, size // 512)] * 4):
                io.finish(request)
    return queues


def test_full_queues_of_the_largest_commands_are_all_served(target, rng):
    controller = target.export(target.malloc(16 * MIB)).connect()
    assert 4096 << controller.identify().mdts == LARGEST
    queues = [controller.io_queue() for _ in range(8)]
    data = [rng.randbytes(LARGEST) for _ in range(127)]

    def fill_and_check(io):
        for request in io.submit_all(nvme.write(256 * n, part) for n, part in enumerate(data)):
            io.finish(request)
        reads = io.submit_all(nvme.read(256 * n, 256) for n in range(127))
        return all(io.finish(request).data == part for request, part in zip(reads, data, strict=True))

    with ThreadPoolExecutor(len(queues)) as pool:
        assert all(pool.map(fill_and_check, queues))


def test_capsule_data_is_served_behind_writes_that_wait_for_buffers(controller, rng):
    # The data that frees the first buffers comes later in the stream than these small writes.
    io = controller.io_queue()
    small = rng.randbytes(4 * KIB)
    commands = [nvme.write(256, bytes(LARGEST))] * 100 + [nvme.write(0, small)] * 27
    for request in io.submit_all(commands):
        io.finish(request)
    assert io.read(0, 8) == small


def test_a_larger_transfer_limit_is_advertised_and_served(start_target, rng):
    target = start_target(transport={"max_io_size": MIB, "in_capsule_data_size": 16 * KIB})
    controller = target.export(target.malloc()).connect()
    identity = controller.identify()
    assert (4096 << identity.mdts, identity.ioccsz * 16) == (MIB, 64 + 16 * KIB)
    io = controller.io_queue()
    assert io.max_h2c_data == MIB
    for size in (16 * KIB, MIB):
        data = rng.randbytes(size)
        assert bool(io.run(nvme.write(1, data)).r2ts) == (size == MIB)
        assert io.read(1, size // 512) == data


def test_a_partly_sent_reply_goes_out_after_the_reactor_has_slept(controller, rng):
    io = controller.io_queue(receive_buffer=64 * KIB)
    data = rng.randbytes(LARGEST)
    io.write(0, data)
    requests = io.submit_all([nvme.read(0, 256)] * 127)  # 16 MiB: more than the kernel buffers
    for part in (requests[:30], requests[30:]):
        time.sleep(0.3)
        assert all(io.finish(request).data == data for request in part)


def test_a_null_disk_gives_zeros_and_not_an_earlier_commands_data(target):
    controller = target.export(target.malloc(), target.null()).connect()
    for io in soil_buffers(controller):
        for blocks in (1, 8, 16, 64, 256):
            io.write(0, MARK * 64 * blocks, nsid=2)
            assert io.read(0, blocks, nsid=2) == bytes(512 * blocks)


@pytest.mark.parametrize(
    ("page", "size"), [(Log.SMART, 512), (Log.FIRMWARE, 512), (Log.ERROR, 1024), (Log.EFFECTS, 4096)]
)
def test_a_short_log_page_is_padded_with_zeros(controller, page, size):
    soil_buffers(controller)
    for length in (4 * KIB, 8 * KIB, LARGEST):
        raw = controller.log(page, length)
        assert MARK not in raw and not any(raw[size:])


def test_identify_data_holds_nothing_of_earlier_commands(controller):
    commands = [nvme.identify(cns, int(cns not in (Cns.CONTROLLER, Cns.ACTIVE_NAMESPACES))) for cns in Cns]
    before = [controller.fetch(command) for command in commands]
    soil_buffers(controller)
    assert [controller.fetch(command) for command in commands] == before


def test_a_read_that_the_file_cannot_fill_shows_no_stale_data(target, disk_file):
    controller = target.export(target.malloc(), target.aio(disk_file)).connect()
    os.truncate(disk_file, 4 * KIB)
    for io in soil_buffers(controller):
        for lba in (0, 1024):
            assert not any(io.execute(nvme.read(lba, 256, nsid=2)).data)


def test_a_data_pointer_longer_than_the_read_shows_no_stale_data(controller):
    for io in soil_buffers(controller):
        command = nvme.read(4096, 1)
        command.expect = 8 * KIB
        request = io.execute(command)
        assert request.status in (Status.SUCCESS, Status.SGL_LENGTH_INVALID)
        assert not any(request.data)


@pytest.mark.parametrize("digests", [0, pdu.DDGST])
def test_no_block_is_torn_by_writes_on_other_queues(subsystem, digests):
    writers = [subsystem.connect().io_queue(), subsystem.connect().io_queue()]
    controller = subsystem.connect(digests=digests)
    readers = [controller.io_queue(), controller.io_queue()]
    for turn in range(25):
        patterns = [bytes([turn * 8 + n]) * 4 * KIB for n in range(8)]
        work = [(io, io.submit_all(nvme.write(0, data) for data in patterns * 2)) for io in writers]
        work += [(io, io.submit_all([nvme.read(0, 8)] * 8)) for io in readers]
        for io, requests in work:
            for request in requests:
                data = io.finish(request).data
                assert all(len(set(data[at : at + 512])) == 1 for at in range(0, len(data), 512))
