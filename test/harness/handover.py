"""The handover record as docs/handover-format.md describes it, and programs that meddle in an upgrade.

It needs only the standard library, because those programs import it.
"""

import os
import struct
import sys
import textwrap
import time
from pathlib import Path

MAGIC = b"nvlane handover\n"
NUMBER, DESCRIPTOR, BYTES, TEXT, OBJECT, LIST = 0x01, 0x02, 0x81, 0x82, 0x83, 0x84


class Descriptor(int):
    pass


def _decode_members(raw):
    at = 0
    while at < len(raw):
        kind, name_length, number = struct.unpack_from("<BBQ", raw, at)
        name, at = raw[at + 10 : at + 10 + name_length].decode(), at + 10 + name_length
        body = raw[at : at + number] if kind & 0x80 else b""
        at += len(body)
        if kind in (NUMBER, DESCRIPTOR):
            yield name, Descriptor(number) if kind == DESCRIPTOR else number
        elif kind in (BYTES, TEXT):
            yield name, body if kind == BYTES else body[:-1].decode()
        else:
            members = list(_decode_members(body))
            yield name, dict(members) if kind == OBJECT else [value for _, value in members]


def decode(raw):
    assert raw[:24] == MAGIC + struct.pack("<II", 1, 0)
    ((_, root),) = _decode_members(raw[24:])
    return root


def _encode_member(name, value):
    if isinstance(value, int):
        kind, body = DESCRIPTOR if isinstance(value, Descriptor) else NUMBER, b""
    elif isinstance(value, dict):
        kind, body = OBJECT, b"".join(_encode_member(*member) for member in value.items())
    elif isinstance(value, list):
        kind, body = LIST, b"".join(_encode_member("", item) for item in value)
    else:
        kind, body = (BYTES, value) if isinstance(value, bytes) else (TEXT, value.encode() + b"\0")
    return struct.pack("<BBQ", kind, len(name), len(body) if kind & 0x80 else value) + name.encode() + body


def encode(root, version=1):
    return MAGIC + struct.pack("<II", version, 0) + _encode_member("", root)


def places(value):
    """Every member below `value`, as the object or list that has it and its key there."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def meddler(path, binary, on_check="", on_exec=""):
    """Writes a program that runs some Python and then executes `binary`. Returns its path, for an RPC.

    The code may change `record`, or set `raw` to bytes that replace it. `gate()` creates PATH.reached, and
    waits until PATH.open exists.
    """
    path.write_text(
        textwrap.dedent(f"""\
            #!{sys.executable} -IS
            import sys
            sys.path.append({str(Path(__file__).parent)!r})
            import handover
            handover.meddle({str(path)!r}, {str(binary)!r}, {on_check!r}, {on_exec!r})
            """)
    )
    path.chmod(0o755)
    return str(path)


def meddle(path, binary, on_check, on_exec):
    def gate():
        Path(path + ".reached").touch()
        deadline = time.monotonic() + 30
        while not os.path.exists(path + ".open") and time.monotonic() < deadline:
            time.sleep(0.005)

    is_check = "--check-upgrade" in sys.argv
    fd = 0 if is_check else int(os.environ["NVL_HANDOVER"].split(":")[1])
    record = decode(os.pread(fd, os.fstat(fd).st_size, 0))
    names = globals() | {"record": record, "raw": None, "gate": gate, "path": path}
    exec(textwrap.dedent(on_check if is_check else on_exec), names)  # noqa: S102
    os.ftruncate(fd, 0)
    os.pwrite(fd, encode(record) if names["raw"] is None else names["raw"], 0)
    os.execv(binary, [binary, *sys.argv[1:]])
