"""Writes the man pages and the bash completion.

Usage: manual.py PROGRAMS_FOLDER OUTPUT_FOLDER VERSION
"""

import re
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from help_text import TREE, Entry, Help, read_all

PATH_VALUE = re.compile(r"FILE|PATH|DIR|SOCKET|STEM")


def roff(text: str) -> str:
    return "\\&" + text.replace("\\", "\\e").replace("-", "\\-").replace("'", "\\(aq")


def listing(entries: list[Entry]) -> Iterator[str]:
    for entry in entries:
        yield from (".TP", f"\\fB{roff(entry.term)}\\fR", roff(entry.text))


def synopsis(found: Help) -> Iterator[str]:
    for usage in found.usage:
        yield from (".PP", roff(usage))


def options(found: Help) -> Iterator[str]:
    for heading, entries in found.sections.items():
        if heading not in ("options", "environment"):
            yield f".SS {roff(heading[0].upper() + heading[1:])}"
        yield from listing(entries)


def commands(found: Help) -> Iterator[str]:
    for name, command in found.commands.items():
        arguments = [entry.term for entry in command.entries if not entry.flags]
        yield from (f".SS {roff(' '.join([name, *arguments]))}", roff(" ".join(command.prose)))
        yield from listing([entry for entry in command.entries if "--help" not in entry.flags])


def man_page(name: str, found: Help, version: str) -> str:
    template = TREE / f"man/{name}.1.in"
    parts = {"@SYNOPSIS@": synopsis, "@OPTIONS@": options, "@COMMANDS@": commands}
    date = time.strftime("%F", time.gmtime(template.stat().st_mtime))
    lines = [f'.TH {name.upper()} 1 {date} "nvlane {version}" "nvlane manual"', ".nh", ".ad l"]
    for line in template.read_text().splitlines():
        lines += parts[line](found) if line in parts else [line]
    return "\n".join(lines) + "\n"


def values(entry: Entry) -> str:
    """What completion.bash offers after a flag: its choices, "/" for paths, or nothing."""
    listed = re.fullmatch(r"\{(.*)\}", entry.value) or re.search(r"\bone of ([^;]*)", entry.text)
    if listed:
        return " ".join(listed[1].replace(",", " ").split())
    return "/" if PATH_VALUE.search(entry.value.upper()) else ""


def completion_case(context: str, found: Help) -> str:
    flags = [flag for entry in found.entries for flag in entry.flags]
    valued = [
        f"[{flag}]={shlex.quote(values(entry))}"
        for entry in found.entries
        for flag in entry.flags
        if entry.value and not re.fullmatch(r"\[\w+\]", entry.value)
    ]
    arguments = [values(entry) for entry in found.entries if not entry.flags]
    others = "/" if "/" in arguments else " ".join(filter(None, arguments))
    return (
        f"    {shlex.quote(context)}) flags={shlex.quote(' '.join(flags))}"
        f" arguments={shlex.quote(others)} commands={shlex.quote(' '.join(found.commands))}"
        f" values=({' '.join(valued)}) ;;"
    )


def completion(helps: dict[str, Help]) -> str:
    cases = []
    for name, found in helps.items():
        cases.append(completion_case(name, found))
        cases += [completion_case(f"{name} {word}", command) for word, command in found.commands.items()]
    template = (TREE / "man/completion.bash").read_text()
    return template.replace("    # @CASES@", "\n".join(cases)).replace("@NAMES@", " ".join(helps))


def main(programs: str, output: str, version: str) -> None:
    helps = read_all(Path(programs))
    for name, found in helps.items():
        Path(output, f"{name}.1").write_text(man_page(name, found, version))
    Path(output, "completion.bash").write_text(completion(helps))


if __name__ == "__main__":
    main(*sys.argv[1:])
