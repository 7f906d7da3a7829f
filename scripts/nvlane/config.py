"""save_config and load_config. Both work on the client's side, through ordinary methods."""

from __future__ import annotations

import json
import re
import sys
from typing import Any

from .client import Client, Failure, Params, RpcError

FILE_MAX = 64 << 20
LISTENER = "nvmf_subsystem_add_listener"
ANA_STATE = "nvmf_subsystem_listener_set_ana_state"
START = "framework_start_init"
STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
METHOD_KEY = re.compile(r'"method"\s*:')
CURLY_QUOTE = re.compile("[\u2018-\u201f]")


class Call(dict[str, Any]):
    """An object with a "method", and where its file has that."""

    place = ""


def save(client: Client, only: list[str] | None) -> Params:
    sections = client.call("framework_get_subsystems") or []
    needs = {section["subsystem"]: section["depends_on"] for section in sections}
    wanted = list(only or needs)
    for name in wanted:
        if name not in needs:
            raise Failure(f"there is no section '{name}'; there are {', '.join(needs)}")
        wanted.extend(need for need in needs[name] if need not in wanted)
    return {"subsystems": [save_section(client, name) for name in needs if name in wanted]}


def save_section(client: Client, name: str) -> Params:
    return {"subsystem": name, "config": client.call("framework_get_config", {"name": name})}


def without_duplicates(pairs: list[tuple[str, Any]]) -> Params:
    result: Params = Call() if any(key == "method" for key, _ in pairs) else {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f'duplicate key "{key}"; keep one of the two')
        result[key] = value
    return result


def blank_comment(match: re.Match[str]) -> str:
    return match[0] if match[0].startswith('"') else re.sub(r"[^\n]", " ", match[0])


def explain(error: json.JSONDecodeError) -> str:
    """The line, and the cause."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not before and not rest:
        return "1: there is no JSON in it: it is empty"
    if before.endswith(",") and rest.startswith(("}", "]")):
        line = before.count("\n") + 1
        return f"{line}: a comma before '{rest[0]}'; remove it"
    if curly := CURLY_QUOTE.search(error.doc.split("\n")[error.lineno - 1]):
        return f'{error.lineno}: curly quotes ({curly[0]}) are not JSON; replace them with straight ones (")'
    place = f"column {error.colno}" if rest else "the end of the file"
    return f"{error.lineno}: {error.msg.removesuffix(' at')} at {place}"


def parse(data: bytes, name: str) -> Any:
    if len(data) > FILE_MAX:
        raise Failure(f"{name}: too large: a configuration may have {FILE_MAX >> 20} MiB")
    try:
        text = STRING_OR_COMMENT.sub(blank_comment, data.decode(json.detect_encoding(data)))
        lines = (number for number, line in enumerate(text.split("\n"), 1) for _ in METHOD_KEY.findall(line))

        def build(pairs: list[tuple[str, Any]]) -> Params:
            built = without_duplicates(pairs)
            if isinstance(built, Call):  # calls do not nest, so they end in the order that they begin
                built.place = f"{name}:{next(lines, 0)}: "
            return built

        return json.loads(text, object_pairs_hook=build)
    except json.JSONDecodeError as error:
        raise Failure(f"{name}:{explain(error)}") from None
    except RecursionError:
        raise Failure(f"{name}: nested too deeply") from None
    except ValueError as error:
        raise Failure(f"{name}: {error}") from None


def read(path: str) -> Any:
    if path == "-":
        return parse(sys.stdin.buffer.read(FILE_MAX + 1), "standard input")
    try:
        with open(path, "rb") as file:
            return parse(file.read(FILE_MAX + 1), path)
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None


def calls_of(sections: Any) -> list[Call]:
    if not isinstance(sections, list) or not all(isinstance(section, dict) for section in sections):
        raise Failure('the file must be an object with an array "subsystems", as save_config writes it')
    calls: list[Any] = []
    for section in sections:
        entries = section.get("config") or []
        for entry in entries if isinstance(entries, list) else [None]:
            calls.extend(entry if isinstance(entry, list) else [entry])
    for call in calls:
        if (
            not isinstance(call, dict)
            or not isinstance(call.get("method"), str)
            or call.keys() - {"method", "params"}
        ):
            raise Failure(
                f'each entry of "config" must have "method" and at most "params": {json.dumps(call)[:200]}'
            )
    return [call for call in calls if call["method"] != START]


def make(client: Client, call: Call) -> None:
    try:
        client.call(call["method"], call.get("params"))
    except RpcError as error:
        raise Failure(f"{call.place}{error}") from None


def load(client: Client, sections: Any, start: bool) -> None:
    """Listeners go last, so that no host finds a subsystem without its namespaces."""
    calls = sorted(calls_of(sections), key=lambda call: call["method"] in (LISTENER, ANA_STATE))
    known = client.call("rpc_get_methods", {"include_aliases": True})
    for call in calls:
        if known and call["method"] not in known:
            raise Failure(f"{call.place}the target has no method {call['method']}; nothing was loaded")
    for _ in range(2):
        current = client.call("rpc_get_methods", {"current": True, "include_aliases": True})
        later = []
        for call in calls:
            if current is None or call["method"] in current:
                make(client, call)
            else:
                later.append(call)
        calls = later
        if not start or START not in (current or []):
            break
        client.call(START)
    if calls:
        skipped = ", ".join(dict.fromkeys(call["method"] for call in calls))
        print(
            f"Skipped, since the target is not in their phase (see --wait-for-rpc): {skipped}",
            file=sys.stderr,
        )
