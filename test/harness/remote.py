"""A daemon as the host of another target."""

from contextlib import nullcontext

from .nvme import Status
from .scripted import ScriptedTarget
from .util import wait_until

PATH_ERROR = Status.PATH_ERROR


def attachment(far, name="Far", **params):
    """The parameters that attach anything with an `address` and an `nqn`."""
    host, port = far.address
    return {"name": name, "trtype": "tcp", "traddr": host, "trsvcid": str(port), "subnqn": far.nqn} | params


def attach(near, far, **params):
    with far.being_examined() if isinstance(far, ScriptedTarget) else nullcontext():
        return near.rpc("bdev_nvme_attach_controller", **attachment(far, **params))


def refusal(near, far, **params):
    return near.rpc_error("bdev_nvme_attach_controller", **attachment(far, **params)).message


def queue_to(near, far, **params):
    """An I/O queue whose commands pass through `near` to the first namespace of `far`."""
    return near.export(attach(near, far, **params)[0]).connect().io_queue()


def path(near, name="Far"):
    return near.rpc("bdev_nvme_get_controllers", name=name)[0]["ctrlrs"][0]


def wait_for_state(near, state, resets=0):
    def reached():
        now = path(near)
        return now["state"] == state and now["resets"] >= resets

    wait_until(reached, f"the controller is {state}")


def disks(near):
    return {bdev["name"]: bdev["num_blocks"] for bdev in near.rpc("bdev_get_bdevs")}


def outgoing_descriptors(near, far):
    """The daemon's descriptors for its IPv4 connections to `far`."""
    rows = [line.split() for line in near.proc("net/tcp").read_text().splitlines()[1:]]
    names = {f"socket:[{row[9]}]" for row in rows if row[2].endswith(f":{far.address[1]:04X}")}
    return sorted(descriptor for descriptor, name in near.open_files().items() if name in names)
