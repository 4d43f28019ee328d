"""From a graph file, or the graph inside a plan, to a plan. The tuner is imported only once there is work for it."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cudnn_compile import spec
from cudnn_compile.cuda import cudnn, nvrtc
from cudnn_compile.devices import Device
from cudnn_compile.diagnostics import (
    DeviceError,
    GraphError,
    PlanError,
    UnsupportedError,
    UsageError,
)
from cudnn_compile.ir import Graph, Node
from cudnn_compile.ir.regions import extract
from cudnn_compile.ops.convolution import Convolution
from cudnn_compile.pipeline.options import Target, find_device, given_in, local_device, overrides_in, settings_in
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.obsolete import changed_types
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.steps import Executable, Step
from cudnn_compile.sizes import Band, in_band
from cudnn_compile.tune.settings import Settings

if TYPE_CHECKING:
    from cudnn_compile.tune.search import Results
    from cudnn_compile.workers.pools import WorkerPools

_log = logging.getLogger(__name__)

FAULTS = (GraphError, PlanError, UnsupportedError, DeviceError)  # these fail one graph; a command goes on to the next


def _without_tf32(node: Node) -> Node:
    return replace(node, op=replace(node.op, allow_tf32=False)) if isinstance(node.op, Convolution) else node


class CompileInput:
    """A graph file, a dict or a plan file, with the options of `compile`. Those that are None are the source's own."""

    def __init__(self, source: spec.GraphSource, **options: Any) -> None:
        given = given_in(options)
        self.overrides = overrides_in(given)
        self._frozen: Mapping[str, int] = {}  # a plan's graph has numbers in place of these parameters
        if isinstance(source, str | os.PathLike) and plan_file.is_plan(Path(source)):
            plan = plan_file.read(source)
            self.file, given = spec.GraphFile(plan.graph), {**plan.settings, **given}
            self.file.path = os.fspath(source)
            self._frozen = {name: value for name, value in self.file.params.items() if name not in self.file.ranges}
            if reason := changed_types(plan.libraries["cudnn_compile"], plan.graph):
                message = "%s holds its graph with the types of an earlier release, which stay: %s; %s"
                _log.warning(message, source, reason, "compile its graph file to get this release's")
        else:
            self.file = spec.GraphFile(source)
        self.settings = settings_in(given)

    def resolve(self, params: Mapping[str, int] | None = None) -> Graph:
        graph = self.file.resolve(params)
        for name in (name for name, value in self._frozen.items() if graph.params[name] != value):
            raise UsageError(f"{self.file.path} has `{name}` fixed at {self._frozen[name]}; compile its graph file")
        if self.overrides.get("allow_tf32") is False:  # it overrides the nodes' attributes too
            graph = replace(graph, nodes=tuple(map(_without_tf32, graph.nodes)))
        return replace(graph, options=replace(graph.options, **self.overrides)) if self.overrides else graph


def pools_for(device: Device, ordinal: int | None) -> "WorkerPools":
    from cudnn_compile.workers.pools import WorkerPools

    nvrtc.version()  # a missing library is reported as such, not as a worker's failure
    if ordinal is not None:
        from cudnn_compile.cuda import driver

        driver.check_nvrtc()
    return WorkerPools(device, ordinal)


def open_pools(target: Target | None = None, ordinal: int | None = None) -> "WorkerPools":
    """Worker pools for `target`, or else on a local GPU."""
    return pools_for(*(local_device(ordinal) if target is None else find_device(target, None)))


def build(graph: Graph, pools: "WorkerPools", settings: Settings, results: "Results | None" = None) -> PlanFile:
    from cudnn_compile.compiler import compile_graph

    cudnn.version()  # compiling needs cuDNN, though verifying and timing a plan may not
    try:
        return compile_graph(graph, spec.to_document(graph), pools, settings, results)
    except UnsupportedError as error:
        raise UnsupportedError(f"{graph.name}: {error}") from None


def _simplified(plan: PlanFile, band: Band | None = None) -> Graph:
    """The graph that the plan's steps were compiled from, in one of its bands if it has ranges."""
    from cudnn_compile.passes.simplify import simplify

    graph = spec.load(plan.compiled_graph or plan.graph)
    return simplify(in_band(graph, band) if band else graph)


def _placed(simplified: Graph, placement: str | None) -> Graph | None:
    from cudnn_compile.passes.placement import place_views
    from cudnn_compile.passes.sections import placement_digest

    placed = place_views(simplified)
    return placed if placement_digest(placed) == placement else None


def as_placed(plan: PlanFile) -> Graph | None:
    """The graph whose tensors the launches of a plan with fixed sizes name. None if other passes made the plan."""
    placed = _placed(_simplified(plan, plan.band), plan.placement)
    return placed and placed.at(plan.params)


def find_fault(plan: PlanFile, pools: "WorkerPools") -> str | None:
    """What is wrong with the plan's results, if anything."""
    if plan.obsolete:
        return plan.obsolete
    if plan.band:  # a plan with ranges, taken at one size
        return pools.fault(_simplified(plan, plan.band).at(plan.params), as_placed(plan), plan.executable)
    parts: list[tuple[Band | None, str | None]] = [(each.band, each.placement) for each in plan.bands]
    separate = plan.separately.executables
    for (band, placement), executable in zip(parts or [(None, plan.placement)], separate, strict=True):
        graph = _simplified(plan, band)
        if fault := pools.fault(graph, _placed(graph, placement), executable):
            return fault
    if plan.has_runs and (fault := pools.disagreements(graph, separate[0], [plan.executable])[0]):
        return f"with the persistent kernel, {fault}"
    return None


def finish(plan: PlanFile, pools: "WorkerPools") -> PlanFile:
    """Verifies a plan that was built without a GPU. If it is wrong, or a step is unfinished, it is compiled again.

    Where cuDNN is not installed, an unfinished step keeps its generated kernel.
    """
    awaits_cudnn = not all(step.finished for step in plan.steps) and cudnn.installed_version() is not None
    if not awaits_cudnn and not find_fault(plan, pools):
        return replace(plan, verified=True)
    settings = replace(settings_in(plan.settings), effort="heuristic")
    return replace(build(spec.load(plan.graph), pools, settings), settings=plan.settings)


def with_own_floors(plan: PlanFile, device: Device) -> PlanFile:
    """A result of `PlanFile.at`, with the floors of its own sizes in place of those that its band is timed at.

    A plan does not keep its regions, so a step's floor is scaled as that of its nodes is.
    """
    from cudnn_compile.compiler import floor_of_a_call
    from cudnn_compile.passes.cost import floor_us

    if plan.band is None or plan.band.typical.items() <= plan.params.items():
        return plan
    graph = in_band(spec.load(plan.graph), plan.band)
    nodes = {node.name: node for node in graph.nodes}

    def scaled(step: Step) -> Step:
        own = {name: nodes[name] for name in step.nodes if name in nodes}
        results = (name for node in own.values() for name in node.outputs.values())
        inner = {
            name
            for name in results
            if graph.tensors[name].role == "virtual" and all(reader.name in own for reader in graph.consumers[name])
        }
        region = extract(graph, list(own.values()), graph.tensors.keys() - inner)
        before = floor_us(region, device)
        return (
            replace(step, floor_us=step.floor_us * floor_us(region.at(plan.params), device) / before)
            if before
            else step
        )

    floor = floor_of_a_call(_simplified(plan, plan.band).at(plan.params), device)
    return replace(plan, floor_us=floor, steps=tuple(map(scaled, plan.steps)))


def measure(plan: PlanFile, pools: "WorkerPools", *, by_step: bool = True) -> tuple[float, list[float | None]]:
    """The microseconds of one call, with its weights prepared, and of each step alone: None for one that runs once.

    The plan has fixed sizes, as `PlanFile.at` gives them. Without `by_step`, the list is empty.
    """
    once, timed = [step for step in plan.steps if step.once], [step for step in plan.steps if not step.once]
    parts = [Executable.of([*once, step], plan.workspace) for step in timed] if by_step and len(timed) > 1 else []
    graph = _simplified(plan, plan.band).at(plan.params)
    total, *alone = pools.time(graph, plan.separately.executable, parts)
    times = iter(alone or [total])
    if plan.has_runs:
        (total,) = pools.time(graph, plan.executable, [])
    return total, [None if step.once else next(times) for step in plan.steps if by_step]
