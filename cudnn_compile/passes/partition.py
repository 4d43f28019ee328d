"""Cutting a graph into regions: first into the largest that could be one step, then each in the plausible ways."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from math import prod

from cudnn_compile.backends.generated.gemm.prologue import MOST_HELD
from cudnn_compile.ir import Graph, Node, Shape
from cudnn_compile.ir.regions import ancestors, extract, inputs_of
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.passes.joins import join_prologues, join_twins
from cudnn_compile.passes.rules import repackings, statistic_dim

_MOST_LOOSE = 40  # nodes that wait for a consumer to fuse with
_MOST_FUSED = 80  # keeps a kernel quick to compile, and its parameters within the limit
_MOST_ROW_NODES = 4  # each may read a long row once more


def _trimmed(dim: Shape) -> Shape:
    return tuple(dropwhile(lambda size: size == 1, dim))


@dataclass
class _Group:
    domain: Shape
    nodes: dict[int, Node] = field(default_factory=dict)
    statistic: Shape | None = None  # of one value a row, once it sums along rows and in no other way

    def has(self, pattern: str) -> bool:
        return any(node.op.pattern == pattern for node in self.nodes.values())

    @property
    def is_elementwise(self) -> bool:
        return all(node.op.pattern == "elementwise" for node in self.nodes.values())


class _Partitioner:
    """Groups run in the order in which they open, so a node may join the last group that it reads from.

    An elementwise node that can join none stays loose until a consumer takes it along. If it is smaller than that
    consumer it stays loose even then, and each consumer computes it again. A view is in no group: its source goes to
    memory, and only a later group may read it.
    """

    def __init__(self, graph: Graph, prologues: bool, norms: bool) -> None:
        self.graph, self.prologues, self.norms = graph, prologues, norms
        self.groups: list[_Group] = []
        self.home: dict[str, int] = {}
        self.loose: dict[str, Node] = {}
        self.viewed: set[str] = set()
        self.views: set[str] = set()

    def shape(self, name: str) -> Shape:
        return _trimmed(self.graph.tensors[name].dim)

    def domain(self, node: Node) -> Shape:
        names = [*node.outputs.values(), *(node.inputs.values() if node.op.pattern == "rows" else ())]
        return self.shape(max(names, key=lambda name: self.graph.tensors[name].size))

    def with_loose(self, node: Node) -> list[Node]:
        return [*ancestors(node.inputs.values(), self.loose), node]

    def statistic(self, node: Node) -> Shape | None:
        dim = statistic_dim(node.op, node, self.graph)
        return None if dim is None else _trimmed(dim)

    def takes_rows(self, group: _Group, node: Node) -> bool:
        """Several nodes that sum share a group if they have the same rows."""
        if count := sum(other.op.pattern == "rows" for other in group.nodes.values()):
            return count < _MOST_ROW_NODES and group.statistic is not None and group.statistic == self.statistic(node)
        # A small norm is left out of a product's group, since it may join the next product as its prologue.
        return not group.has("contraction") or (self.norms and prod(group.domain) > MOST_HELD)

    def accepts(self, number: int, nodes: list[Node]) -> bool:
        group, node = self.groups[number], nodes[-1]
        sums = node.op.pattern == "rows"
        arithmetic = all(isinstance(each.op, Pointwise) or each.op.pattern == "rows" for each in nodes)
        shapes = (group.domain, group.statistic) if arithmetic else (group.domain,)
        return (
            self.domain(node) in ((group.domain,) if sums else shapes)
            and len(group.nodes) + len(nodes) <= _MOST_FUSED
            and (not sums or self.takes_rows(group, node))
            and not any(each.op.stands_alone for each in group.nodes.values())
            and all(
                self.shape(name) in shapes and name not in self.views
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
            group.statistic = self.statistic(nodes[-1])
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
        for name in node.inputs.values():
            self.settle(name)
        self.viewed.update(node.inputs.values())
        self.views.update(node.outputs.values())
        if homes := [self.home[name] for name in node.inputs.values() if name in self.home]:
            self.home.update(dict.fromkeys(node.outputs.values(), max(homes)))

    def place(self, node: Node) -> None:
        nodes = self.with_loose(node)
        if node.op.pattern == "contraction":
            if node.op.stands_alone or not (self.prologues and self.is_private(nodes)):
                for name in node.inputs.values():
                    self.settle(name)
                nodes = [node]
            self.put(nodes)
            return
        latest = max((self.home[name] for name in inputs_of(nodes) if name in self.home), default=None)
        if latest is not None and self.accepts(latest, nodes):
            self.put(nodes, latest)
        elif node.op.pattern == "rows" or len(nodes) >= _MOST_LOOSE:
            self.put(nodes)
        else:
            self.loose.update(dict.fromkeys(node.outputs.values(), node))

    def launches(self) -> Iterator[range]:
        """The groups of each region. Independent elementwise neighbours share one, whatever their shapes."""
        first, size = 0, 0
        for number, group in enumerate(self.groups):
            size += len(group.nodes)
            joins = self.norms and size <= _MOST_FUSED and group.is_elementwise and self.groups[first].is_elementwise
            if number and not (joins and all(self.home.get(n, -1) < first for n in inputs_of(group.nodes.values()))):
                yield range(first, number)
                first, size = number, len(group.nodes)
        yield range(first, len(self.groups))

    def regions(self) -> list[Graph]:
        for node in self.graph.nodes:
            (self.view if node.op.pattern == "view" else self.place)(node)
        for name in reversed(list(self.loose)):
            if self.graph.tensors[name].role == "output":
                self.settle(name)
        needed = {t.name for t in self.graph.having("output")}.union(
            self.viewed,
            *(inputs_of(g.nodes.values()) for g in self.groups),
            *(node.outputs.values() for node in self.graph.nodes if node.op.stands_alone),  # it stores them all
        )
        order = {id(node): position for position, node in enumerate(self.graph.nodes)}
        regions = []
        for numbers in self.launches():
            members = {key: node for number in numbers for key, node in self.groups[number].nodes.items()}
            nodes = sorted(members.values(), key=lambda node: order[id(node)])
            kept = {name for node in nodes for name in node.outputs.values() if name in needed}
            regions.append(extract(self.graph, nodes, {name for name in kept if self.home[name] in numbers}))
        return regions


def partition(graph: Graph, *, ambitious: bool = True, leading_norms: bool = True) -> list[Graph]:
    """Regions in an order that runs, each with at most one contraction, and sums over one kind of row.

    Only an `ambitious` region has work before its contraction, a norm after it, a twin product, or elementwise
    work of several shapes. Generated kernels take any other. With `leading_norms`, the work before may be a norm.
    """
    regions = _Partitioner(graph, prologues=ambitious, norms=ambitious).regions()
    if ambitious:
        regions = join_twins(graph, regions, _MOST_FUSED)
    return join_prologues(graph, regions, _MOST_FUSED) if ambitious and leading_norms else regions


@dataclass(frozen=True)
class Cut:
    """A region as several. `graph` is the region, with the tensors of any repacking added."""

    graph: Graph
    parts: list[Graph]
    repacks: bool = False


def split(region: Graph, first: Collection[Node]) -> list[Graph]:
    """The regions of the nodes `first`, then those of the rest."""
    chosen = set(map(id, first))
    before = [node for node in region.nodes if id(node) in chosen]
    after = [node for node in region.nodes if id(node) not in chosen]
    outputs = {tensor.name for tensor in region.having("output")}
    halves = extract(region, before, outputs | inputs_of(after)), extract(region, after, outputs)
    return [
        part
        for half in halves
        for part in join_twins(half, _Partitioner(half, prologues=False, norms=True).regions(), _MOST_FUSED)
    ]


def cuts(region: Graph) -> Iterator[Cut]:
    """The first way is the one to take unmeasured. Each part may be cut again."""
    if (node := region.contraction) is None:
        is_elementwise = all(other.op.pattern == "elementwise" for other in region.nodes)
        if is_elementwise and len(parts := partition(region, ambitious=False)) > 1:
            yield Cut(region, parts)
        return
    if prologue := ancestors(node.inputs.values(), region.producers):
        yield Cut(region, split(region, prologue))
        return
    if region.twin:
        yield Cut(region, partition(region, ambitious=False))
        return
    for editor in repackings(node.op, node, region):
        copies = editor.nodes[: next(i for i, each in enumerate(editor.nodes) if each.op.pattern == "contraction")]
        first = copies or editor.nodes[:1]
        editor.nodes += [other for other in region.nodes if other is not node]
        graph = editor.result()
        yield Cut(graph, split(graph, first), repacks=True)
    norm = next((other for other in region.nodes if other.op.pattern == "rows"), None)
    if norm and len(before := ancestors(norm.inputs.values(), region.producers)) > 1:
        yield Cut(region, split(region, before))
    if len(region.nodes) > 1:
        yield Cut(region, split(region, [node]))


def with_workspace_limit(region: Graph, limit: int | None) -> Graph:
    return replace(region, options=replace(region.options, max_workspace=limit))
