"""Changes of a store that meet a long one, or I/O that has not ended."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from harness.rpc import RpcError
from harness.storage import sparse_file
from harness.util import KIB, MIB, wait_until
from harness.volumes import Store, Window

PARENT_UUID = "5eed0000-0000-4000-8000-0000000000aa"


def has_bdev(target, volume):
    return any(volume in row["aliases"] for row in target.rpc("bdev_get_bdevs"))


def add_degraded_clone(pool):
    target = pool.target
    pool.rpc(
        "clone_bdev", bdev=target.null(MIB, name="late", uuid=PARENT_UUID), lvs_name="pool", clone_name="c"
    )
    pool.rpc("unload_lvstore", bdev_name=pool.disk)
    target.rpc("bdev_null_delete", name="late")
    target.rpc("bdev_examine", name=pool.disk)
    assert pool.volumes()["c"]["is_degraded"]


class TestDuringARestore:
    """Inflating pool/restored takes over a minute, until the test speeds the backup up."""

    SIZE = 4 * MIB

    @pytest.fixture
    def pool(self, restart, tmp_path, rng):
        target = restart()
        self.data = rng.randbytes(self.SIZE)
        (image := tmp_path / "backup.img").write_bytes(self.data)
        self.backup = target.delay(target.aio(image, name="file"))
        pool = Store(target, target.aio(sparse_file(tmp_path / "pool.img", 8 * MIB)), cluster=4 * KIB)
        add_degraded_clone(pool)
        pool.create("other")
        pool.rpc("clone_bdev", bdev=self.backup, lvs_name="pool", clone_name="restored")
        self.set_latency(target, 250_000)
        with ThreadPoolExecutor(1) as threads:
            self.inflating = threads.submit(pool.rpc, "inflate", name="pool/restored")
            wait_until(lambda: not pool.volumes()["restored"]["is_thin_provisioned"], "the copy has begun")
            yield pool

    def set_latency(self, target, us):
        for kind in ("p99_read", "avg_read") if us else ("avg_read", "p99_read"):
            target.rpc(
                "bdev_delay_update_latency", delay_bdev_name=self.backup, latency_type=kind, latency_us=us
            )

    def assert_restored(self, pool):
        assert not pool.volumes()["restored"]["is_esnap_clone"]
        assert Window(pool.target).read("pool/restored", self.SIZE) == self.data

    def test_the_store_takes_other_changes(self, pool):
        pool.snapshot("other", "s")
        pool.delete("other")
        assert pool.shallow_copy("s", pool.target.malloc())["state"] == "complete"
        pool.target.null(MIB, uuid=PARENT_UUID)
        wait_until(lambda: has_bdev(pool.target, "pool/c"), "the degraded clone comes")
        assert not self.inflating.done()
        self.set_latency(pool.target, 0)
        assert self.inflating.result() is True
        self.assert_restored(pool)

    def test_deleting_the_volume_ends_it(self, pool):
        pool.delete("restored")
        with pytest.raises(RpcError, match="No such device"):
            self.inflating.result()
        assert pool.target.rpc("bdev_delay_delete", name=self.backup)

    def test_the_daemon_stops_and_the_call_goes_on_later(self, pool, restart):
        pool.target.stop()
        assert self.inflating.exception()
        pool.target = restart()
        pool.target.rpc("bdev_wait_for_examine")
        self.set_latency(pool.target, 0)
        pool.rpc("inflate", name="pool/restored")
        self.assert_restored(pool)


def test_a_parent_that_comes_while_the_store_closes_is_left_alone(start_target, disk_file):
    target = start_target()
    pool = Store(target, target.faulty(target.aio(disk_file)))
    add_degraded_clone(pool)
    target.inject(pool.disk, "flush", num=1000)
    with ThreadPoolExecutor(1) as threads:
        closing = threads.submit(pool.rpc, "unload_lvstore", bdev_name=pool.disk)
        wait_until(lambda: not pool.rpc("get_lvstores"), "the store is being closed")
        target.null(MIB, name="late", uuid=PARENT_UUID)
        try:
            # Nothing shows that an attempt has been made, and one is made each second.
            time.sleep(1.5)
            assert not has_bdev(target, "pool/c")
        finally:
            target.inject(pool.disk, "clear", "failure")
            target.rpc("bdev_error_resume_pending", name=pool.disk)
    assert closing.result() and target.rpc("bdev_null_delete", name="late") and not target.waiting()


def test_a_clone_comes_as_soon_as_its_parent_has_been_examined(start_target):
    target = start_target()
    pool, parent = Store(target, target.malloc(16 * MIB)), target.faulty(target.malloc())
    pool.rpc("clone_bdev", bdev=parent, lvs_name="pool", clone_name="c")
    pool.rpc("unload_lvstore", bdev_name=pool.disk)
    target.inject(parent, "read", num=1)
    with ThreadPoolExecutor(1) as threads:
        examining = threads.submit(target.rpc, "bdev_examine", name=parent)
        wait_until(target.waiting, "the parent is being read")
        target.rpc("bdev_examine", name=pool.disk)
        assert not has_bdev(target, "pool/c")
        target.rpc("bdev_error_resume_pending", name=parent)
    assert examining.result() and has_bdev(target, "pool/c")


def test_a_volume_whose_read_is_stuck_can_be_deleted_afterwards(start_target):
    target = start_target()
    pool = Store(target, target.malloc(16 * MIB))
    parent = target.faulty(target.malloc())
    uuid = pool.rpc("clone_bdev", bdev=parent, lvs_name="pool", clone_name="c")
    target.inject(parent, "read", num=1000)
    assert "cannot tell" in pool.error("create_lvstore", bdev_name=uuid, lvs_name="inner").message
    assert "has not finished" in pool.error("delete", name=uuid).message
    target.rpc("bdev_error_resume_pending", name=parent)

    def is_deleted():
        with suppress(RpcError):
            return pool.rpc("delete", name=uuid)

    wait_until(is_deleted, "the read has ended, and the volume can be deleted")
    wait_until(lambda: not target.waiting(), "nothing drains")
    assert not pool.volumes()
