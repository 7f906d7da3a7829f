"""Starts and stops an nvmf_tgt, using only what nvlane's and SPDK's have in common."""

from __future__ import annotations

import json
import time
import uuid
from typing import Any

from ..client import Failure
from .machine import Machine, Outcome
from .options import OWN_NAME, Endpoint, Options, Target

START_SECONDS = 60
BLOCK_SIZE = 4096
DISK_MIB = {"null": 10240, "malloc": 256}
ADQ_PRIORITY = 1


def address_family(address: str) -> str:
    return "IPv6" if ":" in address else "IPv4"


def configuration(
    endpoint: Endpoint, disk: str, adq: bool = False, placement: bool | None = None
) -> dict[str, Any]:
    """A `placement` of None leaves each target its default."""

    def call(method: str, **params: Any) -> dict[str, Any]:
        return {"method": method, "params": params}

    nqn, blocks = endpoint.nqn, (DISK_MIB[disk] << 20) // BLOCK_SIZE
    trtype = endpoint.transport.upper()
    tuning = {"sock_priority": ADQ_PRIORITY if adq else 0} if trtype == "TCP" else {}
    listener = {
        "trtype": trtype,
        "adrfam": address_family(endpoint.address),
        "traddr": endpoint.address,
        "trsvcid": str(endpoint.port),
    }
    subsystems = {
        "sock": [call("sock_impl_set_options", impl_name="posix", enable_placement_id=int(placement))]
        if placement is not None
        else [],
        "bdev": [call(f"bdev_{disk}_create", name="Disk", num_blocks=blocks, block_size=BLOCK_SIZE)],
        "nvmf": [
            call("nvmf_create_transport", trtype=trtype, **tuning),
            call("nvmf_create_subsystem", nqn=nqn, allow_any_host=True, serial_number="REPORT"),
            call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": "Disk", "nsid": endpoint.nsid}),
            call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=listener),
        ],
    }
    return {
        "subsystems": [{"subsystem": name, "config": calls} for name, calls in subsystems.items() if calls]
    }


def can_place(target: Target, over_loopback: bool) -> bool:
    """With placement on, SPDK 26.05 drops each connection that has passed no NIC queue."""
    return target.name == OWN_NAME or not over_loopback


def choose_endpoint(machine: Machine, options: Options) -> Endpoint:
    """The NQN is random, so that no write can reach another target that has taken the port."""
    where = f"listen on {options.address}" + (f" port {options.port}" if options.port else "")
    port = machine.call("free_port", where, address=options.address, port=options.port)
    nqn = f"nqn.2016-06.io.spdk:report-{uuid.uuid4().hex[:12]}"
    return Endpoint(options.address, port, nqn, transport=options.transport)


class Daemon:
    """Lives for one run: a target that polls while idle would take its cores from the next one."""

    def __init__(
        self, machine: Machine, target: Target, cpus: list[int], endpoint: Endpoint, config: dict[str, Any]
    ) -> None:
        self.machine, self.name = machine, target.name
        self._socket, config_path = f"{machine.folder}/rpc.sock", f"{machine.folder}/target.json"
        machine.call("write", path=config_path, text=json.dumps(config))
        cores = f"[{','.join(map(str, cpus))}]"
        self.argv = [target.program, "-m", cores, "-r", self._socket, "-c", config_path, *target.flags]
        self.pid = machine.start(self.argv)
        deadline = time.monotonic() + START_SECONDS
        while not self._serves(endpoint.nqn):
            self.check(wait_seconds=0.02)
            if time.monotonic() > deadline:
                outcome = machine.finish(self.pid)
                raise Failure(
                    f"target {self.name} did not listen within {START_SECONDS} s, and then {outcome}"
                )

    def _rpc(self, method: str) -> Any:
        return self.machine.call("rpc", path=self._socket, method=method)

    def _serves(self, nqn: str) -> bool:
        subsystems = self._rpc("nvmf_get_subsystems") or []
        return any(each["nqn"] == nqn and each["listen_addresses"] for each in subsystems)

    def version(self) -> str:
        return str((self._rpc("spdk_get_version") or {}).get("version", "unknown"))

    def check(self, wait_seconds: float = 0) -> None:
        if self.machine.has_ended(self.pid, wait_seconds):
            raise Failure(f"target {self.name} {self.machine.finish(self.pid)}")

    def stop(self) -> Outcome:
        self.check()
        return self.machine.finish(self.pid)
