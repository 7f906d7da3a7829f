"""The page and the table, from a JSON file with made-up figures."""

import json

import pytest

ODD = '<i id="x">$a_&</svg>|'


def run(target, round_number, iops, step="1"):
    return {
        "round": round_number,
        "target": target,
        "initiator": "nvme_perf",
        "workload": "4 KiB random read",
        "step": step,
        "variant": "",
        "load": "",
        "commands": [],
        "figures": {"iops": iops},
    }


def results(runs, text="plain"):
    return {
        "format": 1,
        "started": text,
        "stopped_by": text,
        "rounds": 3,
        "seconds": 1,
        "settings": {text: text},
        "machines": {text: {text: text}},
        "targets": {each["target"]: {text: text} for each in runs},
        "initiators": {"nvme_perf": text},
        "notes": [text],
        "experiments": {"target-cores": {"notes": [text], "runs": runs}, "adq": {"notes": [], "runs": []}},
    }


def plot(report, document, *flags, status=0):
    (report.folder / "report.json").write_text(json.dumps(document))
    return report.run("--plot", "report.json", *flags, status=status)


def test_ratios_are_taken_within_rounds(report, needs_matplotlib):
    """The ratio of the medians would be 1."""
    rounds = {1: (1000, 500), 2: (2000, 4000), 3: (6000, 2000)}
    runs = [run(name, at, iops) for at, pair in rounds.items() for name, iops in zip("ab", pair, strict=True)]
    plot(report, results(runs))
    assert "| IOPS | 2,000 | 2,000 | 2.00 (0.50–3.00) |" in report.output
    assert "2,000\n1,000–6,000\n" in report.page.text
    assert "2.00×\n0.50–3.00\n" in report.page.text
    assert "Nothing was measured" in report.page.text


def test_text_stays_text_and_the_page_stands_alone(report, needs_matplotlib):
    runs = [run(ODD, 1, 1000 * step, str(step)) | {"workload": f"{ODD}$", "load": ODD} for step in (1, 2, 4)]
    runs += [run("old", 1, 900, "its own")]
    page = plot(report, results(runs, ODD)).page
    assert f"{ODD}$" in page.text
    assert ("id", "x") not in page.attributes
    assert page.tags.count("svg") == 2
    assert {"Target cores", "IOPS"} <= set(page.text.splitlines())
    assert not {"script", "img", "image", "link"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    ids = [value for name, value in page.attributes if name == "id"]
    assert len(ids) == len(set(ids))
    rows = [line.replace("\\|", "") for line in report.output.splitlines() if line.startswith("|")]
    assert {row.count("|") for row in rows} == {7}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, 'it lacks "format": 1'),
        ({"notes": "one"}, "$.notes is not of type list"),
        ({"targets": {}}, "which are not listed"),
        ({"experiments": {"new": {"notes": [], "runs": []}}}, "there is no experiment 'new'"),
        ({"experiments": {"adq": {"notes": []}}}, "$.experiments.adq.runs is missing"),
        ({"experiments": {"adq": {"notes": [], "runs": [run("a", 1, -5)]}}}, "figures.iops is out of range"),
    ],
)
def test_a_damaged_file_is_refused(report, change, message):
    assert message in plot(report, results([run("a", 1, 5)]) | change, "--no-page", status=2).errors
