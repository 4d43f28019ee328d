"""`--set` for the commands that take plans: it picks the sizes of those that have ranges."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import click

from cudnn_compile.cli.options import parse_settings
from cudnn_compile.diagnostics import UsageError
from cudnn_compile.plan.plan_file import PlanFile

sizes_option = click.option(
    "--set",
    "sizes",
    metavar="K=V",
    multiple=True,
    callback=parse_settings,
    help="Take a plan with `ranges` at this size. May be repeated.",
)


def _ranged_names(plan: PlanFile) -> set[str]:
    return set(plan.ranges.typical) if plan.ranges else set()


def at_sizes(plan: PlanFile, sizes: Mapping[str, int]) -> PlanFile:
    """The plan with fixed sizes, if `sizes` names any of its ranges. It keeps the workspace that callers need."""
    if _ranged_names(plan).isdisjoint(sizes):
        return plan
    fixed = plan.at(sizes)
    return replace(fixed, workspace=replace(fixed.workspace, size=plan.workspace.size))


def check_sizes(plans: Iterable[PlanFile], sizes: Mapping[str, int]) -> None:
    """Each must be in the ranges of some plan, and fit every plan that has that parameter."""
    unused = set(sizes)
    for plan in plans:
        ranged = _ranged_names(plan)
        for name in sorted(sizes.keys() & plan.params.keys() - ranged):
            if sizes[name] != plan.params[name]:
                raise UsageError(
                    f"{plan.name} has `{name}` fixed at {plan.params[name]}; --set picks a size in a range"
                )
        at_sizes(plan, sizes)
        unused -= plan.params.keys()
    if unused:
        raise UsageError(f"no plan has a range for `{min(unused)}`")
