"""The RDMA target against Linux's host and a raw one, over soft-RoCE."""

import os
import random

import pytest
from vm import MIB, Guest

DISCONNECTS = os.environ.get("NVL_RDMA_DISCONNECTS", "50")
PAYLOAD_OFFSET = 60 * MIB + 4096  # as in rdma_published.sh


@pytest.mark.parametrize("options", ["", "--no-srq"], ids=["shared", "no_srq"])
def test_verified_io_through_faults(tmp_path, options):
    (tmp_path / "transport-options").write_text(options + "\n")
    (tmp_path / "disconnects").write_text(DISCONNECTS)
    Guest(tmp_path).run("rdma_faults", seconds=400 + 10 * int(DISCONNECTS))


def test_listeners_devices_and_restarts(tmp_path):
    Guest(tmp_path).run("rdma_life")


def test_hosts_are_kept_apart_on_a_device_that_passes_for_iwarp(tmp_path):
    Guest(tmp_path).run("rdma_iwarp")


def test_published_setups(tmp_path):
    guest = Guest(tmp_path)
    payloads = [random.Random(number).randbytes(MIB) for number in range(4)]
    for number, payload in enumerate(payloads, start=1):
        guest.add_drive(block_sizes=(4096 if number == 4 else 512,))
        (tmp_path / f"payload-{number}").write_bytes(payload)

    guest.run("rdma_published")

    for drive, payload in zip(guest.drives, payloads, strict=True):
        image = drive.namespaces[0].image
        holds_payload = image.read_bytes()[PAYLOAD_OFFSET:][:MIB] == payload
        assert holds_payload, f"{image} lacks the data that the host wrote"
