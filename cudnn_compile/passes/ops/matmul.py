"""MATMUL."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Shape, Tensor, packed_strides
from cudnn_compile.ops.matmul import K_AXIS, Matmul
from cudnn_compile.passes.boxes import Box, all_of, dim_of, of_operand
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.prologues import streams_its_weights
from cudnn_compile.passes.rules import Narrowed, common_16bit_type, expand, narrowed, repackings, sum_length
from cudnn_compile.rounding import round_up
from cudnn_compile.sizes import gcd


@sum_length.register
def _length(op: Matmul, node: Node, graph: Graph) -> int:
    return graph.tensors[node.inputs["A"]].dim[-1]


@expand.register
def _expand(op: Matmul, node: Node, editor: Editor) -> None:
    """Turns the overrides, which cuDNN's engines ignore, into masks."""
    operands = {port: node.inputs[port] for port in K_AXIS}
    if limit := node.inputs.get("K_override"):
        for port, name in operands.items():
            zero = editor.constant(0, editor.tensors[name].dtype, name)
            operands[port] = editor.masked(node, name, K_AXIS[port], limit, zero)
    limits = [
        (axis, node.inputs[port]) for axis, port in ((-2, "M_override"), (-1, "N_override")) if port in node.inputs
    ]
    result = node.outputs["C"]
    wide = DType.FLOAT if node.compute.is_16bit else node.compute
    product = editor.tensor_like(result, dtype=wide) if limits else result
    editor.nodes.append(replace(node, op=Matmul(), inputs=operands, outputs={"C": product}))
    for axis, limit in limits:
        padding = editor.constant(op.padding_value if wide.is_float else int(op.padding_value), wide, result)
        product = editor.masked(node, product, axis, limit, padding, result if axis == limits[-1][0] else None)


@narrowed.register
def _narrowed(op: Matmul, node: Node, graph: Graph, box: Box) -> Narrowed | None:
    a, b = (graph.tensors[node.inputs[port]] for port in K_AXIS)
    if type(op) is not Matmul:  # block scales would have to follow
        return None
    (*batch, rows, columns), terms = box, all_of(a.dim[-1])
    boxes = {"A": of_operand((*batch, rows, terms), a.dim), "B": of_operand((*batch, terms, columns), b.dim)}
    if any(t.dtype is DType.INT4 and dim_of(boxes[port]) != t.dim for port, t in zip(K_AXIS, (a, b), strict=True)):
        return None  # a slice might split a byte
    return Narrowed(op, box, boxes)


def _dense_axis(tensor: Tensor) -> int | None:
    """The matrix axis that is contiguous, if every line along it starts on a 16-byte boundary."""
    strides = tensor.strides_over(tensor.dim)
    for axis, other in ((-1, -2), (-2, -1)):
        spaced = tensor.dim[other] == 1 or strides[other] > 0
        aligned = tensor.alignment >= 16 and tensor.dtype.bytes_of(gcd(*strides[:-2], strides[other])) % 16 == 0
        if (strides[axis] == 1 or tensor.dim[axis] == 1) and spaced and aligned:
            return axis
    return None


def _padded(dim: Shape, dense: int, dtype: DType) -> Shape:
    sizes, unit = list(dim), 16 // dtype.size
    sizes[dense] = round_up(sizes[dense], unit)
    return packed_strides(sizes, [*range(len(dim) - 2), -3 - dense, dense])


def _copies(node: Node, region: Graph, wanted: Mapping[str, tuple[DType, int]]) -> Iterator[Editor]:
    """The product on copies of these operands, each in a type and dense along an axis, if there are any."""
    editor, copies = Editor(region), {}
    for port, (dtype, dense) in wanted.items():
        tensor = region.tensors[node.inputs[port]]
        dtype = DType.INT8 if dtype is DType.INT4 else dtype  # no kernel writes INT4
        copies[port] = editor.copy(node, tensor.name, dtype=dtype, stride=_padded(tensor.dim, dense, dtype))
    if copies:
        editor.keep(node, copies)
        yield editor


@repackings.register
def _repack(op: Matmul, node: Node, region: Graph) -> Iterator[Editor]:
    """An aligned 8-bit or INT4 operand beside a 16-bit one is never copied: the kernels widen it in registers."""
    operands = {port: region.tensors[node.inputs[port]] for port in K_AXIS}
    a, b = operands.values()
    if node.compute is DType.DOUBLE:
        return
    both_8bit = a.dtype.size == b.dtype.size == 1
    if (common := common_16bit_type(a.dtype, b.dtype)) and not (both_8bit and _has_fp8_form(node, a, b)):
        wanted = {}
        for port, tensor in operands.items():
            inner = tensor.axis_order[-1] - len(tensor.dim)
            if both_8bit or _dense_axis(tensor) is None:
                wanted[port] = common, K_AXIS[port] if inner < -2 else inner
        yield from _copies(node, region, wanted)
    if both_8bit:  # tensor cores read 8-bit operands along K only, and 16-bit ones either way
        across = {port: tensor for port, tensor in operands.items() if not _is_dense_along_k(tensor, port)}
        yield from _copies(node, region, {port: (tensor.dtype, K_AXIS[port]) for port, tensor in across.items()})
    if b.weight and b.dtype.is_16bit and _dense_axis(b) is not None and not _is_dense_along_k(b, "B"):
        turned = _copies(node, region, {"B": (b.dtype, K_AXIS["B"])})  # once, so that few rows can stream it
        yield from (editor for editor in turned if streams_its_weights(editor.nodes[-1], editor.result()))


def _has_fp8_form(node: Node, a: Tensor, b: Tensor) -> bool:
    """Whether FP8 tensor cores, which keep 14 bits of a sum, are precise enough for the product."""
    return a.dtype.is_fp8 and b.dtype.is_fp8 and not node.needs_full_precision


def _is_dense_along_k(tensor: Tensor, port: str) -> bool:
    dense = _dense_axis(tensor)
    return dense is not None and (dense == K_AXIS[port] or 1 in tensor.dim[-2:])
