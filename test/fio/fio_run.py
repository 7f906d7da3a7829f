"""The installed fio, with the engine under test."""

import json
import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from harness.rpc import RpcConnection
from harness.target import BINARY
from harness.util import MIB, PATIENCE, require, wait_until

ENGINE = BINARY.parents[1] / "fio" / "spdk_bdev"


def call(method, /, **params):
    return {"method": method, "params": params}


def attach(subsystem, name="Nvme0", **params):
    host, port = subsystem.address
    place = {"trtype": "tcp", "traddr": host, "trsvcid": str(port), "subnqn": subsystem.nqn}
    return call("bdev_nvme_attach_controller", name=name, **place, **params)


def memory_disk(name="Malloc0", kind="malloc", size=4 * MIB, block_size=512):
    return call(f"bdev_{kind}_create", name=name, num_blocks=size // block_size, block_size=block_size)


def iostat(server, bdev):
    (row,) = server.rpc("bdev_get_iostat", name=bdev)["bdevs"]
    return row


@dataclass
class Outcome:
    status: int
    jobs: list
    log: str

    def total(self, direction, key="total_ios"):
        return sum(job[direction][key] for job in self.jobs)


class Fio:
    """One run of fio in a directory of its own."""

    def __init__(self, directory):
        require(shutil.which("fio"), "fio is not installed")
        require(ENGINE.exists(), f"{ENGINE} is not built; run test/run.sh fio")
        self.directory = directory
        self.process = None
        self._shared = {"ioengine": ENGINE, "thread": 1, "verify_state_save": 0}

    def configure(self, *calls):
        config = {"subsystems": [{"subsystem": "bdev", "config": calls}]}
        (self.directory / "bdevs.json").write_text(json.dumps(config, indent=1))
        self._shared["spdk_json_conf"] = "bdevs.json"
        return self

    def start_file(self, text, launcher=()):
        (self.directory / "job.fio").write_text(text)
        argv = [*launcher, "fio", "--output-format=json", "--output=result.json", "job.fio"]
        with open(self.directory / "log", "wb") as log:
            self.process = subprocess.Popen(
                argv, cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self

    def start(self, *jobs, launcher=(), **shared):
        """Each job is a dict of options, and `shared` is the global section. None leaves an option out."""
        sections = {"global": self._shared | shared}
        sections |= {f"job{number}": job for number, job in enumerate(jobs or [{}])}
        lines = []
        for name, options in sections.items():
            lines += [f"[{name}]", *(f"{key}={value}" for key, value in options.items() if value is not None)]
        return self.start_file("\n".join(lines) + "\n", launcher)

    def wait(self):
        status = self.process.wait(PATIENCE)
        assert status >= 0, f"fio died of signal {-status}:\n{self.log()}"
        # fio puts its own messages in front of the results.
        messages, brace, rest = (self.directory / "result.json").read_text().partition("{\n")
        return Outcome(status, json.loads(brace + rest)["jobs"] if brace else [], self.log() + messages)

    def finish(self):
        outcome = self.wait()
        assert outcome.status == 0 and not any(job["error"] for job in outcome.jobs), outcome.log
        return outcome

    def run(self, *jobs, **shared):
        return self.start(*jobs, **shared).finish()

    def refusal(self, *jobs, **shared):
        """What a run that must fail has said."""
        outcome = self.start(*jobs, **shared).wait()
        assert outcome.status, outcome.log
        return outcome.log

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            print(self.log())

    def log(self):
        return (self.directory / "log").read_text(errors="replace")

    def rpc(self, method, /, **params):
        """Needs spdk_rpc_listen_addr=rpc.sock."""
        path = f"/proc/{self.process.pid}/cwd/rpc.sock"  # the directory's own name may be too long
        wait_until(lambda: os.path.exists(path), "the engine has its RPC socket")
        with RpcConnection(path) as connection:
            return connection.call(method, **params)

    def affinities(self):
        """The CPUs that each of fio's own threads may use."""
        threads = Path(f"/proc/{self.process.pid}/task").iterdir()
        own = [thread for thread in threads if (thread / "comm").read_text() == "fio\n"]
        return [os.sched_getaffinity(int(thread.name)) for thread in own]

    def cpu_seconds(self):
        return time.clock_gettime(~self.process.pid << 3 | 2)
