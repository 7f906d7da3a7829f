#!/usr/bin/env python3
"""Measures nvmf_tgt beside SPDK's and beside the floor of the kernel's TCP, over loopback.

Run it as root on an idle machine. It works in a private network namespace, with CUBIC, with the target on
core 0 and the load on core 1. nvlane has its defaults. The peer counts with the better of its posix and uring
sockets, or for TLS with the better of OpenSSL's records and the kernel's; it needs 2,560 hugepages of 2 MiB.
Every TLS connection uses AES-128-GCM, and `plain` is nvlane without TLS. A target measured against itself
gives ratios of 0.95 to 1.05. If the load is never idle, it is the limit, and the target could do more.
The exit status is 1 when a row misses its bar.
"""

import statistics
import sys
from functools import partial

import contest
from contest import Row
from harness.rpc import RpcError
from harness.veth import run

RIVALS = ("peer-posix", "peer-uring", "peer-ssl", "peer-ktls", "floor", "plain")
BESIDE_BULK = "-c16 -q1 -B131072"
# Readers' latency must not be bought by leaving the writer less than this much of its rate on the peer.
LEAST_BULK_SHARE = 0.7

ROWS = {
    "read-4k": Row("null", "-c3 -q32", {"peer": 1.3, "floor": 0.9}),
    "write-4k": Row("null", "-c3 -q32 -r0", {"peer": 0.97, "floor": 0.9}),
    "mixed-4k": Row("null", "-c3 -q32 -r70", {"peer": 1.5, "floor": 0.85}),
    "digests-4k": Row("null", "-c3 -q32 -g", {"peer": 1.45, "floor": 0.85}),
    "96-connections": Row("null", "-c96 -q4", {"peer": 1.2, "floor": 0.9}),
    "depth-1": Row("null", "-c1 -q1", {"peer": 1.0, "floor": 0.95}, "p50_us"),
    "reads-beside-bulk": Row("null", BESIDE_BULK, {"peer": 1.1, "floor": 0.9}, "p99_us"),
    "bulk-beside-reads": Row("null", BESIDE_BULK, {"peer": 1.0, "floor": None}, "bulk_mib_s"),
    "write-128k": Row("null", "-c3 -q8 -s131072 -r0", {"peer": 1.0, "floor": None}),
    "ram-read-4k": Row("malloc", "-c3 -q32", {"peer": 1.3, "floor": 0.9}),
    "ram-write-4k": Row("malloc", "-c3 -q32 -r0", {"peer": 1.3, "floor": 0.9}),
    "ram-read-128k": Row("malloc", "-c3 -q8 -s131072", {"peer": 1.05, "floor": 0.9}),
    "ram-write-128k": Row("malloc", "-c3 -q8 -s131072 -r0", {"peer": 1.0}),
    "tls-read-4k": Row("malloc", "-c3 -q32", {"peer": 1.3, "plain": None}, has_tls=True),
    "tls-write-4k": Row("malloc", "-c3 -q32 -r0", {"peer": 1.3, "plain": None}, has_tls=True),
    "tls-read-128k": Row("malloc", "-c3 -q8 -s131072", {"peer": None, "plain": None}, has_tls=True),
}


def starters(stack, rig, row):
    """A function that starts each contestant of the row."""
    ours, peer = (partial(start, stack, rig, row.disk) for start in (contest.start_ours, contest.start_peer))
    if row.has_tls:
        others = {
            "peer-ssl": partial(peer, "ssl"),
            "peer-ktls": partial(peer, "ssl", enable_ktls=True),
            "plain": ours,
        }
    else:
        others = {f"peer-{sockets}": partial(peer, sockets) for sockets in ("posix", "uring")}
        others["floor"] = partial(contest.start_floor, stack, rig, row.disk, "copy")
    chosen = {name: start for name, start in others.items() if contest.takes_part(name, row, rig.options)}
    return chosen if rig.options.peer_only else {"ours": partial(ours, row.has_tls)} | chosen


def start_all(starts):
    contest.require_hugepages(starts, 1200)
    contestants = {}
    for name, start in starts.items():
        try:
            contestants[name] = start()
        except RpcError as error:
            if name != "peer-uring":  # SPDK is built without these sockets unless it is asked for them
                raise
            print(f"note: {name} is left out: {error}")
    return contestants


def run_row(stack, rig, row):
    starts = starters(stack, rig, row)
    contestants = start_all(starts)

    def attempt(name):
        with contestants[name].turn(0.02):
            return contestants[name].load(row.flags)

    def measure(name):
        result = attempt(name)
        if not result and contest.group_of(name) == "peer":
            print(f"note: {name} failed and is started again")
            contestants[name].discard()
            contestants[name] = starts[name]()
            result = attempt(name)
        return result or sys.exit(f"{name} failed")

    results = contest.race(contestants, rig.options.rounds, measure)

    def column(figure):
        return {name: [result[figure] for result in own] for name, own in results.items()}

    remarks, holds = contest.judge(row, column(row.figure), rig.options)
    if row is ROWS["reads-beside-bulk"]:
        bulk = {name: statistics.median(own) for name, own in column("bulk_mib_s").items()}
        remarks.append("bulk MiB/s " + "/".join(f"{rate:.0f}" for rate in bulk.values()))
        if "ours" in bulk and (peer := contest.best_of("peer", column(row.figure), min)):
            holds &= bulk["ours"] >= LEAST_BULK_SHARE * bulk[peer]
    if "ours" in results and row.figure == "iops":
        remarks.append(f"load idle {statistics.median(column('idle')['ours']):.0%}")
    return remarks, holds


def main():
    parser = contest.make_parser(__doc__, ROWS, RIVALS, rounds=31, seconds=0.15)
    parser.add_argument("--peer-only", action="store_true", help="leave nvlane out")
    options = contest.prepare(parser, ROWS)
    run("ip", "link", "set", "lo", "up")
    run("ip", "route", "change", "local", "127.0.0.1", "dev", "lo", "table", "local", "congctl", "cubic")
    return contest.run_rows(
        contest.Rig(options, "127.0.0.1", contest.disk_size(options, 1024)), ROWS, run_row
    )


sys.exit(main())
