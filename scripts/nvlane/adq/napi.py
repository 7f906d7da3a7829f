"""How a receive queue defers and suspends its interrupt. Linux 6.13 has these settings for each queue."""

from __future__ import annotations

from dataclasses import dataclass

from .actions import Action, NapiSet
from .netlink import Napi
from .notation import format_pairs, parse_pairs
from .setting import Setting, Stage, Value
from .system import System, Unavailable


def napis_by_queue(system: System, interface: str) -> dict[int, Napi]:
    """Where the driver does not name each queue's NAPI but has one for each, they are taken in order."""
    napis = {napi.id: napi for napi in system.napis(interface)}
    if linked := system.queues_by_napi_id(interface):
        return {queue: napis[napi_id] for napi_id, queue in linked.items() if napi_id in napis}
    queues = sum(name.startswith("rx-") for name in system.names(f"/sys/class/net/{interface}/queues"))
    return dict(enumerate(napis[key] for key in sorted(napis))) if len(napis) == queues else {}


@dataclass(frozen=True)
class InterruptDeferral(Setting):
    """Named by its queue, because a driver may take new NAPI IDs when it rebuilds the queues."""

    interface: str
    queue: int
    stage = Stage.QUEUE

    def __str__(self) -> str:
        return f"the interrupt deferral of {self.interface} queue {self.queue}"

    def _napi(self, system: System) -> Napi:
        napi = napis_by_queue(system, self.interface).get(self.queue)
        if not napi or not napi.settings:
            raise Unavailable(f"the kernel does not show {self}")
        return napi

    def read(self, system: System) -> Value:
        return format_pairs(self._napi(system).settings)

    def change(self, system: System, current: Value, wanted: str) -> list[Action]:
        settings = {name: int(value) for name, value in parse_pairs(wanted).items()}
        return [NapiSet(self._napi(system).id, settings)]
