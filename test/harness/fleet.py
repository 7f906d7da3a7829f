"""Many subsystems at once."""

import ipaddress
import resource

from .host import HOST_NQN
from .target import Subsystem, listen_address
from .util import free_port, require

FIRST_OWN_ADDRESS = ipaddress.ip_address("127.1.0.1")


def allow_descriptors(count):
    """Let this process open that many sockets. The daemon raises its own limit."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    require(most >= count + 256, f"ulimit -Hn is {most}, too low for {count} connections")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class Fleet:
    """Subsystems with a disk of 64 KiB, an allowed host and a listener each. The transport must exist."""

    def __init__(self, target, count, own_addresses=False, kind="null"):
        self.target, self.kind = target, kind
        port = free_port()
        hosts = [str(FIRST_OWN_ADDRESS + n) if own_addresses else "127.0.0.1" for n in range(count)]
        self.subsystems = [
            Subsystem(target, f"nqn.2026-01.org.example:fleet{n}", (host, port), (f"fleet{n}",))
            for n, host in enumerate(hosts)
        ]

    def create(self):
        with self.target.rpc_connection() as rpc:
            for subsystem in self.subsystems:
                nqn, (disk,), address = subsystem.nqn, subsystem.bdevs, listen_address(subsystem.address)
                rpc.call(f"bdev_{self.kind}_create", name=disk, num_blocks=128, block_size=512)
                rpc.call("nvmf_create_subsystem", nqn=nqn)
                rpc.call("nvmf_subsystem_add_host", nqn=nqn, host=HOST_NQN)
                rpc.call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": disk})
                rpc.call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=address)

    def delete(self):
        """The newest first, which a search from the start of a list would find last."""
        with self.target.rpc_connection() as rpc:
            for subsystem in reversed(self.subsystems):
                rpc.call("nvmf_delete_subsystem", nqn=subsystem.nqn)
                rpc.call(f"bdev_{self.kind}_delete", name=subsystem.bdevs[0])
