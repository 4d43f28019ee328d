"""CONV_FPROP, CONV_DGRAD and CONV_WGRAD."""

from collections.abc import Iterator
from math import prod

from cudnn_compile.ir import Graph, Node, Tensor
from cudnn_compile.ops.convolution import Convolution
from cudnn_compile.ops.shapes import channels_last
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.rules import common_16bit_type, multiplications, repackings, share_read, sum_length
from cudnn_compile.sizes import typical


@sum_length.register
def _length(op: Convolution, node: Node, graph: Graph) -> int:
    return op.terms(graph.dims_at(node))


@multiplications.register
def _multiplications(op: Convolution, node: Node, graph: Graph) -> int:
    _, w, y = op.tensors(node, graph)
    return y.size * prod(w.dim[1:])


@share_read.register
def _share(op: Convolution, node: Node, graph: Graph, port: str) -> float:
    """A filter with fewer taps than its stride skips pixels."""
    x, w, y = op.tensors(node, graph)
    axes = range(2, len(x.dim)) if port == op.roles.x else ()
    return prod(min(1.0, w.dim[axis] * typical(y.dim[axis]) / typical(x.dim[axis])) for axis in axes)


def _is_packed_channels_last(tensor: Tensor) -> bool:
    wanted = zip(tensor.dim, tensor.stride, channels_last(tensor.dim), strict=True)
    return tensor.alignment >= 16 and all(size == 1 or have == want for size, have, want in wanted)


@repackings.register
def _repack(op: Convolution, node: Node, region: Graph) -> Iterator[Editor]:
    """Packed channels-last tensors, in one type."""
    operands = {port: region.tensors[name] for port, name in node.inputs.items()}
    common = common_16bit_type(*(tensor.dtype for tensor in operands.values()))
    ((written, name),) = node.outputs.items()
    editor, result = Editor(region), region.tensors[name]
    copies = {
        port: editor.copy(node, tensor.name, dtype=common or tensor.dtype, stride=channels_last(tensor.dim))
        for port, tensor in operands.items()
        if not _is_packed_channels_last(tensor) or common not in (None, tensor.dtype)
    }
    if _is_packed_channels_last(result):
        editor.keep(node, copies)
    else:
        staged = editor.tensor_like(name, stride=channels_last(result.dim))
        editor.keep(node, copies, {written: staged})
        editor.pointwise(node, "IDENTITY", name, staged)
    if len(editor.nodes) > 1:
        yield editor
