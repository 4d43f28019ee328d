"""python -m benchmarks.chart: draws the figures that `benchmarks.run` or `benchmarks.models` wrote as JSON."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TextIO

import click
import matplotlib
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks import report
from benchmarks.models import table
from benchmarks.report import figure, speedup
from benchmarks.workers import Row

_PEER_STYLES = {
    "frontend": ("cudnn-frontend", "o", "#009e73"),
    "eager": ("PyTorch eager", "s", "#e69f00"),
    "compiled": ("torch.compile", "^", "#d55e00"),
    "default": ("torch.compile", "^", "#d55e00"),
    "max_autotune": ("with max-autotune", "D", "#009e73"),
}
_AHEAD, _BEHIND = "#9ecae9", "#bdbdbd"


def draw(rows: list[Row], peers: Sequence[str], is_right: Callable[[Row], bool]) -> Figure:
    """A bar for each plan's speed and a mark for each peer's, as multiples of the fastest peer's.

    The bar of a loss is grey. A row that lacks our time or every peer's keeps its place, with no bar.
    """
    rows = sorted(rows, key=lambda row: speedup(row, peers) or 0)
    ratios = [speedup(row, peers) or 0 for row in rows]
    chart = Figure(figsize=(8, 1.6 + 0.3 * len(rows)), layout="constrained")
    axes = chart.subplots()
    names = [row["name"] + (" (not right)" if figure(row, "ours", "us") and not is_right(row) else "") for row in rows]
    axes.barh(range(len(rows)), ratios, 0.7, color=[_AHEAD if ratio >= 1 else _BEHIND for ratio in ratios])
    for y, ratio in enumerate(ratios):  # past 1, where no mark is
        text = f"{ratio:.2f}" if ratio else "not measured"
        axes.annotate(text, (max(ratio, 1), y), xytext=(10, 0), textcoords="offset points", va="center")
    legend: list[Artist] = [Patch(color=_AHEAD, label="cudnn-compile")]
    for peer in peers:
        label, marker, color = _PEER_STYLES[peer]
        marks = [(ratios[y] / lead, y) for y, row in enumerate(rows) if (lead := speedup(row, [peer]))]
        if marks:
            legend.append(axes.scatter(*zip(*marks, strict=True), marker=marker, color=color, label=label, zorder=3))
    axes.axvline(1, color="#555555", linewidth=0.8)
    axes.set_yticks(range(len(rows)), names, parse_math=False)
    axes.set(xlabel="Speed relative to the fastest peer (higher is faster)", title=rows[-1]["device"])
    axes.margins(x=0.12, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    chart.legend(handles=legend, loc="outside lower center", ncols=4, frameon=False)
    return chart


@click.command()
@click.argument("results", type=click.File())
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The SVG file.")
def main(results: TextIO, output: Path) -> None:
    """Draws RESULTS: the workloads of `benchmarks.models --json`, or the first folder of `benchmarks.run --json`."""
    measured = json.load(results)
    if "workloads" in measured:
        rows, peers, is_right = measured["workloads"], table.PEERS, table.is_right
    else:
        rows = [row for row in measured["graphs"] if row["folder"] == measured["graphs"][0]["folder"]]
        peers, is_right = report.PEERS, lambda row: not figure(row, "ours", "faults")
    if not any(speedup(row, peers) for row in rows):
        raise click.ClickException(f"nothing in {results.name} has both our time and a peer's")
    with matplotlib.rc_context({"svg.hashsalt": "chart", "svg.fonttype": "none"}):  # the same figures, the same file
        draw(rows, peers, is_right).savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main()
