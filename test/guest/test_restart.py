"""The state file, with Linux as the host."""

import os

from vm import Guest


def test_verified_io_rides_through_kill_9(tmp_path):
    rounds = int(os.environ.get("NVL_KILL_ROUNDS", "3"))
    (tmp_path / "rounds").write_text(str(rounds))
    guest = Guest(tmp_path)
    guest.add_drive()
    guest.run("kill_rounds", seconds=300 + 30 * rounds)
