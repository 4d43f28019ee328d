"""`cudnn-compile bench`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cudnn_compile.cli import plans
from cudnn_compile.cli.commands._checking import check_each
from cudnn_compile.cli.compiling import device_option
from cudnn_compile.cli.options import format_option, paths_argument
from cudnn_compile.files import refuse_model
from cudnn_compile.pipeline import building
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.workers.pools import WorkerPools


def _bench(plan: PlanFile, pools: WorkerPools) -> tuple[str, dict[str, Any]]:
    total, times = building.measure(plan, pools)
    steps = [replace(step, time_us=took) for step, took in zip(plan.steps, times, strict=True)]
    text = "\n".join([plans.timing(total, plan.floor_us), *plans.step_lines(steps)])
    return text, {"time_us": total, "floor_us": plan.floor_us, "steps": [plans.step_json(step) for step in steps]}


@click.command()
@paths_argument
@device_option
@format_option("text", "json")
def command(paths: tuple[Path, ...], device: int | None, output_format: str) -> None:
    """Time plans, and each of their steps alone, against their floors."""
    for path in paths:
        refuse_model(path)  # before the GPU is looked for
    check_each(paths, device, output_format, _bench)
