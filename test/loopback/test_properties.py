"""Controller properties, reset and shutdown."""

import pytest
from harness import nvme
from harness.nvme import Cns, Feature, Property, Status


def test_capabilities_and_version(controller):
    cap = controller.get_property(Property.CAP)
    assert cap & 0xFFFF == 127  # MQES, from max_queue_depth
    assert cap >> 16 & 1  # contiguous queues, as fabrics require
    assert cap >> 24 & 0xFF  # a time limit for CSTS.RDY
    assert cap >> 37 & 1  # the NVM command set
    assert cap >> 48 & 0xF == 0  # 4 KiB pages, the unit of MDTS
    assert controller.get_property(Property.VS) == 0x10400


def test_a_new_controller_takes_admin_commands_only_once_enabled(subsystem):
    controller = subsystem.connect(enable=False)
    assert controller.get_property(Property.CC) & 1 == 0
    assert controller.get_property(Property.CSTS) == 0
    assert controller.admin.status(nvme.identify(Cns.CONTROLLER)) == Status.SEQUENCE_ERROR
    controller.enable()
    assert controller.get_property(Property.CC) == nvme.CC_ENABLE
    assert controller.get_property(Property.CSTS) == nvme.CSTS_READY
    assert controller.identify().cntlid == controller.cntlid


@pytest.mark.parametrize(
    "command",
    [
        nvme.property_get(0x1000),
        nvme.property_get(Property.CC + 1),
        nvme.property_get(Property.CSTS, wide=True),
        nvme.property_set(Property.CAP, 0, wide=True),
        nvme.property_set(Property.VS, 0),
        nvme.property_set(0x1000, 0),
    ],
    ids=["get unknown", "get unaligned", "get too wide", "set CAP", "set VS", "set unknown"],
)
def test_a_bad_property_access_fails_and_changes_nothing(controller, command):
    before = [controller.get_property(offset) for offset in Property]
    assert controller.admin.status(command) in (Status.INVALID_FIELD, Status.CONNECT_BAD_PARAMETER)
    assert [controller.get_property(offset) for offset in Property] == before


def test_an_io_queue_cannot_set_properties(controller, io):
    assert io.status(nvme.property_set(Property.CC, 0)) != Status.SUCCESS
    assert controller.get_property(Property.CSTS) == nvme.CSTS_READY


def test_an_unknown_fabrics_command_fails(controller):
    assert controller.admin.status(nvme.Command(nvme.FABRICS, 0x7C)) in (
        Status.INVALID_OPCODE,
        Status.INVALID_FIELD,
    )


def test_reset_closes_the_io_queues_and_the_controller_works_again(controller, io, rng):
    data = rng.randbytes(512)
    io.write(0, data)
    io.wait_r2t(io.submit(nvme.write(0, bytes(512)), withhold=True))  # must not hold the reset up
    controller.disable()
    io.wait_closed()
    assert controller.admin.status(nvme.identify(Cns.CONTROLLER)) == Status.SEQUENCE_ERROR
    controller.enable()
    assert controller.io_queue(qid=1).read(0, 1) == data


def test_reset_restores_the_features(controller):
    default = controller.get_feature(Feature.WRITE_ATOMICITY)
    controller.set_feature(Feature.WRITE_ATOMICITY, default ^ 1)
    controller.disable()
    controller.enable()
    assert controller.get_feature(Feature.WRITE_ATOMICITY) == default


def test_shutdown_closes_the_io_queues_and_leaves_other_controllers(subsystem, controller, io, rng):
    other = subsystem.connect().io_queue()
    data = rng.randbytes(512)
    io.write(0, data)
    io.submit_all([nvme.read(0, 256)] * 32)
    controller.shut_down()
    io.wait_closed()
    assert not controller.get_property(Property.CSTS) & nvme.CSTS_FATAL
    assert other.read(0, 1) == data


def test_a_controller_that_was_shut_down_works_after_a_reset(controller):
    controller.shut_down()
    controller.disable()
    controller.enable()
    assert controller.get_property(Property.CSTS) == nvme.CSTS_READY
    assert controller.io_queue().read(0, 1) == bytes(512)


def test_a_discovery_controller_shuts_down(subsystem):
    discovery = subsystem.discovery()
    discovery.shut_down()
    assert discovery.get_property(Property.CSTS) & 0xE == nvme.CSTS_SHUTDOWN_DONE
