"""The state of an array, as ls and top show it."""

from typing import Any

Json = dict[str, Any]

AT_WORK = ("current", "present")


def condition(array: Json) -> str:
    return "degraded" if array["state"] == "online" and array.get("degraded") else str(array["state"])


def activity(array: Json) -> str | None:
    process = array.get("process")
    if not process:
        return None
    target = f" of {process['target']}" if process["target"] else ""
    return f"{process['type']}{target} {process['progress']['percent']}%"


def warnings(array: Json) -> list[str]:
    scrub = array.get("scrub", {})
    differing = scrub.get("differing_blocks", 0) - scrub.get("repaired_blocks", 0)
    found = [array["message"]] if "message" in array else []
    found += [
        f"{member['name'] or f'slot {slot}'} is {member['state']}"
        for slot, member in enumerate(array["base_bdevs_list"])
        if member["state"] not in (*AT_WORK, "rebuilding")
    ]
    found += [f"blocks differ ({differing})"] if differing > 0 else []
    return found + ([f"unreadable blocks ({count})"] if (count := array.get("unreadable_blocks")) else [])


def figures(array: Json) -> Json:
    """For a row of bdev_raid_get_bdevs."""
    working = sum(member["state"] in AT_WORK for member in array["base_bdevs_list"])
    return {
        "condition": condition(array),
        "members": f"{working}/{array['num_base_bdevs']}",
        "activity": activity(array),
        "warnings": warnings(array),
    }
