"""Holding or failing the daemon's own system calls, through seccomp's notifications. It needs no root."""

import ctypes
import fcntl
import os
import platform
import queue
import select
import socket
import struct
import threading
from contextlib import contextmanager, suppress

from .kernel import libc
from .util import PATIENCE, require

PREAD, PWRITE, SENDMSG, LISTEN = 17, 18, 46, 50  # these numbers are those of x86-64
FDATASYNC, IO_SUBMIT, FALLOCATE = 75, 209, 285
NOTIFICATION = struct.Struct("QIIiIQ6Q")  # id, thread, flags, number, architecture, address, arguments
HANDING_OVER = socket.MSG_DONTROUTE  # marks the one sendmsg that comes before anybody could answer
RECEIVE, ANSWER = 0xC0502100, 0xC0182101


class Call:
    """A system call that one of the daemon's threads is waiting in."""

    def __init__(self, listener, notification):
        self._listener = listener
        self._id, self.thread, _, self.number, _, _, *self.arguments = NOTIFICATION.unpack(notification)

    def _answer(self, error, flags):
        with suppress(FileNotFoundError):  # it has been answered, or its thread is gone
            fcntl.ioctl(self._listener, ANSWER, struct.pack("QqiI", self._id, 0, -error, flags))

    def proceed(self):
        self._answer(0, flags=1)

    def fail(self, error):
        self._answer(error, flags=0)


class Trap:
    """Pass `install` as a Target's `prepare`. These calls then proceed, except in the `with` blocks below."""

    def __init__(self, *numbers):
        require(platform.machine() == "x86_64", "the system calls have x86-64's numbers")
        load, jump_if_equal, give, allow, notify = 0x20, 0x15, 0x06, 0x7FFF0000, 0x7FC00000
        number_at, third_argument_at = 0, 32
        program = [(load, 0, 0, number_at), (jump_if_equal, 0, 4, SENDMSG), (load, 0, 0, third_argument_at)]
        program += [(jump_if_equal, 0, 1, HANDING_OVER), (give, 0, 0, allow), (load, 0, 0, number_at)]
        for number in numbers:
            program += [(jump_if_equal, 0, 1, number), (give, 0, 0, notify)]
        program.append((give, 0, 0, allow))
        self._code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
        self._program = struct.pack("HP", len(program), ctypes.addressof(self._code))
        self._handlers = {}
        self._lock = threading.Lock()
        self._ours, self._theirs = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def install(self):
        no_new_privileges, seccomp, filter_mode, new_listener = 38, 317, 1, 8
        libc.prctl(no_new_privileges, 1, 0, 0, 0)
        listener = libc.syscall(seccomp, filter_mode, new_listener, self._program)
        assert listener >= 0
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener)
        self._theirs.sendmsg([b"."], [rights], HANDING_OVER)

    def close(self):
        """Only once the daemon has ended."""
        self._theirs.close()
        self._thread.join()
        self._ours.close()

    def _serve(self):
        for listener in socket.recv_fds(self._ours, 1, 1)[1]:
            poller = select.poll()
            poller.register(listener, select.POLLIN)
            poller.register(self._ours, select.POLLIN)
            while self._ours.fileno() not in (ready := dict(poller.poll())):
                if ready[listener] & select.POLLHUP:
                    break
                self._take_call(listener)
            os.close(listener)

    def _take_call(self, listener):
        notification = bytearray(NOTIFICATION.size)
        try:
            fcntl.ioctl(listener, RECEIVE, notification)
        except FileNotFoundError:  # it was interrupted, and comes again
            return
        call = Call(listener, notification)
        with self._lock:
            self._handlers.get(call.number, Call.proceed)(call)

    @contextmanager
    def handling(self, number, handler):
        """The handler gets each Call, on another thread."""
        outer = self._handlers.get(number, Call.proceed)
        self._handlers[number] = handler
        try:
            yield
        finally:
            with self._lock:
                self._handlers[number] = outer

    def failing(self, number, error):
        return self.handling(number, lambda call: call.fail(error))

    @contextmanager
    def holding(self, number, only=lambda _: True):
        """Gives a function that waits for the next Call. Those still unanswered at the end proceed."""
        held, fresh = [], queue.SimpleQueue()

        def hold(call):
            if not only(call):
                call.proceed()
                return
            held.append(call)
            fresh.put(call)

        try:
            with self.handling(number, hold):
                yield lambda: fresh.get(timeout=PATIENCE)
        finally:
            for call in held:
                call.proceed()
