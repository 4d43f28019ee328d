"""A forward convolution or a data gradient as boxes for TMA."""

from cudnn_compile.backends.generated.codegen.source import runs
from cudnn_compile.backends.generated.conv.filtering import Filtering
from cudnn_compile.backends.generated.conv.tma_wgrad import MOST_STRIDE, Patches, suits_tma, under_tap
from cudnn_compile.backends.generated.gemm.contraction import Position
from cudnn_compile.backends.generated.gemm.hopper import STEP, Operand, TmaProduct, suits_tensor_cores
from cudnn_compile.backends.generated.gemm.matrices import Matrices, Side
from cudnn_compile.backends.generated.gemm.tma_matrices import tma_matrices, tma_operand
from cudnn_compile.plan.steps import TensorMap
from cudnn_compile.rounding import ceil_div


def tma_filtering(filtering: Filtering) -> TmaProduct | None:
    op, work = filtering.op, filtering.work
    if filtering.groups > 1 or not suits_tensor_cores(work, filtering.image, work["W"]):
        return None
    if {*work["W"].dim[2:], *op.stride} == {1} and not any((*op.pre_padding, *op.post_padding)):
        return tma_matrices(work, _matrices(filtering))
    return _by_patches(filtering) if suits_tma(filtering.image) else None


def _matrices(filtering: Filtering) -> Matrices:
    """A filter of one tap is a matrix: of all the pixels at once if they lie evenly, and else of each image's."""
    image, w, dim = filtering.image, filtering.work["W"], filtering.work.result.dim
    rank, strides = len(dim), image.strides_over(image.dim)
    axes = (-rank, *range(2 - rank, 0))
    together = len(runs([dim[axis] for axis in axes], [strides[axis] for axis in axes])) <= 1
    batch, axes = ((), axes) if together else (axes[:1], axes[1:])
    batch_dim, line_dim = (tuple(dim[axis] for axis in each) for each in (batch, axes))
    batch_strides, line_strides = (tuple(strides[axis] for axis in each) for each in (batch, axes))
    pixels = Side(image, axes, line_dim, line_strides, strides[1], batch_strides)
    made, taken = w.strides_over(w.dim)[:2][:: 1 if filtering.forward else -1]
    filters = Side(w, (1 - rank,), (dim[1],), (made,), taken, (0,) * len(batch))
    a, b = (pixels, filters) if filtering.writes_channels_last else (filters, pixels)
    return Matrices(a, b, image.dim[1], batch, batch_dim)


def _filters(filtering: Filtering, taps: int, chunks: int) -> Operand | None:
    """W, if it is packed with channels last. Each step takes one tap of 64 of the image's channels."""
    w = filtering.work["W"]
    filters, channels, *_ = w.dim
    inside, strides = [*range(2, len(w.dim)), 1], w.strides_over(w.dim)
    pitch = strides[0]
    if runs([w.dim[axis] for axis in inside], [strides[axis] for axis in inside]) != [(taps * channels, 1)]:
        return None
    if filtering.forward:
        return tma_operand(Side(w, (), (filters,), (pitch,), 1, ()), taps * channels, ())
    if channels % 8 or pitch % 8 or not pitch:
        return None
    tiling = TensorMap((channels, filters, taps, 1), (2 * pitch, 2 * channels, 2 * pitch), (STEP, STEP, 1, 1))
    return Operand(w, channels, False, lambda *_: (tiling, f"line, step % {chunks} * BK, step / {chunks}, 0"))


def _by_patches(filtering: Filtering) -> TmaProduct | None:
    """The result's pixels, patch by patch, by its channels."""
    image, rank = filtering.image, len(filtering.image.dim)
    if (shape := filtering.as_forward()) is None or max(shape.stride_h, shape.stride_w) > MOST_STRIDE:
        return None
    patches, taps, chunks = Patches(shape.images, shape.p, shape.q), shape.r * shape.s, ceil_div(image.dim[1], STEP)
    pixels = shape.images * shape.p * shape.q
    filters = _filters(filtering, taps, chunks)
    if filters is None or (taps > 1 and image.dim[1] % STEP) or patches.count * STEP != pixels or pixels >= 2**31:
        return None
    corner = f"step % {chunks} * BK, {under_tap(shape, patches.corner(f'line / {STEP}'), f'step / {chunks}')}"
    tiling = patches.tiling(image, shape.stride_w, shape.stride_h)
    wide, tall, _ = patches.shape

    def position(m: str, n: str) -> Position:
        column, row, number = patches.corner(f"{m} / {STEP}")
        plane = [((-2,), f"{row} + {m} / {wide} % {tall}"), ((-1,), f"{column} + {m} % {wide}")]
        return [((-rank,), f"{number} + {m} % {STEP} / {wide * tall}"), *plane[2 - rank :], ((1 - rank,), n)]

    return TmaProduct(
        Operand(image, pixels, True, lambda *_: (tiling, corner), in_patches=True), filters, taps * chunks, 1, position
    )
