"""A file disk that sleeps in the kernel holds up nothing else, and costs few resources while it is idle."""

import errno
import os
import re
import resource
import struct
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from harness import kernel, nvme, trap
from harness.storage import frozen, sparse_file
from harness.target import Target
from harness.util import KIB, MIB, wait_until
from harness.workload import Model

BLOCK = b"s" * 4 * KIB
RWF_NOWAIT = 8
IO_SETUP = 206


@pytest.fixture(params=["aio", "uring"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def calls():
    calls = trap.Trap(trap.IO_SUBMIT, trap.FDATASYNC, trap.PWRITE)
    yield calls
    calls.close()


@pytest.fixture(scope="module")
def reusable_targets(calls):
    """One reactor, so that a call which blocked it would stop everything."""
    idle = [Target(reactors=1, prepare=calls.install).start()]
    yield idle
    for target in idle:
        target.stop()


def written_file(path, size=MIB):
    """Its blocks have their places, so the kernel sees no reason to refuse a write with RWF_NOWAIT."""
    with path.open("wb") as file:
        file.write(bytes(size))
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


def serve(target, kind, path, **options):
    return target.export(getattr(target, kind)(path, **options)).connect().io_queue()


@pytest.fixture
def bystander(target, kind, disk_file):
    """Gives a function that checks another host, on a file disk and a RAM disk."""
    controller = target.export(getattr(target, kind)(disk_file), target.malloc()).connect()
    io = controller.io_queue()

    def check():
        for nsid in (1, 2):
            io.write(0, BLOCK, nsid=nsid)
            io.run(nvme.flush(nsid))
            assert io.read(0, 8, nsid=nsid) == BLOCK
        controller.admin.run(nvme.keep_alive())

    return check


def thread_names(target, state="."):
    names = Counter()
    for task in target.proc("task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            names.update(re.findall(rf"\((.*)\) {state}", (task / "stat").read_text()))
    return names


def await_sleeper(target):
    wait_until(lambda: thread_names(target, "D"), "a thread sleeps in the kernel")


def test_a_frozen_file_system_holds_up_only_its_writes(storage, target, kind, bystander):
    mounted = storage.file_system()
    io = serve(target, kind, written_file(mounted / "disk"))
    with frozen(mounted):
        writes = io.submit_all([nvme.write(8 * n, BLOCK) for n in range(100)])
        await_sleeper(target)
        bystander()
        assert io.read(1024, 8) == bytes(len(BLOCK))
        assert all(write.status is None for write in writes)
    for write in writes:
        io.finish(write)
    assert io.read(792, 8) == BLOCK


def test_a_disk_with_no_free_request_holds_up_only_its_own_io(storage, target, kind, bystander):
    # A loop device stands still from its first write to a frozen file system.
    outer = storage.file_system(storage.image(48 * MIB))
    slow = storage.loop(storage.format(sparse_file(outer / "image", 16 * MIB)))
    storage.limit_requests(slow, 4)
    mounted = storage.mount(slow)
    io, other = serve(target, kind, written_file(mounted / "disk")), written_file(mounted / "other")
    in_flight = Path("/sys/block", slow.name, "inflight")
    commands = [nvme.write(16 * n, BLOCK) if n % 2 else nvme.read(16 * n, 8) for n in range(100)]
    assert not any(io.statuses(commands))  # the file system now knows where the blocks are
    with frozen(outer):
        argv = ["dd", "if=/dev/zero", f"of={other}", "bs=4k", "count=1", "oflag=direct", "conv=notrunc"]
        writer = subprocess.Popen([*argv, "status=none"])
        wait_until(lambda: int(in_flight.read_text().split()[1]), "the device has the write")
        requests = io.submit_all(commands)
        await_sleeper(target)
        bystander()
        assert all(request.status is None for request in requests)
    assert writer.wait() == 0
    for request in requests:
        io.finish(request)


def test_a_copy_to_tmpfs_that_waits_holds_up_only_its_own_disk(target, calls, kind, bystander):
    with os.fdopen(os.memfd_create("disk"), "r+b") as file:
        file.truncate(MIB)
        io = serve(target, kind, f"/proc/{os.getpid()}/fd/{file.fileno()}")
        with calls.holding(trap.PWRITE, only=lambda call: call.arguments[3] == 8 * KIB) as next_write:
            write = io.submit(nvme.write(16, BLOCK))
            next_write()
            bystander()
        io.finish(write)


def test_many_stuck_disks_leave_threads_for_another(target, calls, kind, bystander, tmp_path):
    stuck = [serve(target, kind, sparse_file(tmp_path / f"stuck{n}")) for n in range(16)]
    descriptors = {fd for fd, name in target.open_files().items() if name.startswith(f"{tmp_path}/stuck")}
    with calls.holding(trap.FDATASYNC, only=lambda call: call.arguments[0] in descriptors) as next_sync:
        flushes = {io: io.submit_all([nvme.flush()] * 40) for io in stuck}
        for io in stuck:
            next_sync()
            io.read(0, 8)  # so the target has seen all the flushes
        bystander()
        assert thread_names(target)["nvl-disk"] <= 256 + len(stuck) + 8
    for io, requests in flushes.items():
        for request in requests:
            io.finish(request)


def uses_nowait(target, calls, io):
    """For a read and a write."""
    found = {}
    with target.proc("mem").open("rb") as memory:

        def look(call):
            (iocb,) = struct.unpack("Q", os.pread(memory.fileno(), 8, call.arguments[2]))
            flags, opcode = struct.unpack("IH", os.pread(memory.fileno(), 6, iocb + 12))
            found[opcode] = bool(flags & RWF_NOWAIT)
            call.proceed()

        with calls.handling(trap.IO_SUBMIT, look):
            io.write(0, BLOCK)
            assert io.read(0, 8) == BLOCK
    return found[0], found[1]


@pytest.mark.parametrize("options", [{}, {"nowait": False}])
def test_nowait_is_off_unless_it_is_asked_for(storage, target, calls, options):
    io = serve(target, "aio", storage.loop(storage.image()), **options)
    assert uses_nowait(target, calls, io) == (False, False)


@pytest.mark.parametrize("is_file", [False, True])
def test_nowait_is_not_used_for_writes_to_a_device_that_may_rest_on_md(storage, target, calls, is_file):
    path = written_file(storage.file_system() / "disk") if is_file else storage.loop(storage.image())
    assert uses_nowait(target, calls, serve(target, "aio", path, nowait=True)) == (True, False)


def test_with_nowait_what_the_kernel_refuses_is_repeated(target, disk_file):
    model, io = Model(1, 4 * MIB), serve(target, "aio", disk_file, nowait=True)
    for _ in range(4):
        model.run_batch(io)
    model.verify(io)


@pytest.mark.parametrize(
    ("call", "error"), [(IO_SETUP, errno.EPERM), (IO_SETUP, errno.EAGAIN), (trap.IO_SUBMIT, errno.ENOSYS)]
)
def test_file_disks_work_without_aio_and_io_uring(own_target, tmp_path, call, error):
    rules = [(call, None, 0, error), *kernel.NO_IO_URING]
    target = own_target("--wait-for-rpc", prepare=kernel.refusing(rules))
    target.rpc("framework_start_init")
    for kind in ("aio", "uring"):
        model, io = Model(1, 4 * MIB), serve(target, kind, sparse_file(tmp_path / kind))
        for _ in range(3):
            model.run_batch(io)
        model.verify(io)


def aio_ring_bytes(target):
    spans = re.findall(r"^(\w+)-(\w+) .*\[aio\]", target.proc("maps").read_text(), re.MULTILINE)
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def test_a_thousand_disks_take_a_descriptor_each_and_share_the_rest(own_target, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))

    target, count = own_target(prepare=limit), 1000
    subsystem = target.export(target.aio(sparse_file(tmp_path / "first")), max_namespaces=1024)
    io = subsystem.connect().io_queue()
    descriptors, ring_bytes, threads = len(target.open_files()), aio_ring_bytes(target), thread_names(target)
    with target.rpc_connection() as rpc:
        for n in range(2, count + 1):
            path = sparse_file(tmp_path / f"disk{n}", 8 * KIB)
            rpc.call(f"bdev_{('aio', 'uring')[n % 2]}_create", name=path.name, filename=str(path))
            rpc.call("nvmf_subsystem_add_ns", nqn=subsystem.nqn, namespace={"bdev_name": path.name})
    assert set(thread_names(target) - threads) <= {"nvl-control"}  # those that served the RPCs
    for first in range(1, count + 1, 100):
        data = {nsid: nsid.to_bytes(4, "big") * KIB for nsid in range(first, first + 100)}
        assert not any(io.statuses([nvme.write(0, block, nsid=nsid) for nsid, block in data.items()]))
        reads = io.submit_all([nvme.read(0, 8, nsid=nsid) for nsid in data])
        assert [io.wait(read).data for read in reads] == list(data.values())
    # A disk has a thread only while it has a call in the kernel.
    assert (thread_names(target) - threads).total() <= 100 + 8
    assert len(target.open_files()) <= descriptors + count + 2 and aio_ring_bytes(target) == ring_bytes
    assert "uses threads" not in target.log()
    target.kill()  # an orderly exit would sync each file
