"""A network between a host and a target that can deliver data late."""

import socket
import threading
from contextlib import suppress

from .util import PATIENCE


class Flow:
    """One connection. While `held` is not None, what the host sends, and its close, do not arrive."""

    def __init__(self, host, address):
        self.host, self.target = host, socket.create_connection(address)
        self.held = None
        self.heard = threading.Event()
        self.threads = [threading.Thread(target=work) for work in (self._forward, self._answer)]
        for sock in self.host, self.target:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for thread in self.threads:
            thread.start()

    def _forward(self):
        with suppress(OSError):
            while data := self.host.recv(1 << 16):
                if self.held is None:
                    self.target.sendall(data)
                else:
                    self.held += data
        if self.held is None:
            self._shut_down()

    def _answer(self):
        with suppress(OSError):
            while data := self.target.recv(1 << 16):
                if self.held is None:
                    self.host.sendall(data)
                else:
                    self.heard.set()
        self.heard.set()
        self._shut_down()

    def _shut_down(self):
        for sock in self.host, self.target:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def deliver(self):
        """Sends what was held, and returns once the target has answered it or has closed the connection."""
        with suppress(OSError):
            self.target.sendall(self.held)
        assert self.heard.wait(PATIENCE)

    def close(self):
        self._shut_down()
        for thread in self.threads:
            thread.join()
        self.host.close()
        self.target.close()


class Relay:
    """It can be attached in place of the subsystem."""

    def __init__(self, subsystem):
        self.nqn, self.flows = subsystem.nqn, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()
        self._thread = threading.Thread(target=self._accept, args=[subsystem.address])
        self._thread.start()

    def _accept(self, address):
        with suppress(OSError):
            while True:
                self.flows.append(Flow(self._listener.accept()[0], address))

    def hold(self):
        """Affects the connections that exist, and no later ones."""
        for flow in self.flows:
            flow.held = b""

    def holding(self, data):
        return next((flow for flow in self.flows if flow.held and data in flow.held), None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        for flow in self.flows:
            flow.close()
