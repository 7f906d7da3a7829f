"""Which socket implementation runs, and with which options."""

from harness import kernel
from harness.target import listen_address
from harness.util import free_port
from harness.workload import Model

URING = ("sock_set_default_impl", {"impl_name": "uring"})


def rings(target):
    return list(target.open_files().values()).count("anon_inode:[io_uring]")


def test_uring_sockets_keep_ordinary_descriptors_and_take_posixs_options(start_target):
    recipe = ("sock_impl_set_options", {"impl_name": "posix", "enable_placement_id": True})
    target = start_target(
        startup=[recipe, ("sock_impl_set_options", {"impl_name": "uring", "enable_quickack": True}), URING]
    )
    io = target.export(target.malloc()).connect().io_queue()
    assert target.descriptor_for(io) > 0 and rings(target) == 2
    report = target.rpc("sock_get_placement")
    assert (report["impl_name"], report["placement_mode"]) == ("uring", 1)
    assert "off" not in {row["polling"] for row in report["reactors"]}


def test_where_io_uring_is_forbidden_sockets_and_disks_still_work(start_target, disk_file):
    options = ("sock_impl_set_options", {"impl_name": "uring", "enable_placement_id": 2})
    target = start_target(startup=[options, URING], prepare=kernel.refusing(kernel.NO_IO_URING))
    report = target.rpc("sock_get_placement")
    assert (report["impl_name"], report["placement_mode"]) == ("posix", 2)
    Model(1, 1 << 20).run_batch(target.export(target.uring(disk_file)).connect().io_queue())
    assert "io_uring is forbidden" in target.log()


def test_listeners_may_differ(start_target):
    target = start_target(startup=[("sock_set_default_impl", {"impl_name": "posix"})])
    subsystem, address = target.export(target.malloc()), ("127.0.0.1", free_port())
    subsystem.rpc("nvmf_subsystem_add_listener", listen_address=listen_address(address), sock_impl="uring")
    first, second = subsystem.connect().io_queue(), subsystem.connect(address).io_queue()
    model = Model(1, 1 << 20)
    for _ in range(20):
        model.run_batch(first, second)
    assert rings(target) > 0 and '"sock_impl": "uring"' in str(target.configuration()).replace("'", '"')
