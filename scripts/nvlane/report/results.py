"""The record of a test, which is also its JSON file."""

from __future__ import annotations

import json
import math
import typing
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any

from ..client import Failure
from .experiments import EXPERIMENTS

FORMAT = 1


@dataclass
class Run:
    round: int
    target: str
    initiator: str
    workload: str
    step: str
    variant: str
    load: str
    commands: list[str]
    figures: dict[str, float]


@dataclass
class Section:
    notes: list[str]
    runs: list[Run]


@dataclass
class Results:
    format: int
    started: str
    stopped_by: str  # empty if every run was made
    rounds: int
    seconds: float
    settings: dict[str, str]
    machines: dict[str, dict[str, str]]
    targets: dict[str, dict[str, str]]
    initiators: dict[str, str]
    notes: list[str]
    experiments: dict[str, Section]

    @property
    def has_runs(self) -> bool:
        return any(section.runs for section in self.experiments.values())


def write_file(path: Path, text: str) -> None:
    """Whole or not at all."""
    draft = path.with_name(path.name + ".part")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        draft.replace(path)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None


def save(results: Results, path: Path) -> None:
    write_file(path, json.dumps(asdict(results), indent=1) + "\n")


def _decode(kind: Any, value: Any, where: str) -> Any:
    shape = dict if is_dataclass(kind) else typing.get_origin(kind) or kind
    if type(value) is not shape and (shape, type(value)) != (float, int):
        raise ValueError(f"{where} is not of type {shape.__name__}")
    if shape is float and not (0 <= value < 1e18 and math.isfinite(value)):
        raise ValueError(f"{where} is out of range")
    if shape is list:
        return [_decode(typing.get_args(kind)[0], item, f"{where}[{at}]") for at, item in enumerate(value)]
    if typing.get_origin(kind) is dict:
        return {key: _decode(typing.get_args(kind)[1], item, f"{where}.{key}") for key, item in value.items()}
    if shape is dict:
        members = typing.get_type_hints(kind)
        if missing := [name for name in members if name not in value]:
            raise ValueError(f"{where}.{missing[0]} is missing")
        return kind(**{name: _decode(each, value[name], f"{where}.{name}") for name, each in members.items()})
    return value


def _validated(document: Any) -> Results:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": {FORMAT}')
    results: Results = _decode(Results, document, "$")
    for name, section in results.experiments.items():
        if name not in EXPERIMENTS:
            raise ValueError(f"there is no experiment {name!r}")
        for run in section.runs:
            if run.target not in results.targets or run.initiator not in results.initiators:
                raise ValueError(
                    f"a run of {name} is of {run.target!r} and {run.initiator!r}, which are not listed"
                )
    return results


def load(path: Path) -> Results:
    try:
        return _validated(json.loads(path.read_bytes()))
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise Failure(f"{path} is not a result of report.py: {error}") from None
