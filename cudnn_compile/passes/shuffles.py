"""Views and concatenations that shuffle the rows of one tensor, as a GATHER.

Cutting an image into windows takes a copy, and rolling it takes one for each axis. A GATHER takes one in all, and none
if a norm comes before it or elementwise work after it. Its index is the rows' numbers, put through the same nodes.
"""

from collections import Counter
from dataclasses import dataclass, replace

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Shape, Tensor, packed_strides
from cudnn_compile.ir.regions import ancestors
from cudnn_compile.ops.indexed import indexed_inputs
from cudnn_compile.ops.indexing import Gather, Pad
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.views import Concatenate, Reshape, View
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.weights import has_weights
from cudnn_compile.passes.whole_rows import for_one_column, moves_whole_rows, normalizes_rows
from cudnn_compile.sizes import band_of

_SHORTEST_ROW_BYTES = 64  # a GATHER of shorter rows wastes much of each sector, and reads a long index
_LEAST_BYTES = 2**22  # from which a copy takes longer than the index, if no `with_weights` computes that once
_MOST_ROWS = 2**31 - 1


@dataclass(frozen=True)
class _Shuffled:
    """A tensor that holds rows of `source`, after so many `copies` in a row, under these strides."""

    source: str
    stride: Shape
    copies: int = 0


class _Shuffler(Editor):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.moves: dict[str, Node] = {}
        self.shuffled: dict[str, _Shuffled] = {}
        self.least_bytes = 0 if has_weights(graph) else _LEAST_BYTES
        for node in graph.nodes:
            if node.op.pattern == "view" and moves_whole_rows(node, graph) and (found := self._after(node)):
                self.moves[node.outputs["Y"]], self.shuffled[node.outputs["Y"]] = node, found
        self.ends = {name for name in self.moves if self._is_an_end(name)}
        self.ends_of = Counter(self.shuffled[name].source for name in self.ends)
        self.positions = {id(node): position for position, node in enumerate(graph.nodes)}

    def _is_move(self, node: Node) -> bool:
        return node.op.pattern == "view" and node.outputs["Y"] in self.moves

    def _is_an_end(self, name: str) -> bool:
        return self.tensors[name].role == "output" or not all(map(self._is_move, self.graph.consumers[name]))

    def _after(self, node: Node) -> _Shuffled | None:
        operands = [self.shuffled.get(n) or _Shuffled(n, self.tensors[n].stride) for n in node.inputs.values()]
        first, packed = operands[0], packed_strides(self.tensors[node.outputs["Y"]].dim)
        if any(other.source != first.source for other in operands):
            return None
        if not isinstance(node.op, View):
            return _Shuffled(first.source, packed, 1 + max(each.copies for each in operands))
        if located := node.op.locate(self.tensors[node.inputs["X"]].dim, first.stride):
            return replace(first, stride=located[0])
        return _Shuffled(first.source, packed, first.copies + (not self._can_be_written_in_place(node)))

    def _can_be_written_in_place(self, node: Node) -> bool:
        """Whether the source has a layout in which this view of it is packed."""
        dim = self.tensors[node.outputs["Y"]].dim
        stride = packed_strides(dim)
        while True:
            x = self.tensors[node.inputs["X"]]
            inverse = node.op.inverse(x.dim) if isinstance(node.op, View) else None
            if not (inverse and x.role == "virtual" and (located := inverse.locate(dim, stride))):
                return False
            if x.name not in self.moves or isinstance(self.moves[x.name].op, Concatenate):
                return True
            node, dim, stride = self.moves[x.name], x.dim, located[0]

    def _suits_a_gather(self, source: Tensor, result: Tensor) -> bool:
        if band_of((source, result)) or source.dtype is DType.INT4 or source.stride[-1] != 1:
            return False
        rows = Reshape((source.size // source.dim[-1], source.dim[-1]))
        has_long_rows = source.dtype.bytes_of(source.dim[-1]) >= _SHORTEST_ROW_BYTES and rows.dim[0] <= _MOST_ROWS
        return has_long_rows and result.nbytes >= self.least_bytes and bool(rows.locate(source.dim, source.stride))

    def _movable_norm(self, source: str) -> Node | None:
        """The norm that makes the source for one shuffle alone."""
        norm = self.graph.producers.get(source)
        if not (norm and normalizes_rows(norm, self.graph) and self.ends_of[source] == 1):
            return None
        x = self.tensors[norm.inputs["X"]]
        return norm if not self._is_an_end(source) and self._suits_a_gather(x, x) else None

    def _readers_would_fuse(self, node: Node) -> bool:
        """Whether they would take a GATHER along, and would not simply move into the parts of a concatenation."""
        result = self.tensors[node.outputs["Y"]]
        readers = self.graph.consumers[result.name]
        if result.role == "output" or result.name in indexed_inputs(readers):
            return False
        if isinstance(node.op, Concatenate) and all(isinstance(reader.op, Pointwise) for reader in readers):
            return False
        return all(reader.op.pattern in ("elementwise", "rows") for reader in readers)

    def _row_numbers(self, served: Node, source: Tensor) -> str:
        """A tensor with the source's dims, but with its number in place of each row."""
        count = source.size // source.dim[-1]
        one = self.in_memory(served, self.constant(1, DType.BOOLEAN, source.name))
        rows = self.tensor_like(one, dim=(count,))
        self.add(Node(served.name, Pad((0,), (count - 1,)), {"X": one}, {"Y": rows}, DType.INT64))
        numbers = self.pointwise(
            served, Pointwise("GEN_INDEX", axis=0), self.tensor_like(rows, dtype=DType.INT32), rows
        )
        return self.view(served, Reshape((*source.dim[:-1], 1)), numbers)

    def _index(self, last: Node, source: Tensor, dim: Shape) -> str:
        """For each row of the last move's result, the number that it has in the source."""
        numbers = {source.name: self._row_numbers(last, source)}
        moves = ancestors(last.outputs.values(), self.moves)
        for move in sorted(moves, key=lambda node: self.positions[id(node)]):
            rows = (*self.tensors[move.outputs["Y"]].dim[:-1], 1)
            moved = self.tensor_like(numbers[source.name], dim=rows, stride=packed_strides(rows))
            inputs = {port: numbers[name] for port, name in move.inputs.items()}
            self.add(Node(move.name, for_one_column(move.op), inputs, {"Y": moved}))
            numbers[move.outputs["Y"]] = moved
        return self.view(last, Reshape(dim), numbers[last.outputs["Y"]])

    def _gather(self, last: Node, source: Tensor, into: str) -> str:
        shuffled = self.tensors[self.shuffled[last.outputs["Y"]].source]
        index = self._index(last, shuffled, self.tensors[into].dim[:-1])
        rows = self.view(last, Reshape((source.size // source.dim[-1], source.dim[-1])), source.name)
        compute = DType.INT64 if not source.dtype.is_float else max(DType.FLOAT, source.dtype, key=lambda t: t.size)
        self.add(Node(last.name, Gather(axis=0), {"X": rows, "INDEX": index}, {"Y": into}, compute))
        return into

    def _gather_and_normalize(self, last: Node, norm: Node) -> None:
        x, result = self.tensors[norm.inputs["X"]], self.tensors[last.outputs["Y"]]
        dim = (result.size // result.dim[-1], result.dim[-1])
        picked, normed = (self.tensor_like(each.name, dim=dim, stride=packed_strides(dim)) for each in (x, result))
        inputs = {"X": self._gather(last, x, picked)}
        for port in sorted(norm.inputs.keys() & {"SCALE", "BIAS"}):
            inputs[port] = self.view(norm, Reshape((1, dim[-1])), norm.inputs[port])
        self.keep(norm, inputs, {"Y": normed})
        self.view(last, Reshape(result.dim), normed, result.name)

    def rewrite(self, node: Node) -> None:
        result = self.tensors[next(iter(node.outputs.values()))]
        shuffled = self.shuffled[result.name] if result.name in self.ends else None
        if not (shuffled and shuffled.copies and self._suits_a_gather(self.tensors[shuffled.source], result)):
            self.add(node)
        elif norm := self._movable_norm(shuffled.source):
            self._gather_and_normalize(node, norm)
        elif shuffled.copies > 1 or self._readers_would_fuse(node):
            if result.role == "virtual":
                self.tensors[result.name] = replace(result, stride=packed_strides(result.dim))
            self._gather(node, self.tensors[shuffled.source], result.name)
        else:
            self.add(node)


def gather_shuffled_rows(graph: Graph) -> Graph:
    """It leaves dead nodes behind."""
    shuffler = _Shuffler(graph)
    if not any(each.copies for each in shuffler.shuffled.values()):
        return graph
    for node in graph.nodes:
        shuffler.rewrite(node)
    return shuffler.result()
