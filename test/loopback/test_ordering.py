"""An old write never lands after a new one."""

import signal

import pytest
from harness import nvme
from harness.util import wait_until


@pytest.mark.parametrize("ending", ["reset", "close"])
@pytest.mark.parametrize("earlier_commands", [0, 200])  # after many, the old path is read as a lone socket
def test_commands_of_a_connection_that_the_host_gave_up_are_not_run(start_target, ending, earlier_commands):
    target = start_target(reactors=1)
    subsystem = target.export(target.malloc())
    new_path, old_path = subsystem.connect().io_queue(), subsystem.connect().io_queue()
    for _ in range(earlier_commands):
        old_path.read(0, 1)
    target.process.send_signal(signal.SIGSTOP)  # a reactor that has fallen behind
    try:
        wait_until(
            lambda: all(" T " in path.read_text() for path in target.proc("task").glob("*/stat")), "it stops"
        )
        new_path.submit(nvme.flush())  # puts this path first in the reactor's next turn
        old_path.submit(nvme.write(0, b"O" * 512))
        getattr(old_path, ending)()
        newer = new_path.submit(nvme.write(0, b"N" * 512))
    finally:
        target.process.send_signal(signal.SIGCONT)
    new_path.finish(newer)
    wait_until(lambda: target.connection_count() == 3, "the old path is gone")
    assert new_path.read(0, 1) == b"N" * 512
