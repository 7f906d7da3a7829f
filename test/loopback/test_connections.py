"""Connections that end, come back, stall or come in excess."""

import time

import pytest
from harness import nvme, pdu
from harness.host import Closed
from harness.util import KIB, MIB, PATIENCE, SANITIZED, wait_until

LARGEST = 128 * KIB


def fresh(subsystem):
    return subsystem.queue(handshake=False)


def half_a_handshake(subsystem):
    queue = fresh(subsystem)
    queue.send(pdu.icreq()[:50])
    return queue


def connect_in_flight(subsystem):
    queue = subsystem.queue()
    queue.submit(subsystem.connect().connect_command(qid=1))
    return queue


def half_a_capsule(subsystem):
    io = subsystem.connect().io_queue()
    io.send(io.prepare(nvme.write(0, b"x" * 4 * KIB))[1][:2000])
    return io


def half_a_writes_data(subsystem):
    io = subsystem.connect().io_queue()
    requests = io.submit_all([nvme.write(0, b"x" * LARGEST)] * 127, withhold=True)
    io.send(io.data_pdus(requests[0], io.wait_r2t(requests[0]))[0][: LARGEST // 2])
    return io


def replies_unread(subsystem):
    io = subsystem.connect().io_queue(receive_buffer=16 * KIB)
    io.submit_all([nvme.read(0, 256)] * 127)
    assert not io.is_quiet(PATIENCE)
    return io


def event_held(subsystem):
    controller = subsystem.connect()
    controller.io_queue()
    controller.watch(nvme.NOTICE_NAMESPACES)
    return controller.admin


STATES = [
    fresh,
    half_a_handshake,
    connect_in_flight,
    half_a_capsule,
    half_a_writes_data,
    replies_unread,
    event_held,
]


def socket_count(target):
    return sum(name.startswith("socket:") for name in target.open_files().values())


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("ending", ["reset", "close"])
def test_a_connection_that_ends_in_any_state_is_freed(target, subsystem, state, ending):
    sockets = socket_count(target)
    for _ in range(5):
        getattr(state(subsystem), ending)()
        target.close_hosts()
    wait_until(lambda: not subsystem.controllers() and not target.connection_count(), "the queues are gone")
    wait_until(lambda: socket_count(target) <= sockets, "the sockets are closed")
    assert not any(subsystem.connect().io_queue().read(0, 256))


def test_a_reset_at_any_byte_frees_everything_and_writes_no_part(own_target):
    target = own_target(reactors=1)
    subsystem = target.export(target.malloc())
    controller = subsystem.connect()
    witness, framer, data = controller.io_queue(), pdu.Framer(), b"r" * 512
    connect = controller.connect_command(qid=2)
    # PDUs and their header sizes. One command at a time always takes the first slot, so the tag is 0.
    steps = [
        (pdu.icreq(), 128),
        (framer.capsule(connect.encode(1, True), connect.data), 72),
        (framer.capsule(nvme.write(1, data).encode(2, True), data), 72),
        (framer.capsule(nvme.write(2, data).encode(3)), 72),
        (framer.h2c_data(3, 0, 0, data), 24),
    ]

    def buffers():
        return target.rpc("nvmf_get_stats")["poll_groups"][0]["buffers_in_use"]

    witness.write(0, bytes(16 * KIB))
    sockets, idle = len(target.open_files()), buffers()
    for done, (raw, header) in enumerate(steps):
        for cut in [*range(header), *range(header, len(raw), 61), len(raw) - 1]:
            connection = subsystem.queue(handshake=False)
            for earlier, _ in steps[:done]:
                connection.send(earlier)
                connection.receive()
            connection.send(raw[:cut])
            witness.run(nvme.flush())  # a turn of the reactor, which so reads those bytes before the reset
            connection.reset()
            assert witness.read(1, 2) == (data if done > 2 else bytes(512)) + bytes(512)
    wait_until(lambda: target.connection_count() == 2, "the queues are gone")
    wait_until(lambda: len(target.open_files()) <= sockets and buffers() <= idle, "all has come back")
    again = subsystem.queue(handshake=False)
    for raw, _ in steps:
        again.send(raw)
        again.receive()
    assert witness.read(1, 2) == data * 2


def test_a_handshake_that_trickles_in_times_out_all_the_same(own_target):
    target = own_target(transport={"handshake_timeout_sec": 1})
    queue = fresh(target.export())
    for byte in pdu.icreq()[:-1]:
        queue.send(bytes([byte]))
        if not queue.is_quiet(0.1):
            break
    else:
        raise AssertionError("each byte has started the time again")
    with pytest.raises(Closed):
        queue.receive()


def test_buffers_of_reset_connections_are_used_again(target, subsystem):
    def churn(rounds):
        for _ in range(rounds):
            half_a_writes_data(subsystem).reset()
            replies_unread(subsystem).reset()
            target.close_hosts()
            wait_until(lambda: not target.connection_count(), "the queues are gone")
        return target.resident_bytes()

    # Kept buffers would either run out, which hangs a round, or add 16 MiB with each.
    warm = churn(5)
    assert churn(25) - warm < 128 * MIB or SANITIZED


def test_closing_the_admin_queue_ends_the_io_queues(subsystem, controller):
    queues = [controller.io_queue() for _ in range(3)]
    controller.admin.close()
    for io in queues:
        io.wait_closed()
    wait_until(lambda: not subsystem.controllers(), "the controller is gone")


def test_closing_an_io_queue_leaves_the_others(subsystem, controller, io):
    controller.io_queue().reset()
    wait_until(lambda: len(subsystem.qpairs()) == 2, "the queue is gone")
    assert io.read(0, 1) == bytes(512)


@pytest.mark.parametrize("ending", ["reset", "close"])
def test_an_old_write_cannot_land_after_its_queue_is_connected_again(target, disk_file, ending):
    controller = target.export(target.aio(disk_file)).connect()
    io = controller.io_queue(qid=1)
    for turn in range(1, 21):
        io.submit_all([nvme.write(0, b"\xff" * 4 * KIB)] * 64)
        getattr(io, ending)()
        io = controller.io_queue(qid=1)
        io.write(0, bytes([turn]) * 4 * KIB)
        time.sleep(0.005)  # time for a straggler to land
        assert io.read(0, 8) == bytes([turn]) * 4 * KIB


@pytest.mark.parametrize(
    "command", [nvme.write(0, bytes(LARGEST)), nvme.read(0, 256)], ids=["withholds data", "does not read"]
)
def test_a_stalled_host_starves_nobody(subsystem, rng, command):
    # The stalled queues ask for 256 MiB, and their 30 s timeout is longer than the harness waits.
    greedy = subsystem.connect()
    for io in [greedy.io_queue(receive_buffer=16 * KIB) for _ in range(16)]:
        io.submit_all([command] * 127, withhold=True)
    time.sleep(0.2)  # so that they get all that they can first
    controller = subsystem.connect(hostnqn="nqn.2025-01.org.example:punctual")
    for io in [controller.io_queue() for _ in range(4)]:
        data = rng.randbytes(LARGEST)
        io.write(1024, data)
        assert io.read(1024, 256) == data


def test_stalled_connections_time_out_and_idle_ones_do_not(start_target):
    target = start_target(transport={"handshake_timeout_sec": 1, "data_timeout_sec": 1})
    subsystem = target.export(target.malloc())
    idle = subsystem.connect().io_queue()
    never_connects = subsystem.queue()
    stalled = [state(subsystem) for state in (fresh, half_a_handshake, half_a_writes_data)]
    deaf = replies_unread(subsystem)
    for queue in (never_connects, *stalled):
        queue.wait_closed()
    # Reading from the deaf one would end its stall, so ask the target.
    wait_until(lambda: sum(row["qid"] != 0 for row in subsystem.qpairs()) == 1, "the deaf host is dropped")
    deaf.wait_closed()
    assert not any(idle.read(0, 256))


def test_connections_over_the_limit_are_turned_away_until_one_ends(start_target):
    target = start_target(transport={"max_connections": 3})
    subsystem = target.export(target.malloc())
    controller = subsystem.connect()
    first, second = controller.io_queue(), controller.io_queue()

    def is_admitted():
        try:
            subsystem.queue()
        except (Closed, ConnectionError):
            return False
        return True

    assert not is_admitted()
    assert first.read(0, 1) == bytes(512)
    second.close()
    wait_until(is_admitted, "there is room again")


def test_a_controller_takes_127_io_queues(controller):
    queues = [controller.io_queue() for _ in range(127)]
    requests = [io.submit(nvme.write(io.qid, bytes([io.qid]) * 512)) for io in queues]
    for io, request in zip(queues, requests, strict=True):
        io.finish(request)
    assert queues[0].read(1, 127) == b"".join(bytes([qid]) * 512 for qid in range(1, 128))


def test_forty_full_queues_of_unanswered_writes_starve_no_other_host(target, subsystem, rng):
    greedy = subsystem.connect(hostnqn="nqn.2026-01.org.example:greedy")
    write = nvme.write(0, bytes(128 * KIB))
    for _ in range(40):
        queue = greedy.io_queue()
        queue.wait_r2t(queue.submit_all([write] * 127, withhold=True)[0])
    io, data = subsystem.connect().io_queue(), rng.randbytes(128 * KIB)
    for request in io.submit_all([nvme.write(256 * (n % 32), data) for n in range(64)]):
        io.finish(request)
    assert io.read(256, 256) == data
