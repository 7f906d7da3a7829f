"""The metrics as Debian's promtool and Prometheus see them."""

import json
import re
import shutil
import subprocess
from urllib.parse import urlencode

import pytest
from harness import nvme
from harness.monitoring import ODD_HOST, get, wait_counted, with_metrics
from harness.packages import unpacked
from harness.remote import attach
from harness.util import PATIENCE, REPO, free_port, wait_until

RULES, RULE_TESTS = REPO / "packaging/alerts.yml", REPO / "test/monitoring/alerts_test.yml"


@pytest.fixture(scope="module")
def programs():
    return {
        name: shutil.which(name) or unpacked("prometheus", "prometheus") / "usr/bin" / name
        for name in ("prometheus", "promtool")
    }


@pytest.fixture
def busy(start_target):
    """A target that has served 100 reads of at least 3 ms, and a write that failed."""
    target = with_metrics(start_target)
    subsystem = target.export(target.delay(target.null(), read_us=3000), target.null(name='a"\\b'))
    with subsystem.connect(hostnqn=ODD_HOST) as controller:
        io = controller.io_queue()
        for request in io.submit_all([nvme.read(0, 8)] * 100):
            io.finish(request)
        assert io.status(nvme.write(1 << 40, bytes(512), nsid=2))
    wait_counted(target, 101)
    return target


def promtool(programs, *words):
    done = subprocess.run(
        [programs["promtool"], *words], capture_output=True, text=True, timeout=PATIENCE, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_alert_rules_are_valid_and_fire_when_they_should(programs):
    promtool(programs, "check", "rules", RULES)
    promtool(programs, "test", "rules", RULE_TESTS)


def test_each_alert_rule_is_tested_and_uses_metrics_that_exist(busy):
    rules, served = (
        RULES.read_text(),
        set(re.findall(r"^# TYPE (\w+)", get(busy.metrics_address), re.MULTILINE)),
    )
    assert set(re.findall(r"\bnvlane_\w+", rules)) <= served
    assert set(re.findall(r"alert: (\w+)", rules)) == set(
        re.findall(r"alertname: (\w+)", RULE_TESTS.read_text())
    )


def test_promtool_has_no_complaint(programs, busy, start_target):
    with_drive = with_metrics(start_target)
    attach(with_drive, busy.export(busy.null()), name='a"\\b')
    for target in busy, with_drive, with_metrics(start_target, "--wait-for-rpc"):
        argv, page = [programs["promtool"], "check", "metrics"], get(target.metrics_address)
        done = subprocess.run(argv, input=page.encode(), capture_output=True, timeout=PATIENCE, check=False)
        assert (done.returncode, done.stdout + done.stderr) == (0, b"")


def test_the_manual_lists_every_metric(busy):
    served = set(re.findall(r"^# TYPE (\w+)", get(busy.metrics_address), re.MULTILINE))
    assert set(re.findall(r"`(nvlane_\w+)`", (REPO / "docs/monitoring.md").read_text())) == served


def test_prometheus_scrapes_them(programs, busy, tmp_path):
    job = {"job_name": "nvlane", "static_configs": [{"targets": ["{}:{}".format(*busy.metrics_address)]}]}
    (tmp_path / "config.yml").write_text(
        json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]})
    )
    address = ("127.0.0.1", free_port())
    flags = [
        "--config.file=config.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address={}:{}".format(*address),
    ]

    def query(expression):
        return json.loads(get(address, "/api/v1/query?" + urlencode({"query": expression})))["data"]["result"]

    def value(expression):
        (result,) = query(expression)
        return float(result["value"][1])

    def has_scraped():
        assert prometheus.poll() is None
        try:
            return query("nvlane_started")
        except (TimeoutError, ConnectionError, AssertionError):  # it is not ready
            return False

    with subprocess.Popen([programs["prometheus"], *flags], cwd=tmp_path) as prometheus:
        try:
            wait_until(has_scraped, "Prometheus has scraped the target", interval=0.2)
            (host,) = query('nvlane_host_bytes_total{op="read"}')
            assert (host["metric"]["host"], host["value"][1]) == (ODD_HOST, "409600")
            (failed,) = query("nvlane_namespace_errors_total > 0")
            assert (failed["metric"]["bdev"], failed["metric"]["op"]) == ('a"\\b', "write")
            assert value("sum(nvlane_reactor_commands_total)") == 101
            read = busy.rpc("nvmf_get_io_stats")["namespaces"][0]["read"]
            p99 = value('histogram_quantile(0.99, nvlane_namespace_latency_seconds_bucket{op="read"})')
            assert 0.002 < p99 < 2 * read["latency_ticks"] / 1e9
        finally:
            prometheus.kill()
