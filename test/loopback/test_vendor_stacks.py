"""A program's own disks in the graph of disks and in the configuration; see test/vendor."""

import errno
import json
import subprocess

import pytest
from harness import nvme
from harness.nvme import Status
from harness.sharing import INACCESSIBLE, OPTIMIZED, ana_log
from harness.target import BINARY, Subsystem, Target, nvlane_client
from harness.util import MIB, wait_until
from harness.workload import Model

VENDOR_TGT = BINARY.parents[1] / "test" / "vendor_tgt"
PRUNE, DRY_RUN = 1, 2
DATA, MORE = b"d" * 512, b"m" * 512


@pytest.fixture(scope="module")
def shared():
    with Target(binary=VENDOR_TGT) as target:
        yield target


@pytest.fixture
def target(shared):
    yield shared
    shared.clear()
    shared.check_log()


@pytest.fixture
def start(start_target):
    return lambda *flags: start_target(*flags, binary=VENDOR_TGT)


@pytest.fixture
def files(tmp_path):
    """Three files of 4 MiB, by the names of their disks."""
    paths = {name: tmp_path / f"{name}.img" for name in "ABC"}
    for path in paths.values():
        with path.open("wb") as file:
            file.truncate(4 * MIB)
    return paths


def mirror(target, first, second, name="M"):
    return target.rpc("bdev_mirror_create", name=name, first=first, second=second)


def export_mirror(target, files):
    return target.export(mirror(target, *(target.aio(files[name], name=name) for name in "AB")))


def probes(target, **params):
    return [target.rpc("bdev_probe_create", name=name, **params) for name in "PQ"]


def record(target, name, **params):
    return [tuple(row) for row in target.rpc("probe_take_record", name=name, **params)["record"]]


def described(target, key):
    return {disk["name"]: disk.get(key) for disk in target.rpc("bdev_get_bdevs")}


def waiting_disks(target):
    rows = target.rpc("framework_get_waiting")
    return {row["name"]: row["reason"] for row in rows if row["type"] == "bdev"}


def reconnect(target, subsystem):
    return Subsystem(target, subsystem.nqn, subsystem.address).connect().io_queue()


def holders(files, lba, data):
    """The disks whose files have this block."""
    return "".join(name for name, path in files.items() if path.read_bytes()[512 * lba :][:512] == data)


def config_of(*calls):
    entries = [{"method": method, "params": params} for method, params in calls]
    return {"subsystems": [{"subsystem": "bdev", "config": entries}]}


def params_of(config, name):
    entries = [entry for section in config["subsystems"] for entry in section["config"] or []]
    (params,) = (entry["params"] for entry in entries if entry.get("params", {}).get("name") == name)
    return params


def written(path, config):
    path.write_text(json.dumps(config, indent=1))
    return str(path)


def aio_call(files, name):
    return "bdev_aio_create", {"name": name, "filename": str(files[name]), "block_size": 512}


def mirror_call(first, second, name="M"):
    return "bdev_mirror_create", {"name": name, "first": first, "second": second}


def view_call(origin, name="V", kind="view"):
    return f"bdev_{kind}_create", {"name": name, "origin": origin}


def apply(target, config, **options):
    """The changes, as (action, type, name)."""
    result = target.rpc("framework_apply_config", config=config, **options)
    return [(change["action"], change["type"], change["name"]) for change in result["changes"]]


def check(path):
    done = subprocess.run([VENDOR_TGT, "--check-config", path], capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


# I/O


def test_data_reach_both_disks_from_several_reactors(target, files):
    controller = export_mirror(target, files).connect()
    queues, model = [controller.io_queue(), controller.io_queue()], Model(1, MIB)
    model.discards = False
    for _ in range(10):
        model.run_batch(*queues)
    model.verify(queues[0])
    queues[0].run(nvme.flush())
    assert files["A"].read_bytes() == files["B"].read_bytes() != files["C"].read_bytes()
    assert described(target, "kind")["M"] == "mirror" and described(target, "base_bdevs")["M"] == ["A", "B"]


def test_each_command_but_a_read_reaches_both_disks(target):
    io = target.export(mirror(target, *probes(target, has_cache=True, can_all=True))).connect().io_queue()
    io.write(1, DATA, fua=True)
    io.run(nvme.write_zeroes(2, 1))
    io.run(nvme.dataset_management([(8, 8)]))
    io.run(nvme.flush())
    assert io.read(1, 1) == DATA
    expected = [("write", 512, 512, True), ("zero", 1024, 512, False), ("unmap", 4096, 4096, False)]
    expected += [("flush", 0, 0, False)]
    assert record(target, "Q") == expected
    assert record(target, "P") == [*expected, ("read", 512, 512, False)]


@pytest.mark.parametrize("failing", "PQ")
def test_an_error_of_either_disk_reaches_the_host(target, failing):
    io = target.export(mirror(target, *probes(target, ending=1))).connect().io_queue()
    record(target, failing, then_fail=errno.ENOSPC)
    assert io.status(nvme.write(0, DATA)) == Status.CAPACITY_EXCEEDED


def test_open_sees_each_lower_disk_and_a_refusal_frees_them(target):
    large, small, coarse = target.malloc(), target.malloc(MIB), target.malloc(block_size=4096)
    error = target.rpc_error("bdev_mirror_create", name="M", first=large, second=coarse)
    assert "blocks of 512 and of 4096 bytes" in error.message
    assert target.rpc("bdev_malloc_delete", name=coarse) is True
    mirror(target, large, small)
    assert described(target, "num_blocks")["M"] == MIB // 512


# Who may use a lower disk


@pytest.mark.parametrize("lower", "PQ")
def test_a_lower_disk_is_kept_for_the_mirror(target, lower):
    mirror(target, *probes(target))
    subsystem, free = target.export(), target.malloc()
    for method, params in [
        ("bdev_probe_delete", {"name": lower}),
        ("nvmf_subsystem_add_ns", {"nqn": subsystem.nqn, "namespace": {"bdev_name": lower}}),
        mirror_call(free, lower, "N"),
        view_call(lower),
    ]:
        assert f"bdev '{lower}' is used by M" in target.rpc_error(method, **params).message
    target.rpc("bdev_mirror_delete", name="M")
    assert subsystem.add_namespace(lower) == 1


@pytest.mark.parametrize(
    ("second", "reason"), [("P", "'P' is used by M"), ("Gone", "'Gone'"), ("M", "'M'"), ("", "second")]
)
def test_a_mirror_needs_two_different_disks(target, second, reason):
    probes(target)
    assert reason in target.rpc_error("bdev_mirror_create", name="M", first="P", second=second).message
    assert described(target, "claimed") == {"P": False, "Q": False}
    assert waiting_disks(target) == {}


def test_two_kinds_share_a_disk_that_they_only_read(target, files):
    files["A"].write_bytes(before := DATA * 8192)
    origin = target.aio(files["A"], name="A")
    view = target.rpc("bdev_view_create", name="V", origin=origin, spare=target.malloc())
    sink = target.rpc("bdev_sink_create", name="S", origin=origin)
    viewer, other = (target.export(disk).connect().io_queue() for disk in (view, sink))
    for command in (nvme.write(0, MORE), nvme.write_zeroes(0, 8), nvme.dataset_management([(0, 8)])):
        assert viewer.status(command) == Status.WRITE_PROTECTED
    assert viewer.read(0, 1) == other.read(0, 1) == DATA and files["A"].read_bytes() == before
    for method, params in [
        ("bdev_aio_delete", {"name": origin}),
        ("nvmf_subsystem_add_ns", {"nqn": target.export().nqn, "namespace": {"bdev_name": origin}}),
        mirror_call(origin, target.malloc()),
    ]:
        assert "bdev 'A' is used by" in target.rpc_error(method, **params).message


def test_a_disk_is_in_use_until_its_last_reader_has_gone(target):
    probes(target)
    for name in "VW":
        target.rpc("bdev_view_create", name=name, origin="P")
    target.rpc("bdev_view_delete", name="V")
    assert "is used by W" in target.rpc_error("bdev_probe_delete", name="P").message
    target.rpc("bdev_view_delete", name="W")
    assert target.rpc("bdev_probe_delete", name="P") is True


def test_a_cache_above_a_disk_that_is_only_read_needs_a_close(target):
    error = target.rpc_error("bdev_sink_create", name="S", origin=target.malloc(), has_cache=True)
    assert "needs a close" in error.message


# Saving and restarting


@pytest.mark.parametrize("way", ["state file", "-c", "load_config"])
def test_a_mirror_comes_back(start, files, tmp_path, way):
    first = start("--state-file", tmp_path / "state")
    subsystem = export_mirror(first, files)
    subsystem.connect().io_queue().write(0, DATA)
    uuids, config = described(first, "uuid"), first.configuration()
    (tmp_path / "saved").write_text(saved := first.cli(nvlane_client(), "save_config").stdout)
    first.kill()
    flags = {"state file": ("--state-file", tmp_path / "state"), "-c": ("-c", tmp_path / "saved")}
    again = start(*flags.get(way, ["--wait-for-rpc"]))
    if way == "load_config":
        again.cli(nvlane_client(), "load_config", stdin=saved)
    assert described(again, "uuid") == uuids and again.configuration() == config
    io = reconnect(again, subsystem)
    io.write(1, MORE, fua=True)
    assert io.read(0, 2) == DATA + MORE and holders(files, 1, MORE) == "AB"
    assert check(tmp_path / "saved")[0] == check(tmp_path / "state")[0] == 0


def test_a_lower_disk_that_was_given_by_uuid_is_saved_by_name(target):
    probes(target)
    uuids = described(target, "uuid")
    mirror(target, uuids["P"], uuids["Q"])
    saved = params_of(target.configuration(), "M")
    assert (saved["first"], saved["second"]) == ("P", "Q")


@pytest.mark.parametrize(("late", "present"), ["AB", "BA"])
def test_a_mirror_waits_for_a_late_file_and_then_comes_by_itself(start, files, tmp_path, late, present):
    first = start("--state-file", tmp_path / "state")
    subsystem = export_mirror(first, files)
    subsystem.connect().io_queue().write(0, DATA)
    uuids, config = described(first, "uuid"), first.configuration()
    first.kill()
    away = files[late].rename(tmp_path / "away")

    again = start("--state-file", tmp_path / "state")
    assert waiting_disks(again) == {late: "not_found", "M": "needs_object"}
    assert list(described(again, "uuid")) == [present] and again.configuration() == config
    assert "is used by M" in again.rpc_error("bdev_aio_delete", name=present).message
    error = again.rpc_error("bdev_view_create", name="V", origin=present)
    assert "is used by M" in error.message

    away.rename(files[late])
    wait_until(lambda: not again.rpc("framework_get_waiting"), "nothing waits")
    io = reconnect(again, subsystem)
    io.write(1, MORE, fua=True)
    assert io.read(0, 1) == DATA and holders(files, 1, MORE) == "AB" and described(again, "uuid") == uuids


# Checking


@pytest.mark.parametrize(
    ("calls", "mistake"),
    [
        ([mirror_call("A", "Gone")], "'Gone'"),
        ([mirror_call("Gone", "B")], "'Gone'"),
        ([mirror_call("A", "A")], "'A' is used by M"),
        ([mirror_call("A", "B"), mirror_call("C", "B", "N")], "'B' is used by M"),
        ([view_call("B"), mirror_call("A", "B")], "'B' is used by V"),
        ([view_call("Gone")], "'Gone'"),
    ],
)
def test_a_check_names_a_missing_or_doubly_used_lower_disk(files, tmp_path, calls, mistake):
    config = config_of(*(aio_call(files, name) for name in "ABC"), *calls)
    status, said = check(written(tmp_path / "config", config))
    assert status == 1 and mistake in said and "has 1 mistake" in said


def test_a_check_passes_a_sound_graph(files, tmp_path):
    calls = [aio_call(files, "A"), aio_call(files, "B"), mirror_call("A", "B")]
    calls += [view_call("M"), view_call("M", "S", "sink")]
    status, said = check(written(tmp_path / "config", config_of(*calls)))
    assert status == 0, said


# Applying


def test_applying_what_is_there_changes_nothing(target, files):
    io = export_mirror(target, files).connect().io_queue()
    io.write(0, DATA)
    saved = target.configuration()
    assert apply(target, saved, prune=True) == []
    del params_of(saved, "M")["uuid"]  # as in a file that an admin wrote
    assert apply(target, saved, prune=True) == []
    assert io.read(0, 1) == DATA


@pytest.mark.parametrize("what", ["the mirror's parameter", "the lower disk's file"])
def test_applying_another_lower_disk_rebuilds_the_mirror(target, files, tmp_path, what):
    if what == "the mirror's parameter":
        target.aio(files["C"], name="C")  # first, since a file lists a disk before its users
    subsystem = export_mirror(target, files)
    bystander = target.export(target.malloc()).connect().io_queue()
    bystander.write(0, MORE)
    config, expected = target.configuration(), [("replace", "bdev", "M")]
    if what == "the mirror's parameter":
        params_of(config, "M")["second"] = "C"
    else:
        expected.insert(0, ("replace", "bdev", "B"))
        params_of(config, "B")["filename"] = str(files["C"])
    before = target.configuration()
    plan = apply(target, config, dry_run=True)
    assert plan[:-1] == expected and plan[-1][:2] == ("replace", "namespace")
    assert target.configuration() == before
    assert apply(target, config) == plan and apply(target, config) == []
    subsystem.connect().io_queue().write(0, DATA, fua=True)
    assert holders(files, 0, DATA) == "AC" and bystander.read(0, 1) == MORE
    assert check(written(tmp_path / "saved", target.configuration()))[0] == 0


def test_an_apply_that_open_refuses_brings_the_old_mirror_back(target, files):
    coarse = target.malloc(block_size=4096)
    subsystem = export_mirror(target, files)
    before, config = target.configuration(), target.configuration()
    params_of(config, "M")["second"] = coarse
    message = target.rpc_error("framework_apply_config", config=config).message
    assert "nothing was changed" in message and "blocks of 512 and of 4096" in message
    assert target.configuration() == before
    subsystem.connect().io_queue().write(0, DATA, fua=True)
    assert holders(files, 0, DATA) == "AB"


def test_apply_can_swap_the_lower_disks(target, files):
    lower = [aio_call(files, name) for name in "AB"]
    apply(target, config_of(*lower, mirror_call("A", "B")))
    assert apply(target, config_of(*lower, mirror_call("B", "A"))) == [("replace", "bdev", "M")]
    assert described(target, "base_bdevs")["M"] == ["B", "A"]


def test_only_pruning_removes_a_mirror_and_its_files_keep_their_data(start, files):
    target = start()
    export_mirror(target, files).connect().io_queue().write(0, DATA)
    config = config_of(aio_call(files, "A"))
    assert apply(target, config) == []
    changes = apply(target, config, prune=True)
    assert {change for change in changes if change[1] == "bdev"} == {
        ("remove", "bdev", name) for name in "BM"
    }
    assert described(target, "claimed") == {"A": False} and holders(files, 0, DATA) == "AB"


@pytest.mark.parametrize("identity", ["", "serial 1"])
@pytest.mark.parametrize("is_written", [False, True])
def test_pruning_keeps_a_back_end_that_may_hold_the_only_copy(start, identity, is_written):
    target = start()
    io = target.export(target.rpc("bdev_probe_create", name="P", identity=identity)).connect().io_queue()
    if is_written:
        io.write(0, DATA)
    notes = target.rpc("framework_apply_config", config=config_of(), prune=True)["notes"]
    stays = is_written and not identity
    assert ("P" in described(target, "uuid")) == any("only copy" in note for note in notes) == stays


def test_a_disk_that_cannot_write_below_may_hold_the_only_copy(start, files):
    target = start()
    apply(target, config_of(aio_call(files, "A"), view_call("A", "S", "sink")))
    target.export("S").connect().io_queue().write(0, DATA)
    notes = target.rpc("framework_apply_config", config=config_of(aio_call(files, "A")), prune=True)["notes"]
    assert "S" in described(target, "uuid") and any("'S' stays" in note for note in notes)


def test_a_file_cannot_replace_the_only_copy_or_what_is_below_it(start, files):
    target = start()
    apply(target, config_of(aio_call(files, "A"), view_call("A", "S", "sink")))
    target.export("S").connect().io_queue().write(0, DATA)
    before, config = target.configuration(), target.configuration()
    params_of(config, "A")["filename"] = str(files["B"])
    assert "only copy" in target.rpc_error("framework_apply_config", config=config, prune=True).message
    assert target.configuration() == before


def test_pruning_keeps_what_is_below_a_disk_that_stays(start, files):
    target = start()
    apply(target, config_of(aio_call(files, "A"), aio_call(files, "B"), view_call("A", "S", "sink")))
    target.export("S").connect().io_queue().write(0, DATA)
    apply(target, config_of(), prune=True)
    assert set(described(target, "uuid")) == {"A", "S"}


# Identity


def test_another_identity_is_not_served_until_it_is_accepted(start, files, tmp_path):
    flags, serial = ("--state-file", tmp_path / "state"), tmp_path / "serial"
    serial.write_text("serial 1")
    first = start(*flags)
    first.rpc("bdev_probe_create", name="P", identity_file=str(serial))
    subsystem = first.export(mirror(first, first.aio(files["A"], name="A"), "P"))
    assert "serial 1" not in json.dumps(first.configuration())
    first.kill()

    serial.write_text("serial 2")
    second = start(*flags)
    assert waiting_disks(second) == {"P": "replaced", "M": "needs_object"}
    (message,) = (row["message"] for row in second.rpc("framework_get_waiting") if row["name"] == "P")
    assert all(text in message for text in ("serial 1", "serial 2", "bdev_accept_replacement"))
    assert second.rpc("bdev_accept_replacement", name="P") is True
    wait_until(lambda: not second.rpc("framework_get_waiting"), "nothing waits")
    reconnect(second, subsystem).write(0, DATA)
    assert record(second, "P") == [("write", 0, 512, False)]
    second.kill()

    third = start(*flags)
    assert third.rpc("framework_get_waiting") == []
    third.kill()

    serial.write_text("serial 1")
    fourth = start(*flags)
    assert waiting_disks(fourth)["P"] == "replaced"
    serial.write_text("serial 2")
    wait_until(lambda: not fourth.rpc("framework_get_waiting"), "the right disk is served again")


def test_a_disk_whose_open_fails_is_tried_again_and_can_be_deleted(start, tmp_path):
    flags = ("--state-file", tmp_path / "state")
    first = start(*flags)
    for name in "PQ":
        (tmp_path / name).write_text(f"serial of {name}")
        first.rpc("bdev_probe_create", name=name, identity_file=str(tmp_path / name))
        (tmp_path / name).rename(tmp_path / f"{name}.away")
    first.kill()
    again = start(*flags)
    assert waiting_disks(again) == {"P": "not_found", "Q": "not_found"}
    assert again.rpc("delete_disk", name="Q") is True
    (tmp_path / "P.away").rename(tmp_path / "P")
    wait_until(lambda: not waiting_disks(again), "nothing waits")
    assert list(described(again, "uuid")) == ["P"]


def test_the_uuid_parameter_does_not_hide_another_identity(start, tmp_path):
    flags, serial = ("--state-file", tmp_path / "state"), tmp_path / "serial"
    serial.write_text("serial 1")
    first, uuid = start(*flags), "3f2a9c1e-7b4d-4e8a-9c55-0d1e2f3a4b5c"
    first.rpc("bdev_probe_create", name="P", identity_file=str(serial), uuid=uuid)
    first.kill()
    serial.write_text("serial 2")
    again = start(*flags)
    assert waiting_disks(again) == {"P": "replaced"}
    again.rpc("bdev_accept_replacement", name="P")
    assert described(again, "uuid") == {"P": uuid}


def test_apply_may_ask_for_a_disk_with_another_identity(target):
    for action, identity in (("add", "serial 1"), ("replace", "serial 2")):
        config = config_of(("bdev_probe_create", {"name": "P", "identity": identity}))
        assert apply(target, config) == [(action, "bdev", "P")] and apply(target, config) == []


# nvl_target_apply_config


def test_the_library_applies_a_file(start, files, tmp_path):
    target = start("--state-file", tmp_path / "state")
    lower = [aio_call(files, name) for name in "AB"]
    whole = written(tmp_path / "whole", config_of(*lower, mirror_call("A", "B")))
    less = written(tmp_path / "less", config_of(*lower))
    made = {"changes": 3, "lines": [f"add bdev '{name}'" for name in "ABM"]}
    nothing = {"changes": 0, "lines": []}
    assert target.rpc("apply_file", path=whole, flags=DRY_RUN) == made and not described(target, "uuid")
    assert target.rpc("apply_file", path=whole) == made
    target.kill()

    target = start("--state-file", tmp_path / "state")
    assert target.rpc("apply_file", path=whole) == target.rpc("apply_file", path=less) == nothing
    for flags, left in ((PRUNE | DRY_RUN, "ABM"), (PRUNE, "AB")):
        assert target.rpc("apply_file", path=less, flags=flags) == {
            "changes": 1,
            "lines": ["remove bdev 'M'"],
        }
        assert set(described(target, "uuid")) == set(left)


def test_the_library_reports_a_files_mistakes_and_notes(target, files, tmp_path):
    path = written(tmp_path / "config", config_of(aio_call(files, "A"), mirror_call("A", "Gone")))
    result = target.rpc("apply_file", path=path)
    (line,) = result["lines"]
    assert result["errno"] == errno.EINVAL and line.startswith(f"{path}:") and "'Gone'" in line
    result = target.rpc("apply_file", path=written(tmp_path / "config", config_of(("make_disk", {}))))
    assert result == {"changes": 0, "lines": ["make_disk describes no object, so it is not called"]}
    assert not described(target, "uuid")


def test_the_library_reports_no_change_that_it_has_undone(target, files, tmp_path):
    config = config_of(aio_call(files, "A"), ("bdev_probe_create", {"name": "P", "refuse": "gone"}))
    result = target.rpc("apply_file", path=written(tmp_path / "config", config))
    assert result["errno"] == errno.ENXIO and "nothing was changed" in result["message"]
    assert result["lines"] == [] and not described(target, "uuid")


def test_the_library_refuses_a_call_that_cannot_work(target, files, tmp_path):
    path = written(tmp_path / "config", config_of(aio_call(files, "A")))
    assert target.rpc("apply_file", path=str(tmp_path / "absent"))["errno"] == errno.ENOENT
    assert target.rpc("apply_file", path=path, flags=4)["errno"] == errno.ENOTSUP
    assert target.rpc("apply_file_at_once", path=path)["errno"] == errno.EDEADLK
    assert not described(target, "uuid")


@pytest.mark.parametrize("redundant", [False, True])
def test_a_lost_disk_takes_those_above_it_along_unless_they_have_another(target, redundant):
    legs = [target.rpc("bdev_probe_create", name=name) for name in "AB"]
    target.rpc("bdev_mirror_create", name="M", first=legs[0], second=legs[1], redundant=redundant)
    controller = target.export("M", ana_reporting=True).connect()
    queue = controller.io_queue()
    for leg, is_lost, works in [
        ("B", True, redundant),
        ("A", True, False),
        ("A", False, redundant),
        ("B", False, True),
    ]:
        target.rpc("probe_report", name=leg, unavailable=is_lost)
        assert ana_log(controller)[1][1] == (OPTIMIZED if works else INACCESSIBLE, [1])
        assert queue.status(nvme.read(0, 1)) == (Status.SUCCESS if works else Status.ANA_INACCESSIBLE)


def test_a_disk_reports_lost_writes_and_path_errors(target):
    queue = target.export(target.rpc("bdev_probe_create", name="P", has_cache=True)).connect().io_queue()
    queue.write(0, DATA)
    target.rpc("probe_report", name="P", lost_writes=True)
    assert [queue.status(nvme.flush()) for _ in range(2)] == [Status.WRITE_FAULT, Status.SUCCESS]
    target.rpc("probe_take_record", name="P", then_fail=errno.ENOLINK)
    read = queue.execute(nvme.read(0, 1))
    assert (read.status, read.do_not_retry) == (Status.PATH_ERROR, False)
