"""The state file: what apply replaced, and with which options it ran."""

from __future__ import annotations

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..client import Failure
from .driver import ClassParameter, Coalescing, Feature, PrivateFlag, QueueCount
from .files import IrqAffinity, KernelFile, Service, Xps
from .napi import InterruptDeferral
from .request import Options
from .setting import Setting, Value
from .system import System
from .tc import Filter, IngressQdisc, RootQdisc

DEFAULT_PATH = "/run/nvlane/adq.json"  # Like the settings, it is gone after a reboot.
FORMAT = 1
BOOT_ID = "/proc/sys/kernel/random/boot_id"
KINDS: dict[str, type[Setting]] = {
    kind.__name__: kind
    for kind in (
        *(ClassParameter, Coalescing, Feature, PrivateFlag, QueueCount),
        *(InterruptDeferral, IrqAffinity, KernelFile, Service, Xps),
        *(Filter, IngressQdisc, RootQdisc),
    )
}


@dataclass
class Original:
    value: Value
    interfaces: set[str]  # whose set-ups need the change; several may share a sysctl


@dataclass
class Applied:
    options: Options
    refused: dict[str, str] = field(default_factory=dict)  # optional settings, and the NIC's answer


class State:
    def __init__(self, system: System, path: Path) -> None:
        self.path = path
        self.originals: dict[Setting, Original] = {}
        self.applied: dict[str, Applied] = {}
        self._identity = {"boot_id": system.read(BOOT_ID), "network_namespace": system.network_namespace()}
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                # It names files that root will write to.
                if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
                    raise Failure(f"another user could have written {path}, so it is not trusted")
                self._load(json.load(file))
        except FileNotFoundError:
            pass
        except OSError as error:
            raise Failure(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Failure(f"{path} is damaged or is no state file ({error!r}). Move it away") from None

    def _load(self, data: dict[str, Any]) -> None:
        if data["format"] != FORMAT:
            raise Failure(
                f"{self.path} has format {data['format']}, not {FORMAT}. Use the adq.py that wrote it"
            )
        if data["boot_id"] != self._identity["boot_id"]:
            return
        if data["network_namespace"] != self._identity["network_namespace"]:
            raise Failure(f"{self.path} belongs to another network namespace. Name another file with --state")
        for name, row in data["applied"].items():
            self.applied[name] = Applied(Options(**row["options"]), dict(row["refused"]))
        for row in data["originals"]:
            if not isinstance(row["value"], str | None):
                raise TypeError("a value is not a string")
            self.originals[KINDS[row["kind"]](**row["of"])] = Original(row["value"], set(row["interfaces"]))

    def only_for(self, interfaces: set[str]) -> dict[Setting, Value]:
        """The former values of the settings that no other interface needs."""
        return {key: row.value for key, row in self.originals.items() if row.interfaces <= interfaces}

    def release(self, setting: Setting, interfaces: set[str]) -> None:
        self.originals[setting].interfaces -= interfaces
        if not self.originals[setting].interfaces:
            del self.originals[setting]

    def save(self) -> None:
        originals = [
            {
                "kind": type(key).__name__,
                "of": asdict(key),
                "value": row.value,
                "interfaces": sorted(row.interfaces),
            }
            for key, row in self.originals.items()
        ]
        applied = {name: asdict(row) for name, row in self.applied.items()}
        data = {"format": FORMAT, **self._identity, "applied": applied, "originals": originals}
        try:
            if originals or applied:
                _replace(self.path, json.dumps(data, indent=1) + "\n")
            else:
                self.path.unlink(missing_ok=True)
        except OSError as error:
            raise Failure(f"cannot write {self.path}: {error.strerror}") from None


def _replace(path: Path, text: str) -> None:
    descriptor, temporary = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            os.fchmod(descriptor, 0o644)
            file.write(text)
        os.replace(temporary, path)  # No fsync: after a crash of the machine, the file is void anyway.
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise


@contextmanager
def locked(system: System, path: Path) -> Iterator[State]:
    """The lock is on a file of its own, because each save makes a new state file."""
    try:
        path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise Failure(f"cannot create {path}.lock: {error.strerror}") from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Failure(f"another adq.py is at work on {path}. Try again when it has ended") from None
        yield State(system, path)
    finally:
        os.close(lock)
