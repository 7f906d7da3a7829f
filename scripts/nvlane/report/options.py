"""The command line of report.py."""

from __future__ import annotations

import argparse
import ipaddress
import math
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from ..adq.notation import parse_cpus
from ..arguments import checked
from ..client import Failure
from .experiments import EXPERIMENTS

PROG = "report.py"
TREE = Path(__file__).resolve().parents[3]
OWN_NAME = "nvlane"
INITIATORS = ("nvme_perf", "kernel")


@dataclass(frozen=True)
class Endpoint:
    address: str
    port: int
    nqn: str
    nsid: int = 1
    transport: str = "tcp"


@dataclass
class Target:
    """Either a program that we start, or the endpoint of one that runs already."""

    name: str
    program: str = ""
    flags: list[str] = field(default_factory=list)
    existing: Endpoint | None = None
    writable: bool = True


@dataclass
class Options:
    output: Path
    plot: Path | None
    no_page: bool
    experiments: list[str]
    short: bool
    rounds: int
    seconds: float | None
    warm_up: float | None
    targets: list[Target]
    disk: str
    transport: str
    initiators: list[str]
    hostnqn: str | None
    bin: str
    target_host: str | None
    initiator_hosts: list[str]
    address: str
    port: int
    target_cpus: list[int] | None
    initiator_cpus: list[int] | None
    ssh: list[str]
    python: str
    adq_script: str | None


def _whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,10}", text) or not low <= int(text) <= high:
            raise ValueError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


def _seconds(low: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = float(text) if re.fullmatch(r"[0-9]*\.?[0-9]+", text) else math.inf
        if not low <= value <= 86400:
            raise ValueError(f"{text!r} is not a number of seconds from {low:g} to 86400")
        return value

    return parse


def _some_of(choices: list[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = [word.strip() for word in text.split(",")]
        for word in chosen:
            if word not in choices:
                raise ValueError(f"{word!r} is not one of {', '.join(choices)}")
        return [choice for choice in choices if choice in chosen]

    return parse


def _named(text: str, default_name: str = "") -> tuple[str, str]:
    name, value = text.split("=", 1) if "=" in text else (default_name, text)
    if not name.strip() or not name.isprintable() or len(name) > 40:
        raise ValueError(f"{text!r} must begin with NAME=, a name of 1 to 40 printable characters")
    return name, value


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ValueError(f"cannot split {text!r} into words: {str(error).lower()}") from None


def _command(text: str) -> list[str]:
    if not (words := _words(text)):
        raise ValueError("the command is empty")
    return words


def _flags(text: str) -> tuple[str, list[str]]:
    name, flags = _named(text)
    return name, _words(flags)


def _peer(text: str) -> Target:
    name, program = _named(text, "peer")
    if not program:
        raise ValueError(f"{text!r} has no path")
    return Target(name, program)


def _address(text: str) -> str:
    address = ipaddress.ip_address(text)
    if address.is_unspecified or address.is_multicast:
        raise ValueError(f"{text!r} is not an address that an initiator can connect to")
    return str(address)


def _nqn(text: str) -> str:
    # A space or a comma would begin another field of nvme_perf's -r, or of the kernel's options.
    if not re.fullmatch(r"[^\s,]+", text) or not text.isprintable() or len(text.encode()) > 223:
        raise ValueError(f"{text!r} is not an NQN of up to 223 bytes without spaces or commas")
    return text


def _existing(text: str) -> Target:
    name, place = _named(text, "existing")
    match = re.fullmatch(r"(?:\[(.+?)\]|([^:/]+)):([^/]+)/(.+?)(?:,ns=(.*))?", place)
    if not match:
        raise ValueError(
            f"{place!r} is not ADDRESS:PORT/NQN, such as 192.0.2.1:4420/nqn.2026-01.com.example:a"
        )
    address, port = _address(match[1] or match[2]), _whole(1, 65535)(match[3])
    nsid = 1 if match[5] is None else _whole(1, 2**32 - 2)(match[5])
    return Target(name, existing=Endpoint(address, port, _nqn(match[4]), nsid), writable=False)


def _host(text: str) -> str:
    if not re.fullmatch(r"[\w\[][\w.@:%/\[\]-]*", text):
        raise ValueError(f"{text!r} is not a host such as name or user@name")
    return text


def _output(text: str) -> Path:
    path = Path(re.sub(r"\.(html|json)$", "", text))
    if text.endswith("/") or path.name in ("", ".."):
        raise ValueError(f"{text!r} is a folder; add a name, as in results/today")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROG,
        description="Runs the published NVMe-oF experiments. It writes a page with plots and a JSON file, and"
        " prints the medians as Markdown. docs/report.md has examples.",
        allow_abbrev=False,
    )
    group = parser.add_argument_group("what to run")

    def add(flag: str, metavar: str, parse: Callable[[str], object], text: str, **more: object) -> None:
        group.add_argument(*flag.split(), metavar=metavar, type=checked(parse), help=text, **more)  # type: ignore[arg-type]

    def add_list(flag: str, metavar: str, parse: Callable[[str], object], text: str, **more: object) -> None:
        add(flag, metavar, parse, f"{text}; repeatable", action="append", default=[], **more)

    names = list(EXPERIMENTS)
    add("-e --experiments", "A,B", _some_of(names), f"of {', '.join(names)} (default: all; adq needs TCP)")
    group.add_argument(
        "--transport",
        type=str.lower,
        choices=("tcp", "rdma"),
        default="tcp",
        help="of all targets (default: tcp)",
    )
    group.add_argument("--short", action="store_true", help="fewer cases, in about 2 minutes")
    add("--rounds", "N", _whole(1, 1000), "runs of each case (default: 5; 3 if --short compares several)")
    add("--seconds", "S", _seconds(0.1), "of one run (default: 10; with --short, 0.5 to 2)")
    add("--warm-up", "S", _seconds(0), "before each run (default: a fifth of it)")
    add(
        "--initiators",
        "A,B",
        _some_of(list(INITIATORS)),
        "nvme_perf (default), kernel (with fio and libaio; needs root), or both",
        default=["nvme_perf"],
    )

    group = parser.add_argument_group("targets")
    add_list("--peer", "[NAME=]PATH", _peer, "another nvmf_tgt to start")
    add_list("--flags", "NAME=FLAGS", _flags, f"more flags for a peer, or for {OWN_NAME}")
    add_list(
        "--existing", "[NAME=]ADDRESS:PORT/NQN[,ns=N]", _existing, "a running target, which is only read"
    )
    add_list("--allow-writes", "NAME", str, "DESTROY the data in that existing target's namespace")
    group.add_argument("--without-nvlane", action="store_true", help="measure only the others")
    group.add_argument(
        "--disk", choices=("null", "malloc"), default="null", help="of a started target (default: null)"
    )
    add("--hostnqn", "NQN", _nqn, "for an existing target that admits only some hosts")

    group = parser.add_argument_group("machines")
    add("--target-host", "HOST", _host, "run the targets there, over ssh")
    add_list("--initiator-host", "HOST", _host, "run the load there, over ssh", dest="initiator_hosts")
    add("--address", "IP", _address, "where started targets listen (default on one machine: 127.0.0.1)")
    add("--port", "N", _whole(1, 65535), "their port (default: a free one)", default=0)
    add("--target-cpus", "LIST", parse_cpus, "such as 1,3,5-7 (default: all, or half of a shared machine)")
    add("--initiator-cpus", "LIST", parse_cpus, "the same for each initiator")
    add("--bin", "DIR", str, "holds nvmf_tgt and nvme_perf on each machine", default=str(TREE / "build/bin"))
    add("--ssh", "COMMAND", _command, "such as 'ssh -F config'", default=["ssh"])
    add("--python", "PATH", str, "on the other machines (default: python3)", default="python3")
    add("--adq-script", "PATH", str, "adq.py on each machine, to switch the NICs with ADQ; needs root")

    group = parser.add_argument_group("output")
    add("-o --output", "STEM", _output, "writes STEM.html and STEM.json (default: report)")
    group.add_argument("--no-page", action="store_true", help="no HTML, and so no need for matplotlib")
    add("--plot", "FILE", Path, "measure nothing; make the page and the table from this JSON")
    return parser


def _targets(args: argparse.Namespace) -> list[Target]:
    own = [] if args.without_nvlane else [Target(OWN_NAME, f"{args.bin}/nvmf_tgt")]
    by_name: dict[str, Target] = {}
    for target in *own, *args.peer, *args.existing:
        if by_name.setdefault(target.name, target) is not target:
            raise Failure(f"two targets are called {target.name!r}; give each its own NAME=")
    if not by_name:
        raise Failure("--without-nvlane leaves no target; add --peer or --existing")
    for name, flags in args.flags:
        if name not in by_name or by_name[name].existing:
            raise Failure(f"--flags: no target called {name!r} is started here")
        by_name[name].flags += flags
    for name in args.allow_writes:
        if name not in by_name or not by_name[name].existing:
            raise Failure(f"--allow-writes: no --existing target is called {name!r}")
        by_name[name].writable = True
    for target in args.existing:
        target.existing = replace(target.existing, transport=args.transport)
    return list(by_name.values())


def _experiments(args: argparse.Namespace) -> list[str]:
    if args.transport == "tcp":
        return list(args.experiments or EXPERIMENTS)
    if "adq" in (args.experiments or []) or args.adq_script:
        raise Failure("ADQ concerns only TCP; with --transport rdma, leave out -e adq and --adq-script")
    return list(args.experiments or (name for name in EXPERIMENTS if name != "adq"))


def parse(argv: list[str]) -> Options:
    args = _parser().parse_args(argv)
    args.targets = _targets(args)
    args.experiments = _experiments(args)
    is_comparison = len(args.targets) * len(args.initiators) > 1
    args.rounds = args.rounds or (3 if args.short and is_comparison else 5)
    args.output = args.output or (
        args.plot.with_name(args.plot.stem) if args.plot and args.plot.name else Path("report")
    )
    if len(set(args.initiator_hosts)) < len(args.initiator_hosts):
        raise Failure("--initiator-host names one machine twice")
    is_spread = any(host != args.target_host for host in args.initiator_hosts or [None])
    args.address = args.address or "127.0.0.1"
    starts_targets = any(target.program for target in args.targets)
    if args.transport == "rdma" and starts_targets and ipaddress.ip_address(args.address).is_loopback:
        raise Failure("with --transport rdma, --address must be that of an RDMA device; see: rdma link")
    if is_spread and starts_targets and ipaddress.ip_address(args.address).is_loopback:
        raise Failure("with several machines, --address must be the target's as the initiators see it")
    return Options(**{each.name: getattr(args, each.name) for each in fields(Options)})
