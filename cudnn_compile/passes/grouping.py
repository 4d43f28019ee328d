"""Gathering a graph's nodes, in one pass, into the groups that a kernel could run."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from math import prod

from cudnn_compile.ir import Graph, Node, Shape
from cudnn_compile.ir.regions import ancestors, extract, inputs_of
from cudnn_compile.ops.base import main_output
from cudnn_compile.ops.indexed import indexed_inputs, is_costly
from cudnn_compile.ops.indexing import Overwrite, Update
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.shapes import trimmed
from cudnn_compile.passes.amax import is_amax, is_whole_amax
from cudnn_compile.passes.coefficients import shared_coefficient_work
from cudnn_compile.passes.column_sums import sums_beside_a_norm
from cudnn_compile.passes.deferral import deferred_nodes
from cudnn_compile.passes.projections import projection_region
from cudnn_compile.passes.prologues import MOST_RECOMPUTED
from cudnn_compile.passes.rules import statistic_dim

_MOST_LOOSE = 40  # nodes that wait for a consumer to fuse with
MOST_FUSED = 80  # keeps a kernel quick to compile, and its parameters within the limit
_MOST_WAITING = 8192  # elements
_MOST_ROW_NODES = 4  # each may read a long row once more


def _side_outputs(node: Node) -> list[str]:
    """The outputs that are always stored, and take no epilogue: a contraction's after the first, as its statistics."""
    if node.op.pattern == "contraction":
        return [name for port, name in node.outputs.items() if port != main_output(node)]
    return list(node.outputs.values()) if node.op.pattern == "standalone" or isinstance(node.op, Overwrite) else []


@dataclass
class _Group:
    domain: Shape
    nodes: dict[int, Node] = field(default_factory=dict)
    statistic: Shape | None = None  # of one value a row, once it sums along rows and in no other way
    is_projection: bool = False

    def has(self, pattern: str) -> bool:
        return any(node.op.pattern == pattern for node in self.nodes.values())

    @property
    def is_elementwise(self) -> bool:
        return all(node.op.pattern == "elementwise" for node in self.nodes.values())


class Partitioner:
    """Groups run in the order in which they open, so a node may join the last group that it reads from.

    An elementwise node that can join none stays loose until a consumer takes it along. If it is smaller than that
    consumer it stays loose even then, and each consumer computes it again. A view is in no group: its source goes to
    memory, and only a later group may read it. So does what a node reads at other positions than its own.
    """

    def __init__(self, graph: Graph, prologues: bool, norms: bool, projections: Iterable[list[Node]] = ()) -> None:
        self.graph, self.prologues, self.norms = graph, prologues, norms
        self.order = {id(node): position for position, node in enumerate(graph.nodes)}
        self.projections = {id(node): members for members in projections for node in members}
        self.deferred = deferred_nodes(graph)
        self.groups: list[_Group] = []
        self.home: dict[str, int] = {}
        self.loose: dict[str, Node] = {}
        self.viewed: set[str] = set()
        self.in_memory: set[str] = set()  # what only a later group may read

    def shape(self, name: str) -> Shape:
        return trimmed(self.graph.tensors[name].dim)

    def domain(self, node: Node) -> Shape:
        if node.op.pattern == "contraction":
            return self.shape(node.outputs[main_output(node)])
        if isinstance(node.op, Overwrite):
            dims = self.graph.dims_at(node)
            return trimmed(node.op.picked_dim(dims["Y"], dims["INDEX"]))
        names = [*node.outputs.values(), *(node.inputs.values() if node.op.pattern == "rows" else ())]
        return self.shape(max(names, key=lambda name: self.graph.tensors[name].size))

    def with_loose(self, node: Node) -> list[Node]:
        return [*ancestors(node.inputs.values(), self.loose), node]

    def statistic(self, node: Node) -> Shape | None:
        dim = statistic_dim(node.op, node, self.graph)
        return None if dim is None else trimmed(dim)

    def takes_rows(self, group: _Group, node: Node) -> bool:
        """Several nodes that sum share a group if they have the same rows. A bias's gradient may join a norm's."""
        if count := sum(other.op.pattern == "rows" for other in group.nodes.values()):
            if self.norms and sums_beside_a_norm(node, group.nodes.values(), self.graph):
                return True
            return count < _MOST_ROW_NODES and group.statistic is not None and group.statistic == self.statistic(node)
        if any(other.op.is_staged or isinstance(other.op, Overwrite) for other in group.nodes.values()):
            return False
        if is_amax(node) and group.has("contraction"):  # one along rows would only keep siblings apart
            return self.norms and is_whole_amax(node, self.graph)
        # A small norm is left out of a product's group, since it may join the next product as its prologue.
        return not group.has("contraction") or (self.norms and prod(group.domain) > MOST_RECOMPUTED)

    def prerequisites(self, nodes: Collection[Node]) -> set[str]:
        """What earlier launches must write: what these nodes look up, and what is made of a tensor that they update."""
        updated = (node.inputs["X"] for node in nodes if isinstance(node.op, Update) and node.op.in_place)
        readers = [reader for name in updated for reader in self.graph.consumers[name] if reader not in nodes]
        return indexed_inputs(nodes).union(*(reader.outputs.values() for reader in readers))

    def accepts(self, number: int, nodes: list[Node]) -> bool:
        group, node = self.groups[number], nodes[-1]
        sums = node.op.pattern == "rows"
        arithmetic = all(isinstance(each.op, Pointwise) or each.op.pattern == "rows" for each in nodes)
        shapes = (group.domain, group.statistic) if arithmetic else (group.domain,)
        return (
            self.domain(node) in ((group.domain,) if sums else shapes)
            and len(group.nodes) + len(nodes) <= MOST_FUSED
            and not (group.has("standalone") or group.is_projection)
            and (group.is_elementwise or not isinstance(node.op, Overwrite))
            and all(self.home.get(name, -1) < number for name in self.prerequisites(nodes))
            and (not sums or self.takes_rows(group, node))
            and all(
                self.shape(name) in shapes and name not in self.in_memory
                for name in inputs_of(nodes)
                if self.home.get(name) == number
            )
        )

    def put(self, nodes: list[Node], number: int | None = None) -> None:
        if number is None:
            number = len(self.groups)
            self.groups.append(_Group(self.domain(nodes[-1])))
        group = self.groups[number]
        if nodes[-1].op.pattern == "rows":
            has_other_sums = group.has("rows") and group.statistic is None
            group.statistic = None if has_other_sums else self.statistic(nodes[-1])
        for node in nodes:
            group.nodes[id(node)] = node
            if node is nodes[-1] or self.domain(node) == group.domain:
                for name in node.outputs.values():
                    self.home[name] = number
                    self.loose.pop(name, None)

    def settle(self, name: str) -> None:
        """Gives a loose tensor a home: beside other elementwise work of its shape, if that came last."""
        if name in self.loose:
            nodes, last = self.with_loose(self.loose[name]), len(self.groups) - 1
            joins = last >= 0 and not self.groups[last].has("contraction") and self.accepts(last, nodes)
            self.put(nodes, last if joins else None)

    def is_private(self, nodes: list[Node]) -> bool:
        """Whether only these nodes need what all but the last of them write."""
        inside, names = set(map(id, nodes)), [name for node in nodes[:-1] for name in node.outputs.values()]
        return all(
            self.graph.tensors[name].role == "virtual"
            and all(id(user) in inside for user in self.graph.consumers[name])
            for name in names
        )

    def view(self, node: Node) -> None:
        """A small tensor that is only viewed as an output can wait, and share a launch with others of its kind."""
        result = self.graph.tensors[node.outputs["Y"]]
        can_wait = result.role == "output" and result.size <= _MOST_WAITING and not self.graph.consumers[result.name]
        for name in () if can_wait else node.inputs.values():
            self.settle(name)
        self.viewed.update(node.inputs.values())
        self.in_memory.update(node.outputs.values())
        if homes := [self.home[name] for name in node.inputs.values() if name in self.home]:
            self.home.update(dict.fromkeys(node.outputs.values(), max(homes)))

    def place(self, node: Node) -> None:
        read = node.inputs.values()
        for name in (*(name for name in read if name in self.in_memory), *sorted(self.prerequisites([node]))):
            self.settle(name)
        nodes = self.with_loose(node)
        self.in_memory.update(_side_outputs(node))
        if node.op.pattern == "standalone" or is_costly(node.op):
            self.put(nodes)
            return
        if isinstance(node.op, Overwrite):  # it waits for its reader, so that those of K and V share a launch
            self.loose[node.outputs["Y"]] = node
            if not self.graph.consumers[node.outputs["Y"]]:
                self.settle(node.outputs["Y"])
            return
        if node.op.pattern == "contraction":
            if node.op.is_staged or not (self.prologues and self.is_private(nodes)):
                for name in node.inputs.values():
                    self.settle(name)
                nodes = [node]
            self.put(nodes)
            return
        latest = max((self.home[name] for name in inputs_of(nodes) if name in self.home), default=None)
        waits = latest is not None and id(node) in self.deferred and self.groups[latest].has("contraction")
        if latest is not None and not waits and self.accepts(latest, nodes):
            self.put(nodes, latest)
        elif node.op.pattern == "rows" or len(nodes) >= _MOST_LOOSE:
            self.put(nodes)
        else:
            self.loose.update(dict.fromkeys(node.outputs.values(), node))

    def project(self, members: list[Node]) -> None:
        for name in sorted(inputs_of(members)):
            self.settle(name)
        results = [name for node in members for name in node.outputs.values()]
        self.home.update(dict.fromkeys(results, len(self.groups)))
        self.in_memory.update(results)
        self.groups.append(_Group((), {id(node): node for node in members}, is_projection=True))

    def place_all(self) -> None:
        """A projection goes where its first product is, after all that its epilogue needs."""
        waiting = dict(self.graph.producers)

        def take(nodes: Iterable[Node]) -> None:
            for node in nodes:
                members = self.projections.get(id(node))
                is_done = not any(name in waiting for name in node.outputs.values())
                if is_done or (members and node.op.pattern != "contraction"):
                    continue
                for name in (name for each in members or [node] for name in each.outputs.values()):
                    del waiting[name]
                if members:
                    take(self.in_order(ancestors(inputs_of(members), waiting)))
                    self.project(members)
                else:
                    (self.view if node.op.pattern == "view" else self.place)(node)

        early = shared_coefficient_work(self.graph) if self.prologues else []
        take(early)
        for name in (name for node in reversed(early) for name in node.outputs.values()):
            self.settle(name)
        take(self.graph.nodes)

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=lambda node: self.order[id(node)])

    def launches(self) -> Iterator[range]:
        """The groups of each region. Independent elementwise neighbours share one, whatever their shapes."""
        first, size = 0, 0
        for number, group in enumerate(self.groups):
            size += len(group.nodes)
            joins = self.norms and size <= MOST_FUSED and group.is_elementwise and self.groups[first].is_elementwise
            needed = inputs_of(group.nodes.values()) | self.prerequisites(group.nodes.values())
            if number and not (joins and all(self.home.get(name, -1) < first for name in needed)):
                yield range(first, number)
                first, size = number, len(group.nodes)
        yield range(first, len(self.groups))

    def regions(self) -> list[Graph]:
        self.place_all()
        for name in reversed(list(self.loose)):
            if self.graph.tensors[name].role == "output" or name in self.viewed:
                self.settle(name)
        needed = {t.name for t in self.graph.having("output")}.union(
            self.viewed,
            *(inputs_of(g.nodes.values()) for g in self.groups),
            *map(_side_outputs, self.graph.nodes),
            # cuDNN's attention stores its result, even if only the statistics are wanted.
            (
                name
                for node in self.graph.contractions
                for name in node.outputs.values()
                if not self.graph.consumers[name]
            ),
        )
        regions = []
        for numbers in self.launches():
            members = {key: node for number in numbers for key, node in self.groups[number].nodes.items()}
            nodes = self.in_order(members.values())
            if self.groups[numbers[0]].is_projection:
                regions.append(projection_region(self.graph, nodes))
                continue
            kept = {name for node in nodes for name in node.outputs.values() if name in needed}
            regions.append(extract(self.graph, nodes, {name for name in kept if self.home[name] in numbers}))
        return regions
