"""Settling near ties inside the plan.

A step is timed in a loop, where it overlaps with itself. In a plan it overlaps with its neighbours instead, and shares
L2 and the GPU's power with them; and its first and last steps meet other programs' kernels, which do not overlap.
"""

from collections import defaultdict
from collections.abc import Mapping

from cudnn_compile import progress
from cudnn_compile.diagnostics import DeviceError
from cudnn_compile.passes.assembly import executable
from cudnn_compile.plan.steps import Schedule
from cudnn_compile.tune.contest import TIE
from cudnn_compile.tune.repair import Part, WholePlan

_MOST_VARIANTS = 16
_NOISE = 0.003  # of the whole plan's time
_WINS_NEEDED = 3  # in a row. A plan that reaches the power limit varies by 1%, so a slower step often wins one timing.

_Variant = tuple[str, Schedule]  # a region's key, and a runner-up for it


def _with_changes(parts: list[Part], changes: Mapping[str, Schedule]) -> list[Part]:
    return [(part, changes.get(part.key, winner)) for part, winner in parts]


def _gains_us(
    plan: WholePlan, parts: list[Part], variants: list[_Variant], times_us: Mapping[str, float]
) -> list[float]:
    """How much faster each runner-up makes the plan, past what a tie allows. The winner keeps a tie."""
    entrants = [parts, *(_with_changes(parts, {key: runner_up}) for key, runner_up in variants)]
    executables = [executable(plan.schedule(entrant)) for entrant in entrants]
    current_us, *variants_us = plan.search.pools.compare(plan.graph, executables, sum(times_us.values()))
    return [
        current_us - time_us - max(_NOISE * current_us, (TIE - 1) * times_us[key])
        for (key, _), time_us in zip(variants, variants_us, strict=True)
    ]


def settle_near_ties(plan: WholePlan, parts: list[Part]) -> list[Part]:
    """Times the plan with each runner-up in turn, and keeps those that make it faster. Equal regions change as one."""
    times_us: dict[str, float] = defaultdict(float)
    for part, winner in parts:
        times_us[part.key] += sum(step.time_us or 0 for step in winner.steps)
    regions = {part.key: part for part, _ in parts}
    longest_first = sorted(regions, key=times_us.__getitem__, reverse=True)
    variants = [(key, each) for key in longest_first for each in plan.search.finalists(regions[key])[1:]]
    variants = variants[:_MOST_VARIANTS]
    for _ in range(_WINS_NEEDED):
        if not variants:
            return parts
        try:
            with progress.stage(plan.graph.name, "settling near ties"):
                gains = _gains_us(plan, parts, variants, times_us)
        except DeviceError:  # such as too little memory. The check of the whole plan reports whatever lasts.
            return parts
        by_gain = sorted(zip(gains, variants, strict=True), key=lambda pair: pair[0])
        variants = [variant for gain, variant in by_gain if gain > 0]
    # Of a region's runners-up the last stays, which gained the most.
    changed, limit = _with_changes(parts, dict(variants)), plan.graph.options.max_workspace
    return changed if limit is None or executable(plan.schedule(changed)).workspace.size <= limit else parts
