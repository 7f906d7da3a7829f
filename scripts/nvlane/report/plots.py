"""An experiment's plots, as SVG. Only this file needs matplotlib."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .experiments import EXPERIMENTS, LATENCIES
from .summary import LABELS, Point, Spread, Subject, Summary, number

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
INK = "#1c2430"
LABELLED_BARS_MAX = 4
PLATE = {"boxstyle": "round,pad=0.2", "facecolor": "white", "linewidth": 0, "alpha": 0.9}
STYLE = {
    "svg.fonttype": "none",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a93a0",
    "axes.axisbelow": True,
    "grid.color": "#e3e7ec",
}


@dataclass(frozen=True)
class Series:
    subject: Subject
    variant: str
    label: str
    colour: str
    is_pale: bool


Curves = dict[Series, list[Spread | None]]


def all_series(summary: Summary) -> list[Series]:
    """A subject has one colour throughout the page. Of two variants, the baseline is pale."""
    return [
        Series(
            subject,
            variant,
            ", ".join(part for part in (summary.label(subject), variant) if part),
            COLOURS[summary.all_subjects.index(subject) % len(COLOURS)],
            variant != summary.variants[-1],
        )
        for subject in summary.subjects
        for variant in summary.variants
    ]


def _short(value: float, _position: object = None) -> str:
    for size, suffix in (1e6, "M"), (1e3, "k"):
        if value >= 999.5 * size / 1000:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def _whole(value: float, _position: object) -> str:
    return f"{value:,.10g}"


def _draw_bars(axes: Any, curves: Curves, places: int) -> None:
    width = 0.8 / len(curves)
    for index, (series, spreads) in enumerate(curves.items()):
        for place, spread in enumerate(spreads):
            if not spread:
                continue
            x, values = place - 0.4 + width * (index + 0.5), spread.values
            axes.bar(
                x, spread.median, width * 0.88, color=series.colour, alpha=0.4 if series.is_pale else 0.9
            )
            axes.plot([x] * len(values), values, color=INK, linewidth=0.8, marker="o", markersize=2.5)
            if len(curves) * places <= LABELLED_BARS_MAX:
                text = _short(spread.median) if spread.median >= 1e5 else number(spread.median)
                axes.annotate(
                    text, (x, 0), (0, 6), textcoords="offset points", ha="center", size=8, bbox=PLATE
                )
    margin = 0.75 if places == 1 and len(curves) <= 2 else 0.5
    axes.set_xlim(-margin, places - 1 + margin)


def _draw_lines(axes: Any, curves: Curves, xs: list[float], joined: int) -> None:
    """Places from `joined` on are not part of the scale, and stand alone."""
    for series, spreads in curves.items():
        style = {"color": series.colour, "marker": "o", "markersize": 4.5}
        if series.is_pale:
            style |= {"linestyle": "--", "markerfacecolor": "white"}
        known = [(x, spread) for x, spread in zip(xs, spreads, strict=True) if spread]
        for part in (
            [each for each in known if each[0] in xs[:joined]],
            [each for each in known if each[0] in xs[joined:]],
        ):
            places = [x for x, _ in part]
            lows, highs = [min(each.values) for _, each in part], [max(each.values) for _, each in part]
            axes.plot(places, [each.median for _, each in part], **style)
            axes.fill_between(places, lows, highs, color=series.colour, alpha=0.12, linewidth=0)
            axes.vlines(places, lows, highs, color=series.colour, linewidth=0.8)


def _panel(title: str, x_label: str, y_label: str) -> Any:
    axes = Figure(figsize=(3.7, 2.9), layout="constrained").add_subplot()
    axes.set_title(title, loc="left", size=10, weight="bold")
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(axis="y")
    return axes


def _svg(axes: Any) -> str:
    output = io.StringIO()
    axes.figure.savefig(output, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = output.getvalue()
    # Groups are numbered alike in every plot, and a page's ids must be unique.
    return re.sub(r'<g id="[^"]*"', "<g", text[text.index("<svg") :])


def _percentile_panel(summary: Summary, workload: str) -> Any:
    axes = _panel(workload, "", "Latency (µs), logarithmic")
    keys = [key for key in LATENCIES if key != "mean_us"]
    curves = {
        series: [summary.spread(series.subject, Point(workload, "", ""), key) for key in keys]
        for series in all_series(summary)
    }
    _draw_lines(axes, curves, list(range(len(keys))), len(keys))
    axes.set_xticks(range(len(keys)), [LABELS[key].split()[0] for key in keys])
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    axes.yaxis.set_major_formatter(FuncFormatter(_whole))
    axes.yaxis.set_minor_formatter(NullFormatter())
    return axes


def _metric_panel(summary: Summary, workload: str, key: str) -> Any:
    steps = summary.steps
    title = "1 MiB writer" if key == "bulk_mib_s" else workload
    axes = _panel(title, summary.experiment.axis, LABELS[key].replace(" (µs)", " latency (µs)"))
    curves = {
        series: [summary.spread(series.subject, Point(workload, step, series.variant), key) for step in steps]
        for series in all_series(summary)
    }
    xs: list[float] = [int(step) for step in steps if step.isdecimal()]
    if (joined := len(xs)) > 2:
        xs += [xs[-1] * (1.25 + index / 4) for index in range(len(steps) - joined)]
        _draw_lines(axes, curves, xs, joined)
    else:
        xs = list(range(len(steps)))
        _draw_bars(axes, curves, len(steps))
    axes.set_xticks(xs, steps)
    axes.tick_params(axis="x", length=0)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.03)
    axes.yaxis.set_major_formatter(FuncFormatter(_whole if key in LATENCIES else _short))
    return axes


def _panels(summary: Summary) -> Iterator[Any]:
    is_latency = summary.experiment is EXPERIMENTS["latency"]
    for column in range(len(summary.experiment.plotted)):
        for workload in summary.workloads:
            if is_latency and column:
                yield _percentile_panel(summary, workload)
            else:
                yield _metric_panel(summary, workload, summary.headline(workload)[column])


def draw(summary: Summary) -> list[str]:
    plots = []
    # A $ in a name is no formula, and the browser has the glyphs that matplotlib's font lacks.
    with matplotlib.rc_context({**STYLE, "text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        for index, axes in enumerate(_panels(summary)):
            with matplotlib.rc_context({"svg.hashsalt": f"{summary.experiment.title} {index}"}):
                plots.append(_svg(axes))
    return plots
