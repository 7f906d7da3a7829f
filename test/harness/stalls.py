"""Makes the daemon, or one of its reactors, stand still."""

import ctypes
import os
import signal
from contextlib import contextmanager

from .util import require

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 17, 0x4206, 0x4207, 0x40000000


@contextmanager
def process_stalled(target):
    target.process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(target.process.pid, os.WUNTRACED)
        yield
    finally:
        target.process.send_signal(signal.SIGCONT)


@contextmanager
def reactor_stalled(target, core):
    tasks = target.proc("task").iterdir()
    (thread,) = (int(task.name) for task in tasks if (task / "comm").read_text() == f"reactor_{core}\n")
    ptrace = ctypes.CDLL(None).ptrace
    require(ptrace(PTRACE_SEIZE, thread, None, None) == 0, "ptrace is not allowed")
    try:
        ptrace(PTRACE_INTERRUPT, thread, None, None)
        os.waitpid(thread, WAIT_FOR_THREADS)
        yield
    finally:
        ptrace(PTRACE_DETACH, thread, None, None)
