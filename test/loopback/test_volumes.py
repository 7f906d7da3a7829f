"""The bdev_lvol_* methods, and what hosts see of volumes. test_volume_config.py has how stores are found."""

import errno
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import nvme
from harness.monitoring import key, scrape, with_metrics
from harness.nvme import Status
from harness.remote import attach
from harness.rpc import INTERNAL_ERROR, INVALID_PARAMS
from harness.storage import sparse_file
from harness.target import nvlane_client, spdk_client
from harness.util import KIB, MIB, REPO, wait_until
from harness.volumes import CLUSTER, Store, Window, read, write
from harness.workload import Load, Model

THIN, NAMESPACE_NOTICES = 1, 1 << 8
PAGE = 4 * KIB


@pytest.fixture
def target(target):
    """The shared daemon, whose stores go before it is cleared."""
    yield target
    target.close_hosts()
    for subsystem in target.rpc("nvmf_get_subsystems")[1:]:
        target.rpc("nvmf_delete_subsystem", nqn=subsystem["nqn"])
    for row in reversed(target.rpc("bdev_lvol_get_lvstores")):
        target.rpc("bdev_lvol_delete_lvstore", uuid=row["uuid"])


@pytest.fixture
def pool(target):
    return Store(target, target.malloc(16 * MIB))


@pytest.fixture
def window(target):
    return Window(target)


def patched(image, offset, data):
    return image[:offset] + data + image[offset + len(data) :]


def test_results_have_spdks_shapes(pool):
    empty = pool.describe()
    assert (empty["name"], empty["base_bdev"], empty["block_size"]) == ("pool", pool.disk, 512)
    assert empty["cluster_size"] == CLUSTER and empty["free_clusters"] == empty["total_data_clusters"] > 200
    uuid = pool.rpc("create", uuid=pool.uuid, lvol_name="v", size=MIB - 1)  # as Cinder calls it
    assert pool.describe()["free_clusters"] == empty["free_clusters"] - 16
    snapshot = pool.snapshot("v", "s")
    bdev = pool.bdev("v")
    assert (bdev["name"], bdev["uuid"], bdev["aliases"]) == (uuid, uuid, ["pool/v"])
    assert (bdev["product_name"], bdev["num_blocks"]) == ("Logical Volume", 2048)
    shared = {"lvol_store_uuid": pool.uuid, "base_bdev": pool.disk, "esnap_clone": False}
    clone = {"thin_provision": True, "num_allocated_clusters": 0, "snapshot": False, "clone": True}
    assert bdev["driver_specific"]["lvol"].items() >= (shared | clone | {"base_snapshot": "s"}).items()
    parent = {"num_allocated_clusters": 16, "snapshot": True, "clone": False, "clones": ["v"]}
    assert pool.bdev("s")["driver_specific"]["lvol"].items() >= (shared | parent).items()
    assert not pool.bdev("s")["supported_io_types"]["write"]
    assert pool.volumes()["s"] == {
        "alias": "pool/s", "uuid": snapshot, "name": "s", "is_thin_provisioned": False, "is_snapshot": True,
        "is_clone": False, "is_esnap_clone": False, "is_degraded": False, "num_allocated_clusters": 16,
        "lvs": {"name": "pool", "uuid": pool.uuid},
    }  # fmt: skip


def test_refusals_have_spdks_codes_and_texts_and_change_nothing(pool, target):
    pool.create("v")
    pool.snapshot("v", "s")
    other, new = target.malloc(), {"lvs_name": "pool", "lvol_name": "new", "size_in_mib": 1}
    before = pool.describe(), pool.volumes()
    for verb, params, code, number in [
        ("create_lvstore", {"bdev_name": "none", "lvs_name": "b"}, None, errno.ENODEV),
        ("create_lvstore", {"bdev_name": other, "lvs_name": "pool"}, None, errno.EEXIST),
        ("create_lvstore", {"bdev_name": other, "lvs_name": "x" * 64}, None, errno.EINVAL),
        ("create_lvstore", {"bdev_name": other, "lvs_name": "b", "cluster_sz": 1000}, None, errno.EINVAL),
        ("get_lvstores", {"lvs_name": "none"}, None, errno.ENODEV),
        ("get_lvols", {"lvs_name": "pool", "lvs_uuid": pool.uuid}, None, errno.EINVAL),
        ("delete_lvstore", {}, None, errno.EINVAL),
        ("create", new | {"lvs_name": "none"}, None, errno.ENODEV),
        ("create", new | {"lvol_name": "v"}, None, errno.EEXIST),
        ("create", new | {"lvol_name": "x" * 64}, None, errno.EINVAL),
        ("create", new | {"size_in_mib": 17}, INVALID_PARAMS, errno.ENOSPC),
        ("delete", {"name": "pool/none"}, None, errno.ENODEV),
        ("delete", {"name": other}, None, errno.ENODEV),
        ("resize", {"name": "pool/s", "size_in_mib": 2}, INVALID_PARAMS, errno.EPERM),
        ("rename", {"old_name": "pool/v", "new_name": "s"}, INVALID_PARAMS, errno.EEXIST),
        ("rename", {"old_name": "pool/v", "new_name": "v"}, INVALID_PARAMS, errno.EEXIST),
        ("snapshot", {"lvol_name": "pool/s", "snapshot_name": "t"}, INVALID_PARAMS, errno.EINVAL),
        ("clone", {"snapshot_name": "pool/v", "clone_name": "c"}, INVALID_PARAMS, errno.EINVAL),
        (
            "clone_bdev",
            {"bdev": "pool/s", "lvs_name": "pool", "clone_name": "c"},
            INVALID_PARAMS,
            errno.EINVAL,
        ),
        ("decouple_parent", {"name": "pool/s"}, INVALID_PARAMS, errno.EINVAL),
        ("set_parent", {"lvol_name": "pool/v", "parent_name": "pool/s"}, INVALID_PARAMS, errno.EEXIST),
        ("set_parent_bdev", {"lvol_name": "pool/v", "parent_name": "none"}, INVALID_PARAMS, errno.ENODEV),
        ("check_shallow_copy", {"operation_id": 9999}, None, errno.ENODEV),
        ("snapshot_group", {"lvol_names": ["pool/v", "pool/v"], "suffix": "2"}, INVALID_PARAMS, errno.EINVAL),
    ]:
        error = pool.error(verb, **params)
        assert error.code == (code or -number) and os.strerror(number) in error.message, (verb, params, error)
    assert pool.error("rename_lvstore", old_name="none", new_name="b").code == -errno.ENOENT
    assert pool.error("create", **new, size=MIB).data["parameter"] == "size_in_mib"
    assert (pool.describe(), pool.volumes()) == before and not target.waiting()


@pytest.mark.parametrize("client", [nvlane_client, spdk_client])
def test_command_lines(target, client):
    script = f"""bdev_lvol_create_lvstore {target.malloc(16 * MIB)} old -c 1048576 --clear-method none -m 200 -s 4096
        bdev_lvol_rename_lvstore old pool
        bdev_lvol_grow_lvstore -l pool
        bdev_lvol_create -l pool -t -c write_zeroes first 2
        bdev_lvol_resize pool/first 4
        bdev_lvol_rename pool/first v
        bdev_lvol_snapshot pool/v s
        bdev_lvol_clone pool/s c
        bdev_lvol_decouple_parent pool/c
        bdev_lvol_set_parent pool/c pool/s
        bdev_lvol_inflate pool/c
        bdev_lvol_set_read_only pool/c
        bdev_lvol_set_parent_bdev pool/v {target.malloc()}
        bdev_lvol_delete pool/s
        bdev_lvol_clone_bdev {target.malloc()} pool e
        bdev_lvol_start_shallow_copy pool/c {target.malloc()}
        bdev_lvol_get_lvstores -l pool"""
    output = target.cli(client(), "", stdin="\n".join(map(str.strip, script.splitlines()))).stdout
    (job,) = (line.split(":")[1] for line in output.splitlines() if "operation_id" in line)
    wait_until(
        lambda: "complete" in target.cli(client(), f"bdev_lvol_check_shallow_copy {job}").stdout, "it ends"
    )
    rows = json.loads(target.cli(client(), "bdev_lvol_get_lvols -l pool").stdout)
    assert [(row["name"], row["is_esnap_clone"]) for row in rows] == [("v", True), ("c", False), ("e", True)]
    assert rows[0]["uuid"] in output.split()  # without quotes, for the shell


def test_hosts_see_thin_provisioning_and_the_space_in_use(pool, target):
    uuid = pool.create("thin", 64 * MIB)
    pool.create("thick", thin=False)
    controller = target.export("pool/thin", "pool/thick").connect()
    io, thin, thick = controller.io_queue(), controller.namespace(1), controller.namespace(2)
    assert (thin.nsfeat & THIN, thin.nsze, thin.nuse, thin.npdg + 1) == (THIN, 131072, 0, CLUSTER // 512)
    assert (thick.nsfeat & THIN, thick.nuse) == (0, thick.nsze) and thin.nguid.hex() == uuid.replace("-", "")
    free = pool.describe()["free_clusters"]
    write(io, CLUSTER, b"w" * 3 * CLUSTER)
    assert controller.namespace(1).nuse * 512 == 3 * CLUSTER and pool.describe()["free_clusters"] == free - 3
    io.run(nvme.dataset_management([(0, 3 * CLUSTER // 512)]))
    assert controller.namespace(1).nuse * 512 == CLUSTER and read(io, 3 * CLUSTER) == bytes(3 * CLUSTER)
    wait_until(lambda: pool.describe()["free_clusters"] == free - 1, "the space is free again")
    pool.snapshot("thick", "s")
    assert controller.namespace(2).nsfeat & THIN


def test_hosts_are_told_of_a_new_size_and_of_write_protection(pool, target):
    pool.create("v")
    controller = target.export("pool/v").connect()
    io = controller.io_queue()

    def after(verb, **params):
        event = controller.watch(NAMESPACE_NOTICES)
        pool.rpc(verb, name="pool/v", **params)
        controller.admin.finish(event)
        assert nvme.nsid_list(controller.log(nvme.Log.CHANGED_NAMESPACES, 4096)) == [1]
        return controller.namespace(1)

    assert after("resize", size_in_mib=2).nsze == 4096
    io.write(4095, b"e" * 512)
    assert after("resize", size=MIB).nsze == 2048
    assert io.status(nvme.read(4095, 1)) == Status.LBA_OUT_OF_RANGE
    assert after("resize", size_in_mib=2).nsze == 4096 and io.read(4095, 1) == bytes(512)
    assert after("set_read_only").nsattr & 1
    assert io.status(nvme.write(0, bytes(512))) == Status.WRITE_PROTECTED


def test_a_full_store_refuses_thin_writes_and_can_still_delete(target):
    pool = Store(target, target.malloc(4 * MIB))
    pool.create("thick", thin=False)
    pool.create("spare", CLUSTER, thin=False)
    pool.create("thin", 8 * MIB)
    io = target.export("pool/thin", "pool/thick").connect().io_queue()
    free, step = pool.describe()["free_clusters"], CLUSTER // 512
    statuses = [io.status(nvme.write(n * step, b"w" * 512)) for n in range(free + 1)]
    assert statuses == [Status.SUCCESS] * free + [Status.CAPACITY_EXCEEDED]
    row = pool.describe()
    assert (row["free_clusters"], row["is_low"], row["refused_writes"]) == (0, True, 1)
    write(io, 0, b"t" * MIB, nsid=2)
    io.write(1, b"w" * 512)
    pool.delete("spare")
    io.write(free * step, b"w" * 512)
    assert read(io, nsid=2) == b"t" * MIB and "store 'pool'" in target.log()


def test_an_exported_volume_stays_and_keeps_its_identity_under_new_names(pool, target):
    uuid = pool.create("v")
    subsystem = target.export("pool/v")
    target.rpc("bdev_set_qos_limit", name="pool/v", rw_ios_per_sec=50000)
    assert (error := pool.error("delete", name="pool/v")).code == INTERNAL_ERROR and error.reason == "in_use"
    assert pool.error("delete_lvstore", lvs_name="pool").reason == "in_use"
    assert target.rpc_error("bdev_malloc_delete", name=pool.disk).reason == "in_use"
    pool.rpc("rename", old_name="pool/v", new_name="a/b")
    pool.rpc("rename_lvstore", old_name="pool", new_name="x/y")
    (bdev,) = target.rpc("bdev_get_bdevs", name="x/y/a/b")
    assert bdev["assigned_rate_limits"]["rw_ios_per_sec"] == 50000
    assert subsystem.describe()["namespaces"][0]["bdev_name"] == bdev["name"] == uuid
    assert target.rpc_error("bdev_get_bdevs", name="pool/v").code == -errno.ENODEV


def test_every_change_works_under_verified_load(pool, target):
    pool.create("v")
    controller = target.export("pool/v").connect()
    model = Model(1, MIB, largest=32 * KIB)
    model.discards = False
    with Load(controller.io_queue(), model) as load:
        for change in [
            lambda: pool.snapshot("v", "one"),
            lambda: pool.rpc("resize", name="pool/v", size_in_mib=2),
            lambda: pool.snapshot("v", "two"),
            lambda: pool.clone("two", "clone"),
            lambda: pool.delete("two"),
            lambda: pool.rpc("decouple_parent", name="pool/v"),
            lambda: pool.snapshot("v", "three"),
            lambda: pool.rpc("inflate", name="pool/v"),
            lambda: pool.delete("three"),
            lambda: pool.rpc("resize", name="pool/v", size_in_mib=1),
            lambda: pool.delete("one"),
        ]:
            load.wait_for_progress()
            change()
        load.wait_for_progress()


def test_a_group_of_snapshots_is_one_instant(pool, target, window):
    """A counter is written to each volume in turn, so no volume may be ahead of an earlier one."""
    names = ["a", "b", "c"]
    for name in names:
        pool.create(name, CLUSTER)
    controller = target.export(*(pool / name for name in names)).connect()
    queues, rounds = [controller.io_queue() for _ in names], [0]

    stop = False

    def count():
        while not stop:
            for nsid, queue in enumerate(queues, 1):
                queue.write(0, (rounds[0] + 1).to_bytes(512, "little"), nsid=nsid)
            rounds[0] += 1

    with ThreadPoolExecutor(1) as threads:
        counting = threads.submit(count)
        try:
            groups = []
            for number in range(10):
                wait_until(
                    lambda seen=rounds[0]: rounds[0] > seen or counting.done(), "it counts", interval=0.001
                )
                groups.append(
                    pool.rpc("snapshot_group", lvol_names=[pool / n for n in names], suffix=str(number))
                )
        finally:
            stop = True
    counting.result()
    assert pool.volumes()["b7"]["uuid"] == groups[7][1]
    for group in groups:
        a, b, c = (int.from_bytes(window.read(uuid, 512), "little") for uuid in group)
        assert c + 1 >= a >= b >= c > 0


def test_reverting_and_deleting_a_snapshot_with_several_clones(pool, target, window, rng):
    image = rng.randbytes(MIB)
    pool.create("v")
    window.write("pool/v", 0, image)
    pool.snapshot("v", "s")
    pool.clone("s", "c")
    window.write("pool/c", PAGE, b"c" * PAGE)
    window.write("pool/v", 0, b"v" * PAGE)
    pool.rpc("resize", name="pool/v", size_in_mib=2)
    subsystem = target.export("pool/v")
    assert pool.error("revert", lvol_name="pool/v", snapshot_name="pool/s").reason == "in_use"
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    pool.rpc("revert", lvol_name="pool/v", snapshot_name="pool/s")
    assert pool.bdev("v")["num_blocks"] == 2048
    pool.delete("s")
    assert window.read("pool/v") == image and window.read("pool/c") == patched(image, PAGE, b"c" * PAGE)


def test_the_difference_of_two_snapshots_comes_in_pages(pool, window):
    pool.create("v")
    window.write("pool/v", 0, b"o" * MIB)
    pool.snapshot("v", "old")
    offsets = [PAGE, 5 * PAGE, 9 * CLUSTER]
    for offset in offsets:
        window.write("pool/v", offset, b"n" * PAGE)
    pool.snapshot("v", "new")
    first = pool.rpc("get_diff", snapshot_name="pool/new", base_name="pool/old", max_ranges=2)
    rest = pool.rpc("get_diff", snapshot_name="pool/new", base_name="pool/old", offset=first["next_offset"])
    assert first["ranges"] + rest["ranges"] == [{"offset": offset, "length": PAGE} for offset in offsets]
    assert "next_offset" not in rest
    assert pool.rpc("get_diff", snapshot_name="pool/new") == {
        "ranges": [{"offset": 0, "length": MIB}],
        "size": MIB,
    }


def test_shallow_copies_put_layers_on_top_of_each_other(pool, target, window, tmp_path):
    image = patched(b"1" * MIB, 0, b"XFSB")
    pool.create("v")
    window.write("pool/v", 0, image)
    pool.snapshot("v", "one")
    window.write("pool/v", CLUSTER, b"2" * PAGE)
    pool.snapshot("v", "two")
    disk = target.aio(backup := sparse_file(tmp_path / "backup.img", MIB))
    assert pool.shallow_copy("one", disk) == {
        "state": "complete",
        "copied_clusters": 16,
        "total_clusters": 16,
    }
    assert pool.shallow_copy("two", disk)["copied_clusters"] == 1
    assert backup.read_bytes() == patched(image, CLUSTER, b"2" * PAGE)
    assert "XFS" in pool.error("start_shallow_copy", src_lvol_name="pool/one", dst_bdev_name=disk).message
    assert pool.shallow_copy("one", disk, force=True)["state"] == "complete" and backup.read_bytes() == image


def test_a_running_copy_holds_its_disks_and_reports_its_failure_once(pool, target):
    pool.create("v", thin=False)
    pool.snapshot("v", "s")
    disk = target.faulty(target.malloc())
    target.inject(disk, "write", num=1000)
    job = pool.rpc("start_shallow_copy", src_lvol_name="pool/s", dst_bdev_name=disk)
    assert pool.rpc("check_shallow_copy", **job)["state"] == "in progress"
    assert (
        pool.error("delete", name="pool/s").reason
        == pool.error("delete_lvstore", uuid=pool.uuid).reason
        == "in_use"
    )
    assert target.rpc_error("bdev_error_delete", name=disk).reason == "in_use" and len(pool.volumes()) == 2
    target.rpc("bdev_error_resume_pending", name=disk)
    wait_until(lambda: pool.rpc("check_shallow_copy", **job)["state"] == "complete", "the copy ends")
    assert pool.error("check_shallow_copy", **job).code == -errno.ENODEV
    target.inject(disk, "write", "failure", num=1000)
    assert pool.shallow_copy("s", disk)["error"] == os.strerror(errno.EIO)


def test_an_external_parent_is_held_by_whichever_volume_needs_it(pool, target, window, rng):
    disk, image = target.malloc(MIB), rng.randbytes(MIB)
    window.write(disk, 0, image)

    def holders():
        return target.rpc_error("bdev_malloc_delete", name=disk).message

    clone = pool.rpc("clone_bdev", bdev=disk, lvs_name="pool", clone_name="c")
    assert clone in holders() and target.rpc("bdev_get_bdevs", name=disk)[0]["claimed"]
    assert pool.snapshot("c", "s") in holders()
    pool.delete("s")
    assert clone in holders()
    pool.rpc("inflate", name="pool/c")
    target.rpc("bdev_malloc_delete", name=disk)
    assert window.read("pool/c") == image


def test_stores_cannot_read_from_each_other_in_a_circle(pool, target):
    other = Store(target, target.malloc(), "other")
    pool.create("v")
    other.create("w")
    other.rpc("clone_bdev", bdev="pool/v", lvs_name="other", clone_name="c")
    assert (
        "reads from that store"
        in pool.error("clone_bdev", bdev="other/w", lvs_name="pool", clone_name="c").message
    )


def test_a_store_that_waits_for_its_disk_delays_no_other_call(target):
    slow = Store(target, target.faulty(target.malloc()), "slow")
    target.inject(slow.disk, "write", num=1000)
    with ThreadPoolExecutor(2) as threads:
        first, second = (threads.submit(slow.create, name) for name in ("one", "two"))
        Store(target, target.malloc()).create("v")
        assert slow.describe() and target.rpc("bdev_get_bdevs") and not first.done() and not second.done()
        target.rpc("bdev_error_resume_pending", name=slow.disk)
    assert {first.result(), second.result()} == {row["uuid"] for row in slow.volumes().values()}


SIGNATURES = {
    "an SPDK blobstore": (0, b"SPDKBLOB"),
    "an SPDK RAID superblock": (0, b"SPDKRAID"),
    "an XFS file system": (0, b"XFSB"),
    "a GPT partition table": (4 * MIB - 512, b"EFI PART"),
}


@pytest.mark.parametrize("what", SIGNATURES)
def test_a_disk_in_use_is_overwritten_only_by_force(target, disk_file, what):
    disk_file.write_bytes(image := patched(bytes(4 * MIB), *SIGNATURES[what]))
    disk = target.aio(disk_file)
    error = target.rpc_error("bdev_lvol_create_lvstore", bdev_name=disk, lvs_name="pool", cluster_sz=CLUSTER)
    assert what in error.message and ("docs/moving.md" in error.message) == ("SPDK" in what)
    assert ("bdev_lvol_clone_bdev" in error.message) == ("blobstore" in what)
    assert disk_file.read_bytes() == image and not target.rpc("bdev_get_bdevs", name=disk)[0]["claimed"]
    Store(target, disk, force=True).create("v")


def test_a_store_is_overwritten_only_by_force(target, disk_file):
    pool = Store(target, target.aio(disk_file))
    pool.create("v")
    again = {"bdev_name": pool.disk, "lvs_name": "pool", "cluster_sz": CLUSTER}
    assert "holds a store" in pool.error("create_lvstore", **again).message
    assert pool.error("create_lvstore", **again | {"cluster_sz": 1000}, force=True) and "v" in pool.volumes()
    pool.rpc("unload_lvstore", bdev_name=pool.disk)
    assert "holds a store" in pool.error("create_lvstore", **again).message
    target.rpc("bdev_examine", name=pool.disk)
    assert "v" in pool.volumes() and not Store(target, pool.disk, force=True).volumes()
    pool.rpc("delete_lvstore", lvs_name="pool")
    Store(target, pool.disk)


def test_a_store_grows_with_its_disk(target, disk_file):
    pool = Store(target, target.aio(disk_file))
    assert pool.error("create", lvs_name="pool", lvol_name="v", size_in_mib=8).reason == "no_room"
    os.truncate(disk_file, 16 * MIB)
    target.rpc("bdev_aio_rescan", name=pool.disk)
    pool.rpc("grow_lvstore", lvs_name="pool")
    pool.create("v", 8 * MIB, thin=False)
    assert pool.bdev("v")["num_blocks"] == 8 * 2048


def test_a_volume_is_copied_from_another_target(pool, target, start_target, window, rng):
    """The way of docs/moving.md. test/peer/volumes.py takes it with SPDK as the other target."""
    far, image = start_target(reactors=1), rng.randbytes(MIB)
    subsystem = far.export(far.malloc(MIB))
    write(subsystem.connect().io_queue(), 0, image)
    (old,) = attach(target, subsystem, name="Old")
    pool.rpc("clone_bdev", bdev=old, lvs_name="pool", clone_name="v")
    pool.rpc("inflate", name="pool/v")
    target.rpc("bdev_nvme_detach_controller", name="Old")
    far.close_hosts()
    assert window.read("pool/v") == image


def test_ls_top_and_the_metrics_show_a_store_that_is_nearly_full(start_target):
    target = with_metrics(start_target)
    pool = Store(target, target.malloc(name="ram"))
    total = pool.describe()["total_data_clusters"]
    pool.create("thick", (total - 3) * CLUSTER, thin=False)
    uuid = pool.create("v", (total + 3) * CLUSTER)
    subsystem = target.export("pool/v")
    subsystem.connect().io_queue().write(0, bytes(512))
    tree = target.cli(nvlane_client(), "ls").stdout
    assert re.search(
        r"`- ram: .*\n +`- store pool: 128 KiB of .* free, 200% committed, .*: nearly full\n", tree
    )
    assert re.search(rf"`- pool/v: thin, .*, 64 KiB allocated, namespace 1 of {subsystem.nqn}\n", tree)
    assert f"1: pool/v, UUID {uuid}" in tree
    top = target.cli([sys.executable, str(REPO / "scripts/top.py")], "--once -d 0.1").stdout
    assert re.search(r"^pool +ram +2 .* 128 KiB +200% +nearly full$", top, re.MULTILINE) and " pool/v " in top
    page = scrape(target)
    figures = [page[key(f"nvlane_store_{name}_bytes", store="pool")] for name in ("size", "free", "promised")]
    assert figures == [total * CLUSTER, 2 * CLUSTER, (total + 2) * CLUSTER]
    assert page[key("nvlane_volume_allocated_bytes", store="pool", volume="v", bdev=uuid)] == CLUSTER
    target.close_hosts()
