"""Moving from Linux's NVMe/TCP target."""

from vm import Guest


def test_a_connected_host_keeps_its_disks(tmp_path):
    Guest(tmp_path).run("import_nvmet")
