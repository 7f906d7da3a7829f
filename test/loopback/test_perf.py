"""build/bin/nvme_perf, against the target."""

import json
import os
import re
import signal
import socket
import subprocess
from contextlib import contextmanager

import pytest
from harness.target import BINARY, SANITIZER_REPORT, SOCK_IMPL
from harness.util import KIB, MIB, PATIENCE, wait_until

PERF = BINARY.with_name("nvme_perf")
CPUS = sorted(os.sched_getaffinity(0))
TWO_CORES = f"--lcores 0@{CPUS[0]},1@{CPUS[-1]}"
LATENCIES = ["min_us", "p50_us", "p90_us", "p99_us", "p999_us", "p9999_us", "p99999_us", "max_us"]
IOSTAT_KEYS = {
    "reads": "num_read_ops",
    "writes": "num_write_ops",
    "bytes_read": "bytes_read",
    "bytes_written": "bytes_written",
}
MANY = 1_000_000


def address_of(subsystem):
    return "trtype:TCP adrfam:IPv4 traddr:{} trsvcid:{}".format(*subsystem.address)


def id_of(subsystem):
    return f"{address_of(subsystem)} subnqn:{subsystem.nqn}"


@contextmanager
def started(flags, *ids):
    assert ids, "with no -r it would use this machine's drives"
    argv = [PERF, "--no-huge", "-S", SOCK_IMPL]
    for one in ids:
        argv += ["-r", one if isinstance(one, str) else id_of(one)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*argv, *flags.split()], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, status=0):
    out, err = process.communicate(timeout=PATIENCE)
    assert not SANITIZER_REPORT.search(err), err
    assert process.returncode == status, out + err
    return out, err


def perf(flags, *ids, status=0):
    with started(flags, *ids) as process:
        return finish(process, status)


def measure(flags, *ids, status=0):
    out, err = perf(f"--json {flags}", *ids, status=status)
    return json.loads(out) | {"stderr": err}


def refusal(flags, *ids, status=1):
    out, err = perf(f"--json {flags}", *ids, status=status)
    assert not out
    return err


def iostat(target, bdev):
    (stats,) = target.rpc("bdev_get_iostat", name=bdev)["bdevs"]
    return {ours: stats[theirs] for ours, theirs in IOSTAT_KEYS.items()}


def counts(result):
    return {key: result[key] for key in IOSTAT_KEYS}


def patch(path, offset, data):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)


@pytest.mark.parametrize(
    "flags",
    [
        "-q 64 -o 4k -w randrw -M 70 -a 0.05 -t 0.1",
        f"-q 4 -o 1m -w rw -M 50 -d 20 -H -I -P 2 {TWO_CORES} --verify",
        "-q 4 -o 4k -w randread -d 200 --bulk-writer 64k:4 --separate-write-queues --sock-priority 3",
    ],
    ids=["warm-up", "split and verified", "bulk writer"],
)
def test_counts_agree_with_the_target(target, flags):
    subsystem = target.export(target.malloc(16 * MIB))
    result = measure(flags, subsystem)
    assert counts(result) == counts(result["namespaces"][0]) == iostat(target, subsystem.bdevs[0])
    assert result["writes"] and not result["errors"]


def test_figures_fit_together(subsystem):
    result = measure("-q 8 -o 8k -w randrw -M 70 -d 2000 -F 1.2 -LL --force --busy-poll 10", subsystem)
    assert result["ios"] == result["read"]["ios"] + result["write"]["ios"] == 2000
    assert result["read"]["ios"] == result["reads"] == pytest.approx(1400, abs=150)
    for part in (result, result["read"], result["write"], *result["namespaces"], *result["cores"]):
        assert part["iops"] == pytest.approx(part["ios"] / result["seconds"], rel=0.01)
        assert part["mib_s"] == pytest.approx(part["iops"] * 8 * KIB / MIB, rel=0.01)
        assert [part[key] for key in LATENCIES] == sorted(part[key] for key in LATENCIES)
        assert 0 < part["min_us"] <= part["mean_us"] <= part["max_us"]
        assert sum(row["ios"] for row in part["histogram"]) == part["ios"]
    # Little's law: no time between an I/O's start and its end is left out.
    assert result["mean_us"] * result["ios"] <= 8.01 * result["seconds"] * 1e6


def test_latency_covers_all_of_a_run_at_depth_1(subsystem):
    result = measure("-q 1 -o 4k -w read -d 50", subsystem)
    assert result["mean_us"] * 50 == pytest.approx(result["seconds"] * 1e6, abs=2)


def test_io_that_outlasts_the_run_counts_as_latency_only(target):
    subsystem = target.export(target.delay(target.null(), read_us=50_000))
    result = measure("-q 2 -o 4k -w read -t 0.01", subsystem)
    assert (result["seconds"], result["iops"], result["reads"]) == (0.01, 0, 2)
    assert result["min_us"] > 10_000


def test_bulk_writer_is_counted_apart(subsystem):
    result = measure("-q 1 -o 4k -w read -d 100 --bulk-writer 128k:2 --separate-write-queues -P 2", subsystem)
    assert (result["ios"], result["write"]["ios"], result["controllers"][0]["io_queues"]) == (100, 0, 4)
    assert result["bytes_written"] == result["writes"] * 128 * KIB > 0
    assert result["bulk"]["mib_s"] == pytest.approx(result["bulk"]["iops"] / 8, rel=0.01)


def test_text_has_the_usual_columns(subsystem):
    out, err = perf("-q 2 -o 4096 -w read -d 10% -LL -M 5 -i 1 --transport-stats", subsystem)
    assert re.search(r"^Device Information +: +IOPS +MiB/s +Average +min +max$", out, re.MULTILINE)
    assert re.search(rf"subnqn:{subsystem.nqn}\) NSID 1 from core +\d+:( +[\d.]+){{5}}$", out, re.MULTILINE)
    assert len(re.findall(r"^Total +:( +[\d.]+){5}$", out, re.MULTILINE)) == 1
    assert all(text in out for text in ("P99.999", "100.0000%", "1 I/O queues", "102 reads, 0 writes"))
    assert "-M (--rwmixread) has no effect" in err and "-i (--shmem-grp-id) has no effect" in err


@pytest.mark.parametrize(
    ("flag", "cores", "queues"),
    [("", [[0], [1], [0]], [2, 1]), ("--use-every-core", [[0, 1]] * 3, [2, 2])],
)
def test_discovered_namespaces_are_dealt_to_cores(target, flag, cores, queues):
    first = target.export(target.null(), target.null())
    target.export(target.null(), address=first.address)
    result = measure(f"-q 2 -o 4k -w read -d 10 {TWO_CORES} {flag}", address_of(first))
    assert [row["cores"] for row in result["namespaces"]] == cores
    assert [row["reads"] for row in result["namespaces"]] == [10 * len(own) for own in cores]
    assert [row["io_queues"] for row in result["controllers"]] == queues


def test_discover_and_identify(target):
    odd = 'nqn.2025-01.org.example:"quoted"\\'
    subsystem = target.export(target.null(), target.null(8 * MIB, 4096), nqn=odd, model_number='a "b" \\n')
    assert perf("--discover", address_of(subsystem))[0] == id_of(subsystem) + "\n"
    assert [row["subnqn"] for row in measure("--discover", address_of(subsystem))["subsystems"]] == [odd]
    (controller,) = measure("--identify", f"{address_of(subsystem)} ns:2")["controllers"]
    assert (controller["subnqn"], controller["model_number"]) == (odd, 'a "b" \\n')
    assert [(ns["nsid"], ns["nsze"], ns["block_size"]) for ns in controller["namespaces"]] == [
        (2, 2048, 4096)
    ]
    assert re.search(r"size_bytes +4194304", perf("--identify", subsystem)[0])


@pytest.mark.parametrize("io_type", ["read", "write"])
def test_verify_finds_one_wrong_bit(target, io_type):
    disk = target.faulty(target.malloc())
    target.inject(disk, io_type, "corrupt_data", corrupt_offset=3000, corrupt_value=4)
    result = measure("-q 1 -o 4k -w write -d 50 --verify --force -Q 1", target.export(disk), status=1)
    assert (result["verified"], result["mismatches"], result["errors"]) == (49, 1, 1)
    assert "wrong data at byte 3000:" in result["stderr"]


def test_verify_finds_stale_and_misplaced_data(target, disk_file):
    lower = target.aio(disk_file)
    disk = target.faulty(lower)
    subsystem = target.export(disk)
    flags = "-q 4 -o 4k -d 16 --verify --force -Q 1"
    assert "no stamp at byte" in measure(f"-w read {flags}", subsystem, status=1)["stderr"]
    assert measure(f"-w write {flags}", subsystem)["verified"] == 16
    assert measure(f"-w read {flags}", subsystem)["verified"] == 16
    earlier = disk_file.read_bytes()

    target.inject(disk, "read", num=MANY)
    with started(f"--json -w write {flags}", subsystem) as process:
        wait_until(lambda: iostat(target, lower)["writes"] == 32, "the second run has written all")
        patch(disk_file, 8192, earlier[8192:12288])
        patch(disk_file, 20480 + 512, disk_file.read_bytes()[:512])
        target.inject(disk, "clear")
        out, err = finish(process, status=1)
    assert json.loads(out)["mismatches"] == 2
    assert "stale data at byte 8192" in err
    assert "misplaced data at byte 20992: it belongs at byte 0" in err


def test_verify_shares_a_small_disk_between_paths_cores_and_bulk_writers(target):
    subsystem = target.export(target.malloc(256 * KIB))
    flags = f"-q 8 -o 4k -w randrw -M 50 -d 300 --verify --bulk-writer 32k:1 --use-every-core {TWO_CORES}"
    result = measure(flags, subsystem, subsystem)
    assert result["verified"] == result["read"]["ios"] + 32
    assert "lower -q or -o" in refusal(f"{flags} -q 9", subsystem, subsystem)


def test_an_error_ends_the_run_unless_told_otherwise(target):
    disk = target.faulty(target.null())
    subsystem = target.export(disk)
    target.inject(disk, "read", "nvme_failure", num=MANY, nvme_sct=2, nvme_sc=0x81)
    result = measure("-q 1 -o 4k -w read -t 100", subsystem, status=1)
    assert (result["errors"], result["reads"]) == (1, 0)
    assert "a read at byte 0 failed with status 0x281" in result["stderr"]
    result = measure("-q 4 -o 4k -w read -d 12 -Q 5", subsystem)
    assert (result["errors"], result["stderr"].count("a read at byte")) == (12, 3)
    assert "cannot tell whether" in refusal("-q 1 -o 4k -w write -d 1", subsystem)


def test_a_namespace_that_goes_fails_its_io_without_recursion(target):
    subsystem = target.export(target.delay(target.null(), read_us=1000))
    with started("--json -q 64 -o 4k -w read -t 100 -Q 500", subsystem) as process:
        wait_until(lambda: iostat(target, subsystem.bdevs[0])["reads"], "it runs")
        subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
        # Only a namespace that the driver knows to be gone fails inside the submission.
        assert any("a read at" in line and "status 0x300" in line for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        assert json.loads(finish(process)[0])["errors"]


def test_interrupt_gives_the_results_so_far(target):
    subsystem = target.export(target.delay(target.null(), read_us=5000))
    with started("--json -q 4 -o 4k -w read -t 100", subsystem) as process:
        assert any(re.search(r"measuring +\d+ IOPS", line) for line in process.stderr)
        process.send_signal(signal.SIGINT)
        result = json.loads(finish(process)[0])
    assert result["interrupted"] and result["seconds"] < 100
    assert counts(result) == iostat(target, subsystem.bdevs[0])


def test_a_second_interrupt_leaves_stuck_io_behind(target):
    lower = target.null()
    disk = target.faulty(lower)
    target.inject(disk, "read", num=2)
    with started("--json -q 3 -o 4k -w read -d 3", target.export(disk)) as process:
        wait_until(lambda: iostat(target, lower)["reads"], "the third read has passed")
        wait_until(lambda: process.send_signal(signal.SIGINT) or process.poll(), "it gives up", 0.05)
        out, err = finish(process, status=1)
    target.inject(disk, "clear")
    assert json.loads(out)["unfinished"] >= 2
    assert "gave up waiting" in err


SIZE = 4 * MIB
MD_MAGIC = (0xA92B4EFC).to_bytes(4, "little")
ZFS_MAGIC = (0xBAB10C).to_bytes(8, "little")
SIGNATURES = [
    ("MBR", 510, b"\x55\xaa"),
    ("GPT", 512, b"EFI PART"),
    ("GPT", 4096, b"EFI PART"),
    ("GPT", SIZE - 512, b"EFI PART"),
    ("ext4", 1080, b"\x53\xef"),
    ("XFS", 0, b"XFSB"),
    ("btrfs", 65600, b"_BHRfS_M"),
    ("FAT", 54, b"FAT16   "),
    ("FAT", 82, b"FAT32   "),
    ("NTFS", 3, b"NTFS    "),
    ("LVM", 512, b"LABELONE"),
    ("LUKS", 0, b"LUKS\xba\xbe"),
    ("swap", 4086, b"SWAPSPACE2"),
    ("swap", 65526, b"SWAPSPACE2"),
    ("(md)", 4096, MD_MAGIC),
    ("(md)", SIZE - 8 * KIB, MD_MAGIC),
    ("(md)", SIZE - 64 * KIB, MD_MAGIC),
    ("ZFS", 133 * KIB, ZFS_MAGIC),
    ("ZFS", SIZE - KIB, ZFS_MAGIC),
    ("BlueStore", 0, b"bluestore block device\n"),
    ("VMFS", MIB, (0xC001D00D).to_bytes(4, "little")),
]


def test_guard_names_what_it_finds_and_writes_nothing(target, tmp_path):
    disks = [target.malloc(8 * KIB)]
    for number, (_, offset, magic) in enumerate(SIGNATURES):
        path = tmp_path / str(number)
        path.touch()
        os.truncate(path, SIZE)
        patch(path, offset, magic)
        disks.append(target.uring(path))
    subsystem = target.export(*disks)
    flags = "-q 1 -o 4k -d 1"

    lines = refusal(f"{flags} -w randrw -M 99", subsystem).splitlines()
    for nsid, (line, (name, offset, _)) in enumerate(zip(lines, SIGNATURES, strict=True), 2):
        assert all(text in line for text in (f"NSID {nsid} has", name, f"at byte {offset})", "--force"))
    assert "MBR" in refusal(f"{flags} -w read --bulk-writer 4k", f"{id_of(subsystem)} ns:2")
    assert measure(f"{flags} -w read", subsystem)["reads"] == len(disks)
    assert not any(stats["num_write_ops"] for stats in target.rpc("bdev_get_iostat")["bdevs"])
    assert measure(f"{flags} -w write --force", subsystem)["writes"] == len(disks)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-q 0", "-q (--io-depth): '0' is not a whole number from 1 to 65535"),
        ("-o 4x", "-o (--io-size): '4x' is not"),
        ("-o 18014398509481988k", "-o (--io-size)"),
        ("-t nan", "-t (--time): 'nan' is not a number"),
        ("-t", "-t (--time) needs a value"),
        ("-w randomly", "'randomly' is none of"),
        ("-w rw", "needs -M"),
        ("-d 5 -a 1", "exclude each other"),
        ("-A 100", "not a power of 2"),
        ("--bulk-writer 64k:0", "--bulk-writer: '0' is not"),
        ("--placement far", "'far' is none of"),
        ("--psk-path key", "cannot open path 'key'"),
        ("-S ssl", "needs --psk-path"),
        ("--fast", "--fast is unknown"),
        ("disk", "'disk' is no flag"),
        ("-r trtype:FC", "use TCP, RDMA or PCIe"),
        ("-r trtype:TCP", "needs a traddr"),
        ("-r subnqn:x", "need trtype:TCP"),
        ("-r colour:\x1b", "is not printable"),
        ("-r colour:red", "the key 'colour' is unknown"),
    ],
)
def test_bad_flags_are_named(flags, message):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = "trtype:TCP traddr:{} trsvcid:{}".format(*closed.getsockname())
        assert message in refusal(f"-q 1 -o 4k -w read -t 1 {flags}", nowhere, status=2)


def test_unsuitable_targets_are_explained(target):
    subsystem = target.export(target.null(block_size=4096))
    flags = "-q 1 -o 4k -w read -d 1"
    assert "not a multiple of its block size, 4096" in refusal(f"{flags} -o 512", subsystem)
    assert "lower -q or -o" in refusal(f"{flags} -o 4m -q 65535", subsystem)
    assert "has no namespace 7" in refusal(flags, f"{id_of(subsystem)} ns:7")
    assert "check subnqn" in refusal(flags, f"{id_of(subsystem)}x")
