"""The state file's format: a change is appended, a crash loses no committed one, and version 1 still opens."""

import json
import re
import shutil

from harness.restarts import marked_file
from harness.util import DATA


def written(target):
    return int(re.search(r"wchar: (\d+)", target.proc("io").read_text())[1])


def canonical(call):
    return json.dumps(call, sort_keys=True)


def names(target):
    return [bdev["name"] for bdev in target.rpc("bdev_get_bdevs")]


def test_a_change_writes_no_more_to_a_large_file_than_to_a_small_one(restart):
    def cost():
        before = written(target)
        target.rpc("bdev_null_delete", name=target.null(name="probe"))
        return written(target) - before

    target = restart()
    for number in range(20):
        target.null(name=f"d{number}")
    small = cost()
    for number in range(20, 300):
        target.null(name=f"d{number}")
    assert cost() == small and len(names(restart())) == 300


def test_the_file_stays_json_and_does_not_grow_for_ever(restart):
    target = restart()
    for number in range(20):
        target.null(name=f"kept{number}")
    for _ in range(200):
        target.rpc("bdev_null_delete", name=target.null())
        assert len(json.loads(restart.path.read_text())["calls"]) <= 30
    assert len(names(restart())) == 20


def test_an_append_that_a_crash_cut_short_is_ignored(restart):
    target = restart()
    target.null(name="committed")
    committed = restart.path.read_bytes()
    target.null(name="lost")
    target.kill()
    later = restart.path.read_bytes()
    first_line = committed.index(b"\n")
    for end in (len(committed), len(committed) + 20, len(later) - 4, len(later)):
        restart.path.write_bytes(committed[:first_line] + later[first_line:end])
        assert names(restart()) == ["committed"]
        restart.target.kill()


def test_a_clean_stop_leaves_one_entry_for_each_object(restart):
    target = restart()
    for number in range(20):
        target.null(name=f"kept{number}")
    target.rpc("bdev_null_resize", name="kept0", new_size=8)
    target.stop()
    calls = json.loads(restart.path.read_text())["calls"]
    assert [call["params"]["name"] for call in calls] == [f"kept{number}" for number in range(20)]


def test_version_1_opens_whole_and_then_knows_its_files(restart, tmp_path):
    """The sample is as the last release wrote it, with calls that were waiting then at its end."""
    old = json.loads((DATA / "state-version-1-full.json").read_text().replace("/srv/nvlane", str(tmp_path)))
    del old["crc32c"]  # the paths are others now
    restart.path.write_text(json.dumps(old))
    for name in ("a", "b"):
        marked_file(tmp_path / f"{name}.img", name.encode())
    target = restart()
    saved = target.configuration()
    calls = [call for section in saved["subsystems"] for call in section["config"]]
    for call in old["calls"]:
        if call["method"] == "nvmf_create_transport":  # it has that release's defaults
            call["params"] |= {"kas": 1, "min_kato": 0}
    assert sorted(map(canonical, calls)) == sorted(map(canonical, old["calls"]))
    assert sorted(names(target)) == ["a", "b", "ram", "slow"]
    assert json.loads(restart.path.read_text())["version"] == 2
    shutil.copy(tmp_path / "a.img", tmp_path / "copy.img")
    (tmp_path / "copy.img").rename(tmp_path / "a.img")
    assert restart().configuration() == saved and restart.target.waiting()["bdev a"] == "replaced"
