"""Load from Linux's initiator, through fio and libaio."""

from __future__ import annotations

import json
import re
import time
import uuid

from ..client import Failure
from .experiments import BULK_DEPTH, BULK_SIZE
from .load import PERCENTILES, Figures, Load
from .machine import Machine

SCAN_SECONDS = 30
MIB = 1 << 20


def _host_id(hostnqn: str) -> uuid.UUID:
    """Linux wants one ID for each NQN, and nvme-cli takes the one in the NQN."""
    try:
        return uuid.UUID(hostnqn.rpartition(":")[2])
    except ValueError:
        return uuid.uuid5(uuid.NAMESPACE_OID, hostnqn)


def _connect_options(machine: Machine, load: Load) -> str:
    # Without ctrl_loss_tmo, I/O to a target that has died would hang for 10 minutes.
    endpoint = load.endpoint
    options = f"transport={endpoint.transport},traddr={endpoint.address},trsvcid={endpoint.port}"
    options += ",duplicate_connect,ctrl_loss_tmo=0"
    if load.case.separate_queues:
        options += f",nr_write_queues={len(machine.cpus)}"
    if load.hostnqn:
        options += f",hostnqn={load.hostnqn},hostid={_host_id(load.hostnqn)}"
    return options


def _disk(machine: Machine, controller: str, nsid: int) -> str:
    deadline = time.monotonic() + SCAN_SECONDS
    while time.monotonic() < deadline:
        for path, text in machine.read(f"/sys/class/nvme/{controller}/nvme*/nsid").items():
            # With multipath, nvme0c1n1 is a hidden path of nvme0n1.
            name = re.sub(r"c[0-9]+", "", path.split("/")[-2])
            if text == str(nsid) and machine.call("exists", path=f"/dev/{name}"):
                return name
        time.sleep(0.05)
    raise Failure(f"{machine.name}: {controller} shows no namespace {nsid} after {SCAN_SECONDS} s")


def _connect(machine: Machine, load: Load) -> list[str]:
    """A controller has one connection for each CPU, so several for a CPU take as many controllers."""
    nqn = load.endpoint.nqn
    if nqn in machine.read("/sys/class/nvme/*/subsysnqn").values():
        raise Failure(
            f"{machine.name} is connected to {nqn} already, and the load would mix with that connection's;"
            " disconnect it first"
        )
    options = _connect_options(machine, load)
    disks = []
    for _ in range(load.case.connections_per_core):
        doing = f"connect the kernel to {nqn} (dmesg may say why)"
        disks.append(
            _disk(machine, machine.call("attach", doing, nqn=nqn, options=options), load.endpoint.nsid)
        )
    if len(set(disks)) < len(disks):
        policy = f"/sys/block/{disks[0]}/device/iopolicy"
        machine.call("write", "spread I/O over the paths", path=policy, text="round-robin")
    return disks


class Kernel:
    name = "kernel"

    def __init__(self, transport: str) -> None:
        self.transport = transport

    def check(self, machine: Machine) -> str:
        machine.require_program("fio", "install the package fio")
        if not machine.is_root:
            raise Failure(f"{machine.name}: the kernel's initiator needs root")
        needed = (f"/sys/module/nvme_{self.transport}", "/dev/nvme-fabrics")
        if not all(machine.call("exists", path=path) for path in needed):
            raise Failure(
                f"{machine.name}: the kernel's initiator is not loaded; run modprobe nvme-{self.transport}"
            )
        return f"{machine.kernel}, {machine.run(['fio', '--version']).output.strip()} with libaio"

    def prepare(self, machine: Machine, cpus: list[int], load: Load) -> list[str]:
        case, disks = load.case, _connect(machine, load)
        argv = ["fio", "--output-format=json", *([] if case.writes else ["--readonly"])]
        argv += ["--thread", "--ioengine=libaio", "--direct=1", "--allow_file_create=0", "--norandommap"]
        argv += [
            "--time_based",
            f"--runtime={load.seconds * 1000:.0f}ms",
            f"--ramp_time={load.warm_up * 1000:.0f}ms",
        ]
        argv += ["--group_reporting", "--unified_rw_reporting=1", "--lat_percentiles=1"]
        argv.append("--percentile_list=" + ":".join(f"{level:g}" for level in PERCENTILES.values()))
        jobs, depth = (case.depth, 1) if case.bulk_writer else (1, case.depth)
        for cpu in cpus:
            for disk in disks:
                argv += ["--name=load", f"--filename=/dev/{disk}", f"--cpus_allowed={cpu}"]
                argv += [f"--rw={case.workload.pattern}", f"--bs={case.workload.size}"]
                argv += [
                    f"--rwmixread={case.workload.read_percent}",
                    f"--numjobs={jobs}",
                    f"--iodepth={depth}",
                ]
        if case.bulk_writer:
            argv += ["--name=bulk", "--new_group", f"--filename=/dev/{disks[0]}", f"--cpus_allowed={cpus[0]}"]
            argv += ["--rw=write", f"--bs={BULK_SIZE}", f"--iodepth={BULK_DEPTH}"]
        return argv

    def figures(self, output: str) -> Figures:
        # fio puts its warnings before the JSON.
        groups = {job["jobname"]: job for job in json.loads(output[output.index("{") :])["jobs"]}
        if failed := [job["error"] for job in groups.values() if job["error"]]:
            raise ValueError(f"a job ended with errno {failed[0]}")
        totals = groups["load"]["mixed"]
        figures = {"iops": totals["iops"], "mib_s": totals["bw_bytes"] / MIB, "ios": totals["total_ios"]}
        figures["mean_us"] = totals["lat_ns"]["mean"] / 1000
        for key, level in PERCENTILES.items():
            figures[key] = totals["lat_ns"]["percentile"][f"{level:f}"] / 1000 if totals["total_ios"] else 0
        if "bulk" in groups:
            figures["bulk_mib_s"] = groups["bulk"]["mixed"]["bw_bytes"] / MIB
        return figures

    def release(self, machine: Machine) -> None:
        machine.call("detach_all", "disconnect the kernel")
