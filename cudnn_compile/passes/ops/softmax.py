"""SOFTMAX."""

from cudnn_compile.ir import Graph, Node, Shape
from cudnn_compile.ops.shapes import collapsed
from cudnn_compile.ops.softmax import Softmax
from cudnn_compile.passes.boxes import Box, whole_along
from cudnn_compile.passes.rules import Narrowed, broadcasting, narrowed, statistic_dim, sum_length


@sum_length.register
def _length(op: Softmax, node: Node, graph: Graph) -> int:
    return graph.dims_at(node)["X"][op.axis]


@statistic_dim.register
def _statistic(op: Softmax, node: Node, graph: Graph) -> Shape:
    return collapsed(graph.dims_at(node)["X"], [op.axis])


@narrowed.register
def _narrowed(op: Softmax, node: Node, graph: Graph, box: Box) -> Narrowed:
    return broadcasting(node, graph, whole_along(box, graph.dims_at(node)["X"], [op.axis]))
