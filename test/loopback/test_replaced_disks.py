"""The state file knows which file or device each disk was, and another one is served only on purpose."""

import shutil

import pytest
from harness import nvme
from harness.remote import attach
from harness.restarts import marked_file
from harness.util import wait_until

CHOSEN = "3d1f6a52-9c0b-4e7d-a1b8-5f2e7c9d0a46"


def swap(one, other):
    aside = one.rename(one.with_suffix(".aside"))
    other.rename(one)
    aside.rename(other)


def first_byte(subsystem):
    return subsystem.connect().io_queue().read(0, 1)[:1]


def is_held(subsystem):
    io = subsystem.connect().io_queue()
    io.submit(nvme.read(0, 1))
    return io.is_quiet(0.3)


@pytest.mark.parametrize("options", [{}, {"uuid": CHOSEN}], ids=["derived UUID", "chosen UUID"])
@pytest.mark.parametrize("kind", ["aio", "uring"])
def test_swapped_files_are_not_served_until_they_are_swapped_back(restart, tmp_path, kind, options):
    files = [marked_file(tmp_path / f"{mark}.img", mark.encode()) for mark in "AB"]
    target = restart()
    create = getattr(target, kind)
    a, b = target.export(create(files[0], name="a", **options)), target.export(create(files[1], name="b"))
    swap(*files)
    a.target = b.target = target = restart()
    assert is_held(a) and is_held(b)
    assert target.waiting()["bdev a"] == "replaced" and "bdev_accept_replacement" in target.log()
    again = {"name": "a", "filename": str(files[0]), **options}
    assert target.rpc_error(f"bdev_{kind}_create", **again).reason == "replaced"
    swap(*files)
    assert (first_byte(a), first_byte(b)) == (b"A", b"B")


def test_a_file_restored_from_a_backup_is_accepted_on_purpose(restart, tmp_path):
    path = marked_file(tmp_path / "disk.img", b"A")
    target = restart()
    subsystem = target.export(target.aio(path, name="disk"))
    identifiers = subsystem.connect().identifiers()
    assert "being served" in target.rpc_error("bdev_accept_replacement", name="disk").message
    target.kill()
    backup = shutil.copy(path, tmp_path / "backup.img")
    path.unlink()
    target = restart()
    assert target.rpc_error("bdev_accept_replacement", name="disk").reason == "not_found"
    backup.rename(path)
    wait_until(lambda: target.waiting()["bdev disk"] == "replaced", "the copy is noticed")
    subsystem.target = target
    target.rpc("bdev_accept_replacement", name="disk")
    assert first_byte(subsystem) == b"A" and subsystem.connect().identifiers() == identifiers
    assert not restart().waiting()


def test_a_file_that_has_grown_or_been_written_is_the_same_file(restart, tmp_path):
    path = marked_file(tmp_path / "disk.img", b"A")
    target = restart()
    subsystem = target.export(target.aio(path))
    target.kill()
    with path.open("r+b") as file:
        file.write(b"B" * 512)
        file.truncate(8 << 20)
    path.chmod(0o640)
    subsystem.target = restart()
    assert first_byte(subsystem) == b"B" and subsystem.connect().namespace().nsze == (8 << 20) // 512


def test_another_namespace_behind_a_controller_is_not_served(restart, start_target, tmp_path):
    far_target = start_target()
    far = far_target.export(far_target.aio(marked_file(tmp_path / "a.img", b"A")))
    near = restart()
    exported = near.export(*attach(near, far))
    near.kill()
    far.rpc("nvmf_subsystem_remove_ns", nsid=1)
    far.add_namespace(far_target.aio(marked_file(tmp_path / "b.img", b"B")))
    exported.target = near = restart()
    assert is_held(exported) and near.waiting()["bdev Farn1"] == "replaced"
    near.rpc("bdev_accept_replacement", name="Farn1")
    assert first_byte(exported) == b"B"
    assert not restart().waiting()
