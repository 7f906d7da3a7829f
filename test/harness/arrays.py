"""Arrays of the daemon under test."""

from .util import MIB, wait_until

DATA_OFFSET = MIB  # on a member with a superblock


def member_files(folder, *names, size=4 * MIB):
    """Sparse files, NAME.img, by their names."""
    files = {name: folder / f"{name}.img" for name in names}
    for path in files.values():
        with path.open("wb") as file:
            file.truncate(size)
    return files


def open_files(target, files, **params):
    """Makes a disk of each file, and gives their names."""
    return [target.aio(path, name=name, **params) for name, path in files.items()]


class Array:
    """An array by its name. It is created if `members` are given. After a restart, set `target`."""

    def __init__(self, target, members=None, level="raid1", name="array", **params):
        self.target, self.name = target, name
        if members:
            strip = {} if level == "raid1" else {"strip_size_kb": 64}
            self.rpc("create", name=name, raid_level=level, base_bdevs=list(members), **strip | params)

    def rpc(self, verb, /, **params):
        return self.target.rpc(f"bdev_raid_{verb}", **params)

    def error(self, verb, /, **params):
        return self.target.rpc_error(f"bdev_raid_{verb}", **params)

    def describe(self):
        (row,) = (row for row in self.rpc("get_bdevs", category="all") if row["name"] == self.name)
        return row

    def states(self):
        """Of the members, by their names. An empty slot has the name None."""
        return {member["name"]: member["state"] for member in self.describe()["base_bdevs_list"]}

    def wait_for(self, probe, what):
        """Gives the first description for which probe() is true."""
        return wait_until(lambda: probe(row := self.describe()) and row, f"array {self.name} {what}")

    def wait_online(self):
        return self.wait_for(lambda row: row["state"] == "online", "is online")

    def wait_whole(self):
        """Until every member has all the data, and no background work runs."""
        return self.wait_for(lambda row: row.get("degraded") is False and "process" not in row, "is whole")

    def wait_clean(self):
        """Until the bitmap has no bit set, which takes up to 10 s after a write."""
        return self.wait_for(lambda row: row.get("dirty_regions") == 0, "is clean")

    def wait_member(self, member, state):
        wait_until(lambda: self.states().get(member) == state, f"member {member} is {state}")

    def wait_message(self, words):
        return self.wait_for(lambda row: words in row.get("message", ""), f"says '{words}'")

    def add(self, disk, **params):
        self.rpc("add_base_bdev", raid_bdev=self.name, base_bdev=disk, **params)

    def remove(self, disk):
        self.rpc("remove_base_bdev", name=disk)

    def delete(self, **params):
        self.rpc("delete", name=self.name, **params)

    def scrub(self, **params):
        """Runs a scrub to its end, and gives its report."""
        self.rpc("start_scrub", name=self.name, **params)
        return self.wait_for(lambda row: row["scrub"]["state"] != "running", "is scrubbed")["scrub"]
