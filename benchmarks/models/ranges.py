"""python -m benchmarks.models.ranges: one plan at random sizes, beside static plans and Inductor's dynamic mode."""

import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import click
import torch

import cudnn_compile
from benchmarks import tables, timing
from benchmarks.models import varying
from benchmarks.models.accuracy import Results, errors, judge, results_in_float, step_of
from benchmarks.models.varying import RANGED, Dim
from benchmarks.workers import Row
from cudnn_compile.files import write_atomically

_TIMING_S = 0.1  # at each size
Step = Callable[[], Results]


class _Contest:
    """One model on the GPU, with its plan. Every plan is built from an empty cache."""

    def __init__(self, name: str, has_inductor: bool) -> None:
        self.model = RANGED[name]()
        self._graph = varying.imported(self.model)
        self._stored = varying.stored_tensors(self._graph, timing.DEVICE)
        self._plan, self.build_s = self._build(self._graph.document)
        self._module = self.model.module.to(timing.DEVICE)
        options = {"freezing": name.startswith("bert")}
        self._peer = (
            torch.compile(self._module, dynamic=True, fullgraph=True, options=options) if has_inductor else None
        )

    def _build(self, document: Mapping[str, Any]) -> tuple[Any, float]:
        torch.cuda.empty_cache()
        start = time.perf_counter()
        plan = cudnn_compile.compile(document, cache=False)
        seconds = time.perf_counter() - start
        return plan.with_weights(self._stored), seconds

    def _step(self, plan: Any, inputs: tuple[torch.Tensor, ...], dim: Dim) -> Step:
        """It writes the caches in place."""
        setting = varying.setting_of(self._graph, dim) if plan.ranges else {}
        arrays = self._stored | varying.arguments_of(self._graph, inputs)
        for name, tensor in plan.tensors_at(**setting).items():
            if tensor.alias:
                arrays[name] = arrays[tensor.alias]
            elif tensor.role == "output":
                dtype = getattr(torch, tensor.dtype.array_name)
                arrays[name] = output = torch.empty_strided(
                    tensor.dim, tensor.stride, dtype=dtype, device=timing.DEVICE
                )
        given = {name: arrays[name] for name in plan.tensors}

        def step() -> Results:
            plan.execute(given)
            return {"output": output}

        return step

    def measure(self, dim: Dim, has_static: bool) -> Row:
        with torch.device(timing.DEVICE):
            inputs = self.model.inputs(dim)
        exact = results_in_float(self._module, inputs, trains=False)
        eager = errors(step_of(self._module, self._module, inputs, trains=False)(), exact)
        row: Row = {"dim": list(dim)}
        steps = {"ours": self._step(self._plan, inputs, dim)}
        if has_static:
            static, row["static_build_s"] = self._build(varying.static_document(self._graph, dim))
            steps["static"] = self._step(static, inputs, dim)
        if self._peer is not None:
            steps["inductor"] = step_of(self._module, self._peer, inputs, trains=False)
        for entrant, step in steps.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            results = step()
            first_call_ms = 1e3 * (time.perf_counter() - start)
            row[entrant] = {"first_call_ms": first_call_ms, "accuracy": judge(errors(results, exact), eager, exact)}
        loops = {entrant: timing.CapturedLoop([step], 1, None) for entrant, step in steps.items()}
        medians = timing.median_us(list(loops.values()), _TIMING_S)
        for entrant, loop in loops.items():
            row[entrant]["us"] = medians[loop]
        if has_static:
            static.close()  # a plan that was captured stays until then
        return row


def spread(dims: Sequence[Dim], count: int) -> set[Dim]:
    """The middle one of each of `count` equal parts."""
    return {dims[(2 * part + 1) * len(dims) // (2 * count)] for part in range(count)}


def _line(row: Row) -> str:
    times = (row.get(entrant, {}).get("us") for entrant in ("ours", "static", "inductor"))
    accuracy = row["ours"]["accuracy"]
    name = " x ".join(map(str, row["dim"])) + ("" if accuracy["right"] else " (**not right**)")
    return tables.line(name, *times, accuracy["error"], row["ours"]["first_call_ms"], row.get("static_build_s"))


def summary(name: str, build_s: float, rows: Sequence[Row]) -> str:
    lines = [f"{name}: the plan with ranges took {build_s:.1f} s to build."]
    if builds := [row["static_build_s"] for row in rows if "static_build_s" in row]:
        lines.append(f"That is {build_s / geometric_mean(builds):.2f} times a static plan's geometric mean.")
    for peer in ("static", "inductor"):
        if ratios := [row[peer]["us"] / row["ours"]["us"] for row in rows if peer in row]:
            mean = geometric_mean(ratios)
            lines.append(
                f"{peer} / ours: {mean:.2f} over {len(ratios)} sizes, from {min(ratios):.2f} to {max(ratios):.2f}."
            )
    return "\n".join(lines)


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, type=click.Choice(list(RANGED)))
@click.option("--sizes", default=30, type=click.IntRange(1), help="How many random sizes to run.")
@click.option(
    "--static", default=4, type=click.IntRange(0), help="How many of them get a static plan, which is slow to build."
)
@click.option("--no-inductor", is_flag=True, help="Leave out torch.compile(dynamic=True).")
@click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write every figure here, as it comes."
)
def main(models: tuple[str, ...], sizes: int, static: int, no_inductor: bool, json_path: Path | None) -> None:
    """Times MODELS (by default smollm and bert_base) on the GPU. Exits with status 1 unless ours are right."""
    timing.set_up_process()
    figures: dict[str, Any] = {}
    for name in models or ("smollm", "bert_base"):
        contest, rows = _Contest(name, not no_inductor), list[Row]()
        figures[name] = {"device": torch.cuda.get_device_name(), "build_s": contest.build_s, "sizes": rows}
        dims = varying.random_dims(contest.model, sizes)
        click.echo(
            tables.heading([name, "Ours", "Static", "Inductor", "Error / eager's", "First call, ms", "Static build, s"])
        )
        for dim in dims:
            rows.append(contest.measure(dim, dim in spread(dims, static)))
            click.echo(_line(rows[-1]))
            if json_path:
                write_atomically(json_path, json.dumps(figures, indent=1).encode())
        click.echo(f"\n{summary(name, contest.build_s, rows)}\n")
        torch.compiler.reset()
    sys.exit(0 if all(row["ours"]["accuracy"]["right"] for each in figures.values() for row in each["sizes"]) else 1)


if __name__ == "__main__":
    main()
