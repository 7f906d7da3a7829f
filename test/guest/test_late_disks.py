"""Restarts from the state file with disks that are late or have moved, with Linux as the host."""

import json
import os
import random

from vm import MIB, Guest


def test_open_devices_outlast_a_late_file_and_a_late_drive(tmp_path):
    (tmp_path / "kinds").write_text(os.environ.get("NVL_LATE_KINDS", "file drive") + "\n")
    guest = Guest(tmp_path)
    guest.add_drive()
    guest.run("late_disks")


def test_moved_disks_are_found_and_strangers_are_not_served(tmp_path):
    strange = random.Random(0).randbytes(64 * 1024)
    (tmp_path / "strange").write_bytes(strange)
    params = {"name": "Other", "trtype": "pcie", "traddr": "0000:03:00.0"}
    calls = [{"method": "bdev_nvme_attach_controller", "params": params}]
    (tmp_path / "other.json").write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]}))
    guest = Guest(tmp_path)
    drives = [guest.add_drive("share-rw=on", mib=1) for _ in range(4)]  # QEMU keeps unplugged images open
    drives[2].namespaces[0].image.write_bytes(strange.ljust(MIB, b"\0"))
    devices = []
    for serial, data in {"first": b"", "second": b"", "stranger": strange}.items():
        image = tmp_path / f"{serial}.img"
        image.write_bytes(data.ljust(MIB, b"\0"))
        devices += ["-blockdev", f"file,node-name={serial},filename={image}"]
        devices += ["-device", f"virtio-blk-pci,drive={serial},serial={serial}"]
    guest.run("moved_disks", qemu=devices)
    assert drives[2].namespaces[0].image.read_bytes() == strange.ljust(MIB, b"\0")
