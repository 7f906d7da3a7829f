"""Raw commands, log pages, formats and firmware updates, on a remote controller that a test can watch."""

import base64
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from harness.nvme import Admin, Io, Status
from harness.remote import attach, disks, path, wait_for_state
from harness.rpc import RpcError
from harness.scripted import NAMESPACE, ScriptedTarget, c2h_data, response
from harness.target import nvlane_client, spdk_client
from harness.util import KIB, wait_until
from harness.volumes import Store

COMMIT, DOWNLOAD, SELF_TEST, FORMAT, SANITIZE = 0x10, 0x11, 0x14, 0x80, 0x84
NS_MANAGEMENT, NS_ATTACHMENT, SECURITY_SEND, VERIFY = 0x0D, 0x15, 0x81, 0x0C
ALL = 0xFFFFFFFF
PRACT = 1 << 29


def encoded(data):
    return base64.urlsafe_b64encode(data).decode()


def command(opcode, nsid=0, *dwords, io=False, data=None, flags=0, **params):
    raw = struct.pack(f"<BBHI32x{len(dwords)}I", opcode, flags, 0xABCD, nsid, *dwords).ljust(64, b"\0")
    fixed = {"name": "Far", "cmd_type": "io" if io else "admin", "cmdbuf": encoded(raw)}
    return (
        fixed
        | ({"data_direction": "h2c", "data": encoded(data)} if data else {"data_direction": "c2h"})
        | params
    )


def send(near, *arguments, **params):
    """Returns the status, the result and the data. Each call has its own connection, so several can wait."""
    with near.rpc_connection() as connection:
        answer = connection.call("bdev_nvme_send_cmd", **command(*arguments, **params))
    result, status = struct.unpack("<I10xH", base64.urlsafe_b64decode(answer["cpl"]))
    return status >> 1, result, base64.urlsafe_b64decode(answer.get("data", ""))


def refusal(near, *arguments, **params):
    return near.rpc_error("bdev_nvme_send_cmd", **command(*arguments, **params)).message


def arrivals(far, opcode, io=False):
    return [each for each in far.commands if each.opcode == opcode and bool(each.qid) == io]


def reply(link, received, data):
    return c2h_data(link.framer, received.cid, 0, data) + response(link.framer, received.cid)


@pytest.fixture
def two(scripted, near):
    """A controller with two namespaces. Gives a queue to the first, which is in use."""
    scripted.namespaces[2] = dict(NAMESPACE)
    scripted.controller |= {"oacs": 4, "lpa": 6, "fr": b"old"}
    attach(near, scripted)
    return near.export("Farn1").connect().io_queue()


def test_data_status_and_result_come_back(scripted, near, two):
    data = random.Random(1).randbytes(128 * KIB)
    assert send(near, Io.WRITE, 2, 8, 0, 255, io=True, data=data) == (0, 0, b"")
    assert send(near, Io.READ, 1, 8, 0, 255, io=True, data_len=len(data)) == (0, 0, data)
    assert send(near, Admin.IDENTIFY, 0, 1, data_len=4096)[2] == scripted.identify(1, 0)

    # A status that would have a host's command retried, or its namespace given up.
    for status in (Status.INTERNAL_ERROR, Status.INVALID_NAMESPACE):
        scripted.script = lambda link, c, status=status: (
            response(link.framer, c.cid, status, 77) if c.opcode in (SELF_TEST, VERIFY) else None
        )
        assert send(near, SELF_TEST) == send(near, VERIFY, 1, io=True) == (status, 77, b"")
    assert len(arrivals(scripted, VERIFY, io=True)) == 2 and two.read(8, 1) == data[:512]


def test_both_clients_take_spdks_flags(scripted, near, two):
    line = f"bdev_nvme_send_cmd -n Far -t admin -r c2h -D 4096 -T 9000 -c {command(6, 0, 1)['cmdbuf']}"
    for client in (nvlane_client(), spdk_client()):
        assert encoded(scripted.identify(1, 0)) in near.cli(client, line).stdout


def test_what_could_harm_a_namespace_in_use_is_refused(scripted, near, two):
    sent = len(scripted.commands)
    page, block = b"p" * 4096, b"b" * 512
    for arguments, params in [
        ((FORMAT, 1), {}),
        ((FORMAT, ALL), {}),
        ((FORMAT, 0), {}),
        ((SANITIZE, 2, 2), {}),
        ((NS_MANAGEMENT, 1, 1), {}),
        ((NS_MANAGEMENT, ALL, 1), {}),
        ((NS_ATTACHMENT, 1, 1), {"data": page}),
        ((SECURITY_SEND, 2, 1 << 24, 512), {"data": block}),
        ((Admin.SET_FEATURES, 1, 0x84, 1), {}),
        ((Admin.SET_FEATURES, 2, 0xC1), {}),
        ((0xC0, 2), {}),
        ((0x20, 2), {}),
        ((Io.WRITE, 1), {"io": True, "data": block}),
        ((Io.WRITE_ZEROES, 1), {"io": True}),
        ((0x04, 1), {"io": True}),
        ((0x80, 2), {"io": True}),
    ]:
        message = refusal(near, *arguments, **params)
        assert "could destroy or reshape" in message and "bdev 'Farn1' is used by" in message
    for fna, secure_erase in ((1, 0), (2, 1 << 9)):
        scripted.controller["fna"] = fna
        assert "any namespace" in refusal(near, FORMAT, 2, secure_erase)
    only_reads = (Admin.IDENTIFY, Admin.GET_LOG, Admin.KEEP_ALIVE)
    assert all(not each.qid and each.opcode in only_reads for each in scripted.commands[sent:])
    assert send(near, FORMAT, 2)[0] == 0
    near.export("Farn2")  # no refusal has left a hold on it


def test_a_namespace_under_parts_or_a_store_is_in_use(scripted, own_target):
    near = own_target(reactors=1)
    scripted.namespaces = {1: NAMESPACE | {"nsze": 8192}}
    scripted.disk = bytearray(8192 * 512)
    attach(near, scripted)
    near.rpc("bdev_split_create", base_bdev="Farn1", split_count=2)
    assert "bdev 'Farn1' is used by" in refusal(near, FORMAT, 1)
    near.rpc("bdev_split_delete", base_bdev="Farn1")
    Store(near, "Farn1")
    assert "bdev 'Farn1' is used by" in refusal(near, FORMAT, 1)
    assert not arrivals(scripted, FORMAT)
    near.stop()


def test_a_vendors_command_passes_if_the_effects_log_calls_it_harmless(scripted, near, two):
    effects = bytearray(4096)
    effects[4 * 0xC0], effects[4 * 0xC4], effects[4 * 0xC8] = 1, 3, 9
    scripted.script = lambda link, c: (
        reply(link, c, bytes(effects)) if c.is_admin(Admin.GET_LOG) and c.dwords[0] & 0xFF == 5 else None
    )
    assert send(near, 0xC0)[0] == 0
    for opcode in (0xC4, 0xC8, 0xCC):
        assert "could destroy" in refusal(near, opcode)


def test_malformed_commands_and_the_drivers_own_are_refused(scripted, near, two):
    sent = len(scripted.commands)
    for arguments, params, reason in [
        *[((opcode,), {}, "for the driver alone") for opcode in (0, 1, 4, 5, 8, 0xC, 0x7C, 0x7F)],
        *[((Admin.SET_FEATURES, 0, feature), {}, "for the driver alone") for feature in (7, 0xB, 0xD, 0xF)],
        ((0x7F, 2), {"io": True}, "for the driver alone"),
        ((Admin.IDENTIFY, 0, 1), {"data_len": 512}, "transfers 4096 bytes"),
        ((Admin.GET_LOG, 0, 2, 1), {"data_len": 4096}, "transfers 262148 bytes"),
        ((Io.READ, 2, 0, 0, 8), {"io": True, "data_len": 4096}, "transfers 4608 bytes"),
        ((Io.READ, 3), {"io": True, "data_len": 512}, "no namespace 3"),
        ((Io.WRITE, 2), {"io": True, "data": bytes(512), "flags": 2}, "fused"),
        ((Io.WRITE, 2), {"io": True, "data_len": 512}, "data_direction"),
        ((Io.WRITE, 2), {"io": True, "data": bytes(512), "data_len": 1024}, "data_len"),
        ((SELF_TEST,), {"data_len": 512}, "can carry no data"),
        ((Admin.GET_LOG,), {"data_len": 6}, "multiple of 4"),
        ((SELF_TEST,), {"cmdbuf": "AAAA"}, "cmdbuf"),
        ((SELF_TEST,), {"cmdbuf": "+" * 86 + "=="}, "cmdbuf"),
        ((SELF_TEST,), {"metadata_len": 8}, "metadata_len"),
        ((SELF_TEST,), {"name": "Other"}, "Other"),
    ]:
        assert reason in refusal(near, *arguments, **params)
    assert all(each.opcode in (Admin.GET_LOG, Admin.KEEP_ALIVE) for each in scripted.commands[sent:])


@pytest.mark.parametrize("ending", ["reset or lost", "too long"])
@pytest.mark.parametrize("opcode, io", [(SELF_TEST, False), (Io.WRITE_ZEROES, True)])
def test_a_raw_command_is_never_repeated(scripted, near, two, opcode, io, ending):
    def script(link, received):
        if (received.opcode, bool(received.qid)) != (opcode, io):
            return None
        if ending != "too long":
            link.hang_up()
        return b""

    scripted.script = script
    with pytest.raises(RpcError, match=f"{ending}.*not sent again"):
        send(near, opcode, 2, io=io, timeout_ms=100 if ending == "too long" else 0)
    wait_for_state(near, "enabled", resets=1)
    two.read(0, 1)
    assert send(near, Io.FLUSH, 2, io=True)[0] == 0
    assert len(arrivals(scripted, opcode, io)) == 1


def test_a_raw_command_takes_one_of_several_paths(scripted, near):
    other = ScriptedTarget()
    with closing(other):
        for cntlid, far in enumerate((scripted, other), start=1):
            far.controller |= {"cmic": 3, "cntlid": cntlid}
            far.namespaces = {n: NAMESPACE | {"nmic": 1, "nguid": bytes([n]) * 16} for n in (1, 2)}
            attach(near, far, multipath="multipath")
        queue = near.export("Farn1").connect().io_queue()
        assert "could destroy" in refusal(near, FORMAT, 1) and send(near, FORMAT, 2)[0] == 0
        scripted.script = lambda link, c: (link.hang_up() or b"") if c.qid and c.opcode == VERIFY else None
        assert "not sent again" in refusal(near, VERIFY, 1, io=True)
        queue.read(0, 1)
        assert len(arrivals(scripted, VERIFY, io=True)) == 1 and not arrivals(other, VERIFY, io=True)


def test_a_slow_format_holds_up_only_its_namespace(scripted, near):
    near.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=3000)
    scripted.namespaces[2] = dict(NAMESPACE)
    attach(near, scripted)
    held = []
    scripted.script = lambda link, c: (held.append((link, c)) or b"") if c.is_admin(FORMAT) else None
    with ThreadPoolExecutor() as pool:
        formatting = pool.submit(send, near, FORMAT, 2, 1)
        link, received = wait_until(lambda: held, "the Format arrives")[0]
        beats = len(arrivals(scripted, Admin.KEEP_ALIVE))
        subsystem = near.export("Farn1")
        subsystem.connect().io_queue().write(0, bytes(512))
        error = near.rpc_error("nvmf_subsystem_add_ns", nqn=subsystem.nqn, namespace={"bdev_name": "Farn2"})
        assert "bdev_nvme_send_cmd" in error.message
        scripted.namespaces[2] = {"nsze": 256, "lbads": 12}
        scripted.announce_namespaces()
        wait_until(lambda: len(arrivals(scripted, Admin.KEEP_ALIVE)) > beats, "Keep Alive goes on")
        with link.lock:
            link.answer(received)
            link.flush()
        assert formatting.result()[0] == 0
    wait_until(lambda: disks(near)["Farn2"] == 256, "the disk has its new format")
    subsystem.add_namespace("Farn2")
    assert path(near)["resets"] == 0 and "gets no bdev" not in near.log()


def test_a_format_that_cannot_be_served_is_named_with_the_command_that_changes_it(scripted, near):
    scripted.namespaces = {1: NAMESPACE | {"nlbaf": 1, "ms": 64, "dps": 1, "lbads1": 9}}
    assert attach(near, scripted) == []
    (line,) = [line for line in near.log().splitlines() if "64 bytes of metadata" in line]
    assert "format 0 has blocks of 512 bytes" in line and "type 1" in line

    def script(_link, received):
        if received.is_admin(FORMAT):
            scripted.namespaces[received.nsid] |= {"flbas": received.dwords[0], "dps": 0}

    scripted.script = script
    near.cli(nvlane_client(), line.partition("nvlane-rpc ")[2].replace("CONTROLLER", "Far"))
    wait_until(lambda: "Farn1" in disks(near), "the namespace is served")
    near.export("Farn1").connect().io_queue().read(0, 1)


def test_a_remote_namespace_with_protection_information_is_served(scripted, near):
    scripted.namespaces = {1: NAMESPACE | {"ms": 8, "dps": 1, "flbas": 0x10}}
    queue = near.export(attach(near, scripted)[0]).connect().io_queue()
    queue.write(9, b"w" * 1024)
    assert queue.read(9, 2) == b"w" * 1024
    assert all(c.dwords[2] >> 26 == 0b1101 and c.dwords[4] == c.dwords[0] for c in scripted.io_commands())
    assert "PRACT" in refusal(near, Io.READ, 1, io=True, data_len=512)
    assert send(near, Io.READ, 1, 9, 0, PRACT, io=True, data_len=512)[2] == b"w" * 512


def test_any_log_page_is_printed(scripted, near):
    log = b"".join(b"line %010d." % at for at in range(0, 32 * KIB, 16))

    def script(link, received):
        if not received.is_admin(Admin.GET_LOG) or received.dwords[0] & 0xFF < 0xCA:
            return None
        if received.dwords[0] & 0xFFFF != 0x80CA:
            return response(link.framer, received.cid, 0x109)
        return reply(link, received, log[received.dwords[2] :][: received.length])

    scripted.script = script
    scripted.controller |= {"mdts": 1, "lpa": 4}
    attach(near, scripted)
    get = "bdev_nvme_get_log_page Far"
    assert near.cli(nvlane_client(), f"{get} 0xca -o 16 -l 20000 -b").stdout.encode() == log[16:20016]
    rows = near.cli(nvlane_client(), f"{get} 0xca").stdout.splitlines()
    assert len(rows) == 32 and rows[1] == f"00000010  {log[16:32].hex(' ')}  line 0000000016."
    assert "Invalid Log Page" in near.cli(nvlane_client(), f"{get} 0xcb", status=1).stderr


def test_firmware_is_downloaded_committed_and_activated_under_a_host(scripted, near, two, tmp_path):
    image = tmp_path / "image"
    image.write_bytes(random.Random(2).randbytes(10 * KIB + 4))
    update = {"filename": str(image), "bdev_name": "Farn1"}

    def answer_commit_with(status):
        def script(link, received):
            if not received.is_admin(COMMIT):
                return None
            scripted.controller["fr"] = b"old" if status else b"new"
            return response(link.framer, received.cid, status)

        scripted.script = script

    answer_commit_with(0x107)
    assert "unchanged" in near.rpc_error("bdev_nvme_apply_firmware", **update).message
    answer_commit_with(0x110)
    assert "NVM subsystem reset" in near.rpc("bdev_nvme_apply_firmware", **update | {"bdev_name": "Far"})
    assert path(near)["resets"] == 0

    answer_commit_with(0)
    scripted.commands.clear()
    two.write(0, b"k" * 512)
    assert "succeeded" in near.cli(spdk_client(), f"bdev_nvme_apply_firmware {image} Farn1").stdout
    pieces = arrivals(scripted, DOWNLOAD)
    assert b"".join(piece.data for piece in pieces) == image.read_bytes()
    assert [piece.dwords[:2] for piece in pieces] == [(1023, 0), (1023, 1024), (512, 2048)]
    assert [each.dwords[0] for each in arrivals(scripted, COMMIT)] == [8]
    assert path(near)["resets"] == 1 and two.read(0, 1) == b"k" * 512
    (described,) = near.rpc("bdev_get_bdevs", name="Farn1")[0]["driver_specific"]["nvme"]
    assert described["ctrlr_data"]["firmware_revision"] == "new"


def test_a_firmware_update_that_cannot_finish_commits_nothing(scripted, near, two, tmp_path):
    def refused(filename, bdev_name="Farn1"):
        return near.rpc_error("bdev_nvme_apply_firmware", filename=str(filename), bdev_name=bdev_name).message

    image = tmp_path / "image"
    assert "No such file" in refused(image) and "regular file" in refused(tmp_path)
    image.write_bytes(bytes(6))
    assert "multiple of 4" in refused(image)
    image.write_bytes(bytes(12 * KIB))
    assert "not an NVMe" in refused(image, near.malloc()) and "Other" in refused(image, "Other")
    scripted.script = lambda link, c: link.hang_up() if c.is_admin(DOWNLOAD) and c.dwords[1] else None
    assert "unchanged" in refused(image)
    wait_for_state(near, "enabled", resets=1)
    assert len(arrivals(scripted, DOWNLOAD)) == 2 and not arrivals(scripted, COMMIT)
