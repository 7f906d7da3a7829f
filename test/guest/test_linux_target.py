"""The initiator against Linux's NVMe/TCP target."""

from vm import Guest


def test_verified_io_with_digests_and_through_a_restart(tmp_path):
    Guest(tmp_path).run("linux_target")
