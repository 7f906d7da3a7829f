"""Upgrades, with Linux as the host."""

from vm import Guest


def test_fio_on_a_file_a_ram_disk_and_mirrored_drives_notices_nothing(tmp_path):
    rounds = 20
    (tmp_path / "rounds").write_text(str(rounds))
    guest = Guest(tmp_path)
    guest.add_drive(mib=40)
    guest.add_drive(mib=40)
    guest.run("upgrades", seconds=400 + 60 * rounds)
