"""A weight gradient as matrix products, read element by element or by TMA."""

from math import prod

from cudnn_compile.backends.generated.codegen.index import ALWAYS, Index, coordinate_of, offset_of
from cudnn_compile.backends.generated.codegen.source import Access
from cudnn_compile.backends.generated.codegen.tile import Position
from cudnn_compile.backends.generated.conv.geometry import geometry_of
from cudnn_compile.backends.generated.conv.patches import MOST_STRIDE, Patches, suits_tma, under_tap
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.product import Operand, Product, register_product
from cudnn_compile.backends.generated.gemm.tma import (
    BOX_LINES,
    Box,
    Coordinates,
    TmaOperand,
    TmaProduct,
    register_tma_product,
    suits_wgmma,
)
from cudnn_compile.ops.convolution import ConvWgrad
from cudnn_compile.plan.steps import TensorMap


@register_product
def _product(op: ConvWgrad, work: Contraction) -> Product:
    """For each group, DY's filters times X's patches, summed over images and pixels."""
    x, dy, dw = work["X"], work["DY"], work.result
    rank, channels = len(x.dim), dw.dim[1]
    groups = x.dim[1] // channels
    filters = dw.dim[0] // groups
    x_strides, dy_strides = x.strides_over(x.dim), dy.strides_over(dy.dim)
    spatial = list(range(2, rank))
    pixels = [0, *spatial]
    taps = [*spatial, 1] if x_strides[1] == 1 else [1, *spatial]

    def dy_at(group: Index, filter_: Index, k: Index) -> Access:
        pixel = offset_of(k, [dy.dim[axis] for axis in pixels], [dy_strides[axis] for axis in pixels])
        return Access(dy, pixel + (group * filters + filter_) * dy_strides[1])

    def x_at(group: Index, line: Index, k: Index) -> Access:
        coordinates = [coordinate_of(k, dy.dim, pixels, 0), group * channels + coordinate_of(line, dw.dim, taps, 1)]
        inside = ALWAYS
        for axis, stride, dilation, padding in zip(spatial, op.stride, op.dilation, op.pre_padding, strict=True):
            tap = coordinate_of(line, dw.dim, taps, axis)
            if op.math_mode == "CONVOLUTION":
                tap = dw.dim[axis] - 1 - tap
            coordinates.append(coordinate_of(k, dy.dim, pixels, axis) * stride + tap * dilation - padding)
            inside &= coordinates[-1].within(x.dim[axis])
        return Access.at(x, coordinates, inside)

    def position(group: Index, m: Index, n: Index) -> Position:
        return [((-rank,), group * filters + m), (tuple(axis - rank for axis in taps), n)]

    a = Operand(filters, dy_at, along_k=dy_strides[1] != 1 or filters < 4)
    b = Operand(prod(dw.dim[1:]), x_at, along_k=x_strides[1] != 1)
    return Product(groups, a, b, prod(dy.dim[axis] for axis in pixels), position)


@register_tma_product
def _tma_product(op: ConvWgrad, work: Contraction) -> TmaProduct | None:
    """DY's filters by X's taps and channels; each step sums one patch of pixels."""
    x, dy, dw = work["X"], work["DY"], work.result
    if not (suits_wgmma(work, x, dy) and suits_tma(x) and suits_tma(dy) and dw.dim[1] == x.dim[1]):
        return None
    shape = geometry_of(op, x, dy, dw)
    patches = Patches(shape.images, shape.p, shape.q)
    taps = shape.r * shape.s
    is_wasteful = patches.cover_more_than(2)
    if (taps > 1 and shape.c % BOX_LINES) or is_wasteful or max(shape.stride_h, shape.stride_w) > MOST_STRIDE:
        return None

    def in_dy(box: Box) -> tuple[TensorMap, Coordinates]:
        return patches.tiling(dy), (box.line, *patches.corner(box.step))

    def in_x(box: Box) -> tuple[TensorMap, Coordinates]:
        place = under_tap(shape, patches.corner(box.step), box.line // shape.c)
        return patches.tiling(x, shape.stride_w, shape.stride_h), (box.line % shape.c, *place)

    rank = len(dw.dim)
    filters = TmaOperand(dy, shape.k, False, in_dy), (-rank,)
    inputs = TmaOperand(x, taps * shape.c, False, in_x), (*range(2 - rank, 0), 1 - rank)
    (a, rows), (b, columns) = (filters, inputs) if shape.k > BOX_LINES else (inputs, filters)
    return TmaProduct(a, b, patches.count, 1, lambda batch, m, n: [(rows, m), (columns, n)])
