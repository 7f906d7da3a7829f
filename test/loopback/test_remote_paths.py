"""A remote controller with more than one path."""

import base64
import json
import random
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from harness import nvme
from harness.nvme import Admin, Feature, Io, Status
from harness.remote import PATH_ERROR, attach, attachment, disks, refusal
from harness.scripted import BLOCK, NAMESPACE, ScriptedTarget, response
from harness.sharing import on_two_reactors
from harness.target import BINARY, listen_address
from harness.util import PATIENCE, wait_until

DATA, OTHER = b"d" * BLOCK, b"o" * BLOCK
OPTIMIZED, NON_OPTIMIZED, INACCESSIBLE = 1, 2, 3
ANA_INACCESSIBLE, ANA_PAGE, ANA_NOTICE = 0x302, 0x0C, 0x0C0302
KEEP_ALIVE_MS = 1000
FENCE, RETIREMENT = KEEP_ALIVE_MS / 1000 + 1, 2  # seconds


class Port(ScriptedTarget):
    """One of the controllers of a subsystem with ANA. `on_io` is as `script`, for I/O commands."""

    def __init__(self, cntlid, disk):
        super().__init__()
        self.disk, self.state, self.on_io = disk, OPTIMIZED, lambda *_: None
        self.controller |= {"cntlid": cntlid, "cmic": 0xB, "nanagrpid": 1, "nn": 8, "oncs": 0xD, "fuses": 1}
        self.namespaces = {1: NAMESPACE | {"nguid": b"disk one"}}
        self.script = self._script

    def _script(self, link, command):
        if command.qid and command.opcode != nvme.FABRICS:
            if self.state == INACCESSIBLE:
                return response(link.framer, command.cid, ANA_INACCESSIBLE)
            return self.on_io(link, command)
        if command.is_admin(Admin.GET_FEATURES) and command.dwords[0] == Feature.KEEP_ALIVE_TIMER:
            return response(link.framer, command.cid, result=KEEP_ALIVE_MS)
        if command.is_admin(Admin.GET_LOG) and command.dwords[0] & 0xFF == ANA_PAGE:
            nsids = list(self.namespaces)
            log = struct.pack(f"<8xH6xII8xB15x{len(nsids)}I", 1, 1, len(nsids), self.state, *nsids)
            link.answer(command, log.ljust(command.length, b"\0"))
            return b""

    def run_io(self, command):
        return b"" if command.opcode == Io.COMPARE else super().run_io(command)

    def set_state(self, state):
        self.state = state
        link = wait_until(
            lambda: [link for link in self.links if link.event_request], "a notice is asked for"
        )[-1]
        with link.lock:
            request, link.event_request = link.event_request, None
            link.answer(request, result=ANA_NOTICE)
            link.flush()

    def cut(self):
        self.hangs_up = True
        self.hang_up()

    def hold(self, *opcodes):
        self.on_io = lambda _, command: b"" if command.opcode in opcodes else None

    def count(self, opcode):
        return sum(command.opcode == opcode for command in self.io_commands())


@pytest.fixture
def ports():
    disk = bytearray(NAMESPACE["nsze"] * BLOCK)
    made = [Port(cntlid, disk) for cntlid in (1, 2, 3)]
    yield made
    for port in made:
        port.close()


@pytest.fixture
def near(ports, near):
    """It detaches before the ports close."""
    return near


def io_paths(near, key, name="Farn1"):
    return [
        path.get(key) for path in near.rpc("bdev_nvme_get_io_paths", name=name)["poll_groups"][0]["io_paths"]
    ]


def wait_for_paths(near, key, values, name="Farn1"):
    def holds():
        return name in disks(near) and io_paths(near, key, name) == values

    wait_until(holds, f"{key} is {values}")


def queue_over(near, ports, **params):
    for port in ports:
        assert attach(near, port, **params) == ["Farn1"]
    return near.export("Farn1").connect().io_queue()


def writes_per_port(queue, ports, count=6):
    before = [port.count(Io.WRITE) for port in ports]
    for lba in range(count):
        queue.write(lba, DATA)
    return [port.count(Io.WRITE) - earlier for port, earlier in zip(ports, before, strict=True)]


def detach(near, port):
    near.rpc("bdev_nvme_detach_controller", name="Far", traddr=port.address[0], trsvcid=str(port.address[1]))


def flushes(queue):
    return [queue.status(nvme.flush()) for _ in range(2)]


def test_policies_and_the_preferred_path(ports, near):
    queue = queue_over(near, ports)
    assert writes_per_port(queue, ports) == [6, 0, 0]
    assert [row["cntlid"] for row in near.rpc("bdev_nvme_get_controllers")[0]["ctrlrs"]] == [1, 2, 3]
    near.rpc("bdev_nvme_set_preferred_path", name="Farn1", cntlid=3)
    assert (writes_per_port(queue, ports), io_paths(near, "current")) == ([0, 0, 6], [False, False, True])
    assert "cntlid 9" in near.rpc_error("bdev_nvme_set_preferred_path", name="Farn1", cntlid=9).message

    near.rpc("bdev_nvme_set_multipath_policy", name="Farn1", policy="active_active")
    assert (writes_per_port(queue, ports), io_paths(near, "current")) == ([2, 2, 2], [True] * 3)
    near.rpc("bdev_nvme_set_multipath_policy", name="Farn1", policy="active_active", rr_min_io=1000)
    assert sorted(writes_per_port(queue, ports)) == [0, 0, 6]
    details = near.rpc("bdev_get_bdevs", name="Farn1")[0]["driver_specific"]
    assert (len(details["nvme"]), details["mp_policy"], details["rr_min_io"]) == (3, "active_active", 1000)

    near.rpc("bdev_nvme_set_multipath_policy", name="Farn1", policy="active_active", selector="queue_depth")
    ports[0].hold(Io.READ)
    reads = ports[0].count(Io.READ)
    stuck = queue.submit(nvme.read(100, 1))
    wait_until(lambda: ports[0].count(Io.READ) > reads, "the first path has the read")
    assert writes_per_port(queue, ports) == [0, 6, 0]
    ports[0].cut()
    assert queue.wait(stuck).status == 0


@pytest.mark.parametrize("mode", ["multipath", "failover"])
def test_only_multipath_goes_back_to_the_first_path(ports, near, mode):
    queue = queue_over(near, ports[:2], multipath=mode)
    ports[0].cut()
    wait_for_paths(near, "connected", [False, True])
    assert writes_per_port(queue, ports) == [0, 6, 0]
    ports[0].hangs_up = False
    wait_for_paths(near, "connected", [True, True])
    assert writes_per_port(queue, ports) == ([6, 0, 0] if mode == "multipath" else [0, 6, 0])
    if mode == "failover":
        (row,) = near.rpc("bdev_nvme_get_controllers")[0]["ctrlrs"]
        shown = [int(trid["trsvcid"]) for trid in (row["trid"], *row["alternate_trids"])]
        assert shown == [ports[1].address[1], ports[0].address[1]]


def test_io_follows_ana(ports, near):
    ports[0].state = NON_OPTIMIZED
    queue = queue_over(near, ports[:2])
    wait_for_paths(near, "ana_state", ["non_optimized", "optimized"])
    assert writes_per_port(queue, ports) == [0, 6, 0]
    ports[1].state = INACCESSIBLE  # with no notice, so only a command's status tells
    assert writes_per_port(queue, ports) == [6, 1, 0]
    ports[0].set_state(INACCESSIBLE)
    wait_for_paths(near, "accessible", [False, False])
    waiting = queue.submit(nvme.write(9, OTHER))
    ports[1].set_state(OPTIMIZED)
    assert (queue.wait(waiting).status, queue.read(9, 1), flushes(queue)) == (0, OTHER, [0, 0])


def test_an_unanswered_write_takes_another_path_only_after_the_keep_alive_timeout(ports, near):
    near.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=KEEP_ALIVE_MS)
    queue, arrivals = queue_over(near, ports[:2]), []
    queue.write(0, OTHER)
    queue.write(1, OTHER)
    ports[0].hold(Io.WRITE, Io.READ)
    write, read = queue.submit(nvme.write(0, DATA)), queue.submit(nvme.read(1, 1))
    wait_until(lambda: ports[0].io_commands()[-1].opcode == Io.READ, "both are outstanding")

    def note_arrival(_, command):
        if command.opcode == Io.WRITE and command.dwords[0] == 0:
            arrivals.append(time.monotonic())

    ports[1].on_io = note_arrival
    ports[0].disk[:BLOCK] = DATA  # it has landed, which is no loss of the write before it
    cut_at = time.monotonic()
    ports[0].cut()
    assert (queue.wait(read).data, flushes(queue)) == (OTHER, [0, 0])
    queue.write(2, DATA)
    assert queue.wait(write).status == 0
    assert len(arrivals) == 1 and arrivals[0] - cut_at >= FENCE


def test_a_write_that_a_detached_path_still_has_waits_too(ports, near):
    near.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=KEEP_ALIVE_MS)
    queue = queue_over(near, ports[:2])
    ports[0].hold(Io.WRITE)
    write = queue.submit(nvme.write(0, DATA))
    wait_until(lambda: ports[0].count(Io.WRITE), "it is outstanding")
    began = time.monotonic()
    detach(near, ports[0])
    assert (queue.wait(write).status, queue.read(0, 1)) == (0, DATA)
    assert time.monotonic() - began >= RETIREMENT + FENCE


def test_a_pair_is_not_sent_again_and_fails_only_after_the_timeout(ports, near):
    near.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=KEEP_ALIVE_MS)
    queue = queue_over(near, ports[:2])
    assert queue.statuses(nvme.compare_and_write(0, bytes(BLOCK), DATA)) == [0, 0]
    assert [command.data for command in ports[0].io_commands()[-2:]] == [bytes(BLOCK), DATA]
    ports[0].hold(Io.COMPARE, Io.WRITE)
    pair = queue.submit_all(nvme.compare_and_write(0, DATA, OTHER))
    wait_until(lambda: ports[0].count(Io.WRITE) == 2, "the pair is outstanding")
    cut_at = time.monotonic()
    ports[0].cut()
    assert [queue.wait(half).status for half in pair] == [PATH_ERROR, Status.FAILED_FUSED]
    assert time.monotonic() - cut_at >= FENCE
    assert (ports[1].count(Io.COMPARE), ports[1].count(Io.WRITE), queue.read(0, 1)) == (0, 0, DATA)


def test_a_flush_reaches_each_path_that_has_written(ports, near):
    queue = queue_over(near, ports, multipath_opts={"policy": "active_active"})
    written = writes_per_port(queue, ports, 2)
    queue.run(nvme.flush())
    assert [port.count(Io.FLUSH) for port in ports] == written
    writes_per_port(queue, ports, 3)
    ports[2].on_io = lambda link, command: (
        response(link.framer, command.cid, Status.WRITE_FAULT)
        if ports[2].count(Io.FLUSH) == written[2] + 1 and command.opcode == Io.FLUSH
        else None
    )
    assert flushes(queue) == [Status.WRITE_FAULT, 0]


def test_a_flush_fails_if_and_only_if_a_lost_path_has_lost_a_write(ports, near):
    for port in ports[:2]:
        attach(near, port, multipath_opts={"policy": "active_active"})
    dice, queues = random.Random(16), on_two_reactors(near.export("Farn1"))
    for round_number in range(4):
        victim, is_lost = round_number // 2, round_number % 2
        for _ in range(20):  # so that each path overwrites the other's blocks
            dice.choice(queues).write(dice.randrange(4), dice.randbytes(8 * BLOCK))
        if is_lost:
            ports[0].disk[5 * BLOCK : 6 * BLOCK] = OTHER
        ports[victim].cut()
        wait_for_paths(near, "connected", [bool(victim), not victim])
        assert flushes(queues[0]) == [Status.WRITE_FAULT * is_lost, 0]
        ports[victim].hangs_up = False
        wait_for_paths(near, "current", [True, True])


def test_the_path_that_has_shown_the_writes_answers_for_them(ports, near):
    queue = queue_over(near, ports[:2])
    queue.write(0, DATA)
    ports[0].cut()
    wait_for_paths(near, "connected", [False, True])
    assert queue.read(0, 1) == DATA
    ports[1].disk[:BLOCK] = OTHER
    ports[1].hang_up()
    wait_until(lambda: near.rpc("bdev_nvme_get_controllers")[0]["ctrlrs"][1]["resets"], "it is back")
    assert flushes(queue) == [Status.WRITE_FAULT, 0]


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_second_path_takes_over_what_the_first_has_under_way(ports, near, is_lost):
    queue = queue_over(near, ports[:1])
    queue.write(7, DATA)
    ports[0].hold(Io.READ, Io.FLUSH)
    held = [queue.submit(nvme.read(7, 1)), queue.submit(nvme.flush())]
    wait_until(lambda: ports[0].count(Io.FLUSH), "they are outstanding")
    if is_lost:
        ports[0].disk[7 * BLOCK : 8 * BLOCK] = OTHER
        ports[0].cut()
    attach(near, ports[1])
    assert is_lost or near.rpc("bdev_nvme_get_controllers")[0]["ctrlrs"][0]["resets"] == 0
    ports[0].cut()
    assert [queue.wait(request).status for request in held] == [0, Status.WRITE_FAULT * is_lost]


def test_detaching_one_path_flushes_it_and_keeps_the_disk(ports, near):
    queue = queue_over(near, ports[:2])
    queue.write(0, DATA)
    assert (
        "no path that matches"
        in near.rpc_error("bdev_nvme_detach_controller", name="Far", trsvcid="1").message
    )
    detach(near, ports[0])
    assert (ports[0].count(Io.FLUSH), io_paths(near, "cntlid")) == (1, [2])
    attach(near, ports[0])
    assert (writes_per_port(queue, ports), flushes(queue)) == ([0, 6, 0], [0, 0])
    near.rpc("bdev_nvme_reset_controller", name="Far", cntlid=1)
    assert [row["resets"] for row in near.rpc("bdev_nvme_get_controllers")[0]["ctrlrs"]] == [0, 1]


def test_admin_commands_take_a_path_that_works(ports, near):
    queue_over(near, ports[:2])
    ports[0].cut()
    wait_for_paths(near, "connected", [False, True])
    before = len(ports[1].commands)
    near.rpc("bdev_nvme_get_controller_health_info", name="Far")
    identify = base64.urlsafe_b64encode(struct.pack("<B39xI20x", Admin.IDENTIFY, 1)).decode()
    near.rpc(
        "bdev_nvme_send_cmd",
        name="Far",
        cmd_type="admin",
        data_direction="c2h",
        cmdbuf=identify,
        data_len=4096,
    )
    assert {Admin.GET_LOG, Admin.IDENTIFY} <= {command.opcode for command in ports[1].commands[before:]}


def test_io_fails_when_no_path_is_left_and_a_failed_path_can_be_attached_again(ports, near):
    queue = queue_over(near, ports[:2], ctrlr_loss_timeout_sec=1)
    for port in ports[:2]:
        port.cut()
    assert queue.status(nvme.read(0, 1)) == PATH_ERROR

    def states():
        return [row["state"] for row in near.rpc("bdev_nvme_get_controllers")[0]["ctrlrs"]]

    wait_until(lambda: states() == ["failed"] * 2, "both have given up")
    ports[1].hangs_up = False
    attach(near, ports[1], ctrlr_loss_timeout_sec=1)
    wait_until(lambda: queue.status(nvme.read(0, 1)) == 0, "it works again")


def test_a_path_must_reach_the_same_namespaces(ports, near):
    first, second = ports[:2]
    attach(near, first, multipath="multipath")
    saved = near.rpc("framework_get_config", name="bdev")
    assert "already exists" in refusal(near, first)
    for params, message in [
        ({"multipath": "disable"}, "multipath is disabled"),
        ({"multipath": "failover"}, "must have the same mode"),
        ({"multipath": "both"}, "none of disable"),
        ({"subnqn": first.nqn + "2"}, "different subnqn"),
        ({"hostnqn": first.nqn}, "different hostnqn"),
        ({"multipath_opts": {"policy": "active_active"}}, "policy active_passive"),
    ]:
        assert message in refusal(near, second, **params)
    for table, change, message in [
        (second.namespaces[1], {"nguid": b"disk two"}, "another disk"),
        (second.namespaces[1], {"nguid": b""}, "nothing shows"),
        (second.namespaces[1], {"lbads": 12}, "of 4096 bytes"),
        (second.namespaces[1], {"ms": 8, "dps": 1}, "protection information"),
        (second.controller, {"fuses": 0}, "promises less"),
        (second.controller, {"cntlid": 1}, "separate ranges"),
        (second.controller, {"cmic": 0}, "only one controller"),
    ]:
        before = dict(table)
        table |= change
        assert message in refusal(near, second)
        table.clear()
        table |= before
    assert (near.rpc("framework_get_config", name="bdev"), second.count(Io.READ)) == (saved, 0)


def test_a_namespace_is_used_only_on_the_paths_that_have_it(ports, near):
    ports[1].namespaces[2] = NAMESPACE | {"nguid": b"disk two"}
    queue = queue_over(near, ports[:1])
    assert attach(near, ports[1]) == ["Farn1", "Farn2"]
    assert io_paths(near, "cntlid", "Farn2") == [2]
    ports[0].namespaces[1] = NAMESPACE | {"nguid": b"impostor"}
    ports[0].announce_namespaces()
    wait_for_paths(near, "cntlid", [2])
    assert writes_per_port(queue, ports) == [0, 6, 0]
    detach(near, ports[0])
    ports[1].namespaces = {1: ports[1].namespaces[1] | {"nsze": 1024}}
    ports[1].announce_namespaces()
    wait_until(lambda: disks(near) == {"Farn1": 1024}, "the disks follow")


def test_a_format_that_adds_protection_ends_the_io_as_with_one_path(ports, near):
    queue = queue_over(near, ports[:2])
    for port in ports[:2]:
        port.namespaces[1] |= {"ms": 8, "dps": 1}
        port.announce_namespaces()
    wait_for_paths(near, "cntlid", [])
    assert queue.status(nvme.read(0, 1)) == PATH_ERROR


def test_the_health_info_follows_the_paths_firmware(ports, near):
    queue_over(near, ports[:2])
    for port in ports[:2]:
        port.controller["fr"] = b"new"
    near.rpc("bdev_nvme_reset_controller", name="Far")
    assert near.rpc("bdev_nvme_get_controller_health_info", name="Far")["firmware_revision"] == "new"


def test_a_restart_needs_only_one_path_and_an_apply_changes_paths_under_io(ports, restart):
    near = restart()
    for port in ports[:2]:
        attach(near, port)
    near.rpc("bdev_nvme_set_multipath_policy", name="Farn1", policy="active_active")
    saved = near.rpc("framework_get_config", name="bdev")
    ports[0].cut()
    near = restart()
    assert (io_paths(near, "cntlid"), near.rpc("framework_get_config", name="bdev")) == ([2], saved)
    assert [row["type"] for row in near.rpc("framework_get_waiting")] == ["path"]
    assert (
        "has been connected yet"
        in near.rpc_error("bdev_nvme_detach_controller", name="Far", trsvcid=ports[1].address[1]).message
    )
    ports[0].hangs_up = False
    wait_for_paths(near, "cntlid", [1, 2])
    queue = near.export("Farn1").connect().io_queue()
    assert writes_per_port(queue, ports) == [3, 3, 0]

    calls = [{"method": "bdev_nvme_attach_controller", "params": attachment(port)} for port in ports[1:]]
    config = {"subsystems": [{"subsystem": "bdev", "config": calls}]}
    assert [row["action"] for row in near.rpc("framework_apply_config", config=config)["changes"]] == [
        "change"
    ]
    assert (writes_per_port(queue, ports), flushes(queue)) == ([0, 3, 3], [0, 0])
    assert near.rpc("framework_apply_config", config=config)["changes"] == []
    near.close_hosts()


def test_a_check_finds_a_path_that_cannot_join(ports, tmp_path):
    def check(**changes):
        paths = [attachment(ports[0]), attachment(ports[1], multipath="failover", **changes)]
        calls = [{"method": "bdev_nvme_attach_controller", "params": params} for params in paths]
        (tmp_path / "file").write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]}))
        argv = [BINARY, "--check-config", tmp_path / "file"]
        return subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)

    assert check().returncode == 0
    assert "different subnqn" in check(subnqn=ports[0].nqn + "2").stderr
    assert not ports[0].links


def test_verified_io_while_paths_come_and_go(own_target):
    # A write that the reset has cut off may have to wait for both of these times.
    far, near = own_target(reactors=1, transport={"cqt": 1000}), own_target()
    near.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=4000)
    exported = far.export(far.malloc(), ana_reporting=True)
    other = SimpleNamespace(nqn=exported.nqn, address=exported.listen())
    attach(near, exported, multipath_opts={"policy": "active_active"})
    queues, stops = on_two_reactors(near.export("Farn1")), threading.Event()

    def verify(number):
        dice, rounds = random.Random(number), 0
        while not stops.is_set() or rounds < 3:
            extents = {1024 * number + 32 * slot: dice.randbytes(32 * BLOCK) for slot in range(16)}
            requests = queues[number].submit_all([nvme.write(*extent) for extent in extents.items()])
            assert not any(queues[number].wait(request).status for request in requests)
            assert all(queues[number].read(lba, 32) == data for lba, data in extents.items())
            rounds += 1

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(verify, number) for number in range(2)]
        try:
            attach(near, other)
            for port in (exported, other):
                for state in ("inaccessible", "optimized"):
                    address = listen_address(port.address)
                    exported.rpc(
                        "nvmf_subsystem_listener_set_ana_state", listen_address=address, ana_state=state
                    )
                    wait_until(
                        lambda state=state: set(io_paths(near, "ana_state")) == {"optimized", state}, state
                    )
            near.rpc("bdev_nvme_reset_controller", name="Far")
            detach(near, exported)
        finally:
            stops.set()
        for load in loads:
            load.result()
    assert flushes(queues[0]) == [0, 0]
