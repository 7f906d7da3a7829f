"""Connections carry on over an upgrade, wherever in a PDU or a TLS record it falls."""

import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest
from harness import cuts, handover, nvme, pdu, secure_host, tls
from harness.cuts import TargetEnd
from harness.fleet import allow_descriptors
from harness.host import Closed, Connection
from harness.nvme import Status
from harness.pdu import Fes
from harness.secure_host import KEY_UPDATE_RECORD, RECORD_OVERHEAD, SecureQueue
from harness.target import BINARY, sock_options
from harness.util import KIB, MIB, PATIENCE, wait_until

KEY = tls.Psk(bytes(range(32)))
DIGESTS = pdu.HDGST | pdu.DDGST
BLOCK, PADDING = 512, 4
# The sizes of PDUs with both digests.
R2T = RESPONSE = 28
READ_REPLY = 28 + BLOCK + 4 + RESPONSE
WRITE_CAPSULE = 76 + PADDING + BLOCK + 4
QUEUES_OF_A_CONTROLLER = 120

with_and_without_tls = pytest.mark.parametrize("is_secure", [False, True], ids=["plain", "tls"])


def export(target, is_secure, *bdevs):
    """A subsystem, and the function that connects to it."""
    if not is_secure:
        subsystem = target.export(*bdevs)
        return subsystem, subsystem.connect
    subsystem = tls.export(target, KEY, *bdevs)
    return subsystem, partial(secure_host.connect, subsystem, KEY)


def send_first(queue, raw, count):
    """Sends `count` bytes, and returns the function that sends the rest."""
    queue.send(raw[:count])
    return partial(queue.send, raw[count:])


def send_first_of_record(queue, raw, count):
    record = queue.session.seal(raw)
    queue.send_wire(record[:count])
    return partial(queue.send_wire, record[count:])


class EveryByte:
    """One connection for each position. Connection N has two blocks to itself, from block 2N on."""

    def __init__(self, start_target, is_secure, rng):
        self.overhead = RECORD_OVERHEAD if is_secure else 0
        count = WRITE_CAPSULE + self.overhead
        allow_descriptors(3 * count)
        self.target = start_target(transport={"max_queue_depth": 8, "data_timeout_sec": 3600})
        _, connect = export(self.target, is_secure, self.target.malloc())
        controllers = [connect() for _ in range(0, count, QUEUES_OF_A_CONTROLLER)]
        options = {"entries": 8, "digests": DIGESTS, "receive_buffer": cuts.RECEIVE_BUFFER}
        self.queues = [controllers[n // QUEUES_OF_A_CONTROLLER].io_queue(**options) for n in range(count)]
        self.ends = cuts.target_ends(self.target, self.queues)
        self.rng, self.image = rng, bytearray(rng.randbytes(2 * count * BLOCK))
        self.other = controllers[-1].io_queue(entries=8)
        self.in_pieces(lambda at, size: self.other.write(at // BLOCK, bytes(self.image[at : at + size])))

    def in_pieces(self, act):
        return [act(at, min(64 * KIB, len(self.image) - at)) for at in range(0, len(self.image), 64 * KIB)]

    def verify(self):
        assert (
            b"".join(self.in_pieces(lambda at, size: self.other.read(at // BLOCK, size // BLOCK)))
            == self.image
        )

    def write(self, lba, blocks):
        data = self.image[lba * BLOCK : (lba + blocks) * BLOCK] = self.rng.randbytes(blocks * BLOCK)
        return nvme.write(lba, data)

    def cut_output(self, size):
        cuts.cut_output(self.ends, [n % (size + self.overhead) for n in range(len(self.ends))])

    def await_cuts(self):
        cuts.await_all(self.ends, TargetEnd.has_read_all, "the target has read what was sent")
        cuts.await_all(self.ends, TargetEnd.is_cut, "the target has sent as much as there is room for")

    def cut_commands_and_replies(self):
        """The upgrade comes twice, and each reply's block is written before the rest of it leaves."""
        self.cut_output(READ_REPLY)
        old, work = bytes(self.image), []
        for n, queue in enumerate(self.queues):
            read = queue.submit(nvme.read(2 * n, 1))
            write, capsule = queue.prepare(self.write(2 * n + 1, 1), pad=PADDING)
            assert len(capsule) == WRITE_CAPSULE
            work.append((read, write, send_first(queue, capsule, n % len(capsule))))
        self.await_cuts()
        self.target.upgrade()
        self.target.upgrade()
        self.await_cuts()
        has_begun = [n for n in range(len(work)) if n % (READ_REPLY + self.overhead)]
        for n in has_begun:
            self.other.run(self.write(2 * n, 1))
        for n, (end, (read, write, send_rest)) in enumerate(zip(self.ends, work, strict=True)):
            end.release()
            send_rest()
            assert end.connection.finish(read).data == old[2 * n * BLOCK :][:BLOCK]
            end.connection.finish(write)

    def cut_data_and_r2ts(self):
        """The second data PDU of one write is cut, and the R2T of another."""
        firsts = [queue.submit(self.write(2 * n, 2), withhold=True) for n, queue in enumerate(self.queues)]
        r2ts = [queue.wait_r2t(first) for queue, first in zip(self.queues, firsts, strict=True)]
        self.cut_output(R2T)
        work = []
        for n, (queue, first, r2t) in enumerate(zip(self.queues, firsts, r2ts, strict=True)):
            data = first.command.data
            second = queue.submit(nvme.write(2 * n, data[:BLOCK]), in_capsule=False)
            queue.send(queue.framer.h2c_data(first.cid, r2t.tag, 0, data[:BLOCK], last=False))
            last = queue.framer.h2c_data(first.cid, r2t.tag, BLOCK, data[BLOCK:], pad=PADDING)
            work.append((first, second, send_first(queue, last, n % len(last))))
        self.await_cuts()
        self.target.upgrade()
        for end, (first, second, send_rest) in zip(self.ends, work, strict=True):
            end.release()
            send_rest()
            end.connection.finish(first)
            end.connection.finish(second)

    def cut_records(self):
        work = []
        for n, queue in enumerate(self.queues):
            write, capsule = queue.prepare(self.write(2 * n, 1), pad=PADDING)
            work.append((queue, write, send_first_of_record(queue, capsule, n)))
        cuts.await_all(self.ends, TargetEnd.has_read_all, "the target has read what was sent")
        self.target.upgrade()
        for queue, write, send_rest in work:
            send_rest()
            queue.finish(write)


@with_and_without_tls
def test_an_upgrade_at_every_byte(own_target, is_secure, rng):
    every = EveryByte(own_target, is_secure, rng)
    every.cut_commands_and_replies()
    every.verify()
    every.cut_data_and_r2ts()
    every.verify()
    if is_secure:
        every.cut_records()
        every.verify()


def await_input_taken(target, *queues):
    ends = cuts.target_ends(target, queues)
    cuts.await_all(ends, TargetEnd.has_read_all, "the target has read what was sent")
    for end in ends:
        end.sock.close()


def test_connections_that_are_beginning_ending_or_failing(own_target, rng):
    target = own_target()
    subsystem = target.export(target.malloc())
    controller = subsystem.connect(flow_control=False, digests=DIGESTS, hpda=31)
    silent, in_icreq = (subsystem.queue(handshake=False) for _ in range(2))
    end_icreq = send_first(in_icreq, pdu.icreq(), 50)
    in_connect = subsystem.queue()
    connect, capsule = in_connect.prepare(controller.connect_command(qid=9))
    end_connect = send_first(in_connect, capsule, 500)

    large, refused, damaged = (controller.io_queue() for _ in range(3))
    data = rng.randbytes(128 * KIB)
    direct = large.submit(nvme.write(0, data), withhold=True)
    end_direct = send_first(large, b"".join(large.data_pdus(direct, large.wait_r2t(direct))), 70001)
    # TCP has no keyed SGLs, so this command's data is discarded.
    unwanted, capsule = refused.prepare(replace(nvme.write(0, bytes(BLOCK)), sgl=(0, BLOCK, 0x40)))
    end_refused = send_first(refused, capsule, 200)
    spoiled = damaged.submit(nvme.write(0, bytes(2 * BLOCK)), withhold=True)
    first, second = damaged.data_pdus(spoiled, damaged.wait_r2t(spoiled), BLOCK)
    end_damaged = send_first(damaged, pdu.flip(first, -1) + second, len(first) + 100)
    await_input_taken(target, silent, in_icreq, in_connect, large, refused, damaged)
    target.rpc("nvmf_pause_accepting", timeout_ms=60000)
    in_backlog = subsystem.queue(handshake=False)
    in_backlog.send(pdu.icreq())

    target.upgrade()
    assert in_backlog.is_quiet(0)
    target.rpc("nvmf_pause_accepting", timeout_ms=0)
    for send_rest in end_icreq, end_connect, end_direct, end_refused, end_damaged:
        send_rest()
    silent.handshake()
    in_icreq.finish_handshake()
    in_backlog.finish_handshake()
    in_connect.finish(connect)
    large.finish(direct)
    assert refused.wait(unwanted).status == Status.SGL_TYPE_INVALID
    assert damaged.wait(spoiled).status == Status.TRANSIENT_TRANSPORT_ERROR
    read = large.run(nvme.read(0, 256))
    assert read.data == data and read.sq_head is None, "the SUCCESS flag still stands in for the response"
    for qid, queue in enumerate([silent, in_icreq, in_backlog], 10):
        queue.run(controller.connect_command(qid=qid))
        assert queue.read(0, 1) == data[:BLOCK]


@with_and_without_tls
def test_a_host_that_does_not_read_is_neither_waited_for_nor_closed(own_target, is_secure, disk_file, rng):
    data = rng.randbytes(4 * MIB)
    disk_file.write_bytes(data)
    target = own_target(startup=sock_options(send_buf_size=32 * KIB))
    _, connect = export(target, is_secure, target.malloc(), target.aio(disk_file))
    controller = connect()
    io, stalled = controller.io_queue(), controller.io_queue(receive_buffer=64 * KIB)
    pieces = [data[at : at + 128 * KIB] for at in range(0, 2 * MIB, 128 * KIB)]
    for n, piece in enumerate(pieces):
        io.write(256 * n, piece)
    reads = stalled.submit_all([nvme.read(256 * n, 256, nsid) for n in range(len(pieces)) for nsid in (1, 2)])
    await_input_taken(target, stalled)
    target.upgrade()
    assert io.read(0, 256) == pieces[0]
    assert [stalled.finish(read).data for read in reads] == [piece for piece in pieces for _ in (1, 2)]
    (stats,) = target.rpc("bdev_get_iostat", name=target.rpc("bdev_get_bdevs")[1]["name"])["bdevs"]
    assert stats["bytes_read"] == 2 * MIB, "no read of the file was repeated"


def test_a_host_that_stays_stalled_is_still_timed_out(own_target):
    target = own_target(transport={"data_timeout_sec": 1})
    subsystem = target.export(target.malloc())
    io = subsystem.connect().io_queue()
    io.wait_r2t(io.submit(nvme.write(0, bytes(BLOCK)), withhold=True))
    target.upgrade()
    io.wait_closed()
    wait_until(lambda: "withheld the data of a write" in target.log(), "the reason is logged")


def stall_handshake(target, address):
    stalled = target.keep(Connection(address))
    stalled.send(b"\x16\3\1")
    await_input_taken(target, stalled)
    return stalled


def test_the_rest_of_a_termination_request_follows(own_target):
    """An ending connection lasts for a second, so it must begin to end while the upgrade waits for a handshake.
    If the machine is slower than that, the test tries again."""
    target = own_target()
    plain, secure = target.export(), tls.export(target, KEY)

    def is_carried_over():
        queue, earlier = plain.queue(receive_buffer=cuts.RECEIVE_BUFFER), target.log().count("upgrading to")
        (end,) = cuts.target_ends(target, [queue])
        cuts.cut_output([end], [10])
        stall_handshake(target, secure.address)
        with ThreadPoolExecutor() as pool:
            upgrade = pool.submit(target.upgrade, closes=1)
            wait_until(lambda: target.log().count("upgrading to") > earlier, "the program has been tried")
            queue.send(pdu.icreq())
            upgrade.result(PATIENCE)
        cuts.await_all([end], TargetEnd.is_cut, "the termination request has begun")
        end.release()
        end.sock.close()
        with suppress(Closed):
            assert queue.expect_termination().fes == Fes.SEQUENCE_ERROR
            return True
        return False

    wait_until(is_carried_over, "a termination request has outlived an upgrade")


def test_tls_keeps_its_identity_and_its_key_updates(own_target, rng):
    target = own_target()
    subsystem, connect = export(target, True, target.malloc())
    other = tls.export(target, KEY, address=subsystem.address)
    controller = connect()
    updated, asking, cut = (controller.io_queue(max_fragment=size) for size in (512, None, None))
    updated.send_wire(updated.session.update_keys(asks_peer=True))
    data = rng.randbytes(4 * KIB)
    updated.write(0, data)
    asking.send_wire(asking.session.update_keys(asks_peer=True))
    update = cut.session.update_keys(asks_peer=False)
    cut.send_wire(update[:9])

    def secure_queue(**options):
        return target.keep(SecureQueue(subsystem.address, KEY.credentials(subsystem.nqn), **options))

    unconnected, impostor, unopened = secure_queue(), secure_queue(), secure_queue(opens=False)
    stalled = stall_handshake(target, subsystem.address)
    await_input_taken(target, asking, cut)

    (closed,) = target.upgrade(closes=1)["closed"]
    assert (
        closed["peer"] == "{}:{}".format(*stalled.sock.getsockname()) and "TLS handshake" in closed["reason"]
    )
    stalled.wait_closed()
    cut.send_wire(update[9:])
    before = asking.wire_bytes
    asking.run(nvme.flush())
    assert asking.wire_bytes - before == KEY_UPDATE_RECORD + 24 + RECORD_OVERHEAD
    unopened.open()
    for qid, queue in enumerate([unconnected, unopened], 10):
        queue.run(controller.connect_command(qid=qid))
    assert (
        impostor.status(nvme.connect(other.nqn, controller.hostnqn, controller.hostid))
        == Status.CONNECT_BAD_HOST
    )
    for queue in updated, asking, cut, unconnected, unopened:
        assert queue.read(0, 8) == data
        queue.send_wire(queue.session.update_keys(asks_peer=True))
        assert queue.read(0, 8) == data


def test_a_connection_whose_listener_has_gone_is_reported(own_target):
    target = own_target()
    subsystem = target.export()
    queue = subsystem.queue()
    target.rpc("nvmf_delete_subsystem", nqn=subsystem.nqn)
    (closed,) = target.upgrade(closes=1)["closed"]
    assert "no longer listens" in closed["reason"]
    queue.wait_closed()


@with_and_without_tls
def test_all_goes_on_after_an_upgrade_that_is_called_off_at_its_last_step(own_target, is_secure, rng):
    """The record has no room for the data of half-received writes, which is found when all has been stopped."""
    target = own_target(transport={"max_io_size": MIB})
    _, connect = export(target, is_secure, target.malloc())
    controller, data, work = connect(), rng.randbytes(MIB), []
    for n in range(3):
        queue = controller.io_queue()
        write = queue.submit(nvme.write(2048 * n, data), withhold=True)
        (whole,) = queue.data_pdus(write, queue.wait_r2t(write))
        work.append((queue, write, send_first(queue, whole, len(whole) - 1)))
    await_input_taken(target, *controller.io_queues)
    limits = resource.prlimit(target.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(target.process.pid, resource.RLIMIT_FSIZE, (2 * MIB, limits[1]))
    assert "called off" in str(target.rpc_error("framework_upgrade"))
    resource.prlimit(target.process.pid, resource.RLIMIT_FSIZE, limits)
    controller.admin.run(nvme.keep_alive())
    newcomer = connect().io_queue()
    for n, (queue, write, send_rest) in enumerate(work):
        if n == 2:
            target.upgrade()
        send_rest()
        queue.finish(write)
        assert newcomer.read(2048 * n, 2048) == data


# Each is applied to a connection with a reply cut short, and with the second PDU of a write's data cut short.
DAMAGES = [
    "c['data_alignment'] = 6",
    "c['dgst'] = 4",
    "c['sent'] = 4096",
    "c['to_send'] = []; c['sent'] = 0",
    "c['to_send'] *= 2",
    "c['to_send'].append(60000)",
    "c['control'] = bytes(200)",
    "c['transfers'] = []",
    "c['transfers'] *= 2",
    "c['transfers'][0]['received'] = 1020",
    "c['transfers'][0]['in_capsule'] = 1",
    "c['pdu']['data_length'] = 516",
    "c['pdu']['data_received'] = 513",
    "c['pdu']['padding_left'] = 4",
    "c['pdu']['tag'] = c['to_send'][0]",
    "c['pdu'] = {'header': bytes(4096)}",
    "c['pdu'].update(data_received=512, digest=bytes(5))",
    "c['tls'] = {}",
    "c['zerocopy_sends'] = 1 << 32",
    "c['trsvcid'] = '1'",
]
TLS_DAMAGES = [
    "del c['tls']",
    "del c['tls']['out']['sequence']",
    "c['tls']['cipher_suite'] = 0x1302",
    "c['tls']['in']['record'] = bytes(20000)",
    "c['tls']['in']['message'] = bytes(5)",
    "c['tls']['out']['max_fragment_length'] = 0",
    "c['tls']['out']['unsent'] = bytes(1 << 20)",
    "c['tls']['psk'] = bytes(65)",
]


@with_and_without_tls
def test_damage_to_a_connections_record_closes_only_that_one(own_target, is_secure, tmp_path, rng):
    target, damages = own_target(), TLS_DAMAGES if is_secure else DAMAGES
    _, connect = export(target, is_secure, target.malloc())
    controller, data, work = connect(), rng.randbytes(2 * BLOCK), []
    queues = [
        controller.io_queue(digests=DIGESTS, receive_buffer=cuts.RECEIVE_BUFFER) for _ in [None, *damages]
    ]
    for queue in queues:
        write = queue.submit(nvme.write(0, data), withhold=True)
        pdus = b"".join(queue.data_pdus(write, queue.wait_r2t(write), BLOCK))
        work.append((write, pdus, len(pdus) - 100))
    ends = cuts.target_ends(target, queues)
    cuts.cut_output(ends, [100] * len(ends))
    for queue, (_, pdus, cut) in zip(queues, work, strict=True):
        queue.submit(nvme.read(8, 1))
        queue.send(pdus[:cut])
    cuts.await_all(ends, lambda end: end.has_read_all() and end.is_cut(), "both directions are cut")
    damage = f"""
        for c in sum(record["connections"]["reactors"], []):
            if c["transfers"] and c["queue"]["qid"] > 1:
                exec({damages!r}[c["queue"]["qid"] - 2], {{"c": c}})
    """
    result = target.upgrade(
        closes=len(damages), path=handover.meddler(tmp_path / "next", BINARY, on_exec=damage)
    )
    assert {row["peer"] for row in result["closed"]} == {
        "{}:{}".format(*one.sock.getsockname()) for one in queues[1:]
    }
    wait_until(lambda: target.connection_count() == 2, "the damaged connections have been freed")
    write, pdus, cut = work[0]
    ends[0].release()
    queues[0].send(pdus[cut:])
    queues[0].finish(write)
    assert queues[0].read(0, 2) == data
