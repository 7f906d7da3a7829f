"""More connections than there is room for: those without a Connect and those for discovery give way, and nobody else notices."""

import re
import resource
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest
from harness import nvme, pdu
from harness.host import HOST_NQN, Closed, CommandFailed, Connection
from harness.nvme import Status
from harness.target import CHOOSE_SOCKETS, listen_address
from harness.util import MIB, wait_until
from harness.workload import Load, Model

FLOODER, OTHER = "127.0.0.2", "127.0.0.3"
PATIENT = {"handshake_timeout_sec": 3600}  # so that only giving way can make room
DESCRIPTORS, RESERVED = 240, 96


def limit_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))


def limited_to(own_target, connections):
    target = own_target(transport=PATIENT | {"max_connections": connections})
    return target.export(target.malloc())


@pytest.fixture(params=["max_connections", "descriptors"])
def cramped(request, own_target):
    """A subsystem with room for fewer than 150 connections."""
    if request.param == "max_connections":
        return limited_to(own_target, 40)
    target = own_target(transport=PATIENT, prepare=limit_descriptors)
    return target.export(target.malloc())


def still_open(queues):
    return [queue for queue in queues if queue.is_quiet(0)]


def assert_gives_way(victim, others):
    victim.wait_closed()
    assert still_open(others) == others


def test_the_oldest_of_the_peer_with_most_gives_way(own_target):
    subsystem = limited_to(own_target, 8)
    io = subsystem.connect(source=FLOODER).io_queue()
    slow = subsystem.queue()
    few = [subsystem.queue(source=OTHER) for _ in range(2)]
    many = [subsystem.queue(source=FLOODER) for _ in range(3)]
    subsystem.connect(source="127.0.0.4")
    assert_gives_way(many.pop(0), [slow, *few, *many])
    subsystem.connect(source="127.0.0.4")
    assert_gives_way(few.pop(0), [slow, *few, *many])  # two peers have two, and this one is older
    subsystem.connect(source="127.0.0.4")
    assert_gives_way(many.pop(0), [slow, *few, *many])
    subsystem.queue(source=FLOODER)
    assert_gives_way(many.pop(0), [slow, *few])  # each has one, but the newcomer counts
    slow.run(nvme.connect(subsystem.nqn, HOST_NQN, bytes(16)))
    assert io.read(0, 1) == bytes(512)


def test_a_connection_gives_way_at_any_stage_before_its_connect_succeeds(own_target):
    subsystem = limited_to(own_target, 5)
    silent, halfway = (subsystem.queue(source=FLOODER, handshake=False) for _ in range(2))
    halfway.send(pdu.icreq()[:50])
    greeted, refused, withholding = (subsystem.queue(source=FLOODER) for _ in range(3))
    assert refused.status(nvme.connect("nqn.2026-01.org.example:absent", HOST_NQN, bytes(16)))
    withholding.wait_r2t(withholding.submit(nvme.connect(subsystem.nqn, HOST_NQN, bytes(16)), withhold=True))
    controller = subsystem.connect()
    assert all(controller.io_queue().read(0, 1) == bytes(512) for _ in range(4))
    for queue in (silent, halfway, greeted, refused, withholding):
        queue.wait_closed()


@contextmanager
def flooding(address):
    """Keeps opening silent connections, and holds the last 200. Gives a function that waits for more."""
    stop, opened = threading.Event(), [0]

    def flood():
        held = deque()
        try:
            while not stop.is_set():
                held.append(Connection(address, source=FLOODER))
                opened[0] += 1
                if len(held) > 200:
                    held[0].wait_closed()
                    held.popleft().reset()
        finally:
            for connection in held:
                connection.reset()

    def wait_for(count):
        goal = opened[0] + count
        wait_until(lambda: opened[0] >= goal or outcome.done(), "the flood goes on")

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(flood)
        try:
            yield wait_for
        finally:
            stop.set()
    outcome.result()


def test_hosts_connect_and_work_and_rpcs_answer_in_a_flood(cramped):
    with (
        Load(cramped.connect().io_queue(), Model(1, MIB, largest=4096)) as load,
        flooding(cramped.address) as wait_for,
    ):
        wait_for(210)
        slow = cramped.queue()
        for _ in range(3):
            wait_for(150)
            assert cramped.connect().io_queue().read(4096, 1) == bytes(512)
            cramped.rpc("nvmf_subsystem_remove_listener", listen_address=listen_address(cramped.listen()))
        slow.run(nvme.connect(cramped.nqn, HOST_NQN, bytes(16)))
        load.wait_for_progress()
    wait_until(lambda: cramped.target.connection_count() == 9, "only the hosts are left")
    assert set(re.findall(r"([\d.]+):\d+: closing to make room", cramped.target.log())) == {FLOODER}


def fill_with_hosts(subsystem):
    controllers = []
    with pytest.raises((Closed, ConnectionError)):
        while len(controllers) < DESCRIPTORS:
            controllers.append(subsystem.connect(source=f"127.0.1.{1 + len(controllers)}", enable=False))
    return controllers


def test_hosts_leave_descriptors_for_rpc_clients_the_state_file_and_a_disk(own_target, tmp_path, disk_file):
    state = tmp_path / "state.json"
    target = own_target(
        "--state-file", state, startup=CHOOSE_SOCKETS, transport=PATIENT, prepare=limit_descriptors
    )
    subsystem = target.export(target.malloc())
    io = subsystem.connect().io_queue()
    for _ in range(DESCRIPTORS):
        subsystem.queue(source=OTHER)
    controllers = fill_with_hosts(subsystem)
    assert re.search(r"127.0.1.\d+:\d+: refused: out of file descriptors", target.log())
    wait_until(lambda: len(target.open_files()) <= DESCRIPTORS - RESERVED, "the reserve is free")
    with ExitStack() as stack:
        clients = [stack.enter_context(target.rpc_connection()) for _ in range(64)]
        assert all(client.call("spdk_get_version") for client in clients)
        clients[0].call("bdev_uring_create", name="late", filename=str(disk_file))
    assert '"late"' in state.read_text()
    assert io.read(0, 1) == bytes(512)
    assert all(controller.get_property(nvme.Property.VS) for controller in controllers)


def test_with_no_descriptor_at_all_nothing_spins_and_hosts_go_on(own_target):
    target = own_target(transport=PATIENT)
    subsystem = target.export(target.malloc())
    io, idler = subsystem.connect().io_queue(), subsystem.queue(source=FLOODER)
    pid = target.process.pid
    before = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (8, before[1]))
    try:
        waiting = subsystem.queue(handshake=False)
        with target.rpc_connection() as client:
            client.send({"id": 1, "method": "spdk_get_version"})
            idler.wait_closed()
            wait_until(lambda: "Too many open files" in target.log(), "accepting has failed")
            began, used = time.monotonic(), target.cpu_seconds()
            time.sleep(0.5)
            assert target.cpu_seconds() - used < (time.monotonic() - began) / 5
            assert io.read(0, 1) == bytes(512)
            resource.prlimit(pid, resource.RLIMIT_NOFILE, before)
            assert "result" in client.receive()
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, before)
    waiting.handshake()


def test_controllers_over_the_limit_are_told_to_try_again(own_target):
    target = own_target(transport={"max_controllers": 2})
    subsystem = target.export(target.malloc())
    first, second = subsystem.connect(), subsystem.connect()
    with pytest.raises(CommandFailed) as refusal:
        subsystem.connect()
    assert refusal.value.status == Status.CONNECT_BUSY
    assert first.io_queue().read(0, 1) == bytes(512)
    second.close()
    wait_until(lambda: target.connection_count() == 2, "the controller is gone")
    assert subsystem.connect().io_queue().read(0, 1) == bytes(512)


STRANGER, GREEDY = "nqn.2025-01.org.example:stranger", "nqn.2025-01.org.example:greedy"
LIMITS = ["max_connections", "max_controllers", "descriptors"]


def guarded_with_little(own_target, limit):
    """A subsystem for two listed hosts. The descriptors are enough for fewer than 64 connections."""
    if limit == "descriptors":
        target = own_target(transport=PATIENT)
        resource.prlimit(target.process.pid, resource.RLIMIT_NOFILE, (160, 160))
    else:
        target = own_target(transport=PATIENT | {limit: 64})
    subsystem = target.export(target.malloc(), allow_any_host=False)
    for host in (HOST_NQN, GREEDY):
        subsystem.rpc("nvmf_subsystem_add_host", host=host)
    return subsystem


def connect_as_linux_does(subsystem, queues, meanwhile=lambda: None):
    """It opens all of its I/O connections before it sends a Connect on any."""
    controller = subsystem.connect()
    opened = [subsystem.queue() for _ in range(queues)]
    meanwhile()
    for qid, queue in enumerate(opened, 1):
        queue.run(controller.connect_command(qid=qid))
    assert all(queue.read(0, 1) == bytes(512) for queue in opened)


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("disguise", ["none", "many addresses", "a listed name"])
def test_strangers_in_discovery_keep_no_allowed_host_out(own_target, limit, disguise):
    subsystem = guarded_with_little(own_target, limit)
    persistent = subsystem.discovery()

    def crowd_in(numbers):
        for number in numbers:
            source = FLOODER if disguise == "none" else f"127.0.1.{number}"
            name = GREEDY if disguise == "a listed name" else f"{STRANGER}{number}"
            with suppress(CommandFailed, Closed, ConnectionError):
                subsystem.discovery(source=source, hostnqn=name, kato=2**32 - 1, enable=False)

    crowd_in(range(1, 80))
    assert [entry.subnqn for entry in subsystem.discovery().discover()] == [subsystem.nqn]
    connect_as_linux_does(subsystem, 12, meanwhile=lambda: crowd_in(range(80, 90)))
    assert len(persistent.discover()) == 1
    assert "closing to make room: it is only for discovery" in subsystem.target.log()


def test_hosts_with_more_cores_than_there_is_room_for_get_fewer_queues(cramped):
    offers = []
    for number in range(1, 3):
        source = f"127.0.1.{number}"
        controller = cramped.connect(source=source)
        offer = controller.set_feature(nvme.Feature.NUMBER_OF_QUEUES, 199 * 0x10001)
        opened = [cramped.queue(source=source) for _ in range((offer & 0xFFFF) + 1)]
        for qid, queue in enumerate(opened, 1):
            queue.run(controller.connect_command(qid=qid))
        assert controller.get_feature(nvme.Feature.NUMBER_OF_QUEUES) == offer
        offers.append(len(opened))
    assert offers[0] >= 34 and offers[1] >= 2
    assert f"gets {offers[1]} of the 200 I/O queues" in cramped.target.log()


def test_silent_connections_from_many_addresses_keep_no_host_with_many_queues_out(own_target):
    subsystem = limited_to(own_target, 16)
    for number in range(1, 17):
        subsystem.queue(source=f"127.0.1.{number}")
    connect_as_linux_does(subsystem, 8)


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("is_listed", [True, False])
def test_one_host_cannot_take_the_last_places_from_the_others(own_target, limit, is_listed):
    """A listed host may have many addresses, and one that allow_any_host lets in may have many names."""
    subsystem = guarded_with_little(own_target, limit)
    subsystem.rpc("nvmf_subsystem_allow_any_host", allow_any_host=not is_listed)
    held = []
    with pytest.raises((CommandFailed, Closed, ConnectionError)) as refusal:
        for number in range(1, 100):
            source, name = (f"127.0.1.{number}", GREEDY) if is_listed else (FLOODER, f"{STRANGER}{number}")
            held.append(subsystem.connect(source=source, hostnqn=name, enable=False))
    assert len(subsystem.discovery().discover()) == 1
    connect_as_linux_does(subsystem, 1)
    assert refusal.value.status == Status.CONNECT_BUSY and "kept for other hosts" in subsystem.target.log()
    assert len(held) == 56 or limit == "descriptors"
    assert all(controller.get_property(nvme.Property.VS) for controller in held)
