"""The machine: its commands, kernel files and sockets. The tests put a model in its place."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import time
from dataclasses import dataclass
from typing import Any

from ..client import Client, Failure, Params
from . import netlink

COMMAND_SECONDS = 60  # a new qdisc rebuilds every queue of the NIC
RPC_SECONDS = 20
PACKAGES = {"ip": "iproute2", "tc": "iproute2", "devlink": "iproute2", "systemctl": "systemd"}


class Unavailable(Failure):
    """The machine has no such setting, or does not have it at the moment."""


@dataclass(frozen=True)
class Result:
    status: int
    output: str = ""
    errors: str = ""

    def complaint(self) -> str:
        return " ".join((self.errors or self.output).split()) or f"exit status {self.status}"


class System:
    def run(self, *argv: str) -> Result:
        # An ordinary user's PATH lacks sbin, and plan and check need no root.
        program = shutil.which(argv[0], path=os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin")
        if not program:
            raise Failure(f"there is no {argv[0]} here. Install {PACKAGES.get(argv[0], argv[0])}")
        try:
            done = subprocess.run(
                [program, *argv[1:]],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                env=os.environ | {"LC_ALL": "C"},
                timeout=COMMAND_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Failure(f"`{shlex.join(argv)}` did not end within {COMMAND_SECONDS} s") from None
        except OSError as error:
            raise Failure(f"cannot run {program}: {error.strerror}") from None
        return Result(done.returncode, done.stdout, done.stderr)

    def read(self, path: str) -> str | None:
        try:
            with open(path, encoding="utf-8", errors="replace") as file:
                return file.read().strip()
        except OSError:
            return None

    def write(self, path: str, text: str) -> None:
        descriptor = os.open(path, os.O_WRONLY)
        try:
            os.write(descriptor, f"{text}\n".encode())
        finally:
            os.close(descriptor)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(folder))
        except OSError:
            return []

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def is_root(self) -> bool:
        return os.geteuid() == 0

    def network_namespace(self) -> str:
        return os.readlink("/proc/self/ns/net")

    def queues_by_napi_id(self, interface: str) -> dict[int, int]:
        return netlink.queues_by_napi_id(interface)

    def napis(self, interface: str) -> list[netlink.Napi]:
        return netlink.napis(interface)

    def set_napi(self, napi_id: int, settings: dict[str, int]) -> None:
        netlink.set_napi(napi_id, settings)

    def page_size(self) -> int:
        return os.sysconf("SC_PAGE_SIZE")

    def rpc(self, socket: str, method: str, params: Params | None = None) -> Any:
        client = Client(socket, RPC_SECONDS)
        try:
            return client.call(method, params)
        finally:
            if client.sock:
                client.sock.close()
