"""Finds out what a NIC and its driver can do, by asking them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from .driver import Coalescing, ethtool_fields
from .files import receive_irqs
from .notation import format_cpus, parse_cpus
from .system import System
from .tc import RootQdisc

ONLINE_CPUS = "/sys/devices/system/cpu/online"


class Family(Enum):
    IN_TREE = "the in-tree ice driver"
    INTEL_OLD = "Intel's ice driver, 1.7 or older"
    INTEL_NEW = "Intel's ice driver, 1.8 or newer"
    OTHER = "not an ice driver"


@dataclass(frozen=True)
class Nic:
    name: str
    driver: str
    family: Family
    bus: str
    rx_queues: int
    tx_queues: int
    megabits: int  # 0 if the link's speed is unknown
    local_cpus: str
    changeable_features: frozenset[str]
    private_flags: frozenset[str]
    coalescing: tuple[str, ...]
    coalesces_per_queue: bool
    queues_with_irq: frozenset[int]
    root_qdisc: str | None

    @property
    def queues(self) -> int:
        return min(self.rx_queues, self.tx_queues)

    def __str__(self) -> str:
        return f"{self.name} ({self.driver if self.family is Family.OTHER else self.family.value})"


def online_cpus(system: System) -> list[int]:
    return parse_cpus(system.read(ONLINE_CPUS) or "0")


def _family(driver: str, flags: frozenset[str]) -> Family:
    """Version numbers would not do: distributions and the in-tree driver have their own."""
    if driver != "ice":
        return Family.OTHER
    if "channel-inline-flow-director" in flags:
        return Family.INTEL_OLD
    return Family.INTEL_NEW if any(flag.startswith("channel-") for flag in flags) else Family.IN_TREE


def probe(system: System, name: str) -> Nic:
    folder = f"/sys/class/net/{name}"
    about = ethtool_fields(system, "-i", name)
    driver = about.get("driver", "an unknown driver")
    flags = frozenset(
        flag for flag, value in ethtool_fields(system, "--show-priv-flags", name).items() if value
    )
    features = ethtool_fields(system, "-k", name)
    queues = system.names(f"{folder}/queues")
    speed = system.read(f"{folder}/speed") or ""
    online = online_cpus(system)
    local = system.read(f"{folder}/device/local_cpulist")
    return Nic(
        name=name,
        driver=driver,
        family=_family(driver, flags),
        bus=about.get("bus-info", ""),
        rx_queues=sum(queue.startswith("rx-") for queue in queues),
        tx_queues=sum(queue.startswith("tx-") for queue in queues),
        megabits=int(speed) if speed.isdecimal() else 0,
        local_cpus=format_cpus(set(parse_cpus(local) if local else ()) & set(online) or online),
        changeable_features=frozenset(key for key, value in features.items() if "[fixed]" not in value),
        private_flags=flags,
        coalescing=tuple(Coalescing(name, None).supported(system)),
        coalesces_per_queue=bool(Coalescing(name, 0).supported(system)),
        queues_with_irq=frozenset(receive_irqs(system, name)),
        root_qdisc=RootQdisc(name).read(system),
    )
