"""The Linux host on two gateways, each of which is killed under fio. One is then cut off from Ceph."""

from contextlib import ExitStack

import relay
from gateways import KINDS, exported
from harness.target import listen_address
from harness.util import MIB
from vm import Guest


def test_fio_verifies_while_each_gateway_is_killed_and_restarted(ceph, start_cuttable, tmp_path):
    images = {kind: ceph.image(24, *options) for kind, options in KINDS.items()}
    targets, cuts, outage = {}, {}, ExitStack()

    def start(number):
        if number not in targets:
            targets[number], cuts[number] = start_cuttable("--state-file", tmp_path / f"state{number}.json")

    def kill(number):
        targets.pop(number).kill()

    def resize(number):
        for kind in KINDS:
            targets[number].rpc("bdev_rbd_resize", name=kind, new_size=28)

    def cut(number):
        outage.enter_context(cuts[number]())

    def mend(_):
        outage.close()

    def obey(request):
        verb, number = request.split()
        {"start": start, "kill": kill, "resize": resize, "cut": cut, "mend": mend}[verb](int(number))
        return ""

    for number in 0, 1:
        start(number)
        ceph.register(targets[number])
        for kind, image in images.items():
            subsystem = targets[number].export(
                ceph.disk(targets[number], image, name=kind),
                nqn=f"nqn.2026-01.com.example:{kind}",
                address=("198.18.0.1", 4420 + number),
                ana_reporting=True,
                min_cntlid=1 + 1000 * number,
                max_cntlid=1000 + 1000 * number,
            )
            if (kind, number) == ("locked", 1):
                place = listen_address(subsystem.address)
                subsystem.rpc(
                    "nvmf_subsystem_listener_set_ana_state", listen_address=place, ana_state="non_optimized"
                )

    share = tmp_path / "guest"
    share.mkdir()
    with outage, relay.answering(share, "gateways", obey):
        Guest(share).run("ceph_gateways", needs_target=False, tap=True)
    for kind, image in images.items():
        seen = (share / f"{kind}.img").read_bytes()
        is_same = seen == exported(ceph, image, tmp_path)  # apart, or pytest would print a diff of it all
        assert is_same and len(seen) == 28 * MIB and any(seen[8 * MIB : 24 * MIB])
