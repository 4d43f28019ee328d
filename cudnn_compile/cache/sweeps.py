"""Finds the plans that a cache lacks, and opens their builders: the GPUs of this machine, or of a cluster."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from cudnn_compile.cache.builders import Builders, LocalBuilders
from cudnn_compile.cache.entries import to_build
from cudnn_compile.cache.key import Request
from cudnn_compile.cache.store import Store
from cudnn_compile.diagnostics import InstallationError, PlanError
from cudnn_compile.ir import Graph
from cudnn_compile.pipeline.options import Target
from cudnn_compile.plan.plan_file import NewerFormatError
from cudnn_compile.tune.settings import Settings


@dataclass
class Survey:
    """What a cache has of some points, and what it lacks. Points with one key count once."""

    held: int = 0
    lacking: list[Request] = field(default_factory=list)
    damaged: list[PlanError] = field(default_factory=list)  # their requests are among those lacking
    refused: list[tuple[Request, PlanError]] = field(default_factory=list)


def survey(store: Store, points: Iterable[tuple[Graph, Settings]], builders: Builders) -> Survey:
    found, seen = Survey(), set()
    for graph, settings in points:
        for machine in builders.machines:
            request, held = Request(graph, settings, machine), None
            if request.key in seen:
                continue
            seen.add(request.key)
            try:
                held = store.find(request)
            except NewerFormatError as error:
                found.refused.append((request, error))
                continue
            except PlanError as error:
                found.damaged.append(error)
            if wanted := to_build(request, held, on_gpu=builders.on_gpu, cuda=builders.cuda):
                found.lacking.append(wanted)
            else:
                found.held += 1
    return found


def open_builders(
    target: Target | None, ordinal: int | None, scheduler: str | None, say: Callable[[str], object]
) -> AbstractContextManager[Builders]:
    if scheduler is None:
        return nullcontext(LocalBuilders(target, ordinal))
    try:
        from cudnn_compile.cache.cluster import connect
    except ImportError as error:
        raise InstallationError(f"--scheduler needs Dask ({error}): pip install 'cudnn-compile[cluster]'") from None
    return connect(scheduler, target, say)
