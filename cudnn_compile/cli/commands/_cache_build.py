"""`cudnn-compile cache build`."""

import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import click

from cudnn_compile.cache.builders import Builders
from cudnn_compile.cache.key import Request, title
from cudnn_compile.cache.records import Records
from cudnn_compile.cache.store import Store
from cudnn_compile.cache.sweeps import open_builders, survey
from cudnn_compile.cli import plans
from cudnn_compile.cli.caching import cache_dir_option
from cudnn_compile.cli.compiling import Progress, check_device, compile_options
from cudnn_compile.cli.options import paths_argument, set_option, single_option
from cudnn_compile.cli.reports import failure, plural
from cudnn_compile.cli.sources import find_sources, read_sources
from cudnn_compile.diagnostics import Error, GraphError, UsageError
from cudnn_compile.ir import Graph
from cudnn_compile.tune.settings import Settings

_warn = partial(click.echo, err=True)


class Failures(list[str]):
    """A line for each thing that failed."""

    def add(self, subject: object, error: Error, quietly: bool = False) -> None:
        if isinstance(error, GraphError) and not quietly:
            _warn(failure(error))
        reason = error.diagnostics[0].message if isinstance(error, GraphError) else error
        self.append(f"{subject}: {error.label}: {reason}")


def sweep_points(
    paths: Sequence[Path],
    params: Mapping[str, int],
    options: Mapping[str, Any],
    failures: Failures,
    records: Records | None = None,
) -> Iterator[tuple[Graph, Settings]]:
    """Every valid point of every sweep. A fault that many points of a file share is shown in full once.

    Each point is added to `records`, also where the cache has its plan already.
    """
    for source, own in read_sources(find_sources(paths), params, options, failures.add):
        reported = set()
        for point in source.file.points(own):
            try:
                graph = source.resolve(point)
            except GraphError as error:
                places = tuple((each.code, each.line, each.column) for each in error.diagnostics)
                failures.add(title(source.file.path, point), error, quietly=places in reported)
                reported.add(places)
                continue
            if records:
                records.add(source, graph)
            yield graph, source.settings


def _name(request: Request, builders: Builders) -> str:
    return f"{request} on {request.machine}" if len(builders.machines) > 1 else str(request)


def _build(requests: Sequence[Request], builders: Builders, store: Store, failures: Failures) -> int:
    """Returns how many plans were built."""
    done = built = 0

    def estimate() -> str:
        if not 0 < done < len(requests):
            return ""
        return f", about {timedelta(seconds=round(progress.seconds / done * (len(requests) - done)))} left"

    with store.locked():  # a folder that cannot be made is reported before any work
        _warn(f"Building {plural(len(requests), 'plan')} for {'; '.join(map(str, builders.machines))}")
    progress = Progress(lambda: f"{done} of {len(requests)} plans{estimate()}")
    with progress, closing(builders.build(requests, store)) as outcomes:
        for request, outcome in outcomes:
            if isinstance(outcome, Error):
                failures.add(_name(request, builders), outcome)
                result = "failed"
            else:
                store.add(request, outcome)
                built, result = built + 1, plans.summary(outcome)
            done += 1
            progress.say(f"[{done}/{len(requests)}{estimate()}] {_name(request, builders)}: {result}")
    return built


@click.command("build")
@paths_argument
@cache_dir_option
@set_option
@click.option("--check", is_flag=True, help="Build nothing, and exit with 1 if there is anything to build.")
@single_option("--scheduler", metavar="ADDRESS", help="Build on the workers of this Dask scheduler.")
@single_option("--device", type=click.IntRange(min=0), metavar="N", help="The GPU to use.  [default: all]")
@compile_options
def build(
    paths: tuple[Path, ...],
    cache_dir: Path | None,
    params: dict[str, int],
    check: bool,
    scheduler: str | None,
    device: int | None,
    target: str | None,
    **options: Any,
) -> None:
    """Compile every point of every graph's sweep that the cache lacks.

    Each plan is stored as soon as it is built, so a build that was stopped resumes. A point that fails does not stop
    the others, and the exit status is then 1.
    """
    if scheduler is not None and device is not None:
        raise UsageError("--device is for this machine; on a cluster, each worker uses the first GPU that it sees")
    check_device(device, target)
    store, failures, built = Store(cache_dir), Failures(), 0
    gc.set_threshold(100_000)  # as `validate` does: reading points makes many objects, and no cycles
    with open_builders(target, device, scheduler, _warn) as builders:
        points = sweep_points(paths, params, options, failures, None if check else Records(store))
        found = survey(store, points, builders)
        for error in found.damaged:
            _warn(f"damaged entry: {error}")
        for request, error in found.refused:
            failures.add(_name(request, builders), error)
        if check:
            for request in found.lacking:
                click.echo(f"missing: {_name(request, builders)}")
        elif found.lacking:
            built = _build(found.lacking, builders, store, failures)
    for line in failures:
        _warn(f"failed: {line}")
    news = f"{len(found.lacking)} missing" if check else f"{built} built"
    failed = f", {len(failures)} failed" if failures else ""
    click.echo(f"{store.folder}: {found.held} up to date, {news}{failed}")
    sys.exit(bool(failures or (check and found.lacking)))
