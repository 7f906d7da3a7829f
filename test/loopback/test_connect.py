"""The Connect command: who may connect, and what a refusal says."""

import pytest
from harness import nvme
from harness.host import HOST_NQN, CommandFailed
from harness.nvme import Cns, Property, Status
from harness.util import wait_until

OTHER_HOST = "nqn.2025-01.org.example:other"
TRANSPORT = {"max_io_qpairs_per_ctrlr": 4, "max_queue_depth": 128, "max_aq_depth": 32}

# Dword 0 of a refusal: the parameter's offset, and whether that is in the data or the command.
IN_DATA = 1 << 16
QID, SQSIZE = 42, 44
HOSTID, CNTLID, SUBNQN, HOSTNQN = IN_DATA, IN_DATA | 16, IN_DATA | 256, IN_DATA | 512


def admin_connect(subsystem, **changes):
    return nvme.connect(**{"subnqn": subsystem.nqn, "hostnqn": HOST_NQN, "hostid": b"h" * 16} | changes)


def blamed_parameter(subsystem, command):
    request = subsystem.queue().execute(command)
    assert request.status == Status.CONNECT_BAD_PARAMETER
    return request.result


def refusal(subsystem, **options):
    with pytest.raises(CommandFailed) as failure:
        subsystem.connect(**options)
    return failure.value.status


@pytest.mark.parametrize(
    ("changes", "parameter"),
    [
        ({"subnqn": "nqn.2025-01.org.example:absent"}, SUBNQN),
        ({"subnqn": "n" * 256}, SUBNQN),
        ({"hostnqn": "n" * 256}, HOSTNQN),
        ({"cntlid": 1}, CNTLID),
        ({"entries": 1}, SQSIZE),
        ({"entries": 4096}, SQSIZE),
    ],
    ids=["unknown subsystem", "endless subnqn", "endless hostnqn", "static", "empty", "deep"],
)
def test_a_bad_admin_connect_names_the_parameter(subsystem, changes, parameter):
    assert blamed_parameter(subsystem, admin_connect(subsystem, **changes)) == parameter
    assert subsystem.controllers() == []


@pytest.mark.parametrize(
    ("changes", "parameters"),
    [
        ({"cntlid": 0x7777}, {CNTLID}),
        ({"cntlid": nvme.ANY_CONTROLLER}, {CNTLID}),
        ({"hostnqn": OTHER_HOST}, {HOSTNQN, CNTLID}),
        ({"hostid": b"o" * 16}, {HOSTID, CNTLID}),
        ({"qid": 5}, {QID}),
        ({"qid": 0xFFFF}, {QID}),
        ({"entries": 1}, {SQSIZE}),
        ({"entries": 130}, {SQSIZE}),
    ],
    ids=[
        "unknown controller",
        "any controller",
        "other host",
        "other id",
        "qid",
        "last qid",
        "empty",
        "deep",
    ],
)
def test_a_bad_io_connect_names_the_parameter(subsystem, controller, changes, parameters):
    assert blamed_parameter(subsystem, controller.connect_command(**{"qid": 1} | changes)) in parameters
    assert [row["qid"] for row in subsystem.qpairs()] == [0]


def test_an_io_queue_cannot_join_a_controller_of_another_subsystem(target, subsystem, controller):
    other = target.export(target.malloc(), address=subsystem.address)
    assert blamed_parameter(other, controller.connect_command(qid=1, subnqn=other.nqn)) == CNTLID


def test_an_unknown_record_format_is_incompatible(subsystem):
    assert subsystem.queue().status(admin_connect(subsystem, recfmt=1)) == Status.CONNECT_BAD_FORMAT


def test_short_connect_data_is_refused(subsystem):
    command = admin_connect(subsystem)
    command.data = command.data[:600]
    assert subsystem.queue().status(command) in (Status.SGL_LENGTH_INVALID, Status.INVALID_FIELD)


def test_every_allowed_io_queue_connects(subsystem, controller):
    for qid in (4, 1, 3, 2):
        controller.io_queue(qid).run(nvme.flush())
    assert sorted(row["qid"] for row in subsystem.qpairs()) == [0, 1, 2, 3, 4]


def test_a_queue_identifier_in_use_is_refused_and_its_owner_lives_on(subsystem, controller, io):
    assert subsystem.queue().status(controller.connect_command(qid=io.qid)) != Status.SUCCESS
    assert io.read(0, 1) == bytes(512)


def test_a_connected_queue_cannot_connect_again(subsystem, controller):
    assert controller.admin.status(admin_connect(subsystem)) == Status.SEQUENCE_ERROR
    assert len(subsystem.controllers()) == 1


@pytest.mark.parametrize(
    "command", [nvme.identify(Cns.CONTROLLER), nvme.property_get(Property.VS), nvme.write(0, bytes(512))]
)
def test_commands_before_connect_are_out_of_sequence(subsystem, command):
    assert subsystem.queue().status(command) == Status.SEQUENCE_ERROR


def test_an_io_queue_needs_an_enabled_controller(subsystem):
    controller = subsystem.connect(enable=False)
    status = subsystem.queue().status(controller.connect_command(qid=1))
    assert status in (Status.SEQUENCE_ERROR, Status.CONNECT_BAD_PARAMETER)


def test_a_discovery_controller_has_no_io_queues(subsystem):
    assert blamed_parameter(subsystem, subsystem.discovery().connect_command(qid=1)) == QID


def test_a_subsystem_is_reachable_only_through_its_own_listeners(target, subsystem):
    status = refusal(subsystem, address=target.export().address)
    assert status in (Status.CONNECT_BAD_HOST, Status.CONNECT_BAD_PARAMETER)


def test_only_listed_hosts_may_connect(target):
    subsystem = target.export(target.malloc(), allow_any_host=False)
    assert refusal(subsystem) == Status.CONNECT_BAD_HOST
    subsystem.rpc("nvmf_subsystem_add_host", host=HOST_NQN)
    assert subsystem.connect().io_queue().read(0, 1) == bytes(512)
    for stranger in (OTHER_HOST, HOST_NQN + "2", HOST_NQN[:-1], ""):
        assert refusal(subsystem, hostnqn=stranger) == Status.CONNECT_BAD_HOST


def test_a_host_with_no_name_is_any_host(subsystem):
    assert subsystem.connect(hostnqn="").io_queue().read(0, 1) == bytes(512)


def test_allow_any_host_can_be_switched(subsystem):
    subsystem.rpc("nvmf_subsystem_allow_any_host", allow_any_host=False)
    assert refusal(subsystem) == Status.CONNECT_BAD_HOST
    subsystem.rpc("nvmf_subsystem_allow_any_host", allow_any_host=True)
    assert subsystem.connect().identify().subnqn == subsystem.nqn


@pytest.mark.parametrize(
    "hostnqn",
    [
        "nqn.2014-08.local:nvme:esxi-1",
        "nqn.2014-08.org.nvmexpress:uuid:0f3b5c1e-7d42-4a96-8c55-2e1d9b7a6f04",
        "nqn.2025-01.org.example:".ljust(223, "x"),
    ],
    ids=["esxi", "uuid", "longest"],
)
def test_the_names_of_real_hosts_are_accepted(target, hostnqn):
    subsystem = target.export(allow_any_host=False)
    subsystem.rpc("nvmf_subsystem_add_host", host=hostnqn)
    subsystem.connect(hostnqn=hostnqn)
    assert [row["hostnqn"] for row in subsystem.controllers()] == [hostnqn]


def test_controller_identifiers_come_from_the_range_and_are_used_again(target):
    subsystem = target.export(min_cntlid=10, max_cntlid=12)
    controllers = [subsystem.connect() for _ in range(3)]
    assert sorted(controller.cntlid for controller in controllers) == [10, 11, 12]
    assert refusal(subsystem) != Status.SUCCESS
    controllers[1].close()
    wait_until(lambda: len(subsystem.controllers()) == 2, "the controller is gone")
    assert subsystem.connect().cntlid == controllers[1].cntlid
