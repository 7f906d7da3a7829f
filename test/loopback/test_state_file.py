"""--state-file: every change survives kill -9, and a file that cannot be trusted is left alone."""

import json
import resource
import shutil
import socket

import pytest
from harness.remote import attach, refusal
from harness.target import Subsystem, Target, listen_address
from harness.util import DATA, MIB, free_port, wait_until

HOST = "nqn.2026-01.org.example:one"


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state.json"


def namespaces(subsystem):
    return {
        row["nsid"]: row["bdev_name"] for row in subsystem.describe()["namespaces"] if "waiting" not in row
    }


def test_each_change_is_there_after_a_kill(restart, disk_file):
    nqn, address = (
        {"nqn": "nqn.2026-01.org.example:kept"},
        {"listen_address": listen_address(("127.0.0.1", free_port()))},
    )
    target = restart("--wait-for-rpc")
    target.rpc("nvmf_set_max_subsystems", max_subsystems=7)
    target = restart()
    assert "nvmf_set_max_subsystems" in json.dumps(target.configuration())
    for method, params in [
        ("nvmf_create_transport", {"trtype": "tcp", "max_queue_depth": 64}),
        ("bdev_aio_create", {"name": "disk", "filename": str(disk_file)}),
        ("nvmf_create_subsystem", nqn),
        ("nvmf_subsystem_add_ns", nqn | {"namespace": {"bdev_name": "disk", "nsid": 5}}),
        ("nvmf_subsystem_add_host", nqn | {"host": HOST}),
        ("nvmf_subsystem_add_listener", nqn | address),
        ("nvmf_subsystem_remove_ns", nqn | {"nsid": 5}),
        ("nvmf_delete_subsystem", nqn),
    ]:
        earlier = target.configuration()
        target.rpc(method, **params)
        changed = target.configuration()
        target = restart()
        assert earlier != changed == target.configuration(), method


def test_waiting_for_rpc_loses_nothing_of_the_file(restart):
    restart().null()
    restart("--wait-for-rpc").rpc("nvmf_set_crdt", crdt1=3)
    assert len(restart().rpc("bdev_get_bdevs")) == 1


def test_a_configuration_only_seeds_it(restart, tmp_path):
    call = {"method": "bdev_null_create", "params": {"name": "seed", "num_blocks": 8, "block_size": 512}}
    (seed := tmp_path / "seed.json").write_text(
        json.dumps({"subsystems": [{"subsystem": "bdev", "config": [call]}]})
    )
    restart("-c", seed)
    restart().rpc("bdev_null_delete", name="seed")
    target = restart("-c", seed)
    assert target.rpc("bdev_get_bdevs") == [] and "no effect" in target.log()


@pytest.fixture
def with_missing_disk(restart, disk_file):
    """A subsystem whose namespace 1 had a file, which is now aside."""
    target = restart()
    subsystem = target.export(target.aio(disk_file, name="file"), target.malloc(name="ram"))
    subsystem.connect().io_queue().write(0, b"k" * 512)
    disk_file.rename(disk_file.with_suffix(".aside"))
    subsystem.target = restart()
    return subsystem


@pytest.mark.parametrize("by_restart", [True, False])
def test_a_missing_disk_is_reported_and_kept_and_the_rest_is_served(
    with_missing_disk, restart, disk_file, by_restart
):
    subsystem = with_missing_disk
    assert str(disk_file) in subsystem.target.log() and subsystem.connect().active_namespaces() == [1, 2]
    assert subsystem.add_namespace(subsystem.target.null(name="new")) == 3  # 1 is spoken for
    disk_file.with_suffix(".aside").rename(disk_file)
    if by_restart:
        subsystem.target = restart()
    else:
        subsystem.target.aio(disk_file, name="file")
    assert namespaces(subsystem) == {1: "file", 2: "ram", 3: "new"}
    assert subsystem.connect().io_queue().read(0, 1) == b"k" * 512
    assert not restart().waiting()


def test_a_missing_disk_can_be_given_up(with_missing_disk, state):
    assert with_missing_disk.rpc("nvmf_subsystem_remove_ns", nsid=1) is True
    assert with_missing_disk.target.rpc("bdev_aio_delete", name="file") is True
    assert '"file"' not in state.read_text()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: text.replace("8192", "8193"), "checksum"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "newer"),
        (lambda text: '{"subsystems": []}', "not a state file"),
    ],
    ids=["cut", "empty", "one digit", "newer", "a configuration"],
)
def test_a_file_that_cannot_be_trusted_is_refused_and_left_as_it_is(start_target, state, spoil, reason):
    target = start_target("--state-file", state)
    target.null()
    target.stop()
    state.write_text(spoilt := spoil(state.read_text()))
    said = Target("--state-file", state).refusal()
    assert str(state) in said and reason in said and state.read_text() == spoilt


def test_two_daemons_cannot_share_it(restart, state):
    restart()
    (link := state.with_name("link")).symlink_to(state)
    assert "in use by another daemon" in Target("--state-file", link).refusal()


def test_a_change_that_could_not_be_saved_is_not_made(start_target, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    target = start_target("--state-file", folder / "state.json")
    shutil.rmtree(folder)
    error = target.rpc_error("bdev_null_create", name="n", num_blocks=8, block_size=512)
    assert "nothing was changed" in error.message and target.rpc("bdev_get_bdevs") == []


def test_format_version_1_opens(restart, state):
    shutil.copy(DATA / "state-version-1.json", state)
    subsystem = Subsystem(restart(), "nqn.2026-01.org.example:stored", None)
    assert subsystem.describe()["hosts"] == [{"nqn": HOST}] and namespaces(subsystem) == {3: "stored"}
    (bdev,) = subsystem.target.rpc("bdev_get_bdevs")
    assert (bdev["num_blocks"] * bdev["block_size"], bdev["uuid"]) == (
        MIB,
        "01234567-89ab-4def-8123-456789abcdef",
    )


def test_only_its_own_removal_gives_up_a_missing_disk(with_missing_disk, state):
    before = state.read_text()
    with_missing_disk.target.rpc_error("bdev_null_delete", name="file")
    with_missing_disk.target.rpc_error("bdev_nvme_detach_controller", name="file")
    with_missing_disk.target.rpc_error("nvmf_delete_subsystem", nqn=with_missing_disk.nqn, tgt_name="other")
    assert state.read_text() == before


@pytest.fixture
def far(start_target):
    server = start_target(reactors=1)
    return server.export(server.malloc())


def test_a_controller_that_is_away_outlasts_a_timeout_and_a_disk_of_its_name(restart, state, far):
    attach(restart(), far)
    far.target.stop()
    near = restart()
    with socket.create_server(far.address):
        assert "it does not answer" in refusal(near, far, fabrics_connect_timeout_us=50000)
    assert far.nqn in state.read_text()
    near.null(name="Far")
    assert far.nqn in state.read_text()


@pytest.mark.parametrize(("verb", "listeners"), [("add", 1), ("remove", 0)])
def test_a_waiting_listener_is_known_by_another_spelling(restart, state, verb, listeners):
    target = restart()
    subsystem = target.export()
    target.kill()
    with socket.create_server(subsystem.address):
        subsystem.target = restart()
    address = {"trtype": "tcp", "traddr": "127.1", "trsvcid": subsystem.address[1]}
    subsystem.rpc(f"nvmf_subsystem_{verb}_listener", listen_address=address)
    assert state.read_text().count("add_listener") == listeners


def test_a_missing_stack_is_given_up_from_the_top(restart, state, far):
    near = restart()
    subsystem = near.export(near.faulty(attach(near, far)[0]))
    far.target.stop()
    near = restart()
    removals = [
        ("nvmf_subsystem_remove_ns", {"nqn": subsystem.nqn, "nsid": 1}),
        ("bdev_error_delete", {"name": "EE_Farn1"}),
        ("bdev_nvme_detach_controller", {"name": "Far"}),
    ]
    while removals:
        for method, params in removals[1:]:
            assert "remove that first" in near.rpc_error(method, **params).message
        method, params = removals.pop(0)
        assert near.rpc(method, **params) is True
    assert "Far" not in state.read_text()


def test_a_ram_disk_is_not_named_after_a_missing_disk(restart, disk_file):
    target = restart()
    target.export(target.aio(disk_file, name="Malloc0"))
    disk_file.unlink()
    assert restart().rpc("bdev_malloc_create", num_blocks=8, block_size=512) == "Malloc1"


def test_a_remote_namespace_that_comes_late_is_exported_again(restart, far):
    near = restart()
    subsystem = near.export(near.faulty(attach(near, far)[0]))
    subsystem.connect().io_queue().write(0, b"k" * 512)
    far.rpc("nvmf_subsystem_remove_ns", nsid=1)
    subsystem.target = restart()
    assert not namespaces(subsystem)
    far.add_namespace(far.bdevs[0])
    wait_until(lambda: namespaces(subsystem) == {1: "EE_Farn1"}, "the namespace is back")
    assert subsystem.connect().io_queue().read(0, 1) == b"k" * 512


def test_after_a_failed_start_no_change_is_taken(restart, state):
    calls = [{"method": "nvmf_create_subsystem", "params": {"nqn": "malformed"}}]
    state.write_text(text := json.dumps({"format": "nvlane state", "version": 1, "calls": calls}))
    target = restart("--wait-for-rpc")
    target.rpc_error("framework_start_init")
    error = target.rpc_error("bdev_null_create", name="n", num_blocks=8, block_size=512)
    assert "nothing was changed" in error.message and state.read_text() == text


def test_a_restart_needs_no_room(start_target, state):
    def leave_room_only_for_the_log():
        resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536))

    first = start_target("--state-file", state)
    subsystem = first.export(first.null())
    first.kill()
    subsystem.target = start_target("--state-file", state, prepare=leave_room_only_for_the_log)
    assert subsystem.connect().active_namespaces() == [1]
    assert (
        "nothing was changed"
        in subsystem.target.rpc_error("nvmf_delete_subsystem", nqn=subsystem.nqn).message
    )


def test_a_link_that_leads_nowhere_is_refused_and_left_as_it_is(state, tmp_path):
    state.symlink_to(tmp_path / "unmounted" / "state.json")
    assert "leads nowhere" in Target("--state-file", state).refusal() and state.is_symlink()


def test_the_discovery_filter_that_was_set_last_is_restored(restart):
    target = restart("--wait-for-rpc")
    target.rpc("nvmf_set_config", discovery_filter="svcid")
    target.rpc("nvmf_set_config", discovery_filters=["transport"])
    subsystem = restart().export()
    subsystem.listen()
    assert len([entry for entry in subsystem.discovery().discover() if entry.subnqn == subsystem.nqn]) == 2
