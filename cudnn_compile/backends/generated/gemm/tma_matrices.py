"""A matrix product's operands as boxes for TMA."""

from dataclasses import replace

from cudnn_compile.backends.generated.codegen.index import ZERO, merged_axes, offset_of
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.matrices import Matrices, Matrix, matrices_of
from cudnn_compile.backends.generated.gemm.tma import (
    LINE_BYTES,
    Box,
    Coordinates,
    TmaOperand,
    TmaProduct,
    register_tma_product,
)
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.sensitivity import needs_short_chains
from cudnn_compile.plan.steps import TensorMap
from cudnn_compile.rounding import ceil_div, round_up
from cudnn_compile.sizes import gcd, varies


def _int4_operand(matrix: Matrix, k: int) -> TmaOperand | None:
    """TMA loads it as bytes, each of which must hold two neighbours along K."""
    if matrix.k_stride != 1 or k % 2:
        return None
    as_bytes = replace(
        matrix,
        tensor=matrix.tensor.as_passed,
        line_strides=tuple(stride // 2 for stride in matrix.line_strides),
        batch_strides=tuple(stride // 2 for stride in matrix.batch_strides),
    )
    found = tma_operand(as_bytes, k // 2)
    if found is None or not found.along_k:
        return None
    return replace(found, tensor=matrix.tensor, locate=lambda box: found.locate(box._replace(terms=box.terms // 2)))


def _common_divisor(strides: Shape) -> int:
    """One of the strides if it divides the others, as one that varies may. It is 0 if they all are."""
    return next((each for each in strides if each and all(other % each == 0 for other in strides)), gcd(*strides))


def tma_operand(matrix: Matrix, k: int) -> TmaOperand | None:
    """None unless the operand's rows, along K or across it, are dense and start on 16-byte boundaries."""
    if matrix.tensor.dtype is DType.INT4:
        return _int4_operand(matrix, k)
    size, lines, stride = matrix.tensor.dtype.size, matrix.lines, matrix.line_stride
    unit = 16 // size
    if stride is None or matrix.tensor.alignment < 16 or gcd(*matrix.batch_strides) % unit or max(k, lines) >= 2**31:
        return None
    layouts = [
        (True, stride if lines > 1 else round_up(k, unit), k == 1 or matrix.k_stride == 1),
        (False, matrix.k_stride if k > 1 else round_up(lines, unit), lines == 1 or stride == 1),
    ]
    usable = [(along_k, pitch) for along_k, pitch, dense in layouts if dense and pitch and pitch % unit == 0]
    if not usable:
        return None
    along_k, pitch = usable[0]
    # The last coordinate picks the batch, in layers whose stride divides every batch stride.
    layer_stride = _common_divisor(matrix.batch_strides) or pitch
    layer_steps = [batch_stride // layer_stride for batch_stride in matrix.batch_strides]
    layers = 1 + sum((count - 1) * step for count, step in zip(matrix.batch_dim, layer_steps, strict=True))
    if layers >= 2**31:
        return None

    def locate(box: Box) -> tuple[TensorMap, Coordinates]:
        term, group = box.step * box.terms, 1
        if box.shuffled_part is not None:
            dim, extent, group = (k, 8, lines // 8), (box.terms, 2, box.lines // 2), 8
            corner = (term, 2 * box.shuffled_part, box.line // 8)
        elif along_k:
            dim, extent, corner = (k, lines, 1), (box.terms, box.lines, 1), (term, box.line, ZERO)
        else:
            dim, extent, corner = (lines, k, 1), (box.lines, box.terms, 1), (box.line, term, ZERO)
        byte_strides = (size * pitch, size * pitch * group, size * layer_stride)
        tiling = TensorMap((*dim, layers), byte_strides, (*extent, 1), element_bytes=size)
        return tiling, (*corner, offset_of(box.batch, matrix.batch_dim, layer_steps))

    return TmaOperand(matrix.tensor, lines, along_k, locate, along_k and lines % 8 == 0, scale=matrix.scale)


def _in_runs(matrix: Matrix, k: int) -> TmaOperand | None:
    """A B whose lines run along K and lie in runs with gaps between, as the first halves of its heads do."""
    axes, size = merged_axes(matrix.line_dim, matrix.line_strides), matrix.tensor.dtype.size
    if len(axes) != 2 or matrix.batch_dim or matrix.k_stride != 1 or matrix.tensor.alignment < 16 or k >= 2**31:
        return None
    (runs, run_pitch), (run, pitch) = axes
    if varies(run) or run % 8 or not (pitch and run_pitch) or size * gcd(pitch, run_pitch) % 16:
        return None

    def locate(box: Box) -> tuple[TensorMap, Coordinates]:
        lines, first = (8, ZERO) if box.shuffled_part is None else (2, 2 * box.shuffled_part)  # of every eight
        extent = box.terms, lines, run // 8, box.lines // lines // (run // 8)
        byte_strides = size * pitch, size * pitch * 8, size * run_pitch
        tiling = TensorMap((k, 8, run // 8, runs), byte_strides, extent, element_bytes=size)
        return tiling, (box.step * box.terms, first, ZERO, box.line // run)

    return TmaOperand(matrix.tensor, matrix.lines, True, locate, can_shuffle=True, run=run)


def tma_matrices(work: Contraction, matrices: Matrices) -> TmaProduct | None:
    """WGMMA takes two operands of one 16-bit type; two FP8 ones along K; or a narrower A that is widened for it."""
    if not work.tensor_core_type(matrices.a.tensor, matrices.b.tensor):
        return None
    if matrices.b.tensor.dtype.size < matrices.a.tensor.dtype.size:
        if work.has_siblings:
            return None
        matrices = matrices.swapped()
    a = tma_operand(matrices.a, matrices.k)
    b = tma_operand(matrices.b, matrices.k) or _in_runs(matrices.b, matrices.k)
    if not (a and b):
        return None
    if b.tensor.dtype.size == 1:
        is_native = all(each.tensor.dtype.is_fp8 and each.along_k for each in (a, b))
        if not is_native or needs_short_chains(work.node, work.region):  # FP8 WGMMA keeps 14 bits of a sum
            return None
    terms = LINE_BYTES // b.tensor.dtype.size
    if any(each.scale and each.scale.terms % terms for each in (a, b)):
        return None
    return TmaProduct(a, b, ceil_div(matrices.k, terms), matrices.batches, matrices.position)


@register_tma_product
def _product(op: Matmul, work: Contraction) -> TmaProduct | None:
    product = tma_matrices(work, matrices_of(work))
    return product and replace(product, other_sides=tuple(side["B"] for side in work.sides[1:]))
