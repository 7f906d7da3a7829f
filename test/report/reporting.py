"""report.py as a process, what it leaves running, and the page that it writes."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path

from harness.util import REPO, require, wait_until

BUILD = Path(os.environ.get("NVL_BUILD") or REPO / "build").resolve()
QUICK = ("--short", "--rounds", "1", "--seconds", "0.1", "--warm-up", "0")
ENDLESS = ("-e", "latency", "--seconds", "600", "--no-page")
LIMIT_SECONDS = 150


class Report:
    """Its programs are in a folder of its own, whose name a shell would split and expand."""

    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "it's a $HOME; `bin`"
        self.bin.mkdir()
        for name in "nvmf_tgt", "nvme_perf":
            require((BUILD / "bin" / name).exists(), f"{name} is not built; run ./configure && make")
            (self.bin / name).symlink_to(BUILD / "bin" / name)
        self.process = None

    def start(self, *flags, python=()):
        argv = [sys.executable, *python, REPO / "scripts/report.py", "--bin", self.bin, *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen(argv, cwd=self.folder, text=True, start_new_session=True, **pipes)

    def wait(self, status):
        self.output, self.errors = self.process.communicate(timeout=LIMIT_SECONDS)
        assert self.process.returncode == status, self.errors
        assert "Traceback" not in self.errors
        return self

    def run(self, *flags, status=0, python=()):
        self.start(*flags, python=python)
        return self.wait(status)

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            self.process.communicate(timeout=LIMIT_SECONDS)

    def script(self, name, body):
        path = self.bin / name
        path.unlink(missing_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    def running(self, name=""):
        """The command lines, by process id, of the programs from our folder."""
        found = {}
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                argv = path.read_text(errors="replace").split("\0")
                if argv[0].startswith(f"{self.bin}/{name}"):
                    found[int(path.parent.name)] = argv
        return found

    def wait_for_load(self):
        """Gives the target's process id, and the folder that was made for it."""
        wait_until(lambda: self.running("nvme_perf"), "the load runs", interval=0.05)
        ((pid, argv),) = self.running("nvmf_tgt").items()
        return pid, Path(argv[argv.index("-c") + 1]).parent

    @property
    def results(self):
        return json.loads((self.folder / "report.json").read_text())

    def runs(self, experiment):
        return self.results["experiments"][experiment]["runs"]

    def notes(self, experiment=None):
        return " ".join((self.results["experiments"][experiment] if experiment else self.results)["notes"])

    @property
    def page(self):
        return Page((self.folder / "report.html").read_text())


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data + "\n"
