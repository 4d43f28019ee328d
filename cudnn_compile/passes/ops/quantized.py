"""The nodes for quantized tensors, as the forms that `passes/scales.py` looks for."""

from dataclasses import replace

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Node, Shape, packed_strides
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.quantized import BlockScaleDequantize, BlockScaleQuantize, MatmulFp8, UnpackInt4
from cudnn_compile.ops.reduction import Reduction
from cudnn_compile.ops.shapes import packed_like
from cudnn_compile.ops.views import Concatenate, Reshape, Slice
from cudnn_compile.passes.composing import Composition
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.rules import expand
from cudnn_compile.rounding import ceil_div


@expand.register
def _matmul_fp8(op: MatmulFp8, node: Node, editor: Editor) -> None:
    nodes, result = Composition(editor, node), node.outputs["C"]
    operands = {port.name: node.inputs[port.name] for port in Matmul.input_ports if port.name in node.inputs}
    product = nodes.like(result, nodes.working_type)
    multiplying = replace(node, op=Matmul(), inputs=operands, outputs={"C": product}, rounds_result=False)
    expand(multiplying.op, multiplying, editor)
    for port in ("Descale_A", "Descale_B"):
        if port in node.inputs:
            product = nodes.apply("MUL", product, node.inputs[port])
    if "Scale_C" in node.inputs:
        nodes.apply("MUL", product, node.inputs["Scale_C"], into=result)
    else:
        nodes.apply("IDENTITY", product, into=result)
    if "Amax_C" in node.outputs:
        editor.add(replace(node, op=Reduction("AMAX"), inputs={"X": product}, outputs={"Y": node.outputs["Amax_C"]}))


def _in_blocks(dim: Shape, counts: Shape) -> tuple[Shape, Shape]:
    """A tensor's dims with each axis that has several blocks of several elements as two, and its scales' likewise."""
    pairs = []
    for size, count in zip(dim, counts, strict=True):
        pairs += [(count, count), (size // count, 1)] if 1 < count < size else [(size, count)]
    return tuple(size for size, _ in pairs), tuple(count for _, count in pairs)


def _shaped_like(nodes: Composition, result: str, model: str) -> str:
    """Where to compute `result` in the dims of `model`: in itself, or in a tensor that `_finish` makes it a view of."""
    tensors = nodes.editor.tensors
    return result if tensors[result].dim == tensors[model].dim else nodes.like(model, tensors[result].dtype)


def _finish(nodes: Composition, computed: str, result: str) -> None:
    if computed != result:
        nodes.view(Reshape(nodes.editor.tensors[result].dim), computed, result)


def _round_up(nodes: Composition, wanted: str, into: str) -> None:
    """Converts values that are not negative to the type of `into`, upwards if that is narrower than FLOAT."""
    dtype = nodes.editor.tensors[into].dtype
    if dtype.size > 2:
        nodes.apply("IDENTITY", wanted, into=into)
        return
    nearest = nodes.apply("IDENTITY", wanted, into=nodes.like(into, dtype))
    # Either sum is between a half and one and a half units in the last place higher, for the numbers that it is for.
    above_normal = nodes.apply("MUL", nearest, nodes.constant(1 + 1.25 * dtype.roundoff))
    above_subnormal = nodes.apply("ADD", nearest, nodes.constant(dtype.smallest))
    successor = nodes.apply("MAX", above_normal, above_subnormal)
    nodes.apply("BINARY_SELECT", successor, nearest, nodes.apply("CMP_LT", nearest, wanted), into=into)


@expand.register
def _quantize(op: BlockScaleQuantize, node: Node, editor: Editor) -> None:
    nodes = Composition(editor, replace(node, rounds_result=True))  # Y is divided by the very scale that is stored
    y, scale = editor.tensors[node.outputs["Y"]], editor.tensors[node.outputs["scale"]]
    dim, counts = _in_blocks(y.dim, scale.dim)
    x = nodes.reshaped(node.inputs["X"], dim)
    largest = editor.tensor_like(x, dim=counts, stride=packed_like(editor.tensors[x], counts), dtype=nodes.working_type)
    editor.add(replace(node, op=Reduction("AMAX"), inputs={"X": x}, outputs={"Y": largest}, rounds_result=False))
    scales, values = _shaped_like(nodes, scale.name, largest), _shaped_like(nodes, y.name, x)
    _round_up(nodes, nodes.apply("DIV", largest, nodes.constant(y.dtype.largest)), scales)
    # A scale is its own condition: true unless it is 0.
    nodes.apply("BINARY_SELECT", nodes.apply("DIV", x, scales), nodes.constant(0), scales, into=values)
    _finish(nodes, scales, scale.name)
    _finish(nodes, values, y.name)


def _multiply_blocks(nodes: Composition, x: str, scale: str, sizes: Shape, result: str) -> None:
    """`scale` has X's rank. An axis whose last block is short is cut before that block."""
    editor = nodes.editor
    dim, counts = editor.tensors[x].dim, editor.tensors[scale].dim
    ragged = next((axis for axis, size in enumerate(dim) if counts[axis] > 1 and size % sizes[axis]), None)
    if ragged is None:
        blocks_dim, scales_dim = _in_blocks(dim, counts)
        blocks = nodes.reshaped(x, blocks_dim)
        scaled = _shaped_like(nodes, result, blocks)
        _finish(nodes, nodes.apply("MUL", blocks, nodes.reshaped(scale, scales_dim), into=scaled), result)
        return
    size, parts = sizes[ragged], {}
    edge = dim[ragged] // size * size
    for port, (start, stop) in {"0": (0, edge), "1": (edge, dim[ragged])}.items():
        part = nodes.view(Slice.along(dim, ragged, start, stop), x)
        own_scales = nodes.view(Slice.along(counts, ragged, start // size, ceil_div(stop, size)), scale)
        parts[port] = nodes.like(part, editor.tensors[result].dtype)
        _multiply_blocks(nodes, part, own_scales, sizes, parts[port])
    editor.add(Node(nodes.node.name, Concatenate(ragged), parts, {"Y": result}))


@expand.register
def _dequantize(op: BlockScaleDequantize, node: Node, editor: Editor) -> None:
    nodes, x, scale = Composition(editor, node), node.inputs["X"], editor.tensors[node.inputs["scale"]]
    counts = (1,) * (len(op.block_size) - len(scale.dim)) + scale.dim
    if scale.size == 1:
        nodes.apply("MUL", x, scale.name, into=node.outputs["Y"])
    else:
        _multiply_blocks(nodes, x, nodes.reshaped(scale.name, counts), op.block_size, node.outputs["Y"])


@expand.register
def _unpack_int4(op: UnpackInt4, node: Node, editor: Editor) -> None:
    """Moves any change of type into an IDENTITY node."""
    y = editor.tensors[node.outputs["Y"]]
    window = y.name if y.dtype is DType.INT4 else editor.tensor_like(y.name, dtype=DType.INT4)
    editor.tensors[window] = replace(editor.tensors[window], stride=packed_strides(y.dim))
    editor.keep(node, {"X": editor.in_memory(node, node.inputs["X"])}, {"Y": window})
    if window != y.name:
        editor.pointwise(node, "IDENTITY", y.name, window)
