"""Several paths to a namespace: ANA, and two daemons on one disk."""

import struct
from dataclasses import replace

import pytest
from harness import nvme, sharing
from harness.nvme import EVENT_ANA, EVENT_NAMESPACES, NOTICE_ANA, NOTICE_NAMESPACES, Feature, Log, Status
from harness.sharing import INACCESSIBLE, NON_OPTIMIZED, OPTIMIZED, ana_log
from harness.target import listen_address
from harness.util import free_port

SET_STATE = "nvmf_subsystem_listener_set_ana_state"
BLOCK = bytes(512)


@pytest.fixture
def subsystem(target):
    return target.export(target.malloc(), target.malloc(), ana_reporting=True, max_namespaces=4)


def set_state(subsystem, state, **params):
    subsystem.rpc(SET_STATE, listen_address=listen_address(subsystem.address), ana_state=state, **params)


def test_there_is_no_ana_unless_it_is_asked_for(target):
    subsystem = target.export(target.null())
    controller, where = subsystem.connect(), {"nqn": subsystem.nqn, "ana_state": "inaccessible"}
    assert not controller.identify().cmic & 8 and controller.namespace().anagrpid == 0
    assert controller.admin.status(nvme.get_log(Log.ANA, 48)) == Status.INVALID_LOG_PAGE
    for method, port in [(SET_STATE, subsystem.address[1]), ("nvmf_subsystem_add_listener", free_port())]:
        error = target.rpc_error(method, listen_address=listen_address(("127.0.0.1", port)), **where)
        assert "ana_reporting" in error.message


def test_a_namespaces_group_is_its_id_unless_one_is_given(target, subsystem):
    subsystem.add_namespace(target.null(), anagrpid=1)
    controller = subsystem.connect()
    identity = controller.identify()
    assert (identity.cmic & 8, identity.anacap, identity.anagrpmax, identity.nanagrpid) == (8, 7, 4, 4)
    assert [controller.namespace(nsid).anagrpid for nsid in (1, 2, 3)] == [1, 2, 1]
    assert ana_log(controller)[1] == {1: (1, [1, 3]), 2: (1, [2]), 3: (1, []), 4: (1, [])}
    whole = controller.log(Log.ANA, 160)
    assert b"".join(controller.log(Log.ANA, 4, at) for at in range(0, 160, 4)) == whole
    command = nvme.get_log(Log.ANA, 144)
    groups_only = controller.fetch(replace(command, dwords=(command.dwords[0] | 1 << 8,)))
    assert list(struct.iter_unpack("<II24x", groups_only[16:])) == [(1, 0), (2, 0), (3, 0), (4, 0)]


def test_the_largest_log_fits_one_transfer(target):
    subsystem = target.export(ana_reporting=True, max_namespaces=16384)
    subsystem.add_namespace(target.null(), nsid=16384)
    _, groups = ana_log(subsystem.connect())
    assert (len(groups), groups[1024]) == (1024, (OPTIMIZED, [16384]))


def test_a_state_concerns_one_group_on_one_listener(subsystem):
    here, there = subsystem.connect(), subsystem.connect(subsystem.listen())
    notices, (before, _) = [each.watch(NOTICE_ANA) for each in (here, there)], ana_log(here)
    set_state(subsystem, "non_optimized", anagrpid=2)
    assert here.admin.finish(notices[0]).result == EVENT_ANA
    changes, groups = ana_log(here)
    assert changes > before and [state for state, _ in groups.values()] == [1, NON_OPTIMIZED, 1, 1]
    assert {state for state, _ in ana_log(there)[1].values()} == {OPTIMIZED} and notices[1].status is None
    assert here.io_queue().read(0, 1, nsid=2) == BLOCK
    listed = [row["ana_states"][1] for row in subsystem.rpc("nvmf_subsystem_get_listeners")]
    assert listed == [{"ana_group": 2, "ana_state": state} for state in ("non_optimized", "optimized")]

    again = here.watch(NOTICE_ANA)
    set_state(subsystem, "non_optimized", anagrpid=2)
    assert ana_log(here)[0] == changes and again.status is None
    set_state(subsystem, "inaccessible")
    assert here.admin.finish(again).result == EVENT_ANA
    assert {state for state, _ in ana_log(here)[1].values()} == {INACCESSIBLE}


def test_an_inaccessible_path_fails_commands_so_that_hosts_try_another(subsystem, controller, io):
    late = io.submit(nvme.write(0, b"x" * 512), withhold=True)
    io.wait_r2t(late)
    set_state(subsystem, "inaccessible", anagrpid=1)
    io.release(late)
    commands = [nvme.read(0, 1), nvme.write(0, b"x" * 512), nvme.flush(), nvme.write_zeroes(0, 1)]
    commands += [nvme.dataset_management([(0, 1)]), nvme.copy(1, [(0, 1)]), sharing.register(1)]
    for request in [late, *io.submit_all(commands)]:
        assert (io.wait(request).status, request.do_not_retry) == (Status.ANA_INACCESSIBLE, False)
    pair = [io.wait(request) for request in io.submit_all(nvme.compare_and_write(0, BLOCK, b"x" * 512))]
    assert [(each.status, each.do_not_retry) for each in pair] == [(0x302, False), (0x09, False)]
    assert io.execute(nvme.read(1 << 40, 1, nsid=2)).do_not_retry
    assert (controller.namespace().nuse, controller.active_namespaces()) == (0, [1, 2])
    set_state(subsystem, "optimized")
    assert io.read(0, 1) == BLOCK


def test_a_listener_can_begin_inaccessible(subsystem):
    address = ("127.0.0.1", free_port())
    subsystem.rpc(
        "nvmf_subsystem_add_listener", listen_address=listen_address(address), ana_state="inaccessible"
    )
    assert subsystem.connect(address).io_queue().status(nvme.read(0, 1)) == Status.ANA_INACCESSIBLE


def test_a_namespace_that_moves_takes_the_state_of_its_new_group(subsystem, controller, io):
    set_state(subsystem, "inaccessible", anagrpid=4)
    ana_log(controller)
    notice = controller.watch(NOTICE_ANA)
    subsystem.rpc("nvmf_subsystem_set_ns_ana_group", nsid=1, anagrpid=4)
    assert controller.admin.finish(notice).result == EVENT_ANA
    assert (ana_log(controller)[1][4], controller.namespace().anagrpid) == ((INACCESSIBLE, [1]), 4)
    assert io.status(nvme.read(0, 1)) == Status.ANA_INACCESSIBLE


def test_a_new_namespace_has_both_notices(target, subsystem, controller):
    requests = [controller.watch(NOTICE_ANA | NOTICE_NAMESPACES) for _ in range(2)]
    subsystem.add_namespace(target.null())
    assert {controller.admin.finish(request).result for request in requests} == {EVENT_ANA, EVENT_NAMESPACES}
    assert ana_log(controller)[1][3] == (OPTIMIZED, [3])


def test_mistakes_are_named_and_change_nothing(target, subsystem):
    disk, here = target.null(), {"listen_address": listen_address(subsystem.address)}
    elsewhere = {"listen_address": listen_address(("127.0.0.1", free_port()))}
    before = target.configuration()
    for method, params, word in [
        (SET_STATE, here | {"ana_state": "inaccessible", "anagrpid": 5}, "anagrpid 5"),
        (SET_STATE, here | {"ana_state": "change"}, "non_optimized"),
        (SET_STATE, here | {"ana_state": ""}, "ana_state"),
        (SET_STATE, elsewhere | {"ana_state": "optimized"}, "no listener"),
        ("nvmf_subsystem_set_ns_ana_group", {"nsid": 1, "anagrpid": 5}, "anagrpid 5"),
        ("nvmf_subsystem_set_ns_ana_group", {"nsid": 1, "anagrpid": 0}, "anagrpid"),
        ("nvmf_subsystem_set_ns_ana_group", {"nsid": 3, "anagrpid": 1}, "nsid 3"),
        ("nvmf_subsystem_add_ns", {"namespace": {"bdev_name": disk, "anagrpid": 5}}, "anagrpid 5"),
    ]:
        assert word in target.rpc_error(method, nqn=subsystem.nqn, **params).message
    assert target.configuration() == before


def test_two_daemons_present_one_subsystem(target, start_target, disk_file):
    nqn, controllers = "nqn.2025-01.org.example:both", []
    for daemon, first in [(target, 1), (start_target(), 1000)]:
        disk = daemon.aio(disk_file, shared=True)
        subsystem = daemon.export(disk, nqn=nqn, ana_reporting=True, min_cntlid=first, max_cntlid=first + 9)
        controllers.append(subsystem.connect())
    one, two = controllers
    assert (one.cntlid, two.cntlid) == (1, 1000)
    assert one.identifiers() == two.identifiers() and one.identify().sn == two.identify().sn
    one.io_queue().write(3, b"s" * 512)
    assert two.io_queue().read(3, 1) == b"s" * 512
    two.close()


@pytest.mark.parametrize("stacked", [False, True])
def test_a_shared_disk_offers_only_what_holds_across_daemons(target, disk_file, tmp_path, stacked):
    disk = target.aio(disk_file, shared=True)
    disk, subsystem = target.delay(disk) if stacked else disk, target.export()
    with_file = {"bdev_name": disk, "ptpl_file": str(tmp_path / "ptpl")}
    assert (
        "shared" in target.rpc_error("nvmf_subsystem_add_ns", nqn=subsystem.nqn, namespace=with_file).message
    )
    subsystem.add_namespace(disk)
    controller = subsystem.connect()
    io = controller.io_queue()
    assert (controller.identify().fuses, controller.namespace().rescap) == (0, 0)
    assert io.statuses([sharing.register(1), sharing.report_command()]) == [Status.INVALID_OPCODE] * 2
    assert io.statuses(nvme.compare_and_write(0, BLOCK, b"x" * 512)) == [Status.INVALID_FIELD] * 2
    assert controller.admin.status(nvme.get_feature(Feature.RESERVATION_MASK, nsid=1)) == Status.INVALID_FIELD
    assert io.read(0, 1) == BLOCK
