"""Restarts from the state file with disks that are late, with Linux as the host."""

import os

from vm import Guest


def test_open_devices_outlast_a_late_file_and_a_late_drive(tmp_path):
    (tmp_path / "kinds").write_text(os.environ.get("NVL_LATE_KINDS", "file drive") + "\n")
    guest = Guest(tmp_path)
    guest.add_drive()
    guest.run("late_disks")
