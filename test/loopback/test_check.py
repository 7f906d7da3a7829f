"""nvlane-check, and the store of format version 1 that every later release must open whole.

The daemon wrote that image. It has a checkpoint and a journal with every type of record, partly written clusters, a
hole, and a deleted snapshot that two clones still need. Never write it again.
"""

import lzma
import struct
import subprocess

import pytest
from harness.pdu import crc32c
from harness.target import BINARY
from harness.util import DATA, KIB, PATIENCE, wait_until
from harness.volumes import Window

WHOLE, DAMAGED, FAILED, ABSENT, TOO_NEW = range(5)
IMAGE = lzma.decompress((DATA / "store-version-1.img.xz").read_bytes())
SUPERBLOCKS, LOG, PAGE = (64 * KIB, 128 * KIB), 1769472, 4 * KIB
FIRST_LAYER = LOG + 32 + 80


def filled(size, *runs):
    """Each run is its start and length in KiB, and its byte."""
    data = bytearray(size * KIB)
    for start, length, byte in runs:
        data[start * KIB : int((start + length) * KIB)] = byte * int(length * KIB)
    return bytes(data)


MONDAY = [(0, 192, b"b"), (300, 0.5, b"c")]
TUESDAY = [*MONDAY, (8, 4, b"d"), (64, 64, b"\0")]
VOLUMES = {
    "thick": filled(320, (64, 64, b"a")),
    "vm": filled(512, *TUESDAY, (448, 4, b"h")),
    "monday": filled(512, *MONDAY),
    "test": filled(512, *TUESDAY, (128, 8, b"e")),
    "merged": filled(192, (0, 128, b"f"), (4, 4, b"g")),
}
LISTING = """\
Store:    pool, d0d485db-271f-4883-ba7e-9c53e3b306b0
Space:    10 of 24 clusters free; a cluster has 65536 bytes, and a block 512
Log:      generation 3, 14 commits, 57344 bytes at byte 1769472
UUID                                  KIND                BYTES  CLUSTERS  NAME
e685ab1d-0a61-4217-8aa1-90041c03d020  thick              327680         5  thick
ea5968ec-6848-4a4d-b598-5da47d7716b2  thin               524288         1  vm (clone of monday)
f124e580-e3bb-4878-84b7-9067a5d24a24  snapshot           524288         4  monday
cfc45c22-eefa-4f65-8d9c-8084b715d8db  thin               524288         1  test (clone of monday)
4346f87a-1069-4ef4-9701-02fc35ec0734  thin               196608         2  merged
Note: deleted snapshots still hold 1 of the clusters for their clones.
"""


def check(*words, status=WHOLE, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": PATIENCE} | options
    run = subprocess.run([BINARY.with_name("nvlane-check"), *words], check=False, **options)
    assert run.returncode == status, run.stderr
    return run.stdout if status == WHOLE else run.stderr.decode()


def edited(start, offset, data, mends=False, image=IMAGE):
    """Changes the label, superblock or commit at `start`, and may give it a right CRC again."""
    image = bytearray(image)
    image[start + offset : start + offset + len(data)] = data
    if mends:
        length = struct.unpack_from("<I", image, start + 12)[0] if start >= LOG else 512
        struct.pack_into("<I", image, start + 8, crc32c(image[start + 12 : start + length]))
    return bytes(image)


def with_superblock_field(offset, value):
    return edited(SUPERBLOCKS[0], offset, struct.pack("<I", value), mends=True)


def with_layer_field(offset, value):
    return edited(LOG, FIRST_LAYER - LOG + offset, struct.pack("<I", value), mends=True)


DAMAGE = {
    "the label at byte 0 has a wrong CRC": lambda: edited(0, 100, b"x"),
    "superblock 0 at byte 65536 has a wrong CRC, and superblock 1 at byte 131072 has no magic": lambda: edited(
        SUPERBLOCKS[0], 60, b"x", image=edited(SUPERBLOCKS[1], 0, b"x")
    ),
    "superblock 0 at byte 65536: page_size is 5000, which is not a power of 2": lambda: with_superblock_field(68, 5000),
    "but the disk has only 1048576 bytes": lambda: IMAGE[: 1024 * KIB],
    f"commit 0 at byte {LOG} has a wrong CRC, and is part of the checkpoint": lambda: edited(LOG, 50, b"x"),
    f"commit 5 at byte {LOG + 5 * PAGE} has no magic, but commit 6 is at": lambda: edited(LOG + 5 * PAGE, 0, bytes(PAGE)),
    f"commit 12 at byte {LOG + 12 * PAGE} has a wrong CRC, but commit 13": lambda: edited(LOG + 12 * PAGE, 40, b"x"),
    f"commit 0, LAYER record at byte {FIRST_LAYER}, layer 1: backing is layer 60, which does not exist": lambda: with_layer_field(20, 60),
    "layer 1: index 3 is beyond the layer's size of 3": lambda: with_layer_field(16, 3),
}  # fmt: skip


@pytest.fixture
def disk(tmp_path):
    (path := tmp_path / "pool.img").write_bytes(IMAGE)
    return path


def test_the_stored_image_is_listed_and_extracted(disk):
    assert check(disk).decode() == f"{LISTING}{disk}: whole\n"
    assert check("--quiet", disk) == b""
    assert {name: check("--extract", name, disk) for name in VOLUMES} == VOLUMES
    assert check("-x", "F124E580-E3BB-4878-84B7-9067A5D24A24", disk) == VOLUMES["monday"]
    assert disk.read_bytes() == IMAGE


def test_the_daemon_opens_the_stored_image_whole_and_keeps_it_so(start_target, disk):
    target = start_target()
    target.aio(disk)
    wait_until(lambda: target.rpc("bdev_lvol_get_lvstores"), "the store opens")
    rows = target.rpc("bdev_lvol_get_lvols")
    assert [row["name"] for row in rows] == list(VOLUMES)
    assert all(row["uuid"] in LISTING for row in rows)
    window = Window(target)
    assert {name: window.read(f"pool/{name}", len(data)) for name, data in VOLUMES.items()} == VOLUMES
    target.rpc("bdev_lvol_rename", old_name="pool/vm", new_name="renamed")
    target.rpc("bdev_lvol_delete", name="pool/monday")
    target.kill()
    assert b"  renamed\n" in check(disk)
    assert (check("-x", "renamed", disk), check("-x", "test", disk)) == (VOLUMES["vm"], VOLUMES["test"])


def test_damage_is_named_and_left_as_it_is(start_target, tmp_path):
    target = start_target()
    for number, (finding, make) in enumerate(DAMAGE.items()):
        (path := tmp_path / f"{number}.img").write_bytes(image := make())
        assert finding in check(path, status=DAMAGED)
        assert finding in check("-x", "vm", path, status=DAMAGED)
        name = target.aio(path)
        wait_until(lambda name=name: target.waiting().get(f"store {name}") == "damaged", finding)
        target.rpc("bdev_aio_delete", name=name)
        assert path.read_bytes() == image


@pytest.mark.parametrize(
    ("start", "note"), [(SUPERBLOCKS[0], b"superblock 0 has a wrong CRC"), (LOG + 13 * PAGE, b"no seal")]
)
def test_what_a_power_cut_can_leave_is_no_damage(disk, start, note):
    disk.write_bytes(edited(start, 24, b"torn"))
    assert note in check(disk)
    assert check("-x", "vm", disk) == VOLUMES["vm"]


def test_a_name_cannot_command_the_terminal(disk):
    disk.write_bytes(edited(LOG, 32 + 16, b"\x1b\n", mends=True))
    assert check(disk).startswith(b"Store:    \\x1b\\x0aol, ")


def test_other_disks_have_statuses_of_their_own(disk, tmp_path):
    for image, status, finding in [
        (b"", ABSENT, "nothing of nvlane's\n"),
        (edited(0, 0, bytes(512)), ABSENT, "its superblock 0 is left"),
        (with_superblock_field(12, 2), TOO_NEW, "version 2"),
        (with_superblock_field(40, 4), TOO_NEW, "read_features 0x4"),
    ]:
        (other := tmp_path / "other.img").write_bytes(image)
        assert finding in check(disk, other, status=status)
    disk.write_bytes(edited(0, 100, b"x"))
    check(other, disk, status=DAMAGED)


def test_bad_requests_fail_with_their_cause(disk, tmp_path):
    assert "No such file" in check(tmp_path / "missing", status=FAILED)
    assert "neither a file nor a block device" in check(tmp_path, status=FAILED)
    assert "no volume 'tuesday'" in check("-x", "tuesday", disk, status=FAILED)
    assert "takes one file" in check("-x", "vm", disk, disk, status=FAILED)
    assert "name a file" in check(status=FAILED)
    with open("/dev/full", "wb") as full:
        assert "No space left" in check("-x", "vm", disk, status=FAILED, stdout=full)
