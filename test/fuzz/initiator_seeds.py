"""The first inputs of fuzz_initiator.c, whose plan this writes."""

import struct

from harness import pdu
from harness.scripted import c2h_data, r2t, response

FLUSH, WRITE, READ, ZEROES, DISCARD = range(5)
MEND_DIGESTS, DISCOVER, TO_ADMIN, TRANSIENT = 4, 8, 16, 32
NAMESPACE, CONTROLLER, ACTIVE_LIST, DESCRIPTORS, LIMITS, DISCOVERY_LOG, HANDSHAKE = 0, 1, 2, 3, 6, 7, 8
EVENT_CID = 31
BLOCK = bytes(range(32)) * 16


def plan(flags=0, ios=(), patches=(), cut=0, room=0):
    """`ios` holds (kind, blocks), and `patches` (page, offset, value)."""
    raw = struct.pack("<B3x4H4H", flags, *[cut] * 4, *[room] * 4)
    raw += b"".join(struct.pack("<BB", *io) for io in ios).ljust(12, b"\0")
    return raw + b"".join(struct.pack("<BBHI", page, 4, *patch) for page, *patch in patches).ljust(48, b"\0")


def initiator_seeds():
    ios = [(READ, 2), (WRITE, 1), (WRITE, 20), (READ, 1), (DISCARD, 9), (ZEROES, 200)]
    for digests in range(4):
        framer = pdu.Framer(digests)
        answers = [
            c2h_data(framer, 0, 0, BLOCK, 0),
            r2t(framer, 2, 0, 9 * 1024),
            response(framer, 1),
            c2h_data(framer, 3, 0, BLOCK, pdu.LAST | pdu.SUCCESS),
            c2h_data(framer, 0, 512, BLOCK),
            r2t(framer, 2, 9 * 1024, 1024),
            response(framer, 4, status=6),
            *(response(framer, cid) for cid in (0, 2, 4, 5)),
        ]
        for cut, room in ((0, 0), (24, 0), (13, 3000)):
            yield plan(digests | MEND_DIGESTS | TRANSIENT * bool(room), ios, (), cut, room) + b"".join(
                answers
            )
        yield plan(digests | TO_ADMIN) + response(framer, EVENT_CID)
    yield plan(ios=[(READ, 64)], cut=700) + c2h_data(pdu.Framer(), 0, 0, 16 * BLOCK, 0)
    yield plan(DISCOVER, patches=[(DISCOVERY_LOG, 8, 5), (DISCOVERY_LOG, 1024 + 256, 0x0A6E716E)])
    yield plan(
        ios=ios, patches=[(CONTROLLER, 77, 1), (ACTIVE_LIST, 4, 2), (LIMITS, 4, 3), (HANDSHAKE, 8, 7 << 16)]
    )
    yield plan(ios=ios, patches=[(DESCRIPTORS, 0, 0x1003), (DESCRIPTORS, 4, 1), (NAMESPACE, 46, 8)])
