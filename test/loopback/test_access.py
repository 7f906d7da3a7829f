"""Namespaces by host, read-only namespaces and referrals, and how all settings for sharing are kept."""

import json
import socket

import pytest
from harness import nvme, sharing
from harness.nvme import EVENT_DISCOVERY, EVENT_NAMESPACES, NOTICE_DISCOVERY, NOTICE_NAMESPACES, Log, Status
from harness.sharing import ana_log, host_nqn
from harness.target import Target, listen_address, nvlane_client, spdk_client

# Hosts are only told of it. Nothing connects there.
PEER = listen_address(("127.0.0.2", 8009))
OTHER_NQN = "nqn.2025-01.org.example:elsewhere"


def test_a_hidden_namespace_exists_only_for_its_hosts(target):
    subsystem = target.export(ana_reporting=True)
    subsystem.add_namespace(target.malloc(), no_auto_visible=True)
    chosen, other = (subsystem.connect(hostnqn=host_nqn(number)) for number in range(2))
    unheard = other.watch(NOTICE_NAMESPACES | nvme.NOTICE_ANA)

    def sees(controller):
        io = controller.io_queue()
        statuses = io.statuses([nvme.read(0, 1), nvme.write(0, bytes(512)), sharing.report_command()])
        asked = [nvme.identify(nvme.Cns.DESCRIPTORS, 1), nvme.get_log(Log.SMART, 512, nsid=1)]
        statuses += controller.admin.statuses([*asked, nvme.get_feature(0x82, nsid=1)])
        assert set(statuses) in ({0}, {Status.INVALID_NAMESPACE})
        shown = [controller.active_namespaces(), controller.namespace().nsze, ana_log(controller)[1][1][1]]
        assert shown == ([[], 0, []] if statuses[0] else [[1], 8192, [1]])
        return not statuses[0]

    assert not sees(chosen)
    for method, visible in [("nvmf_ns_add_host", True), ("nvmf_ns_remove_host", False)]:
        notice = chosen.watch(NOTICE_NAMESPACES)
        subsystem.rpc(method, nsid=1, host=host_nqn(0))
        assert chosen.admin.finish(notice).result == EVENT_NAMESPACES
        assert nvme.nsid_list(chosen.log(Log.CHANGED_NAMESPACES, 4096)) == [1]
        assert sees(chosen) == sees(subsystem.connect(hostnqn=host_nqn(0))) == visible and not sees(other)
        assert subsystem.describe()["namespaces"][0]["hosts"] == [{"nqn": host_nqn(0)}] * visible
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    assert not sees(other) and unheard.status is None
    subsystem.add_namespace(target.malloc())
    assert sees(other)


def test_mistakes_about_hosts_are_named(target, subsystem):
    subsystem.add_namespace(target.null(), no_auto_visible=True)
    for method, nsid, host, word in [
        ("nvmf_ns_add_host", 1, host_nqn(0), "no_auto_visible"),
        ("nvmf_ns_add_host", 3, host_nqn(0), "nsid 3"),
        ("nvmf_ns_add_host", 2, "nonsense", "nonsense"),
        ("nvmf_ns_remove_host", 2, host_nqn(0), "not on the list"),
    ]:
        assert word in target.rpc_error(method, nqn=subsystem.nqn, nsid=nsid, host=host).message


def test_a_read_only_namespace_refuses_every_write(target, disk_file):
    disk_file.write_bytes(content := b"k" * 4096)
    subsystem = target.export()
    subsystem.add_namespace(target.aio(disk_file), read_only=True)
    controller = subsystem.connect()
    io = controller.io_queue()
    writes = [nvme.write(0, bytes(512)), nvme.write_zeroes(0, 1), nvme.dataset_management([(0, 8)])]
    assert set(io.statuses([*writes, nvme.copy(0, [(1, 1)])])) == {Status.WRITE_PROTECTED}
    pair = nvme.compare_and_write(0, content[:512], bytes(512))
    assert io.statuses(pair) == [Status.FAILED_FUSED, Status.WRITE_PROTECTED]
    assert controller.namespace().nsattr == 1 and io.read(0, 8) == disk_file.read_bytes() == content


def test_referrals_are_in_the_discovery_log(target, subsystem):
    discovery = subsystem.discovery()
    own, notice = discovery.discover(), discovery.watch(NOTICE_DISCOVERY)
    referrals = [{"address": PEER}, {"address": PEER | {"trtype": "RDMA"}, "subnqn": OTHER_NQN}]
    target.rpc("nvmf_discovery_add_referral", secure_channel=True, **referrals[0])
    target.rpc("nvmf_discovery_add_referral", **referrals[1])
    assert discovery.admin.finish(notice).result == EVENT_DISCOVERY
    first, second = discovery.discover()[len(own) :]
    assert (first.trtype, first.subtype, first.subnqn, first.sectype) == (3, 1, nvme.DISCOVERY_NQN, 2)
    assert (second.trtype, second.subtype, second.subnqn) == (1, 2, OTHER_NQN)
    assert (first.traddr, first.trsvcid, first.cntlid) == ("127.0.0.2", "8009", nvme.ANY_CONTROLLER)
    for params, word in [
        (referrals[0], "already exists"),
        ({"address": PEER | {"traddr": "0.0.0.0"}}, "wildcard"),
        ({"address": PEER | {"trtype": "fc"}}, "fc"),
        ({"address": PEER, "subnqn": "nonsense"}, "nonsense"),
    ]:
        assert word in target.rpc_error("nvmf_discovery_add_referral", **params).message
    for referral in referrals:
        target.rpc("nvmf_discovery_remove_referral", **referral)
    assert "no referral" in target.rpc_error("nvmf_discovery_remove_referral", address=PEER).message
    assert discovery.discover() == own


@pytest.mark.parametrize("client", [nvlane_client, spdk_client])
def test_both_clients_have_the_methods(target, tmp_path, client):
    subsystem = target.export(ana_reporting=True)
    nqn, peer = subsystem.nqn, "-t tcp -a 127.0.0.2 -s 8009"
    here = f"-t tcp -a 127.0.0.1 -s {subsystem.address[1]}"
    lines = [
        f"nvmf_subsystem_add_ns {nqn} {target.null()} -a 2 -i -p {tmp_path}/ptpl",
        f"nvmf_subsystem_set_ns_ana_group {nqn} 1 3",
        f"nvmf_subsystem_listener_set_ana_state {nqn} {here} -g 3 -n non_optimized",
        *(f"nvmf_ns_add_host {nqn} 1 {host_nqn(number)}" for number in range(2)),
        f"nvmf_ns_remove_host {nqn} 1 {host_nqn(1)}",
        f"nvmf_discovery_add_referral {peer} -k",
        "nvmf_discovery_get_referrals",
        f"nvmf_discovery_remove_referral {peer}",
    ]
    printed = target.cli(client(), "", stdin="\n".join(lines) + "\n").stdout
    listed = json.loads(printed[printed.index("[") : printed.rindex("]") + 1])
    assert listed == [{"address": PEER, "secure_channel": True, "subnqn": nvme.DISCOVERY_NQN}]
    assert target.rpc("nvmf_discovery_get_referrals") == []
    controller = subsystem.connect(hostnqn=host_nqn(0))
    assert (ana_log(controller)[1][3], controller.namespace().rescap) == ((2, [1]), 0xFF)
    assert subsystem.connect(hostnqn=host_nqn(1)).active_namespaces() == []


def configure(target, disk_file):
    subsystem = target.export(ana_reporting=True, max_namespaces=4)
    options = {"no_auto_visible": True, "read_only": True, "ptpl_file": f"{disk_file}.ptpl"}
    subsystem.add_namespace(target.aio(disk_file, name="file"), **options)
    subsystem.rpc("nvmf_subsystem_set_ns_ana_group", nsid=1, anagrpid=3)
    for number in (0, 2):
        subsystem.rpc("nvmf_ns_add_host", nsid=1, host=host_nqn(number))
    for state, group in [("inaccessible", 0), ("non_optimized", 3), ("optimized", 2)]:
        where = {"listen_address": listen_address(subsystem.address), "anagrpid": group}
        subsystem.rpc("nvmf_subsystem_listener_set_ana_state", ana_state=state, **where)
    target.rpc("nvmf_discovery_add_referral", address=PEER, subnqn=OTHER_NQN, secure_channel=True)
    return subsystem


def check(subsystem):
    controller = subsystem.connect(hostnqn=host_nqn(0))
    assert ana_log(controller)[1] == {1: (3, []), 2: (1, []), 3: (2, [1]), 4: (3, [])}
    assert (controller.namespace().nsattr, controller.namespace().rescap) == (1, 0xFF)
    assert subsystem.connect(hostnqn=host_nqn(1)).active_namespaces() == []
    referral = subsystem.discovery().discover()[-1]
    assert (referral.subnqn, referral.sectype) == (OTHER_NQN, 2)


def test_a_saved_configuration_has_every_setting(own_target, disk_file, tmp_path):
    subsystem = configure(own_target(), disk_file)
    (saved := tmp_path / "saved.json").write_text(json.dumps(subsystem.target.configuration()))
    assert Target("--check-config", saved).spawn().wait_exit() == 0
    subsystem.target.stop()
    subsystem.target = own_target("-c", saved)
    check(subsystem)
    subsystem.target.close_hosts()
    subsystem.target.stop()
    subsystem.target = own_target("--wait-for-rpc")
    subsystem.target.cli(nvlane_client(), "load_config", stdin=saved.read_text())
    check(subsystem)


def test_the_state_file_keeps_them_while_a_disk_and_an_address_are_missing(own_target, disk_file, tmp_path):
    def restart():
        subsystem.target.kill()
        subsystem.target = own_target("--state-file", tmp_path / "state")

    subsystem = configure(own_target("--state-file", tmp_path / "state"), disk_file)
    subsystem.target.kill()
    aside = disk_file.rename(disk_file.with_suffix(".aside"))
    with socket.create_server(subsystem.address):
        restart()
        assert subsystem.describe()["namespaces"][0]["waiting"]
        assert subsystem.describe()["listen_addresses"] == []
        subsystem.rpc("nvmf_ns_remove_host", nsid=1, host=host_nqn(2))
        restart()
    aside.rename(disk_file)
    restart()
    check(subsystem)
    assert subsystem.describe()["namespaces"][0]["hosts"] == [{"nqn": host_nqn(0)}]


def test_the_hosts_of_a_missing_namespace_do_not_pass_to_another(own_target, disk_file, tmp_path):
    subsystem = configure(own_target("--state-file", tmp_path / "state"), disk_file)
    subsystem.target.kill()
    disk_file.unlink()
    subsystem.target = target = own_target("--state-file", tmp_path / "state")
    other = {"bdev_name": target.null(), "nsid": 1, "no_auto_visible": True}
    assert (
        target.rpc_error("nvmf_subsystem_add_ns", nqn=subsystem.nqn, namespace=other).reason
        == "already_exists"
    )
    subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
    subsystem.rpc("nvmf_subsystem_add_ns", namespace=other)
    target.kill()
    subsystem.target = own_target("--state-file", tmp_path / "state")
    assert subsystem.describe()["namespaces"][0]["hosts"] == []
    assert "nvmf_ns_add_host" not in (tmp_path / "state").read_text()
