"""Lets a scenario change its own machine: lib.sh's `qmp` writes a command to a file, and this runs it."""

import json
import socket
import threading
from contextlib import contextmanager


def _serve(folder, path, stop):
    request = folder / "qmp.request"
    while not stop.wait(0.05):
        if not request.exists():
            continue
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(60)
            connection.connect(str(path))
            connection.sendall(b'{"execute": "qmp_capabilities"}' + request.read_bytes())
            messages = map(json.loads, connection.makefile())
            replies = (message for message in messages if {"return", "error"} & set(message))
            next(replies)
            (folder / "qmp.reply").write_text(json.dumps(next(replies)))
        request.unlink()


@contextmanager
def relay(folder, path):
    stop = threading.Event()
    thread = threading.Thread(target=_serve, args=(folder, path, stop))
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
