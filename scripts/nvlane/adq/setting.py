"""What every setting can do: be read, be compared, and name the actions that change it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import ClassVar

from .actions import Action
from .system import System

Value = str | None  # None: the qdisc or filter is not there


class Stage(IntEnum):
    """The order of changes. Qdiscs and filters are removed first of all, in the reverse order."""

    SERVICE = auto()
    SYSTEM = auto()
    DRIVER = auto()
    QDISC = auto()
    CLASS = auto()  # A change of the root qdisc resets this stage and all later ones but HOOK.
    HOOK = auto()
    FILTER = auto()
    QUEUE = auto()


@dataclass(frozen=True)
class Setting(ABC):
    """Names a setting and holds no value. The class's name and its fields go into the state file."""

    stage: ClassVar[Stage]

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def read(self, system: System) -> Value:
        """Raises Unavailable if the machine has no such setting now."""

    @abstractmethod
    def change(self, system: System, current: Value, wanted: str) -> list[Action]:
        """`current` is None if there is nothing yet, or no way to know."""

    def matches(self, current: Value, wanted: Value) -> bool:
        return current == wanted

    def mismatch(self, current: Value, wanted: Value) -> str:
        return f"{self} is {current or 'missing'}, not {wanted}"


@dataclass(frozen=True)
class Removable(Setting):
    """A setting that cannot be changed in place: it is removed, then added anew."""

    interface: str

    @abstractmethod
    def remove(self, system: System) -> list[Action]: ...

    def has_other_users(self, system: System) -> bool:
        return False
