"""Asynchronous events and the changed-namespace log."""

import os

from harness import nvme
from harness.nvme import EVENT_NAMESPACES, NOTICE_NAMESPACES, Log, Status
from harness.util import MIB


def changed(controller, **options):
    return nvme.nsid_list(controller.log(Log.CHANGED_NAMESPACES, 4096, **options))


def is_held(controller, request):
    controller.admin.is_quiet()  # time for a wrong event to arrive
    controller.admin.run(nvme.keep_alive())
    return request.status is None


def test_a_new_namespace_is_announced_to_every_controller(target, subsystem):
    controllers = [subsystem.connect() for _ in range(3)]
    requests = [controller.watch(NOTICE_NAMESPACES) for controller in controllers]
    subsystem.add_namespace(target.malloc(), nsid=5)
    for controller, request in zip(controllers, requests, strict=True):
        assert controller.admin.finish(request).result == EVENT_NAMESPACES
        assert controller.active_namespaces() == [1, 5]
        assert changed(controller) == [5]
        assert changed(controller) == []


def test_a_removed_namespace_is_announced(subsystem, controller):
    request = controller.watch(NOTICE_NAMESPACES)
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    assert controller.admin.finish(request).result == EVENT_NAMESPACES
    assert (changed(controller), controller.active_namespaces()) == ([1], [])


def test_a_resized_null_disk_is_announced(target):
    subsystem = target.export(target.null())
    controller = subsystem.connect()
    io, request = controller.io_queue(), controller.watch(NOTICE_NAMESPACES)
    target.rpc("bdev_null_resize", name=subsystem.bdevs[0], new_size=8)
    assert controller.admin.finish(request).result == EVENT_NAMESPACES
    assert (changed(controller), controller.namespace().nsze) == ([1], 16384)
    assert io.read(16383, 1) == bytes(512)


def test_a_grown_file_is_announced_after_a_rescan(target, disk_file):
    subsystem = target.export(target.aio(disk_file))
    controller = subsystem.connect()
    io, request = controller.io_queue(), controller.watch(NOTICE_NAMESPACES)
    identifiers = controller.identifiers()
    os.truncate(disk_file, 8 * MIB)
    target.rpc("bdev_aio_rescan", name=subsystem.bdevs[0])
    assert controller.admin.finish(request).result == EVENT_NAMESPACES
    assert (controller.namespace().nsze, controller.identifiers()) == (16384, identifiers)
    io.write(16383, b"e" * 512)
    assert disk_file.read_bytes()[-512:] == b"e" * 512


def test_an_event_waits_for_a_request(target, subsystem, controller):
    controller.set_feature(nvme.Feature.EVENT_CONFIG, NOTICE_NAMESPACES)
    subsystem.add_namespace(target.null())
    assert controller.admin.run(nvme.async_event()).result == EVENT_NAMESPACES


def test_notices_that_are_off_are_not_sent(target, subsystem, controller):
    request = controller.watch(0)
    subsystem.add_namespace(target.null())
    assert is_held(controller, request)


def test_changes_to_another_subsystem_are_not_announced(target, controller):
    request = controller.watch(NOTICE_NAMESPACES)
    target.export(target.null())
    assert is_held(controller, request)


def test_notices_are_masked_until_the_log_is_read_without_retaining(target, subsystem, controller):
    first = controller.watch(NOTICE_NAMESPACES)
    subsystem.add_namespace(target.null(), nsid=9)
    controller.admin.finish(first)
    second = controller.admin.submit(nvme.async_event())
    subsystem.add_namespace(target.null(), nsid=4)
    assert is_held(controller, second)
    assert changed(controller, retain_event=True) == [4, 9]
    assert is_held(controller, second)

    changed(controller)
    subsystem.add_namespace(target.null(), nsid=6)
    assert controller.admin.finish(second).result == EVENT_NAMESPACES


def test_four_requests_are_held_and_an_event_completes_one(target, subsystem, controller):
    held = [controller.watch(NOTICE_NAMESPACES) for _ in range(4)]
    assert controller.admin.status(nvme.async_event()) == Status.EVENT_LIMIT_EXCEEDED
    subsystem.add_namespace(target.null())
    controller.admin.step()
    assert sum(is_held(controller, request) for request in held) == 3


def test_a_reset_frees_the_held_requests(controller):
    for _ in range(4):
        controller.watch(NOTICE_NAMESPACES)
    controller.disable()
    controller.enable()
    assert is_held(controller, controller.watch(NOTICE_NAMESPACES))
