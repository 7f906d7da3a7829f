"""An NVMe/TCP target that checks all that a host sends, and that a test can make say anything."""

import contextlib
import socket
import struct
import threading
from dataclasses import dataclass

from . import nvme, pdu
from .nvme import Admin, Cns, Feature, Io, Property, Status
from .pdu import Type
from .util import KIB, MIB

BLOCK = 512
CAP = 1 << 37 | 1 << 24 | 127  # the NVM command set, ready within 1 s, 128 entries
CONNECT, PROPERTY_SET = 1, 0
NAMESPACE = {"nsze": MIB // BLOCK, "lbads": 9}


def pack(layout, values, size=4096):
    raw = bytearray(size)
    for name, value in values.items():
        offset, width, *_ = layout[name]
        field = value.to_bytes(width, "little") if isinstance(value, int) else value.ljust(width, b"\0")
        raw[offset : offset + width] = field
    return bytes(raw)


def icresp(digests=0, cpda=0, pfv=0, max_h2c_data=128 * KIB):
    return bytes([Type.ICRESP]) + pdu.icreq(digests, cpda, pfv, max_h2c_data)[1:]


def response(framer, cid, status=Status.SUCCESS, result=0):
    return framer.frame(Type.RESPONSE, struct.pack("<Q4xHH", result, cid, status << 1))


def c2h_data(framer, cid, offset, data, flags=pdu.LAST, length=None):
    specific = pdu.TRANSFER.pack(cid, 0, offset, len(data) if length is None else length)
    return framer.frame(Type.C2H_DATA, specific, data, flags)


def r2t(framer, cid, offset, length, tag=0):
    return framer.frame(Type.R2T, pdu.TRANSFER.pack(cid, tag, offset, length))


@dataclass
class Received:
    """A command."""

    qid: int
    opcode: int
    cid: int
    nsid: int
    length: int
    dwords: tuple
    data: bytes
    tag: int = 0
    granted: int = 0  # where its latest R2T ends

    def is_admin(self, opcode):
        return not self.qid and self.opcode == opcode

    def identifies(self, cns):
        return self.is_admin(Admin.IDENTIFY) and self.dwords[0] == cns


class Link:
    """One connection, with a thread of its own. The answers to a PDU go out in one send."""

    def __init__(self, target, sock):
        self.target, self.sock = target, sock
        self.qid = self.cc = self.tags = 0
        self.framer = pdu.Framer()
        self.event_request = None
        self.writes = {}
        self.outbox = b""
        self.lock = threading.RLock()
        self.thread = threading.Thread(target=self._run)

    def _take(self, count):
        taken = b""
        while len(taken) < count:
            if not (more := self.sock.recv(count - len(taken))):
                raise EOFError
            taken += more
        return taken

    def _receive(self):
        header = self._take(pdu.COMMON_HEADER.size)
        kind, flags, hlen, pdo, plen = pdu.COMMON_HEADER.unpack(header)
        raw = header + self._take(plen - len(header))
        assert hlen == {Type.ICREQ: 128, Type.COMMAND: 72, Type.H2C_DATA: 24, Type.H2C_TERM: 24}[kind]
        if kind in (Type.ICREQ, Type.H2C_TERM):
            return kind, flags, raw[8:hlen], b""
        digests = self.framer.digests & (pdu.HDGST | pdu.DDGST if pdo else pdu.HDGST)
        assert flags & ~pdu.LAST == digests, "wrong digest flags"
        head = raw[:hlen] + (pdu.digest(raw[:hlen]) if digests & pdu.HDGST else b"")
        assert raw[: pdo or plen] == head.ljust(pdo, b"\0"), "wrong header digest or padding"
        assert pdo % (4 * (self.target.cpda + 1)) == 0, f"PDO {pdo} ignores the alignment"
        data = raw[pdo : plen - 4 * bool(digests & pdu.DDGST)] if pdo else b""
        assert not digests & pdu.DDGST or raw[-4:] == pdu.digest(data), "wrong data digest"
        return kind, flags, raw[8:hlen], data

    def _run(self):
        try:
            while True:
                received = self._receive()
                with self.lock:
                    if not self.target.silent:
                        self._handle(*received)
                    self.flush()
        except (EOFError, OSError):
            pass
        except (AssertionError, LookupError, struct.error) as fault:
            self.target.faults.append(fault)
        finally:
            self.hang_up()

    def _handle(self, kind, flags, specific, data):
        target = self.target
        if kind == Type.ICREQ:
            self.framer = pdu.Framer(specific[3])
            self.outbox += target.handshake or icresp(specific[3], target.cpda, 0, target.max_h2c_data)
        elif kind == Type.H2C_TERM:
            target.terminations.append(int.from_bytes(specific[:2], "little"))
        elif kind == Type.H2C_DATA:
            self._take_data(flags, *pdu.TRANSFER.unpack(specific), data)
        else:
            opcode, cid, nsid, length, sgl, *dwords = struct.unpack("<BxHI24xI3xB6I", specific)
            assert (sgl, len(data)) in ((nvme.SGL_IN_CAPSULE, length), (nvme.SGL_TRANSPORT, 0))
            assert not self.qid or len(data) <= target.capsule_data, "too much data in a capsule"
            command = Received(self.qid, opcode, cid, nsid, length, tuple(dwords), data)
            if target.is_examined and self.qid and opcode == Io.READ:
                self._execute(command)
                return
            target.commands.append(command)
            scripted = target.script(self, command)
            if scripted is None:
                self._execute(command)
            else:
                self.outbox += scripted

    def _take_data(self, flags, cid, tag, offset, length, data):
        command = self.writes[cid]
        assert (tag, offset, length) == (command.tag, len(command.data), len(data))
        assert length <= self.target.max_h2c_data and offset + length <= command.granted
        assert bool(flags & pdu.LAST) == (offset + length == command.granted), "wrong LAST flag"
        command.data += data
        if flags & pdu.LAST:
            self._execute(self.writes.pop(cid))

    def _execute(self, command):
        if command.opcode == nvme.FABRICS:
            self.answer(command, result=self._fabrics(command))
        elif command.opcode & 1 and len(command.data) < command.length:
            have = len(command.data)
            command.tag = self.tags = (self.tags + 1) % 0x10000
            command.granted = min(have + self.target.r2t_size, command.length)
            self.writes[command.cid] = command
            self.outbox += r2t(self.framer, command.cid, have, command.granted - have, command.tag)
        elif self.qid:
            self.answer(command, self.target.run_io(command))
        elif command.opcode == Admin.ASYNC_EVENT:
            self.event_request = command
        elif command.opcode == Admin.IDENTIFY:
            self.answer(command, self.target.identify(command.dwords[0], command.nsid))
        elif command.opcode == Admin.GET_LOG:
            log = self.target.logs.get(command.dwords[0] & 0xFF, b"")[command.dwords[2] :]
            self.answer(command, log[: command.length].ljust(command.length, b"\0"))
        else:
            is_for_queues = (
                command.opcode == Admin.SET_FEATURES and command.dwords[0] == Feature.NUMBER_OF_QUEUES
            )
            self.answer(
                command,
                bytes(0 if command.opcode & 1 else command.length),
                result=command.dwords[1] * is_for_queues,
            )

    def _fabrics(self, command):
        if command.nsid == CONNECT:
            self.qid = command.dwords[0] >> 16
            return 1
        if command.nsid == PROPERTY_SET:
            self.cc = command.dwords[2]
            return 0
        status = self.cc & nvme.CSTS_READY | nvme.CSTS_SHUTDOWN_DONE * bool(self.cc & nvme.CC_SHUTDOWN)
        return {Property.CAP: self.target.cap, Property.VS: 0x10300, Property.CSTS: status}[command.dwords[1]]

    def answer(self, command, data=b"", result=0):
        size, final = self.target.c2h_size, pdu.LAST | pdu.SUCCESS * self.target.success_flag
        for at in range(0, len(data), size):
            flags = final if at + size >= len(data) else 0
            self.outbox += c2h_data(self.framer, command.cid, at, data[at : at + size], flags)
        if not (data and self.target.success_flag):
            self.outbox += response(self.framer, command.cid, result=result)

    def announce(self, event):
        request, self.event_request = self.event_request, None
        self.answer(request, result=event)

    def announce_namespaces(self):
        self.announce(nvme.EVENT_NAMESPACES)

    def flush(self):
        raw, self.outbox = self.outbox, b""
        self.sock.sendall(raw)

    def hang_up(self):
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)


class ScriptedTarget:
    """Serves one disk under every namespace ID. Set its attributes before a host connects.

    script(link, command) may return bytes to send in place of the right answer; b"" leaves the command open.
    """

    nqn = "nqn.2026-01.org.example:scripted"
    cap, cpda, capsule_data = CAP, 0, 4 * KIB
    max_h2c_data = r2t_size = c2h_size = 128 * KIB
    is_examined = success_flag = silent = hangs_up = False
    handshake = None

    def __init__(self):
        self.controller = {"oncs": 0xC, "vwc": 1, "nn": 1024}
        self.namespaces = {1: dict(NAMESPACE)}
        self.disk = bytearray(MIB)
        self.logs = {}  # by page; the others are zeros
        self.script = lambda _link, _command: None
        self.links, self.commands, self.terminations, self.faults = [], [], [], []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                link = Link(self, self._listener.accept()[0])
                link.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self.hangs_up:
                    link.hang_up()
                self.links.append(link)  # first, or hang_up could miss a link that has ignored a PDU
                link.thread.start()

    def identify(self, cns, nsid):
        if cns == Cns.CONTROLLER:
            return pack(nvme.CONTROLLER, {"ioccsz": 4 + self.capsule_data // 16} | self.controller)
        if cns == Cns.ACTIVE_NAMESPACES:
            return struct.pack(f"<{len(self.namespaces)}I", *self.namespaces).ljust(4096, b"\0")
        return pack(nvme.NAMESPACE, self.namespaces.get(nsid, {}) if cns == Cns.NAMESPACE else {})

    def run_io(self, command):
        if command.opcode == Io.FLUSH:
            return b""
        lba, blocks = command.dwords[0], (command.dwords[2] & 0xFFFF) + 1
        if command.opcode == Io.DATASET_MANAGEMENT:
            blocks, lba = struct.unpack("<4xIQ", command.data)
        span = slice(lba * BLOCK, (lba + blocks) * BLOCK)
        if command.opcode == Io.READ:
            return bytes(self.disk[span])
        self.disk[span] = command.data if command.opcode == Io.WRITE else bytes(blocks * BLOCK)
        return b""

    @contextlib.contextmanager
    def being_examined(self):
        """An attach looks for a store on each new disk. Its reads are served, and neither scripted nor listed."""
        self.is_examined = True
        try:
            yield
        finally:
            self.is_examined = False

    def io_commands(self):
        return [command for command in self.commands if command.qid]

    def announce(self, event):
        link = [link for link in self.links if link.event_request][-1]
        with link.lock:
            link.announce(event)
            link.flush()

    def announce_namespaces(self):
        self.announce(nvme.EVENT_NAMESPACES)

    def hang_up(self):
        for link in list(self.links):
            link.hang_up()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.hang_up()
        for link in self.links:
            link.thread.join()
            link.sock.close()
        if self.faults:
            raise self.faults[0]
