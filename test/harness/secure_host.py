"""A host that speaks TLS itself, with GnuTLS in memory, so that a test decides where records begin and end."""

import ctypes
import errno
import functools
from types import SimpleNamespace

from .host import Connection, Controller, Queue
from .tls import Datum, Gnutls, load_gnutls

RECORD_OVERHEAD = 22
KEY_UPDATE_RECORD = RECORD_OVERHEAD + 5
RECORD_DATA_MAX = 16384
TRANSPORT = ctypes.CFUNCTYPE(ctypes.c_ssize_t, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


@functools.cache
def _gnutls():
    library = load_gnutls()
    library.gnutls_record_send2.restype = library.gnutls_record_recv.restype = ctypes.c_ssize_t
    return SimpleNamespace(call=library, room=ctypes.create_string_buffer(RECORD_DATA_MAX))


class Session:
    """A TLS client that reads `received` and writes `unsent`."""

    NON_BLOCKING, UPDATE_PEER = 8, 1

    def __init__(self, credentials, max_fragment=None):
        self.received, self.unsent, self.is_closed = bytearray(), bytearray(), False
        gnutls, self._session, self._keys = _gnutls().call, ctypes.c_void_p(), ctypes.c_void_p()
        key = Datum(ctypes.cast(credentials.key, ctypes.c_void_p), len(credentials.key))
        gnutls.gnutls_psk_allocate_client_credentials(ctypes.byref(self._keys))
        gnutls.gnutls_psk_set_client_credentials(
            self._keys, credentials.identity.encode(), ctypes.byref(key), Gnutls.RAW
        )
        assert gnutls.gnutls_init(ctypes.byref(self._session), Gnutls.CLIENT | self.NON_BLOCKING) == 0
        priorities = Gnutls.PRIORITIES + b":-GROUP-ALL:+GROUP-X25519"  # one key share is quicker to make
        assert gnutls.gnutls_priority_set_direct(self._session, priorities, None) == 0
        assert gnutls.gnutls_credentials_set(self._session, Gnutls.PSK, self._keys) == 0
        gnutls.gnutls_handshake_set_timeout(self._session, 0)
        if max_fragment:
            assert gnutls.gnutls_record_set_max_size(self._session, ctypes.c_size_t(max_fragment)) == 0
        self._callbacks = TRANSPORT(self._push), TRANSPORT(self._pull)
        gnutls.gnutls_transport_set_push_function(self._session, self._callbacks[0])
        gnutls.gnutls_transport_set_pull_function(self._session, self._callbacks[1])

    def _push(self, _, data, size):
        self.unsent += ctypes.string_at(data, size)
        return size

    def _pull(self, _, to, room):
        taken = bytes(self.received[:room])
        del self.received[:room]
        ctypes.memmove(to, taken, len(taken))
        _gnutls().call.gnutls_transport_set_errno(self._session, errno.EAGAIN)
        return len(taken) or -1

    def take_unsent(self):
        unsent, self.unsent = bytes(self.unsent), bytearray()
        return unsent

    def shake_hands(self):
        """Returns whether the handshake has ended."""
        result = _gnutls().call.gnutls_handshake(self._session)
        assert result in (0, Gnutls.AGAIN), f"the TLS handshake failed with {result}"
        return result == 0

    def seal(self, data, padding=0):
        while data:
            sizes = ctypes.c_size_t(min(len(data), RECORD_DATA_MAX - padding)), ctypes.c_size_t(padding)
            taken = _gnutls().call.gnutls_record_send2(self._session, bytes(data), *sizes, 0)
            assert taken > 0, f"GnuTLS cannot send: {taken}"
            data = data[taken:]
        return self.take_unsent()

    def update_keys(self, asks_peer):
        assert _gnutls().call.gnutls_session_key_update(self._session, self.UPDATE_PEER * asks_peer) == 0
        return self.take_unsent()

    def unseal(self):
        gnutls, data = _gnutls(), b""
        while self.received and not self.is_closed:
            got = gnutls.call.gnutls_record_recv(self._session, gnutls.room, ctypes.c_size_t(RECORD_DATA_MAX))
            assert got >= 0 or got == Gnutls.AGAIN, f"GnuTLS refuses a record: {got}"
            self.is_closed = got == 0
            data += ctypes.string_at(gnutls.room, max(got, 0))
        return data


class SecureQueue(Queue):
    """With `opens` false, no byte is sent yet. `wire_bytes` counts what has been received."""

    def __init__(self, address, credentials, digests=0, hpda=0, opens=True, max_fragment=None, **options):
        super().__init__(address, handshake=False, **options)
        self.session, self.wire_bytes = Session(credentials, max_fragment), 0
        if opens:
            self.open(digests, hpda)

    def open(self, digests=0, hpda=0):
        while not self.session.shake_hands():
            self.send_wire(self.session.take_unsent())
            chunk = self._receive_some()
            assert chunk, "the target closed the connection in the TLS handshake"
            self.session.received += chunk
        self.handshake(digests, hpda)

    def send_wire(self, raw):
        Connection.send(self, raw)

    def send(self, raw):
        self.send_wire(self.session.seal(raw))

    def _fill(self):
        chunk = self._receive_some()
        self.wire_bytes += len(chunk)
        self.session.received += chunk
        self._inbox += self.session.unseal()
        self._ended = not chunk or self.session.is_closed


class SecureController(Controller):
    queue_class = SecureQueue


def connect(subsystem, psk, **options):
    credentials = psk.credentials(subsystem.nqn)
    return subsystem.target.keep(
        SecureController(subsystem.address, subsystem.nqn, credentials=credentials, **options)
    )
