"""The host's side of DH-HMAC-CHAP, with nothing in common with the product's."""

import base64
import functools
import hashlib
import hmac
import os
import secrets
import struct
import zlib
from dataclasses import dataclass

from . import nvme

HASHES = {1: "sha256", 2: "sha384", 3: "sha512"}
GROUPS = ("null", "ffdhe2048", "ffdhe3072", "ffdhe4096", "ffdhe6144", "ffdhe8192")
PROTOCOL, ASKED, REQUIRED = 0xE9010100, 1 << 17, 0x191
FAILED, NO_PROTOCOL, NO_CONCATENATION, NO_HASH, NO_GROUP, BAD_PAYLOAD, BAD_MESSAGE = range(1, 8)


@functools.cache
def prime(group):
    """From its definition in RFC 7919, by the digits of e."""
    bits, offset = int(GROUPS[group][5:]), (560316, 2625351, 5736041, 15705020, 10965728)[group - 1]
    e, term, count = 0, 1 << bits - 130 + 64, 0
    while term:
        e, count = e + term, count + 1
        term //= count
    return 2**bits - 2 ** (bits - 64) + ((e >> 64) + offset) * 2**64 - 1


class Key:
    def __init__(self, transform=0, length=32, prefix="DHHC-1"):
        self.transform, self.secret = transform, os.urandom(length)
        self.digits = base64.b64encode(self.secret + struct.pack("<I", zlib.crc32(self.secret))).decode()
        self.text = f"{prefix}:{transform:02}:{self.digits}:"

    def write(self, path):
        path.write_text(self.text + "\n")
        path.chmod(0o600)
        return str(path)

    def bound_to(self, nqn):
        if not self.transform:
            return self.secret
        return hmac.digest(self.secret, nqn.encode() + b"NVMe-over-Fabrics", HASHES[self.transform])


class Refused(Exception):
    """Its argument is the target's explanation."""


def send(message):
    return nvme.Command(nvme.FABRICS, 5, (PROTOCOL, len(message)), bytes(message))


def receive(length=4096):
    return nvme.Command(nvme.FABRICS, 6, (PROTOCOL, length), expect=length)


@dataclass
class Transaction:
    queue: object
    hostnqn: str
    subnqn: str
    key: Key
    ctrlr_key: Key | None = None
    hashes: tuple = (1,)
    groups: tuple = (0,)
    number: int = 0x1234

    def header(self, kind, message):
        return struct.pack("<BBxxH", kind, message, self.number)

    def negotiation(self):
        counts = (len(self.hashes), len(self.groups))
        offer = struct.pack("<BxBB30s30s", 1, *counts, bytes(self.hashes), bytes(self.groups))
        return bytearray(self.header(0, 0) + b"\0\1" + offer)

    def ask(self, message):
        self.queue.run(send(message))
        answer = bytes(self.queue.run(receive()).data)
        if answer[:2] == b"\0\xf1":
            assert answer[6] == 1 and not any(answer[8:])
            raise Refused(answer[7])
        return answer

    def proof(self, key, role, challenge, sequence, own, other):
        name = HASHES[self.hash]
        if self.group:
            challenge = hmac.digest(hashlib.new(name, self.shared).digest(), challenge, name)
        text = challenge + struct.pack("<IHx", sequence, self.number) + f"{role}{own}\0{other}".encode()
        return hmac.digest(key.bound_to(own), text, name)

    def begin(self):
        """Negotiate, and return the Reply that is due."""
        answer = self.ask(self.negotiation())
        size, self.hash, self.group, width, sequence = struct.unpack_from("<BxBBHI", answer, 6)
        assert answer[:6] == self.header(1, 1) and sequence and not any(answer[16 + size + width :])
        assert size == hashlib.new(HASHES[self.hash]).digest_size
        self.challenge, public = answer[16 : 16 + size], b""
        if self.group:
            modulus, exponent = prime(self.group), secrets.randbits(64) + 2  # short, for speed
            theirs = int.from_bytes(answer[16 + size : 16 + size + width], "big")
            assert width * 8 == modulus.bit_length() and 1 < theirs < modulus - 1
            public = pow(2, exponent, modulus).to_bytes(width, "big")
            self.shared = pow(theirs, exponent, modulus).to_bytes(width, "big")
        response = self.proof(self.key, "HostHost", self.challenge, sequence, self.hostnqn, self.subnqn)
        self.own_challenge = os.urandom(size) if self.ctrlr_key else bytes(size)
        fields = struct.pack("<BxBxHI", size, bool(self.ctrlr_key), width, 77)
        return bytearray(self.header(1, 2) + fields + response + self.own_challenge + public)

    def reply(self, message):
        answer, size = self.ask(message), len(self.challenge)
        assert answer[:9] == self.header(1, 3) + bytes([size, 0, bool(self.ctrlr_key)])
        proof = b""
        if self.ctrlr_key:
            proof = self.proof(
                self.ctrlr_key, "Controller", self.own_challenge, 77, self.subnqn, self.hostnqn
            )
        assert answer[16:] == proof.ljust(4080, b"\0")

    def success(self):
        return send(self.header(1, 4) + bytes(10))

    def run(self):
        self.reply(self.begin())
        if self.ctrlr_key:
            self.queue.run(self.success())
        return self
