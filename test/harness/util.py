"""Prerequisites, polling and free ports."""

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

_ports_given_out = set()


def require(condition, reason):
    """Skip a test that lacks a prerequisite. In CI, where a skip would go unnoticed, fail it."""
    if condition:
        return
    if os.environ.get("CI"):
        raise AssertionError(f"CI lacks a prerequisite: {reason}")
    raise unittest.SkipTest(reason)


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


def free_port():
    """A loopback port that is free now and that this process has not given out before."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in _ports_given_out:
            _ports_given_out.add(port)
            return port
