"""apply and revert. Both, and the rollback of apply, bring the machine to a set of values."""

from __future__ import annotations

import copy
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from ..client import Failure
from . import irdma
from .actions import Action
from .changes import Values, additions, goal_of, removals, require_own_qdisc
from .driver import QueueCount
from .recipe import Plan, make_plan
from .request import Request
from .setting import Removable, Setting
from .state import Applied, Original, State
from .system import System, Unavailable
from .tc import RootQdisc, is_offloaded

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Log = Callable[[str], None]


@contextmanager
def _on_ending_signals(handler: Callable[..., None]) -> Iterator[None]:
    former = {number: signal.signal(number, handler) for number in ENDING_SIGNALS}
    try:
        yield
    finally:
        for number, action in former.items():
            signal.signal(number, action)


def _interrupt(number: int, _frame: object) -> None:
    raise KeyboardInterrupt(f"interrupted by {signal.Signals(number).name}")


class Transaction:
    def __init__(self, system: System, state: State, log: Log) -> None:
        self.system, self.state, self.log = system, state, log
        self.changed: set[Setting] = set()
        self._touched: Values = {}  # what this run may have changed, as it was before

    def apply(self, request: Request) -> Plan:
        plan = make_plan(self.system, request)
        require_own_qdisc(plan, self.state)
        self._require_no_irdma(goal_of(plan, self.state))
        earlier = copy.deepcopy((self.state.originals, self.state.applied))
        try:
            with _on_ending_signals(_interrupt):
                return self._apply(plan)
        except BaseException as error:
            self.log("# rolling back")
            if problems := self._restore(self._touched):
                raise Failure(
                    f"{error}\nThe rollback failed too: {'; '.join(problems.values())}\n"
                    f"{self.state.path} keeps the former values for `adq.py revert`"
                ) from None
            self.state.originals, self.state.applied = earlier
            self.state.save()
            if isinstance(error, Failure | KeyboardInterrupt):
                raise Failure(f"{error}\nEverything is rolled back") from None
            raise

    def revert(self, interfaces: set[str]) -> None:
        self._require_no_irdma(self.state.only_for(interfaces))
        problems = self._restore(self.state.only_for(interfaces))
        if problems:  # All is kept: a qdisc that goes at the second try resets the queues again.
            raise Failure(
                f"{'; '.join(problems.values())}\n"
                f"The rest is restored. {self.state.path} is kept, so revert can be run again"
            )
        for setting in list(self.state.originals):
            self.state.release(setting, interfaces)
        for interface in interfaces:
            self.state.applied.pop(interface, None)
        self.state.save()

    def _require_no_irdma(self, goal: Values) -> None:
        """The kernel ignores a refusal to remove the classes, which would then stay in the NIC."""
        for root, wanted in goal.items():
            if isinstance(root, RootQdisc) and (command := irdma.unbind_command(self.system, root.interface)):
                current = root.read(self.system)
                if not root.matches(current, wanted) and (is_offloaded(current) or is_offloaded(wanted)):
                    raise Failure(f"{irdma.problem(root.interface)}. First {irdma.remedy(command)}")

    def _apply(self, plan: Plan) -> Plan:
        name, root = plan.nic.name, RootQdisc(plan.nic.name)
        goal = goal_of(plan, self.state)
        if root in goal and not root.matches(plan.nic.root_qdisc, goal[root]):
            self._record(name, [*plan.reset_by_qdisc(), *(key for key in goal if key.stage > root.stage)])
        removed = removals(self.system, goal)
        for removal in removed:
            self._record(name, [removal])
            self._remove(removal)
        if root in removed:  # The NIC has its other queues back, and the plan must take them in.
            if count := goal.get(QueueCount(name)):
                self._update(name, QueueCount(name), count)
            plan = make_plan(self.system, plan.request)
            goal = goal_of(plan, self.state)
            self._record(name, plan.reset_by_qdisc())

        applied = Applied(plan.request.options)
        unneeded = {setting for setting, value in goal.items() if value is None} - plan.values.keys()
        for setting, value in additions(goal):
            try:
                self._update(name, setting, value)
            except Failure as failure:
                if setting in plan.optional:
                    applied.refused[str(setting)] = str(failure)
                elif setting in plan.values or not isinstance(failure, Unavailable):
                    raise
            else:
                if setting not in plan.values:
                    unneeded.add(setting)

        for setting, original in list(self.state.originals.items()):
            if setting in plan.values:
                original.interfaces.add(name)
            elif setting in unneeded or (name in original.interfaces and len(original.interfaces) > 1):
                self.state.release(setting, {name})
        self.state.applied[name] = applied
        self.state.save()
        return plan

    def _update(self, interface: str, setting: Setting, value: str) -> None:
        if not setting.matches(setting.read(self.system), value):
            self._record(interface, [setting])
            self._set(setting, value)

    def _record(self, interface: str, settings: Iterable[Setting]) -> None:
        """Puts the present values on file, unless older ones are there. It comes before every change."""
        for setting in settings:
            if setting not in self._touched:
                with suppress(Unavailable):
                    self._touched[setting] = value = setting.read(self.system)
                    self.state.originals.setdefault(setting, Original(value, set())).interfaces.add(interface)
        self.state.save()

    def _restore(self, values: Values) -> dict[Setting, str]:
        """Goes on after a failure or a signal, and returns the failures."""
        problems: dict[Setting, str] = {}

        @contextmanager
        def attempt(setting: Setting) -> Iterator[None]:
            try:
                yield
            except Unavailable:  # It went with its class, queue or interface.
                pass
            except Failure as failure:
                problems[setting] = str(failure)

        with _on_ending_signals(lambda *_: None):
            for interface in sorted({key.interface for key in values if isinstance(key, Removable)}):
                own: Values = {
                    key: value
                    for key, value in values.items()
                    if isinstance(key, Removable) and key.interface == interface
                }
                with attempt(RootQdisc(interface)):
                    for removal in removals(self.system, own):
                        with attempt(removal):
                            self._remove(removal)
            for setting, value in additions(values):
                with attempt(setting):
                    if not setting.matches(setting.read(self.system), value):
                        self._set(setting, value)
        return problems

    def _remove(self, setting: Removable) -> None:
        if setting.has_other_users(self.system):
            self.log(f"# {setting} stays, because other filters are on it")
        else:
            self._perform(setting.remove(self.system))
            self.changed.add(setting)

    def _set(self, setting: Setting, value: str) -> None:
        self._perform(setting.change(self.system, setting.read(self.system), value))
        if not setting.matches(result := setting.read(self.system), value):
            raise Failure(f"the change did not hold: {setting.mismatch(result, value)}")
        self.changed.add(setting)

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            self.log(str(action))
            action.perform(self.system)
