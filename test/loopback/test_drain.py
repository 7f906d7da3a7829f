"""nvmf_drain and nvmf_undrain."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

from harness import monitoring, nvme
from harness.nvme import EVENT_ANA, NOTICE_ANA, Status
from harness.remote import attach
from harness.sharing import INACCESSIBLE, NON_OPTIMIZED, OPTIMIZED, ana_log, host_nqn, settle
from harness.target import listen_address, nvlane_client
from harness.util import wait_until

DATA = b"d" * 512


def states(controller):
    return [state for state, _ in ana_log(controller)[1].values()]


def set_state(subsystem, state, **params):
    address = listen_address(subsystem.address)
    subsystem.rpc("nvmf_subsystem_listener_set_ana_state", listen_address=address, ana_state=state, **params)


def is_drained(target):
    return target.rpc("nvmf_get_drain")["drained"]


def drained_metric(target):
    samples = monitoring.parse(monitoring.get(target.metrics_address))
    (value,) = (value for (name, _), value in samples.items() if name == "nvlane_drained")
    return value


def test_every_path_is_inaccessible_until_the_admins_states_return(own_target):
    target = monitoring.with_metrics(own_target)
    subsystem = target.export(target.malloc(), ana_reporting=True, max_namespaces=3)
    plain = target.export(target.malloc())
    set_state(subsystem, "non_optimized", anagrpid=2)
    host, deaf = (subsystem.connect(hostnqn=host_nqn(number)) for number in (0, 1))
    io, stays = host.io_queue(), plain.connect(hostnqn=host_nqn(2)).io_queue()
    plain.discovery()
    assert states(host) == [OPTIMIZED, NON_OPTIMIZED, OPTIMIZED] and drained_metric(target) == 0
    notice, saved, forecast = host.watch(NOTICE_ANA), target.configuration(), target.rpc("nvmf_get_drain")

    result = target.rpc("nvmf_drain")
    assert result == forecast | {"drained": True} == target.rpc("nvmf_drain") and not forecast["drained"]
    assert [(row["hostnqn"], row["nqn"], row["reason"]) for row in result["hosts_without_ana"]] == [
        (deaf.hostnqn, subsystem.nqn, "host_ignores_ana"),
        (host_nqn(2), plain.nqn, "no_ana_reporting"),
    ]
    assert host.admin.finish(notice).result == EVENT_ANA and states(host) == [INACCESSIBLE] * 3
    assert io.status(nvme.write(0, DATA)) == Status.ANA_INACCESSIBLE
    stays.write(0, DATA)
    assert drained_metric(target) == 1 and subsystem.rpc("nvmf_subsystem_get_listeners")[0]["drained"]
    tree = target.cli(nvlane_client(), "ls").stdout.splitlines()
    assert tree[0].startswith("DRAINED") and host_nqn(1) in tree[1] and host_nqn(2) in tree[2]

    assert target.configuration() == saved
    assert target.rpc("framework_apply_config", config=saved, prune=True) == {"changes": [], "notes": []}
    notice = host.watch(NOTICE_ANA)
    set_state(subsystem, "inaccessible", anagrpid=3)
    late = [
        subsystem.connect(subsystem.listen()),
        target.export(ana_reporting=True, max_namespaces=3).connect(),
    ]
    assert [states(each) for each in (host, *late)] == [[INACCESSIBLE] * 3] * 3 and notice.status is None

    assert target.rpc("nvmf_undrain") is target.rpc("nvmf_undrain") is True
    assert host.admin.finish(notice).result == EVENT_ANA
    assert states(host) == [OPTIMIZED, NON_OPTIMIZED, INACCESSIBLE]
    assert [states(each) for each in late] == [[OPTIMIZED] * 3] * 2
    assert io.read(0, 1) == bytes(512) and drained_metric(target) == 0


def test_it_returns_only_when_the_disks_have_ended_their_io(target):
    disk = target.faulty(target.malloc())
    io = target.export(disk, ana_reporting=True).connect().io_queue()
    target.inject(disk, "write")
    write = io.submit(nvme.write(0, DATA))
    settle(io)
    error = target.rpc_error("nvmf_drain", timeout_ms=10)
    assert f"bdev '{disk}'" in error.message and "timeout_ms" in error.message and is_drained(target)
    with ThreadPoolExecutor() as pool:
        for ending in ("undrain", "release"):
            target.rpc("nvmf_undrain")
            call = pool.submit(target.rpc_error if ending == "undrain" else target.rpc, "nvmf_drain")
            wait_until(lambda: is_drained(target), "the paths are inaccessible")
            assert not call.done()
            if ending == "undrain":
                target.rpc("nvmf_undrain")
                assert "nvmf_undrain has been called" in call.result().message
        target.inject(disk, "clear")
        assert call.result()["drained"]
    assert io.wait(write).status is not None
    target.rpc("nvmf_undrain")


def test_it_outlasts_an_upgrade_and_a_restart(restart):
    target = restart()
    subsystem = target.export(target.null(), ana_reporting=True, max_namespaces=1)
    target.rpc("nvmf_drain")
    host = subsystem.connect()
    before, notice = ana_log(host), host.watch(NOTICE_ANA)
    target.upgrade()
    assert ana_log(host) == before and states(host) == [INACCESSIBLE] and notice.status is None

    subsystem.target = target = restart()
    assert states(subsystem.connect()) == [INACCESSIBLE] and "is drained" in target.log()
    target.rpc("nvmf_undrain")
    target.close_hosts()
    target.stop()
    assert "nvmf_drain" not in {call["method"] for call in json.loads(restart.path.read_text())["calls"]}


def test_a_multipath_host_moves_to_the_other_target_and_back(target, own_target, disk_file):
    def writes(subsystem):
        return subsystem.target.rpc("bdev_get_iostat", name=subsystem.bdevs[0])["bdevs"][0]["num_write_ops"]

    def reaches(subsystem):
        before = writes(subsystem)
        io.write(0, DATA)
        return writes(subsystem) > before

    identity, sides = str(uuid.uuid4()), []
    for number, each in enumerate([target, own_target(reactors=1)]):
        ids = {"min_cntlid": 100 * number + 1, "max_cntlid": 100 * number + 99}
        disk = each.aio(disk_file, shared=True, uuid=identity)
        sides.append(each.export(disk, nqn="nqn.2025-01.org.example:both", ana_reporting=True, **ids))
    near = own_target(reactors=1)
    for side in sides:
        assert attach(near, side) == ["Farn1"]
    io = near.export("Farn1").connect().io_queue()
    assert reaches(sides[0])

    requests = io.submit_all([nvme.write(lba, bytes([lba]) * 512) for lba in range(1, 100)])
    assert target.rpc("nvmf_drain") == {"drained": True, "hosts_without_ana": []}
    ceased = writes(sides[0])
    for request in requests:
        io.finish(request)
    assert reaches(sides[1]) and writes(sides[0]) == ceased
    assert io.read(1, 99) == b"".join(bytes([lba]) * 512 for lba in range(1, 100))
    target.rpc("nvmf_undrain")
    wait_until(lambda: reaches(sides[0]), "the host is back on the first path")
