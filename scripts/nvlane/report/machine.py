"""One machine of a test, this one or another over ssh, reached through its agent."""

from __future__ import annotations

import contextlib
import json
import os
import select
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..client import Failure
from . import agent

REPLY_SECONDS = 90
CLOSE_SECONDS = 120
POLL_SECONDS = 1.0
LOG_LINES = 12
BOOTSTRAP = "import json, sys; exec(json.loads(sys.stdin.readline()))"
SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=15")


def last_lines(text: str) -> str:
    return "".join(f"\n    {line}" for line in text.strip().splitlines()[-LOG_LINES:])


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str
    errors: str

    def __str__(self) -> str:
        how = f"was ended by signal {-self.status}" if self.status < 0 else f"exited with {self.status}"
        return how + last_lines(self.errors or self.output)


class Machine:
    """After an interrupt, only close() may be called: a reply may still be on its way."""

    def __init__(self, role: str, host: str | None, ssh: list[str], python: str) -> None:
        self.role, self.host = role, host
        self.name = host or "this machine"
        argv = [python if host else sys.executable, "-I", "-S", "-c", BOOTSTRAP]
        if host:
            options = [word for option in SSH_OPTIONS for word in ("-o", option)]
            argv = [*ssh, "-T", *options, "--", host, shlex.join(argv)]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (close() closes it)
        self._unread = b""
        self._was_lost = False
        try:
            # In a session of its own, so that Ctrl-C reaches only us and the clean-up keeps its order.
            self._process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                start_new_session=True,
            )
        except OSError as error:
            raise Failure(f"cannot run {argv[0]}: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def send_agent(self) -> None:
        self._send(Path(agent.__file__).read_text())

    def greet(self) -> None:
        deadline = time.monotonic() + REPLY_SECONDS
        while self._read_line(deadline) != agent.GREETING.encode():
            pass  # a login script's chatter
        about = self.call("describe")
        self.folder: str = about["folder"]
        self.cpus: list[int] = about["cpus"]
        self.is_root: bool = about["is_root"]
        self.hostname: str = about["hostname"]
        self.kernel: str = about["kernel"]
        self.boot_id = self.read_one("/proc/sys/kernel/random/boot_id")

    def call(self, operation: str, doing: str = "", **arguments: Any) -> Any:
        self._send([operation, arguments])
        line = self._read_line(time.monotonic() + REPLY_SECONDS)
        try:
            reply = json.loads(line)
        except ValueError:
            raise Failure(f"{self.name}: something else writes to the session: {line[:80]!r}") from None
        if "error" in reply:
            raise Failure(f"{self.name}: cannot {doing or operation}: {reply['error']}")
        return reply["result"]

    def read(self, *patterns: str) -> dict[str, str]:
        """The files that match and can be read."""
        return dict(self.call("read", patterns=patterns))

    def read_one(self, pattern: str) -> str:
        return next(iter(self.read(pattern).values()), "")

    def require_program(self, program: str, remedy: str) -> None:
        if not self.call("which", program=program):
            raise Failure(f"{self.name}: {program} is missing or not executable; {remedy}")

    def start(self, argv: list[str]) -> int:
        return int(self.call("start", f"start {argv[0]}", argv=argv))

    def has_ended(self, pid: int, seconds: float = 0) -> bool:
        return bool(self.call("has_ended", "watch a process", pid=pid, seconds=seconds))

    def finish(self, pid: int) -> Outcome:
        """Ends the process, if it still runs."""
        return Outcome(**self.call("finish", "end a process", pid=pid))

    def run(self, argv: list[str], seconds: float = 60) -> Outcome:
        pid, deadline = self.start(argv), time.monotonic() + seconds
        while not self.has_ended(pid, POLL_SECONDS):
            if time.monotonic() > deadline:
                raise Failure(f"{self.name}: {shlex.join(argv)} took over {seconds:g} s")
        return self.finish(pid)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._requests.close()
        try:
            if self._process.wait(CLOSE_SECONDS) and not self._was_lost:
                print(f"{self.name}: the clean-up failed:{self._complaints()}", file=sys.stderr)
        except subprocess.TimeoutExpired:
            self._process.kill()
            print(f"{self.name}: the clean-up took over {CLOSE_SECONDS} s", file=sys.stderr)
        self._replies.close()
        self._errors.close()

    def _complaints(self) -> str:
        self._errors.seek(0)
        return last_lines(self._errors.read().decode(errors="replace"))

    def _lost(self) -> Failure:
        self._was_lost = True
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(POLL_SECONDS)
        return Failure(
            f"{self.name}: the {'ssh session' if self.host else 'agent'} ended{self._complaints()}"
        )

    def _send(self, message: object) -> None:
        try:
            self._requests.write(json.dumps(message).encode() + b"\n")
            self._requests.flush()
        except OSError:
            raise self._lost() from None

    def _read_line(self, deadline: float) -> bytes:
        while b"\n" not in self._unread:
            left = deadline - time.monotonic()
            if left <= 0 or not select.select([self._replies], [], [], left)[0]:
                raise Failure(f"{self.name}: no answer within {REPLY_SECONDS} s{self._complaints()}")
            part = os.read(self._replies.fileno(), 1 << 16)
            if not part:
                raise self._lost()
            self._unread += part
        line, _, self._unread = self._unread.partition(b"\n")
        return line
