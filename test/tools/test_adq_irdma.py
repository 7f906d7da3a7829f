"""adq.py on a port that has ice's RDMA driver bound to it."""

import pytest
from machine import ADDRESS, NET, Machine

TARGET = f"-a {ADDRESS} -c 1,3,5"
UNBIND = f"echo ice.roce.0 > {NET}/device/ice.roce.0/driver/unbind"


def test_each_command_says_how_to_unbind_it_and_apply_changes_nothing(adq):
    machine = Machine("in-tree")
    machine.bind_irdma()
    assert UNBIND in adq(machine, f"plan {TARGET}").starting("# irdma is bound to eth0")[0]
    problem, fix, *_ = adq(machine, f"check {TARGET}", 1).commands
    assert "irdma" in problem and fix.endswith(UNBIND)
    assert UNBIND in adq(machine, f"apply {TARGET}", 2).errors
    assert not machine.changes
    machine.unbind_irdma()
    assert "irdma" not in adq(machine, f"apply {TARGET}").output


@pytest.mark.parametrize("removal", ["revert", "apply --baseline -i eth0", f"apply {TARGET} --classes none"])
def test_classes_that_are_in_place_work_but_cannot_be_removed(adq, removal):
    machine = Machine("in-tree")
    adq(machine, f"apply {TARGET}")
    machine.bind_irdma()
    machine.changes.clear()
    adq(machine, f"apply {TARGET}")
    adq(machine, "check")
    assert UNBIND in adq(machine, removal, 2).errors
    assert not machine.changes


@pytest.mark.parametrize("classes", ["software", "none"])
def test_it_is_no_obstacle_without_classes_in_hardware(adq, classes):
    machine = Machine("in-tree")
    machine.bind_irdma()
    assert "irdma" not in adq(machine, f"apply {TARGET} --classes {classes}").output
    adq(machine, "revert")


@pytest.mark.parametrize(("driver", "is_named"), [("intel-old", True), ("mlx5_core", False)])
def test_an_rdma_device_alone_counts_only_on_ice(adq, driver, is_named):
    machine = Machine(driver)
    machine.answers["-k"]["hw-tc-offload"] = "off"
    machine.files[f"{NET}/device/infiniband/rdma0/node_type"] = "1: CA"
    assert ("modprobe -r irdma" in adq(machine, f"plan {TARGET} --classes hardware").output) == is_named
