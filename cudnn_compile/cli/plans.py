"""Plans as text and as JSON."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from cudnn_compile.cli import folding
from cudnn_compile.cli.reports import plural
from cudnn_compile.diagnostics import UsageError
from cudnn_compile.ir import Tensor
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.persistent import Persistent
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.steps import Step, Trial
from cudnn_compile.sizes import Band, with_each_size
from cudnn_compile.sizes.bands import show_setting

_SHOWN_TRIALS = 4


def find_plans(paths: Sequence[Path]) -> list[Path]:
    """Each named file, and the plans in each named folder."""
    found = []
    for path in paths:
        inside = sorted(filter(plan_file.has_plan_suffix, path.iterdir())) if path.is_dir() else [path]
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


def each_band(plan: PlanFile) -> list[PlanFile]:
    """A plan with ranges at the sizes that each of its bands is timed at."""
    return [plan.at(each.band.typical) for each in plan.bands]


def sizes_of(plan: PlanFile) -> dict[str, int]:
    """The values of the parameters that have ranges, in a plan that has them or was taken at one size."""
    band = plan.ranges or plan.band
    return {name: plan.params[name] for name in band.typical} if band else {}


def summary(plan: PlanFile) -> str:
    if plan.ranges:
        return f"{plural(len(plan.bands), 'band')}; at {show_setting(sizes_of(plan))}, {summary(plan.at())}"
    time_us = total_us(plan)
    if time_us and plan.persistent and plan.has_runs:
        time_us = plan.persistent.time_us
    took = "untuned" if time_us is None else f"{time_us:.1f} us (floor {plan.floor_us:.1f})"
    once = sum(step.once for step in plan.steps)
    preparation = f" and {once} to prepare weights" if once else ""
    inside = sum(run.step_count(plan.steps) for run in plan.persistent.runs) if plan.persistent else 0
    persistent = f" ({inside} in the persistent kernel)" if inside else ""
    return f"{plural(len(plan.steps) - once, 'step')}{persistent}{preparation}, {took}"


def _tensor_json(tensor: Tensor) -> dict[str, Any]:
    fields = {key: value for key, value in asdict(tensor).items() if key not in ("dtype", "value", "has_room")}
    return {**with_each_size(fields, repr), "data_type": tensor.dtype.name}


def band_json(band: Band) -> dict[str, Any]:
    bounds = {"measure": band.measure, "least": band.least_measure, "most": band.most_measure}
    return {"ranges": _bounds(band), **bounds, "timed_at": band.typical}


def _bounds(band: Band) -> dict[str, list[int]]:
    return {each.name: [each.low, each.high] for each in band.ranges}


def _ranges_json(plan: PlanFile) -> dict[str, Any]:
    def described(part: PlanFile) -> dict[str, Any]:
        assert part.band
        return {**band_json(part.band), "floor_us": part.floor_us, "steps": list(map(step_json, part.steps))}

    return {
        "ranges": _bounds(plan.ranges) if plan.ranges else {},
        "requires": list(map(str, plan.ranges.requires)) if plan.ranges else [],
        "bands": list(map(described, [plan] if plan.band else each_band(plan))),
    }


def step_json(step: Step) -> dict[str, Any]:
    plain = {key: getattr(step, key) for key in ("kind", "engine", "nodes", "finished", "once", "time_us", "floor_us")}
    return {**plain, "launches": len(step.launches), "candidates": [asdict(trial) for trial in step.trials]}


def _persistent_json(outcome: Persistent) -> dict[str, Any]:
    runs = [{"first_step": run.first + 1, "last_step": run.end} for run in outcome.runs]
    candidates = [asdict(trial) for trial in outcome.trials]
    return {"engine": outcome.engine, "time_us": outcome.time_us, "runs": runs, "candidates": candidates}


def to_json(plan: PlanFile) -> dict[str, Any]:
    keys = (
        "device",
        "cudnn_version",
        "needs_cudnn",
        "libraries",
        "tuned",
        "verified",
        "params",
        "settings",
        "floor_us",
    )
    return {
        "name": plan.name,
        "format_version": plan.format_version,
        **{key: getattr(plan, key) for key in keys},
        "workspace_bytes": plan.workspace.size,
        "tensors": {tensor.name: _tensor_json(tensor) for tensor in plan.tensors},
        "steps": [step_json(step) for step in plan.at().steps],
        **_ranges_json(plan),
        "persistent": plan.persistent and _persistent_json(plan.persistent),
    }


def best_cudnn_trial(step: Step) -> Trial | None:
    """At a step that cuDNN did not win: its fastest candidate or, if none was timed, its first reason."""
    if step.kind == "cudnn":
        return None
    trials = [trial for trial in step.trials if trial.engine.startswith("cudnn")]
    return min(trials, key=lambda trial: math.inf if trial.time_us is None else trial.time_us, default=None)


def _main_trials(step: Step) -> Sequence[Trial]:
    """The first few trials, and cuDNN's best."""
    first, cudnn_trial = step.trials[:_SHOWN_TRIALS], best_cudnn_trial(step)
    return first if cudnn_trial is None or cudnn_trial in first else (*first, cudnn_trial)


def trial_line(trial: Trial, unit: str = "us") -> str:
    took = None if trial.time_us is None else f"{trial.time_us:.1f} {unit}"
    return f"{trial.engine}: {', '.join(filter(None, [took, trial.lost]))}"


class FoldedStep(NamedTuple):
    """A step that stands for its like in each copy of a block. Its nodes' names give the copies."""

    step: Step
    numbers: list[int]  # counted from 1

    @property
    def title(self) -> str:
        if len(self.numbers) == 1:
            return f"step {self.numbers[0]}"
        shown = self.numbers if len(self.numbers) <= 3 else [*self.numbers[:2], "...", self.numbers[-1]]
        return f"steps {', '.join(map(str, shown))} ({len(self.numbers)} alike)"


def folded_steps(steps: Sequence[Step], *, fold: bool) -> list[FoldedStep]:
    groups = [[position] for position in range(len(steps))]
    if fold:
        groups = folding.folds(steps, lambda step: (step.nodes, (step.engine, step.once, step.floor_us)))
    folded = []
    for group in groups:
        nodes = folding.each_joined(steps[position].nodes for position in group)
        times = [time_us for position in group if (time_us := steps[position].time_us) is not None]
        step = replace(steps[group[0]], nodes=tuple(nodes), time_us=sum(times) / len(times) if times else None)
        folded.append(FoldedStep(step, [position + 1 for position in group]))
    return folded


def folded_tensors(tensors: Sequence[Tensor], *, fold: bool) -> list[Tensor]:
    def describe(tensor: Tensor) -> tuple[list[str], Tensor]:
        return [tensor.name, tensor.alias or ""], replace(tensor, name="", alias=None, uid=None)

    if not fold:
        return list(tensors)
    folded = []
    for group in folding.folds(tensors, describe):
        name, alias = folding.each_joined(describe(tensors[position])[0] for position in group)
        folded.append(replace(tensors[group[0]], name=name, alias=alias or None))
    return folded


def _step_timing(step: Step, copies: int) -> str:
    if step.once:
        return "once, in `with_weights`"
    in_all = f"; {copies * step.time_us:.1f} us in all" if step.time_us is not None and copies > 1 else ""
    return timing(step.time_us, step.floor_us) + in_all


def step_lines(steps: Sequence[Step], *, everything: bool = False, fold: bool = True) -> Iterator[str]:
    for folded in folded_steps(steps, fold=fold):
        step = folded.step
        waiting = "" if step.finished else ", until a GPU lists cuDNN's engines"
        yield f"  {folded.title}: {', '.join(step.nodes)}"
        yield f"    {step.engine} ({step.kind}{waiting}): {_step_timing(step, len(folded.numbers))}"
        shown = step.trials if everything else _main_trials(step)
        for trial in shown:
            yield f"    beat {trial_line(trial)}"
        if len(shown) < len(step.trials):
            yield f"    and {len(step.trials) - len(shown)} more, which `inspect --all` lists"


def persistent_lines(plan: PlanFile) -> Iterator[str]:
    """How the steps are launched, if that was contested."""
    if outcome := plan.persistent:
        spans = ", ".join(f"{run.first + 1} to {run.end}" for run in outcome.runs)
        took = f"the whole plan took {outcome.time_us:.1f} us" if outcome.time_us else "not timed"
        yield f"  {f'steps {spans}' if spans else 'all steps'} as {outcome.engine}: {took}"
        yield from (f"    beat {trial_line(trial)}" for trial in outcome.trials)


def alias_note(tensor: Tensor) -> str:
    return f", alias of {tensor.alias}" if tensor.alias else ""


def tensor_line(tensor: Tensor) -> str:
    shape = "" if tensor.role == "scalar" else f" {list(tensor.dim)}, strides {list(tensor.stride)}"
    return f"{'weight' if tensor.weight else tensor.role} {tensor.name}: {tensor.dtype}{shape}{alias_note(tensor)}"


def state(plan: PlanFile) -> str:
    checked = f"{'tuned' if plan.tuned else 'untuned'}, {'verified' if plan.verified else 'not yet verified'}"
    cudnn = f"cuDNN {plan.cudnn_version}" if plan.needs_cudnn else "any cuDNN or none"
    return f"{checked}, for {plan.device} with {cudnn}"


def chosen_values(options: Iterable[tuple[str, Any]]) -> list[str]:
    """`NAME=VALUE` for each option that is not off or empty. Zero is a value."""
    return [f"{key}={value}" for key, value in options if value is not False and value not in (None, [])]


def choices(plan: PlanFile) -> str:
    """The parameters and settings that it was compiled with."""
    return ", ".join(chosen_values([*plan.params.items(), *plan.settings.items()]))


def ranges_text(ranges: Band) -> str:
    conditions = f", where {' and '.join(map(str, ranges.requires))}" if ranges.requires else ""
    return f"ranges: {ranges}{conditions}"


def band_text(band: Band) -> str:
    return f"{band}, with times and floors at {show_setting(band.typical)}"


def to_text(plan: PlanFile, *, everything: bool, fold: bool = True) -> str:
    lines = [f"{plan.name}: {state(plan)}", f"  {choices(plan)}"]
    if reason := plan.obsolete:
        lines.append(f"  obsolete, so it will not run: {reason}")
    lines += [f"  {ranges_text(plan.ranges)}"] if plan.ranges else []
    lines.append(f"  workspace: {plan.workspace.size} bytes")
    lines += (f"  {tensor_line(tensor)}" for tensor in folded_tensors(plan.tensors, fold=fold))
    for part in each_band(plan) or [plan]:
        lines += ["", f"  band {band_text(part.band)}: {summary(part)}"] if part.band else []
        lines += step_lines(part.steps, everything=everything, fold=fold)
    return "\n".join([*lines, *persistent_lines(plan)])
