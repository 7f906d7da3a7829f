"""Settings in /proc and /sys, and the irqbalance service."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .actions import SYSCTLS, Action, Command, Write
from .notation import format_cpus, format_mask, parse_cpus, parse_mask
from .setting import Setting, Stage, Value
from .system import System, Unavailable


def _read(system: System, path: str) -> str:
    text = system.read(path)
    if not text:
        raise Unavailable(f"cannot read {path}")
    return " ".join(text.split())


@dataclass(frozen=True)
class KernelFile(Setting):
    path: str
    stage = Stage.SYSTEM

    @classmethod
    def sysctl(cls, name: str) -> KernelFile:
        return cls(SYSCTLS + name.replace(".", "/"))

    def __str__(self) -> str:
        is_sysctl = self.path.startswith(SYSCTLS)
        return self.path.removeprefix(SYSCTLS).replace("/", ".") if is_sysctl else self.path

    def read(self, system: System) -> Value:
        return _read(system, self.path)

    def change(self, system: System, current: Value, wanted: str) -> list[Action]:
        return [Write(self.path, wanted)]


@dataclass(frozen=True)
class Service(Setting):
    name: str
    stage = Stage.SERVICE

    def __str__(self) -> str:
        return self.name

    def read(self, system: System) -> Value:
        if not system.exists("/run/systemd/system"):
            raise Unavailable("there is no systemd to ask")
        return "stopped" if system.run("systemctl", "is-active", self.name).status else "running"

    def change(self, system: System, current: Value, wanted: str) -> list[Action]:
        return [Command("systemctl", "start" if wanted == "running" else "stop", self.name)]


@dataclass(frozen=True)
class Xps(Setting):
    """The receive queues (xps_rxqs) or CPUs (xps_cpus) whose traffic leaves through a transmit queue."""

    interface: str
    queue: int
    name: str
    stage = Stage.QUEUE

    def __str__(self) -> str:
        return f"{self.name} of {self.interface} queue {self.queue}"

    @property
    def path(self) -> str:
        return f"/sys/class/net/{self.interface}/queues/tx-{self.queue}/{self.name}"

    def read(self, system: System) -> Value:
        return format_mask(parse_mask(_read(system, self.path)))

    def change(self, system: System, current: Value, wanted: str) -> list[Action]:
        return [Write(self.path, wanted)]


@dataclass(frozen=True)
class IrqAffinity(Setting):
    """Named by its queue, because a driver may take new IRQ numbers when it rebuilds the queues."""

    interface: str
    queue: int
    stage = Stage.QUEUE

    def __str__(self) -> str:
        return f"the IRQ affinity of {self.interface} queue {self.queue}"

    def _path(self, system: System) -> str:
        irq = receive_irqs(system, self.interface).get(self.queue)
        if irq is None:
            raise Unavailable(f"{self.interface} queue {self.queue} has no IRQ")
        return f"/proc/irq/{irq}/smp_affinity_list"

    def read(self, system: System) -> Value:
        return format_cpus(parse_cpus(_read(system, self._path(system))))

    def change(self, system: System, current: Value, wanted: str) -> list[Action]:
        return [Write(self._path(system), wanted)]


def receive_irqs(system: System, interface: str) -> dict[int, int]:
    """Each receive queue's IRQ, going by names like ice-eth0-TxRx-3, mlx5_comp3@pci:… and virtio0-input.3."""
    device = f"/sys/class/net/{interface}/device"
    vectors = system.names(f"{device}/msi_irqs") or system.names(f"{device}/../msi_irqs")  # virtio's
    own_name = re.escape(interface)
    pattern = re.compile(
        rf"(?:(?:txrx|rx|rxtx|input|comp|fp)[-._]?|{own_name}-)(\d+)(?:@.*)?$", re.IGNORECASE
    )
    of_device, of_interface = {}, {}
    for line in (system.read("/proc/interrupts") or "").splitlines():
        irq, _, rest = line.strip().partition(":")
        if irq in vectors and (match := pattern.search(name := rest.rpartition(" ")[2])):
            of_device[int(match[1])] = int(irq)
            if re.search(rf"(?:^|-){own_name}-", name):
                of_interface[int(match[1])] = int(irq)
    return of_interface or of_device  # A device may have queues of its own, or a second port.
