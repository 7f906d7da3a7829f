#!/usr/bin/env python3
"""The daemon's CPU time for one change with a state file, at several sizes of the configuration.

Each probe adds an object and removes it again. The sizes take turns within one run, and the figures include the
rewrites that keep the file small. Usage: change_cost.py [DISKS...]
"""

import json
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness.storage import sparse_file
from harness.target import Target

SIZES = [int(size) for size in sys.argv[1:]] or [100, 10000]
ROUNDS, PAIRS = 10, 200
NQN, HOST = "nqn.2026-01.org.example:large", "nqn.2026-01.org.example:probe"
GEOMETRY = {"num_blocks": 8, "block_size": 512}
THIN = {"lvs_name": "pool", "size_in_mib": 1024, "thin_provision": True}
PROBES = {
    "Disk": [("bdev_null_create", {"name": "probe"} | GEOMETRY), ("bdev_null_delete", {"name": "probe"})],
    "Namespace": [
        ("nvmf_subsystem_add_ns", {"nqn": NQN, "namespace": {"bdev_name": "spare", "nsid": 16384}}),
        ("nvmf_subsystem_remove_ns", {"nqn": NQN, "nsid": 16384}),
    ],
    "Host": [
        ("nvmf_subsystem_add_host", {"nqn": NQN, "host": HOST}),
        ("nvmf_subsystem_remove_host", {"nqn": NQN, "host": HOST}),
    ],
    "Volume": [
        ("bdev_lvol_create", {"lvol_name": "probe"} | THIN),
        ("bdev_lvol_delete", {"name": "pool/probe"}),
    ],
    "Snapshot": [
        ("bdev_lvol_snapshot", {"lvol_name": "pool/0", "snapshot_name": "probe"}),
        ("bdev_lvol_delete", {"name": "pool/probe"}),
    ],
}


def start(size, folder):
    """Every disk is a namespace of one subsystem. A store has a tenth as many volumes."""
    calls = [("nvmf_create_subsystem", {"nqn": NQN, "max_namespaces": 16384})]
    calls += [("bdev_null_create", {"name": name} | GEOMETRY) for name in ["spare", *map(str, range(size))]]
    calls += [
        ("nvmf_subsystem_add_ns", {"nqn": NQN, "namespace": {"bdev_name": str(n)}}) for n in range(size)
    ]
    calls += [
        ("bdev_aio_create", {"name": "pool", "filename": str(sparse_file(folder / f"pool{size}", 1 << 30))}),
        ("bdev_lvol_create_lvstore", {"bdev_name": "pool", "lvs_name": "pool"}),
        *(("bdev_lvol_create", {"lvol_name": str(n)} | THIN) for n in range(max(size // 10, 1))),
    ]
    config = [{"method": method, "params": params} for method, params in calls]
    (seed := folder / f"seed{size}").write_text(json.dumps({"subsystems": [{"config": config}]}))
    return Target("--state-file", folder / f"state{size}", "-c", seed, reactors=1)


def control_seconds(target):
    """Without the reactor, which spins for a while after each message."""
    tasks = [
        task
        for task in target.proc("task").iterdir()
        if not (task / "comm").read_text().startswith("reactor")
    ]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def measure(target, calls):
    with target.rpc_connection() as connection:
        connection.call(calls[0][0], **calls[0][1])  # so that no idle thread ends during the measurement
        connection.call(calls[1][0], **calls[1][1])
        before = control_seconds(target)
        for method, params in calls * PAIRS:
            connection.call(method, **params)
        return (control_seconds(target) - before) / (2 * PAIRS)


with tempfile.TemporaryDirectory(dir="/var/tmp") as name, ExitStack() as stack:
    targets = [stack.enter_context(start(size, Path(name))) for size in SIZES]
    print(
        f"| Change | {' | '.join(f'{size:,} disks' for size in SIZES)} | Ratio |\n|---|{'--:|' * (len(SIZES) + 1)}"
    )
    for title, probe in PROBES.items():
        rounds = [[measure(target, probe) for target in targets] for _ in range(ROUNDS)]
        costs = [statistics.mean(column) for column in zip(*rounds, strict=True)]
        print(
            f"| {title} | {' | '.join(f'{cost * 1e6:.0f} µs' for cost in costs)} | {costs[-1] / costs[0]:.2f} |",
            flush=True,
        )
