"""A multi-queue veth pair, which gives real NAPI IDs. The target's end is in this process's own namespace."""

import os
import subprocess
from pathlib import Path

from .util import require, wait_until

TARGET_ADDRESS = "198.18.1.1"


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
            (self.on_host, "nvl-host", "198.18.1.2"),
        ):
            run(*prefix, "ip", "address", "add", f"{address}/24", "dev", name)
            run(*prefix, "ip", "link", "set", name, "up")
        # A veth uses NAPI only for packets that GRO could merge.
        run("ethtool", "-K", "nvl-target", "gro", "on")
        run(*self.on_host, "ethtool", "-K", "nvl-host", "tso", "off")

    def use_queues(self, count):
        """Spread the host's flows anew, over this many queues."""
        run(*self.on_host, "ethtool", "-L", "nvl-host", "tx", str(count))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        run("ip", "link", "delete", "nvl-target")
        self._holder.communicate()


def busy_polled_packets():
    names, values = (line.split() for line in Path("/proc/self/net/netstat").read_text().splitlines()[:2])
    return int(values[names.index("BusyPollRxPackets")])
