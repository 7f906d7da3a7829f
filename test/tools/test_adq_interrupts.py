"""adq.py: the deferral and suspension of interrupts."""

import json
import shlex

import pytest
from machine import ADDRESS, NET, Machine

TARGET = f"-a {ADDRESS} -c 1,3,5"
HOST = "--side host -a 192.0.2.9 -c 1,3,5"
OFF, USUAL = (0, 0, 0), (10, 50_000, 20_000_000)


@pytest.mark.parametrize(
    ("options", "values"),
    [
        (TARGET, USUAL),
        (f"{TARGET} --irq-suspend-timeout 0", OFF),
        (f"{TARGET} --irq-suspend-timeout 0 --napi-defer-hard-irqs 3", (3, 50_000, 0)),
        (f"{TARGET} --gro-flush-timeout 9000 --irq-suspend-timeout 1000000000", (10, 9000, 10**9)),
        (HOST, OFF),
        (f"{HOST} --irq-suspend-timeout 20000000", USUAL),
    ],
)
def test_only_the_queues_of_the_class_are_set_and_revert_restores_what_the_qdisc_wiped(adq, options, values):
    machine = Machine(kernel="6.13.0")
    machine.deferral[min(machine.deferral) + 9]["gro-flush-timeout"] = 77
    before = machine.settings()
    adq(machine, f"apply {options}")
    assert machine.deferrals() == [OFF] * 2 + [values] * 3
    adq(machine, "check")
    adq(machine, "revert")
    assert machine.settings() == before


def test_without_steering_every_queue_is_set_and_the_baseline_undoes_that(adq):
    machine = Machine("mlx5_core", kernel="6.13.0", queues=4)
    request = json.loads(shlex.split(adq(machine, f"plan {TARGET}").starting("ynl")[0])[-1])
    assert request.pop("id") == min(machine.deferral) and tuple(request.values()) == USUAL
    adq(machine, f"apply {TARGET}")
    assert machine.deferrals() == [USUAL] * 4
    machine.deferral[max(machine.deferral)]["irq-suspend-timeout"] = 0
    assert "the interrupt deferral of eth0 queue 3 is" in adq(machine, "check", 1).output
    adq(machine, "apply --baseline -i eth0")
    assert machine.deferrals() == [OFF] * 4
    assert (
        "--baseline polls no queue" in adq(machine, "plan --baseline -i eth0 --gro-flush-timeout 1", 2).errors
    )


def test_the_drivers_word_on_which_napi_a_queue_has_comes_before_their_order(adq):
    machine = Machine("virtio_net", kernel="6.13.0", queues=2)
    machine.deferral = {key: dict(machine.deferral[min(machine.deferral)]) for key in (1, 2, 3, 4)}
    assert "left out: interrupt suspension" in adq(machine, f"plan {TARGET}").output
    machine.napi_ids = {1: 0, 3: 1}
    adq(machine, f"apply {TARGET}")
    assert machine.deferrals() == [USUAL, OFF, USUAL, OFF]


def test_an_older_kernel_defers_for_the_whole_nic_and_only_if_asked(adq):
    def deferral():
        return machine.files[f"{NET}/napi_defer_hard_irqs"], machine.files[f"{NET}/gro_flush_timeout"]

    machine = Machine(kernel="6.12.0")
    assert "left out: interrupt suspension: it needs Linux 6.13" in adq(machine, f"apply {TARGET}").output
    assert deferral() == ("0", "0")
    assert "prefer_busy_poll" in adq(machine, f"apply {TARGET} --napi-defer-hard-irqs 2").output
    assert deferral() == ("2", "50000")
    adq(machine, "revert")
    assert deferral() == ("0", "0")
