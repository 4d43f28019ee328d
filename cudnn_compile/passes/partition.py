"""Cutting a graph into regions: first into the largest that could be one step, then each in the plausible ways."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from math import prod

from cudnn_compile.ir import Graph, Node, Shape
from cudnn_compile.ir.regions import ancestors, extract, inputs_of
from cudnn_compile.ops.base import main_output
from cudnn_compile.ops.indexed import indexed_inputs, is_costly
from cudnn_compile.ops.indexing import Overwrite, Update
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.shapes import trimmed
from cudnn_compile.passes.amax import is_amax, is_whole_amax
from cudnn_compile.passes.chains import chain_parts, is_chain, join_chains
from cudnn_compile.passes.deferral import deferred_nodes
from cudnn_compile.passes.joins import join_prologues, join_siblings
from cudnn_compile.passes.ordering import freeing_first
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.projections import projection_region, projections
from cudnn_compile.passes.prologues import MOST_RECOMPUTED
from cudnn_compile.passes.rules import repackings, statistic_dim
from cudnn_compile.passes.siblings import branches_of, reads_through_views
from cudnn_compile.passes.weights import calls_of, is_preparation, mark_preparation, preparations_of, prepares

_MOST_LOOSE = 40  # nodes that wait for a consumer to fuse with
_MOST_FUSED = 80  # keeps a kernel quick to compile, and its parameters within the limit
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


class _Partitioner:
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
        """Several nodes that sum share a group if they have the same rows."""
        if count := sum(other.op.pattern == "rows" for other in group.nodes.values()):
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
            and len(group.nodes) + len(nodes) <= _MOST_FUSED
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

        take(self.graph.nodes)

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=lambda node: self.order[id(node)])

    def launches(self) -> Iterator[range]:
        """The groups of each region. Independent elementwise neighbours share one, whatever their shapes."""
        first, size = 0, 0
        for number, group in enumerate(self.groups):
            size += len(group.nodes)
            joins = self.norms and size <= _MOST_FUSED and group.is_elementwise and self.groups[first].is_elementwise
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


def partition(graph: Graph, *, ambitious: bool = True, leading_norms: bool = True) -> list[Graph]:
    """Regions in an order that runs, each with one contraction and its siblings at most, and sums over one kind of row.

    Only an `ambitious` region has work before its contraction, a norm after it, sibling products, views, a
    chain of convolutions, or elementwise work of several shapes. Generated kernels take any other. With
    `leading_norms`, the work before may be a norm. The preparation of a marked graph's weights has regions of its own.
    """
    if not is_preparation(graph) and (calls := calls_of(graph)) is not graph:
        return _with_preparation(graph, partition(calls, ambitious=ambitious, leading_norms=leading_norms))
    if not ambitious:
        return _joined(graph, [], ambitious, leading_norms)
    return freeing_first(graph, _joined(graph, projections(graph), ambitious, leading_norms))


def _joined(graph: Graph, projections: list[list[Node]], ambitious: bool, leading_norms: bool) -> list[Graph]:
    regions = _Partitioner(graph, ambitious, ambitious, projections).regions()
    if ambitious:
        regions = join_chains(graph, join_siblings(graph, regions, _MOST_FUSED), _MOST_FUSED)
    return join_prologues(graph, regions, _MOST_FUSED) if ambitious and leading_norms else regions


def _with_preparation(graph: Graph, regions: list[Graph]) -> list[Graph]:
    """Each comes just before its first reader, so a plan that is given its weights at each call holds few at once."""
    readers = {t.name: number for number, region in reversed(list(enumerate(regions))) for t in region.having("input")}
    before: list[list[Graph]] = [[] for _ in regions]
    for part in preparations_of(graph):
        first = min(readers.get(tensor.name, 0) for tensor in part.having("output"))
        before[first] += partition(part, ambitious=False)
    return [each for earlier, region in zip(before, regions, strict=True) for each in (*earlier, region)]


@dataclass(frozen=True)
class Cut:
    """A region as several. `graph` is the region, with the tensors of any repacking added."""

    graph: Graph
    parts: list[Graph]

    @property
    def timed_parts(self) -> list[Graph]:
        """Those that take the region's time: not the repacking of a weight, which is done once."""
        return [part for part in self.parts if not is_preparation(part)] or self.parts


def split(region: Graph, *stages: Collection[Node]) -> list[Graph]:
    """The regions of the nodes of each stage in turn, then those of the rest."""
    outputs = {tensor.name for tensor in region.having("output")}
    parts, rest = [], list(region.nodes)
    for stage in (*stages, region.nodes):
        chosen = set(map(id, stage))
        nodes, rest = [node for node in rest if id(node) in chosen], [node for node in rest if id(node) not in chosen]
        if nodes:
            piece = extract(region, nodes, outputs | inputs_of(rest))
            parts += join_siblings(piece, _Partitioner(piece, prologues=False, norms=True).regions(), _MOST_FUSED)
    return parts


def _coefficient_work(region: Graph, contraction: Node) -> list[Node]:
    """The nodes that make an epilogue's vectors from other small inputs, as a batch norm's factor and shift are."""
    size, found = region.tensors[contraction.outputs[main_output(contraction)]].size, dict[str, Node]()
    for node in (node for node in region.nodes if isinstance(node.op, Pointwise)):
        result = region.tensors[node.outputs["OUT_0"]]
        is_independent = all(name in found or name not in region.producers for name in node.inputs.values())
        if is_independent and result.dtype.is_float and 1 < result.size < size:
            found[result.name] = node
    return list(found.values())


def _epilogue_before(norm: Node, region: Graph) -> list[Node]:
    """The product, and the work between it and the norm that leaves the fewest bytes to store."""
    deferred, before = deferred_nodes(region), ancestors(norm.inputs.values(), region.producers)
    return ancestors(
        (name for node in before if id(node) not in deferred for name in node.outputs.values()), region.producers
    )


def _cuts_of_projection(region: Graph) -> Iterator[Cut]:
    """Without its prologue, if it has one; and with its products stored, so that the views are windows on them."""
    operands = [name for node in region.contractions for name in node.inputs.values()]
    if prologue := set(map(id, ancestors(operands, region.producers))):
        before, rest = ([node for node in region.nodes if (id(node) in prologue) == first] for first in (True, False))
        outputs = {tensor.name for tensor in region.having("output")}
        yield Cut(region, [extract(region, before, outputs | inputs_of(rest)), extract(region, rest, outputs)])
    placed = place_views(region)
    yield Cut(placed, _joined(placed, [], ambitious=True, leading_norms=True))


def cuts(region: Graph) -> Iterator[Cut]:
    """The plausible ways to run the region as several. Each part may be cut again."""
    if (node := region.contraction) is None:
        is_elementwise = all(other.op.pattern == "elementwise" for other in region.nodes)
        if is_elementwise and len(parts := partition(region, ambitious=False)) > 1:
            yield Cut(region, parts)
        elif len(region.nodes) > 1 and (costly := [each for each in region.nodes if is_costly(each.op)]):
            yield Cut(region, split(region, costly))  # cuDNN fuses nothing with some of its pooling
        return
    if is_chain(region):
        yield from (Cut(region, parts) for parts in chain_parts(region))
        return
    if reads_through_views(region):
        yield from _cuts_of_projection(region)
        return
    operands = (name for each in region.contractions for name in each.inputs.values())
    if prologue := ancestors(operands, region.producers):
        yield Cut(region, split(region, prologue))
        return
    if len(region.contractions) > 1:
        branches = branches_of(region)
        yield Cut(region, branches if len(branches) > 1 else partition(region, ambitious=False))
        return
    for editor in repackings(node.op, node, region):
        at = next(i for i, each in enumerate(editor.nodes) if each.op.pattern == "contraction")
        copies, repacked = editor.nodes[:at], editor.nodes[at]
        editor.nodes += [other for other in region.nodes if other is not node]
        graph = mark_preparation(editor.result())
        once = [copy for copy in copies if prepares(copy, graph)]
        # Attention is repacked for cuDNN, which fuses nothing with it.
        takes_epilogue = copies and not node.op.is_staged
        yield Cut(graph, split(graph, once, copies) if takes_epilogue else split(graph, once, copies, [repacked]))
    if not node.op.is_staged and (coefficients := _coefficient_work(region, node)):  # cuDNN fuses the rest alone
        yield Cut(region, split(region, coefficients))
    norm = next((other for other in region.nodes if other.op.pattern == "rows"), None)
    if norm and len(before := _epilogue_before(norm, region)) > 1:
        yield Cut(region, split(region, before))
    if len(region.nodes) > 1:
        yield Cut(region, split(region, [node]))


def with_workspace_limit(region: Graph, limit: int | None) -> Graph:
    return replace(region, options=replace(region.options, max_workspace=limit))
