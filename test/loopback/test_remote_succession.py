"""An nvlane target ends the connections that nvlane's initiator has given up, and no others."""

from dataclasses import replace

import pytest
from harness import nvme
from harness.relay import Relay
from harness.remote import attach, path, queue_to
from harness.util import wait_until

OLD, NEW = b"o" * 512, b"n" * 512


@pytest.mark.parametrize("ending", ["reset", "kill"])
def test_a_write_that_the_network_delivers_late_does_not_land(subsystem, start_target, ending):
    near = start_target(reactors=1)
    with Relay(subsystem) as relay:
        queue = queue_to(near, relay)
        relay.hold()
        write = queue.submit(nvme.write(0, OLD))
        wait_until(lambda: relay.holding(OLD), "the write is in the network")
        if ending == "reset":
            near.rpc("bdev_nvme_reset_controller", name="Far")
            queue.finish(write)
        else:
            near.process.kill()
            near.process.wait()
            queue = queue_to(near.start(), relay)
        queue.write(0, NEW)
        relay.holding(OLD).deliver()
        assert queue.read(0, 1) == NEW
        near.close_hosts()
        near.stop()


def test_other_controllers_of_the_same_host_stay(target, start_target):
    subsystem = target.export()
    host = {"hostnqn": "nqn.2025-01.org.example:both"}
    near, other = start_target(reactors=1), start_target(reactors=1)
    attach(near, subsystem, **host)
    attach(near, replace(subsystem, address=subsystem.listen()), name="Twin", **host)
    attach(other, subsystem, **host)
    near.rpc("bdev_nvme_reset_controller", name="Far")
    wait_until(lambda: len(subsystem.controllers()) == 3, "each has one controller")
    assert path(near, "Twin")["resets"] == path(other)["resets"] == 0
