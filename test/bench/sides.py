"""What volumes.py and arrays.py share: nvlane or SPDK as a target that is given its disks by RPC."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import contest
from contest import BLOCK_SIZE
from harness import nvme
from harness.host import HOST_NQN, Queue
from harness.target import Target
from harness.util import free_port
from harness.veth import run

READS, WRITES = "-c3 -q32", "-c3 -q32 -r0"
FILL = "-r0 -s131072 -q8 -F"


class Side:
    """One target. Each disk that it exports is a contestant."""

    def __init__(self, stack, rig, is_peer):
        self.stack, self.rig = stack, rig
        # By default SPDK leaves out the response to a read, which the harness's host insists on.
        options = {"binary": rig.options.peer, "transport": {"c2h_success": False}} if is_peer else {}
        flags = contest.PEER_FLAGS if is_peer else ()
        self.target = Target("-m", "1", *flags, reactors=None, **options).start()
        # SPDK leaves this file behind when it is killed.
        stack.callback(Path(f"/dev/shm/nvmf_trace.pid{self.target.process.pid}").unlink, missing_ok=True)
        stack.callback(self.target.kill)

    def disk(self, kind, size):
        if kind == "ram":
            return self.target.malloc(size, BLOCK_SIZE)
        return self.target.aio(sparse_file(self.stack, self.rig, size), BLOCK_SIZE)

    def export(self, disk):
        return self.target.export(disk, address=(self.rig.address, free_port()))

    def contestant(self, subsystem):
        """This pauses the target."""
        arguments = ("-n", subsystem.nqn, "-H", HOST_NQN)
        return contest.Contestant(self.rig, self.target.process, subsystem.address[1], *arguments)

    def filled(self, disk):
        subsystem = self.export(disk)
        contestant = self.contestant(subsystem)
        self.target.process.send_signal(signal.SIGCONT)
        if not contestant.load(FILL):
            sys.exit(f"cannot fill the disk:\n{self.target.log()}")
        return subsystem


def sparse_file(stack, rig, size):
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=rig.options.directory)), "disk")
    path.touch()
    os.truncate(path, size)
    return path


def write_blocks(queue, offsets):
    for at in range(0, len(offsets), 100):
        commands = [
            nvme.write(offset // BLOCK_SIZE, bytes(BLOCK_SIZE), block_size=BLOCK_SIZE)
            for offset in offsets[at : at + 100]
        ]
        if any(queue.statuses(commands)):
            sys.exit("a write failed")


def names_of(rig, row):
    return ["ours", "peer"] if contest.takes_part("peer", row, rig.options) else ["ours"]


def race_loads(rig, row, contestants):
    def measure(name):
        with contestants[name].turn(0.02):
            return (contestants[name].load(row.flags + " -w") or sys.exit(f"{name} failed"))[row.figure]

    return contest.race(contestants, rig.options.rounds, measure)


def use_loopback(options, mebibytes):
    """Gives the rig."""
    Queue._check_queue_fields = lambda *_: None  # SPDK leaves the queue's ID out of its responses
    run("ip", "link", "set", "lo", "up")
    run("ip", "route", "change", "local", "127.0.0.1", "dev", "lo", "table", "local", "congctl", "cubic")
    return contest.Rig(options, "127.0.0.1", contest.disk_size(options, mebibytes))
