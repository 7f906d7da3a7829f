#!/usr/bin/env python3
"""The longest gap that a host sees in an upgrade, beside that of a restart. docs/upgrading.md has the method.

Usage: upgrade.py [--smoke] [--rounds N] [--directory DIR] [small] [large]
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import nvme
from harness.fleet import allow_descriptors
from harness.generator import Generator
from harness.target import Subsystem, Target, listen_address
from harness.util import KIB, MIB, free_port

# Connections and subsystems.
SCENES = {"small": (100, 2), "large": (4096, 1000)}
SMOKE_SCENES = {"small": (10, 2), "large": (100, 20)}
QUIET_IO_QUEUES = 3
LOAD_SECONDS = 0.3


def export(target, address, number, size, directory):
    """Even numbers get a file, and odd ones a RAM disk."""
    if number % 2:
        disk = target.malloc(size)
    else:
        path = directory / f"{number}.img"
        with path.open("wb", buffering=0) as file:
            file.write(bytes(size))
            if size > MIB:  # or else the first direct I/O would wait for the write-back
                os.fsync(file.fileno())
        disk = target.aio(path)
    subsystem = Subsystem(target, f"nqn.2026-01.org.example:upgrade{number}", address)
    subsystem.rpc("nvmf_create_subsystem", allow_any_host=True)
    subsystem.add_namespace(disk)
    subsystem.rpc("nvmf_subsystem_add_listener", listen_address=listen_address(address))
    return subsystem


def longest_gap(loaded, connections, quiet_queues, action):
    """Returns the longest time that a command took, in ms, and what `action` returned."""
    flags = f"-y -V -c {connections // 2 - 1} -q 4 -r 70"
    with Generator(loaded[0], flags) as on_file, Generator(loaded[1], flags) as on_ram:
        writes = [
            (io, io.submit(nvme.write(0, bytes(4 * KIB)), in_capsule=False, withhold=True))
            for io in quiet_queues
        ]
        for io, write in writes:
            io.wait_r2t(write)
        time.sleep(LOAD_SECONDS)
        outcome = action()
        time.sleep(LOAD_SECONDS)
    for io, write in writes:
        io.release(write)
    for io, write in writes:
        io.finish(write)
    return max(on_file.result["max_us"], on_ram.result["max_us"]) / 1e3, outcome


def restart_gap(target, flags, subsystem):
    """From SIGTERM until a host that reconnects at once has read a block, in ms."""
    began = time.perf_counter()
    target.process.terminate()
    target.process.wait()
    with Target(*flags, reactors=1), subsystem.connect() as controller:
        controller.io_queue().read(0, 1)
        return (time.perf_counter() - began) * 1e3


def measure(connections, subsystems, rounds, directory, state_file):
    allow_descriptors(connections)
    flags, address = ("--state-file", state_file), ("127.0.0.1", free_port())
    with Target(*flags, reactors=1) as target:
        target.rpc("nvmf_create_transport", trtype="tcp")
        sizes = [64 * MIB] * 2 + [64 * KIB] * (subsystems - 2)
        exported = [export(target, address, number, size, directory) for number, size in enumerate(sizes)]
        controllers = [subsystem.connect() for subsystem in exported[2:]]
        queues = [controller.io_queue() for controller in controllers for _ in range(QUIET_IO_QUEUES)]
        under_load = connections - len(controllers) - len(queues)
        usual, _ = longest_gap(exported, under_load, queues, lambda: None)
        gaps, results = zip(
            *(longest_gap(exported, under_load, queues, target.upgrade) for _ in range(rounds)), strict=True
        )
        pause = statistics.median(result["pause_us"] for result in results) / 1e3
        return usual, statistics.median(gaps), max(gaps), pause, restart_gap(target, flags, exported[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="only show that it runs")
    parser.add_argument("--rounds", type=int, default=9, help="upgrades in each scene")
    parser.add_argument("--directory", default="/var/tmp", help="for the disk images")
    parser.add_argument("scenes", nargs="*", default=list(SCENES), help="small, large or both")
    args = parser.parse_args()
    print(
        "| Connections | Subsystems | No upgrade | Upgrade, median | Upgrade, worst | `pause_us`, median | Restart |"
    )
    print("|---" * 7 + "|")
    for scene in args.scenes:
        connections, subsystems = (SMOKE_SCENES if args.smoke else SCENES)[scene]
        # On tmpfs, the thousands of calls that set the scene need not wait for the disk.
        with TemporaryDirectory(dir=args.directory) as images, TemporaryDirectory(dir="/dev/shm") as state:
            rounds = 1 if args.smoke else args.rounds
            figures = measure(connections, subsystems, rounds, Path(images), Path(state, "state.json"))
        cells = " | ".join(f"{figure:,.0f} ms" for figure in figures)
        print(f"| {connections:,} | {subsystems:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
