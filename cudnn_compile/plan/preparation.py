"""The work on weights of all a plan's bands as one, so that what several of them prepare alike is held once."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from cudnn_compile.ir.disjoint_sets import DisjointSets
from cudnn_compile.plan.steps import Executable, Launch, Workspace, memory_uses


def _connected_parts(executable: Executable) -> Iterator[list[Launch]]:
    """The launches that run once, in groups of which no two share a buffer."""
    workspace, groups, parts = executable.workspace, DisjointSets(), defaultdict(list)
    uses = memory_uses(executable.preparation, workspace.windows)
    buffers = [[name for name in names if name in workspace.prepared] for names in uses]
    for names in buffers:
        groups.join(names)
    for launch, names in zip(executable.preparation, buffers, strict=True):
        parts[groups.root(names[0])].append(launch)
    yield from parts.values()


def _renamed(workspace: Workspace, names: dict[str, str]) -> Workspace:
    windows = tuple((names.get(name, name), names.get(base, base), offset) for name, base, offset in workspace.windows)
    return replace(workspace, windows=windows)


def shared_preparation(executables: Sequence[Executable]) -> tuple[Executable, list[Executable]]:
    """An executable of launches that all run once, and the calls of each executable, which read its buffers."""
    launches: list[Launch] = []
    sizes: dict[str, int] = {}
    windows: dict[str, tuple[str, str, int]] = {}
    numbers: dict[Hashable, int] = {}  # of the distinct parts
    calls = []
    for executable in executables:
        workspace, renames = executable.workspace, dict[str, str]()
        places = {window[0]: window for window in workspace.windows}
        for part in _connected_parts(executable):
            named = dict.fromkeys(name for launch in part for name in launch.tensors)
            own_windows = tuple(places[name] for name in named if name in places)
            named |= dict.fromkeys(base for _, base, _ in own_windows)
            own = [name for name in named if name in workspace.prepared or name in places]

            # A name with a tab is no tensor's.
            local = {name: f"\t{position}" for position, name in enumerate(own)}
            key = (
                tuple(launch.renamed(local) for launch in part),
                _renamed(Workspace(0, {}, own_windows), local).windows,
                tuple(map(workspace.prepared.get, own)),
            )
            is_new = key not in numbers
            shared = {name: f"prepared {numbers.setdefault(key, len(numbers))}{local[name]}" for name in own}
            renames |= {name: shared[name] for name in own if name in workspace.prepared}
            if is_new:
                launches += (launch.renamed(shared) for launch in part)
                sizes |= {shared[name]: workspace.prepared[name] for name in own if name in workspace.prepared}
                windows |= {each[0]: each for each in _renamed(Workspace(0, {}, own_windows), shared).windows}
        own_calls = executable.calls
        if renames:
            renamed = tuple(launch.renamed(renames) for launch in own_calls.launches)
            own_calls = Executable(renamed, _renamed(own_calls.workspace, renames))
        calls.append(own_calls)
    preparing = Workspace(0, {}, tuple(windows.values()), prepared=sizes)
    return Executable(tuple(launches), preparing, once=frozenset(range(len(launches)))), calls
