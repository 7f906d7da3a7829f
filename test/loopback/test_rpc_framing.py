"""JSON-RPC on the socket: framing, identifiers, protocol errors and limits."""

import json
import socket
import time

import pytest
from harness.rpc import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    PARSE_ERROR,
    request,
)
from harness.util import KIB, wait_until


def version(request_id=1):
    return request("spdk_get_version", request_id=request_id)


def encoded(message, **options):
    return json.dumps(message, **options).encode()


@pytest.fixture
def connection(target):
    with target.rpc_connection() as opened:
        yield opened


def test_requests_need_no_delimiter_and_may_be_pipelined(connection):
    connection.send(b"".join(encoded(version(n), indent=n % 3 or None) for n in range(200)))
    assert sorted(connection.receive()["id"] for _ in range(200)) == list(range(200))


def test_pipelined_changes_happen_in_order(connection):
    create = request("bdev_null_create", {"name": "n", "num_blocks": 8, "block_size": 512})
    connection.send(b"\r\n".join(map(encoded, [create, request("bdev_null_delete", {"name": "n"})] * 5)))
    assert [connection.receive().get("result") for _ in range(10)] == ["n", True] * 5


def test_a_request_may_arrive_byte_by_byte(connection):
    tricky = 'a "}" and a \\ and an \N{LATIN SMALL LETTER E WITH ACUTE}'
    for byte in encoded(version(tricky), ensure_ascii=False):
        connection.send(bytes([byte]))
        time.sleep(0.0005)
    assert connection.receive()["id"] == tricky


@pytest.mark.parametrize("request_id", [0, -5, 1 << 53, "", "text"])
def test_the_identifier_comes_back_as_it_was(connection, request_id):
    connection.send(version(request_id))
    assert connection.receive()["id"] == request_id


@pytest.mark.parametrize("identifier", [{}, {"id": None}], ids=["absent", "null"])
def test_a_notification_runs_and_gets_no_result(target, connection, identifier):
    params = {"name": "quiet", "num_blocks": 8, "block_size": 512}
    connection.send({"jsonrpc": "2.0", "method": "bdev_null_create", "params": params} | identifier)
    wait_until(lambda: target.rpc("bdev_get_bdevs"), "the notification has run")
    assert "version" in connection.call("spdk_get_version")


def test_the_version_member_is_optional_and_null_params_are_none(connection):
    connection.send({"id": 1, "method": "spdk_get_version", "params": None})
    assert "version" in connection.receive()["result"]


def test_a_batch_gets_one_array_of_replies(connection):
    connection.send([version(1), {"method": "spdk_get_version"}, request("no_such_method", request_id=2)])
    replies = {reply["id"]: reply for reply in connection.receive()}
    assert replies.keys() == {1, 2}
    assert "result" in replies[1] and replies[2]["error"]["code"] == METHOD_NOT_FOUND


@pytest.mark.parametrize(
    "message",
    [{"id": 1}, {"id": 1, "method": 5}, version() | {"jsonrpc": "1.0"}, version() | {"id": {}}, []],
    ids=["no method", "numeric method", "version", "object as id", "empty batch"],
)
def test_a_malformed_request_is_invalid(connection, message):
    connection.send(message)
    assert connection.receive()["error"]["code"] == INVALID_REQUEST


def test_an_unknown_method_is_named(target):
    error = target.rpc_error("bdev_unheard_of_create")
    assert error.code == METHOD_NOT_FOUND and "bdev_unheard_of_create" in error.message


@pytest.mark.parametrize("text", [b'{"id": 1, "method" "x"}', b"}{", b'{"id": 1, "method": \xff}'])
def test_a_parse_error_closes_the_connection(connection, text):
    connection.send(text)
    assert connection.receive()["error"]["code"] == PARSE_ERROR
    assert connection.receive() is None


def test_a_syntax_error_shows_the_offending_text(connection):
    connection.send('{"id": 1, "method": \u201cspdk_get_version\u201d}'.encode())
    assert "\u201cspdk_get_version\u201d}': unexpected character" in connection.receive()["error"]["message"]


def test_a_duplicate_key_is_an_error(target, connection):
    params = b'{"name": "a", "num_blocks": 8, "block_size": 512, "num_blocks": 16}'
    connection.send(b'{"id": 1, "method": "bdev_null_create", "params": %s}' % params)
    error = connection.receive()["error"]
    assert error["code"] == INVALID_PARAMS and "num_blocks" in error["message"]
    assert target.rpc("bdev_get_bdevs") == []


@pytest.mark.parametrize(
    "opening", [b'"' + b"x" * 300 * KIB, b"[" * 40, b'{"a":' * 40_000], ids=["long", "nested", "very nested"]
)
def test_input_over_the_limits_is_refused_before_it_ends(target, connection, opening):
    connection.send(b'{"id": 1, "method": "spdk_get_version", "params": ' + opening)
    reply = connection.receive()
    assert reply is None or reply["error"]["code"] in (PARSE_ERROR, INVALID_REQUEST)
    assert connection.receive() is None
    assert "version" in target.rpc("spdk_get_version")


def test_the_size_limit_is_for_each_request(connection):
    for _ in range(3):
        connection.send(encoded(version())[:-1] + b" " * 200 * KIB + b"}")
        assert "result" in connection.receive()


def test_a_client_that_has_finished_sending_still_gets_its_reply(connection):
    connection.send(request("bdev_null_create", {"name": "n", "num_blocks": 8, "block_size": 512}))
    connection.sock.shutdown(socket.SHUT_WR)
    assert connection.receive()["result"] == "n"


def test_clients_that_stall_or_vanish_block_nobody(target):
    with target.rpc_connection() as unfinished, target.rpc_connection() as deaf:
        unfinished.send(b'{"id": 1, "met')
        deaf.send(encoded(request("rpc_get_methods")) * 600)  # more replies than a socket holds
        for _ in range(100):
            with target.rpc_connection() as hasty:
                hasty.send(request("rpc_get_methods"))
        assert target.null(name="served") == "served"
        assert all("result" in deaf.receive() for _ in range(600))
