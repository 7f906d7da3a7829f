"""A write that a host has given up on never lands after a newer one, however soon that comes."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from gateways import FENCED, KINDS, another_host, exported, serve
from harness import nvme
from harness.nvme import compare_and_write
from harness.sharing import DONE, settle, stays_pending
from harness.util import KIB, wait_until

FIRST, OLD, NEW = (bytes([letter]) * 4 * KIB for letter in b"fon")


@pytest.fixture
def image(ceph):
    return ceph.image(8, *KINDS["plain"])


@pytest.fixture
def pair(ceph, start_target, image):
    return [serve(ceph, start_target(reactors=1), image) for _ in range(2)]


def writes_done(gateway):
    return gateway.target.rpc("bdev_get_iostat", name=gateway.disk)["bdevs"][0]["num_write_ops"]


def test_one_that_cephs_client_has_while_both_gateways_are_in_use(ceph, start_target, start_cuttable, image):
    target, cut_off = start_cuttable()
    lost = serve(ceph, target, image)
    other = serve(ceph, start_target(reactors=1), image, another_host())
    other.io.write(0, FIRST)
    lost.io.write(0, FIRST)
    with cut_off() as next_send:
        lost.io.submit(nvme.write(0, OLD))
        settle(lost.io)
        next_send()
        other.io.write(0, NEW)
    wait_until(lambda: writes_done(lost) == 2 or "is open again" in target.log(), "the old write has ended")
    assert other.io.read(0, 8) == NEW


@pytest.mark.parametrize("has_written", [False, True])
def test_one_that_arrives_on_a_path_that_has_died_unnoticed(pair, take_events, has_written):
    lost, other = pair
    dying, _ = (take_events(gateway.controller) for gateway in pair)
    if has_written:
        lost.io.write(0, FIRST)
    dying.stop()
    other.io.write(0, NEW)
    old = lost.io.submit(nvme.write(0, OLD))
    wait_until(lambda: not (lost.controller.admin.is_quiet() and lost.io.is_quiet()), "the gateway acts")
    other.io.write(8, NEW)  # The dead path holds up neither the other gateway's writes nor its own reads.
    assert lost.io.read(0, 16) == NEW * 2 and stays_pending(lost.io, old)
    if has_written:
        lost.controller.close()
    else:
        lost.io.wait_closed()
        assert "has not replaced its Asynchronous Event Request" in lost.target.log()
    wait_until(lambda: lost.target.connection_count() == 0, "the old write has ended")
    assert other.io.read(0, 8) == NEW and FENCED not in other.target.log()


def test_one_that_a_disk_above_has_held_since_before_the_handover(ceph, start_target, image, take_events):
    target = start_target(reactors=1)
    ceph.register(target)
    slow = target.faulty(ceph.disk(target, image))
    controller, other = target.export(slow).connect(), serve(ceph, start_target(reactors=1), image)
    io, events = controller.io_queue(), take_events(controller)
    target.inject(slow, "write")
    old = io.submit(nvme.write(0, OLD))
    settle(io)
    events.stop()
    other.io.write(0, NEW)
    target.rpc("bdev_error_resume_pending", name=slow)
    wait_until(lambda: not (controller.admin.is_quiet() and io.is_quiet()), "the gateway acts")
    assert stays_pending(io, old) and other.io.read(0, 8) == NEW

    # A host that was only slow has not given the write up.
    events.start()
    io.finish(old)
    assert other.io.read(0, 8) == OLD


def test_a_host_that_takes_no_events_loses_the_path_that_it_has_left(pair):
    lost, other = pair
    bystander = lost.subsystem.connect(hostnqn=another_host()).io_queue()
    for io in bystander, lost.io:
        io.write(0, FIRST)
    other.io.write(0, NEW)
    lost.io.submit(nvme.write(0, OLD))
    wait_until(lambda: not lost.io.is_quiet(), "the gateway acts")
    assert other.io.read(0, 8) == NEW
    lost.io.wait_closed()
    for io in bystander, lost.subsystem.connect().io_queue():
        io.write(0, FIRST)


@pytest.mark.parametrize("kind", KINDS)
def test_a_host_can_write_through_three_gateways_at_once(ceph, start_target, take_events, kind, rng):
    image = ceph.image(8, *KINDS[kind])
    gateways = [serve(ceph, start_target(reactors=1), image) for _ in range(3)]
    for gateway in gateways:
        take_events(gateway.controller)
    for _ in range(12):
        blocks = [rng.randbytes(4 * KIB) for _ in range(24)]
        paths = [rng.choice(gateways).io for _ in blocks]
        writes = [paths[n].submit(nvme.write(8 * n, block)) for n, block in enumerate(blocks)]
        for io, write in zip(paths, writes, strict=True):
            io.finish(write)
        assert rng.choice(gateways).io.read(0, 8 * len(blocks)) == b"".join(blocks)
    assert not any(FENCED in gateway.target.log() for gateway in gateways)


def test_a_host_gets_no_events_while_only_one_gateway_writes(pair, take_events):
    events = take_events(pair[0].controller)
    for _ in range(3):
        pair[0].io.write(0, NEW)
        assert pair[1].io.read(0, 8) == NEW
    assert events.count == 0


def test_a_handover_waits_for_a_slow_write_and_fences_nobody(short_pool, start_target):
    image = short_pool.image("plain")
    slow, other = (
        short_pool.serve(start_target(reactors=1), image, hostnqn=another_host()) for _ in range(2)
    )
    old = short_pool.stall(slow.io, nvme.write(0, OLD))
    new = other.io.submit(nvme.write(0, NEW))
    assert other.io.is_quiet(5)  # A silent gateway would be fenced in this time.
    short_pool.resume()
    slow.io.finish(old)
    other.io.finish(new)
    assert slow.io.read(0, 8) == NEW and FENCED not in other.target.log()


def test_a_long_pair_is_atomic_against_plain_writes_to_its_blocks(pair):
    io = pair[0].io
    for _ in range(40):
        io.write(0, FIRST)
        requests = io.submit_all([*compare_and_write(0, FIRST, OLD), nvme.write(7, NEW[:512])])
        assert io.finish(requests[2]) and all(io.wait(request) for request in requests)
        assert io.read(7, 1) == NEW[:512]


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_snapshot_does_not_include_a_write_that_lands_after_it(
    ceph, short_pool, start_target, is_fused, tmp_path
):
    image = short_pool.image("plain")
    io = short_pool.serve(start_target(reactors=1), image).io
    io.write(0, FIRST)
    short_pool.stall(io, nvme.read(0, 8))
    requests = io.submit_all(compare_and_write(0, FIRST, NEW) if is_fused else [nvme.write(0, NEW)])
    settle(io)
    with ThreadPoolExecutor(1) as pool:
        snapshot = pool.submit(ceph.rbd, "snap", "create", f"{ceph.pool}/{image}@early")
        is_taken_first = bool(wait([snapshot], timeout=3).done)
        short_pool.resume()
        snapshot.result()
    assert [io.wait(request).status for request in requests] == DONE[: len(requests)]
    seen = exported(ceph, f"{image}@early", tmp_path)[: 4 * KIB]
    assert seen == FIRST or (seen == NEW and not is_taken_first)
    io.write(0, OLD)
    assert exported(ceph, f"{image}@early", tmp_path)[: 4 * KIB] == seen
