"""Plans as text and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cudnn_compile.cli.reports import plural
from cudnn_compile.diagnostics import UsageError
from cudnn_compile.ir import Tensor
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.steps import Step

_SHOWN_TRIALS = 4


def find_plans(paths: Sequence[Path]) -> list[Path]:
    """Each named file, and the plans in each named folder."""
    found = []
    for path in paths:
        inside = sorted(filter(plan_file.is_plan, path.iterdir())) if path.is_dir() else [path]
        if not inside:
            raise UsageError(f"{path} holds no plan")
        found += inside
    return found


def timing(time_us: float | None, floor_us: float) -> str:
    if time_us is None:
        return f"floor {floor_us:.1f} us"
    return f"{time_us:.1f} us, {floor_us / time_us:.0%} of the floor's speed ({floor_us:.1f} us)"


def total_us(plan: PlanFile) -> float | None:
    times = [step.time_us for step in plan.steps if step.time_us is not None]
    return sum(times) if plan.tuned and times else None


def summary(plan: PlanFile) -> str:
    time_us = total_us(plan)
    took = "untuned" if time_us is None else f"{time_us:.1f} us (floor {plan.floor_us:.1f})"
    return f"{plural(len(plan.steps), 'step')}, {took}"


def _tensor_json(tensor: Tensor) -> dict[str, Any]:
    fields = {key: value for key, value in asdict(tensor).items() if key not in ("dtype", "value")}
    return {**fields, "data_type": tensor.dtype.name}


def step_json(step: Step) -> dict[str, Any]:
    plain = {key: getattr(step, key) for key in ("kind", "engine", "nodes", "finished", "time_us", "floor_us")}
    return {**plain, "launches": len(step.launches), "candidates": [asdict(trial) for trial in step.trials]}


def to_json(plan: PlanFile) -> dict[str, Any]:
    keys = ("device", "cudnn_version", "libraries", "tuned", "verified", "params", "settings", "floor_us")
    return {
        "name": plan.name,
        "format_version": plan.format_version,
        **{key: getattr(plan, key) for key in keys},
        "workspace_bytes": plan.workspace.size,
        "tensors": {tensor.name: _tensor_json(tensor) for tensor in plan.tensors},
        "steps": [step_json(step) for step in plan.steps],
    }


def step_lines(steps: Sequence[Step], *, everything: bool = False) -> Iterator[str]:
    for number, step in enumerate(steps, 1):
        waiting = "" if step.finished else ", until a GPU lists cuDNN's engines"
        yield f"  step {number}: {', '.join(step.nodes)}"
        yield f"    {step.engine} ({step.kind}{waiting}): {timing(step.time_us, step.floor_us)}"
        shown = step.trials if everything else step.trials[:_SHOWN_TRIALS]
        for trial in shown:
            took = "" if trial.time_us is None else f"{trial.time_us:.1f} us, "
            yield f"    beat {trial.engine}: {took}{trial.lost}"
        if len(shown) < len(step.trials):
            yield f"    and {len(step.trials) - len(shown)} more, which `inspect --all` lists"


def tensor_line(tensor: Tensor) -> str:
    shape = "" if tensor.role == "scalar" else f" {list(tensor.dim)}, strides {list(tensor.stride)}"
    return f"{tensor.role} {tensor.name}: {tensor.dtype}{shape}" + f", alias of {tensor.alias}" * bool(tensor.alias)


def state(plan: PlanFile) -> str:
    checked = f"{'tuned' if plan.tuned else 'untuned'}, {'verified' if plan.verified else 'not yet verified'}"
    return f"{checked}, for {plan.device} with cuDNN {plan.cudnn_version}"


def choices(plan: PlanFile) -> str:
    """The parameters and settings that it was compiled with."""
    chosen = (*plan.params.items(), *plan.settings.items())
    return ", ".join(f"{key}={value}" for key, value in chosen if value is not False and value not in (None, []))


def to_text(plan: PlanFile, *, everything: bool) -> str:
    lines = [f"{plan.name}: {state(plan)}", f"  {choices(plan)}", f"  workspace: {plan.workspace.size} bytes"]
    lines += (f"  {tensor_line(tensor)}" for tensor in plan.tensors)
    return "\n".join([*lines, *step_lines(plan.steps, everything=everything)])
