"""A forward convolution or a data gradient as boxes for TMA."""

from dataclasses import replace
from math import prod

from cudnn_compile.backends.generated.codegen.index import ZERO, Index, merged_axes
from cudnn_compile.backends.generated.codegen.tile import Position
from cudnn_compile.backends.generated.conv.filtering import Filtering
from cudnn_compile.backends.generated.conv.patches import MOST_STRIDE, Patches, suits_tma, under_tap
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.matrices import Matrices, Matrix
from cudnn_compile.backends.generated.gemm.tma import (
    BOX_LINES,
    Box,
    Coordinates,
    TmaOperand,
    TmaProduct,
    register_tma_product,
    suits_wgmma,
)
from cudnn_compile.backends.generated.gemm.tma_matrices import tma_matrices, tma_operand
from cudnn_compile.ops.convolution import ConvDgrad, ConvFprop
from cudnn_compile.plan.steps import TensorMap
from cudnn_compile.rounding import ceil_div

_CHANNELS = 64  # in a step
_MOST_OVERHANG = 4 / 3  # the pixels of the patches, or the channels of the steps, over the real ones


@register_tma_product
def _tma_product(op: ConvFprop | ConvDgrad, work: Contraction) -> TmaProduct | None:
    filtering = Filtering(work)
    if filtering.groups > 1 or not suits_wgmma(work, filtering.image, work["W"]):
        return None
    if {*work["W"].dim[2:], *op.stride} == {1} and not any((*op.pre_padding, *op.post_padding)):
        return tma_matrices(work, _matrices(filtering))
    if matrices := _of_whole_images(filtering):
        return tma_matrices(work, matrices)
    return _by_patches(filtering) if suits_tma(filtering.image) else None


def _matrices(filtering: Filtering) -> Matrices:
    """A filter of one tap is a matrix: of all the pixels at once if they lie evenly, and else of each image's."""
    image, w, dim = filtering.image, filtering.work["W"], filtering.work.result.dim
    rank, strides = len(dim), image.strides_over(image.dim)
    axes = (-rank, *range(2 - rank, 0))
    together = len(merged_axes([dim[axis] for axis in axes], [strides[axis] for axis in axes])) <= 1
    batch, axes = ((), axes) if together else (axes[:1], axes[1:])
    batch_dim, line_dim = (tuple(dim[axis] for axis in each) for each in (batch, axes))
    batch_strides, line_strides = (tuple(strides[axis] for axis in each) for each in (batch, axes))
    pixels = Matrix(image, axes, line_dim, line_strides, strides[1], batch_dim, batch_strides)
    by_filter, by_channel = w.strides_over(w.dim)[:2]
    line_stride, k_stride = (by_filter, by_channel) if filtering.forward else (by_channel, by_filter)
    filters = Matrix(w, (1 - rank,), (dim[1],), (line_stride,), k_stride, batch_dim, (0,) * len(batch))
    matrices = Matrices(pixels, filters, image.dim[1], batch)
    return matrices if filtering.writes_channels_last else matrices.swapped()


def _of_whole_images(filtering: Filtering) -> Matrices | None:
    """A filter as large as its images is a linear layer if the two lie alike, as in a video's patch embedding."""
    op, image, w, rank = filtering.op, filtering.image, filtering.work["W"], len(filtering.image.dim)
    is_plain = op.math_mode != "CONVOLUTION" and max(op.dilation) == 1 and not any((*op.pre_padding, *op.post_padding))
    if not (filtering.forward and is_plain and image.dim[1:] == w.dim[1:]):
        return None
    order, terms = [axis for axis in image.axis_order if axis], prod(w.dim[1:])
    for tensor in (image, w):
        if merged_axes([tensor.dim[axis] for axis in order], [tensor.stride[axis] for axis in order]) != [(terms, 1)]:
            return None
    images, filters = (Matrix(t, (axis,), t.dim[:1], t.stride[:1], 1) for t, axis in ((image, -rank), (w, 1 - rank)))
    return Matrices(images, filters, terms, ())


def _filters(filtering: Filtering, taps: int, chunks: int) -> TmaOperand | None:
    """W, if it is packed with channels last. Each step takes one tap of one of `chunks` of the image's channels."""
    w = filtering.work["W"]
    filters, channels, *_ = w.dim
    inside, strides = [*range(2, len(w.dim)), 1], w.strides_over(w.dim)
    pitch = strides[0]
    if merged_axes([w.dim[axis] for axis in inside], [strides[axis] for axis in inside]) != [(taps * channels, 1)]:
        return None
    if filtering.forward and (taps == 1 or channels % _CHANNELS == 0):
        return tma_operand(Matrix(w, (), (filters,), (pitch,), 1), taps * channels)
    if filtering.forward:  # each tap is a matrix of its own, so that its last chunk ends in zeros
        each = tma_operand(Matrix(w, (), (filters,), (pitch,), 1, (taps,), (channels,)), channels)
        return each and replace(
            each, locate=lambda box: each.locate(box._replace(batch=box.step // chunks, step=box.step % chunks))
        )
    if channels % 8 or pitch % 8 or not pitch:
        return None
    tiling = TensorMap((channels, filters, taps, 1), (2 * pitch, 2 * channels, 2 * pitch), (BOX_LINES, _CHANNELS, 1, 1))

    def locate(box: Box) -> tuple[TensorMap, Coordinates]:
        return tiling, (box.line, box.step % chunks * _CHANNELS, box.step // chunks, ZERO)

    return TmaOperand(w, channels, False, locate)


def _by_patches(filtering: Filtering) -> TmaProduct | None:
    """The result's pixels, patch by patch, by its channels."""
    image, rank = filtering.image, len(filtering.image.dim)
    if (shape := filtering.as_forward()) is None or max(shape.stride_h, shape.stride_w) > MOST_STRIDE:
        return None
    patches = Patches(shape.images, shape.p, shape.q, may_overhang=True)
    taps, chunks, pixels = shape.r * shape.s, ceil_div(shape.c, _CHANNELS), patches.count * BOX_LINES
    is_wasteful = patches.cover_more_than(_MOST_OVERHANG, spare=BOX_LINES)
    is_wasteful |= taps > 1 and chunks * _CHANNELS > _MOST_OVERHANG * shape.c
    filters = _filters(filtering, taps, chunks)
    if filters is None or is_wasteful or pixels >= 2**31:
        return None
    wide, tall, _ = patches.shape

    def locate(box: Box) -> tuple[TensorMap, Coordinates]:
        place = under_tap(shape, patches.corner(box.line // BOX_LINES), box.step // chunks)
        return patches.tiling(image, shape.stride_w, shape.stride_h), (box.step % chunks * _CHANNELS, *place)

    def position(batch: Index, m: Index, n: Index) -> Position:
        column, row, number = patches.corner(m // BOX_LINES)
        plane: Position = [((-2,), row + m // wide % tall), ((-1,), column + m % wide)]
        return [((-rank,), number + m % BOX_LINES // (wide * tall)), *plane[2 - rank :], ((1 - rank,), n)]

    return TmaProduct(TmaOperand(image, pixels, True, locate, in_patches=True), filters, taps * chunks, 1, position)
