"""What a job's I/O does to a disk."""

import errno
import re

import pytest
from fio_run import attach, call, iostat, memory_disk
from harness import tls
from harness.host import HOST_NQN
from harness.util import KIB, MIB, wait_until

VERIFIED = {"rw": "randwrite", "verify": "crc32c", "iodepth": 16}
PATTERN = {"verify": "pattern", "verify_pattern": "%o"}


def offset_pattern(size, block):
    """What PATTERN writes: each block repeats its own offset."""
    return b"".join(at.to_bytes(8, "little") * (block // 8) for at in range(0, size, block))


def file_disk(path, kind="aio", **params):
    return call(f"bdev_{kind}_create", name="File", filename=str(path), block_size=512, **params)


@pytest.fixture(params=["aio", "uring", "remote", "remote with digests", "remote with TLS"])
def bdev_on_file(request, fio, target, disk_file, tmp_path):
    """The name of a bdev whose blocks are those of disk_file."""
    if request.param in ("aio", "uring"):
        fio.configure(file_disk(disk_file, request.param))
        return "File"
    if "TLS" in request.param:
        psk = tls.Psk(bytes(range(32)))
        far = tls.export(target, psk, target.aio(disk_file))
        key = call("keyring_file_add_key", name="key", path=psk.write(tmp_path / "key"))
        fio.configure(key, attach(far, hostnqn=HOST_NQN, psk="key"))
        return "Nvme0n1"
    digests = "digests" in request.param
    fio.configure(attach(target.export(target.aio(disk_file)), hdgst=digests, ddgst=digests))
    return "Nvme0n1"


def test_jobs_write_their_own_parts_and_a_later_one_trims(fio, bdev_on_file, disk_file):
    writers = {"rw": "randwrite", "numjobs": 4, "size": MIB, "offset_increment": MIB, "bs": 16 * KIB}
    trimmer = {"stonewall": 1, "rw": "randtrim", "offset": MIB, "size": MIB, "bs": 64 * KIB}
    outcome = fio.run(writers | PATTERN, trimmer, filename=bdev_on_file, iodepth=8)
    expected = bytearray(offset_pattern(4 * MIB, 16 * KIB))
    expected[MIB : 2 * MIB] = bytes(MIB)
    assert disk_file.read_bytes() == expected
    assert outcome.total("read", "io_bytes") == 4 * MIB


def test_verify_finds_one_wrong_byte(fio, target, disk_file):
    contents = bytearray(offset_pattern(4 * MIB, 4 * KIB))
    contents[MIB + 9] ^= 1
    disk_file.write_bytes(contents)
    fio.configure(attach(target.export(target.aio(disk_file))))
    said = fio.refusal(filename="Nvme0n1", rw="read", iodepth=8, **PATTERN)
    assert set(re.findall(r"verify failed at file Nvme0n1 offset (\d+)", said)) == {str(MIB)}


def test_buffers_need_not_suit_the_disk(fio, disk_file):
    fio.configure(file_disk(disk_file))
    fio.run(filename="File", rw="write", bs=32 * KIB, iodepth=4, iomem_align=8, **PATTERN)
    assert disk_file.read_bytes() == offset_pattern(4 * MIB, 32 * KIB)


def test_ways_of_batching_and_verifying(fio, target):
    ways = [
        {"iodepth": 1},
        {"iodepth": 512},
        {
            "iodepth": 32,
            "iodepth_batch": 8,
            "iodepth_batch_complete_min": 4,
            "iodepth_batch_complete_max": 32,
        },
        {"iodepth_batch": 16, "iodepth_batch_complete": 16},
        {"iodepth_batch_complete_min": 0, "iodepth_batch_complete_max": 0},
        {"iodepth_low": 2},
        {"bs": 2 * MIB},
        {"rw": "write", "bsrange": "512-256k"},
        {"verify_async": 2},
        {"verify_backlog": 32},
        {"loops": 3},
    ]
    disks = [target.malloc() for _ in ways]
    fio.configure(attach(target.export(*disks)))
    outcome = fio.run(*(way | {"filename": f"Nvme0n{n}"} for n, way in enumerate(ways, 1)), **VERIFIED)
    for way, disk, job in zip(ways, disks, outcome.jobs, strict=True):
        stats = iostat(target, disk)
        assert stats["bytes_written"] == job["write"]["io_bytes"] == 4 * MIB * way.get("loops", 1), way
        assert stats["bytes_read"] == job["read"]["io_bytes"] == stats["bytes_written"], way


def test_a_wildcard_takes_every_free_bdev(fio, target):
    far = target.malloc(MIB)
    latencies = {f"{kind}_{op}_latency": 100 for kind in ("avg", "p99") for op in ("read", "write")}
    fio.configure(
        memory_disk("A"),
        memory_disk("Below", size=2 * MIB),
        call("bdev_delay_create", name="Slow", base_bdev_name="Below", **latencies),
        attach(target.export(far)),
    )
    outcome = fio.run(filename="*", **VERIFIED)
    assert outcome.total("write", "io_bytes") == outcome.total("read", "io_bytes") == 7 * MIB
    assert iostat(target, far)["bytes_written"] == MIB


def test_a_null_disk_reads_as_zeros_in_emulated_zones_too(fio):
    fio.configure(memory_disk("Null", "null"))
    zoned = {"zonemode": "zbd", "zonesize": MIB, "direct": 1, "read_beyond_wp": 1}
    outcome = fio.run({}, zoned, filename="Null", rw="read", verify="pattern", verify_pattern="0x00")
    assert outcome.total("read", "io_bytes") == 8 * MIB


def test_a_sync_reaches_the_disk_and_its_failure_the_job(fio, target):
    disk = target.faulty(target.malloc())
    fio.configure(attach(target.export(disk)))
    jobs = [{option: 1} for option in ("fsync", "fdatasync", "end_fsync", "fsync_on_close")] + [{}]
    shared = {"filename": "Nvme0n1", "rw": "write", "size": 16 * KIB}
    fio.run(*jobs, **shared)
    target.inject(disk, "flush", "failure", num=1000)
    assert [job["error"] for job in fio.start(*jobs, **shared).wait().jobs] == [*[errno.EIO] * 4, 0]


def test_a_failed_read_is_counted_where_the_job_goes_on(fio):
    fio.configure(
        memory_disk(),
        call("bdev_error_create", base_name="Malloc0"),
        call("bdev_error_inject_error", name="EE_Malloc0", io_type="read", error_type="failure", num=3),
    )
    (job,) = fio.start(filename="EE_Malloc0", rw="read", iodepth=4, continue_on_error="read").wait().jobs
    assert job["total_err"] == 3 and job["read"]["total_ios"] >= 1024


def test_a_replayed_write_does_not_wait_for_the_next(fio, target):
    disk = target.malloc()
    fio.configure(attach(target.export(disk)))
    microseconds = [1, 50_000, 100_000, 150_000, 600_000_000]
    actions = ["0 Nvme0n1 add", "0 Nvme0n1 open", *(f"{at} Nvme0n1 write 0 4096" for at in microseconds)]
    (fio.directory / "iolog").write_text("\n".join(["fio version 3 iolog", *actions, ""]))
    fio.start(read_iolog="iolog", iodepth=64)
    wait_until(lambda: iostat(target, disk)["num_write_ops"] == 4, "the writes before the pause have come")


def test_an_io_log_is_replayed_within_the_disk(fio, disk_file):
    fio.configure(file_disk(disk_file))
    actions = ["add", "open", "write 8192 4096", f"write {4 * MIB} 4096", "close"]
    (fio.directory / "iolog").write_text("fio version 2 iolog\n" + "".join(f"File {a}\n" for a in actions))
    assert "goes past the end" in fio.refusal(read_iolog="iolog", buffer_pattern="0x5a")
    assert disk_file.read_bytes() == bytes(8192) + b"\x5a" * 4096 + bytes(4 * MIB - 12288)
