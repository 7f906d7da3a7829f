import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from harness.ceph import Ceph
from harness.target import Target
from harness.trap import SENDMSG, Trap

sys.path.insert(0, str(Path(__file__).parents[1] / "guest"))


@pytest.fixture(scope="session")
def ceph():
    with Ceph() as cluster:
        yield cluster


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
