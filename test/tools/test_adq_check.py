"""adq.py check: each mismatch is named, with its fix."""

import shlex

import pytest
from machine import ADDRESS, NET, SOCKET, Machine


@pytest.fixture
def machine(adq):
    machine = Machine(kernel="6.13.0")
    machine.run_target(cores=(1, 3, 5, 7))
    adq(machine, f"apply -s {SOCKET}")
    assert "everything matches" in adq(machine, "check").output
    machine.changes.clear()
    return machine


def findings(adq, machine, options=""):
    lines = adq(machine, f"check {options}", 1).commands
    assert not machine.changes
    assert all(line.startswith("    fix: ") for line in lines[1::2])
    return {
        problem: fix.removeprefix("    fix: ") for problem, fix in zip(lines[::2], lines[1::2], strict=True)
    }


def give_queues(placement, *napi_ids):
    for reactor, napi_id in zip(placement["reactors"], napi_ids, strict=True):
        reactor.update(connections=1, queues=[{"napi_id": napi_id, "connections": 1}] if napi_id else [])


def test_a_missing_filter_and_its_fix(adq, machine):
    machine.filters.clear()
    ((problem, fix),) = findings(adq, machine).items()
    assert problem == f"port 4420 has no filter for {ADDRESS} on eth0"
    machine.run(*shlex.split(fix.partition("or: ")[2]))
    adq(machine, "check")


def test_a_listener_that_moved(adq, machine):
    machine.run_target(cores=(1, 3, 5, 7), listeners=[(ADDRESS, 4421)])
    assert set(findings(adq, machine)) == {
        f"port 4421 has no filter for {ADDRESS} on eth0",
        f"the filter for port 4420 of {ADDRESS} is left over from an earlier plan",
    }


def test_a_filter_that_fell_out_of_the_hardware(adq, machine):
    machine.filters[0]["options"]["not_in_hw"] = True
    ((problem, fix),) = findings(adq, machine).items()
    assert "not_in_hw" in problem and "tc filter del" in fix and "&& tc filter add" in fix


def test_a_filter_as_an_older_tc_shows_it(adq, machine):
    del machine.filters[0]["options"]["hw_tc"]
    machine.filters[0]["options"]["classid"] = ":ffe1"
    adq(machine, "check")


def test_settings_that_drifted_are_named_and_apply_mends_them(adq, machine):
    machine.irqbalance, machine.inline_fd = True, False
    machine.files["/proc/sys/net/core/somaxconn"] = "128"
    machine.files[f"/proc/irq/{machine.irqs[3]}/smp_affinity_list"] = "0"
    machine.files[f"{NET}/queues/tx-2/xps_rxqs"] = "0000"
    machine.answers["--show-priv-flags"]["fw-lldp-agent"] = "on"
    machine.coalescing[4]["rx-usecs"] = "50"
    found = findings(adq, machine)
    assert len(found) == 7
    assert found["irqbalance is running, not stopped"].endswith("systemctl stop irqbalance")
    assert found["net.core.somaxconn is 128, not 4096"].endswith("sysctl -w net.core.somaxconn=4096")
    assert f"echo 3 > /proc/irq/{machine.irqs[3]}/" in found["the IRQ affinity of eth0 queue 3 is 0, not 3"]
    assert len(adq(machine, f"apply -s {SOCKET}").commands) == 7
    adq(machine, "check")


def test_lost_classes_are_one_finding(adq, machine):
    machine.root = machine.inline_fd = None
    machine.build_queues(16)
    assert list(findings(adq, machine)) == ["eth0 has no traffic classes"]


def test_the_fix_repeats_the_options_of_the_last_apply(adq, machine):
    adq(machine, f"apply -s {SOCKET} -p 4420 -c 1,3,5,7 --default-queues 4 --max-rate 2.5Gbit")
    applied = machine.settings()
    machine.root["options"]["max_rate"] = [0, 1]
    machine.changes.clear()
    (fix,) = findings(adq, machine).values()
    adq(machine, fix.removeprefix("adq.py "))
    assert machine.settings() == applied


def test_the_targets_options(adq, machine):
    machine.run_target(cores=(1, 3, 5, 7), priority=0, mode=0)
    (mode, mode_fix), (priority, priority_fix) = findings(adq, machine).items()
    assert "placement mode is 0, not 1" in mode and mode_fix.endswith("sock_impl_set_options -i posix -p 1")
    assert "sock_priority is 0, not 1" in priority and priority_fix.endswith("-t tcp -y 1")


def test_polling_that_is_off_or_unavailable(adq, machine):
    reactors = machine.target["sock_get_placement"]["reactors"]
    reactors[0]["polling"] = reactors[1]["polling"] = "off"
    reactors[3]["polling"] = "unavailable"
    assert set(findings(adq, machine)) == {
        "busy polling is off on core 0-1",
        "busy polling is unavailable on core 3",
        "net.core.busy_read is 0, not 1",
    }


def test_other_cores_and_ports_than_the_targets(adq, machine):
    found = findings(adq, machine, f"-s {SOCKET} -c 1,3 -p 4420 -p 4421")
    assert "the target has 4 reactors on CPU 1,3,5,7, but the plan is for CPU 1,3" in found
    assert f"the target does not listen on port 4421 of {ADDRESS}" in found


def test_shared_queues_idle_reactors_and_strays(adq, machine):
    placement = machine.target["sock_get_placement"]
    give_queues(placement, 515, 516, 517, 518)
    machine.napi_ids = {513 + queue: queue for queue in range(6)}
    machine.deferral = dict(zip(machine.napi_ids, machine.deferral.values(), strict=True))
    adq(machine, "check")

    give_queues(placement, 518, 518, 513, 0)
    placement["idle_reactors"] = [3]
    assert set(findings(adq, machine)) == {
        "two reactors poll queue 5: cores 0-1",
        "connections arrive on queue 0, which is outside the target's class",
        "the reactor on core 3 has no NIC queue",
    }
    machine.napi_ids = {}
    assert "two reactors poll the queue with NAPI ID 518: cores 0-1" in findings(adq, machine)


def test_connections_without_a_queue(adq, machine):
    give_queues(machine.target["sock_get_placement"], 0, 0, 0, 0)
    assert list(findings(adq, machine)) == ["no connection has a NAPI ID, so there is no queue to poll"]


def test_the_baseline_wants_no_classes_and_no_placement(adq, machine):
    found = findings(adq, machine, f"-s {SOCKET} --baseline")
    assert {"eth0 still has traffic classes", "the target's placement mode is 1, not 0"} <= set(found)


def test_the_last_line_names_what_was_left_out(adq):
    machine = Machine("virtio_net")
    machine.refuse("smp_affinity_list 3$")
    adq(machine, "apply -i eth0 -c 1,3")
    output = adq(machine, "check").output
    verdict = output.splitlines()[-1]
    assert "everything matches" not in output and verdict.startswith("# mismatches: 0; left out: ")
    for name in (
        "traffic classes and filters",
        "interrupt suspension",
        "IRQ affinity of eth0 queue 1",
        "running target",
    ):
        assert name in verdict


def test_the_automatic_mode_will_do_where_interrupts_can_be_suspended(adq, machine):
    placement = machine.run_target(cores=(1, 3, 5, 7), mode=4)
    reactors = placement["reactors"]
    for reactor in reactors:
        reactor["polling"] = "off"
    assert "everything matches" in adq(machine, "check").output

    give_queues(placement, 515, 516, 517, 517)
    for reactor in reactors:
        reactor["busy_connections"] = 1
    reactors[0].update(polling="socket", suspending_queues=[515])
    assert set(findings(adq, machine)) == {
        "interrupts are not suspended on core 1",
        "two reactors share the queue with NAPI ID 517: cores 2-3",
    }
    machine.has_napi_settings = False
    assert findings(adq, machine)["busy polling is off on core 1-3"].endswith("-i posix -p 1")
