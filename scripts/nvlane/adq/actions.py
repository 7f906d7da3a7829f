"""The four ways to change the machine. Each prints as the shell line that would do the same."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass

from ..client import Failure
from .system import System

SYSCTLS = "/proc/sys/"


class Command:
    def __init__(self, *argv: str) -> None:
        self.argv = argv

    def __str__(self) -> str:
        return shlex.join(self.argv)

    def perform(self, system: System) -> None:
        result = system.run(*self.argv)
        if result.status:
            raise Failure(f"`{self}` failed: {result.complaint()}")


@dataclass(frozen=True)
class Write:
    path: str
    text: str

    def __str__(self) -> str:
        if self.path.startswith(SYSCTLS):
            name = self.path.removeprefix(SYSCTLS).replace("/", ".")
            return f"sysctl -w {name}={shlex.quote(self.text)}"
        return f"echo {shlex.quote(self.text)} > {shlex.quote(self.path)}"

    def perform(self, system: System) -> None:
        try:
            system.write(self.path, self.text)
        except OSError as error:
            raise Failure(f"`{self}` failed: {error.strerror}") from None


@dataclass(frozen=True)
class NapiSet:
    """Prints as a command of ynl, Linux's netlink tool, but does not need that."""

    napi_id: int
    settings: dict[str, int]

    def __str__(self) -> str:
        request = json.dumps({"id": self.napi_id, **self.settings})
        return shlex.join(["ynl", "--family", "netdev", "--do", "napi-set", "--json", request])

    def perform(self, system: System) -> None:
        try:
            system.set_napi(self.napi_id, self.settings)
        except OSError as error:
            raise Failure(f"`{self}` failed: {error.strerror or error}") from None


@dataclass(frozen=True)
class Pause:
    seconds: int

    def __str__(self) -> str:
        return f"sleep {self.seconds}"

    def perform(self, system: System) -> None:
        system.sleep(self.seconds)


Action = Command | Write | NapiSet | Pause
