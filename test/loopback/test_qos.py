"""bdev_set_qos_limit. Its accuracy is a unit test, on a clock of its own; here it only must not be exceeded."""

import time

import pytest
from harness import nvme
from harness.target import nvlane_client, spdk_client
from harness.util import KIB, MIB
from harness.workload import Model

NONE = dict.fromkeys(["rw_ios_per_sec", "rw_mbytes_per_sec", "r_mbytes_per_sec", "w_mbytes_per_sec"], 0)


def limits(target, name):
    return target.rpc("bdev_get_bdevs", name=name)[0]["assigned_rate_limits"]


@pytest.mark.parametrize("kind", ["malloc", "null"])
def test_two_reactors_together_stay_below_the_limit(target, kind):
    disk = getattr(target, kind)()
    controller = target.export(disk).connect()
    queues, began = [controller.io_queue(), controller.io_queue()], time.monotonic()
    target.rpc("bdev_set_qos_limit", name=disk, rw_ios_per_sec=400)
    sent = [(queue, queue.submit(nvme.read(0, 1))) for queue in queues for _ in range(100)]
    for queue, request in sent:
        queue.finish(request)
    assert time.monotonic() - began >= 199 / 400


def test_data_is_kept_under_a_limit(target, disk_file):
    disk = target.aio(disk_file)
    target.rpc("bdev_set_qos_limit", name=disk, rw_ios_per_sec=1000, w_mbytes_per_sec=20)
    io, model = target.export(disk).connect().io_queue(), Model(1, MIB)
    for _ in range(20):
        model.run_batch(io)
    model.verify(io)


def test_lifting_a_limit_and_stopping_release_what_waits(start_target):
    target = start_target()
    disk = target.malloc()
    io = target.export(disk).connect().io_queue()
    for end in (lambda: target.rpc("bdev_set_qos_limit", name=disk, rw_ios_per_sec=0), target.stop):
        target.rpc("bdev_set_qos_limit", name=disk, rw_ios_per_sec=1)
        waiting = [io.submit(nvme.write(0, bytes(4 * KIB))) for _ in range(100)]
        io.run(nvme.flush())
        end()
        for request in waiting if target.is_running() else []:
            io.finish(request)


@pytest.mark.parametrize("client", [nvlane_client, spdk_client])
def test_a_limit_that_is_left_out_stays(target, client):
    disk = target.null()
    target.cli(client(), f"bdev_set_qos_limit {disk} --rw-ios-per-sec 2000 --r-mbytes-per-sec 5")
    target.cli(client(), f"bdev_set_qos_limit {disk} --r-mbytes-per-sec 0 --w-mbytes-per-sec 7")
    assert limits(target, disk) == NONE | {"rw_ios_per_sec": 2000, "w_mbytes_per_sec": 7}
    assert "no limit is given" in target.rpc_error("bdev_set_qos_limit", name=disk).message
    assert "no bdev 'x'" in target.rpc_error("bdev_set_qos_limit", name="x", rw_ios_per_sec=1).message


def test_limits_are_saved_and_wait_for_a_missing_disk(start_target, disk_file, tmp_path):
    state, aside = tmp_path / "state", tmp_path / "aside"
    target = start_target("--state-file", state)
    target.rpc("bdev_set_qos_limit", name=target.aio(disk_file, name="file"), rw_mbytes_per_sec=9)
    target.kill()
    disk_file.rename(aside)
    target = start_target("--state-file", state)
    target.rpc_error("bdev_null_delete", name="file")
    target.aio(aside, name="file")
    assert limits(target, "file") == NONE | {"rw_mbytes_per_sec": 9}
    target.kill()
    aside.unlink()
    assert start_target("--state-file", state).rpc("bdev_aio_delete", name="file") is True
    assert "file" not in state.read_text()
