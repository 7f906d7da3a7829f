"""Fixtures for the loopback tests alone."""

import pytest
from harness.cgroup import Cgroup
from harness.scripted import ScriptedTarget
from harness.storage import Storage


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


@pytest.fixture
def make_cgroup():
    """Takes the arguments of Cgroup. Name it before the fixture that starts the daemon, which then ends first."""
    made = []

    def make(*arguments):
        made.append(Cgroup(*arguments))
        return made[-1]

    yield make
    for cgroup in reversed(made):
        cgroup.remove()


@pytest.fixture
def scripted():
    far = ScriptedTarget()
    yield far
    far.close()


@pytest.fixture
def near(target):
    """The shared daemon, for a test that attaches controllers or sets the driver's options."""
    yield target
    target.close_hosts()
    for subsystem in target.rpc("nvmf_get_subsystems"):
        if subsystem["subtype"] == "NVMe":
            target.rpc("nvmf_delete_subsystem", nqn=subsystem["nqn"])
    for controller in target.rpc("bdev_nvme_get_controllers"):
        target.rpc("bdev_nvme_detach_controller", name=controller["name"])
    defaults = {"action_on_timeout": "none", "timeout_us": 0, "bdev_retry_count": 3}
    target.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=10000, **defaults)


@pytest.fixture
def storage(tmp_path):
    with Storage(tmp_path) as made:
        yield made
