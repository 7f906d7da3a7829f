"""The six experiments: their cases for a given number of cores, and what is shown of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

KIB = 1024
TARGET_CORES = (1, 2, 4, 6, 8, 10)
INITIATOR_CORES = (1, 2, 4, 6, 8)
ADQ_CORES = (1, 2, 3, 4, 5, 6, 7, 8)
CONNECTIONS = (1, 4, 8, 12, 16)
LOAD_CORES_MAX = 32
SMALL_READERS = 16
BULK_SIZE, BULK_DEPTH = 1024 * KIB, 32


@dataclass(frozen=True)
class Workload:
    label: str
    pattern: str  # as both nvme_perf and fio name it
    size: int
    read_percent: int


READ = Workload("4 KiB random read", "randread", 4 * KIB, 100)
WRITE = Workload("4 KiB random write", "randwrite", 4 * KIB, 0)
MIX = Workload("4 KiB 70/30 mix", "randrw", 4 * KIB, 70)
LARGE_READ = Workload("128 KiB sequential read", "read", 128 * KIB, 100)
LARGE_WRITE = Workload("128 KiB sequential write", "write", 128 * KIB, 0)


@dataclass(frozen=True)
class Case:
    workload: Workload
    step: str  # its place on the experiment's axis
    target_cores: int
    initiator_cores: int  # on each machine
    connections_per_core: int
    depth: int  # of each connection
    variant: str = ""
    on_every_initiator: bool = False
    adq: bool = False
    bulk_writer: bool = False
    separate_queues: bool = False

    @property
    def writes(self) -> bool:
        return self.bulk_writer or self.workload.read_percent < 100


@dataclass(frozen=True)
class Scale:
    target_cores: int
    initiator_cores: int
    initiators: int
    short: bool

    def steps(self, wanted: tuple[int, ...], cores: int) -> list[int]:
        most = min(cores, wanted[-1])
        return sorted({1, most} if self.short else {most, *(step for step in wanted if step < most)})

    @property
    def most_target_cores(self) -> int:
        return min(self.target_cores, TARGET_CORES[-1])

    def spread(self, connections: int) -> tuple[int, int]:
        """As many cores as divide the connections evenly, and the connections of each."""
        cores = max(count for count in range(1, self.initiator_cores + 1) if connections % count == 0)
        return cores, connections // cores


def _target_cores(scale: Scale) -> Iterator[Case]:
    cores = min(scale.initiator_cores, LOAD_CORES_MAX)
    connections = math.ceil(4 * scale.most_target_cores / (cores * scale.initiators))
    for workload in READ, WRITE, MIX, LARGE_READ, LARGE_WRITE:
        depth = 32 if workload.size == READ.size else 8
        for step in scale.steps(TARGET_CORES, scale.target_cores):
            yield Case(workload, str(step), step, cores, connections, depth, on_every_initiator=True)


def _initiator_cores(scale: Scale) -> Iterator[Case]:
    for workload in [READ] if scale.short else [READ, WRITE, MIX]:
        for step in scale.steps(INITIATOR_CORES, scale.initiator_cores):
            yield Case(workload, str(step), scale.most_target_cores, step, 1, 64, on_every_initiator=True)


def _latency(scale: Scale) -> Iterator[Case]:
    for workload in [READ] if scale.short else [READ, WRITE, MIX]:
        yield Case(workload, "", 1, 1, 1, 1)


def _connections(scale: Scale) -> Iterator[Case]:
    for workload in [READ] if scale.short else [READ, WRITE, MIX]:
        for step in CONNECTIONS[::4] if scale.short else CONNECTIONS:
            yield Case(workload, str(step), scale.most_target_cores, *scale.spread(step), 32)


def _adq(scale: Scale) -> Iterator[Case]:
    for step in scale.steps(ADQ_CORES, scale.target_cores):
        for variant, adq in ("ADQ off", False), ("ADQ on", True):
            yield Case(READ, str(step), step, *scale.spread(3 * step), 32, variant, adq=adq)


def _bulk_writer(scale: Scale) -> Iterator[Case]:
    cores = min(scale.target_cores, 2)  # one for each queue, when they are separate
    for variant, separate in ("shared queues", False), ("separate queues", True):
        yield Case(READ, "", cores, 1, 1, SMALL_READERS, variant, bulk_writer=True, separate_queues=separate)


@dataclass(frozen=True)
class Experiment:
    title: str
    method: str
    reference: str
    cases: Callable[[Scale], Iterator[Case]]
    plotted: tuple[str, ...]
    tabled: tuple[str, ...]
    axis: str = ""
    published_steps: tuple[int, ...] = ()  # if the axis counts cores

    @property
    def varies_target_cores(self) -> bool:
        return self.axis == "Target cores"

    def shortfall(self, cases: list[Case]) -> str | None:
        if not self.published_steps:
            return None
        most, wanted = max(int(case.step) for case in cases), self.published_steps[-1]
        if most == 1:
            return (
                f"Not scaled: there was only one of the {wanted} {self.axis.lower()} that the experiment calls"
                " for. This is a single point, and says nothing about scaling."
            )
        return f"Scaled only to {most} of {wanted} {self.axis.lower()}." if most < wanted else None


RDMA_REPORT = "Intel's SPDK 24.01 report, over RDMA at 100 Gb/s on a Xeon 6348"
USUAL_COLUMNS = ("iops", "mib_s", "mean_us", "p99_us", "p9999_us")
LATENCIES = ("mean_us", "p50_us", "p99_us", "p999_us", "p9999_us", "p99999_us")

EXPERIMENTS = {
    "target-cores": Experiment(
        "Target core scaling",
        "The load stays the same while the target gets more cores.",
        f"{RDMA_REPORT}: 1.59M reads/s on one core, and 10.8M on 8.",
        _target_cores,
        ("iops",),
        USUAL_COLUMNS,
        "Target cores",
        TARGET_CORES,
    ),
    "initiator-cores": Experiment(
        "Initiator core scaling",
        "The target stays the same. Each initiator core has one connection, at depth 64.",
        f"{RDMA_REPORT}: 1.66M reads/s from one initiator core.",
        _initiator_cores,
        ("iops",),
        USUAL_COLUMNS,
        "Initiator cores",
        INITIATOR_CORES,
    ),
    "latency": Experiment(
        "Latency at depth 1",
        "One command at a time, on one connection. P99.999 means little with under 100,000 I/Os in a run.",
        f"{RDMA_REPORT}: a mean of 4.7 µs with SPDK, and 12.0 µs with the kernel.",
        _latency,
        ("mean_us", "p99_us"),
        (*LATENCIES, "ios"),
    ),
    "connections": Experiment(
        "Connections per subsystem",
        "More connections to one subsystem, each at depth 32. IOPS are divided by the CPU that the target used.",
        f"{RDMA_REPORT}: up to 7.9 times the kernel target's IOPS per core.",
        _connections,
        ("iops_per_core", "iops"),
        ("iops_per_core", "cores_used", "iops", "mean_us", "p9999_us"),
        "Connections",
    ),
    "adq": Experiment(
        "ADQ on and off",
        "Three connections for each target core, at depth 32. On means socket priority 1, placement by NIC queue"
        " and busy polling.",
        "Intel's ADQ test of 2020, with an E810 at 100 Gb/s and a Xeon 8280: at 5 cores, ADQ gave 36% more IOPS,"
        " a 30% lower mean latency and a 22% lower P99.99.",
        _adq,
        ("iops", "mean_us", "p9999_us"),
        USUAL_COLUMNS,
        "Target cores",
        ADQ_CORES,
    ),
    "bulk-writer": Experiment(
        "Small readers beside a bulk writer",
        "16 readers with one 4 KiB read each in flight, and a writer of 1 MiB at depth 32, all on one core. IOPS"
        " and latency are the readers'.",
        "An NVM Express talk on Linux's host: separate queues took reads from 80K to 171K IOPS, and their P99.99"
        " from 14.2 ms to 1.8 ms.",
        _bulk_writer,
        ("iops", "p9999_us", "bulk_mib_s"),
        ("iops", "mean_us", "p99_us", "p9999_us", "bulk_mib_s"),
    ),
}
