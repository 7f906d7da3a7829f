"""NVMe/TCP PDUs as bytes. The builders check nothing, so that tests can make bad ones."""

import struct
from dataclasses import dataclass
from enum import IntEnum


class Type(IntEnum):
    ICREQ = 0
    ICRESP = 1
    H2C_TERM = 2
    C2H_TERM = 3
    COMMAND = 4
    RESPONSE = 5
    H2C_DATA = 6
    C2H_DATA = 7
    R2T = 9


class Fes(IntEnum):
    """The fatal error status of a termination request."""

    INVALID_HEADER_FIELD = 1
    SEQUENCE_ERROR = 2
    HEADER_DIGEST_ERROR = 3
    DATA_OUT_OF_RANGE = 4
    DATA_LIMIT_EXCEEDED = 5
    UNSUPPORTED_PARAMETER = 6


HDGST, DDGST, LAST, SUCCESS = 1, 2, 4, 8
COMMON_HEADER = struct.Struct("<BBBBI")  # type, flags, HLEN, PDO, PLEN
TRANSFER = struct.Struct("<HHII4x")  # command id, tag, offset, length: R2T and both data PDUs


def _crc_of_byte(value):
    for _ in range(8):
        value = (value >> 1) ^ (0x82F63B78 if value & 1 else 0)
    return value


_CRC_TABLE = [_crc_of_byte(value) for value in range(256)]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


def digest(data):
    return crc32c(data).to_bytes(4, "little")


def flip(raw, index):
    """The same bytes with one of them damaged."""
    damaged = bytearray(raw)
    damaged[index] ^= 0x55
    return bytes(damaged)


def icreq(digests=0, hpda=0, pfv=0, maxr2t=0):
    return COMMON_HEADER.pack(Type.ICREQ, 0, 128, 0, 128) + struct.pack(
        "<HBBI112x", pfv, hpda, digests, maxr2t
    )


def h2c_term(fes):
    return COMMON_HEADER.pack(Type.H2C_TERM, 0, 24, 0, 24) + struct.pack("<H14x", fes)


@dataclass(frozen=True)
class Framer:
    """Builds the PDUs whose shape depends on the digests that the handshake agreed on."""

    digests: int = 0

    def frame(self, kind, specific, data=b"", flags=0, pad=0, **lies):
        """One PDU. `lies` replaces hlen, pdo or plen; the header digest is right even so."""
        flags |= self.digests & (HDGST | DDGST if data else HDGST)
        hlen = COMMON_HEADER.size + len(specific)
        data_start = hlen + (4 if flags & HDGST else 0) + pad
        trailer = digest(data) if flags & DDGST else b""
        sizes = {"hlen": hlen, "pdo": data_start if data else 0, "plen": data_start + len(data + trailer)}
        header = COMMON_HEADER.pack(kind, flags, *(sizes | lies).values()) + specific
        return header + (digest(header) if flags & HDGST else b"") + bytes(pad) + data + trailer

    def capsule(self, sqe, data=b"", **options):
        return self.frame(Type.COMMAND, sqe, data, **options)

    def h2c_data(self, cid, tag, offset, data, last=True, **options):
        specific = TRANSFER.pack(cid, tag, offset, len(data))
        return self.frame(Type.H2C_DATA, specific, data, LAST if last else 0, **options)
