"""Configuring a target from C: the examples and the calls of nvlane/setup.h, against the installed library."""

import json
import re
import select
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from harness import nvme
from harness.host import CommandFailed, Controller
from harness.install import compile_program, output_of
from harness.target import Target, listen_address
from harness.util import KIB, MIB, PATIENCE, free_port

EXAMPLE_NQN = "nqn.2025-01.org.example:embed"
NQN, HOST = "nqn.2025-01.org.example:typed", "nqn.2025-01.org.example:friend"
RAM = 'räm "=\\'


@contextmanager
def running(*argv):
    """Its two outputs are one."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([str(word) for word in argv], env={}, encoding="utf-8", **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def next_line(process):
    assert select.select([process.stdout], [], [], PATIENCE)[0], "the program does not answer"
    return process.stdout.readline()


@pytest.fixture(scope="module", params=[False, True], ids=["shared", "static"])
def embed(request, installed, tmp_path_factory):
    source = installed / "share/doc/nvlane/examples/embed.c"
    return compile_program(
        installed, source, tmp_path_factory.mktemp("embed") / "embed", static=request.param
    )


def test_the_example_serves_until_sigterm(embed, rng):
    port, data = free_port(), rng.randbytes(64 * KIB)
    with running(embed, port) as process:
        assert next_line(process) == f"nvme connect -t tcp -a 127.0.0.1 -s {port} -n {EXAMPLE_NQN}\n"
        with Controller(("127.0.0.1", port), EXAMPLE_NQN) as controller:
            assert controller.namespace().nsze * 4096 == 64 * MIB
            io = controller.io_queue()
            io.write(100, data, block_size=4096)
            assert io.read(99, 17, block_size=4096) == bytes(4096) + data
        process.send_signal(signal.SIGTERM)
        assert process.communicate(timeout=PATIENCE)[0] == "" and process.returncode == 0


def test_the_example_says_why_it_cannot_serve(embed):
    with socket.create_server(("127.0.0.1", 0)) as taken, running(embed, taken.getsockname()[1]) as process:
        output = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == 1 and output.startswith("embed: ") and "in use" in output


def test_the_custom_disk_example_serves_its_disks_and_its_method(installed, tmp_path, rng):
    source = installed / "share/doc/nvlane/examples/custom_disk.c"
    program, data = compile_program(installed, source, tmp_path / "custom_disk"), rng.randbytes(64 * KIB)
    target = Target()
    target.argv = [str(program), str(target.socket_path), str(tmp_path / "state.json")]
    calls = re.findall(r"\* +nvlane-rpc (.*)", source.read_text())
    with target:
        shown = [target.cli([installed / "bin/nvlane-rpc"], call).stdout for call in calls]
        assert shown[:2] == ["Heap0\n", "Slice0\n"] and json.loads(shown[2]) == {"writes": 0}
        subsystem = target.export("Slice0")
        io = subsystem.connect().io_queue()
        io.write(8, data)
        io.run(nvme.write_zeroes(8, 1))
        assert target.rpc("heap_get_writes", name="Heap0") == {"writes": 2}
        subsystem.rpc("nvmf_subsystem_remove_ns", nsid=1)
        target.rpc("bdev_slice_delete", name="Slice0")
        assert target.export("Heap0").connect().io_queue().read(2048 + 8, 128) == bytes(512) + data[512:]


class Program:
    """programs/setup_calls.c. A call names one of its steps, or a method for nvl_target_call."""

    def __init__(self, process, address):
        self.process, self.address = process, address

    def __call__(self, step, /, **params):
        print(step, json.dumps(params), file=self.process.stdin, flush=True)
        line = next_line(self.process)
        assert line and not line.startswith("line "), f"{step}: setup_calls.c, {line}"
        return json.loads(line)

    def calls(self):
        return [call for name in ("bdev", "nvmf") for call in self("framework_get_config", name=name)]

    def saved(self, method):
        return [call["params"] for call in self.calls() if call["method"] == method]

    def connect(self, hostnqn=HOST):
        return Controller(self.address, NQN, hostnqn)

    def stop(self):
        assert self.process.communicate(timeout=PATIENCE)[0] == "" and self.process.returncode == 0


@pytest.fixture(scope="module")
def setup_calls(installed, tmp_path_factory):
    source = Path(__file__).with_name("programs") / "setup_calls.c"
    return compile_program(installed, source, tmp_path_factory.mktemp("setup") / "setup_calls", "-pthread")


@pytest.fixture
def launch(setup_calls, disk_file):
    port = free_port()
    with ExitStack() as stack:

        def launch(rpc_socket="", state_file=""):
            process = stack.enter_context(running(setup_calls, rpc_socket, state_file, port, disk_file))
            return Program(process, ("127.0.0.1", port))

        yield launch


@pytest.fixture
def built(launch):
    """With no RPC server."""
    program = launch()
    program("start")
    program("build")
    yield program
    program.stop()


def has(found, **expected):
    assert {key: found.get(key) for key in expected} == expected


def test_every_field_and_option_arrives(built, disk_file):
    (transport,) = built("nvmf_get_transports")
    has(transport, max_queue_depth=130, max_io_qpairs_per_ctrlr=5, max_io_size=65536)
    has(transport, in_capsule_data_size=8192, c2h_success=False, masked_oncs=["nvmcmps", "nvmwzsv"])
    (ram,) = built.saved("bdev_malloc_create")
    has(ram, name=RAM, num_blocks=2048, block_size=512, physical_block_size=4096)
    has(ram, uuid="11111111-2222-4333-8444-555555555555")
    has(*built.saved("bdev_aio_create"), name="file", filename=str(disk_file), block_size=4096)
    has(*built.saved("bdev_null_create"), name="a=b", num_blocks=2**33)
    has(*built.saved("bdev_delay_create"), name="slow", base_bdev_name="a=b", p99_write_latency=4)
    has(*built.saved("bdev_error_create"), base_name="slow")
    has(*built.saved("nvmf_subsystem_add_listener"), sock_impl="posix")
    (subsystem,) = built("nvmf_get_subsystems", nqn=NQN)
    has(subsystem, serial_number="0042", model_number="Typed", max_namespaces=9, min_cntlid=7)
    has(
        subsystem,
        allow_any_host=False,
        hosts=[{"nqn": HOST}],
        listen_addresses=[listen_address(built.address)],
    )
    first, second = subsystem["namespaces"]
    has(first, nsid=1, bdev_name="file")
    has(
        second,
        nsid=5,
        bdev_name="EE_slow",
        eui64="0123456789012345",
        uuid="66666666-7777-4888-8999-aaaaaaaaaaaa",
    )


def test_only_allowed_hosts_connect(built):
    stranger = "nqn.2025-01.org.example:stranger"
    built("open_up")
    built.connect(stranger).close()
    built("close_up")
    with pytest.raises(CommandFailed):
        built.connect(stranger)
    built.connect().close()


def test_a_controller_brings_and_takes_its_disks(built):
    before = built.calls()
    built("attach")
    has(*built.saved("bdev_nvme_attach_controller"), name="far", subnqn=NQN, hostnqn=HOST, ddgst=True)
    has(*built("bdev_get_bdevs", name="farn1"), num_blocks=1024, block_size=4096)
    built("detach")
    assert built.calls() == before


def test_everything_can_be_removed(built):
    built("tear_down")
    has(*built("nvmf_get_subsystems", nqn=NQN), namespaces=[], hosts=[], listen_addresses=[])
    assert built("bdev_get_bdevs") == []
    built("delete_subsystem")
    assert built.saved("nvmf_create_subsystem") == []
    built("read_only_file")
    has(*built.saved("bdev_uring_create"), name="ro", readonly=True)


@pytest.mark.parametrize("step", ["mistakes", "threads"])
@pytest.mark.parametrize("with_state", [False, True], ids=["stateless", "state"])
def test_refused_and_undone_calls_leave_no_trace(launch, tmp_path, step, with_state):
    program = launch(state_file=tmp_path / "state.json" if with_state else "")
    program("start")
    program("build")
    before = program.calls()
    program(step)
    assert program.calls() == before
    program.stop()


def test_clients_see_typed_calls_and_a_restart_restores_them(launch, installed, tmp_path, disk_file, rng):
    data, state = rng.randbytes(16 * KIB), tmp_path / "state.json"
    # Not under tmp_path: the path of a Unix socket must fit in 108 bytes.
    with tempfile.TemporaryDirectory(prefix="nvl", dir="/tmp") as folder:
        first = launch(rpc_socket=f"{folder}/rpc.sock", state_file=state)
        assert first("nvmf_set_crdt", crdt1=3) is True
        first("start")
        first("build")
        client = [installed / "bin/nvlane-rpc", "-s", f"{folder}/rpc.sock"]
        assert json.loads(output_of(*client, "nvmf_get_subsystems")) == first("nvmf_get_subsystems")
        disks = json.loads(output_of(*client, "bdev_get_bdevs"))
        assert [disk["name"] for disk in disks] == [RAM, "file", "a=b", "slow", "EE_slow"]
        with first.connect() as controller:
            controller.io_queue().write(2, data, block_size=4096)
        calls = first.calls()
        first.process.kill()
        first.process.wait()
    assert disk_file.read_bytes()[8 * KIB : 24 * KIB] == data

    second = launch(state_file=state)
    second("start")
    assert second.calls() == calls
    has(*second.saved("nvmf_set_crdt"), crdt1=3)
    with second.connect() as controller:
        assert controller.io_queue().read(2, 4, block_size=4096) == data
    second("tear_down")
    second.stop()

    third = launch(state_file=state)
    third("start")
    assert third("bdev_get_bdevs") == []
    third.stop()
