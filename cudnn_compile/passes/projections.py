"""Projections: sibling products, together with the elementwise work that reads them through views.

A projection to Q, K and V is split into heads, rotated, and written to a cache; one to a gate and its value is cut in
two and multiplied. Each is one region, which holds its view nodes. `product_parts` makes a kernel's work of it.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node
from cudnn_compile.ir.regions import anonymize, extract, last_needed
from cudnn_compile.ops.indexing import Overwrite
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.pointwise import is_positionless
from cudnn_compile.ops.quantized import UnpackInt4
from cudnn_compile.ops.rope import Rotation
from cudnn_compile.ops.shapes import packed_like
from cudnn_compile.ops.views import Slice, View
from cudnn_compile.passes.deferral import deferred_nodes
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.product_parts import in_parts
from cudnn_compile.passes.siblings import MOST_PRODUCTS

_MOST_NODES = 72  # leaves room for a prologue


def _is_linear_layer(node: Node, graph: Graph) -> bool:
    """Whether it is a product of narrow tensors that has one B for all its rows."""
    if type(node.op) is not Matmul or node.compute is not DType.FLOAT:
        return False
    a, b = (graph.tensors[node.inputs[port]] for port in "AB")
    is_narrow = all(tensor.dtype.size <= 2 and tensor.dtype is not DType.INT4 for tensor in (a, b))
    return is_narrow and prod(b.dim[:-2]) == 1


def _is_arithmetic(node: Node, graph: Graph) -> bool:
    has_int4 = any(graph.tensors[name].dtype is DType.INT4 for name in node.inputs.values())
    return (is_positionless(node.op) or isinstance(node.op, Rotation)) and not has_int4


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.deferred = graph, deferred_nodes(graph)
        self._verdicts: dict[str, bool] = {}
        self.positions = {id(node): position for position, node in enumerate(graph.nodes)}
        self.last_product = last_needed(graph, "contraction")

    def siblings(self) -> Iterator[list[Node]]:
        kin = defaultdict(list)
        for node in (node for node in self.graph.contractions if _is_linear_layer(node, self.graph)):
            b = self.graph.tensors[node.inputs["B"]]
            kin[node.inputs["A"], b.dtype, b.stride[-2] == 1, node.needs_full_precision].append(node)
        for first, *others in kin.values():
            ready = [node for node in others if self.last_product[node.inputs["B"]] < self.positions[id(first)]]
            if len(ready) < MOST_PRODUCTS:
                yield [first, *ready]

    def _admits(self, node: Node, made: set[str], start: int) -> bool:
        """Whether it can follow products that run at the position `start`, in the epilogue that has `made` these."""
        tensors = self.graph.tensors
        if any(name not in made and self.last_product[name] >= start for name in node.inputs.values()):
            return False
        if node.op.pattern == "view":
            return made.issuperset(node.inputs.values()) and not isinstance(node.op, UnpackInt4)
        if isinstance(node.op, Overwrite):
            x, index, updates = (node.inputs[port] for port in ("X", "INDEX", "UPDATES"))
            picked = node.op.picked_dim(tensors[node.outputs["Y"]].dim, tensors[index].dim)
            is_alone = len(self.graph.consumers[x]) == 1  # no other reader has to come first
            return is_alone and made.isdisjoint((x, index)) and tensors[updates].size == prod(picked)
        sizes = {tensors[name].size for name in (*node.inputs.values(), *node.outputs.values()) if name in made}
        return _is_arithmetic(node, self.graph) and sizes == {tensors[name].size for name in node.outputs.values()}

    def _grown(self, products: list[Node]) -> list[Node]:
        """The products, and all that could be their epilogue, in order."""
        waiting, members, made = [self.positions[id(node)] for node in products], list[Node](), set[str]()
        start, seen = waiting[0], set(waiting)
        while waiting and len(members) <= _MOST_NODES:
            node = self.graph.nodes[heapq.heappop(waiting)]
            if not (any(node is product for product in products) or self._admits(node, made, start)):
                continue
            members.append(node)
            for name in () if isinstance(node.op, Overwrite) else node.outputs.values():
                made.add(name)
                for position in {self.positions[id(reader)] for reader in self.graph.consumers[name]} - seen:
                    seen.add(position)
                    heapq.heappush(waiting, position)
        return members

    def _without_loose_ends(self, members: list[Node]) -> list[Node]:
        """Drops the last views, which cost nothing outside, and the last work that is best left to its readers.

        A slice stays if its source is read inside too, so that it alone is stored.
        """
        readers = Counter(name for node in members for name in set(node.inputs.values()))
        kept, read = [], set[str]()
        for node in reversed(members):
            is_share = isinstance(node.op, Slice) and readers[node.inputs["X"]] > 1
            may_go = id(node) in self.deferred or (node.op.pattern == "view" and not is_share)
            if not (may_go and read.isdisjoint(node.outputs.values())):
                kept.append(node)
                read.update(node.inputs.values())
        return kept[::-1]

    def _with_own_operands(self, members: list[Node]) -> list[Node]:
        """Adds the arithmetic on other tensors that only this epilogue needs, which would take a launch."""
        found = {id(node): node for node in members}
        waiting = [name for node in members if _is_arithmetic(node, self.graph) for name in node.inputs.values()]
        while waiting:
            node = self.graph.producers.get(name := waiting.pop())
            if node and id(node) not in found and is_positionless(node.op) and _is_arithmetic(node, self.graph):
                readers = self.graph.consumers[name]
                is_private = all(id(each) in found and _is_arithmetic(each, self.graph) for each in readers)
                if is_private and self.graph.tensors[name].role == "virtual":
                    found[id(node)] = node
                    waiting += node.inputs.values()
        return sorted(found.values(), key=lambda node: self.positions[id(node)])

    def _gains(self, members: list[Node]) -> bool:
        """Whether it saves a launch, or else memory traffic, over an epilogue that ends at the first view."""
        graph, inside = self.graph, set(map(id, members))
        viewed: set[str] = set()
        late: list[Node] = []  # the work that such an epilogue would leave
        for node in members:
            is_late = isinstance(node.op, Overwrite) or not viewed.isdisjoint(node.inputs.values())
            if is_late or node.op.pattern == "view":
                viewed.update(node.outputs.values())
            if is_late and node.op.pattern != "view":
                late.append(node)
        results = (name for node in late if not isinstance(node.op, Overwrite) for name in node.outputs.values())
        readers = (reader for name in results for reader in graph.consumers[name] if id(reader) not in inside)
        if not any(reader.op.pattern in ("elementwise", "rows") for reader in readers):  # one would take it along
            return bool(late)
        sums = sum(graph.tensors[node.outputs["C"]].size for node in members if node.op.pattern == "contraction")
        return sum(graph.tensors[name].size for name in _leaving(graph, members)) < sums

    def found(self) -> Iterator[list[Node]]:
        for products in self.siblings():
            grown = self._grown(products)
            members = self._with_own_operands(self._without_loose_ends(grown))
            is_small = max(len(grown), len(members)) <= _MOST_NODES
            if is_small and self._gains(members) and self._can_be_one_step(members):
                yield members

    def _can_be_one_step(self, members: list[Node]) -> bool:
        """Finding out is slow, and a model's layers are alike."""
        region = projection_region(self.graph, members)
        if (key := anonymize(region).key) not in self._verdicts:
            self._verdicts[key] = in_parts(region) is not None
        return self._verdicts[key]


def _leaving(graph: Graph, members: Sequence[Node]) -> list[str]:
    """The results that must reach memory."""
    inside = set(map(id, members))
    return [
        name
        for node in members
        for name in node.outputs.values()
        if graph.tensors[name].role == "output"
        or isinstance(node.op, Overwrite)
        or any(id(reader) not in inside for reader in graph.consumers[name])
    ]


def _leaving_views(graph: Graph, members: Sequence[Node]) -> list[str]:
    return [name for name in _leaving(graph, members) if isinstance(graph.producers[name].op, View)]


def projection_region(graph: Graph, members: Sequence[Node]) -> Graph:
    """The region of these nodes. The tensors inside it forget where the graph had placed them."""
    region = extract(graph, members, set(_leaving(graph, members)))
    inner = {t.name: replace(t, stride=packed_like(t), alignment=16) for t in region.having("virtual")}
    return replace(region, tensors={**region.tensors, **inner})


def projections(graph: Graph) -> list[list[Node]]:
    """The nodes of each projection of a placed graph."""
    return [members for members in _Finder(graph).found() if not _leaving_views(graph, members)]


def copy_leaving_views(graph: Graph) -> Graph:
    """Gives memory of its own to each view that is read outside its projection, since its source is never stored."""
    copied = {name for members in _Finder(graph).found() for name in _leaving_views(graph, members)}
    if not copied:
        return graph
    editor = Editor(graph)
    for node in graph.nodes:
        if isinstance(node.op, View) and (name := node.outputs["Y"]) in copied:
            editor.pointwise(node, "IDENTITY", name, editor.view(node, node.op, node.inputs["X"]))
        else:
            editor.add(node)
    return editor.result()
