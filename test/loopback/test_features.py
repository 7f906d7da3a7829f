"""Get Features and Set Features."""

import pytest
from harness import nvme
from harness.nvme import Feature, Status

TRANSPORT = {"max_io_qpairs_per_ctrlr": 8}


@pytest.mark.parametrize(
    ("feature", "value"),
    [
        (Feature.ARBITRATION, 2),
        (Feature.TEMPERATURE_THRESHOLD, 350),
        (Feature.ERROR_RECOVERY, 25),
        (Feature.WRITE_CACHE, 0),
        (Feature.WRITE_ATOMICITY, 1),
        (Feature.EVENT_CONFIG, nvme.NOTICE_NAMESPACES | 2),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_feature_keeps_its_value_for_that_controller_only(subsystem, controller, feature, value):
    nsid = 1 if feature == Feature.ERROR_RECOVERY else 0
    default = controller.get_feature(feature, nsid=nsid)
    assert default != value
    controller.set_feature(feature, value, nsid=nsid)
    assert controller.get_feature(feature, nsid=nsid) == value
    assert subsystem.connect().get_feature(feature, nsid=nsid) == default


def test_there_is_one_power_state(controller):
    controller.set_feature(Feature.POWER_MANAGEMENT, 0)
    assert controller.admin.status(nvme.set_feature(Feature.POWER_MANAGEMENT, 1)) == Status.INVALID_FIELD
    assert controller.get_feature(Feature.POWER_MANAGEMENT) == 0


def test_the_number_of_queues_is_the_transports_limit(controller):
    assert controller.set_feature(Feature.NUMBER_OF_QUEUES, 99 << 16 | 99) == 7 << 16 | 7
    assert controller.get_feature(Feature.NUMBER_OF_QUEUES) == 7 << 16 | 7


def test_65536_queues_are_an_invalid_field(controller):
    assert (
        controller.admin.status(nvme.set_feature(Feature.NUMBER_OF_QUEUES, 0xFFFFFFFF))
        == Status.INVALID_FIELD
    )


def test_the_number_of_queues_is_fixed_once_one_exists(controller):
    controller.io_queue()
    assert controller.admin.status(nvme.set_feature(Feature.NUMBER_OF_QUEUES, 0)) == Status.SEQUENCE_ERROR


def test_the_host_identifier_is_the_one_from_connect(controller):
    assert controller.fetch(nvme.get_feature(Feature.HOST_IDENTIFIER, 1, expect=16)) == controller.hostid


@pytest.mark.parametrize("in_capsule", [True, False])
def test_host_behaviour_is_kept(controller, in_capsule):
    behaviour = b"\1".ljust(512, b"\0")
    controller.admin.run(nvme.set_feature(Feature.HOST_BEHAVIOUR, 0, data=behaviour), in_capsule=in_capsule)
    assert controller.fetch(nvme.get_feature(Feature.HOST_BEHAVIOUR, expect=512)) == behaviour


def test_no_feature_is_saveable(controller):
    assert controller.admin.status(nvme.set_feature(Feature.WRITE_CACHE, 0, save=True)) == Status.NOT_SAVEABLE
    assert controller.get_feature(Feature.WRITE_CACHE) == 1


@pytest.mark.parametrize("feature", [0x00, 0x7F, 0xFF])
def test_an_unknown_feature_is_an_invalid_field(controller, feature):
    assert controller.admin.status(nvme.get_feature(feature)) == Status.INVALID_FIELD
    assert controller.admin.status(nvme.set_feature(feature, 0)) == Status.INVALID_FIELD
