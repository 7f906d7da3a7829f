"""Settles what is wanted: the options, with the gaps filled from the running target and the routes."""

from __future__ import annotations

from dataclasses import dataclass, fields
from ipaddress import ip_address

from ..client import DEFAULT_SOCKET, Failure
from .nic import online_cpus
from .notation import format_cpus, format_rate, parse_cpus
from .system import System
from .target import Endpoint, Target, plain_address, query
from .tc import listing

DEFAULT_PORT = 4420
DEFAULT_PRIORITY = 1
PRIORITY_MAX = 15


@dataclass(frozen=True)
class Options:
    """As given on the command line."""

    side: str = "target"
    socket: str | None = None
    interface: str | None = None
    address: list[str] | None = None
    port: list[int] | None = None
    cores: list[int] | None = None
    priority: int | None = None
    classes: str = "auto"
    default_queues: int = 2
    min_rate: int = 0
    max_rate: int = 0
    busy_read: int | None = None
    napi_defer_hard_irqs: int | None = None
    gro_flush_timeout: int | None = None
    irq_suspend_timeout: int | None = None
    baseline: bool = False

    @property
    def asks_for_deferral(self) -> bool:
        return bool(self.napi_defer_hard_irqs or self.gro_flush_timeout or self.irq_suspend_timeout)

    def words(self) -> list[str]:
        """Back in the command line's form."""
        words = []
        for key in fields(self):
            flag, value = "--" + key.name.replace("_", "-"), getattr(self, key.name)
            if value == key.default:
                continue
            if value is True:
                words.append(flag)
            elif key.name == "cores":
                words += [flag, format_cpus(value)]
            elif key.name.endswith("_rate"):
                words += [flag, format_rate(value)]
            else:
                for each in value if isinstance(value, list) else [value]:
                    words += [flag, str(each)]
        return words


@dataclass(frozen=True)
class Request:
    options: Options
    interface: str
    endpoints: tuple[Endpoint, ...]
    cores: tuple[str, ...]  # each polling thread's CPUs; a reactor may have several, or share one
    priority: int
    target: Target | None
    notes: tuple[str, ...]

    @property
    def is_host(self) -> bool:
        return self.options.side == "host"


def resolve(system: System, options: Options) -> Request:
    _refuse_contradictions(options)
    if options.interface and options.interface not in system.names("/sys/class/net"):
        known = ", ".join(system.names("/sys/class/net"))
        raise Failure(f"there is no interface {options.interface}. There are: {known}")
    notes: list[str] = []
    target = _running_target(system, options, notes)
    if options.side == "host":
        interface, endpoints = _host_side(system, options)
    else:
        interface, endpoints = _target_side(system, options, target, notes)
    in_use = target.sock_priority if target else None
    priority = options.priority or (in_use if in_use and in_use <= PRIORITY_MAX else DEFAULT_PRIORITY)
    cores = _cores(system, options, target)
    return Request(options, interface, tuple(endpoints), cores, priority, target, tuple(notes))


def _refuse_contradictions(options: Options) -> None:
    if options.side == "host" and options.socket:
        raise Failure("-s is for the target's side. On a host, give --address and --cores")
    if options.baseline and (options.min_rate or options.max_rate or options.classes not in ("auto", "none")):
        raise Failure("--baseline has no traffic classes, so it takes no --classes and no rates")
    if options.baseline and options.asks_for_deferral:
        raise Failure("--baseline polls no queue, so it neither defers nor suspends interrupts")
    if options.max_rate and options.min_rate > options.max_rate:
        raise Failure("--min-rate is above --max-rate")


def _running_target(system: System, options: Options, notes: list[str]) -> Target | None:
    if options.socket:
        return query(system, options.socket)
    if options.side == "host" or not system.exists(DEFAULT_SOCKET):
        return None
    try:
        return query(system, DEFAULT_SOCKET)
    except Failure as failure:
        notes.append(f"going on without the target: {failure}")
        return None


def _cores(system: System, options: Options, target: Target | None) -> tuple[str, ...]:
    if options.cores:
        cores = tuple(map(str, options.cores))
    elif target:
        cores = tuple(reactor.cpus for reactor in target.reactors)
    elif options.baseline:
        return ()
    elif options.side == "host":
        raise Failure("give --cores, the CPUs that will do the I/O")
    else:
        raise Failure("give --cores, or -s with the socket of a running target")
    online = online_cpus(system)
    if missing := {cpu for cpus in cores for cpu in parse_cpus(cpus)} - set(online):
        raise Failure(f"CPU {format_cpus(missing)} is not online. These are: {format_cpus(online)}")
    return cores


def _given_endpoints(addresses: list[str], options: Options) -> list[Endpoint]:
    return sorted(
        {Endpoint(address, port) for address in addresses for port in options.port or [DEFAULT_PORT]}
    )


def _only(interfaces: set[str], what: str) -> str:
    if len(interfaces) > 1:
        raise Failure(f"{what} {' and '.join(sorted(interfaces))}. Choose one with --interface")
    (interface,) = interfaces
    if interface == "lo":
        raise Failure(f"{what} loopback, which has no NIC queues")
    return interface


def _host_side(system: System, options: Options) -> tuple[str, list[Endpoint]]:
    addresses = options.address or []
    if not addresses and not (options.baseline and options.interface):
        raise Failure("give --address, the target's address")
    if any(ip_address(address).is_unspecified for address in addresses):
        raise Failure("on a host, --address must be the target's own address and not a wildcard")
    interface = options.interface or _only(
        {row["dev"] for address in addresses for row in listing(system, "ip", "-j", "route", "get", address)},
        "the target is reached through",
    )
    return interface, _given_endpoints(addresses, options)


def _local_addresses(system: System) -> dict[str, list[str]]:
    return {
        row["ifname"]: [
            plain_address(entry["local"]) for entry in row.get("addr_info", ()) if "local" in entry
        ]
        for row in listing(system, "ip", "-j", "address", "show")
    }


def _covers(listening: str, local: str) -> bool:
    wanted, own = ip_address(listening), ip_address(local)
    if wanted.is_unspecified:
        return wanted.version == own.version and not own.is_link_local and not own.is_loopback
    return wanted == own or (wanted.is_loopback and own.is_loopback)


def _target_side(
    system: System, options: Options, target: Target | None, notes: list[str]
) -> tuple[str, list[Endpoint]]:
    wanted = _listeners(options, target)
    found: dict[str, set[Endpoint]] = {}
    for name, addresses in _local_addresses(system).items():
        for address, port in wanted:
            for local in addresses:
                if _covers(address, local):
                    found.setdefault(name, set()).add(Endpoint(local, port))
    if options.baseline and options.interface:
        return options.interface, sorted(found.get(options.interface, ()))
    if not found or (options.interface and options.interface not in found):
        owner = f"{options.interface} does not have" if options.interface else "no interface has"
        addresses = sorted({endpoint.address for endpoint in wanted})
        if all(ip_address(address).is_unspecified for address in addresses):
            raise Failure(f"{owner} an address to filter on. Add one with `ip address add`")
        raise Failure(f"{owner} the address {' or '.join(addresses)}. On a host, use --side host")
    interface = options.interface or _only(set(found) - {"lo"} or {"lo"}, "the target's addresses are on")
    for address in options.address or ():
        if not any(_covers(address, endpoint.address) for endpoint in found[interface]):
            raise Failure(f"{interface} does not have the address {address}")
    if others := sorted(set(found) - {interface, "lo"}):
        notes.append(f"the target is also reached through {', '.join(others)}: each needs its own run")
    return interface, sorted(found[interface])


def _listeners(options: Options, target: Target | None) -> list[Endpoint]:
    """The target's listeners as far as the options allow them, or failing that what the options say."""
    listeners = [
        row for row in (target.listeners if target else ()) if row.port in (options.port or [row.port])
    ]
    if options.address:
        endpoints = []
        for address in options.address:
            ports = [] if options.port else [row.port for row in listeners if _covers(row.address, address)]
            endpoints += [Endpoint(address, port) for port in ports] or _given_endpoints([address], options)
        return endpoints
    if listeners:
        unserved = set(options.port or ()) - {row.port for row in listeners}
        return listeners + [Endpoint(row.address, port) for row in listeners for port in unserved]
    if options.interface:
        return _given_endpoints(["0.0.0.0", "::"], options)
    if target:
        raise Failure("the target has no such TCP listener yet. Add one, or give --interface or --address")
    raise Failure("give --interface or --address, or -s with the socket of a running target")
