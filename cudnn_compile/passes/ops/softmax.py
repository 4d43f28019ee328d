"""SOFTMAX."""

from collections.abc import Mapping
from dataclasses import replace

from cudnn_compile.ir import Graph, Node, Operation, Shape
from cudnn_compile.ops.shapes import collapsed, collapsed_axes
from cudnn_compile.ops.softmax import ExponentialSum, Softmax
from cudnn_compile.ops.views import Reshape
from cudnn_compile.passes.boxes import Box, whole_along
from cudnn_compile.passes.rules import Narrowed, broadcasting, narrowed, reshaped, statistic_dim, sum_length


@sum_length.register
def _length(op: Softmax, node: Node, graph: Graph) -> int:
    return graph.dims_at(node)["X"][op.axis]


@statistic_dim.register
def _statistic(op: Softmax, node: Node, graph: Graph) -> Shape:
    return collapsed(graph.dims_at(node)["X"], [op.axis])


@narrowed.register
def _narrowed(op: Softmax, node: Node, graph: Graph, box: Box) -> Narrowed:
    return broadcasting(node, graph, whole_along(box, graph.dims_at(node)["X"], [op.axis]))


@reshaped.register
def _reshaped(op: Softmax, dims: Mapping[str, Shape], new: Mapping[str, Shape]) -> Operation | None:
    statistic = Reshape(new["X"]).of_operand(dims["X"], collapsed(dims["X"], [op.axis]))
    axes = collapsed_axes(new["X"], statistic.result_dim(dims["X"])) if statistic else ()
    return replace(op, axis=axes[0]) if len(axes) == 1 else None


@sum_length.register
def _exponentials(op: ExponentialSum, node: Node, graph: Graph) -> int:
    return graph.tensors[node.inputs["X"]].size // graph.tensors[node.outputs["Y"]].size


@statistic_dim.register
def _of_exponentials(op: ExponentialSum, node: Node, graph: Graph) -> Shape:
    return graph.dims_at(node)["Y"]
