"""What a report records about a machine."""

from __future__ import annotations

import glob
import json
import re
from typing import Any

from ..adq.notation import format_cpus
from .machine import Machine

SYSCTLS = (
    "net.core.busy_poll",
    "net.core.busy_read",
    "net.core.rmem_max",
    "net.core.wmem_max",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_wmem",
    "net.ipv4.tcp_congestion_control",
)
CPU_FOLDER = "/sys/devices/system/cpu"


def _field(text: str, name: str) -> str:
    match = re.search(rf"^{name}[ \t]*[:=][ \t]*(.*)$", text, re.MULTILINE)
    return match[1].strip('"') if match else ""


def _interface(machine: Machine, own_address: str) -> str:
    if not machine.call("which", program="ip"):
        return ""
    try:
        links: list[Any] = json.loads(machine.run(["ip", "-json", "-details", "address"]).output)
    except ValueError:
        return ""
    for link in links:
        if any(each.get("local") == own_address for each in link.get("addr_info", [])):
            folder = f"/sys/class/net/{glob.escape(link['ifname'])}"
            kind = link.get("linkinfo", {}).get("info_kind")
            driver = kind or _field(machine.read_one(f"{folder}/device/uevent"), "DRIVER")
            speed = machine.read_one(f"{folder}/speed")
            parts = [link["ifname"], driver, f"{speed} Mb/s" if speed.isdigit() else "", f"MTU {link['mtu']}"]
            parts += [f"receive queues: {link.get('num_rx_queues', 'unknown')}", f"qdisc {link.get('qdisc')}"]
            return ", ".join(part for part in parts if part)
    return ""


def take_inventory(machine: Machine, cpus: list[int], own_address: str) -> dict[str, str]:
    """What cannot be read is left out."""
    cpuinfo, meminfo = machine.read_one("/proc/cpuinfo"), machine.read_one("/proc/meminfo")
    memory_kib = _field(meminfo, "MemTotal").removesuffix(" kB")
    governors = set(machine.read(f"{CPU_FOLDER}/cpu[0-9]*/cpufreq/scaling_governor").values())
    facts = {
        "Host name": machine.hostname,
        "Reached by": f"ssh {machine.host}" if machine.host else "running here",
        "Model": " ".join(
            machine.read("/sys/class/dmi/id/sys_vendor", "/sys/class/dmi/id/product_name").values()
        ),
        "CPU": _field(cpuinfo, "model name"),
        "Virtual machine": "yes" if "hypervisor" in _field(cpuinfo, "flags").split() else "",
        "CPUs online": machine.read_one(f"{CPU_FOLDER}/online"),
        "CPUs for this role": format_cpus(cpus),
        "SMT": {"0": "off", "1": "on"}.get(machine.read_one(f"{CPU_FOLDER}/smt/active"), ""),
        "CPUs by NUMA node": "; ".join(machine.read("/sys/devices/system/node/node[0-9]*/cpulist").values()),
        "Governor": ", ".join(sorted(governors)),
        "Memory": f"{int(memory_kib) / 2**20:.1f} GiB" if memory_kib.isdigit() else "",
        "Hugepages": f"{_field(meminfo, 'HugePages_Total') or 0} of {_field(meminfo, 'Hugepagesize')}",
        "System": _field(machine.read_one("/etc/os-release"), "PRETTY_NAME"),
        "Kernel": machine.kernel,
        "Load average before": " ".join(machine.read_one("/proc/loadavg").split()[:3]),
        "Address": own_address,
        "Interface": _interface(machine, own_address),
    }
    for name in SYSCTLS:
        facts[name] = " ".join(machine.read_one(f"/proc/sys/{name.replace('.', '/')}").split())
    return {name: value for name, value in facts.items() if value}
