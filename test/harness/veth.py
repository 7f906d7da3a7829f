"""A multi-queue veth pair, which gives real NAPI IDs. The target's end is in this process's own namespace."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from . import kernel
from .util import require, wait_until

TARGET_ADDRESS = "198.18.1.1"
HOST_ADDRESS = "198.18.1.2"
CLONE_NEWNET = 0x40000000


def run(*argv):
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)


class Veth:
    """`on_host` is the prefix that runs a command in the host's namespace."""

    def __init__(self, queues=4):
        require(os.environ.get("NVL_PRIVATE_NETWORK"), "test/run.sh network makes the namespace for this")
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        namespace = Path(f"/proc/{self._holder.pid}/ns/net")
        wait_until(
            lambda: namespace.readlink() != Path("/proc/self/ns/net").readlink(), "the namespace exists"
        )
        self.on_host = ["nsenter", f"--net={namespace}"]
        counts = ["numtxqueues", str(queues), "numrxqueues", str(queues)]
        run("ip", "link", "set", "lo", "up")
        run(
            "ip",
            "link",
            "add",
            "nvl-target",
            *counts,
            "type",
            "veth",
            "peer",
            "nvl-host",
            *counts,
            "netns",
            str(self._holder.pid),
        )
        for prefix, name, address in (
            ([], "nvl-target", TARGET_ADDRESS),
            (self.on_host, "nvl-host", HOST_ADDRESS),
        ):
            run(*prefix, "ip", "address", "add", f"{address}/24", "dev", name)
            run(*prefix, "ip", "link", "set", name, "up")
        # A veth uses NAPI only for packets that GRO could merge.
        run("ethtool", "-K", "nvl-target", "gro", "on")
        run(*self.on_host, "ethtool", "-K", "nvl-host", "tso", "off")

    def use_queues(self, count):
        """Spread the host's flows anew, over this many queues."""
        run(*self.on_host, "ethtool", "-L", "nvl-host", "tx", str(count))

    def enter_host(self):
        """Pass it as a Target's `prepare`, to run that target in the host's namespace."""
        with Path(f"/proc/{self._holder.pid}/ns/net").open() as namespace:
            assert kernel.libc.setns(namespace.fileno(), CLONE_NEWNET) == 0

    def impair(self):
        """Delays each direction's packets in a queue, and loses one in 64 of them."""
        for side, link in ([], "nvl-target"), (self.on_host, "nvl-host"):
            run(
                *side,
                "tc",
                "qdisc",
                "add",
                "dev",
                link,
                "root",
                "tbf",
                "rate",
                "400mbit",
                "burst",
                "16k",
                "limit",
                "4m",
            )
            run(*side, "tc", "qdisc", "add", "dev", link, "ingress")
            # Not every kernel has netem. This picks packets by their IP ID, and diverts them to nowhere.
            lose = "parent ffff: protocol ip u32 match u8 7 0x3f at 5 action mirred egress redirect dev lo"
            run(*side, "tc", "filter", "add", "dev", link, *lose.split())

    def limit_target(self, rate):
        """Changes the rate at which the target's packets leave the queue that `impair` has made."""
        run(*f"tc qdisc change dev nvl-target root tbf rate {rate} burst 16k limit 4m".split())

    @contextmanager
    def as_host(self):
        """The sockets that this thread makes meanwhile are in the host's namespace."""
        with Path("/proc/self/ns/net").open() as own:
            self.enter_host()
            try:
                yield
            finally:
                assert kernel.libc.setns(own.fileno(), CLONE_NEWNET) == 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        run("ip", "link", "delete", "nvl-target")
        self._holder.communicate()


def busy_polled_packets():
    names, values = (line.split() for line in Path("/proc/self/net/netstat").read_text().splitlines()[:2])
    return int(values[names.index("BusyPollRxPackets")])
