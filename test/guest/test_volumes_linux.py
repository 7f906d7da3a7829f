"""Volumes on an emulated PCIe drive, with Linux as the host."""

import os
import subprocess

from vm import BUILD, Guest


def test_ext4_and_fio_through_snapshots_growth_and_kill_9(tmp_path):
    rounds = int(os.environ.get("NVL_KILL_ROUNDS", "2"))
    (tmp_path / "rounds").write_text(str(rounds))
    guest = Guest(tmp_path)
    drive = guest.add_drive(mib=256 + 8 * rounds)
    guest.run("volumes", seconds=500 + 60 * rounds)
    subprocess.run([BUILD / "bin/nvlane-check", drive.namespaces[0].image], check=True, timeout=60)
