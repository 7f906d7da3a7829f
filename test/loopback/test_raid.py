"""Arrays while the daemon runs: SPDK's methods, failing members, scrubs and growth."""

from pathlib import Path

import pytest
from harness.arrays import DATA_OFFSET, Array, member_files, open_files
from harness.target import nvlane_client
from harness.util import KIB, MIB, wait_until
from harness.volumes import Store, Window, read, write
from harness.workload import Load, Model

NO_UUID = "00000000-0000-0000-0000-000000000000"
SPDK_KEYS = {"uuid", "strip_size_kb", "state", "raid_level", "superblock", "num_base_bdevs"}
SPDK_KEYS |= {"num_base_bdevs_discovered", "num_base_bdevs_operational", "base_bdevs_list"}
either_metadata = pytest.mark.parametrize("superblock", [False, True], ids=["side file", "superblock"])


@pytest.fixture
def target(target):
    """The shared daemon. Its own cleaning goes by the age of disks, which a late member upsets."""
    yield target
    target.close_hosts()
    for subsystem in target.rpc("nvmf_get_subsystems")[1:]:
        target.rpc("nvmf_delete_subsystem", nqn=subsystem["nqn"])
    for array in reversed(target.rpc("bdev_raid_get_bdevs")):
        target.rpc("bdev_raid_delete", name=array["name"])
    target.rpc("bdev_raid_set_options", process_max_bandwidth_mb_sec=0, member_timeout_ms=8000)


def io_on(target, disk):
    return target.export(disk).connect().io_queue()


def data_of(path, superblock):
    return path.read_bytes()[DATA_OFFSET if superblock else 0 :]


def patch(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize(
    ("level", "superblock", "size"),
    [("raid0", False, 8), ("concat", False, 10), ("raid1", False, 4), ("raid0", True, 6), ("raid1", True, 3)],
)
def test_an_array_has_spdks_shape_and_keeps_data(target, level, superblock, size):
    members = [target.malloc(4 * MIB), target.malloc(6 * MIB)]
    row = Array(target, members, level, superblock=superblock).wait_whole()
    (bdev,) = target.rpc("bdev_get_bdevs", name="array")
    assert (bdev["product_name"], bdev["num_blocks"] * 512) == ("Raid Volume", size * MIB)
    assert SPDK_KEYS <= set(row) & set(bdev["driver_specific"]["raid"])
    assert (row["uuid"], row["raid_level"], row["superblock"]) == (bdev["uuid"], level, superblock)
    assert (row["state"], row["num_base_bdevs_discovered"], row["num_base_bdevs_operational"]) == (
        "online",
        2,
        2,
    )
    for name, member in zip(members, row["base_bdevs_list"], strict=True):
        (disk,) = target.rpc("bdev_get_bdevs", name=name)
        assert (member["name"], member["uuid"], member["is_configured"]) == (name, disk["uuid"], True)
        assert member["data_offset"] == superblock * DATA_OFFSET // 512
        assert disk["claimed"]
    model, io = Model(1, size * MIB), io_on(target, "array")
    for _ in range(5):
        model.run_batch(io)
    model.verify(io)


def test_bad_calls_get_spdks_codes_and_change_nothing(target):
    a, b, large_blocks, used = target.null(), target.null(), target.null(block_size=4096), target.null()
    target.export(used)
    array = Array(target, [target.malloc(name="x"), target.malloc(name="y")])
    stripe = {"raid_level": "0", "strip_size_kb": 64}
    array.wait_whole()
    before = target.configuration()
    for params, code, words in [
        ({"name": "array"}, -17, "exists"),
        ({"name": a}, -17, "exists"),
        ({"base_bdevs": [a]}, -22, "2 to 8"),
        ({"base_bdevs": []}, -22, "1 to 255"),
        ({"base_bdevs": [a, ""]}, -22, "empty"),
        ({"base_bdevs": [a, a]}, -22, "twice"),
        ({"base_bdevs": [a, "new"]}, -22, "itself"),
        ({"base_bdevs": [a, large_blocks]}, -22, "block"),
        ({"base_bdevs": [a, used]}, -16, "used by"),
        ({"base_bdevs": [a, "x"]}, -16, "used by array"),
        ({"strip_size_kb": 64}, -22, "no strips"),
        (stripe | {"strip_size_kb": 48}, -22, "power of 2"),
        (stripe | {"strip_size_kb": 1, "base_bdevs": [large_blocks]}, -22, "less than a block"),
        (stripe | {"raid_level": "raid5f"}, -22, "raid5f is a feature that nvlane lacks"),
        ({"raid_level": "raid6"}, -32602, "raid_level"),
        ({"name": "n" * 64}, -32602, "63 bytes"),
    ]:
        error = array.error("create", **{"name": "new", "raid_level": "1", "base_bdevs": [a, b]} | params)
        assert (error.code, words in error.message) == (code, True), (params, error.message)
    assert array.error("delete", name=a).code == -19
    assert array.error("remove_base_bdev", name=a).code == -19
    assert array.error("add_base_bdev", raid_bdev="none", base_bdev=a).code == -19
    assert array.error("add_base_bdev", raid_bdev="array", base_bdev=a).code == -22
    assert "member" in array.error("start_scrub", name="array", repair=True, source=a).message
    assert target.configuration() == before


def test_the_client_takes_spdks_flags(target):
    a, b, c = (target.malloc() for _ in range(3))
    lines = [
        f"bdev_raid_create -n array -r 1 -b '{a} {b}' -s --uuid 01234567-89ab-4def-8123-456789abcdef",
        "bdev_raid_set_options -w 1024 -b 0",
        f"bdev_raid_remove_base_bdev {b}",
        f"bdev_raid_add_base_bdev array {c}",
        "bdev_raid_get_bdevs online",
        "bdev_raid_delete array -c",
        f"bdev_raid_create -n array -r concat -z 8 -b '{a} {c}'",
    ]
    assert "01234567-89ab-4def" in target.cli(nvlane_client(), "", stdin="\n".join(lines)).stdout
    assert Array(target).describe()["strip_size_kb"] == 8


def test_a_new_array_is_configuring_until_its_last_member_comes(target):
    array = Array(target, [target.malloc(name="a"), "b"], "raid0")
    (row,) = array.rpc("get_bdevs", category="configuring")
    assert [member["is_configured"] for member in row["base_bdevs_list"]] == [True, False]
    assert not array.rpc("get_bdevs", category="online")
    target.malloc(name="b")
    array.wait_online()
    assert "no other copy" in target.rpc_error("bdev_malloc_delete", name="b").message
    assert array.error("remove_base_bdev", name="b").code == -16


def test_a_mirror_starts_with_an_empty_slot_and_keeps_its_last_member(target, rng):
    array, data = Array(target, ["removed_base_bdev_0", target.malloc(name="a")]), rng.randbytes(MIB)
    io = io_on(target, "array")
    write(io, 0, data)
    empty = array.describe()["base_bdevs_list"][1]
    assert (empty["name"], empty["uuid"], empty["is_configured"]) == (None, NO_UUID, False)
    assert array.error("remove_base_bdev", name="a").code == -16
    assert array.error("add_base_bdev", raid_bdev="array", base_bdev=target.malloc(MIB)).code == -28
    array.add(target.malloc(name="b"))
    array.wait_whole()
    target.rpc("bdev_malloc_delete", name="a")
    assert read(io) == data


def test_a_disk_that_is_built_on_a_mirror_cannot_join_it(target):
    array = Array(target, [target.malloc(name="a"), target.malloc(name="EE_array")])
    array.wait_whole()
    target.rpc("bdev_malloc_delete", name="EE_array")
    target.faulty("array")
    array.wait_member("EE_array", "refused")
    assert target.waiting() == {"member EE_array": "invalid_parameter"}
    assert target.rpc("framework_apply_config", config={"subsystems": []}, prune=True, dry_run=True)[
        "changes"
    ]
    target.rpc("bdev_error_delete", name="EE_array")


@either_metadata
def test_hosts_see_no_error_while_a_member_fails_and_is_replaced(target, tmp_path, superblock):
    files = member_files(
        tmp_path, "a", "b", "c", size=24 * MIB
    )  # so that the slow rebuild outlasts any stall
    a, b, c = open_files(target, files)
    array = Array(target, [a, target.faulty(b)], superblock=superblock)
    array.wait_whole()
    with Load(io_on(target, "array"), Model(2, 2 * MIB, largest=16 * KIB)) as load:
        target.inject("EE_b", "all", "failure", num=1 << 30)
        array.wait_member("EE_b", "failed")
        row = array.describe()
        assert (row["state"], row["degraded"], row["num_base_bdevs_operational"]) == ("online", True, 1)
        load.wait_for_progress()
        array.rpc("set_options", process_max_bandwidth_mb_sec=1)
        array.add(c)
        process = array.describe()["process"]
        assert (process["type"], process["target"]) == ("rebuild", c)
        assert array.error("add_base_bdev", raid_bdev="array", base_bdev=target.malloc()).code == -1
        array.rpc("set_options", process_max_bandwidth_mb_sec=0)
        array.wait_whole()
    assert array.states() == {a: "current", c: "current"}
    assert data_of(files[c], superblock) == data_of(files[a], superblock)


def test_a_member_that_hangs_is_dropped_and_comes_back_by_itself(target, rng):
    target.rpc("bdev_raid_set_options", member_timeout_ms=200)
    array = Array(target, [target.malloc(name="a"), target.faulty(target.malloc(name="b"))])
    array.wait_whole()
    io, data = io_on(target, "array"), rng.randbytes(128 * KIB)
    target.inject("EE_b", "write", num=1 << 30)
    write(io, 0, data)
    assert array.describe()["degraded"]
    target.rpc("bdev_error_resume_pending", name="EE_b")
    array.wait_whole()
    target.rpc("bdev_malloc_delete", name="a")
    assert read(io, len(data)) == data


@either_metadata
def test_a_member_that_is_deleted_and_created_again_gets_only_what_it_missed(
    target, tmp_path, superblock, rng
):
    files = member_files(tmp_path, "a", "b", size=16 * MIB)
    members = open_files(target, files)
    Array(target, members, superblock=superblock).wait_whole()
    Array(target).delete()  # which clears the bitmap at once
    array, io = Array(target, members, superblock=superblock), io_on(target, "array")
    target.rpc("bdev_aio_delete", name="b")
    assert array.states() == {"a": "current", "b": "missing"}
    write(io, 5 * MIB, rng.randbytes(4 * KIB))
    target.aio(files["b"], name="b")
    row = array.wait_whole()
    assert row["synced_bytes"] == row["region_size"]
    assert data_of(files["b"], superblock) == data_of(files["a"], superblock)


def test_a_remote_member_leaves_and_returns_with_its_controller(near, own_target, tmp_path, rng):
    far, files = own_target(reactors=1), member_files(tmp_path, "a", "b")
    remote = far.export(far.aio(files["b"]))
    path = {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": str(remote.address[1]), "subnqn": remote.nqn}
    near.rpc("bdev_nvme_attach_controller", name="far", **path)
    array = Array(near, [near.aio(files["a"], name="a"), "farn1"], superblock=True)
    array.wait_whole()
    near.rpc("bdev_nvme_detach_controller", name="far")
    Window(near).write("array", 0, rng.randbytes(4 * KIB))
    near.rpc("bdev_nvme_attach_controller", name="far", **path)
    array.wait_whole()
    assert data_of(files["b"], True) == data_of(files["a"], True)

    # Neither a daemon that merely attaches the member, nor the one that exports it, takes the array.
    array.delete()
    near.rpc("bdev_nvme_detach_controller", name="far")
    near.rpc("bdev_nvme_attach_controller", name="far", **path)
    assert not near.rpc("bdev_raid_get_bdevs")
    near.rpc("bdev_examine", name="a")
    array.wait_whole()
    array.delete()
    near.rpc("bdev_nvme_detach_controller", name="far")
    far.stop()
    near.aio(files["b"], name="b")
    assert not near.rpc("bdev_raid_get_bdevs")
    assert "still waits" in array.error("assemble", base_bdev="b").message
    array.rpc("assemble", base_bdev="b", force=True)
    assert array.states() == {None: "missing", "b": "current"}


def test_a_scrub_reports_differences_and_repairs_them_from_the_chosen_member(target, tmp_path):
    files = member_files(tmp_path, "a", "b")
    array = Array(target, open_files(target, files))
    array.wait_whole()
    patch(files["b"], MIB, b"x" * 1024)
    report = array.scrub()
    assert (report["differing_blocks"], report["first_differing_block"]) == (2, MIB // 512)
    assert files["a"].read_bytes() != files["b"].read_bytes()
    assert array.scrub(repair=True, source="b")["repaired_blocks"] == 2
    assert files["a"].read_bytes()[MIB : MIB + 1024] == b"x" * 1024
    assert array.scrub()["differing_blocks"] == 0
    array.rpc("set_options", process_max_bandwidth_mb_sec=1)
    array.rpc("start_scrub", name="array")
    array.rpc("stop_scrub", name="array")
    assert array.describe()["scrub"]["state"] != "running"


@pytest.mark.parametrize(("level", "sizes"), [("raid1", [4, 6]), ("raid0", [8, 12])])
def test_an_array_grows_once_all_members_have(target, tmp_path, level, sizes):
    files = member_files(tmp_path, "a", "b")
    array, io = Array(target, open_files(target, files), level), io_on(target, "array")
    for (name, path), size in zip(files.items(), sizes, strict=True):
        patch(path, 6 * MIB - 1, b"\0")
        target.rpc("bdev_aio_rescan", name=name)
        array.rpc("grow", name="array")
        assert target.rpc("bdev_get_bdevs", name="array")[0]["num_blocks"] == size * MIB // 512
    io.write(size * MIB // 512 - 1, b"e" * 512)
    assert files["b"].read_bytes().endswith(b"e" * 512)


@either_metadata
def test_other_data_is_overwritten_only_by_force(target, tmp_path, superblock):
    files = member_files(tmp_path, "a", "b", "spdk")
    patch(files["b"], 0, b"XFSB")
    patch(files["spdk"], 0, b"SPDKRAID")
    a, b, spdk = open_files(target, files)
    before = {path: path.read_bytes() for path in files.values()}
    create = {"name": "array", "raid_level": "raid1", "superblock": superblock}
    for disk, words in [
        (b, "an XFS file system"),
        (spdk, "an SPDK RAID superblock, which only SPDK can read"),
    ]:
        error = Array(target).error("create", base_bdevs=[a, disk], **create)
        assert (error.code, words in error.message) == (-17, True), error.message
    assert {path: path.read_bytes() for path in files.values()} == before
    array = Array(target, [a, b], superblock=superblock, force=True)
    array.wait_whole()
    array.remove(b)
    assert array.error("add_base_bdev", raid_bdev="array", base_bdev=spdk).code == -17
    assert files[spdk].read_bytes() == before[files[spdk]]
    array.add(spdk, force=True)
    array.wait_whole()


def test_a_superblock_protects_its_disk_until_it_is_cleared(target, tmp_path):
    members = open_files(target, member_files(tmp_path, "a", "b"))
    array = Array(target, members, superblock=True)
    uuid = array.describe()["uuid"]
    array.delete()
    other = {"name": "other", "raid_level": "raid1", "base_bdevs": members, "superblock": True}
    assert "superblock of the array 'array'" in array.error("create", **other).message
    assert target.rpc_error("bdev_lvol_create_lvstore", bdev_name="a", lvs_name="pool").code == -17
    assert Array(target, members, superblock=True, force=True).describe()["uuid"] == uuid
    array.delete(clear_sb=True)
    array.rpc("create", **other)


def test_an_apply_changes_a_mirrors_members_under_its_hosts(target, tmp_path, rng):
    files, other = member_files(tmp_path, "a", "b", "c"), member_files(tmp_path, "d")["d"]
    a, b, c = open_files(target, files)
    array, io, data = Array(target, [a, b]), io_on(target, "array"), rng.randbytes(MIB)
    write(io, 0, data)
    array.wait_whole()
    config = target.configuration()
    calls = [call for section in config["subsystems"] for call in section["config"]]
    (params,) = (call["params"] for call in calls if call["method"] == "bdev_raid_create")
    params["base_bdevs"] = [b, a]
    del params["uuid"]
    assert not target.rpc("framework_apply_config", config=config, prune=True)["changes"]
    params["base_bdevs"] = [b, c]
    (change,) = target.rpc("framework_apply_config", config=config, prune=True)["changes"]
    assert change["summary"] == "change bdev 'array': base_bdevs"
    wait_until(lambda: array.states() == {b: "current", c: "current"}, "c has been rebuilt")
    assert read(io) == data == files[c].read_bytes()[:MIB]
    (disk,) = (call["params"] for call in calls if call["params"].get("name") == b)
    disk["filename"] = str(other)
    (change,) = target.rpc("framework_apply_config", config=config)["changes"]
    assert change["summary"] == "replace bdev 'b': filename"
    array.wait_whole()
    assert other.read_bytes()[:MIB] == data


def test_volumes_and_parts_are_members_like_any_disk(target, rng):
    store, data = Store(target, target.malloc(16 * MIB, name="base")), rng.randbytes(4 * KIB)
    volume = store.create("v")
    first, second, *_ = target.rpc("bdev_split_create", base_bdev=target.malloc(name="whole"), split_count=4)
    array = Array(target, [store / "v", first, second])
    array.wait_whole()
    Window(target).write("array", 0, data)
    store.delete("v")
    assert array.states()[volume] == "missing"
    assert target.rpc_error("bdev_split_delete", base_bdev="whole").code
    wait_until(lambda: [*array.states().values()].count("current") == 2, "the part has come back")
    assert Window(target).read("array", len(data)) == data
    array.delete()
    target.rpc("bdev_split_delete", base_bdev="whole")


@pytest.mark.parametrize("offset", [0, MIB, 4 * MIB - 512])
def test_samples_find_the_data_of_a_disk_that_is_no_file(target, tmp_path, offset):
    files = member_files(tmp_path, "a", "b")
    patch(files["b"], offset, b"data")
    a, b = open_files(target, files)
    (part,) = target.rpc("bdev_split_create", base_bdev=b, split_count=1)
    error = Array(target).error("create", name="array", raid_level="1", base_bdevs=[a, part])
    target.rpc("bdev_split_delete", base_bdev=b)
    assert "holds data" in error.message


@either_metadata
def test_a_disk_that_only_has_a_members_name_is_not_overwritten_unasked(target, tmp_path, superblock):
    files, other = member_files(tmp_path, "a", "b"), member_files(tmp_path, "other")["other"]
    array = Array(target, open_files(target, files), superblock=superblock)
    array.wait_whole()
    target.rpc("bdev_aio_delete", name="b")
    patch(other, 2 * MIB, b"data without a signature")
    before = other.read_bytes()
    target.aio(other, name="b")
    array.wait_member("b", "refused")
    assert other.read_bytes() == before
    array.add("b")
    array.wait_whole()


def test_erasing_an_array_that_names_a_former_member_spares_that_mirrors_side_file(target, tmp_path):
    array = Array(target, open_files(target, member_files(tmp_path, "a", "b")))
    side_file = Path(array.wait_whole()["side_file"])
    array.remove("b")
    Array(target, ["b", "never"], name="other").delete(clear_sb=True)
    assert side_file.exists()
    array.delete()
    Array(target, ["b", "never"], "raid0", name="other").delete(clear_sb=True)
    assert side_file.exists()


def test_a_disk_that_could_not_be_added_still_belongs_to_its_own_array(target, tmp_path):
    members = open_files(target, member_files(tmp_path, "a", "b"))
    uuid = Array(target, members).wait_whole()["uuid"]
    Array(target).delete()
    larger = Array(target, [target.malloc(8 * MIB), "removed_base_bdev_1"], name="larger")
    assert larger.error("add_base_bdev", raid_bdev="larger", base_bdev="a").code == -28
    assert Array(target, members).wait_whole()["uuid"] == uuid
