"""Lets the tests import the code behind the scripts."""

import sys
from dataclasses import dataclass

import pytest
from harness.util import REPO

sys.path.insert(0, str(REPO / "scripts"))


@dataclass
class Outcome:
    output: str
    errors: str

    @property
    def commands(self):
        return [line for line in self.output.splitlines() if not line.startswith("#")]

    def starting(self, *prefixes):
        return [line for line in self.output.splitlines() if line.startswith(prefixes)]


@pytest.fixture
def state_file(tmp_path):
    return tmp_path / "state" / "adq.json"


@pytest.fixture
def adq(capsys, state_file):
    """Runs a command line of adq.py on a model of a machine, and checks its exit status."""
    from nvlane.adq.cli import main

    def run(machine, line, status=0):
        try:
            actual = main([*line.split(), "--state", str(state_file)], machine)
        except SystemExit as usage:
            actual = usage.code
        outcome = Outcome(*capsys.readouterr())
        assert actual == status, outcome.output + outcome.errors
        return outcome

    return run
