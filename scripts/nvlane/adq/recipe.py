"""The recipe: a value for each setting, from the request and what the NIC can do.

The numbers are those of Intel's "Performance Testing ADQ with NVMe/TCP Using SPDK" (2020), apart from
tcp_mem and the deferral of interrupts.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ..client import Failure
from .driver import ClassParameter, Coalescing, Feature, PrivateFlag, QueueCount
from .files import IrqAffinity, KernelFile, Service, Xps
from .napi import InterruptDeferral, napis_by_queue
from .nic import Family, Nic, online_cpus, probe
from .notation import format_cpus, format_mask, format_pairs, format_rate, parse_cpus
from .request import Request
from .setting import Setting, Value
from .system import System, Unavailable
from .tc import Filter, IngressQdisc, RootQdisc, is_mqprio, is_offloaded, mqprio

BOTH_SIDES = {
    "net.core.somaxconn": "4096",
    "net.core.netdev_max_backlog": "8192",
    "net.core.busy_poll": "0",
    "net.ipv4.tcp_max_syn_backlog": "16384",
}
TARGET_SYSCTLS = BOTH_SIDES | {
    "net.core.rmem_max": "268435456",
    "net.core.wmem_max": "268435456",
    "net.ipv4.tcp_rmem": "8192 1048576 33554432",
    "net.ipv4.tcp_wmem": "8192 1048576 33554432",
}
HOST_SYSCTLS = BOTH_SIDES | {
    "net.core.rmem_max": "16777216",
    "net.core.wmem_max": "16777216",
    "net.ipv4.tcp_rmem": "8192 87380 16777216",
    "net.ipv4.tcp_wmem": "8192 65536 16777216",
}
# The published tcp_mem, up to 1 TiB, would let sockets take all memory. These are the parts of the memory at
# which the pressure on TCP ends, at which it begins, and at which TCP gets no more.
TCP_MEM_DIVISORS = (8, 6, 4)
# A packet waits at most 50 µs for a reactor that has just gone to sleep, and 20 ms for one that has stalled.
DEFER_HARD_IRQS, GRO_FLUSH_TIMEOUT, IRQ_SUSPEND_TIMEOUT = 10, 50_000, 20_000_000
BASELINE_COALESCING = {"adaptive-rx": "off", "adaptive-tx": "off", "rx-usecs": "50", "tx-usecs": "50"}
POLLED_COALESCING = BASELINE_COALESCING | {"rx-usecs": "0", "tx-usecs": "500"}
ICE_FLAGS = {
    "fw-lldp-agent": "off",
    "channel-pkt-inspect-optimize": "off",
    "channel-inline-flow-director": "on",
}

ICE_QUEUES_MAX = 256
ICE_RATE_STEP = 500_000
EPOLL_PARAMETERS_SINCE = (6, 9)
CPUFREQ = "/sys/devices/system/cpu/cpufreq"
HOST_PRIORITY = "/sys/module/nvme_tcp/parameters/so_priority"


@dataclass
class Plan:
    request: Request
    nic: Nic
    classes: str  # hardware, software or none
    polled: range  # the queues meant for the cores
    values: dict[Setting, Value] = field(default_factory=dict)
    optional: set[Setting] = field(default_factory=set)  # Only trying shows whether the NIC takes these.
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    suspends_interrupts: bool = False

    def changes_hardware_classes(self) -> bool:
        root, current = RootQdisc(self.nic.name), self.nic.root_qdisc
        if root not in self.values or root.matches(current, self.values[root]):
            return False
        return self.classes == "hardware" or is_offloaded(current)

    def reset_by_qdisc(self) -> list[Setting]:
        """What the kernel or the driver may forget when the root qdisc changes, in the plan or not."""
        name = self.nic.name
        settings: list[Setting] = [QueueCount(name)]
        if not self.nic.coalesces_per_queue:
            settings.append(Coalescing(name, None))
        for queue in range(max(self.nic.rx_queues, self.nic.tx_queues)):
            settings += [Xps(name, queue, "xps_rxqs"), Xps(name, queue, "xps_cpus"), IrqAffinity(name, queue)]
            settings.append(InterruptDeferral(name, queue))
            if self.nic.coalesces_per_queue:
                settings.append(Coalescing(name, queue))
        return settings


def make_plan(system: System, request: Request) -> Plan:
    nic = probe(system, request.interface)
    options = request.options
    if nic.queues < 2 and not options.baseline:
        raise Failure(f"{nic} has one queue, and ADQ needs several. `ethtool -l {nic.name}` shows its limits")
    classes = _choose_classes(request, nic)
    if classes != "none":
        polled = range(options.default_queues, options.default_queues + len(request.cores))
    else:
        polled = range(0 if options.baseline else nic.rx_queues)
    plan = Plan(request, nic, classes, polled, notes=list(request.notes))

    _services(system, plan)
    _sysctls(system, plan)
    if classes != "none":
        _require_room(system, plan)
        _classes(system, plan)
    elif not options.baseline:
        reason = "--classes none" if options.classes == "none" else f"{nic} is not known to offload them"
        plan.left_out.append(f"traffic classes and filters ({reason}): other traffic shares the queues")
    elif is_mqprio(nic.root_qdisc):
        plan.values[RootQdisc(nic.name)] = None
    if classes == "hardware":
        _driver(plan)
    elif options.min_rate or options.max_rate:
        plan.left_out.append("rate limits: they need traffic classes in hardware")

    # In hardware, the NIC keeps only the queues that are in a class.
    queues = range(polled.stop if classes == "hardware" else nic.rx_queues)
    _coalescing(plan, queues)
    _interrupts(plan, queues)
    if not options.baseline:
        _deferral(system, plan)
        _xps(system, plan)
        _locality(plan)
    return plan


def _choose_classes(request: Request, nic: Nic) -> str:
    choice = "none" if request.options.baseline else request.options.classes
    offloads = "hw-tc-offload" in nic.changeable_features
    if choice == "auto":
        return "hardware" if offloads and nic.family is not Family.OTHER else "none"
    if choice == "hardware" and not offloads:
        raise Failure(f"{nic} cannot switch on hw-tc-offload. Use --classes software or --classes none")
    return choice


def _add_if_present(system: System, plan: Plan, setting: Setting, value: str, advice: str = "") -> None:
    try:
        setting.read(system)
    except Unavailable as reason:
        plan.left_out.append(f"{setting}: {advice or reason}")
    else:
        plan.values[setting] = value


def _services(system: System, plan: Plan) -> None:
    advice = "there is no systemd; if it runs, stop it yourself"
    _add_if_present(system, plan, Service("irqbalance"), "stopped", advice)
    governors = [KernelFile(f"{CPUFREQ}/{name}/scaling_governor") for name in system.names(CPUFREQ)]
    governors = [governor for governor in governors if system.read(governor.path)]
    plan.values.update(dict.fromkeys(governors, "performance"))
    if not governors:
        plan.left_out.append("the performance governor: this machine has no CPU frequency scaling")


def _busy_read(system: System, request: Request) -> int | None:
    if request.options.busy_read is not None:
        return request.options.busy_read
    if request.options.baseline:
        return 0
    release = tuple(map(int, re.findall(r"\d+", system.read("/proc/sys/kernel/osrelease") or "")[:2]))
    modes = {reactor.polling for reactor in request.target.reactors} if request.target else set()
    needed = request.is_host or release < EPOLL_PARAMETERS_SINCE or modes & {"sysctl", "unavailable"}
    return 1 if needed else None


def _sysctls(system: System, plan: Plan) -> None:
    sysctls = dict(HOST_SYSCTLS if plan.request.is_host else TARGET_SYSCTLS)
    if total := re.search(r"^MemTotal:\s*(\d+) kB", system.read("/proc/meminfo") or "", re.MULTILINE):
        pages = int(total[1]) * 1024 // system.page_size()
        sysctls["net.ipv4.tcp_mem"] = " ".join(str(pages // divisor) for divisor in TCP_MEM_DIVISORS)
    else:
        plan.left_out.append("net.ipv4.tcp_mem: /proc/meminfo does not show the size of the memory")
    if (busy_read := _busy_read(system, plan.request)) is not None:
        sysctls["net.core.busy_read"] = str(busy_read)
    else:
        plan.notes.append("net.core.busy_read is not needed: on this kernel nvmf_tgt polls without it")
    for name, value in sysctls.items():
        advice = "this kernel or network namespace does not have it"
        _add_if_present(system, plan, KernelFile.sysctl(name), value, advice)


def _require_room(system: System, plan: Plan) -> None:
    nic, default, own = plan.nic, plan.polled.start, len(plan.polled)
    room = nic.queues
    if is_offloaded(nic.root_qdisc):  # which hides the other queues, one for each CPU
        room = max(room, len(online_cpus(system)))
    is_ice = plan.classes == "hardware" and nic.family is not Family.OTHER
    if is_ice:
        room = min(room, ICE_QUEUES_MAX)
    if default + own > room:
        raise Failure(
            f"{nic} has {room} queues, but {default} default queues and {own} cores need {default + own}."
            " Use fewer cores, lower --default-queues, or add queues with `ethtool -L`"
        )
    if is_ice:
        _require_ice_limits(plan)


def _require_ice_limits(plan: Plan) -> None:
    options, default, own = plan.request.options, plan.polled.start, len(plan.polled)
    smaller = min(default, own)
    if default != own and smaller.bit_count() != 1:
        raise Failure(
            f"ice cannot have classes of {default} and {own} queues: the smaller must be a power of two."
            " Use --default-queues 2"
        )
    for rate in options.min_rate, options.max_rate:
        if rate % ICE_RATE_STEP:
            raise Failure(
                f"ice takes rates in steps of {format_rate(ICE_RATE_STEP)}, not {format_rate(rate)}"
            )
        if plan.nic.megabits and rate > plan.nic.megabits * 10**6:
            speed = format_rate(plan.nic.megabits * 10**6)
            raise Failure(f"{format_rate(rate)} is more than the link of {plan.nic.name} carries, {speed}")


def _classes(system: System, plan: Plan) -> None:
    request, name, hardware = plan.request, plan.nic.name, plan.classes == "hardware"
    rates = ([0, request.options.min_rate], [0, request.options.max_rate]) if hardware else ()
    priorities = [0] * request.priority + [1]
    plan.values[RootQdisc(name)] = mqprio(
        priorities, [range(plan.polled.start), plan.polled], hardware, *rates
    )
    plan.values[IngressQdisc(name)] = "ingress"
    for address, port in request.endpoints:
        rule = Filter(name, "src" if request.is_host else "dst", address, port)
        plan.values[rule] = "skip_sw hw_tc 1" if hardware else "skip_hw hw_tc 1"
    if not hardware:
        plan.left_out.append(
            "steering of received packets: in software, the classes only separate what is sent"
        )
    if request.is_host:
        advice = f"nvme-tcp is not loaded; any other initiator must set SO_PRIORITY {request.priority} itself"
        _add_if_present(system, plan, KernelFile(HOST_PRIORITY), str(request.priority), advice)


def _driver(plan: Plan) -> None:
    nic = plan.nic
    plan.values[Feature(nic.name, "hw-tc-offload")] = "on"
    if "l2-fwd-offload" in nic.changeable_features:  # MACVLAN offload wants the same queues
        plan.values[Feature(nic.name, "l2-fwd-offload")] = "off"
    for flag, value in ICE_FLAGS.items():
        if flag in nic.private_flags:
            plan.values[PrivateFlag(nic.name, flag)] = value
    if nic.family is Family.INTEL_NEW:
        plan.values[ClassParameter(f"pci/{nic.bus}", "tc1_inline_fd")] = "true"
    elif nic.family is not Family.INTEL_OLD:
        plan.left_out.append(
            f"the inline flow director: {nic} has none, so a hash spreads connections over the class's queues"
        )


def _coalescing(plan: Plan, queues: range) -> None:
    nic = plan.nic
    if missing := [name for name in BASELINE_COALESCING if name not in nic.coalescing]:
        what = f"coalescing ({', '.join(missing)})" if nic.coalescing else "coalescing"
        plan.left_out.append(f"{what}: {nic} does not offer it")
    if not nic.coalescing:
        return
    for queue in queues if nic.coalesces_per_queue else [None]:
        is_polled = bool(plan.polled) if queue is None else queue in plan.polled
        values = POLLED_COALESCING if is_polled else BASELINE_COALESCING
        setting = Coalescing(nic.name, queue)
        plan.values[setting] = " ".join(f"{name} {values[name]}" for name in nic.coalescing)
        if nic.family is Family.OTHER:
            plan.optional.add(setting)


def _interrupts(plan: Plan, queues: range) -> None:
    nic, cores = plan.nic, plan.request.cores
    if not nic.queues_with_irq:
        plan.left_out.append(f"IRQ affinity: /proc/interrupts shows no IRQ for the queues of {nic.name}")
        return
    # Other traffic interrupts the NIC's NUMA node, but not the cores that poll.
    busy = {cpu for cpus in cores for cpu in parse_cpus(cpus)} if plan.polled else set()
    others = format_cpus(set(parse_cpus(nic.local_cpus)) - busy) or nic.local_cpus
    for queue in queues:
        if queue in nic.queues_with_irq or queue >= nic.rx_queues:
            setting = IrqAffinity(nic.name, queue)
            is_polled = queue in plan.polled
            plan.values[setting] = cores[(queue - plan.polled.start) % len(cores)] if is_polled else others
            if nic.family is Family.OTHER:  # The kernel keeps some drivers' IRQs to itself.
                plan.optional.add(setting)


def _deferral(system: System, plan: Plan) -> None:
    """A host gets it only if asked, because Linux's initiator waits for interrupts."""
    nic, options = plan.nic, plan.request.options
    suspension = options.irq_suspend_timeout
    if suspension is None:
        suspension = 0 if plan.request.is_host else IRQ_SUSPEND_TIMEOUT
    if not suspension and not options.asks_for_deferral:
        return
    count = options.napi_defer_hard_irqs or DEFER_HARD_IRQS
    timeout = options.gro_flush_timeout or GRO_FLUSH_TIMEOUT
    if any(napi.settings for napi in napis_by_queue(system, nic.name).values()):
        values = {"defer-hard-irqs": count, "gro-flush-timeout": timeout, "irq-suspend-timeout": suspension}
        # Unless the NIC steers, the target's packets come in on any queue.
        for queue in plan.polled if plan.classes == "hardware" else range(nic.rx_queues):
            plan.values[InterruptDeferral(nic.name, queue)] = format_pairs(values)
            plan.optional.add(InterruptDeferral(nic.name, queue))
        plan.suspends_interrupts = bool(suspension)
    else:
        if suspension:
            plan.left_out.append(
                f"interrupt suspension: it needs Linux 6.13, and {nic.name} up with a NAPI instance for each queue"
            )
        if not options.asks_for_deferral:
            return
        for name, value in ("napi_defer_hard_irqs", count), ("gro_flush_timeout", timeout):
            _add_if_present(system, plan, KernelFile(f"/sys/class/net/{nic.name}/{name}"), str(value))
        plan.notes.append(f"interrupts are deferred on all queues of {nic.name}, also for other traffic")
    if not plan.suspends_interrupts:
        plan.notes.append("without suspension, nvlane keeps interrupts off only if it has prefer_busy_poll")


def _xps(system: System, plan: Plan) -> None:
    nic = plan.nic
    if not system.exists(Xps(nic.name, 0, "xps_rxqs").path):
        plan.left_out.append("XPS by receive queue: this kernel does not have it")
        return
    spans = [range(nic.tx_queues)] if plan.classes == "none" else [range(plan.polled.start), plan.polled]
    for span in spans:
        # Unless the NIC steers, a class's packets come in on any queue, and each needs a way out.
        sources = span if plan.classes == "hardware" else range(nic.rx_queues)
        for queue in span:
            mask = format_mask(source for source in sources if (source - queue) % len(span) == 0)
            plan.values[Xps(nic.name, queue, "xps_rxqs")] = mask
            plan.values[Xps(nic.name, queue, "xps_cpus")] = "0"


def _locality(plan: Plan) -> None:
    nic, cores = plan.nic, plan.request.cores
    if remote := {cpu for cpus in cores for cpu in parse_cpus(cpus)} - set(parse_cpus(nic.local_cpus)):
        plan.notes.append(
            f"CPU {format_cpus(remote)} is not on the NUMA node of {nic.name} ({nic.local_cpus})"
        )
    if len(plan.polled) < len(cores):
        plan.notes.append(
            f"{nic.name} has {len(plan.polled)} queues for {len(cores)} cores: some will be idle"
        )
