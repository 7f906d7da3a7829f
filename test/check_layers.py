#!/usr/bin/env python3
"""Checks the direction of includes: a folder of lib uses only itself and the layers below it."""

import re
import sys
from pathlib import Path

LAYERS = [
    "util",
    "spec",
    "handover",
    "keys",
    "auth",
    "env",
    "reactor",
    "sock",
    "pdu",
    "rdma",
    "nvme",
    "bdev",
    "lvol",
    "raid",
    "rbd",
    "nvmf",
    "nvmf_ip",
    "nvmf_tcp",
    "nvmf_rdma",
    "jsonrpc",
    "target",
    "config",
    "metrics",
    "rpc",
    "api",
]
ALSO_FORBIDDEN = {
    "nvmf": {"sock", "pdu", "rdma", "nvme", "rbd"},
    "nvmf_rdma": {"pdu", "nvme", "nvmf_tcp"},
    "pdu": {"env", "reactor", "sock"},
    "jsonrpc": {"nvmf"},
}
LIBRARY_USERS = {"rte_": {"env"}, "json": {"jsonrpc", "config", "rpc"}, "rbd/": {"rbd"}, "rados/": {"rbd"}}


def faults(path):
    folder = path.parent.name
    allowed = set(LAYERS[: LAYERS.index(folder) + 1]) - ALSO_FORBIDDEN.get(folder, set())
    text = path.read_text()
    for used in re.findall(r'#include "(\w+)/', text):
        if used not in allowed:
            yield f"{path}: lib/{folder} may not use lib/{used}"
    for prefix, users in LIBRARY_USERS.items():
        if f"#include <{prefix}" in text and folder not in users:
            yield f"{path}: only {', '.join(sorted(users))} may include <{prefix}...>"


found = [fault for path in sorted(Path(__file__).parents[1].glob("lib/*/*.[ch]")) for fault in faults(path)]
sys.exit("\n".join(found) or 0)
