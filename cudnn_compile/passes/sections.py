"""A model's plan as short runs of launches, each with the graph that it computes, so that each can be verified alone.

A whole model would need all its weights in memory, a float64 evaluation of every layer, and a tolerance so wide at the
last layer that it would hide a fault. Equal layers are equal sections, of which one is checked.
"""

import hashlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from cudnn_compile.ir import Graph, Tensor
from cudnn_compile.ir.regions import ancestors, anonymize
from cudnn_compile.ops.quantized import UnpackInt4
from cudnn_compile.ops.shapes import packed_like
from cudnn_compile.ops.views import View
from cudnn_compile.passes.assembly import without_staging
from cudnn_compile.passes.weights import has_weights
from cudnn_compile.plan.steps import Executable, Workspace, memory_uses

_FEWEST_LAUNCHES, _MOST_LAUNCHES = 8, 24  # about one layer of a transformer
_MOST_LAUNCHES_AT_ONCE = 32


@dataclass(frozen=True)
class Section:
    """Its tensors are numbered, as a region's are. `last_node` is a name in the user's graph."""

    graph: Graph
    executable: Executable
    launches: range
    last_node: str


def needs_sections(placed: Graph, launches: int) -> bool:
    """Whether a plan of so many launches is a model's. One that trains has no weights, but is long."""
    return has_weights(placed) or launches > _MOST_LAUNCHES_AT_ONCE


def placement_digest(placed: Graph) -> str:
    """Launches name a placed graph's tensors. A graph that is placed again has the same ones if it has this digest."""
    tensors = sorted((t.name, t.dim, t.stride, t.dtype.name) for t in placed.tensors.values())
    nodes = sorted(ascii((node.op, sorted(node.inputs.items()), sorted(node.outputs.items()))) for node in placed.nodes)
    return hashlib.sha256(ascii((tensors, nodes, sorted(placed.windows.items()))).encode()).hexdigest()[:40]


def _sources_of_outputs(placed: Graph) -> dict[str, str]:
    """For each output that is only a view of a computed tensor, which fills the output's memory: that tensor."""
    sources = {}
    for output in placed.having("output"):
        name = output.name
        while (node := placed.producers.get(name)) and isinstance(node.op, View) and "X" in node.inputs:
            name = node.inputs["X"]
        fills_it = placed.windows.get(name) == (output.name, 0) and placed.tensors[name].nbytes == output.nbytes
        if node and fills_it and not output.alias:
            sources[output.name] = name
    return sources


def _rebased(windows: Mapping[str, tuple[str, int]], sources: Mapping[str, str]) -> dict[str, tuple[str, int]]:
    """With each output as a window on its source, so that a later section can take the source for an input."""
    moved = {name: (sources.get(base, base), offset) for name, (base, offset) in windows.items()}
    moved |= {output: (source, 0) for output, source in sources.items()}
    return {name: window for name, window in moved.items() if name != window[0]}


class Sections:
    """Cuts one plan. A *buffer* is any memory that launches write: an output, a virtual tensor, or a step's own."""

    def __init__(self, placed: Graph, executable: Executable) -> None:
        # A staged output lives until the plan's end, and would make all that follows it one section.
        placed, executable = without_staging(placed, executable)
        self.graph, self.executable = placed, executable
        sources = _sources_of_outputs(placed)
        self.outputs = {sources.get(tensor.name, tensor.name) for tensor in placed.having("output")}
        self.windows = _rebased({name: (base, at) for name, base, at in executable.workspace.windows}, sources)
        self.uses = memory_uses(executable.launches, tuple((name, *window) for name, window in self.windows.items()))
        self.given = {tensor.name for tensor in placed.having("input", "scalar")}
        self.producers = dict(placed.producers)
        self.positions = {id(node): position for position, node in enumerate(placed.nodes)}
        self.read_in_parts = {
            base
            for name, (base, _) in _rebased(placed.windows, sources).items()
            if any(node.op.pattern != "view" for node in placed.consumers[name]) and not self._is_view_of(name, base)
        }
        self.first_use: dict[str, int] = {}
        self.last_use: dict[str, int] = {}
        last_private_use: dict[str, int] = {}  # until then, the buffer cannot be another section's input
        for position, launch in enumerate(executable.launches):
            for name, buffer in zip(launch.tensors, self.uses[position], strict=True):
                if buffer not in self.given:
                    self.first_use.setdefault(buffer, position)
                    self.last_use[buffer] = position
                    if name in launch.writes or not self._is_derived(name, buffer):
                        last_private_use[buffer] = position
        self.private = self._crossing(last_private_use)  # a section may start or end where this is 0

    def _is_view_of(self, name: str, buffer: str) -> bool:
        """Whether the graph derives the tensor from that buffer, and not the other way, as from a part of it."""
        while name != buffer and (node := self.producers.get(name)) and isinstance(node.op, View | UnpackInt4):
            name = node.inputs["X"]
        return name == buffer and buffer in self.graph.tensors

    def _is_derived(self, name: str, buffer: str) -> bool:
        """The same, also for a window that a step has on one of its inputs, whichever of them that is."""
        if name in self.graph.tensors:
            return self._is_view_of(name, buffer)
        return buffer in self.graph.tensors and buffer not in self.read_in_parts

    def _crossing(self, ends: Mapping[str, int]) -> list[int]:
        """Before each launch, how many buffers have been used, and are used again up to their `ends`."""
        changes = [0] * (len(self.uses) + 1)
        for buffer, end in ends.items():
            changes[self.first_use[buffer] + 1] += 1
            changes[end + 1] -= 1
        return list(accumulate(changes))

    def _ranges(self) -> Iterator[range]:
        """Each ends where the fewest buffers are in use, which in a stack of layers is the same place in each."""
        live, private, count = self._crossing(self.last_use), self.private, len(self.uses)
        start = 0
        while count - start > _MOST_LAUNCHES:
            allowed = (end for end in range(start + _FEWEST_LAUNCHES, count + 1) if not private[end])
            first = next(allowed)
            near = (end for end in range(first, start + _MOST_LAUNCHES + 1) if not private[end])
            end = min(near, key=live.__getitem__, default=first)
            yield range(start, end)
            start = end
        if start < count:
            yield range(start, count)

    def _is_result(self, buffer: str, launches: range) -> bool:
        return self.last_use[buffer] >= launches.stop or buffer in self.outputs

    def _graph(self, launches: range) -> Graph:
        used = dict.fromkeys(buffer for position in launches for buffer in self.uses[position])
        inputs = [name for name in used if self.first_use.get(name, -1) < launches.start]
        outputs = [name for name in used if name not in inputs and self._is_result(name, launches)]
        producers = ChainMap[str, Any](dict.fromkeys(inputs), self.producers)  # the search ends at the inputs
        nodes = sorted(ancestors(outputs, producers), key=lambda node: self.positions[id(node)])
        names = [name for node in nodes for name in (*node.inputs.values(), *node.outputs.values())]
        names += (*inputs, *filter(None, (self.graph.tensors[name].alias for name in outputs)))

        def in_section(tensor: Tensor) -> Tensor:
            if tensor.name in self.given or tensor.role == "constant":
                return tensor
            alignment = 16 if tensor.role == "virtual" else tensor.alignment
            if tensor.name in inputs:
                return replace(tensor, role="input", alignment=alignment, alias=None)
            if tensor.name in outputs:
                return replace(tensor, role="output", alignment=alignment, weight=False)
            return Tensor(tensor.name, tensor.dim, packed_like(tensor), tensor.dtype, "virtual")

        return Graph(
            "", {name: in_section(self.graph.tensors[name]) for name in names}, tuple(nodes), self.graph.options
        )

    def _section(self, launches: range) -> Section | None:
        """None if no later launch reads what these write, as when it is needed only for its shape."""
        graph, layout = self._graph(launches), self.executable.workspace
        if not graph.nodes:
            return None
        anonymous = anonymize(graph)
        numbers = {name: number for number, name in anonymous.tensor_names.items()}
        own = self.executable.launches[launches.start : launches.stop]
        named = [name for launch in own for name in launch.tensors]
        viewed = {name: self.windows[name] for name in named if name in self.windows}
        used = dict.fromkeys([*named, *(base for base, _ in viewed.values())])
        numbers |= {name: f"b{i}" for i, name in enumerate(used) if name not in numbers}
        bound = {tensor.name for tensor in graph.having("input", "output")}
        offsets = {numbers[name]: layout.offsets[name] for name in used if name in layout.offsets and name not in bound}
        windows = tuple((numbers[name], numbers[base], offset) for name, (base, offset) in viewed.items())
        tensors = {n: replace(t, alias=t.alias and numbers[t.alias]) for n, t in anonymous.region.tensors.items()}
        return Section(
            replace(anonymous.region, tensors=tensors),
            Executable(tuple(launch.renamed(numbers) for launch in own), Workspace(layout.size, offsets, windows)),
            launches,
            graph.nodes[-1].name,
        )

    def _distinct(self, ranges: Iterable[range]) -> list[Section]:
        """Sections that differ only in where their buffers lie count as one."""
        distinct: dict[object, Section] = {}
        for section in filter(None, map(self._section, ranges)):
            key = repr(section.graph), section.executable.launches, section.executable.workspace.windows
            distinct.setdefault(key, section)
        return list(distinct.values())

    def whole(self) -> list[Section]:
        """The sections that make up the plan, in order."""
        return self._distinct(self._ranges())

    def pairs(self, section: Section) -> list[Section]:
        """Each two neighbouring steps of a section: too few to magnify each other's rounding."""
        cuts = [at for at in range(section.launches.start, section.launches.stop + 1) if not self.private[at]]
        return self._distinct(map(range, cuts, cuts[2:])) or [section]
