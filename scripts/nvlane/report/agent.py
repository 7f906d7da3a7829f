"""Runs on every machine of a test, and owns all that the test starts there.

It is sent as text, so it may import only the standard library. Requests and replies are lines of JSON, and
commands are lists that no shell sees. When its input ends or falls silent, it ends what it started.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from typing import Any

GREETING = "nvlane-report-agent"
SILENCE_SECONDS = 300
GRACE_SECONDS = 10
UNDO_SECONDS = 60
SOCKET_SECONDS = 10
OUTPUT_MAX = 1 << 20
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _tail(path: str) -> str:
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - OUTPUT_MAX))
        return file.read().decode(errors="replace")


def _group_cpu_seconds(leaders: list[int]) -> float:
    """Whole groups, because the program may be a script around the real one."""
    total = 0.0
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(OSError):
            if os.getpgid(pid) in leaders:
                total += time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid() makes it
    return total


class Agent:
    def __init__(self) -> None:
        # Not under $TMPDIR: the path of a Unix socket must fit in 108 bytes.
        self.folder = tempfile.mkdtemp(prefix="nvlane-report-", dir="/tmp")
        self.children: dict[int, tuple[subprocess.Popen[bytes], str]] = {}
        self.started = 0
        self.controllers: dict[str, str] = {}
        self.undo_command: list[str] = []

    def describe(self) -> dict[str, Any]:
        system = os.uname()
        return {
            "folder": self.folder,
            "cpus": sorted(os.sched_getaffinity(0)),
            "is_root": os.geteuid() == 0,
            "hostname": system.nodename,
            "kernel": f"{system.sysname} {system.release} {system.machine}",
        }

    def read(self, patterns: list[str]) -> dict[str, str]:
        texts = {}
        for path in (path for pattern in patterns for path in sorted(glob.glob(pattern))):
            with contextlib.suppress(OSError), open(path, errors="replace") as file:
                texts[path] = file.read().strip()
        return texts

    def write(self, path: str, text: str) -> None:
        with open(path, "w") as file:
            file.write(text)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def which(self, program: str) -> str | None:
        return shutil.which(program)

    def start(self, argv: list[str]) -> int:
        self.started += 1
        stem = f"{self.folder}/{self.started}"
        with open(f"{stem}.out", "wb") as output, open(f"{stem}.err", "wb") as errors:
            child = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, start_new_session=True
            )
        self.children[child.pid] = child, stem
        return child.pid

    def has_ended(self, pid: int, seconds: float = 0) -> bool:
        """Does not reap the child, so that its id cannot pass to another process."""
        handle = os.pidfd_open(pid)
        try:
            return bool(select.select([handle], [], [], seconds)[0])
        finally:
            os.close(handle)

    def finish(self, pid: int) -> dict[str, Any]:
        child, stem = self.children[pid]
        for number in signal.SIGTERM, signal.SIGKILL:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, number)
            self.has_ended(pid, GRACE_SECONDS)
        del self.children[pid]
        if child.poll() is None:
            raise OSError(f"process {pid} outlives SIGKILL")
        return {"status": child.returncode, "output": _tail(f"{stem}.out"), "errors": _tail(f"{stem}.err")}

    def cpu_seconds(self, pids: list[int]) -> dict[str, float]:
        with open("/proc/stat") as file:
            user, nice, system, _idle, _iowait, irq, softirq = map(int, file.readline().split()[1:8])
        busy = (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
        return {"clock": time.monotonic(), "machine": busy, "processes": _group_cpu_seconds(pids)}

    def rpc(self, path: str, method: str) -> Any:
        """None while the daemon cannot answer."""
        with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(SOCKET_SECONDS)
            sock.connect(path)
            sock.sendall(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method}).encode())
            with sock.makefile("rb") as replies:
                return json.loads(replies.readline()).get("result")
        return None

    def free_port(self, address: str, port: int) -> int:
        with socket.create_server((address, port), family=_family(address)) as server:
            return int(server.getsockname()[1])

    def source_address(self, address: str) -> str:
        """Only asks for a route; nothing is sent."""
        with socket.socket(_family(address), socket.SOCK_DGRAM) as sock:
            sock.connect((address, 9))
            return str(sock.getsockname()[0])

    def reach(self, address: str, port: int) -> None:
        socket.create_connection((address, port), SOCKET_SECONDS).close()

    def attach(self, nqn: str, options: str) -> str:
        """Connects the kernel's initiator, and gives the controller's name."""
        with open("/dev/nvme-fabrics", "r+b", buffering=0) as fabrics:
            fabrics.write(f"nqn={nqn},{options}".encode())
            fields = dict(field.split("=") for field in fabrics.read(256).decode().strip().split(","))
        name = f"nvme{fields['instance']}"
        self.controllers[name] = nqn
        return name

    def detach_all(self) -> None:
        while self.controllers:
            name, nqn = self.controllers.popitem()
            folder = f"/sys/class/nvme/{name}"
            # A controller that failed is gone, and its name may be another's by now.
            if nqn in self.read([f"{folder}/subsysnqn"]).values():
                self.write(f"{folder}/delete_controller", "1")

    def set_undo(self, argv: list[str]) -> None:
        self.undo_command = argv

    def close(self) -> list[str]:
        """Goes on after a step that fails, and gives the failures."""
        problems = []
        # First, because a process with I/O stuck in the kernel cannot end.
        while self.controllers:
            try:
                self.detach_all()
            except OSError as error:
                problems.append(f"cannot disconnect a controller: {error}")
        for pid in list(self.children):
            try:
                self.finish(pid)
            except OSError as error:
                problems.append(str(error))
        if self.undo_command:
            try:
                subprocess.run(self.undo_command, capture_output=True, timeout=UNDO_SECONDS, check=True)
            except (OSError, subprocess.SubprocessError) as error:
                problems.append(str(error))
        shutil.rmtree(self.folder, ignore_errors=True)
        return problems


def _ignore_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)


def _stop(*_: object) -> None:
    _ignore_signals()
    sys.exit()


def _answer(agent: Agent, line: str) -> dict[str, Any]:
    name, arguments = json.loads(line)
    try:
        return {"result": getattr(agent, name)(**arguments)}
    except OSError as error:
        return {"error": str(error)}


def serve() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, _stop)
    agent = Agent()
    try:
        print(f"\n{GREETING}", flush=True)
        signal.alarm(SILENCE_SECONDS)
        for line in sys.stdin:
            signal.alarm(SILENCE_SECONDS)
            print(json.dumps(_answer(agent, line)), flush=True)
    except BrokenPipeError:
        pass
    finally:
        _ignore_signals()
        problems = agent.close()
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    serve()
