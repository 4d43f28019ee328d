"""`cudnn-compile validate`."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click

from cudnn_compile import spec
from cudnn_compile.cli import reports
from cudnn_compile.cli.options import format_option, paths_argument, set_option, single_option
from cudnn_compile.devices import target_choices
from cudnn_compile.diagnostics import Diagnostic, GraphError, UsageError


@contextmanager
def _explainer(target: str | None) -> Iterator[Callable[[spec.GraphFile, spec.Params], list[Diagnostic]]]:
    """Without a target, nothing of the compiler or of CUDA is imported."""
    if target is None:
        yield lambda file, params: []
        return
    from cudnn_compile.pipeline import explaining

    with explaining.open_target(target) as pools:
        yield partial(explaining.explain, pools=pools)


def _has(severity: str, diagnostics: list[Diagnostic]) -> bool:
    return any(each.severity == severity for each in diagnostics)


@click.command()
@paths_argument
@format_option(*reports.FORMATS)
@set_option
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@single_option("--target", metavar="DEVICE", help=f"Say how each graph would be cut for {target_choices()}.")
def command(
    paths: tuple[Path, ...], output_format: str, params: dict[str, int], strict: bool, target: str | None
) -> None:
    """Report every fault of every graph file. Needs no GPU.

    Each PATH is a file or a folder of graphs. A file with a sweep is checked at every point.
    """
    gc.set_threshold(100_000)  # a large graph is millions of live objects, which frequent collections would rescan
    found = spec.find_graphs(paths)
    diagnostics: list[Diagnostic] = []
    plan_names, unknown = spec.PlanNames(), set(params)
    explain = click.get_current_context().with_resource(_explainer(target))
    for path in found:
        try:
            file = spec.GraphFile(path)
        except GraphError as error:
            diagnostics += error.diagnostics
            continue
        unknown -= file.params.keys()
        own = {key: value for key, value in params.items() if key in file.params}
        faults = plan_names.claim(file) + file.check(own)
        diagnostics += faults if _has("error", faults) else faults + explain(file, own)
    is_invalid = _has("error", diagnostics)
    if unknown and not is_invalid:
        raise UsageError(f"no graph has the parameter `{min(unknown)}`")
    click.echo(reports.FORMATS[output_format](diagnostics), nl=False)
    if output_format == "text":
        click.echo(f"Checked {reports.plural(len(found), 'file')}: {reports.tally(diagnostics)}.")
    if is_invalid or (strict and _has("warning", diagnostics)):
        sys.exit(1)
