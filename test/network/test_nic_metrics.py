"""NIC queues in the metrics and in top.py."""

import sys

from harness.generator import Generator
from harness.monitoring import key, scrape, with_metrics
from harness.target import sock_options
from harness.util import REPO, free_port, wait_until
from harness.veth import TARGET_ADDRESS, Veth


def test_each_reactor_shows_its_nic_queues(start_target):
    with Veth() as veth:
        veth.use_queues(1)
        target = with_metrics(start_target, startup=sock_options(enable_placement_id=1))
        subsystem = target.export(target.null(), address=(TARGET_ADDRESS, free_port()))

        def only_place():
            places = {(row["core"], row["napi_id"]) for row in subsystem.qpairs()}
            return len(places) == 1 and places.pop()

        with Generator(subsystem, "-y -c 2 -q 1", veth.on_host):
            core, napi_id = wait_until(only_place, "one reactor has it all")
            series = key("nvlane_nic_queue_connections", core=core, napi_id=napi_id)
            wait_until(lambda: scrape(target).get(series) == 3, "the metrics say so")
            assert scrape(target)[key("nvlane_reactor_nic_queues", core=core)] == 1
            top = target.cli([sys.executable, str(REPO / "scripts/top.py")], "--once -d 0.1")
            assert f" {napi_id}(3)\n" in top.stdout
