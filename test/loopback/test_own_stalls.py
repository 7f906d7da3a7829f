"""A stall of the daemon, or of one reactor, is not held against hosts, and lets no abandoned write land."""

import threading
import time
from contextlib import contextmanager

from harness import dhchap, nvme, tls
from harness.host import HOST_NQN, Queue
from harness.nvme import Feature
from harness.sharing import queue_on, settle
from harness.stalls import process_stalled, reactor_stalled
from harness.util import wait_until

LIMIT = 2  # seconds, of every timeout here
TRANSPORT = {"min_kato": 0, "kas": 1, "handshake_timeout_sec": LIMIT, "data_timeout_sec": LIMIT}
OLD, NEW = b"o" * 512, b"n" * 512


@contextmanager
def stalled(target):
    """The daemon stands still within the block, and then for longer than any timeout."""
    with process_stalled(target):
        yield
        time.sleep(LIMIT + 0.2)


def start_timeout(controller):
    controller.set_feature(Feature.KEEP_ALIVE_TIMER, LIMIT * 1000)


def keep_alive_until_done(controller, io, request):
    def is_done():
        controller.admin.run(nvme.keep_alive())
        settle(io)
        return request.status is not None

    wait_until(is_done, "the held write completes")
    assert request.status == 0


def test_hosts_whose_keep_alives_lie_unread_stay(subsystem):
    controller, discovery = subsystem.connect(), subsystem.discovery()
    io = controller.io_queue()
    for each in (controller, discovery):
        start_timeout(each)
    with stalled(subsystem.target):
        sent = [(each.admin, each.admin.submit(nvme.keep_alive())) for each in (controller, discovery)]
        write = io.submit(nvme.write(0, NEW))
    for admin, request in sent:
        admin.finish(request)
    keep_alive_until_done(controller, io, write)
    assert io.read(0, 1) == NEW


def test_the_writes_of_a_host_that_has_given_up_unseen_never_land(subsystem):
    """Its Keep Alives lie unread too, but the end of its connections does not arrive."""
    gone, other_path = subsystem.connect(), subsystem.connect().io_queue()
    io = gone.io_queue()
    start_timeout(gone)
    with stalled(subsystem.target):
        gone.admin.submit_all([nvme.keep_alive()] * 2)
        io.submit_all([nvme.write(0, OLD), nvme.write(1, OLD)])
        again = other_path.submit(nvme.write(0, NEW))
    other_path.finish(again)
    wait_until(lambda: len(subsystem.controllers()) == 1, "the silent host is dropped")
    assert other_path.read(0, 2) == NEW + bytes(512)


def test_writes_wait_while_only_the_admin_queues_reactor_stalls(subsystem):
    controller = subsystem.connect()
    core = subsystem.qpairs()[0]["core"]
    io = queue_on(subsystem, controller, 1 - core)
    start_timeout(controller)
    with reactor_stalled(subsystem.target, core):
        unread = controller.admin.submit(nvme.keep_alive())
        time.sleep(LIMIT + 0.2)
        write = io.submit(nvme.write(0, NEW))
        assert io.read(0, 1) == bytes(512) and write.status is None
    controller.admin.finish(unread)
    keep_alive_until_done(controller, io, write)


def test_what_a_host_still_owes_may_come_after_the_stall(own_target, tmp_path):
    target = own_target(transport=TRANSPORT)
    subsystem, guarded = target.export(target.malloc()), target.export()
    key = dhchap.Key()
    target.rpc("keyring_file_add_key", name="chap", path=key.write(tmp_path / "key"))
    guarded.rpc("nvmf_subsystem_add_host", host=HOST_NQN, dhchap_key="chap")
    psk = tls.Psk(bytes(range(32)))
    secure = tls.export(target, psk)
    dialled, may_shake_hands = threading.Event(), threading.Event()

    class SlowClient(tls.GnutlsClient):
        def dial(self):
            connection = super().dial()
            dialled.set()
            may_shake_hands.wait()
            return connection

    tunnel = target.keep(SlowClient(secure.address, psk.credentials(secure.nqn)))
    writer, halfway = (subsystem.connect().io_queue() for _ in range(2))
    try:
        over_tls = target.keep(Queue(tunnel.address, handshake=False))
        wait_until(lambda: dialled.is_set() and "nvl-tls" in target.threads(), "its handshake is awaited")
        silent, unproven = subsystem.queue(handshake=False), guarded.connect(enable=False)
        write = writer.submit(nvme.write(0, NEW * 32), withhold=True)
        writer.wait_r2t(write)
        read, capsule = halfway.prepare(nvme.read(100, 1))
        halfway.send(capsule[:10])
        settle(writer)
        with stalled(target):
            pass
    finally:
        may_shake_hands.set()
    writer.release(write)
    halfway.send(capsule[10:])
    silent.handshake()
    silent.run(nvme.connect(subsystem.nqn, HOST_NQN, bytes(16)))
    dhchap.Transaction(unproven.admin, HOST_NQN, guarded.nqn, key=key).run()
    over_tls.handshake()
    writer.finish(write)
    halfway.finish(read)
