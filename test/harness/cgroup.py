"""Control groups of a test's own, below the one that the test runs in."""

import itertools
import os
from pathlib import Path

from .util import require

_numbers = itertools.count()


def _own_folder(controller):
    """The folder of this process's cgroup for that controller, and the version of its hierarchy."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for _, names, path in rows:
        if controller in names.split(","):
            return Path(f"/sys/fs/cgroup/{names}{path}"), 1
    return Path(f"/sys/fs/cgroup{rows[-1][2]}"), 2


class Cgroup:
    """Pass `enter` as a Target's `prepare`. Remove it only after the daemon has ended."""

    def __init__(self, controller, parent=None):
        folder, self.version = (parent.folder, parent.version) if parent else _own_folder(controller)
        self.folder = folder / f"nvlane-test-{os.getpid()}-{next(_numbers)}"
        try:
            if self.version == 2:
                (folder / "cgroup.subtree_control").write_text(f"+{controller}")
            self.folder.mkdir()
        except OSError as error:
            require(False, f"cannot make a {controller} cgroup below {folder}: {error}")

    def enter(self):
        self.write("cgroup.procs", 0)

    def write(self, name, value):
        (self.folder / name).write_text(str(value))

    def limit_memory(self, size):
        self.write("memory.max" if self.version == 2 else "memory.limit_in_bytes", size)

    def remove(self):
        self.folder.rmdir()
