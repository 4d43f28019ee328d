"""`cudnn-compile compile`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from cudnn_compile.cache.compiling import Compiler
from cudnn_compile.cli import plans
from cudnn_compile.cli.caching import cache_options, chosen_cache
from cudnn_compile.cli.compiling import Progress, check_device, compile_options, device_option
from cudnn_compile.cli.destinations import Destinations
from cudnn_compile.cli.options import paths_argument, set_option, single_option
from cudnn_compile.cli.reports import failure, out_of_memory, plural
from cudnn_compile.cli.sources import find_sources, read_sources
from cudnn_compile.diagnostics import DeviceError, Error
from cudnn_compile.ir import Graph
from cudnn_compile.pipeline.building import FAULTS, CompileInput
from cudnn_compile.plan import plan_file
from cudnn_compile.workers.threads import in_parallel


class _Job(NamedTuple):
    graph: Graph
    source: CompileInput
    destination: Path


def _read(
    paths: Sequence[Path], output: Path, params: dict[str, int], options: dict[str, Any]
) -> tuple[list[_Job], list[int]]:
    """The work that can start, and the exit status of each file that was reported instead."""
    files = find_sources(paths)
    destinations = Destinations(output, files)
    jobs, statuses = [], []

    def report(path: object, error: Error) -> None:
        statuses.append(error.exit_status)
        click.echo(failure(error), err=True)

    for source, own in read_sources(files, params, options, report):
        try:
            graph = source.resolve(own)
        except FAULTS as error:
            report(source.file.path, error)
            continue
        try:
            if destination := destinations.claim(source.file):
                jobs.append(_Job(graph, source, destination))
        except Error as error:
            report(source.file.path, error)
    return jobs, statuses


@click.command()
@paths_argument
@single_option(
    "-o",
    "--output",
    metavar="DIR",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for the plans.",
)
@set_option
@device_option
@compile_options
@cache_options
def command(
    paths: tuple[Path, ...],
    output: Path,
    params: dict[str, int],
    device: int | None,
    target: str | None,
    cache_dir: Path | None,
    no_cache: bool,
    **options: Any,
) -> None:
    """Write DIR/NAME.plan for each graph.

    A plan is tuned and verified on the local GPU or, with --target, built without one, unless the cache has it. Given
    a plan, this compiles the graph inside it again, under the file's name and with the options that it records unless
    others are given. A graph that fails leaves its earlier plan as it was, and does not stop the others. A file that
    is not a plan is never replaced.
    """
    check_device(device, target)
    cache = chosen_cache(cache_dir, no_cache)
    jobs, statuses = _read(paths, output, params, options)
    if not jobs:
        sys.exit(max(statuses))
    written: list[Path] = []
    progress = Progress(lambda: f"{len(written)} of {len(jobs)} plans, {compiler.judged} candidates tried")
    compiler = Compiler(cache, target, device, lambda text: progress.say(f"warning: {text}"))

    def compile_one(job: _Job) -> None:
        graph, source, path = job
        try:
            plan, cached = compiler.compile(graph, source.settings)
        except FAULTS as error:
            statuses.append(error.exit_status)
            where = f" (in {graph.name})" if isinstance(error, DeviceError) else ""  # the others name the graph
            progress.say(failure(error) + where)
            return
        except MemoryError as error:
            statuses.append(2)
            progress.say(f"{out_of_memory(error)} (in {graph.name})")
            return
        compiler.record(source, graph)
        plan_file.write(plan, path)
        written.append(path)
        origin = ", from the cache" if cached else ""
        progress.say(f"[{len(written)}/{len(jobs)}] {path}: {plans.summary(plan)}{origin}")

    with compiler, progress:
        in_parallel(compile_one, jobs)
    failed = f"; {len(statuses)} failed" if statuses else ""
    click.echo(f"Wrote {plural(len(written), 'plan')} in {progress.seconds:.1f} s{failed}")
    sys.exit(max(statuses, default=0))
