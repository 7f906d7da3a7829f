"""What hosts are told while a remote namespace is lost, silent or changing."""

import json
import struct
from pathlib import Path

import pytest
from harness import nvme
from harness.host import Closed, CommandFailed
from harness.nvme import NOTICE_ANA, Admin, Cns, Io, Log, Status
from harness.remote import PATH_ERROR, attach, path
from harness.scripted import NAMESPACE, ScriptedTarget, response
from harness.sharing import INACCESSIBLE, OPTIMIZED, ana_log
from harness.target import listen_address
from harness.util import wait_until

DATA = b"d" * 512
SAVED_BY_SPDK = Path(__file__).parents[1] / "data" / "saved-by-spdk-26.05.json"


def state_of(controller, nsid):
    (state,) = (state for state, nsids in ana_log(controller)[1].values() if nsid in nsids)
    return state


def await_state(controller, nsid, state):
    wait_until(lambda: state_of(controller, nsid) == state, f"namespace {nsid} has ANA state {state}")


def outcome(queue, command):
    request = queue.execute(command)
    return request.status, request.do_not_retry


def go_away(far):
    far.hangs_up = True
    far.hang_up()


def test_an_idle_namespace_on_a_stack_becomes_inaccessible_and_spares_its_group(scripted, own_target):
    near = own_target(reactors=1)
    attach(near, scripted, fast_io_fail_timeout_sec=1)
    subsystem = near.export(near.delay("Farn1"), ana_reporting=True, max_namespaces=4)
    subsystem.add_namespace(near.malloc(), anagrpid=1)
    controller = subsystem.connect()
    queue, notice = controller.io_queue(), controller.watch(NOTICE_ANA)
    go_away(scripted)
    controller.admin.finish(notice)
    groups = ana_log(controller)[1]
    assert (groups[1], groups[4]) == ((OPTIMIZED, [2]), (INACCESSIBLE, [1]))
    assert controller.namespace(1).anagrpid == 4
    assert outcome(queue, nvme.read(0, 1)) == (Status.ANA_INACCESSIBLE, False)
    queue.write(0, DATA, nsid=2)

    subsystem.rpc("nvmf_subsystem_set_ns_ana_group", nsid=2, anagrpid=4)
    groups = ana_log(controller)[1]
    assert (groups[1], groups[4]) == ((INACCESSIBLE, [1]), (OPTIMIZED, [2]))
    scripted.hangs_up = False
    await_state(controller, 1, OPTIMIZED)
    assert controller.namespace(1).anagrpid == 1 and queue.read(0, 1) == bytes(512)


def test_a_far_path_that_is_inaccessible_is_so_here_too(own_target):
    server, near = own_target(reactors=1), own_target(reactors=1)
    far = server.export(server.malloc(), ana_reporting=True)
    controller = near.export(*attach(near, far), ana_reporting=True).connect()
    for name, state in [("inaccessible", INACCESSIBLE), ("optimized", OPTIMIZED)]:
        where = listen_address(far.address)
        far.rpc("nvmf_subsystem_listener_set_ana_state", listen_address=where, ana_state=name)
        await_state(controller, 1, state)
    assert controller.io_queue().read(0, 1) == bytes(512) and path(near)["resets"] == 0


@pytest.mark.parametrize("status", [0x300, 0x303, 0x4082, 0x400B])
def test_a_namespace_that_its_controller_cannot_reach_gives_a_path_error(scripted, near, status):
    controller = near.export(*attach(near, scripted), ana_reporting=True).connect()
    scripted.script = lambda link, command: (
        response(link.framer, command.cid, status) if command.qid else None
    )
    assert outcome(controller.io_queue(), nvme.write(0, DATA)) == (PATH_ERROR, False)
    await_state(controller, 1, INACCESSIBLE)


@pytest.fixture
def four_targets():
    targets = [ScriptedTarget() for _ in range(4)]
    for number, target in enumerate(targets):
        target.namespaces[1]["eui64"] = number
    yield targets
    for target in targets:
        target.close()


def spdk_defaults():
    calls = [call for part in json.loads(SAVED_BY_SPDK.read_text())["subsystems"] for call in part["config"]]
    return next(call["params"] for call in calls if call["method"] == "bdev_nvme_set_options")


def repeat_until_disconnected(queue, command):
    """As Linux does without ANA. Returns how often the command has failed."""
    for failures in range(30):
        try:
            assert outcome(queue, command) == (PATH_ERROR, False)
        except Closed:
            return failures
    raise AssertionError("the host is left on a dead path")


def test_outages_are_noticed_by_default_and_ignored_on_request(four_targets, own_target):
    """The cases share one test, so that they wait for the default limits together."""
    stuck, absent, silent, left_alone = four_targets
    near, patient = own_target(reactors=1), own_target(reactors=1)
    near.rpc("bdev_nvme_set_options", **spdk_defaults())
    patient.rpc("bdev_nvme_set_options", timeout_us=0)
    stuck.namespaces[2] = NAMESPACE
    disks = attach(near, stuck) + attach(near, silent, name="Silent")
    with_ana = near.export(*disks, ana_reporting=True).connect()
    without_ana = near.export(*attach(near, absent, name="Absent"))
    hosts = [with_ana, without_ana.connect(), patient.export(*attach(patient, left_alone)).connect()]
    queues = [host.io_queue() for host in hosts]
    for far in (stuck, left_alone):
        far.script = lambda _, command: b"" if command.qid and command.nsid == 1 else None
    silent.silent = True
    go_away(absent)
    reads = [queue.submit(nvme.read(0, 1)) for queue in queues]

    wait_until(lambda: any(command.is_admin(Admin.ABORT) for command in stuck.commands), "an Abort comes")
    assert (queues[1].wait(reads[1]).status, reads[1].do_not_retry) == (PATH_ERROR, False)
    # The fourth failure ends the connection, perhaps before the reply.
    assert repeat_until_disconnected(queues[1], nvme.read(0, 1)) >= 3
    with pytest.raises(CommandFailed) as refusal:
        without_ana.connect()
    assert refusal.value.status == Status.CONNECT_BUSY
    assert (queues[0].wait(reads[0]).status, reads[0].do_not_retry) == (PATH_ERROR, False)
    await_state(with_ana, 3, INACCESSIBLE)
    assert (state_of(with_ana, 1), state_of(with_ana, 2)) == (INACCESSIBLE, OPTIMIZED)
    assert queues[0].read(0, 1, nsid=2) == bytes(512)
    assert queues[2].is_quiet() and (path(patient)["resets"], path(patient)["aborts"]) == (0, 0)

    for far in four_targets:
        far.script, far.silent, far.hangs_up = lambda *_: None, False, False
        far.hang_up()
    queues[2].finish(reads[2])
    for nsid in (1, 3):
        await_state(with_ana, nsid, OPTIMIZED)
    wait_until(lambda: path(near, "Absent")["state"] == "enabled", "the absent target is back")
    assert without_ana.connect().io_queue().read(0, 1) == bytes(512)


def hold_identify(far):
    """Sends a notice, and returns a function that lets the scan go on."""
    held = []

    def script(link, command):
        if command.identifies(Cns.CONTROLLER):
            held.append((link, command))
            return b""
        if command.is_admin(Admin.GET_LOG) and command.dwords[0] & 0xFF == Log.CHANGED_NAMESPACES:
            link.answer(command, struct.pack("<I", 1).ljust(command.length, b"\0"))
            return b""
        return None if command.opcode != Io.WRITE or not command.qid else earlier(link, command)

    def release():
        far.script, (link, command) = lambda *_: None, held[0]
        with link.lock:
            link.answer(command, far.identify(Cns.CONTROLLER, 0))
            link.flush()

    earlier, far.script = far.script, script
    far.announce_namespaces()
    wait_until(lambda: held, "the scan has begun")
    return release


@pytest.mark.parametrize("is_replaced", [False, True])
def test_no_command_reaches_a_namespace_that_is_changing(scripted, own_target, is_replaced):
    near, open_writes = own_target(reactors=1), []
    near.rpc("bdev_nvme_set_options", fast_io_fail_timeout_sec=0, keep_alive_timeout_ms=0)
    scripted.namespaces = {1: NAMESPACE | {"eui64": 1}, 2: NAMESPACE}
    queue = near.export(*attach(near, scripted)).connect().io_queue()
    scripted.script = lambda link, command: command.qid and open_writes.append((link, command)) or b""
    old = queue.submit(nvme.write(0, DATA))
    wait_until(lambda: open_writes, "a write is outstanding")
    scripted.namespaces[1]["eui64"] += is_replaced
    release = hold_identify(scripted)

    link, command = open_writes[0]
    with link.lock:
        link.outbox += response(link.framer, command.cid, Status.INTERNAL_ERROR)  # which allows a retry
        link.flush()
    new = queue.submit(nvme.write(1, DATA))
    for _ in range(2):  # the notice does not name this namespace
        assert queue.read(8, 1, nsid=2) == bytes(512)
    assert len(open_writes) == 1
    release()
    assert {queue.wait(write).status for write in (old, new)} == {PATH_ERROR if is_replaced else 0}
    assert scripted.disk[:1024] == (bytes(1024) if is_replaced else 2 * DATA)
