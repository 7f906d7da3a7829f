"""Asks the kernel about a NIC's NAPI instances, and sets them. No tool of iproute2 or ethtool does that."""

from __future__ import annotations

import os
import socket
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

NETLINK_GENERIC = 16
REQUEST, ACK, DUMP = 0x1, 0x4, 0x300
ERROR, DONE = 2, 3
CONTROLLER, GET_FAMILY, FAMILY_ID, FAMILY_NAME = 16, 3, 1, 2
QUEUE_GET, QUEUE_ID, QUEUE_IFINDEX, QUEUE_TYPE, QUEUE_NAPI_ID = 10, 1, 2, 3, 4
TYPE_RX = 0
NAPI_GET, NAPI_SET, NAPI_IFINDEX, NAPI_ID = 11, 14, 1, 2
NAPI_SETTINGS = {"defer-hard-irqs": 5, "gro-flush-timeout": 6, "irq-suspend-timeout": 7}

HEADER = struct.Struct("IHHII")
GENERIC_HEADER = struct.Struct("BBH")
ATTRIBUTE = struct.Struct("HH")
U32 = struct.Struct("I")
U64 = struct.Struct("Q")

Attributes = dict[int, bytes]


class Napi(NamedTuple):
    id: int
    settings: dict[str, int]  # empty before Linux 6.13


def queues_by_napi_id(interface: str) -> dict[int, int]:
    """Empty before Linux 6.8, and with a driver that does not tell the kernel."""
    return {
        _number(queue[QUEUE_NAPI_ID]): _number(queue[QUEUE_ID])
        for queue in _dump(QUEUE_GET, QUEUE_IFINDEX, interface)
        if QUEUE_NAPI_ID in queue and _number(queue[QUEUE_TYPE]) == TYPE_RX
    }


def napis(interface: str) -> list[Napi]:
    """Empty before Linux 6.8, and while the link is down."""
    return [
        Napi(
            _number(row[NAPI_ID]),
            {name: _number(row[key]) for name, key in NAPI_SETTINGS.items() if key in row},
        )
        for row in _dump(NAPI_GET, NAPI_IFINDEX, interface)
        if NAPI_ID in row
    ]


def set_napi(napi_id: int, settings: dict[str, int]) -> None:
    attributes = {
        NAPI_SETTINGS[name]: (U64 if value >> 32 else U32).pack(value) for name, value in settings.items()
    }
    _ask_netdev(ACK, NAPI_SET, {NAPI_ID: U32.pack(napi_id), **attributes})


def _number(value: bytes) -> int:
    return int.from_bytes(value, sys.byteorder)


def _dump(command: int, index_attribute: int, interface: str) -> list[Attributes]:
    try:
        return _ask_netdev(DUMP, command, {index_attribute: U32.pack(socket.if_nametoindex(interface))})
    except OSError:
        return []


def _ask_netdev(flags: int, command: int, attributes: Attributes) -> list[Attributes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_GENERIC) as sock:
        sock.settimeout(5)
        (found,) = _ask(sock, CONTROLLER, ACK, GET_FAMILY, {FAMILY_NAME: b"netdev\0"})
        return list(_ask(sock, _number(found[FAMILY_ID]), flags, command, attributes))


def _padded(length: int) -> int:
    return (length + 3) & ~3


def _ask(
    sock: socket.socket, family: int, flags: int, command: int, attributes: Attributes
) -> Iterator[Attributes]:
    body = GENERIC_HEADER.pack(command, 1, 0)
    for kind, value in attributes.items():
        body += ATTRIBUTE.pack(ATTRIBUTE.size + len(value), kind) + value.ljust(_padded(len(value)), b"\0")
    sock.send(HEADER.pack(HEADER.size + len(body), family, REQUEST | flags, 0, 0) + body)
    while True:
        data = sock.recv(1 << 16)
        while data:
            length, kind, *_ = HEADER.unpack_from(data)
            if kind in (ERROR, DONE):
                if code := struct.unpack_from("i", data, HEADER.size)[0]:
                    raise OSError(-code, os.strerror(-code))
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
