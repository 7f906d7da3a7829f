"""DH-HMAC-CHAP with Linux's host and with its target."""

from vm import Guest


def test_both_directions(tmp_path):
    Guest(tmp_path).run("authentication")
