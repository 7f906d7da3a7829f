"""Several hosts on one namespace: ANA's log, reservation commands, and queues on chosen reactors."""

import struct
import uuid
from collections import namedtuple

from .nvme import Command, Io, Log, Status, compare_and_write
from .util import wait_until

OPTIMIZED, NON_OPTIMIZED, INACCESSIBLE = 1, 2, 3
WRITE_EXCLUSIVE, EXCLUSIVE_ACCESS = 1, 2
REGISTER, UNREGISTER, REPLACE = range(3)
ACQUIRE, PREEMPT, PREEMPT_AND_ABORT = range(3)
RELEASE, CLEAR = range(2)
FORGET, PERSIST = 2, 3
# The statuses of a fused pair.
DONE, DIFFERENT = [Status.SUCCESS] * 2, [Status.COMPARE_FAILURE, Status.FAILED_FUSED]

Report = namedtuple("Report", "generation kind persists keys holders cntlids")


def host_nqn(number):
    return f"nqn.2025-01.org.example:host{number}"


def host_id(number):
    """As Controller derives it."""
    return uuid.uuid5(uuid.NAMESPACE_OID, host_nqn(number))


def ana_log(controller):
    """The change count, and each group's state and namespaces. It is read as Linux does."""
    identity = controller.identify()
    raw = controller.log(Log.ANA, 16 + 32 * identity.nanagrpid + 4 * identity.mnan)
    (changes, count), at, groups = struct.unpack_from("<QH", raw), 16, {}
    for _ in range(count):
        group, nsids, _, state = struct.unpack_from("<IIQB", raw, at)
        assert max(groups, default=0) < group <= identity.anagrpmax
        groups[group] = (state, list(struct.unpack_from(f"<{nsids}I", raw, at + 32)))
        at += 32 + 4 * nsids
    assert not any(raw[at:])
    return changes, groups


def register(new, current=0, action=REGISTER, ignore_key=False, persistence=0):
    dword = action | ignore_key << 3 | persistence << 30
    return Command(Io.REGISTER, 1, (dword,), struct.pack("<QQ", current, new))


def acquire(key, kind, action=ACQUIRE, victim=0):
    return Command(Io.ACQUIRE, 1, (action | kind << 8,), struct.pack("<QQ", key, victim))


def release(key, kind=0, action=RELEASE):
    return Command(Io.RELEASE, 1, (action | kind << 8,), struct.pack("<Q", key))


def report_command(length=4096, extended=True):
    return Command(Io.REPORT, 1, (length // 4 - 1, int(extended)), expect=length)


def report(io, length=4096):
    raw = bytes(io.run(report_command(length)).data)
    generation, kind, count, persists = struct.unpack_from("<IBH2xB", raw)
    found = Report(generation, kind, bool(persists), {}, set(), {})
    for cntlid, holds, key, host in struct.iter_unpack("<HB5xQ16s32x", raw[64 : 64 + 64 * count]):
        host = uuid.UUID(bytes=host)
        found.keys[host], found.cntlids[host] = key, cntlid
        found.holders.update([host] * holds)
    assert len(found.keys) == count and not any(raw[64 + 64 * count :])
    return found


def queue_on(subsystem, controller, core):
    """An I/O queue on that reactor. Those that came to lie elsewhere stay open, and so load the others."""
    for _ in range(32):
        io = controller.io_queue()
        for row in subsystem.qpairs():
            if (row["cntlid"], row["qid"], row["core"]) == (controller.cntlid, io.qid, core):
                return io
    raise AssertionError(f"no queue came to core {core}")


def on_two_reactors(subsystem):
    """An I/O queue of host 0 on reactor 0, and one of host 1 on reactor 1."""
    return [queue_on(subsystem, subsystem.connect(hostnqn=host_nqn(core)), core) for core in (0, 1)]


def settle(io):
    """Returns once the target has taken in all that was submitted, and has answered what it could at once."""
    assert io.status(Command(0x7E, 1)) == Status.INVALID_OPCODE


def stays_pending(io, request):
    io.is_quiet(0.05)  # time for a wrong completion to arrive
    settle(io)
    return request.status is None


def wait_for_report(io, condition):
    wait_until(lambda: condition(report(io)), "the reservation has changed")


def count_up(queues, each, size=512):
    """Every host adds 1 that many times. Each round they all try the same steps, at once."""

    def block(number):
        return number.to_bytes(8, "little") * (size // 8)

    left, value = dict.fromkeys(queues, each), 0
    while any(left.values()):
        steps = [
            compare_and_write(0, block(n), block(n + 1), block_size=size) for n in range(value, value + 32)
        ]
        commands = [command for step in steps for command in step]
        queues = queues[::-1]
        for io, requests in [(io, io.submit_all(commands[: 2 * left[io]])) for io in queues]:
            statuses = [io.wait(request).status for request in requests]
            assert all(statuses[at : at + 2] in (DONE, DIFFERENT) for at in range(0, len(statuses), 2))
            left[io] -= statuses.count(Status.SUCCESS) // 2
        before, value = value, int.from_bytes(queues[0].read(0, 1, block_size=size)[:8], "little")
        assert before < value == each * len(queues) - sum(left.values())
    return value
