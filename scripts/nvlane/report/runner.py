"""Makes the runs, and records them."""

from __future__ import annotations

import json
import shlex
import time

from ..client import Failure
from .caveats import address_of_each_target, experiment_notes, general_notes
from .experiments import Case, Scale
from .kernel import Kernel
from .load import Figures, Initiator, Load, combine
from .machine import POLL_SECONDS, Machine
from .nic import Nics
from .options import Endpoint, Options, Target
from .perf import Perf
from .results import FORMAT, Results, Run, Section
from .schedule import Turn, timing, turns
from .targets import BLOCK_SIZE, DISK_MIB, Daemon, can_place, choose_endpoint, configuration
from .testbed import Testbed, has_address
from .usage import CpuMeter

OVERRUN_SECONDS = 60
CPU_SAMPLES = 10


def _describe(case: Case, machines: int, target: Target) -> str:
    cores = case.initiator_cores * machines
    text = f"initiator cores {cores}, connections {cores * case.connections_per_core}, depth {case.depth}"
    return text if target.existing else f"target cores {case.target_cores}, {text}"


class Runner:
    def __init__(self, options: Options, testbed: Testbed) -> None:
        self.options, self.testbed = options, testbed
        self.scale = Scale(
            testbed.target_cores, testbed.initiator_cores, len(testbed.initiators), options.short
        )
        self.turns = list(turns(options, self.scale))
        if not self.turns:
            raise Failure("every chosen case writes, and no target may be written to; see --allow-writes")
        self.seconds, self.warm_up = timing(options, len(self.turns))
        known: list[Initiator] = [Perf(options.bin), Kernel(options.transport)]
        self.initiators = {each.name: each for each in known if each.name in options.initiators}
        self.nics = Nics(options.adq_script) if options.adq_script else None

    def survey(self, command: str) -> Results:
        """Finds what would fail later, and records the set-up."""
        options, testbed = self.options, self.testbed
        initiators = {
            name: "; ".join(dict.fromkeys(each.check(machine) for machine in testbed.initiators))
            for name, each in self.initiators.items()
        }
        if self.nics:
            self.nics.check(testbed.target)
            self.nics.check(testbed.initiators[0])
        targets = {target.name: self._try_target(target) for target in options.targets}
        settings = {
            "Command": command,
            "Transport": options.transport.upper(),
            "Cases": "the short set" if options.short else "the full set",
            "Rounds": str(options.rounds),
            "One run": f"{self.seconds:g} s, after {self.warm_up:g} s of warm-up",
        }
        if any(target.program for target in options.targets):
            settings["Disk"] = f"{options.disk}, {DISK_MIB[options.disk]} MiB in blocks of {BLOCK_SIZE} bytes"
        return Results(
            format=FORMAT,
            started=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
            stopped_by="",
            rounds=options.rounds,
            seconds=self.seconds,
            settings=settings,
            machines=testbed.inventory(next(iter(address_of_each_target(options).values()))),
            targets=targets,
            initiators=initiators,
            notes=general_notes(options, testbed),
            experiments={
                name: Section(experiment_notes(name, options, testbed, self.scale), [])
                for name in options.experiments
            },
        )

    def _reach(self, target: Target, endpoint: Endpoint) -> None:
        """Python cannot try an RDMA connection, so there the first run does."""
        for machine in self.testbed.initiators if endpoint.transport == "tcp" else []:
            doing = f"reach {target.name} at {endpoint.address} port {endpoint.port}"
            machine.call("reach", doing, address=endpoint.address, port=endpoint.port)

    def _try_target(self, target: Target) -> dict[str, str]:
        if endpoint := target.existing:
            self._reach(target, endpoint)
            return {
                "Address": f"{endpoint.address} port {endpoint.port}",
                "Namespace": f"{endpoint.nsid} of {endpoint.nqn}",
                "Writes": "allowed" if target.writable else "not allowed",
            }
        machine = self.testbed.target
        machine.require_program(target.program, f"it is needed for the target {target.name}")
        endpoint = choose_endpoint(machine, self.options)
        config = configuration(endpoint, self.options.disk)
        daemon = Daemon(machine, target, self.testbed.cpus[machine][:1], endpoint, config)
        self._reach(target, endpoint)
        version = daemon.version()
        daemon.stop()
        return {
            "Version": version,
            "Program": target.program,
            "Extra flags": shlex.join(target.flags) or "none",
            "Configuration": json.dumps(config),
        }

    def run(self, turn: Turn) -> Run:
        """There is no clean-up here for a failure: closing the testbed ends everything."""
        case, target, testbed = turn.case, turn.target, self.testbed
        machines = testbed.initiators if case.on_every_initiator else testbed.initiators[:1]
        cpus = {machine: testbed.cpus[machine][: case.initiator_cores] for machine in machines}
        target_cpus = testbed.cpus[testbed.target][: case.target_cores]
        endpoint = target.existing or choose_endpoint(testbed.target, self.options)
        if self.nics and turn.experiment == "adq":
            self.nics.apply(machines[0], "host", cpus[machines[0]], endpoint, case.adq)
            if not target.existing:
                self.nics.apply(testbed.target, "target", target_cpus, endpoint, case.adq)
        daemon = None
        if not target.existing:
            placement = case.adq and can_place(target, testbed.is_loopback(endpoint.address))
            config = configuration(
                endpoint, self.options.disk, case.adq, placement if turn.experiment == "adq" else None
            )
            daemon = Daemon(testbed.target, target, target_cpus, endpoint, config)

        initiator = self.initiators[turn.initiator]
        load = Load(case, endpoint, self.seconds, self.warm_up, not target.existing, self.options.hostnqn)
        commands = {machine: initiator.prepare(machine, cpus[machine], load) for machine in machines}
        pids = {machine: machine.start(argv) for machine, argv in commands.items()}
        meter = self._meter(endpoint, daemon, pids) if turn.experiment == "connections" else None
        self._wait(pids, daemon, meter)
        try:
            figures = combine([self._collect(initiator, machine, pid) for machine, pid in pids.items()])
        except Failure as failure:
            if daemon:
                raise Failure(f"{failure}\nThe target was stopped, and {daemon.stop()}") from None
            raise
        if meter and (cores := meter.cores_used(self.seconds)):
            figures |= {"cores_used": cores, "iops_per_core": figures["iops"] / cores}
        if daemon:
            daemon.stop()
        if self.nics:
            self.nics.revert()
        return Run(
            round=turn.round,
            target=target.name,
            initiator=turn.initiator,
            workload=case.workload.label,
            step=case.step,
            variant=case.variant,
            load=_describe(case, len(machines), target),
            commands=[shlex.join(argv) for argv in [*([daemon.argv] if daemon else []), *commands.values()]],
            figures=figures,
        )

    def _meter(self, endpoint: Endpoint, daemon: Daemon | None, pids: dict[Machine, int]) -> CpuMeter | None:
        """An existing target has no process that we know, and all targets must be counted alike."""
        machine = self.testbed.target
        if daemon and not any(target.existing for target in self.options.targets):
            return CpuMeter(machine, daemon.pid, [])
        if not has_address(machine, endpoint.address):
            return None
        return CpuMeter(machine, None, [pid for each, pid in pids.items() if each.boot_id == machine.boot_id])

    def _wait(self, pids: dict[Machine, int], daemon: Daemon | None, meter: CpuMeter | None) -> None:
        # Waking up costs the run a little, so it is frequent only where the CPU is sampled.
        pause = min(POLL_SECONDS, self.seconds / CPU_SAMPLES) if meter else POLL_SECONDS
        deadline = time.monotonic() + self.warm_up + self.seconds + OVERRUN_SECONDS
        for machine, pid in pids.items():
            while not machine.has_ended(pid, pause):
                if meter:
                    meter.sample()
                if daemon:
                    daemon.check()
                self.testbed.keep_awake()
                if time.monotonic() > deadline:
                    raise Failure(f"{machine.name}: the load still runs {OVERRUN_SECONDS} s after its time")
        self.testbed.keep_awake()
        if daemon:
            daemon.check()

    @staticmethod
    def _collect(initiator: Initiator, machine: Machine, pid: int) -> Figures:
        outcome = machine.finish(pid)
        initiator.release(machine)
        who = f"{machine.name}: the load from {initiator.name}"
        if outcome.status:
            raise Failure(f"{who} {outcome}")
        try:
            figures = initiator.figures(outcome.output)
        except (ValueError, LookupError, TypeError) as error:
            raise Failure(f"{who} gave no usable result: {type(error).__name__}: {error}") from None
        if not figures["ios"]:
            raise Failure(f"{who} completed no I/O; raise --seconds")
        return figures
