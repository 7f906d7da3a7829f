"""Well-formed PDUs in every shape that a host may choose."""

import time

import pytest
from harness import nvme, pdu
from harness.host import HOST_NQN
from harness.nvme import Cns, Status
from harness.util import KIB

every_digest = pytest.mark.parametrize("digests", range(4), ids=["none", "header", "data", "both"])
BOTH = pdu.HDGST | pdu.DDGST


def send_in_pieces(queue, pieces):
    for piece in pieces:
        queue.send(piece)
        time.sleep(0.0005)  # so that the target reads each piece by itself


def test_the_harness_computes_crc32c():
    assert pdu.crc32c(b"123456789") == 0xE3069283


@every_digest
def test_io_works_with_every_digest_combination(subsystem, rng, digests):
    io = subsystem.connect(digests=digests).io_queue()
    for size in (512, 4 * KIB, 4 * KIB + 512, 128 * KIB):
        data = rng.randbytes(size)
        io.write(3, data)
        assert io.read(3, size // 512) == data


@every_digest
def test_discovery_works_with_every_digest_combination(subsystem, digests):
    assert [entry.subnqn for entry in subsystem.discovery(digests=digests).discover()] == [subsystem.nqn]


@pytest.mark.parametrize("hpda", [1, 2, 6, 7, 15, 31])
@pytest.mark.parametrize("digests", [0, BOTH])
def test_data_offsets_follow_the_hosts_alignment(subsystem, rng, hpda, digests):
    # The host checks the offset and the padding of every C2HData PDU.
    io = subsystem.connect(hpda=hpda, digests=digests).io_queue()
    data = rng.randbytes(8 * KIB)
    io.write(0, data)
    assert io.read(0, 16) == data


def test_the_handshake_may_arrive_byte_by_byte(subsystem):
    queue = subsystem.queue(handshake=False)
    send_in_pieces(queue, (bytes([byte]) for byte in pdu.icreq(BOTH)))
    queue.finish_handshake(BOTH)
    assert queue.max_h2c_data == 128 * KIB
    assert queue.status(nvme.connect(subsystem.nqn, HOST_NQN, b"h" * 16)) == Status.SUCCESS


@pytest.mark.parametrize("digests", [0, BOTH])
def test_a_capsule_may_be_cut_at_any_byte(subsystem, rng, digests):
    io = subsystem.connect(digests=digests).io_queue()
    size = len(io.framer.capsule(bytes(64), bytes(512)))
    data = rng.randbytes(512 * size)
    for cut in range(1, size):
        # The flush in front proves that the target has read the first part before the rest is sent.
        marker, whole = io.prepare(nvme.flush())
        request, capsule = io.prepare(nvme.write(cut, data[cut * 512 :][:512]))
        io.send(whole + capsule[:cut])
        io.finish(marker)
        io.send(capsule[cut:])
        io.finish(request)
    for lba in range(1, size):
        assert io.read(lba, 1) == data[lba * 512 :][:512]


@pytest.mark.parametrize("digests", [0, BOTH])
def test_h2c_data_may_be_cut_at_any_byte(subsystem, rng, digests):
    io = subsystem.connect(digests=digests).io_queue()
    for cut in range(1, len(io.framer.h2c_data(0, 0, 0, bytes(512)))):
        data = rng.randbytes(512)
        request = io.submit(nvme.write(0, data), withhold=True)
        (raw,) = io.data_pdus(request, io.wait_r2t(request))
        marker, whole = io.prepare(nvme.flush())
        io.send(whole + raw[:cut])
        io.finish(marker)
        io.send(raw[cut:])
        io.finish(request)
        assert io.read(0, 1) == data


@every_digest
def test_a_large_payload_may_arrive_in_random_pieces(subsystem, rng, digests):
    io = subsystem.connect(digests=digests).io_queue()
    data = rng.randbytes(128 * KIB)
    request = io.submit(nvme.write(0, data), withhold=True)
    stream = b"".join(io.data_pdus(request, io.wait_r2t(request), 48 * KIB))
    cuts = sorted({0, *rng.sample(range(len(stream)), 40), *range(len(stream) - 5, len(stream))})
    send_in_pieces(io, (stream[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True)))
    io.finish(request)
    assert io.read(0, 256) == data


@pytest.mark.parametrize("piece", [4, 516, 4 * KIB])
@pytest.mark.parametrize("digests", [0, BOTH])
def test_one_r2t_may_be_answered_by_many_pdus(subsystem, rng, piece, digests):
    io = subsystem.connect(digests=digests).io_queue()
    data = rng.randbytes(16 * KIB)
    request = io.submit(nvme.write(0, data), withhold=True)
    r2t = io.wait_r2t(request)
    assert (r2t.offset, r2t.length) == (0, len(data))
    io.send(b"".join(io.data_pdus(request, r2t, piece)))
    io.finish(request)
    assert io.read(0, 32) == data


def test_the_data_of_several_writes_may_be_interleaved(io, rng):
    data = [rng.randbytes(16 * KIB) for _ in range(4)]
    requests = io.submit_all((nvme.write(32 * n, part) for n, part in enumerate(data)), withhold=True)
    streams = [io.data_pdus(request, io.wait_r2t(request), 4 * KIB) for request in reversed(requests)]
    assert len({request.r2ts[0].tag for request in requests}) == 4
    io.send(b"".join(raw for turn in zip(*streams, strict=True) for raw in turn))
    for request in requests:
        io.finish(request)
    assert io.read(0, 128) == b"".join(data)


@every_digest
def test_many_capsules_may_arrive_at_once(subsystem, rng, digests):
    io = subsystem.connect(digests=digests).io_queue()
    data = [rng.randbytes(512 * rng.randint(1, 8)) for _ in range(127)]
    for request in io.submit_all(nvme.write(8 * n, part) for n, part in enumerate(data)):
        io.finish(request)
    reads = io.submit_all(nvme.read(8 * n, len(part) // 512) for n, part in enumerate(data))
    assert [io.finish(request).data for request in reads] == data


def test_any_command_identifier_works(io):
    requests = [io.submit(nvme.read(0, 1), cid=cid) for cid in (0, 127, 128, 0x8000, 0xFFFE)]
    assert [io.wait(request).status for request in requests] == [Status.SUCCESS] * 5


def test_the_sq_head_advances_by_one_and_wraps(controller):
    io = controller.io_queue(entries=5)
    heads = [io.run(nvme.read(0, 1)).sq_head for _ in range(12)]
    assert heads == [taken % 5 for taken in range(2, 14)]  # Connect took the first entry


def test_a_read_gets_a_response_capsule_while_flow_control_is_on(io):
    assert io.run(nvme.read(0, 8)).sq_head is not None


def test_the_success_flag_replaces_the_response_once_flow_control_is_off(subsystem):
    io = subsystem.connect(flow_control=False).io_queue()
    assert io.run(nvme.read(0, 8)).sq_head is None
    assert io.run(nvme.flush()).sq_head is not None  # a stray response to the read would come first


def test_a_failed_read_never_gets_the_success_flag(subsystem):
    io = subsystem.connect(flow_control=False).io_queue()
    request = io.execute(nvme.read(1 << 40, 8))
    assert (request.status, request.data) == (Status.LBA_OUT_OF_RANGE, b"")


def test_the_success_flag_can_be_turned_off(start_target):
    target = start_target(transport={"c2h_success": False})
    io = target.export(target.malloc()).connect(flow_control=False).io_queue()
    assert io.run(nvme.read(0, 8)).sq_head is not None


@pytest.mark.parametrize("in_capsule", [True, False])
def test_a_wrong_data_digest_fails_the_command_and_writes_nothing(subsystem, rng, in_capsule):
    io = subsystem.connect(digests=BOTH).io_queue()
    request, raw = io.prepare(nvme.write(0, rng.randbytes(4 * KIB)), withhold=not in_capsule)
    if not in_capsule:
        io.send(raw)
        (raw,) = io.data_pdus(request, io.wait_r2t(request))
    io.send(pdu.flip(raw, -100))
    assert io.wait(request).status == Status.TRANSIENT_TRANSPORT_ERROR
    assert io.read(0, 8) == bytes(4 * KIB)


@pytest.mark.parametrize("damaged", range(3))
def test_one_wrong_data_digest_among_many_pdus_fails_the_write(subsystem, rng, damaged):
    io = subsystem.connect(digests=pdu.DDGST).io_queue()
    request = io.submit(nvme.write(0, rng.randbytes(12 * KIB)), withhold=True)
    pdus = io.data_pdus(request, io.wait_r2t(request), 4 * KIB)
    pdus[damaged] = pdu.flip(pdus[damaged], -1)
    io.send(b"".join(pdus))
    assert io.wait(request).status == Status.TRANSIENT_TRANSPORT_ERROR
    assert io.read(0, 24) == bytes(12 * KIB)


def test_admin_and_fabrics_capsules_take_8_kib_whatever_the_io_setting(start_target, rng):
    target = start_target(transport={"in_capsule_data_size": 0})
    controller = target.export(target.malloc()).connect()
    assert controller.identify().ioccsz == 4
    unknown = nvme.Command(0xC1, data=rng.randbytes(8 * KIB))
    assert controller.admin.status(unknown, in_capsule=True) == Status.INVALID_OPCODE
    assert len(controller.fetch(nvme.identify(Cns.CONTROLLER))) == 4096

    io = controller.io_queue()  # its Connect carries 1 KiB in the capsule
    data = rng.randbytes(512)
    assert io.run(nvme.write(0, data)).r2ts
    assert io.read(0, 1) == data


def test_connect_data_may_come_by_r2t(subsystem):
    request = subsystem.queue().run(nvme.connect(subsystem.nqn, HOST_NQN, b"h" * 16), in_capsule=False)
    assert [r2t.length for r2t in request.r2ts] == [1024]


def test_a_refused_commands_capsule_data_is_skipped(io):
    # If the target took this data for PDUs, it would find a write to block 0.
    decoy = io.framer.capsule(nvme.write(0, b"x" * 512).encode(99, True), b"x" * 512).ljust(1024, b"\0")
    assert io.status(nvme.write(0, decoy, nsid=9)) == Status.INVALID_NAMESPACE
    assert io.read(0, 1) == bytes(512)
