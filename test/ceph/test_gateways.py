"""Two gateways on one image, and what each does when the other is lost."""

import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from gateways import KINDS, exported, roll, serve
from harness import nvme
from harness.nvme import EVENT_NAMESPACES, NOTICE_NAMESPACES, Status
from harness.sharing import count_up, settle
from harness.target import Target
from harness.trap import SENDMSG, Trap
from harness.util import KIB, MIB, wait_until

FIRST, OLD, NEW = (bytes([letter]) * 4 * KIB for letter in b"fon")
FENCED = "is now on Ceph's blocklist"


@pytest.fixture(params=KINDS)
def image(ceph, request):
    return ceph.image(8, *KINDS[request.param])


@pytest.fixture
def pair(ceph, start_target, image):
    return [serve(ceph, start_target(reactors=1), image) for _ in range(2)]


def test_each_sees_the_others_writes_even_if_ceph_conf_asks_for_a_cache(
    ceph, start_target, image, rng, tmp_path
):
    conf = tmp_path / "ceph.conf"
    conf.write_text(ceph.conf.read_text() + "\n[client]\nrbd cache = true\nrbd cache policy = writeback\n")
    targets = [start_target(reactors=1) for _ in range(2)]
    for target in targets:
        ceph.register(target, config_file=str(conf))
    one, two = (serve(ceph, target, image) for target in targets)
    assert one.controller.identifiers() == two.controller.identifiers()
    for turn in range(6):
        writer, reader = (one, two) if turn % 2 else (two, one)
        reader.io.read(0, 8)
        writer.io.write(0, data := rng.randbytes(4 * KIB))
        assert reader.io.read(0, 8) == data


@pytest.mark.parametrize("size", [512, 4 * KIB])
def test_compare_and_write_holds_across_them(ceph, start_target, image, size):
    queues = [serve(ceph, start_target(reactors=1), image, block_size=size).io for _ in range(2)]
    assert count_up(queues, 40, size) == 80


def test_a_resize_reaches_the_hosts_of_both(ceph, pair, image):
    for mib, resize in [
        (16, lambda: pair[0].target.rpc("bdev_rbd_resize", name=pair[0].disk, new_size=16)),
        (24, lambda: ceph.rbd("resize", "--size=24", f"{ceph.pool}/{image}")),
        (12, lambda: ceph.rbd("resize", "--size=12", "--allow-shrink", f"{ceph.pool}/{image}")),
    ]:
        notices = [gateway.controller.watch(NOTICE_NAMESPACES) for gateway in pair]
        resize()
        for gateway, notice in zip(pair, notices, strict=True):
            assert gateway.controller.admin.finish(notice).result == EVENT_NAMESPACES
            assert nvme.nsid_list(gateway.controller.log(nvme.Log.CHANGED_NAMESPACES, 4096)) == [1]
            assert gateway.controller.namespace().nsze == mib * MIB // 512
            gateway.io.write(mib * MIB // 512 - 8, NEW)


def test_one_that_is_killed_loses_nothing_and_is_fenced(ceph, pair, image):
    lost, other = pair
    for request in lost.io.submit_all([nvme.write(8 * n, OLD) for n in range(32)]):
        lost.io.finish(request)
    lost.target.kill()
    assert other.io.read(0, 256) == OLD * 32
    other.io.write(0, NEW)  # within the harness's patience, which is less than the 30 s of Ceph's own lock
    wait_until(lambda: other.io.read(0, 8) == NEW and FENCED in other.target.log(), "it is fenced")
    wait_until(lambda: len(roll(ceph, image)) == 1, "it is off the roll")


def test_one_that_stops_in_order_is_not_fenced(ceph, pair, image):
    pair[0].io.write(0, OLD)
    pair[0].target.stop()
    assert len(roll(ceph, image)) == 1
    pair[1].io.write(0, NEW)
    assert FENCED not in pair[1].target.log()


@pytest.fixture
def cuttable():
    """A target, and a context in which what it sends to Ceph is delayed, as by a broken network."""

    def is_cephs(call):
        return Path(f"/proc/{call.thread}/comm").read_text().startswith("msgr")

    with ExitStack() as stack:
        trap = Trap(SENDMSG)
        stack.callback(trap.close)
        target = stack.enter_context(Target(prepare=trap.install, reactors=1))
        stack.callback(lambda: print(target.log()))
        yield target, lambda: trap.holding(SENDMSG, is_cephs)


@pytest.mark.parametrize("host_leaves", [False, True])
def test_the_old_write_of_one_that_was_cut_off_never_lands(
    ceph, start_target, cuttable, image, host_leaves, tmp_path
):
    target, cut_off = cuttable
    lost, other = serve(ceph, target, image), serve(ceph, start_target(reactors=1), image)
    neighbour = serve(ceph, target, ceph.image(8))  # it shares the connection that is fenced
    lost.io.write(0, FIRST)
    with cut_off() as next_send:
        old = lost.io.submit(nvme.write(0, OLD))
        settle(lost.io)
        next_send()
        time.sleep(1)  # until the other's last roll call no longer holds
        if host_leaves:
            lost.controller.close()
        other.io.write(0, OLD)
        other.io.write(0, NEW)
        assert FENCED in other.target.log()
    if not host_leaves:
        assert lost.io.wait(old).status == Status.PATH_ERROR
    wait_until(lambda: f"'{lost.disk}' is open again" in target.log(), "it has recovered by itself")
    io = lost.subsystem.connect().io_queue()
    assert io.read(0, 8) == NEW == exported(ceph, image, tmp_path)[: len(NEW)]
    for queue in io, neighbour.io:
        wait_until(lambda queue=queue: not queue.status(nvme.write(0, FIRST)), "it writes again")
    assert other.io.read(0, 8) == FIRST


def test_one_that_answers_is_fenced_if_it_keeps_a_write_whose_host_has_gone(ceph, start_target, image):
    target = start_target(reactors=1)
    ceph.register(target)
    slow = target.faulty(ceph.disk(target, image))
    controller, other = target.export(slow).connect(), serve(ceph, start_target(reactors=1), image)
    io = controller.io_queue()
    target.inject(slow, "write")
    io.submit(nvme.write(0, OLD))
    settle(io)
    controller.close()
    wait_until(
        lambda: not other.io.status(nvme.write(0, NEW)) and FENCED in other.target.log(), "it is fenced"
    )
    wait_until(lambda: "is open again" in target.log(), "it has recovered by itself")
    target.rpc("bdev_error_resume_pending", name=slow)
    wait_until(lambda: target.connection_count() == 0, "the old write has ended")
    assert other.io.read(0, 8) == NEW


def test_a_user_that_may_not_fence_is_told_what_it_needs(ceph, start_target):
    image, target = ceph.image(8, *KINDS["plain"]), start_target(reactors=1)
    serve(ceph, start_target(reactors=1), image).target.kill()
    keyring = ceph.add_user("meek", "allow r", f"profile rbd pool={ceph.pool}")
    ceph.register(target, user_id="meek", key_file=str(keyring))
    assert serve(ceph, target, image).io.status(nvme.write(0, NEW)) == Status.PATH_ERROR
    assert "client.meek may not fence" in target.log() and "mon 'profile rbd'" in target.log()
