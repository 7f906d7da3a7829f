"""The RDMA initiator, over soft-RoCE."""

import json
import subprocess
from pathlib import Path

import pytest
from harness.util import PATIENCE, require
from vm import BUILD, Guest


def run_in_guest(folder, scenario):
    require((BUILD / "fio/spdk_bdev").exists(), "the fio engine is not built; run test/run.sh rdma")
    Guest(folder).run(scenario)


def test_against_linux_and_a_target_that_misbehaves(tmp_path):
    run_in_guest(tmp_path, "rdma_initiator_linux")


def test_against_our_target_and_in_a_report(tmp_path):
    run_in_guest(tmp_path, "rdma_initiator_own")

    report = json.loads((tmp_path / "report.json").read_text())
    runs = report["experiments"]["latency"]["runs"]
    assert report["settings"]["Transport"] == "RDMA"
    assert {run["initiator"] for run in runs} == {"nvme_perf", "kernel"}
    assert all(run["figures"]["iops"] > 0 for run in runs)
    assert any("trtype:RDMA" in run["commands"][-1] for run in runs)


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="this machine has an RDMA device")
def test_without_a_device_the_error_has_the_remedy():
    argv = [BUILD / "bin/nvme_perf", "--no-huge", "--discover", "-H", "-r", "trtype:RDMA traddr:127.0.0.1"]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert result.returncode == 1
    assert "there is no RDMA device" in result.stderr
    assert "rdma link add" in result.stderr
    assert "(--enable-tcp-hdgst) has no effect over RDMA" in result.stderr
