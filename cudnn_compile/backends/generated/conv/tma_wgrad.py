"""Channels-last convolutions as boxes for TMA, which reads the padding as zeros."""

from dataclasses import dataclass
from math import gcd

from cudnn_compile.backends.generated.conv.geometry import Geometry, geometry_of, is_aligned
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Position
from cudnn_compile.backends.generated.gemm.hopper import STEP, Operand, TmaProduct, suits_tensor_cores
from cudnn_compile.ir import Tensor
from cudnn_compile.ops.convolution import ConvWgrad
from cudnn_compile.plan.steps import TensorMap
from cudnn_compile.rounding import ceil_div

MOST_STRIDE = 4  # a box spans at most 256 elements of an axis


@dataclass(frozen=True)
class Patches:
    """Covers `images` by `rows` by `columns` pixels with patches of 64. Only the last images' patches may overhang."""

    images: int
    rows: int
    columns: int

    @property
    def shape(self) -> tuple[int, int, int]:
        """Columns, rows and images."""
        wide = gcd(self.columns, STEP)
        tall = gcd(self.rows, STEP // wide)
        return wide, tall, STEP // (wide * tall)

    @property
    def count(self) -> int:
        wide, tall, deep = self.shape
        return self.columns // wide * (self.rows // tall) * ceil_div(self.images, deep)

    @property
    def is_wasteful(self) -> bool:
        return self.count * STEP > 2 * self.images * self.rows * self.columns

    def corner(self, number: str) -> tuple[str, str, str]:
        """The first column, row and image of a patch."""
        wide, tall, deep = self.shape
        across, down = self.columns // wide, self.rows // tall
        return (
            f"{number} % {across} * {wide}",
            f"{number} / {across} % {down} * {tall}",
            f"{number} / {across * down} * {deep}",
        )

    def tiling(self, tensor: Tensor, stride_w: int = 1, stride_h: int = 1) -> TensorMap:
        """Boxes of 64 channels of the tensor's pixels under a patch."""
        flat = (1,) * (4 - len(tensor.dim))
        images, channels, rows, columns = (*tensor.dim[:2], *flat, *tensor.dim[2:])
        strides = tensor.strides_over(tensor.dim)
        image, _, row, column = (*strides[:2], *(0 for _ in flat), *strides[2:])
        wide, tall, deep = self.shape
        return TensorMap(
            (channels, columns, rows, images),
            tuple(2 * stride or 16 for stride in (column, row, image)),
            (STEP, wide * stride_w, tall * stride_h, deep),
            (1, stride_w, stride_h, 1),
        )


def suits_tma(tensor: Tensor) -> bool:
    repeats = any(size > 1 and stride == 0 for size, stride in zip(tensor.dim, tensor.stride, strict=True))
    return (
        len(tensor.dim) <= 4 and tensor.stride[1] == 1 and is_aligned(tensor, 8) and not repeats and tensor.size < 2**31
    )


def under_tap(shape: Geometry, corner: tuple[str, str, str], tap: str) -> str:
    """Where a patch of the convolution's result starts in its input, for the filter's element number `tap`."""
    tap = f"({shape.r * shape.s - 1} - {tap})" if shape.flipped else f"({tap})"
    column = f"{corner[0]} * {shape.stride_w} + {tap} % {shape.s} * {shape.dilate_w} - {shape.pad_w}"
    row = f"{corner[1]} * {shape.stride_h} + {tap} / {shape.s} * {shape.dilate_h} - {shape.pad_h}"
    return f"{column}, {row}, {corner[2]}"


def tma_wgrad(op: ConvWgrad, work: Contraction) -> TmaProduct | None:
    """DY's filters by X's taps and channels; each step sums one patch of pixels."""
    x, dy, dw = work["X"], work["DY"], work.result
    if not (suits_tensor_cores(work, x, dy) and suits_tma(x) and suits_tma(dy) and dw.dim[1] == x.dim[1]):
        return None
    shape = geometry_of(op, x, dy, dw)
    patches = Patches(shape.images, shape.p, shape.q)
    taps = shape.r * shape.s
    if (taps > 1 and shape.c % STEP) or patches.is_wasteful or max(shape.stride_h, shape.stride_w) > MOST_STRIDE:
        return None
    corner = patches.corner("step")
    of_x = f"line % {shape.c}, {under_tap(shape, corner, f'line / {shape.c}')}"
    filters = Operand(dy, shape.k, False, lambda *_: (patches.tiling(dy), ", ".join(["line", *corner])))
    inputs = Operand(x, taps * shape.c, False, lambda *_: (patches.tiling(x, shape.stride_w, shape.stride_h), of_x))
    rank = len(dw.dim)
    sides = [(filters, (-rank,)), (inputs, (*range(2 - rank, 0), 1 - rank))]
    (a, rows), (b, columns) = sides if shape.k > STEP else sides[::-1]

    def position(m: str, n: str) -> Position:
        return [(rows, m), (columns, n)]

    return TmaProduct(a, b, patches.count, 1, position)
