"""Upgrades that take long: hundreds of them, their time limits, and damaged records."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from harness import nvme
from harness.generator import Generator
from harness.handover import meddler
from harness.restarts import marked_file
from harness.rpc import RpcError, request
from harness.target import BINARY
from harness.util import KIB, MIB, wait_until
from harness.workload import Load, Model

UPGRADES = 200
DAMAGED_RECORDS = 400 if os.environ.get("NVL_SOAK_SECONDS") else 20


def holdings(target):
    """Descriptors, child processes, and bytes of memory that are not the buffer pools'."""
    status = target.proc("status").read_text()
    kib = sum(int(re.search(name + r":\s+(\d+)", status)[1]) for name in ("RssAnon", "RssShmem"))
    return len(target.open_files()), len(target.children()), kib * KIB


def test_hundreds_of_upgrades_under_verified_load_leave_nothing_behind(start_target, tmp_path):
    target = start_target("--state-file", tmp_path / "state.json")
    on_file = target.export(target.aio(marked_file(tmp_path / "disk.img", b"\0")))
    on_ram, modelled = target.export(target.malloc()), target.export(target.malloc())
    queue = modelled.connect(digests=3).io_queue()
    samples = []
    with (
        Generator(on_file, "-y -V -c 1 -q 2 -r 50") as first,
        Generator(on_ram, "-y -V -g -c 1 -q 1 -s 32768 -r 50") as second,
        Load(queue, Model(1, MIB, largest=16 * KIB)) as load,
    ):
        for number in range(UPGRADES):
            target.upgrade()
            if number % 10 == 0:
                load.wait_for_progress()
            samples.append(holdings(target))
    assert first.result["verified"] > UPGRADES and second.result["verified"] > UPGRADES
    early, late = (
        [min(column) for column in zip(*part, strict=True)] for part in (samples[:40], samples[-40:])
    )
    assert late[0] <= early[0] + 2 and not late[1] and late[2] <= early[2] + 8 * MIB, (early, late)
    assert "ERROR" not in target.log()
    target.close_hosts()


def test_every_wait_of_an_upgrade_ends(start_target, tmp_path):
    def silent_program(target):
        path = meddler(tmp_path / "silent", BINARY, on_check="gate()")
        assert (
            "did not answer --check-upgrade within 10 s"
            in target.rpc_error("framework_upgrade", path=path).message
        )

    def draining_namespace(target):
        faulty = target.faulty(target.null())
        subsystem = target.export(faulty, target.null())
        io = subsystem.connect().io_queue()
        target.inject(faulty, "write")
        io.submit(nvme.write(0, bytes(512)))
        io.read(0, 1, 2)
        with target.rpc_connection() as remover:
            remover.send(request("nvmf_subsystem_remove_ns", {"nqn": subsystem.nqn, "nsid": 1}))
            wait_until(target.waiting, "the namespace drains")
            assert "is still draining" in target.rpc_error("framework_upgrade").message
            target.inject(faulty, "clear")
            assert remover.receive()["result"] is True
        target.upgrade()
        target.close_hosts()

    with ThreadPoolExecutor() as pool:
        for outcome in [pool.submit(case, start_target()) for case in (silent_program, draining_namespace)]:
            outcome.result()


# The disks are spared, since the new program waits 15 s for one that does not come back.
DAMAGE = """
    import random
    rng = random.Random({seed})
    parts = {{name: part for name, part in record.items() if name not in ("rpc", "upgrade", "disks")}}
    holder, key = rng.choice(list(places(parts)))
    old = holder[key]
    if isinstance(old, Descriptor) or rng.random() < 0.2:
        del holder[key]
    elif isinstance(old, int) and rng.random() < 0.8:
        holder[key] = rng.choice([0, 1, 2, old + 1, 255, 65535, 2**32 - 1, 2**64 - 1]) % 2**64
    elif isinstance(old, bytes) and rng.random() < 0.8:
        holder[key] = rng.choice([old[:-1], old + b"x", rng.randbytes(len(old))])
    elif isinstance(old, list) and rng.random() < 0.8:
        holder[key] = old * 2
    else:
        holder[key] = rng.choice([0, b"", "", "x" * 5000, [], {{}}])
    print("damaged", key, file=sys.stderr, flush=True)
"""


def test_the_daemon_survives_any_wrong_member(restart, tmp_path):
    def serves():
        assert target.is_running(), target.log()
        with suppress(OSError, AssertionError):
            return target.rpc("framework_wait_init")

    target = restart()
    subsystem = target.export(
        target.malloc(), target.aio(marked_file(tmp_path / "disk.img", b"w")), ana_reporting=True
    )
    for seed in range(DAMAGED_RECORDS):
        with target.own_hosts():
            controller = subsystem.connect(digests=3)
            controller.watch(nvme.NOTICE_NAMESPACES)
            io = controller.io_queue()
            io.wait_r2t(io.submit(nvme.write(0, bytes(65536)), in_capsule=False, withhold=True))
            io.send(io.prepare(nvme.write(200, bytes(4096)))[1][:100])
            with suppress(RpcError):
                target.rpc(
                    "framework_upgrade",
                    path=meddler(tmp_path / "program", BINARY, on_exec=DAMAGE.format(seed=seed)),
                )
            wait_until(serves, "the daemon serves")
        with subsystem.connect() as controller:
            assert controller.io_queue().read(0, 1, 2) == b"w" * 512
