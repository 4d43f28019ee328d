"""`cudnn-compile verify`."""

from pathlib import Path
from typing import Any

import click

from cudnn_compile.cli.commands._checking import check_each
from cudnn_compile.cli.compiling import device_option
from cudnn_compile.cli.options import format_option, paths_argument
from cudnn_compile.diagnostics import PlanError
from cudnn_compile.pipeline import building
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.workers.pools import WorkerPools


def _verify(plan: PlanFile, pools: WorkerPools) -> tuple[str, dict[str, Any]]:
    if fault := building.find_fault(plan, pools):
        raise PlanError(f"it is wrong: {fault}")
    return "right", {}


@click.command()
@paths_argument
@device_option
@format_option("text", "json")
def command(paths: tuple[Path, ...], device: int | None, output_format: str) -> None:
    """Check plans against the float64 reference, on the GPU."""
    check_each(paths, device, output_format, _verify)
