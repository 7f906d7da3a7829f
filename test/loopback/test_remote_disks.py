"""bdev_nvme_attach_controller -t tcp: a remote namespace as a local disk, exported again."""

import pytest
from harness.generator import Generator
from harness.util import MIB


def attach(target, subsystem, name="Far", **params):
    host, port = subsystem.address
    return target.rpc(
        "bdev_nvme_attach_controller",
        name=name,
        trtype="tcp",
        traddr=host,
        trsvcid=str(port),
        subnqn=subsystem.nqn,
        **params,
    )


@pytest.mark.parametrize(
    "params",
    [{}, {"hdgst": True, "ddgst": True}, {"queues_per_core": 2, "separate_write_queues": True}],
    ids=["plain", "digests", "many queues"],
)
def test_verified_io_passes_through(start_target, target, params):
    far = target.export(target.malloc(64 * MIB))
    near = start_target()
    assert attach(near, far, **params) == ["Farn1"]
    subsystem = near.export("Farn1")
    for size in (4096, 131072):
        assert Generator(subsystem, f"-V -y -c 2 -q 32 -r 50 -s {size} -t 0.3").wait()["verified"]
