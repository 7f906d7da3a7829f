"""Follows docs/ceph.md from a pool to two gateways. test_linux_host.py stands for the host's part."""

import json
import subprocess

from harness import manual
from harness.manual import Plan
from harness.target import BINARY
from harness.util import REPO

HEADING = "From a pool to two gateways"
NQN = "nqn.2026-01.com.example:disk1"
SECONDS = 120

# Each gateway is in a folder of its own, which also has its RPC socket.
HERE = {
    "/etc/ceph": "..",
    "build/bin/nvmf_tgt": "../build/bin/nvmf_tgt -r rpc.sock",
    "scripts/rpc.py": "../scripts/rpc.py -s rpc.sock",
}
SECOND = {
    "192.0.2.1": "192.0.2.2",
    "1 --max-cntlid 1000": "1001 --max-cntlid 2000",
    "-s 4420": "-s 4420 -n non_optimized",
}
IDENTIFY = f"""cd ..; for n in 1 2; do
    build/bin/nvme_perf --identify --json -r "trtype:TCP traddr:192.0.2.$n trsvcid:4420 subnqn:{NQN}" >$n.json
done"""


def test_the_commands_work(ceph, tmp_path):
    admin, gateway, _, resize = manual.blocks("docs/ceph.md")
    addresses = "; ".join(f"/sbin/ip address add 192.0.2.{n}/32 dev lo" for n in (1, 2))
    has_grown = "has_grown() { ../scripts/rpc.py -s ../first/rpc.sock bdev_get_bdevs | grep 52428800; }"
    steps = [
        (admin, Plan(HEADING, given=addresses, then="unset CEPH_CONF")),
        (gateway, Plan(HEADING, given="mkdir first; cd first", replace=HERE)),
        (gateway, Plan(HEADING, given="mkdir ../second; cd ../second", replace=SECOND | HERE)),
        (resize, Plan(HEADING, given=has_grown, replace=HERE, then=f"eventually has_grown; {IDENTIFY}")),
    ]
    (tmp_path / "build").symlink_to(BINARY.parents[1])
    (tmp_path / "scripts").symlink_to(REPO / "scripts")
    script = "trap 'kill -KILL $(jobs -pr) 2>/dev/null || :' EXIT\n" + manual.script(steps, tmp_path)
    try:
        subprocess.run(
            ["bash", "-c", script], cwd=tmp_path, env=ceph.environment, timeout=SECONDS, check=True
        )
    finally:
        manual.print_outputs(steps, tmp_path)
    first, second = (json.loads((tmp_path / f"{n}.json").read_text())["controllers"][0] for n in (1, 2))
    assert first["namespaces"] and first["namespaces"] == second["namespaces"]
