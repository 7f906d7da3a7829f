"""The discovery controller and its log."""

import pytest
from harness import nvme
from harness.host import HOST_NQN
from harness.nvme import DISCOVERY_NQN, EVENT_DISCOVERY, NOTICE_DISCOVERY, Log, Status
from harness.target import Subsystem, listen_address
from harness.util import free_port, require_address


def offers(discovery):
    return sorted((entry.subnqn, entry.traddr, int(entry.trsvcid)) for entry in discovery.discover())


def all_offers(discovery):
    return [(entry.subnqn, entry.traddr, int(entry.trsvcid)) for entry in discovery.discovery_entries()]


def test_the_controller_says_that_it_is_for_discovery(subsystem):
    identity = subsystem.discovery().identify()
    assert (identity.subnqn, identity.cntrltype, identity.nn) == (DISCOVERY_NQN, 2, 0)
    assert identity.oaes & NOTICE_DISCOVERY and identity.lpa & 4 and identity.kas and identity.mdts


def test_an_entry_has_all_that_a_host_needs_to_connect(subsystem):
    (entry,) = subsystem.discovery().discover()
    assert (entry.trtype, entry.adrfam, entry.subtype, entry.sectype) == (3, 1, 2, 0)
    assert (entry.cntlid, entry.asqsz) == (nvme.ANY_CONTROLLER, 128)
    assert (entry.subnqn, (entry.traddr, int(entry.trsvcid))) == (subsystem.nqn, subsystem.address)


def test_every_port_lists_every_listener(target, subsystem):
    second_address, other = subsystem.listen(), target.export()
    expected = [(subsystem.nqn, *subsystem.address), (subsystem.nqn, *second_address)]
    expected.append((other.nqn, *other.address))
    for _, *address in expected:
        assert offers(subsystem.discovery(tuple(address))) == sorted(expected)


def test_discovery_lists_its_own_listener_once_it_has_one(start_target):
    target = start_target()
    subsystem = target.export()
    address = Subsystem(target, DISCOVERY_NQN, None).listen()
    expected = [(DISCOVERY_NQN, *address), (subsystem.nqn, *subsystem.address)]
    assert all_offers(subsystem.discovery(address)) == expected
    assert all_offers(subsystem.discovery()) == [*expected, (DISCOVERY_NQN, *subsystem.address)]


@pytest.mark.parametrize("listener", ["127.0.0.1", "0.0.0.0"])
def test_the_log_is_never_empty_so_that_libnvme_hears_of_every_change(target, listener):
    port = free_port()
    private = target.export(allow_any_host=False, address=(listener, port))
    discovery = private.discovery(("127.0.0.1", port))
    for method in ("nvmf_subsystem_add_host", "nvmf_subsystem_remove_host") * 2:
        request = discovery.watch(NOTICE_DISCOVERY)
        private.rpc(method, host=HOST_NQN)
        assert discovery.admin.finish(request).result == EVENT_DISCOVERY
        header = nvme.unpack(
            nvme.DISCOVERY_HEADER, discovery.log(Log.DISCOVERY, 1024, nsid=0, retain_event=True)
        )
        assert header.numrec, "libnvme 1.3 would stop here, and leave the notice masked"
        whole = discovery.log(Log.DISCOVERY, 1024 * (1 + header.numrec), nsid=0)
    entry = nvme.unpack(nvme.DISCOVERY_ENTRY, whole[1024:])
    assert (header.numrec, entry.subtype, entry.eflags) == (1, 3, 3)
    assert (entry.subnqn, entry.traddr, entry.trsvcid) == (DISCOVERY_NQN, "127.0.0.1", str(port))


def test_the_log_reads_the_same_in_pieces_of_any_length(target, subsystem):
    for _ in range(9):
        target.export(address=subsystem.address)
    discovery = subsystem.discovery()
    size = 12 * 1024
    whole = discovery.log(Log.DISCOVERY, size, nsid=0)
    header = nvme.unpack(nvme.DISCOVERY_HEADER, whole)
    assert (header.numrec, header.recfmt) == (11, 0)
    for piece in (20, 1020, 1024, 1028, 4096):
        parts = [discovery.log(Log.DISCOVERY, min(piece, size - at), at, 0) for at in range(0, size, piece)]
        assert b"".join(parts) == whole
    assert discovery.log(Log.DISCOVERY, 4, nsid=0) == whole[:4]
    assert discovery.log(Log.DISCOVERY, 65536, nsid=0) == whole.ljust(65536, b"\0")
    assert discovery.admin.status(nvme.get_log(Log.DISCOVERY, 4, 1 << 20, 0)) == Status.INVALID_FIELD


def test_a_log_longer_than_one_transfer_is_complete(target, subsystem):
    nqns = [subsystem.nqn] + [target.export(address=subsystem.address).nqn for _ in range(140)]
    assert [nqn for nqn, *_ in offers(subsystem.discovery())] == sorted(nqns)


def test_a_host_sees_only_what_it_may_use(target):
    private = target.export(allow_any_host=False)
    stranger = private.discovery(hostnqn="nqn.2025-01.org.example:stranger")
    private.rpc("nvmf_subsystem_add_host", host=HOST_NQN)
    assert offers(stranger) == []
    assert not any(stranger.log(Log.DISCOVERY, 4096, nsid=0)[2048:])
    public = target.export()
    assert offers(stranger) == [(public.nqn, *public.address)]
    assert {nqn for nqn, *_ in offers(private.discovery())} == {private.nqn, public.nqn}


def test_every_change_is_announced_and_counted(target, subsystem):
    other = target.export(allow_any_host=False)
    port = free_port()
    changes = [
        (lambda: other.rpc("nvmf_subsystem_add_host", host=HOST_NQN), 2),
        (lambda: other.listen(port=port), 3),
        (
            lambda: other.rpc("nvmf_subsystem_remove_listener", listen_address=listen_address(other.address)),
            2,
        ),
        (lambda: other.rpc("nvmf_subsystem_remove_host", host=HOST_NQN), 1),
        (lambda: other.rpc("nvmf_subsystem_allow_any_host", allow_any_host=True), 2),
        (lambda: other.rpc("nvmf_delete_subsystem"), 1),
    ]
    discovery = subsystem.discovery(kato=120_000)
    for change, records in changes:
        before = discovery.discovery_header()
        request = discovery.watch(NOTICE_DISCOVERY)
        change()
        assert discovery.admin.finish(request).result == EVENT_DISCOVERY
        after = discovery.discovery_header()
        assert after.numrec == 1 + records and after.genctr > before.genctr


@pytest.mark.parametrize("way", ["connects", "turns notices on", "reads the log", "takes a notice"])
def test_a_change_is_announced_also_after_a_run_of_unread_ones(subsystem, way):
    """While every controller has a notice pending, changes skip them. Each of these must end that."""
    discovery = subsystem.discovery()
    if way == "turns notices on":
        discovery.set_feature(nvme.Feature.EVENT_CONFIG, 0)
    subsystem.listen()
    subsystem.listen()
    if way == "connects":
        discovery = subsystem.discovery()
    elif way == "turns notices on":
        discovery.set_feature(nvme.Feature.EVENT_CONFIG, NOTICE_DISCOVERY)
    elif way == "reads the log":
        discovery.discovery_header()
    else:
        discovery.admin.run(nvme.async_event())
    subsystem.listen()
    if way == "takes a notice":
        discovery.log(Log.DISCOVERY, 1024, 1024, 0)  # unmasks, but this piece has no generation counter
    assert discovery.admin.run(nvme.async_event()).result == EVENT_DISCOVERY


def test_commands_for_disks_are_refused(subsystem):
    discovery = subsystem.discovery()
    for command in (nvme.identify(nvme.Cns.NAMESPACE, 1), nvme.get_log(Log.SMART, 512)):
        assert discovery.admin.status(command) != Status.SUCCESS


@pytest.mark.parametrize(
    ("wildcard", "host", "family"),
    [("0.0.0.0", "127.0.0.1", 1), ("0.0.0.0", "127.0.0.2", 1), ("::", "::1", 2)],
)
def test_a_wildcard_listener_is_listed_under_the_address_that_the_host_used(target, wildcard, host, family):
    require_address(host)
    port = free_port()
    subsystem = target.export(target.null(), address=(wildcard, port))
    (entry,) = subsystem.discovery((host, port)).discover()
    assert (entry.adrfam, entry.traddr, entry.trsvcid) == (family, host, str(port))
    assert subsystem.connect((host, port)).io_queue().read(0, 1) == bytes(512)


def test_ipv4_and_ipv6_may_share_a_port(subsystem, io):
    require_address("::1")
    address = subsystem.listen("::1", subsystem.address[1])
    entries = subsystem.discovery(address).discover()
    assert sorted((entry.adrfam, entry.traddr) for entry in entries) == [(1, "127.0.0.1"), (2, "::1")]
    io.write(0, b"6" * 512)
    assert subsystem.connect(address).io_queue().read(0, 1) == b"6" * 512
