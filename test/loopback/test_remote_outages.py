"""The initiator while its target is silent or away."""

import time

import pytest
from harness import nvme
from harness.nvme import Admin, Cns, Status
from harness.remote import PATH_ERROR, attach, outgoing_descriptors, path, queue_to, refusal, wait_for_state
from harness.util import wait_until

DATA = b"d" * 512
# Far beyond the harness's patience: a test that waits for one step of connecting fails.
ENDLESS = {"fabrics_connect_timeout_us": 600_000_000}


def fall_silent(far):
    """Ends the connections, and returns once the host waits for an answer on a new one."""
    known = len(far.links)
    far.silent = True
    far.hang_up()
    wait_until(lambda: len(far.links) > known, "the host tries again")


def come_back(far):
    far.silent = False
    far.hang_up()


def keep_alives(far):
    return sum(command.is_admin(Admin.KEEP_ALIVE) for command in far.commands)


def test_keep_alive_is_sent_and_finds_a_silent_target(scripted, near):
    near.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=500, bdev_retry_count=-1)
    queue = queue_to(near, scripted)
    assert scripted.commands[0].dwords[2] == 500
    wait_until(lambda: keep_alives(scripted) >= 2, "Keep Alives come")
    scripted.silent = True
    write = queue.submit(nvme.write(0, DATA))
    wait_for_state(near, "resetting")
    come_back(scripted)
    queue.finish(write)
    assert scripted.disk[:512] == DATA


def test_keep_alive_goes_on_during_a_slow_scan(scripted, near):
    near.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=1500)
    scripted.script = lambda _, command: time.sleep(0.5) if command.identifies(Cns.CONTROLLER) else None
    attach(near, scripted)
    scan_ends = [command.identifies(Cns.NAMESPACE) for command in scripted.commands].index(True)
    assert any(command.is_admin(Admin.KEEP_ALIVE) for command in scripted.commands[:scan_ends])


def test_a_controller_is_given_up_and_attached_again(scripted, near):
    params = {"ctrlr_loss_timeout_sec": 1, **ENDLESS}
    queue = queue_to(near, scripted, **params)
    began = time.monotonic()
    fall_silent(scripted)
    assert queue.status(nvme.write(0, DATA)) == PATH_ERROR
    assert time.monotonic() - began >= 1 and path(near)["state"] == "failed"
    assert not outgoing_descriptors(near, scripted)
    come_back(scripted)
    assert "attach it as it was" in refusal(near, scripted, ddgst=True, **params)
    assert attach(near, scripted, **params) == ["Farn1"]
    assert queue.read(0, 1) == bytes(512)


def test_io_fails_fast_while_reconnecting_goes_on(scripted, near):
    queue = queue_to(near, scripted, fast_io_fail_timeout_sec=1, ctrlr_loss_timeout_sec=-1, **ENDLESS)
    began = time.monotonic()
    fall_silent(scripted)
    assert queue.status(nvme.write(0, DATA)) == PATH_ERROR
    assert time.monotonic() - began >= 1 and path(near)["state"] == "resetting"
    assert queue.status(nvme.read(0, 1)) == PATH_ERROR
    come_back(scripted)
    wait_for_state(near, "enabled")
    assert queue.read(0, 1) == bytes(512)


def hold_a_write_through_a_failed_attempt(far, queue):
    """Returns the write, once the first attempt to reconnect has been turned down."""
    far.script = lambda _, command: b"" if command.qid else None
    write = queue.submit(nvme.write(0, DATA))
    wait_until(far.io_commands, "the write is outstanding")
    far.script = lambda *_: None
    known, far.hangs_up = len(far.links), True
    far.hang_up()
    wait_until(lambda: len(far.links) > known, "the first attempt has failed")
    far.hangs_up = False
    return write


def test_attempts_keep_their_distance(scripted, near):
    queue = queue_to(near, scripted, reconnect_delay_sec=1, fast_io_fail_timeout_sec=3600)
    began = time.monotonic()
    queue.finish(hold_a_write_through_a_failed_attempt(scripted, queue))
    assert time.monotonic() - began >= 1 and scripted.disk[:512] == DATA


def test_held_io_costs_no_wakeups(scripted, near):
    def sleeps():
        lines = [line for task in near.proc("task").iterdir() for line in (task / "status").open()]
        return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary"))

    def is_asleep():
        before = sleeps()
        time.sleep(0.3)
        return sleeps() - before < 10

    # The outage lasts until this test ends it, however slow the machine is.
    queue = queue_to(near, scripted, reconnect_delay_sec=3600, fast_io_fail_timeout_sec=3600)
    write = hold_a_write_through_a_failed_attempt(scripted, queue)
    wait_until(is_asleep, "the daemon sleeps")
    assert path(near)["state"] == "resetting" and queue.is_quiet()
    near.rpc("bdev_nvme_reset_controller", name="Far")
    queue.finish(write)


def test_a_command_that_always_times_out_fails_after_its_retries(scripted, near):
    near.rpc("bdev_nvme_set_options", timeout_us=20000, action_on_timeout="reset", bdev_retry_count=2)
    scripted.script = lambda _, command: b"" if command.qid else None
    assert queue_to(near, scripted).status(nvme.read(0, 1)) == Status.INTERNAL_ERROR
    assert 1 <= len(scripted.io_commands()) <= 3
    wait_for_state(near, "enabled", resets=3)


@pytest.mark.parametrize("step", ["handshake", "Identify"])
def test_detach_does_not_wait_for_an_attempt(scripted, near, step):
    attach(near, scripted, **ENDLESS)
    if step == "handshake":
        fall_silent(scripted)
    else:
        scripted.script = lambda _, command: b"" if command.identifies(Cns.CONTROLLER) else None
        scripted.hang_up()
        wait_until(lambda: scripted.commands[-1].identifies(Cns.CONTROLLER), "the host waits for Identify")
    near.rpc("bdev_nvme_detach_controller", name="Far")
    assert not near.rpc("bdev_get_bdevs") and not outgoing_descriptors(near, scripted)


def test_sigterm_does_not_wait_for_an_attempt(scripted, start_target):
    near = start_target()
    attach(near, scripted, ctrlr_loss_timeout_sec=-1, **ENDLESS)
    near.export("Farn1")
    fall_silent(scripted)
    near.stop()
    assert near.process.returncode == 0


def test_sigterm_waits_for_held_io_to_end(scripted, start_target):
    near = start_target()
    queue = queue_to(near, scripted, **ENDLESS)
    fall_silent(scripted)
    queue.submit(nvme.write(0, DATA))
    assert queue.status(nvme.read(1 << 40, 1)) == Status.LBA_OUT_OF_RANGE  # so the write has been taken
    near.close_hosts()
    near.process.terminate()
    come_back(scripted)
    assert near.wait_exit() == 0 and scripted.disk[:512] == DATA
