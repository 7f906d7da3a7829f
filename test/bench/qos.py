#!/usr/bin/env python3
"""Measures how closely bdev_set_qos_limit is kept, with four connections on two reactors."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness.generator import Generator
from harness.target import Target

MIB = 1 << 20

with Target() as target:
    disk = target.null(64 * MIB)
    subsystem = target.export(disk)
    for name, limit, size, cost in [
        ("rw_ios_per_sec", 1000, 4096, 1),
        ("rw_ios_per_sec", 20000, 4096, 1),
        ("rw_mbytes_per_sec", 200, 131072, 131072 / MIB),
    ]:
        target.rpc("bdev_set_qos_limit", name=disk, **{"rw_ios_per_sec": 0, name: limit})
        iops = Generator(subsystem, f"-c 4 -q 16 -s {size} -t 3").wait()["iops"]
        print(f"{name} {limit}: {iops * cost / limit:.3f} of the limit")
