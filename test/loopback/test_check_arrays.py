"""nvlane-check on arrays, and the arrays of format version 1 that every later release must open whole.

The daemon wrote those files. Never write them again.

  left, right, side   a mirror with superblocks and a store, and its witness; `right` has missed a write
  first, second       a concatenation with superblocks, whose first member has grown
  plain               the side file of a mirror without superblocks
"""

import struct
import subprocess
import tarfile

import pytest
from harness.arrays import DATA_OFFSET, Array
from harness.pdu import crc32c
from harness.target import BINARY
from harness.util import DATA, KIB, PATIENCE
from harness.volumes import Window

WHOLE, DAMAGED, FAILED, ABSENT, TOO_NEW = range(5)
COPIES, BITMAP = (0, 256 * KIB), 512 * KIB
VERSION, SESSION, GENERATION, SLOT_COUNT, REGION_SIZE, SECOND_SLOT = 12, 104, 112, 122, 168, 320
OLD, NEW = (
    (b"o" * 128 * KIB).ljust(256 * KIB, b"\0"),
    (b"n" * 4 * KIB + b"o" * 124 * KIB).ljust(256 * KIB, b"\0"),
)
LEFT = """\
Array:    mirror, 9f52d2d4-4e97-4857-acea-2182ef8352d0
Layout:   raid1, 4194304 bytes from byte 1048576 of each member; a block has 512 bytes
Header:   generation 3
Bitmap:   1 of 4 regions dirty; a region has 1048576 bytes
SLOT  DISK                                  STATE
   0  50098c6b-c0d7-8348-bc36-0235e5d72d7a  current (this disk)
   1  6077f76c-d49a-8fa0-aea8-9823ff494971  stale, removed by the admin
Store:    pool, 6ddffeca-1d32-499d-a7d5-f287e0ed4adc
"""


@pytest.fixture
def folder(tmp_path):
    with tarfile.open(DATA / "arrays-version-1.tar.xz") as archive:
        for entry in archive:
            (tmp_path / entry.name.removesuffix(".img")).write_bytes(archive.extractfile(entry).read())
    return tmp_path


@pytest.fixture
def check(folder):
    def run(*words, status=WHOLE):
        program = BINARY.with_name("nvlane-check")
        done = subprocess.run(
            [program, *words], cwd=folder, capture_output=True, timeout=PATIENCE, check=False
        )
        assert done.returncode == status, done.stderr
        return done.stdout if "-x" in words and status == WHOLE else (done.stdout + done.stderr).decode()

    return run


def edit(path, offset, data, starts=COPIES, mends=True):
    """Changes what lies at each start, and may give it a header's right CRC again."""
    image = bytearray(path.read_bytes())
    for start in starts:
        image[start + offset : start + offset + len(data)] = data
        if mends:
            (length,) = struct.unpack_from("<I", image, start + 16)
            struct.pack_into("<I", image, start + 8, crc32c(image[start + 12 : start + length]))
    path.write_bytes(image)


def verdicts(output):
    """The rows and notes about one array's disks together."""
    return [" ".join(line.split()) for line in output.split("Together:")[1].splitlines()[2:]]


def test_each_disk_is_described_and_left_as_it_is(check, folder):
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    assert check("left").startswith(LEFT)
    assert "generation 3, in a side file\nSLOT" in check("side")
    assert "from byte 0 of each member" in check("plain")
    assert "Bitmap:   1 of 4 regions dirty" in check("plain")
    assert "concat, 327680 bytes" in check("second")
    assert check("-q", *before) == ""
    assert before == {path: path.read_bytes() for path in before}


def test_several_disks_tell_which_members_are_current(check):
    assert "current (this disk)" in check("right")
    assert verdicts(check("right", "first", "left")) == ["1 stale right", "0 current left"]
    assert verdicts(check("right", "side")) == ["1 stale right", "0 current (not given)"]
    assert "may be newer" in verdicts(check("right", "right"))[-1]
    assert check("first", "left", "second", "side").count("Together:") == 2


@pytest.mark.parametrize(
    ("offset", "value", "verdict", "status"),
    [
        (SESSION, 1, "written separately", DAMAGED),
        (GENERATION, 1, "restored from an old copy", WHOLE),
        (SECOND_SLOT + 16, 1, "no longer a member", WHOLE),
    ],
)
def test_a_member_with_another_history_is_named(check, folder, offset, value, verdict, status):
    edit(folder / "right", offset, struct.pack("<I", value))
    assert f"1 {verdict} right" in verdicts(check("left", "right", status=status))


def test_a_volume_is_extracted_from_a_member(check, folder):
    assert (check("-x", "vm", "left"), check("-x", "vm", "right")) == (NEW, OLD)
    for name in ("side", "first"):
        assert "only a current member of a mirror" in check("-x", "vm", name, status=FAILED)
    edit(folder / "left", 100, b"x", [DATA_OFFSET], mends=False)
    assert "count from 1048576: the label at byte 0 has a wrong CRC" in check("left", status=DAMAGED)
    edit(folder / "left", 0, bytes(8), [DATA_OFFSET], mends=False)
    assert "Store:" not in check("left")
    assert "holds no store" in check("-x", "vm", "left", status=FAILED)


def test_what_a_power_cut_can_leave_is_no_damage(check, folder):
    edit(folder / "left", 50, b"torn", [COPIES[0], BITMAP], mends=False)
    output = check("left")
    assert "header 0 has a wrong CRC" in output
    assert "4 of 4 regions dirty" in output
    assert "1 of the bitmap's sectors have a wrong CRC" in output


def test_damage_and_newer_formats_are_named(check, folder):
    path = folder / "left"
    image = path.read_bytes()
    for status, finding, change in [
        (DAMAGED, "header 0 has a wrong CRC, and header 1 at byte 262144 has", (50, b"x", COPIES, False)),
        (DAMAGED, "the number of slots is 9, and must be from 2 to 8", (SLOT_COUNT, b"\x09")),
        (DAMAGED, "the region size is 2049, which is not a power of 2", (REGION_SIZE, b"\x01")),
        (DAMAGED, "slot 1: the state is 7", (SECOND_SLOT + 20, b"\x07")),
        (TOO_NEW, "version 2", (VERSION, b"\x02", COPIES[:1])),
        (ABSENT, "nothing of nvlane's", (0, b"x")),
    ]:
        path.write_bytes(image)
        edit(path, *change)
        assert finding in check("left", status=status)
    path.write_bytes(image[:-512])
    assert "needs 5242880 bytes of this member" in check("left", status=DAMAGED)


def test_the_daemon_opens_the_stored_arrays_whole_and_keeps_them_so(start_target, check, folder):
    target = start_target()
    for name in ("left", "right", "first", "second"):
        target.aio(folder / name, name=name, no_examine=True)
    target.rpc("bdev_raid_assemble", base_bdev="left")
    mirror = Array(target, name="mirror")
    mirror.wait_online()
    mirror.add("right")
    mirror.wait_whole()
    Array(target, ["first", "second"], "concat", name="joined", superblock=True).wait_online()
    assert Window(target).read("joined", 320 * KIB) == b"".join(bytes([byte]) * 64 * KIB for byte in b"abcde")
    target.stop()
    assert verdicts(check("left", "right")) == ["0 current left", "1 current right"]
    assert check("-x", "vm", "right") == NEW
