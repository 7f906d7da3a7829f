"""Every kind of disk through framework_upgrade, and the disks that call it off."""

import errno
import os
import re
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import kernel, nvme, pdu, trap, volumes
from harness.arrays import Array, member_files, open_files
from harness.nvme import Io, Status
from harness.remote import attach, attachment, path, wait_for_state
from harness.scripted import BLOCK
from harness.sharing import on_two_reactors, settle
from harness.storage import sparse_file
from harness.target import BINARY, listen_address, sock_options
from harness.util import KIB, MIB, PATIENCE, wait_until
from harness.volumes import CLUSTER, Store, Window
from harness.workload import Load, Model

DATA = b"d" * BLOCK
NOTICES = nvme.NOTICE_NAMESPACES | nvme.NOTICE_ANA


def model_of(nsid):
    model = Model(nsid, MIB, nsid=nsid)
    model.discards = False  # a volume keeps what is discarded of a cluster
    return model


def iostat(target):
    return {row["name"]: row for row in target.rpc("bdev_get_iostat")["bdevs"]}


def described(target):
    return {row["name"]: row for row in target.rpc("bdev_get_bdevs")}


def called_off(target):
    message = target.rpc_error("framework_upgrade").message
    assert "called off" in message
    return message


def memory_files(target):
    """The bytes that each file of the RAM disks takes."""
    descriptors = [number for number, name in target.open_files().items() if "nvlane-ram-disks" in name]
    return [target.proc(f"fd/{number}").stat().st_blocks * 512 for number in descriptors]


@contextmanager
def unnoticed(controller):
    """The host gets no event, and finds the ANA log unchanged."""

    def ana_log():
        return controller.log(0x0C, 4096)

    event, before = controller.watch(NOTICES), ana_log()
    yield
    assert ana_log() == before and event.status is None


def test_local_disks_keep_their_data_identifiers_and_counters(own_target, tmp_path):
    target = own_target()
    files = [sparse_file(tmp_path / name) for name in ("aio", "uring", "split", "unused")]
    store = Store(target, target.malloc(8 * MIB))
    disks = [target.malloc(), target.aio(files[0]), target.uring(files[1]), store.create("thin")]
    disks += [target.faulty(target.delay(target.malloc()))]
    disks += target.rpc("bdev_split_create", base_bdev=target.aio(files[2]), split_count=2)[:1]
    target.aio(files[3])
    target.rpc("bdev_set_qos_limit", name=disks[0], rw_ios_per_sec=900000)
    controller = target.export(*disks, target.null(), ana_reporting=True).connect()
    io, models = controller.io_queue(), [model_of(n) for n in range(1, len(disks) + 1)]
    for model in models:
        model.run_batch(io)
    target.rpc("bdev_reset_iostat", name=disks[1])
    io.read(0, 1, nsid=2)
    with unnoticed(controller):
        for _ in range(2):
            before = described(target), iostat(target)
            target.upgrade()
            assert (described(target), target.waiting()) == (before[0], {})
            del before[1][store.disk]  # opening its store reads it
            assert {name: iostat(target)[name] for name in before[1]} == before[1]
            for model in models:
                model.run_batch(io)
                model.verify(io)


def test_ram_disks_share_one_descriptor_and_give_their_memory_back(own_target):
    target = own_target(reactors=1)
    disks = [target.malloc(4 * MIB) for _ in range(3)]
    target.upgrade()
    disks.append(target.malloc(2 * MIB))
    assert memory_files(target) == [14 * MIB]
    target.rpc("bdev_malloc_delete", name=disks.pop(1))
    assert memory_files(target) == [10 * MIB]
    assert target.export(disks[-1]).connect().io_queue().read(0, 8) == bytes(4 * KIB)
    target.clear()
    assert memory_files(target) == []


def test_a_ram_disk_has_transparent_hugepages_also_afterwards(own_target):
    def mapped_huge():
        pattern = r"^(?:ShmemPmdMapped|Private_Hugetlb):\s*(\d+)"
        return sum(map(int, re.findall(pattern, target.proc("smaps_rollup").read_text(), re.MULTILINE)))

    target = own_target(reactors=1)
    target.malloc(32 * MIB)
    before = mapped_huge()
    target.upgrade()
    settings = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    assert mapped_huge() >= before // 2
    assert before or not settings.exists() or "[deny]" in settings.read_text()


def test_a_ram_disk_keeps_its_data_on_a_kernel_that_cannot_populate_a_mapping(own_target, rng):
    target, data = own_target(reactors=1, prepare=kernel.refusing(kernel.BEFORE_5_14)), rng.randbytes(MIB)
    io = target.export(target.malloc()).connect().io_queue()
    volumes.write(io, 0, data)
    target.upgrade()
    assert volumes.read(io) == data


def test_a_ram_disk_above_the_limit_on_file_sizes_works_and_refuses_the_upgrade(own_target):
    target = own_target(reactors=1, prepare=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (6 * MIB,) * 2))
    io = target.export(target.malloc(), target.malloc()).connect().io_queue()
    io.write(0, DATA, nsid=2)
    large = target.malloc(8 * MIB)
    assert re.search(f"bdev '{large}'.*ulimit -f", called_off(target))
    target.rpc("bdev_malloc_delete", name=large)
    target.upgrade()
    assert io.read(0, 1, nsid=2) == DATA


def test_pages_that_the_kernel_still_sends_from_do_not_change(own_target):
    target = own_target(reactors=1, startup=sock_options(zerocopy_force=True, zerocopy_threshold=1))
    subsystem, size = target.export(target.malloc(64 * MIB)), 128 * KIB
    writer = subsystem.connect().io_queue()
    stalled = subsystem.connect().io_queue(digests=pdu.DDGST, receive_buffer=32 * KIB)
    volumes.write(writer, 0, b"0" * 2 * size)
    for _ in range(16):  # so that the memory is registered, where the kernel can do that
        writer.read(0, size // 512)
    reads = stalled.submit_all([nvme.read(at // 512, size // 512) for at in (0, size)])
    wait_until(lambda: not stalled.is_quiet(), "the replies have begun")
    volumes.write(writer, 0, b"1" * size)
    for mark in b"2", b"3":
        target.upgrade()
        assert volumes.read(writer, size) != b"0" * size
        volumes.write(writer, 0, mark * 2 * size)
    replies = [bytes(stalled.finish(request).data) for request in reads]  # this checks the digests
    assert replies[0].startswith(b"0") and all(len(set(reply)) == 1 for reply in replies[1:])
    target.upgrade()
    assert volumes.read(writer, 2 * size) == b"3" * 2 * size


def test_a_file_stays_locked_and_may_have_been_renamed_or_deleted(own_target, target, tmp_path):
    own = own_target(reactors=1)
    renamed, deleted = (sparse_file(tmp_path / name) for name in ("renamed", "deleted"))
    io = own.export(own.aio(renamed), own.aio(deleted)).connect().io_queue()
    for nsid in 1, 2:
        io.write(0, DATA, nsid=nsid)
    moved = renamed.rename(tmp_path / "moved")
    sparse_file(renamed)
    deleted.unlink()
    os.truncate(moved, 8 * MIB)
    before = described(own)
    with ThreadPoolExecutor(1) as pool:
        upgrade = pool.submit(own.upgrade)
        while not upgrade.done():
            assert "in use" in target.rpc_error("bdev_aio_create", name="thief", filename=str(moved)).message
        upgrade.result()
    assert described(own) == before
    io.write(1, DATA)
    assert moved.read_bytes().startswith(DATA * 2) and io.read(0, 1, nsid=2) == DATA
    assert "in use" in own.rpc_error("bdev_aio_create", name="twin", filename=str(moved)).message


@pytest.fixture
def syncs():
    calls = trap.Trap(trap.FDATASYNC)
    yield calls
    calls.close()


def test_a_file_is_not_flushed_and_a_failed_flush_is_not_forgotten(syncs, own_target, tmp_path):
    target = own_target(reactors=1, prepare=syncs.install)
    failed, sound = (target.aio(sparse_file(tmp_path / name)) for name in ("failed", "sound"))
    subsystem = target.export(failed, sound)
    io = subsystem.connect().io_queue()
    io.write(0, DATA, nsid=2)
    with syncs.failing(trap.FDATASYNC, errno.EIO):
        assert io.status(nvme.flush(1)) == Status.WRITE_FAULT
        target.upgrade()
    assert io.statuses([nvme.flush(1), nvme.flush(2)]) == [Status.WRITE_FAULT, 0]
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    assert "may be lost" in target.rpc_error("bdev_aio_delete", name=failed).message


def test_injected_faults_go_on(own_target):
    target = own_target(reactors=1)
    disk = target.faulty(target.malloc())
    io = target.export(disk).connect().io_queue()
    target.inject(disk, "read", "nvme_failure", num=2, nvme_sct=2, nvme_sc=0x81)
    assert io.status(nvme.read(0, 1)) == Status.UNRECOVERED_READ_ERROR
    target.upgrade()
    assert [io.status(nvme.read(0, 1)) for _ in range(2)] == [Status.UNRECOVERED_READ_ERROR, 0]
    assert iostat(target)[disk]["io_error"]


def test_tidying_and_a_shallow_copy_go_on(own_target, disk_file, rng):
    target, data = own_target(), rng.randbytes(16 * CLUSTER)
    store, window, destination = Store(target, target.aio(disk_file)), Window(target), target.malloc()
    window.write(store.create("volume"), 0, data)
    store.snapshot("volume", "snapshot")
    ended = store.rpc("start_shallow_copy", src_lvol_name=store / "snapshot", dst_bdev_name=target.malloc())
    slow = target.delay(destination, write_us=200000)
    job = store.rpc("start_shallow_copy", src_lvol_name=store / "snapshot", dst_bdev_name=slow, force=True)
    copied = wait_until(
        lambda: store.rpc("check_shallow_copy", **job)["copied_clusters"], "the copy has begun"
    )
    store.rpc("inflate", name=store / "volume")
    target.upgrade()
    for kind in "avg_write", "p99_write":
        target.rpc("bdev_delay_update_latency", delay_bdev_name=slow, latency_type=kind, latency_us=0)

    def outcome(copy):
        state = store.rpc("check_shallow_copy", **copy)
        assert state["copied_clusters"] >= copied or copy is ended
        return state["state"] != "in progress" and state

    for copy in ended, job:
        state = wait_until(lambda copy=copy: outcome(copy), "the copy ends")
        assert (state["state"], state["copied_clusters"]) == ("complete", 16)
    assert iostat(target)[slow]["bytes_written"] == len(data), "nothing is copied twice"
    store.delete("snapshot")
    assert window.read(slow) == window.read(store / "volume") == data
    total = store.describe()["total_data_clusters"]
    wait_until(lambda: store.describe()["free_clusters"] == total - 16, "the snapshot's clusters are free")


def test_a_remote_disk_returns_unnoticed_while_other_disks_are_served(scripted, own_target):
    def hold_the_new_connection(link, command):
        if command.opcode == nvme.FABRICS and not command.qid:
            is_connecting.set()
            assert may_connect.wait(PATIENCE)

    near, is_connecting, may_connect = own_target(), threading.Event(), threading.Event()
    subsystem = near.export(*attach(near, scripted), near.malloc(), ana_reporting=True)
    controller, (early, late) = subsystem.connect(), on_two_reactors(subsystem)
    scripted.hang_up()
    wait_for_state(near, "enabled", resets=1)
    early.write(0, DATA)
    scripted.script = hold_the_new_connection
    with unnoticed(controller), ThreadPoolExecutor(1) as pool:
        upgrade = pool.submit(near.upgrade)
        try:
            assert is_connecting.wait(PATIENCE)
            assert scripted.io_commands()[-1].opcode == Io.FLUSH
            held = [(early, early.submit(nvme.write(1, DATA))), (early, early.submit(nvme.read(0, 1)))]
            late.write(0, DATA, nsid=2)
            controller.admin.run(nvme.keep_alive())
            assert early.is_quiet(0.5)  # which makes its write so old that a newer one would have it refused
            commands = nvme.write(2, DATA), nvme.flush(nvme.ALL_NAMESPACES)
            held += [(late, request) for request in late.submit_all(commands)]
            settle(late)
        finally:
            may_connect.set()
        assert [queue.wait(request).status for queue, request in held] == [0] * 4
        upgrade.result()
    assert scripted.disk.startswith(DATA * 3) and path(near)["resets"] == 1


def test_paths_and_discovered_controllers_return_under_load(own_target):
    far, near = own_target(reactors=1), own_target()
    exported = far.export(far.malloc(), ana_reporting=True)
    first = exported.address
    second = exported.listen()
    found = far.export(far.malloc())
    service = attachment(found, name="Found")
    del service["subnqn"]
    for address in first, second:
        attach(near, exported, trsvcid=str(address[1]), multipath="multipath")
    exported.rpc(
        "nvmf_subsystem_listener_set_ana_state",
        listen_address=listen_address(first),
        ana_state="inaccessible",
    )
    near.rpc("bdev_nvme_start_discovery", **service, wait_for_attach=True)
    (discovered,) = (name for name in described(near) if name.startswith("Found"))
    controller = near.export("Farn1", Store(near, discovered).create("volume"), ana_reporting=True).connect()
    loads = [Load(controller.io_queue(), model_of(nsid)) for nsid in (1, 2)]
    with unnoticed(controller), loads[0], loads[1]:
        for _ in range(2):
            near.upgrade()
            assert len(near.rpc("bdev_nvme_get_controllers", name="Far")[0]["ctrlrs"]) == 2
            for load in loads:
                load.wait_for_progress()


def test_a_controller_without_a_hostnqn_returns_as_the_same_host(own_target, target):
    near, far = own_target(reactors=1), target.export(target.malloc())
    io = near.export(*attach(near, far)).connect().io_queue()
    io.write(0, DATA)
    (before,) = far.controllers()
    near.upgrade()
    assert io.read(0, 1) == DATA
    assert {(row["hostnqn"], row["hostid"]) for row in far.controllers()} == {
        (before["hostnqn"], before["hostid"])
    }


def test_a_controller_that_does_not_flush_or_is_away_calls_it_off(scripted, own_target, disk_file):
    near = own_target(reactors=1)
    (remote,) = attach(
        near, scripted, fast_io_fail_timeout_sec=1, reconnect_delay_sec=1, ctrlr_loss_timeout_sec=-1
    )
    io = near.export(remote, Store(near, near.aio(disk_file)).create("volume")).connect().io_queue()
    io.write(0, DATA)
    scripted.hangs_up = True
    scripted.hang_up()
    assert re.search(f"bdev '{remote}'.*not flushed", called_off(near))
    io.write(0, DATA, nsid=2)
    scripted.disk[:BLOCK] = b"o" * BLOCK
    scripted.hangs_up = False
    wait_until(lambda: "may be lost" in near.log(), "the loss is found")
    wait_until(lambda: io.status(nvme.read(0, 1)) == 0, "the disk is back")
    near.upgrade()
    assert [io.status(nvme.flush()) for _ in range(2)] == [Status.WRITE_FAULT, 0]


@pytest.mark.parametrize("superblock", [False, True])
def test_arrays_return_with_no_resync(own_target, tmp_path, superblock):
    far, near = own_target(reactors=1), own_target()
    files = open_files(near, member_files(tmp_path, "a", "b", "c"))
    members = {
        "files": files[:2],
        "remote": [files[2], *attach(near, far.export(far.malloc()))],
        "ram": [near.malloc(), near.malloc()],
        "stripe": [near.malloc(), near.malloc()],
    }
    arrays = [
        Array(near, disks, "raid0" if name == "stripe" else "raid1", name, superblock=superblock)
        for name, disks in members.items()
    ]
    controller = near.export(
        Store(near, "files").create("volume"), *list(members)[1:], ana_reporting=True
    ).connect()
    io, models = controller.io_queue(), [model_of(nsid) for nsid in range(1, 5)]
    before = [mirror.wait_whole() for mirror in arrays[:3]]
    logged = len(near.log())
    with unnoticed(controller):
        for _ in range(2):
            for model in models:
                model.run_batch(io)
            near.upgrade()
    for model in models:
        model.verify(io)
    for mirror, old in zip(arrays, before, strict=False):
        new = mirror.describe()
        assert (new["degraded"], new["synced_bytes"], new["uuid"]) == (
            False,
            old["synced_bytes"],
            old["uuid"],
        )
        assert "process" not in new and mirror.scrub()["differing_blocks"] == 0
    assert "rebuilds" not in near.log()[logged:]


@pytest.mark.parametrize("in_ram", [False, True])
def test_a_rebuild_goes_on_where_it_was(own_target, tmp_path, rng, in_ram):
    target, data = own_target(reactors=1), rng.randbytes(MIB)
    files = member_files(tmp_path, "a", "b", "c", size=8 * MIB)
    old, lost, new = [target.malloc(8 * MIB) for _ in files] if in_ram else open_files(target, files)
    mirror = Array(target, [old, lost])
    io = target.export(mirror.name).connect().io_queue()
    volumes.write(io, 0, data)
    mirror.wait_whole()
    mirror.remove(lost)
    mirror.rpc("set_options", process_max_bandwidth_mb_sec=4)
    mirror.add(new)
    wait_until(
        lambda: iostat(target)[new]["bytes_read"] + iostat(target)[new]["bytes_written"] >= 3 * MIB,
        "it has begun",
    )
    target.upgrade()
    mirror.rpc("set_options", process_max_bandwidth_mb_sec=0)
    mirror.wait_whole()
    lacks = re.findall(r"lacks (\d+) of 8 regions", target.log())
    assert lacks[0] == "8" and all(int(regions) < 8 for regions in lacks[1:])
    mirror.remove(old)
    assert volumes.read(io) == data


@pytest.fixture
def vendor(own_target):
    return own_target(reactors=1, binary=BINARY.parents[1] / "test" / "vendor_tgt")


def test_a_programs_own_disks_are_opened_again_unless_that_would_lose_data(vendor):
    stacked = vendor.rpc("bdev_invert_create", name="I", base_bdev_name=vendor.malloc())
    named = vendor.rpc("bdev_probe_create", name="Named", identity="serial 1", has_cache=True)
    controller = vendor.export(stacked, named, ana_reporting=True).connect()
    io = controller.io_queue()
    io.write(0, DATA)
    for name, params, cause in (
        ("Volatile", {}, "lose its data"),
        ("Failing", {"identity": "serial 2", "close_fails": True}, "may be lost"),
    ):
        vendor.rpc("bdev_probe_create", name=name, **params)
        assert re.search(f"bdev '{name}'.*{cause}", called_off(vendor))
        io.write(0, DATA, nsid=2)
        (vendor.rpc_error if params else vendor.rpc)("bdev_probe_delete", name=name)
    with unnoticed(controller):
        vendor.upgrade()
    io.write(0, DATA, nsid=2)
    assert io.read(0, 1) == DATA


def test_a_close_that_hangs_calls_it_off_and_the_disk_comes_back(vendor, tmp_path):
    hang = tmp_path / "hang"
    disk = vendor.rpc("bdev_probe_create", name="P", identity="serial", hang_file=str(hang))
    io = vendor.export(disk, vendor.malloc()).connect().io_queue()
    hang.touch()
    try:
        assert "bdev 'P': it has not closed in time" in called_off(vendor)
        io.write(0, DATA, nsid=2)
        assert "still closing" in called_off(vendor)
    finally:
        hang.unlink()
    wait_until(lambda: io.status(nvme.write(0, DATA)) == 0, "the disk is open again")
