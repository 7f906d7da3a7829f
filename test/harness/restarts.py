"""A daemon with a state file that a test can restart, and files that are late."""

from contextlib import contextmanager

from .util import MIB


class Restarter:
    """Kills the daemon that it last started, and starts another on the state file."""

    def __init__(self, start_target, path):
        self._start, self.path, self.target = start_target, path, None

    def __call__(self, *flags):
        if self.target:
            self.target.kill()
        self.target = self._start("--state-file", self.path, *flags)
        return self.target


def marked_file(path, mark):
    """An image whose first block is filled with one byte."""
    with path.open("wb") as file:
        file.write(mark * 512)
        file.truncate(4 * MIB)
    return path


@contextmanager
def away(path):
    aside = path.rename(path.with_suffix(".aside"))
    try:
        yield
    finally:
        aside.rename(path)
