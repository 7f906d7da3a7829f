"""Verified I/O, connection churn and configuration changes leave memory and descriptors flat.

NVL_SOAK_SECONDS sets the length. Run it with -s to see the figures.
"""

import itertools
import os
import statistics
import time
from contextlib import ExitStack

import pytest
from harness import nvme, pdu
from harness.generator import Generator
from harness.host import HOST_NQN
from harness.target import CHOOSE_SOCKETS, listen_address
from harness.util import KIB, MIB, SANITIZED, free_port, wait_until
from harness.workload import Model

SECONDS = float(os.environ.get("NVL_SOAK_SECONDS") or 15)
FEWEST_ROUNDS = 12
MAX_CONNECTIONS = 48
# Pools and thread stacks keep their highest level, which a rare burst may still raise.
ALLOWED_GROWTH = 4 * MIB
LARGE = b"s" * 64 * KIB


@pytest.fixture
def new_file(tmp_path):
    numbers = itertools.count()

    def create():
        path = tmp_path / f"disk{next(numbers)}.img"
        with path.open("wb") as file:
            file.truncate(8 * MIB)
        return path

    return create


def churn(subsystem, rng):
    """Hosts come, work, and go in every way, also in the middle of commands."""
    for _ in range(4):
        controller = subsystem.connect(kato=60_000, digests=rng.choice((0, pdu.HDGST)))
        controller.watch(nvme.NOTICE_NAMESPACES)
        tidy, withholding, deaf, confused = (controller.io_queue() for _ in range(4))
        data = rng.randbytes(512 * rng.randint(1, 64))
        tidy.write(0, data)
        assert tidy.read(0, len(data) // 512) == data
        write = withholding.submit_all([nvme.write(1024, LARGE)] * 4, withhold=True)[0]
        withholding.send(
            withholding.data_pdus(write, withholding.wait_r2t(write))[0][: rng.randrange(len(LARGE))]
        )
        deaf.submit_all([nvme.read(0, 128)] * 4)
        confused.send(pdu.icreq())
        confused.expect_termination()
        for queue in rng.sample([controller.admin, *controller.io_queues], 5):
            rng.choice((queue.close, queue.reset))()
    with subsystem.discovery() as discovery:
        assert subsystem.nqn in [entry.subnqn for entry in discovery.discover()]
    assert subsystem.queue().status(nvme.connect(f"{subsystem.nqn}-absent", HOST_NQN, bytes(16)))
    flood = [subsystem.queue(source=f"127.0.{rng.randrange(256)}.2") for _ in range(MAX_CONNECTIONS)]
    for queue in flood:
        queue.reset()


def reconfigure(target, busy, path, address, turn):
    """Builds and removes a subsystem with a host on it, and changes one that is under load."""
    kind = ("aio", "uring")[turn % 2]
    file = getattr(target, kind)(path)
    delay = target.delay(file, 50, 50)
    ram, null = target.malloc(MIB), target.null()
    brief = target.export(delay, ram, address=address, allow_any_host=False)
    brief.rpc("nvmf_subsystem_add_host", host=HOST_NQN)
    io = brief.connect().io_queue()
    model = Model(turn, MIB, nsid=2, largest=32 * KIB)
    for _ in range(3):
        model.run_batch(io)
    io.submit_all([nvme.write(0, bytes(4 * KIB)), nvme.read(0, 64), nvme.flush()] * 2)
    nsid = busy.add_namespace(null)
    busy.listen(*address)
    assert target.configuration() and busy.qpairs()
    busy.rpc("nvmf_subsystem_remove_listener", listen_address=listen_address(address))
    busy.rpc("nvmf_subsystem_remove_ns", nsid=nsid)
    assert target.rpc_error("bdev_malloc_delete", name=ram)
    brief.rpc("nvmf_delete_subsystem")
    io.wait_closed()
    for method, name in (("delay", delay), (kind, file), ("malloc", ram), ("null", null)):
        target.rpc(f"bdev_{method}_delete", name=name)


def buffers_in_use(target):
    return sum(group["buffers_in_use"] for group in target.rpc("nvmf_get_stats")["poll_groups"])


def test_memory_and_descriptors_stay_flat(start_target, new_file, tmp_path, rng):
    transport = {"max_connections": MAX_CONNECTIONS}
    target = start_target(
        "--state-file", tmp_path / "state.json", startup=CHOOSE_SOCKETS, transport=transport
    )
    ram, aio = target.export(target.malloc(8 * MIB)), target.export(target.aio(new_file()))
    uring, visited = target.export(target.uring(new_file())), target.export(target.malloc())
    spare_file, spare_address = new_file(), ("127.0.0.1", free_port())
    idle_buffers, memory = buffers_in_use(target), []

    with ExitStack() as stack:
        verifying = f"-V -y -c 2 -r 60 -t {SECONDS + 3600}"
        generators = [
            stack.enter_context(Generator(ram, f"{verifying} -q 8")),
            stack.enter_context(Generator(aio, f"{verifying} -q 4 -s 65536 -g")),
        ]
        controller = stack.enter_context(uring.connect())
        io, model = controller.io_queue(), Model(1, 4 * MIB, largest=32 * KIB)
        lasting = 3 * len(generators) + 2
        descriptors, end = len(target.open_files()), time.monotonic() + SECONDS
        while time.monotonic() < end or len(memory) < FEWEST_ROUNDS:
            with target.own_hosts():
                churn(visited, rng)
                reconfigure(target, rng.choice((ram, aio, uring)), spare_file, spare_address, len(memory))
            wait_until(lambda: target.connection_count() == lasting, "the round's hosts are gone")
            wait_until(lambda: len(target.open_files()) <= descriptors, "their descriptors are closed")
            for _ in range(4):
                model.run_batch(io)
            assert all(generator.process.poll() is None for generator in generators)
            memory.append(target.resident_bytes())
        model.verify(io)

    assert all(generator.result["verified"] for generator in generators)
    # Each of the two reactors keeps a receive buffer once it has needed one.
    wait_until(lambda: buffers_in_use(target) <= idle_buffers + 2, "the buffers are back")
    quarters = [
        statistics.median(memory[len(memory) * n // 4 : len(memory) * (n + 1) // 4]) for n in range(4)
    ]
    print(
        f"\n{len(memory)} rounds, {sum(generator.result['verified'] for generator in generators):,} verified reads, "
        f"{descriptors} descriptors, MiB resident by quarter: {', '.join(f'{size / MIB:.1f}' for size in quarters)}"
    )
    # The first quarter fills the pools. A sanitizer holds freed memory back, and finds leaks at the exit.
    assert quarters[3] - quarters[1] <= ALLOWED_GROWTH or SANITIZED
