"""The statistics of namespaces and hosts."""

import time

import pytest
from harness import nvme
from harness.generator import Generator
from harness.monitoring import counts, rows, wait_counted
from harness.util import KIB, SANITIZED, wait_until

A, B = "nqn.2025-01.org.example:a", "nqn.2025-01.org.example:b"
DEPARTED_MAX = 1024


def all_counts(subsystem, table):
    return {name: counts(row) for name, row in rows(subsystem, table).items()}


def wait_left(subsystem, hostnqn):
    wait_until(lambda: not rows(subsystem, "hosts")[hostnqn]["controllers"], "the host has left")


def test_commands_count_for_their_namespace_and_their_host(target, disk_file):
    faulty = target.faulty(target.aio(disk_file))
    subsystem, other = target.export(target.malloc(), faulty), target.export(target.null())
    first, second = subsystem.connect(hostnqn=A), subsystem.connect(hostnqn=B)
    a1, a2, b = first.io_queue(), first.io_queue(), second.io_queue()
    subsystem.discovery().discover()
    a1.write(0, bytes(64 * KIB))
    a2.read(0, 8)
    a2.read(0, 1, nsid=2)
    a1.run(nvme.compare(0, bytes(512)))
    b.run(nvme.write_zeroes(0, 100, nsid=2))
    b.run(nvme.flush(nvme.ALL_NAMESPACES))
    target.inject(faulty, "write", "failure")
    failing = [nvme.write(0, bytes(512), nsid=2), nvme.read(1 << 40, 1), nvme.read(0, 1, nsid=9)]
    assert all(b.status(command) for command in (*failing, nvme.Command(0x7E, nsid=1)))
    other.connect(hostnqn=A).io_queue().read(0, 2)
    wait_counted(target, 11)

    assert all_counts(subsystem, "namespaces") == {
        1: {"read": (2, 4096, 1), "write": (1, 64 * KIB, 0), "other": (2, 512, 1)},
        2: {"read": (1, 512, 0), "write": (1, 0, 1), "other": (1, 0, 0)},
    }
    assert all_counts(subsystem, "hosts") == {
        A: {"read": (2, 4608, 0), "write": (1, 64 * KIB, 0), "other": (1, 512, 0)},
        B: {"read": (2, 0, 2), "write": (1, 0, 1), "other": (3, 0, 1)},
    }
    assert all_counts(other, "hosts") == {A: {"read": (1, 1024, 0)}}
    hosts = target.rpc("nvmf_get_io_stats")["hosts"]
    assert [(row["controllers"], row["io_qpairs"]) for row in hosts] == [(1, 2), (1, 1), (1, 1)]
    assert "no subsystem" in target.rpc_error("nvmf_get_io_stats", nqn=A).message


def test_a_latency_lies_between_the_disks_and_the_hosts(target):
    subsystem = target.export(target.delay(target.malloc(), read_us=20_000), target.null())
    controller, began = subsystem.connect(), time.monotonic_ns()
    io = controller.io_queue()  # after `began`, since a latency counts from the start of its turn
    io.read(0, 1)
    io.read(0, 1, nsid=2)
    wait_counted(target, 2)
    took = time.monotonic_ns() - began
    stats = subsystem.rpc("nvmf_get_io_stats")
    slow, fast = (row["read"] for row in stats["namespaces"])
    assert 20e6 <= slow["latency_ticks"] < took
    assert 0 < fast["latency_ticks"] < took  # though it began and ended in one turn
    for read in slow, fast:
        start, end = stats["bucket_edges"][read["first_bucket"] :][:2]
        assert read["buckets"] == [1] and start <= read["latency_ticks"] < end
    assert stats["hosts"][0]["read"]["latency_ticks"] == slow["latency_ticks"] + fast["latency_ticks"]


def test_a_hosts_counters_survive_reconnecting_and_end_with_the_subsystem(target, subsystem):
    for visits in (1, 2, 3):
        with subsystem.connect(hostnqn=A) as controller:
            controller.io_queue().read(0, 1)
        wait_left(subsystem, A)
        assert all_counts(subsystem, "hosts") == {A: {"read": (visits, 512 * visits, 0)}}
    subsystem.rpc("nvmf_delete_subsystem")
    stats = target.rpc("nvmf_get_io_stats")
    assert stats["hosts"] == stats["namespaces"] == []


def test_a_command_that_its_connection_cuts_off_is_an_error(target):
    disk = target.faulty(target.malloc())
    subsystem = target.export(disk)
    target.inject(disk, "read")
    with subsystem.connect(hostnqn=A) as controller:
        io = controller.io_queue()
        io.submit(nvme.read(0, 1))
        io.wait_r2t(io.submit(nvme.write(0, bytes(64 * KIB)), withhold=True))
    wait_counted(target, 1)
    target.rpc("bdev_error_resume_pending", name=disk)
    wait_left(subsystem, A)
    assert counts(rows(subsystem, "hosts")[A]) == {"read": (1, 0, 1), "write": (1, 0, 1)}


def test_a_new_namespace_inherits_nothing_from_one_with_its_id(target, subsystem, io):
    io.read(0, 1)
    write = io.submit(nvme.write(0, bytes(64 * KIB)), withhold=True)
    io.wait_r2t(write)
    old = rows(subsystem, "namespaces")[1]
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    assert rows(subsystem, "namespaces") == {}
    subsystem.add_namespace(subsystem.bdevs[0])
    io.release(write)
    assert io.wait(write).status == nvme.Status.INVALID_NAMESPACE
    wait_counted(target, 2)
    new = rows(subsystem, "namespaces")[1]
    assert counts(old) == {"read": (1, 512, 0)} and counts(new) == {} and new["id"] != old["id"]


def test_only_the_hosts_that_left_last_are_remembered(target, subsystem):
    def visit(hostnqn):
        subsystem.connect(hostnqn=hostnqn, enable=False).close()

    for hostnqn in (A, B):
        visit(hostnqn)
        wait_left(subsystem, hostnqn)
    subsystem.connect(hostnqn=B)  # back, and so not to be forgotten
    visitors = [f"{A}{number}" for number in range(DEPARTED_MAX)]
    for hostnqn in visitors:
        visit(hostnqn)
    wait_until(lambda: set(rows(subsystem, "hosts")) == {B, *visitors}, "the first to leave is forgotten")


def test_counters_only_rise_and_miss_nothing_while_queue_pairs_move(start_target):
    target = start_target()
    subsystem = target.export(target.delay(target.malloc(), 100, 100))
    fillers = [subsystem.discovery(enable=False) for _ in range(10)]
    for filler in fillers[1::2]:
        filler.close()
    wait_until(lambda: target.connection_count() == 5, "one reactor is empty")
    highest = {}

    def check():
        stats = target.rpc("nvmf_get_io_stats")
        for row in stats["namespaces"] + stats["hosts"]:
            for op, figures in counts(row).items():
                for place, value in (*enumerate(figures), ("time", row[op]["latency_ticks"])):
                    assert value >= highest.get((row["id"], op, place), 0)
                    highest[row["id"], op, place] = value
        return stats

    def moves():
        return sum(row["moves_in"] for row in target.rpc("sock_get_placement")["reactors"])

    with Generator(subsystem, "-y -c 4 -q 8 -r 50"):
        wait_until(lambda: check() and moves() >= 2, "queue pairs have moved", interval=0.002)
    wait_until(lambda: not check()["hosts"][0]["controllers"], "the host has left")
    stats = check()
    (ns,), (host,), (disk,) = (
        stats["namespaces"],
        stats["hosts"],
        target.rpc("bdev_get_iostat", name=subsystem.bdevs[0])["bdevs"],
    )
    assert counts(ns) == {
        "read": (disk["num_read_ops"], disk["bytes_read"], 0),
        "write": (disk["num_write_ops"], disk["bytes_written"], 0),
    }
    assert all(ns[op] == host[op] and sum(ns[op]["buckets"]) == ns[op]["ops"] for op in ("read", "write"))


@pytest.mark.skipif(SANITIZED, reason="a sanitizer takes memory of its own")
def test_a_namespace_takes_no_memory_on_reactors_that_do_not_serve_it(start_target):
    reactors, count = 16, 128
    target = start_target(reactors=reactors)
    subsystem = target.export(max_namespaces=count)
    disks = [target.null() for _ in range(count)]
    before = target.resident_bytes()
    for disk in disks:
        subsystem.add_namespace(disk)
    assert len(rows(subsystem, "namespaces")) == count
    assert target.resident_bytes() - before < reactors * count * KIB
