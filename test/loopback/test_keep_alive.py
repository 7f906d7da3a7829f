"""Keep Alive and its timeout."""

import json
import time

import pytest
from harness import nvme
from harness.nvme import Feature
from harness.target import nvlane_client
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


def test_a_host_may_connect_its_queues_slowly_before_its_first_keep_alive(subsystem):
    """As Linux does up to 6.6: it prepares all queues, connects them, and only then starts Keep Alive."""
    slow, silent = subsystem.connect(kato=600_000), subsystem.connect(kato=600_000)
    for controller in slow, silent:
        controller.set_feature(Feature.KEEP_ALIVE_TIMER, 1500)
        controller.set_feature(Feature.NUMBER_OF_QUEUES, 0x70007)
    time.sleep(1.7)
    silent_io = silent.io_queue()
    for _ in range(8):
        slow.io_queue().write(0, bytes(512))
        time.sleep(0.22)
    slow.admin.run(nvme.keep_alive())
    silent_io.wait_closed()


def granted(subsystem, asked):
    return subsystem.connect(kato=asked).get_feature(Feature.KEEP_ALIVE_TIMER)


def test_by_default_a_host_gets_the_timeout_that_it_asks_for_and_a_quiesce_time(own_target):
    subsystem = own_target().export()
    assert [granted(subsystem, asked) for asked in (3000, 5000, 15_000)] == [3000, 5000, 15_000]
    assert (subsystem.connect().identify().cqt, subsystem.discovery().identify().cqt) == (30_000, 1)


def test_applying_a_file_changes_the_timeouts_of_later_hosts(own_target, tmp_path):
    target = own_target(transport={"kas": 100, "min_kato": 10_000})
    subsystem = target.export()
    earlier = subsystem.connect(kato=51_000)
    assert granted(subsystem, 5000) == 10_000
    call = {"method": "nvmf_create_transport", "params": {"trtype": "tcp", "cqt": 2000}}
    (tmp_path / "file").write_text(json.dumps({"subsystems": [{"subsystem": "nvmf", "config": [call]}]}))
    target.cli(nvlane_client(), f"apply_config {tmp_path / 'file'}")
    assert (granted(subsystem, 5000), subsystem.connect().identify().cqt) == (5000, 2000)
    assert earlier.get_feature(Feature.KEEP_ALIVE_TIMER) == 60_000
    assert target.rpc("nvmf_get_transports")[0]["kas"] == 1


@pytest.mark.parametrize(
    ("version", "stored", "kept"),
    [(1, (100, 10_000), (1, 0)), (1, (100, 8000), None), (2, (100, 10_000), None)],
)
def test_only_the_defaults_that_the_last_release_stored_are_replaced(restart, version, stored, kept):
    params = {"trtype": "TCP", "kas": stored[0], "min_kato": stored[1]}
    calls = [{"method": "nvmf_create_transport", "params": params}]
    restart.path.write_text(json.dumps({"format": "nvlane state", "version": version, "calls": calls}))
    (transport,) = restart().rpc("nvmf_get_transports")
    assert (transport["kas"], transport["min_kato"]) == (kept or stored)
