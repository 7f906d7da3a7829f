"""What hosts know of their controllers, and the commands that wait, through an upgrade."""

import os
import struct
import time

import pytest
from harness import dhchap, monitoring, nvme, sharing
from harness.dhchap import Key, Refused, Transaction
from harness.host import HOST_NQN
from harness.nvme import (
    EVENT_ANA,
    EVENT_DISCOVERY,
    EVENT_NAMESPACES,
    EVENT_RESERVATION,
    NOTICE_ANA,
    NOTICE_DISCOVERY,
    NOTICE_NAMESPACES,
    Cns,
    Feature,
    Io,
    Log,
    Property,
    Status,
)
from harness.remote import attach
from harness.restarts import away, marked_file
from harness.scripted import response
from harness.sharing import INACCESSIBLE, acquire, ana_log, host_nqn, queue_on, register, report, settle
from harness.storage import sparse_file
from harness.target import listen_address
from harness.util import MIB, wait_until

OLD, NEW = b"o" * 512, b"n" * 512
# At one I/O a second, it outlasts any test.
BACKLOG = 100
FEATURES = {
    Feature.ARBITRATION: 0x01020303,
    Feature.POWER_MANAGEMENT: 0x20,
    Feature.TEMPERATURE_THRESHOLD: 350,
    Feature.ERROR_RECOVERY: 9,
    Feature.WRITE_CACHE: 0,
    Feature.WRITE_ATOMICITY: 1,
    Feature.KEEP_ALIVE_TIMER: 600_000,
}


def has_no_event(controller, request):
    for _ in range(2):  # an event that was raised before the first has been reported before the second
        controller.admin.run(nvme.keep_alive())
    return request.status is None


def seen_by(controller):
    """All that a host can read without changing anything."""
    logs = [(Log.ERROR, 1024), (Log.SMART, 512), (Log.CHANGED_NAMESPACES, 4096), (Log.ANA, 160)]
    features = [*FEATURES, Feature.NUMBER_OF_QUEUES, Feature.EVENT_CONFIG]
    return {
        "identify": [controller.fetch(nvme.identify(cns, 1)) for cns in (Cns.CONTROLLER, Cns.NAMESPACE)],
        "properties": [controller.get_property(offset) for offset in Property],
        "features": [controller.get_feature(feature) for feature in features],
        "mask": controller.get_feature(Feature.RESERVATION_MASK, nsid=1),
        "behaviour": controller.fetch(nvme.get_feature(Feature.HOST_BEHAVIOUR, expect=512)),
        "logs": [controller.log(page, length, retain_event=True) for page, length in logs],
    }


def shown_by(subsystem):
    target = subsystem.target
    statistics, groups = target.rpc("nvmf_get_io_stats"), target.rpc("nvmf_get_stats")["poll_groups"]
    counters = ("admin_qpairs", "io_qpairs", "current_admin_qpairs", "current_io_qpairs", "completed_nvme_io")
    return {
        "controllers": subsystem.controllers(),
        "queues": sorted(
            (row["cntlid"], row["qid"], row["peer_address"]["trsvcid"]) for row in subsystem.qpairs()
        ),
        "groups": [sum(group[name] for group in groups) for name in counters],
        "start": statistics["start_ticks"],
        "rows": sorted(statistics["namespaces"] + statistics["hosts"], key=lambda row: row["id"]),
    }


def test_controllers_and_counters_are_as_they_were(target, disk_file):
    subsystem = target.export(target.aio(disk_file), target.null(), ana_reporting=True, max_namespaces=4)
    with subsystem.connect(hostnqn=host_nqn(9)) as departed:
        departed.io_queue().read(0, 8, nsid=2)
    wait_until(lambda: target.connection_count() == 0, "that host has left")
    host = subsystem.connect()
    small, uncontrolled = host.io_queue(entries=4), subsystem.connect(flow_control=False).io_queue()
    for feature, value in FEATURES.items():
        host.set_feature(feature, value)
    host.set_feature(Feature.HOST_BEHAVIOUR, 0, data=b"\1".ljust(512, b"\0"))
    host.set_feature(Feature.RESERVATION_MASK, 0b0110, nsid=1)
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=2)
    small.write(0, OLD)
    for _ in range(20):  # more than the error log holds
        assert small.status(nvme.read(1 << 40, 1)) == Status.LBA_OUT_OF_RANGE
    disabled, newest = subsystem.connect(enable=False), subsystem.connect()
    newest.close()
    wait_until(lambda: target.connection_count() == 5, "the newest controller has ended")
    monitoring.wait_counted(target, 22)
    before = seen_by(host), shown_by(subsystem)

    target.upgrade()
    assert (seen_by(host), shown_by(subsystem)) == before
    assert subsystem.connect().cntlid == newest.cntlid + 1
    for queue in [small] * 9 + [uncontrolled, host.io_queue()]:  # each checks the head of its queue
        assert queue.read(0, 1) == OLD
    assert disabled.admin.status(nvme.keep_alive()) == Status.SEQUENCE_ERROR
    disabled.enable()


def test_no_event_is_lost_and_none_is_made_up(target):
    subsystem = target.export(target.null(), ana_reporting=True, max_namespaces=4)
    gone = subsystem.listen()  # so that the ports' IDs have a gap
    subsystem.listen()
    subsystem.rpc("nvmf_subsystem_remove_listener", listen_address=listen_address(gone))
    masked, pending = subsystem.connect(), subsystem.connect()
    first = masked.watch(NOTICE_NAMESPACES)
    pending.set_feature(Feature.EVENT_CONFIG, NOTICE_NAMESPACES)
    subsystem.add_namespace(target.null())
    assert masked.admin.finish(first).result == EVENT_NAMESPACES
    unheard = masked.watch(NOTICE_NAMESPACES)
    calm, discovery = subsystem.connect(), subsystem.discovery()
    requests = [calm.watch(NOTICE_NAMESPACES | NOTICE_ANA) for _ in range(4)]
    news = discovery.watch(NOTICE_DISCOVERY)
    log = discovery.discovery_header(), discovery.discovery_entries()

    target.upgrade()
    assert has_no_event(calm, requests[0]) and has_no_event(discovery, news)
    assert (discovery.discovery_header(), discovery.discovery_entries()) == log
    assert calm.admin.status(nvme.async_event()) == Status.EVENT_LIMIT_EXCEEDED
    assert pending.admin.run(nvme.async_event()).result == EVENT_NAMESPACES
    subsystem.add_namespace(target.null())
    assert {calm.admin.finish(request).result for request in requests[:2]} == {EVENT_NAMESPACES, EVENT_ANA}
    assert has_no_event(masked, unheard)
    assert nvme.nsid_list(masked.log(Log.CHANGED_NAMESPACES, 4096)) == [2, 3]
    subsystem.listen()
    assert discovery.admin.finish(news).result == EVENT_DISCOVERY
    assert len({entry.portid for entry in discovery.discover()}) == 3


def test_reservations_and_their_notices_carry_over(target, disk_file, tmp_path):
    with_file = target.export()
    with_file.add_namespace(target.aio(disk_file), ptpl_file=str(tmp_path / "ptpl.json"))
    cases = []
    for subsystem in (target.export(target.null()), with_file):
        hosts = [subsystem.connect(hostnqn=host_nqn(number)) for number in (0, 1)]
        winner, loser = (host.io_queue() for host in hosts)
        winner.run(register(10, persistence=sharing.PERSIST if subsystem is with_file else 0))
        loser.run(register(11))
        loser.run(acquire(11, sharing.WRITE_EXCLUSIVE))
        winner.run(acquire(10, sharing.WRITE_EXCLUSIVE, sharing.PREEMPT_AND_ABORT, victim=11))
        cases.append((winner, loser, hosts[1], report(winner)))

    target.upgrade()
    for winner, loser, told, before in cases:
        assert report(winner) == before and before.generation == 3
        assert loser.status(nvme.write(0, OLD)) == Status.RESERVATION_CONFLICT
        winner.write(0, NEW)
        assert told.admin.run(nvme.async_event()).result == EVENT_RESERVATION
        assert struct.unpack_from("<QBB2xI", told.log(Log.RESERVATION, 64)) == (1, 1, 0, 1)


def test_a_file_of_reservations_that_cannot_be_opened_again_calls_it_off(target, tmp_path):
    path = tmp_path / "folder" / "ptpl.json"
    path.parent.mkdir()
    subsystem = target.export()
    subsystem.add_namespace(target.malloc(), ptpl_file=str(path))
    io = subsystem.connect().io_queue()
    io.write(0, NEW)
    path.write_text("damage")
    assert f"called off: the ptpl_file {path} is damaged" in target.rpc_error("framework_upgrade").message
    path.parent.rename(tmp_path / "moved")
    assert f"{path} could not be locked again" in target.rpc_error("framework_upgrade").message
    path.parent.mkdir()
    target.upgrade()
    assert io.read(0, 1) == NEW


def limit(target, disk, rate):
    target.rpc("bdev_set_qos_limit", name=disk, rw_ios_per_sec=rate)


def upgrade_is_called_off(target):
    disk = target.faulty(target.null())
    io = target.export(disk).connect().io_queue()
    target.inject(disk, "read")
    io.submit(nvme.read(0, 1))
    settle(io)
    assert f"bdev '{disk}' has not ended" in target.rpc_error("framework_upgrade").message
    target.inject(disk, "clear")


# Calling it off takes 3 s, and the simulator does that too. So only the long suite does it here.
@pytest.mark.parametrize("outcome", ["succeeds"] + ["is called off"] * ("NVL_CALL_OFF" in os.environ))
def test_waiting_commands_run_once_and_old_writes_stay_old(target, disk_file, tmp_path, rng, outcome):
    source, pieces = rng.randbytes(2 * MIB), tmp_path / "pieces.img"
    pieces.write_bytes(source + bytes(2 * MIB))
    disks = [target.aio(disk_file), target.aio(pieces), target.aio(sparse_file(tmp_path / "free.img"))]
    subsystem = target.export(*disks)
    hosts = [subsystem.connect(hostnqn=host_nqn(number)) for number in (0, 1)]
    early, late = (queue_on(subsystem, host, core) for core, host in enumerate(hosts))
    beside, half = queue_on(subsystem, hosts[1], 0), hosts[0].io_queue()
    limit(target, disks[0], 1)
    limit(target, disks[1], 20)

    backlog = early.submit_all([nvme.write(8 + lba % 50, bytes([lba]) * 512) for lba in range(BACKLOG)])
    victim, read = early.submit_all([nvme.write(99, OLD), nvme.read(200, 1)])
    others = early.submit_all([nvme.write(0, OLD), *nvme.compare_and_write(1, bytes(512), NEW)])
    copy = early.submit(nvme.copy(4096, [(0, 4096)], nsid=2))
    overtaken, watched, untouched = (
        early.submit(nvme.write(lba, OLD, nsid=3), withhold=True) for lba in range(3)
    )
    early.wait_r2t(untouched)
    compare, write = nvme.compare_and_write(7, bytes(512), NEW, nsid=3)
    first_half = half.submit(compare)
    time.sleep(0.5)  # from then on, the order of writes is promised
    newer = late.submit(nvme.write(0, NEW))
    settle(late)
    beside.write(0, NEW, nsid=3)

    target.upgrade() if outcome == "succeeds" else upgrade_is_called_off(target)
    assert not hosts[0].admin.run(nvme.abort(early.qid, victim.cid)).result & 1
    beside.write(1, NEW, nsid=3)
    for request in (overtaken, watched, untouched):
        early.release(request)
    assert [early.wait(each).status for each in (overtaken, watched, untouched)] == [
        Status.PATH_ERROR
    ] * 2 + [0]
    assert [half.wait(each).status for each in (half.submit(write), first_half)] == sharing.DONE
    for disk in disks[:2]:
        limit(target, disk, 0)
    for request in (*backlog, read, *others, copy):
        early.finish(request)
    late.finish(newer)
    assert early.wait(victim).status == Status.ABORT_REQUESTED
    assert (late.read(0, 2), late.read(99, 1)) == (NEW * 2, bytes(512))
    assert late.read(0, 3, nsid=3) == NEW * 2 + OLD and pieces.read_bytes() == source * 2
    assert late.read(8, 50) == b"".join(bytes([lba]) * 512 for lba in range(50, BACKLOG))
    written = [target.rpc("bdev_get_iostat", name=disk)["bdevs"][0]["bytes_written"] for disk in disks[:2]]
    assert written == [(BACKLOG + 3) * 512, len(source)]


def test_writes_that_wait_for_a_buffer_get_their_turn(own_target):
    target = own_target(reactors=1, transport={"max_io_size": MIB})
    io = target.export(target.null()).connect().io_queue()
    requests = io.submit_all([nvme.write(0, bytes(MIB))] * 36, withhold=True)  # a host gets 32 MiB at most
    settle(io)
    assert requests[0].r2ts and not requests[-1].r2ts

    target.upgrade()
    settle(io)
    assert not requests[-1].r2ts  # the promised buffers still count
    for request in requests:
        io.wait_r2t(request)
        io.release(request)
        io.finish(request)


def test_commands_go_on_waiting_for_a_late_disk(restart, tmp_path):
    path, target = marked_file(tmp_path / "late.img", b"m"), restart()
    subsystem = target.export(target.aio(path))
    with away(path):
        subsystem.target = target = restart()
        host = subsystem.connect()
        io, notice = host.io_queue(), host.watch(NOTICE_NAMESPACES)
        commands = [nvme.write(1, NEW), nvme.read(0, 1)]
        requests = io.submit_all(commands)
        settle(io)
        target.upgrade()
        assert has_no_event(host, notice)
    assert host.admin.finish(notice).result == EVENT_NAMESPACES
    assert io.finish(requests[1]).data == b"m" * 512 and io.finish(requests[0]) and io.read(1, 1) == NEW
    target.close_hosts()


def test_a_disk_that_does_not_come_back_is_announced_and_keeps_its_state(target, own_target):
    far, near = target.export(target.malloc()), own_target(reactors=1)
    timeouts = {"fast_io_fail_timeout_sec": 1, "reconnect_delay_sec": 1, "ctrlr_loss_timeout_sec": -1}
    subsystem = near.export(*attach(near, far, **timeouts), ana_reporting=True, max_namespaces=1)
    host = subsystem.connect()
    io, notice = host.io_queue(), host.watch(NOTICE_ANA)
    io.run(register(10))
    io.read(0, 1)
    before = report(io), nvme.unpack(nvme.SMART, host.log(Log.SMART, 512)).reads
    far.rpc("nvmf_subsystem_allow_any_host", allow_any_host=False)  # which leaves the old connections alone

    near.upgrade()
    assert host.admin.finish(notice).result == EVENT_ANA and ana_log(host)[1] == {1: (INACCESSIBLE, [1])}
    far.rpc("nvmf_subsystem_allow_any_host", allow_any_host=True)
    assert (report(io), nvme.unpack(nvme.SMART, host.log(Log.SMART, 512)).reads) == before


def test_a_host_still_hears_of_lost_writes(scripted, own_target):
    def fail_one_flush(link, command):
        if command.qid and command.opcode == Io.FLUSH:
            scripted.script = lambda *_: None
            return response(link.framer, command.cid, Status.WRITE_FAULT)

    near = own_target(reactors=1)
    subsystem = near.export(*attach(near, scripted))
    told, untold = (subsystem.connect(hostnqn=host_nqn(number)).io_queue() for number in (0, 1))
    for queue in (told, untold):
        queue.write(0, OLD)
    scripted.script = fail_one_flush
    assert told.status(nvme.flush()) == Status.WRITE_FAULT

    near.upgrade()
    assert [queue.status(nvme.flush()) for queue in (told, untold, untold)] == [0, Status.WRITE_FAULT, 0]


def test_authentication_goes_on_from_every_step(own_target, tmp_path):
    target = own_target(transport={"handshake_timeout_sec": 600})
    subsystem, keys = target.export(target.null()), {"dhchap_key": Key(1), "dhchap_ctrlr_key": Key(3, 64)}
    for name, key in keys.items():
        target.rpc("keyring_file_add_key", name=name, path=key.write(tmp_path / name))
    subsystem.rpc("nvmf_subsystem_add_host", host=HOST_NQN, **{name: name for name in keys})

    class Interrupted(Transaction):
        """Its next message has been sent before the upgrade."""

        def ask(self, _):
            self.ask = super().ask
            return bytes(self.queue.run(dhchap.receive()).data)

    def exchange(queue, kind=Transaction, groups=(1,)):
        return kind(queue, HOST_NQN, subsystem.nqn, *keys.values(), hashes=(2,), groups=groups)

    hosts = [subsystem.connect(enable=False) for _ in range(7)]
    unbegun, _, challenged, _, verified, proven, impostor = (exchange(host.admin) for host in hosts)
    negotiated, replied = (exchange(hosts[index].admin, Interrupted) for index in (1, 3))
    negotiated.queue.run(dhchap.send(negotiated.negotiation()))
    reply, forged = challenged.begin(), impostor.begin()
    forged[16] ^= 1
    begun = exchange(replied.queue)
    replied.queue.run(dhchap.send(begun.begin()))
    vars(replied).update(vars(begun))
    verified.reply(verified.begin())
    proven.run()
    hosts[5].enable()
    joining, again = (exchange(hosts[5].io_queue()) for _ in range(2))
    again.run()
    renewal = exchange(again.queue)
    second_reply = renewal.begin()
    states = sorted(row["auth"]["state"] for row in subsystem.qpairs())
    # These take the workers so long that some still wait for one.
    crowd = [exchange(subsystem.connect(enable=False).admin, groups=(5,)) for _ in range(24)]
    for each in crowd:
        each.queue.run(dhchap.send(each.negotiation()))
    challenges = [each.queue.submit(dhchap.receive()) for each in crowd]

    target.upgrade()
    for each, request in zip(crowd, challenges, strict=True):
        assert each.queue.finish(request).data[:6] == each.header(1, 1)
    assert sorted(row["auth"]["state"] for row in subsystem.qpairs()) == sorted(
        states + ["reply"] * len(crowd)
    )
    assert unbegun.queue.status(nvme.property_get(Property.CSTS)) == dhchap.REQUIRED
    assert joining.queue.status(nvme.read(0, 1)) == dhchap.REQUIRED
    with pytest.raises(Refused):
        impostor.reply(forged)
    for each in (unbegun, negotiated, joining):
        each.run()
    for each, message in [(challenged, reply), (replied, None), (renewal, second_reply)]:
        each.reply(message)
    for each in (challenged, replied, renewal, verified):
        each.queue.run(each.success())
    for host in hosts[:5]:
        host.enable()
    for each in (joining, renewal):
        each.queue.read(0, 1)


def test_a_silent_host_still_runs_out_of_time(target):
    subsystem = target.export(target.null())
    silent, patient = subsystem.connect(), subsystem.connect()
    silent.set_feature(Feature.KEEP_ALIVE_TIMER, 500)
    target.rpc("framework_upgrade")  # the host's time may be up at any moment, so it may count as closed
    silent.admin.wait_closed()
    patient.admin.run(nvme.keep_alive())
