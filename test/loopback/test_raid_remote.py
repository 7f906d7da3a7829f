"""Mirrors with a remote member. test/network/test_mirror.py has the cut link and the whole takeover."""

import errno
import signal
from concurrent.futures import ThreadPoolExecutor

from harness import nvme
from harness.arrays import Array, member_files
from harness.host import HOST_NQN
from harness.remote import attach
from harness.target import nvlane_client
from harness.util import wait_until

DATA = b"d" * 512
TAKEN_OVER = 0x7E0


def test_unflushed_writes_that_the_far_machine_has_lost_are_copied_again(start_target, tmp_path):
    files = member_files(tmp_path, "near", "far")
    far, near = start_target(reactors=1), start_target(reactors=1)
    member = far.export(far.faulty(far.aio(files["far"], name="far")))
    attach(near, member)
    slow = near.delay(near.aio(files["near"]), read_us=2000)  # so that reads prefer the remote member
    array = Array(near, ["Farn1", slow])
    queue = near.export(array.name).connect().io_queue()
    array.wait_whole()
    far.inject("EE_far", "flush", num=1000)
    queue.write(0, DATA)

    far.kill()
    with files["far"].open("r+b") as file:
        file.write(bytes(512))
    far = start_target(reactors=1)
    far.export(far.faulty(far.aio(files["far"], name="far")), address=member.address, nqn=member.nqn)
    assert all(queue.read(0, 1) == DATA for _ in range(20))
    queue.run(nvme.flush())
    wait_until(lambda: files["far"].read_bytes()[:512] == DATA, "the write is copied again")
    array.wait_whole()
    near.close_hosts()
    near.stop()


def test_a_takeover_waits_for_writes_and_leaves_the_namespace_as_it_was_described(restart, disk_file):
    target = restart()
    subsystem = target.export()
    member = target.faulty(target.aio(disk_file, name="file"))
    subsystem.add_namespace(member, nsid=3, eui64="0123456789ABCDEF", no_auto_visible=True)
    subsystem.rpc("nvmf_ns_add_host", nsid=3, host=HOST_NQN)
    controller = subsystem.connect()
    descriptors = controller.admin.run(nvme.identify(nvme.Cns.DESCRIPTORS, nsid=3)).data
    target.inject(member, "write")
    io = controller.io_queue()
    io.submit(nvme.write(0, DATA, nsid=3))
    io.read(8, 1, nsid=3)  # so the disk has the write
    with ThreadPoolExecutor() as pool:
        call = pool.submit(target.cli, nvlane_client(), f"bdev_raid_take_over {member}")
        wait_until(target.waiting, "the namespace drains")
        assert not call.done()
        target.rpc("bdev_error_resume_pending", name=member)
        call.result()
    assert not target.rpc("bdev_get_bdevs", name=member)[0]["claimed"]

    subsystem.target = target = restart()
    controller = subsystem.connect()
    assert controller.admin.run(nvme.identify(nvme.Cns.DESCRIPTORS, nsid=3)).data == descriptors
    commands = [nvme.read(0, 1, nsid=3), nvme.write(1, DATA, nsid=3), nvme.flush(nsid=3)]
    assert controller.io_queue().statuses(commands) == [TAKEN_OVER] * 3
    assert disk_file.read_bytes()[:1024] == DATA + bytes(512)

    before = target.configuration()
    for name in member, f"{member}_taken0":
        assert "nothing to take over" in target.rpc_error("bdev_raid_take_over", name=name).message
    assert target.rpc_error("bdev_raid_take_over", name="none").code == -errno.ENODEV
    assert target.configuration() == before
    target.close_hosts()


def test_an_old_configuration_does_not_undo_a_takeover(start_target, disk_file):
    target = start_target(reactors=1)
    target.export(target.aio(disk_file, name="member"))
    target.rpc("bdev_raid_take_over", name="member")
    Array(target, ["member", "removed_base_bdev_1"])
    target.kill()

    target = start_target(reactors=1)
    subsystem, namespace = target.export(), {"bdev_name": target.aio(disk_file, name="member")}
    refusal = target.rpc_error("nvmf_subsystem_add_ns", nqn=subsystem.nqn, namespace=namespace)
    assert "has been taken over" in refusal.message
    Array(target, ["member", "removed_base_bdev_1"]).delete()
    subsystem.add_namespace("member")


def test_a_mirror_with_no_io_learns_of_a_takeover(start_target, target):
    """Otherwise it would go on serving reads from its own member."""
    near, member = start_target(reactors=1), target.export(target.malloc(name="member"))
    attach(near, member, fast_io_fail_timeout_sec=600)
    array = Array(near, [near.malloc(), "removed_base_bdev_1"])
    array.add(near.delay("Farn1"))  # a rebuild leaves no bit set, for which a flush would follow
    array.wait_whole()
    near.process.send_signal(signal.SIGSTOP)
    try:
        target.rpc("bdev_raid_take_over", name="member")
    finally:
        near.process.send_signal(signal.SIGCONT)
    assert array.wait_message("taken it over")["state"] == "offline"
    near.stop()
