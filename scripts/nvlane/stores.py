"""The figures of a store of volumes, as ls and top show them."""

from typing import Any

Json = dict[str, Any]


def figures(store: Json) -> Json:
    """For a row of bdev_lvol_get_lvstores. `committed` is above 1 if the volumes could outgrow the store."""
    total, free = store["total_data_clusters"], store["free_clusters"]
    troubles = {
        "failing": store["is_failing"],
        "full": store["is_low"] and not free,
        "nearly full": store["is_low"] and free,
    }
    return {
        "size": total * store["cluster_size"],
        "free": free * store["cluster_size"],
        "committed": (total - free + store["promised_clusters"]) / max(total, 1),
        "warnings": [name for name, holds in troubles.items() if holds],
    }
