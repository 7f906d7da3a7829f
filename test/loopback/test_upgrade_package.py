"""The program with which the Debian package upgrades a running daemon."""

import json
import os
import socket
import subprocess
import sys
import threading

import pytest
from harness.util import PATIENCE, REPO, SANITIZED

pytestmark = pytest.mark.skipif(SANITIZED, reason="it tests only Python")
NEEDS_RESTART = 3


def upgrade_daemon(pid):
    argv = [sys.executable, "-S", REPO / "packaging/upgrade_daemon.py", str(pid)]
    environment = os.environ | {"PYTHONPATH": str(REPO / "scripts")}
    return subprocess.run(
        argv, env=environment, capture_output=True, text=True, timeout=PATIENCE, check=False
    )


def test_it_finds_the_socket_and_upgrades(own_target):
    target = own_target("-r", "rpc.sock", reactors=1)  # relative to the daemon's directory
    done = upgrade_daemon(target.process.pid)
    assert (done.returncode, done.stderr) == (0, "") and "0 connections were closed" in done.stdout
    assert "took over from nvlane" in target.log()


def test_a_daemon_that_forbids_the_method_is_not_restarted(own_target):
    target = own_target("--rpcs-allowed", "bdev_get_bdevs", reactors=1)
    done = upgrade_daemon(target.process.pid)
    assert done.returncode == 1 and "not been upgraded" in done.stderr and "--rpcs-allowed" in done.stderr


def test_a_process_without_a_socket_is_not_restarted():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        done = upgrade_daemon(process.pid)
    assert done.returncode == 1 and "no RPC socket" in done.stderr


LACKS = {"error": {"code": -32601, "message": "Method not found"}}
REFUSES = {"error": {"code": -110, "message": "bdev 'Slow' is stuck", "data": {"reason": "timed_out"}}}
FILE, RAM = ({"result": [{"name": "D0", "product_name": name}]} for name in ("AIO disk", "Malloc disk"))


@pytest.mark.parametrize(
    "answers, status, words",
    [
        ([LACKS, FILE], NEEDS_RESTART, "restarting"),
        ([LACKS, RAM], 1, "RAM disks D0"),
        ([REFUSES], 1, "'Slow'"),
    ],
)
def test_only_a_daemon_that_lacks_the_method_and_would_lose_nothing_is_restarted(
    tmp_path, monkeypatch, answers, status, words
):
    def serve():
        with server.accept()[0] as client:
            for answer in answers:
                request = json.loads(client.recv(4096))
                client.sendall(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}).encode() + b"\n")

    # A process of its own holds the socket, since this one may listen on others.
    monkeypatch.chdir(tmp_path)
    with socket.create_server("old.sock", family=socket.AF_UNIX) as server:
        server.settimeout(PATIENCE)
        thread = threading.Thread(target=serve)
        thread.start()
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[server.fileno()]) as holder:
            done = upgrade_daemon(holder.pid)
        thread.join()
    assert done.returncode == status and words in done.stdout + done.stderr
