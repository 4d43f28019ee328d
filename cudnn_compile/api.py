"""The Python API. Loading a finished plan imports none of the compiler."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cudnn_compile.diagnostics import InstallationError, UsageError
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.runtime.plan import Plan, check_machine

if TYPE_CHECKING:
    from cudnn_compile.importing.builder import Imported
    from cudnn_compile.tune.settings import Effort

PathLike = str | os.PathLike[str]


def compile(
    graph: PathLike | Mapping[str, Any],
    *,
    params: Mapping[str, int] | None = None,
    target: PathLike | None = None,
    device: int | None = None,
    cache: bool | PathLike = True,
    effort: "Effort | None" = None,
    engines: Iterable[str] | None = None,
    exclude_engines: Iterable[str] | None = None,
    whole_graph: bool | None = None,
    allow_tf32: bool | None = None,
    deterministic: bool | None = None,
    max_workspace: int | None = None,
) -> Plan:
    """Compiles a graph file, a dict, or the graph inside a plan file.

    The plan is tuned and verified on GPU `device` (by default the current one) or, with `target`, built without a GPU.
    `cache` is True for the user's cache, a folder, or False. An option that is None is the graph's or the plan's own.
    """
    from cudnn_compile.cache.compiling import Compiler
    from cudnn_compile.pipeline.building import CompileInput

    source = CompileInput(
        graph,
        effort=effort,
        engines=engines,
        exclude_engines=exclude_engines,
        whole_graph=whole_graph,
        allow_tf32=allow_tf32,
        deterministic=deterministic,
        max_workspace=max_workspace,
    )
    resolved = source.resolve(params)
    with Compiler(cache, target, device) as compiler:
        content, _ = compiler.compile(resolved, source.settings)
        compiler.record(source, resolved)
    return Plan(content, finish=partial(_finish, cache=cache))


def import_model(
    model: PathLike, *, params: Mapping[str, int] | None = None, ranges: Mapping[str, tuple[int, int]] | None = None
) -> "Imported":
    """Translates a .onnx or .pt2 file to a graph, `document`, and its `weights`. Loading a .pt2 can run any code.

    The model's named dimensions become the graph's `params`, with these defaults. Those with bounds, which
    `ranges` gives or else the model declares, go under its `ranges`.
    """
    from cudnn_compile.importing.models import import_file

    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"a model is the path of a .onnx or .pt2 file, not {type(model).__name__}")
    imported = import_file(Path(model), params or {}, ranges or {})
    # A weight that is mapped from the model's file would change with that file.
    imported.weights.update({name: each.copy() for name, each in imported.weights.items() if not each.flags.writeable})
    return imported


def load(path: PathLike, *, cache: bool | PathLike = True) -> Plan:
    """Opens a plan file. Where there is no GPU, the plan can only be described and saved.

    A plan that was built without a GPU is finished and verified here, once: `cache` keeps the result.
    """
    content, origin = plan_file.read(path), os.fspath(path)
    try:
        from cudnn_compile.cuda import driver

        ordinals = sorted(range(driver.gpu_count()), key=lambda ordinal: ordinal != driver.current_ordinal())
    except InstallationError:
        return Plan(content, origin, partial(_finish, cache=cache))
    ordinal = next((each for each in ordinals if driver.describe(each).model == content.device), ordinals[0])
    check_machine(content, ordinal, origin)
    return Plan(content if content.verified else _finish(content, ordinal, cache), origin)


def _finish(content: PlanFile, ordinal: int, cache: bool | PathLike) -> PlanFile:
    from cudnn_compile.cache.compiling import Compiler

    with Compiler(cache, ordinal=ordinal) as compiler:
        return compiler.finish(content)
