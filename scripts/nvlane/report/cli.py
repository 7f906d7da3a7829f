"""report.py from start to end: checks, runs, progress and output."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shlex
import signal
import sys
import time
from pathlib import Path

from ..client import Failure
from . import markdown
from .options import PROG, Options, parse
from .results import Results, load, save, write_file
from .runner import Runner
from .schedule import Turn
from .summary import number
from .testbed import Testbed

FAILED = 2
SAVE_EVERY_SECONDS = 30
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(BaseException):
    """Not a Failure, so that no handler of those can swallow it."""

    def __init__(self, number: int) -> None:
        super().__init__(f"interrupted by {signal.Signals(number).name}")
        self.status = 128 + number


def _interrupt(number: int, _frame: object) -> None:
    """Only once, so that a second Ctrl-C cannot cut the clean-up short."""
    for each in STOP_SIGNALS:
        signal.signal(each, lambda *_: None)
    raise Interrupted(number)


def _say(line: str) -> None:
    """A lost terminal must not lose the results."""
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def _path(options: Options, suffix: str) -> Path:
    return Path(f"{options.output}{suffix}")


def _require_output(options: Options) -> None:
    if not options.no_page and not importlib.util.find_spec("matplotlib"):
        raise Failure(
            f"the page needs matplotlib, which {sys.executable} lacks. Install python3-matplotlib and run"
            " this with /usr/bin/python3, or measure with --no-page and use --plot elsewhere"
        )
    folder = options.output.parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise Failure(f"cannot write to {folder}: it is not a writable folder; -o names another")
    for path in _path(options, ".json"), _path(options, ".html"):
        if path.is_dir():
            raise Failure(f"cannot write {path}: it is a folder; -o gives another name")


def _describe(turn: Turn) -> str:
    case = turn.case
    step = f"at {case.step}" if case.step else ""
    words = (f"{turn.experiment} round {turn.round}", case.workload.label, step, case.variant)
    return ", ".join(word for word in words if word) + f": {turn.target.name} from {turn.initiator}"


def _make_runs(runner: Runner, results: Results, path: Path) -> None:
    count = len(runner.turns)
    _say(f"{count} runs of {runner.seconds:g} s, each after {runner.warm_up:g} s of warm-up")
    began = saved = time.monotonic()
    for done, turn in enumerate(runner.turns, start=1):
        try:
            run = runner.run(turn)
        except Failure as failure:
            raise Failure(f"{_describe(turn)}: {failure}") from None
        results.experiments[turn.experiment].runs.append(run)
        minutes, seconds = divmod(round((time.monotonic() - began) / done * (count - done)), 60)
        _say(
            f"[{done}/{count}, {minutes}:{seconds:02} left] {_describe(turn)}: {number(run.figures['iops'])} IOPS"
        )
        if time.monotonic() - saved > SAVE_EVERY_SECONDS:
            results.stopped_by = f"this was saved after run {done} of {count}"
            save(results, path)
            saved = time.monotonic()
    results.stopped_by = ""


def _present(results: Results, options: Options) -> None:
    if not options.no_page:
        from .page import render  # only now, since it needs matplotlib

        write_file(_path(options, ".html"), render(results))
        _say(f"wrote {_path(options, '.html')}")
    print(markdown.table(results))


def _measure(options: Options, command: str) -> None:
    """What was measured before a failure is kept. With nothing measured, earlier files stay as they are."""
    path, results = _path(options, ".json"), None
    try:
        with contextlib.ExitStack() as stack:
            runner = Runner(options, Testbed(options, stack))
            results = runner.survey(command)
            _make_runs(runner, results, path)
    except (Failure, Interrupted) as failure:
        if results:
            results.stopped_by = str(failure)
        raise
    finally:
        if results and results.has_runs:
            save(results, path)
            _say(f"wrote {path}")
            _present(results, options)


def main(argv: list[str]) -> int:
    for each in STOP_SIGNALS:
        if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN:  # as under nohup
            signal.signal(each, _interrupt)
    try:
        options = parse(argv)
        _require_output(options)
        if options.plot:
            _present(load(options.plot), options)
        else:
            _measure(options, shlex.join([PROG, *argv]))
    except (Failure, Interrupted) as failure:
        _say(f"{PROG}: {failure}")
        return failure.status if isinstance(failure, Interrupted) else FAILED
    return 0
