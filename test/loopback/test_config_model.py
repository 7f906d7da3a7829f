"""Random changes, late and swapped files, and kills, against a model of the configuration.

NVL_MODEL_SEEDS=FIRST-LAST runs other seeds. A failure prints the steps that led to it.
"""

import collections
import os
import random
import socket
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import dhchap, nvme
from harness.config_model import Machine, Model, Refused, lower_disk, parent_of
from harness.host import CommandFailed, Controller
from harness.rpc import request
from harness.target import Target, listen_address
from harness.util import MIB, free_port

FIRST_SEED, LAST_SEED = map(int, os.environ.get("NVL_MODEL_SEEDS", "1-4").split("-"))
STEPS = 150
HEALS_WITHIN = 10  # seconds
DISKS, KEYS = ("d0", "d1", "d2", "d3"), ("k0", "k1")
SUBSYSTEMS = [f"nqn.2026-01.org.example:s{number}" for number in range(2)]
HOSTS = [f"nqn.2026-01.org.example:h{number}" for number in range(2)]
NSIDS = (1, 2, 3, 4)
STATES = ("optimized", "non_optimized", "inaccessible")
LOOPBACK = "127.0.0.1"
LATENCIES = {f"{how}_{what}_latency": 0 for how in ("avg", "p99") for what in ("read", "write")}
NESTED = {
    "nvmf_subsystem_add_ns": ("namespace", ("nsid", "bdev_name", "no_auto_visible", "anagrpid")),
    "nvmf_discovery_add_referral": ("address", ("trtype", "adrfam", "traddr", "trsvcid")),
    "nvmf_subsystem_add_listener": ("listen_address", ("trtype", "adrfam", "traddr", "trsvcid")),
}
# By method: the type of the object, the parameters that name it, and the method that removes it.
NAMES = {
    "keyring_file_add_key": ("key", "name", "keyring_file_remove_key"),
    "bdev_set_qos_limit": ("limits", "name", None),
    "nvmf_create_transport": ("transport", "trtype", None),
    "nvmf_create_subsystem": ("subsystem", "nqn", "nvmf_delete_subsystem"),
    "nvmf_subsystem_add_host": ("host", "nqn host", "nvmf_subsystem_remove_host"),
    "nvmf_subsystem_add_ns": ("namespace", "nqn nsid", "nvmf_subsystem_remove_ns"),
    "nvmf_ns_add_host": ("namespace_host", "nqn nsid host", "nvmf_ns_remove_host"),
    "nvmf_discovery_add_referral": (
        "referral",
        "subnqn trtype traddr trsvcid",
        "nvmf_discovery_remove_referral",
    ),
    "nvmf_subsystem_add_listener": (
        "listener",
        "nqn trtype traddr trsvcid",
        "nvmf_subsystem_remove_listener",
    ),
} | {
    f"bdev_{kind}_create": ("bdev", "name", f"bdev_{kind}_delete")
    for kind in ("aio", "uring", "malloc", "null", "delay", "error")
}
SET_STATE = "nvmf_subsystem_listener_set_ana_state"


def key_of(params):
    kind, names, _ = NAMES[params["method"]]
    if "base_name" in params:
        return kind, "EE_" + params["base_name"]
    return kind, *(params[name] for name in names.split())


def shown(key):
    return key[0], " ".join(map(str, key[1:]))


def nest(params):
    """The parameters of the call that makes an object."""
    outer, members = NESTED.get(params["method"], (None, ()))
    call = {
        name: value for name, value in params.items() if name not in ("method", "exceptions") and value != ""
    }
    inner = {name: call.pop(name) for name in members if name in call}
    return call | ({outer: inner} if outer else {})


def file_of(model):
    calls = []
    for key in model.in_order():
        params = model.get(key)
        calls.append({"method": params["method"], "params": nest(params)})
        for group, state in params.get("exceptions", {}).items():
            calls.append(
                {"method": SET_STATE, "params": nest(params) | {"anagrpid": group, "ana_state": state}}
            )
    return {"subsystems": [{"subsystem": "nvmf", "config": calls}]}


def objects_of(configuration):
    objects = {}
    for call in (call for section in configuration["subsystems"] for call in section["config"]):
        params = {"method": call["method"]}
        for name, value in call["params"].items():
            params |= value if isinstance(value, dict) else {name: value}
        if call["method"] == SET_STATE:
            listener = objects[key_of(params | {"method": "nvmf_subsystem_add_listener"})]
            listener["exceptions"][params["anagrpid"]] = params["ana_state"]
            continue
        assert key_of(params) not in objects
        left_out = {"ana_state": "optimized", "exceptions": {}, "dhchap_key": ""}
        left_out |= {"no_auto_visible": False, "ana_reporting": False}
        objects[key_of(params)] = left_out | params
    return objects


def live_objects(target):
    """What the queries show of the live things themselves, in the model's terms."""
    live = {("key", row["name"]): row for row in target.rpc("keyring_get_keys") if not row.get("missing")}
    live |= {("transport", row["trtype"]): row for row in target.rpc("nvmf_get_transports")}
    for row in target.rpc("bdev_get_bdevs"):
        live["bdev", row["name"]] = row | row["driver_specific"].get(row["kind"], {})
        if row["assigned_rate_limits"]["rw_ios_per_sec"]:
            live["limits", row["name"]] = row["assigned_rate_limits"]
    for row in target.rpc("nvmf_discovery_get_referrals"):
        live["referral", row["subnqn"], "TCP", LOOPBACK, row["address"]["trsvcid"]] = row
    for row in target.rpc("nvmf_get_subsystems"):
        nqn = row["nqn"]
        live["subsystem", nqn] = row
        for host in row["hosts"]:
            live["host", nqn, host["nqn"]] = {"dhchap_key": host.get("dhchap_key", "")}
        live |= {("listener", nqn, "TCP", LOOPBACK, at["trsvcid"]): at for at in row["listen_addresses"]}
        for ns in row.get("namespaces", []):
            live |= {} if ns.get("waiting") else {("namespace", nqn, ns["nsid"]): ns}
            live |= {("namespace_host", nqn, ns["nsid"], host["nqn"]): {} for host in ns.get("hosts", [])}
    del live["subsystem", nvme.DISCOVERY_NQN]
    return live


def mismatches(model, saved, waiting, live):
    wanted = {key: thing.params for key, thing in model.things.items()}
    for key in wanted.keys() | saved.keys():
        if key not in wanted or not wanted[key].items() <= saved.get(key, {}).items():
            yield f"{key} is saved as {saved.get(key)}, not as {wanted.get(key)}"
    expected = {shown(key): reason for key, reason in model.waiting().items()}
    if waiting != expected:
        yield f"{waiting} wait, not {expected}"
    for key in live.keys() ^ {key for key, thing in model.things.items() if thing.is_live}:
        yield f"{key} is {'' if key in live else 'not '}live"
    for key in live.keys() & wanted.keys():
        if any(live[key].get(name, value) != value for name, value in wanted[key].items()):
            yield f"{key} is live as {live[key]}, not as {wanted[key]}"


@dataclass
class Change:
    method: str
    params: dict
    effect: object  # takes a model, and changes it or raises Refused
    reopens: frozenset = frozenset()  # what it may have removed and made again when it fails


class Admin:
    """Thinks up changes, most of which can succeed."""

    def __init__(self, rng, directory, taken_port):
        self.rng, self.taken_port = rng, taken_port
        self.images = [str(directory / f"image{number}") for number in range(5)]
        self.key_files = [str(directory / f"key{number}") for number in range(2)]
        self.ports = [str(free_port()) for _ in range(2)]
        self.has_swapped = False

    def name(self, model, kind, others):
        names = [key[1] for key in model.keys(kind)]
        return self.rng.choice(names if names and self.rng.random() < 0.9 else others)

    def unused_disk(self, model):
        used = {lower_disk(thing.params) for thing in model.things.values()}
        free = [name for _, name in model.keys("bdev") if name not in used]
        return self.rng.choice(free) if free and self.rng.random() < 0.8 else self.name(model, "bdev", DISKS)

    def plain_disk(self, model, name):
        """Two disks never name one path. A UUID is derived from the file, so after a swap it is given."""
        kind = self.rng.choice(("aio", "aio", "aio", "uring", "malloc", "null"))
        params = {"method": f"bdev_{kind}_create", "name": name}
        taken = {thing.params.get("filename") for key, thing in model.things.items() if key != ("bdev", name)}
        if kind in ("malloc", "null"):
            return params | {"block_size": 512, "num_blocks": self.rng.choice((64, 128))}
        params["filename"] = self.rng.choice([path for path in self.images if path not in taken])
        return params | ({"uuid": str(uuid.uuid5(uuid.NAMESPACE_OID, name))} if self.has_swapped else {})

    def stacked_disk(self, model):
        lower = self.unused_disk(model)
        if lower in DISKS and self.rng.random() < 0.5:
            return {
                "method": "bdev_delay_create",
                "name": "slow_" + lower,
                "base_bdev_name": lower,
            } | LATENCIES
        return {"method": "bdev_error_create", "base_name": lower[-10:]}

    def namespace(self, model, nqn):
        params = {"method": "nvmf_subsystem_add_ns", "nqn": nqn, "nsid": self.rng.choice(NSIDS)}
        params |= {"bdev_name": self.unused_disk(model), "no_auto_visible": self.rng.random() < 0.3}
        return params | ({"anagrpid": self.rng.choice(NSIDS)} if reports_ana(model, nqn) else {})

    def new_object(self, model):
        rng, nqn = self.rng, self.name(model, "subsystem", SUBSYSTEMS)
        host = {"nqn": nqn, "host": rng.choice(HOSTS)}
        port = self.taken_port if rng.random() < 0.2 else rng.choice(self.ports)
        address = listen_address((LOOPBACK, port))
        subsystem = {"nqn": rng.choice(SUBSYSTEMS), "max_namespaces": len(NSIDS), "serial_number": "first"}
        subsystem |= {"allow_any_host": rng.random() < 0.8, "ana_reporting": rng.random() < 0.7}
        listener = {"nqn": nqn, "ana_state": rng.choice(STATES[:1] * 4 + STATES), "exceptions": {}} | address
        nsid = rng.choice([key[2] for key in model.keys("namespace")] or NSIDS)
        choices = [
            (5, self.plain_disk(model, rng.choice(DISKS))),
            (2, self.stacked_disk(model)),
            (6, self.namespace(model, nqn)),
            (
                1,
                {
                    "method": "keyring_file_add_key",
                    "name": rng.choice(KEYS),
                    "path": rng.choice(self.key_files),
                },
            ),
            (0.2 if model.keys("transport") else 9, {"method": "nvmf_create_transport", "trtype": "TCP"}),
            (1 if model.keys("subsystem") else 9, {"method": "nvmf_create_subsystem"} | subsystem),
            (2, {"method": "nvmf_subsystem_add_host", "dhchap_key": self.key_name(model)} | host),
            (2, {"method": "nvmf_ns_add_host", "nsid": nsid} | host),
            (0.5, {"method": "nvmf_discovery_add_referral", "subnqn": nqn} | address),
            (4, {"method": "nvmf_subsystem_add_listener"} | listener),
        ]
        return rng.choices([params for _, params in choices], [weight for weight, _ in choices])[0]

    def key_name(self, model):
        return self.rng.choice(("", self.name(model, "key", KEYS)))

    def addition(self, model):
        params = self.new_object(model)
        again = [key for key, thing in model.things.items() if thing.came_late or not thing.is_live]
        again = [key for key in again if key[0] != "limits" and not self.has_swapped]
        if again and self.rng.random() < 0.2:  # as a script would that does not know of the state file
            params = model.get(self.rng.choice(again))
        key, call = key_of(params), nest(params)
        free = [nsid for nsid in NSIDS if (*key[:2], nsid) not in model.things]
        if key[0] == "namespace" and free[:1] == [key[2]]:
            del call["namespace"]["nsid"]
        return Change(params["method"], call, lambda model: model.add(key, params))

    def removal(self, model):
        things = [thing.params for thing in model.things.values() if NAMES[thing.params["method"]][2]]
        params = self.rng.choice(things) if things and self.rng.random() < 0.9 else self.new_object(model)
        key = key_of(params)
        params = model.get(key) if key in model.things else params
        _, names, method = NAMES[params["method"]]
        if not method or (key[0] == "namespace_host" and key not in model.things):
            return self.addition(model)
        call = dict(zip(names.split(), key[1:], strict=True))
        if "traddr" in call:
            call = nest(call | {"method": params["method"]})
        return Change(method, call, lambda model: model.remove(key))

    def limits(self, model):
        params = {
            "name": self.name(model, "bdev", DISKS),
            "rw_ios_per_sec": self.rng.choice((0, 10000, 20000)),
        }
        key = "limits", params["name"]

        def effect(model):
            model.get(parent_of(key))
            if key not in model.things and params["rw_ios_per_sec"]:
                model.add(key, {"method": "bdev_set_qos_limit"} | params)
            elif params["rw_ios_per_sec"]:
                model.update(key, **params)
            elif key in model.things:
                model.remove(key)

        return Change("bdev_set_qos_limit", params, effect)

    def update(self, model):
        keys = [key for key in model.things if key[0] in ("subsystem", "host")]
        keys += [
            key for key in model.keys("namespace") + model.keys("listener") if reports_ana(model, key[1])
        ]
        if not keys:
            return self.addition(model)
        key = self.rng.choice(keys)
        if key[0] == "listener":
            return self.ana_change(model, key)
        method, changes = {
            "subsystem": ("nvmf_subsystem_allow_any_host", {"allow_any_host": self.rng.random() < 0.7}),
            "host": ("nvmf_subsystem_set_keys", {"dhchap_key": self.key_name(model)}),
            "namespace": ("nvmf_subsystem_set_ns_ana_group", {"anagrpid": self.rng.choice(NSIDS)}),
        }[key[0]]
        names = dict(zip(NAMES[model.get(key)["method"]][1].split(), key[1:], strict=True))
        return Change(
            method, nest(names | changes | {"method": method}), lambda model: model.update(key, **changes)
        )

    def ana_change(self, model, key):
        params, state, group = model.get(key), self.rng.choice(STATES), self.rng.choice((0, *NSIDS))
        states = (params["exceptions"] | {group: state}).items()
        changes = {"exceptions": {group: state for group, state in states if state != params["ana_state"]}}
        if not group:
            changes = {"ana_state": state, "exceptions": {}}
        call = nest(params) | {"ana_state": state, "anagrpid": group}
        return Change(SET_STATE, call, lambda model: model.update(key, **changes))

    def acceptance(self, model):
        waiting = [key for key in model.waiting() if key[0] == "bdev"]
        key = self.rng.choice([*waiting * 4, ("bdev", self.name(model, "bdev", DISKS))])
        return Change(
            "bdev_accept_replacement", {"name": key[1]}, lambda model: model.accept_replacement(key)
        )

    def rewrite(self, draft):
        """An edit of a file that no single call could make."""
        key = self.rng.choice(list(draft.things))
        if self.rng.random() < 0.3:
            draft.drop(key)
        elif key[0] == "bdev" and key[1] in DISKS:
            draft.things[key].params = self.plain_disk(draft, key[1])
        elif key[0] == "subsystem":
            draft.update(key, serial_number=self.rng.choice(("first", "second")))
        elif key[0] == "key":
            draft.update(key, path=self.rng.choice(self.key_files))
        elif key[0] == "namespace":
            draft.drop(key)
            draft.add(key, self.namespace(draft, key[1]) | {"nsid": key[2]})

    def application(self, model):
        draft, prune = model.draft(), self.rng.random() < 0.6
        for _ in range(self.rng.randrange(8)):
            try:
                if draft.things and self.rng.random() < 0.5:
                    self.rewrite(draft)
                else:
                    self.rng.choice((self.addition, self.addition, self.update, self.limits))(draft).effect(
                        draft
                    )
            except Refused:
                continue
        if draft.keys("subsystem") and draft.keys("transport") and self.rng.random() < 0.25:
            last = {"method": "nvmf_subsystem_add_listener", "nqn": draft.keys("subsystem")[0][1]}
            last |= listen_address((LOOPBACK, self.taken_port))
            if key_of(last) not in draft.things:
                draft.add(key_of(last), last)  # it fails when all else has been done
        try:
            reopens = frozenset(model.removals(draft, prune))
        except Refused:
            reopens = frozenset()
        call = {"config": file_of(draft), "prune": prune}
        return Change("framework_apply_config", call, lambda model: model.apply(draft, prune), reopens)

    def change(self, model):
        weights = {self.addition: 12, self.removal: 2, self.limits: 1, self.update: 3, self.application: 4}
        weights[self.acceptance] = 2 if model.waiting() else 0.2
        return self.rng.choices(list(weights), list(weights.values()))[0](model)


def reports_ana(model, nqn):
    return ("subsystem", nqn) in model.things and model.get(("subsystem", nqn))["ana_reporting"]


class Run:
    def __init__(self, seed, directory, taken_port):
        self.rng, self.state = random.Random(seed), directory / "state.json"
        self.admin = Admin(self.rng, directory, taken_port)
        self.model, self.target = Model(Machine({}, taken_port)), None
        self.moved_away, self.counts = {}, collections.Counter()
        for path in self.admin.images:
            self.model.machine.files[path] = path.encode()[-512:].ljust(512)
            Path(path).write_bytes(self.model.machine.files[path])
            os.truncate(path, MIB)
        for path in self.admin.key_files:
            self.model.machine.files[path] = dhchap.Key().write(Path(path))

    def expect(self, *candidates):
        """Waits until the daemon matches one of these models, and goes on with that one."""
        deadline = time.monotonic() + HEALS_WITHIN
        for model in candidates:
            model.heal()
        while True:
            rows = self.target.rpc("framework_get_waiting")
            waiting = {(row["type"], row["name"]): row["reason"] for row in rows}
            seen = objects_of(self.target.configuration()), waiting, live_objects(self.target)
            faults = [list(mismatches(model, *seen)) for model in candidates]
            if [] in faults:
                self.model = candidates[faults.index([])]
                return
            assert waiting and time.monotonic() < deadline, f"{faults}\n{rows}"
            time.sleep(0.05)

    def predict(self, change):
        """The model after a change, what the change gives, and the reasons for which it may fail."""
        after = self.model.copy()
        try:
            return after, change.effect(after), None
        except Refused as refusal:
            return self.model.copy(), None, refusal.reasons

    def send(self, method, params):
        print(method, params)
        with self.target.rpc_connection() as connection:
            connection.send(request(method, params))
            reply = connection.receive()
        assert reply, "the daemon has gone"
        return reply

    def call(self):
        change = self.admin.change(self.model)
        after, changed, reasons = self.predict(change)
        if changed and self.rng.random() < 0.2:
            self.check_plan(self.send(change.method, change.params | {"dry_run": True}), changed)
            self.expect(self.model)
        reply = self.send(change.method, change.params)
        self.counts["refused" if reasons else "made"] += 1
        if reasons:
            assert "error" in reply and reply["error"]["data"]["reason"] in reasons, (reply, reasons)
            after.reopen(change.reopens)
            was_late = any(self.model.things[key].came_late for key in change.reopens)
            self.expect(after, self.model)  # a failed apply may or may not have come to its removals
            if was_late:  # no query tells whether such an object still counts as late
                self.restart()
            return
        assert "result" in reply, reply
        self.expect(after)
        if changed is not None:
            self.check_plan(reply, changed)
            self.check_plan(self.send(change.method, change.params), set())

    def check_plan(self, reply, changed):
        assert "result" in reply, reply
        listed = [(row["type"], row["name"]) for row in reply["result"]["changes"]]
        assert sorted(listed) == sorted(map(shown, changed))

    def start(self, *candidates):
        self.target = Target("--state-file", self.state, reactors=1).start()
        for model in candidates:
            model.reopen(model.things.keys())
        self.expect(*candidates)

    def stop(self, is_kill):
        print("kill" if is_kill else "stop")
        self.target.kill() if is_kill else self.target.stop()
        self.target.check_log()

    def restart(self):
        self.stop(self.rng.random() < 0.7)
        for _ in range(self.rng.randrange(3)):
            self.move_files()
        self.start(self.model)

    def kill_in_call(self):
        change = self.admin.change(self.model)
        after, _, _ = self.predict(change)
        print("to be cut short:", change.method, change.params)
        with self.target.rpc_connection() as connection:
            connection.send(request(change.method, change.params))
            time.sleep(self.rng.random() ** 3 / 200)
            self.stop(is_kill=True)
            is_answered = connection.receive()
        self.start(after, *([] if is_answered else [self.model]))

    def move_files(self):
        files, rng = self.model.machine.files, self.rng
        images = [path for path in self.admin.images if path in files]
        if self.moved_away and rng.random() < 0.5:
            path = rng.choice(sorted(self.moved_away))
            print("back:", path)
            os.rename(path + ".away", path)
            files[path] = self.moved_away.pop(path)
        elif len(images) > 1 and rng.random() < 0.25:
            one, other = rng.sample(images, 2)
            print("swapped:", one, other)
            for source, destination in ((one, one + ".away"), (other, one), (one + ".away", other)):
                os.rename(source, destination)
            files[one], files[other], self.admin.has_swapped = files[other], files[one], True
        elif files:
            path = rng.choice(sorted(files))
            print("away:", path)
            os.rename(path, path + ".away")
            self.moved_away[path] = files.pop(path)

    def move_files_meanwhile(self):
        self.move_files()
        self.expect(self.model)

    def visit(self):
        """One host connects to one listener, and reads every namespace that is served to it."""
        if not self.model.keys("listener"):
            return
        key, host = self.rng.choice(self.model.keys("listener")), self.rng.choice(HOSTS)
        nqn, listed = key[1], self.model.things.get(("host", key[1], host))
        is_let_in = (
            not listed.params["dhchap_key"] if listed else self.model.get(parent_of(key))["allow_any_host"]
        )
        if not is_let_in:
            with pytest.raises(CommandFailed):
                Controller((LOOPBACK, int(key[-1])), nqn, host).close()
            return
        visible = [
            ns
            for ns in sorted(self.model.keys("namespace"))
            if ns[1] == nqn
            and (
                not self.model.get(ns)["no_auto_visible"]
                or ("namespace_host", *ns[1:], host) in self.model.things
            )
        ]
        with Controller((LOOPBACK, int(key[-1])), nqn, host) as controller:
            assert controller.active_namespaces() == [ns[2] for ns in visible]
            queue = controller.io_queue()
            for ns in visible:
                if self.model.things[ns].is_live:
                    self.check_data(queue, self.model.get(key), ns)

    def check_data(self, queue, listener, ns):
        disk = self.model.things[self.model.stack(ns)[-1]]
        if (
            listener["exceptions"].get(self.model.get(ns).get("anagrpid"), listener["ana_state"])
            == "inaccessible"
        ):
            assert queue.status(nvme.read(0, 1, ns[2])) == nvme.Status.ANA_INACCESSIBLE
            return
        assert queue.read(0, 1, ns[2]) == (disk.data or bytes(512)), ns
        self.counts["read"] += 1
        if disk.params["method"] == "bdev_malloc_create" and self.rng.random() < 0.1:
            disk.data = self.rng.randbytes(512)
            queue.write(0, disk.data, ns[2])

    def go(self):
        self.start(self.model)
        steps = {self.call: 86, self.restart: 5, self.kill_in_call: 4, self.move_files_meanwhile: 5}
        for step in self.rng.choices(list(steps), list(steps.values()), k=STEPS):
            step()
            self.visit()
        self.stop(is_kill=False)


@pytest.mark.parametrize("seed", range(FIRST_SEED, LAST_SEED + 1))
def test_the_daemon_follows_the_model(seed, tmp_path):
    with socket.create_server((LOOPBACK, free_port())) as squatter:
        run = Run(seed, tmp_path, str(squatter.getsockname()[1]))
        try:
            run.go()
        finally:
            if run.target:
                run.target.kill()
                print(run.target.log(), run.counts)
    assert run.counts["made"] and run.counts["refused"]
