"""What a running nvmf_tgt says about itself."""

from __future__ import annotations

from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any, NamedTuple

from ..client import Failure
from .notation import format_cpus, parse_cpus
from .system import System

AUTOMATIC_PLACEMENT = 4


class Endpoint(NamedTuple):
    address: str
    port: int


@dataclass(frozen=True)
class Reactor:
    core: int
    cpus: str
    polling: str
    connections: int
    busy_connections: int
    napi_ids: tuple[int, ...]
    suspending: tuple[int, ...]  # the NAPI IDs whose interrupts it suspends


@dataclass(frozen=True)
class Target:
    listeners: tuple[Endpoint, ...]
    sock_priority: int | None  # None without a TCP transport
    implementation: str
    placement_mode: int
    reactors: tuple[Reactor, ...]
    idle_cores: tuple[int, ...]


def plain_address(text: str) -> str:
    """In its shortest spelling, with no brackets and no zone."""
    return str(ip_address(text.removeprefix("[").removesuffix("]").partition("%")[0]))


def query(system: System, socket: str) -> Target:
    placement = system.rpc(socket, "sock_get_placement")
    transports = system.rpc(socket, "nvmf_get_transports")
    subsystems = system.rpc(socket, "nvmf_get_subsystems")
    try:
        listeners = {
            Endpoint(plain_address(row["traddr"]), int(row["trsvcid"]))
            for subsystem in subsystems
            for row in filter(_is_tcp, subsystem["listen_addresses"])
        }
        return Target(
            listeners=tuple(sorted(listeners)),
            sock_priority=next((row["sock_priority"] for row in filter(_is_tcp, transports)), None),
            implementation=placement["impl_name"],
            placement_mode=placement["placement_mode"],
            reactors=tuple(map(_reactor, placement["reactors"])),
            idle_cores=tuple(placement["idle_reactors"]),
        )
    except (LookupError, TypeError, ValueError) as error:
        raise Failure(f"cannot make sense of the answers from {socket}: {error!r}") from None


def _is_tcp(row: dict[str, Any]) -> bool:
    return str(row["trtype"]).upper() == "TCP"


def _reactor(row: dict[str, Any]) -> Reactor:
    return Reactor(
        core=row["core"],
        cpus=format_cpus(parse_cpus(row["cpus"])),
        polling=row["polling"],
        connections=row["connections"],
        busy_connections=row["busy_connections"],
        suspending=tuple(row.get("suspending_queues", ())),
        napi_ids=tuple(queue["napi_id"] for queue in row["queues"] if queue["napi_id"]),
    )
