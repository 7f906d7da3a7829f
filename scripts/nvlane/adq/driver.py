"""Settings of the NIC's driver, through ethtool and devlink."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from .actions import Action, Command
from .notation import format_pairs, parse_pairs
from .setting import Setting, Stage, Value
from .system import System, Unavailable
from .tc import RootQdisc, is_mqprio


def ethtool_fields(system: System, *arguments: str) -> dict[str, str]:
    """The "name: value" lines of an answer, the last of each name. Empty if the driver has no answer."""
    result = system.run("ethtool", *arguments)
    lines = [] if result.status else result.output.splitlines()
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


@dataclass(frozen=True)
class Feature(Setting):
    interface: str
    name: str
    stage = Stage.DRIVER

    def __str__(self) -> str:
        return f"{self.name} of {self.interface}"

    def read(self, system: System) -> Value:
        if value := ethtool_fields(system, "-k", self.interface).get(self.name):
            return value.split()[0]
        raise Unavailable(f"{self.interface} has no feature {self.name}")

    def change(self, system: System, current: Value, wanted: str) -> list[Action]:
        return [Command("ethtool", "-K", self.interface, self.name, wanted)]


@dataclass(frozen=True)
class PrivateFlag(Setting):
    interface: str
    name: str
    stage = Stage.DRIVER

    def __str__(self) -> str:
        return f"{self.name} of {self.interface}"

    def read(self, system: System) -> Value:
        if value := ethtool_fields(system, "--show-priv-flags", self.interface).get(self.name):
            return value
        raise Unavailable(f"{self.interface} has no private flag {self.name}")

    def change(self, system: System, current: Value, wanted: str) -> list[Action]:
        return [Command("ethtool", "--set-priv-flags", self.interface, self.name, wanted)]


@dataclass(frozen=True)
class ClassParameter(Setting):
    """A boolean devlink parameter. The driver has it only while the traffic class exists."""

    device: str
    name: str
    stage = Stage.CLASS

    def __str__(self) -> str:
        return f"{self.name} of {self.device}"

    def read(self, system: System) -> Value:
        result = system.run("devlink", "-j", "dev", "param", "show", self.device, "name", self.name)
        try:
            (parameter,) = json.loads(result.output)["param"][self.device]
            (value,) = (entry["value"] for entry in parameter["values"] if entry["cmode"] == "runtime")
        except (ValueError, LookupError, TypeError):
            raise Unavailable(f"devlink does not show {self}: {result.complaint()}") from None
        return str(value).lower()

    def change(self, system: System, current: Value, wanted: str) -> list[Action]:
        words = ("name", self.name, "value", wanted, "cmode", "runtime")
        return [Command("devlink", "dev", "param", "set", self.device, *words)]


@dataclass(frozen=True)
class QueueCount(Setting):
    """Never planned, only restored: when the classes go, ice falls back to its default count."""

    interface: str
    stage = Stage.CLASS

    def __str__(self) -> str:
        return f"the queue count of {self.interface}"

    def read(self, system: System) -> Value:
        count = ethtool_fields(system, "-l", self.interface).get("Combined", "")
        if not count.isdecimal() or is_mqprio(RootQdisc(self.interface).read(system)):
            raise Unavailable(f"{self} cannot be set")
        return count

    def change(self, system: System, current: Value, wanted: str) -> list[Action]:
        return [Command("ethtool", "-L", self.interface, "combined", wanted)]


@dataclass(frozen=True)
class Coalescing(Setting):
    """Of one queue or, with None, the whole NIC. The value is in ethtool's words: "rx-usecs 0 …"."""

    interface: str
    queue: int | None
    stage = Stage.QUEUE

    def __str__(self) -> str:
        return f"the coalescing of {self.interface}" + ("" if self.queue is None else f" queue {self.queue}")

    def _arguments(self, whole: str, per_queue: str) -> list[str]:
        if self.queue is None:
            return [whole, self.interface]
        return ["--per-queue", self.interface, "queue_mask", hex(1 << self.queue), per_queue]

    def read(self, system: System) -> Value:
        fields = ethtool_fields(system, *self._arguments("-c", "--show-coalesce"))
        pairs = {}
        if match := re.fullmatch(r"(\S+)\s+TX: (\S+)", fields.get("Adaptive RX", "")):
            pairs = {"adaptive-rx": match[1], "adaptive-tx": match[2]}
        pairs |= {name: fields.get(name, "n/a") for name in ("rx-usecs", "tx-usecs")}
        if text := format_pairs({name: value for name, value in pairs.items() if value != "n/a"}):
            return text
        raise Unavailable(f"the driver does not show {self}")

    def supported(self, system: System) -> list[str]:
        try:
            return list(parse_pairs(self.read(system)))
        except Unavailable:
            return []

    def matches(self, current: Value, wanted: Value) -> bool:
        return parse_pairs(wanted).items() <= parse_pairs(current).items()

    def change(self, system: System, current: Value, wanted: str) -> list[Action]:
        # ice refuses a new time together with adaptive mode, so that mode is switched on afterwards.
        final = parse_pairs(wanted)
        fixed = {name: "off" if name.startswith("adaptive") else value for name, value in final.items()}
        rounds = [fixed] if fixed != final and not fixed.items() <= parse_pairs(current).items() else []
        arguments = self._arguments("-C", "--coalesce")
        return [Command("ethtool", *arguments, *format_pairs(pairs).split()) for pairs in (*rounds, final)]
