"""Channels-last convolutions as boxes for TMA, which reads the padding as zeros."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from cudnn_compile.backends.generated.codegen.index import Index
from cudnn_compile.backends.generated.conv.geometry import Geometry, is_aligned
from cudnn_compile.backends.generated.gemm.estimates import band_average
from cudnn_compile.backends.generated.gemm.tma import BOX_LINES, Coordinates
from cudnn_compile.ir import Tensor
from cudnn_compile.plan.steps import TensorMap
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import gcd, typical

MOST_STRIDE = 4  # a box spans at most 256 elements of an axis


@dataclass(frozen=True)
class Patches:
    """Covers `images` by `rows` by `columns` pixels with patches of 64.

    Only the last images' patches overhang, unless they `may_overhang` the rows and columns, and that saves some.
    """

    images: int
    rows: int
    columns: int
    may_overhang: bool = False

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """Columns, rows and images."""
        wide = gcd(self.columns, BOX_LINES)
        tall = gcd(self.rows, BOX_LINES // wide)
        sides = [1 << power for power in reversed(range(BOX_LINES.bit_length()))] if self.may_overhang else []
        planes = [(wide, tall), *((w, h) for w in sides for h in sides if w * h <= BOX_LINES)]
        return min(((w, h, BOX_LINES // (w * h)) for w, h in planes), key=self._average_count)

    def _count_of(self, shape: tuple[int, int, int]) -> int:
        return prod(map(ceil_div, (self.columns, self.rows, self.images), shape))

    def _average_count(self, shape: tuple[int, int, int]) -> float:
        return band_average(float, self._count_of(shape))

    @property
    def count(self) -> int:
        return self._count_of(self.shape)

    def cover_more_than(self, times: float, spare: int = 0) -> bool:
        """Whether the patches have more than so many `times` the real pixels, and a number to `spare`.

        Where sizes vary, that must be so both at the typical ones and on average.
        """

        def excess(count: int, pixels: int) -> float:
            return count * BOX_LINES / (times * pixels + spare)

        sizes = self.count, self.images * self.rows * self.columns
        return min(band_average(excess, *sizes), excess(*map(typical, sizes))) > 1

    def corner(self, number: Index) -> Coordinates:
        """The first column, row and image of a patch."""
        wide, tall, deep = self.shape
        across, down = ceil_div(self.columns, wide), ceil_div(self.rows, tall)
        return number % across * wide, number // across % down * tall, number // (across * down) * deep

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
            (BOX_LINES, wide * stride_w, tall * stride_h, deep),
            (1, stride_w, stride_h, 1),
        )


def suits_tma(tensor: Tensor) -> bool:
    repeats = any(size > 1 and stride == 0 for size, stride in zip(tensor.dim, tensor.stride, strict=True))
    has_short_axes = max(tensor.dim[1], tensor.size // tensor.dim[1]) < 2**31  # a box's coordinates have 32 bits
    return len(tensor.dim) <= 4 and tensor.stride[1] == 1 and is_aligned(tensor, 8) and not repeats and has_short_axes


def under_tap(shape: Geometry, corner: Coordinates, tap: Index) -> Coordinates:
    """Where a patch of the convolution's result starts in its input, for the filter's element number `tap`."""
    column, row, image = corner
    if shape.flipped:
        tap = shape.r * shape.s - 1 - tap
    return (
        column * shape.stride_w + tap % shape.s * shape.dilate_w - shape.pad_w,
        row * shape.stride_h + tap // shape.s * shape.dilate_h - shape.pad_h,
        image,
    )
