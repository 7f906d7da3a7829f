"""The command line of import_nvmet."""

from __future__ import annotations

import argparse
import json
import os
import sys
from typing import Any

from .. import config
from ..arguments import checked
from ..client import Client, DryRunClient, Failure, RpcError
from . import live
from .plan import Plan
from .saved import printable

BLOCK_SIZES = [str(1 << shift) for shift in range(9, 18)]


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f'duplicate key "{key}"; keep one of the two')
        result[key] = value
    return result


def _parse_json(name: str, data: bytes) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise Failure(f"{name}:{error.lineno}: not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise Failure(f"{name}: {error}") from None


def _block_size(text: str) -> tuple[str, int]:
    path, _, size = text.rpartition("=")
    if not path or size not in BLOCK_SIZES:
        raise ValueError(f"{text!r} is not a path and a power of 2 from 512 on, such as /dev/sdb=4096")
    return os.path.abspath(path), int(size)


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    parser.allow_abbrev = False
    add = parser.add_argument
    add("file", metavar="FILE", help="from nvmetcli save, often /etc/nvmet/config.json; - for standard input")
    add("--dry-run", action="store_true", help="change nothing, and print the calls as a configuration file")
    add("--accept-losses", action="store_true", help="go on without what is listed as lost")
    add("--accept-weaker-security", action="store_true", help="go on without authentication and TLS")
    add("--skip-port", action="append", type=int, default=[], metavar="ID", help="leave it out; repeatable")
    add(
        "--block-size",
        action="append",
        type=checked(_block_size),
        default=[],
        metavar="PATH=BYTES",
        help="the block size that hosts know this disk by, if it is not the usual one; repeatable",
    )
    return parser.parse_args(words)


def _read(args: argparse.Namespace) -> Plan:
    saved = _parse_json(*config.read(args.file))
    sections = saved.get("subsystems") if isinstance(saved, dict) else None
    if not isinstance(sections, list):
        raise Failure(f'{args.file} must be an object with an array "subsystems", as nvmetcli save writes it')
    if any(isinstance(section, dict) and "config" in section for section in sections):
        raise Failure(f"{args.file} is from save_config, not from nvmetcli; it goes with load_config")
    return Plan(saved, dict(args.block_size), args.skip_port)


def _fit(plan: Plan, client: Client, dry_run: bool) -> live.Calls:
    (plan.findings.notes if dry_run else plan.findings.errors).extend(
        f"the kernel target still serves {nqn}; run nvmetcli clear before the import"
        for nqn in plan.in_kernel
    )
    if not isinstance(client, DryRunClient):
        try:
            return live.fit(plan, client)
        except Failure as failure:
            if isinstance(failure, RpcError) or client.sock:
                raise
            if not dry_run:
                plan.findings.errors.append(str(failure))
                return []
    plan.findings.notes.append("no target was reached, so conflicts with one were not looked for")
    return plan.calls(set(), set())


def _judge(plan: Plan, args: argparse.Namespace) -> None:
    found = plan.findings
    kinds = {"note": found.notes, "lost": found.losses, "weaker": found.weakenings, "error": found.errors}
    for kind, lines in kinds.items():
        for line in dict.fromkeys(lines):
            print(f"{kind}: {printable(line)}", file=sys.stderr)
    steps = ["correct the errors"] * bool(found.errors)
    if found.losses and not args.accept_losses:
        steps.append("pass --accept-losses")
    if found.weakenings and not args.accept_weaker_security:
        steps.append("pass --accept-weaker-security")
    if steps:
        raise Failure(f"nothing was changed; to go on, {' and '.join(steps)}")


def _print_configuration(calls: live.Calls) -> None:
    lines = ",\n".join(json.dumps({"method": method, "params": params}) for method, params in calls)
    print(f'{{"subsystems": [{{"subsystem": "nvmf", "config": [\n{lines}\n]}}]}}')


def _import(client: Client, args: argparse.Namespace) -> None:
    dry_run = args.dry_run or isinstance(client, DryRunClient)
    plan = _read(args)
    calls = _fit(plan, client, dry_run)
    _judge(plan, args)
    if dry_run:
        _print_configuration(calls)
        return
    live.Change(client).apply(calls)
    for nqn, subsystem in plan.subsystems.items():
        counts = {"namespace": len(subsystem.namespaces), "listener": len(subsystem.listeners)}
        print(f"{printable(nqn)}:", ", ".join(f"{n} {what}{'s' * (n != 1)}" for what, n in counts.items()))


def run(client: Client, parser: argparse.ArgumentParser, words: list[str]) -> None:
    try:
        _import(client, _parse(parser, words))
    except Failure as failure:
        raise Failure(printable(str(failure))) from None
