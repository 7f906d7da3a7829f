"""rpc.py's commands that build an NVMe command, and send it with bdev_nvme_send_cmd."""

from __future__ import annotations

import argparse
import base64
import struct
import sys
from collections.abc import Callable, Iterator

from .client import Client, DryRunClient, Failure
from .methods import integer

GET_LOG_PAGE, IDENTIFY, FORMAT_NVM = 0x02, 0x06, 0x80
ALL_NAMESPACES = 0xFFFFFFFF
RETAIN_EVENT = 1 << 15
PAGE = 4096
TRANSFER_MAX = 256 << 10
LOG_SIZE_MAX = 1 << 30
FORMAT_SECONDS = 3600
# Offsets in Identify Controller.
MDTS, LPA, ELPE = 77, 261, 262
LPA_OFFSETS = 1 << 2

ERROR_LOG = 0x01
LOG_SIZES = {0x00: 1024, 0x02: 512, 0x03: 512, 0x04: 4096, 0x05: 4096, 0x06: 564, 0x81: 512}
# The log-specific field of the telemetry and persistent event logs takes a new snapshot.
SNAPSHOT_LOGS = (0x07, 0x0D)
STATUSES = {
    0x001: "Invalid Command Opcode",
    0x002: "Invalid Field in Command",
    0x00B: "Invalid Namespace or Format",
    0x109: "Invalid Log Page",
    0x10A: "Invalid Format",
}


def number(low: int, high: int, unit: int = 1) -> Callable[[str], int]:
    def number(text: str) -> int:
        value = integer(text)
        if not low <= value <= high or value % unit:
            multiple = f", and a multiple of {unit}" if unit > 1 else ""
            raise argparse.ArgumentTypeError(f"it must be from {low} to {high}{multiple}")
        return value

    return number


def send_admin(
    client: Client, name: str, opcode: int, nsid: int, dwords: list[int], length: int = 0, seconds: int = 0
) -> bytes:
    """Returns the command's data. `dwords` begins with CDW10."""
    command = struct.pack(f"<B3xI32x{len(dwords)}I", opcode, nsid, *dwords).ljust(64, b"\0")
    result = client.call(
        "bdev_nvme_send_cmd",
        {
            "name": name,
            "cmd_type": "admin",
            "data_direction": "c2h",
            "cmdbuf": base64.urlsafe_b64encode(command).decode(),
            "data_len": length,
            "timeout_ms": 1000 * seconds,
        },
    )
    if isinstance(client, DryRunClient):
        return bytes(length)
    status = int.from_bytes(base64.urlsafe_b64decode(result["cpl"])[14:], "little") >> 1 & 0x7FF
    if status:
        meaning = f", {STATUSES[status]}" if status in STATUSES else ""
        raise Failure(f"controller '{name}' has failed the command with status {status:#x}{meaning}")
    return base64.urlsafe_b64decode(result.get("data", ""))


def read_log(client: Client, args: argparse.Namespace) -> Iterator[tuple[int, bytes]]:
    """Gives the log in pieces, each with its offset. Events are left for the daemon to find."""
    identity = send_admin(client, args.name, IDENTIFY, 0, [1], PAGE)
    piece_size = min(PAGE << identity[MDTS], TRANSFER_MAX) if identity[MDTS] else TRANSFER_MAX
    usual_size = 64 * (identity[ELPE] + 1) if args.lid == ERROR_LOG else LOG_SIZES.get(args.lid, 512)
    end = args.offset + (args.length or usual_size)
    takes_offsets = identity[LPA] & LPA_OFFSETS or isinstance(client, DryRunClient)
    if (args.offset or end > piece_size) and not takes_offsets:
        raise Failure(
            f"controller '{args.name}' takes no offsets, so it gives only a log's first {piece_size} bytes"
        )
    for offset in range(args.offset, end, piece_size):
        length = min(piece_size, end - offset)
        count = length // 4 - 1
        lsp = 0 if args.lid in SNAPSHOT_LOGS and offset != args.offset else args.lsp
        dwords = [args.lid | lsp << 8 | RETAIN_EVENT | (count & 0xFFFF) << 16, count >> 16 | args.lsi << 16]
        dwords += [offset & 0xFFFFFFFF, offset >> 32, args.uuid_index]
        yield offset, send_admin(client, args.name, GET_LOG_PAGE, args.nsid, dwords, length)


def print_hex(offset: int, data: bytes) -> None:
    for at in range(0, len(data), 16):
        row = data[at : at + 16]
        text = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
        print(f"{offset + at:08x}  {row.hex(' '):47}  {text}")


def get_log_page(client: Client, parser: argparse.ArgumentParser, words: list[str]) -> None:
    parser.add_argument("name", help="the controller")
    parser.add_argument("lid", type=number(0, 0xFF), help="the log's identifier, such as 2 or 0xca")
    parser.add_argument(
        "-l",
        "--length",
        type=number(4, LOG_SIZE_MAX, 4),
        help="bytes; a standard log's fixed size, or else 512",
    )
    parser.add_argument("-o", "--offset", type=number(0, 1 << 62, 4), default=0, help="in bytes")
    parser.add_argument(
        "-n", "--nsid", type=number(0, ALL_NAMESPACES), default=ALL_NAMESPACES, help="default: all"
    )
    parser.add_argument("--lsp", type=number(0, 0x7F), default=0, help="the log-specific field")
    parser.add_argument("--lsi", type=number(0, 0xFFFF), default=0, help="the log-specific identifier")
    parser.add_argument(
        "--uuid-index", type=number(0, 0x7F), default=0, help="whose vendor-specific log it is"
    )
    parser.add_argument("-b", "--raw-binary", action="store_true", help="write the bytes, and no hex dump")
    args = parser.parse_args(words)
    for offset, data in read_log(client, args):
        if isinstance(client, DryRunClient):
            continue
        if args.raw_binary:
            sys.stdout.buffer.write(data)
        else:
            print_hex(offset, data)


def format_namespace(client: Client, parser: argparse.ArgumentParser, words: list[str]) -> None:
    parser.add_argument("name", help="the controller")
    parser.add_argument("nsid", type=number(1, ALL_NAMESPACES), help="the namespace; all of its data is lost")
    parser.add_argument("--lbaf", type=number(0, 63), required=True, help="the index of the new format")
    parser.add_argument("--pi", type=number(0, 3), default=0, help="the type of protection; default none")
    parser.add_argument(
        "--ses", type=number(0, 2), default=0, help="1 to erase the media, 2 to erase the key"
    )
    args = parser.parse_args(words)
    if not client.has_own_timeout:
        client.set_timeout(FORMAT_SECONDS + 60)
    dword = args.lbaf & 0xF | args.pi << 5 | args.ses << 9 | args.lbaf >> 4 << 12
    send_admin(client, args.name, FORMAT_NVM, args.nsid, [dword], seconds=FORMAT_SECONDS)


COMMANDS = {"bdev_nvme_get_log_page": get_log_page, "bdev_nvme_format": format_namespace}
