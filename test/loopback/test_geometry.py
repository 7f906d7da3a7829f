"""What hosts are told of a disk's physical block, atomic writes and discards, and the size of the ANA log."""

import os

import pytest
from harness import remote
from harness.nvme import Log
from harness.restarts import away
from harness.target import BINARY
from harness.util import KIB

ATOMICS, PREFERRED_SIZES = 1 << 1, 1 << 4


def geometry(subsystem):
    """The preferred write, the atomic write and the unit of discards, in bytes."""
    with subsystem.connect() as controller:
        ns = controller.namespace()
    assert ns.nawun == ns.nawupf == ns.nabsn == ns.nabspf and not ns.nabo and ns.npda == ns.npdg
    assert ns.nsfeat == (ATOMICS if ns.nawupf else 0) | (PREFERRED_SIZES if ns.npwg or ns.npdg else 0)
    return tuple((field + 1) << ns.lbads for field in (ns.npwg, ns.nawupf, ns.npdg))


def test_a_ram_disks_physical_block_is_atomic_also_under_other_disks_and_from_afar(near):
    assert geometry(near.export(near.malloc())) == (512, 512, 512)
    assert geometry(near.export(near.null(physical_block_size=3072))) == (3072, 1024, 3072)
    far = near.export(near.faulty(near.delay(near.malloc(physical_block_size=4096))))
    assert geometry(far) == geometry(near.export(*remote.attach(near, far))) == (4096, 4096, 4096)


@pytest.mark.parametrize(
    ("controller", "namespace", "blocks"),
    [
        ({}, {"nsfeat": PREFERRED_SIZES, "npwg": 7, "nawun": 7, "nawupf": 7}, 1),
        ({"awun": 0xFFFF, "awupf": 7}, {}, 8),
        ({"awun": 0xFFFF, "awupf": 0}, {"nsfeat": ATOMICS, "nawupf": 23}, 16),
        ({}, {"nsfeat": ATOMICS, "nawun": 3, "nawupf": 31}, 4),
        ({}, {"nsfeat": ATOMICS, "nawun": 31, "nawupf": 31, "nabspf": 39}, 8),
        ({}, {"nsfeat": ATOMICS, "nawun": 31, "nawupf": 31, "nabspf": 31, "nabo": 2}, 2),
        ({"awun": 255, "awupf": 255}, {"noiob": 32}, 32),
        ({"awun": 255, "awupf": 255, "mdts": 1}, {}, 16),
    ],
)
def test_a_controllers_promise_is_passed_on_as_far_as_it_holds(near, scripted, controller, namespace, blocks):
    scripted.controller |= controller
    scripted.namespaces[1] |= namespace
    assert geometry(near.export(*remote.attach(near, scripted)))[1] == blocks * 512


def test_a_controllers_unit_of_discards_is_passed_on(near, scripted):
    scripted.namespaces[1] |= {"nsfeat": PREFERRED_SIZES, "npwg": 7, "npdg": 2047}
    assert geometry(near.export(*remote.attach(near, scripted))) == (4096, 512, 1024 * KIB)


def test_a_file_discards_in_its_file_systems_blocks_and_a_stand_in_says_the_same(restart, disk_file):
    subsystem = restart().export(restart.target.aio(disk_file))
    before = geometry(subsystem)
    assert before[2] == os.statvfs(disk_file).f_bsize
    with away(disk_file):
        subsystem.target = restart()
        assert geometry(subsystem) == before


def test_a_programs_disk_promises_only_what_it_says(own_target):
    target = own_target(binary=BINARY.parents[1] / "test" / "vendor_tgt")
    disk = target.rpc("bdev_probe_create", name="P", atomic_write_size=8192, discard_granularity=64 * KIB)
    assert geometry(target.export(disk))[1:] == (8192, 64 * KIB)
    above = target.rpc("bdev_invert_create", name="I", base_bdev_name=target.malloc(physical_block_size=4096))
    assert geometry(target.export(above))[:2] == (4096, 512)
    for name in ("atomic_write_size", "discard_granularity"):
        assert name in target.rpc_error("bdev_probe_create", name="Q", **{name: 1000}).message


def test_the_whole_ana_log_fits_one_transfer(own_target):
    target = own_target(transport={"max_io_size": 8 * KIB})
    assert target.export(ana_reporting=True).connect().identify().mdts == 1
    controller = target.export(target.malloc(), ana_reporting=True, max_namespaces=1024).connect()
    identity = controller.identify()
    size, transfer = 16 + 32 * identity.nanagrpid + 4 * identity.mnan, 4 * KIB << identity.mdts
    assert transfer // 2 < size <= transfer
    assert int.from_bytes(controller.log(Log.ANA, size)[8:10], "little") == 1024
    io, data = controller.io_queue(), os.urandom(transfer)
    io.write(0, data)
    assert io.read(0, transfer // 512) == data and "more than max_io_size" in target.log()
