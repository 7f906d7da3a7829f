"""The HTTP server of --metrics, and its page. test/monitoring gives that to Prometheus."""

import contextlib
import resource
import socket
import struct
import threading

import pytest
from harness import nvme
from harness.monitoring import ODD_HOST, get, key, parse, scrape, wait_counted, with_metrics
from harness.target import Target
from harness.util import PATIENCE, free_port, require_address, wait_until

REQUEST = b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n"
STARTED = "nvlane_started{"


@pytest.fixture(scope="module")
def served():
    """Its page is larger than a connection's buffers, so a client that does not read holds up its answer."""
    with with_metrics(Target) as target:
        subsystem = target.export(target.null())
        for number in range(250):
            with subsystem.connect(hostnqn=f"nqn.2025-01.org.example:{number:0190}") as controller:
                io = controller.io_queue()
                for request in io.submit_all([nvme.read(0, 1), nvme.write(0, bytes(512)), nvme.flush()]):
                    io.finish(request)
        wait_until(lambda: target.connection_count() == 0, "the hosts have left")
        yield target


def client(target, request=b"", receive_buffer=None):
    sock = socket.socket()
    sock.settimeout(PATIENCE)
    if receive_buffer:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    sock.connect(target.metrics_address)
    sock.sendall(request)
    return sock


def answer(sock):
    with sock, sock.makefile("rb") as stream:
        head, _, body = stream.read().partition(b"\r\n\r\n")
    return head.decode(), body.decode()


def test_the_page_has_the_figures_of_the_rpc(start_target):
    target = with_metrics(start_target)
    disk = target.delay(target.malloc(name='a"\\b'), read_us=2000)
    subsystem = target.export(disk, target.null(name='c"\\d'))
    io = subsystem.connect(hostnqn=ODD_HOST).io_queue()
    for _ in range(5):
        io.read(0, 2)
    assert io.status(nvme.write(1 << 40, bytes(512)))
    wait_counted(target, 6)
    samples, stats = scrape(target), target.rpc("nvmf_get_io_stats")
    read = stats["hosts"][0]["read"]
    ends = stats["bucket_edges"][read["first_bucket"] + 1 :]
    for table, labels in ("namespace", {"nsid": 1, "bdev": disk}), ("host", {"host": ODD_HOST}):

        def value(name, op, table=table, labels=labels, **more):
            return samples[key(f"nvlane_{table}_{name}", subsystem=subsystem.nqn, op=op, **labels, **more)]

        totals = ("commands_total", "bytes_total", "errors_total")
        figures = [[value(name, op) for name in totals] for op in ("read", "write", "other")]
        assert figures == [[5, 5120, 0], [1, 0, 1], [0, 0, 0]]
        assert (
            value("latency_seconds_count", "read") == value("latency_seconds_bucket", "read", le="+Inf") == 5
        )
        assert value("latency_seconds_sum", "read") == pytest.approx(read["latency_ticks"] / 1e9)
        for limit in (2**power for power in range(12, 35)):
            below = sum(count for count, end in zip(read["buckets"], ends, strict=False) if end <= limit)
            assert value("latency_seconds_bucket", "read", le=f"{limit / 1e9:.9f}") == below
    assert (
        key("nvlane_namespace_bytes_total", subsystem=subsystem.nqn, nsid=2, bdev='c"\\d', op="read")
        in samples
    )
    assert samples[key("nvlane_host_io_queues", subsystem=subsystem.nqn, host=ODD_HOST)] == 1

    def of_reactors(name):
        return sum(samples[key(f"nvlane_reactor_{name}", core=core)] for core in (0, 1))

    assert (of_reactors("connections"), of_reactors("commands_total")) == (2, 6)
    busy = sum(row["busy"] for row in target.rpc("thread_get_stats")["threads"])
    assert 0 < round(of_reactors("busy_seconds_total") * 1e9) <= busy
    target.close_hosts()


def test_it_answers_before_the_start_and_stops_with_clients_waiting(start_target):
    target = with_metrics(start_target, "--wait-for-rpc")

    def started():
        return [value for (name, _), value in scrape(target).items() if name == "nvlane_started"]

    with client(target), client(target, REQUEST[:9]):
        assert started() == [0]
        target.rpc("framework_start_init")
        assert started() == [1]
        target.stop()
    start_target("--metrics", "{}:{}".format(*target.metrics_address))  # the port is free at once


def test_it_is_off_by_default(target):
    assert target.listening_ports() == set()


def test_ipv6(start_target):
    require_address("::1")
    port = free_port()
    start_target("--metrics", f"[::1]:{port}")
    assert STARTED in get(("::1", port))


@pytest.mark.parametrize(
    "address", ["", "9420", ":9420", "127.0.0.1:0", "127.0.0.1:x", "::1:9420", "1.2.3.4.5:1"]
)
def test_a_bad_address_is_refused(address):
    assert f"--metrics '{address}' is not an address and a port" in Target("--metrics", address).refusal()


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in Target("--metrics", f"127.0.0.1:{taken.getsockname()[1]}").refusal()


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", 404),
        (b"GET /metricsx HTTP/1.1\r\n\r\n", 404),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 99999\r\n\r\n" + b"x" * 99999, 405),
        (b"GET /metrics\r\n\r\n", 400),
        (b"GET /metrics HTTP/2.0\r\n\r\n", 400),
        (b"\r\n\r\n", 400),
        (b"\x16\x03\x01\x00\xff", 400),
        (b"GET /metrics HTTP/1.1\r\nX: " + b"x" * 20000, 431),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_request_gets_its_status_and_a_reason(served, request_bytes, status):
    head, body = answer(client(served, request_bytes))
    assert head.startswith(f"HTTP/1.1 {status} ") and f"Content-Length: {len(body)}" in head and body


def test_head_and_a_request_of_http_1_0_that_comes_in_pieces(served):
    head, body = answer(client(served, b"HEAD /metrics HTTP/1.1\r\n\r\n"))
    assert " 200 " in head and "text/plain; version=0.0.4" in head and not body
    sock = client(served)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in b"GET /metrics?a=b HTTP/1.0\n\n":
        sock.sendall(bytes([byte]))
    sock.shutdown(socket.SHUT_WR)
    head, body = answer(sock)
    assert "chunked" not in head and body.count("\n") == get(served.metrics_address).count("\n")


def test_silent_stuck_and_vanishing_clients_hold_up_nobody(served):
    def connections():
        return sum(name.startswith("socket:") for name in served.open_files().values())

    idle, lines = connections(), get(served.metrics_address).count("\n")
    with contextlib.ExitStack() as stack:
        stuck = [stack.enter_context(client(served, REQUEST, receive_buffer=1024)) for _ in range(18)]
        for sock in stuck:
            with contextlib.suppress(ConnectionResetError):
                sock.recv(1)
        silent = [stack.enter_context(client(served)) for _ in range(80)]
        with client(served, REQUEST) as vanishing:
            vanishing.recv(1)
            vanishing.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert get(served.metrics_address).count("\n") == lines
        assert connections() <= idle + 64 and silent[0].recv(1) == b""
        with served.export(served.malloc()).connect() as controller:
            assert controller.io_queue().read(0, 1) == bytes(512)
    wait_until(lambda: connections() <= idle + 1, "only the new listener is left")


def test_it_outlasts_a_shortage_of_descriptors(start_target):
    target = with_metrics(start_target)
    limits = resource.prlimit(target.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(
        target.process.pid, resource.RLIMIT_NOFILE, (min(target.open_files().keys() - {0, 1, 2}), limits[1])
    )
    sock = client(target, REQUEST)
    wait_until(lambda: "metrics: cannot accept a client: Too many open files" in target.log(), "it says so")
    resource.prlimit(target.process.pid, resource.RLIMIT_NOFILE, limits)
    assert STARTED in answer(sock)[1]


def test_scrapes_during_changes_have_no_series_twice(start_target):
    target = with_metrics(start_target)
    steady = target.export(*(target.null() for _ in range(8)))
    disk, pages, done = target.null(), [], threading.Event()

    def keep_scraping():
        while not done.is_set():
            pages.append(get(target.metrics_address))

    scraper = threading.Thread(target=keep_scraping)
    scraper.start()
    try:
        for _ in range(30):
            subsystem = target.export(disk, nqn="nqn.2025-01.org.example:brief", address=steady.address)
            with subsystem.connect() as controller:
                controller.io_queue().read(0, 1)
            subsystem.rpc("nvmf_get_io_stats")
            subsystem.rpc("nvmf_delete_subsystem")
        assert scraper.is_alive()
    finally:
        done.set()
        scraper.join()
    last = key("nvlane_namespace_errors_total", subsystem=steady.nqn, nsid=8, bdev=steady.bdevs[7], op="read")
    assert pages and all(last in parse(page) for page in pages)
