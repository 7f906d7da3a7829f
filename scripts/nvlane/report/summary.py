"""Medians, spreads and ratios of runs, and how numbers are written."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from .experiments import EXPERIMENTS, LARGE_READ, LARGE_WRITE
from .results import Results

T = TypeVar("T")

LABELS = {
    "iops": "IOPS",
    "mib_s": "MiB/s",
    "mean_us": "Mean (µs)",
    "p50_us": "P50 (µs)",
    "p99_us": "P99 (µs)",
    "p999_us": "P99.9 (µs)",
    "p9999_us": "P99.99 (µs)",
    "p99999_us": "P99.999 (µs)",
    "ios": "I/Os in a run",
    "cores_used": "Cores used",
    "iops_per_core": "IOPS per core used",
    "bulk_mib_s": "Writer's MiB/s",
}


def distinct(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


@dataclass(frozen=True)
class Spread:
    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def range(self) -> str:
        return f"{number(min(self.values))}–{number(max(self.values))}" if len(self.values) > 1 else ""


class Subject(NamedTuple):
    target: str
    initiator: str


class Point(NamedTuple):
    workload: str
    step: str
    variant: str


class Ratio(NamedTuple):
    label: str
    above: Subject
    below: Subject


class Summary:
    """Of one experiment."""

    def __init__(self, results: Results, name: str) -> None:
        self.experiment = EXPERIMENTS[name]
        self._runs = results.experiments[name].runs
        self.all_subjects = [
            Subject(target, each) for each in results.initiators for target in results.targets
        ]
        self._names_initiator = list(results.initiators) != ["nvme_perf"]
        measured = {Subject(run.target, run.initiator) for run in self._runs}
        self.subjects = [subject for subject in self.all_subjects if subject in measured]
        self.workloads = distinct(run.workload for run in self._runs)
        self.variants = distinct(run.variant for run in self._runs)
        # By length first, which puts numbers in order and words after them.
        self.steps = sorted({run.step for run in self._runs}, key=lambda step: (len(step), step))
        self.points = sorted(
            {Point(run.workload, run.step, run.variant) for run in self._runs},
            key=lambda point: (
                self.workloads.index(point.workload),
                self.steps.index(point.step),
                self.variants.index(point.variant),
            ),
        )

    def label(self, subject: Subject) -> str:
        return f"{subject.target} from {subject.initiator}" if self._names_initiator else subject.target

    def describe(self, point: Point) -> str:
        step = f"{self.experiment.axis.lower()}: {point.step}" if point.step else ""
        return ", ".join(part for part in (point.workload, step, point.variant) if part)

    def loads(self) -> list[str]:
        return distinct(f"{run.workload}: {run.load}" for run in self._runs)

    def headline(self, workload: str) -> list[str]:
        """Large transfers are judged by bandwidth."""
        is_large = workload in (LARGE_READ.label, LARGE_WRITE.label)
        return ["mib_s" if is_large and key == "iops" else key for key in self.experiment.plotted]

    def ratios(self) -> list[Ratio]:
        """The first target against each other one, under the same initiator."""
        first = self.all_subjects[0].target
        return [
            Ratio(f"{first} ÷ {self.label(other)}", Subject(first, other.initiator), other)
            for other in self.all_subjects
            if other.target != first
        ]

    def _by_round(self, subject: Subject, point: Point, key: str) -> dict[int, float]:
        return {
            run.round: run.figures[key]
            for run in self._runs
            if (run.target, run.initiator, run.workload, run.step, run.variant) == (*subject, *point)
            and key in run.figures
        }

    def spread(self, subject: Subject, point: Point, key: str) -> Spread | None:
        values = list(self._by_round(subject, point, key).values())
        return Spread(values) if values else None

    def ratio(self, above: tuple[Subject, Point], below: tuple[Subject, Point], key: str) -> Spread | None:
        """Round by round, which cancels the drift that both runs of a round had in common."""
        tops, bottoms = self._by_round(*above, key), self._by_round(*below, key)
        values = [top / bottoms[index] for index, top in tops.items() if bottoms.get(index)]
        return Spread(values) if values else None
