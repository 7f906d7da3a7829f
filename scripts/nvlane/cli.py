"""rpc.py's command line."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
from typing import Any

from . import config
from .client import DEFAULT_SOCKET, Client, DryRunClient, Failure
from .methods import Row, comma_list, load_methods, parse_params, with_dashes

PROG = "rpc.py"
OWN_COMMANDS = {
    "ls": "Print the configuration as a tree",
    "save_config": "Print the whole configuration, for -c or load_config",
    "load_config": "Make the calls of a saved configuration",
    "apply_config": "Make the target match a saved configuration",
    "save_subsystem_config": "Print one section of the configuration",
    "load_subsystem_config": "Make the calls of one saved section",
    "bdev_nvme_get_log_page": "Print any log page of a controller",
    "bdev_nvme_format": "Erase a namespace that is not in use, and give it another format",
    "import_nvmet": "Take over a kernel target, from what nvmetcli has saved",
}


def global_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROG,
        add_help=False,
        description="Configures a running nvmf_tgt. With no method, reads one call a line from standard input.",
    )
    parser.add_argument(
        "-h", "--help", action="store_true", help="show this; METHOD --help shows a method's flags"
    )
    parser.add_argument(
        "-s", "--server-addr", default=DEFAULT_SOCKET, metavar="SOCKET", help="default %(default)s"
    )
    parser.add_argument(
        "-t",
        "--timeout",
        type=float,
        help="seconds to wait for an answer; default 60, or 3600 for a whole file",
    )
    parser.add_argument(
        "-r", "--conn-retries", type=int, default=0, help="further tries to connect, 0.2 s apart"
    )
    parser.add_argument(
        "-v", dest="verbose", action="store_const", const="INFO", help="show requests and responses"
    )
    parser.add_argument("--verbose", choices=["DEBUG", "INFO", "ERROR"], help="the same, unless ERROR")
    parser.add_argument("--dry-run", action="store_true", help="print the request, and send nothing")
    parser.add_argument(
        "--server", action="store_true", help="read calls from standard input; end each with **STATUS=N"
    )
    parser.add_argument("-b", "--batch-mode", action="store_true", help="no effect: calls go one by one")
    parser.add_argument("-p", "--port", help="no effect: the daemon has only a Unix socket")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="METHOD ...")
    return parser


def print_help() -> None:
    global_parser().print_help()
    print("\nmethods:")
    for name, method in load_methods().items():
        print(f"  {name:32}  {'No effect: ' * ('status' in method)}{method['help']}")
    for name, text in OWN_COMMANDS.items():
        print(f"  {name:32}  {text}")


def print_result(method: Row, result: Any) -> None:
    if result is True or result is None:
        return
    if method.get("gives_names"):
        print(*result if isinstance(result, list) else [result])
    else:
        print(json.dumps(result, indent=2))


def run_own_command(client: Client, name: str, words: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"{PROG} {name}", description=OWN_COMMANDS[name])
    if name == "import_nvmet":
        from .nvmet.command import run  # only this command pays for loading it

        run(client, parser, words)
        return
    if name.startswith("bdev_nvme"):
        from .maintenance import COMMANDS

        COMMANDS[name](client, parser, words)
        return
    if name == "apply_config":
        parser.add_argument("file", metavar="FILE", help="as save_config writes it; - for standard input")
        parser.add_argument("--prune", action="store_true", help="also remove the objects that it lacks")
        parser.add_argument("--dry-run", action="store_true", help="print the plan, and change nothing")
        args = parser.parse_args(words)
        config.apply(client, args.file, args.prune, args.dry_run)
        return
    whole = "subsystem" not in name
    if name.startswith("load"):
        parser.add_argument("-j", "--json-conf", default="-", metavar="FILE", help="default: standard input")
        parser.add_argument(
            "-i", "--include-aliases", action="store_true", help="old method names always work"
        )
        config.load(client, parser.parse_args(words).json_conf, is_section=not whole)
        return
    parser.add_argument("-i", "--indent", type=int, default=2, help="spaces a level; below 0 for one line")
    if whole:
        parser.add_argument(
            "-s", "--subsystems", type=comma_list, help="only these sections, and those they need"
        )
    else:
        parser.add_argument("-n", "--name", required=True, help="the section")
    args = parser.parse_args(words)
    saved = config.save(client, args.subsystems) if whole else config.save_section(client, args.name)
    print(json.dumps(saved, indent=args.indent if args.indent >= 0 else None))


def added_methods(client: Client) -> dict[str, Any]:
    """A program that embeds the library may have methods of its own."""
    if isinstance(client, DryRunClient):
        return {}
    try:
        return {method["name"]: method for method in client.call("rpc_get_schema")}
    except Failure:
        return {}


def run_call(client: Client, words: list[str]) -> None:
    name, *rest = words
    if name == "ls":
        from . import tree  # slow to load, and needed only here

        tree.run(client, rest, argparse.ArgumentParser(prog=f"{PROG} ls", description=OWN_COMMANDS[name]))
        return
    if name in OWN_COMMANDS:
        run_own_command(client, name, [with_dashes(word) for word in rest])
        return
    methods = load_methods()
    method = methods.get(name) or next((row for row in methods.values() if row.get("old_name") == name), None)
    if not method:
        methods |= added_methods(client)
        method = methods.get(name)
    if not method:
        import difflib  # slow to load, and needed only here

        close = difflib.get_close_matches(name, [*methods, *OWN_COMMANDS], n=1)
        raise Failure(
            f"there is no method '{name}'; " + (f"did you mean {close[0]}?" if close else "--help lists them")
        )
    print_result(method, client.call(method["name"], parse_params(method, rest, PROG)))


def report(client: Client, line: list[str] | str) -> int:
    try:
        run_call(client, shlex.split(line, comments=True) if isinstance(line, str) else line)
    except (Failure, ValueError) as failure:
        print(f"{PROG}: {failure}", file=sys.stderr)
        return 1
    except SystemExit as usage:
        return int(usage.code or 0)
    return 0


def run_script(client: Client, as_server: bool) -> int:
    for line in sys.stdin:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        status = report(client, line)
        if as_server:
            print(f"**STATUS={min(status, 1)}", flush=True)
        elif status:
            return status
    return 0


def main(argv: list[str]) -> int:
    args = global_parser().parse_args(["--dry-run" if word == "--dry_run" else word for word in argv])
    if args.help or not (args.words or args.server or not sys.stdin.isatty()):
        print_help()
        return 0 if args.help else 2
    if args.batch_mode or args.port:
        print(f"{PROG}: -b and -p have no effect", file=sys.stderr)
    kind = DryRunClient if args.dry_run else Client
    client = kind(args.server_addr, args.timeout, args.conn_retries, args.verbose in ("INFO", "DEBUG"))
    try:
        return report(client, args.words) if args.words else run_script(client, args.server)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the final flush fails too
        return 1
    except KeyboardInterrupt:
        return 130
