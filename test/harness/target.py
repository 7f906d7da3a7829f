"""The daemon under test."""

import itertools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from . import nvme
from .host import Controller, Queue
from .rpc import RpcConnection, RpcError
from .util import MIB, PATIENCE, REPO, free_port, require, wait_until

BINARY = Path(os.environ.get("NVL_BUILD") or REPO / "build").resolve() / "bin" / "nvmf_tgt"
SOCK_IMPL = os.environ.get("NVL_SOCK_IMPL") or "uring"
# A Target's `startup` for flags such as --state-file, with which it does not choose the sockets itself.
CHOOSE_SOCKETS = [("sock_set_default_impl", {"impl_name": SOCK_IMPL})]
SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|SUMMARY|FATAL): \w+Sanitizer|: runtime error: ")

# With one of these, the test itself decides how the daemon gets past start-up.
OWN_START_UP = {"--wait-for-rpc", "-c", "--config", "--json", "--export", "--no-rpc-server", "--rpcs-allowed"}
OWN_START_UP |= {"--state-file"}


def listen_address(address):
    """(host, port) in the shape that the RPCs take and give."""
    host, port = address
    return {
        "trtype": "TCP",
        "adrfam": "IPv6" if ":" in host else "IPv4",
        "traddr": host,
        "trsvcid": str(port),
    }


def sock_options(**options):
    """A Target's `startup` that sets options of the implementation under test."""
    return [("sock_impl_set_options", {"impl_name": SOCK_IMPL, **options})]


def nvlane_client():
    return [sys.executable, "-S", str(REPO / "scripts" / "rpc.py")]  # -S: the standard library only


def spdk_client():
    path = os.environ.get("NVL_SPDK_RPC")
    require(path and os.access(path, os.X_OK), "NVL_SPDK_RPC must name spdk-rpc (pip install spdk)")
    return [path]


@dataclass
class Subsystem:
    """An NQN at an address of a target, and the way to do things with it."""

    target: "Target"
    nqn: str
    address: tuple
    bdevs: tuple = ()

    def rpc(self, method, /, **params):
        return self.target.rpc(method, nqn=self.nqn, **params)

    def add_namespace(self, bdev, **options):
        return self.rpc("nvmf_subsystem_add_ns", namespace={"bdev_name": bdev, **options})

    def listen(self, host="127.0.0.1", port=None, **params):
        address = (host, port or free_port())
        self.rpc("nvmf_subsystem_add_listener", listen_address=listen_address(address), **params)
        return address

    def describe(self):
        (description,) = self.rpc("nvmf_get_subsystems")
        return description

    def controllers(self):
        return self.rpc("nvmf_subsystem_get_controllers")

    def qpairs(self):
        return self.rpc("nvmf_subsystem_get_qpairs")

    def connect(self, address=None, **options):
        return self.target.keep(Controller(address or self.address, self.nqn, **options))

    def discovery(self, address=None, **options):
        return self.target.keep(Controller(address or self.address, nvme.DISCOVERY_NQN, **options))

    def queue(self, **options):
        """A queue on which no Connect has been sent."""
        return self.target.keep(Queue(self.address, **options))


class Target:
    """One nvmf_tgt process with its own directory, log and RPC socket.

    reactors:   how many to ask for with --lcores; None leaves the cores to `flags`
    startup:    (method, params) pairs to call before framework_start_init
    transport:  parameters for the TCP transport, which the first export() creates
    rpc_socket: a path in place of the private one; False passes no -r
    user:       the uid to run as
    binary:     a program in place of nvmf_tgt
    prepare:    a function to call in the new process before it starts the daemon
    """

    def __init__(
        self,
        *flags,
        reactors=2,
        startup=(),
        transport=None,
        rpc_socket=None,
        user=None,
        prepare=None,
        binary=BINARY,
    ):
        # Not under $TMPDIR: the path of a Unix socket must fit in 108 bytes.
        self.directory = Path(tempfile.mkdtemp(prefix="nvl", dir="/tmp"))
        self.socket_path = Path(rpc_socket or self.directory / "rpc.sock")
        self.process, self._binary = None, binary
        self._flags = [str(flag) for flag in flags]
        self._transport, self._user, self._prepare = transport or {}, user, prepare
        self._serves_rpc = rpc_socket is not False and "--no-rpc-server" not in flags
        self._startup = list(startup)
        self._numbers = itertools.count(1)
        self._hosts = []
        self._final_log = None

        implementation = os.environ.get("NVL_SOCK_IMPL")
        if implementation and not OWN_START_UP & set(self._flags):
            self._startup.insert(0, ("sock_set_default_impl", {"impl_name": implementation}))
        self.argv = [str(binary), *shlex.split(os.environ.get("NVL_TGT_ARGS", ""))]
        if rpc_socket is not False:
            self.argv += ["-r", str(self.socket_path)]
        if reactors:
            cpus = itertools.cycle(sorted(os.sched_getaffinity(0)))
            self.argv += ["--lcores", ",".join(f"{core}@{next(cpus)}" for core in range(reactors))]
        if self._startup:
            self.argv.append("--wait-for-rpc")
        self.argv += self._flags

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    # Life cycle

    def spawn(self):
        """Start the process and wait for nothing."""
        with open(self.directory / "log", "wb") as log, open(self._binary, "rb") as binary:
            identity = {"preexec_fn": self._prepare}
            if self._user is not None:
                os.chown(self.directory, self._user, self._user)
                # By descriptor, because that user may not be allowed into the build directory.
                identity |= {"executable": f"/proc/self/fd/{binary.fileno()}", "pass_fds": [binary.fileno()]}
                identity |= {"user": self._user, "group": self._user, "extra_groups": []}
            self.process = subprocess.Popen(
                self.argv, cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **identity
            )
        return self

    def start(self):
        """Start the process and wait until it serves."""
        try:
            self.spawn()
            wait_until(self._is_up, "the daemon is up")
            for method, params in self._startup:
                self.rpc(method, **params)
            if self._startup:
                self.rpc("framework_start_init")
            if self._serves_rpc and not {"--wait-for-rpc", "--rpcs-allowed"} & set(self._flags):
                self.rpc("framework_wait_init")
        except BaseException:
            self.kill()
            print(self.log())
            raise
        return self

    def _is_up(self):
        assert self.is_running(), f"the daemon exited with {self.process.returncode}:\n{self.log()}"
        if not self._serves_rpc:
            return bool(self.listening_ports())
        try:
            with self.rpc_connection():
                return True
        except (FileNotFoundError, ConnectionRefusedError):
            return False

    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def wait_exit(self):
        """Wait for the process to end, check its log, clean up and return its exit status."""
        try:
            status = self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the daemon did not exit:\n{self.log()}") from None
        finally:
            self.kill()
        self.check_log()
        return status

    def stop(self, how=signal.SIGTERM):
        """Ask for an orderly exit, with any hosts still connected, and insist on getting one."""
        if self._final_log is None:
            self.process.send_signal(how)
            status = self.wait_exit()
            assert status == 0, f"the daemon exited with {status}:\n{self.log()}"

    def kill(self):
        """End the process at once, if it still runs, and clean up."""
        if self.process:
            self._await_log_writer()
            self.process.kill()
            self.process.wait()
        self.close_hosts()
        if self._final_log is None:
            self._final_log = self.log()
            shutil.rmtree(self.directory)

    def refusal(self):
        """Run a daemon that must refuse to start, and return what it said."""
        status = self.spawn().wait_exit()
        assert status > 0, f"expected an error exit, got {status}:\n{self.log()}"
        return self.log()

    def _await_log_writer(self):
        """A thread writes the log. It is woken when a line is made, so all are in the file once it sleeps."""

        def is_busy(task):
            return re.search(r"\(nvl-log\) [RD]", (task / "stat").read_text())

        with suppress(FileNotFoundError, ProcessLookupError, AssertionError):
            # It is among the oldest threads.
            for task in itertools.islice(self.proc("task").iterdir(), 4) if self.is_running() else ():
                wait_until(lambda task=task: not is_busy(task), "the log is written", interval=0.001)

    def log(self):
        if self._final_log is not None:
            return self._final_log
        self._await_log_writer()
        return (self.directory / "log").read_text(errors="replace")

    def check_log(self):
        assert not SANITIZER_REPORT.search(self.log()), self.log()

    # Control

    def rpc_connection(self):
        return RpcConnection(self.socket_path)

    def rpc(self, method, /, **params):
        with self.rpc_connection() as connection:
            return connection.call(method, **params)

    def rpc_error(self, method, /, **params):
        """The error of a call that must fail."""
        try:
            result = self.rpc(method, **params)
        except RpcError as error:
            return error
        raise AssertionError(f"{method} accepted {params} and gave {result}")

    def cli(self, client, line, stdin="", status=0):
        """Run a command-line client against this target, and check its exit status."""
        argv = [*client, "-s", str(self.socket_path), *shlex.split(line)]
        done = subprocess.run(
            argv, input=stdin, capture_output=True, text=True, timeout=PATIENCE, check=False
        )
        assert done.returncode == status, f"{line}: exit status {done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def upgrade(self, closes=0, **params):
        """Have the daemon replace its program, with this many connections closed, and return the result."""
        result = self.rpc("framework_upgrade", **params)
        assert result["closed_count"] == closes, result
        return result

    def configuration(self):
        """What save_config would write."""
        names = [entry["subsystem"] for entry in self.rpc("framework_get_subsystems")]
        return {
            "subsystems": [
                {"subsystem": name, "config": self.rpc("framework_get_config", name=name)} for name in names
            ]
        }

    def waiting(self):
        """The reason of each object that waits or drains, by its type and name."""
        return {f"{row['type']} {row['name']}": row["reason"] for row in self.rpc("framework_get_waiting")}

    # Disks and subsystems

    def _bdev(self, kind, **params):
        return self.rpc(f"bdev_{kind}_create", **{"name": f"{kind}{next(self._numbers)}"} | params)

    def malloc(self, size=4 * MIB, block_size=512, **params):
        return self._bdev("malloc", num_blocks=size // block_size, block_size=block_size, **params)

    def null(self, size=4 * MIB, block_size=512, **params):
        return self._bdev("null", num_blocks=size // block_size, block_size=block_size, **params)

    def aio(self, path, block_size=512, **params):
        return self._bdev("aio", filename=str(path), block_size=block_size, **params)

    def uring(self, path, block_size=512, **params):
        return self._bdev("uring", filename=str(path), block_size=block_size, **params)

    def delay(self, lower, read_us=0, write_us=0):
        latencies = {"avg_read_latency": read_us, "p99_read_latency": read_us}
        latencies |= {"avg_write_latency": write_us, "p99_write_latency": write_us}
        return self._bdev("delay", base_bdev_name=lower, **latencies)

    def faulty(self, lower):
        assert self.rpc("bdev_error_create", base_name=lower) is True
        return "EE_" + self.rpc("bdev_get_bdevs", name=lower)[0]["name"]

    def inject(self, bdev, io_type, error_type="pending", **params):
        self.rpc("bdev_error_inject_error", name=bdev, io_type=io_type, error_type=error_type, **params)

    def export(self, *bdevs, address=None, nqn=None, allow_any_host=True, secure_channel=False, **params):
        """A listening subsystem with these bdevs as namespaces 1, 2 and so on."""
        if not self.rpc("nvmf_get_transports"):
            self.rpc("nvmf_create_transport", trtype="tcp", **self._transport)
        nqn = nqn or f"nqn.2025-01.org.example:disk{next(self._numbers)}"
        subsystem = Subsystem(self, nqn, address or ("127.0.0.1", free_port()), bdevs)
        subsystem.rpc("nvmf_create_subsystem", allow_any_host=allow_any_host, **params)
        for bdev in bdevs:
            subsystem.add_namespace(bdev)
        subsystem.listen(*subsystem.address, **{"secure_channel": True} if secure_channel else {})
        return subsystem

    def keep(self, host):
        """Have a connection or controller closed when the target stops or is cleared."""
        self._hosts.append(host)
        return host

    def close_hosts(self):
        while self._hosts:
            self._hosts.pop().close()

    @contextmanager
    def own_hosts(self):
        """Close the hosts that come within the block at its end, and no others."""
        earlier, self._hosts = self._hosts, []
        try:
            yield
        finally:
            self.close_hosts()
            self._hosts = earlier

    def clear(self, keep=None):
        """Drop all hosts, subsystems, and bdevs but those of the kind `keep`, for another test."""
        self.close_hosts()
        for subsystem in self.rpc("nvmf_get_subsystems"):
            if subsystem["subtype"] == "NVMe":
                self.rpc("nvmf_delete_subsystem", nqn=subsystem["nqn"])
        for bdev in reversed(self.rpc("bdev_get_bdevs")):  # stacked disks first
            if bdev["kind"] != keep:
                self.rpc(f"bdev_{bdev['product_name'].split()[0].lower()}_delete", name=bdev["name"])
        wait_until(lambda: self.connection_count() == 0, "the target has freed every connection")

    # Observation

    def connection_count(self):
        kinds = ("current_admin_qpairs", "current_io_qpairs", "current_unassociated_qpairs")
        return sum(group[kind] for group in self.rpc("nvmf_get_stats")["poll_groups"] for kind in kinds)

    def proc(self, name):
        return Path(f"/proc/{self.process.pid}") / name

    def children(self):
        found = []
        for task in self.proc("task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                found += (task / "children").read_text().split()
        return found

    def threads(self):
        """The CPUs of a thread of each name."""
        found = {}
        for task in self.proc("task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                found[(task / "comm").read_text().strip()] = os.sched_getaffinity(int(task.name))
        return found

    def open_files(self):
        """Descriptor numbers and what they refer to."""
        found = {}
        for entry in self.proc("fd").iterdir():
            try:
                found[int(entry.name)] = os.readlink(entry)
            except FileNotFoundError:
                continue
        return found

    def _own_sockets(self, table, inode_column):
        path = self.proc("net") / table
        rows = [line.split() for line in path.read_text().splitlines()[1:]] if path.exists() else []
        owned = set(self.open_files().values())
        return [row for row in rows if f"socket:[{row[inode_column]}]" in owned]

    def listening_ports(self):
        rows = self._own_sockets("tcp", 9) + self._own_sockets("tcp6", 9)
        return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"}

    def descriptors_by_ports(self):
        """Those of its established IPv4 connections, by its own port and the peer's."""
        rows = [row for row in self._own_sockets("tcp", 9) if row[3] == "01"]
        ports = {f"socket:[{row[9]}]": (int(row[1][-4:], 16), int(row[2][-4:], 16)) for row in rows}
        return {ports[name]: fd for fd, name in self.open_files().items() if name in ports}

    def listening_paths(self):
        return {row[-1] for row in self._own_sockets("unix", 6) if int(row[3], 16) & 0x10000}

    def descriptor_for(self, connection):
        """The daemon's descriptor for its end of an IPv4 connection."""
        return self.descriptor_for_port(connection.sock.getsockname()[1])

    def descriptor_for_port(self, peer_port):
        port = f":{peer_port:04X}"
        (inode,) = (row[9] for row in self._own_sockets("tcp", 9) if row[2].endswith(port))
        return next(fd for fd, name in self.open_files().items() if name == f"socket:[{inode}]")

    def cpu_seconds(self):
        """The process's CPU clock, which unlike /proc does not count in ticks of 10 ms."""
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def idle_cpu_seconds(self):
        """The least that it uses in a fifth of a second, of three. Load on the machine can only lower that."""
        samples = []
        for _ in range(3):
            before = self.cpu_seconds()
            time.sleep(0.2)
            samples.append(self.cpu_seconds() - before)
        return min(samples)

    def idle_wakeups_per_second(self):
        """Of all reactors together."""

        def count():
            texts = [(task / "status").read_text() for task in reactors]
            return sum(int(text.split("\nvoluntary_ctxt_switches:")[1].split()[0]) for text in texts)

        reactors = [self.proc("task") / str(tid) for tid in self.reactor_threads()]
        began, before = time.monotonic(), count()
        time.sleep(0.5)
        return (count() - before) / (time.monotonic() - began)

    def reactor_states(self):
        """A letter for each, as ps shows it."""
        stats = (self.proc(f"task/{task}/stat").read_text() for task in self.reactor_threads())
        return "".join(stat.rpartition(") ")[2][0] for stat in stats)

    def reactor_threads(self):
        for task in self.proc("task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                if (task / "comm").read_text().startswith("reactor_"):
                    yield task.name

    def resident_bytes(self):
        return int(self.proc("statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
