"""The machines of a test, with their CPUs and the path between them."""

from __future__ import annotations

import ipaddress
import re
from contextlib import ExitStack

from ..adq.notation import format_cpus
from ..client import Failure
from .cores import physical_cores, share
from .inventory import CPU_FOLDER, take_inventory
from .machine import Machine
from .options import Options


def _siblings(machine: Machine) -> dict[int, str]:
    texts = machine.read(f"{CPU_FOLDER}/cpu[0-9]*/topology/thread_siblings_list")
    return {int(re.findall(r"[0-9]+", path)[0]): text for path, text in texts.items()}


def source_address(machine: Machine, address: str) -> str:
    return str(machine.call("source_address", f"find a route to {address}", address=address))


def has_address(machine: Machine, address: str) -> bool:
    if ipaddress.ip_address(address).is_loopback:
        return True
    try:
        return source_address(machine, address) == address
    except Failure:
        return False


class Testbed:
    def __init__(self, options: Options, stack: ExitStack) -> None:
        """`stack` closes the initiators first, so that they can still say goodbye to the target."""

        def reach(role: str, host: str | None) -> Machine:
            machine = Machine(role, host, options.ssh, options.python)
            stack.callback(machine.close)
            machine.send_agent()
            return machine

        self.target = reach("Target", options.target_host)
        hosts: list[str | None] = [*options.initiator_hosts] or [None]
        self.initiators = [
            reach(f"Initiator {number}" if len(hosts) > 1 else "Initiator", host)
            for number, host in enumerate(hosts, start=1)
        ]
        self.machines = [self.target, *self.initiators]
        for machine in self.machines:  # only now, so that they start up side by side
            machine.greet()
        self.cpus: dict[Machine, list[int]] = {}
        self._take_chosen_cpus([self.target], options.target_cpus, "--target-cpus")
        self._take_chosen_cpus(self.initiators, options.initiator_cpus, "--initiator-cpus")
        for machine in self.machines:
            if machine not in self.cpus:
                self._share_cpus_of(machine)

    def _take_chosen_cpus(self, machines: list[Machine], chosen: list[int] | None, flag: str) -> None:
        for machine in machines if chosen else []:
            if absent := set(chosen or []) - set(machine.cpus):
                raise Failure(
                    f"{flag}: {machine.name} has no CPU {format_cpus(absent)} to use,"
                    f" only {format_cpus(machine.cpus)}"
                )
            self.cpus[machine] = list(chosen or [])

    def _share_cpus_of(self, machine: Machine) -> None:
        """Two host names can be one machine, as with containers."""
        together = [each for each in self.machines if each.boot_id == machine.boot_id]
        waiting = [each for each in together if each not in self.cpus and each.cpus == machine.cpus]
        taken = {cpu for each in together for cpu in self.cpus.get(each, [])}
        free = [cpu for cpu in machine.cpus if cpu not in taken] or machine.cpus
        parts = share(physical_cores(free, _siblings(machine)), len(waiting))
        self.cpus.update(zip(waiting, parts, strict=True))

    @property
    def target_cores(self) -> int:
        return len(self.cpus[self.target])

    @property
    def initiator_cores(self) -> int:
        return min(len(self.cpus[machine]) for machine in self.initiators)

    def is_loopback(self, address: str) -> bool:
        return any(has_address(machine, address) for machine in self.initiators)

    def keep_awake(self) -> None:
        """An agent that hears nothing for long takes us for dead."""
        for machine in self.machines:
            machine.call("exists", path="/")

    def inventory(self, address: str) -> dict[str, dict[str, str]]:
        return {
            machine.role: take_inventory(machine, self.cpus[machine], source_address(machine, address))
            for machine in self.machines
        }

    def notes(self) -> list[str]:
        notes = []
        if any(machine.boot_id == self.target.boot_id for machine in self.initiators):
            notes.append(
                "The target and the load ran on one machine, so they shared its caches and memory, and"
                " either can be the limit."
            )
        for index, first in enumerate(self.machines):
            for second in self.machines[index + 1 :]:
                common = set(self.cpus[first]) & set(self.cpus[second])
                if common and first.boot_id == second.boot_id:
                    notes.append(
                        f"{first.role} and {second.role.lower()} took turns on CPU {format_cpus(common)}."
                    )
        return notes
