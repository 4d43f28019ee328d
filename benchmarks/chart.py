"""python -m benchmarks.chart: draws the figures that `benchmarks.run --json` wrote."""

import json
from pathlib import Path
from typing import TextIO

import click
import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import PEERS, figure, speedup
from benchmarks.workers import Row

_PEER_STYLES = {
    "frontend": ("cudnn-frontend", "o", "#009e73"),
    "eager": ("PyTorch eager", "s", "#e69f00"),
    "compiled": ("torch.compile", "^", "#d55e00"),
}


def draw(rows: list[Row]) -> Figure:
    """A bar for each plan's speed and a mark for each peer's, as multiples of the fastest peer's."""
    rows = sorted(rows, key=speedup)
    chart = Figure(figsize=(8, 1.6 + 0.3 * len(rows)), layout="constrained")
    axes = chart.subplots()
    names = [row["name"] + (" (not right)" if figure(row, "ours", "faults") else "") for row in rows]
    bars = axes.barh(range(len(rows)), list(map(speedup, rows)), 0.7, color="#9ecae9", label="cudnn-compile")
    axes.bar_label(bars, [f"{speedup(row):.2f}" for row in rows], padding=10)
    for peer in PEERS:
        label, marker, color = _PEER_STYLES[peer]
        marks = [(speedup(row) / speedup(row, [peer]), y) for y, row in enumerate(rows) if figure(row, peer, "us")]
        if marks:
            axes.scatter(*zip(*marks, strict=True), marker=marker, color=color, label=label, zorder=3)
    axes.axvline(1, color="#555555", linewidth=0.8)
    axes.set_yticks(range(len(rows)), names, parse_math=False)
    axes.set(xlabel="Speed relative to the fastest peer (higher is faster)", title=rows[0]["device"])
    axes.margins(x=0.12, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    chart.legend(loc="outside lower center", ncols=4, frameon=False)
    return chart


@click.command()
@click.argument("results", type=click.File())
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The SVG file.")
def main(results: TextIO, output: Path) -> None:
    """Draws the first folder of graphs in RESULTS, a file that `benchmarks.run --json` wrote."""
    measured = json.load(results)["graphs"]
    rows = [row for row in measured if speedup(row) and row["folder"] == measured[0]["folder"]]
    if not rows:
        raise click.ClickException(f"no graph in {results.name} has both our time and a peer's")
    with matplotlib.rc_context({"svg.hashsalt": "chart", "svg.fonttype": "none"}):  # the same figures, the same file
        draw(rows).savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main()
