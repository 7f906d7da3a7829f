"""Jobs that start, wait and end, and what they hold meanwhile."""

import os
import signal
import time

import pytest
from fio_run import attach, call, iostat, memory_disk
from harness.rpc import RpcError
from harness.util import KIB, MIB, wait_until

ENDLESS = {"rw": "randread", "time_based": 1, "runtime": 600, "rate_iops": 500}


def await_reads(target, disk):
    before = iostat(target, disk)["num_read_ops"]
    wait_until(lambda: iostat(target, disk)["num_read_ops"] > before, f"{disk} is being read")


def interrupt(fio):
    fio.process.send_signal(signal.SIGINT)
    return fio.wait()


def watch_for_shutdown(target):
    """A disk, and a probe. Only an orderly shutdown makes the target flush a disk that nobody has synced."""
    disk = target.faulty(target.malloc())
    target.inject(disk, "flush", "failure")
    return disk, lambda: iostat(target, disk)["io_error"] == {"failed": 1}


def test_a_controller_has_queues_only_for_the_jobs_that_use_it_at_once(fio, target):
    first, second = target.export(target.malloc()), target.export(target.malloc())
    fio.configure(attach(first, "Nvme1"), attach(second, "Nvme10"))
    later = {"stonewall": 1, "filename": "Nvme1n1", "numjobs": 2}
    fio.start({"filename": "Nvme1n1", "numjobs": 3}, {"filename": "Nvme10n1"}, later, **ENDLESS)
    await_reads(target, second.bdevs[0])
    assert [len(subsystem.qpairs()) for subsystem in (first, second)] == [1 + 3, 1 + 1]


def test_more_jobs_than_reactors_run_in_turn(fio):
    fio.configure(memory_disk())
    job = {"stonewall": 1, "numjobs": 70, "filename": "Malloc0", "rw": "read", "size": 8 * KIB}
    assert fio.run(job, job).total("read") == 2 * 70 * 2
    assert "at most 128 jobs" in fio.refusal(job | {"numjobs": 129})


@pytest.mark.parametrize("create_serialize", [0, 1])
def test_a_job_ends_while_another_goes_on_through_its_queue(fio, target, create_serialize):
    disk, was_shut_down = watch_for_shutdown(target)
    fio.configure(attach(target.export(disk), num_io_queues=1))
    brief, long = {"size": 4 * KIB}, {"size": 400 * KIB, "rate_iops": 400}
    outcome = fio.run(brief, long, filename="Nvme0n1", rw="read", create_serialize=create_serialize)
    assert outcome.total("read") == iostat(target, disk)["num_read_ops"] == 101
    assert outcome.jobs[1]["read"]["runtime"] >= 240
    assert was_shut_down()


def test_ctrl_c_gives_results_and_shuts_down(fio, target):
    disk, was_shut_down = watch_for_shutdown(target)
    fio.configure(attach(target.export(disk)))
    fio.start({"numjobs": 2}, {"stonewall": 1}, filename="Nvme0n1", iodepth=8, **ENDLESS)
    await_reads(target, disk)
    assert interrupt(fio).total("read") == iostat(target, disk)["num_read_ops"]
    assert was_shut_down()


def test_controllers_are_shut_down_when_no_job_could_start(fio, target):
    disk, was_shut_down = watch_for_shutdown(target)
    fio.configure(attach(target.export(disk))).refusal(filename="Nvme0n2")
    assert was_shut_down()


def test_a_stuck_disk_costs_no_cpu_and_does_not_outlast_ctrl_c(fio, target):
    stuck, (healthy, was_shut_down) = target.faulty(target.malloc()), watch_for_shutdown(target)
    fio.configure(attach(target.export(stuck)), attach(target.export(healthy), "Nvme1"))
    fio.start(filename="Nvme0n1", **ENDLESS)
    await_reads(target, stuck)
    target.inject(stuck, "read", "pending")
    time.sleep(0.1)
    before = fio.cpu_seconds()
    time.sleep(0.5)
    assert fio.cpu_seconds() - before < 0.1
    assert "gives up on I/O" in interrupt(fio).log
    assert was_shut_down()
    target.inject(stuck, "clear", "failure")


def test_a_job_that_sleeps_beyond_the_timeouts_keeps_its_controller(fio, target):
    subsystem = target.export(target.malloc())
    timeouts = {"timeout_us": 2_000_000, "action_on_timeout": "reset", "keep_alive_timeout_ms": 2000}
    fio.configure(call("bdev_nvme_set_options", **timeouts), attach(subsystem))
    job = {"rw": "write", "bs": 64 * KIB, "size": 192 * KIB, "end_fsync": 1}
    outcome = fio.run(job, filename="Nvme0n1", thinktime="4s", thinktime_blocks=2)
    assert outcome.total("write") == 3 and outcome.jobs[0]["write"]["runtime"] >= 4000
    assert "is away" not in outcome.log


def test_a_job_survives_the_loss_of_its_connections(fio, target):
    subsystem = target.export(target.malloc())
    fio.configure(attach(subsystem))
    job = {"rw": "randwrite", "verify": "crc32c", "iodepth": 8, "rate_iops": ",1500"}
    fio.start(job, filename="Nvme0n1", spdk_rpc_listen_addr="rpc.sock")
    wait_until(lambda: iostat(target, subsystem.bdevs[0])["num_write_ops"], "the job writes")
    (before,) = subsystem.controllers()
    fio.rpc("bdev_nvme_reset_controller", name="Nvme0")
    assert any(controller["cntlid"] != before["cntlid"] for controller in subsystem.controllers())
    assert fio.finish().total("read", "io_bytes") == 4 * MIB


def test_a_removed_namespace_fails_only_its_own_job(fio, target):
    subsystem = target.export(target.malloc(), target.malloc())
    fio.configure(attach(subsystem))
    fio.start({"filename": "Nvme0n1"}, {"filename": "Nvme0n2"}, **ENDLESS)
    await_reads(target, subsystem.bdevs[0])
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    wait_until(lambda: "io_u error on file Nvme0n1" in fio.log(), "the first job fails")
    await_reads(target, subsystem.bdevs[1])
    assert [bool(job["error"]) for job in interrupt(fio).jobs] == [True, False]


def test_rpcs_see_a_disk_in_use_and_cannot_delete_it(fio):
    fio.configure(memory_disk(), memory_disk("Spare"))
    fio.start(filename="Malloc0", spdk_rpc_listen_addr="rpc.sock", **ENDLESS)
    await_reads(fio, "Malloc0")
    with pytest.raises(RpcError, match="used by a job of fio"):
        fio.rpc("bdev_malloc_delete", name="Malloc0")
    assert fio.rpc("bdev_malloc_delete", name="Spare")
    interrupt(fio)
    assert not (fio.directory / "rpc.sock").exists()


def test_jobs_keep_the_cpus_that_fio_gave_them(fio, target):
    allowed = os.sched_getaffinity(0)
    disks = [target.malloc(), target.malloc()]
    fio.configure(attach(target.export(*disks)))
    fio.start({"filename": "Nvme0n1", "cpus_allowed": max(allowed)}, {"filename": "Nvme0n2"}, **ENDLESS)
    for disk in disks:
        await_reads(target, disk)
    narrowed = [cpus for cpus in fio.affinities() if cpus != allowed]
    assert narrowed == ([{max(allowed)}] if len(allowed) > 1 else [])
