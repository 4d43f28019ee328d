"""Joining the schedules of regions into one, with its buffers in one workspace."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from cudnn_compile.ir import Graph, Tensor
from cudnn_compile.ir.regions import Anonymous, extract, fresh_names
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.weights import is_preparation
from cudnn_compile.plan.calling import copied_pair
from cudnn_compile.plan.steps import Executable, KernelLaunch, Schedule, Step, Workspace, memory_uses
from cudnn_compile.rounding import round_up
from cudnn_compile.sizes import most

_ALIGNMENT = 256
_MOST_COPIES = 64  # in one launch


def owners(graph: Graph, names: Iterable[str]) -> list[Tensor]:
    """For each tensor, the one whose memory it lies in: itself, unless it is a window."""
    return [graph.tensors[graph.windows[name][0] if name in graph.windows else name] for name in names]


def compose(graph: Graph, parts: Iterable[tuple[Anonymous, Schedule]]) -> Schedule:
    """The schedule of `graph`, given one for each of its regions."""
    steps: list[Step] = []
    buffers: dict[str, int] = {}
    windows = dict(graph.windows)
    fresh = fresh_names("buffer", graph.tensors)
    has_calls = not is_preparation(graph)
    for part, schedule in parts:
        if has_calls and is_preparation(part.region):  # its time is no call's
            once = (replace(step, once=True, time_us=None, floor_us=0.0) for step in schedule.steps)
            schedule = replace(schedule, steps=tuple(once))
        own = (*schedule.buffers, *(name for name, _, _ in schedule.windows))
        named = schedule.renamed({**part.tensor_names, **{name: next(fresh) for name in own}})
        for name, base, offset in named.windows:
            owner, start = graph.windows.get(base, (base, 0))
            windows[name] = owner, start + offset
        steps += (replace(s, nodes=tuple(dict.fromkeys(part.node_names[n] for n in s.nodes))) for s in named.steps)
        written = owners(graph, (part.tensor_names[tensor.name] for tensor in part.region.having("output")))
        buffers |= {**named.buffers, **{t.name: t.nbytes for t in written if t.role == "virtual"}}
    used = dict.fromkeys(name for step in steps for launch in step.launches for name in launch.tensors)
    return Schedule(tuple(steps), buffers, tuple((name, *windows[name]) for name in used if name in windows))


def clobbering_outputs(graph: Graph, schedule: Schedule) -> list[Tensor]:
    """The outputs that, written in place, would overwrite their `alias` while it is still needed."""
    launches, uses = list(schedule.launches), memory_uses(schedule.launches, schedule.windows)
    last_use = {name: i for i, names in enumerate(uses) for name in names}
    first_use = {name: i for i, names in reversed(list(enumerate(uses))) for name in names}

    places = {name: (base, offset) for name, base, offset in schedule.windows}

    def is_safe(output: str, alias: str) -> bool:
        first_write, last_read = first_use[output], last_use.get(alias, -1)
        if last_read != first_write:
            return last_read < first_write
        launch = launches[first_write]
        if isinstance(launch, KernelLaunch) and launch.is_copy:  # in place it is not run, whatever views it copies
            written, read = (places.get(name, (name, 0)) for name in launch.in_place[0])
            return written[1] == read[1]
        in_place = isinstance(launch, KernelLaunch) and (output, alias) in launch.in_place
        # A window on the alias would read other elements than the thread writes.
        reads_window = uses[first_write].count(alias) != launch.tensors.count(alias)
        return in_place and not reads_window

    return [tensor for tensor in graph.having("output") if tensor.alias and not is_safe(tensor.name, tensor.alias)]


def _staging_buffer(output: str, graph: Graph) -> str:
    return next(fresh_names(f"{output}.staged", graph.tensors))


def protect_aliases(graph: Graph, schedule: Schedule, solve: Callable[[Graph], tuple[Anonymous, Schedule]]) -> Schedule:
    """Sends each clobbering output to a buffer, and copies it into place at the end. `solve` schedules the copies."""
    editor = Editor(graph)
    staged: dict[str, str] = {}
    for tensor in clobbering_outputs(graph, schedule):
        buffer = staged[tensor.name] = _staging_buffer(tensor.name, graph)
        editor.tensors[buffer] = Tensor(buffer, tensor.dim, tensor.stride, tensor.dtype, "virtual")
        editor.pointwise(graph.producers[tensor.name], "IDENTITY", tensor.name, buffer)
    copying = replace(editor.result(), windows={})
    batches = (copying.nodes[start : start + _MOST_COPIES] for start in range(0, len(staged), _MOST_COPIES))
    copies = compose(copying, (solve(extract(copying, nodes, staged)) for nodes in batches))
    buffers = {**schedule.buffers, **{buffer: graph.tensors[name].nbytes for name, buffer in staged.items()}}
    redirected = schedule.renamed(staged)
    return Schedule(redirected.steps + copies.steps, buffers, redirected.windows)


def without_staging(graph: Graph, plan: Executable) -> tuple[Graph, Executable]:
    """Undoes `protect_aliases`: the last copies go, and the outputs that they wrote have memory of their own."""
    buffers = {_staging_buffer(tensor.name, graph): tensor.name for tensor in graph.having("output") if tensor.alias}
    outputs = {buffer: name for buffer, name in buffers.items() if buffer in plan.workspace.offsets}
    apart = {name: replace(graph.tensors[name], alias=None) for name in outputs.values()}
    launches = tuple(launch.renamed(outputs) for launch in plan.launches if apart.keys().isdisjoint(launch.writes))
    windows = tuple((name, outputs.get(base, base), offset) for name, base, offset in plan.workspace.windows)
    plan = replace(plan, launches=launches, workspace=replace(plan.workspace, windows=windows))
    return replace(graph, tensors={**graph.tensors, **apart}), plan


def _first_fit(order: Iterable[str], sizes: Mapping[str, int], rivals: Mapping[str, list[str]]) -> Workspace:
    """Places each buffer in turn at the lowest offset that the buffers which live beside it leave free."""
    offsets: dict[str, int] = {}
    for name in order:
        start = 0
        for begin, size in sorted((offsets[rival], sizes[rival]) for rival in rivals[name] if rival in offsets):
            if begin - start >= sizes[name]:
                break
            start = max(start, round_up(begin + size, _ALIGNMENT))
        offsets[name] = start
    return Workspace(max((offset + sizes[name] for name, offset in offsets.items()), default=0), offsets)


def lay_out(sizes: Mapping[str, int], uses: Iterable[Iterable[str]]) -> Workspace:
    """Gives each buffer memory from its first use to its last: in the order of their uses, or largest first.

    A buffer whose size varies has room for its largest, so no offset varies.
    """
    sizes = {name: most(size) for name, size in sizes.items()}
    buffers_by_launch = [[name for name in names if name in sizes] for names in uses]
    last = {name: launch for launch, names in enumerate(buffers_by_launch) for name in names}
    rivals: dict[str, list[str]] = {}
    live: dict[str, None] = {}
    for launch, names in enumerate(buffers_by_launch):
        new = dict.fromkeys(name for name in names if name not in rivals)
        for name in sorted(new, key=lambda name: -sizes[name]):
            rivals[name] = list(live)
            for rival in live:
                rivals[rival].append(name)
            live[name] = None
        for name in names:
            if last[name] == launch:
                live.pop(name, None)
    orders = rivals, sorted(rivals, key=lambda name: -sizes[name])
    return min((_first_fit(order, sizes, rivals) for order in orders), key=lambda workspace: workspace.size)


def _sharing_memory(schedule: Schedule) -> dict[str, str]:
    """Each buffer that is only ever a copy of another, whose content is final by then, with that other.

    If they lie at one address the copy is left out. So padding costs nothing between two steps of a plan.
    """
    launches = list(schedule.launches)
    copies = [(i, pair) for i, launch in enumerate(launches) if (pair := copied_pair(launch))]
    places = {name: (base, offset) for name, base, offset in schedule.windows}
    writes = [(i, places.get(name, (name, 0))[0]) for i, launch in enumerate(launches) for name in launch.writes]
    writers, last_write = Counter(name for _, name in writes), {name: i for i, name in writes}
    hosts: dict[str, str] = {}
    for position, pair in copies:
        (copy, copy_offset), (source, source_offset) = (places.get(name, (name, 0)) for name in pair)
        are_buffers = copy in schedule.buffers and source in schedule.buffers and copy_offset == source_offset == 0
        if are_buffers and writers[copy] == 1 and last_write.get(source, position) < position:
            hosts[copy] = hosts.get(source, source)
    return hosts


def _workspace(buffers: Mapping[str, int], uses: Iterable[Iterable[str]], hosts: Mapping[str, str]) -> Workspace:
    """`lay_out`, with each of `hosts` at the offset of its host, which has room for both."""
    sizes: dict[str, int] = {}
    for name, size in buffers.items():
        sizes[hosts.get(name, name)] = max(most(size), sizes.get(hosts.get(name, name), 0))
    laid_out = lay_out(sizes, ([hosts.get(name, name) for name in names] for names in uses))
    guests = {name: laid_out.offsets[host] for name, host in hosts.items()}
    return replace(laid_out, offsets={**laid_out.offsets, **guests})


def executable(schedule: Schedule) -> Executable:
    uses, hosts = memory_uses(schedule.launches, schedule.windows), _sharing_memory(schedule)
    whole = Executable.of(schedule.steps, replace(_workspace(schedule.buffers, uses, hosts), windows=schedule.windows))
    if not whole.once:
        return whole
    prepared = {
        name: schedule.buffers[name] for i in sorted(whole.once) for name in uses[i] if name in schedule.buffers
    }
    others = {name: size for name, size in schedule.buffers.items() if name not in prepared}
    launches = whole.calls.launches
    named = {name for launch in launches for name in launch.tensors}
    windows = tuple(window for window in schedule.windows if window[0] in named)
    of_calls = replace(_workspace(others, memory_uses(launches, windows), hosts), windows=windows)
    size = max(whole.workspace.size, of_calls.size)
    return replace(whole, workspace=replace(whole.workspace, size=size, prepared=prepared, of_calls=of_calls))
