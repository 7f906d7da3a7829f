"""The load generator in test/load, as a process."""

import json
import signal
import subprocess
from contextlib import contextmanager

from .target import BINARY
from .util import PATIENCE, require

PROGRAM = BINARY.parents[1] / "test" / "load"


class Generator:
    """Runs for the length of a `with` block, or for its -t seconds. `result` then has its figures."""

    def __init__(self, subsystem, flags, prefix=()):
        require(PROGRAM.exists(), "make tests builds the load generator")
        host, port = subsystem.address
        argv = [
            *prefix,
            PROGRAM,
            "-a",
            host,
            "-p",
            str(port),
            "-n",
            subsystem.nqn,
            "-t",
            "120",
            *flags.split(),
        ]
        self.process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        self.result = None
        first_line = self.process.stderr.readline()
        if first_line != "ready\n":
            self.process.kill()
            raise AssertionError(
                f"the load generator did not start: {first_line}{self.process.communicate()[1]}"
            )

    def wait(self):
        try:
            output, errors = self.process.communicate(timeout=120 + PATIENCE)
        finally:
            self.process.kill()
        assert self.process.returncode == 0, f"the load generator failed: {errors}"
        self.result = json.loads(output)
        return self.result

    @contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.wait()
