"""The mqprio qdisc, the ingress qdisc and the flower filters."""

from __future__ import annotations

import itertools
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_address, ip_interface
from typing import Any

from ..client import Failure
from .actions import Action, Command, Pause
from .notation import format_rate
from .setting import Removable, Stage, Value
from .system import System, Unavailable

SETTLE_SECONDS = 5  # Intel: a filter that follows the qdisc sooner may not be offloaded
FIRST_CLASS_MINOR = 0xFFE0  # older versions of tc show hw_tc N as the class ID :ffeN

Row = dict[str, Any]


def listing(system: System, *argv: str) -> list[Row]:
    """The answer of `tc -j` or `ip -j`."""
    result = system.run(*argv)
    if result.status:
        raise Failure(f"`{shlex.join(argv)}` failed: {result.complaint()}")
    try:
        return list(json.loads(result.output or "[]"))
    except ValueError:
        raise Failure(f"`{shlex.join(argv)}` did not answer in JSON. Install a newer iproute2") from None


def _show(system: System, what: str, interface: str, *where: str) -> list[Row]:
    if not system.exists(f"/sys/class/net/{interface}"):
        raise Unavailable(f"there is no interface {interface}")
    return listing(system, "tc", "-j", what, "show", "dev", interface, *where)


def is_offloaded(qdisc: Value) -> bool:
    return "mode channel" in (qdisc or "")


def is_mqprio(value: Value) -> bool:
    return (value or "").startswith("mqprio ")


def mqprio(
    priorities: Sequence[int],
    queues: Sequence[range],
    hardware: bool,
    min_rates: Sequence[int] = (),
    max_rates: Sequence[int] = (),
) -> str:
    """The qdisc in tc's words, spelled in one way only, so that two can be compared."""
    last = max((index for index, traffic_class in enumerate(priorities) if traffic_class), default=0)
    words = ["mqprio", "num_tc", str(len(queues)), "map", *map(str, priorities[: last + 1])]
    words += ["queues", *(f"{len(span)}@{span.start}" for span in queues)]
    words += ["hw", "1", "mode", "channel"] if hardware else ["hw", "0"]
    if any(min_rates) or any(max_rates):
        words += ["shaper", "bw_rlimit"]
    for name, rates in ("min_rate", min_rates), ("max_rate", max_rates):
        if any(rates):
            words += [name, *map(format_rate, rates)]
    return " ".join(words)


@dataclass(frozen=True)
class RootQdisc(Removable):
    """None stands for the kernel's default."""

    stage = Stage.QDISC

    def __str__(self) -> str:
        return f"the root qdisc of {self.interface}"

    def read(self, system: System) -> Value:
        root = next((row for row in _show(system, "qdisc", self.interface) if row.get("root")), None)
        if not root or root["handle"] == "0:":
            return None
        if root["kind"] != "mqprio":
            return str(root["kind"])
        options = root["options"]
        return mqprio(
            options["map"],
            [range(first, last + 1) for first, last in options["queues"]],
            options.get("mode") == "channel",
            [8 * rate for rate in options.get("min_rate", ())],
            [8 * rate for rate in options.get("max_rate", ())],
        )

    def matches(self, current: Value, wanted: Value) -> bool:
        return current == wanted if wanted else not is_mqprio(current)

    def mismatch(self, current: Value, wanted: Value) -> str:
        if not wanted:
            return f"{self.interface} still has traffic classes"
        if not current:
            return f"{self.interface} has no traffic classes"
        return f"{self} is `{current}`, not `{wanted}`"

    def change(self, system: System, current: Value, wanted: str) -> list[Action]:
        add = Command("tc", "qdisc", "add", "dev", self.interface, "root", *wanted.split())
        return [add, Pause(SETTLE_SECONDS)] if "mode channel" in wanted else [add]

    def remove(self, system: System) -> list[Action]:
        return [Command("tc", "qdisc", "del", "dev", self.interface, "root")]


@dataclass(frozen=True)
class IngressQdisc(Removable):
    """What the filters hang on. A clsact qdisc that is there already serves as well."""

    stage = Stage.HOOK

    def __str__(self) -> str:
        return f"the ingress qdisc of {self.interface}"

    def read(self, system: System) -> Value:
        kinds = (row["kind"] for row in _show(system, "qdisc", self.interface))
        return next((kind for kind in kinds if kind in ("ingress", "clsact")), None)

    def matches(self, current: Value, wanted: Value) -> bool:
        return current is not None if wanted else current != "ingress"

    def mismatch(self, current: Value, wanted: Value) -> str:
        return f"{self.interface} has no ingress qdisc"

    def change(self, system: System, current: Value, wanted: str) -> list[Action]:
        return [Command("tc", "qdisc", "add", "dev", self.interface, wanted)]

    def remove(self, system: System) -> list[Action]:
        return [Command("tc", "qdisc", "del", "dev", self.interface, "ingress")]

    def has_other_users(self, system: System) -> bool:
        return bool(_show(system, "filter", self.interface, "ingress"))


@dataclass(frozen=True)
class Filter(Removable):
    """Picks out the packets that go to (end "dst") or come from (end "src") the target's address and port."""

    end: str
    address: str
    port: int
    stage = Stage.FILTER

    def __str__(self) -> str:
        return f"the filter for port {self.port} of {self.address}"

    @property
    def _protocol(self) -> str:
        return "ipv6" if ":" in self.address else "ip"

    def _rows(self, system: System) -> list[Row]:
        return _show(system, "filter", self.interface, "ingress")

    def _is_this(self, row: Row) -> bool:
        keys = dict(row.get("options", {}).get("keys", {}))
        keys.pop("eth_type", None)
        address = keys.pop(f"{self.end}_ip", None)
        return (
            row.get("kind") == "flower"
            and not row.get("chain")
            and keys == {"ip_proto": "tcp", f"{self.end}_port": self.port}
            and address is not None
            and ip_interface(address) == ip_interface(self.address)
            and _traffic_class(row["options"]) is not None
        )

    def read(self, system: System) -> Value:
        for row in filter(self._is_this, self._rows(system)):
            options = row["options"]
            words = [flag for flag in ("skip_sw", "skip_hw") if options.get(flag)]
            if options.get("not_in_hw") and not options.get("skip_hw"):
                words.append("not_in_hw")
            return " ".join([*words, "hw_tc", str(_traffic_class(options))])
        return None

    def mismatch(self, current: Value, wanted: Value) -> str:
        if current is None:
            return f"port {self.port} has no filter for {self.address} on {self.interface}"
        return super().mismatch(current, wanted)

    def change(self, system: System, current: Value, wanted: str) -> list[Action]:
        # A priority holds one kind of filter for one protocol. IPv4 takes odd ones and IPv6 even ones.
        ours = ("flower", self._protocol)
        taken = {row["pref"] for row in self._rows(system) if (row["kind"], row["protocol"]) != ours}
        priority = next(n for n in itertools.count(1 if self._protocol == "ip" else 2, 2) if n not in taken)
        prefix = f"{self.address}/{ip_address(self.address).max_prefixlen}"
        match = (f"{self.end}_ip", prefix, "ip_proto", "tcp", f"{self.end}_port", str(self.port))
        return [self._command("add", priority, "flower", *match, *wanted.replace("not_in_hw", "").split())]

    def remove(self, system: System) -> list[Action]:
        return [
            self._command("del", row["pref"], "handle", str(row["options"]["handle"]), "flower")
            for row in filter(self._is_this, self._rows(system))
        ]

    def _command(self, verb: str, priority: int, *words: str) -> Command:
        place = ("dev", self.interface, "ingress", "protocol", self._protocol, "prio", str(priority))
        return Command("tc", "filter", verb, *place, *words)


def _traffic_class(options: Row) -> int | None:
    if "hw_tc" in options:
        return int(options["hw_tc"])
    _, colon, minor = options.get("classid", "").partition(":")
    number = int(minor or "0", 16) - FIRST_CLASS_MINOR
    return number if colon and 0 <= number < 16 else None
