"""A target inside another program: its threads, its event loop, its DPDK, its signals and its memory."""

import errno
import os
import select
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness import nvme
from harness.host import Controller
from harness.install import compile_program, output_of
from harness.target import Subsystem, Target
from harness.util import KIB, MIB, PATIENCE, free_port, require, wait_until

PROGRAMS = Path(__file__).parent / "programs"
EXPORTED = "nqn.2016-06.io.spdk:cnode1"
# Who takes the turns of the two reactors: the main thread, a second one, or (None) the library.
LAYOUTS = {
    "library": (None, None),
    "main": ("adopt", "adopt"),
    "mixed": (None, "adopt"),
    "two_threads": ("adopt", "adopt_aside"),
}
# With these the C library keeps nothing back for threads that have ended.
EXACT_HEAP = "glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0:glibc.pthread.stack_cache_size=0"
STANDARD_SIGNALS = (1 << 31) - 1  # the C library takes the next two for its threads


class Embedder(Target):
    """programs/life.c. Its standard output holds only answers, and its log is its standard error."""

    def __init__(self, *argv, **environment):
        super().__init__()
        with open(self.directory / "log", "wb") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.process = subprocess.Popen(argv, text=True, env=os.environ | environment, **pipes)

    def ask(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], 3 * PATIENCE)[0], f"no answer to {words}"
        result, _, message = self.process.stdout.readline().partition(" ")
        assert result, f"the program ended with {self.process.wait()}:\n{self.log()}"
        return int(result), message.strip()

    def do(self, *words):
        result, message = self.ask(*words)
        assert result >= 0, f"{words}: {message}"
        return result

    def refuses(self, code, *words):
        result, message = self.ask(*words)
        assert result == -code, message
        return message

    def create_words(self):
        cpus = sorted(os.sched_getaffinity(0))
        return "create", f"0@{cpus[0]},1@{cpus[-1]}", self.socket_path

    def begin(self, layout, sockets="uring"):
        assert self.do(*self.create_words()) == 2
        self.do("serve_rpc")
        for index, how in enumerate(LAYOUTS[layout]):
            if how:
                self.do(how, index)
        self.rpc("sock_set_default_impl", impl_name=sockets)
        self.do("start")

    def export_file(self, path):
        address = ("127.0.0.1", free_port())
        self.do("export", path, "{}:{}".format(*address))
        return Subsystem(self, EXPORTED, address)

    def end(self, with_hosts=False):
        """The target gives hosts that stay connected a second to leave."""
        if not with_hosts:
            self.close_hosts()
        self.do("destroy")
        self.close_hosts()
        wait_until(lambda: not self.do("loops"), "the event loop has seen its reactors end")

    def leave(self):
        assert self.process.communicate(timeout=3 * PATIENCE)[0] == ""
        assert self.wait_exit() == 0 and not self.log(), self.log()

    def threads(self):
        """The fields of each thread's status, by thread ID."""
        found = {}
        for task in self.proc("task").iterdir():
            try:
                lines = (task / "status").read_text().splitlines()
            except (FileNotFoundError, ProcessLookupError):
                continue
            found[int(task.name)] = dict(line.split(":\t", 1) for line in lines if ":\t" in line)
        return found

    def thread_names(self):
        return sorted(status["Name"] for status in self.threads().values())

    def main_thread(self):
        """What the library must leave as it is."""
        status = self.threads()[self.process.pid]
        signals = [int(status[name], 16) & STANDARD_SIGNALS for name in ("SigBlk", "SigIgn", "SigCgt")]
        return signals, status["Name"], status["Cpus_allowed"]

    def mappings(self, permissions):
        """Those whose permissions begin so, without the heap."""
        rows = [line.split() for line in self.proc("maps").read_text().splitlines()]
        spans = [row[0].split("-") for row in rows if row[1].startswith(permissions) and row[-1] != "[heap]"]
        return [range(int(start, 16), int(end, 16)) for start, end in spans]

    def mapped(self, permissions):
        return sum(map(len, self.mappings(permissions)))


@pytest.fixture(scope="module")
def life(installed, tmp_path_factory):
    return compile_program(installed, PROGRAMS / "life.c", tmp_path_factory.mktemp("life") / "life")


@pytest.fixture
def embed():
    with ExitStack() as stack:

        def start(*argv, **environment):
            program = Embedder(*argv, **environment)
            stack.enter_context(program.process)
            stack.callback(program.kill)
            return program

        yield start


@pytest.fixture
def program(embed, life):
    return embed(life)


def verify_io(controller, rng):
    """Small and large transfers, on enough queues to reach both reactors."""
    queues = [controller.io_queue() for _ in range(2)]
    for size in (512, 4 * KIB, 128 * KIB):
        for writer, reader in (queues, queues[::-1]):
            data = rng.randbytes(size)
            writer.write(8, data)
            assert reader.read(8, size // 512) == data
    return data


@pytest.mark.parametrize("sockets", ["uring", "posix"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_whoever_takes_the_turns_it_serves_and_disturbs_nothing(program, layout, sockets, disk_file, rng):
    program.do("loops")
    before = program.main_thread()
    assert not before[0][1] >> (signal.SIGPIPE - 1) & 1
    program.begin(layout, sockets)
    subsystem = program.export_file(disk_file)
    data = verify_io(subsystem.connect(), rng)
    # Only a timer ends this disk's commands.
    slow = program.export(program.delay(program.malloc(), read_us=3000, write_us=3000))
    verify_io(slow.connect(), rng)
    for _ in range(5):
        io = subsystem.connect().io_queue()
        io.submit_all([nvme.read(0, 256)] * 64)
        io.reset()

    threads = program.threads()
    tids = [row["tid"] for row in program.rpc("framework_get_reactors")["reactors"]]
    for index, how in enumerate(LAYOUTS[layout]):
        assert (tids[index] == program.process.pid) == (how == "adopt")
        assert threads[tids[index]]["Name"] == ("life" if how else f"reactor_{index}")
        assert (f"reactor_{index}" in program.thread_names()) == (not how)
    blockable = STANDARD_SIGNALS & ~(1 << signal.SIGKILL - 1 | 1 << signal.SIGSTOP - 1)
    for status in threads.values():
        assert status["Name"] == "life" or int(status["SigBlk"], 16) & blockable == blockable
    assert program.main_thread() == before
    program.end(with_hosts=(layout, sockets) in (("main", "uring"), ("two_threads", "posix")))
    assert program.main_thread() == before
    assert disk_file.read_bytes()[4 * KIB :].startswith(data)
    program.leave()


@pytest.mark.parametrize("sockets", ["uring", "posix"])
def test_an_idle_reactor_leaves_the_event_loop_asleep(program, sockets, disk_file, rng):
    def is_asleep():
        turns = program.do("turns")
        time.sleep(0.2)
        return program.do("turns") - turns < 50

    program.begin("main", sockets)
    subsystem = program.export_file(disk_file)
    for _ in range(2):
        verify_io(subsystem.connect(), rng)
        wait_until(is_asleep, "the loop sleeps beside idle hosts")
        program.close_hosts()
    wait_until(is_asleep, "the loop sleeps without hosts")


def test_the_health_check_finds_a_reactor_that_its_thread_neglects(program):
    program.begin("two_threads")
    program.do("health", 20_000)
    program.do("stall_side")
    wait_until(lambda: "core 1 has taken no turn for 50 ms" in program.ask("health", 50)[1], "it is found")
    program.refuses(errno.ETIMEDOUT, "health", 50)
    program.do("resume_side")
    program.do("health", 20_000)
    program.end()
    program.leave()


def test_misuse_is_refused_and_harms_nothing(program, disk_file, rng):
    assert "is not available" in program.refuses(errno.EINVAL, "create", "0@1023", program.socket_path)
    program.refuses(errno.ENOENT, *program.create_words()[:2], program.directory / "missing/rpc.sock")
    program.do(*program.create_words())
    assert "has a target already" in program.refuses(errno.EBUSY, *program.create_words())
    assert "the last is 1" in program.refuses(errno.EINVAL, "adopt", 2)
    program.do("adopt_aside", 1)
    assert "adopted already" in program.refuses(errno.EBUSY, "adopt", 1)
    assert "only the thread" in program.refuses(errno.EPERM, "poll_side")
    assert "has not ended" in program.refuses(errno.EBUSY, "free_side")
    program.do("start")
    assert "before the target starts" in program.refuses(errno.EPERM, "adopt", 0)
    program.do("serve_rpc")
    program.refuses(errno.EPERM, "serve_rpc")
    assert "rpc_may_signal" in program.rpc_error("spdk_kill_instance", sig_name="SIGKILL").message
    assert "upgrade_argv" in program.rpc_error("framework_upgrade").message
    verify_io(program.export_file(disk_file).connect(), rng)
    program.end()
    program.leave()


@pytest.mark.parametrize("layout", ["library", "main"])
def test_a_call_from_inside_a_turn_fails_instead_of_hanging(program, layout, disk_file, rng):
    program.do("nest")
    program.begin(layout)
    subsystem = program.export_file(disk_file)
    subsystem.queue().send(b"\xff" * 128)
    assert wait_until(lambda: program.ask("nested_call")[0], "the handler has run") == -errno.EDEADLK
    assert program.ask("nested_poll")[0] == (-errno.EDEADLK if layout == "main" else 0)
    verify_io(subsystem.connect(), rng)
    program.end()
    program.leave()


def test_the_reactors_end_even_if_a_disk_never_answers(program, disk_file, rng):
    program.begin("mixed")
    disk = program.faulty(program.malloc())
    io = program.export(disk).connect().io_queue()
    program.inject(disk, "read")
    io.submit(nvme.read(0, 1))
    io.status(nvme.read(0, 1, nsid=99))  # answered only after the disk has the first
    program.do("hurry")
    assert disk in program.refuses(errno.ETIMEDOUT, "destroy")
    wait_until(lambda: not program.do("loops"), "the adopted reactor has ended")
    wait_until(lambda: not {"reactor_0", "nvl-accept"} & set(program.thread_names()), "the threads are gone")
    program.do(*program.create_words())
    program.do("start")
    program.end()
    program.leave()


def live_once(program, number, disk_file, rng):
    program.begin(list(LAYOUTS)[number // 2 % len(LAYOUTS)], ["uring", "posix"][number % 2])
    verify_io(program.export_file(disk_file).connect(), rng)
    verify_io(program.export(program.malloc()).connect(), rng)
    program.end()


def test_nothing_grows_from_one_target_to_the_next(embed, life, disk_file, rng):
    def holdings():
        return len(program.open_files()), program.thread_names(), program.do("heap"), program.mapped("")

    program = embed(life, GLIBC_TUNABLES=EXACT_HEAP)
    seen, writable = [], []
    for number in range(32):
        live_once(program, number, disk_file, rng)
        wait_until(lambda: len(program.threads()) <= 2, "only the main thread and DPDK's are left")
        seen.append(holdings())
        writable.append(program.mapped("rw"))
    assert seen[-1] == seen[7]  # by then every layout has run with both kinds of socket
    # I/O buffers are kept for the next target, and their number follows the busiest moment.
    assert writable[-1] - writable[7] <= 8 * MIB
    program.leave()


def test_valgrind_finds_no_leak_and_no_bad_access(embed, life, disk_file, rng):
    require(shutil.which("valgrind"), "valgrind is not installed")
    # DPDK's thread never ends, so its stack is "possibly lost".
    flags = ["--quiet", "--leak-check=full", "--show-leak-kinds=definite,indirect"]
    flags += [f"--suppressions={PROGRAMS / 'valgrind.supp'}", "--fair-sched=yes"]
    program = embed("valgrind", *flags, life)
    for number in (1, 7):
        live_once(program, number, disk_file, rng)
    program.leave()


def test_it_lives_beside_a_dpdk_that_the_program_started(embed, installed, tmp_path, disk_file, rng):
    dpdk = shlex.split(output_of("pkg-config", "--cflags", "--libs", "libdpdk"))
    sources = PROGRAMS / "life.c", tmp_path / "life", PROGRAMS / "own_dpdk.c"
    program = embed(compile_program(installed, *sources, "-D_GNU_SOURCE", *dpdk))
    program.do("start_dpdk")
    before = program.ask("describe_dpdk"), program.main_thread()
    for layout in ("library", "mixed"):
        program.begin(layout)
        verify_io(program.export_file(disk_file).connect(), rng)
        assert (program.ask("describe_dpdk"), program.main_thread()) == before
        program.end()
    arena = max(program.mappings("---"), key=len)
    assert arena.stop <= 1 << 39, "many IOMMUs reach no further"

    program.begin("library")
    absent = {"name": "Nvme0", "trtype": "pcie", "traddr": "ffff:ff:1f.7"}
    assert "No such device" in program.rpc_error("bdev_nvme_attach_controller", **absent).message
    program.do("claim_physical")
    assert "--iova-mode=va" in program.rpc_error("bdev_nvme_attach_controller", **absent).message
    program.end()
    program.do("end_dpdk")
    program.leave()


def test_the_example_serves_a_file_from_its_event_loop(installed, tmp_path, disk_file, rng):
    source = installed / "share/doc/nvlane/examples/event_loop.c"
    port = free_port()
    argv = [compile_program(installed, source, tmp_path / "event_loop"), disk_file, f"127.0.0.1:{port}"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as example:
        try:
            assert select.select([example.stdout], [], [], PATIENCE)[0]
            assert example.stdout.readline().startswith("serving")
            with Controller(("127.0.0.1", port), EXPORTED) as controller:
                data = verify_io(controller, rng)
            example.terminate()
            assert example.communicate(timeout=PATIENCE)[0] == "" and example.returncode == 0
        finally:
            example.kill()
    assert disk_file.read_bytes()[4 * KIB :].startswith(data)


def test_a_program_that_has_opted_in_is_upgraded(installed, tmp_path):
    binary = compile_program(installed, PROGRAMS / "upgradable.c", tmp_path / "upgradable")
    target = Target(binary=binary, reactors=None)
    target.argv = [str(binary), str(target.socket_path)]
    try:
        target.spawn()
        wait_until(lambda: "has started" in target.log(), "the program serves")
        io = target.export(target.malloc()).connect().io_queue()
        io.write(0, b"e" * 512)
        assert target.upgrade()["path"] == str(binary)
        assert io.read(0, 1) == b"e" * 512
        wait_until(lambda: "before the exec\nhas taken over" in target.log(), "both programs have spoken")
    finally:
        target.kill()
