"""UUIDs and NGUIDs: Linux drops a namespace whose identifiers change, and must when its data is gone."""

import json
import shutil
import subprocess
import uuid

import pytest
from harness.restarts import marked_file
from harness.util import require

NQN = "nqn.2025-01.org.example:stable"
CHOSEN = "3d1f6a52-9c0b-4e7d-a1b8-5f2e7c9d0a46"


def identifiers(subsystem, nsid=1):
    controller = subsystem.connect()
    found = controller.identifiers(nsid)
    assert any(found["uuid"]) and any(found["nguid"])
    assert controller.namespace(nsid).nguid == found["nguid"]
    return found["uuid"], found["nguid"]


def test_every_disk_has_its_own_identifiers(target, disk_file, tmp_path):
    copy = shutil.copy(disk_file, tmp_path / "copy.img")
    bdevs = [
        target.aio(disk_file),
        target.aio(copy),
        target.malloc(),
        target.malloc(),
        target.null(),
        target.null(),
    ]
    subsystem = target.export(*bdevs)
    uuids, nguids = zip(*(identifiers(subsystem, nsid) for nsid in range(1, 7)), strict=True)
    assert len(set(uuids)) == len(set(nguids)) == 6
    listed = subsystem.describe()["namespaces"]
    assert [uuid.UUID(namespace["uuid"]).bytes for namespace in listed] == list(uuids)
    assert [bytes.fromhex(namespace["nguid"]) for namespace in listed] == list(nguids)


def test_two_namespaces_cannot_share_a_uuid(target):
    subsystem = target.export()
    subsystem.add_namespace(target.malloc(), uuid=CHOSEN)
    namespace = {"bdev_name": target.malloc(), "uuid": CHOSEN}
    target.rpc_error("nvmf_subsystem_add_ns", nqn=subsystem.nqn, namespace=namespace)
    assert len(subsystem.describe()["namespaces"]) == 1


def export_three(target, disk_file, address=None):
    bdevs = target.aio(disk_file), target.malloc(uuid=CHOSEN), target.malloc()
    return target.export(*bdevs, nqn=NQN, address=address)


def check_after_restart(subsystem, before):
    file, chosen, ram = (identifiers(subsystem, nsid) for nsid in (1, 2, 3))
    assert [file, chosen] == before[:2]
    assert chosen[0] == uuid.UUID(CHOSEN).bytes
    assert not set(ram) & set(before[2])


def test_only_a_ram_disks_identifiers_change_when_the_commands_are_typed_again(start_target, disk_file):
    first = export_three(start_target(), disk_file)
    before = [identifiers(first, nsid) for nsid in (1, 2, 3)]
    first.connect().io_queue().write(0, b"x" * 512)  # the file's times and contents must not matter
    first.target.stop()
    check_after_restart(export_three(start_target(), disk_file, first.address), before)


def test_only_a_ram_disks_identifiers_change_when_the_configuration_is_loaded(
    start_target, disk_file, tmp_path
):
    subsystem = export_three(start_target(), disk_file)
    before = [identifiers(subsystem, nsid) for nsid in (1, 2, 3)]
    saved = tmp_path / "saved.json"
    saved.write_text(json.dumps(subsystem.target.configuration()))
    subsystem.target.stop()
    subsystem.target = start_target("-c", saved)
    check_after_restart(subsystem, before)


def test_a_file_keeps_its_identifiers_on_either_back_end(target, disk_file):
    first = target.export(target.aio(disk_file))
    before = identifiers(first)
    target.clear()
    assert identifiers(target.export(target.uring(disk_file))) == before


def test_a_file_has_the_blocks_and_nguid_that_esxi_needs_by_default(target, disk_file):
    subsystem = target.export(target.rpc("bdev_aio_create", name="plain", filename=str(disk_file)))
    namespace = subsystem.connect(hostnqn="nqn.2014-08.local:nvme:esxi-1").namespace()
    assert namespace.lbads == 9 and any(namespace.nguid)


@pytest.fixture
def loop_device():
    """Puts a file on a loop device of its own."""
    devices = []

    def attach(path):
        argv = ["losetup", "--find", "--show", path]
        done = shutil.which("losetup") and subprocess.run(argv, capture_output=True, text=True, check=False)
        require(done and not done.returncode, "no loop device can be made here")
        devices.append(done.stdout.strip())
        return devices[-1]

    yield attach
    for device in devices:
        subprocess.run(["losetup", "--detach", device], check=True)


def test_a_device_is_found_under_a_new_name_and_another_is_served_only_on_purpose(
    loop_device, restart, disk_file, tmp_path
):
    def point_at(device):
        name.unlink(missing_ok=True)
        name.symlink_to(device)

    name, other_file = tmp_path / "sdb", marked_file(tmp_path / "other.img", b"O")
    point_at(loop_device(disk_file))
    subsystem = restart().export(restart.target.aio(name, name="disk"))
    before = identifiers(subsystem)
    point_at(loop_device(other_file))
    subsystem.target = restart()
    assert identifiers(subsystem) == before and subsystem.connect().io_queue().read(0, 1) == bytes(512)
    disk_file.unlink()  # its loop device is now nobody's
    subsystem.target = target = restart()
    assert target.waiting()["bdev disk"] == "replaced" and not target.rpc("bdev_get_bdevs")
    target.rpc("bdev_accept_replacement", name="disk")
    assert identifiers(subsystem) != before and subsystem.connect().io_queue().read(0, 1) == b"O" * 512


def test_a_virtual_device_without_an_identifier_is_never_sought_by_its_number(loop_device, restart, tmp_path):
    """ZFS volumes are numbered anew at each boot, and only their links last. These stand in for two."""
    devices, links = {}, {mark: tmp_path / mark for mark in "AB"}
    for mark in "AB":
        image = marked_file(tmp_path / f"{mark}.img", mark.encode())
        devices[mark] = loop_device(image)
        image.unlink()
        links[mark].symlink_to(devices[mark])
    subsystem = restart().export(restart.target.aio(links["A"]))
    before = identifiers(subsystem)
    restart.target.kill()
    for mark, other in ("AB", "BA"):
        with open(devices[other], "r+b") as device:
            device.write(mark.encode() * 512)
        links[mark].unlink()
        links[mark].symlink_to(devices[other])
    subsystem.target = restart()
    assert subsystem.connect().io_queue().read(0, 1) == b"A" * 512 and identifiers(subsystem) == before
