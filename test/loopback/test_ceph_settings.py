"""What Ceph's methods do before they need a cluster. test/ceph has the rest."""

import pytest
from harness.target import nvlane_client
from harness.util import require_ceph_build

IMAGE = {"pool_name": "rbd", "rbd_name": "disk", "block_size": 512}
SECRET = "AQD8wf1bAAAAABAAQ5j0tW8aUyl0g9dJ2J8uMw=="


@pytest.fixture(autouse=True)
def _built_with_ceph():
    require_ceph_build()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"rbd_cache": "true"}, "rbd_cache must be false, since a cache hides"),
        ({" rbd  cache ": "1"}, "rbd_cache must be false"),
        ({"rbd-cache": "yes"}, "rbd_cache must be false"),
        ({"rbd_persistent_cache_mode": "ssd"}, "must be disabled"),
        ({"rbd_blocklist_on_break_lock": "false"}, "must be true"),
        ({"rbd_disable_zero_copy_writes": "0"}, "must be true"),
        ({"rados osd op timeout": "30"}, "can still land"),
        ({"key": SECRET * 9}, "the key is too long"),
        ({"key": SECRET + "\n"}, "'key' of config"),
        ({"key": [SECRET]}, "must be a string"),
        ({f"key={SECRET}": ""}, "holds ="),
        ({"key": SECRET, "mon_host": "x" * 5000}, "longer than 4095 bytes"),
        (f"key={SECRET}", "must be an object"),
    ],
)
def test_unsafe_and_malformed_options_are_refused_and_not_quoted(target, config, words):
    for error in (
        target.rpc_error("bdev_rbd_create", config=config, **IMAGE),
        target.rpc_error("bdev_rbd_create", config=config, cluster_name="c", **IMAGE),
        target.rpc_error("bdev_rbd_register_cluster", name="c", config_param=config),
    ):
        assert words in error.message and SECRET not in error.message and error.code == -32602


def test_a_users_name_has_no_prefix(target):
    assert "'client.'" in target.rpc_error("bdev_rbd_create", user_id="client.admin", **IMAGE).message


def test_an_option_on_the_command_line_needs_its_value(target):
    done = target.cli(nvlane_client(), "bdev_rbd_create rbd disk 512 --config rbd_cache", status=2)
    assert "--config takes KEY=VALUE" in done.stderr


def test_librbd_costs_nothing_until_it_is_used(target):
    assert "librbd" not in target.proc("maps").read_text()
