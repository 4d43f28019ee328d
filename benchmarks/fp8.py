"""python -m benchmarks.fp8: FP8 products with a scale for each row and each column, against `torch._scaled_mm`."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
import torch
from torch import Tensor

import cudnn_compile
from benchmarks import plans, report, tables
from benchmarks.buffers import Buffers
from benchmarks.documents import Document, linear_weight, matmul, pointwise, write_graphs
from benchmarks.entrants import Entrants, Entry, Setting, plan_figures, plan_loop
from benchmarks.measure import measure
from benchmarks.workers import Job, Row, run_jobs

ROWS = (16, 64, 256, 1024, 4096, 8192)
WEIGHTS = {"up": (4096, 14336), "down": (14336, 4096)}  # the inputs and outputs of Llama-3-8B's MLP projections

_PEERS = {"scaled_mm": "`_scaled_mm`", "fast_accum": "`use_fast_accum`"}
_TITLES = {**_PEERS, "ours": "Ours"}
_TIMEOUT_S = 60


def scaled_product(name: str, rows: int, inputs: int, outputs: int) -> Document:
    return {
        "name": name,
        "io_data_type": "BFLOAT16",
        "intermediate_data_type": "FLOAT",
        "tensors": {
            "a": {"dim": [rows, inputs], "data_type": "FP8_E4M3"},
            "b": {**linear_weight(inputs, outputs), "data_type": "FP8_E4M3"},
            "row_scale": {"dim": [rows, 1], "data_type": "FLOAT"},
            "column_scale": {"dim": [1, outputs], "data_type": "FLOAT"},
        },
        "nodes": [
            matmul("a", "b", result="product"),
            pointwise("MUL", "product", "row_scale", result="scaled"),
            pointwise("MUL", "scaled", "column_scale", result="y"),
        ],
        "outputs": ["y"],
    }


def documents() -> Iterator[Document]:
    for weight, sizes in WEIGHTS.items():
        for rows in ROWS:
            yield scaled_product(f"fp8_{weight}_{rows}", rows, *sizes)


def _relative_error(result: Tensor, buffers: Buffers) -> float:
    """The norm of the error over the norm of the result in float64."""
    exact = buffers["a"].double() @ buffers["b"].double() * buffers["row_scale"] * buffers["column_scale"]
    return float((result.double() - exact).norm() / exact.norm())


def _scaled_mm(setting: Setting, *, fast: bool) -> Entry:
    def product(buffers: Buffers) -> Tensor:
        operands = (buffers[name] for name in ("a", "b", "row_scale", "column_scale"))
        return torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=fast)

    first = setting.copies[0]
    with setting.turn():
        loop = setting.timer.loop([partial(product, buffers) for buffers in setting.copies])
        return loop, {"relative_error": _relative_error(product(first), first)}


def _ours(setting: Setting) -> Entry:
    first = setting.copies[0]
    with setting.turn():
        first["y"].fill_(torch.nan)  # shows any element that is never written
        plan = cudnn_compile.load(setting.plans["ours"])
        loop = plan_loop(setting, plan)
        return loop, {**plan_figures(plan), "relative_error": _relative_error(first["y"], first)}


ENTRANTS: Entrants = {
    "scaled_mm": partial(_scaled_mm, fast=False),
    "fast_accum": partial(_scaled_mm, fast=True),
    "ours": _ours,
}


def _heading() -> str:
    ratios = [f"{title} / ours" for title in _PEERS.values()]
    errors = [f"Error: {title}" for title in _TITLES.values()]
    return tables.heading(["Graph", *_TITLES.values(), *ratios, *errors, "Engines"], words=["Engines"])


def table_line(row: Row) -> str:
    times = [report.figure(row, entrant, "us") for entrant in _TITLES]
    ratios = [report.speedup(row, [peer]) for peer in _PEERS]
    errors = [report.figure(row, entrant, "relative_error") for entrant in _TITLES]
    error_cells = [None if error is None else f"{error:.2e}" for error in errors]
    return tables.line(row["name"], *times, *ratios, *error_cells, report.figure(row, "ours", "engines"))


@click.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--plans",
    "kept",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the plans in this folder. Those that it holds are not compiled again.",
)
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def main(kept: Path | None, options: tuple[str, ...]) -> None:
    """Prints times in microseconds, and errors relative to float64. OPTIONS go to `cudnn-compile compile`."""
    failed = False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        scratch = Path(temporary)
        folder = kept or scratch
        names = plans.plan_names(write_graphs(documents(), scratch))
        plans.compile_missing(names, folder, options)
        jobs = [
            Job(path, tuple(ENTRANTS), {"ours": folder / f"{name}.plan"}, scratch, _TIMEOUT_S)
            for path, name in names.items()
        ]
        click.echo(_heading())
        for row in run_jobs(partial(measure, entrants=ENTRANTS), jobs, len(jobs)):
            click.echo(table_line(row))
            for problem in report.problems(row, tuple(ENTRANTS)):
                click.echo(problem, err=True)
                failed = True
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
