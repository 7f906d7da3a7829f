#!/usr/bin/env python3
"""The figures of docs/performance.md, apart from its first table. It needs two idle cores.

Usage: costs.py [sockets] [idle] [footprint] [instructions] [disks [OTHER_NVMF_TGT]]
The file for `disks` is made in $TMPDIR, or /var/tmp.
"""

import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness.generator import PROGRAM, Generator
from harness.target import Target
from harness.util import KIB, MIB

ROUNDS = 31


def one_reactor(*flags, sockets=None):
    startup = [("sock_set_default_impl", {"impl_name": sockets})] if sockets else []
    return Target("-m", "1", *flags, reactors=None, startup=startup)


def null_disk(target):
    return target.export(target.null(1024 * MIB, 4096))


def compare(title, runs):
    """`runs` maps names to (subsystem, flags). They take turns; each ratio is against the first, within a round."""
    iops = {name: [] for name in runs}
    processes = {subsystem.target.process for subsystem, _ in runs.values()}
    for _ in range(ROUNDS):
        for name in random.sample(list(runs), len(runs)):
            subsystem, flags = runs[name]
            for process in processes:  # another target may spin
                process.send_signal(signal.SIGCONT if process is subsystem.target.process else signal.SIGSTOP)
            iops[name].append(Generator(subsystem, f"-t 0.2 {flags}", ["taskset", "2"]).wait()["iops"])
    for process in processes:
        process.send_signal(signal.SIGCONT)
    first = next(iter(iops.values()))
    ratios = {
        name: statistics.median(a / b for a, b in zip(own, first, strict=True)) for name, own in iops.items()
    }
    print(
        f"{title}:",
        ", ".join(f"{name} {statistics.median(iops[name]):,.0f} ({ratios[name]:.2f})" for name in runs),
    )


def sockets():
    with one_reactor(sockets="posix") as posix, one_reactor(sockets="uring") as uring:
        subsystems = {"posix": null_disk(posix), "uring": null_disk(uring)}
        for flags in ("-c 3 -q 32", "-c 3 -q 32 -r 70", "-c 96 -q 4", "-c 1 -q 1"):
            compare(flags, {name: (subsystem, flags) for name, subsystem in subsystems.items()})


def idle():
    with one_reactor() as alone, one_reactor() as crowded:
        subsystems = {"alone": null_disk(alone), "beside 1,000": null_disk(crowded)}
        with Generator(subsystems["beside 1,000"], "-y -c 1 -q 1 -i 999") as crowd, crowd.paused():
            compare(
                "idle connections",
                {name: (subsystem, "-c 1 -q 32") for name, subsystem in subsystems.items()},
            )


def footprint():
    began = time.monotonic()
    with one_reactor("--no-huge") as target:
        print(f"ready for RPC in {time.monotonic() - began:.2f} s")
        subsystem = null_disk(target)
        Generator(subsystem, "-c 3 -q 32 -r 70 -t 1").wait()
        base = target.resident_bytes()
        with Generator(subsystem, "-y -c 1 -q 1 -i 1023"):
            fresh = target.resident_bytes()
        with Generator(subsystem, "-y -c 1024 -q 127"):
            time.sleep(2)
            used = target.resident_bytes()
    print(
        f"resident: {base / MIB:.0f} MiB; for each of 1,024 queues {(fresh - base) / 1024 / KIB:.0f} KiB,",
        end=" ",
    )
    print(f"or {(used - base) / 1024 / KIB:.0f} KiB once it has been full")


def instructions():
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "callgrind")

        def callgrind(*functions):
            toggles = [f"--toggle-collect={function}*" for function in functions]
            return ["valgrind", "-q", "--tool=callgrind", f"--callgrind-out-file={output}", *toggles]

        def total():
            return int(re.search(r"^(?:summary|totals): (\d+)", output.read_text(), re.MULTILINE)[1])

        target = one_reactor("--no-huge", sockets="posix")
        target.argv[:0] = callgrind("nvl_tcp_receive", "nvl_tcp_gather", "nvl_tcp_sent")
        with target:
            reads = Generator(null_disk(target), "-y -c 1 -q 32 -t 3").wait()["ios"]
        print(f"instructions a 4 KiB read, from capsule to reply: {total() / reads:.0f}")
        reads = int(subprocess.check_output([*callgrind("driver_"), PROGRAM.with_name("pcie")]))
        print(f"instructions a 4 KiB read, in the PCIe driver: {total() / reads:.0f}")


def disks():
    other = sys.argv[-1] if os.access(sys.argv[-1], os.X_OK) else None
    with tempfile.NamedTemporaryFile(dir=os.environ.get("TMPDIR", "/var/tmp")) as file:
        file.write(os.urandom(MIB) * 256)
        file.flush()
        os.fsync(file.fileno())
        for kind in ("aio", "uring"):
            with ExitStack() as stack:
                targets = {"other": one_reactor("-u")} if other else {}
                for target in targets.values():
                    target.argv[0] = other
                targets["nvlane"] = one_reactor()
                subsystems = {}
                for name, target in targets.items():
                    stack.enter_context(target)
                    subsystems[name] = target.export(getattr(target, kind)(file.name, 4096))
                for flags in ("-c 3 -q 32", "-c 3 -q 32 -r 0"):
                    compare(
                        f"{kind} {flags}",
                        {name: (subsystem, flags) for name, subsystem in subsystems.items()},
                    )


for part in (sockets, idle, footprint, instructions, disks):
    if part.__name__ in sys.argv or len(sys.argv) == 1:
        part()
