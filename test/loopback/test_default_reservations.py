"""Reservations that persist without a ptpl_file, as Linux's IOC_PR_REGISTER needs."""

import json
import shutil
import socket
from pathlib import Path

import pytest
from harness import nvme
from harness.nvme import Status
from harness.restarts import away
from harness.sharing import PERSIST, acquire, host_id, host_nqn, register, report
from harness.target import listen_address, nvlane_client
from harness.util import free_port, wait_until

HELD, FREE = {host_id(1): 7}, {}


class Fenced:
    """A namespace on a file that host 1 holds exclusively, in a daemon with a state file."""

    def __init__(self, restart, disk_file):
        self._restart, self.folder = restart, Path(f"{restart.path}.reservations")
        self.disk = restart().aio(disk_file)
        self.subsystem = restart.target.export(self.disk)
        with self.subsystem.connect(hostnqn=host_nqn(1)) as holder:
            io = holder.io_queue()
            io.run(register(7, persistence=PERSIST))
            io.run(acquire(7, 2))

    def restart(self):
        self.subsystem.target = self._restart()
        return self.subsystem.target

    def keys(self):
        with self.subsystem.connect() as controller:
            io = controller.io_queue()
            keys = report(io).keys
            assert io.status(nvme.write(0, bytes(512))) == (Status.RESERVATION_CONFLICT if keys else 0)
            return keys

    def files(self):
        return list(self.folder.iterdir())


@pytest.fixture
def fenced(restart, disk_file):
    return Fenced(restart, disk_file)


def test_they_outlast_a_kill_and_a_late_disk_and_are_no_part_of_the_configuration(fenced, disk_file):
    with away(disk_file):
        target = fenced.restart()
        with fenced.subsystem.connect() as controller:
            assert controller.namespace().rescap == 0xFF
    wait_until(lambda: not target.waiting(), "the disk has come")
    assert fenced.keys() == HELD and len(fenced.files()) == 1
    assert "ptpl" not in json.dumps(target.configuration())


@pytest.mark.parametrize("whole_subsystem", [False, True])
def test_they_go_with_the_namespace(fenced, whole_subsystem):
    if whole_subsystem:
        fenced.subsystem.rpc("nvmf_delete_subsystem")
    else:
        fenced.subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    assert not fenced.files()


def test_a_new_namespace_under_the_old_id_does_not_inherit_what_a_crash_has_left(fenced):
    (file,) = fenced.files()
    left = file.read_bytes()
    fenced.subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    file.write_bytes(left)
    fenced.subsystem.add_namespace(fenced.disk, nsid=1)
    assert fenced.keys() == FREE
    fenced.restart()
    assert fenced.keys() == FREE


def test_they_stay_with_a_restored_file_that_hosts_take_for_the_same_disk(fenced, disk_file):
    shutil.copy(disk_file, disk_file.with_name("copy")).rename(disk_file)
    target = fenced.restart()
    target.rpc("bdev_accept_replacement", name=fenced.disk)
    wait_until(lambda: not target.waiting(), "the copy is served")
    assert fenced.keys() == HELD


def test_a_disk_that_hosts_take_for_a_new_one_starts_without_any(restart):
    subsystem = restart().export(restart.target.malloc())
    subsystem.connect().io_queue().run(register(7, persistence=PERSIST))
    subsystem.target = restart()
    assert report(subsystem.connect().io_queue()).keys == FREE
    assert not list(Path(f"{restart.path}.reservations").iterdir())


def test_applying_a_file_keeps_them_unless_the_namespace_goes_for_good(fenced, tmp_path):
    target, path = fenced.subsystem.target, tmp_path / "config.json"
    calls = [call for section in target.configuration()["subsystems"] for call in section["config"]]
    by_method = {call["method"]: call for call in calls}

    def apply(wanted, status=0):
        path.write_text(json.dumps({"subsystems": [{"subsystem": "all", "config": wanted}]}))
        target.cli(nvlane_client(), f"apply_config {path} --prune", status=status)

    namespace = by_method["nvmf_subsystem_add_ns"]
    namespace["params"]["namespace"]["eui64"] = "0123456789abcdef"
    apply(calls)
    assert fenced.keys() == HELD
    by_method["bdev_aio_create"]["params"]["name"] = namespace["params"]["namespace"]["bdev_name"] = "renamed"
    apply(calls)
    assert fenced.keys() == HELD
    calls.remove(namespace)
    with socket.create_server(("127.0.0.1", free_port())) as taken:
        params = {"nqn": fenced.subsystem.nqn, "listen_address": listen_address(taken.getsockname())}
        apply([*calls, {"method": "nvmf_subsystem_add_listener", "params": params}], status=1)
    assert fenced.keys() == HELD
    apply(calls)
    assert not fenced.files()


def test_namespaces_that_persist_nothing_have_no_file_descriptor_or_thread(restart):
    target = restart()
    subsystem = target.export(target.null(), max_namespaces=40)
    io = subsystem.connect().io_queue()
    descriptors = len(target.open_files())
    for _ in range(39):
        subsystem.add_namespace(target.null())
    io.run(register(7))
    assert subsystem.connect().namespace(40).rescap == 0xFF
    assert len(target.open_files()) < descriptors + 10 and "nvl-ptpl" not in target.threads()
    assert not list(restart.path.parent.glob("*reservations*"))


def test_without_a_state_file_only_a_disk_in_memory_promises_persistence(target, disk_file):
    in_memory = target.export(target.delay(target.malloc())).connect()
    assert in_memory.namespace().rescap == 0xFF
    in_memory.io_queue().run(register(7, persistence=PERSIST))
    on_file = target.export(target.aio(disk_file)).connect()
    assert on_file.io_queue().status(register(7, persistence=PERSIST)) == Status.INVALID_FIELD
    assert "--state-file" in target.log()
