"""Boxes: the elements of a tensor that lie in one range along each axis."""

from collections.abc import Container, Iterator, Sequence
from math import prod

from cudnn_compile.ir import Shape, packed_strides
from cudnn_compile.ops.views import Slice

Box = tuple[range, ...]


def whole(dim: Shape) -> Box:
    return tuple(map(range, dim))


def dim_of(box: Box) -> Shape:
    return tuple(map(len, box))


def whole_along(box: Box, dim: Shape, axes: Container[int]) -> Box:
    return tuple(range(dim[axis]) if axis in axes else taken for axis, taken in enumerate(box))


def of_operand(box: Box, dim: Shape) -> Box:
    """The box of a tensor that broadcasts to this one's."""
    aligned = (*whole(dim), *box)[len(box) :]
    return tuple(taken if size > 1 else range(1) for taken, size in zip(aligned, dim, strict=True))


def around(first: Box, second: Box) -> Box:
    """A box that holds both."""
    pairs = zip(first, second, strict=True)
    return tuple(a if a == b else range(min(a[0], b[0]), max(a[-1], b[-1]) + 1) for a, b in pairs)


def within(inner: Box, outer: Box) -> Slice:
    """The slice that takes `inner` from a tensor which holds `outer`."""
    pairs = list(zip(inner, outer, strict=True))
    ends = tuple((held.index(taken[0]), held.index(taken[-1]) + 1) for taken, held in pairs)
    return Slice(ends, tuple(taken.step // held.step if len(taken) > 1 else 1 for taken, held in pairs))


def before_slice(box: Box, view: Slice) -> Box:
    pairs = zip(box, view.ranges, strict=True)
    return tuple(sliced[taken[0] : taken[-1] + 1 : taken.step] for taken, sliced in pairs)


def _runs_of_axes(source: Shape, result: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes, of a reshape's source and of its result, that hold the same elements."""
    i = j = 0
    while i < len(source) or j < len(result):
        end_i, end_j = min(i + 1, len(source)), min(j + 1, len(result))
        while (left := prod(source[i:end_i])) != (right := prod(result[j:end_j])):
            end_i, end_j = (end_i + 1, end_j) if left < right else (end_i, end_j + 1)
        yield slice(i, end_i), slice(j, end_j)
        i, j = end_i, end_j


def _flattened(box: Box, dim: Shape) -> range | None:
    """The row-major numbers of the box's elements, if they are evenly spaced."""
    axes = list(zip(box, packed_strides(dim), strict=True))
    start, step, count = sum(taken[0] * stride for taken, stride in axes), 1, 1
    for taken, stride in reversed(axes):
        if len(taken) > 1 and count > 1 and taken.step * stride != step * count:
            return None
        step = taken.step * stride if count == 1 and len(taken) > 1 else step
        count *= len(taken)
    return range(start, start + step * count, step)


def _unflattened(numbers: range, dim: Sequence[int]) -> Box | None:
    """The box whose elements have these row-major numbers, if there is one."""
    strides = packed_strides(dim)

    def coordinates(number: int) -> Iterator[int]:
        return (number // stride % size for size, stride in zip(dim, strides, strict=True))

    second = numbers[min(1, len(numbers) - 1)]
    corners = zip(coordinates(numbers[0]), coordinates(second), coordinates(numbers[-1]), strict=True)
    box = tuple(range(first, last + 1, max(1, following - first)) for first, following, last in corners)
    return box if all(box) and _flattened(box, tuple(dim)) == numbers else None


def before_reshape(box: Box, source: Shape, result: Shape) -> tuple[Box, Box]:
    """A box of the result that holds `box`, and the box of the source that has the same elements."""
    larger: list[range] = []
    found: list[range] = []
    for before, after in _runs_of_axes(source, result):
        numbers = _flattened(box[after], result[after])
        own = _unflattened(numbers, source[before]) if numbers else None
        larger += whole(result[after]) if own is None else box[after]
        found += whole(source[before]) if own is None else own
    return tuple(larger), tuple(found)
