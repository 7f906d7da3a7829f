"""Saving and loading a configuration loses no setting, whichever tool does it."""

import json

import pytest
from harness.host import HOST_NQN
from harness.target import Subsystem, nvlane_client, spdk_client
from harness.util import DATA, KIB, MIB, free_port

TRANSPORT = {
    "max_queue_depth": 64, "max_io_qpairs_per_ctrlr": 9, "in_capsule_data_size": 8192, "max_aq_depth": 48,
    "max_io_size": 256 * KIB, "c2h_success": False, "sock_priority": 2, "abort_timeout_sec": 3, "kas": 20,
    "min_kato": 4000, "handshake_timeout_sec": 7, "data_timeout_sec": 45, "max_connections": 500,
}  # fmt: skip
STARTUP = [
    ("sock_impl_set_options", {"impl_name": "posix", "send_buf_size": 512 * KIB, "enable_placement_id": 2}),
    ("nvmf_set_max_subsystems", {"max_subsystems": 77}),
    ("nvmf_set_crdt", {"crdt1": 1, "crdt2": 2, "crdt3": 3}),
    ("bdev_nvme_set_options", {"nvme_adminq_poll_period_us": 54321}),
]
CLIENTS = {"rpc.py": nvlane_client, "spdk-rpc": spdk_client}


def configure(target, disk_file):
    """Give as many settings as possible a value that is not the default."""
    subsystem = target.export(
        target.aio(disk_file, 4096, readonly=True),
        target.null(uuid="11111111-2222-4333-8444-555555555555"),
        allow_any_host=False,
        serial_number='A "quoted" \\ serial',
        model_number="Saved",
        max_namespaces=11,
        min_cntlid=5,
        max_cntlid=50,
    )
    identifiers = {"uuid": "aaaaaaaa-bbbb-4ccc-8ddd-eeeeeeeeeeee", "nguid": "AB" * 16, "eui64": "CD" * 8}
    subsystem.add_namespace(target.malloc(MIB, 4096), nsid=9, **identifiers)
    subsystem.rpc("nvmf_subsystem_add_host", host=HOST_NQN)
    subsystem.listen()
    target.rpc("bdev_null_resize", name=subsystem.bdevs[1], new_size=16)
    target.malloc(name="not exported")
    return subsystem


def observed(subsystem):
    """The settings as queries and hosts see them: comparing saved files would miss what is never saved."""
    target, controller = subsystem.target, subsystem.connect()
    bdevs = target.rpc("bdev_get_bdevs")
    description = subsystem.describe()
    description["listen_addresses"].sort(key=str)
    return {
        "transports": target.rpc("nvmf_get_transports"),
        "subsystem": description,
        "sockets": (
            target.rpc("sock_impl_get_options", impl_name="posix"),
            target.rpc("sock_get_default_impl"),
        ),
        "bdevs": sorted((bdev["name"], bdev["block_size"], bdev["num_blocks"]) for bdev in bdevs),
        "controller": controller.identify(),
        "namespaces": [controller.namespace(nsid) for nsid in controller.active_namespaces()],
    }


def entries(configuration):
    for section in configuration["subsystems"]:
        for item in section["config"] or []:
            yield from item if isinstance(item, list) else [item]


def load(start_target, loader, text, tmp_path):
    if loader == "-c":
        path = tmp_path / "config.json"
        path.write_text(text)
        return start_target("-c", path)
    client = CLIENTS[loader]()
    target = start_target("--wait-for-rpc")
    target.cli(client, "load_config", stdin=text)
    return target


@pytest.mark.parametrize(
    ("saver", "loader"), [("rpc.py", "-c"), ("rpc.py", "spdk-rpc"), ("spdk-rpc", "rpc.py")]
)
def test_a_round_trip_loses_nothing(start_target, disk_file, tmp_path, saver, loader):
    first = start_target(startup=STARTUP, transport=TRANSPORT)
    subsystem = configure(first, disk_file)
    before, configuration = observed(subsystem), first.configuration()
    saved = first.cli(CLIENTS[saver](), "save_config").stdout
    first.stop()
    for method, params in [*STARTUP, ("nvmf_create_transport", TRANSPORT)]:
        found = [entry["params"] for entry in entries(json.loads(saved)) if entry["method"] == method]
        assert any(candidate.items() >= params.items() for candidate in found), method

    subsystem.target = load(start_target, loader, saved, tmp_path)
    assert observed(subsystem) == before
    assert sorted(map(str, entries(subsystem.target.configuration()))) == sorted(
        map(str, entries(configuration))
    )


@pytest.mark.parametrize("loader", ["-c", *CLIENTS])
def test_a_configuration_that_spdk_saved_loads(start_target, tmp_path, loader):
    port = free_port()
    text = (DATA / "saved-by-spdk-26.05.json").read_text().replace('"4420"', f'"{port}"')
    target = load(start_target, loader, text, tmp_path)
    controller = Subsystem(target, "nqn.2016-06.io.spdk:cnode1", ("127.0.0.1", port)).connect()
    namespace = controller.namespace()
    assert (namespace.nsze, namespace.nguid.hex()) == (131072, "8a306377fd604430b27e7cb9ffc0303f")
    io = controller.io_queue()
    io.write(131071, b"s" * 512)
    assert io.read(131071, 1) == b"s" * 512
    assert "no effect" in target.log()


def test_load_config_refuses_an_unknown_method_before_changing_anything(target):
    calls = [{"method": "bdev_null_create", "params": {"name": "n", "num_blocks": 8, "block_size": 512}}]
    calls.append({"method": "bdev_unheard_of_create", "params": {}})
    text = json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]})
    done = target.cli(nvlane_client(), "load_config", stdin=text, status=1)
    assert "bdev_unheard_of_create" in done.stdout + done.stderr
    assert target.rpc("bdev_get_bdevs") == []


def test_load_config_names_the_line_of_a_call_that_fails(target):
    text = '{"subsystems": [{"subsystem": "bdev", "config": [\n{"method": "bdev_wait_for_examine"},\n'
    text += '// "method": not this one\n{"method": "bdev_null_create", "params": {"name": "n"}}]}]}'
    done = target.cli(nvlane_client(), "load_config", stdin=text, status=1)
    assert "standard input:4: bdev_null_create" in done.stderr and "num_blocks" in done.stderr
