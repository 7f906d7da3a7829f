"""How many cores a target keeps busy during a run."""

from __future__ import annotations

import time

from .machine import Machine

GLANCE_SECONDS = 0.2


def cores_busy_now(machines: list[Machine]) -> dict[Machine, float]:
    before = {machine: machine.call("cpu_seconds", pids=[]) for machine in machines}
    time.sleep(GLANCE_SECONDS)
    busy = {}
    for machine, first in before.items():
        second = machine.call("cpu_seconds", pids=[])
        busy[machine] = (second["machine"] - first["machine"]) / (second["clock"] - first["clock"])
    return busy


class CpuMeter:
    """Counts the target's process or, without one, its whole machine less the load generators on it."""

    def __init__(self, machine: Machine, target_pid: int | None, load_pids: list[int]) -> None:
        self._machine, self._target_pid, self._load_pids = machine, target_pid, load_pids
        self._samples: list[tuple[float, float]] = []

    def sample(self) -> None:
        pids = [self._target_pid] if self._target_pid else self._load_pids
        used = self._machine.call("cpu_seconds", pids=pids)
        busy = used["processes"] if self._target_pid else used["machine"] - used["processes"]
        self._samples.append((used["clock"], busy))

    def cores_used(self, seconds: float) -> float | None:
        return busy_cores(self._samples, seconds)


def busy_cores(samples: list[tuple[float, float]], seconds: float) -> float | None:
    """Over the middle of the last `seconds`, since connecting, warming up and leaving are not load."""
    if not samples:
        return None
    end = samples[-1][0]
    middle = [sample for sample in samples if 0.1 * seconds <= end - sample[0] <= 0.9 * seconds]
    if len(middle) < 2:
        middle = samples[-2:]
    (began, busy_before), (ended, busy_after) = middle[0], middle[-1]
    return (busy_after - busy_before) / (ended - began) if busy_after > busy_before else None
