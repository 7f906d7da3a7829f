"""adq.py apply and revert, and the state file."""

import fcntl
import json
import signal

import pytest
from machine import ADDRESS, ADDRESS6, ICE_DRIVERS, NET, Machine, insist

APPLY = f"apply -a {ADDRESS} -a {ADDRESS6} -c 1,3,5"
OTHER = f"apply -a {ADDRESS} -p 4421 -c 7,9 --max-rate 10Gbit"
SOMAXCONN = "/proc/sys/net/core/somaxconn"


def tuned(driver="intel-new"):
    """With settings of an admin's, which the driver forgets when the qdisc changes."""
    machine = Machine(driver, cpus=10, queues=8)
    machine.files[f"/proc/irq/{machine.irqs[7]}/smp_affinity_list"] = "2-3"
    machine.files[f"/proc/irq/{machine.irqs[0]}/smp_affinity_list"] = "4"
    machine.files[f"{NET}/queues/tx-6/xps_rxqs"] = "0003"
    machine.coalescing[2]["rx-usecs"] = "8"
    return machine


def fail_at(machine, number):
    start = len(machine.changes)
    machine.before_change = lambda line: insist(len(machine.changes) != start + number, "refused by the test")


@pytest.mark.parametrize("driver", ICE_DRIVERS)
@pytest.mark.parametrize(
    "line", [APPLY, OTHER, "apply --side host -a 192.0.2.9 -c 1", "apply --baseline -i eth0"]
)
def test_apply_can_be_repeated_and_reverted(adq, state_file, driver, line):
    machine = tuned(driver)
    before = machine.settings()
    adq(machine, "check" + line.removeprefix("apply"), 1)
    adq(machine, line)
    adq(machine, "check")

    machine.changes.clear()
    assert "settings changed: 0" in adq(machine, line).output
    assert not adq(machine, "plan" + line.removeprefix("apply")).commands
    assert not machine.changes

    adq(machine, "revert")
    assert machine.settings() == before
    assert not state_file.exists()
    assert "nothing to revert" in adq(machine, "revert").output


def test_apply_runs_what_plan_printed_with_the_new_irq_numbers(adq):
    machine = Machine()
    plan, done = adq(machine, "plan" + APPLY.removeprefix("apply")), adq(machine, APPLY)
    assert [line for line in plan.commands if "/irq/" not in line] == [
        line for line in done.commands if "/irq/" not in line
    ]
    assert machine.affinities() == ["7,9,11,13,15"] * 2 + ["1", "3", "5"]
    assert machine.xps() == [1, 2, 4, 8, 16] and machine.inline_fd is True


@pytest.mark.parametrize("earlier", [None, OTHER], ids=["first", "second"])
def test_a_failure_at_any_step_is_rolled_back(adq, state_file, earlier):
    machine = tuned()
    pristine = machine.settings()
    if earlier:
        adq(machine, earlier)
    before, recorded = machine.settings(), earlier and state_file.read_text()
    rehearsal = len(machine.changes)
    adq(machine, APPLY)
    steps = len(machine.changes) - rehearsal
    adq(machine, "revert")
    if earlier:
        adq(machine, earlier)
    assert steps > 25

    for step in range(1, steps + 1):
        fail_at(machine, step)
        errors = adq(machine, APPLY, 2).errors
        assert "failed: " in errors and "Everything is rolled back" in errors
        assert machine.settings() == before, f"step {step}"
        assert state_file.read_text() == recorded if earlier else not state_file.exists()
    adq(machine, "revert")
    assert machine.settings() == pristine


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_rolls_back_and_a_second_does_not_stop_that(adq, number):
    machine = tuned()
    before = machine.settings()
    machine.before_change = lambda line: "/irq/" in line and signal.raise_signal(number)
    assert f"interrupted by {number.name}" in adq(machine, APPLY, 2).errors
    assert machine.settings() == before


def test_the_state_file_is_ahead_of_every_change(adq, state_file):
    """As if apply were killed after each change in turn."""
    machine = tuned()
    before, saved = machine.settings(), []
    machine.before_change = lambda line: saved.append(state_file.read_text())
    adq(machine, APPLY)
    assert json.loads(saved[0])["format"] == 1
    for count, text in enumerate(saved, start=1):
        victim = tuned()
        for line in machine.changes[:count]:
            victim.write(*line.split(" ", 1)) if line.startswith("/") else victim.run(*line.split())
        state_file.write_text(text)
        state_file.chmod(0o644)
        adq(victim, "revert")
        assert victim.settings() == before, machine.changes[count - 1]


def test_a_failed_rollback_leaves_the_rest_to_revert(adq):
    machine = tuned()
    before = machine.settings()
    machine.refuse("ipv6|qdisc del dev eth0 root")
    assert "The rollback failed too" in adq(machine, APPLY, 2).errors
    assert machine.files[SOMAXCONN] == "128"
    assert "revert can be run again" in adq(machine, "revert", 2).errors
    machine.refuse("nothing")
    adq(machine, "revert")
    assert machine.settings() == before


def test_a_change_that_does_not_hold_is_a_failure(adq):
    machine = Machine()
    machine.write = lambda path, text: None
    assert "the change did not hold" in adq(machine, APPLY, 2).errors
    assert machine.irqbalance


@pytest.mark.parametrize("last", [OTHER, "apply --baseline -i eth0", f"{APPLY} -p 4421"])
def test_a_new_plan_leaves_nothing_of_the_old_one(adq, last):
    direct, machine = tuned(), tuned()
    before = machine.settings()
    adq(direct, last)
    expected = direct.settings()
    adq(direct, "revert")

    adq(machine, APPLY)
    adq(machine, last)
    assert machine.settings() == expected
    adq(machine, "check")
    adq(machine, "revert")
    assert machine.settings() == before


def test_a_new_port_does_not_disturb_the_classes(adq):
    machine = Machine()
    adq(machine, APPLY)
    commands = adq(machine, f"{APPLY} -p 4420 -p 4421").commands
    assert len(commands) == 2 and all("dst_port 4421" in line for line in commands)


def test_what_another_nic_refuses_is_left_out(adq):
    machine = Machine("ixgbe", queues=4)
    before = machine.settings()
    machine.refuse("ethtool -C|/irq/101/")
    done = adq(machine, APPLY)
    assert "left out: the coalescing of eth0: `ethtool -C" in done.output
    assert "left out: the IRQ affinity of eth0 queue 1" in done.output
    assert machine.affinities() == ["1", "0-15", "5", "1"]
    assert "left out: the coalescing" in adq(machine, "check").output
    adq(machine, "revert")
    assert machine.settings() == before


@pytest.mark.parametrize("when", ["before", "after"])
def test_other_filters_survive(adq, when):
    machine = Machine()
    foreign = {
        "protocol": "all",
        "pref": 1 if when == "before" else 9,
        "kind": "bpf",
        "options": {"handle": 1},
    }
    if when == "before":
        machine.hook, machine.filters = "clsact", [foreign]
    adq(machine, APPLY)
    if when == "after":
        machine.filters.append(foreign)
    assert len(machine.filters) == 3
    adq(machine, "revert")
    assert machine.hook and machine.filters == [foreign]


def test_another_root_qdisc_is_not_replaced(adq):
    machine = Machine()
    machine.root = {"kind": "htb", "handle": "1:", "root": True, "options": {}}
    assert "Remove it first: tc qdisc del dev eth0 root" in adq(machine, APPLY, 2).errors
    assert not machine.changes
    adq(machine, "apply --baseline -i eth0")
    assert machine.root["kind"] == "htb"


def test_a_sysctl_stays_until_the_last_interface_is_reverted(adq):
    machine = Machine()
    before = machine.settings()
    machine.files["/sys/class/net/eth1/speed"] = ""
    machine.coalesces = False  # The model would answer for eth0.
    adq(machine, "apply --baseline -i eth0")
    adq(machine, "apply --baseline -i eth1")
    adq(machine, "revert -i eth0")
    assert machine.files[SOMAXCONN] == "4096" and machine.affinities()[0] == "0-15"
    adq(machine, "revert -i eth1")
    del machine.files["/sys/class/net/eth1/speed"]
    assert machine.settings() == before


def test_revert_after_the_interface_has_gone(adq, state_file):
    machine = Machine("veth", queues=8)
    adq(machine, f"{APPLY} --classes software")
    machine.files = {path: text for path, text in machine.files.items() if not path.startswith(NET)}
    machine.coalesces = False
    adq(machine, "revert")
    assert machine.files[SOMAXCONN] == "128" and not state_file.exists()


def test_a_second_run_is_kept_out(adq, state_file):
    machine = Machine()
    state_file.parent.mkdir()
    with open(f"{state_file}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for line in APPLY, "revert":
            assert "another adq.py is at work" in adq(machine, line, 2).errors
    assert not machine.changes


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"format": 1', '"format": 2', "has format 2, not 1"),
        ("net:[1]", "net:[2]", "another network namespace"),
        ('"KernelFile"', '"Unknown"', "is damaged"),
        ("{", "", "is damaged"),
    ],
)
def test_a_state_file_that_does_not_fit_is_left_alone(adq, state_file, old, new, complaint):
    machine = Machine()
    adq(machine, APPLY)
    state_file.write_text(text := state_file.read_text().replace(old, new))
    machine.changes.clear()
    for line in APPLY, "revert", "check":
        assert complaint in adq(machine, line, 2).errors
    assert not machine.changes and state_file.read_text() == text


def test_a_state_file_that_others_can_write_or_of_an_earlier_boot_is_not_used(adq, state_file):
    machine = Machine()
    adq(machine, APPLY)
    state_file.chmod(0o666)
    assert "not trusted" in adq(machine, "revert", 2).errors
    state_file.chmod(0o644)
    machine.files["/proc/sys/kernel/random/boot_id"] = "second boot"
    assert "nothing to revert" in adq(machine, "revert").output
