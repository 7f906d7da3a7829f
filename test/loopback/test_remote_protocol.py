"""The initiator against a target that checks every PDU, uses the protocol's corners, or sends nonsense."""

import pytest
from harness import nvme, pdu
from harness.nvme import Admin, Cns, Io, Status
from harness.pdu import Fes, Type
from harness.remote import PATH_ERROR, attach, disks, path, queue_to, refusal, wait_for_state
from harness.scripted import CAP, NAMESPACE, PROPERTY_SET, c2h_data, icresp, r2t, response
from harness.util import KIB, wait_until
from harness.workload import Model

DIGESTS = {"hdgst": True, "ddgst": True}
SIZE = 8 * KIB  # more than fits in a capsule
JUNK, HALF = b"j" * SIZE, b"j" * (SIZE // 2)
FUA = 1 << 30

CORNERS = {
    "several R2Ts": {"r2t_size": 3 * KIB},
    "small MAXH2CDATA": {"max_h2c_data": 4096, "r2t_size": 10 * KIB},
    "no data in capsules": {"capsule_data": 0},
    "alignment of 128": {"cpda": 31},
    "alignment of 20": {"cpda": 4},
    "data in pieces": {"c2h_size": 1000},
    "SUCCESS flag": {"success_flag": True, "c2h_size": 4096},
    "8 KiB transfers, 2 commands": {"controller": {"mdts": 1, "maxcmd": 2, "oncs": 4}},
}


@pytest.mark.parametrize("digests", [{}, DIGESTS], ids=["plain", "digests"])
@pytest.mark.parametrize("corner", CORNERS)
def test_data_survives(scripted, near, corner, digests):
    vars(scripted).update(CORNERS[corner])
    queue, model = queue_to(near, scripted, **digests), Model(corner, 256 * KIB)
    model.image[: 32 * KIB] = data = model.rng.randbytes(32 * KIB)
    queue.write(0, data)
    assert queue.read(0, 64) == data
    for _ in range(3):
        model.run_batch(queue)
    assert scripted.disk[: 256 * KIB] == model.image and path(near)["resets"] == 0
    assert {link.framer.digests for link in scripted.links} == {3 if digests else 0}
    assert "transfers" not in corner or max(command.length for command in scripted.commands) == 8 * KIB


@pytest.mark.parametrize("oncs, zeroing", [(0xC, Io.WRITE_ZEROES), (0x4, Io.WRITE)])
def test_flush_fua_discard_and_zeroes_reach_the_target(scripted, near, oncs, zeroing):
    scripted.controller["oncs"] = oncs
    queue = queue_to(near, scripted)
    queue.write(0, JUNK, fua=True)
    for command in (nvme.flush(), nvme.dataset_management([(1, 2)]), nvme.write_zeroes(4, 1)):
        queue.run(command)
    write, *others = scripted.io_commands()
    assert write.dwords[2] & FUA
    assert [command.opcode for command in others] == [Io.FLUSH, Io.DATASET_MANAGEMENT, zeroing]
    assert scripted.disk[: 6 * 512 : 512] == b"j\0\0j\0j"


def test_detach_shuts_the_controller_down(scripted, near):
    attach(near, scripted)
    near.rpc("bdev_nvme_detach_controller", name="Far")
    sets = [c for c in scripted.commands if (c.opcode, c.nsid) == (nvme.FABRICS, PROPERTY_SET)]
    assert sets[-1].dwords[2] == nvme.CC_ENABLE | nvme.CC_SHUTDOWN


def test_reads_pass_a_full_write_queue(scripted, near):
    scripted.script = lambda _, command: b"" if command.qid and command.opcode == Io.WRITE else None
    queue = queue_to(near, scripted, separate_write_queues=True, queues_per_core=2, io_queue_size=2)
    writes = queue.submit_all([nvme.write(lba, bytes(512)) for lba in range(6)])
    wait_until(lambda: len(scripted.io_commands()) == 4, "both write queues are full")
    for lba in range(4):
        queue.read(100 + lba, 1)
    reading, writing = (
        {c.qid for c in scripted.io_commands() if c.opcode == op} for op in (Io.READ, Io.WRITE)
    )
    assert len(reading) == len(writing) == 2 and not reading & writing
    scripted.script = lambda *_: None
    scripted.hang_up()
    for write in writes:
        queue.finish(write)


# What answers a read or a write, given the framer and the command's ID; and the termination that it earns.
NONSENSE = {
    "unknown ID": (Io.READ, Fes.INVALID_HEADER_FIELD, lambda f, cid: response(f, cid + 1)),
    "huge ID": (Io.READ, Fes.INVALID_HEADER_FIELD, lambda f, _: c2h_data(f, 0xFFFF, 0, JUNK)),
    "success without data": (Io.READ, Fes.SEQUENCE_ERROR, response),
    "short data": (Io.READ, Fes.SEQUENCE_ERROR, lambda f, cid: c2h_data(f, cid, 0, HALF) + response(f, cid)),
    "short data with SUCCESS": (Io.READ, Fes.SEQUENCE_ERROR, lambda f, cid: c2h_data(f, cid, 0, HALF, 12)),
    "one half twice": (Io.READ, Fes.DATA_OUT_OF_RANGE, lambda f, cid: 2 * c2h_data(f, cid, 0, HALF, 0)),
    "offset that wraps": (Io.READ, Fes.DATA_OUT_OF_RANGE, lambda f, cid: c2h_data(f, cid, 2**32 - 4, HALF)),
    "too much data": (Io.READ, Fes.DATA_OUT_OF_RANGE, lambda f, cid: c2h_data(f, cid, 0, JUNK + b"more")),
    "false length": (
        Io.READ,
        Fes.INVALID_HEADER_FIELD,
        lambda f, cid: c2h_data(f, cid, 0, HALF, length=SIZE),
    ),
    "header digest": (Io.READ, Fes.HEADER_DIGEST_ERROR, lambda f, cid: pdu.flip(response(f, cid), 9)),
    "missing digests": (Io.READ, Fes.INVALID_HEADER_FIELD, lambda _, cid: response(pdu.Framer(), cid)),
    "data digest": (Io.READ, None, lambda f, cid: pdu.flip(c2h_data(f, cid, 0, JUNK), 99) + response(f, cid)),
    "data digest with SUCCESS": (Io.READ, None, lambda f, cid: pdu.flip(c2h_data(f, cid, 0, JUNK, 12), -1)),
    "R2T for a read": (Io.READ, Fes.DATA_OUT_OF_RANGE, lambda f, cid: r2t(f, cid, 0, SIZE)),
    "second handshake": (Io.READ, Fes.SEQUENCE_ERROR, lambda *_: icresp(3)),
    "a host's PDU": (Io.READ, Fes.INVALID_HEADER_FIELD, lambda f, _: f.capsule(bytes(64))),
    "termination": (Io.READ, None, lambda *_: bytes([Type.C2H_TERM]) + pdu.h2c_term(1)[1:]),
    "success before R2T": (Io.WRITE, Fes.SEQUENCE_ERROR, response),
    "data for a write": (Io.WRITE, Fes.SEQUENCE_ERROR, lambda f, cid: c2h_data(f, cid, 0, JUNK)),
    "R2T past the end": (Io.WRITE, Fes.DATA_OUT_OF_RANGE, lambda f, cid: r2t(f, cid, 0, SIZE + 4)),
    "R2T that skips": (Io.WRITE, Fes.DATA_OUT_OF_RANGE, lambda f, cid: r2t(f, cid, 512, 512)),
    "empty R2T": (Io.WRITE, Fes.DATA_OUT_OF_RANGE, lambda f, cid: r2t(f, cid, 0, 0)),
    "two R2Ts at once": (Io.WRITE, Fes.INVALID_HEADER_FIELD, lambda f, cid: 2 * r2t(f, cid, 0, 512)),
}


@pytest.mark.parametrize("name", NONSENSE)
def test_nonsense_gives_an_error_and_the_disk_works_again(scripted, near, name):
    opcode, termination, answer = NONSENSE[name]
    near.rpc("bdev_nvme_set_options", bdev_retry_count=0)
    scripted.script = lambda link, command: answer(link.framer, command.cid) if command.qid else None
    queue = queue_to(near, scripted, **DIGESTS)
    request = queue.execute(nvme.read(0, SIZE // 512) if opcode == Io.READ else nvme.write(0, JUNK))
    assert request.status == Status.INTERNAL_ERROR and not request.data
    if termination:
        assert wait_until(lambda: scripted.terminations, "the host says why") == [termination]
    scripted.script = lambda *_: None
    assert queue.read(0, SIZE // 512) == bytes(SIZE)


def test_damaged_data_is_read_again_on_the_same_connection(scripted, near):
    def damage_once(link, command):
        if len(scripted.io_commands()) == 1:
            return pdu.flip(c2h_data(link.framer, command.cid, 0, JUNK, pdu.LAST | pdu.SUCCESS), 99)

    scripted.script = damage_once
    assert queue_to(near, scripted, **DIGESTS).read(0, SIZE // 512) == bytes(SIZE)
    assert len(scripted.io_commands()) == 2 and path(near)["resets"] == 0


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"handshake": icresp(pfv=1)}, "no valid NVMe/TCP handshake"),
        ({"handshake": icresp(cpda=32)}, "no valid NVMe/TCP handshake"),
        ({"handshake": icresp(max_h2c_data=0)}, "no valid NVMe/TCP handshake"),
        ({"handshake": b"HTTP/1.1 400 Bad Request\r\n\r\n"}, "no valid NVMe/TCP handshake"),
        ({"handshake": icresp(digests=1)}, "the digests that were asked for"),
        ({"hangs_up": True}, "the handshake with"),
        ({"cap": CAP & ~0xFFFF}, "lacks the NVM command set or 4 KiB pages"),
        ({"cap": CAP | 15 << 48}, "lacks the NVM command set or 4 KiB pages"),
    ],
    ids=["version", "alignment", "MAXH2CDATA", "HTTP", "digests", "close", "one entry", "huge pages"],
)
def test_an_unusable_target_is_refused(scripted, near, changes, message):
    vars(scripted).update(changes)
    assert message in refusal(near, scripted)


def test_absurd_namespaces_are_left_out(scripted, near):
    absurd = [
        {"lbads": 0},
        {"lbads": 255},
        {"ms": 8},
        {"nsze": 2**64 - 1},
        {"nsze": 0},
        {"flbas": 255, "nlbaf": 255},
    ]
    scripted.namespaces = {nsid: NAMESPACE | fields for nsid, fields in enumerate([*absurd, {}], 1)}
    scripted.namespaces |= {nvme.ALL_NAMESPACES: NAMESPACE, 50: NAMESPACE}
    scripted.controller |= {"mdts": 255, "ioccsz": 1, "maxcmd": 1, "nn": 2**32 - 1, "mn": b"\xff\n" * 20}
    scripted.capsule_data = 0
    queue = queue_to(near, scripted)
    assert list(disks(near)) == ["Farn7"]
    queue.write(0, JUNK)
    assert queue.read(0, SIZE // 512) == JUNK


def test_a_damaged_identify_loses_no_namespace(scripted, near):
    def damage_once(link, command):
        if command.identifies(Cns.NAMESPACE):
            scripted.script = lambda *_: None
            return pdu.flip(c2h_data(link.framer, command.cid, 0, HALF, pdu.LAST | pdu.SUCCESS), -1)

    queue = queue_to(near, scripted, **DIGESTS)
    scripted.script = damage_once
    scripted.announce_namespaces()
    wait_for_state(near, "enabled", resets=1)
    assert queue.read(0, 1) == bytes(512)


@pytest.mark.parametrize("field", ["eui64", "nguid", "lbads"])
def test_an_outstanding_write_never_lands_on_another_disk(scripted, near, field):
    scripted.namespaces[1]["eui64"] = 1
    scripted.script = lambda _, command: b"" if command.qid else None
    queue = queue_to(near, scripted)
    write = queue.submit(nvme.write(0, JUNK[:512]))
    wait_until(scripted.io_commands, "the write is outstanding")
    scripted.namespaces[1][field] = 12
    scripted.script = lambda *_: None
    scripted.hang_up()
    assert queue.wait(write).status == PATH_ERROR and len(scripted.io_commands()) == 1


def test_a_notice_that_comes_along_with_an_answer_is_seen(scripted, near):
    def change_again(link, command):
        if command.identifies(Cns.DESCRIPTORS) and command.nsid == max(scripted.namespaces) == 2:
            scripted.namespaces[3] = NAMESPACE
            link.announce_namespaces()

    near.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=0)
    attach(near, scripted)
    scripted.script = change_again
    scripted.namespaces[2] = NAMESPACE
    scripted.announce_namespaces()
    wait_until(lambda: "Farn3" in disks(near), "the second change is seen")


def test_a_command_that_is_interrupted_is_sent_again_without_using_up_its_retries(scripted, near):
    left = {Admin.IDENTIFY: 2, Io.WRITE: 6}

    def interrupt(link, command):
        if left.get(command.opcode) and bool(command.qid) == (command.opcode == Io.WRITE):
            left[command.opcode] -= 1
            return response(link.framer, command.cid, 0x21)

    scripted.script = interrupt
    queue = queue_to(near, scripted)
    queue.write(0, b"d" * 512)
    assert (list(left.values()), queue.read(0, 1)) == ([0, 0], b"d" * 512)
