"""The keyring, and DH-HMAC-CHAP in the target and the initiator."""

import json
import signal
import subprocess

import pytest
from harness import dhchap, nvme, remote, sharing
from harness.dhchap import Key, Refused, Transaction
from harness.host import HOST_NQN, Closed, CommandFailed, Queue
from harness.nvme import Feature, Property, Status
from harness.target import BINARY, CHOOSE_SOCKETS, listen_address, nvlane_client
from harness.util import PATIENCE, free_port, wait_until

BLOCK = bytes(range(256)) * 2
COMMAND_INTERRUPTED = 0x21


class Guarded:
    """A subsystem that is open to any host, and has keys for one."""

    def __init__(self, target, folder, **subsystem):
        self.target, self.folder, self.keys = target, folder, {}
        self.subsystem = target.export(target.malloc(), **subsystem)
        self.nqn, self.address = self.subsystem.nqn, self.subsystem.address
        self.key, self.ctrlr_key = self.add_key("host", Key(1)), self.add_key("ctrlr", Key(3, 64))
        self.subsystem.rpc("nvmf_subsystem_add_host", host=HOST_NQN, **self.names)

    names = {"dhchap_key": "host", "dhchap_ctrlr_key": "ctrlr"}  # noqa: RUF012

    def add_key(self, name, key):
        self.keys[name] = key
        self.target.rpc("keyring_file_add_key", name=name, path=key.write(self.folder / name))
        return key

    def set_keys(self, **names):
        self.subsystem.rpc("nvmf_subsystem_set_keys", host=HOST_NQN, **names)

    def transaction(self, queue, **options):
        return Transaction(queue, HOST_NQN, self.nqn, **{"key": self.key} | options)

    def unproven(self):
        return self.subsystem.connect(enable=False)

    def controller(self):
        host = self.unproven()
        self.transaction(host.admin).run()
        host.enable()
        return host

    def io_queue(self, host):
        queue = host.io_queue()
        self.transaction(queue).run()
        return queue

    def expect_log(self, *words):
        def has_line():
            return any(all(word in line for word in words) for line in self.target.log().splitlines())

        wait_until(has_line, f"the log has {words}")

    def attach(self, **names):
        return remote.queue_to(self.target, self, hostnqn=HOST_NQN, **names)


@pytest.fixture
def guard(own_target, tmp_path):
    made = []

    def start(*flags, subsystem=None, **options):
        made.append(Guarded(own_target(*flags, **options), tmp_path, **subsystem or {}))
        return made[-1]

    yield start
    for each in made:
        said = each.target.log()
        if each.target.is_running():
            queries = ("keyring_get_keys", "nvmf_get_subsystems", "bdev_nvme_get_controllers")
            said += json.dumps([each.target.configuration(), *map(each.target.rpc, queries)])
        for key in each.keys.values():
            assert key.digits[:16] not in said.replace("\\", "") and key.secret.hex()[:16] not in said.lower()


@pytest.fixture
def guarded(guard):
    return guard()


def expect_refusal(queue, explanation, step):
    with pytest.raises(Refused) as refusal:
        step()
    assert refusal.value.args == (explanation,)
    queue.wait_closed()


def expect_to_be_sent_away(guarded):
    """Linux tries again after this. After a failed authentication it would drop its disks."""
    with pytest.raises(CommandFailed) as refusal:
        guarded.unproven()
    assert refusal.value.status == nvme.Status.CONNECT_BUSY


def test_bad_key_files_are_refused_without_being_quoted(guarded, tmp_path):
    key, path = Key(), tmp_path / "bad"
    guarded.keys["bad"] = key
    damaged = key.text[:-9] + "AB"[key.text[-9] == "A"] + key.text[-8:]
    for text, cause in [
        (damaged, "CRC"),
        (key.text[:-1], "colon"),
        (key.text + "x", "colon"),
        (key.text.replace(":00:", ":04:"), "hash"),
        (Key(length=16).text, "length"),
        (Key(2, 32, "NVMeTLSkey-1").text, "length"),
        ("DHHC-1:00::", "length"),
        (key.digits, "no key"),
        ("", "no key"),
        (key.text * 9, "one line"),
    ]:
        key.write(path)
        path.write_text(text)
        assert cause in (
            said := guarded.target.rpc_error("keyring_file_add_key", name="k", path=str(path)).message
        )
        assert key.digits[:16] not in said
    key.write(path)
    path.chmod(0o640)
    for name, where, cause in [
        ("k", path, "chmod 600"),
        ("k", tmp_path, "regular file"),
        ("k", tmp_path / "none", "No such file"),
        ("k", "host", "absolute"),
        ("k", key.text, "a key itself"),
        ("host", tmp_path / "ctrlr", "already exists"),
    ]:
        said = guarded.target.rpc_error("keyring_file_add_key", name=name, path=str(where)).message
        assert cause in said and key.digits[:16] not in said
    assert [row["name"] for row in guarded.target.rpc("keyring_get_keys")] == ["host", "ctrlr"]


def test_keys_are_counted_and_of_one_kind(guarded, tmp_path):
    target = guarded.target
    guarded.add_key("tls", Key(1, 32, "NVMeTLSkey-1"))
    row = {"name": "host", "module": "keyring_file", "removed": False, "probed": False, "refcnt": 2}
    assert target.rpc("keyring_get_keys")[0] == row | {"path": str(tmp_path / "host")}
    assert "in use" in target.rpc_error("keyring_file_remove_key", name="host").message
    for names, cause in [
        ({"dhchap_key": "tls"}, "is a TLS key"),
        ({"dhchap_key": "none"}, "not in the keyring"),
        ({"dhchap_key": guarded.key.text}, "a key itself"),
        ({"dhchap_ctrlr_key": "ctrlr"}, "needs dhchap_key"),
    ]:
        assert (
            cause
            in target.rpc_error("nvmf_subsystem_set_keys", nqn=guarded.nqn, host=HOST_NQN, **names).message
        )
    assert guarded.subsystem.describe()["hosts"] == [{"nqn": HOST_NQN} | guarded.names]
    target.cli(nvlane_client(), f"nvmf_subsystem_set_keys {guarded.nqn} {HOST_NQN} --dhchap-key ctrlr")
    target.rpc("keyring_file_remove_key", name="host")
    guarded.subsystem.rpc("nvmf_subsystem_remove_host", host=HOST_NQN)
    target.rpc("keyring_file_remove_key", name="ctrlr")


def test_a_key_in_the_wrong_place_is_not_repeated(guarded):
    text = guarded.key.text
    for slip in [{"dhchap_key": text + "\n"}, {"dhchap_key": [text]}, {"host": text}, {"secret": text}]:
        params = {"nqn": guarded.nqn, "host": HOST_NQN + "2"} | slip
        said = guarded.target.rpc_error("nvmf_subsystem_add_host", **params).message
        assert "a key itself" in said and guarded.key.digits[:16] not in said.replace("\\", "")


def test_a_misspelt_guard_is_not_passed_over(guarded):
    adding = {"nqn": guarded.nqn, "host": HOST_NQN + "2"}
    listening = {"nqn": guarded.nqn, "listen_address": listen_address(("127.0.0.1", free_port()))}
    for method, params in [
        *(
            ("nvmf_subsystem_add_host", adding | {slip: "host"})
            for slip in ("dhcap_key", "dhchap_secret", "pks")
        ),
        ("nvmf_subsystem_add_listener", listening | {"secure-channel": True}),
    ]:
        assert "unknown parameter" in guarded.target.rpc_error(method, **params).message
    guarded.target.rpc("nvmf_subsystem_add_host", **adding, of_a_later_release=1)


ADD, SET = "nvmf_subsystem_add_host", "nvmf_subsystem_set_keys"
SLIPS = {
    "unknown key": [(ADD, {"dhchap_key": "hots"})],
    "misspelt parameter": [(ADD, {"dhcap_key": "host"})],
    "wrong type": [(ADD, {"dhchap_key": ["host"]})],
    "other target": [(ADD, {"dhchap_key": "host", "tgt_name": "other"})],
    "listed before": [(ADD, {}), (ADD, {"dhchap_key": "host"})],
    "unknown new key": [(ADD, {}), (SET, {"dhchap_key": "hots"})],
    "misspelt new key": [(ADD, {}), (SET, {"dhcap_key": "host"})],
    "never listed": [(SET, {"dhchap_key": "host"})],
}


def stop_and_save(guarded, config, host_calls):
    """Writes its configuration, with these calls in place of the one that adds the host."""
    sections = [
        {"subsystem": name, "config": guarded.target.rpc("framework_get_config", name=name)}
        for name in ("keyring", "bdev", "nvmf")
    ]
    guarded.target.stop()
    calls = [call for call in sections[-1]["config"] if call["method"] != ADD]
    names = {"nqn": guarded.nqn, "host": HOST_NQN}
    sections[-1]["config"] = calls + [
        {"method": name, "params": params | names | params} for name, params in host_calls
    ]
    config.write_text(json.dumps({"subsystems": sections}))
    return config


def test_ignored_errors_that_weaken_no_host_shut_none_out(guarded, own_target, tmp_path):
    calls = [(ADD, guarded.names)] * 2 + [(ADD, {"host": guarded.key.text}), (ADD, {"nqn": None})]
    config = stop_and_save(guarded, tmp_path / "config.json", calls)
    guarded.target = guarded.subsystem.target = own_target("-c", config, "--json-ignore-init-errors")
    assert guarded.subsystem.describe()["hosts"] == [{"nqn": HOST_NQN} | guarded.names]
    guarded.controller()


@pytest.mark.parametrize("slip", SLIPS)
def test_an_ignored_error_about_a_key_lets_nobody_in(guarded, own_target, tmp_path, slip):
    config, state = stop_and_save(guarded, tmp_path / "config.json", SLIPS[slip]), tmp_path / "state.json"
    for flags in [("-c", config, "--json-ignore-init-errors"), ()]:
        guarded.target = guarded.subsystem.target = own_target("--state-file", state, *flags)
        expect_to_be_sent_away(guarded)
        guarded.target.stop()


def test_a_key_that_is_missing_at_a_restore_lets_nobody_in(guard, own_target, tmp_path):
    state = tmp_path / "state.json"
    guarded = guard("--state-file", state, startup=CHOOSE_SOCKETS)
    guarded.target.stop()
    assert guarded.key.digits[:16] not in state.read_text().replace("\\", "")
    (tmp_path / "host").unlink()
    subprocess.run([BINARY, "--check-config", state], check=True, timeout=PATIENCE)
    guarded.target = guarded.subsystem.target = own_target("--state-file", state)
    assert guarded.target.rpc("keyring_get_keys")[0]["missing"]
    expect_to_be_sent_away(guarded)
    guarded.add_key("host", guarded.key)
    guarded.controller()


def test_every_hash_group_and_transform(guarded):
    for group, name in enumerate(dhchap.GROUPS):
        for digest in dhchap.HASHES:
            key = guarded.add_key(f"{name}-{digest}", Key((group + digest) % 4, 32 + 16 * (group % 3)))
            guarded.set_keys(dhchap_key=f"{name}-{digest}", dhchap_ctrlr_key="ctrlr")
            ctrlr_key = guarded.ctrlr_key if (group + digest) % 2 else None
            offers = {"hashes": (*range(digest, 0, -1), 200), "groups": (200, *range(group + 1))}
            with guarded.unproven() as host:
                guarded.transaction(host.admin, key=key, ctrlr_key=ctrlr_key, **offers).run()
                host.enable()
                (row,) = (row for row in guarded.subsystem.qpairs() if row["cntlid"] == host.cntlid)
                assert row["auth"] == {"state": "completed", "digest": dhchap.HASHES[digest], "dhgroup": name}


def test_nothing_is_served_before_the_last_message(guarded):
    host = guarded.controller()
    admin_commands = [nvme.property_get(Property.CAP), nvme.keep_alive(), nvme.identify(1)]
    for queue, commands in [
        (guarded.unproven().admin, admin_commands),
        (host.io_queue(), [nvme.read(0, 1), nvme.write(0, BLOCK), host.connect_command(qid=2)]),
    ]:
        transaction = guarded.transaction(queue, ctrlr_key=guarded.ctrlr_key)
        assert {queue.status(command) for command in commands} == {dhchap.REQUIRED}
        reply = transaction.begin()
        assert {queue.status(command) for command in commands} == {dhchap.REQUIRED}
        transaction.reply(reply)
        assert {queue.status(command) for command in commands} == {dhchap.REQUIRED}
        assert [row["state"] for row in guarded.subsystem.qpairs()].count("authenticating") >= 1
        queue.run(transaction.success())
        queue.run(commands[0])
    assert queue.read(0, 1) == bytes(512)
    guarded.subsystem.connect(hostnqn="nqn.2025-01.org.example:anyone").io_queue().read(0, 1)


def test_wrong_and_missing_keys_are_logged(guarded):
    queue = guarded.unproven().admin
    expect_refusal(queue, dhchap.FAILED, guarded.transaction(queue, key=Key(1), groups=(1,)).run)
    guarded.expect_log(HOST_NQN, "does not match dhchap_key")
    guarded.unproven().close()
    guarded.expect_log(HOST_NQN, "may lack its key")
    queue = guarded.unproven().admin
    transaction = guarded.transaction(queue, ctrlr_key=guarded.ctrlr_key)
    transaction.reply(transaction.begin())
    queue.run(dhchap.send(transaction.header(0, 0xF0) + b"\1\1"))
    queue.wait_closed()
    guarded.expect_log(HOST_NQN, "rejects dhchap_ctrlr_key")
    guarded.set_keys(dhchap_key="host")
    queue = guarded.unproven().admin
    expect_refusal(queue, dhchap.FAILED, guarded.transaction(queue, ctrlr_key=guarded.ctrlr_key).run)
    guarded.expect_log(HOST_NQN, "no dhchap_ctrlr_key")


def test_bad_negotiations(guard):
    limits = {"dhchap_digests": ["sha256", "sha384"], "dhchap_dhgroups": ["null", "ffdhe2048"]}
    guarded = guard(startup=[("nvmf_set_config", limits)])
    chosen = guarded.transaction(guarded.unproven().admin, hashes=(1, 2, 3), groups=range(6)).run()
    assert (chosen.hash, chosen.group) == (2, 1)
    for place, value, explanation in [
        (slice(0, 2), b"\1\2", dhchap.BAD_MESSAGE),
        (slice(0, 2), b"\1\4", dhchap.BAD_MESSAGE),
        (6, 1, dhchap.NO_CONCATENATION),
        (7, 0, dhchap.NO_PROTOCOL),
        (7, 255, dhchap.BAD_PAYLOAD),
        (8, 2, dhchap.NO_PROTOCOL),
        (10, 31, dhchap.BAD_PAYLOAD),
        (12, 3, dhchap.NO_HASH),
        (12, 0, dhchap.NO_HASH),
        (42, 2, dhchap.NO_GROUP),
        (slice(4, None), b"", dhchap.BAD_PAYLOAD),
    ]:
        transaction = guarded.transaction(guarded.unproven().admin)
        message = transaction.negotiation()
        message[place] = value
        expect_refusal(transaction.queue, explanation, lambda t=transaction, m=message: t.ask(m))


def test_bad_replies(guarded):
    modulus = dhchap.prime(1)
    values = [number.to_bytes(256, "big") for number in (0, 1, modulus - 1, modulus, 2**2048 - 1)]
    for place, value in [
        *((slice(80, None), value) for value in values),
        (4, 0),
        (6, 255),
        (8, 2),
        (slice(10, 12), b"\0\0"),
        (slice(12, 16), bytes(4)),
        (slice(-1, None), b""),
        (slice(48, 80), None),  # the target's own challenge
    ]:
        transaction = guarded.transaction(guarded.unproven().admin, groups=(1,), ctrlr_key=guarded.ctrlr_key)
        message = transaction.begin()
        message[place] = transaction.challenge if value is None else value
        expect_refusal(transaction.queue, dhchap.BAD_PAYLOAD, lambda t=transaction, m=message: t.ask(m))


def test_a_reply_cannot_be_used_again(guarded):
    first, second = (guarded.transaction(guarded.unproven().admin) for _ in range(2))
    reply = first.begin()
    second.begin()
    first.reply(reply)
    expect_refusal(second.queue, dhchap.FAILED, lambda: second.reply(reply))


def test_commands_out_of_order(guarded):
    assert guarded.subsystem.queue().status(dhchap.receive()) == Status.SEQUENCE_ERROR
    sample = guarded.transaction(None)
    negotiate, receive = dhchap.send(sample.negotiation()), dhchap.receive()
    for *steps, last, status in [
        (receive, Status.SEQUENCE_ERROR),
        (negotiate, sample.success(), Status.SEQUENCE_ERROR),
        (negotiate, receive, receive, Status.SEQUENCE_ERROR),
        (negotiate, receive, sample.success(), sample.success(), Status.SEQUENCE_ERROR),
        (negotiate, dhchap.receive(16), Status.INVALID_FIELD),
    ]:
        queue = guarded.unproven().admin
        for step in steps:
            queue.run(step)
        assert queue.status(last) == status
        queue.wait_closed()
    queue = guarded.unproven().admin
    assert queue.status(nvme.Command(nvme.FABRICS, 5, (0, 8), bytes(8))) == Status.INVALID_FIELD
    assert queue.status(dhchap.receive(16384)) == Status.INVALID_FIELD
    guarded.transaction(queue).run()


def test_hosts_that_leave_during_the_arithmetic(guarded):
    for _ in range(20):
        with guarded.unproven() as host:
            host.admin.run(dhchap.send(guarded.transaction(None, groups=(5,)).negotiation()))
            host.admin.submit_all([dhchap.receive(), dhchap.receive()])
    wait_until(lambda: guarded.target.connection_count() == 0, "every connection is freed")
    guarded.controller()


def test_io_goes_on_through_a_change_of_keys_and_ends_with_a_failure(guarded):
    host = guarded.controller()
    queue, other = guarded.io_queue(host), guarded.io_queue(host)
    begun = guarded.transaction(other)
    stale = begun.begin()
    new = guarded.add_key("new", Key(2, 48))
    guarded.set_keys(dhchap_key="new")
    guarded.target.rpc("keyring_file_remove_key", name="host")
    expect_refusal(other, dhchap.FAILED, lambda: begun.reply(stale))

    transaction = guarded.transaction(queue, key=new, groups=(2,))
    reply = transaction.begin()
    queue.write(0, BLOCK)
    transaction.reply(reply)
    assert queue.read(0, 1) == BLOCK
    expect_refusal(host.admin, dhchap.FAILED, guarded.transaction(host.admin).run)
    queue.wait_closed()


def test_an_unproven_queue_holds_no_place(guard):
    guarded = guard(transport={"max_controllers": 1})
    late = guarded.unproven()
    host = guarded.controller()
    with pytest.raises(Exception, match="status 0xc"):
        guarded.transaction(late.admin).run()
    first, second = host.io_queue(1), host.io_queue(1)
    guarded.transaction(second).run()
    with pytest.raises(Exception, match="status 0xc"):
        guarded.transaction(first).run()
    first.wait_closed()
    second.write(0, BLOCK)
    assert [row["num_io_qpairs"] for row in guarded.subsystem.controllers()] == [1]


def test_an_unproven_queue_gives_way_to_a_newcomer(guard):
    guarded = guard(transport={"max_connections": 2})
    host, idle = guarded.controller(), guarded.unproven()

    def gets_in():
        try:
            return guarded.target.keep(Queue(guarded.address))
        except Closed:
            return None

    wait_until(gets_in, "a newcomer gets in")
    idle.admin.wait_closed()
    host.admin.run(nvme.keep_alive())


def test_an_unproven_controller_gives_up_its_id(guard):
    guarded = guard(subsystem={"max_cntlid": 2})
    host, idle = guarded.controller(), guarded.unproven()

    def gets_in():
        try:
            return guarded.controller()
        except CommandFailed:
            return None

    wait_until(gets_in, "a newcomer gets in")
    idle.admin.wait_closed()
    guarded.expect_log("to make room", "has not authenticated")
    assert not gets_in()
    host.admin.run(nvme.keep_alive())


def test_an_unproven_controller_is_in_no_reservation_report(guarded):
    host = guarded.controller()
    queue = guarded.io_queue(host)
    queue.run(sharing.register(1))
    guarded.unproven()
    assert list(sharing.report(queue).cntlids.values()) == [host.cntlid]


def test_pending_arithmetic_is_bounded_and_holds_up_no_io_and_no_other_address(guard):
    guarded = guard(transport={"handshake_timeout_sec": 3600})
    io = guarded.io_queue(guarded.controller())
    queues = [guarded.unproven().admin for _ in range(512 + 256)]
    for queue in queues:
        queue.run(dhchap.send(guarded.transaction(None, groups=(5,)).negotiation()))
    guarded.target.process.send_signal(signal.SIGSTOP)  # so that they arrive together
    try:
        requests = {queue: queue.submit(dhchap.receive()) for queue in queues}
    finally:
        guarded.target.process.send_signal(signal.SIGCONT)
    guarded.expect_log("too many are pending")
    io.write(0, BLOCK)
    # A host at another address does not queue behind them.
    guarded.transaction(guarded.subsystem.connect(enable=False, source="127.0.0.2").admin).run()
    assert sum(row["auth"]["state"] == "challenge" for row in guarded.subsystem.qpairs()) > 256 + 32
    put_off = []

    def take_answers():
        for queue in [queue for queue in requests if not queue.is_quiet(0)]:
            if queue.wait(requests.pop(queue)).status == COMMAND_INTERRUPTED:
                put_off.append(queue)
        return put_off

    wait_until(take_answers, "a command is interrupted")
    for queue in set(queues) - {put_off[0]}:
        queue.close()
    wait_until(lambda: guarded.target.connection_count() == 4, "the others are freed")
    wait_until(lambda: put_off[0].execute(dhchap.receive()).data[:2] == b"\1\1", "it gets its challenge")
    guarded.transaction(put_off[0]).run()


def test_an_unproven_queue_times_out(guard):
    guarded = guard(transport={"handshake_timeout_sec": 2})
    guarded.subsystem.connect(enable=False, kato=3600000).admin.wait_closed()
    guarded.expect_log(HOST_NQN, "did not authenticate", "handshake_timeout_sec")


@pytest.mark.parametrize("had_key", [True, False])
def test_a_later_authentication_that_is_dropped_lapses(guard, had_key):
    guarded = guard(transport={"kas": 1, "min_kato": 100})
    if had_key:
        host = guarded.controller()
    else:
        guarded.set_keys()
        host = guarded.subsystem.connect()
        guarded.set_keys(**guarded.names)
    transaction = guarded.transaction(host.admin, hashes=(2,))
    reply = transaction.begin()
    # The Keep Alive Timeout is short only in the turn in which the host starts over.
    short, off = (nvme.set_feature(Feature.KEEP_ALIVE_TIMER, msec) for msec in (100, 0))
    assert host.admin.statuses([short, dhchap.send(transaction.negotiation()), off]) == [0] * 3
    guarded.expect_log(HOST_NQN, "did not finish authenticating again")
    (row,) = guarded.subsystem.qpairs()
    assert row["auth"]["state"] == ("completed" if had_key else "negotiate")
    assert (row["auth"].get("digest") == "sha256") == had_key
    for late in (dhchap.receive(), dhchap.send(reply), transaction.success()):
        assert host.admin.status(late) == Status.SEQUENCE_ERROR
    host.admin.run(nvme.identify(1))
    transaction.run()
    assert guarded.subsystem.qpairs()[0]["auth"]["digest"] == "sha384"


def test_the_initiator_authenticates_again_and_with_new_keys(guarded):
    target = guarded.target
    target.rpc("bdev_nvme_set_options", dhchap_digests=["sha384"], dhchap_dhgroups=["null", "ffdhe3072"])
    queue = guarded.attach(**guarded.names)
    queue.write(0, BLOCK)
    wanted = {"state": "completed", "digest": "sha384", "dhgroup": "ffdhe3072"}
    assert [row["auth"] for row in guarded.subsystem.qpairs()] == [wanted] * 3

    guarded.add_key("new", Key())
    assert (
        "rejects dhchap_key" in target.rpc_error("bdev_nvme_set_keys", name="Far", dhchap_key="new").message
    )
    remote.wait_for_state(target, "enabled", resets=1)
    assert queue.read(0, 1) == BLOCK

    guarded.set_keys(dhchap_key="new")
    assert "in use" in target.rpc_error("keyring_file_remove_key", name="host").message
    target.rpc("bdev_nvme_set_keys", name="Far", dhchap_key="new")
    target.rpc("keyring_file_remove_key", name="host")
    assert remote.path(target)["resets"] == 1
    target.rpc("bdev_nvme_reset_controller", name="Far")
    assert queue.read(0, 1) == BLOCK
    calls = target.rpc("framework_get_config", name="bdev")
    (saved,) = (call["params"] for call in calls if call["method"] == "bdev_nvme_attach_controller")
    assert saved["dhchap_key"] == "new" and "dhchap_ctrlr_key" not in saved


def test_the_initiator_names_what_is_wrong(guarded):
    for options, cause in [
        ({}, "give the dhchap_key"),
        ({"dhchap_key": "ctrlr"}, "rejects dhchap_key"),
        ({"dhchap_key": "host", "dhchap_ctrlr_key": "host"}, "does not match dhchap_ctrlr_key"),
        (guarded.names | {"hostnqn": "nqn.2025-01.org.example:anyone"}, "cannot prove"),
    ]:
        assert cause in remote.refusal(guarded.target, guarded, **{"hostnqn": HOST_NQN} | options)
    assert "empty" in guarded.target.rpc_error("bdev_nvme_set_options", dhchap_digests=[]).message
    assert [row["refcnt"] for row in guarded.target.rpc("keyring_get_keys")] == [2, 2]


def test_nvme_perf(guarded, tmp_path):
    def run(*flags):
        where = "trtype:tcp traddr:{} trsvcid:{} hostnqn:{}".format(*guarded.address, HOST_NQN)
        workload = [
            "--no-huge",
            "-q",
            "4",
            "-o",
            "4096",
            "-w",
            "randrw",
            "-M",
            "50",
            "-d",
            "100",
            "-t",
            "60",
            "--verify",
        ]
        argv = [BINARY.with_name("nvme_perf"), "-r", where, *workload, *flags]
        return subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)

    done = run("--dhchap-key", tmp_path / "host", "--dhchap-ctrlr-key", tmp_path / "ctrlr")
    assert done.returncode == 0, done.stderr
    done = run("--dhchap-key", tmp_path / "ctrlr")
    assert done.returncode == 1 and "rejects dhchap_key" in done.stderr
