"""rpc.py ls."""

import pytest
from harness.monitoring import ODD_HOST
from harness.remote import attach
from harness.target import nvlane_client
from harness.util import SANITIZED

pytestmark = pytest.mark.skipif(SANITIZED, reason="it tests only Python")
RPC_PY = nvlane_client()
HOST = "nqn.2025-01.org.example:allowed"


def test_an_empty_target(start_target):
    target = start_target("--wait-for-rpc")
    assert "waits for framework_start_init" in target.cli(RPC_PY, "ls", status=1).stderr
    target.rpc("framework_start_init")
    assert target.cli(RPC_PY, "ls").stdout.splitlines() == [
        "transports: none",
        "disks: none",
        "subsystems",
        "`- nqn.2014-08.org.nvmexpress.discovery: discovery",
        "   |- listeners: none",
        "   |- allowed hosts",
        "   |  `- any host",
        "   `- connected hosts: none",
    ]
    assert "leave out --dry-run" in target.cli(RPC_PY, "--dry-run ls", status=1).stderr
    assert "invalid choice" in target.cli(RPC_PY, "ls everything", status=2).stderr


def test_stacks_drives_and_hosts_are_shown(target, own_target, disk_file):
    far, near = target.export(target.malloc()), own_target()
    slow = near.delay(attach(near, far, name="Fn1")[0])
    near.aio(disk_file, name="file", readonly=True)
    near.null(name="lower", block_size=4096)
    top = near.faulty(near.rpc("bdev_get_bdevs", name="lower")[0]["uuid"])
    subsystem = near.export(slow, top, serial_number="S1", model_number="M")
    subsystem.rpc("nvmf_subsystem_add_host", host=HOST)
    controller = subsystem.connect(hostnqn=ODD_HOST)
    controller.io_queue()
    nqn, uuids = subsystem.nqn, [ns["uuid"] for ns in subsystem.describe()["namespaces"]]
    lines = near.cli(RPC_PY, "ls").stdout.splitlines()
    disks = [
        "disks",
        f"|- drive Fn1: TCP 127.0.0.1:{far.address[1]}, {far.nqn}, enabled, 100% spare, 0% worn, 0 media errors",
        "|  `- Fn1n1: nvme, 4 MiB in blocks of 512",
        f"|     `- {slow}: delay, 4 MiB in blocks of 512, namespace 1 of {nqn}",
        f"|- file: aio, 4 MiB in blocks of 512, {disk_file}, read-only, unused",
        "`- lower: null, 4 MiB in blocks of 4096",
        f"   `- EE_lower: error, 4 MiB in blocks of 4096, namespace 2 of {nqn}",
    ]
    assert lines[:9] == [
        "transports",
        "`- TCP: queue depth 128, 128 KiB a command, 4 KiB in a capsule",
        *disks,
    ]
    assert lines[-11:] == [
        f"`- {nqn}: serial S1, model M",
        "   |- listeners",
        f"   |  `- TCP 127.0.0.1:{subsystem.address[1]}",
        "   |- allowed hosts",
        "   |  |- any host",
        f"   |  `- {HOST}",
        "   |- namespaces",
        f"   |  |- 1: {slow}, UUID {uuids[0]}",
        f"   |  `- 2: EE_lower, UUID {uuids[1]}",
        "   `- connected hosts",
        f"      `- {ODD_HOST}: controller {controller.cntlid}, from 127.0.0.1, 1 I/O queue",
    ]
    assert near.cli(RPC_PY, "ls disks").stdout.splitlines() == disks
