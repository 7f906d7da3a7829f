"""adq.py plan, against the recipe that Intel published for the E810."""

import shlex

import pytest
from machine import ADDRESS, ADDRESS6, ICE_DRIVERS, NET, SOCKET, Machine
from nvlane.adq.files import receive_irqs

TARGET = f"-a {ADDRESS} -p 4420 -c 1,3,5,7,9"
HOST = "--side host -a 192.0.2.9 -c 1,3,5"
MQPRIO = "tc qdisc add dev eth0 root mqprio num_tc 2"
FILTER = "tc filter add dev eth0 ingress protocol"
LLDP_OFF = "ethtool --set-priv-flags eth0 fw-lldp-agent off"
INSPECTION_OFF = "ethtool --set-priv-flags eth0 channel-pkt-inspect-optimize off"
FLAGS = {
    "in-tree": [LLDP_OFF],
    "intel-old": [LLDP_OFF, INSPECTION_OFF, "ethtool --set-priv-flags eth0 channel-inline-flow-director on"],
    "intel-new": [LLDP_OFF, INSPECTION_OFF],
}
INLINE_FD = "devlink dev param set pci/0000:af:00.0 name tc1_inline_fd value true cmode runtime"
COMMON_SYSCTLS = {
    "somaxconn": "4096",
    "netdev_max_backlog": "8192",
    "busy_poll": "0",
    "tcp_max_syn_backlog": "16384",
    "tcp_mem": "3145728 4194304 6291456",  # not as published: 12, 16 and 24 of the machine's 96 GiB
}
TARGET_SYSCTLS = COMMON_SYSCTLS | {
    "rmem_max": "268435456",
    "wmem_max": "268435456",
    "tcp_rmem": "8192 1048576 33554432",
    "tcp_wmem": "8192 1048576 33554432",
}
HOST_SYSCTLS = COMMON_SYSCTLS | {
    "rmem_max": "16777216",
    "wmem_max": "16777216",
    "tcp_rmem": "8192 87380 16777216",
    "tcp_wmem": "8192 65536 16777216",
}


def sysctls(plan):
    assignments = (shlex.split(line)[2].split("=") for line in plan.starting("sysctl"))
    return {name.rpartition(".")[2]: value for name, value in assignments}


def written(plan, name):
    return [shlex.split(line)[1] for line in plan.starting("echo") if line.endswith(name)]


def coalescing(plan):
    return [
        line.partition("adaptive-rx off adaptive-tx off ")[2] for line in plan.commands if "usecs" in line
    ]


@pytest.mark.parametrize("driver", ICE_DRIVERS)
@pytest.mark.parametrize("side", ["target", "host"])
def test_the_plan_for_an_e810_is_the_published_recipe(adq, state_file, driver, side):
    machine = Machine(driver, kernel="5.8.0")
    plan = adq(machine, f"plan {TARGET if side == 'target' else HOST}")
    cores = ["1", "3", "5", "7", "9"] if side == "target" else ["1", "3", "5"]
    match = (
        f"dst_ip {ADDRESS}/32 ip_proto tcp dst"
        if side == "target"
        else "src_ip 192.0.2.9/32 ip_proto tcp src"
    )

    assert plan.starting("systemctl", "ethtool -K", "ethtool --set", "tc", "sleep", "devlink") == [
        "systemctl stop irqbalance",
        "ethtool -K eth0 hw-tc-offload on",
        *FLAGS[driver],
        f"{MQPRIO} map 0 1 queues 2@0 {len(cores)}@2 hw 1 mode channel",
        "sleep 5",
        *([INLINE_FD] if driver == "intel-new" else []),
        "tc qdisc add dev eth0 ingress",
        f"{FILTER} ip prio 1 flower {match}_port 4420 skip_sw hw_tc 1",
    ]
    assert sysctls(plan) == (TARGET_SYSCTLS if side == "target" else HOST_SYSCTLS) | {"busy_read": "1"}
    assert written(plan, "scaling_governor") == ["performance"]
    assert written(plan, "so_priority") == (["1"] if side == "host" else [])
    assert coalescing(plan) == ["rx-usecs 50 tx-usecs 50"] * 2 + ["rx-usecs 0 tx-usecs 500"] * len(cores)
    assert written(plan, "xps_rxqs") == ["1", "2", "4", "8", "10", "20", "40"][: 2 + len(cores)]
    rest_of_node = "11,13,15" if side == "target" else "7,9,11,13,15"
    assert written(plan, "smp_affinity_list") == [rest_of_node] * 2 + cores
    assert ("left out: the inline flow director" in plan.output) == (driver == "in-tree")
    assert not machine.changes and not state_file.parent.exists()


@pytest.mark.parametrize("driver", ICE_DRIVERS)
@pytest.mark.parametrize(("line", "expected"), [("", TARGET_SYSCTLS), ("--side host", HOST_SYSCTLS)])
def test_the_baseline_is_the_published_one(adq, driver, line, expected):
    machine = Machine(driver)
    machine.files["/proc/sys/net/core/busy_read"] = "50"
    plan = adq(machine, f"plan --baseline -i eth0 {line}")
    assert sysctls(plan) == expected | {"busy_read": "0"}
    assert coalescing(plan) == ["rx-usecs 50 tx-usecs 50"] * 16
    assert written(plan, "smp_affinity_list") == ["1,3,5,7,9,11,13,15"] * 16
    assert plan.starting("systemctl", "tc", "devlink", "ethtool -K", "ethtool --set") == [
        "systemctl stop irqbalance"
    ]
    assert not written(plan, "xps_rxqs")


def test_busy_read_is_set_only_where_it_is_needed(adq):
    machine = Machine(kernel="6.9.0-1-amd64")
    placement = machine.run_target()
    assert "busy_read" not in sysctls(adq(machine, f"plan -s {SOCKET}"))
    assert sysctls(adq(machine, f"plan -s {SOCKET} --busy-read 50"))["busy_read"] == "50"
    assert sysctls(adq(machine, f"plan {HOST}"))["busy_read"] == "1"
    placement["reactors"][0]["polling"] = "unavailable"
    assert sysctls(adq(machine, f"plan -s {SOCKET}"))["busy_read"] == "1"


def test_a_running_target_gives_everything(adq):
    machine = Machine()
    listeners = [("0.0.0.0", 4420), ("::", 4421), ("127.0.0.1", 4422)]
    machine.run_target(cores=("4", "5,7"), listeners=listeners, priority=3)
    plan = adq(machine, f"plan -s {SOCKET}")
    assert plan.starting(MQPRIO, FILTER) == [
        f"{MQPRIO} map 0 0 0 1 queues 2@0 2@2 hw 1 mode channel",
        f"{FILTER} ip prio 1 flower dst_ip {ADDRESS}/32 ip_proto tcp dst_port 4420 skip_sw hw_tc 1",
        f"{FILTER} ipv6 prio 2 flower dst_ip {ADDRESS6}/128 ip_proto tcp dst_port 4421 skip_sw hw_tc 1",
    ]
    assert written(plan, "smp_affinity_list")[2:] == ["4", "5,7"]
    assert "CPU 4 is not on the NUMA node of eth0" in plan.output
    assert len(adq(machine, f"plan -s {SOCKET} -p 4421").starting(FILTER)) == 1


def test_listeners_on_two_nics_need_a_choice(adq):
    machine = Machine()
    machine.addresses["eth1"] = ["198.51.100.1"]
    machine.run_target(listeners=[("0.0.0.0", 4420)])
    assert "on eth0 and eth1. Choose one" in adq(machine, f"plan -s {SOCKET}", 2).errors
    plan = adq(machine, f"plan -s {SOCKET} -i eth0")
    assert len(plan.starting(FILTER)) == 1 and "also reached through eth1" in plan.output


def test_rate_limits(adq):
    (qdisc,) = adq(Machine(), f"plan {TARGET} --min-rate 2.5gbit --max-rate 40Gbit").starting(MQPRIO)
    assert qdisc.endswith("mode channel shaper bw_rlimit min_rate 0bit 2500Mbit max_rate 0bit 40Gbit")


def test_masks_of_more_than_32_queues_have_commas(adq):
    masks = written(adq(Machine(cpus=64), f"plan -a {ADDRESS} -c 0-31"), "xps_rxqs")
    assert masks[-3:] == ["80000000", "1,00000000", "2,00000000"]


def test_another_nic_gets_what_it_can_do_and_is_told_the_rest(adq):
    machine = Machine("mlx5_core", queues=4)
    plan = adq(machine, f"plan -a {ADDRESS} -c 1,3 --max-rate 1Gbit")
    assert plan.starting("tc", "ethtool") == [
        "ethtool -C eth0 adaptive-rx off adaptive-tx off rx-usecs 0 tx-usecs 500"
    ]
    assert written(plan, "smp_affinity_list") == ["1", "3", "1", "3"]
    assert written(plan, "xps_rxqs") == ["1", "2", "4", "8"]
    assert "left out: traffic classes and filters (eth0 (mlx5_core)" in plan.output
    assert "left out: rate limits" in plan.output


def test_software_classes_on_a_bare_machine(adq):
    machine = Machine("veth", queues=4)
    machine.coalesces = False
    for path in [
        path for path in machine.files if any(word in path for word in ("cpufreq", "run/", "inter"))
    ]:
        del machine.files[path]
    plan = adq(machine, f"plan -a {ADDRESS} -c 1,3 --classes software")
    assert plan.starting(MQPRIO, FILTER, "sleep", "ethtool") == [
        f"{MQPRIO} map 0 1 queues 2@0 2@2 hw 0",
        f"{FILTER} ip prio 1 flower dst_ip {ADDRESS}/32 ip_proto tcp dst_port 4420 skip_hw hw_tc 1",
    ]
    assert written(plan, "xps_rxqs") == ["5", "a", "5", "a"]
    left_out = [line.split(": ")[1] for line in plan.starting("# left out")]
    assert left_out == [
        "irqbalance",
        "the performance governor",
        "steering of received packets",
        "coalescing",
        "IRQ affinity",
        "interrupt suspension",
    ]


def test_the_plan_is_quoted_for_a_shell(adq):
    name = "a;$(b)'&"
    machine = Machine("veth", queues=4)
    machine.files = {path.replace("eth0", name): text for path, text in machine.files.items()}
    machine.addresses[name] = machine.addresses.pop("eth0")
    lines = [
        line for line in adq(machine, f"plan -a {ADDRESS} -c 1 --classes software").commands if "$(" in line
    ]
    assert len(lines) > 5
    assert all(any(name in word for word in shlex.split(line)) for line in lines)


@pytest.mark.parametrize(
    "names",
    [
        ("mlx5_async0@pci:0000:af:00.0", "mlx5_comp0@pci:0000:af:00.0", "mlx5_comp1@pci:0000:af:00.0"),
        ("virtio0-config", "virtio0-input.0", "virtio0-input.1", "virtio0-output.1"),
        ("eth0", "eth0-rx-0", "eth0-rx-1", "eth0-tx-0"),
        ("eth0-event-4", "eth0-0", "eth0-1", "eth01-0"),
    ],
)
def test_irqs_are_found_by_their_names(names):
    machine = Machine("other", queues=4)
    rows = [*enumerate(names, start=100), (7, "eth0-rx-2")]  # 7 is not the device's
    machine.files["/proc/interrupts"] = "\n".join(f" {irq}:  0  0  PCI-MSI  {name}" for irq, name in rows)
    assert f"{NET}/device/msi_irqs/103" in machine.files
    assert receive_irqs(machine, "eth0") == {0: 101, 1: 102}


@pytest.mark.parametrize("options", [TARGET, HOST, "--baseline -i eth0"])
def test_tcp_may_take_a_quarter_of_a_small_machines_memory(adq, options):
    machine = Machine()
    machine.files["/proc/meminfo"] = "MemTotal:        2097152 kB"
    assert sysctls(adq(machine, f"plan {options}"))["tcp_mem"] == "65536 87381 131072"
    machine.page_size = lambda: 65536
    assert sysctls(adq(machine, f"plan {options}"))["tcp_mem"] == "4096 5461 8192"
