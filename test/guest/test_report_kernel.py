"""report.py with the kernel's initiator. The guest measures, and the page is made outside."""

import importlib.util
import json
import subprocess
import sys

from harness.util import require
from vm import REPO, Guest


def test_the_kernel_as_initiator(tmp_path):
    require(importlib.util.find_spec("matplotlib"), "python3-matplotlib is not installed")
    Guest(tmp_path).run("report_kernel")

    experiments = json.loads((tmp_path / "kernel.json").read_text())["experiments"]
    latency, bulk = experiments["latency"]["runs"], experiments["bulk-writer"]["runs"]
    assert [run["target"] for run in latency] == ["nvlane", "linux"]
    assert all("--readonly" in run["commands"][-1] for run in latency)
    assert [(run["target"], run["variant"]) for run in bulk] == [
        ("nvlane", "shared queues"),
        ("nvlane", "separate queues"),
    ]
    for run in latency + bulk:
        assert run["figures"]["iops"] > 0
        assert 0 < run["figures"]["p50_us"] <= run["figures"]["p9999_us"]
    assert all("bulk_mib_s" in run["figures"] for run in bulk)

    plot = [sys.executable, REPO / "scripts/report.py", "--plot", tmp_path / "kernel.json"]
    subprocess.run(plot, check=True, timeout=120)
    page = (tmp_path / "kernel.html").read_text()
    assert "<svg" in page
    assert "nvlane ÷ linux from kernel" in page
