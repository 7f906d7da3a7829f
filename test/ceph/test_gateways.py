"""Two gateways on one image, and what each does when the other is lost."""

import re
import time

import pytest
from gateways import FENCED, KINDS, another_host, blocklist, exported, member_list, members, serve
from harness import nvme
from harness.ceph import frozen
from harness.nvme import EVENT_NAMESPACES, NOTICE_NAMESPACES, Status
from harness.sharing import INACCESSIBLE, OPTIMIZED, ana_log, count_up, settle
from harness.util import KIB, MIB, wait_until

FIRST, OLD, NEW = (bytes([letter]) * 4 * KIB for letter in b"fon")
LEASE = 1  # seconds for which a membership check is valid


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
    one, two = (serve(ceph, target, image, another_host()) for target in targets)
    assert one.controller.identifiers() == two.controller.identifiers()
    for turn in range(6):
        writer, reader = (one, two) if turn % 2 else (two, one)
        reader.io.read(0, 8)
        writer.io.write(0, data := rng.randbytes(4 * KIB))
        assert reader.io.read(0, 8) == data


@pytest.mark.parametrize("size", [512, 4 * KIB])
def test_compare_and_write_holds_across_them(ceph, start_target, image, size):
    queues = [
        serve(ceph, start_target(reactors=1), image, another_host(), block_size=size).io for _ in range(3)
    ]
    assert count_up(queues, 40, size) == 120


def test_a_resize_reaches_the_hosts_of_both(ceph, pair, image):
    writers = [gateway.subsystem.connect(hostnqn=another_host()).io_queue() for gateway in pair]
    for mib, resize in [
        (16, lambda: pair[0].target.rpc("bdev_rbd_resize", name=pair[0].disk, new_size=16)),
        (24, lambda: ceph.rbd("resize", "--size=24", f"{ceph.pool}/{image}")),
        (12, lambda: ceph.rbd("resize", "--size=12", "--allow-shrink", f"{ceph.pool}/{image}")),
    ]:
        notices = [gateway.controller.watch(NOTICE_NAMESPACES) for gateway in pair]
        resize()
        for gateway, notice, writer in zip(pair, notices, writers, strict=True):
            assert gateway.controller.admin.finish(notice).result == EVENT_NAMESPACES
            assert nvme.nsid_list(gateway.controller.log(nvme.Log.CHANGED_NAMESPACES, 4096)) == [1]
            assert gateway.controller.namespace().nsze == mib * MIB // 512
            writer.write(mib * MIB // 512 - 8, NEW)


def test_one_that_is_killed_loses_nothing_and_is_fenced(ceph, pair, image):
    lost, other = pair
    for request in lost.io.submit_all([nvme.write(8 * n, OLD) for n in range(32)]):
        lost.io.finish(request)
    lost.target.kill()
    assert other.io.read(0, 256) == OLD * 32
    other.io.write(0, NEW)  # within the harness's patience, which is less than the 30 s of Ceph's own lock
    wait_until(lambda: other.io.read(0, 8) == NEW and FENCED in other.target.log(), "it is fenced")
    wait_until(lambda: len(members(ceph, image)) == 1, "it is no longer a member")


def test_one_that_stops_in_order_is_not_fenced(ceph, pair, image):
    pair[0].io.write(0, OLD)
    pair[0].target.stop()
    assert len(members(ceph, image)) == 1
    pair[1].io.write(0, NEW)
    assert FENCED not in pair[1].target.log()
    pair[1].target.stop()
    assert member_list(ceph, image) not in ceph.rados("-p", ceph.pool, "ls")


def test_the_images_of_one_connection_reopen_and_close_in_parallel(ceph, start_target):
    target, images = start_target(reactors=1), [ceph.image(8) for _ in range(8)]
    gateways = [serve(ceph, target, image) for image in images]
    blocklist(ceph, images[0])
    wait_until(lambda: target.log().count("is open again") == len(images), "all have recovered")
    for gateway in gateways:
        gateway.subsystem.connect().io_queue().write(0, NEW)
    target.stop()
    assert [members(ceph, image) for image in images] == [[]] * len(images)


@pytest.mark.parametrize("host_leaves", [False, True])
def test_the_old_write_of_one_that_was_cut_off_never_lands(
    ceph, start_target, start_cuttable, image, host_leaves, tmp_path
):
    target, cut_off = start_cuttable()
    lost, other = serve(ceph, target, image), serve(ceph, start_target(reactors=1), image)
    neighbour = serve(ceph, target, ceph.image(8))  # it shares the connection that is fenced
    lost.io.write(0, FIRST)
    with cut_off() as next_send:
        lost.io.submit(nvme.write(0, OLD))
        settle(lost.io)
        next_send()
        time.sleep(LEASE)
        if host_leaves:
            lost.controller.close()
        other.io.write(0, OLD)
        other.io.write(0, NEW)
        assert FENCED in other.target.log()
    wait_until(lambda: target.log().count("is open again") == 2, "it has recovered by itself")
    neighbour.io.wait_closed()
    io = lost.subsystem.connect().io_queue()
    assert io.read(0, 8) == NEW == exported(ceph, image, tmp_path)[: len(NEW)]
    for queue in io, neighbour.subsystem.connect().io_queue():
        queue.write(0, FIRST)
    assert other.io.read(0, 8) == FIRST


def test_nor_does_one_that_waited_in_the_socket_of_a_frozen_one(pair):
    lost, other = pair
    lost.io.write(0, FIRST)
    with frozen(lost.target.process):
        lost.io.submit(nvme.write(0, OLD))
        time.sleep(LEASE)
        other.io.write(0, NEW)
    lost.io.wait_closed()
    wait_until(lambda: lost.target.connection_count() == 0, "the old write has ended")
    assert other.io.read(0, 8) == NEW


def test_a_write_whose_host_has_gone_is_dropped_on_its_way_to_ceph(ceph, start_target, image):
    target = start_target(reactors=1)
    ceph.register(target)
    slow = target.faulty(ceph.disk(target, image))
    controller, other = target.export(slow).connect(), serve(ceph, start_target(reactors=1), image)
    io = controller.io_queue()
    target.inject(slow, "write")
    io.submit(nvme.write(0, OLD))
    settle(io)
    io.finish_sending()
    io.wait_closed()
    time.sleep(LEASE)
    other.io.write(0, NEW)
    target.rpc("bdev_error_resume_pending", name=slow)
    controller.close()
    wait_until(lambda: target.connection_count() == 0, "the old write has ended")
    assert other.io.read(0, 8) == NEW and FENCED not in other.target.log()


def test_one_that_answers_is_fenced_if_ceph_keeps_a_write_whose_host_has_gone(short_pool, start_target):
    image = short_pool.image("plain")
    lost, other = (short_pool.serve(start_target(reactors=1), image) for _ in range(2))
    lost.io.write(0, FIRST)
    short_pool.stall(lost.io, nvme.write(0, OLD))
    lost.io.finish_sending()
    lost.io.wait_closed()
    new = other.io.submit(nvme.write(0, NEW))
    wait_until(lambda: FENCED in other.target.log(), "it is fenced")
    short_pool.resume()
    other.io.finish(new)
    wait_until(lambda: lost.target.connection_count() == 0, "the old write has ended")
    assert other.io.read(0, 8) == NEW


@pytest.mark.parametrize("in_ceph", [False, True])
def test_one_that_is_cut_off_sends_its_hosts_elsewhere_until_it_is_back(ceph, start_cuttable, in_ceph):
    target, cut_off = start_cuttable()
    ceph.register(target)
    disks = ceph.disk(target, ceph.image(8)), target.malloc()
    controller = target.export(*disks, ana_reporting=True).connect()
    io, notice = controller.io_queue(), controller.watch(nvme.NOTICE_ANA)

    def states():
        assert controller.admin.finish(notice).result == nvme.EVENT_ANA
        groups = ana_log(controller)[1]
        return groups[1][0], groups[2][0]

    io.write(0, OLD)
    with cut_off():
        if in_ceph:  # so that nothing new comes to show it
            io.submit(nvme.read(0, 8))
        else:
            time.sleep(LEASE)
            assert io.status(nvme.write(0, NEW)) == Status.ANA_INACCESSIBLE
        assert states() == (INACCESSIBLE, OPTIMIZED)
        assert io.status(nvme.read(0, 8)) == Status.ANA_INACCESSIBLE
        io.write(0, NEW, nsid=2)
        notice = controller.watch(nvme.NOTICE_ANA)
    assert states() == (OPTIMIZED, OPTIMIZED) and io.read(0, 8) == OLD


def test_idle_disks_that_are_cut_off_become_inaccessible_too(ceph, start_cuttable):
    target, cut_off = start_cuttable()
    ceph.register(target)
    disks = [ceph.disk(target, ceph.image(8), read_only=read_only) for read_only in (False, True)]
    controller = target.export(*disks, ana_reporting=True).connect()

    def states():
        groups = ana_log(controller)[1]
        return {groups[1][0], groups[2][0]}

    controller.io_queue().read(0, 8)
    with cut_off():
        time.sleep(10)  # None is given up on sooner, and the harness's patience would not cover the rest.
        wait_until(lambda: INACCESSIBLE in states(), "hosts are told of one")
        wait_until(lambda: states() == {INACCESSIBLE}, "hosts are told of both")
    wait_until(lambda: states() == {OPTIMIZED}, "both are back")


def test_it_answers_a_check_as_release_0_1_expects(ceph, start_target):
    image = ceph.image(8)
    serve(ceph, start_target(reactors=1), image)
    (name,) = members(ceph, image)
    dump = ceph.rados("-p", ceph.pool, "notify", member_list(ceph, image), "")
    assert f"+{name}" in "".join(re.findall(r"\|(.*)\|", dump))


def test_a_user_that_may_not_fence_is_told_what_it_needs(ceph, start_target):
    image, target = ceph.image(8, *KINDS["plain"]), start_target(reactors=1)
    serve(ceph, start_target(reactors=1), image).target.kill()
    keyring = ceph.add_user("meek", "allow r", f"profile rbd pool={ceph.pool}")
    ceph.register(target, user_id="meek", key_file=str(keyring))
    assert serve(ceph, target, image).io.status(nvme.write(0, NEW)) == Status.PATH_ERROR
    assert "client.meek may not fence" in target.log() and "mon 'profile rbd'" in target.log()


def test_one_that_is_upgraded_is_not_taken_for_lost(ceph, start_target, take_events, rng):
    image = ceph.image(8)
    upgraded, other = (serve(ceph, start_target(reactors=1), image, another_host()) for _ in range(2))
    for gateway in upgraded, other:
        take_events(gateway.controller)
    for _ in range(2):
        before = set(members(ceph, image))
        other.io.write(0, OLD)
        upgraded.io.write(0, FIRST)
        blocks = [rng.randbytes(4 * KIB) for _ in range(32)]
        requests = upgraded.io.submit_all([nvme.write(8 * n, block) for n, block in enumerate(blocks)])
        upgraded.target.upgrade()
        for request in requests:
            upgraded.io.finish(request)
        assert other.io.read(0, 256) == b"".join(blocks)
        for writer, reader in (upgraded, other), (other, upgraded):
            writer.io.write(0, data := rng.randbytes(4 * KIB))
            assert reader.io.read(0, 8) == data
        after = set(members(ceph, image))
        assert len(after) == 2 and len(after & before) == 1
    assert FENCED not in upgraded.target.log() + other.target.log()
