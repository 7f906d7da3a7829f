"""The initiator against Linux's NVMe/TCP target."""

from vm import Guest


def test_verified_io_with_digests_through_a_restart_and_over_two_paths(tmp_path):
    Guest(tmp_path).run("linux_target")
