"""A MATMUL as batches of products between two operands' lines."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from cudnn_compile.backends.generated.codegen.index import ZERO, Index, coordinate_of, merged_axes, offset_of
from cudnn_compile.backends.generated.codegen.source import Access
from cudnn_compile.backends.generated.codegen.tile import Position
from cudnn_compile.backends.generated.codegen.values import Axes
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.product import BlockScale, Operand, Product, register_product
from cudnn_compile.ir import Shape, Tensor
from cudnn_compile.ops.matmul import BlockScaledMatmul, Matmul, OffsetMatmul, ScaleBlocks
from cudnn_compile.ops.matmul_part import MatmulPart


@dataclass(frozen=True)
class Matrix:
    """An operand. Each of its lines runs along K, and gives one row or column of the result, on `axes`."""

    tensor: Tensor
    axes: Axes
    line_dim: Shape
    line_strides: Shape
    k_stride: int
    batch_dim: Shape = ()
    batch_strides: Shape = ()
    scale: BlockScale | None = None

    @property
    def lines(self) -> int:
        return prod(self.line_dim)

    @property
    def line_stride(self) -> int | None:
        """The distance between lines, if it is always the same."""
        found = merged_axes(self.line_dim, self.line_strides) or [(1, 0)]
        return found[0][1] if len(found) == 1 else None

    def at(self, batch: Index, line: Index, k: Index = ZERO) -> Access:
        start = offset_of(batch, self.batch_dim, self.batch_strides) + offset_of(line, self.line_dim, self.line_strides)
        return Access(self.tensor, start + k * self.k_stride)


@dataclass(frozen=True)
class Matrices:
    a: Matrix
    b: Matrix
    k: int
    batch_axes: Axes

    @property
    def batches(self) -> int:
        return prod(self.a.batch_dim)

    def position(self, batch: Index, m: Index, n: Index) -> Position:
        return [(self.batch_axes, batch), (self.a.axes, m), (self.b.axes, n)]

    def swapped(self) -> "Matrices":
        return replace(self, a=self.b, b=self.a)


def scale_at(scale: Tensor, blocks: ScaleBlocks, place: Mapping[int, Index]) -> Access:
    """The scale of an operand's element. `place` has its coordinates, by axis from the end."""
    coordinates = [ZERO] * len(scale.dim)
    for axis, (size, scale_axis) in enumerate(blocks, -len(blocks)):
        if scale_axis is not None:
            coordinates[scale_axis] = place[axis] // size
    return Access.at(scale, coordinates)


def _block_scale(work: Contraction, port: str, batch_axes: Axes, line_axes: Axes) -> BlockScale | None:
    op, dim = work.node.op, work.result.dim
    if not (isinstance(op, BlockScaledMatmul) and f"{port}_scale" in work.node.inputs):
        return None
    blocks, k_axis = (op.a_blocks, -1) if port == "A" else (op.b_blocks, -2)

    def at(tensor: Tensor, batch: Index, line: Index, k: Index) -> Access:
        place = {axis: coordinate_of(batch, dim, batch_axes, axis) for axis in batch_axes}
        place |= {axis: coordinate_of(line, dim, line_axes, axis) for axis in line_axes}
        place[k_axis] = k
        return scale_at(tensor, blocks, place)

    scale = BlockScale(partial(at, work[f"{port}_scale"]), blocks[line_axes[-1]][0], blocks[k_axis][0])
    if isinstance(op, OffsetMatmul) and port == "B":
        return replace(scale, offset=partial(at, work["B_offset"]), is_zero_point=op.has_zero_points)
    return scale


def _of_part(op: MatmulPart, work: Contraction) -> Matrices:
    a, b = work["A"], work["B"]
    others = tuple(axis for axis in range(-len(work.result.dim), 0) if axis not in (*op.rows, *op.columns))
    a_strides, b_strides = a.strides_over(a.dim), b.strides_over(b.dim)
    return Matrices(
        Matrix(a, op.rows, a.dim[:-1], a_strides[:-1], a_strides[-1]),
        Matrix(b, op.columns, b.dim[1:], b_strides[1:], b_strides[0]),
        a.dim[-1],
        others,
    )


def matrices_of(work: Contraction) -> Matrices:
    """Batches that share B become more rows of A. The operands swap where that lets the stores run along memory."""
    if isinstance(work.node.op, MatmulPart):
        return _of_part(work.node.op, work)
    dim, k = work.result.dim, work["A"].dim[-1]
    a_strides = work["A"].strides_over((*dim[:-1], k))
    b_strides = work["B"].strides_over((*dim[:-2], k, dim[-1]))
    rows: Axes = (-2,)
    for axis in range(-3, -len(dim) - 1, -1):
        wider = (axis, *rows)
        shares_b = b_strides[axis] == 0 and (
            "B_scale" not in work.node.inputs or max(work["B"].dim[:-2], default=1) == 1
        )
        if shares_b and len(merged_axes([dim[i] for i in wider], [a_strides[i] for i in wider])) <= 1:
            rows = wider
    batch = tuple(axis for axis in range(-len(dim), -2) if axis not in rows)

    def matrix(port: str, axes: Axes, strides: Shape, k_axis: int) -> Matrix:
        line_dim, line_strides = tuple(dim[i] for i in axes), tuple(strides[i] for i in axes)
        batch_dim, batch_strides = tuple(dim[i] for i in batch), tuple(strides[i] for i in batch)
        scale = _block_scale(work, port, batch, axes)
        return Matrix(work[port], axes, line_dim, line_strides, strides[k_axis], batch_dim, batch_strides, scale)

    a, b = matrix("A", rows, a_strides, -1), matrix("B", (-1,), b_strides, -2)
    matrices = Matrices(a, b, k, batch)
    if work.prologue or work.has_siblings:
        return matrices
    written = max(work.region.having("output"), key=lambda tensor: tensor.size)
    transposed = written.dim[-1:] == dim[-1:] and written.axis_order[-1] - len(written.dim) == -2
    swaps = transposed if min(a.lines, b.lines) > 64 else b.lines < a.lines  # a thin operand is best taken as the rows
    return matrices.swapped() if swaps else matrices


@register_product
def _product(op: Matmul, work: Contraction) -> Product:
    matrices = matrices_of(work)
    a, b = (Operand(each.lines, each.at, each.k_stride == 1, each.scale) for each in (matrices.a, matrices.b))
    return Product(matrices.batches, a, b, matrices.k, matrices.position)
