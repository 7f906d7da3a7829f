"""The command-line clients: scripts/rpc.py, and SPDK's own."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.host import HOST_NQN
from harness.target import Subsystem, nvlane_client, spdk_client
from harness.util import MIB, free_port

NQN = "nqn.2016-06.io.spdk:cnode1"
RPC_PY = nvlane_client()


@pytest.fixture(params=[nvlane_client, spdk_client])
def client(request):
    return request.param()


def dry_run(target, line):
    output = target.cli(RPC_PY, f"--dry-run {line}").stdout
    sent, _ = json.JSONDecoder().raw_decode(output[output.index("{") :])
    return sent["method"], sent.get("params", {})


def test_the_published_adq_set_up_runs_as_printed(start_target):
    # RAM disks stand in for the six drives, and a loopback address for the NIC's.
    target, port = start_target("--wait-for-rpc"), free_port()
    lines = [
        "nvmf_set_config -r 10000 -s transport",
        "bdev_nvme_set_options -n 4 -t 0 -a none -p 100000",
        "sock_impl_set_options --enable-placement_id -i posix --enable-zerocopy-send",
        "framework_start_init",
        "nvmf_create_transport -t tcp -q 128 -m 64 -c 4096 -i 131072 -u 131072 -a 128 -n 4096 -b 32 -y 1",
        *(f"bdev_malloc_create -b Nvme{n}n1 4 512" for n in range(6)),
        f"nvmf_create_subsystem {NQN} -s SPDK0000000000000000 -a",
        f"nvmf_subsystem_allow_any_host -e {NQN}",
        f"nvmf_subsystem_add_listener -t tcp -a 127.0.0.1 -s {port} {NQN}",
        *(f"nvmf_subsystem_add_ns {NQN} Nvme{n}n1" for n in range(6)),
    ]
    printed = [target.cli(RPC_PY, line).stdout.strip() for line in lines]
    assert printed[-6:] == ["1", "2", "3", "4", "5", "6"]

    (transport,) = target.rpc("nvmf_get_transports")
    assert (transport["max_io_qpairs_per_ctrlr"], transport["sock_priority"]) == (64, 1)
    assert target.rpc("sock_impl_get_options", impl_name="posix")["enable_placement_id"] == 1
    controller = Subsystem(target, NQN, ("127.0.0.1", port)).connect()
    assert controller.identify().sn == b"SPDK0000000000000000"
    assert controller.active_namespaces() == [1, 2, 3, 4, 5, 6]
    io = controller.io_queue()
    io.write(0, b"a" * 65536, nsid=6)
    assert io.read(0, 128, nsid=6) == b"a" * 65536


SPELLINGS = {
    "bdev_nvme_attach_controller -b Nvme0 -t pcie -a 0000:b3:00.0": {
        "name": "Nvme0",
        "traddr": "0000:b3:00.0",
    },
    "bdev_null_create Nvme0n1 10240 4096": {"name": "Nvme0n1", "num_blocks": 2621440, "block_size": 4096},
    "bdev_aio_create disk.img A 512": {"name": "A", "block_size": 512},
    "nvmf_create_transport -t TCP -o": {"c2h_success": False},
    "nvmf_create_transport --trtype tcp --max-queue-depth 32": {"max_queue_depth": 32},
    f"nvmf_create_subsystem {NQN} --min_cntlid 2 --max-cntlid 9": {"min_cntlid": 2, "max_cntlid": 9},
    f"nvmf_subsystem_allow_any_host -d {NQN}": {"allow_any_host": False},
    f"nvmf_subsystem_allow_any_host --allow-any-host {NQN}": {"allow_any_host": True},
    f"nvmf_subsystem_allow_any_host --no-allow-any-host {NQN}": {"allow_any_host": False},
    "sock_impl_set_options -i posix --enable-placement-id 2": {"enable_placement_id": 2},
    "sock_impl_set_options -i posix -p 1 --no-quickack": {"enable_placement_id": 1, "enable_quickack": False},
    "sock_impl_set_options -i posix --enable-quickack": {"enable_quickack": True},
    "sock_impl_set_options -i posix --disable-recv-pipe": {"enable_recv_pipe": False},
}


@pytest.mark.parametrize("line", SPELLINGS)
def test_old_and_new_spellings_give_the_right_request_without_sending_it(target, line):
    before = target.configuration()
    method, params = dry_run(target, line)
    assert method == line.split()[0]
    assert {key: params.get(key) for key in SPELLINGS[line]} == SPELLINGS[line]
    assert target.configuration() == before


def test_the_old_name_of_create_subsystem_works(target):
    target.cli(RPC_PY, f"nvmf_subsystem_create {NQN} -s SPDK001 -a -m 8")
    (found,) = target.rpc("nvmf_get_subsystems", nqn=NQN)
    assert (found["serial_number"], found["allow_any_host"], found["max_namespaces"]) == ("SPDK001", True, 8)


def test_every_method_has_help(target):
    methods = [*target.rpc("rpc_get_methods"), "save_config", "load_config"]
    overview = target.cli(RPC_PY, "--help").stdout
    assert [method for method in methods if method not in overview] == []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        texts = pool.map(lambda method: target.cli(RPC_PY, f"{method} --help").stdout, methods)
        assert [method for method, text in zip(methods, texts, strict=True) if method not in text] == []


def test_a_client_builds_uses_and_removes_an_export(start_target, client, disk_file):
    target, port = start_target(), free_port()

    def run(line):
        return target.cli(client, line).stdout.strip()

    assert run("bdev_malloc_create -b Ram 4 512") == "Ram"
    assert run("bdev_null_create Nothing 4 4096") == "Nothing"
    assert run(f"bdev_aio_create {disk_file} File 512") == "File"
    run("nvmf_create_transport -t TCP -q 64")
    run(f"nvmf_create_subsystem {NQN} -s SN7")
    run(f"nvmf_subsystem_add_host {NQN} {HOST_NQN}")
    run(f"nvmf_subsystem_add_ns {NQN} File")
    run(f"nvmf_subsystem_add_ns {NQN} Nothing -n 4")
    run(f"nvmf_subsystem_add_listener {NQN} -t tcp -f ipv4 -a 127.0.0.1 -s {port}")

    controller = Subsystem(target, NQN, ("127.0.0.1", port)).connect()
    assert controller.active_namespaces() == [1, 4]
    io = controller.io_queue(entries=64)
    io.write(0, b"c" * 512)
    assert disk_file.read_bytes() == (b"c" * 512).ljust(4 * MIB, b"\0")
    assert json.loads(run("nvmf_get_subsystems")) == target.rpc("nvmf_get_subsystems")
    written = {row["name"]: row["bytes_written"] for row in json.loads(run("bdev_get_iostat"))["bdevs"]}
    assert written == {"Ram": 0, "Nothing": 0, "File": 512}

    run(f"nvmf_subsystem_remove_ns {NQN} 1")
    run(f"nvmf_delete_subsystem {NQN}")
    run("bdev_aio_delete File")
    assert sorted(bdev["name"] for bdev in target.rpc("bdev_get_bdevs")) == ["Nothing", "Ram"]


def test_a_client_reports_the_targets_error(target, client):
    done = target.cli(client, "bdev_malloc_delete ghost", status=1)
    assert target.rpc_error("bdev_malloc_delete", name="ghost").message in done.stdout + done.stderr


def test_a_missing_target_is_reported_without_a_traceback(start_target):
    target = start_target()
    target.stop()
    done = target.cli(RPC_PY, "bdev_get_bdevs", status=1)
    assert str(target.socket_path) in done.stdout + done.stderr and "Traceback" not in done.stderr
