#!/usr/bin/python3
"""Has the running daemon take up the program that has just been installed: upgrade-daemon PID.

The package's postinst calls it for nvlane.service. It never restarts the daemon itself. Its exit status is 0
after an upgrade, 3 if the daemon lacks framework_upgrade and a restart would lose no data, and otherwise 1.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from pathlib import Path

from nvlane.client import Client, Failure, RpcError

NEEDS_RESTART = 3
METHOD_NOT_FOUND, WRONG_STATE = -32601, -1
LISTENS = 0x10000  # in the flags of /proc/net/unix
# A drive that is attached again may take over two minutes to become ready.
PATIENCE_SECONDS = 300
RESTART = "'systemctl restart nvlane', which stalls hosts and empties RAM disks"


def find_socket(process: Path) -> Path:
    """The daemon's flags may have changed since its start, and its unit may give it a /var/tmp of its own."""
    descriptors = set()
    for entry in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            descriptors.add(os.readlink(entry))
    for line in os.fsdecode((process / "net/unix").read_bytes()).splitlines()[1:]:
        _, _, _, flags, _, _, inode, *name = line.split(maxsplit=7)
        if f"socket:[{inode}]" in descriptors and int(flags, 16) & LISTENS and name and name[0][0] != "@":
            return process / ("root" if name[0][0] == "/" else "cwd") / name[0].lstrip("/")
    raise Failure("it has no RPC socket")


def connect(pid: int) -> Client:
    path = find_socket(Path(f"/proc/{pid}"))
    os.chdir(path.parent)  # the whole path may be too long for a socket's address
    return Client(path.name, PATIENCE_SECONDS)


def ram_disks(client: Client) -> list[str]:
    try:
        return [row["name"] for row in client.call("bdev_get_bdevs") if row["product_name"] == "Malloc disk"]
    except RpcError as error:
        if error.code != WRONG_STATE:
            raise
        return []


def upgrade(client: Client) -> int:
    try:
        result = client.call("framework_upgrade")
    except RpcError as error:
        if error.reason == "restarted":
            print(f"nvlane: WARNING: {error.message}", file=sys.stderr)
            return 1
        if error.code != METHOD_NOT_FOUND or error.reason == "not_permitted":
            raise
        if names := ram_disks(client):
            raise Failure(f"it needs a restart, which would empty the RAM disks {', '.join(names)}") from None
        print(
            "nvlane: the running daemon cannot be upgraded in place; restarting it, so hosts will reconnect"
        )
        return NEEDS_RESTART
    print(
        f"nvlane: upgraded the running daemon from {result['old_version']} to {result['new_version']}, "
        f"with a pause of {result['pause_us'] / 1000:.0f} ms; {result['closed_count']} connections were closed"
    )
    if "warning" in result:
        print(f"nvlane: WARNING: {result['warning']}", file=sys.stderr)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pid", type=int, help="the daemon's process ID")
    try:
        return upgrade(connect(parser.parse_args().pid))
    except (Failure, OSError) as cause:
        print(
            f"nvlane: WARNING: the running daemon has not been upgraded: {cause}\n"
            f"nvlane: run 'nvlane-rpc framework_upgrade' once that is resolved, or {RESTART}",
            file=sys.stderr,
        )
        return 1


if __name__ == "__main__":
    sys.exit(main())
