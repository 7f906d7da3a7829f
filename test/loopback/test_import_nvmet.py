"""rpc.py import_nvmet, and what the target has for it. test/guest runs it against the real kernel target."""

import copy
import json
import os
import select
import signal
import socket
import subprocess
import tempfile
import uuid

import pytest
from harness.host import CommandFailed, Queue
from harness.sharing import ana_log
from harness.target import Subsystem, Target, nvlane_client
from harness.util import DATA, free_port, require, wait_until

NQN, HOST = "nqn.2026-01.com.example:disk1", "nqn.2026-01.com.example:host1"
KEY = "DHHC-1:00:c2VjcmV0c2VjcmV0c2VjcmV0c2VjcmV0c2VjcmV0c2Vj:"


class Saved:
    """The sample, on a disk and a port of the test's own."""

    def __init__(self, target, disk_file):
        self.target, self.disk, self.path = target, disk_file, disk_file.with_name("nvmet.json")
        self.root = json.loads((DATA / "nvmet.json").read_text())
        (self.port,), (self.subsystem,), (self.host,) = (
            self.root[k] for k in ("ports", "subsystems", "hosts")
        )
        (self.namespace,) = self.subsystem["namespaces"]
        self.address = ("127.0.0.1", free_port())
        self.port["addr"]["trsvcid"] = str(self.address[1])
        self.namespace["device"]["path"] = str(disk_file)

    def add_namespace(self, nsid, **device):
        self.subsystem["namespaces"].append(copy.deepcopy(self.namespace) | {"nsid": nsid})
        self.subsystem["namespaces"][-1]["device"] |= {"uuid": str(uuid.UUID(int=nsid))} | device

    def add_port(self, **addr):
        self.root["ports"].append(copy.deepcopy(self.port) | {"portid": 2})
        self.root["ports"][-1]["addr"] |= {"trsvcid": str(free_port())} | addr
        return self.root["ports"][-1]

    def run(self, flags="", status=0):
        self.path.write_text(json.dumps(self.root))
        return self.target.cli(nvlane_client(), f"import_nvmet {self.path} {flags}", status=status)

    def refusal(self, flags=""):
        before = self.target.configuration()
        done = self.run(flags, status=1)
        assert self.target.configuration() == before and "Traceback" not in done.stderr
        return done.stderr

    def connect(self, nqn=NQN, hostnqn=HOST, address=None):
        return Subsystem(self.target, nqn, address or self.address).connect(hostnqn=hostnqn)


@pytest.fixture
def saved(target, disk_file):
    return Saved(target, disk_file)


def test_a_host_sees_what_the_kernel_showed(saved):
    saved.disk.write_bytes(b"data" * 4096)
    saved.add_namespace(2000, nguid="ab:" * 15 + "ab")
    saved.subsystem["attr"]["ieee_oui"] = "0x00a0b1"
    assert saved.run().stdout == f"{NQN}: 2 namespaces, 1 listener\n"
    controller = saved.connect()
    identity, block_size = controller.identify(), min(os.statvfs(saved.disk).f_bsize, 4096)
    assert (identity.sn, identity.mn.strip(), identity.cntlid) == (b"5c1f0e9a7b3d2c4e6f80", b"Linux", 100)
    assert (identity.fr, identity.ieee) == (b"6.12.0  ", 0xA0B1)
    assert (identity.ioccsz, identity.mdts) == ((64 + 16384) // 16, 9)
    assert controller.active_namespaces() == [7, 2000]
    assert controller.identifiers(7) == {"uuid": uuid.UUID(saved.namespace["device"]["uuid"]).bytes}
    assert controller.identifiers(2000) == {"uuid": uuid.UUID(int=2000).bytes, "nguid": b"\xab" * 16}
    assert (controller.namespace(7).nguid, 1 << controller.namespace(7).lbads) == (bytes(16), block_size)
    listed = saved.target.rpc("nvmf_get_subsystems", nqn=NQN)[0]["namespaces"]
    assert ["nguid" in namespace for namespace in listed] == [False, True]
    assert controller.io_queue().read(1, 1, nsid=7, block_size=block_size) == b"data" * (block_size // 4)
    with pytest.raises(CommandFailed):
        saved.connect(hostnqn=HOST + "x")


def test_the_kernels_free_form_names_are_kept_across_a_restart(start_target, disk_file, tmp_path):
    saved = Saved(start_target("--state-file", tmp_path / "state"), disk_file)
    saved.root = json.loads(json.dumps(saved.root).replace(NQN, "testnqn").replace(HOST, "host one"))
    saved.run(f"--block-size {disk_file}=512")
    saved.target.stop()
    saved.target = start_target("--state-file", tmp_path / "state")
    controller = saved.connect("testnqn", "host one")
    assert (controller.namespace(7).lbads, set(controller.identifiers(7))) == (9, {"uuid"})
    assert controller.identify().cmic & 8
    controller.close()


def test_a_dry_run_changes_nothing_and_prints_a_file_that_loads(saved, start_target, tmp_path):
    before, path = saved.target.configuration(), tmp_path / "printed.json"
    assert "nvmf_subsystem_add_ns" in saved.run("--dry-run").stdout
    assert saved.target.configuration() == before
    for line in (f"-s {tmp_path}/none import_nvmet --dry-run", "--dry-run import_nvmet"):
        done = saved.target.cli(nvlane_client(), f"{line} {saved.path}")
        assert "no target was reached" in done.stderr
        path.write_text(done.stdout)
    start_target("-c", path)
    assert saved.connect().active_namespaces() == [7]
    saved.target.close_hosts()


def test_all_that_would_be_lost_is_named_first(saved):
    saved.add_namespace(1, path="/nowhere")
    saved.add_namespace(2, uuid="")
    saved.add_namespace(20000)
    saved.add_namespace(3)
    saved.subsystem["namespaces"][-1]["enable"] = 0
    saved.add_port(trtype="fc", adrfam="fc", traddr="nn-0x1:pn-0x2")
    saved.port["referrals"] = [{"name": "peer", "enable": 1, "addr": {}}]
    saved.namespace["resv"] = {"enable": "1"}
    saved.subsystem["attr"] |= {"pi_enable": "1", "new\x1b[2J": "x"}
    saved.root["subsystems"].append({"nqn": "through", "passthru": [{"device": {"path": "/dev/nvme0"}}]})
    saved.port["subsystems"].append("through")
    lost = [
        line for line in saved.refusal("--accept-weaker-security").splitlines() if line.startswith("lost:")
    ]
    words = [
        "pi_enable",
        "reservations",
        "/nowhere",
        "no uuid",
        "16384",
        "not enabled",
        "through",
        "referral",
    ]
    words += ["'fc'", r"new\x1b", "is shared"]
    assert len(lost) == len(words) and all(word in line for word, line in zip(words, lost, strict=True)), lost
    assert saved.run("--accept-losses").stdout == f"{NQN}: 2 namespaces, 1 listener\n"


def test_weaker_security_needs_its_own_flag_and_no_key_is_printed(saved):
    saved.host["dhchap"] |= {"key": KEY, "ctrl_key": "unusual-secret", "future_key": "another-secret"}
    saved.port["addr"] |= {"tsas": "tls1.3", "treq": "required"}
    said = saved.refusal("--accept-losses")
    assert "DH-HMAC-CHAP" in said and "requires TLS" in said and "--accept-weaker-security" in said
    saved.subsystem["attr"]["qid_max"] = KEY
    said += saved.refusal()
    del saved.subsystem["attr"]["qid_max"]
    for flags in ("--dry-run", ""):
        done = saved.run(f"--accept-losses --accept-weaker-security {flags}")
        said += done.stdout + done.stderr
    assert "c2Vj" not in said and "-secret" not in said


def test_a_list_of_hosts_wins_over_any_host(saved):
    saved.subsystem["attr"]["allow_any_host"] = "1"
    saved.run()
    assert saved.target.rpc("nvmf_get_subsystems", nqn=NQN)[0]["allow_any_host"] is False


def test_every_error_is_named_and_no_flag_gets_past_it(saved):
    saved.add_namespace(7, uuid="12")
    saved.subsystem["attr"] |= {"serial": "s" * 21, "cntlid_max": "5", "allow_any_host": "maybe"}
    saved.add_port(traddr="0.0.0.0", trsvcid=saved.address[1])
    saved.add_port(traddr="example", trsvcid="x")["subsystems"] = ["ghost"]
    saved.root["hosts"] = {"nqn": KEY}
    said = saved.refusal("--accept-losses --accept-weaker-security --skip-port 9 --block-size /x=512")
    words = [
        "uuid '12'",
        "nsid 7",
        "attr.serial",
        "cntlid_max",
        "maybe",
        "overlaps",
        "traddr",
        "trsvcid",
        "ghost",
    ]
    assert [word for word in [*words, "hosts must", "no port 9", "on /x"] if word not in said] == []


@pytest.mark.parametrize("text", ["", "[]", '{"subsystems": []}', '{"subsystems": [{"config": []}]}'])
def test_a_file_of_another_kind(target, text):
    assert "Traceback" not in target.cli(nvlane_client(), "import_nvmet -", stdin=text, status=1).stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", ":2: not valid JSON: Expecting value"),
        ('{"hosts": [],\n}', "not valid JSON"),
        ('{"hosts":\n[', ":2: not valid JSON: Expecting value"),
        ('{"hosts": [], "hosts": []}', 'duplicate key "hosts"'),
    ],
)
def test_a_slip_in_the_json_is_named(target, text, cause):
    assert cause in target.cli(nvlane_client(), "import_nvmet -", stdin=text, status=1).stderr


def test_conflicts_with_the_target_are_found_first(saved, tmp_path):
    (tmp_path / "link").symlink_to(saved.disk)
    saved.target.export(saved.target.aio(tmp_path / "link", name="mine"), nqn=NQN, address=saved.address)
    saved.port["addr"]["traddr"] = "0.0.0.0"
    for flags in ("--dry-run", ""):
        said = saved.refusal(flags)
        assert "bdev mine" in said and f"has {NQN} already" in said and "overlaps the target's" in said


def test_a_name_that_is_taken_is_avoided(saved):
    saved.target.null(name="disk1_n7")
    saved.run()
    assert [bdev["name"] for bdev in saved.target.rpc("bdev_get_bdevs")] == ["disk1_n7", "disk1_n7_2"]


def test_a_failure_midway_is_undone(saved):
    saved.target.export(saved.target.null())
    with socket.create_server(("127.0.0.1", 0)) as other:
        saved.add_port(trsvcid=other.getsockname()[1])
        assert "undone" in saved.refusal()
        assert saved.address[1] not in saved.target.listening_ports()
        saved.run("--skip-port 2")
    assert saved.connect().active_namespaces() == [7]


def test_rdma_ports_become_rdma_listeners(saved):
    saved.port["addr"] |= {"trtype": "rdma", "tsas": "connected"}
    calls = json.loads(saved.run("--dry-run").stdout)["subsystems"][0]["config"]
    assert (calls[-2]["method"], calls[-2]["params"]["trtype"]) == ("nvmf_create_transport", "RDMA")
    assert calls[-1]["params"]["listen_address"]["trtype"] == "RDMA"
    saved.add_port(adrfam="ib", traddr="fe80::1")
    assert "lost: port 2, since it has an InfiniBand address" in saved.refusal("--dry-run")


def test_a_file_without_a_whole_block_is_named_first(saved):
    saved.disk.write_bytes(bytes(100))
    assert "holds less than a block" in saved.refusal("--dry-run")


def test_a_folder_that_the_target_cannot_write_to_is_named_first(disk_file):
    """As under the service's ProtectSystem."""
    private = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0)]
    require(subprocess.call([*private, "true"]) == 0, "cannot make a mount namespace")
    target = Target()
    target.argv[:0] = [*private, "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"', disk_file.parent]
    with target:
        assert "ReadWritePaths" in Saved(target, disk_file).refusal("--dry-run")


def test_a_mistyped_demand_for_tls_is_not_taken_for_none(saved):
    saved.port["addr"] |= {"treq": "require", "tsas": "1.3"}
    said = saved.refusal("--accept-losses --accept-weaker-security")
    assert "treq 'require'" in said and "tsas '1.3'" in said


def import_with_signals(saved, signals, *wrapper):
    """Relays the calls, and sends each signal while its method waits for the answer."""
    saved.path.write_text(json.dumps(saved.root))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as server:
        relay = f"{folder}/rpc"
        server.bind(relay)
        server.listen()
        command = [*wrapper, *nvlane_client(), "-s", relay, "import_nvmet", saved.path]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        peers = [server]

        def has_ended():
            for peer in select.select(peers, [], [], 0.05)[0]:
                if peer is server:
                    peers.append(saved.target.keep(server.accept()[0]))
                    continue
                try:
                    request = json.loads(peer.recv(1 << 16))
                    result = saved.target.rpc(request["method"], **request.get("params", {}))
                    if request["method"] in signals:
                        process.send_signal(signals.pop(request["method"]))
                    peer.sendall(json.dumps({"result": result}).encode() + b"\n")
                except (OSError, ValueError):  # it has hung up
                    peers.remove(peer)
            return process.poll() is not None

        wait_until(has_ended, "the import ends", interval=0)
    assert not signals
    return process.communicate()[1]


def test_a_signal_undoes_the_import_and_a_second_does_not_stop_that(saved):
    before = saved.target.configuration()
    signals = {"nvmf_subsystem_add_ns": signal.SIGTERM, "nvmf_delete_subsystem": signal.SIGTERM}
    assert "interrupted; the import is undone" in import_with_signals(saved, signals)
    assert saved.target.configuration() == before


def test_under_nohup_a_hangup_does_not_undo_it(saved):
    import_with_signals(saved, {"nvmf_subsystem_add_ns": signal.SIGHUP}, "env", "--ignore-signal=HUP")
    assert saved.connect().active_namespaces() == [7]


def test_the_ipv6_wildcard_serves_ipv4_too(saved):
    saved.port["addr"] |= {"adrfam": "ipv6", "traddr": "::"}
    printed = saved.run("--dry-run").stdout
    with open("/proc/sys/net/ipv6/bindv6only") as setting:
        assert '"::"' in printed and ('"0.0.0.0"' in printed) == (setting.read() == "0\n")


@pytest.mark.parametrize("ends_by_itself", [False, True])
def test_a_pause_keeps_new_connections_waiting(target, subsystem, io, ends_by_itself):
    target.rpc("nvmf_pause_accepting", timeout_ms=60000)
    known = target.connection_count()
    waiting = target.keep(Queue(subsystem.address, handshake=False))
    waiting.is_quiet()  # time to be accepted wrongly
    assert io.read(0, 1) == bytes(512) and target.connection_count() == known
    target.rpc("nvmf_pause_accepting", timeout_ms=50 * ends_by_itself)
    waiting.handshake()


def test_ana_groups_and_states_are_kept(saved):
    for nsid in (8, 9):
        saved.add_namespace(nsid)
        saved.subsystem["namespaces"][-1] |= {"ana_grpid": nsid - 6, "ana": {"grpid": str(nsid - 6)}}
    standby = saved.add_port()
    standby["ana_groups"][0]["ana"]["state"] = "persistent-loss"
    saved.port["ana_groups"].append({"grpid": 2, "ana": {"state": "non-optimized"}})
    assert "persistent-loss" in saved.run().stderr
    for port, states in [(saved.port, (1, 2, 3)), (standby, (3, 3, 3))]:
        _, groups = ana_log(saved.connect(address=("127.0.0.1", int(port["addr"]["trsvcid"]))))
        assert [groups[group] for group in (1, 2, 3)] == list(zip(states, ([7], [8], [9]), strict=True))


def test_referrals_are_kept_and_taken_back_when_the_import_fails(start_target, disk_file):
    saved = Saved(start_target(), disk_file)
    peer = {"trtype": "tcp", "adrfam": "ipv4", "traddr": "127.0.0.2", "trsvcid": "8009", "treq": "required"}
    saved.port["referrals"] = [{"name": "peer", "enable": 1, "addr": peer}, {"name": "off", "enable": 0}]
    saved.add_port()
    with socket.create_server(saved.address):
        saved.run(status=1)
    assert saved.target.rpc("nvmf_discovery_get_referrals") == []
    for _ in range(2):  # the second time, the target has it already
        saved.run()
        (referral,) = saved.target.rpc("nvmf_discovery_get_referrals")
        assert (referral["address"]["traddr"], referral["secure_channel"]) == ("127.0.0.2", True)
        saved.target.clear()
