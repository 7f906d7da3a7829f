"""JSON-RPC over a Unix socket."""

import json
import socket

from .util import PATIENCE

WRONG_STATE = -1
PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603


class RpcError(Exception):
    def __init__(self, code, message, data=None):
        super().__init__(f"{code}: {message}")
        self.code, self.message = code, message
        self.data = data or {}
        self.reason = self.data.get("reason")


def request(method, params=None, request_id=1):
    return {"jsonrpc": "2.0", "id": request_id, "method": method} | ({"params": params} if params else {})


class RpcConnection:
    def __init__(self, path):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(PATIENCE)
        try:
            self.sock.connect(str(path))
        except OSError:
            self.sock.close()
            raise
        self._replies = self.sock.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._replies.close()
        self.sock.close()

    def send(self, message):
        """Send bytes as they are, and anything else as JSON."""
        try:
            self.sock.sendall(message if isinstance(message, bytes) else json.dumps(message).encode())
        except ConnectionError:
            pass  # The server may refuse input before its end; receive() tells.

    def receive(self):
        """The next reply, or None if the server has closed the connection."""
        try:
            line = self._replies.readline()
        except ConnectionError:
            return None
        if not line:
            return None
        assert line.endswith(b"\n"), f"a reply without its newline: {line!r}"
        return json.loads(line)

    def call(self, method, /, **params):
        self.send(request(method, params))
        reply = self.receive()
        assert reply, f"the connection was closed in answer to {method}"
        assert (reply["jsonrpc"], reply["id"]) == ("2.0", 1) and ("result" in reply) != ("error" in reply)
        if "error" in reply:
            raise RpcError(reply["error"]["code"], reply["error"]["message"], reply["error"].get("data"))
        return reply["result"]
