"""The loop that `verify` and `bench` share."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from cudnn_compile.cli.compiling import Progress
from cudnn_compile.cli.plans import find_plans
from cudnn_compile.cli.sizes import at_sizes, check_sizes
from cudnn_compile.diagnostics import DeviceError, InstallationError, PlanError, UnsupportedError
from cudnn_compile.pipeline import building
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.runtime.plan import check_machine
from cudnn_compile.workers.pools import WorkerPools

Check = Callable[[PlanFile, WorkerPools], tuple[str, dict[str, Any]]]


def _readable(files: Sequence[Path]) -> Iterator[PlanFile]:
    for path in files:
        with suppress(PlanError):  # it is reported in its turn
            yield plan_file.read(path)


def check_each(
    paths: Sequence[Path], sizes: Mapping[str, int], device: int | None, output_format: str, check: Check
) -> None:
    """Prints `check`'s text or JSON for each plan, and goes on past a faulty one.

    The exit status is 1 if a plan is at fault, and 2 if one calls a library that is not installed.
    """
    files, results, status = find_plans(paths), [], 0
    if sizes:
        check_sizes(_readable(files), sizes)
    with building.open_pools(ordinal=device) as pools:
        for path in files:
            try:
                plan = plan_file.read(path)
                check_machine(plan, pools.ordinal or 0, str(path))
                with Progress():
                    plan = plan if plan.verified else building.finish(plan, pools)
                    text, fields = check(at_sizes(plan, sizes), pools)
                results.append({"path": str(path), "error": None, **fields})
            except (PlanError, UnsupportedError, DeviceError, InstallationError) as error:
                status = max(status, 2 if isinstance(error, InstallationError) else 1)
                text = f"{error.label}: {error}"
                results.append({"path": str(path), "error": str(error)})
            if output_format == "text":
                click.echo(f"{path}: {text}")
    if output_format == "json":
        click.echo(json.dumps(results, indent=2))
    sys.exit(status)
