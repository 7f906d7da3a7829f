"""A model of a machine with one NIC, eth0, for adq.py to work on. Nothing reaches the real one.

It refuses and forgets what the ice drivers do, going by their source and documentation; no part was
captured from hardware. The shapes of tc's and ip's answers are those of iproute2 6.1.
"""

import copy
import errno
import itertools
import json
import os
import re
from pathlib import Path

from nvlane.adq.netlink import NAPI_SETTINGS, Napi
from nvlane.adq.notation import parse_rate
from nvlane.adq.system import Result, System
from nvlane.client import Failure

ICE_DRIVERS = ("in-tree", "intel-old", "intel-new")
ADDRESS, ADDRESS6 = "192.0.2.1", "2001:db8::1"
SOCKET = "/model/rpc.sock"
NET = "/sys/class/net/eth0"
SYSCTLS = {
    "core/somaxconn": "128",
    "core/netdev_max_backlog": "1000",
    "core/busy_poll": "50",
    "core/busy_read": "0",
    "core/rmem_max": "212992",
    "core/wmem_max": "212992",
    "ipv4/tcp_max_syn_backlog": "512",
    "ipv4/tcp_mem": "10686\t14249\t21372",
    "ipv4/tcp_rmem": "4096\t131072\t6291456",
    "ipv4/tcp_wmem": "4096\t16384\t4194304",
}


class Refusal(Exception):
    pass


def insist(condition, complaint):
    if not condition:
        raise Refusal(complaint)


def pairs(words):
    return dict(zip(words[::2], words[1::2], strict=True))


def driver_answers(name):
    text = (Path(__file__).parent / "drivers" / f"{name}.txt").read_text()
    parts = re.split(r"^\$ ethtool (\S+) eth0\n", text, flags=re.MULTILINE)[1:]
    return {
        option: dict(re.findall(r"^(\S+) *: (.+)$", answer, re.MULTILINE))
        for option, answer in pairs(parts).items()
    }


class Machine(System):
    """Its NIC is on the NUMA node of the odd CPUs. `driver` is one of ICE_DRIVERS, or any other name."""

    def __init__(self, driver="intel-new", *, kernel="6.12.0", cpus=16, queues=None):
        self.driver, self.cpus, self.is_ice = driver, cpus, driver in ICE_DRIVERS
        other = {"-i": {"driver": driver}, "-k": {"hw-tc-offload": "off [fixed]"}, "--show-priv-flags": {}}
        self.answers = driver_answers(driver) if self.is_ice else other
        self.files = {f"/proc/sys/net/{name}": value for name, value in SYSCTLS.items()} | {
            "/proc/sys/kernel/osrelease": kernel,
            "/proc/sys/kernel/random/boot_id": "first boot",
            "/proc/meminfo": "MemTotal:       100663296 kB\nMemFree:         1000000 kB",
            "/run/systemd/system": "",
            "/sys/class/net/lo/speed": "",
            "/sys/devices/system/cpu/online": f"0-{cpus - 1}",
            "/sys/devices/system/cpu/cpufreq/policy0/scaling_governor": "powersave",
            "/sys/module/nvme_tcp/parameters/so_priority": "0",
            f"{NET}/speed": "100000",
            f"{NET}/napi_defer_hard_irqs": "0",
            f"{NET}/gro_flush_timeout": "0",
            f"{NET}/device/local_cpulist": ",".join(map(str, range(1, cpus, 2))),
        }
        self.addresses = {"lo": ["127.0.0.1", "::1"], "eth0": [ADDRESS, ADDRESS6, "fe80::1"]}
        self.irqbalance, self.root, self.hook, self.filters, self.inline_fd = True, None, None, [], None
        self.coalesces = self.is_root_user = True
        self.namespace = "net:[1]"
        self.target, self.napi_ids = None, {}
        self.changes = []  # every attempt to change something
        self.before_change = lambda line: None  # may raise Refusal
        self._irq_numbers, self._handles = itertools.count(100), itertools.count(1)
        self.has_napi_settings = tuple(map(int, re.findall(r"\d+", kernel)[:2])) >= (6, 13)
        self.build_queues(queues or cpus)

    def bind_irdma(self):
        self.files[f"{NET}/device/ice.roce.0/driver/unbind"] = ""
        self.files[f"{NET}/device/infiniband/irdma0/node_type"] = "1: CA"

    def unbind_irdma(self):
        del self.files[f"{NET}/device/ice.roce.0/driver/unbind"]
        del self.files[f"{NET}/device/infiniband/irdma0/node_type"]
        self.files[f"{NET}/device/ice.roce.0/uevent"] = ""

    def build_queues(self, count):
        """With new IRQ numbers and NAPI IDs, and all else at its default."""
        gone = (f"{NET}/queues/", f"{NET}/device/msi_irqs/", "/proc/irq/")
        self.files = {path: text for path, text in self.files.items() if not path.startswith(gone)}
        self.irqs = [next(self._irq_numbers) for _ in range(count)]
        prefix = "ice-eth0-TxRx-" if self.is_ice else "eth0-rx-"
        names = {irq: f"{prefix}{queue}" for queue, irq in enumerate(self.irqs)}
        names |= {98: "ice-0000:af:00.0:misc", 99: "ice-0000:af:00.0:ctrl-TxRx-0"}
        self.files["/proc/interrupts"] = "\n".join(f" {n}: 0 0 PCI-MSI 1-edge {names[n]}" for n in names)
        for irq in names:
            self.files[f"{NET}/device/msi_irqs/{irq}"] = "msix"
            self.files[f"/proc/irq/{irq}/smp_affinity_list"] = f"0-{self.cpus - 1}"
        for queue in range(count):
            self.files[f"{NET}/queues/rx-{queue}/rps_cpus"] = "0000"
            self.files[f"{NET}/queues/tx-{queue}/xps_rxqs"] = "0000"
            self.files[f"{NET}/queues/tx-{queue}/xps_cpus"] = f"{1 << queue:x}"
        default = {"adaptive-rx": "on", "adaptive-tx": "on", "rx-usecs": "50", "tx-usecs": "50"}
        self.coalescing = [dict(default) for _ in range(count)]
        self.deferral = {8000 + irq: dict.fromkeys(NAPI_SETTINGS, 0) for irq in self.irqs}

    def deferrals(self):
        return [tuple(settings.values()) for settings in self.deferral.values()]

    def affinities(self):
        return [self.files[f"/proc/irq/{irq}/smp_affinity_list"] for irq in self.irqs]

    def xps(self, name="xps_rxqs"):
        masks = (self.files[f"{NET}/queues/tx-{queue}/{name}"] for queue in range(len(self.irqs)))
        return [int(mask.replace(",", ""), 16) for mask in masks]

    def settings(self):
        """All that revert has to restore."""
        files = {
            path: text.split() for path, text in self.files.items() if not re.search("irq|inter|xps", path)
        }
        filters = sorted(
            json.dumps(row | {"options": row["options"] | {"handle": 0}}) for row in self.filters
        )
        queues = self.affinities(), self.xps(), self.xps("xps_cpus"), self.coalescing, self.deferrals()
        qdiscs = self.root, self.hook, filters
        return copy.deepcopy((files, self.answers, self.irqbalance, self.inline_fd, qdiscs, queues))

    def refuse(self, pattern):
        def check(line):
            insist(not re.search(pattern, line), "refused by the test")

        self.before_change = check

    def run_target(self, cores=(1, 3, 5, 7, 9), listeners=((ADDRESS, 4420),), priority=1, mode=1):
        """Returns the answer to sock_get_placement, for the test to alter."""
        reactors = [
            {
                "core": index,
                "cpus": str(cpus),
                "polling": "epoll",
                "connections": 0,
                "busy_connections": 0,
                "queues": [],
            }
            for index, cpus in enumerate(cores)
        ]
        placement = {"impl_name": "posix", "placement_mode": mode, "idle_reactors": [], "reactors": reactors}
        addresses = [{"trtype": "TCP", "traddr": host, "trsvcid": str(port)} for host, port in listeners]
        self.target = {
            "sock_get_placement": placement,
            "nvmf_get_transports": [{"trtype": "TCP", "sock_priority": priority}],
            "nvmf_get_subsystems": [{"listen_addresses": addresses}] * 2,
        }
        return placement

    # System

    def read(self, path):
        return self.files.get(path)

    def write(self, path, text):
        try:
            self._change(f"{path} {text}")
        except Refusal:
            raise OSError(errno.EIO, os.strerror(errno.EIO)) from None
        assert path in self.files
        assert "xps" not in path or all(len(group) <= 8 for group in text.split(","))
        self.files[path] = text

    def names(self, folder):
        below = (path.removeprefix(f"{folder}/") for path in self.files if path.startswith(f"{folder}/"))
        return sorted({path.partition("/")[0] for path in below})

    def exists(self, path):
        return path in self.files or bool(self.names(path))

    def sleep(self, seconds):
        pass

    def is_root(self):
        return self.is_root_user

    def network_namespace(self):
        return self.namespace

    def queues_by_napi_id(self, interface):
        return self.napi_ids

    def napis(self, interface):
        rows = reversed(self.deferral.items())
        return [Napi(key, dict(settings) if self.has_napi_settings else {}) for key, settings in rows]

    def set_napi(self, napi_id, settings):
        try:
            self._change(f"napi-set {napi_id}")
        except Refusal:
            raise OSError(errno.EPERM, os.strerror(errno.EPERM)) from None
        self.deferral[napi_id].update(settings)

    def page_size(self):
        return 4096

    def rpc(self, socket, method, params=None):
        if socket != SOCKET or not self.target:
            raise Failure(f"cannot connect to {socket}")
        return self.target[method]

    def run(self, *argv):
        try:
            if {"add", "del", "set", "start", "stop", "-K", "-L", "-C", "--coalesce", "--set-priv-flags"} & {
                *argv
            }:
                self._change(" ".join(argv))
            answer = getattr(self, f"_{argv[0]}")(*argv[1:])
        except Refusal as refusal:
            return Result(1, "", str(refusal))
        return Result(0, json.dumps(answer) if "-j" in argv else answer or "")

    def _change(self, line):
        self.changes.append(line)
        self.before_change(line)

    # Commands

    def _systemctl(self, verb, _name):
        if verb == "is-active":
            insist(self.irqbalance, "inactive")
        else:
            self.irqbalance = verb == "start"

    def _ip(self, _json, what, *_):
        if what == "route":
            return [{"dev": "eth0"}]
        return [
            {"ifname": name, "addr_info": [{"local": address} for address in addresses]}
            for name, addresses in self.addresses.items()
        ]

    def _devlink(self, *words):
        insist(self.inline_fd is not None and "tc1_inline_fd" in words, "kernel answers: Invalid argument")
        if "set" in words:
            self.inline_fd = pairs(words[4:])["value"] == "true"
        values = [{"cmode": "runtime", "value": self.inline_fd}]
        return (
            {"param": {"pci/0000:af:00.0": [{"name": "tc1_inline_fd", "values": values}]}}
            if "-j" in words
            else ""
        )

    @property
    def _has_channels(self):
        return bool(self.root) and self.root["options"].get("mode") == "channel"

    def _ethtool(self, option, _interface, *words):
        if option in self.answers:
            return "".join(f"{name} : {value}\n" for name, value in self.answers[option].items())
        if option == "-K":
            insist(words != ("hw-tc-offload", "off") or not self._has_channels, "ADQ is active")
            self.answers["-k"][words[0]] = words[1]
        elif option == "--set-priv-flags":
            insist(words[0] in self.answers["--show-priv-flags"], "no such flag")
            self.answers["--show-priv-flags"][words[0]] = words[1]
        elif option == "-l":
            return f"Pre-set maximums:\nCombined:\t256\nCurrent hardware settings:\nCombined:\t{len(self.irqs)}\n"
        elif option == "-L":
            insist(not self._has_channels, "Cannot set channels with ADQ configured")
            self.build_queues(int(words[1]))
        elif option == "--per-queue":
            queue = int(words[1], 16).bit_length() - 1
            insist(self.is_ice and queue < len(self.irqs), "Cannot get device per queue parameters")
            return self._coalesce([self.coalescing[queue]], pairs(words[3:]))
        else:
            return self._coalesce(self.coalescing, pairs(words))

    def _coalesce(self, queues, new):
        insist(self.coalesces, "Operation not supported")
        for queue in queues:
            for way in "rx", "tx":
                adaptive, usecs = ((queue | new)[name] for name in (f"adaptive-{way}", f"{way}-usecs"))
                insist(adaptive == "off" or usecs == queue[f"{way}-usecs"], "cannot be changed if adaptive")
            queue.update(new)
        text = "Adaptive RX: {adaptive-rx}  TX: {adaptive-tx}\nrx-usecs: {rx-usecs}\ntx-usecs: {tx-usecs}\n"
        return text.format_map(queues[0])

    def _tc(self, *words):
        if words[:2] == ("-j", "filter"):
            return self.filters
        if words[0] == "-j":
            hook = [{"kind": self.hook, "handle": "ffff:", "parent": "ffff:fff1"}] if self.hook else []
            return [self.root or {"kind": "mq", "handle": "0:", "root": True}, *hook]
        what, verb, _, _, place, *rest = words
        if what == "filter":
            self._filter(verb, rest)
        elif place == "root":
            self._root_qdisc(verb, " ".join(rest))
        else:
            insist(bool(self.hook) == (verb == "del"), "Exclusivity flag on, cannot modify")
            self.hook, self.filters = place if verb == "add" else None, []

    def _root_qdisc(self, verb, text):
        insist(bool(self.root) == (verb == "del"), "Exclusivity flag on, cannot modify")
        if "hw 1" in text or self._has_channels:
            insist(not self.exists(f"{NET}/device/infiniband"), "Device or resource busy")
        assert not any("hw_tc" in row["options"] for row in self.filters), "a filter would outlive its class"
        if verb == "del":
            count = self.cpus if self._has_channels else len(self.irqs)
            self.root = self.inline_fd = None
        else:
            priorities = [int(word) for word in re.search(r"map ([\d ]+)", text)[1].split()]
            spans = [[int(at), int(at) + int(n) - 1] for n, at in re.findall(r"(\d+)@(\d+)", text)]
            insist(spans[-1][1] < len(self.irqs), "Invalid argument")
            options = {"map": (priorities + [0] * 16)[:16], "queues": spans}
            options["mode"] = "channel" if "hw 1 mode channel" in text else "dcb"
            for name, *rates in re.findall(r"(m.._rate) (\S+) (\S+)", text):
                options[name] = [0 if rate[0] == "0" else parse_rate(rate) // 8 for rate in rates]
            self.root = {"kind": "mqprio", "handle": "8001:", "root": True, "options": options}
            count = spans[-1][1] + 1 if self._has_channels else len(self.irqs)
            self.inline_fd = False if self._has_channels and self.driver == "intel-new" else None
        self.build_queues(count)

    def _filter(self, verb, words):
        flags = [word for word in words if word.startswith("skip_")]
        given = pairs([word for word in words if word not in ("flower", *flags)])
        place = {"protocol": given.pop("protocol"), "pref": int(given.pop("prio")), "kind": "flower"}
        if verb == "del":
            doomed = place["pref"], int(given["handle"])
            self.filters = [row for row in self.filters if (row["pref"], row["options"]["handle"]) != doomed]
            return
        insist(self.hook, "Parent Qdisc doesn't exists")
        for row in self.filters:
            insist(row["pref"] != place["pref"] or place.items() <= row.items(), "priority is taken")
        if flags == ["skip_sw"]:
            insist(self._has_channels and self.answers["-k"]["hw-tc-offload"] == "on", "cannot offload")
            insist(self.answers["--show-priv-flags"].get("fw-lldp-agent") != "on", "Invalid argument")
        options = {"handle": next(self._handles), "hw_tc": int(given.pop("hw_tc")), flags[0]: True}
        options["in_hw" if flags == ["skip_sw"] else "not_in_hw"] = True
        keys = {key: int(text) if "port" in key else text.partition("/")[0] for key, text in given.items()}
        self.filters.append(place | {"chain": 0, "options": options | {"keys": keys}})
