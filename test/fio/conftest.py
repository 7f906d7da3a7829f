"""Fixtures for the fio engine's tests."""

import pytest

pytest.register_assert_rewrite("fio_run")

from fio_run import Fio


@pytest.fixture
def fio(tmp_path, target):
    """Depends on the target so as to end before it."""
    run = Fio(tmp_path)
    yield run
    run.kill()
