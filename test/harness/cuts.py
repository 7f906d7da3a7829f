"""Stops the target's output at an exact byte, whichever way it sends.

The test holds a copy of the target's socket, and fills it with bytes of its own while the host does not read. With
a TCP_NOTSENT_LOWAT of 1 the kernel then begins no further segment, but still fills up the last one. So the test
chooses how much room that one has.
"""

import fcntl
import select
import socket
import struct
import termios
from contextlib import suppress

from . import kernel
from .util import PATIENCE, wait_until

RECEIVE_BUFFER = 2048  # give it to the host's connections
MORE_THAN_THE_WINDOW = 6144
SIOCOUTQNSD = 0x894B
BYTES_ACKED_AT = 120  # in struct tcp_info


def _queued(sock, request):
    return struct.unpack("i", fcntl.ioctl(sock, request, bytes(4)))[0]


class TargetEnd:
    """The target's end of the host's `connection`."""

    def __init__(self, connection, sock):
        self.connection, self.sock = connection, sock
        self._filler = self._cut_at = 0

    def _written(self):
        while True:
            infos = [self.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)]
            unacknowledged = _queued(self.sock, termios.TIOCOUTQ)
            infos.append(self.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128))
            before, after = (struct.unpack_from("Q", info, BYTES_ACKED_AT)[0] for info in infos)
            if before == after:
                return after + unacknowledged

    def _limit_to_last_segment(self, limits):
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, int(limits))

    def _add(self, count, flags=0):
        added = 0
        with suppress(BlockingIOError):
            added = self.sock.send(bytes(count), socket.MSG_DONTWAIT | flags)
        self._filler += added
        return added

    def _begin_segment(self, count):
        """MSG_EOR ends the segment before, and keeps the kernel from moving the new one's bytes into it."""
        self._limit_to_last_segment(False)
        assert self._add(1, socket.MSG_EOR) == 1
        assert self._add(count) == count
        self._limit_to_last_segment(True)

    def fill_window(self):
        """The host must have received all that the target has sent."""
        self._begin_segment(MORE_THAN_THE_WINDOW)

    def is_stalled(self):
        return _queued(self.sock, termios.TIOCOUTQ) == _queued(self.sock, SIOCOUTQNSD)

    def leave_room(self, room):
        """Once it is stalled. The kernel will take `room` more bytes."""
        self._begin_segment(1)
        segment = 1 + self._add(MORE_THAN_THE_WINDOW)
        assert room < segment <= MORE_THAN_THE_WINDOW
        self._begin_segment(segment - room)
        self._cut_at = self._written() + room

    def is_cut(self):
        written = self._written()
        assert written <= self._cut_at, "the kernel took more than it had room for"
        return written == self._cut_at

    def has_read_all(self):
        return not _queued(self.connection.sock, termios.TIOCOUTQ) and not _queued(
            self.sock, termios.FIONREAD
        )

    def release(self):
        """Has the host discard the filler, so that the target's output goes on."""
        self._limit_to_last_segment(False)
        poller = select.poll()
        poller.register(self.connection.sock, select.POLLIN)
        while self._filler:
            assert poller.poll(PATIENCE * 1000), "the filler does not arrive"
            chunk = self.connection.sock.recv(self._filler)
            assert chunk and chunk == bytes(len(chunk)), (
                "the connection is closed, or a reply overtook the filler"
            )
            self._filler -= len(chunk)


def target_ends(target, connections):
    """A connection does not close for as long as the copy of its socket is open."""
    ports = [(one.sock.getpeername()[1], one.sock.getsockname()[1]) for one in connections]

    def find_descriptors():
        found = target.descriptors_by_ports()
        return found if found.keys() >= set(ports) else None

    descriptors = wait_until(find_descriptors, "the target has accepted the connections")
    copies = (target.keep(kernel.copy_of_socket(target, descriptors[pair])) for pair in ports)
    return [TargetEnd(*pair) for pair in zip(connections, copies, strict=True)]


def await_all(ends, condition, what):
    for end in ends:
        wait_until(lambda end=end: condition(end), what)


def cut_output(ends, rooms):
    for end in ends:
        end.fill_window()
    await_all(ends, TargetEnd.is_stalled, "the host's window is closed")
    for end, room in zip(ends, rooms, strict=True):
        end.leave_room(room)
