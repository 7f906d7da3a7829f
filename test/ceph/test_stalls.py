"""A cluster that does not answer. Each call here waits out its 10 s, so several targets wait side by side."""

import socket
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from gateways import blocklist, serve
from harness import nvme
from harness.ceph import frozen
from harness.host import CommandFailed
from harness.sharing import stays_pending
from harness.util import PATIENCE, wait_until

NEW = b"n" * 512


def test_everything_else_goes_on_and_every_call_ends(ceph, start_target, tmp_path):
    image = ceph.image(8)
    serving, resizing, deleting, stopping = (serve(ceph, start_target(reactors=1), image) for _ in range(4))
    deleting.subsystem.rpc("nvmf_delete_subsystem")
    ram = serving.subsystem.add_namespace(serving.target.malloc())
    alive = serving.subsystem.connect(kato=10_000)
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

    # The gateway that has stopped could not leave the member list, so the writes first wait for its fencing.
    for request in writes:
        serving.io.finish(request)
    wait_until(lambda: serving.controller.namespace().nsze == 32768, "the resize has come late")
    assert serving.io.read(0, 64) == NEW * 64 and "has been fenced" not in serving.target.log()


def test_a_stop_waits_only_once_for_all_images(ceph, start_target, tmp_path):
    target, fenced, conf = start_target(reactors=1), ceph.image(8), tmp_path / "ceph.conf"
    conf.write_text(ceph.conf.read_text())
    ceph.register(target, config_file=str(conf))
    ceph.disk(target, fenced)
    own_connection = {"user_id": ceph.user, "config": {"mon_host": ceph.mon_host, "key": ceph.key}}
    for _ in range(4):
        target.rpc(
            "bdev_rbd_create", pool_name=ceph.pool, rbd_name=ceph.image(8), block_size=512, **own_connection
        )

    # One disk is being reopened when the stop comes, and its new connection reaches no monitor.
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        conf.write_text(
            f"[global]\nmon host = v2:127.0.0.1:{deaf.getsockname()[1]}\nclient mount timeout = 60\n"
        )
        blocklist(ceph, fenced)
        deaf.settimeout(PATIENCE)
        with deaf.accept()[0], ceph.stalled():
            target.stop()  # It fails after 20 s, and a wait for each disk in turn would take 50 s.
    # The fifth is the reopening, which the stop has cancelled.
    assert "has not closed 5 of its images and connections in 10 s" in target.log()


def test_no_destructor_runs_at_exit_while_ceph_has_threads(ceph, start_target, tmp_path, monkeypatch):
    """Ceph's threads would sometimes crash on the destroyed objects. The loader's trace shows it reliably."""
    monkeypatch.setenv("LD_DEBUG", "files")
    monkeypatch.setenv("LD_DEBUG_OUTPUT", str(tmp_path / "trace"))
    orderly, stalled = (serve(ceph, start_target(reactors=1), ceph.image(8)).target for _ in range(2))
    orderly.stop()
    with ceph.stalled():
        stalled.stop()
    traces = [(tmp_path / f"trace.{target.process.pid}").read_text() for target in (orderly, stalled)]
    assert ["calling fini" in trace for trace in traces] == [True, False]


def test_connecting_outlasts_a_short_stall_of_the_monitor(ceph, start_target):
    target = start_target(reactors=1)
    with ThreadPoolExecutor(1) as pool:
        with frozen(ceph.monitor):
            registering = pool.submit(ceph.register, target)
            wait([registering], timeout=5)
        registering.result()


def test_a_gateway_that_starts_before_ceph_gets_its_images_later(ceph, start_target, tmp_path):
    first = start_target("--state-file", tmp_path / "state.json")
    gateways = [serve(ceph, first, ceph.image(8)) for _ in range(3)]
    gateways[2].io.write(0, NEW)
    saved = first.configuration()
    first.stop()
    with ceph.stalled():
        again = start_target("--state-file", tmp_path / "state.json")
        gateways[2].subsystem.target = again
        assert again.rpc("bdev_get_bdevs") == [] and again.configuration() == saved
        assert sum(name.startswith("bdev") for name in again.waiting()) == 3
        with pytest.raises(CommandFailed):  # so that a host without ANA keeps to the other gateways
            gateways[2].subsystem.connect()
    wait_until(lambda: not again.waiting(), "the images and their namespaces are back")
    assert len(again.rpc("bdev_get_bdevs")) == 3
    assert gateways[2].subsystem.connect().io_queue().read(0, 1) == NEW
