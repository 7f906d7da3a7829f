"""What hosts and RAM disks can make the target hold is bounded, fits the cgroup's limit, and is given back."""

from contextlib import suppress
from pathlib import Path

import pytest
from harness import nvme
from harness.host import Closed, CommandFailed
from harness.target import sock_options
from harness.util import KIB, MIB, SANITIZED, wait_until

LARGEST = 128 * KIB
READ = nvme.read(0, LARGEST // 512)
BYSTANDER = "nqn.2025-01.org.example:bystander"
PATIENT = {"data_timeout_sec": 3600, "max_io_qpairs_per_ctrlr": 256}


@pytest.fixture
def start_within(make_cgroup, own_target):
    """Starts a daemon with one reactor and a RAM disk, which the result exports, under a memory limit."""

    def start(limit, transport=None, **options):
        cgroup = make_cgroup("memory")
        cgroup.limit_memory(limit)
        target = own_target(
            reactors=1, prepare=cgroup.enter, transport=PATIENT | (transport or {}), **options
        )
        subsystem = target.export(target.malloc(2 * MIB))
        if SANITIZED:  # the daemon has read its limit, and the sanitizer needs memory of its own
            cgroup.limit_memory(16 * limit)
        return target, subsystem

    return start


def stat(target, name):
    return sum(group[name] for group in target.rpc("nvmf_get_stats")["poll_groups"])


def send_queues(subsystem):
    """The bytes that the kernel holds to send from that port, for closed sockets too."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    port = f":{subsystem.address[1]:04X}"
    return sum(int(row[4].partition(":")[0], 16) for row in rows if row[1].endswith(port) and row[3] != "0A")


def wait_until_steady(probe):
    seen = [None, None]

    def is_steady():
        seen.append(probe())
        return seen[-1] == seen[-2] == seen[-3]

    wait_until(is_steady, "it has stopped changing", interval=0.1)
    return seen[-1]


def ask_and_never_read(controller, queues, commands):
    for io in [controller.io_queue(receive_buffer=4 * KIB) for _ in range(queues)]:
        io.submit_all(commands)


def check_bystander(subsystem, rng):
    io, data = subsystem.connect(hostnqn=BYSTANDER).io_queue(), rng.randbytes(LARGEST)
    io.write(0, data)
    for request in io.submit_all([READ, nvme.read(0, 8)] * 16):
        assert io.finish(request).data == data[: request.command.expect]


def test_unread_zero_copy_replies_fit_the_limit_and_are_given_back(start_within, rng):
    target, other = start_within(384 * MIB, startup=sock_options(zerocopy_force=True))
    subsystem, idle = target.export(target.delay(target.null())), target.resident_bytes()
    with target.own_hosts():
        ask_and_never_read(subsystem.connect(), 256, [READ] * 36)
        wait_until_steady(lambda: stat(target, "completed_nvme_io"))
        check_bystander(other, rng)
        assert SANITIZED or target.resident_bytes() < idle + 112 * MIB
        assert 32 * MIB < stat(target, "buffer_pool_bytes") <= 112 * MIB
        assert target.rpc("sock_get_placement")["reactors"][0]["zerocopy_sends"] > 0
    wait_until(lambda: stat(target, "buffer_pool_bytes") <= 16 * MIB, "the pool has shrunk")
    wait_until(lambda: SANITIZED or target.resident_bytes() < idle + 20 * MIB, "the system has it back")
    check_bystander(other, rng)


def test_the_kernel_holds_few_unread_replies_and_none_after_the_close(own_target, rng):
    target = own_target(reactors=1, transport=PATIENT)
    subsystem, other = target.export(target.malloc()), target.export(target.malloc())
    ask_and_never_read(subsystem.connect(), 48, [READ] * 40)
    assert 16 * MIB < wait_until_steady(lambda: send_queues(subsystem)) < 48 * MIB
    check_bystander(other, rng)
    subsystem.rpc("nvmf_delete_subsystem")
    wait_until(lambda: not send_queues(subsystem), "the kernel has dropped the replies")


def test_a_host_that_had_to_wait_for_the_send_budget_gets_every_reply(start_within, rng):
    _, subsystem = start_within(160 * MIB)
    controller, data = subsystem.connect(), rng.randbytes(LARGEST)
    queues = [controller.io_queue(receive_buffer=64 * KIB) for _ in range(6)]
    queues[0].write(0, data)
    work = [(io, io.submit_all([READ] * 24)) for io in queues]
    assert wait_until_steady(lambda: send_queues(subsystem)) < 8 * MIB
    for io, requests in reversed(work):
        assert all(io.finish(request).data == data for request in requests)


def test_replies_that_lie_unread_in_the_kernel_time_out(own_target):
    target = own_target(reactors=1, transport={"data_timeout_sec": 1})
    subsystem = target.export(target.malloc())
    ask_and_never_read(subsystem.connect(), 1, [nvme.read(0, 16)] * 4)
    wait_until(lambda: "it has stopped reading" in target.log(), "the queue is closed")


def test_small_reads_of_a_stuck_disk_wait_for_memory(start_within, rng):
    target, other = start_within(128 * MIB)
    disk = target.faulty(target.null())
    target.inject(disk, "read", num=100000)
    subsystem, reads = target.export(disk), [nvme.read(0, 16)] * 127
    ask_and_never_read(subsystem.connect(), 100, reads)
    late = subsystem.connect(hostnqn=BYSTANDER).io_queue()
    requests = late.submit_all(reads)
    assert 100 < wait_until_steady(lambda: stat(target, "buffers_in_use")) < 3000
    check_bystander(other, rng)
    target.inject(disk, "clear", "failure")
    assert all(late.wait(request).status == 0 for request in requests)


def test_capsule_data_for_a_stuck_disk_closes_queues_before_it_fills_memory(start_within, rng):
    target, other = start_within(96 * MIB, {"in_capsule_data_size": 64 * KIB})
    disk = target.faulty(target.null())
    target.inject(disk, "write", num=100000)
    controller = target.export(disk).connect()
    for _ in range(16):
        controller.io_queue().submit_all([nvme.write(0, bytes(64 * KIB))] * 127)
    wait_until(lambda: "no room for the data of more commands" in target.log(), "a queue is closed")
    check_bystander(other, rng)
    target.inject(disk, "clear", "failure")


def test_a_host_can_fill_every_queue_that_it_is_offered_with_small_writes(start_within):
    target, _ = start_within(96 * MIB)
    disk = target.faulty(target.null())
    target.inject(disk, "write", num=100000)
    controller = target.export(disk).connect()
    count = (controller.set_feature(nvme.Feature.NUMBER_OF_QUEUES, 63 * 0x10001) & 0xFFFF) + 1
    work = []
    for number in range(min(count, 64)):
        io = controller.io_queue()
        writes = [nvme.write(8 * (n + 126 * number) % 8192, bytes(4 * KIB)) for n in range(126)]
        work.append((io, io.submit_all(writes)))
        io.run(nvme.read(8184, 1))  # so the target has seen all the writes
    target.inject(disk, "clear", "failure")
    assert count >= 8
    assert all(io.wait(write).status == 0 for io, writes in work for write in writes)


def test_hosts_that_exhaust_memory_and_do_not_read_make_way(start_within, rng):
    target, other = start_within(96 * MIB, {"max_io_size": MIB})
    subsystem = target.export(target.delay(target.null()))
    for number in range(12):
        greedy = subsystem.connect(hostnqn=f"nqn.2025-01.org.example:greedy{number}")
        ask_and_never_read(greedy, 3, [nvme.read(0, 2048), READ] * 4)
    check_bystander(other, rng)
    assert not any(other.connect(hostnqn=BYSTANDER).io_queue().read(2048, 2048))
    wait_until(lambda: "other queues wait for memory" in target.log(), "a queue is closed")


def test_connections_are_limited_to_what_memory_holds(start_within):
    target, subsystem = start_within(96 * MIB, {"max_queue_depth": 2048})
    controller = subsystem.connect()
    with suppress(Closed, CommandFailed):
        for _ in range(32):
            controller.io_queue()
    assert 8 <= target.connection_count() <= 16
    wait_until(lambda: "that memory allows" in target.log(), "the refusal is logged")
    assert controller.io_queues[0].read(0, 1) == bytes(512)


if not SANITIZED:  # a sanitizer's shadow of a RAM disk would count against the limit

    @pytest.mark.parametrize("limited", ["own", "ancestor"])
    def test_ram_disks_above_the_cgroups_limit_are_refused(make_cgroup, own_target, limited):
        ancestor = make_cgroup("memory")
        cgroups = {"ancestor": ancestor, "own": make_cgroup("memory", ancestor)}
        cgroups[limited].limit_memory(256 * MIB)
        target = own_target(reactors=1, prepare=cgroups["own"].enter)

        def refusal(size):
            error = target.rpc_error("bdev_malloc_create", num_blocks=size // 512, block_size=512)
            assert error.data["reason"] == "no_room"
            return error.message

        assert "the cgroup's memory limit is 256 MiB, RAM disks have 0," in refusal(300 * MIB)
        assert "serving hosts needs 48" in refusal(230 * MIB)
        first = target.malloc(80 * MIB)
        assert "RAM disks have 82," in refusal(140 * MIB)
        target.rpc("bdev_malloc_delete", name=first)
        assert target.export(target.malloc(140 * MIB)).connect().io_queue().read(0, 1) == bytes(512)

    def test_a_ram_disk_must_fit_beside_the_cgroups_other_processes(make_cgroup, own_target):
        cgroup = make_cgroup("memory")
        cgroup.limit_memory(320 * MIB)
        first, second = (own_target(reactors=1, prepare=cgroup.enter) for _ in range(2))
        first.malloc(128 * MIB)
        error = second.rpc_error("bdev_malloc_create", num_blocks=200 * MIB // 512, block_size=512)
        assert "more is in use" in error.message
