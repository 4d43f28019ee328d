"""`cudnn-compile bench`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from cudnn_compile.cli import plans
from cudnn_compile.cli.commands._checking import check_each
from cudnn_compile.cli.compiling import device_option
from cudnn_compile.cli.options import format_option, paths_argument
from cudnn_compile.cli.profiles import Profile
from cudnn_compile.cli.sizes import sizes_option
from cudnn_compile.files import refuse_model
from cudnn_compile.pipeline import building
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.sizes.bands import show_setting
from cudnn_compile.workers.pools import WorkerPools


def _bench(plan: PlanFile, pools: WorkerPools, *, every_step: bool) -> tuple[str, dict[str, Any]]:
    """Of a plan with ranges, the tables are for the sizes under `params`, and each band has one whole call's time."""
    shown = building.with_own_floors(plan.at(), pools.device)
    lines, fields = _bench_at_one_size(shown, pools, every_step)
    if shown.band:
        lines[0] = f"at {show_setting(plans.sizes_of(shown))}, {lines[0]}"
    bands, band_lines = [], []
    for part in plans.each_band(plan):
        assert part.band
        took = fields["time_us"] if part.band == shown.band else building.measure(part, pools, by_step=False)[0]
        bands.append({**plans.band_json(part.band), "time_us": took, "floor_us": part.floor_us})
        band_lines.append(
            f"  band {part.band}: at {show_setting(part.band.typical)}, {plans.timing(took, part.floor_us)}"
        )
    return "\n".join([lines[0], *band_lines, *lines[1:]]), {**fields, "params": shown.params, "bands": bands}


def _bench_at_one_size(plan: PlanFile, pools: WorkerPools, every_step: bool) -> tuple[list[str], dict[str, Any]]:
    total, times = building.measure(plan, pools)
    steps = tuple(replace(step, time_us=took) for step, took in zip(plan.steps, times, strict=True))
    profile = Profile(replace(plan, steps=steps))
    has_several = len(profile.whole.members) > 1
    lines = [plans.timing(total, plan.floor_us)]
    if plan.has_runs:
        lines.append("  that is with the persistent kernel; below, each step has launches of its own")
    if every_step or not has_several:
        lines += plans.step_lines(steps)
    if has_several:
        lines += profile.lines()
    fields = {"time_us": total, "floor_us": plan.floor_us, "steps": [plans.step_json(step) for step in steps]}
    return lines, fields | profile.to_json()


@click.command()
@paths_argument
@device_option
@format_option("text", "json")
@click.option("--steps", "every_step", is_flag=True, help="Also list the steps in order, with what they beat.")
@sizes_option
def command(
    paths: tuple[Path, ...], sizes: dict[str, int], device: int | None, output_format: str, every_step: bool
) -> None:
    """Time plans against their floors, and show where the time goes: by kind of step, by block and by step."""
    for path in paths:
        refuse_model(path)  # before the GPU is looked for
    check_each(paths, sizes, device, output_format, partial(_bench, every_step=every_step))
