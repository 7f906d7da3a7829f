"""Targets in front of the cluster."""

import itertools
import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from harness import nvme
from harness.host import HOST_NQN, Closed, Controller, Queue
from harness.target import Subsystem, Target
from harness.util import PATIENCE

# The options of `rbd create`, for an image with Ceph's usual exclusive lock and for one without.
KINDS = {"locked": (), "plain": ("--image-feature", "layering")}
FENCED = "is now on Ceph's blocklist"
HOST_NUMBERS = itertools.count(1)


@dataclass
class Gateway:
    target: Target
    disk: str
    subsystem: Subsystem
    controller: Controller
    io: Queue


class Events:
    """Replaces a controller's Asynchronous Event Request whenever it ends, as a host with multipath does.

    It has the admin queue to itself until `stop`, after which the path seems to have died without a sign.
    """

    def __init__(self, controller):
        self.count, self._admin = 0, controller.admin
        self._request = controller.watch(0)
        self.start()

    def start(self):
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self):
        self._is_stopping = True
        self._thread.join()

    def _run(self):
        with suppress(Closed):
            while not self._is_stopping:
                if not self._admin.is_quiet():
                    self._admin.finish(self._request)
                    self.count += 1
                    self._request = self._admin.submit(nvme.async_event())


def another_host():
    return f"{HOST_NQN}{next(HOST_NUMBERS)}"


def serve(ceph, target, image, hostnqn=HOST_NQN, **params):
    if not target.rpc("bdev_rbd_get_clusters_info"):
        ceph.register(target)
    disk = ceph.disk(target, image, **params)
    subsystem = target.export(disk)
    controller = subsystem.connect(hostnqn=hostnqn)
    return Gateway(target, disk, subsystem, controller, controller.io_queue())


def exported(ceph, image, folder):
    """The image's contents, by Ceph's own tool."""
    path = folder / "exported"
    path.unlink(missing_ok=True)
    ceph.rbd("export", f"{ceph.pool}/{image}", str(path))
    return path.read_bytes()


def member_list(ceph, image):
    """The name of the object that lists the image's gateways."""
    image_id = json.loads(ceph.rbd("info", "--format=json", f"{ceph.pool}/{image}"))["id"]
    return f"nvlane_gateways.{image_id}"


def members(ceph, image):
    """The names of the image's gateways."""
    name = member_list(ceph, image)
    exists = name in ceph.rados("-p", ceph.pool, "ls").split()
    return ceph.rados("-p", ceph.pool, "listxattr", name).split() if exists else []


def blocklist(ceph, image):
    """Fences the image's only gateway, with all other images on the same connection."""
    (name,) = members(ceph, image)
    address = ceph.rados("-p", ceph.pool, "getxattr", member_list(ceph, image), name)
    ceph.ceph("osd", "blocklist", "add", address)


class ShortPool:
    """A pool for images' data that can be made to hold all I/O, while the member lists stay usable."""

    name = "short"

    def __init__(self, ceph):
        self._ceph = ceph
        ceph.ceph("osd", "pool", "create", self.name, "1", "--size=2")
        self.resume()

    def serve(self, target, image, **params):
        self._ceph.register(target, user_id="admin", key_file=str(self._ceph.folder / "client.admin.keyring"))
        return serve(self._ceph, target, image, **params)

    def image(self, kind):
        return self._ceph.image(8, *KINDS[kind], f"--data-pool={self.name}")

    def stall(self, io, command):
        """Repeats the command until the pool holds it, and returns that request."""
        self._ceph.ceph("osd", "pool", "set", self.name, "min_size", "2")
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            request = io.submit(command)
            if io.is_quiet(1):
                return request
            io.finish(request)
        raise AssertionError("the pool still takes I/O")

    def resume(self):
        self._ceph.ceph("osd", "pool", "set", self.name, "min_size", "1")
