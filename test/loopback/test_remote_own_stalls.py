"""A stall of the daemon, or of one reactor, is not held against a remote controller."""

import time

from harness import nvme
from harness.nvme import Admin
from harness.remote import attach, path, queue_to, wait_for_state
from harness.stalls import process_stalled, reactor_stalled
from harness.util import wait_until

LIMIT = 2  # seconds
DATA = b"d" * 512


def keep_alives(far):
    return sum(command.is_admin(Admin.KEEP_ALIVE) for command in far.commands)


def test_a_stalled_reactor_stops_no_keep_alive_and_makes_no_command_overdue(scripted, own_target):
    near = own_target(reactors=1)
    timeouts = {"timeout_us": LIMIT * 1_000_000, "keep_alive_timeout_ms": LIMIT * 1500}
    near.rpc("bdev_nvme_set_options", action_on_timeout="reset", **timeouts)
    queue = queue_to(near, scripted)
    scripted.script = lambda _, command: b"" if command.qid else None
    write = queue.submit(nvme.write(0, DATA))
    wait_until(scripted.io_commands, "the write is outstanding")
    with reactor_stalled(near, 0):
        link = scripted.links[-1]
        with link.lock:
            link.answer(scripted.io_commands()[0])
            link.flush()
        scripted.script = lambda *_: None
        # Each time that the monitor wakes, it waits for the reactor. Keep Alives must go on all the same.
        before = keep_alives(scripted)
        wait_until(lambda: keep_alives(scripted) > before + LIMIT + 1, "one has come each second")
    queue.finish(write)
    queue.write(0, DATA)
    assert (path(near)["state"], path(near)["resets"]) == ("enabled", 0)


def test_a_stall_during_an_outage_fails_no_io(scripted, own_target):
    near = own_target(reactors=1)
    (disk,) = attach(near, scripted, fast_io_fail_timeout_sec=LIMIT, ctrlr_loss_timeout_sec=LIMIT)
    queue = near.export(disk).connect().io_queue()
    scripted.script = lambda _, command: b"" if command.qid else None
    write = queue.submit(nvme.write(0, DATA))
    wait_until(scripted.io_commands, "the write is outstanding")
    known, scripted.silent = len(scripted.links), True
    scripted.hang_up()
    wait_until(lambda: len(scripted.links) > known, "the host tries again")
    with process_stalled(near):
        scripted.script, scripted.silent = lambda *_: None, False
        scripted.hang_up()
        time.sleep(LIMIT + 0.2)
    queue.finish(write)
    wait_for_state(near, "enabled")
