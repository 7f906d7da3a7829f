"""The target's PCIe driver on emulated drives, with Linux as the NVMe/TCP host."""

import os
import random
import shutil
import subprocess

from vm import GUEST_PATH, MIB, Guest

# published_setup.sh writes payload-NSID here. It is aligned to 4 KiB and to nothing larger.
PAYLOAD_OFFSET = 60 * MIB + 4096


def write_random_file(path, size):
    data = random.Random(path.name).randbytes(size)
    path.write_bytes(data)
    return data


def read_image(namespace, offset, size):
    with namespace.image.open("rb") as image:
        return os.pread(image.fileno(), size, offset)


def e2fs_tool(name, *arguments):
    command = [shutil.which(name, path=GUEST_PATH), *arguments]
    result = subprocess.run(command, capture_output=True, timeout=60, check=False)
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")
    return result.stdout


def test_published_setup_with_six_drives(tmp_path):
    guest = Guest(tmp_path)
    guest.add_drive("mdts=3")
    two_formats = guest.add_drive(block_sizes=(512, 4096))
    guest.add_drive("max_ioqpairs=2")  # the scenario starts three reactors
    guest.add_drive("mdts=0")  # no limit
    guest.add_drive(block_sizes=(4096,))
    with_ext4 = guest.add_drive()
    in_nsid_order = [drive.namespaces[0] for drive in guest.drives] + [two_formats.namespaces[1]]
    ext4 = with_ext4.namespaces[0]

    payloads = [
        write_random_file(tmp_path / f"payload-{nsid}", MIB) for nsid in range(1, len(in_nsid_order) + 1)
    ]
    kept = write_random_file(tmp_path / "kept", 3 * MIB + 123)
    deleted = write_random_file(tmp_path / "deleted", 4 * MIB)

    guest.run("published_setup", cpus=4, memory_mib=3072)

    for namespace, payload in zip(in_nsid_order, payloads, strict=True):
        holds_payload = read_image(namespace, PAYLOAD_OFFSET, len(payload)) == payload
        assert holds_payload, f"{namespace.image} lacks the data that the host wrote"

    e2fs_tool("e2fsck", "-fn", ext4.image)
    holds_file = e2fs_tool("debugfs", "-R", "cat /kept", ext4.image) == kept
    assert holds_file, f"the file system in {ext4.image} lacks the file that the host wrote"
    image = ext4.image.read_bytes()
    left_behind = [start for start in range(0, len(deleted), MIB // 4) if deleted[start:][:4096] in image]
    assert not left_behind, "discard did not reach the drive: parts of the deleted file are still there"


def test_drive_life_cycle_without_hugepages(tmp_path):
    guest = Guest(tmp_path)
    guest.add_drive(block_sizes=(512, 4096))
    guest.add_drive("max_ioqpairs=1")
    guest.add_drive()  # stays with the kernel
    guest.run("pcie_life_cycle")


def test_timeouts_fatal_status_and_hot_removal(tmp_path):
    guest = Guest(tmp_path)
    guest.add_drive("share-rw=on")  # QEMU keeps the image open after the drive is unplugged
    guest.add_drive("max_ioqpairs=1")
    guest.run("pcie_faults")


def test_hugepages_and_memory_limits(tmp_path):
    guest = Guest(tmp_path)
    guest.add_drive()
    guest.run("memory_limits")


def test_no_iommu_protection_information_and_maintenance(tmp_path):
    guest = Guest(tmp_path)
    _, *others = guest.add_drive(block_sizes=(512, 4096, 4096, 512)).namespaces
    for namespace, properties in zip(others, ("ms=8,pi=1", "ms=16,pi=1,pif=2", "ms=64"), strict=True):
        namespace.properties = properties
    guest.add_drive("use-intel-id=on")  # that ID has a quirk
    guest.run("no_iommu", iommu=False)


def test_health_and_a_change_through_the_other_port(tmp_path):
    guest = Guest(tmp_path)
    guest.add_drive(block_sizes=(512, 512), multipath=True)
    guest.run("drive_health", qemu=("-device", "nvme,serial=nvme0,subsys=subsys0,addr=0x1c"))
