#!/usr/bin/env python3
"""The figures of docs/adq.md: placement and busy polling, on and off, over a veth pair. Run it as root."""

import os
import random
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness.generator import Generator
from harness.target import Target, sock_options
from harness.util import MIB, free_port
from harness.veth import TARGET_ADDRESS, Veth

ROUNDS = 7
SETTINGS = {
    "off, off": {"enable_placement_id": 0},
    "on, off": {"enable_placement_id": 1, "busy_poll_usecs": 0},
    "on, on": {"enable_placement_id": 1},
}
LOADS = [(1, "-c 3 -q 32"), (4, "-c 3 -q 32"), (1, "-c 1 -q 1")]


def measure(queues, flags):
    runs = {name: [] for name in SETTINGS}
    with Veth(queues) as veth, ExitStack() as stack:
        subsystems = {}
        for name, options in SETTINGS.items():
            target = stack.enter_context(Target("-m", "1", reactors=None, startup=sock_options(**options)))
            subsystems[name] = target.export(
                target.null(1024 * MIB, 4096), address=(TARGET_ADDRESS, free_port())
            )
        for _ in range(ROUNDS):
            for name in random.sample(list(runs), len(runs)):
                runs[name].append(
                    Generator(subsystems[name], f"{flags} -t 1", [*veth.on_host, "taskset", "2"]).wait()
                )
    for name, results in runs.items():
        figures = [
            statistics.median(result[key] for result in results) for key in ("iops", "mean_us", "p9999_us")
        ]
        print(
            f"| {queues} | `{flags}` | {name} | {figures[0]:,.0f} | {figures[1]:.1f} | {figures[2]:.0f} |",
            flush=True,
        )


if not os.environ.get("NVL_PRIVATE_NETWORK"):
    os.execvpe(
        "unshare", ["unshare", "--net", sys.executable, *sys.argv], os.environ | {"NVL_PRIVATE_NETWORK": "1"}
    )
print(
    "| NIC queues | Load | Placement, polling | IOPS | Mean (µs) | P99.99 (µs) |\n|---|---|---|---|---|---|"
)
for load in LOADS:
    measure(*load)
