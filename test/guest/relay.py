"""Lets a scenario change what is outside its guest: lib.sh's `ask` writes a file, and this answers it."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event


@contextmanager
def answering(folder, name, answer):
    """`answer` takes the text of each request and gives that of its reply, on another thread."""
    request, stop = folder / f"{name}.request", Event()

    def serve():
        while not stop.wait(0.05):
            if request.exists():
                (folder / f"{name}.reply").write_text(answer(request.read_text()))
                request.unlink()

    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(serve)
        try:
            yield
        finally:
            stop.set()
            served.result()


def qmp(folder, path):
    def execute(command):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(60)
            connection.connect(str(path))
            connection.sendall(b'{"execute": "qmp_capabilities"}' + command.encode())
            messages = map(json.loads, connection.makefile())
            replies = (message for message in messages if {"return", "error"} & set(message))
            next(replies)
            return json.dumps(next(replies))

    return answering(folder, "qmp", execute)
