"""Arrays at a start: from a state file, a configuration file or a script, and with members missing."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import nvme
from harness.arrays import DATA_OFFSET, Array, member_files, open_files
from harness.restarts import away
from harness.target import BINARY, Subsystem
from harness.util import DATA, KIB, MIB, free_port, wait_until
from harness.volumes import Store, Window, read, write

NQN = "nqn.2026-01.org.example:array"
FILE_SYSTEM = b"XFSB".ljust(4 * KIB, b"f")


def cases(usual, more):
    """Each case starts several daemons, so some are left to the long suite."""
    return usual + more if os.environ.get("NVL_ALL_ARRAYS") else usual


either_metadata = pytest.mark.parametrize("superblock", cases([False], [True]))


@pytest.fixture
def files(tmp_path):
    return member_files(tmp_path, "a", "b")


@pytest.fixture
def fresh(start_target):
    """Kills the daemon that it last started, and starts one without a state file."""
    started = []

    def start(*flags):
        if started:
            started.pop().kill()
        started.append(start_target(*flags))
        return started[-1]

    yield start
    started[-1].close_hosts()


def write_config(path, *calls):
    config = [{"method": method, "params": params} for method, params in calls]
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": config}]}))
    return path


def mirror_calls(files, **params):
    return [
        ("bdev_raid_set_options", {"member_wait_ms": 0}),
        *(("bdev_aio_create", {"name": name, "filename": str(path)}) for name, path in files.items()),
        ("bdev_raid_create", {"name": "array", "raid_level": "raid1", "base_bdevs": list(files)} | params),
    ]


def put(target, data, offset=0):
    with target.own_hosts():
        Window(target).write("array", offset, data)


def get(target, size=4 * KIB, disk="array"):
    with target.own_hosts():
        return Window(target).read(disk, size)


def check_config(path):
    return subprocess.run([BINARY, "--check-config", path], capture_output=True, text=True, check=False)


def test_spdks_file_with_a_stripe_loads_and_is_saved(fresh, tmp_path):
    assert check_config(DATA / "stripe.json").returncode == 0
    target = fresh("-c", DATA / "stripe.json")
    assert target.rpc("bdev_get_bdevs", name="Both")[0]["num_blocks"] == 8192
    saved = target.configuration()
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    assert fresh("-c", tmp_path / "saved.json").configuration() == saved


def test_a_check_finds_the_mistakes_of_an_array(files, tmp_path):
    calls = mirror_calls(files, strip_size_kb=64, base_bdevs=["a", "bb"])
    done = check_config(write_config(tmp_path / "config.json", *calls))
    assert done.returncode
    assert "raid1 has no strips" in done.stdout + done.stderr
    assert "'bb', which the file does not create" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("level", "superblock"), cases([("raid1", True), ("concat", False)], [("raid1", False), ("raid0", True)])
)
def test_the_same_script_opens_its_array_at_every_start(fresh, files, level, superblock):
    def run_script(order):
        target = fresh()
        open_files(target, files)
        array = Array(target, [target.faulty(name) for name in order], level, superblock=superblock)
        return target, array.wait_whole()["uuid"]

    target, uuid = run_script("ab")
    put(target, FILE_SYSTEM)
    target, same = run_script("ba")
    assert (same, get(target)) == (uuid, FILE_SYSTEM)


@either_metadata
def test_a_store_on_a_stripe_of_mirrors_is_found_again(restart, tmp_path, superblock, rng):
    target, data = restart(), rng.randbytes(MIB)
    disks = open_files(target, member_files(tmp_path, *"abcd", size=8 * MIB))
    Array(target, ["left", "right"], "raid0", superblock=superblock)
    Array(target, disks[:2], name="left", superblock=superblock)
    Array(target, disks[2:], name="right", superblock=superblock)
    Store(target, "array").create("v")
    Window(target).write("pool/v", 0, data)
    target = restart()
    wait_until(lambda: not target.waiting(), "all is open")
    assert get(target, MIB, "pool/v") == data
    assert [row["base_bdev"] for row in target.rpc("bdev_lvol_get_lvstores")] == ["array"]


def test_members_of_a_closed_mirror_do_not_show_its_store(fresh, files):
    target = fresh()
    Array(target, open_files(target, files)).wait_whole()
    Store(target, "array").create("v")
    target = fresh()
    members = open_files(target, files)
    assert not target.rpc("bdev_lvol_get_lvstores")
    array = Array(target, members)
    assert target.rpc("bdev_get_bdevs", name="pool/v")
    array.delete()
    target.rpc("bdev_aio_delete", name="a")
    target.aio(files["a"], name="a")
    assert not target.rpc("bdev_lvol_get_lvstores")


def test_a_superblock_is_found_unless_hosts_had_the_disk(fresh, files):
    target = fresh()
    Array(target, open_files(target, files), superblock=True).wait_whole()
    Store(target, "array").create("v")
    target = fresh()
    target.aio(shutil.copy(files["a"], files["a"].with_name("tenant.img")), no_examine=True)
    assert not target.rpc("bdev_raid_get_bdevs")
    target.rpc("bdev_raid_set_options", member_wait_ms=3600000)
    target.aio(files["b"], name="second")
    assert Array(target).states() == {None: "missing", "second": "present"}
    target.aio(files["a"], name="first")
    target.export("pool/v")

    # A file need not mention it, and may.
    config = target.configuration()
    assert not target.rpc("framework_apply_config", config=config, prune=True)["changes"]
    for section in config["subsystems"]:
        section["config"] = [call for call in section["config"] if call["method"] != "bdev_raid_create"]
    assert not target.rpc("framework_apply_config", config=config, prune=True)["changes"]
    assert Array(target, ["first", "second"], superblock=True).wait_whole()


@either_metadata
def test_members_are_equal_again_after_a_kill_under_writes(restart, tmp_path, superblock, rng):
    target, files = restart(), member_files(tmp_path, "a", "b", size=16 * MIB)
    members = [target.aio(files["a"]), slow := target.delay(target.aio(files["b"]))]
    Array(target, members, superblock=superblock).wait_whole()
    Array(target).delete()  # which clears the bitmap at once
    Array(target, members, superblock=superblock)
    io, old, new = target.export("array").connect().io_queue(), rng.randbytes(MIB), rng.randbytes(4 * KIB)
    write(io, 0, old)
    target.rpc("bdev_raid_set_options", member_timeout_ms=3600000)
    for kind in ("avg_write", "p99_write"):
        target.rpc("bdev_delay_update_latency", delay_bdev_name=slow, latency_type=kind, latency_us=300000)
    io.submit(nvme.write(0, new))
    start = DATA_OFFSET if superblock else 0
    wait_until(lambda: files["a"].read_bytes()[start : start + 4 * KIB] == new, "one member has the write")
    target.kill()
    state = restart.path.read_text()
    restart.path.write_text(state.replace('latency":300000', 'latency":0').replace('"crc32c"', '"x"'))
    target = restart()
    row = Array(target).wait_whole()
    assert row["synced_bytes"] <= row["region_size"]
    data = files["a"].read_bytes()[start:]
    assert data == files["b"].read_bytes()[start:]
    assert data[:MIB] in (old, new + old[len(new) :])


@pytest.mark.parametrize("superblock", [False, True])
def test_a_file_starts_degraded_and_a_stale_member_alone_waits_for_force(fresh, files, tmp_path, superblock):
    address = ("127.0.0.1", free_port())
    listener = {"trtype": "tcp", "traddr": address[0], "trsvcid": str(address[1])}
    config = write_config(
        tmp_path / "config.json",
        *mirror_calls(files, superblock=superblock),
        ("nvmf_create_transport", {"trtype": "tcp"}),
        ("nvmf_create_subsystem", {"nqn": NQN, "allow_any_host": True}),
        ("nvmf_subsystem_add_ns", {"nqn": NQN, "namespace": {"bdev_name": "array"}}),
        ("nvmf_subsystem_add_listener", {"nqn": NQN, "listen_address": listener}),
    )

    def start():
        target = fresh("-c", config)
        return Array(target), lambda: Subsystem(target, NQN, address).connect().io_queue()

    array, connect = start()
    array.wait_whole()
    write(connect(), 0, FILE_SYSTEM)
    with away(files["a"]):
        array, connect = start()
        assert array.wait_online()["degraded"]
        write(connect(), 0, b"n" * 4 * KIB)
    with away(files["b"]):
        array, connect = start()
        assert array.describe()["state"] == "configuring"
        assert set(array.target.waiting()) == {"bdev b", "bdev array", f"namespace {NQN} 1"}
        assert "still waits" in array.error("assemble", base_bdev="a").message
        array.rpc("assemble", base_bdev="a", force=True)
        assert read(connect(), 4 * KIB) == FILE_SYSTEM


def test_a_start_waits_for_a_member_and_a_late_one_joins_by_itself(restart, files):
    target = restart()
    Array(target, open_files(target, files)).wait_whole()
    target.rpc("bdev_raid_set_options", member_wait_ms=3600000)
    with away(files["a"]):
        array = Array(restart())
        assert array.wait_message("it needs bdev 'a'")["state"] == "configuring"
        array.rpc("assemble", base_bdev="b")
        put(array.target, FILE_SYSTEM)
    array.wait_whole()
    assert files["a"].read_bytes().startswith(FILE_SYSTEM)
    wait_until(lambda: "its member 'a' is current" in array.target.log(), "the log tells")


def test_halves_that_were_written_separately_wait_for_the_admins_choice(fresh, files, monkeypatch, tmp_path):
    target = fresh()
    Array(target, open_files(target, files), superblock=True).wait_whole()
    for name, path in files.items():
        monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path / f"machine {name}"))
        target = fresh()
        target.rpc("bdev_raid_assemble", base_bdev=target.aio(path, no_examine=True), force=True)
        put(target, name.encode() * 4 * KIB)
    target = fresh()
    open_files(target, files, no_examine=True)
    array = Array(target, files, superblock=True, force=True)
    assert array.wait_message("written separately")["state"] == "configuring"
    array.rpc("assemble", base_bdev="a", force=True)
    assert (array.states()["b"], get(target)) == ("refused", b"a" * 4 * KIB)
    assert "separately" in array.error("add_base_bdev", raid_bdev="array", base_bdev="b").message
    array.add("b", force=True)
    array.wait_whole()
    assert files["b"].read_bytes()[DATA_OFFSET:].startswith(b"a" * 4 * KIB)


def test_a_member_that_was_exported_by_itself_is_not_taken_for_equal(fresh, files):
    target = fresh()
    Array(target, open_files(target, files)).wait_whole()
    Array(target).delete()
    Window(target).write("b", 0, FILE_SYSTEM)
    array = Array(target, files)
    array.wait_message("written separately: bdev 'b'")
    array.rpc("assemble", base_bdev="b", force=True)
    array.wait_whole()
    assert files["a"].read_bytes().startswith(FILE_SYSTEM)


@pytest.mark.parametrize("mishap", cases([Path.unlink], [lambda path: path.write_bytes(bytes(MIB))]))
def test_without_its_side_file_a_mirror_does_not_guess(fresh, files, tmp_path, mishap):
    config = write_config(tmp_path / "config.json", *mirror_calls(files, force=True))
    array = Array(fresh("-c", config))
    before = array.wait_whole()
    array.target.rpc("bdev_aio_delete", name="a")
    put(array.target, b"n" * 4 * KIB)
    array.target.kill()
    mishap(Path(before["side_file"]))
    array = Array(fresh("-c", config))
    assert array.wait_message(before["side_file"])["reason"] == "damaged"
    array.rpc("assemble", base_bdev="b", force=True)
    assert array.wait_whole()["uuid"] == before["uuid"]
    assert files["a"].read_bytes().startswith(b"n" * 4 * KIB)


def test_spdks_mirror_is_adopted_only_by_force_and_then_without(fresh, files, tmp_path, rng):
    data = rng.randbytes(2 * MIB)  # it has no signature
    files["a"].write_bytes(data + b"a" * 2 * MIB)
    files["b"].write_bytes(data + b"b" * 2 * MIB)
    target = fresh()
    open_files(target, files)
    error = Array(target).error("create", name="array", raid_level="raid1", base_bdevs=["b", "a"])
    assert "force copies 'b'" in error.message
    Array(target, ["b", "a"], force=True).wait_whole()
    assert files["a"].read_bytes() == data + b"b" * 2 * MIB
    assert Array(fresh("-c", write_config(tmp_path / "config.json", *mirror_calls(files)))).wait_whole()


def test_another_file_with_a_members_uuid_is_rebuilt_whole(fresh, files, tmp_path, rng):
    target, data = fresh(), rng.randbytes(MIB)
    Array(target, open_files(target, files))
    put(target, data)
    Array(target).wait_whole()
    (tmp_path / "saved.json").write_text(json.dumps(target.configuration()))
    target.stop()
    files["a"].rename(tmp_path / "old.img")
    member_files(tmp_path, "a")
    array = Array(fresh("-c", tmp_path / "saved.json"))
    array.wait_whole()
    assert files["a"].read_bytes()[:MIB] == data


def test_arrays_of_one_name_keep_apart_and_a_side_file_has_one_daemon(fresh, own_target, files, tmp_path):
    first, second = fresh(), own_target(reactors=1)
    one = Array(first, open_files(first, files)).wait_whole()
    other = Array(second, open_files(second, member_files(tmp_path, "c", "d"))).describe()
    assert one["side_file"] != other["side_file"]
    first.rpc("bdev_aio_delete", name="b")
    array = Array(second, ["removed_base_bdev_0", second.aio(files["b"])], name="thief")
    array.wait_message("in use by another array or daemon")


@either_metadata
def test_a_rebuild_goes_on_after_a_restart(restart, tmp_path, superblock, rng):
    target, files = restart(), member_files(tmp_path, "a", "b", size=64 * MIB)
    a, b = open_files(target, files)
    array = Array(target, [a, "removed_base_bdev_1"], superblock=superblock)
    put(target, rng.randbytes(128 * KIB), 60 * MIB)
    array.rpc("set_options", process_max_bandwidth_mb_sec=16)
    array.add(b)
    array.wait_for(lambda row: "process" not in row or row["process"]["progress"]["percent"] > 3, "rebuilds")
    target.stop()
    array.target = restart()
    array.rpc("set_options", process_max_bandwidth_mb_sec=0)
    assert array.wait_whole()["synced_bytes"] < 63 * MIB
    assert files[b].read_bytes()[MIB:] == files[a].read_bytes()[MIB:]


def test_a_ram_disk_is_rebuilt_from_a_file_and_never_copied_over_it(restart, files, rng):
    target, data = restart(), rng.randbytes(4 * KIB)
    Array(target, [target.malloc(name="ram"), target.aio(files["a"], name="a")]).wait_whole()
    put(target, data)
    array = Array(restart())
    array.wait_whole()
    array.remove("a")
    assert get(array.target) == data


def test_an_orderly_stop_leaves_nothing_to_copy(restart, files):
    target = restart()
    array = Array(target, open_files(target, files))
    put(target, FILE_SYSTEM)
    assert array.wait_whole()["side_file"].startswith(f"{restart.path}.arrays/")
    target.stop()
    assert Array(restart()).wait_whole()["synced_bytes"] == 0


@pytest.mark.parametrize("offset", cases([3 * MIB + 68 * KIB], [0]))
def test_a_mirror_whose_folder_of_side_files_is_lost_is_not_taken_for_new(fresh, files, offset):
    target = fresh()
    array = Array(target, open_files(target, files))
    folder = Path(array.wait_whole()["side_file"]).parent
    target.rpc("bdev_aio_delete", name="a")
    put(target, b"n" * 4 * KIB, offset)
    target.kill()
    shutil.rmtree(folder)
    before = files["b"].read_bytes()
    target = fresh()
    error = Array(target).error("create", name="array", raid_level="1", base_bdevs=open_files(target, files))
    assert "side file is lost" in error.message
    assert files["b"].read_bytes() == before
    Array(target, ["b", "a"]).wait_whole()
    assert files["a"].read_bytes() == before


def test_a_member_that_was_erased_in_place_is_rebuilt_whole(restart, files, rng):
    target, data = restart(), rng.randbytes(4 * KIB)
    Array(target, open_files(target, files)).wait_whole()
    put(target, data)
    target.stop()  # which clears the bitmap
    member_files(files["a"].parent, "a")
    array = Array(restart())
    array.wait_whole()
    assert files["a"].read_bytes().startswith(data)
    array.remove("b")
    member_files(files["b"].parent, "b")
    array.add("b")
    array.wait_whole()
    assert files["b"].read_bytes().startswith(data)
