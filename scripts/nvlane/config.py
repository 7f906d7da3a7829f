"""save_config, load_config and apply_config. The daemon reads the files, so that it judges them as -c does."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .client import Client, DryRunClient, Failure, Params, RpcError
from .terminal import harmless

FILE_MAX = 64 << 20
PIECE = 96 << 10  # in hexadecimal, this fits one request
# One call makes all that is in a file, and each object may take many seconds.
LONG_CALL = 3600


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


def read(path: str) -> tuple[str, bytes]:
    """The file's name and its text, in UTF-8."""
    name = "standard input" if path == "-" else path
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(FILE_MAX + 1)
        if len(data) > FILE_MAX:
            raise Failure(f"{name}: too large: a configuration may have {FILE_MAX >> 20} MiB")
        encoding = json.detect_encoding(data)  # PowerShell's redirection writes UTF-16
        return name, data if encoding.startswith("utf-8") else data.decode(encoding).encode()
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise Failure(f"{name}: {error}") from None


@contextmanager
def patience(client: Client) -> Iterator[None]:
    usual = client.timeout
    client.set_timeout(usual if client.has_own_timeout else LONG_CALL)
    try:
        yield
    finally:
        client.set_timeout(usual)


def send(client: Client, method: str, path: str, params: Params) -> Any:
    name, data = read(path)
    upload = 0
    for at in range(0, len(data) or 1, PIECE):
        upload = client.call(
            "framework_upload_config", {"hex": data[at : at + PIECE].hex(), "upload": upload}
        )
    shown = harmless(os.fsencode(name).decode(errors="replace"))
    try:
        with patience(client):
            return client.call(method, params | {"upload": upload, "name": shown})
    except RpcError as error:
        raise Failure("\n".join([error.message, *error.data.get("mistakes", [])])) from None


def load(client: Client, path: str, is_section: bool) -> None:
    result = send(client, "framework_load_config", path, {"section": is_section})
    if skipped := ", ".join(dict.fromkeys(result["skipped"] if result else [])):
        print(
            f"Skipped, since the target is not in their phase (see --wait-for-rpc): {skipped}",
            file=sys.stderr,
        )


def apply(client: Client, path: str, prune: bool, dry_run: bool) -> None:
    if isinstance(client, DryRunClient):  # only the target can make the plan
        client, dry_run = Client(client.path, client.timeout, client.retries, client.verbose), True
    result = send(client, "framework_apply_config", path, {"prune": prune, "dry_run": dry_run})
    for line in [change["summary"] for change in result["changes"]] + [
        f"note: {note}" for note in result["notes"]
    ]:
        print(harmless(line))
    count = len(result["changes"])
    if not count:
        print("Nothing to change.")
    else:
        print(f"{count} change{'s' * (count > 1)} {'planned; nothing was changed' if dry_run else 'made'}.")
