"""The published job files, with only paths, cores, addresses and run times changed."""

import os
import re

import pytest
from fio_run import ENGINE, iostat
from harness.util import DATA, free_port


def published(name, **changes):
    text = (DATA / name).read_text()
    for key, value in changes.items():
        text, count = re.subn(f"^{key}=.*$", f"{key}={value}", text, flags=re.MULTILINE)
        assert count == 1, f"{name} has no {key}"
    return text


@pytest.fixture
def disks(target, tmp_path):
    """The six disks of cnode0 and then the one of cnode1, with host-bdevs.json pointing at them."""
    address = ("127.0.0.1", free_port())
    disks = [target.malloc() for _ in range(7)]
    target.export(*disks[:6], nqn="nqn.2018-09.io.spdk:cnode0", address=address)
    target.export(disks[6], nqn="nqn.2018-09.io.spdk:cnode1", address=address)
    config = (DATA / "host-bdevs.json").read_text().replace('"4420"', f'"{address[1]}"')
    (tmp_path / "host-bdevs.json").write_text(config)
    return disks


def test_the_adq_job(fio, target, disks):
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:3]))
    text = published("adq.fio", ioengine=ENGINE, cpus_allowed=cpus, ramp_time="200ms", runtime="500ms")
    outcome = fio.start_file(text).finish()
    reads = [iostat(target, disk)["num_read_ops"] for disk in disks]
    assert all(reads[:6]) and not reads[6]
    assert 0 < outcome.total("read") < sum(reads), "the ramp counts only at the target"
    (group,) = outcome.jobs
    assert set(group["read"]["clat_ns"]["percentile"]) == {"99.000000", "99.900000", "99.990000"}
    assert group["iodepth_submit"]["8"] > 0, "no batch had iodepth_batch commands"


def test_the_scaling_job(fio, target, disks):
    text = published("scaling.fio", ioengine=ENGINE, ramp_time=0, runtime="500ms")
    outcome = fio.start_file(text).finish()
    stats = [iostat(target, disk) for disk in disks]
    assert [bool(row["num_write_ops"]) for row in stats] == [True, *[False] * 5, True]
    assert outcome.total("read") == sum(row["num_read_ops"] for row in stats)
    assert outcome.total("write") == sum(row["num_write_ops"] for row in stats)
    assert outcome.total("write", "io_bytes") == sum(row["bytes_written"] for row in stats)
