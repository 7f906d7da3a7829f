"""A cluster that does not answer. Each call here waits out its 10 s, so several targets wait side by side."""

import socket
from concurrent.futures import ThreadPoolExecutor

from gateways import serve
from harness import nvme
from harness.sharing import stays_pending
from harness.util import wait_until

NEW = b"n" * 512


def test_everything_else_goes_on_and_every_call_ends(ceph, start_target, tmp_path):
    image = ceph.image(8)
    serving, resizing, deleting, stopping = (serve(ceph, start_target(reactors=1), image) for _ in range(4))
    deleting.subsystem.rpc("nvmf_delete_subsystem")
    ram = serving.subsystem.add_namespace(serving.target.malloc())
    alive = serving.subsystem.connect(kato=5000)
    opening = {"cluster_name": "ceph", "pool_name": ceph.pool, "rbd_name": image, "block_size": 512}
    connecting = start_target(reactors=1)

    with socket.create_server(("127.0.0.1", 0)) as deaf, ceph.stalled(), ThreadPoolExecutor(8) as pool:
        nowhere = {"mon_host": f"v2:127.0.0.1:{deaf.getsockname()[1]}", "key": ceph.key}
        writes = serving.io.submit_all([nvme.write(lba, NEW) for lba in range(64)])
        calls = {
            "has not opened": pool.submit(serving.target.rpc_error, "bdev_rbd_create", **opening),
            "has not resized": pool.submit(
                resizing.target.rpc_error, "bdev_rbd_resize", name=resizing.disk, new_size=16
            ),
            "no monitor": pool.submit(
                connecting.rpc_error, "bdev_rbd_register_cluster", name="c", config_param=nowhere
            ),
        }
        endings = [
            pool.submit(deleting.target.rpc, "bdev_rbd_delete", name=deleting.disk),
            pool.submit(stopping.target.stop),
        ]
        while not all(call.done() for call in [*calls.values(), *endings]):
            alive.admin.run(nvme.keep_alive())
            serving.io.write(0, NEW, nsid=ram)
            assert len(serving.target.rpc("bdev_get_bdevs")) == 2 and stays_pending(serving.io, writes[0])
        for words, call in calls.items():
            assert words in call.result().message and "in 10 s" in call.result().message
        assert "yet to answer the last try" in serving.target.rpc_error("bdev_rbd_create", **opening).message
        assert [ending.result() for ending in endings] == [True, None]
        connecting.stop()

    # The gateway that has stopped could not leave the roll.
    for request in writes:
        serving.io.finish(request)
    wait_until(lambda: serving.controller.namespace().nsze == 32768, "the resize has come late")
    assert serving.io.read(0, 64) == NEW * 64 and "has been fenced" not in serving.target.log()


def test_a_gateway_that_starts_before_ceph_gets_its_images_later(ceph, start_target, tmp_path):
    first = start_target("--state-file", tmp_path / "state.json")
    gateways = [serve(ceph, first, ceph.image(8)) for _ in range(3)]
    gateways[2].io.write(0, NEW)
    saved = first.configuration()
    first.stop()
    with ceph.stalled():
        again = start_target("--state-file", tmp_path / "state.json")
        assert again.rpc("bdev_get_bdevs") == [] and again.log().count("has not opened") == 1
        assert not again.listening_ports()  # or Linux would remove its disks
    wait_until(again.listening_ports, "the listeners open")
    assert len(again.rpc("bdev_get_bdevs")) == 3
    wait_until(lambda: again.configuration() == saved, "the images and their namespaces are back")
    gateways[2].subsystem.target = again
    assert gateways[2].subsystem.connect().io_queue().read(0, 1) == NEW
