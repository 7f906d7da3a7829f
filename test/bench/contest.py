"""What compare.py and compare_nic.py share: the contestants, their turns, and the verdict.

A contestant is named for its group and its variant: `ours`, `peer-uring`, `floor-copy`. All run on core 0,
and each is paused except during its own turn, because they spin. The load generator runs on core 1.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import sleep

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import tls
from harness.host import HOST_NQN
from harness.target import BINARY, Target
from harness.util import MIB, REPO, free_port

TOOLS = REPO / "build" / "test" / "bench"
BLOCK_SIZE = 4096
TLS_DISK_SIZE = 256 * MIB  # filling it is slow
PEER_FLAGS = ("-u", "--disable-cpumask-locks")


@dataclass(frozen=True)
class Row:
    """`bars` has the least ratio against each group that takes part, or None for no bar. Above 1 is better."""

    disk: str
    flags: str
    bars: dict
    figure: str = "iops"
    has_tls: bool = False


@dataclass(frozen=True)
class Rig:
    """Where the contestants listen, and how the load generator gets to them."""

    options: argparse.Namespace
    address: str
    disk_size: int
    on_host: list = field(default_factory=list)


def tool(core, name, *arguments):
    return ["taskset", "-c", str(core), str(TOOLS / name), *map(str, arguments)]


@contextmanager
def running(name, *arguments, prefix=()):
    """One of the tools on core 0, from when it is ready."""
    with subprocess.Popen(
        [*prefix, *tool(0, name, *arguments)], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            if process.stdout.readline() != "ready\n":
                sys.exit(f"{name} did not start")
            yield process
        finally:
            process.kill()


class Contestant:
    def __init__(self, rig, process, port, *load_arguments):
        self._rig, self._process = rig, process
        self._argv = [*rig.on_host, *tool(1, "load", "-a", rig.address, "-p", port, *load_arguments)]
        self._argv += ["-w"] if rig.options.smoke else []
        process.send_signal(signal.SIGSTOP)

    @contextmanager
    def turn(self, settling_seconds):
        """It has that long at the end to close its connections."""
        self._process.send_signal(signal.SIGCONT)
        yield
        sleep(settling_seconds)
        self._process.send_signal(signal.SIGSTOP)

    def discard(self):
        """Frees its hugepages for another."""
        self._process.kill()
        self._process.wait()

    def load(self, flags):
        """The load generator's figures, or None if it failed."""
        argv = [*self._argv, "-t", str(self._rig.options.seconds), *flags.split()]
        done = subprocess.run(argv, stdout=subprocess.PIPE, check=False)
        return None if done.returncode else json.loads(done.stdout)


def start_floor(stack, rig, disk, way):
    port = free_port()
    return Contestant(rig, stack.enter_context(running("floor", rig.address, port, disk, way)), port)


def make_disk(stack, target, kind, size):
    if kind != "file":
        return getattr(target, kind)(size, BLOCK_SIZE)
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")), "disk")
    path.touch()
    os.truncate(path, size)
    return target.aio(path, BLOCK_SIZE)


def start_target(stack, rig, disk, has_tls, startup, *flags, binary=BINARY):
    target = Target("-m", "1", *flags, reactors=None, startup=startup, binary=binary).start()
    # SPDK leaves this file behind when it is killed.
    stack.callback(Path(f"/dev/shm/nvmf_trace.pid{target.process.pid}").unlink, missing_ok=True)
    stack.callback(target.kill)
    size = min(rig.disk_size, TLS_DISK_SIZE) if has_tls else rig.disk_size
    bdev, address = make_disk(stack, target, disk, size), (rig.address, free_port())
    if has_tls:
        psk = tls.Psk(os.urandom(32), transform=0)
        nqn = tls.export(target, psk, bdev, address=address).nqn
        credentials = psk.credentials(nqn)
        secrets = ["-I", credentials.identity, "-K", credentials.key.hex()]
    else:
        nqn, secrets = target.export(bdev, address=address).nqn, []
    contestant = Contestant(rig, target.process, address[1], "-n", nqn, "-H", HOST_NQN, *secrets)
    # This warms the buffers, too. Memory that was never written would be read from one page of zeros.
    with contestant.turn(0):
        if not contestant.load("-r0 -s131072 -q8 " + ("-w -t0.02" if disk == "null" else "-F")):
            sys.exit(f"cannot fill the disk of {binary}:\n{target.log()}")
    return contestant


def start_ours(stack, rig, disk, has_tls=False, **sock_options):
    # The other implementations inherit the options of posix.
    sock_options |= dict(rig.options.sock_option)
    startup = [("sock_impl_set_options", {"impl_name": "posix", **sock_options})] if sock_options else []
    return start_target(stack, rig, disk, has_tls, startup)


def start_peer(stack, rig, disk, sockets, **sock_options):
    startup = [] if sockets == "ssl" else [("sock_set_default_impl", {"impl_name": sockets})]
    startup += [("sock_impl_set_options", {"impl_name": sockets, **sock_options})] if sock_options else []
    return start_target(stack, rig, disk, sockets == "ssl", startup, *PEER_FLAGS, binary=rig.options.peer)


def group_of(name):
    return name.partition("-")[0]


def takes_part(name, row, options):
    if group_of(name) not in row.bars or (group_of(name) == "peer" and not options.peer):
        return False
    return not options.against or bool({name, group_of(name)} & set(options.against))


def require_hugepages(names, pages_each):
    needed = pages_each * sum(group_of(name) == "peer" for name in names)
    free = int(Path("/proc/meminfo").read_text().split("HugePages_Free:")[1].split()[0])
    if free < needed:
        sys.exit(f"the peer is measured on hugepages: mount hugetlbfs, and have {needed} free, not {free}")


def race(names, rounds, measure):
    """Short turns in random order, so that the machine's drift hits all alike. Gives each one's results."""
    results = {name: [] for name in names}
    for _ in range(rounds):
        for name in random.sample(list(results), len(results)):
            results[name].append(measure(name))
    return results


def best_of(group, figures, choose=max):
    members = [name for name in figures if group_of(name) == group]
    return choose(members, key=lambda name: statistics.median(figures[name]), default=None)


def judge(row, figures, options):
    """Gives the remarks on a row, and whether it holds. A ratio is the median of those within each round."""
    is_latency = row.figure.endswith("_us")
    remarks, holds = [f"{name} {statistics.median(own):.7g}" for name, own in figures.items()], True
    for group, bar in row.bars.items():
        other = best_of(group, figures, min if is_latency else max)
        if not other or "ours" not in figures:
            continue
        if bar and group == "floor":
            bar = options.floor_bar or bar
        pairs = [pair for pair in zip(figures["ours"], figures[other], strict=True) if all(pair)]
        if not pairs:
            sys.exit(f"no round has a figure for both nvlane and {other}")
        ratio = statistics.median(theirs / ours if is_latency else ours / theirs for ours, theirs in pairs)
        remarks.append(f"x{ratio:.2f} of {other}" + (f" (bar {bar})" if bar else ""))
        holds &= not bar or ratio >= bar
    return remarks, holds


def sock_option(text):
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def make_parser(description, rows, rivals, rounds, seconds):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="all of these, if none is named:\n" + "\n".join(rows))
    add(
        "--peer",
        type=os.path.abspath,
        default=os.environ.get("PEER") or None,
        help="SPDK's nvmf_tgt; or set PEER",
    )
    names = sorted({*rivals, *map(group_of, rivals)})
    add(
        "--against",
        action="append",
        choices=names,
        metavar="NAME",
        help="only these; may be repeated:\n" + "\n".join(names),
    )
    add(
        "--sock-option",
        type=sock_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for nvlane's sock_impl_set_options; may be repeated",
    )
    add("--floor-bar", type=float, help="in place of each row's bar against the floor")
    add(
        "--rounds",
        type=int,
        choices=range(1, 1000),
        default=rounds,
        metavar="N",
        help=f"{rounds} if left out",
    )
    add("--seconds", type=float, default=seconds, help=f"of one turn; {seconds} if left out")
    add("--smoke", action="store_true", help="only show that it runs: one round, small disks and no bars")
    return parser


def prepare(parser, rows):
    """Gives the options. On the way it starts the script anew, in a network namespace of its own."""
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    if not (BINARY.exists() and (TOOLS / "load").exists()):
        parser.error("run make programs tests first")
    if os.geteuid() or not {0, 1} <= os.sched_getaffinity(0):
        parser.error("this needs root, and cores 0 and 1")
    # By our process ID, so that a variable that the caller has set cannot pass for it.
    if os.environ.get("NVL_PRIVATE_NETWORK") != f"of {os.getpid()}":
        environment = os.environ | {"NVL_PRIVATE_NETWORK": f"of {os.getpid()}"}
        os.execvpe("unshare", ["unshare", "--net", sys.executable, *sys.argv], environment)
    # Paused processes must not be left behind.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    options.rows = options.rows or list(rows)
    if options.smoke:
        options.rounds, options.seconds = 1, 0.02
    return options


def disk_size(options, mebibytes):
    return (16 if options.smoke else mebibytes) * MIB


def run_rows(rig, rows, run_row):
    """Prints a line for each row, and gives the exit status."""
    options, missed = rig.options, []
    for name in options.rows:
        with ExitStack() as stack:
            remarks, holds = run_row(stack, rig, rows[name])
        if not holds and not options.smoke:
            missed.append(name)
        print(
            f"{name:18} {rows[name].figure:10}", ", ".join(remarks) + " MISSED" * (name in missed), flush=True
        )
    count = len(options.rows)
    verdict = f"{count} rows ran" if options.smoke else f"{count - len(missed)} of {count} rows hold"
    print(verdict + ("" if options.peer else " (no peer given)"), *missed)
    return 1 if missed else 0
