"""Settling near ties inside the plan.

A step is timed in a loop, where it overlaps with itself. In a plan it overlaps with its neighbours instead, and shares
L2 and the GPU's power with them; and its first and last steps meet other programs' kernels, which do not overlap.
"""

from collections import defaultdict
from collections.abc import Mapping

from cudnn_compile.diagnostics import DeviceError
from cudnn_compile.passes.assembly import executable
from cudnn_compile.plan.steps import Schedule
from cudnn_compile.tune.contest import TIE
from cudnn_compile.tune.repair import Part, WholePlan

_MOST_VARIANTS = 16
_NOISE = 0.003  # of the whole plan's time


def _with_changes(parts: list[Part], changes: Mapping[str, Schedule]) -> list[Part]:
    return [(part, changes.get(part.key, winner)) for part, winner in parts]


def settle_near_ties(plan: WholePlan, parts: list[Part]) -> list[Part]:
    """Times the plan with each runner-up in turn, and keeps those that make it faster. Equal regions change as one."""
    times_us: dict[str, float] = defaultdict(float)
    for part, winner in parts:
        times_us[part.key] += sum(step.time_us or 0 for step in winner.steps)
    regions = {part.key: part for part, _ in parts}
    longest_first = sorted(regions, key=times_us.__getitem__, reverse=True)
    variants = [(key, each) for key in longest_first for each in plan.search.finalists(regions[key])[1:]]
    variants = variants[:_MOST_VARIANTS]
    if not variants:
        return parts
    entrants = [parts, *(_with_changes(parts, {key: runner_up}) for key, runner_up in variants)]
    executables = [executable(plan.schedule(entrant)) for entrant in entrants]
    try:
        current_us, *variants_us = plan.search.pools.compare(plan.graph, executables, sum(times_us.values()))
    except DeviceError:  # such as too little memory. The check of the whole plan reports whatever lasts.
        return parts
    # The winner keeps a tie, and so cuDNN does.
    to_beat = {key: current_us - max(_NOISE * current_us, (TIE - 1) * times_us[key]) for key in regions}
    changes = {}
    for (key, runner_up), time_us in zip(variants, variants_us, strict=True):
        if time_us < to_beat[key]:
            changes[key], to_beat[key] = runner_up, time_us
    changed, limit = _with_changes(parts, changes), plan.graph.options.max_workspace
    return changed if limit is None or executable(plan.schedule(changed)).workspace.size <= limit else parts
