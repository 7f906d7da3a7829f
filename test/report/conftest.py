"""Runs report.py as a user would, and lets the tests import the code behind it."""

import importlib.util
import sys

import pytest
from harness.util import REPO, require

pytest.register_assert_rewrite("reporting")
sys.path.insert(0, str(REPO / "scripts"))

from reporting import Report


@pytest.fixture
def report(tmp_path):
    report = Report(tmp_path)
    yield report
    report.stop()


@pytest.fixture
def needs_matplotlib():
    require(importlib.util.find_spec("matplotlib"), "python3-matplotlib is not installed")
