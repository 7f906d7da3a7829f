"""Compares the machine and the running target with a plan."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from . import irdma
from .changes import goal_of
from .notation import format_cpus, parse_cpus
from .recipe import Plan
from .request import Options
from .setting import Removable, Setting, Stage, Value
from .state import DEFAULT_PATH, State
from .system import System, Unavailable
from .target import AUTOMATIC_PLACEMENT, Target
from .tc import Filter, RootQdisc

COUNTS = {2: "two", 3: "three", 4: "four"}


class Mismatch(NamedTuple):
    problem: str
    fix: str


def obstacles(system: System, plan: Plan) -> list[Mismatch]:
    """What must be put right before apply can work."""
    command = plan.changes_hardware_classes() and irdma.unbind_command(system, plan.nic.name)
    return [Mismatch(irdma.problem(plan.nic.name), irdma.remedy(command))] if command else []


def mismatches(system: System, plan: Plan, state: State) -> list[Mismatch]:
    found = [*obstacles(system, plan), *_of_machine(system, plan, state)]
    if target := plan.request.target:
        found += _of_options(plan, state, target)
        if not plan.request.options.baseline:
            found += _of_queues(plan, state, target, system.queues_by_napi_id(plan.nic.name))
    return found


def _apply_line(options: Options, state: State) -> str:
    elsewhere = [] if str(state.path) == DEFAULT_PATH else ["--state", str(state.path)]
    return shlex.join(["adq.py", "apply", *options.words(), *elsewhere])


def _of_machine(system: System, plan: Plan, state: State) -> Iterator[Mismatch]:
    apply = _apply_line(plan.request.options, state)
    refused = state.applied[plan.nic.name].refused if plan.nic.name in state.applied else {}
    root = RootQdisc(plan.nic.name)
    has_its_classes = root.matches(plan.nic.root_qdisc, plan.values.get(root, plan.nic.root_qdisc))
    for setting, wanted in sorted(goal_of(plan, state).items(), key=lambda item: item[0].stage):
        if setting not in plan.values:
            if isinstance(setting, Filter) and not setting.matches(setting.read(system), wanted):
                yield Mismatch(f"{setting} is left over from an earlier plan", apply)
            continue
        # With the wrong classes, what is said of each queue would only bury the cause.
        if str(setting) in refused or (not has_its_classes and setting.stage in (Stage.CLASS, Stage.QUEUE)):
            continue
        try:
            current = setting.read(system)
            if not setting.matches(current, wanted):
                yield Mismatch(
                    setting.mismatch(current, wanted), _fix(system, apply, setting, current, wanted)
                )
        except Unavailable as reason:
            yield Mismatch(f"{setting} cannot be read: {reason}", apply)


def _fix(system: System, apply: str, setting: Setting, current: Value, wanted: Value) -> str:
    if wanted is None or setting.stage is Stage.QDISC:  # Much else depends on the qdisc.
        return apply
    actions = setting.remove(system) if isinstance(setting, Removable) and current else []
    return f"{apply}, or: " + " && ".join(map(str, actions + setting.change(system, current, wanted)))


def _set_options_line(target: Target) -> str:
    restart = "start nvmf_tgt with --wait-for-rpc and, before framework_start_init, run rpc.py"
    return f"{restart} sock_impl_set_options -i {target.implementation}"


def _of_polling(plan: Plan, state: State, target: Target) -> Iterator[Mismatch]:
    set_options = _set_options_line(target)
    if target.placement_mode != AUTOMATIC_PLACEMENT:
        apply = _apply_line(plan.request.options, state)
        fixes = {
            "off": f"{set_options} with busy_poll_usecs above 0",
            "unavailable": f"{apply}, which sets net.core.busy_read; then restart nvmf_tgt",
        }
    else:
        fixes = {"unavailable": "grant nvmf_tgt CAP_NET_ADMIN, and restart it"}
        if not plan.suspends_interrupts:  # With suspension, polling begins when the traffic does.
            fixes["off"] = f"{set_options} -p 1"
    for polling, fix in fixes.items():
        if cores := [reactor.core for reactor in target.reactors if reactor.polling == polling]:
            yield Mismatch(f"busy polling is {polling} on core {format_cpus(cores)}", fix)

    users = Counter(napi_id for reactor in target.reactors for napi_id in reactor.napi_ids)
    cores = [
        reactor.core
        for reactor in target.reactors
        if reactor.busy_connections and reactor.polling not in fixes and not reactor.suspending
        if reactor.napi_ids and all(users[napi_id] == 1 for napi_id in reactor.napi_ids)
    ]
    if plan.suspends_interrupts and cores:
        yield Mismatch(
            f"interrupts are not suspended on core {format_cpus(cores)}",
            "check again in two seconds. nvmf_tgt needs CAP_NET_ADMIN and busy_poll_usecs above 0,"
            " and polls a threaded NAPI only in placement mode 1",
        )


def _of_options(plan: Plan, state: State, target: Target) -> Iterator[Mismatch]:
    request = plan.request
    mode = 0 if request.options.baseline else 1
    if target.placement_mode not in ((1, 3, AUTOMATIC_PLACEMENT) if mode else (0,)):  # 3 acts as 1
        yield Mismatch(
            f"the target's placement mode is {target.placement_mode}, not {mode}",
            f"{_set_options_line(target)} -p {mode}",
        )
    elif mode:
        yield from _of_polling(plan, state, target)
    if request.options.baseline:
        return

    create = f"rpc.py nvmf_create_transport -t tcp -y {request.priority}"
    if target.sock_priority is None:
        yield Mismatch("the target has no TCP transport", create)
    elif plan.classes != "none" and target.sock_priority != request.priority:
        yield Mismatch(
            f"the target's sock_priority is {target.sock_priority}, not {request.priority},"
            " so its replies leave through the default class",
            f"restart nvmf_tgt and run {create}",
        )
    for address, port in request.endpoints:
        if not {(address, port), ("::" if ":" in address else "0.0.0.0", port)} & set(target.listeners):
            yield Mismatch(
                f"the target does not listen on port {port} of {address}",
                f"rpc.py nvmf_subsystem_add_listener NQN -t tcp -a {address} -s {port}",
            )
    running = [reactor.cpus for reactor in target.reactors]
    if sorted(running) != sorted(request.cores):
        actual, planned = (
            format_cpus(cpu for cpus in cores for cpu in parse_cpus(cpus))
            for cores in (running, request.cores)
        )
        yield Mismatch(
            f"the target has {len(running)} reactors on CPU {actual}, but the plan is for CPU {planned}",
            f"{_apply_line(replace(request.options, cores=None), state)}, or start nvmf_tgt with -m '[{planned}]'",
        )


def _of_queues(plan: Plan, state: State, target: Target, queue_of: dict[int, int]) -> Iterator[Mismatch]:
    pollers: dict[int, list[int]] = {}
    for reactor in target.reactors:
        for napi_id in reactor.napi_ids:
            pollers.setdefault(napi_id, []).append(reactor.core)
    verb, unshare = "poll", "use placement mode 1"
    if target.placement_mode in (1, 3):
        unshare = "check again in a second, as connections may be moving"
    elif target.placement_mode == AUTOMATIC_PLACEMENT:
        verb = "share"
        unshare = (
            "the target splits a queue that would leave a reactor idle or overload one. Have the hosts open"
            " more I/O queues (nvme connect --nr-io-queues), run fewer reactors, or use placement mode 1"
        )
    for napi_id, cores in sorted(pollers.items()):
        queue = queue_of.get(napi_id)
        name = f"the queue with NAPI ID {napi_id}" if queue is None else f"queue {queue}"
        if len(cores) > 1:
            yield Mismatch(
                f"{COUNTS.get(len(cores), len(cores))} reactors {verb} {name}: cores {format_cpus(cores)}",
                unshare,
            )
        if plan.classes == "hardware" and queue is not None and queue not in plan.polled:
            yield Mismatch(
                f"connections arrive on {name}, which is outside the target's class",
                f"{_apply_line(plan.request.options, state)}, then reconnect the hosts that use it",
            )
    if target.idle_cores:
        if len(plan.polled) < len(target.reactors):
            fix = f"give {plan.nic.name} a queue for each reactor with `ethtool -L`, or run fewer reactors"
        else:
            fix = "have the hosts open more I/O queues (nvme connect --nr-io-queues), or run fewer reactors"
        for core in target.idle_cores:
            yield Mismatch(f"the reactor on core {core} has no NIC queue", fix)
    if not pollers and any(reactor.connections for reactor in target.reactors):
        yield Mismatch(
            "no connection has a NAPI ID, so there is no queue to poll",
            f"connect through {plan.nic.name} and not loopback; a veth also needs `ethtool -K … gro on`",
        )
