"""Works out what lies between the machine and a set of values, and in which order. It changes nothing."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from ..client import Failure
from .recipe import Plan
from .setting import Removable, Setting, Stage, Value
from .state import State
from .system import System, Unavailable
from .tc import RootQdisc, is_mqprio

Values = dict[Setting, Value]


def goal_of(plan: Plan, state: State) -> Values:
    """The plan's values, and the former ones of whatever only an earlier plan changed."""
    return state.only_for({plan.nic.name}) | plan.values


def removals(system: System, goal: Values) -> list[Removable]:
    """The qdiscs and filters that are in the way, filters first. They must not outlive their class."""
    found: list[Removable] = []
    for setting in sorted(goal, key=lambda setting: setting.stage):
        if not isinstance(setting, Removable):
            continue
        try:
            current = setting.read(system)
        except Unavailable:
            continue
        loses_class = setting.stage is Stage.FILTER and RootQdisc(setting.interface) in found
        if current is not None and (loses_class or not setting.matches(current, goal[setting])):
            found.append(setting)
    return found[::-1]


def additions(goal: Values) -> list[tuple[Setting, str]]:
    """In order. irqbalance stops before everything else, and starts after it."""
    pairs = [(setting, value) for setting, value in goal.items() if value is not None]
    return sorted(
        pairs, key=lambda pair: (pair[0].stage is Stage.SERVICE and pair[1] == "running", pair[0].stage)
    )


def require_own_qdisc(plan: Plan, state: State) -> None:
    """Somebody else's qdisc may have classes, children and filters that could not be put back."""
    root, current = RootQdisc(plan.nic.name), plan.nic.root_qdisc
    if root not in plan.values or current is None or root.matches(current, plan.values[root]):
        return
    if root not in state.originals or not is_mqprio(current):
        raise Failure(
            f"{root}, `{current}`, is not from adq.py, which could not put it back."
            f" Remove it first: tc qdisc del dev {shlex.quote(plan.nic.name)} root"
        )


def script(system: System, plan: Plan, state: State) -> Iterator[str]:
    """The lines of a shell script that does what apply would do. What holds already is a comment."""
    goal = goal_of(plan, state)
    removed = removals(system, goal)
    for removal in removed:
        yield from map(str, removal.remove(system))
    root = RootQdisc(plan.nic.name)
    resets = root in goal and not root.matches(plan.nic.root_qdisc, goal[root])
    if resets and plan.nic.queues_with_irq:
        yield "# The IRQ numbers below are today's. apply looks them up again after the qdisc has changed."
    for setting, value in additions(goal):
        planned = setting in plan.values
        try:
            current = setting.read(system)
        except Unavailable:
            if not planned:
                continue
            current = None
        if setting in removed or (resets and planned and setting.stage in (Stage.CLASS, Stage.QUEUE)):
            current = None
        try:
            if not setting.matches(current, value):
                yield from map(str, setting.change(system, current, value))
            elif planned:
                yield f"# in place: {setting.change(system, None, value)[0]}"
        except Unavailable:
            yield f"# once the queue exists, set {setting} to {value}"
