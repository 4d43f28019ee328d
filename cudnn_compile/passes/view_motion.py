"""Moving views out from between elementwise nodes and their neighbours, where they would keep those from fusing.

Elementwise work moves up to the source of a view that can be undone, and into the parts of a concatenation. Views that
still lie between elementwise nodes then move up to memory. So a rotary embedding becomes two halves of equal shape
that read slices of its input and write the parts of its result: one kernel.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from cudnn_compile.ir import Graph, Node, Shape
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.norm import STATISTICS
from cudnn_compile.ops.pointwise import is_positionless
from cudnn_compile.ops.shapes import packed_like
from cudnn_compile.ops.views import Concatenate, Reshape, View
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.prologues import MOST_RECOMPUTED
from cudnn_compile.passes.rules import reshaped

# These bound the copies that are made of one node.
_LONGEST_CHAIN = 4
_MOST_PARTS = 8
_MOST_VIEWS = 24

Moves = Sequence[tuple[View, Shape]]  # views in order, each with the dims of its source


def _is_movable(node: Node) -> bool:
    return is_positionless(node.op)


def _operand_views(moves: Moves, operand: Shape) -> list[View] | None:
    """The views that take a broadcast operand through `moves`. None if it cannot follow them."""
    if max(operand) == 1 or not moves:
        return []
    full = (1,) * (len(moves[0][1]) - len(operand)) + operand
    views: list[View] = [Reshape(full)] if full != operand else []
    for view, dim in moves:
        if (own := view.of_operand(dim, full)) is None:
            return None
        views.append(own)
        full = own.result_dim(full)
    return views


class _Mover(Editor):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.producers: dict[str, Node] = {}

    def add(self, node: Node) -> None:
        super().add(node)
        self.producers.update(dict.fromkeys(node.outputs.values(), node))

    def can_follow(self, node: Node, moves: Moves) -> bool:
        return all(_operand_views(moves, self.tensors[name].dim) is not None for name in node.inputs.values())

    def follow(self, node: Node, moves: Moves) -> dict[str, str]:
        """The node's operands after `moves`."""
        operands = {}
        for port, name in node.inputs.items():
            for view in _operand_views(moves, self.tensors[name].dim) or ():
                name = self._existing_view(view, name) or self.view(node, view, name)
            operands[port] = name
        return operands

    def parts(self, joining: Node) -> list[tuple[View, str]]:
        assert isinstance(joining.op, Concatenate)
        names = list(joining.inputs.values())
        return list(zip(joining.op.parts([self.tensors[name].dim for name in names]), names, strict=True))

    def _existing_view(self, view: View, name: str) -> str | None:
        """The tensor that this view of `name` already is, if there is one."""
        producer = self.producers.get(name)
        if producer and isinstance(producer.op, View):
            source = producer.inputs["X"]
            return source if producer.op.inverse(self.tensors[source].dim) == view else None
        if producer and isinstance(producer.op, Concatenate) and len(producer.inputs) <= _MOST_PARTS:
            return dict(self.parts(producer)).get(view)
        return None


class _Sinker(_Mover):
    """Moves elementwise nodes above the views and concatenations that they read."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        # For each tensor, the position of the last product or sum that it depends on.
        self.last_heavy: dict[str, int] = defaultdict(int)
        self.transient: set[str] = set()  # what only elementwise nodes read, directly or through views
        for node in reversed(graph.nodes):
            for name in node.outputs.values():
                readers = graph.consumers[name]
                if graph.tensors[name].role == "virtual" and all(map(self._is_transient, readers)):
                    self.transient.add(name)

    def _is_transient(self, node: Node) -> bool:
        return _is_movable(node) or (isinstance(node.op, View) and node.outputs["Y"] in self.transient)

    def add(self, node: Node) -> None:
        super().add(node)
        is_heavy = node.op.pattern not in ("elementwise", "view")
        inherited = max((self.last_heavy[name] for name in node.inputs.values()), default=0)
        self.last_heavy.update(dict.fromkeys(node.outputs.values(), len(self.nodes) if is_heavy else inherited))

    def _whole_operands(self, node: Node) -> list[str]:
        dim = self.tensors[node.outputs["OUT_0"]].dim
        return [name for name in node.inputs.values() if self.tensors[name].dim == dim]

    def _result_like(self, node: Node, model: str) -> str:
        result = node.outputs["OUT_0"]
        name = self.tensor_like(model, dtype=self.tensors[result].dtype, stride=packed_like(self.tensors[model]))
        if result in self.transient:
            self.transient.add(name)
        return name

    def _can_precede(self, node: Node, source: str, moves: Moves) -> bool:
        """Whether the node's operands follow `moves`, and no view then hides a later product or sum than `source`."""

        def is_at_hand(name: str) -> bool:
            if self.last_heavy[name] <= self.last_heavy[source]:
                return True
            views = _operand_views(moves, self.tensors[name].dim) or []
            return len(views) == 1 and self._existing_view(views[0], name) is not None

        return self.can_follow(node, moves) and all(map(is_at_hand, node.inputs.values()))

    def sink_sums(self, node: Node) -> None:
        """Adds a node that sums above the reshape of a computed tensor that it reads, if its rows allow."""
        dims = self.graph.dims_at(node)
        whole = [name for port, name in node.inputs.items() if dims[port] == dims.get("X") and prod(dims[port]) > 1]
        for name in whole:
            reshape = self.producers.get(name)
            producer = self.producers.get(reshape.inputs["X"]) if reshape and isinstance(reshape.op, Reshape) else None
            if not reshape or not producer or producer.op.pattern == "view":
                continue
            source = self.tensors[reshape.inputs["X"]]
            moves = [(Reshape(source.dim), dims["X"])]
            views = {port: _operand_views(moves, dim) for port, dim in dims.items()}
            if None in views.values() or not self._can_precede(node, source.name, moves):
                continue
            lone = (1,) * len(source.dim)
            new = {port: own[-1].result_dim(dims[port]) if own else lone for port, own in views.items()}
            if op := reshaped(node.op, dims, new):
                outputs = {
                    port: self.tensor_like(result, dim=new[port], stride=packed_like(source, new[port]))
                    for port, result in node.outputs.items()
                }
                inputs = self.follow(node, moves)
                for port in inputs.keys() & STATISTICS:  # even one of a single element must have X's rank
                    inputs[port] = self.view(node, Reshape(new[port]), self.in_memory(node, inputs[port]))
                self.add(replace(node, op=op, inputs=inputs, outputs=outputs))
                for port, result in node.outputs.items():
                    self.view(node, Reshape(dims[port]), outputs[port], result)
                return
        self.keep(node)

    def sink_product(self, node: Node) -> None:
        """Adds a product above the reshapes of a small, computed A, so that the work on A can be its prologue."""
        x, b = (self.tensors[node.inputs[port]] for port in "AB")
        while (producer := self.producers.get(x.name)) and isinstance(producer.op, Reshape):
            x = self.tensors[producer.inputs["X"]]
        is_computed = producer is not None and producer.op.pattern in ("elementwise", "rows")
        has_rows = len(x.dim) >= len(b.dim) and x.dim[-1] == b.dim[-2] and prod(b.dim[:-2]) == 1
        if x.name == node.inputs["A"] or not (is_computed and has_rows and x.size <= MOST_RECOMPUTED):
            self.keep(node)
            return
        result = self.tensors[node.outputs["C"]]
        shape = Reshape((*x.dim[:-1], result.dim[-1]))
        unflattened = self.tensor_like(result.name, dim=shape.dim, stride=shape.packed_result(result))
        self.keep(node, {"A": x.name}, {"C": unflattened})
        self.view(node, Reshape(result.dim), unflattened, result.name)

    def sink(self, node: Node, *, splits: bool = True) -> None:
        """Adds the node above a chain of views that it reads, and then the views.

        The chain must start at a computed tensor. With `splits`, it also moves into the parts of a concatenation.
        """
        add = self._split if splits else self.add
        for name in sorted(self._whole_operands(node), key=lambda name: -self.last_heavy[name]):
            chain: list[Node] = []
            moves: list[tuple[View, Shape]] = []
            while (
                (producer := self.producers.get(name)) and isinstance(producer.op, View) and len(chain) < _LONGEST_CHAIN
            ):
                if (inverse := producer.op.inverse(self.tensors[producer.inputs["X"]].dim)) is None:
                    break
                chain.append(producer)
                moves.append((inverse, self.tensors[name].dim))
                name = producer.inputs["X"]
            if chain and producer and not isinstance(producer.op, View) and self._can_precede(node, name, moves):
                name = self._result_like(node, name)
                add(replace(node, inputs=self.follow(node, moves), outputs={"OUT_0": name}))
                for viewing in reversed(chain):
                    assert isinstance(viewing.op, View)
                    name = self.view(viewing, viewing.op, name, node.outputs["OUT_0"] if viewing is chain[0] else None)
                return
        add(node)

    def _split(self, node: Node) -> None:
        """Adds the node once for each part of a concatenation that it reads, and joins the results."""
        for name in self._whole_operands(node):
            producer = self.producers.get(name)
            if (
                producer
                and isinstance(producer.op, Concatenate)
                and name in self.transient
                and len(producer.inputs) <= _MOST_PARTS
            ):
                results = {}
                for port, (part, model) in zip(producer.inputs, self.parts(producer), strict=True):
                    results[port] = self._result_like(node, model)
                    inputs = self.follow(node, [(part, self.tensors[name].dim)])
                    self.sink(replace(node, inputs=inputs, outputs={"OUT_0": results[port]}), splits=False)
                self.keep(producer, results, {"Y": node.outputs["OUT_0"]})
                return
        self.keep(node)


def sink_views(graph: Graph) -> Graph:
    """Moves views and concatenations below their elementwise readers. It leaves dead nodes behind."""
    sinker = _Sinker(graph)
    for node in graph.nodes:
        if _is_movable(node):
            sinker.sink(node)
        elif node.op.pattern == "rows":
            sinker.sink_sums(node)
        elif type(node.op) is Matmul:
            sinker.sink_product(node)
        else:
            sinker.keep(node)
    return sinker.result()


def _takes_along(reader: Node, name: str, mover: _Mover) -> bool:
    """Whether a node's kernel could compute this operand for itself: a sum does so for its small operands."""
    if reader.op.pattern != "rows":
        return _is_movable(reader)
    return mover.tensors[name].size < max(mover.tensors[each].size for each in reader.inputs.values())


def _view_tree(name: str, readers: Mapping[str, list[Node]], mover: _Mover) -> list[tuple[Node, Moves]]:
    """The views of a tensor, direct or not, each with the moves that lead to it.

    Empty unless the tensor is read only through views, and those only by nodes that could take it along.
    """
    found: list[tuple[Node, Moves]] = []
    waiting: list[tuple[str, Moves]] = [(name, ())]
    while waiting:
        name, moves = waiting.pop()
        if mover.tensors[name].role != "virtual":
            return []
        for reader in readers[name]:
            if isinstance(reader.op, View) and len(found) < _MOST_VIEWS:
                found.append((reader, (*moves, (reader.op, mover.tensors[name].dim))))
                waiting.append((reader.outputs["Y"], found[-1][1]))
            elif not (moves and _takes_along(reader, name, mover)):
                return []
    return found


def hoist_views(graph: Graph) -> Graph:
    """Computes each view of an elementwise result from views of its operands. It leaves dead nodes behind."""
    mover = _Mover(graph)
    readers: dict[str, list[Node]] = defaultdict(list)
    backwards: dict[int, Node] = {}
    for node in reversed(graph.nodes):
        viewers = _view_tree(node.outputs["OUT_0"], readers, mover) if _is_movable(node) else []
        start = len(mover.nodes)
        if viewers and all(mover.can_follow(node, moves) for _, moves in viewers):
            for viewer, moves in viewers:
                del backwards[id(viewer)]
                if any(not isinstance(reader.op, View) for reader in readers[viewer.outputs["Y"]]):
                    mover.keep(node, mover.follow(node, moves), {"OUT_0": viewer.outputs["Y"]})
        else:
            mover.keep(node)
        for added in reversed(mover.nodes[start:]):
            backwards[id(added)] = added
            for name in dict.fromkeys(added.inputs.values()):
                readers[name].append(added)
    mover.nodes = list(backwards.values())[::-1]
    return mover.result()
