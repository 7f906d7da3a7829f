"""The delay and error disks themselves."""

import json
import os
import time

import pytest
from harness import nvme
from harness.nvme import Status
from harness.util import MIB
from harness.workload import Model


def test_a_stack_keeps_data_and_survives_saving(start_target, disk_file, tmp_path):
    first = start_target()
    top = first.faulty(first.delay(first.aio(disk_file), 50, 100))
    subsystem, model = first.export(top), Model(1, MIB)
    controller = subsystem.connect()
    io, identifiers = controller.io_queue(), controller.identifiers()
    for _ in range(40):
        model.run_batch(io)
    (saved := tmp_path / "saved.json").write_text(json.dumps(first.configuration()))
    first.stop()
    subsystem.target = start_target("-c", saved)
    controller = subsystem.connect()
    model.verify(controller.io_queue())
    assert controller.identifiers() == identifiers


def test_the_lower_disk_is_taken_until_the_upper_one_goes(target):
    lower = target.malloc()
    upper = target.faulty(lower)
    assert upper == f"EE_{lower}"
    assert upper in target.rpc_error("bdev_malloc_delete", name=lower).message
    target.rpc("bdev_error_delete", name=upper)
    assert target.rpc("bdev_malloc_delete", name=lower)


def test_a_latency_is_a_minimum_and_can_be_changed(target):
    disk = target.delay(target.malloc())
    io = target.export(disk).connect().io_queue()
    target.rpc(
        "bdev_delay_update_latency", delay_bdev_name=disk, latency_type="avg_write", latency_us=200_000
    )
    began = time.monotonic()
    io.read(0, 1)  # a delay counts from the start of its turn, which so comes after `began`
    write = io.submit(nvme.write(0, b"x" * 512))
    assert io.read(0, 1) == bytes(512)  # the read overtakes it
    io.finish(write)
    assert time.monotonic() - began >= 0.2 and io.read(0, 1) == b"x" * 512


@pytest.mark.parametrize(
    ("io_type", "command"),
    [("read", nvme.read(0, 1)), ("write", nvme.write(0, bytes(512))), ("flush", nvme.flush())]
    + [("unmap", nvme.dataset_management([(0, 1)])), ("all", nvme.write_zeroes(0, 1))],
)
def test_a_disks_failure_reaches_the_host_with_its_status(target, io_type, command):
    disk = target.faulty(target.malloc())
    io = target.export(disk).connect().io_queue()
    target.inject(disk, io_type, "nvme_failure", nvme_sct=2, nvme_sc=0x81, num=2)
    requests = [io.execute(command) for _ in range(3)]
    assert [request.status for request in requests] == [0x281, 0x281, Status.SUCCESS]
    assert not any(requests[0].data)  # a failed read brings nothing


def test_corruption_changes_one_byte(target):
    disk = target.faulty(target.malloc())
    io = target.export(disk).connect().io_queue()
    target.inject(disk, "read", "corrupt_data", corrupt_offset=3, corrupt_value=0x81)
    assert (io.read(0, 1), io.read(0, 1)) == (b"\0\0\0\x81" + bytes(508), bytes(512))


@pytest.mark.parametrize("size", [MIB, 16 * MIB])
def test_a_new_size_reaches_the_top_of_a_stack_and_the_host(target, disk_file, size):
    lower = target.aio(disk_file)
    controller = target.export(target.faulty(target.delay(lower))).connect()
    io, notice = controller.io_queue(), controller.watch(nvme.NOTICE_NAMESPACES)
    os.truncate(disk_file, size)
    target.rpc("bdev_aio_rescan", name=lower)
    assert [bdev["num_blocks"] for bdev in target.rpc("bdev_get_bdevs")] == [size // 512] * 3
    controller.admin.finish(notice)
    assert controller.namespace().nsze == size // 512 and io.read(size // 512 - 1, 1) == bytes(512)


def test_resuming_ends_the_holding_and_no_other_fault(target):
    disk = target.faulty(target.malloc())
    io = target.export(disk).connect().io_queue()
    target.inject(disk, "write", "pending", num=5)
    target.inject(disk, "flush", "failure")
    held = io.submit(nvme.write(0, b"x" * 512))
    assert io.read(0, 1) == bytes(512)
    target.rpc("bdev_error_resume_pending", name=disk)
    io.finish(held)
    io.write(1, b"y" * 512)
    assert io.read(0, 2) == b"x" * 512 + b"y" * 512 and io.status(nvme.flush()) != Status.SUCCESS
