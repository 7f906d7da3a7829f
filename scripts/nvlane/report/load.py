"""What the load generators have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from .experiments import Case
from .machine import Machine
from .options import Endpoint

Figures = dict[str, float]
PERCENTILES = {"p50_us": 50.0, "p99_us": 99.0, "p999_us": 99.9, "p9999_us": 99.99, "p99999_us": 99.999}


@dataclass(frozen=True)
class Load:
    case: Case
    endpoint: Endpoint
    seconds: float
    warm_up: float
    disk_is_ours: bool
    hostnqn: str | None


class Initiator(Protocol):
    name: str

    def check(self, machine: Machine) -> str:
        """Fails if it cannot run there. Gives a description for the report."""

    def prepare(self, machine: Machine, cpus: list[int], load: Load) -> list[str]:
        """Gives the command that makes the load."""

    def figures(self, output: str) -> Figures:
        """Raises ValueError, LookupError or TypeError if the output is not that of a good run."""

    def release(self, machine: Machine) -> None: ...


def combine(parts: list[Figures]) -> Figures:
    """Of several machines. Percentiles cannot be added up, so the worst stands for all."""
    total = {key: (max if key in PERCENTILES else sum)(part[key] for part in parts) for key in parts[0]}
    total["mean_us"] = sum(part["mean_us"] * part["ios"] for part in parts) / total["ios"]
    return total
