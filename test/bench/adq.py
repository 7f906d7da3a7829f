#!/usr/bin/env python3
"""The figures of docs/adq.md: placement, busy polling and interrupt suspension over a veth pair. Run it as root,
on Linux 6.13 or later. An argument sets the number of rounds."""

import os
import random
import statistics
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness.generator import Generator
from harness.target import Target, sock_options
from harness.util import MIB, free_port, wait_until
from harness.veth import TARGET_ADDRESS, Veth, busy_polled_packets

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 7
SETTINGS = {
    "mode 0": {"enable_placement_id": 0},
    "default": {},
    "mode 1": {"enable_placement_id": 1},
    "suspension": {"irq_suspend_timeout": 20_000_000},
}
LOADS = [(1, "-c 3 -q 32"), (4, "-c 3 -q 32"), (1, "-c 1 -q 1")]


def received_packets():
    rows = (line.split() for line in Path("/proc/self/net/dev").read_text().splitlines())
    return next(int(row[2]) for row in rows if row[0] == "nvl-target:")


@contextmanager
def queues_set(subsystem, prefix, queues):
    """The target sets a queue only after its first review. Idle connections keep it so for the run."""

    def suspending():
        return subsystem.target.rpc("sock_get_placement")["reactors"][0]["suspending_queues"]

    with Generator(subsystem, f"-c {8 * queues - 7} -q 1", prefix) as holder:
        wait_until(lambda: len(suspending()) == queues, "each queue is set")
        with holder.paused():
            yield


def run(subsystem, flags, prefix):
    polled, received = busy_polled_packets(), received_packets()
    result = Generator(subsystem, f"{flags} -t 0.5", prefix).wait()
    return result | {"polled": (busy_polled_packets() - polled) / (received_packets() - received)}


def measure(queues, flags):
    runs = {name: [] for name in SETTINGS}
    with Veth(queues) as veth, ExitStack() as stack:
        subsystems, prefix = {}, [*veth.on_host, "taskset", "2"]
        for name, options in SETTINGS.items():
            target = stack.enter_context(Target("-m", "1", reactors=None, startup=sock_options(**options)))
            subsystems[name] = target.export(
                target.null(1024 * MIB, 4096), address=(TARGET_ADDRESS, free_port())
            )
        for _ in range(ROUNDS):
            for name in random.sample(list(runs), len(runs)):
                with queues_set(subsystems[name], prefix, queues) if name == "suspension" else ExitStack():
                    runs[name].append(run(subsystems[name], flags, prefix))
    for name, results in runs.items():
        iops, mean, tail, polled = (
            statistics.median(result[key] for result in results)
            for key in ("iops", "mean_us", "p9999_us", "polled")
        )
        print(
            f"| {queues} | `{flags}` | {name} | {iops:,.0f} | {mean:.1f} | {tail:.0f} | {polled:.1%} |",
            flush=True,
        )


if not os.environ.get("NVL_PRIVATE_NETWORK"):
    os.execvpe(
        "unshare", ["unshare", "--net", sys.executable, *sys.argv], os.environ | {"NVL_PRIVATE_NETWORK": "1"}
    )
print(
    "| NIC queues | Load | Setting | IOPS | Mean (µs) | P99.99 (µs) | Packets polled |\n" + "|---" * 7 + "|"
)
for load in LOADS:
    measure(*load)
