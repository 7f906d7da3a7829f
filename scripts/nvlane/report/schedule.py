"""Which runs are made, in what order and for how long."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from .experiments import EXPERIMENTS, Case, Scale
from .options import Options, Target

FULL_RUN_SECONDS = 10.0
SHORT_TOTAL_SECONDS = 120
SHORT_RUN_SECONDS = (0.5, 2.0)
WARM_UP_SHARE = 0.2
START_SECONDS = 0.7  # what a run typically costs besides its load
OWN_CORES = "its own"


@dataclass(frozen=True)
class Turn:
    experiment: str
    round: int
    case: Case
    target: Target
    initiator: str


def _case_for(target: Target, case: Case, last_step: str | None) -> Case | None:
    if case.writes and not target.writable:
        return None
    if target.existing and last_step:
        return replace(case, step=OWN_CORES) if case.step == last_step else None
    return case


def turns(options: Options, scale: Scale) -> Iterator[Turn]:
    """The runs that are compared follow each other, and take turns to go first, so drift favours none."""
    pairs = [(target, initiator) for initiator in options.initiators for target in options.targets]
    for name in options.experiments:
        experiment = EXPERIMENTS[name]
        cases = list(experiment.cases(scale))
        last_step = cases[-1].step if experiment.varies_target_cores else None
        for index in range(options.rounds):
            first = index % len(pairs)
            for case in cases[::-1] if index % 2 else cases:
                for target, initiator in pairs[first:] + pairs[:first]:
                    if fitted := _case_for(target, case, last_step):
                        yield Turn(name, index + 1, fitted, target, initiator)


def timing(options: Options, runs: int) -> tuple[float, float]:
    """The seconds of a run, and of its warm-up."""
    seconds = options.seconds or FULL_RUN_SECONDS
    if options.short and not options.seconds:
        least, most = SHORT_RUN_SECONDS
        fitting = (SHORT_TOTAL_SECONDS / runs - START_SECONDS) / (1 + WARM_UP_SHARE)
        seconds = round(min(max(fitting, least), most), 1)
    return seconds, round(seconds * WARM_UP_SHARE, 3) if options.warm_up is None else options.warm_up
