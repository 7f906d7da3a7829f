"""A model of the configuration: which objects there are, which of them wait, and what a change does to them.

An object's key is its type and the parts of its name. Its parameters are flat, with the method that makes it.
Where a change is wrong in several ways, the model gives every reason, and the daemon may give any of them.
"""

import copy
from dataclasses import dataclass, field

TYPES = ("key", "bdev", "limits", "transport", "subsystem", "host", "namespace", "namespace_host")
TYPES += ("referral", "listener")
PARENTS = {"limits": ("bdev", 1), "namespace_host": ("namespace", 2)}
PARENTS |= dict.fromkeys(("host", "namespace", "listener"), ("subsystem", 1))
# The parameters that an apply changes in place, by method.
MUTABLE = {
    "bdev_null_create": {"num_blocks"},
    "bdev_set_qos_limit": {"rw_ios_per_sec"},
    "nvmf_create_subsystem": {"allow_any_host"},
    "nvmf_subsystem_add_host": {"dhchap_key"},
    "nvmf_subsystem_add_ns": {"anagrpid"},
    "nvmf_subsystem_add_listener": {"ana_state", "exceptions"},
}
# While one of these waits, a stand-in lets its users be made.
HAS_STAND_IN = ("key", "namespace")


class Refused(Exception):
    def __init__(self, *reasons):
        super().__init__(*reasons)
        self.reasons = set(reasons)


@dataclass
class Machine:
    """What the daemon finds outside itself."""

    files: dict  # the contents under each path, which also tell the files apart
    taken_port: str


@dataclass
class Thing:
    params: dict
    is_live: bool = False
    came_late: bool = False  # then one identical call succeeds
    data: bytes = b""  # of the file that it was, or what a host has written to a RAM disk


def lower_disk(params):
    return params.get("base_name") or params.get("base_bdev_name") or params.get("bdev_name")


def parent_of(key):
    kind, parts = PARENTS.get(key[0], (None, 0))
    return kind and (kind, *key[1 : 1 + parts])


def used_by(key, params):
    """What an object needs besides its parent."""
    used = [("bdev", lower_disk(params)), ("key", params.get("dhchap_key"))]
    used.append(("transport", key[0] == "listener" and "TCP"))
    return [other for other in used if other[1]]


def needs_of(key, params):
    return used_by(key, params) + ([parent_of(key)] if parent_of(key) else [])


@dataclass
class Model:
    machine: Machine | None  # None in a draft, where everything can be made
    things: dict = field(default_factory=dict)

    def copy(self):
        return Model(self.machine, copy.deepcopy(self.things))

    def draft(self):
        return Model(None, {key: Thing(dict(thing.params), True) for key, thing in self.things.items()})

    def keys(self, kind):
        return [key for key in self.things if key[0] == kind]

    def get(self, key):
        if key not in self.things:
            raise Refused("not_found")
        return self.things[key].params

    def stack(self, key):
        """An object, and the disks below it."""
        lower = lower_disk(self.things[key].params)
        return [key, *(self.stack(("bdev", lower)) if lower else [])]

    def in_order(self):
        return sorted(self.things, key=lambda key: (TYPES.index(key[0]), len(self.stack(key))))

    def dependents(self, key):
        return [other for other, thing in self.things.items() if key in needs_of(other, thing.params)]

    def all_above(self, key):
        return {key}.union(*(self.all_above(other) for other in self.dependents(key)))

    def is_present(self, key):
        return key in self.things and (self.things[key].is_live or key[0] in HAS_STAND_IN)

    def obstacle(self, key, thing):
        """Why an object cannot be made now, or None."""
        if not all(self.is_present(need) for need in needs_of(key, thing.params)):
            return "needs_object"
        path = thing.params.get("filename") or thing.params.get("path")
        if self.machine and key[0] == "listener" and key[-1] == self.machine.taken_port:
            return "in_use"
        if not self.machine or not path:
            return None
        found = self.machine.files.get(path)
        if not found:
            return "not_found"
        if key[0] == "key":
            return None
        if thing.data and thing.data != found:
            return "replaced"
        return (
            "in_use" if any(other.is_live and other.data == found for other in self.things.values()) else None
        )

    def attempt(self, key, thing):
        obstacle = self.obstacle(key, thing)
        thing.is_live = not obstacle
        if thing.is_live and self.machine and "filename" in thing.params:
            thing.data = self.machine.files[thing.params["filename"]]
        return obstacle

    def waiting(self):
        return {key: self.obstacle(key, thing) for key, thing in self.things.items() if not thing.is_live}

    def heal(self):
        for key in self.in_order():
            thing = self.things[key]
            if not thing.is_live:
                thing.came_late = not self.attempt(key, thing)

    def reopen(self, keys):
        """As after a restart, or after an apply has removed these objects and made them again."""
        for key in keys:
            thing = self.things[key]
            thing.is_live = thing.came_late = False
            thing.data = thing.data if "filename" in thing.params else b""
        for key in self.in_order():
            if key in keys:
                self.attempt(key, self.things[key])

    def mistakes(self, key, params, may_wait):
        exists = self.things.__contains__ if may_wait else self.is_present
        for need in needs_of(key, params):
            if not exists(need):
                yield "invalid_parameter" if need[0] == "transport" else "not_found"
                yield "not_found"
        for other, thing in self.things.items():
            if other != key and lower_disk(params) and lower_disk(thing.params) == lower_disk(params):
                yield "in_use"
            has_same_file = "filename" in params and thing.params.get("filename") == params["filename"]
            if other != key and has_same_file and may_wait:
                yield "in_use"
        parent = self.things.get(parent_of(key))
        if parent and key[0] == "namespace_host" and not parent.params["no_auto_visible"]:
            yield "invalid_parameter"
        if (
            parent
            and params.get("ana_state", "optimized") != "optimized"
            and not parent.params["ana_reporting"]
        ):
            yield "invalid_parameter"

    def add(self, key, params, old=None, may_wait=False):
        """`old` is an object that an apply has just removed."""
        namesake, thing = self.things.get(key), Thing(params)
        reasons = list(self.mistakes(key, params, may_wait or not self.machine))
        if namesake and namesake.params == params and (namesake.came_late or key[0] == "namespace_host"):
            namesake.came_late = False
            return
        if namesake and (namesake.is_live or (self.is_present(key) and namesake.params != params)):
            raise Refused("already_exists", *reasons)
        if reasons:
            raise Refused(*reasons)
        old = old or namesake
        if old and "filename" in params and old.params.get("filename") == params["filename"]:
            thing.data = old.data
        obstacle = self.attempt(key, thing)
        if obstacle and obstacle != "needs_object":
            raise Refused(obstacle)
        self.things[key] = thing

    def update(self, key, **changes):
        params = self.get(key) | changes
        if any(need not in self.things for need in needs_of(key, params)):
            raise Refused("not_found")
        self.things[key].params, self.things[key].came_late = params, False

    def remove(self, key):
        self.get(key)
        if any(parent_of(other) != key for other in self.dependents(key)):
            raise Refused("in_use")
        self.drop(key)

    def drop(self, key):
        for other in self.all_above(key):
            del self.things[other]

    def accept_replacement(self, key):
        thing = Thing(self.get(key), came_late=True)
        if self.things[key].is_live:
            raise Refused("invalid_parameter")
        if obstacle := self.attempt(key, thing):
            raise Refused(obstacle)
        self.things[key] = thing

    def holds_data(self, key):
        return self.things[key].params["method"] == "bdev_malloc_create" and self.things[key].data

    def differences(self, key, draft):
        has, wanted = self.things[key].params, draft.things[key].params
        return {name for name in has.keys() | wanted.keys() if has.get(name) != wanted.get(name)}

    def removals(self, draft, prune):
        """The objects that an apply removes, whether for good or to make them anew."""
        going = {key for key in self.things if prune and key not in draft.things and not self.holds_data(key)}
        for key in self.things.keys() & draft.things.keys():
            if self.differences(key, draft) <= MUTABLE.get(self.things[key].params["method"], set()):
                continue
            users = self.all_above(key) - {key}
            if key[0] == "key" and any(not prune or user in draft.things for user in users):
                raise Refused("in_use")
            if self.holds_data(key) or (not prune and users - draft.things.keys()):
                raise Refused("in_use")
            going |= users | {key}
        return going

    def apply(self, draft, prune):
        """Returns the keys of what has changed. After a refusal the model is of no use."""
        gone = {key: self.things.pop(key) for key in self.removals(draft, prune)}
        changed, reasons = set(gone), []
        for key in draft.in_order():
            params = draft.things[key].params
            if key in self.things and self.things[key].params == params:
                continue
            changed.add(key)
            try:
                if key in self.things:
                    self.update(key, **params)
                else:
                    self.add(key, params, gone.get(key), may_wait=True)
            except Refused as refusal:
                reasons += refusal.reasons
                self.things[key] = Thing(params)
        if reasons:
            raise Refused(*reasons)
        return changed
