"""A MATMUL as batches of products between two operands' lines."""

from dataclasses import dataclass
from math import prod

from cudnn_compile.backends.generated.codegen.source import KernelSource, offset_of, runs
from cudnn_compile.backends.generated.codegen.values import Axes
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Position
from cudnn_compile.ir import Shape, Tensor


@dataclass(frozen=True)
class Side:
    """An operand. Each of its lines runs along K, and gives one row or column of the result, on `axes`."""

    tensor: Tensor
    axes: Axes
    line_dim: Shape
    line_strides: Shape
    k_stride: int
    batch_strides: Shape

    @property
    def lines(self) -> int:
        return prod(self.line_dim)

    @property
    def line_stride(self) -> int | None:
        """The distance between lines, if it is always the same."""
        found = runs(self.line_dim, self.line_strides) or [(1, 0)]
        return found[0][1] if len(found) == 1 else None

    def line(self, source: KernelSource, index: str, batch_dim: Shape) -> str:
        """The address of line `index` of batch `batch`."""
        offsets = offset_of("batch", batch_dim, self.batch_strides), offset_of(index, self.line_dim, self.line_strides)
        return f"({source.parameter(self.tensor)} + ({' + '.join(offsets)}))"

    def element(self, source: KernelSource, index: str, batch_dim: Shape) -> str:
        return f"return widen({self.line(source, index, batch_dim)}[k * {self.k_stride}]);"


@dataclass(frozen=True)
class Matrices:
    a: Side
    b: Side
    k: int
    batch_axes: Axes
    batch_dim: Shape

    @property
    def batches(self) -> int:
        return prod(self.batch_dim)

    def position(self, m: str, n: str) -> Position:
        return [(self.batch_axes, "batch"), (self.a.axes, m), (self.b.axes, n)]


def matrices_of(work: Contraction) -> Matrices:
    """Batches that share B become more rows of A. The sides swap where that lets the stores run along memory."""
    dim, k = work.result.dim, work["A"].dim[-1]
    a_strides = work["A"].strides_over((*dim[:-1], k))
    b_strides = work["B"].strides_over((*dim[:-2], k, dim[-1]))
    rows: Axes = (-2,)
    for axis in range(-3, -len(dim) - 1, -1):
        wider = (axis, *rows)
        if b_strides[axis] == 0 and len(runs([dim[i] for i in wider], [a_strides[i] for i in wider])) <= 1:
            rows = wider
    batch = tuple(axis for axis in range(-len(dim), -2) if axis not in rows)

    def side(port: str, axes: Axes, strides: Shape, k_stride: int) -> Side:
        line_dim, line_strides = tuple(dim[i] for i in axes), tuple(strides[i] for i in axes)
        return Side(work[port], axes, line_dim, line_strides, k_stride, tuple(strides[i] for i in batch))

    a, b = side("A", rows, a_strides, a_strides[-1]), side("B", (-1,), b_strides, b_strides[-2])
    written = work.region.having("output")[0]
    transposed = written.axis_order[-1] - len(written.dim) == -2
    swap = transposed if min(a.lines, b.lines) > 64 else b.lines < a.lines  # a thin side is best taken as the rows
    return Matrices(*((b, a) if swap else (a, b)), k, batch, tuple(dim[i] for i in batch))
