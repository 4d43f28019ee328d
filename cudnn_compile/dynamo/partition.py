"""Cuts a graph into pieces, each of which becomes a plan, and the nodes between them, which PyTorch runs.

Views are in no piece for good. A piece repeats those that it reads, and PyTorch makes those of the pieces' results.
A piece also repeats the constants and masks that it reads: see `repeating.py`.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from torch.fx import Graph, Node

from cudnn_compile.dynamo.repeating import repeated_nodes
from cudnn_compile.dynamo.traced import COPY, Layout, is_view, owner_of
from cudnn_compile.importing.aten.sizes import Sizes


@dataclass(eq=False)
class Piece:
    """`nodes` are in order, with their views and constants. `updates` has the new value of each input that it writes.

    What comes later finds a node of `written_to` in the input that it was written to.
    """

    nodes: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    updates: dict[Node, Node] = field(default_factory=dict)
    written_to: dict[Node, Node] = field(default_factory=dict)


Step: TypeAlias = Piece | Node


def partition(graph: Graph, left: Collection[Node], starts: Collection[Node], sizes: Sizes) -> list[Step]:
    """The graph as steps, in its own order. The nodes in `left` are PyTorch's, and each of `starts` begins a piece."""
    return _Partition(graph, left, sizes).steps(starts)


def is_update(node: Node) -> bool:
    """It writes an input's new value, and nothing in the graph reads its result."""
    is_read = any(user.op != "output" for user in node.users)
    return node.target is COPY and node.all_input_nodes[0].op == "placeholder" and not is_read


class _Partition:
    def __init__(self, graph: Graph, left: Collection[Node], sizes: Sizes) -> None:
        self._graph, self._left, self._sizes = graph, left, sizes
        self._repeated = repeated_nodes(graph).difference(left)
        self._steps: list[Step] = []
        self._position: dict[Node, int] = {}  # of the step that runs each node, views aside

    def steps(self, starts: Collection[Node]) -> list[Step]:
        for node in self._graph.nodes:
            if node.op == "call_function" and not self._floats(node) and not is_update(node):
                self._place(node, node in starts)
        self._place_updates()
        pieces = [step for step in self._steps if isinstance(step, Piece)]
        for piece in pieces:
            self._gather_operands(piece)
        self._choose_outputs(pieces)
        return self._steps

    def _floats(self, node: Node) -> bool:
        return node.op == "get_attr" or (is_view(node) and node not in self._left)

    def _source(self, node: Node) -> Node:
        """The nearest node, up a chain of views, that is a step's result, an input or a constant."""
        while is_view(node) and node not in self._left:
            node = node.all_input_nodes[0]
        return node

    def _piece_of(self, node: Node) -> Piece | None:
        step = self._steps[self._position[node]] if node in self._position else None
        return step if isinstance(step, Piece) else None

    def _place(self, node: Node, starts_a_piece: bool) -> None:
        if node.target is operator.getitem and (piece := self._piece_of(node.all_input_nodes[0])):
            piece.nodes.append(node)
            self._position[node] = self._position[node.all_input_nodes[0]]
            return
        last = self._steps[-1] if self._steps else None
        if node in self._left:
            self._steps.append(node)
        elif isinstance(last, Piece) and not starts_a_piece:
            last.nodes.append(node)
        else:
            self._steps.append(Piece([node]))
        self._position[node] = len(self._steps) - 1

    def _place_updates(self) -> None:
        """The piece that computes an input's new value writes it in place, unless a later step needs the old one."""
        updates = list(filter(is_update, self._graph.nodes))
        last_read: dict[Node, int] = defaultdict(int)
        for node, position in self._position.items():
            for owner in map(owner_of, node.all_input_nodes):
                last_read[owner] = max(last_read[owner], position)
        copied = {owner_of(node.args[1]) for node in updates}
        for node in updates:
            target, value = node.args[:2]
            source = self._source(value)
            piece = self._piece_of(source)
            is_read_later = target in copied or last_read[target] > self._position.get(source, 0)
            if piece and node not in self._left and not is_read_later and target not in piece.updates:
                piece.updates[target] = value
            else:
                self._steps.append(node)

    def _gather_operands(self, piece: Piece) -> None:
        nodes: dict[Node, None] = {}
        inputs = dict.fromkeys(piece.updates)

        def need(operand: Node) -> None:
            if operand in nodes:
                return
            if self._floats(operand) or operand in self._repeated:
                add(operand)
            else:
                inputs[operand] = None

        def add(node: Node) -> None:
            for operand in node.all_input_nodes:
                need(operand)
            nodes[node] = None

        for node in piece.nodes:
            add(node)
        for value in piece.updates.values():
            need(value)
        piece.nodes, piece.inputs = list(nodes), list(inputs)

    def _wanted(self) -> Iterator[Node]:
        for step in (*self._steps, self._graph.output_node()):
            yield from step.inputs if isinstance(step, Piece) else step.all_input_nodes

    def _choose_outputs(self, pieces: list[Piece]) -> None:
        wanted: dict[Node, dict[Node, None]] = defaultdict(dict)  # the views of each result, or that result itself
        for node in self._wanted():
            wanted[self._source(node)][node] = None
        returned = set(map(owner_of, self._graph.output_node().all_input_nodes))
        for piece in pieces:
            for target, value in piece.updates.items():
                is_own = self._piece_of(value) is piece and value not in returned
                if is_own and Layout.of(value, self._sizes) == Layout.of(target, self._sizes):
                    piece.written_to[value] = target
        for source, views in wanted.items():
            if (home := self._piece_of(source)) and source not in home.written_to:
                view, *others = views
                if others or not self._stands_alone(view):
                    view = source
                home.outputs.append(view)
                self._add_views(home, view)

    def _stands_alone(self, view: Node) -> bool:
        """A view with no gaps can be written as it is, unless a view of PyTorch's might reach outside it."""
        is_tensor = hasattr(view.meta.get("val"), "stride")
        is_viewed = any(is_view(user) and user in self._left for user in view.users)
        return is_tensor and not is_viewed and Layout.of(view, self._sizes).is_dense

    def _add_views(self, piece: Piece, view: Node) -> None:
        if self._floats(view) and view not in piece.nodes:
            self._add_views(piece, view.all_input_nodes[0])
            piece.nodes.append(view)
