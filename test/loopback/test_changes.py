"""Changes of configuration while hosts do I/O."""

import pytest
from harness import nvme
from harness.host import HOST_NQN, CommandFailed
from harness.nvme import Status
from harness.target import listen_address
from harness.util import KIB, MIB, wait_until
from harness.workload import Load, Model

GUEST = "nqn.2025-01.org.example:guest"


@pytest.fixture
def load(subsystem):
    """Verified I/O to the first MiB of the subsystem's first namespace, which no change may disturb."""
    with Load(subsystem.connect().io_queue(), Model(1, MIB, largest=32 * KIB)) as running:
        running.wait_for_progress()
        yield running
        running.wait_for_progress()


def busy_queue(controller, nsid=1):
    """A queue with reads and writes in flight, clear of the blocks that `load` uses."""
    io = controller.io_queue()
    return io, io.submit_all([nvme.write(4096, b"b" * 4 * KIB, nsid), nvme.read(4096, 16, nsid)] * 32)


@pytest.mark.parametrize("kind", ["malloc", "aio"])
def test_a_busy_namespace_is_removed_and_its_disk_deleted(target, subsystem, load, disk_file, kind):
    controller = subsystem.connect()
    for _ in range(10):
        bdev = target.aio(disk_file) if kind == "aio" else target.malloc()
        assert subsystem.add_namespace(bdev) == 2
        io, requests = busy_queue(controller, nsid=2)
        subsystem.rpc("nvmf_subsystem_remove_ns", nsid=2)
        target.rpc(f"bdev_{kind}_delete", name=bdev)
        assert {io.wait(request).status for request in requests} <= {Status.SUCCESS, Status.INVALID_NAMESPACE}
        assert io.status(nvme.read(0, 1, nsid=2)) == Status.INVALID_NAMESPACE


def test_withheld_data_neither_delays_a_removal_nor_lands_on_the_next_disk(target, subsystem, io):
    request = io.submit(nvme.write(0, b"x" * 16 * KIB), withhold=True)
    io.wait_r2t(request)
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    target.rpc("bdev_malloc_delete", name=subsystem.bdevs[0])
    subsystem.add_namespace(target.malloc(), nsid=1)
    io.release(request)
    assert io.wait(request).status == Status.INVALID_NAMESPACE
    assert not any(io.read(0, 32))


def test_removing_a_host_ends_its_connections_only(subsystem, load):
    for host in (HOST_NQN, GUEST):
        subsystem.rpc("nvmf_subsystem_add_host", host=host)
    subsystem.rpc("nvmf_subsystem_allow_any_host", allow_any_host=False)
    guest = subsystem.connect(hostnqn=GUEST)
    io, _ = busy_queue(guest)
    subsystem.rpc("nvmf_subsystem_remove_host", host=GUEST)
    io.wait_closed()
    guest.admin.wait_closed()
    with pytest.raises(CommandFailed) as failure:
        subsystem.connect(hostnqn=GUEST)
    assert failure.value.status == Status.CONNECT_BAD_HOST


def test_removing_a_listener_ends_its_connections_and_frees_the_port(target, subsystem, load):
    address = subsystem.listen()
    for _ in range(5):
        controller = subsystem.connect(address)
        io, _ = busy_queue(controller)
        subsystem.rpc("nvmf_subsystem_remove_listener", listen_address=listen_address(address))
        io.wait_closed()
        controller.admin.wait_closed()
        wait_until(lambda: address[1] not in target.listening_ports(), "the port is closed")
        subsystem.listen(*address)


def test_a_shared_port_stays_open_for_the_other_subsystem(target, subsystem, load):
    other = target.export(target.null(), address=subsystem.address)
    controller = other.connect()
    other.rpc("nvmf_subsystem_remove_listener", listen_address=listen_address(other.address))
    controller.admin.wait_closed()
    assert subsystem.connect().active_namespaces() == [1]


def test_a_busy_subsystem_is_deleted_and_its_disk_exported_again(target, subsystem, load, disk_file):
    bdev = target.aio(disk_file)
    for _ in range(10):
        other = target.export(bdev, nqn="nqn.2025-01.org.example:brief", address=subsystem.address)
        controller = other.connect()
        controller.watch(nvme.NOTICE_NAMESPACES)
        io, _ = busy_queue(controller)
        other.rpc("nvmf_delete_subsystem")
        io.wait_closed()
        controller.admin.wait_closed()


def test_deleting_a_subsystem_closes_the_port_that_only_it_used(target, subsystem):
    assert subsystem.address[1] in target.listening_ports()
    subsystem.rpc("nvmf_delete_subsystem")
    wait_until(lambda: subsystem.address[1] not in target.listening_ports(), "the port is closed")


def test_nothing_waits_for_an_rpc_that_is_waiting(target, subsystem, load):
    with target.rpc_connection() as waiting:
        waiting.send({"id": 7, "method": "bdev_get_bdevs", "params": {"name": "late", "timeout": 60_000}})
        subsystem.connect().admin.run(nvme.keep_alive())
        assert len(subsystem.controllers()) == 2
        load.wait_for_progress()
        target.null(name="late")
        assert [bdev["name"] for bdev in waiting.receive()["result"]] == ["late"]
