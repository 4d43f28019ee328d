"""Settling near ties inside the plan.

A step is timed alone, but in a plan it overlaps with its neighbours, and shares L2 and the GPU's power with them.
"""

from collections import Counter
from collections.abc import Mapping

from cudnn_compile.passes.assembly import executable
from cudnn_compile.plan.steps import Schedule
from cudnn_compile.tune.repair import Part, WholePlan

_MOST_VARIANTS = 16
_NOISE = 0.003  # of the whole plan's time


def _with_changes(parts: list[Part], changes: Mapping[str, Schedule]) -> list[Part]:
    return [(part, changes.get(part.key, winner)) for part, winner in parts]


def settle_near_ties(plan: WholePlan, parts: list[Part]) -> list[Part]:
    """Times the plan with each runner-up in turn, and keeps those that make it faster. Equal regions change as one."""
    weights: Counter[str] = Counter()
    for part, winner in parts:
        weights[part.key] += round(1000 * sum(step.time_us or 0 for step in winner.steps))
    regions = {part.key: part for part, _ in parts}
    variants = [(key, each) for key, _ in weights.most_common() for each in plan.search.finalists(regions[key])[1:]]
    variants = variants[:_MOST_VARIANTS]
    if not variants:
        return parts
    entrants = [parts, *(_with_changes(parts, {key: runner_up}) for key, runner_up in variants)]
    executables = [executable(plan.schedule(entrant)) for entrant in entrants]
    current, *verdicts = plan.search.pools.judge(plan.graph, executables, timed=True)
    if current.time_us is None:
        return parts
    to_beat = dict.fromkeys(regions, current.time_us * (1 - _NOISE))
    changes = {}
    for (key, runner_up), verdict in zip(variants, verdicts, strict=True):
        if verdict.time_us is not None and not verdict.fault and verdict.time_us < to_beat[key]:
            changes[key], to_beat[key] = runner_up, verdict.time_us
    changed, limit = _with_changes(parts, changes), plan.graph.options.max_workspace
    return changed if limit is None or executable(plan.schedule(changed)).workspace.size <= limit else parts
