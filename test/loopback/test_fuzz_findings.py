"""Inputs with which the fuzz targets found a fault, and others of their kind."""

import json

import pytest
from harness.rpc import INVALID_PARAMS, PARSE_ERROR
from harness.target import Target

NULL_DISK = {"method": "bdev_null_create", "params": {"name": "disk", "num_blocks": 8, "block_size": 512}}


@pytest.fixture(params=["-c", "--state-file"])
def file_flags(request, tmp_path):
    """Writes calls to a file of either kind, and gives the flags that load it."""

    def write(*calls):
        path = tmp_path / "calls.json"
        state = {"format": "nvlane state", "version": 1, "calls": calls}
        path.write_text(json.dumps({"subsystems": [{"config": calls}]} if request.param == "-c" else state))
        return request.param, path

    return write


def bdev_names(target):
    return [bdev["name"] for bdev in target.rpc("bdev_get_bdevs")]


@pytest.mark.parametrize("method", ["framework_start_init", "start_subsystem_init", "framework_wait_init"])
def test_a_file_may_name_the_start(start_target, file_flags, method):
    assert bdev_names(start_target(*file_flags({"method": method}, NULL_DISK))) == ["disk"]


def answer_to_id(target, raw_id):
    with target.rpc_connection() as connection:
        connection.send(b'{"method": "spdk_get_version", "id": ' + raw_id + b"}")
        return connection.receive()


@pytest.mark.parametrize("number", ["1.", "-.5", "1.e2", "1e", "1e+", "01.5", "-01", "-"])
def test_a_malformed_number_is_refused(target, number):
    error = answer_to_id(target, number.encode())["error"]
    assert error["code"] == PARSE_ERROR and f'"id": {number}}}' in error["message"]


@pytest.mark.parametrize("number", ["0", "-0", "10", "0.50", "-1.5e+3", "2E-2", "0e0"])
def test_every_form_of_number_is_taken(target, number):
    assert answer_to_id(target, number.encode())["id"] == json.loads(number)


@pytest.mark.parametrize("raw", [b"\xc0\x80", b"\xe0\x80\xaf", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xe9"])
def test_text_that_is_not_utf_8_is_refused(target, raw):
    error = answer_to_id(target, b'"' + raw + b'"')["error"]
    assert error["code"] == PARSE_ERROR and "UTF-8" in error["message"]


def test_the_edges_of_utf_8_are_taken(target):
    text = "\x7f\x80\u07ff\u0800\ud7ff\ue000\U00010000\U0010ffff"
    assert answer_to_id(target, f'"{text}"'.encode())["id"] == text


@pytest.fixture
def reloaded(start_target, tmp_path):
    """Saves a target's configuration, and starts another from that."""

    def reload(target):
        path = tmp_path / "saved.json"
        path.write_text(json.dumps(target.configuration()))
        return start_target("-c", path)

    return reload


@pytest.mark.parametrize("depth", [26, 27, 30])
def test_a_deep_unknown_option_does_not_spoil_what_is_saved(start_target, reloaded, depth):
    target = start_target()
    target.rpc("framework_set_scheduler", name="static", deep=json.loads("[" * depth + "]" * depth))
    (call,) = reloaded(target).rpc("framework_get_config", name="scheduler")
    assert call["params"] == {"name": "static"}


def test_a_disk_stacked_by_uuid_loads_again(start_target, reloaded):
    target = start_target()
    uuids = [
        target.rpc("bdev_get_bdevs", name=target.malloc(name=name))[0]["uuid"]
        for name in ("a", "b", "c" * 253)
    ]
    slow = target.delay(uuids[0])
    assert target.faulty(uuids[1]) == "EE_b"
    assert "no room" in target.rpc_error("bdev_error_create", base_name=uuids[2]).message
    assert bdev_names(reloaded(target))[3:] == [slow, "EE_b"]


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        (rb'{"impl_name": "uring", "impl\u005fname": "posix"}', "duplicate"),
        (rb'{"impl_name\u0000x": "posix"}', "NUL"),
        (rb'{"impl_name": "posix\u0000x"}', "NUL"),
    ],
)
def test_an_escape_does_not_pass_for_something_else(target, params, cause):
    with target.rpc_connection() as connection:
        connection.send(b'{"id": 1, "method": "sock_impl_get_options", "params": ' + params + b"}")
        error = connection.receive()["error"]
    assert error["code"] == INVALID_PARAMS and cause in error["message"]


def test_an_escaped_backslash_begins_no_escape(target):
    assert target.null(name="a\\u0000") == "a\\u0000"


@pytest.mark.parametrize("change", [{"remarks": "x"}, {"num_blocks": "n/a"}, {"name": None}])
def test_a_malformed_disk_stops_the_start(file_flags, change):
    (key,) = change
    assert key in Target(*file_flags(NULL_DISK | {"params": NULL_DISK["params"] | change})).refusal()


@pytest.mark.parametrize("version", ["1", 1.0, 0, None])
def test_a_bad_version_is_named(tmp_path, version):
    path = tmp_path / "state.json"
    path.write_text(json.dumps({"format": "nvlane state", "version": version, "calls": []}))
    assert f'"version" is {json.dumps(version)}' in Target("--state-file", path).refusal()
