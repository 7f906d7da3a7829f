"""A real Ceph cluster of one monitor and one OSD, in a temporary folder and a private network namespace."""

import itertools
import os
import signal
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .packages import unpacked
from .util import MIB, free_port, require

SECONDS = 120
OSD_SIZE = 4096 * MIB

CLIENT = """[global]
fsid = {fsid}
mon host = {mon_host}
"""
# The read lease of a placement group (PG) lasts an hour here, in place of 16 s. Tests freeze the OSD, and an
# operation that finds the lease expired makes its PG "laggy". Ceph 16.2 ends that state only when another OSD
# acknowledges a new lease, so with one OSD the PG would never serve I/O again.
DAEMONS = """
keyring = {folder}/$name.keyring
run dir = {folder}
crash dir = {folder}
log file = {folder}/$name.log
mon cluster log file = {folder}/cluster.log
admin socket =
pid file =
mon data = {folder}/mon
osd data = {folder}/osd
public addr = 127.0.0.1
ms bind msgr1 = false
osd class dir = {libraries}/rados-classes
erasure code dir = {libraries}/ceph/erasure-code
plugin dir = {libraries}/ceph
osd pool default size = 1
osd pool default pg autoscale mode = off
osd pool default read lease ratio = 180
osd crush chooseleaf type = 0
bluestore block size = {osd_size}
osd memory target = 1G
mon data avail crit = 0
paxos propose interval = 0.1
"""


def programs():
    """The root of Ceph's unpacked packages, which must suit the installed libraries."""
    argv = ["dpkg-query", "-W", "-f", "${Version}", "librados2"]
    version = subprocess.run(argv, capture_output=True, text=True, check=False).stdout
    require(version, "librados2 is not installed")
    return unpacked(f"ceph-{version}", "ceph-mon", "ceph-osd", "ceph-base", "ceph-common")


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class Ceph:
    """`user` has the caps that the manual gives a gateway, for `pool`. `conf` names only the cluster."""

    pool, user = "vms", "tester"

    def __enter__(self):
        require(os.environ.get("NVL_PRIVATE_NETWORK"), "test/run.sh ceph makes the namespace for this")
        with ExitStack() as self._stack:
            self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="ceph")))
            self.fsid, self.mon_host = str(uuid.uuid4()), f"v2:127.0.0.1:{free_port()}"
            self._numbers = itertools.count(1)
            self._configure(programs())
            self._start_monitor()
            self._start_osd()
            self.ceph("osd", "pool", "create", self.pool, "8")
            self.rbd("pool", "init", self.pool)
            self.keyring = self.add_user(self.user, "profile rbd", f"profile rbd pool={self.pool}")
            self.key = self.keyring.read_text().split("key = ")[1].split()[0]
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _configure(self, root):
        libraries = next(root.glob("usr/lib/*/rados-classes")).parent
        self.conf, own = self.folder / "client.conf", self.folder / "ceph.conf"
        self.conf.write_text(CLIENT.format(fsid=self.fsid, mon_host=self.mon_host))
        own.write_text(
            self.conf.read_text() + DAEMONS.format(folder=self.folder, libraries=libraries, osd_size=OSD_SIZE)
        )
        # In which Ceph's tools are its admin.
        self.environment = {
            "PATH": f"{root}/usr/bin:/usr/bin:/bin",
            "CEPH_CONF": str(own),
            "LC_ALL": "C.UTF-8",
        }

    def _run(self, *argv):
        done = subprocess.run(
            argv,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=SECONDS,
            check=False,
        )
        assert done.returncode == 0, f"{argv} exited with {done.returncode}:\n{done.stderr}"
        return done.stdout

    def _spawn(self, *argv):
        with open(self.folder / f"{argv[0]}.out", "w") as output:
            process = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *argv, "--foreground"],
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def _start_monitor(self):
        keyring, monmap = self.folder / "client.admin.keyring", self.folder / "monmap"
        caps = [word for daemon in ("mon", "osd", "mgr") for word in ("--cap", daemon, "allow *")]
        self._run("ceph-authtool", "--create-keyring", keyring, "--gen-key", "-n", "client.admin", *caps)
        self._run("ceph-authtool", keyring, "--gen-key", "-n", "mon.", "--cap", "mon", "allow *")
        self._run("monmaptool", "--create", "--addv", "a", f"[{self.mon_host}]", "--fsid", self.fsid, monmap)
        self._run("ceph-mon", "--mkfs", "-i", "a", "--monmap", monmap, "--keyring", keyring)
        self.monitor = self._spawn("ceph-mon", "-i", "a", "--keyring", self.folder / "mon/keyring")

    def _start_osd(self):
        identity = str(uuid.uuid4())
        self.ceph("osd", "new", identity)
        self.ceph("auth", "get-or-create", "osd.0", "mon", "profile osd", "osd", "allow *", "mgr", "profile osd",
                  "-o", self.folder / "osd.0.keyring")  # fmt: skip
        (self.folder / "osd").mkdir()
        self._run("ceph-osd", "--mkfs", "-i", "0", "--osd-uuid", identity)
        self.osd = self._spawn("ceph-osd", "-i", "0")

    def ceph(self, *args):
        return self._run("ceph", *args)

    def rbd(self, *args):
        return self._run("rbd", *args)

    def rados(self, *args):
        return self._run("rados", *args)

    def add_user(self, name, mon_caps, osd_caps):
        keyring = self.folder / f"client.{name}.keyring"
        self.ceph("auth", "get-or-create", f"client.{name}", "mon", mon_caps, "osd", osd_caps, "-o", keyring)
        return keyring

    def image(self, mib, *options):
        name = f"image{next(self._numbers)}"
        self.rbd("create", f"--size={mib}", *options, f"{self.pool}/{name}")
        return name

    def stalled(self):
        return frozen(self.osd)

    def register(self, target, **changes):
        params = {"user_id": self.user, "config_file": str(self.conf), "key_file": str(self.keyring)}
        target.rpc("bdev_rbd_register_cluster", name="ceph", **params | changes)

    def disk(self, target, image, block_size=512, **params):
        return target.rpc(
            "bdev_rbd_create",
            cluster_name="ceph",
            pool_name=self.pool,
            rbd_name=image,
            block_size=block_size,
            **params,
        )
