"""Fixtures for the loopback tests alone."""

import pytest


@pytest.fixture
def own_target(start_target):
    """As start_target, but the hosts leave first, so that the exit does not spend a second on them."""
    started = []

    def start(*flags, **options):
        started.append(start_target(*flags, **options))
        return started[-1]

    yield start
    for target in started:
        target.close_hosts()
