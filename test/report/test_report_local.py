"""Real runs on one machine."""

import os
import shlex
import signal
import socket

import pytest
from harness.util import wait_until
from nvlane.adq.cli import _parser as adq_parser
from nvlane.report.experiments import EXPERIMENTS
from reporting import ENDLESS, QUICK


def existing(subsystem):
    host, port = subsystem.address
    return ["--without-nvlane", "--existing", f"old={host}:{port}/{subsystem.nqn}"]


def counted(target, key):
    return sum(disk[key] for disk in target.rpc("bdev_get_iostat")["bdevs"])


def test_all_six_experiments(report, needs_matplotlib):
    report.run(*QUICK, "--seconds", "1", "--target-cpus", str(min(os.sched_getaffinity(0))))
    results = report.results
    assert list(results["experiments"]) == list(EXPERIMENTS)
    for name, experiment in EXPERIMENTS.items():
        assert report.runs(name)
        for run in report.runs(name):
            assert all(run["figures"][key] > 0 for key in experiment.tabled), run
        assert experiment.title in report.output
        assert experiment.title in report.page.text
    count = sum(len(report.runs(name)) for name in EXPERIMENTS)
    assert f"[{count}/{count}," in report.errors
    assert results["stopped_by"] == ""
    assert os.uname().release in results["machines"]["Target"]["Kernel"]
    assert results["targets"]["nvlane"]["Version"] != "unknown"
    assert "Not scaled" in report.notes("target-cores")
    assert "loopback, where ADQ has no NIC queues" in report.page.text
    assert not report.running()


def test_a_peer_takes_turns_and_gets_its_flags(report):
    peer = ["--peer", report.bin / "nvmf_tgt", "--flags", "peer=-u --no-huge"]
    report.run(*QUICK, "--rounds", "2", "-e", "latency", "--no-page", *peer)
    runs = report.runs("latency")
    assert [run["target"] for run in runs] == ["nvlane", "peer", "peer", "nvlane"]
    assert [run["commands"][0].endswith("-u --no-huge") for run in runs] == [False, True, True, False]
    assert "nvlane ÷ peer" in report.output


def test_adq_is_switched_in_the_targets(report):
    """Over loopback, a peer gets only the priority."""
    real, log = (report.bin / "nvmf_tgt").readlink(), report.folder / "configurations"
    program = report.script("nvmf_tgt", f'(cat "$6"; echo) >>{log}; exec {shlex.quote(str(real))} "$@"')
    cpu = str(min(os.sched_getaffinity(0)))
    report.run(*QUICK, "-e", "adq", "--no-page", "--target-cpus", cpu, "--peer", program)
    lines = log.read_text().splitlines()[-4:]
    assert ['"sock_priority": 1' in line for line in lines] == [False, False, True, True]
    assert [line.partition('"enable_placement_id": ')[2][0] for line in lines] == ["0", "0", "1", "0"]
    assert "Placement stayed off in peer" in report.notes("adq")


def test_an_existing_target_is_only_read(report, target):
    report.run(*QUICK, "--no-page", *existing(target.export(target.malloc())))
    assert counted(target, "num_read_ops") > 0
    assert counted(target, "num_write_ops") == counted(target, "num_unmap_ops") == 0
    assert not report.runs("bulk-writer")
    assert "left out for old" in report.notes("bulk-writer")
    assert {run["step"] for run in report.runs("target-cores")} == {"its own"}


def test_an_existing_target_is_written_when_allowed(report, target):
    flags = [*QUICK, "--no-page", "-e", "bulk-writer", *existing(target.export(target.malloc()))]
    assert "--allow-writes" in report.run(*flags, status=2).errors
    assert counted(target, "num_write_ops") == 0
    report.run(*flags, "--allow-writes", "old")
    assert counted(target, "num_write_ops") > 0
    assert "--force" not in report.runs("bulk-writer")[0]["commands"][0]


def test_the_target_sees_the_connections_that_the_report_names(report, target):
    subsystem = target.export(target.malloc())
    report.start(
        *ENDLESS, "-e", "adq", "--target-cpus", str(min(os.sched_getaffinity(0))), *existing(subsystem)
    )

    def io_queues():
        return sum(each["qid"] > 0 for each in subsystem.rpc("nvmf_subsystem_get_qpairs"))

    wait_until(lambda: counted(target, "num_read_ops") > 1000, "the load runs", interval=0.05)
    assert io_queues() == 3
    report.stop()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_everything_and_keeps_an_earlier_result(report, number):
    (report.folder / "report.json").write_text('"earlier"')
    report.start(*ENDLESS)
    _, folder = report.wait_for_load()
    os.killpg(report.process.pid, number)
    report.wait(128 + number)
    assert not report.running()
    assert not folder.exists()
    assert report.results == "earlier"


def test_a_target_that_dies_ends_the_load(report):
    report.start(*ENDLESS)
    target, _ = report.wait_for_load()
    os.kill(target, signal.SIGKILL)
    assert "target nvlane was ended by signal 9" in report.wait(2).errors
    assert not report.running()


def test_runs_before_a_failure_are_kept(report, needs_matplotlib):
    real = shlex.quote(str((report.bin / "nvme_perf").readlink()))
    report.script("nvme_perf", f'mkdir {report.folder}/once && exec {real} "$@"; echo "<b>"')
    report.run(*QUICK, "--rounds", "2", "-e", "latency", status=2)
    assert len(report.runs("latency")) == 1
    assert "round 2" in report.results["stopped_by"]
    assert "gave no usable result" in report.page.text
    assert "stopped early" in report.output


def test_a_peer_that_refuses_its_flags_is_found_before_any_run(report):
    report.run(*ENDLESS, "--peer", report.bin / "nvmf_tgt", "--flags", "peer=--nonsense", status=2)
    assert "target peer exited with 2" in report.errors
    assert "--nonsense" in report.errors


def test_a_port_in_use_and_an_absent_target(report):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        report.run(*ENDLESS, "--port", str(port), status=2)
        assert f"cannot listen on 127.0.0.1 port {port}" in report.errors
        report.run(*ENDLESS, "--existing", f"old=127.0.0.1:{port}/nqn.2026-01.com.example:a", status=2)
        assert "cannot reach old" in report.errors


def nic_calls(report):
    """As adq.py itself understands them."""
    calls = [
        adq_parser().parse_args(line.split()) for line in (report.folder / "calls").read_text().splitlines()
    ]
    return [(call.command, getattr(call, "side", None), "baseline" in call) for call in calls]


def test_the_nics_are_switched_for_each_run(report):
    script = report.script("adq.py", f'echo "$*" >>{report.folder}/calls')
    cpu = str(min(os.sched_getaffinity(0)))
    report.run(*QUICK, "--no-page", "-e", "adq,latency", "--target-cpus", cpu, "--adq-script", script)
    reverts = [("revert", None, False)] * 2
    off, on = ([("apply", side, baseline) for side in ("host", "target")] for baseline in (True, False))
    assert nic_calls(report) == off + reverts + on + reverts


def test_the_nics_are_restored_after_ctrl_c(report):
    report.start(
        *ENDLESS, "-e", "adq", "--adq-script", report.script("adq.py", f'echo "$*" >>{report.folder}/calls')
    )
    report.wait_for_load()
    os.killpg(report.process.pid, signal.SIGINT)
    report.wait(130)
    assert [call[0] for call in nic_calls(report)] == ["apply", "apply", "revert", "revert"]
