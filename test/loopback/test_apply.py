"""apply_config and SIGHUP: a running target comes to match a file."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from harness import nvme
from harness.dhchap import Key
from harness.restarts import away, marked_file
from harness.target import Subsystem, listen_address, nvlane_client
from harness.trap import FDATASYNC, LISTEN, Trap
from harness.util import DATA, free_port, wait_until

ONE, TWO = "nqn.2026-01.org.example:one", "nqn.2026-01.org.example:two"
HOST = "nqn.2026-01.org.example:host"


def call(method, **params):
    return {"method": method, "params": params}


def null(name, **changes):
    return call("bdev_null_create", **{"name": name, "num_blocks": 2048, "block_size": 512} | changes)


def namespace(nqn, bdev, **options):
    return call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": bdev, **options})


class Site:
    """A file of named calls, and a daemon that has started from it. A host has I/O running on ONE."""

    def __init__(self, start_target, folder, *flags):
        self.folder, self.path, self.address = folder, folder / "config.json", ("127.0.0.1", free_port())
        self.calls = {"transport": call("nvmf_create_transport", trtype="tcp")}
        self.add_export("one", ONE)
        self.add_export("two", TWO)
        self.target = start_target("-c", self.write(), *flags)
        self.io = self.subsystem(ONE).connect().io_queue()

    def add_export(self, name, nqn):
        image = marked_file(self.folder / f"{name}.img", name[:1].encode())
        self.calls |= {
            f"{name} disk": call("bdev_aio_create", name=name, filename=str(image)),
            f"{name} subsystem": call(
                "nvmf_create_subsystem", nqn=nqn, allow_any_host=True, ana_reporting=True
            ),
            f"{name} namespace": namespace(nqn, name),
            f"{name} listener": call(
                "nvmf_subsystem_add_listener", nqn=nqn, listen_address=listen_address(self.address)
            ),
        }

    def drop_export(self, name):
        self.calls = {key: value for key, value in self.calls.items() if not key.startswith(name)}

    def params(self, key):
        return self.calls[key]["params"]

    def subsystem(self, nqn):
        return Subsystem(self.target, nqn, self.address)

    def write(self):
        lines = ",\n".join(map(json.dumps, self.calls.values()))
        self.path.write_text(f'{{"subsystems": [{{"subsystem": "all", "config": [\n{lines}\n]}}]}}')
        return self.path

    def run(self, flags="", status=0):
        done = self.target.cli(nvlane_client(), f"apply_config {self.write()} {flags}", status=status)
        assert self.io.read(0, 1) == b"o" * 512, "the host of an unchanged subsystem was disturbed"
        return done

    def apply(self, flags=""):
        """The lines of the plan. It also checks that a dry run tells the truth, and that a second run is idle."""
        before = self.target.configuration()
        plan = self.run(f"{flags} --dry-run").stdout.splitlines()[:-1]
        assert self.target.configuration() == before
        assert self.run(flags).stdout.splitlines()[:-1] == plan
        assert self.run(flags).stdout.endswith("Nothing to change.\n")
        return plan

    def refusal(self, flags=""):
        before = sorted(
            json.dumps(each) for part in self.target.configuration()["subsystems"] for each in part["config"]
        )
        said = self.run(flags, status=1).stderr
        after = sorted(
            json.dumps(each) for part in self.target.configuration()["subsystems"] for each in part["config"]
        )
        assert after == before and "nothing was changed" in said
        return said


@pytest.fixture
def site(start_target, tmp_path):
    return Site(start_target, tmp_path)


def test_the_file_that_it_started_from_changes_nothing(site):
    assert site.apply("--prune") == []


def test_what_it_has_saved_changes_nothing(start_target, tmp_path):
    path = tmp_path / "spdk.json"
    path.write_text((DATA / "saved-by-spdk-26.05.json").read_text().replace('"4420"', f'"{free_port()}"'))
    target = start_target("-c", path)
    for config in (target.configuration(), json.loads(path.read_text())):
        assert target.rpc("framework_apply_config", config=config, prune=True)["changes"] == []


def test_new_objects_are_added_and_others_go_only_with_prune(site):
    three = "nqn.2026-01.org.example:three"
    site.add_export("new", three)
    site.drop_export("two")
    assert [line.split(" '")[0] for line in site.apply()] == [
        "add bdev",
        "add subsystem",
        "add namespace",
        "add listener",
    ]
    assert site.subsystem(three).connect().io_queue().read(0, 1) == b"n" * 512
    assert site.subsystem(TWO).connect().io_queue().read(0, 1) == b"t" * 512
    assert sorted(line.split(" '")[0] for line in site.apply("--prune")) == [
        "remove bdev",
        "remove listener",
        "remove namespace",
        "remove subsystem",
    ]
    assert site.target.rpc_error("nvmf_get_subsystems", nqn=TWO).reason == "not_found"
    assert (site.folder / "two.img").read_bytes()[:512] == b"t" * 512


def test_what_can_change_in_place_does(site):
    site.params("one subsystem")["allow_any_host"] = False
    site.params("one listener")["ana_state"] = "non_optimized"
    site.params("one namespace")["namespace"]["anagrpid"] = 7
    site.calls["limits"] = call("bdev_set_qos_limit", name="one", rw_ios_per_sec=9000)
    plan = site.apply()
    assert [line.split(" '")[0] for line in plan] == [
        "add limits",
        "change subsystem",
        "change namespace",
        "change listener",
    ]
    assert plan[1].endswith(": allow_any_host")
    described = site.subsystem(ONE).describe()
    assert not described["allow_any_host"] and described["namespaces"][0]["anagrpid"] == 7


def test_a_changed_disk_is_replaced_with_what_is_built_on_it(site):
    io = site.subsystem(TWO).connect().io_queue()
    site.params("two disk")["readonly"] = True
    assert site.apply() == [
        "replace bdev 'two': readonly",
        f"replace namespace '{TWO} 1': it needs an object that is replaced",
    ]
    assert io.read(0, 1) == b"t" * 512 and io.status(nvme.write(0, bytes(512)))


def test_a_namespace_keeps_its_id_when_another_is_inserted_before_it(site):
    site.calls = {"disk": null("first"), "one subsystem": None, "first": namespace(ONE, "first")} | site.calls
    assert site.apply() == ["add bdev 'first'", f"add namespace '{ONE} 2'"]
    site.params("first")["namespace"]["no_auto_visible"] = True
    site.calls["shown"] = call("nvmf_ns_add_host", nqn=ONE, nsid=1, host=HOST)
    assert "give each its nsid" in site.refusal()


def test_the_whole_file_is_checked_first(site):
    site.calls |= {
        "good": null("good"),
        "bad": null("bad", block_size=700),
        "lost": namespace(ONE, "nowhere"),
    }
    said = site.refusal()
    assert f"{site.path}:12: " in said and "block_size 700" in said and "no bdev 'nowhere'" in said


def test_a_clash_with_what_only_the_target_has_is_found_first(site):
    site.subsystem(TWO).add_namespace(site.target.null(name="extra"))
    site.calls |= {"disk": null("extra"), "namespace": namespace(ONE, "extra")}
    assert "is used by" in site.refusal("--dry-run")
    del site.calls["disk"], site.calls["namespace"]
    site.params("two subsystem")["serial_number"] = "OTHER"
    assert "--prune" in site.refusal()


def test_a_missing_file_fails_before_any_host_is_disturbed(site):
    io = site.subsystem(TWO).connect().io_queue()
    site.drop_export("two")
    site.calls["missing"] = call("bdev_aio_create", name="missing", filename=str(site.folder / "missing.img"))
    assert "No such file" in site.refusal("--prune")
    assert io.read(0, 1) == b"t" * 512


def test_a_failure_at_the_last_step_undoes_all_the_others(site):
    site.drop_export("two")
    site.add_export("new", "nqn.2026-01.org.example:three")
    site.params("one subsystem")["allow_any_host"] = False
    site.params("new listener")["listen_address"] = listen_address(("192.0.2.1", 4420))
    assert "192.0.2.1" in site.refusal("--prune")
    assert site.subsystem(TWO).connect().io_queue().read(0, 1) == b"t" * 512 and not site.target.waiting()


def test_a_ram_disk_that_has_been_written_is_never_removed(site):
    site.calls |= {
        "ram": call("bdev_malloc_create", name="ram", num_blocks=64, block_size=512),
        "on ram": namespace(ONE, "ram"),
    }
    site.apply()
    site.io.write(0, b"r" * 512, nsid=2)
    site.params("ram")["num_blocks"] = 128
    assert "only copy" in site.refusal()
    del site.calls["ram"], site.calls["on ram"]
    assert "note: bdev 'ram' stays" in site.apply("--prune")[1]
    site.subsystem(ONE).add_namespace("ram")
    assert site.io.read(0, 1, nsid=2) == b"r" * 512


def test_a_ram_disk_that_is_first_written_during_the_apply_stays(start_target):
    target = start_target()
    stuck = target.faulty(target.malloc())
    subsystem = target.export(stuck)
    io = subsystem.connect().io_queue()
    target.inject(stuck, "write")
    io.submit(nvme.write(0, b"r" * 512))
    assert io.is_quiet()
    with target.rpc_connection() as client:
        params = {"config": {"subsystems": []}, "prune": True}
        client.send({"id": 1, "method": "framework_apply_config", "params": params})
        wait_until(target.waiting, "the namespace drains")
        target.rpc("bdev_error_resume_pending", name=stuck)
        assert "only copy" in client.receive()["error"]["message"]
    assert subsystem.connect().io_queue().read(0, 1) == b"r" * 512


def test_an_undo_that_cannot_open_a_disk_again_says_so(site):
    site.params("two disk")["readonly"] = True
    with away(site.folder / "two.img"):
        said = site.run(status=1).stderr
        assert "nothing was changed" not in said and "bdev two" in site.target.waiting()
    assert site.subsystem(TWO).connect().io_queue().read(0, 1) == b"t" * 512


def test_an_undo_puts_back_no_part_of_what_another_client_has_deleted(start_target, disk_file):
    """A state file with a host and without its subsystem would stop the next start."""
    trap = Trap(FDATASYNC)
    target = start_target(prepare=trap.install)
    subsystem = target.export()
    config = target.configuration()
    unusable = listen_address(("192.0.2.1", 4420))
    failing = call("nvmf_subsystem_add_listener", nqn=subsystem.nqn, listen_address=unusable)
    config["subsystems"].append({"config": [failing]})
    subsystem.rpc("nvmf_subsystem_add_host", host=HOST)
    target.aio(disk_file)
    with ThreadPoolExecutor() as pool:
        with trap.holding(FDATASYNC) as next_call:
            change = pool.submit(target.rpc_error, "framework_apply_config", config=config, prune=True)
            next_call()
            subsystem.rpc("nvmf_delete_subsystem")
        assert change.result().reason == "not_found"
    assert not target.waiting() and "only a part could be undone" in change.result().message
    target.stop()
    trap.close()


def test_an_undo_keeps_what_waited_for_an_object_that_the_apply_added(start_target, tmp_path):
    state = tmp_path / "state"
    limit = call("bdev_set_qos_limit", name="absent", rw_ios_per_sec=1000)
    calls = [
        call("nvmf_create_transport", trtype="TCP"),
        limit,
        call("bdev_error_create", base_name="absent"),
    ]
    calls += [call("nvmf_create_subsystem", nqn=TWO), namespace(TWO, "EE_absent", nsid=1)]
    state.write_text(json.dumps({"format": "nvlane state", "version": 2, "calls": calls}))
    target = start_target("--state-file", state)
    before = target.configuration()
    unusable = listen_address(("192.0.2.1", 4420))
    calls = [calls[0], null("absent"), call("nvmf_create_subsystem", nqn=ONE)]
    calls.append(call("nvmf_subsystem_add_listener", nqn=ONE, listen_address=unusable))
    error = target.rpc_error("framework_apply_config", config={"subsystems": [{"config": calls}]})
    assert "nothing was changed" in error.message and "192.0.2.1" in error.message
    assert target.configuration() == before and {"limits absent", "bdev EE_absent"} <= set(target.waiting())


def test_a_host_that_the_file_has_dropped_is_noted(site):
    site.subsystem(TWO).rpc("nvmf_subsystem_add_host", host=HOST)
    assert site.apply() == [
        f"note: host '{TWO} {HOST}' is not in the file, and keeps its access until pruned"
    ]
    hang_up(site.target, "keeps its access")


@pytest.mark.parametrize("method", ["framework_load_config", "framework_apply_config"])
def test_a_host_that_connects_between_two_listeners_of_one_port_is_not_refused(start_target, method):
    trap, shared, other = Trap(LISTEN), ("127.0.0.1", free_port()), ("127.0.0.1", free_port())
    target = start_target(prepare=trap.install)
    calls = [call("nvmf_create_transport", trtype="tcp")]
    calls += [call("nvmf_create_subsystem", nqn=nqn, allow_any_host=True) for nqn in (ONE, TWO)]
    for nqn, address in ((ONE, shared), (ONE, other), (TWO, shared)):
        calls.append(call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=listen_address(address)))
    with ThreadPoolExecutor() as pool:
        with trap.holding(LISTEN) as next_call:
            change = pool.submit(target.rpc, method, config={"subsystems": [{"config": calls}]})
            next_call().proceed()
            next_call()
            host = pool.submit(Subsystem(target, TWO, shared).connect)
            assert not wait([host], 0.3).done
        assert change.result() and host.result()
    target.stop()
    trap.close()


def test_a_host_gets_a_new_key_and_the_old_one_goes(site):
    def key_call(name):
        return call("keyring_file_add_key", name=name, path=Key().write(site.folder / name))

    site.calls |= {
        "key": key_call("old"),
        "host": call("nvmf_subsystem_add_host", nqn=TWO, host=HOST, dhchap_key="old"),
    }
    site.apply()
    site.params("key")["path"] = key_call("moved")["params"]["path"]
    assert "another name" in site.refusal("--prune")
    site.calls["key"], site.params("host")["dhchap_key"] = key_call("new"), "new"
    site.apply("--prune")
    assert [key["name"] for key in site.target.rpc("keyring_get_keys")] == ["new"]
    assert site.subsystem(TWO).describe()["hosts"] == [{"nqn": HOST, "dhchap_key": "new"}]


def test_what_needs_a_restart_is_refused_or_noted(site):
    site.calls["tuning"] = call("sock_impl_set_options", impl_name="posix", recv_buf_size=4096)
    assert "only at a start" in site.apply()[0]
    site.calls["setting"] = call("nvmf_set_config", dhchap_digests=["sha512"])
    assert "restart the target" in site.refusal()
    del site.calls["setting"]
    site.params("transport")["max_queue_depth"] = 32
    assert "restart the target" in site.refusal()


def test_prune_to_nothing_and_back(start_target):
    target = start_target()
    subsystem = target.export(target.delay(target.null()))
    saved = target.configuration()
    subsystem.connect().io_queue().read(0, 1)
    target.rpc("framework_apply_config", config={"subsystems": []}, prune=True)
    assert (
        not target.rpc("nvmf_get_transports")
        and not target.rpc("bdev_get_bdevs")
        and not target.listening_ports()
    )
    target.rpc("framework_apply_config", config=saved)
    assert target.configuration() == saved and subsystem.connect().io_queue().read(0, 1) == bytes(512)


def test_an_apply_is_durable_and_leaves_a_waiting_disk_waiting(start_target, tmp_path):
    state = tmp_path / "state"
    site = Site(start_target, tmp_path, "--state-file", state)
    site.calls["new"] = null("new")
    site.apply()
    site.target.kill()
    with away(tmp_path / "two.img"):
        site.target = start_target("--state-file", state)
        site.io = site.subsystem(ONE).connect().io_queue()
        assert site.apply("--prune") == [] and "bdev two" in site.target.waiting()


def hang_up(target, words):
    before = target.log().count(words)
    target.process.send_signal(signal.SIGHUP)
    wait_until(lambda: not target.is_running() or target.log().count(words) > before, f"the log says {words}")
    assert target.is_running()


def test_sighup_applies_the_file_again_without_pruning(site):
    hang_up(site.target, "nothing to change")
    site.drop_export("two")
    site.calls["new"] = null("new")
    site.write()
    hang_up(site.target, "is applied, with 1 change")
    assert [bdev["name"] for bdev in site.target.rpc("bdev_get_bdevs")] == ["one", "two", "new"]
    site.path.write_text("{")
    hang_up(site.target, "not valid JSON")
    site.path.unlink()
    hang_up(site.target, "No such file")
    assert site.io.read(0, 1) == b"o" * 512


def test_sighup_has_no_effect_without_a_file_or_beside_a_state_file(start_target, tmp_path):
    hang_up(start_target(), "no file of -c")
    site = Site(start_target, tmp_path, "--state-file", tmp_path / "state")
    site.calls["new"] = null("new")
    site.write()
    hang_up(site.target, "the state file is in charge")
    assert len(site.target.rpc("bdev_get_bdevs")) == 2
