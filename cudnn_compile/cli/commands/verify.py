"""`cudnn-compile verify`."""

from pathlib import Path
from typing import Any

import click

from cudnn_compile.cli import plans
from cudnn_compile.cli.commands._checking import check_each
from cudnn_compile.cli.compiling import device_option
from cudnn_compile.cli.options import format_option, paths_argument
from cudnn_compile.cli.reports import plural
from cudnn_compile.cli.sizes import sizes_option
from cudnn_compile.diagnostics import PlanError
from cudnn_compile.pipeline import building
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.sizes.bands import show_setting
from cudnn_compile.workers.pools import WorkerPools


def _verify(plan: PlanFile, pools: WorkerPools) -> tuple[str, dict[str, Any]]:
    if fault := building.find_fault(plan, pools):
        raise PlanError(f"it is wrong: {fault}")
    if plan.ranges:
        return f"right in {plural(len(plan.bands), 'band')} of {plan.ranges}", {}
    return f"right at {show_setting(plans.sizes_of(plan))}" if plan.band else "right", {}


@click.command()
@paths_argument
@device_option
@format_option("text", "json")
@sizes_option
def command(paths: tuple[Path, ...], sizes: dict[str, int], device: int | None, output_format: str) -> None:
    """Check plans against the float64 reference, on the GPU.

    A plan with ranges is checked at the edges of each band and at odd sizes, or only at the sizes of --set.
    """
    check_each(paths, sizes, device, output_format, _verify)
