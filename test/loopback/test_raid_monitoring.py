"""What admins and hosts see of an array's state."""

import re
import sys

from harness.arrays import Array
from harness.monitoring import key, scrape, with_metrics
from harness.nvme import Log
from harness.target import nvlane_client
from harness.util import MIB, REPO

RELIABILITY, RELIABILITY_EVENT = 1 << 2, Log.SMART << 16 | 1


def views(target):
    top = target.cli([sys.executable, str(REPO / "scripts/top.py")], "--once -d 0.1").stdout
    return target.cli(nvlane_client(), "ls disks").stdout, top


def warnings(controller):
    return controller.log(Log.SMART, 512)[0]


def test_a_mirror_is_seen_to_degrade_and_to_recover(start_target):
    target = with_metrics(start_target)
    array = Array(target, [target.malloc(64 * MIB, name="a"), target.null(64 * MIB, name="b")])
    Array(target, [target.null(name="c")], "raid0", name="stripe")
    Array(target, ["late"], "concat", name="waiting")
    controller, labels = target.export(array.name).connect(), {"array": "array", "level": "raid1"}
    array.wait_whole()
    assert not warnings(controller)

    request = controller.watch(RELIABILITY)
    target.rpc("bdev_null_delete", name="b")
    assert controller.admin.finish(request).result == RELIABILITY_EVENT
    assert warnings(controller) == RELIABILITY
    array.wait_member("b", "missing")
    tree, top = views(target)
    assert re.search(
        r"a: malloc, .*, member of array\n.*array: raid1, .*, degraded, 1/2 members, WARNING: b is missing\n",
        tree,
    )
    assert re.search(r"stripe: raid0, .*, online, 1/1 members\n", tree)
    assert re.search(
        r"^array +raid1 +degraded +1/2 +- +b is missing\nwaiting +concat +configuring +0/1 .*\nstripe +raid0 +online",
        top,
        re.MULTILINE,
    )
    page = scrape(target)
    assert [page[key(f"nvlane_array_{name}", **labels)] for name in ("members", "current_members")] == [2, 1]
    assert page[key("nvlane_array_current_members", array="stripe", level="raid0")] == 1
    assert page[key("nvlane_array_member_state", array="array", slot=1, bdev="", state="missing")]
    assert not any(name.startswith("nvlane_drive") for name, _ in page)

    array.rpc("set_options", process_max_bandwidth_mb_sec=1)
    array.add(target.null(64 * MIB, name="new"))
    array.wait_for(lambda row: row.get("process", {}).get("progress", {}).get("blocks"), "rebuilds")
    assert all(re.search(r"degraded.* rebuild of new \d+%", view) for view in views(target))
    page = scrape(target)
    done, size = (
        page[key(f"nvlane_array_process_{name}_bytes", array="array", process="rebuild")]
        for name in ("done", "size")
    )
    assert 0 < done < size == 64 * MIB and warnings(controller) == RELIABILITY

    array.rpc("set_options", process_max_bandwidth_mb_sec=0)
    array.wait_whole()
    assert not warnings(controller)
    controller.io_queue().write(0, b"x" * 1024)  # which the null disk forgets
    array.scrub()
    assert all("blocks differ (2)" in view for view in views(target))
    page = scrape(target)
    assert page[key("nvlane_array_scrub_differing_blocks", **labels)] == 2
    assert page[key("nvlane_array_current_members", **labels)] == 2
    assert not any("process" in name for name, _ in page)
    target.close_hosts()
