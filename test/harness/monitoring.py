"""Reading the daemon's statistics and metrics."""

import http.client
import json
import re

from .util import PATIENCE, free_port, wait_until

CLASSES = ("read", "write", "other")
# A host's NQN is any printable text.
ODD_HOST = 'nqn.2025-01.org.example:a"b\\n},x="\u00e9\u78c1%s'
_LABEL = r'(\w+)="((?:[^"\\]|\\["\\n])*)"'
_SAMPLE = re.compile(rf"(\w+)\{{((?:{_LABEL},?)*)\}} (-?[0-9.]+)")


def counts(row):
    """Commands, bytes and errors for each class that has any."""
    return {op: (row[op]["ops"], row[op]["bytes"], row[op]["errors"]) for op in CLASSES if op in row}


def rows(subsystem, table):
    key = "nsid" if table == "namespaces" else "hostnqn"
    return {row[key]: row for row in subsystem.rpc("nvmf_get_io_stats")[table]}


def wait_counted(target, commands):
    """A command is counted just after its reply has left."""

    def counted():
        stats = target.rpc("nvmf_get_io_stats")
        return sum(ops for row in stats["hosts"] for ops, _, _ in counts(row).values()) >= commands

    wait_until(counted, f"{commands} commands are counted")
    target.rpc("sock_get_placement")  # which waits for each reactor's turn to end


def with_metrics(start, *flags, **options):
    address = ("127.0.0.1", free_port())
    target = start("--metrics", f"{address[0]}:{address[1]}", *flags, **options)
    target.metrics_address = address
    return target


def get(address, path="/metrics"):
    connection = http.client.HTTPConnection(*address, timeout=PATIENCE)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        assert response.status == 200
        return response.read().decode()
    finally:
        connection.close()


def key(name, /, **labels):
    return name, frozenset((label, str(value)) for label, value in labels.items())


def parse(page):
    samples = {}
    for line in page.splitlines():
        if not line.startswith("#"):
            name, labels, *_, value = _SAMPLE.fullmatch(line).groups()
            series = key(name, **{k: json.loads(f'"{v}"') for k, v in re.findall(_LABEL, labels)})
            assert series not in samples
            samples[series] = float(value)
    return samples


def scrape(target):
    return parse(get(target.metrics_address))
