"""The daemon starts and serves under the limits that containers and service managers set."""

import errno
import os
import resource
from functools import partial

import pytest
from harness import nvme
from harness.kernel import refusing
from harness.target import Target
from harness.util import KIB, MIB, SANITIZED, wait_until

# On x86-64. Docker's default profile refuses these, and systemd's @system-service some of them.
IO_URING, NUMA, OTHERS = (425, 426, 427), (237, 238, 239, 256, 279), (248, 249, 250, 298, 310, 311, 323)
# A profile that is older than a call refuses it too: clone3, close_range, openat2, faccessat2, epoll_pwait2.
NEWER = (435, 436, 437, 439, 441)
GETTING_MEMORY = (149, 151, 319, 324, 325)  # mlock, mlockall, memfd_create, membarrier, mlock2


def check_service(target, disk_file, rng):
    disk_file.chmod(0o666)
    io = target.export(target.malloc(), target.aio(disk_file)).connect().io_queue()
    for nsid in (1, 2):
        for size in (4 * KIB, 128 * KIB):
            data = rng.randbytes(size)
            io.write(0, data, nsid=nsid)
            io.run(nvme.flush(nsid))
            assert io.read(0, size // 512, nsid=nsid) == data
    return io


def outcome_of_start(target):
    if not target.is_running():
        return "exited"
    return "serves" if "nvl-rpc" in target.threads() else None


def with_limit(kind, value):
    return lambda: resource.setrlimit(kind, (value, value))


if not SANITIZED:  # a sanitizer reserves terabytes of address space, and starts threads of its own

    @pytest.mark.parametrize("limit", [256 * MIB, 4096 * MIB])
    def test_a_limit_on_address_space(own_target, disk_file, rng, limit):
        target = own_target(prepare=with_limit(resource.RLIMIT_AS, limit))
        check_service(target, disk_file, rng)
        error = target.rpc_error("bdev_malloc_create", num_blocks=limit // 512 * 3 // 4, block_size=512)
        assert "ulimit -v" in error.message

    def test_too_few_threads_to_start_are_named(make_cgroup):
        cgroup = make_cgroup("pids")
        for limit in range(1, 16):
            cgroup.write("pids.max", limit)
            target = Target("--wait-for-rpc", prepare=cgroup.enter).spawn()
            try:
                if wait_until(partial(outcome_of_start, target), "it serves or has exited") == "serves":
                    target.rpc("framework_start_init")
                    assert target.export(target.malloc()).connect().io_queue().read(0, 1) == bytes(512)
                    return
                assert target.process.returncode == 1 and "thread" in target.log(), target.log()
            finally:
                target.kill()
        raise AssertionError("15 threads are not enough")


def test_no_further_thread_can_be_started(make_cgroup, own_target, disk_file, rng):
    cgroup = make_cgroup("pids")
    target = own_target(prepare=cgroup.enter)
    disk_file.chmod(0o666)
    io = target.export(target.aio(disk_file)).connect().io_queue()
    cgroup.write("pids.max", 0)
    data = rng.randbytes(4 * KIB)
    for request in io.submit_all([nvme.write(0, data), nvme.flush(1)] * 8):
        io.finish(request)
    assert target.export(target.malloc()).connect().io_queue().read(0, 1) == bytes(512)
    assert disk_file.read_bytes().startswith(data)
    cgroup.write("pids.max", "max")  # LeakSanitizer starts a task at the exit


@pytest.mark.parametrize("error", [errno.EPERM, errno.ENOSYS])
def test_a_filter_of_system_calls(own_target, disk_file, rng, error):
    # glibc falls back from clone3 only after ENOSYS, which is what the profiles give for it.
    rules = [(number, None, 0, errno.ENOSYS) for number in NEWER]
    rules += [(number, None, 0, error) for number in IO_URING + NUMA + OTHERS + GETTING_MEMORY]
    check_service(own_target(prepare=refusing(rules)), disk_file, rng)


def test_no_locked_memory_and_few_descriptors(own_target, rng):
    def prepare():
        with_limit(resource.RLIMIT_MEMLOCK, 0)()
        with_limit(resource.RLIMIT_NOFILE, 64)()

    target = own_target(prepare=prepare, user=65534 if os.geteuid() == 0 else None)
    disk_file = target.directory / "disk"
    disk_file.write_bytes(bytes(MIB))
    check_service(target, disk_file, rng)


def test_a_cpuset_that_shrinks_under_the_daemon(make_cgroup, own_target, disk_file, rng):
    cpus = sorted(os.sched_getaffinity(0))
    cgroup = make_cgroup("cpuset")
    cgroup.write("cpuset.mems", (cgroup.folder.parent / "cpuset.mems").read_text())
    cgroup.write("cpuset.cpus", ",".join(map(str, cpus)))
    target = own_target(reactors=1, prepare=cgroup.enter)
    cgroup.write("cpuset.cpus", cpus[0])  # which has the reactor, so other threads have kept off it
    check_service(target, disk_file, rng)
    io = target.export(target.malloc()).connect().io_queue()
    io.write(0, b"k" * 512)
    cgroup.write("cpuset.cpus", cpus[-1])  # which its flags do not allow for a start
    target.upgrade()
    assert io.read(0, 1) == b"k" * 512
    assert own_target(reactors=None, prepare=cgroup.enter).threads()[f"reactor_{cpus[-1]}"] == {cpus[-1]}


def test_closed_standard_descriptors_are_never_reused(own_target, disk_file, rng):
    target = own_target(prepare=lambda: os.closerange(0, 3))
    check_service(target, disk_file, rng)
    assert [target.open_files()[number] for number in range(3)] == ["/dev/null"] * 3
