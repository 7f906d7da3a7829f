"""What needs no guest: a machine without RDMA, and a build without it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness.install import output_of
from harness.target import BINARY
from harness.util import PATIENCE, REPO

NQN = "nqn.2016-06.io.spdk:cnode1"


def load(binary, folder, flag, *, traddr="192.0.2.1", **options):
    """Gives a configuration with an RDMA listener to a daemon that is to exit."""
    address = {"trtype": "rdma", "traddr": traddr, "trsvcid": "4420"}
    calls = [
        ("nvmf_create_transport", {"trtype": "rdma", **options}),
        ("nvmf_create_subsystem", {"nqn": NQN}),
        ("nvmf_subsystem_add_listener", {"nqn": NQN, "listen_address": address}),
    ]
    config = [{"method": method, "params": params} for method, params in calls]
    path = folder / "rdma.json"
    path.write_text(json.dumps({"subsystems": [{"subsystem": "nvmf", "config": config}]}))
    argv = [binary, "-r", folder / "rpc.sock", flag, path]
    return subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)


@pytest.mark.skipif(any(Path("/sys/class").glob("infiniband/*")), reason="this machine has an RDMA device")
def test_the_lack_of_a_device_has_a_remedy(start_target):
    target = start_target()
    message = target.rpc_error("nvmf_create_transport", trtype="rdma").message
    assert "no RDMA device" in message and "rdma link add" in message
    assert not target.rpc("nvmf_get_transports")


def test_a_check_needs_no_device(tmp_path):
    good = load(BINARY, tmp_path, "--check-config", no_srq=True)
    assert good.returncode == 0, good.stderr
    bad = load(BINARY, tmp_path, "--check-config", traddr="192.0.2.999", max_srq_depth="many")
    assert bad.returncode == 1 and "192.0.2.999" in bad.stderr and "max_srq_depth" in bad.stderr


def test_a_build_without_rdma_says_so(tmp_path):
    for folder in ("app", "include", "lib", "mk"):
        shutil.copytree(REPO / folder, tmp_path / folder)
    for file in ("configure", "Makefile"):
        shutil.copy(REPO / file, tmp_path)
    flags = ["--without-rdma", "--disable-lto", "--enable-werror"]
    output_of("./configure", *flags, cwd=tmp_path, env=os.environ | {"CFLAGS": "-O0 -g0"})
    output_of("make", "--silent", "programs", cwd=tmp_path)
    for program in ("nvmf_tgt", "nvme_perf"):
        libraries = output_of("readelf", "--dynamic", tmp_path / "build/bin" / program)
        assert "libc.so" in libraries and "libibverbs" not in libraries and "librdmacm" not in libraries
    for flag in ("-c", "--check-config"):
        done = load(tmp_path / "build/bin/nvmf_tgt", tmp_path, flag)
        assert done.returncode == 1 and "this build has no RDMA" in done.stderr, done.stderr
