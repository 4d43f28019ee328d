"""The norms and their gradients."""

from collections.abc import Mapping
from dataclasses import replace

from cudnn_compile.ir import Graph, Node, Operation, Shape
from cudnn_compile.ops.group_norm import Grouping
from cudnn_compile.ops.norm import LayerNorm, LayerNormBprop, Norm, NormForward, RmsNorm, RmsNormBprop
from cudnn_compile.ops.shapes import collapsed
from cudnn_compile.ops.views import Reshape
from cudnn_compile.passes.boxes import Box, whole_along
from cudnn_compile.passes.composing import Composition
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.rules import Narrowed, broadcasting, expand, narrowed, reshaped, statistic_dim, sum_length


@sum_length.register
def _length(op: Norm, node: Node, graph: Graph) -> int:
    return op.terms(graph.dims_at(node))


@statistic_dim.register
def _statistic(op: NormForward, node: Node, graph: Graph) -> Shape:
    dims = graph.dims_at(node)
    return collapsed(dims["X"], op.axes(dims))


@expand.register
def _in_groups(op: Grouping, node: Node, editor: Editor) -> None:
    """The same norm on views in which the groups are an axis of their own."""
    nodes, dims = Composition(editor, node), editor.graph.dims_at(node)
    inputs = {port: nodes.reshaped(name, op.split_dim(port, dims)) for port, name in node.inputs.items()}
    outputs = {}
    for port, name in node.outputs.items():
        split = Reshape(op.split_dim(port, dims))
        outputs[port] = editor.tensor_like(name, dim=split.dim, stride=split.packed_result(editor.tensors[name]))
    editor.add(replace(node, op=op.of_groups, inputs=inputs, outputs=outputs))
    for port, name in node.outputs.items():
        nodes.view(Reshape(dims[port]), outputs[port], name)


@narrowed.register
def _narrowed(op: LayerNorm | RmsNorm, node: Node, graph: Graph, box: Box) -> Narrowed:
    dims = graph.dims_at(node)
    return broadcasting(node, graph, whole_along(box, dims["X"], op.axes(dims)))


@reshaped.register
def _reshaped(
    op: LayerNorm | RmsNorm | LayerNormBprop | RmsNormBprop, dims: Mapping[str, Shape], new: Mapping[str, Shape]
) -> Operation | None:
    statistic = Reshape(new["X"]).of_operand(dims["X"], collapsed(dims["X"], op.axes(dims)))
    return op if op.axes(dims) and statistic == Reshape(collapsed(new["X"], op.axes(new))) else None
