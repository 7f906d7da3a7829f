"""rpc.py ls: the configuration as a tree."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from . import arrays, stores
from .client import Client, DryRunClient, Failure, RpcError
from .terminal import harmless, size

Json = dict[str, Any]

SECTIONS = ("transports", "disks", "subsystems", "waiting")
WRONG_STATE, METHOD_NOT_FOUND, INVALID_PARAMS = -1, -32601, -32602


@dataclass
class Node:
    text: str
    children: list[Node] = field(default_factory=list)


def group(title: str, children: list[Node]) -> Node:
    return Node(title if children else f"{title}: none", children)


def branches(node: Node) -> Iterator[str]:
    """Without recursion, since disks can be stacked deeper than Python's stack."""
    pending = [(node, "", "")]
    while pending:
        node, lead, indent = pending.pop()
        yield lead + harmless(node.text)
        for index, child in enumerate(reversed(node.children)):
            pending.append(
                (child, indent + ("|- " if index else "`- "), indent + ("|  " if index else "   "))
            )


def counted(count: int, thing: str) -> str:
    return f"{count} {thing}" + "s" * (count != 1)


def endpoint(address: Json) -> str:
    host, port = address["traddr"], address.get("trsvcid")
    return str(host) if not port else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def transports(client: Client) -> list[Node]:
    return [
        Node(
            f"{row['trtype']}: queue depth {row['max_queue_depth']}, {size(row['max_io_size'])} a command, "
            f"{size(row['in_capsule_data_size'])} in a capsule"
        )
        for row in client.call("nvmf_get_transports")
    ]


def health_facts(row: Json) -> list[str]:
    """For a controller's path, or a disk."""
    health = row.get("health")
    if not health:
        return []
    facts = [f"WARNING: {' and '.join(health['warnings'])}"] if health["warnings"] else []
    if "temperature_celsius" in health:
        facts.append(f"{health['temperature_celsius']} C")
    if "available_spare_percentage" in health:
        facts.append(f"{health['available_spare_percentage']}% spare")
    return [*facts, f"{health['percentage_used']}% worn", counted(health["media_errors"], "media error")]


def path_facts(path: Json) -> str:
    trid = path["trid"]
    facts = [f"{trid['trtype']} {endpoint(trid)}", trid.get("subnqn"), path["state"]]
    facts += [counted(path["resets"], "reset") if path["resets"] else None, *health_facts(path)]
    return ", ".join(filter(None, facts))


def drive_node(drive: Json) -> Node:
    paths = [path_facts(path) for path in drive["ctrlrs"]]
    if len(paths) == 1:
        return Node(f"drive {drive['name']}: {paths[0]}")
    return Node(f"drive {drive['name']}: {len(paths)} paths", [Node(f"path {facts}") for facts in paths])


def array_facts(array: Json) -> list[str | None]:
    state = arrays.figures(array)
    return [
        state["condition"],
        f"{state['members']} members",
        state["activity"],
        f"WARNING: {' and '.join(state['warnings'])}" if state["warnings"] else None,
    ]


def disk_node(bdev: Json, user: str | None, shows_health: bool) -> Node:
    file: Json = next((part for part in bdev["driver_specific"].values() if "filename" in part), {})
    image = bdev["driver_specific"].get("rbd")
    array = bdev["driver_specific"].get("raid")
    facts = [
        array["raid_level"] if array else bdev["kind"],
        f"{size(bdev['num_blocks'] * bdev['block_size'])} in blocks of {bdev['block_size']}",
        f"{image['pool_name']}/{image['rbd_name']}" if image else file.get("filename"),
        "read-only" if file.get("readonly") or (image and image.get("read_only")) else None,
        "also on " + " and ".join(others) if (others := bdev.get("base_bdevs", [])[1:]) else None,
        user if bdev["claimed"] else "unused",
        *(array_facts(array) if array else health_facts(bdev) if shows_health else []),
    ]
    return Node(f"{bdev['name']}: {', '.join(filter(None, facts))}")


def store_node(store: Json) -> Node:
    space = stores.figures(store)
    facts = [
        f"{size(space['free'])} of {size(space['size'])} free",
        f"{space['committed']:.0%} committed",
        f"clusters of {size(store['cluster_size'])}",
        "read-only" if store["is_read_only"] else None,
        f"WARNING: {' and '.join(space['warnings'])}" if space["warnings"] else None,
    ]
    return Node(f"store {store['name']}: {', '.join(filter(None, facts))}")


def volume_node(bdev: Json, user: str | None, cluster_size: int) -> Node:
    lvol = bdev["driver_specific"]["lvol"]
    parent = lvol.get("base_snapshot") or lvol.get("external_snapshot_name")
    facts = [
        "snapshot" if lvol["snapshot"] else "thin" if lvol["thin_provision"] else "thick",
        size(bdev["num_blocks"] * bdev["block_size"]),
        f"{size(lvol['num_allocated_clusters'] * cluster_size)} allocated",
        f"on top of {parent}" if parent else None,
        "read-only" if not lvol["snapshot"] and not bdev["supported_io_types"]["write"] else None,
        user if bdev["claimed"] else "unused",
    ]
    return Node(f"{bdev['aliases'][0]}: {', '.join(filter(None, facts))}")


def disks(client: Client) -> list[Node]:
    """Each disk is a child of the drive, the disk or the store that it is built on."""
    bdevs = client.call("bdev_get_bdevs")
    users = {
        ns["bdev_name"]: f"namespace {ns['nsid']} of {subsystem['nqn']}"
        for subsystem in client.call("nvmf_get_subsystems")
        for ns in subsystem.get("namespaces", [])
    }
    users |= {
        member: f"member of {bdev['name']}"
        for bdev in bdevs
        if "raid" in bdev["driver_specific"]
        for member in bdev.get("base_bdevs", [])
    }
    drives = {drive["name"]: drive_node(drive) for drive in client.call("bdev_nvme_get_controllers")}
    roots, known = list(drives.values()), dict[str, Node]()
    health = {bdev["name"]: bdev.get("health") for bdev in bdevs}
    found = {store["base_bdev"]: store for store in client.list_if_allowed("bdev_lvol_get_lvstores")}
    store_nodes = {disk: store_node(store) for disk, store in found.items()}
    for bdev in bdevs:  # in the order of their creation, so the lower one first
        name = bdev["name"]
        if (base := bdev["driver_specific"].get("lvol", {}).get("base_bdev")) in found:
            known[name] = volume_node(bdev, users.get(name), found[base]["cluster_size"])
            store_nodes[base].children.append(known[name])
            continue
        if "nvme" in bdev["driver_specific"]:
            parent = drives.get(name.rpartition("n")[0])
        else:
            parent = known.get(bdev.get("base_bdevs", [""])[0])
        # Health is shown where it arises, and not again on each disk above.
        inherits = "nvme" in bdev["driver_specific"] or health[name] == health.get(
            bdev.get("base_bdevs", [""])[0]
        )
        known[name] = disk_node(bdev, users.get(name), not inherits)
        (parent.children if parent else roots).append(known[name])
    for disk, node in store_nodes.items():
        (known[disk].children if disk in known else roots).append(node)
    return roots


def connected(client: Client, nqn: str) -> list[Node]:
    try:
        qpairs = client.call("nvmf_subsystem_get_qpairs", {"nqn": nqn})
    except RpcError as error:
        if error.code != INVALID_PARAMS:
            raise
        return []  # it has just been deleted
    controllers = defaultdict(list)
    for qpair in qpairs:
        controllers[qpair["cntlid"]].append(qpair)
    return [
        Node(
            f"{admin['hostnqn'] or '(no NQN)'}: controller {cntlid}, from {admin['peer_address']['traddr']}, "
            + counted(len(queues), "I/O queue")
        )
        for cntlid, (admin, *queues) in controllers.items()
    ]


def subsystem_node(client: Client, subsystem: Json, aliases: dict[str, str]) -> Node:
    nqn = subsystem["nqn"]
    hosts = [Node("any host")] * subsystem["allow_any_host"] + [
        Node(host["nqn"]) for host in subsystem["hosts"]
    ]
    parts = [
        group("listeners", [Node(f"{at['trtype']} {endpoint(at)}") for at in subsystem["listen_addresses"]]),
        group("allowed hosts", hosts),
    ]
    facts = "discovery"
    if "namespaces" in subsystem:
        facts = f"serial {subsystem['serial_number']}, model {subsystem['model_number']}"
        rows = [
            Node(
                f"{ns['nsid']}: {aliases.get(ns['bdev_name'], ns['bdev_name'])}, UUID {ns['uuid']}"
                + ", waiting" * ("waiting" in ns)
            )
            for ns in subsystem["namespaces"]
        ]
        parts.append(group("namespaces", rows))
    return Node(f"{nqn}: {facts}", [*parts, group("connected hosts", connected(client, nqn))])


def subsystems(client: Client) -> list[Node]:
    aliases = {volume["uuid"]: volume["alias"] for volume in client.list_if_allowed("bdev_lvol_get_lvols")}
    return [subsystem_node(client, subsystem, aliases) for subsystem in client.call("nvmf_get_subsystems")]


def waiting(client: Client) -> list[Node]:
    return [
        Node(f"{row['type']} {row['name']}, for {row['seconds']} s: {row['message']}")
        for row in client.call("framework_get_waiting")
    ]


def drain(client: Client) -> list[Node]:
    """The daemon may be older than this client, after an upgrade of the package that it has refused."""
    try:
        state = client.call("nvmf_get_drain")
    except RpcError as error:
        if error.code != METHOD_NOT_FOUND:
            raise
        return []
    hosts = [
        Node(
            f"{row['hostnqn'] or '(no NQN)'} has no ANA, and cannot move: controller {row['cntlid']} of {row['nqn']}"
        )
        for row in state["hosts_without_ana"]
    ]
    return [Node("DRAINED: every ANA path is inaccessible until nvmf_undrain", hosts)] * state["drained"]


def run(client: Client, words: list[str], parser: argparse.ArgumentParser) -> None:
    parser.add_argument("section", nargs="?", choices=SECTIONS, help="only this part")
    only = parser.parse_args(words).section
    if isinstance(client, DryRunClient):
        raise Failure("ls only reads, and needs the answers; leave out --dry-run")
    readers = dict(zip(SECTIONS, (transports, disks, subsystems, waiting), strict=True))
    try:
        nodes = [group(name, reader(client)) for name, reader in readers.items() if only in (None, name)]
        warnings = drain(client) if only in (None, "subsystems") else []
    except RpcError as error:
        if error.code != WRONG_STATE:
            raise
        raise Failure("the target has no configuration yet: it waits for framework_start_init") from None
    if not only and not nodes[-1].children:  # as a rule nothing waits
        nodes.pop()
    for node in warnings + nodes:
        print(*branches(node), sep="\n")
