"""A matrix product's operands as boxes for TMA."""

from math import gcd

from cudnn_compile.backends.generated.codegen.source import offset_of
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.hopper import STEP, Operand, TmaProduct, suits_tensor_cores
from cudnn_compile.backends.generated.gemm.matrices import Matrices, Side
from cudnn_compile.ir import Shape
from cudnn_compile.plan.steps import TensorMap
from cudnn_compile.rounding import ceil_div, round_up


def tma_operand(side: Side, k: int, batch_dim: Shape) -> Operand | None:
    """None unless the operand's rows, along K or across it, are dense and start on 16-byte boundaries."""
    stride = side.line_stride
    if stride is None or gcd(*side.batch_strides) % 8 or max(k, side.lines) >= 2**31:
        return None
    layouts = [
        (True, stride if side.lines > 1 else round_up(k, 8), k == 1 or side.k_stride == 1),
        (False, side.k_stride if k > 1 else round_up(side.lines, 8), side.lines == 1 or stride == 1),
    ]
    usable = [(along_k, pitch) for along_k, pitch, dense in layouts if dense and pitch and pitch % 8 == 0]
    if not usable:
        return None
    along_k, pitch = usable[0]
    # The last coordinate picks the batch, in units that divide every batch stride.
    unit = gcd(*side.batch_strides) or pitch
    steps = [batch_stride // unit for batch_stride in side.batch_strides]
    layers = 1 + sum((size - 1) * step for size, step in zip(batch_dim, steps, strict=True))

    def boxes(lines: int, shuffled: bool) -> tuple[TensorMap, str]:
        if shuffled:
            dim, box, corner = (k, 8, side.lines // 8), (STEP, 2, lines // 2), "step * BK, 2 * box, line / 8"
        elif along_k:
            dim, box, corner = (k, side.lines, 1), (STEP, lines, 1), "step * BK, line, 0"
        else:
            dim, box, corner = (side.lines, k, 1), (STEP, STEP, 1), "line, step * BK, 0"
        strides = (2 * pitch, 2 * pitch * (8 if shuffled else 1), 2 * unit)
        return TensorMap((*dim, layers), strides, (*box, 1)), f"{corner}, {offset_of('batch', batch_dim, steps)}"

    return Operand(side.tensor, side.lines, along_k, boxes, along_k and side.lines % 8 == 0)


def tma_matrices(work: Contraction, matrices: Matrices) -> TmaProduct | None:
    a, b = (tma_operand(side, matrices.k, matrices.batch_dim) for side in (matrices.a, matrices.b))
    if not (a and b and suits_tensor_cores(work, a.tensor, b.tensor)):
        return None
    return TmaProduct(a, b, ceil_div(matrices.k, STEP), matrices.batches, matrices.position, work.twin_operand)
