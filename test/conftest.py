"""Fixtures for the tests that run the daemon."""

import os
import random
import re
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("harness")

from harness.install import make
from harness.restarts import Restarter
from harness.target import Target
from harness.util import MIB


def pytest_runtest_logreport(report):
    """Notes a failure for the summary at the end of test/run.sh, whose whole output is very long."""
    summary = os.environ.get("NVL_FAILURES")
    if not report.failed or not summary or "PYTEST_XDIST_WORKER" in os.environ:
        return
    errors = [line for line in report.longreprtext.splitlines() if re.match(r"E  |\S+:\d+: ", line)]
    complaint = re.search(
        r"^FAILED: .*(\n(?!--- ).*){0,5}", report.capstdout + report.capstderr, re.MULTILINE
    )
    lines = errors[:16] + (complaint[0].splitlines() if complaint else [])
    with open(summary, "a") as file:
        print(report.nodeid, *(f"    {line[:200]}" for line in lines), sep="\n", file=file)


@pytest.fixture(scope="session", autouse=True)
def state_directory(tmp_path_factory):
    """A daemon without a state file keeps its arrays' side files here, and not in the user's home."""
    os.environ["STATE_DIRECTORY"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def rng(request):
    """Random numbers that depend only on the test's name."""
    return random.Random(request.node.name)


@pytest.fixture
def start_target():
    """Starts daemons for this test alone; takes the arguments of Target."""
    with ExitStack() as stack:

        def start(*flags, **options):
            target = Target(*flags, **options).start()
            stack.callback(lambda: print(target.log()))
            stack.callback(target.stop)
            return target

        yield start


@pytest.fixture
def restart(start_target, tmp_path):
    return Restarter(start_target, tmp_path / "state.json")


@pytest.fixture(scope="module")
def reusable_targets():
    idle = []
    yield idle
    for target in idle:
        target.stop()


@pytest.fixture
def target(request, reusable_targets):
    """A daemon with no disks and no subsystems. A module's TRANSPORT gives its transport's parameters.

    Starting one costs more than most tests do, so a module's tests share it for as long as it stays healthy.
    """
    if reusable_targets:
        target = reusable_targets.pop()
    else:
        target = Target(transport=getattr(request.module, "TRANSPORT", None)).start()
    earlier = len(target.log())
    yield target
    try:
        target.clear()
        target.check_log()
    except BaseException:
        target.kill()
        raise
    finally:
        print(target.log()[earlier:])
    reusable_targets.append(target)


@pytest.fixture
def subsystem(target):
    """A subsystem that any host may use, with a 4 MiB RAM disk of 512-byte blocks."""
    return target.export(target.malloc())


@pytest.fixture
def controller(subsystem):
    return subsystem.connect()


@pytest.fixture
def io(controller):
    return controller.io_queue()


@pytest.fixture
def disk_file(tmp_path):
    """A sparse file of 4 MiB."""
    path = tmp_path / "disk.img"
    with path.open("wb") as file:
        file.truncate(4 * MIB)
    return path


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A prefix after make install. harness.install compiles programs against it."""
    prefix = tmp_path_factory.mktemp("prefix")
    make("install", f"prefix={prefix}", "libdir=lib", "DESTDIR=")
    return prefix
