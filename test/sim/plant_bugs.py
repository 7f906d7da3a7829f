#!/usr/bin/env python3
"""Shows that the simulator can fail: links it with a faulty copy of one file, for each of some bugs."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path("build/asan")
SEEDS = 300
CRASH_SEEDS = 3000
# An assertion may stop a bug before the simulator sees its symptom.
ASSERTION = "assertion failed"


class Bug(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    symptom: str  # a regular expression

    @property
    def flags(self):
        return {"lvol": ["--store"], "raid": ["--array"]}.get(Path(self.file).parent.name, [])


BUGS = [
    Bug(
        "old-write-overtakes",
        "lib/nvmf/orphans.c",
        right="nvl_range_settle(ns->bdev->ranges, req->reactor, qp->group->reactor);",
        wrong=";",
        symptom="stale",
    ),
    Bug(
        "slow-write-holds-back-nothing",
        "lib/bdev/slow_writes.c",
        right="all_are_slow || is_late ? shard->writes_begun : shard->begun_at_review",
        wrong="all_are_slow || shard->catch_all.holds_back ? shard->writes_begun : 0",
        symptom="stale",
    ),
    Bug(
        "move-forgets-waiting-commands",
        "lib/nvmf/qpair.c",
        right="nvl_qpair_resume_waiting(qp);",
        wrong="",
        symptom="hangs",
    ),
    Bug(
        "moved-buffer-never-returns",
        "lib/reactor/pool.c",
        right="nvl_buf_put(buf->pool, buf);",
        wrong="",
        symptom="buffers out",
    ),
    Bug(
        "write-changes-held-page",
        "lib/bdev/ram_pages.c",
        right="io->op == NVL_BDEV_READ ? HAS_SHADOW : UINT32_MAX",
        wrong="HAS_SHADOW",
        symptom="memory changed",
    ),
    Bug(
        "report-frees-older-sends",
        "lib/sock/error_queue.c",
        right="send->number, report.ee_info,",
        wrong="send->number, 0,",
        symptom="memory changed|still sends",
    ),
    Bug(
        "write-ignores-fused-lock",
        "lib/bdev/range_lock.c",
        right=" || find_holder(order, range, UINT64_MAX)",
        wrong="",
        symptom="does not hold what it compared|stale",  # it ignores slow writes too
    ),
    Bug(
        "fused-pair-overtakes-write",
        "lib/nvmf/fused.c",
        right="nvl_range_drain(range, begin_alone);",
        wrong="begin_alone(range);",
        symptom="does not hold what it compared",
    ),
    Bug(
        "preempt-does-not-wait",
        "lib/nvmf/reservation_commands.c",
        right="is_feature(req) ? 0 : NVL_RANGE_DISK_END",
        wrong="0",
        symptom="fenced host",
    ),
    Bug(
        "closed-queue-keeps-waiting",
        "lib/bdev/qos.c",
        right="unlikely(is_unwanted(io))",
        wrong="false",
        symptom="still waits for a rate limit",
    ),
    Bug(
        "old-reactor-does-not-cancel",
        "lib/nvmf/cancel.c",
        right="req->remote_cancel.succeeded = cancel_running(req);",
        wrong="req->remote_cancel.succeeded = false;",
        symptom="still waits for a rate limit",
    ),
    Bug(
        "ana-state-misses-controllers",
        "lib/nvmf/access.c",
        right="nvl_ctrlr_update_views(ctrlr);",
        wrong="",
        symptom="inaccessible|no cause for status 0x302",  # a path is wrongly open, or wrongly closed
    ),
    Bug(
        "commit-overtakes-its-data",
        "lib/lvol/log.c",
        right="nvl_lv_log_flush(store, collect_records);",
        wrong="(nvl_list_empty(&log->cycle_flushes) ? nvl_lv_log_yield : nvl_lv_log_flush)(store, collect_records);",
        symptom="after a power cut",
    ),
    Bug(
        "fua-ignores-unflushed-commit",
        "lib/lvol/disk.c",
        right="nvl_load(store->is_durable)",
        wrong="true",
        symptom="after (a power cut|the restart).*a write is lost",
    ),
    Bug(
        "snapshot-does-not-wait-for-writes",
        "lib/lvol/volumes.c",
        right="info.store, true, err)",
        wrong="info.store, false, err)",
        symptom="not its own|a write is lost|one point in time",
    ),
    Bug(
        "cluster-reused-under-io",
        "lib/lvol/reclaim.c",
        right="!nvl_lv_grace_has_ended(store, reclaim->ticket)",
        wrong="false",
        symptom="not its own|foreign bytes|a write is lost",
    ),
    Bug(
        "superblock-overtakes-its-checkpoint",
        "lib/lvol/checkpoint.c",
        right="nvl_lv_log_flush(store, commits_are_durable);",
        wrong="commits_are_durable(store);",
        symptom="the store is damaged",
    ),
    Bug(
        "overlapping-writes-pass",
        "lib/raid/order.c",
        right="unlikely(bucket->pieces.root) && park(bucket, request)",
        wrong="false",
        symptom="differs in block|members differ|read(s)? differently",
    ),
    Bug(
        "write-overtakes-its-bit",
        "lib/raid/requests.c",
        right="likely(nvl_rd_touch(mirror_of(request), request->region))",
        wrong="nvl_rd_touch(mirror_of(request), request->region) || true",
        symptom="recorded as clean|members differ",
    ),
    Bug(
        "bit-cleared-without-flush",
        "lib/raid/sweep.c",
        right="rd_for_each_slot(slot, mirror->writable)",
        wrong="rd_for_each_slot(slot, rd_rebuilding(mirror))",
        symptom="recorded as clean|a write is lost",
    ),
    Bug(
        "write-completes-before-drop-is-recorded",
        "lib/raid/requests.c",
        right="request->bad || has_suspects || !view.is_settled",
        wrong="has_suspects",
        symptom="a write is lost|recorded as clean|read(s)? differently",
    ),
    Bug(
        "unsynced-read-does-not-mend",
        "lib/raid/reads.c",
        right="if (likely(!nvl_load(mirror->unsynced_count)))",
        wrong="if (true)",
        symptom="read(s)? differently",
    ),
    Bug(
        "returning-member-gets-everything",
        "lib/raid/members.c",
        right="region >= rebuilt || nvl_rd_bit_is_set(mirror->bitmap, region)",
        wrong="true",
        symptom="though it is not dirty",
    ),
    Bug(
        "hung-member-is-never-dropped",
        "lib/raid/members.c",
        right="if (nvl_load(mirror->late))",
        wrong="if (false)",
        symptom="member that hangs|do not answer",
    ),
    Bug(
        "member-gets-the-hosts-buffer",
        "lib/raid/requests.c",
        right="command.data = memcpy(command.buf->data, command.data, request->len);",
        wrong="",
        symptom="uses a host's buffer",
    ),
    Bug(
        "stale-member-starts-alone",
        "lib/raid/assemble.c",
        right="maybe_newer < count && !is_same_stamp(assembly->survey->side.header, assembly->survey->newest)",
        wrong="false",
        symptom="without a current member|does not wait to be forced",
    ),
    Bug(
        "split-brain-is-accepted",
        "lib/raid/assemble.c",
        right="if (kinship == RD_DIVERGED) {",
        wrong="if (false) {",
        symptom="written separately",
    ),
]


def plant(bug):
    source = (ROOT / bug.file).read_text()
    if source.count(bug.right) != 1:
        sys.exit(f"{bug.name}: {bug.file} no longer has '{bug.right}' exactly once; update {__file__}")
    folder = BUILD / "planted" / bug.name
    (ROOT / folder).mkdir(parents=True, exist_ok=True)
    (ROOT / folder / "bug.c").write_text(source.replace(bug.right, bug.wrong))
    subprocess.run(["make", "--silent", "say=@:", "VARIANT=asan", folder / "sim"], cwd=ROOT, check=True)
    return ROOT / folder / "sim"


def first_failure(bug, program, seed, count):
    """Returns the failing seed and the simulator's line about it, or None."""
    run = subprocess.run(
        [program, *bug.flags, str(seed), str(count)], capture_output=True, text=True, check=False
    )
    found = re.search(r"^seed (\d+) failed.*", run.stderr, re.MULTILINE)
    return (int(found[1]), found[0]) if run.returncode and found else None


def prove(bug):
    program = plant(bug)
    seeds = CRASH_SEEDS if bug.flags else SEEDS
    failure = first_failure(bug, program, 1, seeds)
    if not failure:
        sys.exit(f"{bug.name}: none of {seeds} seeds found it")
    seed, line = failure
    print(f"{bug.name}: {line}\n", end="")  # in one piece, since other threads print too
    if not re.search(bug.symptom, line) and ASSERTION not in line:
        sys.exit(f"{bug.name}: that failure does not say '{bug.symptom}'")
    if first_failure(bug, program, seed, 1) != failure:
        sys.exit(f"{bug.name}: seed {seed} alone does not fail in the same way")
    if first_failure(bug, ROOT / BUILD / "test/sim", seed, 1):
        sys.exit(f"{bug.name}: seed {seed} fails without the bug too")


if __name__ == "__main__":
    # The bugs are linked side by side, so all that they share must be up to date first.
    subprocess.run(["make", "--silent", "say=@:", "VARIANT=asan", "sim"], cwd=ROOT, check=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(prove, BUGS))
    print(f"all {len(BUGS)} planted bugs were found")
