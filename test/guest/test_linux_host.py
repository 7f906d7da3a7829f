"""Linux's NVMe/TCP host and nvme-cli against the disks that need no PCIe drive."""

from vm import Guest


def test_admin_and_io_commands(tmp_path):
    Guest(tmp_path).run("host_commands")


def test_files_and_block_devices(tmp_path):
    Guest(tmp_path).run("aio_disks")


def test_multipath_and_reservations(tmp_path):
    Guest(tmp_path).run("sharing")


def test_what_a_host_gets_by_default(tmp_path):
    Guest(tmp_path).run("defaults")


def test_multipath_leaves_a_gateway_that_has_lost_its_disks(tmp_path):
    Guest(tmp_path).run("failover")
