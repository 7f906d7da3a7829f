#!/usr/bin/python3
"""Runs nvlane-setup for the drives that nvlane.service is about to attach.

PCI_ALLOWED names them, if it is set. Otherwise they are those of the state file, or of the -c file that seeds
it. The state file knows each drive's serial number, so a drive is found even if its address has changed, and
a stranger at its old address stays with the kernel.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

DEVICES = Path("/sys/bus/pci/devices")
STATE_FILE = "/var/lib/nvlane/state.json"
SETUP = "/usr/bin/nvlane-setup"
ATTACH = ("bdev_nvme_attach_controller", "construct_nvme_bdev")
SETTLE_SECONDS = 30
# After a loss of power, a drive may take over two minutes to become ready.
PROBE_SECONDS = 150

Call = dict[str, Any]


def calls_of_state(text: bytes) -> list[Call]:
    """A later record of an object replaces the earlier one. A crash can leave a torn record at the end."""
    length = re.match(rb'.*"crc32c": "\w+", "length": *(\d+)', text)
    calls = json.loads(text[: int(length[1])] + b"]}" if length else text)["calls"]
    return list({json.dumps(call.get("object", index)): call for index, call in enumerate(calls)}.values())


def calls_of_config(text: bytes) -> list[Call]:
    """The daemon allows comments."""
    plain = re.sub(
        rb'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', lambda found: found[1] or b"", text, flags=re.DOTALL
    )
    return [call for section in json.loads(plain)["subsystems"] for call in section.get("config") or []]


def configured_drives(flags: str) -> dict[str, str]:
    """Gives each address its drive's serial number, or an empty one."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--state-file", type=Path, default=Path(STATE_FILE))
    parser.add_argument("-c", "--config", "--json", type=Path)
    args = parser.parse_known_args(flags.split())[0]
    if args.state_file.exists():
        calls = calls_of_state(args.state_file.read_bytes())
    else:
        calls = calls_of_config(args.config.read_bytes()) if args.config else []
    drives = {}
    for call in calls:
        if call.get("method") in ATTACH and call["params"]["trtype"].lower() == "pcie":
            *_, domain, bus, slot, function = [
                0,
                *(int(n, 16) for n in re.split("[:.]", call["params"]["traddr"])),
            ]
            identity = call.get("seen", {}).get("identity", "")
            drives[f"{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"] = identity.partition(", serial ")[
                2
            ].strip()
    return drives


def attributes(devices: Path, name: str) -> dict[str, str]:
    """That of each drive that the kernel's nvme driver has, by address."""
    found = {}
    for path in devices.glob(f"*/nvme/*/{name}"):
        try:
            found[path.parents[2].name] = path.read_text(errors="replace").strip()
        except OSError:
            continue  # it has just gone
    return found


def wait_for_probes(devices: Path) -> None:
    """The kernel learns a drive's serial number in the background."""
    subprocess.run(f"udevadm settle --timeout={SETTLE_SECONDS} 2>/dev/null", shell=True, check=False)
    deadline = time.monotonic() + PROBE_SECONDS
    while {"new", "connecting", "resetting"} & set(attributes(devices, "state").values()):
        if time.monotonic() > deadline:
            return
        time.sleep(0.1)


def is_taken(devices: Path, address: str) -> bool:
    return (devices / address / "driver").resolve().name in ("vfio-pci", "uio_pci_generic")


def locate(drives: dict[str, str], devices: Path) -> list[str]:
    """The present addresses of those drives that have yet to be taken."""
    # The kernel may have another port of a drive that has been taken, with the same serial number.
    drives = {address: serial for address, serial in drives.items() if not is_taken(devices, address)}
    if not drives:
        return []
    wait_for_probes(devices)
    serials = attributes(devices, "serial")
    addresses = []
    for address, serial in drives.items():
        matches = [place for place, its in serials.items() if serial and its == serial]
        if len(matches) == 1:
            addresses += matches
        elif serial and address in serials and address not in matches:
            print(f"{address}: skipped: its serial is {serials[address] or 'not known yet'}, not {serial}")
        elif not (devices / address).exists():
            print(f"{address}: skipped: there is no such device")
        else:
            addresses.append(address)
    return addresses


def settings(given: Mapping[str, str], devices: Path = DEVICES) -> dict[str, str] | None:
    """The variables to add for nvlane-setup, or None if it has nothing to do."""
    allowed = given.get("PCI_ALLOWED") or " ".join(
        locate(configured_drives(given.get("NVLANE_FLAGS", "")), devices)
    )
    states_pages = given.get("HUGEMEM") or given.get("NRHUGE")
    if not allowed and not states_pages:
        return None
    added = {"PCI_ALLOWED": allowed or "none"}
    # Only a drive without an IOMMU needs hugepages, so otherwise none are reserved unless they are asked for.
    if not states_pages and given.get("DRIVER_OVERRIDE") != "uio_pci_generic":
        pages = Path("/proc/sys/vm/nr_hugepages")
        added["NRHUGE"] = pages.read_text().strip() if pages.exists() else "0"
    return added


def main() -> None:
    try:
        added = settings(os.environ)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        sys.exit(
            f"cannot tell which drives are configured ({error!r}); set PCI_ALLOWED in /etc/default/nvlane"
        )
    if added is not None:
        sys.stdout.flush()
        os.execve(SETUP, [SETUP], os.environ | added)


if __name__ == "__main__":
    main()
