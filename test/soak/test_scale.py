"""1,024 subsystems and 4,096 connections work. test/bench/scale.py shows how long they take."""

import json

from harness import nvme
from harness.fleet import Fleet, allow_descriptors
from harness.nvme import Log
from harness.util import KIB, wait_until

SUBSYSTEMS, IO_QUEUES = 1024, 3
CONNECTIONS = SUBSYSTEMS * (1 + IO_QUEUES)


def discovered(subsystem):
    with subsystem.discovery() as discovery:
        count = discovery.discovery_header().numrec
        log = b"".join(
            discovery.log(Log.DISCOVERY, 128 * KIB, at * KIB, 0) for at in range(1, count + 1, 128)
        )
    *names, last = (nvme.unpack(nvme.DISCOVERY_ENTRY, log[n * KIB :][:KIB]).subnqn for n in range(count))
    assert last == nvme.DISCOVERY_NQN
    return names


def test_every_connection_of_every_subsystem_reaches_its_own_disk(start_target, tmp_path):
    allow_descriptors(CONNECTIONS)
    target = start_target()
    target.rpc("nvmf_create_transport", trtype="tcp")
    descriptors = len(target.open_files())
    fleet = Fleet(target, SUBSYSTEMS, kind="malloc")
    fleet.create()
    names = [subsystem.nqn for subsystem in fleet.subsystems]
    assert discovered(fleet.subsystems[0]) == names

    controllers = [subsystem.connect() for subsystem in fleet.subsystems]
    queues = [(controller, controller.io_queue()) for controller in controllers for _ in range(IO_QUEUES)]
    wait_until(lambda: target.connection_count() == CONNECTIONS, "all are counted")

    def block(controller, qid):
        return f"{controller.subnqn} {qid}".encode().ljust(512, b".")

    writes = [(io, io.submit(nvme.write(io.qid, block(controller, io.qid)))) for controller, io in queues]
    for io, request in writes:
        io.finish(request)
    reads = [io.submit(nvme.read(1, IO_QUEUES)) for _, io in queues]
    for (controller, io), request in zip(queues, reads, strict=True):
        assert io.finish(request).data == b"".join(block(controller, qid + 1) for qid in range(IO_QUEUES))

    configuration = target.configuration()
    fleet.delete()
    for _, io in queues:
        io.wait_closed()
    wait_until(lambda: len(target.open_files()) <= descriptors, "the sockets are closed")
    target.stop()

    (saved := tmp_path / "saved.json").write_text(json.dumps(configuration))
    last = fleet.subsystems[-1]
    last.target = start_target("-c", saved)
    assert last.target.configuration() == configuration and discovered(last) == names
    assert last.connect().io_queue().read(0, 1) == bytes(512)
