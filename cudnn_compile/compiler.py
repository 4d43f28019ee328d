"""A graph to a plan."""

import logging
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from cudnn_compile import progress
from cudnn_compile.cuda import cudnn, nvrtc
from cudnn_compile.devices import Device
from cudnn_compile.diagnostics import UnsupportedError
from cudnn_compile.ir import Graph
from cudnn_compile.ir.regions import anonymize, extract
from cudnn_compile.passes.assembly import executable, lay_out, owners
from cudnn_compile.passes.bands import bands_of
from cudnn_compile.passes.cost import floor_us
from cudnn_compile.passes.partition import partition, with_workspace_limit
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.sections import needs_sections, placement_digest
from cudnn_compile.passes.simplify import simplify
from cudnn_compile.passes.weights import calls_of, mark_preparation
from cudnn_compile.plan.bands import BandPlan
from cudnn_compile.plan.persistent import Persistent, with_room_for
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.steps import Schedule, Step, Workspace
from cudnn_compile.sizes import Band, in_band, most
from cudnn_compile.tune.near_ties import settle_near_ties
from cudnn_compile.tune.persistent import for_regions, try_persistent
from cudnn_compile.tune.repair import Part, WholePlan
from cudnn_compile.tune.search import Results, Search
from cudnn_compile.tune.settings import Settings
from cudnn_compile.version import __version__
from cudnn_compile.workers.pools import WorkerPools
from cudnn_compile.workers.threads import in_parallel, together

_OLDEST_CAPABILITY = 80

_log = logging.getLogger(__name__)


def check_fits(graph: Graph, device: Device) -> None:
    """Refuses a graph that the device cannot run. Weights that only together exceed its memory get a warning."""
    if device.capability < _OLDEST_CAPABILITY:
        raise UnsupportedError(f"{device.model} is too old: plans need compute capability 8.0 or later")
    weights = [tensor.nbytes for tensor in graph.having("input") if tensor.weight]
    needed = sum(tensor.nbytes for tensor in graph.having("input", "output") if not tensor.alias)
    if most(needed) + max((most(tensor.nbytes) for tensor in graph.having("virtual")), default=0) <= device.memory:
        return  # nearly always, and partitioning a whole model is slow
    needed += max(
        (
            tensor.nbytes
            for region in partition(graph)
            for tensor in owners(graph, (t.name for t in region.having("output")))
            if tensor.role == "virtual"
        ),
        default=0,
    )
    if (needed := most(needed)) > device.memory:
        excess = (
            f"its tensors take {needed / 2**30:.1f} GiB ({needed} bytes), "
            f"but {device.name} has {device.memory / 2**30:.1f} GiB ({device.memory} bytes)"
        )
        if needed - sum(weights) + max(weights, default=0) > device.memory:
            raise UnsupportedError(excess)
        _log.warning(
            "%s: %s, so the plan runs only on weights that share memory, or are in managed memory", graph.name, excess
        )


def _within_limit(graph: Graph, regions: list[Graph]) -> list[Graph]:
    """Leaves each region the workspace that the tensors between regions do not take."""
    limit = graph.options.max_workspace
    if limit is None:
        return regions
    between = {tensor.name: tensor.nbytes for tensor in graph.having("virtual")}
    uses = (owners(graph, (t.name for t in region.having("input", "output"))) for region in regions)
    taken = lay_out(between, ([t.name for t in tensors] for tensors in uses)).size
    return [with_workspace_limit(region, max(0, limit - taken - 256 * (taken > 0))) for region in regions]


def _check_is_one_step(graph: Graph, regions: list[Graph]) -> None:
    if len(regions) > 1:
        raise UnsupportedError(
            f"no cuDNN engine runs it whole: it falls into {len(regions)} parts, of which the first ends at "
            f"`{regions[0].nodes[-1].name}`; make each part a graph"
        )
    for tensor in graph.having("output"):
        if tensor.alias:
            raise UnsupportedError(f"no cuDNN engine is known to work in place: remove the `alias` of `{tensor.name}`")


def _winners(graph: Graph, regions: list[Graph], search: Search) -> list[Part]:
    """Only distinct regions get a thread: one that waited for its twin would keep a later region from starting."""
    parts = list(map(anonymize, regions))
    distinct = {part.key: region for part, region in zip(parts, regions, strict=True)}

    def winner(region: Graph) -> Schedule:
        _, best = search.solve(region)
        advance()
        return best

    with progress.stage(graph.name, "compiling regions", len(distinct)) as advance:
        winners = dict(zip(distinct, in_parallel(winner, distinct.values()), strict=True))
    return [(part, winners[part.key]) for part in parts]


def _schedule(graph: Graph, placed: Graph, regions: list[Graph], search: Search) -> tuple[Schedule, list[Part] | None]:
    """The schedule, and its parts if they are the winners of a search."""
    pools, plan = search.pools, WholePlan(graph, placed, search)
    if search.settings.whole_graph:
        _check_is_one_step(graph, regions)
    # A lone region's winner has been verified as the whole plan, unless it is to run in place or at other sizes.
    is_in_place = any(tensor.alias for tensor in graph.having("output"))
    whole = pools.ordinal is not None and (len(regions) > 1 or is_in_place or graph.band is not None)
    at_once = whole and not graph.band and not needs_sections(graph, len(regions))
    parts, _ = together(lambda: _winners(graph, regions, search), lambda: at_once and pools.verification(graph))
    parts = settle_near_ties(plan, parts)
    schedule, winners = plan.verified(parts) if whole else (plan.schedule(parts), parts)
    size, limit = executable(schedule).workspace.size, graph.options.max_workspace
    if limit is not None and size > limit:
        raise UnsupportedError(f"it needs {size} bytes of workspace, but max_workspace is {limit}")
    return schedule, winners


def _affordable_schedule(graph: Graph, placed: Graph, search: Search) -> tuple[Schedule, list[Part] | None]:
    """If sharing out `max_workspace` fails, takes smaller regions, and then ones that need none of their own."""
    for leading_norms in (True, False):
        try:
            regions = partition(placed, leading_norms=leading_norms)
            return _schedule(graph, placed, _within_limit(placed, regions), search)
        except UnsupportedError:
            if graph.options.max_workspace is None or search.settings.whole_graph:
                raise
    frugal = [with_workspace_limit(region, 0) for region in partition(placed, ambitious=False)]
    return _schedule(graph, placed, frugal, search)


def floor_of_a_call(graph: Graph, device: Device) -> float:
    calls = calls_of(mark_preparation(graph))
    outputs = {tensor.name for tensor in graph.having("output")}
    return floor_us(graph if calls is graph else extract(calls, calls.nodes, outputs), device)


class _Compiled(NamedTuple):
    """The work of a graph with fixed sizes, or of one band."""

    steps: tuple[Step, ...]
    workspace: Workspace
    floor_us: float
    placement: str
    searched: bool
    persistent: Persistent | None


def _compile(graph: Graph, search: Search) -> _Compiled:
    settings, device, simple = search.settings, search.pools.device, simplify(graph)
    search = replace(search, settings=for_regions(settings))
    placed = place_views(simple) if settings.whole_graph else mark_preparation(place_views(simple))
    check_fits(placed, device)
    schedule, winners = _affordable_schedule(simple, placed, search)
    persistent = None
    if winners and not graph.band:
        schedule, persistent = try_persistent(WholePlan(simple, placed, search), winners, schedule, settings)
    workspace, floor = with_room_for(executable(schedule).workspace, persistent), floor_of_a_call(simple, device)
    return _Compiled(schedule.steps, workspace, floor, placement_digest(placed), winners is not None, persistent)


def _with_bands(plan: PlanFile, whole: Band, parts: dict[Band, _Compiled]) -> PlanFile:
    """`plan` with the steps of every band. Its floor is that of the band which it is tuned most for."""
    steps: list[Step] = []
    bands = []
    for band, part in parts.items():
        first, steps = len(steps), [*steps, *part.steps]
        bands.append(BandPlan(band, first, len(steps), part.workspace, part.floor_us, part.placement))
    return replace(
        plan,
        steps=tuple(steps),
        workspace=Workspace(max(each.workspace.size for each in bands), {}),
        floor_us=next(each.floor_us for each in bands if whole.typical in each.band),
        placement=None,
        ranges=whole,
        bands=tuple(bands),
    )


def compile_graph(
    graph: Graph, document: dict[str, Any], pools: WorkerPools, settings: Settings, results: Results | None = None
) -> PlanFile:
    """`document` is the graph as a graph file's content, for the plan to keep."""
    if graph.band and settings.whole_graph:
        raise UnsupportedError("a cuDNN engine is built for fixed sizes, so none runs a graph with `ranges` whole")
    search, bands = Search(pools, settings, results), bands_of(graph) if graph.band else []
    parts = in_parallel(lambda band: _compile(in_band(graph, band), search), bands) or [_compile(graph, search)]
    first, on_gpu = parts[0], pools.ordinal is not None
    plan = PlanFile(
        name=graph.name,
        graph=document,
        params=dict(graph.params),
        settings={**asdict(graph.options), **settings.to_json()},
        device=pools.device.model,
        cudnn_version=cudnn.version(),
        libraries={"cudnn_compile": __version__, "nvrtc": nvrtc.version()},
        tuned=on_gpu and all(part.searched for part in parts) and settings.effort != "heuristic",
        verified=on_gpu,
        floor_us=first.floor_us,
        tensors=tuple(graph.having("input", "scalar", "output")),
        steps=first.steps,
        workspace=first.workspace,
        placement=first.placement,
        persistent=first.persistent,
    )
    return _with_bands(plan, graph.band, dict(zip(bands, parts, strict=True))) if graph.band else plan
