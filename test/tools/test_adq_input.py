"""Bad input to adq.py, and the way it runs commands."""

import subprocess
import sys

import pytest
from harness.util import REPO
from machine import ADDRESS, SOCKET, Machine
from nvlane.adq import system
from nvlane.client import Failure

GOOD = f"-a {ADDRESS} -c 1,3"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("", "give --interface or --address"),
        ("-i eth0", "give --cores"),
        ("-i eth9 -c 1", "there is no interface eth9. There are: eth0, lo"),
        ("-i ../eth0 -c 1", "is not the name of an interface"),
        ("-a 192.0.2.300 -c 1", "does not appear to be an IPv4 or IPv6 address"),
        ("-a 192.0.2.7 -c 1", "no interface has the address 192.0.2.7"),
        (f"{GOOD} -a 192.0.2.7", "eth0 does not have the address 192.0.2.7"),
        ("-a 127.0.0.1 -c 1", "loopback, which has no NIC queues"),
        (f"{GOOD} -p 0", "is not a number from 1 to 65535"),
        (f"{GOOD} -p 65536", "is not a number from 1 to 65535"),
        (f"{GOOD} --priority 16", "is not a number from 1 to 15"),
        ("-i eth0 -c 3-1", "is not a list of CPUs"),
        ("-i eth0 -c 1,,2", "is not a list of CPUs"),
        ("-i eth0 -c 0-999999", "is not a list of CPUs"),
        ("-i eth0 -c 0x0", "names no CPU"),
        ("-i eth0 -c [15-17]", "CPU 16-17 is not online"),
        ("-i eth0 -c 0xffff", "has 16 queues, but 2 default queues and 16 cores need 18"),
        ("-i eth0 -c 1-5 --default-queues 3", "the smaller must be a power of two"),
        (f"{GOOD} --max-rate 10", "is not a rate"),
        (f"{GOOD} --max-rate 600Kbit", "in steps of 500Kbit"),
        (f"{GOOD} --max-rate 200Gbit", "more than the link of eth0 carries, 100Gbit"),
        (f"{GOOD} --min-rate 2Gbit --max-rate 1Gbit", "--min-rate is above --max-rate"),
        (f"{GOOD} --baseline --max-rate 1Gbit", "--baseline has no traffic classes"),
        ("--side host -c 1", "give --address"),
        ("--side host -a 0.0.0.0 -c 1", "not a wildcard"),
        (f"--side host {GOOD} -s {SOCKET}", "-s is for the target's side"),
        (f"{GOOD} -s {SOCKET}", "cannot connect to"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(adq, state_file, options, complaint):
    machine = Machine()
    assert complaint in adq(machine, f"apply {options}", 2).errors
    assert not machine.changes and not state_file.exists()


def test_nics_that_cannot_do_it(adq):
    assert "has one queue" in adq(Machine("e1000", queues=1), f"plan {GOOD}", 2).errors
    assert (
        "cannot switch on hw-tc-offload" in adq(Machine("veth"), f"plan {GOOD} --classes hardware", 2).errors
    )


def test_targets_that_give_nothing_to_go_on(adq):
    machine = Machine()
    placement = machine.run_target(listeners=())
    assert "has no such TCP listener" in adq(machine, f"plan -s {SOCKET}", 2).errors
    del placement["reactors"]
    assert "cannot make sense of the answers" in adq(machine, f"plan -s {SOCKET}", 2).errors


def test_only_changes_need_root(adq):
    machine = Machine()
    machine.is_root_user = False
    adq(machine, f"plan {GOOD}")
    adq(machine, f"check {GOOD}", 1)
    for line in f"apply {GOOD}", "revert":
        assert "needs root" in adq(machine, line, 2).errors


def test_commands_get_no_shell_and_a_bounded_wait(monkeypatch):
    assert system.System().run("echo", "$HOME;", "*").output == "$HOME; *\n"
    with pytest.raises(Failure, match="there is no no-such-tool here"):
        system.System().run("no-such-tool")
    monkeypatch.setattr(system, "COMMAND_SECONDS", 0.1)
    with pytest.raises(Failure, match="did not end within 0.1 s"):
        system.System().run("sleep", "30")


def test_the_script_runs_on_the_standard_library(tmp_path):
    argv = [
        sys.executable,
        "-S",
        REPO / "scripts/adq.py",
        "plan",
        "-s",
        tmp_path / "none",
        "--state",
        tmp_path / "state",
    ]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=20, check=False)
    assert done.returncode == 2
    assert done.stderr.startswith("adq.py: cannot connect to") and "Traceback" not in done.stderr
