"""Which deaths of the guest earn another boot. A script stands in for vm-run, except in the last two tests."""

import subprocess
import sys
import warnings

import pytest
import vm

# From a guest that changed a static key in a loop, with VM_RUN_THREADS=multi.
STALE_INT3 = """\
[   13.269703] Oops: int3: 0000 [#1] PREEMPT SMP NOPTI
[   13.270432] RIP: 0010:try_to_wake_up+0xdf/0x680
[   13.270832] Code: 74 ab c7 43 1c 00 00 00 00 8b 6b 14 e9 <8d> 01 00 00 b8 01 00 00 00 eb 97
"""
TRUE_INT3 = STALE_INT3.replace("e9 <", "cc <")
PAGE_FAULT = STALE_INT3.replace("int3: ", "")
EARLY_DEATH = "vm-run: the guest died before the command began\n"

# It insists on a clean folder, soils it, and ends as the next of its endings says.
STAND_IN = """#!{python}
import sys
from pathlib import Path

if "--fetch" in sys.argv:
    sys.exit()
share, image, console = (Path(sys.argv[sys.argv.index(o) + 1]) for o in ("--share", "--nvme", "--console"))
assert sorted(share.iterdir()) == [image, share / "input"]
assert image.read_bytes() == bytes(1 << 20) and (share / "input").read_text() == "given"
boots = Path(__file__).with_name("boots")
status, log = {endings!r}[len(boots.read_text())]
boots.write_text(boots.read_text() + "x")
for path in (image, share / "input", share / "output"):
    path.write_text("soiled")
console.write_text(log)
sys.exit(status)
"""


@pytest.mark.parametrize(
    "endings",
    [
        pytest.param([(0, "")], id="success"),
        pytest.param([(125, STALE_INT3), (125, EARLY_DEATH), (0, "")], id="third time lucky"),
        pytest.param([(125, STALE_INT3)] * 3, id="no fourth boot"),
        pytest.param([(125, EARLY_DEATH), (1, "")], id="then the scenario fails"),
        pytest.param([(1, STALE_INT3)], id="the scenario failed first"),
        pytest.param([(124, "")], id="timeout"),
        pytest.param([(125, "")], id="vm-run refuses"),
        pytest.param([(125, TRUE_INT3)], id="true int3"),
        pytest.param([(125, PAGE_FAULT + STALE_INT3)], id="another oops came first"),
    ],
)
def test_only_the_emulators_faults_earn_another_boot(tmp_path, monkeypatch, endings):
    stand_in, boots, share = tmp_path / "vm-run", tmp_path / "boots", tmp_path / "share"
    stand_in.write_text(STAND_IN.format(python=sys.executable, endings=[*endings, (0, "")]))
    stand_in.chmod(0o755)
    monkeypatch.setattr(vm, "VM_RUN", stand_in)
    boots.touch()
    share.mkdir()
    (share / "input").write_text("given")
    guest = vm.Guest(share)
    guest.add_drive(mib=1)

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if endings[-1][0]:
            with pytest.raises(AssertionError, match="its logs are in"):
                guest.run("any", needs_target=False)
        else:
            guest.run("any", needs_target=False)
    assert len(boots.read_text()) == len(endings)
    assert sum("from clean drives" in str(warning.message) for warning in said) == len(endings) - 1


def console_of_dead_guest(folder, *arguments):
    vm.require_guest()
    command = [vm.VM_RUN, "--cpus", "1", "--console", folder / "console", *arguments]
    assert subprocess.call(command, timeout=400) == vm.VM_RUN_FAILED
    return (folder / "console").read_text(errors="replace")


def test_a_real_death_during_boot_is_recognised(tmp_path):
    console = console_of_dead_guest(tmp_path, "--mem", "70", "--", "true")
    assert "before its command began" in vm.emulator_fault(console)


def test_a_real_panic_under_the_command_is_not_excused(tmp_path):
    console = console_of_dead_guest(tmp_path, "--", "sh", "-c", "echo c >/proc/sysrq-trigger")
    assert "sysrq triggered crash" in console and not vm.emulator_fault(console)
