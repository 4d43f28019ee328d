"""The graphs that a command's paths and options stand for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cudnn_compile import spec
from cudnn_compile.cli import plans
from cudnn_compile.diagnostics import Error, UsageError
from cudnn_compile.pipeline.building import FAULTS, CompileInput
from cudnn_compile.plan import plan_file


def find_sources(paths: Sequence[Path]) -> list[Path]:
    """Each file once. A folder that holds plans and no graphs stands for its plans.

    A plan is rebuilt under its file's name, so a link to it under another name counts too.
    """
    found: list[Path] = []
    for path in paths:
        try:
            found += spec.find_graphs([path])
        except UsageError:
            if not (path.is_dir() and any(map(plan_file.has_plan_suffix, path.iterdir()))):
                raise
            found += plans.find_plans([path])
    return list({(path.resolve(), path.name if plan_file.is_plan(path) else None): path for path in found}.values())


def read_sources(
    files: Sequence[Path],
    params: Mapping[str, int],
    options: Mapping[str, Any],
    report: Callable[[Path, Error], object],
) -> Iterator[tuple[CompileInput, dict[str, int]]]:
    """Each file that can be read, with those of `params` that it has. The others go to `report`."""
    given = {name: value for name, value in options.items() if value != ()}
    unused = set(params)
    for path in files:
        try:
            source = CompileInput(path, **given)
        except FAULTS as error:
            report(path, error)
            unused.clear()
            continue
        own = {key: value for key, value in params.items() if key in source.file.params or len(files) == 1}
        unused -= own.keys()
        yield source, own
    if unused:
        raise UsageError(f"none of these graphs has the parameter `{min(unused)}`")
