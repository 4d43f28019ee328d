"""RESHAPE, TRANSPOSE, SLICE and CONCATENATE."""

from cudnn_compile.ir import Graph, Node
from cudnn_compile.ops.shapes import packed_like
from cudnn_compile.ops.views import Concatenate, Reshape, Slice, Transpose, View
from cudnn_compile.passes.boxes import Box, before_reshape, before_slice
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.rules import Narrowed, expand, narrowed


@expand.register
def _view(op: View, node: Node, editor: Editor) -> None:
    """Makes the view independent of strides, and moves any change of type into an IDENTITY node."""
    x, y = editor.tensors[node.inputs["X"]], editor.tensors[node.outputs["Y"]]
    views = [op]
    if isinstance(op, Reshape) and op.reshape_mode == "VIEW_ONLY":
        to_memory = Transpose(y.axis_order)
        views = [Transpose(x.axis_order), Reshape(to_memory.result_dim(y.dim)), to_memory.inverse(y.dim)]
    name = editor.in_memory(node, x.name)
    for view in views:
        name = editor.view(node, view, name, y.name if view is views[-1] and x.dtype is y.dtype else None)
    if name != y.name:
        editor.pointwise(node, "IDENTITY", y.name, name)


@expand.register
def _concatenate(op: Concatenate, node: Node, editor: Editor) -> None:
    """Converts each part to the result's type."""
    dtype, parts = editor.tensors[node.outputs["Y"]].dtype, {}
    for port, name in node.inputs.items():
        part = editor.tensors[name]
        if part.dtype is dtype:
            parts[port] = editor.in_memory(node, name)
        else:
            parts[port] = editor.copy(node, name, dtype=dtype, stride=packed_like(part))
    editor.keep(node, parts)


@narrowed.register
def _narrowed_slice(op: Slice, node: Node, graph: Graph, box: Box) -> Narrowed:
    return Narrowed(op, box, {"X": before_slice(box, op)})


@narrowed.register
def _narrowed_transpose(op: Transpose, node: Node, graph: Graph, box: Box) -> Narrowed:
    return Narrowed(op, box, {"X": tuple(box[op.permutation.index(axis)] for axis in range(len(box)))})


@narrowed.register
def _narrowed_reshape(op: Reshape, node: Node, graph: Graph, box: Box) -> Narrowed:
    result, source = before_reshape(box, graph.dims_at(node)["X"], op.dim)
    return Narrowed(op, result, {"X": source})
