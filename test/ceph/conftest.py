import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from gateways import Events, ShortPool
from harness.ceph import Ceph
from harness.target import Target
from harness.trap import SENDMSG, Trap

sys.path.insert(0, str(Path(__file__).parents[1] / "guest"))

collect_ignore = [] if os.environ.get("NVL_LAST_RELEASE") else ["test_upgrade.py"]


@pytest.fixture(scope="session")
def ceph():
    with Ceph() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def made_short_pool(ceph):
    return ShortPool(ceph)


@pytest.fixture
def short_pool(made_short_pool):
    yield made_short_pool
    made_short_pool.resume()


@pytest.fixture
def take_events(start_target):
    """Makes a controller's host take events. It ends before the targets of `start_target` do."""

    def start(controller):
        events = Events(controller)
        stack.callback(events.stop)
        return events

    with ExitStack() as stack:
        yield start


@pytest.fixture
def start_cuttable():
    """Gives a target, and a context in which what it sends to Ceph is delayed, as by a broken network."""

    def is_cephs(call):
        with suppress(FileNotFoundError, ProcessLookupError):
            return Path(f"/proc/{call.thread}/comm").read_text().startswith("msgr")

    def start(*flags):
        trap = Trap(SENDMSG)
        stack.callback(trap.close)
        target = stack.enter_context(Target(*flags, prepare=trap.install, reactors=1))
        stack.callback(lambda: print(target.log()))
        return target, lambda: trap.holding(SENDMSG, is_cephs)

    with ExitStack() as stack:
        yield start
