"""Broadcasting and layouts."""

from collections.abc import Sequence
from itertools import dropwhile, zip_longest

from cudnn_compile.ir import Shape, Tensor, packed_strides


def trimmed(dim: Shape) -> Shape:
    """The dims without the leading 1s, which broadcasting ignores."""
    return tuple(dropwhile(lambda size: size == 1, dim))


def broadcast(*dims: Sequence[int]) -> Shape | None:
    """The shape that NumPy broadcasts `dims` to, if there is one."""
    result = []
    for sizes in zip_longest(*map(reversed, dims), fillvalue=1):
        if len(set(sizes) - {1}) > 1:
            return None
        result.append(max(sizes))
    return tuple(reversed(result))


def collapsed(dim: Shape, axes: Sequence[int]) -> Shape:
    """`dim` with 1 on these axes."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(dim))


def collapsed_axes(dim: Shape, smaller: Shape) -> Shape:
    """The axes on which `smaller`, of the same rank, is 1 and `dim` is not."""
    return tuple(axis for axis, (whole, size) in enumerate(zip(dim, smaller, strict=True)) if size == 1 and whole > 1)


def unravelled(number: int, dim: Shape) -> Shape:
    """The coordinates of the element with this row-major number, which lies inside the dims."""
    coordinates = []
    for size in reversed(dim[1:]):
        number, coordinate = divmod(number, size)
        coordinates.append(coordinate)
    return (number, *reversed(coordinates))[: len(dim)]


def channels_last(dim: Shape) -> Shape:
    return packed_strides(dim, (0, *range(2, len(dim)), 1) if len(dim) > 2 else None)


def column_major(dim: Shape) -> Shape:
    rank = len(dim)
    return packed_strides(dim, (*range(rank - 2), rank - 1, rank - 2) if rank > 1 else None)


def packed_like(model: Tensor, dim: Shape | None = None) -> Shape:
    """Strides without gaps in `model`'s axis order. Size-1 axes keep their places, so a packed model is copied."""
    ranks = [(step == 0, step, size != 1) for size, step in zip(model.dim, model.stride, strict=True)]
    return packed_strides(dim or model.dim, sorted(range(len(ranks)), key=ranks.__getitem__, reverse=True))


def crowded_axis(dim: Shape, stride: Shape) -> tuple[int, int] | None:
    """The first axis whose stride does not clear the axes inside it, and the number of elements that those span."""
    span = 1
    for step, size, axis in sorted(zip(stride, dim, range(len(dim)), strict=True)):
        if size > 1 and step < span:
            return axis, span
        span += (size - 1) * step
    return None
