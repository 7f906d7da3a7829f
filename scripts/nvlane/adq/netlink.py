"""Asks the kernel which receive queue a NAPI ID stands for. No tool of iproute2 or ethtool shows that."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator

NETLINK_GENERIC = 16
REQUEST, ACK, DUMP = 0x1, 0x4, 0x300
ERROR, DONE = 2, 3
CONTROLLER, GET_FAMILY, FAMILY_ID, FAMILY_NAME = 16, 3, 1, 2
QUEUE_GET, QUEUE_ID, QUEUE_IFINDEX, QUEUE_TYPE, QUEUE_NAPI_ID = 10, 1, 2, 3, 4
TYPE_RX = 0

HEADER = struct.Struct("IHHII")
GENERIC_HEADER = struct.Struct("BBH")
ATTRIBUTE = struct.Struct("HH")
U32 = struct.Struct("I")

Attributes = dict[int, bytes]


def queues_by_napi_id(interface: str) -> dict[int, int]:
    """Empty before Linux 6.8, and with a driver that does not tell the kernel."""
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_GENERIC) as sock:
            sock.settimeout(5)
            (found,) = _ask(sock, CONTROLLER, ACK, GET_FAMILY, FAMILY_NAME, b"netdev\0")
            (family,) = struct.unpack("H", found[FAMILY_ID])
            index = U32.pack(socket.if_nametoindex(interface))
            return {
                U32.unpack(queue[QUEUE_NAPI_ID])[0]: U32.unpack(queue[QUEUE_ID])[0]
                for queue in _ask(sock, family, DUMP, QUEUE_GET, QUEUE_IFINDEX, index)
                if QUEUE_NAPI_ID in queue and queue[QUEUE_TYPE] == U32.pack(TYPE_RX)
            }
    except OSError:
        return {}


def _padded(length: int) -> int:
    return (length + 3) & ~3


def _ask(
    sock: socket.socket, family: int, flags: int, command: int, attribute: int, value: bytes
) -> Iterator[Attributes]:
    body = GENERIC_HEADER.pack(command, 1, 0) + ATTRIBUTE.pack(ATTRIBUTE.size + len(value), attribute)
    body += value.ljust(_padded(len(value)), b"\0")
    sock.send(HEADER.pack(HEADER.size + len(body), family, REQUEST | flags, 0, 0) + body)
    while True:
        data = sock.recv(1 << 16)
        while data:
            length, kind, *_ = HEADER.unpack_from(data)
            if kind in (ERROR, DONE):
                if code := struct.unpack_from("i", data, HEADER.size)[0]:
                    raise OSError(-code, "netlink refused the request")
                return
            yield _attributes(data[HEADER.size + GENERIC_HEADER.size : length])
            data = data[_padded(length) :]


def _attributes(data: bytes) -> Attributes:
    found = {}
    while data:
        length, kind = ATTRIBUTE.unpack_from(data)
        found[kind] = data[ATTRIBUTE.size : length]
        data = data[_padded(length) :]
    return found
