"""Which socket implementation runs, and with which options."""

import json

import pytest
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


def placement_modes(target):
    kinds = ("posix", "uring", "ssl")
    return [target.rpc("sock_impl_get_options", impl_name=kind)["enable_placement_id"] for kind in kinds]


@pytest.mark.parametrize(
    ("given", "modes"),
    [({}, [4, 4, 4]), ({"posix": False}, [0, 0, 0]), ({"posix": 1, "uring": 0}, [1, 0, 0])],
)
def test_placement_is_automatic_unless_it_is_set_and_only_a_choice_is_saved(start_target, given, modes):
    calls = [{"impl_name": kind, "enable_placement_id": mode} for kind, mode in given.items()]
    calls.append({"impl_name": "ssl", "enable_quickack": True})
    target = start_target(startup=[("sock_impl_set_options", params) for params in calls], reactors=1)
    assert placement_modes(target) == modes
    assert json.dumps(target.configuration()).count("enable_placement_id") == len(given)


@pytest.mark.parametrize(("version", "stored", "mode"), [(1, 0, 4), (1, 2, 2), (2, 0, 0)])
def test_the_placement_that_the_last_release_stored_by_default_is_replaced(restart, version, stored, mode):
    params = {"impl_name": "posix", "enable_placement_id": stored}
    calls = [{"method": "sock_impl_set_options", "params": params}]
    restart.path.write_text(json.dumps({"format": "nvlane state", "version": version, "calls": calls}))
    assert placement_modes(restart()) == [mode] * 3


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
