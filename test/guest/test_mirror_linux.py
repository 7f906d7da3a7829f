"""A mirror of emulated PCIe drives, with Linux as the host."""

import os

from vm import MIB, Guest

DRIVE_MIB = 40


def test_fio_through_the_replacement_of_a_drive_and_kill_9(tmp_path):
    guest = Guest(tmp_path)
    guest.add_drive(mib=DRIVE_MIB)
    guest.add_drive(mib=DRIVE_MIB)
    spare = tmp_path / "spare.img"
    spare.touch()
    os.truncate(spare, DRIVE_MIB * MIB)
    guest.run("mirror", seconds=600, qemu=["-blockdev", f"file,node-name=spare,filename={spare}"])
