"""Which drives the Debian package binds at boot, from the daemon's own files and a made-up sysfs."""

import importlib.util
import json

import pytest
from harness.util import REPO

spec = importlib.util.spec_from_file_location("bind_drives", REPO / "packaging/bind_drives.py")
bind_drives = importlib.util.module_from_spec(spec)
spec.loader.exec_module(bind_drives)


def record(name, bus, serial=None):
    params = {"name": name, "trtype": "PCIe", "traddr": f"0000:{bus:02x}:00.0"}
    seen = {"seen": {"identity": f"1b36 Model, serial {serial}"}} if serial else {}
    return {"object": ["controller", name], "method": "bdev_nvme_attach_controller", "params": params} | seen


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    """The kernel has drives A to D on buses 1 to 4. Bus 5 has a drive with no driver, and 6 one that is bound."""
    monkeypatch.setattr(bind_drives, "wait_for_probes", lambda _: None)
    devices = tmp_path / "devices"
    for bus in range(1, 7):
        (devices / f"0000:0{bus}:00.0/nvme/nvme0").mkdir(parents=True)
    for bus, serial in enumerate("ABCD", start=1):
        (devices / f"0000:0{bus}:00.0/nvme/nvme0/serial").write_text(f"{serial}    \n")
    (devices / "0000:06:00.0/driver").symlink_to("../vfio-pci")

    def settings(flags="", **given):
        return bind_drives.settings(
            {"NVLANE_FLAGS": f"--state-file {tmp_path}/state -m 3 {flags}"} | given, devices
        )

    return settings


def buses(settings):
    return [int(address[5:7]) for address in settings["PCI_ALLOWED"].split()]


def test_drives_are_found_by_their_serial_numbers(chosen, tmp_path):
    calls = [record("same", 1, "A"), record("moved", 3, "B"), record("replaced", 4, "X")]
    calls += [record("driverless", 5, "Y"), record("bound", 6, "Z"), record("missing", 7, "W")]
    (tmp_path / "state").write_text(json.dumps({"calls": calls}))
    assert buses(chosen()) == [1, 2, 5] and "NRHUGE" in chosen()
    assert chosen(PCI_ALLOWED="0000:04:00.0", HUGEMEM="64") == {"PCI_ALLOWED": "0000:04:00.0"}
    assert "NRHUGE" not in chosen(DRIVER_OVERRIDE="uio_pci_generic")


def test_neither_a_second_port_nor_a_drive_that_is_still_starting_is_taken(chosen, tmp_path):
    (tmp_path / "devices/0000:02:00.0/nvme/nvme0/serial").write_text("\n")
    calls = [record("bound", 6, "A"), record("unsure", 2, "X"), record("same", 3, "C")]
    (tmp_path / "state").write_text(json.dumps({"calls": calls}))
    assert buses(chosen()) == [3]


def test_nothing_is_bound_without_a_configured_drive(chosen):
    assert chosen() is None and chosen(HUGEMEM="64") == {"PCI_ALLOWED": "none"}


def test_the_files_of_a_real_daemon_are_understood(chosen, start_target, tmp_path):
    state, config = tmp_path / "state", tmp_path / "config"
    calls = [
        {"method": "bdev_nvme_attach_controller", "params": record(f"N{bus}", bus)["params"]}
        for bus in (1, 2)
    ]
    calls[1]["params"] |= {"trtype": "pcie", "traddr": "02.00.0"}
    config.write_text(
        "// two drives\n" + json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]})
    )
    assert buses(chosen(f"-c {config}")) == [1, 2]

    # With --no-pci the drives wait, as they do before they are bound.
    state.write_text(json.dumps({"format": "nvlane state", "version": 1, "calls": calls}))
    target = start_target("--no-pci", "--state-file", state)
    for _ in range(12):
        target.malloc(1 << 20)  # or the removal would rewrite the file
    target.rpc("bdev_nvme_detach_controller", name="N1")
    text = state.read_text()
    target.stop()
    assert '"removed"' in text
    state.write_text(text[:-4] + ',\n{"object":["contr')
    assert buses(chosen(f"-c {config}")) == [2]
