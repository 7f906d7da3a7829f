"""ice refuses to add or remove traffic classes while its RDMA driver, irdma, is bound to the port."""

from __future__ import annotations

import shlex

from .driver import ethtool_fields
from .system import System


def unbind_command(system: System, interface: str) -> str | None:
    """None unless irdma is bound to this port."""
    device = f"/sys/class/net/{interface}/device"
    for name in system.names(device):
        # The driver's own folder has had several names, so the path goes through the device.
        if name.startswith(("ice.roce.", "ice.iwarp.")) and system.exists(f"{device}/{name}/driver"):
            return f"echo {name} > {shlex.quote(f'{device}/{name}/driver/unbind')}"
    if (
        system.names(f"{device}/infiniband")
        and ethtool_fields(system, "-i", interface).get("driver") == "ice"
    ):
        return "modprobe -r irdma"
    return None


def problem(interface: str) -> str:
    return f"irdma is bound to {interface}, so ice refuses to change its traffic classes"


def remedy(command: str) -> str:
    return f"stop all that uses RDMA there, and unbind it as root: {command}"
