#!/usr/bin/env python3
"""How the time to configure and to connect grows with the number of subsystems. Flat columns mean linear.

Each subsystem has a null disk, an allowed host and a listener. Usage: scale.py [COUNT...]
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import nvme
from harness.fleet import Fleet, allow_descriptors
from harness.generator import Generator
from harness.target import Target, nvlane_client
from harness.util import wait_until

COUNTS = [int(count) for count in sys.argv[1:]] or [256, 512, 1024, 4096]


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def start_from(configuration):
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(configuration, file)
        file.flush()
        target = Target("-c", file.name, reactors=1).spawn()
        try:
            # The socket exists from the start, and calls are answered once the file is loaded.
            wait_until(target.listening_paths, "the RPC socket listens", interval=0.0005)
            return timed(lambda: target.rpc("framework_wait_init"))
        finally:
            target.kill()


def configure(count, own_addresses=False, watchers=0):
    """Seconds for the RPCs, -c, save_config and deletion."""
    with Target(reactors=1, startup=[("nvmf_set_max_subsystems", {"max_subsystems": count + 1})]) as target:
        portal = target.export()
        for _ in range(watchers):
            portal.discovery().watch(nvme.NOTICE_DISCOVERY)
        fleet = Fleet(target, count, own_addresses)
        create = timed(fleet.create)
        save = timed(target.configuration)
        configuration = json.loads(target.cli(nvlane_client(), "save_config").stdout)
        delete = timed(fleet.delete)
    return create, start_from(configuration), save, delete


def connect(count):
    """Seconds for a controller with one I/O queue on each of count / 2 subsystems, and for queues on one."""
    with Target(reactors=1, startup=[("nvmf_set_max_subsystems", {"max_subsystems": count})]) as target:
        single = target.export(target.null())
        fleet = Fleet(target, count // 2)
        fleet.create()
        spread = timed(lambda: [subsystem.connect().io_queue() for subsystem in fleet.subsystems])
        target.close_hosts()
        began = time.perf_counter()
        generator = Generator(single, f"-y -c 1 -q 1 -i {count - 1} -t 0.01")
        on_one = time.perf_counter() - began
        generator.wait()
    return spread, on_one


def table(title, columns, measure):
    print(
        f"\n{title}: total ms (µs each)\n\n| Count | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}"
    )
    for count in COUNTS:
        cells = [f"{seconds * 1e3:,.0f} ({seconds * 1e6 / count:,.0f})" for seconds in measure(count)]
        print(f"| {count:,} | {' | '.join(cells)} |", flush=True)


allow_descriptors(2 * max(COUNTS))
print(f"{os.cpu_count()} CPUs, one reactor")
STEPS = ["Five RPCs", "`-c`", "`save_config`", "Deletion"]
table("Subsystems on one address", STEPS, configure)
table("Subsystems on an address each", STEPS, lambda count: configure(count, own_addresses=True))
table("With a discovery controller for every 4", STEPS, lambda count: configure(count, watchers=count // 4))
table("Connections", ["Python host, two to a subsystem", "C host, one subsystem"], connect)
