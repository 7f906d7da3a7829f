"""What a reader must know before trusting a figure."""

from __future__ import annotations

from .experiments import EXPERIMENTS, Scale
from .options import Options
from .schedule import OWN_CORES
from .targets import can_place
from .testbed import Testbed, has_address
from .usage import cores_busy_now

QUIET_CORES = 0.5


def address_of_each_target(options: Options) -> dict[str, str]:
    return {
        each.name: each.existing.address if each.existing else options.address for each in options.targets
    }


def _over_loopback(options: Options, testbed: Testbed) -> str:
    addresses = address_of_each_target(options)
    return ", ".join(name for name, address in addresses.items() if testbed.is_loopback(address))


def general_notes(options: Options, testbed: Testbed) -> list[str]:
    notes = testbed.notes()
    machines = {machine.boot_id: machine for machine in testbed.machines}
    for machine, cores in cores_busy_now(list(machines.values())).items():
        if cores > QUIET_CORES:
            notes.append(
                f"Just before the test, other work kept {cores:.1f} of the CPUs of {machine.hostname} busy."
                " If it went on, the figures are worse than a quiet machine's."
            )
    if names := _over_loopback(options, testbed):
        absent = "NIC, wire or interrupt" if options.transport == "tcp" else "wire"
        notes.append(f"Traffic to {names} ran over loopback: no {absent} was involved.")
    if options.disk == "null" and any(target.program for target in options.targets):
        notes.append("Targets that were started served a null disk, so no drive's time is in their figures.")
    if len(testbed.initiators) > 1:
        notes.append(
            "Core scaling used every initiator: rates are their sum, and percentiles those of the worst. The"
            " other experiments used the first."
        )
    if options.rounds == 1:
        notes.append("There was one round, so the spread is unknown.")
    return notes


def _adq_notes(options: Options, testbed: Testbed) -> list[str]:
    notes = []
    if names := _over_loopback(options, testbed):
        notes.append(
            f"For {names} this ran over loopback, where ADQ has no NIC queues to place by or to poll. A"
            " difference between on and off is noise or overhead, not the effect of ADQ."
        )
    for target in options.targets:
        if target.program and not can_place(target, testbed.is_loopback(options.address)):
            notes.append(
                f"Placement stayed off in {target.name}: with it, SPDK 26.05 drops connections over loopback."
            )
    if options.adq_script:
        notes.append("adq.py switched the NICs between its baseline and ADQ before each run.")
    else:
        notes.append(
            "Only socket options were switched. The NICs were left alone; --adq-script switches them too."
        )
    if "kernel" in options.initiators:
        notes.append("The kernel's initiator has no placement or busy polling to switch.")
    if existing := ", ".join(target.name for target in options.targets if target.existing):
        notes.append(f"For {existing}, only the initiator's side was switched.")
    return notes


def _cpu_notes(options: Options, testbed: Testbed) -> list[str]:
    existing = {target.name: target.existing for target in options.targets if target.existing}
    if not existing:
        return ["CPU used is that of the target's process. It leaves out network work done on other cores."]
    return [
        "CPU used is that of the target's whole machine, less the load generator. Any other work counts too.",
        *(
            f"The CPU used by {name} is unknown: it is not on the target's machine, which --target-host names."
            for name, endpoint in existing.items()
            if not has_address(testbed.target, endpoint.address)
        ),
    ]


def experiment_notes(name: str, options: Options, testbed: Testbed, scale: Scale) -> list[str]:
    experiment = EXPERIMENTS[name]
    cases = list(experiment.cases(scale))
    notes = [shortfall] if (shortfall := experiment.shortfall(cases)) else []
    for target in options.targets:
        if target.existing and experiment.varies_target_cores:
            notes.append(
                f"The cores of {target.name} cannot be set from here, so it is shown under “{OWN_CORES}”."
            )
        if not target.writable and any(case.writes for case in cases):
            notes.append(f"Cases that write were left out for {target.name}; --allow-writes permits them.")
    if name == "adq":
        notes += _adq_notes(options, testbed)
    if name == "connections":
        notes += _cpu_notes(options, testbed)
    if name == "connections" and "kernel" in options.initiators:
        notes.append(
            "The kernel also opens connections for the CPUs without load. They are idle, and not counted."
        )
    return notes
