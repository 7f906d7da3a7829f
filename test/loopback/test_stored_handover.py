"""Every release must take over from the record that the first one with framework_upgrade wrote.

The test plays that release: it makes the descriptors, and is the host at the other end of the sockets. Run as a
program, with test/ in PYTHONPATH and a path, this records the same scene with today's daemon, for a new version of the format.
"""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

from harness import nvme, pdu, sharing
from harness.handover import Descriptor, decode, encode, meddler, places
from harness.host import Queue
from harness.nvme import Status
from harness.restarts import marked_file
from harness.target import BINARY, Subsystem, Target
from harness.util import DATA, KIB, MIB, PATIENCE

NQN = "nqn.2026-01.org.example:stored"
RESERVATION_KEY, DIGESTS = 0x1234, 3
WRITE = nvme.write(8, bytes(range(256)) * 8)
WRITE_CID, EVENT_CID, CUT = 77, 78, 700


def record_scene(path):
    with Target(reactors=1) as target:
        disk = marked_file(target.directory / "disk.img", b"f")
        subsystem = target.export(target.malloc(64 * KIB, name="ram"), target.aio(disk, name="file"), nqn=NQN)
        controller = subsystem.connect(digests=DIGESTS)
        io = controller.io_queue()
        controller.set_feature(nvme.Feature.EVENT_CONFIG, nvme.NOTICE_NAMESPACES)
        controller.admin.submit(nvme.async_event(), cid=EVENT_CID)
        controller.identify()
        io.run(sharing.register(RESERVATION_KEY))
        write = io.submit(WRITE, withhold=True, cid=WRITE_CID)
        io.send(io.data_pdus(write, io.wait_r2t(write))[0][:CUT])
        time.sleep(0.5)
        target.upgrade(
            path=meddler(
                target.directory / "program", BINARY, on_exec=f"Path({path!r}).write_bytes(encode(record))"
            )
        )
        target.close_hosts()


def move_to_now(record):
    """A number that is within a minute of the pause is an instant."""
    then = record["upgrade"]["paused_at"]
    for holder, key in places(record):
        if isinstance(holder[key], int) and abs(holder[key] - then) < 60e9:
            holder[key] += time.monotonic_ns() - then - 10**9


def test_the_stored_record_is_restored(tmp_path):
    record, target = decode((DATA / "handover-version-1.bin").read_bytes()), Target(reactors=1)
    move_to_now(record)
    with ExitStack() as stack:

        def kept(file):
            return Descriptor(stack.enter_context(file).fileno())

        listener = socket.create_server(("127.0.0.1", 0))
        address, disk = listener.getsockname(), marked_file(tmp_path / "disk.img", b"f")
        connections = record["connections"]["reactors"][0]
        ram, file = record["disks"]["bdevs"]
        changes = {connections[0]["trsvcid"]: str(address[1]), file["filename"]: str(disk)}
        for holder, key in places(record):
            if isinstance(holder[key], str) and key != "state":
                holder[key] = changes.get(holder[key], holder[key])
        state = re.sub(r'"identity":"[^"]*",', "", record["config"]["state"])
        record["config"]["state"] = re.sub(
            r'"([^"]*)"', lambda text: f'"{changes.get(text[1], text[1])}"', state
        )

        queues = {}
        for connection in connections:
            queue = queues[connection["queue"]["qid"]] = target.keep(Queue(address, handshake=False))
            queue.qid, queue.flow_control, queue.max_h2c_data = connection["queue"]["qid"], False, 128 * KIB
            queue.framer = pdu.Framer(DIGESTS)
            accepted = listener.accept()[0]
            accepted.setblocking(False)
            connection["socket"] = kept(accepted)
        listener.setblocking(False)
        record["connections"]["listeners"] = [kept(listener)]

        memory = open(os.memfd_create("ram"), "r+b", buffering=0)  # noqa: SIM115
        memory.truncate(1 << 60)
        os.pwrite(memory.fileno(), b"r" * 2 * MIB, ram["memory_offset"])
        record["disks"]["memory_files"][0]["file"] = kept(memory)
        file["file"] = kept(disk.open("r+b"))

        server = socket.create_server(str(target.socket_path), family=socket.AF_UNIX)
        client, served = socket.socketpair()
        server.setblocking(False)
        served.setblocking(False)
        record["rpc"] |= {
            "path": str(target.socket_path),
            "socket": kept(server),
            "lock": kept((tmp_path / "lock").open("w")),
        }
        record["rpc"]["clients"][0]["socket"] = kept(served)
        for name in ("program", "keeper_pid", "keeper_pipe"):
            del record["upgrade"][name]

        (tmp_path / "record").write_bytes(encode(record))
        handed = [kept((tmp_path / "record").open("rb"))]
        handed += [holder[key] for holder, key in places(record) if isinstance(holder[key], Descriptor)]
        argv = ["sh", "-c", f'NVL_HANDOVER=$$:{handed[0]} exec "$@"', "sh", *target.argv]
        with (target.directory / "log").open("wb") as log:
            target.process = subprocess.Popen(argv, pass_fds=handed, stderr=log)
    try:
        client.settimeout(PATIENCE)
        with client, client.makefile() as replies:
            result = json.loads(replies.readline())["result"]
        assert (result["old_version"], result["closed_count"]) == ("0.1.0", 0) and "warning" not in result
        check_scene(Subsystem(target, NQN, address), queues[0], queues[1], ram["uuid"])
        target.close_hosts()
    finally:
        print(target.log())
        target.stop()


def check_scene(subsystem, admin, io, ram_uuid):
    write, _ = io.prepare(WRITE, withhold=True, cid=WRITE_CID)
    io.send(io.framer.h2c_data(WRITE_CID, 0, 0, WRITE.data, last=True)[CUT:])
    assert io.wait(write).status == Status.SUCCESS
    assert io.read(7, 5) == b"r" * 512 + WRITE.data and io.read(0, 1, 2) == b"f" * 512
    assert subsystem.target.rpc("bdev_get_bdevs", name="ram")[0]["uuid"].replace("-", "") == ram_uuid.hex()
    assert RESERVATION_KEY.to_bytes(8, "little") in io.run(sharing.report_command()).data
    event, _ = admin.prepare(nvme.async_event(), cid=EVENT_CID)
    subsystem.add_namespace(subsystem.target.null())
    assert admin.finish(event).result == nvme.EVENT_NAMESPACES


if __name__ == "__main__":
    record_scene(sys.argv[1])
