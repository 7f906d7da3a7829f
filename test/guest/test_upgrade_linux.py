"""Upgrades, with Linux as the host."""

import os

from vm import Guest


def test_fio_on_a_file_a_ram_disk_and_mirrored_drives_notices_nothing(tmp_path):
    rounds = int(os.environ.get("NVL_UPGRADE_ROUNDS", "12"))
    (tmp_path / "rounds").write_text(str(rounds))
    guest = Guest(tmp_path)
    guest.add_drive(mib=40)
    guest.add_drive(mib=40)
    guest.run("upgrades", seconds=400 + 60 * rounds)
