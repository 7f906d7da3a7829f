"""Configuration files given with -c."""

import json

import pytest
from harness.target import Subsystem, Target, listen_address
from harness.util import MIB, free_port, wait_until

NQN = "nqn.2025-01.org.example:configured"
FIRST_ENTRY_LINE = 2


def entry(method, **params):
    return json.dumps({"method": method, "params": params})


def null_disk(name="disk", **changes):
    return entry("bdev_null_create", **{"name": name, "num_blocks": 2048, "block_size": 512} | changes)


def document(*entries):
    """A file with one entry on each line, from FIRST_ENTRY_LINE on."""
    return '{"subsystems": [{"subsystem": "bdev", "config": [\n' + ",\n".join(entries) + "\n]}]}\n"


def nvmf_entries(address, trtype="tcp", adrfam="ipv4"):
    spelled = listen_address(address) | {"trtype": trtype, "adrfam": adrfam}
    return [
        entry("nvmf_create_transport", trtype=trtype),
        entry("nvmf_create_subsystem", nqn=NQN, allow_any_host=True),
        entry("nvmf_subsystem_add_listener", nqn=NQN, listen_address=spelled),
    ]


def namespace(bdev):
    return entry("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": bdev})


def bdev_names(target):
    return sorted(bdev["name"] for bdev in target.rpc("bdev_get_bdevs"))


@pytest.fixture
def config(tmp_path):
    def write(text):
        path = tmp_path / "config.json"
        path.write_bytes(text.encode())
        return path

    return write


def test_a_file_from_another_systems_editor_loads(start_target, config):
    address = ("127.0.0.1", free_port())
    name = "a//b /* c */"
    entries = [null_disk(name), *nvmf_entries(address, "tCp", "IPV4"), '/* two\nlines " */' + namespace(name)]
    text = "\ufeff// a comment with \u201ccurly\u201d quotes and a {\n" + document(*entries) + "// the end"
    target = start_target("-c", config(text.replace("\n", "\r\n")))
    assert Subsystem(target, NQN, address).connect().io_queue().read(0, 1) == bytes(512)


def test_batches_null_sections_and_absent_params_load(start_target, config):
    batch = [json.loads(null_disk(name)) for name in "ab"]
    sections = [{"subsystem": "keyring", "config": None}, {"subsystem": "vmd", "config": []}]
    sections.append({"subsystem": "bdev", "config": [batch, {"method": "bdev_wait_for_examine"}]})
    assert bdev_names(start_target("--json", config(json.dumps({"subsystems": sections})))) == ["a", "b"]


def test_start_up_methods_run_first_wherever_they_stand(start_target, config):
    text = document(null_disk(), entry("sock_impl_set_options", impl_name="posix", recv_buf_size=65536))
    target = start_target("--config", config(text))
    assert target.rpc("sock_impl_get_options", impl_name="posix")["recv_buf_size"] == 65536
    assert bdev_names(target) == ["disk"]


def test_a_file_may_be_larger_than_an_rpc_request(start_target, config):
    assert bdev_names(start_target("-c", config(document(" " * MIB + null_disk())))) == ["disk"]


def test_listeners_open_only_after_the_namespaces_exist(config):
    # A host that reconnects to a subsystem without its namespaces drops their block devices.
    address = ("127.0.0.1", free_port())
    names = [f"disk{n}" for n in range(32)]
    filler = [null_disk(f"filler{n}") for n in range(300)]
    text = document(*nvmf_entries(address), *filler, *map(null_disk, names), *map(namespace, names))
    target = Target("-c", config(text)).spawn()
    try:
        wait_until(target.listening_ports, "the port is open", interval=0)
        assert len(Subsystem(target, NQN, address).connect().active_namespaces()) == 32
        target.stop()
    finally:
        target.kill()


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (null_disk(block_size=700), ["block_size", "700"]),
        (null_disk(colour="red"), ["colour"]),
        (null_disk("first"), ["first"]),
        (null_disk().replace('"name"', '"block_size": 4096, "name"'), ["block_size"]),
        (entry("bdev_crypto_create", name="r"), ["bdev_crypto_create"]),
        (entry("nvmf_set_max_subsystems", max_subsystems="lots"), ["max_subsystems", "lots"]),
        ('{"params": {}}', ["method"]),
        (null_disk().replace('"disk"', "\u201cdisk\u201d"), ["\u201cdisk\u201d", "unexpected character"]),
        (null_disk().replace(",", "", 1), []),
        ("[" * 100_000, ["nest"]),
    ],
    ids=[
        "value",
        "key",
        "name",
        "duplicate key",
        "method",
        "start-up",
        "no method",
        "quotes",
        "comma",
        "deep",
    ],
)
def test_an_error_gives_the_file_the_line_and_the_cause(config, bad, words):
    # The mark, the comment and the line ends must not throw the count off.
    text = "\ufeff" + document("/* two\nlines */" + null_disk("first"), bad, null_disk("last"))
    path = config(text.replace("\n", "\r\n"))
    _, place, message = Target("-c", path).refusal().partition(f"{path}:{FIRST_ENTRY_LINE + 2}:")
    assert place and all(word in message.lower() for word in words)


@pytest.mark.parametrize(
    "text",
    ["", "[]", document(null_disk())[:-6], document(null_disk()) + "}"],
    ids=["empty", "array", "cut short", "trailing text"],
)
def test_a_file_that_is_not_one_whole_configuration_is_refused(config, text):
    path = config(text)
    assert f"{path}:" in Target("-c", path).refusal()


def test_a_missing_file_is_named(tmp_path):
    path = tmp_path / "absent.json"
    assert str(path) in Target("-c", path).refusal()


def test_an_oversized_file_is_refused(config):
    path = config(document(null_disk()) + " " * 64 * MIB)
    assert str(path) in Target("-c", path).refusal()
    path.unlink()


def test_errors_can_be_ignored_and_are_still_reported(start_target, config):
    path = config(document(null_disk("a"), null_disk("b", block_size=700), null_disk("c")))
    target = start_target("-c", path, "--json-ignore-init-errors")
    assert bdev_names(target) == ["a", "c"]
    assert f"{path}:{FIRST_ENTRY_LINE + 1}:" in target.log()


def test_a_configured_target_needs_no_rpc_server(start_target, config):
    address = ("127.0.0.1", free_port())
    path = config(document(null_disk(), *nvmf_entries(address), namespace("disk")))
    target = start_target("-c", path, "--no-rpc-server")
    assert Subsystem(target, NQN, address).connect().active_namespaces() == [1]
    assert not target.socket_path.exists()
