"""Prerequisites, polling and free ports."""

import contextlib
import itertools
import os
import socket
import time
import unittest
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
DATA = REPO / "test" / "data"
SANITIZED = os.environ.get("NVL_SANITIZED") == "1"
KIB = 1024
MIB = 1024 * KIB

# Seconds after which something counts as hung. Generous, because no test is about speed.
PATIENCE = 20.0

# Below the kernel's own choices, so that no outgoing connection takes one.
_PORT_BLOCKS = range(12000, 32000, 100)


def require(condition, reason):
    """Skip a test that lacks a prerequisite. In CI, where a skip would go unnoticed, fail it."""
    if condition:
        return
    if os.environ.get("CI"):
        raise AssertionError(f"CI lacks a prerequisite: {reason}")
    raise unittest.SkipTest(reason)  # noqa: TID251


def require_ceph_build():
    require("RBD := y" in (REPO / "mk/config.mk").read_text(), "this build has no Ceph")


def wait_until(probe, what, interval=0.01):
    """Poll until probe() gives something true, and return that."""
    deadline = time.monotonic() + PATIENCE
    while not (value := probe()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(interval)
    return value


def require_address(host, port=0):
    """Require that a server can listen there."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        require(False, f"cannot listen on {host} port {port}: {error}")


def claim(name):
    """Gives None if another test process has that name. Else the name is ours until the result is closed."""
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0nvlane-test-{name}")
    except OSError:
        holder.close()
        return None
    return holder


def _own_ports():
    """Several test processes run at once, so each takes its ports from blocks that it has claimed."""
    held = []
    for first in itertools.islice(itertools.cycle(_PORT_BLOCKS), os.getpid() % len(_PORT_BLOCKS), None):
        if holder := claim(f"ports-{first}"):
            held.append(holder)
            if len(held) > 4:
                held.pop(0).close()
            yield from range(first, first + _PORT_BLOCKS.step)


_ports = _own_ports()


def free_port():
    """A loopback port that is free now and that no test process has given out lately."""
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
