#!/usr/bin/env python3
"""nvme_perf beside another program with the same flags, such as spdk_nvme_perf. It needs two idle cores.

The target runs on core 0 and serves a null disk; the initiators take turns on core 1.
"""

import argparse
import random
import re
import statistics
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness.target import BINARY, Target
from harness.util import MIB, PATIENCE

WORKLOADS = {"read": "-w randread", "write": "-w randwrite", "70/30": "-w randrw -M 70"}


def iops(program, flags, subsystem):
    address = "trtype:TCP adrfam:IPv4 traddr:{} trsvcid:{}".format(*subsystem.address)
    # One second is the shortest run that SPDK's program takes.
    argv = [*program, "-c", "2", "-o", "4096", "-t", "1", *flags.split()]
    argv += ["-r", f"{address} subnqn:{subsystem.nqn} hostnqn:nqn.2025-01.org.example:bench"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)
    total = re.search(r"^Total +: +([\d.]+)", done.stdout, re.MULTILINE)
    if done.returncode or not total:
        sys.exit(f"{program[0]} failed:\n{done.stdout}{done.stderr}")
    return float(total[1])


def compare(other, flags, subsystem, rounds):
    programs = {"nvme_perf": [BINARY.with_name("nvme_perf")], "other": other}
    results = {name: [] for name in programs}
    for _ in range(rounds):
        for name in random.sample(list(programs), len(programs)):
            results[name].append(iops(programs[name], flags, subsystem))
    ratios = [ours / theirs for ours, theirs in zip(*results.values(), strict=True)]
    medians = ", ".join(f"{name} {statistics.median(own):,.0f}" for name, own in results.items())
    return f"{medians}, ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", metavar="OTHER_PERF")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=7, metavar="1..99")
    parser.add_argument("--queues", action="append", help="may be repeated; '-q 128' if left out")
    arguments = parser.parse_args()
    with Target("-m", "1", reactors=None) as target:
        subsystem = target.export(target.null(1024 * MIB, 4096))
        for queues in arguments.queues or ["-q 128"]:
            for name, flags in WORKLOADS.items():
                line = compare([arguments.other], f"{queues} {flags}", subsystem, arguments.rounds)
                print(f"{queues}, {name}: {line}", flush=True)


main()
