"""The command line of adq.py."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from pathlib import Path

from ..arguments import checked
from ..client import DEFAULT_SOCKET, Failure
from .changes import require_own_qdisc, script
from .check import mismatches, obstacles
from .notation import parse_cpus, parse_rate
from .recipe import DEFER_HARD_IRQS, GRO_FLUSH_TIMEOUT, ICE_QUEUES_MAX, IRQ_SUSPEND_TIMEOUT, Plan, make_plan
from .request import DEFAULT_PORT, PRIORITY_MAX, Options, resolve
from .state import DEFAULT_PATH, State, locked
from .system import System
from .target import plain_address
from .transaction import Transaction

PROG = "adq.py"
MISMATCH, FAILED = 1, 2
COMMANDS = {
    "plan": "print the commands, and change nothing",
    "apply": "make the changes, record what they replace, and roll back if one fails",
    "check": "name each mismatch with its fix; with no options, those of the last apply",
    "revert": "restore what apply replaced",
}


def _number(low: int, high: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,10}", text) or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {low} to {high}")
        return int(text)

    return convert


def _interface(text: str) -> str:
    if not re.fullmatch(r"[^\s/:-][^\s/:]{0,14}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of an interface")
    return text


def _add_recipe_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--side", choices=("target", "host"), help="which end this machine is (default: target)")
    add(
        "-s", "--socket", type=os.path.abspath, help=f"a running target's (default: {DEFAULT_SOCKET}, if any)"
    )
    add("-a", "--address", action="append", type=checked(plain_address), help="the target's; repeatable")
    add("-p", "--port", action="append", type=_number(1, 65535), help=f"repeatable (default: {DEFAULT_PORT})")
    add("-c", "--cores", type=checked(parse_cpus), help="the CPUs that poll, such as 1,3,5-7 or 0xea")
    add(
        "--priority",
        type=_number(1, PRIORITY_MAX),
        help="the class's SO_PRIORITY (default: the target's, or 1)",
    )
    add(
        "--classes",
        choices=("auto", "hardware", "software", "none"),
        help="where mqprio and the filters work (default: auto, which is hardware on ice and none elsewhere)",
    )
    add(
        "--default-queues",
        type=_number(1, ICE_QUEUES_MAX),
        metavar="N",
        help="for other traffic (default: 2)",
    )
    add("--min-rate", type=checked(parse_rate), metavar="RATE", help="what the class may always send")
    add("--max-rate", type=checked(parse_rate), metavar="RATE", help="the most it may send, such as 40Gbit")
    add(
        "--busy-read",
        type=_number(0, 10**6),
        metavar="USECS",
        help="net.core.busy_read (default: 1 if needed)",
    )
    add("--baseline", action="store_true", help='the published "ADQ off" settings')


def _add_deferral_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--napi-defer-hard-irqs",
        type=_number(1, 10_000),
        metavar="N",
        help=f"empty polls before a queue's interrupt is turned on again (default: {DEFER_HARD_IRQS})",
    )
    parser.add_argument(
        "--gro-flush-timeout",
        type=_number(1, 10**7),
        metavar="NS",
        help=f"the time between those polls (default: {GRO_FLUSH_TIMEOUT})",
    )
    parser.add_argument(
        "--irq-suspend-timeout",
        type=_number(0, 10**9),
        metavar="NS",
        help="how long a busy reactor may leave its queue alone; 0 leaves the interrupts as they are"
        f" (default: {IRQ_SUSPEND_TIMEOUT} on the target, 0 on a host)",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROG,
        description="Gives NVMe/TCP its own NIC queues (ADQ), on the target or on a host.",
        epilog=f"Exit status: 0, {MISMATCH} if check finds a mismatch, {FAILED} on an error.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in COMMANDS.items():
        command = commands.add_parser(
            name, help=text, description=text, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        default = "all that were set up" if name == "revert" else "the one with the address"
        command.add_argument("-i", "--interface", type=_interface, help=f"the NIC (default: {default})")
        if name != "revert":
            _add_recipe_options(command)
            _add_deferral_options(command)
        command.add_argument(
            "--state", type=Path, default=Path(DEFAULT_PATH), metavar="FILE", help="(default: %(default)s)"
        )
    return parser


def _say(line: str) -> None:
    """A lost terminal or pipe must not stop a change, or its rollback, halfway."""
    try:
        print(line, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _comment(text: str) -> None:
    _say("# " + " ".join(text.split()))


def _heading(plan: Plan) -> str:
    request = plan.request
    if request.options.baseline:
        return f"baseline (ADQ off) for the {request.options.side} on {plan.nic}"
    endpoints = ", ".join(f"{address} port {port}" for address, port in request.endpoints)
    cores = " ".join(request.cores)
    return f"ADQ for the {request.options.side} on {plan.nic}: {endpoints}; CPUs {cores}; classes: {plan.classes}"


def _left_out(plan: Plan, state: State) -> list[str]:
    """Each is a name, a colon and the reason."""
    refused = state.applied[plan.nic.name].refused if plan.nic.name in state.applied else {}
    return [*plan.left_out, *(f"{name}: {answer}" for name, answer in refused.items())]


def _remarks(plan: Plan, state: State) -> Iterator[str]:
    yield from (f"left out: {text}" for text in _left_out(plan, state))
    yield from (f"note: {text}" for text in plan.notes)


def _plan(system: System, options: Options, path: Path) -> int:
    state = State(system, path)
    plan = make_plan(system, resolve(system, options))
    require_own_qdisc(plan, state)
    for text in _heading(plan), *_remarks(plan, state):
        _comment(text)
    for problem, fix in obstacles(system, plan):
        _comment(f"{problem}. First {fix}")
    for line in script(system, plan, state):
        _say(line)
    return 0


def _apply(system: System, options: Options, path: Path) -> int:
    request = resolve(system, options)
    with locked(system, path) as state:
        transaction = Transaction(system, state, _say)
        plan = transaction.apply(request)
    for text in _remarks(plan, state):
        _comment(text)
    _comment(f"{_heading(plan)}; settings changed: {len(transaction.changed)}")
    if request.target:
        _comment(f"`{PROG} check` shows whether the target makes use of it")
    return 0


def _options_to_check(options: Options, state: State) -> list[Options]:
    """-i and -s alone do not make a new plan: they pick among the applied ones."""
    if replace(options, interface=None, socket=None) != Options():
        return [options]

    def socket_for(applied: Options) -> str | None:
        return None if applied.side == "host" else options.socket or applied.socket

    recorded = [
        replace(row.options, interface=name, socket=socket_for(row.options))
        for name, row in state.applied.items()
        if options.interface in (None, name)
    ]
    return recorded or [options]


def _check(system: System, options: Options, path: Path) -> int:
    state = State(system, path)
    count = 0
    gaps: list[str] = []
    for each in _options_to_check(options, state):
        plan = make_plan(system, resolve(system, each))
        for text in _heading(plan), *_remarks(plan, state):
            _comment(text)
        gaps += [text.partition(": ")[0] for text in _left_out(plan, state)]
        if not plan.request.target and not plan.request.is_host:
            gaps.append("the check of a running target")
            _comment("note: no running target was checked; -s names its socket")
        for problem, fix in mismatches(system, plan, state):
            _say(f"{problem}\n    fix: {fix}")
            count += 1
    if gaps:
        _comment(f"mismatches: {count}; left out: {'; '.join(dict.fromkeys(gaps))}")
    else:
        _comment(f"mismatches: {count}" if count else "everything matches")
    return MISMATCH if count else 0


def _revert(system: System, options: Options, path: Path) -> int:
    with locked(system, path) as state:
        interfaces = set(state.applied).union(*(row.interfaces for row in state.originals.values()))
        if options.interface:
            interfaces &= {options.interface}
        if not interfaces:
            _comment(f"nothing to revert: {path} records no changes for {options.interface or 'this boot'}")
            return 0
        transaction = Transaction(system, state, _say)
        transaction.revert(interfaces)
    _comment(f"{', '.join(sorted(interfaces))}: settings restored: {len(transaction.changed)}")
    return 0


def main(argv: list[str], system: System | None = None) -> int:
    args = _parser().parse_args(argv)
    system = system or System()
    options = Options(**{key.name: getattr(args, key.name) for key in fields(Options) if key.name in args})
    command = {"plan": _plan, "apply": _apply, "check": _check, "revert": _revert}[args.command]
    try:
        if args.command in ("apply", "revert") and not system.is_root():
            raise Failure(f"{args.command} needs root. `{PROG} plan` shows the commands without it")
        return command(system, options, args.state)
    except Failure as failure:
        print(f"{PROG}: {failure}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return 130
