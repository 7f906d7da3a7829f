"""The HTML page. It loads nothing and has no script."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

from . import plots
from .results import Results
from .summary import LABELS, Point, Spread, Summary, distinct, number

POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class Markup(str):
    """HTML. Any other string is text, and is escaped when it goes into a tag."""


def tag(name: str, *children: str, **attributes: str) -> Markup:
    opening = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, Markup) else escape(child) for child in children)
    return Markup(f"<{name}{opening}>{inside}</{name}>" + ("\n" if name in ("tr", "section", "div") else ""))


def _notes(notes: list[str]) -> str:
    return tag("ul", *(tag("li", note) for note in notes), class_="notes") if notes else ""


def _table(headings: Iterable[str], bodies: Iterable[str], kind: str) -> Markup:
    return tag("div", tag("table", tag("thead", tag("tr", *headings)), *bodies, class_=kind), class_="scroll")


def _figure(spread: Spread | None, suffix: str = "") -> Markup:
    content = [number(spread.median) + suffix, tag("small", spread.range)] if spread else ["–"]
    return tag("td", *content, class_="figure")


def _rows(summary: Summary, point: Point) -> Iterator[tuple[str, list[Spread | None], bool]]:
    """Each has a label and figures, and says whether they are ratios."""
    keys = summary.experiment.tabled
    for subject in summary.subjects:
        yield summary.label(subject), [summary.spread(subject, point, key) for key in keys], False
    for label, above, below in summary.ratios():
        yield label, [summary.ratio((above, point), (below, point), key) for key in keys], True
    baseline = point._replace(variant=summary.variants[0])
    for subject in summary.subjects if point != baseline else []:
        label = f"{summary.label(subject)}: {point.variant} ÷ {baseline.variant}"
        yield label, [summary.ratio((subject, point), (subject, baseline), key) for key in keys], True


def _figures(summary: Summary) -> Markup:
    bodies = []
    for point in summary.points:
        rows = [row for row in _rows(summary, point) if any(row[1])]
        case = tag("th", summary.describe(point), rowspan=str(len(rows)))
        lines = [
            tag(
                "tr",
                "" if index else case,
                tag("td", label),
                *(_figure(spread, "×" if is_ratio else "") for spread in spreads),
                class_="ratio" if is_ratio else "measured",
            )
            for index, (label, spreads, is_ratio) in enumerate(rows)
        ]
        bodies.append(tag("tbody", *lines))
    headings = [tag("th", LABELS[key], class_="figure") for key in summary.experiment.tabled]
    return _table([tag("th", "Case"), tag("th", "Target"), *headings], bodies, "figures")


def _legend(summary: Summary) -> Markup:
    entries = (
        tag(
            "span",
            tag("i", style=f"color: {each.colour}", class_="pale" if each.is_pale else "full"),
            each.label,
        )
        for each in plots.all_series(summary)
    )
    return tag("div", *entries, class_="legend")


def _experiment(results: Results, name: str) -> Markup:
    summary = Summary(results, name)
    experiment = summary.experiment
    parts = [
        tag("h2", experiment.title),
        tag("p", experiment.method),
        _notes(results.experiments[name].notes),
    ]
    if summary.points:
        loads = tag("ul", *(tag("li", load) for load in summary.loads()))
        parts += [_legend(summary), tag("div", *map(Markup, plots.draw(summary)), class_="plots")]
        parts += [_figures(summary), tag("details", tag("summary", "The load of each case"), loads)]
    else:
        parts.append(tag("p", "Nothing was measured."))
    reference = f"For reference only, from other hardware and not comparable. {experiment.reference}"
    return tag("section", *parts, tag("p", reference, class_="quiet"), id=name)


def _facts(title: str, columns: dict[str, dict[str, str]]) -> Markup:
    def cell(text: str) -> Markup:
        return tag("td", tag("details", tag("summary", "Show"), text) if text.startswith('{"') else text)

    bodies = (
        tag("tbody", tag("tr", tag("th", name), *(cell(facts.get(name, "–")) for facts in columns.values())))
        for name in distinct(name for facts in columns.values() for name in facts)
    )
    return _table([tag("th", heading) for heading in (title, *columns)], bodies, "facts")


def _set_up(results: Results) -> Markup:
    return tag(
        "section",
        tag("h2", "Hardware and settings"),
        _facts("Settings", {"": results.settings}),
        _facts("Targets", results.targets),
        _facts("Initiators", {"": results.initiators}),
        _facts("Machines", results.machines),
        id="set-up",
    )


def render(results: Results) -> str:
    title = f"NVMe/{results.settings.get('Transport', 'TCP')} performance: {', '.join(results.targets)}"
    links = [
        tag("a", Summary(results, name).experiment.title, href=f"#{name}") for name in results.experiments
    ]
    reading = (
        "Bars, lines and large figures are medians. Dots, bands and small figures show the spread, from the"
        " least to the most. The targets took turns in each round, and ratios are taken within a round. A ratio"
        " whose range includes 1 shows no clear difference."
    )
    body = tag(
        "body",
        tag("h1", title),
        tag(
            "p", f"{results.started} · rounds: {results.rounds} · {results.seconds:g} s a run", class_="quiet"
        ),
        tag("p", f"Incomplete: {results.stopped_by}", class_="stopped") if results.stopped_by else "",
        tag("p", reading),
        _notes(results.notes),
        tag("nav", *links, tag("a", "Hardware and settings", href="#set-up")),
        *(_experiment(results, name) for name in results.experiments),
        _set_up(results),
    )
    head = tag(
        "head",
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'),
        tag("title", title),
        tag("style", Markup(Path(__file__).with_name("page.css").read_text())),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"
