"""A gateway of the last release beside a new one. NVL_LAST_RELEASE names that release's nvmf_tgt."""

import os
import time
from pathlib import Path

import pytest
from gateways import FENCED, KINDS, members, serve
from harness import nvme
from harness.ceph import frozen
from harness.sharing import count_up
from harness.util import KIB, wait_until

OLD, NEW = b"o" * 4 * KIB, b"n" * 4 * KIB
LEASE = 1  # seconds for which a membership check is valid


@pytest.fixture
def start_old(start_target):
    return lambda: start_target(reactors=1, binary=Path(os.environ["NVL_LAST_RELEASE"]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [512, 4 * KIB])
def test_compare_and_write_holds_across_releases(ceph, start_target, start_old, kind, size):
    image = ceph.image(8, *KINDS[kind])
    gateways = [serve(ceph, target, image, block_size=size) for target in (start_target(), start_old())]
    assert gateways[0].controller.identifiers() == gateways[1].controller.identifiers()
    assert count_up([gateway.io for gateway in gateways], 60, size) == 120
    assert not any(FENCED in gateway.target.log() for gateway in gateways)


@pytest.mark.parametrize("old_is_lost", [False, True])
def test_each_fences_the_other(ceph, start_target, start_old, old_is_lost):
    image = ceph.image(8, *KINDS["plain"])
    new, old = (serve(ceph, target, image) for target in (start_target(), start_old()))
    lost, other = (old, new) if old_is_lost else (new, old)
    lost.io.write(0, OLD)
    with frozen(lost.target.process):
        lost.io.submit(nvme.write(0, OLD))
        time.sleep(LEASE)
        other.io.write(0, NEW)
    lost.io.wait_closed()
    wait_until(lambda: lost.target.connection_count() == 0, "the old write has ended")
    assert other.io.read(0, 8) == NEW and FENCED in other.target.log()


def test_the_member_list_of_a_killed_one_opens(ceph, start_target, start_old):
    image = ceph.image(8)
    old = serve(ceph, start_old(), image)
    old.io.write(0, OLD)
    old.target.kill()
    new = serve(ceph, start_target(), image)
    assert new.io.read(0, 8) == OLD
    new.io.write(0, NEW)
    assert len(members(ceph, image)) == 1
    new.target.stop()
    assert serve(ceph, start_old(), image).io.read(0, 8) == NEW
