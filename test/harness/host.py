"""An NVMe/TCP host that checks everything it receives and can send anything."""

import contextlib
import select
import socket
import struct
import uuid
from collections import namedtuple
from dataclasses import dataclass, field

from . import nvme, pdu
from .nvme import Cns, Feature, Log, Property, Status
from .pdu import Type
from .util import PATIENCE, wait_until

HOST_NQN = "nqn.2025-01.org.example:host"
ADMIN_CAPSULE_DATA = 8192
IP_BIND_ADDRESS_NO_PORT = 24

Pdu = namedtuple("Pdu", "kind flags specific data")
R2t = namedtuple("R2t", "tag offset length")


class Closed(Exception):
    """The target ended the connection."""


class Terminated(Closed):
    """The target sent a termination request."""

    def __init__(self, fes, fei, header):
        super().__init__(f"FES {fes}, FEI {fei:#x}, about the header {header.hex()}")
        self.fes, self.fei, self.header = fes, fei, header


class CommandFailed(Exception):
    def __init__(self, request):
        super().__init__(f"opcode {request.command.opcode:#x} ended with status {request.status:#x}")
        self.status = request.status


class Connection:
    """A TCP connection that carries PDUs. It knows nothing of commands."""

    def __init__(self, address, receive_buffer=None, source=None):
        self.sock = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        self.framer = pdu.Framer()
        self.alignment = 4
        self.max_h2c_data = None
        self._inbox = bytearray()
        self._ended = False
        try:
            if source:
                # Leaves the port to connect(), which can reuse those in TIME_WAIT.
                self.sock.setsockopt(socket.IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1)
                self.sock.bind((source, 0))
            if receive_buffer:
                self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
            self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.sock.settimeout(PATIENCE)
            self.sock.connect(address)
        except OSError:
            self.sock.close()
            raise
        self.sock.setblocking(False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.sock.close()

    def reset(self):
        """Close with RST instead of FIN."""
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def finish_sending(self):
        with contextlib.suppress(OSError):  # the target may have closed already
            self.sock.shutdown(socket.SHUT_WR)

    def _ready(self, events, seconds=PATIENCE):
        poller = select.poll()
        poller.register(self.sock, events)
        return sum(happened for _, happened in poller.poll(seconds * 1000))

    def _receive_some(self):
        assert self._ready(select.POLLIN), "the target neither sent anything nor closed the connection"
        try:
            return self.sock.recv(1 << 18)
        except ConnectionError:
            return b""

    def _fill(self):
        chunk = self._receive_some()
        self._inbox += chunk
        self._ended = not chunk

    def _take(self, count):
        while len(self._inbox) < count:
            if self._ended:
                raise Closed(f"closed with {len(self._inbox)} of {count} bytes received")
            self._fill()
        taken = bytes(self._inbox[:count])
        del self._inbox[:count]
        return taken

    def send(self, raw):
        """Send any bytes. If the target has closed, the next receive says so, and why."""
        rest = memoryview(raw)
        while rest and not self._ended:
            try:
                rest = rest[self.sock.send(rest) :]
            except BlockingIOError:
                # Keep reading, or both ends could wait for each other with full buffers.
                events = self._ready(select.POLLIN | select.POLLOUT)
                assert events, "the target stopped reading"
                if events & select.POLLIN:
                    self._fill()
            except ConnectionError:
                return

    def is_quiet(self, seconds=0.1):
        """Whether the connection stays open and nothing arrives for that long."""
        return not self._inbox and not self._ready(select.POLLIN, seconds)

    def receive(self):
        """The next PDU, with its framing checked."""
        header = self._take(pdu.COMMON_HEADER.size)
        kind, flags, hlen, pdo, plen = pdu.COMMON_HEADER.unpack(header)
        assert kind in (Type.ICRESP, Type.C2H_TERM, Type.RESPONSE, Type.C2H_DATA, Type.R2T), header.hex()
        assert hlen == (128 if kind == Type.ICRESP else 24), header.hex()
        specific = self._take(hlen - len(header))
        if kind == Type.C2H_TERM:
            assert (flags, pdo) == (0, 0) and 24 <= plen <= 152, header.hex()
            raise Terminated(*struct.unpack_from("<HI", specific), self._take(plen - hlen))

        used = hlen
        if flags & pdu.HDGST:
            assert self._take(4) == pdu.digest(header + specific), "wrong header digest"
            used += 4
        if kind != Type.C2H_DATA:
            assert (flags, pdo, plen) == (self.framer.digests & pdu.HDGST, 0, used), header.hex()
            return Pdu(kind, flags, specific, b"")

        assert flags & ~(pdu.LAST | pdu.SUCCESS) == self.framer.digests, header.hex()
        assert pdo >= used and pdo % self.alignment == 0, f"PDO {pdo} ignores the host's alignment"
        assert not any(self._take(pdo - used)), "the padding is not zero"
        length = pdu.TRANSFER.unpack(specific)[3]
        assert length > 0 and plen == pdo + length + (4 if flags & pdu.DDGST else 0), header.hex()
        data = self._take(length)
        if flags & pdu.DDGST:
            assert self._take(4) == pdu.digest(data), "wrong data digest"
        return Pdu(kind, flags, specific, data)

    def handshake(self, digests=0, hpda=0):
        self.send(pdu.icreq(digests, hpda))
        self.finish_handshake(digests, hpda)

    def finish_handshake(self, digests=0, hpda=0):
        reply = self.receive()
        assert reply.kind == Type.ICRESP
        pfv, cpda, granted, self.max_h2c_data = struct.unpack_from("<HBBI", reply.specific)
        assert (pfv, cpda, granted) == (0, 0, digests)
        assert self.max_h2c_data >= 4096 and self.max_h2c_data % 4 == 0
        assert not any(reply.specific[8:]), "the reserved bytes of ICResp are not zero"
        self.framer = pdu.Framer(digests)
        self.alignment = 4 * (hpda + 1)

    def expect_termination(self):
        """Return the termination request that must come next, and see the connection end."""
        try:
            unexpected = self.receive()
        except Terminated as received:
            termination = received
        else:
            raise AssertionError(f"expected a termination request, got a PDU of type {unexpected.kind}")
        self.finish_sending()  # the target may wait for the host to close first
        self.wait_closed()
        assert not self._inbox, "something followed the termination request"
        return termination

    def wait_closed(self):
        """Wait for the target to close, whatever it still sends."""
        while not self._ended:
            self._fill()


@dataclass
class Request:
    command: nvme.Command
    cid: int
    in_capsule: bool
    withhold: bool  # leave its R2Ts for the test to answer
    r2ts: list = field(default_factory=list)
    data: bytearray = field(default_factory=bytearray)
    saw_last: bool = False
    status: int | None = None
    do_not_retry: bool = False
    result: int = 0
    sq_head: int | None = None  # stays None if the SUCCESS flag stood in for a response capsule


class Queue(Connection):
    """A connection with commands on it, any number at a time."""

    def __init__(self, address, digests=0, hpda=0, receive_buffer=None, handshake=True, source=None):
        super().__init__(address, receive_buffer, source)
        self.qid = None
        self.entries = None
        self.flow_control = True
        self.capsule_data = ADMIN_CAPSULE_DATA
        self.pending = {}
        self._next_cid = 1
        self._submitted = self._completed = self._head = 0
        if handshake:
            self.handshake(digests, hpda)

    def prepare(self, command, in_capsule=None, withhold=False, cid=None, **framing):
        """Register a command and return (request, capsule), for the caller to send as it likes."""
        if in_capsule is None:
            in_capsule = not withhold and 0 < len(command.data) <= self.capsule_data
        while cid is None or cid in self.pending:
            cid, self._next_cid = self._next_cid, (self._next_cid + 1) % 0xFFFF
        request = self.pending[cid] = Request(command, cid, in_capsule, withhold)
        self._submitted += 1
        data = command.data if in_capsule else b""
        return request, self.framer.capsule(command.encode(cid, in_capsule), data, **framing)

    def submit(self, command, **options):
        request, capsule = self.prepare(command, **options)
        self.send(capsule)
        return request

    def submit_all(self, commands, **options):
        """Submit with one send, so that the target finds many PDUs in one receive."""
        prepared = [self.prepare(command, **options) for command in commands]
        self.send(b"".join(capsule for _, capsule in prepared))
        return [request for request, _ in prepared]

    def wait(self, request):
        while request.status is None:
            self.step()
        return request

    def wait_r2t(self, request):
        while not request.r2ts:
            assert request.status is None, f"completed with {request.status:#x} instead of asking for data"
            self.step()
        return request.r2ts[0]

    def execute(self, command, **options):
        """Run a command to its end, good or bad."""
        return self.wait(self.submit(command, **options))

    def statuses(self, commands, **options):
        """Run commands that must be neighbours in the queue, such as a fused pair."""
        return [self.wait(request).status for request in self.submit_all(commands, **options)]

    def status(self, command, **options):
        return self.execute(command, **options).status

    def finish(self, request):
        """Wait for a command that must succeed."""
        if self.wait(request).status != Status.SUCCESS:
            raise CommandFailed(request)
        return request

    def run(self, command, **options):
        return self.finish(self.submit(command, **options))

    def read(self, *args, **options):
        return bytes(self.run(nvme.read(*args, **options)).data)

    def write(self, *args, **options):
        self.run(nvme.write(*args, **options))

    def data_pdus(self, request, r2t, size=None):
        """The H2CData PDUs that answer an R2T, with at most `size` bytes of data in each."""
        size = size or self.max_h2c_data
        end = r2t.offset + r2t.length
        data = request.command.data[:end]
        return [
            self.framer.h2c_data(request.cid, r2t.tag, at, data[at : at + size], last=at + size >= end)
            for at in range(r2t.offset, end, size)
        ]

    def release(self, request):
        """Send the data of a command that was submitted with withhold=True."""
        request.withhold = False
        for r2t in request.r2ts:
            self.send(b"".join(self.data_pdus(request, r2t)))

    def step(self):
        """Receive one PDU and act on it."""
        received = self.receive()
        assert received.kind != Type.ICRESP, "a second ICResp"
        if received.kind == Type.RESPONSE:
            self._on_response(*struct.unpack("<QHHHH", received.specific))
            return
        cid, tag, offset, length = pdu.TRANSFER.unpack(received.specific)
        assert cid in self.pending, f"a transfer for command {cid}, which is not outstanding"
        if received.kind == Type.R2T:
            self._on_r2t(self.pending[cid], R2t(tag, offset, length))
        else:
            self._on_data(self.pending[cid], offset, received)

    def _on_r2t(self, request, r2t):
        assert not request.in_capsule, "an R2T for data that came in the capsule"
        assert r2t.offset == sum(earlier.length for earlier in request.r2ts)
        assert 0 < r2t.length <= len(request.command.data) - r2t.offset
        request.r2ts.append(r2t)
        if not request.withhold:
            self.send(b"".join(self.data_pdus(request, r2t)))

    def _on_data(self, request, offset, received):
        assert offset == len(request.data) and not request.saw_last, "C2HData out of order"
        request.data += received.data
        request.saw_last = bool(received.flags & pdu.LAST)
        assert len(request.data) <= request.command.expect, "more data than the command asked for"
        assert request.saw_last == (len(request.data) == request.command.expect), "wrong LAST flag"
        if received.flags & pdu.SUCCESS:
            assert request.saw_last and not self.flow_control, "the SUCCESS flag is not allowed here"
            self._complete(request, Status.SUCCESS)

    def _on_response(self, result, sq_head, sqid, cid, status):
        assert cid in self.pending, f"a response for command {cid}, which is not outstanding"
        request = self.pending[cid]
        request.result, request.sq_head, request.do_not_retry = result, sq_head, bool(status >> 15)
        self._complete(request, status >> 1 & 0x7FF)
        command = request.command
        if request.status == Status.SUCCESS:
            assert len(request.data) == command.expect, "success without all of the data"
            if (command.opcode, command.nsid) == (nvme.FABRICS, 1):
                self._on_connected(command, sq_head)
        if self.qid is not None:
            self._check_queue_fields(sqid, sq_head)

    def _complete(self, request, status):
        del self.pending[request.cid]
        request.status = status
        self._completed += 1

    def _on_connected(self, command, sq_head):
        self.qid = command.dwords[0] >> 16
        self.entries = (command.dwords[1] & 0xFFFF) + 1
        self.flow_control = not command.dwords[1] >> 16 & 4
        assert self.flow_control or sq_head == 0xFFFF, "Connect did not confirm that flow control is off"
        if self._completed > 1:
            # Whether commands that were refused before the queue existed took entries is left open.
            self._completed = sq_head
            self._submitted = sq_head + len(self.pending)

    def _check_queue_fields(self, sqid, sq_head):
        assert sqid == self.qid, f"SQID {sqid} on queue {self.qid}"
        if not self.flow_control:
            return
        # The head never goes back, has passed every completed command and never passes the tail.
        lowest = max(self._head, self._completed)
        self._head = lowest + (sq_head - lowest) % self.entries
        assert sq_head < self.entries and self._head <= self._submitted, (
            f"SQ head {sq_head} of {self.entries}, {self._submitted} submitted, {self._completed} completed"
        )


class Controller:
    """An admin queue and the I/O queues that joined it. `transport` goes to every Queue."""

    queue_class = Queue

    def __init__(
        self, address, subnqn, hostnqn=HOST_NQN, kato=0, enable=True, flow_control=True, **transport
    ):
        self.address, self.subnqn, self.hostnqn = address, subnqn, hostnqn
        self.hostid = uuid.uuid5(uuid.NAMESPACE_OID, hostnqn).bytes
        self.flow_control, self.transport = flow_control, transport
        self.cntlid = nvme.ANY_CONTROLLER
        self.io_queues = []
        self._capsule_data = None
        self.admin = self.queue_class(address, **transport)
        try:
            self.cntlid = self.admin.run(self.connect_command(kato=kato)).result & 0xFFFF
            if enable:
                self.enable()
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for queue in (*self.io_queues, self.admin):
            queue.close()

    def connect_command(self, **changes):
        names = ("subnqn", "hostnqn", "hostid", "cntlid", "flow_control")
        return nvme.connect(**{name: getattr(self, name) for name in names} | changes)

    def io_queue(self, qid=None, entries=128, **transport):
        if self._capsule_data is None:
            self._capsule_data = self.identify().ioccsz * 16 - 64
        queue = self.queue_class(self.address, **self.transport | transport)
        self.io_queues.append(queue)
        queue.run(self.connect_command(qid=qid or len(self.io_queues), entries=entries))
        queue.capsule_data = self._capsule_data
        return queue

    def get_property(self, offset):
        return self.admin.run(nvme.property_get(offset)).result

    def _configure(self, cc, csts_mask, csts):
        self.admin.run(nvme.property_set(Property.CC, cc))
        wait_until(lambda: self.get_property(Property.CSTS) & csts_mask == csts, f"CSTS follows CC={cc:#x}")

    def enable(self):
        self._configure(nvme.CC_ENABLE, nvme.CSTS_READY, nvme.CSTS_READY)

    def disable(self):
        self._configure(nvme.CC_ENABLE & ~1, nvme.CSTS_READY, 0)

    def shut_down(self):
        self._configure(nvme.CC_ENABLE | nvme.CC_SHUTDOWN, 0xC, nvme.CSTS_SHUTDOWN_DONE)

    def fetch(self, command):
        return bytes(self.admin.run(command).data)

    def identify(self):
        return nvme.unpack(nvme.CONTROLLER, self.fetch(nvme.identify(Cns.CONTROLLER)))

    def namespace(self, nsid=1):
        return nvme.unpack(nvme.NAMESPACE, self.fetch(nvme.identify(Cns.NAMESPACE, nsid)))

    def active_namespaces(self, after=0):
        return nvme.nsid_list(self.fetch(nvme.identify(Cns.ACTIVE_NAMESPACES, after)))

    def identifiers(self, nsid=1):
        return nvme.descriptors(self.fetch(nvme.identify(Cns.DESCRIPTORS, nsid)))

    def log(self, *args, **options):
        return self.fetch(nvme.get_log(*args, **options))

    def get_feature(self, *args, **options):
        return self.admin.run(nvme.get_feature(*args, **options)).result & 0xFFFFFFFF

    def set_feature(self, *args, **options):
        return self.admin.run(nvme.set_feature(*args, **options)).result & 0xFFFFFFFF

    def watch(self, notices):
        """Turn notices on and return an event request that the controller is known to hold."""
        self.set_feature(Feature.EVENT_CONFIG, notices)
        request = self.admin.submit(nvme.async_event())
        self.admin.run(nvme.keep_alive())
        return request

    def discovery_header(self):
        return nvme.unpack(nvme.DISCOVERY_HEADER, self.log(Log.DISCOVERY, 1024, nsid=0))

    def discover(self):
        """The entries that lead elsewhere: all but those of the current discovery subsystem."""
        return [entry for entry in self.discovery_entries() if entry.subtype != 3]

    def discovery_entries(self):
        offsets = range(1024, 1024 * (self.discovery_header().numrec + 1), 1024)
        return [nvme.unpack(nvme.DISCOVERY_ENTRY, self.log(Log.DISCOVERY, 1024, at, 0)) for at in offsets]
