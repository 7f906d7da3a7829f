"""Switches the NICs between the published baseline and ADQ, through adq.py."""

from __future__ import annotations

from ..adq.notation import format_cpus
from ..client import Failure
from .machine import Machine
from .options import Endpoint

# Not adq.py's usual file, so that our revert undoes only our own changes.
STATE = "/run/nvlane/report-adq.json"


class Nics:
    def __init__(self, script: str) -> None:
        self.script = script
        self._changed: set[Machine] = set()

    def check(self, machine: Machine) -> None:
        machine.require_program(self.script, "--adq-script takes the path of adq.py on every machine")

    def apply(self, machine: Machine, side: str, cpus: list[int], endpoint: Endpoint, adq: bool) -> None:
        machine.call("set_undo", argv=self._command("revert"))
        self._changed.add(machine)
        place = ["--side", side, "-a", endpoint.address, "-p", str(endpoint.port), "-c", format_cpus(cpus)]
        self._run(machine, "apply", *place, *([] if adq else ["--baseline"]))

    def revert(self) -> None:
        while self._changed:
            machine = self._changed.pop()
            self._run(machine, "revert")
            machine.call("set_undo", argv=[])

    def _command(self, *words: str) -> list[str]:
        return [self.script, *words, "--state", STATE]

    def _run(self, machine: Machine, *words: str) -> None:
        outcome = machine.run(self._command(*words))
        if outcome.status:
            raise Failure(f"{machine.name}: adq.py {words[0]} {outcome}")
