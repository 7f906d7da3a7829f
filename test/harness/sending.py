"""The ways in which a target sends."""

import os
import re
import resource

from .util import KIB


def sent_bytes(target):
    rows = [row["sent_bytes"] for row in target.rpc("sock_get_placement")["reactors"]]
    return {way: sum(row[way] for row in rows) for way in rows[0]}


def pinned_memory(target):
    return int(re.search(r"VmPin:\s*(\d+)", target.proc("status").read_text())[1]) * KIB


def _kernel_can_register():
    may_lock = os.geteuid() == 0 or resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] == resource.RLIM_INFINITY
    return may_lock and tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 15)


def best_way(target):
    is_uring = target.rpc("sock_get_default_impl")["impl_name"] == "uring"
    return "registered" if is_uring and _kernel_can_register() else "pinned"
