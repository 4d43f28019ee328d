"""Not storing a tensor along the axes on which it does not vary.

Models expand a tensor before they use it, and build a padding mask from comparisons of positions that always hold.
Such a mask, of one value for each query and key, shrinks to one for each key, which attention broadcasts.
"""

from dataclasses import replace
from itertools import product

from cudnn_compile import sizes
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node
from cudnn_compile.ops.attention import Sdpa
from cudnn_compile.ops.pointwise import Pointwise, is_positionless
from cudnn_compile.ops.shapes import broadcast, packed_like
from cudnn_compile.ops.views import View
from cudnn_compile.passes.editing import Editor

Bounds = tuple[int, int]  # the least and the greatest value of a tensor of integers

# Each of these is at its extremes where its operands are at theirs.
_MONOTONIC = {
    "ADD": int.__add__,
    "SUB": int.__sub__,
    "MUL": int.__mul__,
    "CMP_LT": int.__lt__,
    "CMP_LE": int.__le__,
    "CMP_GT": int.__gt__,
    "CMP_GE": int.__ge__,
}


class _Shrinker(Editor):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        constants = (t for t in graph.having("constant") if not t.dtype.is_float)
        self.bounds: dict[str, Bounds] = {
            t.name: (sizes.least(t.value), sizes.most(t.value))
            for t in constants
            if isinstance(t.value, int | sizes.Size)
        }
        self.smaller: dict[str, str] = {}  # for a tensor, one that broadcasts to the same values

    def _bounds_of(self, node: Node) -> Bounds | None:
        result = self.tensors[next(iter(node.outputs.values()))]
        operands = [self.bounds[name] for name in node.inputs.values() if name in self.bounds]
        is_known = len(operands) == len(node.inputs)
        if isinstance(node.op, View):
            return operands[0] if is_known else None
        if not isinstance(node.op, Pointwise) or node.compute is not DType.INT64 or result.dtype.is_float:
            return None
        if node.op.mode == "GEN_INDEX" and node.op.axis is not None:
            corners = [0, sizes.most(result.dim[node.op.axis]) - 1]
        elif node.op.mode in _MONOTONIC and is_known:
            corners = [int(_MONOTONIC[node.op.mode](a, b)) for a, b in product(*operands)]
        else:
            return None
        least = -result.dtype.largest if result.dtype.kind == "int" else 0
        return (min(corners), max(corners)) if least <= min(corners) and max(corners) <= result.dtype.largest else None

    def _pointwise(self, op: Pointwise, node: Node) -> None:
        """The node stays too if its result shrinks, for the readers that cannot broadcast."""
        result = self.tensors[node.outputs["OUT_0"]]
        inputs = {port: self.smaller.get(name, name) for port, name in node.inputs.items()}
        if op.mode == "BINARY_SELECT" and inputs["IN_0"] == inputs["IN_1"]:
            inputs["IN_2"] = self.constant(1, DType.BOOLEAN, result.name)
        dim = broadcast((1,) * len(result.dim), *(self.tensors[name].dim for name in inputs.values()))
        if dim == result.dim:
            self.keep(node, inputs)
            return
        self.add(node)
        if dim and inputs != node.inputs:
            self.smaller[result.name] = self.tensor_like(result.name, dim=dim, stride=packed_like(result, dim))
            self.add(replace(node, inputs=inputs, outputs={"OUT_0": self.smaller[result.name]}))

    def _attention(self, node: Node) -> None:
        """The kernels load a bias in vectors along the keys, so it must keep that axis."""
        bias = self.tensors[node.inputs["Bias"]]
        smaller = self.tensors[self.smaller.get(bias.name, bias.name)]
        is_usable = smaller.role != "constant" and smaller.dim[-1] == bias.dim[-1]
        self.keep(node, {"Bias": smaller.name} if is_usable else {})

    def shrink(self, node: Node) -> None:
        if isinstance(node.op, Pointwise) and is_positionless(node.op):
            self._pointwise(node.op, node)
        elif isinstance(node.op, Sdpa) and "Bias" in node.inputs:
            self._attention(node)
        else:
            self.add(node)
        if bounds := self._bounds_of(node):
            (name,) = node.outputs.values()
            self.bounds[name] = bounds
            if bounds[0] == bounds[1] and self.tensors[name].size > 1:
                self.smaller[name] = self.constant(bounds[0], self.tensors[name].dtype, name)


def shrink_broadcasts(graph: Graph) -> Graph:
    """It leaves dead nodes behind."""
    shrinker = _Shrinker(graph)
    for node in graph.nodes:
        shrinker.shrink(node)
    return shrinker.result()
