"""Results have the shapes and defaults that SPDK's users parse, and tell the truth."""

import uuid

import pytest
from harness import nvme
from harness.host import HOST_NQN
from harness.target import listen_address
from harness.util import KIB, MIB, free_port, wait_until


def subset(found, expected):
    """The part of `found` that has the keys of `expected`, so that a failure shows a short difference."""
    return {key: found.get(key) for key in expected}


def test_version(target):
    result = target.rpc("spdk_get_version")
    assert isinstance(result["version"], str)
    assert all(isinstance(result["fields"][part], int) for part in ("major", "minor", "patch"))


def test_transport_defaults(target, subsystem):
    (transport,) = target.rpc("nvmf_get_transports", trtype="tcp")
    expected = {
        "trtype": "TCP", "max_queue_depth": 128, "max_io_qpairs_per_ctrlr": 127, "in_capsule_data_size": 4096,
        "max_io_size": 131072, "max_aq_depth": 128, "dif_insert_or_strip": False, "zcopy": False,
        "abort_timeout_sec": 1, "kas": 1, "min_kato": 0, "c2h_success": True, "sock_priority": 0,
        "handshake_timeout_sec": 10, "data_timeout_sec": 30, "max_connections": 16384,
    }  # fmt: skip
    assert subset(transport, expected) == expected


def test_subsystem_defaults(target):
    nqn = "nqn.2025-01.org.example:plain"
    assert target.rpc("nvmf_create_subsystem", nqn=nqn, max_namespaces=0) is True  # as old clients send it
    discovery, plain = target.rpc("nvmf_get_subsystems")
    assert (discovery["nqn"], discovery["subtype"]) == (nvme.DISCOVERY_NQN, "Discovery")
    expected = {
        "nqn": nqn, "subtype": "NVMe", "listen_addresses": [], "allow_any_host": False, "hosts": [],
        "serial_number": "0" * 20, "model_number": "SPDK bdev Controller", "max_namespaces": 32,
        "min_cntlid": 1, "max_cntlid": 65519, "namespaces": [],
    }  # fmt: skip
    assert subset(plain, expected) == expected


def test_a_subsystem_lists_its_parts(subsystem):
    assert subsystem.rpc("nvmf_subsystem_add_host", host=HOST_NQN) is True
    description, address = subsystem.describe(), listen_address(subsystem.address)
    assert (description["hosts"], description["listen_addresses"]) == ([{"nqn": HOST_NQN}], [address])
    expected = {"nsid": 1, "bdev_name": subsystem.bdevs[0], "name": subsystem.bdevs[0]}
    assert [subset(namespace, expected) for namespace in description["namespaces"]] == [expected]
    assert [row["address"] for row in subsystem.rpc("nvmf_subsystem_get_listeners")] == [address]


def test_add_ns_gives_the_lowest_free_identifier(target, subsystem):
    assert subsystem.add_namespace(target.null(), nsid=3) == 3
    assert [subsystem.add_namespace(target.null()) for _ in range(2)] == [2, 4]


@pytest.mark.parametrize(("trtype", "adrfam"), [("tcp", "ipv4"), ("Tcp", "IPV4"), ("TCP", None)])
def test_addresses_are_taken_in_any_case_and_given_in_one(subsystem, trtype, adrfam):
    address = ("127.0.0.1", free_port())
    spelled = {
        key: value
        for key, value in (listen_address(address) | {"trtype": trtype, "adrfam": adrfam}).items()
        if value
    }
    subsystem.rpc("nvmf_subsystem_add_listener", listen_address=spelled, unknown_keys_are="ignored here")
    assert listen_address(address) in subsystem.describe()["listen_addresses"]


def test_controllers_and_queues(target, subsystem, controller, io):
    (row,) = subsystem.controllers()
    expected = {"cntlid": controller.cntlid, "hostnqn": HOST_NQN, "num_io_qpairs": 1}
    assert subset(row, expected) == expected and uuid.UUID(row["hostid"]).bytes == controller.hostid

    groups = [group["name"] for group in target.rpc("nvmf_get_stats")["poll_groups"]]
    rows = sorted(subsystem.qpairs(), key=lambda row: row["qid"])
    for row, queue in zip(rows, (controller.admin, io), strict=True):
        expected = {"cntlid": controller.cntlid, "qid": queue.qid, "state": "enabled", "hostnqn": HOST_NQN}
        expected["listen_address"] = listen_address(subsystem.address)
        expected["peer_address"] = listen_address(queue.sock.getsockname())
        assert subset(row, expected) == expected and row["thread"] in groups


def test_statistics_count_queues_and_commands(target, subsystem):
    keys = ("admin_qpairs", "io_qpairs", "current_admin_qpairs", "current_io_qpairs", "completed_nvme_io")

    def totals():
        groups = target.rpc("nvmf_get_stats")["poll_groups"]
        assert [group["transports"][0]["trtype"] for group in groups] == ["TCP", "TCP"]
        return [sum(group[key] for group in groups) for key in keys]

    before = totals()
    controller = subsystem.connect()
    for io in (controller.io_queue(), controller.io_queue()):
        for _ in range(10):
            io.read(0, 1)
    wait_until(
        lambda: totals()[-1] >= before[-1] + 20, "the last command, whose reply came first, is counted"
    )
    *queues, commands = (now - then for now, then in zip(totals(), before, strict=True))
    assert queues == [1, 2, 1, 2] and 20 <= commands <= 22  # the Connects may count


@pytest.mark.parametrize(
    ("kind", "product"), [("malloc", "Malloc disk"), ("null", "Null disk"), ("aio", "AIO disk")]
)
def test_a_bdev_is_described(target, disk_file, kind, product):
    assert getattr(target, kind)(disk_file if kind == "aio" else 4 * MIB, 4096, name="disk") == "disk"
    (bdev,) = target.rpc("bdev_get_bdevs")
    expected = {"name": "disk", "product_name": product, "block_size": 4096, "num_blocks": 1024}
    expected |= {"claimed": False, "zoned": False}
    assert subset(bdev, expected) == expected and uuid.UUID(bdev["uuid"]).int
    assert bdev.keys() >= {"aliases", "driver_specific", "assigned_rate_limits"}
    assert all(bdev["supported_io_types"][io] for io in ("read", "write", "unmap", "flush", "write_zeroes"))
    target.export("disk")
    assert target.rpc("bdev_get_bdevs", name="disk")[0]["claimed"] is True


def test_ram_disks_without_a_name_are_numbered(target):
    assert [target.rpc("bdev_malloc_create", num_blocks=2048, block_size=512) for _ in "ab"] == [
        "Malloc0",
        "Malloc1",
    ]


def test_the_lowest_free_number_is_used_again(target):
    def create():
        return target.rpc("bdev_malloc_create", num_blocks=8, block_size=512)

    target.null(name="Malloc1")
    assert [create() for _ in range(3)] == ["Malloc0", "Malloc2", "Malloc3"]
    target.rpc("bdev_malloc_delete", name="Malloc2")
    assert [create(), create()] == ["Malloc2", "Malloc4"]


def test_a_disk_is_found_by_its_uuid_until_it_is_deleted(target):
    uuids = {
        name: target.rpc("bdev_get_bdevs", name=name)[0]["uuid"]
        for name in [target.null() for _ in range(20)]
    }
    for name, text in uuids.items():
        assert [row["name"] for row in target.rpc("bdev_get_bdevs", name=text.upper())] == [name]
        target.rpc("bdev_null_delete", name=name)
        assert text in target.rpc_error("bdev_get_bdevs", name=text).message


def test_io_statistics_add_up_over_reactors_and_can_be_reset(target, subsystem, controller):
    target.null()
    for io in [controller.io_queue() for _ in range(3)]:
        io.write(0, bytes(8 * KIB))
        io.read(0, 2)
        io.read(0, 4)
        io.run(nvme.dataset_management([(0, 8)]))
    expected = {"num_write_ops": 3, "bytes_written": 24 * KIB, "num_read_ops": 6, "bytes_read": 9 * KIB}
    expected |= {"num_unmap_ops": 3, "bytes_unmapped": 12 * KIB}
    for selection in ({"names": subsystem.bdevs}, {"name": subsystem.bdevs[0]}):
        result = target.rpc("bdev_get_iostat", **selection)
        assert result["tick_rate"] > 0 and [subset(row, expected) for row in result["bdevs"]] == [expected]
    target.rpc("bdev_reset_iostat")
    assert [row["num_write_ops"] for row in target.rpc("bdev_get_iostat")["bdevs"]] == [0, 0]


def test_reactors_and_threads(target):
    assert [reactor["lcore"] for reactor in target.rpc("framework_get_reactors")["reactors"]] == [0, 1]
    threads = {thread["name"] for thread in target.rpc("thread_get_stats")["threads"]}
    assert threads >= {group["name"] for group in target.rpc("nvmf_get_stats")["poll_groups"]}


def test_log_levels_and_flags_read_back(start_target):
    target = start_target()
    for kind in ("level", "print_level"):
        target.rpc(f"log_set_{kind}", level="WARNING")
        assert target.rpc(f"log_get_{kind}") == "WARNING"
    flag = min(target.rpc("log_get_flags"))
    for method, value in (("log_set_flag", True), ("log_clear_flag", False)):
        target.rpc(method, flag=flag)
        assert target.rpc("log_get_flags")[flag] is value
