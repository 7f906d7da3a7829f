"""Targets in front of the cluster."""

import json
from dataclasses import dataclass

from harness.host import Controller, Queue
from harness.target import Subsystem, Target

# The options of `rbd create`, for an image with Ceph's usual exclusive lock and for one without.
KINDS = {"locked": (), "plain": ("--image-feature", "layering")}


@dataclass
class Gateway:
    target: Target
    disk: str
    subsystem: Subsystem
    controller: Controller
    io: Queue


def serve(ceph, target, image, **params):
    if not target.rpc("bdev_rbd_get_clusters_info"):
        ceph.register(target)
    disk = ceph.disk(target, image, **params)
    subsystem = target.export(disk)
    controller = subsystem.connect()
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
    return ceph.rados("-p", ceph.pool, "listxattr", member_list(ceph, image)).split()


def blocklist(ceph, image):
    """Fences the image's only gateway, with all other images on the same connection."""
    (name,) = members(ceph, image)
    address = ceph.rados("-p", ceph.pool, "getxattr", member_list(ceph, image), name)
    ceph.ceph("osd", "blocklist", "add", address)
