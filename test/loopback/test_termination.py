"""Broken framing ends that connection, with the right reason, and harms nothing else."""

import pytest
from harness import nvme, pdu
from harness.host import Closed, Terminated
from harness.pdu import Fes, Type
from harness.util import KIB

FLUSH = nvme.flush().encode(1)


def patched(raw, offset, value):
    return raw[:offset] + value + raw[offset + len(value) :]


@pytest.mark.parametrize(
    ("raw", "reasons", "field"),
    [
        (pdu.icreq(pfv=1), {Fes.UNSUPPORTED_PARAMETER, Fes.INVALID_HEADER_FIELD}, 8),
        (pdu.icreq(hpda=32), {Fes.UNSUPPORTED_PARAMETER, Fes.INVALID_HEADER_FIELD}, 10),
        (patched(pdu.icreq(), 2, b"\x7c"), {Fes.INVALID_HEADER_FIELD}, 2),
        (patched(pdu.icreq(), 4, b"\x84") + bytes(4), {Fes.INVALID_HEADER_FIELD}, 4),
    ],
    ids=["version", "alignment", "hlen", "plen"],
)
def test_a_bad_handshake_names_the_field(subsystem, raw, reasons, field):
    queue = subsystem.queue(handshake=False)
    queue.send(raw)
    termination = queue.expect_termination()
    assert termination.fes in reasons
    assert termination.fei == field


def test_a_command_before_the_handshake_is_out_of_sequence(subsystem):
    queue = subsystem.queue(handshake=False)
    queue.send(queue.framer.capsule(FLUSH))
    assert queue.expect_termination().fes == Fes.SEQUENCE_ERROR


def test_a_second_handshake_is_out_of_sequence(subsystem):
    queue = subsystem.queue()
    queue.send(pdu.icreq())
    assert queue.expect_termination().fes == Fes.SEQUENCE_ERROR


@pytest.mark.parametrize("kind", [Type.ICRESP, Type.C2H_TERM, Type.RESPONSE, Type.C2H_DATA, Type.R2T, 8, 255])
def test_a_pdu_type_that_no_host_sends_is_refused(io, kind):
    raw = io.framer.frame(kind, bytes(16))
    io.send(raw)
    termination = io.expect_termination()
    assert (termination.fes, termination.fei) == (Fes.INVALID_HEADER_FIELD, 0)
    assert len(termination.header) >= 8 and raw.startswith(termination.header)


@pytest.mark.parametrize(
    ("data", "lie", "field"),
    [(0, {"hlen": 24}, 2), (0, {"hlen": 76, "plen": 76}, 2), (0, {"plen": 71}, 4), (512, {"pdo": 8}, 3)],
    ids=["short hlen", "long hlen", "plen inside the header", "data inside the header"],
)
def test_a_bad_capsule_header_names_the_field(io, data, lie, field):
    io.send(io.framer.capsule(nvme.write(0, bytes(512)).encode(1, True), bytes(data), **lie) + bytes(4))
    termination = io.expect_termination()
    assert (termination.fes, termination.fei) == (Fes.INVALID_HEADER_FIELD, field)


@pytest.mark.parametrize("plen", [72 + 64 * KIB, 0x7FFFFFFC, 0xFFFFFFFF])
def test_an_oversized_capsule_is_refused_without_waiting_for_it(io, plen):
    io.send(io.framer.capsule(nvme.write(0, bytes(64 * KIB)).encode(1, True), bytes(512), plen=plen))
    assert io.expect_termination().fes in (Fes.INVALID_HEADER_FIELD, Fes.DATA_LIMIT_EXCEEDED)


@pytest.mark.parametrize("index", [10, 48, 72], ids=["command id", "lba", "digest"])
def test_a_wrong_header_digest_ends_the_connection(subsystem, index):
    controller = subsystem.connect(digests=pdu.HDGST)
    io = controller.io_queue()
    io.send(pdu.flip(io.prepare(nvme.write(0, b"x" * 512))[1], index))
    assert io.expect_termination().fes == Fes.HEADER_DIGEST_ERROR
    assert not any(subsystem.connect().io_queue().read(0, 256))


def test_a_wrong_header_digest_on_h2c_data_ends_the_connection(subsystem):
    io = subsystem.connect(digests=pdu.HDGST).io_queue()
    request = io.submit(nvme.write(0, b"x" * 512), withhold=True)
    io.send(pdu.flip(io.data_pdus(request, io.wait_r2t(request))[0], 24))
    assert io.expect_termination().fes == Fes.HEADER_DIGEST_ERROR


UNKNOWN = {Fes.INVALID_HEADER_FIELD, Fes.SEQUENCE_ERROR}
OUTSIDE = {Fes.DATA_OUT_OF_RANGE}


@pytest.mark.parametrize(
    ("changes", "reasons"),
    [
        ({"tag": 0x7777}, UNKNOWN),
        ({"tag": 0xFFFF}, UNKNOWN),
        ({"cid": 0x7777}, UNKNOWN),
        ({"offset": 8 * KIB}, OUTSIDE),
        ({"offset": 4}, OUTSIDE),
        ({"offset": 0xFFFFF000}, OUTSIDE),
        ({"data": b"x" * (8 * KIB + 4)}, OUTSIDE),
        ({"plen": 24 + 4 * KIB}, {Fes.INVALID_HEADER_FIELD}),
    ],
    ids=["tag", "last tag", "command", "past the end", "across the end", "wrapping", "too long", "plen"],
)
def test_h2c_data_that_does_not_match_its_r2t_writes_nothing(subsystem, io, changes, reasons):
    request = io.submit(nvme.write(0, b"x" * 8 * KIB), withhold=True)
    right = {"cid": request.cid, "tag": io.wait_r2t(request).tag, "offset": 0, "data": request.command.data}
    io.send(io.framer.h2c_data(**right | changes))
    assert io.expect_termination().fes in reasons
    assert not any(subsystem.connect().io_queue().read(0, 64))


def test_repeating_a_piece_does_not_complete_a_write(subsystem, io):
    # Counting bytes alone would write the buffer's stale second half to the disk.
    request = io.submit(nvme.write(0, b"x" * 8 * KIB), withhold=True)
    first, _ = io.data_pdus(request, io.wait_r2t(request), 4 * KIB)
    io.send(first + first)
    assert io.expect_termination().fes in OUTSIDE | UNKNOWN
    assert not any(subsystem.connect().io_queue().read(0, 16))


def test_the_tag_of_a_finished_write_is_unknown(subsystem, io):
    request = io.run(nvme.write(0, b"a" * 8 * KIB))
    io.send(io.framer.h2c_data(request.cid, request.r2ts[0].tag, 0, b"b" * 8 * KIB))
    assert io.expect_termination().fes in UNKNOWN
    assert subsystem.connect().io_queue().read(0, 16) == b"a" * 8 * KIB


def test_more_commands_than_the_queue_holds_end_the_connection(controller):
    io = controller.io_queue(entries=4)
    # A host may go beyond the queue's size as the head moves on, but never beyond MAXCMD.
    io.submit_all([nvme.write(0, bytes(512))] * 140, withhold=True)
    with pytest.raises(Terminated):
        while True:
            io.step()


def test_a_termination_request_from_the_host_closes_the_connection(io):
    io.send(pdu.h2c_term(Fes.INVALID_HEADER_FIELD))
    with pytest.raises(Closed) as closed:
        io.receive()
    assert not isinstance(closed.value, Terminated)  # it is not answered in kind


def test_damaged_streams_do_not_disturb_another_host(target, subsystem, io, rng):
    io.write(0, b"k" * 512)
    victim = target.export(target.malloc())
    commands = [nvme.write(1, bytes(1024)), nvme.read(0, 9), nvme.dataset_management([(0, 8)]), nvme.flush()]
    commands += [nvme.write(0, bytes(8 * KIB)), nvme.identify(1), nvme.get_log(2, 512), nvme.abort(1, 1)]
    for _ in range(100):
        with victim.connect(digests=rng.choice((0, 0, pdu.DDGST))) as controller:
            queue = controller.io_queue() if rng.random() < 0.6 else controller.admin
            stream = b""
            for command in rng.sample(commands, 4):
                capsule = bytearray(queue.prepare(command)[1])
                for _ in range(rng.randint(1, 3)):
                    capsule[rng.randrange(72)] = rng.choice((0, 1, 0x7F, 0xFF, rng.randrange(256)))
                stream += capsule
            queue.send(stream)
            queue.finish_sending()
            queue.wait_closed()
    assert io.read(0, 1) == b"k" * 512
