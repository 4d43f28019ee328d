"""Gaps after the rows of a computed operand, so that each row starts on the 16-byte boundary that tensor cores need.

The gradient of a vocabulary's logits has rows of odd length. Both products that read it would have to copy it first.
"""

from dataclasses import replace

from cudnn_compile.ir import Graph, Shape, Tensor, packed_strides
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.views import Concatenate, View
from cudnn_compile.rounding import round_up

_SHORTEST_ROW = 64  # keeps the gaps small


def _padded_strides(tensor: Tensor) -> Shape | None:
    inner, unit = tensor.axis_order[-1], 16 // tensor.dtype.size
    length = tensor.dim[inner]
    if tensor.dtype.size > 2 or length % unit == 0 or length < _SHORTEST_ROW or length == tensor.size:
        return None
    dim = [round_up(size, unit) if axis == inner else size for axis, size in enumerate(tensor.dim)]
    return packed_strides(dim, tensor.axis_order)


def _suits_its_readers(name: str, stride: Shape, graph: Graph) -> bool:
    """Whether a product reads the tensor, and every view of it stays free with these strides."""
    waiting, is_operand = [(graph.tensors[name], stride)], False
    while waiting:
        tensor, stride = waiting.pop()
        if tensor.role != "virtual":
            return False
        for reader in graph.consumers[tensor.name]:
            if isinstance(reader.op, View) and (located := reader.op.locate(tensor.dim, stride)):
                waiting.append((graph.tensors[reader.outputs["Y"]], located[0]))
            elif isinstance(reader.op, View | Concatenate):
                return False
            is_operand |= isinstance(reader.op, Matmul) and tensor.name in (reader.inputs["A"], reader.inputs["B"])
    return is_operand


def pad_operands(graph: Graph) -> Graph:
    padded = {}
    for name, node in graph.producers.items():
        writes_any_layout = node.op.pattern in ("elementwise", "rows") or isinstance(node.op, Matmul)
        stride = _padded_strides(graph.tensors[name]) if writes_any_layout else None
        if stride and _suits_its_readers(name, stride, graph):
            padded[name] = replace(graph.tensors[name], stride=stride)
    return replace(graph, tensors={**graph.tensors, **padded})
