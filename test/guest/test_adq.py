"""scripts/adq.py, run as root in the guest, whose kernel has mqprio and flower in software."""

from vm import Guest


def test_adq_applies_checks_and_reverts(tmp_path):
    # It is plugged into nothing. It has a queue and an IRQ for each CPU, and a veth has no IRQs.
    Guest(tmp_path).run("adq", cpus=4, qemu=["-device", "vmxnet3,romfile="])
