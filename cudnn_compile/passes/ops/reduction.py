"""REDUCTION."""

from collections.abc import Mapping

from cudnn_compile.ir import Graph, Node, Operation, Shape
from cudnn_compile.ops.reduction import Reduction
from cudnn_compile.ops.shapes import collapsed_axes
from cudnn_compile.passes.boxes import Box, whole_along
from cudnn_compile.passes.rules import Narrowed, narrowed, reshaped, statistic_dim, sum_length


@sum_length.register
def _length(op: Reduction, node: Node, graph: Graph) -> int:
    return op.terms(graph.dims_at(node))


@statistic_dim.register
def _statistic(op: Reduction, node: Node, graph: Graph) -> Shape:
    return graph.dims_at(node)["Y"]


@narrowed.register
def _narrowed(op: Reduction, node: Node, graph: Graph, box: Box) -> Narrowed:
    dims = graph.dims_at(node)
    return Narrowed(op, box, {"X": whole_along(box, dims["X"], collapsed_axes(dims["X"], dims["Y"]))})


@reshaped.register
def _reshaped(op: Reduction, dims: Mapping[str, Shape], new: Mapping[str, Shape]) -> Operation:
    return op
