"""load_config judges a file as -c and --check-config do, and every error has a reason that a script can read."""

import json

import pytest
from harness.rpc import INVALID_REQUEST, request
from harness.target import Target, nvlane_client

NQN = "nqn.2026-01.org.example:loaded"
DISK = {"method": "bdev_null_create", "params": {"name": "disk", "num_blocks": 8, "block_size": 512}}
SUBSYSTEM = {"method": "nvmf_create_subsystem", "params": {"nqn": NQN}}


def document(*calls, **beside):
    return json.dumps({"subsystems": [{"subsystem": "all", "config": list(calls), **beside}]})


def load(target, text, status=0):
    return target.cli(nvlane_client(), "load_config", stdin=text, status=status).stderr


def test_an_entry_may_be_a_whole_request(target):
    load(target, document(DISK | {"id": 1, "jsonrpc": "2.0"}))
    assert target.rpc("bdev_get_bdevs", name="disk")


def test_a_start_up_call_that_comes_too_late_fails_only_if_it_matters(start_target):
    target = start_target(startup=[("nvmf_set_config", {"dhchap_digests": ["sha384"]})])
    said = load(
        target, document(DISK, {"method": "nvmf_set_config", "params": {"dhchap_digests": ["sha512"]}}), 1
    )
    assert "nvmf_set_config" in said and "nothing was loaded" in said and not target.rpc("bdev_get_bdevs")
    same = {"method": "nvmf_set_config", "params": {"dhchap_digests": ["sha384"]}}
    assert "Skipped" in load(target, document(DISK, same)) and target.rpc("bdev_get_bdevs")


def test_a_file_larger_than_one_request_loads(start_target):
    target = start_target()
    names = [f"d{n:0240}" for n in range(1100)]
    assert len("".join(names)) > 256 * 1024
    load(target, document(*(DISK | {"params": DISK["params"] | {"name": name}} for name in names)))
    assert [bdev["name"] for bdev in target.rpc("bdev_get_bdevs")] == names


def test_a_file_cannot_make_a_call_that_its_client_may_not(start_target):
    target = start_target("--rpcs-allowed", "bdev_null_create,bdev_get_bdevs")
    assert "--rpcs-allowed" in load(target, document(DISK, SUBSYSTEM), 1) and not target.rpc("bdev_get_bdevs")
    load(target, document(DISK))
    assert target.rpc("bdev_get_bdevs")
    assert (
        target.rpc_error("framework_apply_config", config={"subsystems": []}, prune=True).reason
        == "not_permitted"
    )
    reader = start_target("--rpcs-allowed", "bdev_get_bdevs")
    assert reader.rpc_error("framework_upload_config", hex="00").reason == "not_permitted"


@pytest.mark.parametrize("key", ["read_only", "no_auto_visible", "readonly", "Read-Only", "no_auto_visibel"])
def test_a_restriction_beside_the_namespace_is_an_error_everywhere(target, tmp_path, key):
    params = {"nqn": NQN, "namespace": {"bdev_name": "disk"}, key: True}
    text = document(DISK, SUBSYSTEM, {"method": "nvmf_subsystem_add_ns", "params": params})
    (path := tmp_path / "config.json").write_text(text)
    assert key in Target("-c", path).refusal()
    assert key in target.cli(nvlane_client(), f"apply_config {path}", status=1).stderr
    assert key in load(target, text, 1)
    assert target.rpc_error("nvmf_subsystem_add_ns", **params).data == {
        "reason": "invalid_parameter",
        "parameter": key,
    }
    assert target.rpc("nvmf_get_subsystems", nqn=NQN)[0]["namespaces"] == []


def test_a_restriction_outside_any_call_is_an_error(target):
    assert "allow_any_host" in load(target, document(DISK, allow_any_host=False), 1)
    with target.rpc_connection() as connection:
        connection.send(request(DISK["method"], DISK["params"]) | {"read_only": True})
        assert connection.receive()["error"]["code"] == INVALID_REQUEST
    assert not target.rpc("bdev_get_bdevs")


def test_an_unknown_key_that_restricts_nothing_is_only_logged(target):
    subsystem = target.export()
    assert (
        subsystem.rpc(
            "nvmf_subsystem_add_ns", namespace={"bdev_name": target.null()}, read_only=False, colour=1
        )
        == 1
    )


def test_errors_with_one_code_have_different_reasons(target):
    subsystem = target.export(target.null(name="used"))

    def add(**namespace):
        error = target.rpc_error("nvmf_subsystem_add_ns", nqn=subsystem.nqn, namespace=namespace)
        assert error.code == -32602 and error.message.startswith("Invalid parameters: ")
        return error.data

    free = target.null()
    assert add(bdev_name=free, nsid=1) == {"reason": "already_exists", "parameter": "nsid"}
    assert add(bdev_name=free, nsid="1") == {"reason": "invalid_parameter", "parameter": "nsid"}
    assert add(bdev_name="used") == {"reason": "in_use", "parameter": "bdev_name"}
    assert add(bdev_name="none") == {
        "reason": "not_found",
        "parameter": "bdev_name",
        "missing": {"type": "bdev", "name": "none"},
    }
    assert target.rpc_error("no_such_method").reason == "unknown_method"
    assert target.rpc_error("nvmf_set_crdt").reason == "wrong_phase"
