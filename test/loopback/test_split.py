"""bdev_split_create and bdev_split_delete."""

import json
import os

import pytest
from harness import nvme
from harness.nvme import Status
from harness.restarts import away
from harness.rpc import INVALID_PARAMS
from harness.storage import sparse_file
from harness.target import spdk_client
from harness.util import KIB, MIB, wait_until


@pytest.fixture
def target(start_target):
    return start_target()


def layout(target):
    return {
        bdev["name"]: (bdev["driver_specific"]["split"]["offset_blocks"], bdev["num_blocks"])
        for bdev in target.rpc("bdev_get_bdevs")
        if bdev["product_name"] == "Split Disk"
    }


def test_each_part_has_its_own_range_of_the_disk(target, disk_file):
    parts = target.rpc("bdev_split_create", base_bdev=target.aio(disk_file, name="d"), split_count=4)
    assert layout(target) == {f"dp{n}": (2048 * n, 2048) for n in range(4)} and parts == [*layout(target)]
    controller = target.export(*parts).connect()
    io = controller.io_queue()
    for nsid in range(1, 5):
        io.write(0, bytes([nsid]) * KIB, nsid=nsid)
        io.write(2047, bytes([nsid]) * 512, nsid=nsid)
        io.run(nvme.write_zeroes(1, 1, nsid))
        io.run(nvme.flush(nsid))
        assert io.status(nvme.write(2047, b"x" * KIB, nsid)) == Status.LBA_OUT_OF_RANGE
    ends = [bytes([nsid]) * 512 for nsid in range(1, 5)]
    assert disk_file.read_bytes() == b"".join(end + bytes(MIB - KIB) + end for end in ends)
    assert len({controller.namespace(nsid).nguid for nsid in range(1, 5)}) == 4


def test_a_count_that_does_not_fit_is_lowered_and_spdks_client_prints_the_names(target):
    target.malloc(5 * MIB, name="d")
    assert target.cli(spdk_client(), "bdev_split_create d 9 -s 2").stdout.split() == ["dp0", "dp1"]
    assert layout(target) == {"dp0": (0, 4096), "dp1": (4096, 4096)}


def test_refusals_change_nothing(target):
    target.malloc(name="d")
    target.null(name="dp1")
    for words, params in {
        "too small": {"split_count": 1, "split_size_mb": 5},
        "that many": {"split_count": 8193},
        "dp1' already exists": {"split_count": 2},
        "split_count": {"split_count": 0},
    }.items():
        error = target.rpc_error("bdev_split_create", base_bdev="d", **params)
        assert error.code == INVALID_PARAMS and words in error.message and not layout(target)
    assert "No such file or directory" in target.rpc_error("bdev_split_delete", base_bdev="d").message
    target.export("d")
    assert target.rpc_error("bdev_split_create", base_bdev="d", split_count=1).reason == "in_use"


def test_a_split_disk_has_no_other_user_and_a_used_part_stays(target):
    target.rpc("bdev_split_create", base_bdev=target.malloc(name="d"), split_count=2)
    subsystem = target.export("dp1")
    assert "is split" in target.rpc_error("bdev_malloc_delete", name="d").message
    error = target.rpc_error("nvmf_subsystem_add_ns", nqn=subsystem.nqn, namespace={"bdev_name": "d"})
    assert error.reason == target.rpc_error("bdev_split_delete", base_bdev="d").reason == "in_use"
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    target.rpc("bdev_split_delete", base_bdev="d")
    assert not layout(target) and subsystem.add_namespace("d") == 1


def test_a_split_can_come_before_its_disk(target):
    assert target.rpc("bdev_split_create", base_bdev="d", split_count=2) == []
    assert target.waiting() == {"split d": "needs_object"}
    target.malloc(name="d")
    assert [*layout(target)] == ["dp0", "dp1"] and not target.waiting()


def test_parts_keep_their_places_when_the_disk_is_late_and_has_grown(restart, start_target, tmp_path):
    target, image = restart(), sparse_file(tmp_path / "d.img")
    target.rpc("bdev_split_create", base_bdev=target.aio(image, name="d"), split_count=3)
    subsystem, before = target.export("dp2"), layout(target)
    subsystem.connect().io_queue().write(0, b"p" * 512)
    saved = tmp_path / "saved.json"
    saved.write_text(json.dumps(target.configuration()))
    os.truncate(image, 9 * MIB)
    with away(image):
        subsystem.target = target = restart()
        io = subsystem.connect().io_queue()
        held = io.submit(nvme.read(0, 1))
    assert io.finish(held).data == b"p" * 512
    wait_until(lambda: not target.waiting(), "nothing waits")
    assert layout(target) == before
    target.kill()
    target = start_target("-c", saved)
    assert layout(target) == before
    assert (
        target.rpc("framework_apply_config", config=json.loads(saved.read_text()), prune=True)["changes"]
        == []
    )
