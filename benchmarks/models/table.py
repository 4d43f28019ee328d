"""The table of what `benchmarks.models` measured."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean

from benchmarks import report, tables
from benchmarks.report import figure
from benchmarks.tables import Cell
from benchmarks.workers import Row

COMPILED = ("default", "max_autotune")
PEERS = ("eager", *COMPILED)

speedup = partial(report.speedup, peers=PEERS)


def is_right(row: Row) -> bool:
    return bool((figure(row, "ours", "accuracy") or {}).get("right"))


def _compiled_us(row: Row) -> Cell:
    return min(filter(None, (figure(row, mode, "us") for mode in COMPILED)), default=None)


def _ours_over_default(row: Row, key: str) -> Cell:
    ours, theirs = figure(row, "ours", key), figure(row, "default", key)
    return ours / theirs if ours and theirs else None


_COLUMNS: dict[str, Callable[[Row], Cell]] = {
    "Workload": lambda row: row["name"] if is_right(row) else f"{row['name']} (**not right**)",
    "Floor": partial(figure, entrant="ours", key="floor_us"),
    "Eager": partial(figure, entrant="eager", key="us"),
    "Compiled": _compiled_us,
    "Ours": partial(figure, entrant="ours", key="us"),
    "Backend": report.backend,
    "Best peer / ours": speedup,
    "Error / eager's": lambda row: (figure(row, "ours", "accuracy") or {}).get("error"),
    "First call / default's": partial(_ours_over_default, key="first_call_s"),
    "Memory / default's": partial(_ours_over_default, key="peak_bytes"),
}


def line(row: Row) -> str:
    return tables.line(*(cell(row) for cell in _COLUMNS.values()))


def _remarks(row: Row) -> list[str]:
    remarks = [f"- {row['name']}: {row['error']}"] if "error" in row else []
    for entrant in ("ours", *PEERS):
        accuracy = figure(row, entrant, "accuracy")
        if error := figure(row, entrant, "error"):
            remarks.append(f"- {row['name']}, {entrant}: {error}")
        elif accuracy and not accuracy["right"]:
            remarks.append(
                f"- {row['name']}, {entrant}: its error is {accuracy['error']:.3g} times eager's, "
                f"and {accuracy['worst_error']:.3g} times in `{accuracy['worst_tensor']}`"
            )
    return remarks


def table(rows: Sequence[Row]) -> str:
    lines = [tables.heading(list(_COLUMNS), words=["Backend"]), *map(line, rows)]
    if speedups := list(filter(None, map(speedup, rows))):
        lines += [
            "",
            f"Over {len(speedups)} workloads, the geometric mean of the ratio is {geometric_mean(speedups):.2f}.",
        ]
    return "\n".join([*lines, "", *(remark for row in rows for remark in _remarks(row))]).strip()
