"""Turns the speed benchmark's figures into a table and a chart.

python -m tests.benchmarks.report FIGURES.json... [--servers OURS PEER...] [--chart CHART.svg]
"""

import argparse
import json
import math
import statistics
from html import escape
from pathlib import Path

from tests.benchmarks.workloads import SECONDS

_COLOURS = ("#0b5cad", "#d98a00", "#6b7480")
_BAR, _AXIS, _PIXELS_PER_DOUBLING = 14, 230, 150


def ratios(name, ours, theirs):
    """One for each round, since both had the same prompts in it. Above 1, ours is faster."""
    return [b / a if name in SECONDS else a / b for a, b in zip(ours, theirs, strict=True)]


def interval(values):
    """Where the true median lies, with 95% confidence and whatever the distribution. Under 9 values, their range."""
    values, count = sorted(values), len(values)
    dropped = 0
    while 2 * sum(math.comb(count, below) for below in range(dropped + 2)) / 2**count <= 0.05:
        dropped += 1
    return values[dropped], values[-1 - dropped]


def pooled(runs):
    """Several runs' figures as one. A workload that is in more than one must have the same servers in each."""
    merged = {}
    for run in runs:
        for name, figures in run.items():
            known = merged.setdefault(name, {label: [] for label in figures})
            if known.keys() != figures.keys():
                raise SystemExit(f"The runs of {name} have different servers. Report them apart.")
            for label, rounds in figures.items():
                known[label] += rounds
    return merged


def only(labels, run):
    """Those servers' figures, in the workloads that all of them ran."""
    return {
        name: {label: figures[label] for label in labels}
        for name, figures in run.items()
        if figures.keys() >= set(labels)
    }


def table(results):
    first, *others = next(iter(results.values()))
    headings = ["Workload", "Rounds", first, *(f"vs {label}" for label in others)]
    rows = [headings, ["---"] * len(headings)]
    for name, figures in results.items():
        ours, unit = figures[first], "{:.3f} s" if name in SECONDS else "{:.1f} tok/s"
        row = [name, str(len(ours)), unit.format(statistics.median(ours))]
        for label in others:
            each = ratios(name, ours, figures[label]) if label in figures else None
            row.append(
                "{:.2f} ({:.2f} to {:.2f})".format(statistics.median(each), *interval(each))
                if each
                else ""
            )
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(results):
    """Bars from 1 on a logarithmic scale, so that a loss shows as plainly as a win."""
    first, *others = next(iter(results.values()))
    parts, top = ['<text x="10" y="20" font-weight="bold">How many times as fast as:</text>'], 40
    for position, (label, colour) in enumerate(zip(others, _COLOURS, strict=False)):
        parts.append(
            f'<text x="{_AXIS + 90 * position}" y="20" fill="{colour}">■ {escape(label)}</text>'
        )
    for name, figures in results.items():
        parts.append(f'<text x="10" y="{top + _BAR * len(others) / 2 + 4}">{name}</text>')
        for label, colour in zip(others, _COLOURS, strict=False):
            if label not in figures:
                continue
            ratio = statistics.median(ratios(name, figures[first], figures[label]))
            left, right = sorted((_AXIS, round(_AXIS + _PIXELS_PER_DOUBLING * math.log2(ratio))))
            parts.append(
                f'<rect x="{left}" y="{top}" width="{right - left}" height="{_BAR - 2}" fill="{colour}"/>'
            )
            parts.append(
                f'<text x="{right + 5}" y="{top + 10}" font-size="11" fill="{colour}">{ratio:.2f}</text>'
            )
            top += _BAR
        top += 10
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{top}" font-family="sans-serif" font-size="13">'
    frame = f'<rect width="100%" height="100%" fill="white"/><path d="M{_AXIS} 34V{top - 6}" stroke="black"/>'
    return "\n".join([head, frame, *parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "figures", type=Path, nargs="+", help="what speed --json wrote, for one model"
    )
    parser.add_argument("--servers", nargs="+", help="compare the first of these with the others")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in options.figures]
    merged = pooled(only(options.servers, run) if options.servers else run for run in runs)
    print(table(merged))
    if options.chart:
        options.chart.write_text(chart(merged))
