"""The main figures as one Markdown table."""

from __future__ import annotations

import re

from .results import Results
from .summary import LABELS, Spread, Summary, number


def _row(cells: list[str]) -> str:
    return (
        "| "
        + " | ".join(re.sub(r"[\\|<>*`\[\]&]", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
        + " |"
    )


def _median(spread: Spread | None) -> str:
    return number(spread.median) if spread else "–"


def _median_and_range(spread: Spread | None) -> str:
    return f"{_median(spread)} ({spread.range})" if spread and spread.range else _median(spread)


def table(results: Results) -> str:
    summaries = [Summary(results, name) for name in results.experiments]
    if not summaries:
        return ""
    subjects, ratios = summaries[0].all_subjects, summaries[0].ratios()
    columns = [*map(summaries[0].label, subjects), *(ratio.label for ratio in ratios)]
    caption = f"Medians of runs of {results.seconds:g} s; rounds: {results.rounds}."
    if ratios:
        caption += " Ratios are taken within each round: median (least–most)."
    if results.stopped_by:
        caption += " The test stopped early, so runs are missing."
    lines = [
        caption,
        "",
        _row(["Experiment", "Case", "Figure", *columns]),
        "|---" * 3 + "|--:" * len(columns) + "|",
    ]
    for summary in summaries:
        title = summary.experiment.title
        for point in summary.points:
            case = summary.describe(point)
            for key in summary.headline(point.workload):
                cells = [_median(summary.spread(subject, point, key)) for subject in subjects]
                cells += [
                    _median_and_range(summary.ratio((ratio.above, point), (ratio.below, point), key))
                    for ratio in ratios
                ]
                lines.append(_row([title, case, LABELS[key], *cells]))
                title = case = ""
    return "\n".join(lines)
