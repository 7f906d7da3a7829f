"""One gateway: its I/O, its methods and its errors."""

import hashlib
import json
import uuid

import pytest
from gateways import KINDS, exported, members, serve
from harness import nvme
from harness.nvme import Status, compare_and_write
from harness.sharing import DIFFERENT, DONE, register
from harness.target import Target, nvlane_client, spdk_client
from harness.util import KIB, MIB, wait_until

OBJECT = 4 * MIB // 512  # in blocks
ZERO, NEW = bytes(512), b"n" * 512


@pytest.fixture
def target(start_target):
    return start_target()


@pytest.mark.parametrize("kind", KINDS)
def test_random_io_leaves_what_rbd_export_shows(ceph, target, kind, rng, tmp_path):
    image = ceph.image(12, *KINDS[kind])
    io, model = serve(ceph, target, image).io, bytearray(12 * MIB)
    for _ in range(150):
        blocks = rng.choice([1, 3, 8, 64, 256])
        lba = rng.choice([OBJECT, 2 * OBJECT]) + rng.randrange(-300, 50)
        span = slice(512 * lba, 512 * (lba + blocks))
        action = rng.random()
        if action < 0.5:
            model[span] = rng.randbytes(512 * blocks)
            io.run(nvme.write(lba, bytes(model[span]), fua=action < 0.1))
        elif action < 0.65:
            model[span] = ZERO * blocks
            io.run(nvme.write_zeroes(lba, blocks, deallocate=action < 0.6))
        else:
            assert io.read(lba, blocks) == model[span]
    io.run(nvme.flush())
    assert exported(ceph, image, tmp_path) == model


def test_a_long_discard_frees_its_objects_and_no_others(ceph, target):
    image = ceph.image(600)
    io = serve(ceph, target, image).io
    places = [0, OBJECT, 32 * OBJECT - 1, 32 * OBJECT, 100 * OBJECT, 149 * OBJECT]
    for lba in places:
        io.write(lba, NEW)
    io.run(nvme.dataset_management([(OBJECT, 148 * OBJECT)]))
    assert [io.read(lba, 1) for lba in places] == [NEW, *[ZERO] * 4, NEW]
    prefix = json.loads(ceph.rbd("info", "--format=json", f"{ceph.pool}/{image}"))["block_name_prefix"]
    assert ceph.rados("-p", ceph.pool, "ls").count(prefix + ".") == 2


def test_new_blocks_can_be_written_as_soon_as_a_resize_returns(ceph, target):
    gateway = serve(ceph, target, ceph.image(8, *KINDS["plain"]))
    for mib in range(9, 109):
        target.rpc("bdev_rbd_resize", name=gateway.disk, new_size=mib)
        gateway.io.write(mib * MIB // 512 - 1, NEW)


def test_a_clone_shows_its_parent_until_it_is_written(ceph, target):
    parent = ceph.image(8)
    serve(ceph, target, parent).io.write(0, NEW * 4)
    ceph.rbd("snap", "create", f"{ceph.pool}/{parent}@base")
    ceph.rbd("snap", "protect", f"{ceph.pool}/{parent}@base")
    ceph.rbd("clone", f"{ceph.pool}/{parent}@base", f"{ceph.pool}/{parent}-clone")
    io = serve(ceph, target, f"{parent}-clone").io
    assert io.statuses(compare_and_write(1, NEW * 2, b"c" * 1024)) == DONE
    io.run(nvme.write_zeroes(2, 1))
    assert io.read(0, 4) == NEW + b"c" * 512 + ZERO + NEW


LAYOUTS = {"usual": (), "striped": ("--object-size=64K", "--stripe-unit=16K", "--stripe-count=3")}


@pytest.mark.parametrize("layout", [*LAYOUTS, "data pool"])
def test_pairs_of_4_kib_keep_snapshots_and_the_object_map_right(ceph, target, layout, rng, tmp_path):
    if layout == "data pool":
        ceph.ceph("osd", "pool", "create", "data", "1")
    image = ceph.image(9, *LAYOUTS.get(layout, ["--data-pool=data"]))
    ceph.register(target, user_id="admin", key_file=str(ceph.folder / "client.admin.keyring"))
    io, name = serve(ceph, target, image, block_size=4 * KIB).io, f"{ceph.pool}/{image}"
    model, places, snapshots = bytearray(9 * MIB), rng.sample(range(9 * 256), 20), {}
    for snapshot in "ab":
        for lba in places:
            span, new = slice(4 * KIB * lba, 4 * KIB * (lba + 1)), rng.randbytes(4 * KIB)
            old = bytes(model[span])
            for wrong in old[:-1] + bytes([old[-1] ^ 1]), bytes([old[0] ^ 1]) + old[1:]:
                assert io.statuses(compare_and_write(lba, wrong, new, block_size=4 * KIB)) == DIFFERENT
            assert io.statuses(compare_and_write(lba, old, new, block_size=4 * KIB)) == DONE
            model[span] = new
        ceph.rbd("snap", "create", f"{name}@{snapshot}")
        snapshots[snapshot] = bytes(model)
    assert {snapshot: exported(ceph, f"{image}@{snapshot}", tmp_path) for snapshot in "ab"} == snapshots
    ceph.rbd("object-map", "check", name)
    assert json.loads(ceph.rbd("info", "--format=json", name))["flags"] == []
    assert json.loads(ceph.rbd("diff", "--format=json", "--whole-object", "--from-snap=a", f"{name}@b"))


def test_no_pair_bypasses_a_journal(ceph, target, tmp_path):
    image = ceph.image(8, "--image-feature", "exclusive-lock,journaling")
    io = serve(ceph, target, image, block_size=4 * KIB).io
    assert io.statuses(compare_and_write(1, ZERO * 8, NEW * 8, block_size=4 * KIB)) == DONE
    image_id = json.loads(ceph.rbd("info", "--format=json", f"{ceph.pool}/{image}"))["id"]
    objects = ceph.rados("-p", ceph.pool, "ls").split()
    for name in (name for name in objects if name.startswith("journal_data.") and image_id in name):
        ceph.rados("-p", ceph.pool, "get", name, str(tmp_path / name))
    assert any(NEW * 8 in path.read_bytes() for path in tmp_path.glob("journal_data.*"))
    assert io.read(1, 1, block_size=4 * KIB) == NEW * 8


@pytest.mark.parametrize("stacked", [False, True])
def test_ceph_compares_and_writes(ceph, target, stacked):
    ceph.register(target)
    disk = ceph.disk(target, ceph.image(8))
    controller = target.export(target.faulty(target.delay(disk)) if stacked else disk).connect()
    io = controller.io_queue()
    assert controller.identify().fuses == 1
    assert io.statuses(compare_and_write(5, ZERO * 15 + ZERO[:-1] + b"x", NEW * 16)) == DIFFERENT
    assert io.statuses(compare_and_write(5, ZERO * 16, NEW * 16)) == DONE
    across = io.statuses(compare_and_write(OBJECT - 1, ZERO * 2, NEW * 2))
    assert across == [Status.ATOMIC_UNIT_EXCEEDED, Status.FAILED_FUSED]
    assert io.read(4, 18) == ZERO + NEW * 16 + ZERO and io.read(OBJECT - 1, 2) == ZERO * 2
    (stats,) = target.rpc("bdev_get_iostat", name=disk)["bdevs"]
    assert (stats["num_read_ops"], stats["io_error"]) == (2, {"failed": 1})  # a difference is no error


def test_a_pair_may_fill_only_half_a_stripe_unit(ceph, target):
    image = ceph.image(1, "--object-size=4K")
    narrow, wide = serve(ceph, target, image), serve(ceph, target, image, block_size=4 * KIB)
    assert (narrow.controller.identify().fuses, wide.controller.identify().fuses) == (1, 0)
    assert narrow.io.statuses(compare_and_write(4, ZERO * 3 + ZERO[1:] + b"x", NEW * 4)) == DIFFERENT
    assert narrow.io.statuses(compare_and_write(0, ZERO * 5, NEW * 5))[0] == Status.ATOMIC_UNIT_EXCEEDED


def test_a_reader_leaves_the_lock_of_a_journal_alone(ceph, target):
    image = ceph.image(8, "--image-feature", "exclusive-lock,journaling")
    assert serve(ceph, target, image, read_only=True).io.read(0, 1) == ZERO
    assert json.loads(ceph.rbd("lock", "ls", "--format=json", f"{ceph.pool}/{image}")) == []


def test_hosts_learn_what_is_atomic_and_what_a_discard_frees(ceph, target):
    namespace = serve(ceph, target, ceph.image(8)).controller.namespace()
    assert [(field + 1) << namespace.lbads for field in (namespace.nawupf, namespace.npdg)] == [4096, 65536]


def test_it_has_no_reservations(ceph, target, tmp_path):
    gateway = serve(ceph, target, ceph.image(8))
    assert gateway.controller.namespace().rescap == 0
    assert gateway.io.status(register(7)) == Status.INVALID_OPCODE
    namespace = {"bdev_name": ceph.disk(target, ceph.image(8)), "ptpl_file": str(tmp_path / "ptpl")}
    error = target.rpc_error("nvmf_subsystem_add_ns", nqn=gateway.subsystem.nqn, namespace=namespace)
    assert "no reservations" in error.message


def test_identifiers_follow_the_image_and_not_its_name(ceph, target):
    def uuid_of(image, **params):
        return target.rpc("bdev_get_bdevs", name=ceph.disk(target, image, **params))[0]["uuid"]

    ceph.register(target)
    image, given = ceph.image(8), str(uuid.uuid4())
    first = uuid_of(image)
    ceph.rbd("rename", f"{ceph.pool}/{image}", f"{ceph.pool}/{image}-renamed")
    ceph.rbd("create", "--size=8", f"{ceph.pool}/{image}")
    assert uuid_of(f"{image}-renamed") == first != uuid_of(image)
    assert uuid_of(f"{image}-renamed", block_size=4 * KIB) != first  # or Linux would join the two
    assert uuid_of(image, uuid=given) == given

    # Hosts store it, so it is fixed for good.
    pool = json.loads(ceph.ceph("osd", "lspools", "--format=json"))[0]
    image_id = json.loads(ceph.rbd("info", "--format=json", f"{ceph.pool}/{image}-renamed"))["id"]
    digest = bytearray(
        hashlib.sha256(f"nvlane rbd {ceph.fsid} {pool['poolnum']} {image_id} 512".encode()).digest()[:16]
    )
    digest[6], digest[8] = digest[6] & 0x0F | 0x80, digest[8] & 0x3F | 0x80
    assert first == str(uuid.UUID(bytes=bytes(digest)))


def test_a_user_that_may_only_read_gets_a_read_only_disk(ceph, target):
    image = ceph.image(8)
    serve(ceph, target, image).io.write(0, NEW)
    keyring = ceph.add_user("reader", "profile rbd", "profile rbd-read-only")
    params = {"pool_name": ceph.pool, "rbd_name": image, "block_size": 512, "user_id": "reader"}
    params["config"] = {"mon_host": ceph.mon_host, "keyring": str(keyring)}
    assert "osd 'profile rbd pool=" in target.rpc_error("bdev_rbd_create", **params).message
    disk = target.rpc("bdev_rbd_create", read_only=True, **params)
    io = target.export(disk).connect().io_queue()
    assert io.read(0, 1) == NEW and io.status(nvme.write(0, ZERO)) == Status.WRITE_PROTECTED
    assert "read-only" in target.rpc_error("bdev_rbd_resize", name=disk, new_size=16).message

    # Ceph does not tell this user of changes.
    ceph.rbd("resize", "--size=12", f"{ceph.pool}/{image}")
    wait_until(lambda: io.status(nvme.read(3 * OBJECT - 1, 1)) == Status.SUCCESS, "the disk has grown")
    assert io.read(0, 1) == NEW and "fenced" not in target.log()


@pytest.mark.parametrize("client", [nvlane_client, spdk_client])
def test_the_command_lines_of_both_clients(ceph, target, client):
    def call(line):
        return target.cli(client(), line).stdout.strip().strip('"')

    image = ceph.image(8)
    files = f"--user {ceph.user} --config-file {ceph.conf} --key-file {ceph.keyring}"
    assert (
        call(f"bdev_rbd_register_cluster c {files} --config-param ms_async_op_threads=1 --core-mask 0x1")
        == "c"
    )
    assert call(f"bdev_rbd_create {ceph.pool} {image} 512 -c c") == "Ceph0"
    options = f"--user {ceph.user} --config mon_host={ceph.mon_host} --config key={ceph.key}"
    assert call(f"bdev_rbd_create {ceph.pool} {image} 4096 -b own -r {options}") == "own"
    call("bdev_rbd_resize Ceph0 16")
    cluster = {"cluster_name": "c", "user_id": ceph.user, "config_param": {"ms_async_op_threads": "1"}}
    cluster |= {"config_file": str(ceph.conf), "key_file": str(ceph.keyring), "core_mask": "0x1"}
    assert json.loads(call("bdev_rbd_get_clusters_info")) == [cluster]
    assert json.loads(call("bdev_rbd_get_clusters_info -b c")) == cluster
    (row,) = target.rpc("bdev_get_bdevs", name="Ceph0")
    assert (row["product_name"], row["num_blocks"]) == ("Ceph Rbd Disk", 16 * MIB // 512)
    assert row["driver_specific"] == {"rbd": {"pool_name": ceph.pool, "rbd_name": image, **cluster}}
    assert f"{ceph.pool}/{image}" in target.cli(nvlane_client(), "ls").stdout
    assert "used by bdev 'Ceph0'" in target.rpc_error("bdev_rbd_unregister_cluster", name="c").message
    for line in "bdev_rbd_delete Ceph0", "bdev_rbd_delete own", "bdev_rbd_unregister_cluster c":
        call(line)
    assert target.rpc("bdev_rbd_get_clusters_info") == [] == members(ceph, image)
    wait_until(
        lambda: not any(name.startswith("msgr") for name in target.threads()), "Ceph's threads are gone"
    )


def test_a_saved_configuration_brings_it_back(ceph, target, start_target, tmp_path):
    gateway = serve(ceph, target, ceph.image(8))
    gateway.io.write(3, NEW)
    identifiers, saved = gateway.controller.identifiers(), target.configuration()
    target.stop()
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    again = start_target("-c", tmp_path / "saved.json")
    gateway.subsystem.target = again
    controller = gateway.subsystem.connect()
    assert (controller.identifiers(), controller.io_queue().read(3, 1)) == (identifiers, NEW)
    assert again.configuration() == saved


def test_a_key_is_never_shown_and_yet_a_state_file_brings_the_disk_back(ceph, start_target, tmp_path):
    state = tmp_path / "state.json"
    target = start_target("--state-file", state)
    params = {"pool_name": ceph.pool, "block_size": 512, "user_id": ceph.user}
    params["config"] = {"mon host": ceph.mon_host, "key": ceph.key}
    error = target.rpc_error("bdev_rbd_create", rbd_name="absent", **params)
    assert list(tmp_path.glob("*key*")) == []
    disk = target.rpc("bdev_rbd_create", rbd_name=ceph.image(8), **params)
    target.rpc("bdev_rbd_register_cluster", name="c", user_id=ceph.user, config_param=params["config"])
    shown = [
        error.message,
        target.configuration(),
        target.rpc("bdev_get_bdevs"),
        target.log(),
        state.read_text(),
    ]
    assert ceph.key not in str([*shown, target.rpc("bdev_rbd_get_clusters_info")]).replace("\\", "")
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("*key*")] == [0o600]
    target.stop()
    assert [row["name"] for row in start_target("--state-file", state).rpc("bdev_get_bdevs")] == [disk]


def test_mistakes_are_named_and_leave_nothing(ceph, target, tmp_path):
    image, other = ceph.image(8), ceph.add_user("other", "profile rbd", "profile rbd pool=none")
    wrong_key = other.read_text().split("key = ")[1].split()[0]
    (tmp_path / "bad.conf").write_text("[global\n")
    reach = {"mon_host": ceph.mon_host}
    for change, words in [
        ({"config": reach | {"key": wrong_key}}, f"refuses the key of client.{ceph.user}"),
        ({"config": reach | {"key": "nonsense"}}, "the form of the key"),
        ({"config": reach}, f"no key for client.{ceph.user}"),
        ({"config": {"key": ceph.key, "mon_dns_srv_name": ""}}, "set mon_host"),
        ({"user_id": "nobody"}, "refuses the key of client.nobody"),
        ({"user_id": "other", "config": reach | {"key": wrong_key}}, "client.other may not open"),
        ({"config": {"mon_hots": "x"}}, "no option 'mon_hots'"),
        ({"config": {"ms_async_op_threads": "many"}}, "'ms_async_op_threads' cannot have that value"),
        ({"rbd_name": "absent"}, f"no image '{ceph.pool}/absent'"),
        ({"pool_name": "absent"}, "no such pool"),
        ({"cluster_name": "absent"}, "no Ceph cluster 'absent'"),
        ({"rbd_name": ceph.image(8, "--object-size=4K"), "block_size": 8192}, "stripe unit"),
    ]:
        params = {"pool_name": ceph.pool, "rbd_name": image, "block_size": 512, "user_id": ceph.user}
        params["config"] = reach | {"key": ceph.key}
        assert words in target.rpc_error("bdev_rbd_create", **params | change).message
    for params, words in [
        ({"config_file": "/nowhere"}, "config_file '/nowhere'"),
        ({"config_file": str(tmp_path / "bad.conf")}, "bad.conf"),
        ({"key_file": "/nowhere"}, "key_file '/nowhere'"),
        ({"core_mask": "[1000]"}, "core_mask"),
        ({"config_param": reach | {"key": wrong_key}, "user_id": ceph.user}, "refuses the key"),
    ]:
        assert words in target.rpc_error("bdev_rbd_register_cluster", name="c", **params).message
    assert target.rpc("bdev_get_bdevs") == [] == target.rpc("bdev_rbd_get_clusters_info")
    # Ceph has printed nothing, but for one line that does not go through its log.
    assert all(line.startswith("[") or "DNS SRV" in line for line in target.log().splitlines())
    disk = serve(ceph, target, image).disk
    assert "smaller" in target.rpc_error("bdev_rbd_resize", name=disk, new_size=4).message


@pytest.mark.parametrize("level", ["image", "pool"])
def test_a_cache_that_the_image_asks_for_is_refused(ceph, target, level):
    ceph.register(target)
    image = ceph.image(8)
    place = ceph.pool + f"/{image}" * (level == "image")
    ceph.rbd("config", level, "set", place, "rbd_cache", "true")
    try:
        params = {"cluster_name": "ceph", "pool_name": ceph.pool, "rbd_name": image, "block_size": 512}
        message = target.rpc_error("bdev_rbd_create", **params).message
    finally:
        ceph.rbd("config", level, "remove", place, "rbd_cache")
    assert "other gateways' writes" in message and f"'rbd config {level} remove {place} rbd_cache'" in message
    assert ceph.disk(target, image)


def test_an_image_of_format_1_and_a_mirrors_copy_are_refused(ceph, target, monkeypatch):
    def refusal(image):
        params = {"cluster_name": "ceph", "pool_name": ceph.pool, "rbd_name": image, "block_size": 512}
        return target.rpc_error("bdev_rbd_create", **params).message

    ceph.register(target)
    monkeypatch.setitem(ceph.environment, "RBD_FORCE_ALLOW_V1", "1")
    assert "format 1" in refusal(ceph.image(8, "--image-format=1"))
    copy = ceph.image(8)
    ceph.rbd("mirror", "pool", "enable", ceph.pool, "image")
    ceph.rbd("mirror", "image", "enable", f"{ceph.pool}/{copy}", "snapshot")
    ceph.rbd("mirror", "image", "demote", f"{ceph.pool}/{copy}")
    assert "promote it" in refusal(copy)
    assert serve(ceph, target, copy, read_only=True).io.read(0, 1) == ZERO


def test_ceph_keeps_off_the_reactors(ceph):
    with Target("-m", "0x1", reactors=None) as target:
        gateway = serve(ceph, target, ceph.image(8))
        gateway.io.write(0, NEW)
        ceph_threads = [
            cpus for name, cpus in target.threads().items() if name.startswith(("msgr", "nvl-rbd"))
        ]
        assert ceph_threads and not any(0 in cpus for cpus in ceph_threads)


def test_another_image_under_a_saved_name_is_served_only_on_purpose(ceph, restart):
    image, target = ceph.image(8), restart()
    ceph.register(target)
    disk = ceph.disk(target, image)
    target.stop()
    ceph.rbd("rename", f"{ceph.pool}/{image}", f"{ceph.pool}/{image}-old")
    ceph.rbd("rename", f"{ceph.pool}/{ceph.image(8)}", f"{ceph.pool}/{image}")
    target = restart()
    assert target.waiting() == {f"bdev {disk}": "replaced"}
    target.rpc("bdev_accept_replacement", name=disk)
    assert target.rpc("bdev_get_bdevs", name=disk) and not target.waiting()
