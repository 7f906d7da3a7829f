"""Looking at the daemon's sockets as the kernel does, and making the kernel look older or stricter."""

import ctypes
import errno
import os
import platform
import socket
import struct

from .util import require

libc = ctypes.CDLL(None, use_errno=True)
SO_BUSY_POLL, SO_INCOMING_NAPI_ID = 46, 56

# (system call on x86-64, index of an argument or None, its value, the error to give)
NO_IO_URING = [(425, None, 0, errno.EPERM)]
BEFORE_5_14 = [(28, 2, 23, errno.EINVAL)]  # MADV_POPULATE_WRITE
BEFORE_6_9 = [(16, 1, 0x40088A01, errno.ENOTTY)]  # EPIOCSPARAMS
NO_SO_BUSY_POLL = [(54, 2, SO_BUSY_POLL, errno.EPERM)]
NO_SO_PREFER_BUSY_POLL = [(54, 2, 69, errno.EPERM)]
NO_GENERIC_NETLINK = [(41, 2, 16, errno.EPROTONOSUPPORT)]


def copy_of_descriptor(target, descriptor):
    pidfd_getfd = 438
    pidfd = os.pidfd_open(target.process.pid)
    try:
        copy = libc.syscall(pidfd_getfd, pidfd, descriptor, 0)
    finally:
        os.close(pidfd)
    require(copy >= 0, f"pidfd_getfd: {os.strerror(ctypes.get_errno())}")
    return copy


def copy_of_socket(target, descriptor):
    return socket.socket(fileno=copy_of_descriptor(target, descriptor))


def refusing(rules):
    """A function for Target's `prepare`, which installs a seccomp filter with these rules."""
    require(platform.machine() == "x86_64", "the seccomp rules have x86-64's numbers")
    load, jump_if_equal, give, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    program = []
    for number, argument, value, error in rules:
        checks = [] if argument is None else [(load, 0, 0, 16 + 8 * argument), (jump_if_equal, 0, 1, value)]
        program += [
            (load, 0, 0, 0),
            (jump_if_equal, 0, len(checks) + 1, number),
            *checks,
            (give, 0, 0, fail | error),
        ]
    program.append((give, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))

    def install():
        no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
        libc.prctl(no_new_privileges, 1, 0, 0, 0)
        assert (
            libc.prctl(set_seccomp, filter_mode, struct.pack("HP", len(program), ctypes.addressof(code))) == 0
        )

    return install
