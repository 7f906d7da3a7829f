"""Load from nvme_perf."""

from __future__ import annotations

import json

from .experiments import BULK_DEPTH, BULK_SIZE
from .load import PERCENTILES, Figures, Load
from .machine import Machine
from .targets import ADQ_PRIORITY, address_family

BUSY_POLL_USECS = 25


class Perf:
    name = "nvme_perf"

    def __init__(self, folder: str) -> None:
        self.program = f"{folder}/nvme_perf"

    def check(self, machine: Machine) -> str:
        machine.require_program(self.program, "run make there, or name its folder with --bin")
        return self.program

    def prepare(self, machine: Machine, cpus: list[int], load: Load) -> list[str]:
        case, endpoint = load.case, load.endpoint
        transport = (
            f"trtype:{endpoint.transport.upper()} adrfam:{address_family(endpoint.address)}"
            f" traddr:{endpoint.address} trsvcid:{endpoint.port} subnqn:{endpoint.nqn} ns:{endpoint.nsid}"
        )
        if load.hostnqn:
            transport += f" hostnqn:{load.hostnqn}"
        words: list[object] = [
            self.program,
            "--json",
            "-r",
            transport,
            "-c",
            hex(sum(1 << cpu for cpu in cpus)),
        ]
        words += ["-w", case.workload.pattern, "-o", case.workload.size]
        if case.workload.pattern == "randrw":
            words += ["-M", case.workload.read_percent]
        # -q is for a core, whose connections share it.
        words += ["-P", case.connections_per_core, "-q", case.depth * case.connections_per_core]
        words += ["-t", f"{load.seconds:g}", "-a", f"{load.warm_up:g}"]
        if case.adq:
            words += ["--sock-priority", ADQ_PRIORITY, "--placement", 1, "--busy-poll", BUSY_POLL_USECS]
        if case.bulk_writer:
            words += ["--bulk-writer", f"{BULK_SIZE}:{BULK_DEPTH}"]
        if case.separate_queues:
            words.append("--separate-write-queues")
        if case.writes and load.disk_is_ours:
            words.append("--force")  # a null disk may return stale bytes that look like a file system
        return [str(word) for word in words]

    def figures(self, output: str) -> Figures:
        totals = json.loads(output)
        if totals["errors"]:
            raise ValueError(f"{totals['errors']} commands failed")
        figures = {key: float(totals[key]) for key in ("iops", "mib_s", "mean_us", *PERCENTILES)}
        figures["ios"] = totals["reads"] + totals["writes"]
        if totals.get("bulk"):
            figures["bulk_mib_s"] = float(totals["bulk"]["mib_s"])
        return figures

    def release(self, machine: Machine) -> None:
        """Its connections end with it."""
