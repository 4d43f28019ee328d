"""python -m benchmarks.report: prints what `benchmarks.run` measured, as the tables of docs/speed.md."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any, TextIO

import click

from benchmarks import tables
from benchmarks.tables import Cell
from benchmarks.workers import Row

PEERS = ("frontend", "eager", "compiled")
ENTRANTS = ("ours", "cudnn_alone", *PEERS)


def figure(row: Row, entrant: str, key: str) -> Any:
    return row.get(entrant, {}).get(key)


def speedup(row: Row, peers: Sequence[str] = PEERS) -> float | None:
    """The time of the fastest of `peers` over ours."""
    ours = figure(row, "ours", "us")
    times = [time for peer in peers if (time := figure(row, peer, "us"))]
    return min(times) / ours if ours and times else None


def _name(row: Row) -> str:
    return f"{row['name']} (**not right**)" if figure(row, "ours", "faults") else row["name"]


def _cudnn_alone(row: Row) -> Cell:
    time = figure(row, "cudnn_alone", "us")
    if time and "generated" in figure(row, "cudnn_alone", "backends"):
        return f"{tables.text(time)}†"
    return time


def backend(row: Row) -> Cell:
    steps = figure(row, "ours", "backends")
    if not steps:
        return None
    if len(steps) == 1:
        return "cuDNN" if "cudnn" in steps else "generated"
    return f"{steps['cudnn']} cuDNN, {steps['generated']} generated"


_COLUMNS: dict[str, Callable[[Row], Cell]] = {
    "Graph": _name,
    "Floor": partial(figure, entrant="ours", key="floor_us"),
    **{peer.title(): partial(figure, entrant=peer, key="us") for peer in PEERS},
    "cuDNN alone": _cudnn_alone,
    "Ours": partial(figure, entrant="ours", key="us"),
    "Backend": backend,
    "Best peer / ours": speedup,
}


def speed_line(row: Row, titles: Sequence[str] = tuple(_COLUMNS)) -> str:
    return tables.line(*(_COLUMNS[title](row) for title in titles))


def speed_table(rows: Sequence[Row]) -> Iterator[str]:
    """The largest lead comes first. A column with no figure is left out."""
    titles = [title for title, cell in _COLUMNS.items() if any(cell(row) is not None for row in rows)]
    yield tables.heading(titles, words=["Backend"])
    for row in sorted(rows, key=lambda row: -(speedup(row) or 0)):
        yield speed_line(row, titles)
    if ratios := [ratio for ratio in map(speedup, rows) if ratio]:
        yield f"\nThe geometric mean of the last column is {geometric_mean(ratios):.2f}."


_COSTS = {
    "Loading a plan and binding it, ms": ("ours", "load_ms"),
    "The same for the first time in a process, on a busy machine, ms": ("ours", "first_load_ms"),
    "The host's time for a bound call, µs": ("ours", "host_us"),
    "The host's time for the frontend's `execute`, µs": ("frontend", "host_us"),
    "The separator's device time, µs": ("separator", "us"),
}


def cost_table(rows: Sequence[Row]) -> Iterator[str]:
    yield tables.heading(["Cost", "Least", "Most"])
    for title, (entrant, key) in _COSTS.items():
        if values := [value for row in rows if (value := figure(row, entrant, key))]:
            yield tables.line(title, min(values), max(values))


def problems(row: Row, entrants: Sequence[str] = ENTRANTS) -> Iterator[str]:
    """Why a figure is missing, or a result is not right."""
    if "error" in row:
        yield f"{row['name']}: {row['error']}"
    for entrant in entrants:
        if error := figure(row, entrant, "error"):
            yield f"{row['name']}, {entrant}: {error}"
        for output, fault in (figure(row, entrant, "faults") or {}).items():
            yield f"{row['name']}, {entrant}: output {output!r} is not right: {fault}"


def report(rows: Sequence[Row]) -> str:
    """What went wrong, then the tables of each folder of graphs."""
    lines = [f"- {problem}" for row in rows for problem in problems(row)]
    for folder in dict.fromkeys(row["folder"] for row in rows):
        own = [row for row in rows if row["folder"] == folder]
        lines += ["", f"## {folder}", "", *speed_table(own), "", *cost_table(own)]
    return "\n".join(lines)


@click.command()
@click.argument("results", nargs=-1, required=True, type=click.File())
def main(results: tuple[TextIO, ...]) -> None:
    """Prints the tables of RESULTS, files that `benchmarks.run --json` wrote."""
    click.echo(report([row for file in results for row in json.load(file)["graphs"]]))


if __name__ == "__main__":
    main()
