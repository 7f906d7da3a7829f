"""Reading nvmetcli's JSON, and what there is to say about it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..terminal import harmless

SECRET = re.compile(r"(DHHC-\d|NVMeTLSkey-\d):[^\s']*", re.IGNORECASE)
SWITCHES = {"1": True, "y": True, "yes": True, "on": True, "true": True}
SWITCHES |= {"0": False, "n": False, "no": False, "off": False, "false": False}


def printable(text: str) -> str:
    """Without a key that stands in the wrong place, and without anything that a terminal would act on."""
    return harmless(SECRET.sub("(a key)", text))


@dataclass
class Findings:
    errors: list[str] = field(default_factory=list)  # no flag gets past these
    weakenings: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Node:
    """One object of the file. It remembers the keys that were asked for, so that none is dropped unseen."""

    def __init__(self, value: Any, place: str, findings: Findings) -> None:
        self.place, self.findings = place, findings
        self._values: dict[str, Any] = value if isinstance(value, dict) else {}
        self._unread = dict.fromkeys(self._values)
        self._children: list[Node] = []
        if value is not None and not isinstance(value, dict):
            findings.errors.append(f"{place} must be an object")

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def _take(self, key: str) -> Any:
        self._unread.pop(key, None)
        return self._values.get(key)

    def _place_of(self, key: str) -> str:
        return f"{self.place}.{key}" if self.place else key

    def refuse(self, key: str, reason: str) -> None:
        self.findings.errors.append(f"{self._place_of(key)} {reason}")

    def ignore(self, *keys: str) -> None:
        """With no keys, all that is left of this object and those in it."""
        for key in keys or list(self._unread):
            self._take(key)
        for child in () if keys else self._children:
            child.ignore()

    def text(self, key: str, default: str = "", required: bool = False) -> str:
        value = self._take(key)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, dict | list | float):
            self.refuse(key, "must be a string or a whole number")
            return default
        text = "" if value is None else str(value).strip()
        if required and not text:
            self.refuse(key, "is missing")
        return text or default

    def number(self, key: str, low: int, high: int, default: int | None = None) -> int:
        text = self.text(key, required=default is None)
        if re.fullmatch(r"-?[0-9]{1,10}", text) and low <= int(text) <= high:
            return int(text)
        if text:
            self.refuse(key, f"'{text:.40}' is not a number from {low} to {high}")
        return default or 0

    def choice(self, key: str, *choices: str) -> str:
        """The first is the default."""
        text = self.text(key, choices[0])
        if text.lower() not in choices:
            self.refuse(key, f"'{text:.40}' is none of: {', '.join(choices)}")
        return text.lower()

    def switch(self, key: str) -> bool:
        text = self.text(key, "0")
        if text.lower() not in SWITCHES:
            self.refuse(key, f"'{text:.40}' is neither 0 nor 1")
        return SWITCHES.get(text.lower(), False)

    def identifier(self, key: str) -> str | None:
        """32 hexadecimal digits, or None if the file has none."""
        text = self.text(key)
        digits = re.sub("[-:]", "", text).lower()
        if re.fullmatch("[0-9a-f]{32}", digits):
            return digits
        if text:
            self.refuse(key, f"'{text:.60}' is not 32 hexadecimal digits")
        return None

    def _list(self, key: str) -> list[Any]:
        value = self._take(key)
        if value is not None and not isinstance(value, list):
            self.refuse(key, "must be an array")
        return value if isinstance(value, list) else []

    def texts(self, key: str) -> list[str]:
        values = self._list(key)
        if not all(isinstance(value, str) for value in values):
            self.refuse(key, "must be an array of strings")
        return list(dict.fromkeys(value.strip() for value in values if isinstance(value, str)))

    def child(self, key: str) -> Node:
        self._children.append(Node(self._take(key), self._place_of(key), self.findings))
        return self._children[-1]

    def children(self, key: str) -> list[Node]:
        place = self._place_of(key)
        nodes = [Node(value, f"{place}[{i}]", self.findings) for i, value in enumerate(self._list(key))]
        self._children += nodes
        return nodes

    def unread(self) -> Iterator[str]:
        """Only their places: a value that is not understood may be a secret."""
        yield from (
            self._place_of(key) for key in self._unread if self._values[key] not in (None, "", [], {})
        )
        for child in self._children:
            yield from child.unread()
