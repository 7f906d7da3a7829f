"""Keep Alive and its timeout."""

import time

import pytest
from harness import nvme
from harness.nvme import Feature
from harness.util import wait_until

TRANSPORT = {"min_kato": 500, "kas": 1}


@pytest.mark.parametrize(("asked", "granted"), [(0, 0), (1, 500), (5000, 5000), (5001, 5100)])
def test_the_timeout_is_raised_to_the_minimum_and_rounded_up(subsystem, asked, granted):
    controller = subsystem.connect(kato=asked)
    assert controller.get_feature(Feature.KEEP_ALIVE_TIMER) == granted
    assert controller.identify().kas == 1


def test_a_silent_host_loses_all_its_queues_but_not_early(subsystem):
    untimed = subsystem.connect(kato=0).io_queue()
    start = time.monotonic()
    controller, discovery = subsystem.connect(kato=1000), subsystem.discovery(kato=1000)
    io = controller.io_queue()
    io.wait_closed()
    assert time.monotonic() - start >= 0.95
    controller.admin.wait_closed()
    discovery.admin.wait_closed()
    wait_until(lambda: len(subsystem.controllers()) == 1, "the controller is gone")
    assert untimed.read(0, 1) == bytes(512)


def test_keep_alive_keeps_both_kinds_of_controller(subsystem):
    controller, discovery = subsystem.connect(kato=3000), subsystem.discovery(kato=3000)
    io = controller.io_queue()
    end = time.monotonic() + 3.7
    while time.monotonic() < end:
        controller.admin.run(nvme.keep_alive())
        discovery.admin.run(nvme.keep_alive())
        time.sleep(0.1)
    assert io.read(0, 1) == bytes(512)
    assert len(discovery.discover()) == 1


def test_set_features_changes_the_timeout(subsystem):
    controller = subsystem.connect(kato=600_000)
    controller.set_feature(Feature.KEEP_ALIVE_TIMER, 650)
    assert controller.get_feature(Feature.KEEP_ALIVE_TIMER) == 700
    controller.admin.wait_closed()
