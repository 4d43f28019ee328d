"""Boxes: the elements of a tensor that lie in one range along each axis."""

from collections.abc import Container, Iterator, Sequence
from math import prod

from cudnn_compile.ir import Shape, packed_strides
from cudnn_compile.ops.shapes import unravelled
from cudnn_compile.ops.views import Slice, Taken
from cudnn_compile.sizes import is_always_less, least, varies

Box = tuple[Taken, ...]


def all_of(size: int) -> Taken:
    return Taken(0, size, 1)


def whole(dim: Shape) -> Box:
    return tuple(map(all_of, dim))


def dim_of(box: Box) -> Shape:
    return tuple(taken.length for taken in box)


def whole_along(box: Box, dim: Shape, axes: Container[int]) -> Box:
    return tuple(all_of(dim[axis]) if axis in axes else taken for axis, taken in enumerate(box))


def of_operand(box: Box, dim: Shape) -> Box:
    """The box of a tensor that broadcasts to this one's."""
    aligned = (*whole(dim), *box)[len(box) :]
    return tuple(taken if size > 1 else all_of(1) for taken, size in zip(aligned, dim, strict=True))


def around(first: Box, second: Box, dim: Shape) -> Box:
    """A box that holds both, in a tensor of these dims."""

    def joined(a: Taken, b: Taken, size: int) -> Taken:
        if varies(a.first - b.first, a.last - b.last):  # which of them reaches further may vary too
            return all_of(size)
        return a if a == b else Taken.of(min(a.first, b.first), max(a.last, b.last) + 1)

    return tuple(map(joined, first, second, dim))


def within(inner: Box, outer: Box) -> Slice:
    """The slice that takes `inner` from a tensor which holds `outer`."""
    ends, steps = [], []
    for taken, held in zip(inner, outer, strict=True):
        ends.append(((taken.first - held.first) // held.step, (taken.last - held.first) // held.step + 1))
        steps.append(taken.step // held.step if taken.length > 1 else 1)
    return Slice(tuple(ends), tuple(steps))


def before_slice(box: Box, view: Slice) -> Box:
    def before(taken: Taken, sliced: Taken) -> Taken:
        step = taken.step * sliced.step if taken.length > 1 else 1
        return Taken(sliced.first + taken.first * sliced.step, taken.length, step)

    return tuple(map(before, box, view.ranges))


def _runs_of_axes(source: Shape, result: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes, of a reshape's source and of its result, that hold the same elements."""
    i = j = 0
    while i < len(source) or j < len(result):
        end_i, end_j = min(i + 1, len(source)), min(j + 1, len(result))
        while (left := prod(source[i:end_i])) != (right := prod(result[j:end_j])):
            source_grows = end_j == len(result) or (end_i < len(source) and left < right)
            end_i, end_j = (end_i + 1, end_j) if source_grows else (end_i, end_j + 1)
        yield slice(i, end_i), slice(j, end_j)
        i, j = end_i, end_j


def _flattened(box: Box, dim: Shape) -> Taken | None:
    """The row-major numbers of the box's elements, if they are evenly spaced."""
    axes = list(zip(box, packed_strides(dim), strict=True))
    start, step, count = sum(taken.first * stride for taken, stride in axes), 1, 1
    for taken, stride in reversed(axes):
        if taken.length > 1 and count > 1 and taken.step * stride != step * count:
            return None
        step = taken.step * stride if count == 1 and taken.length > 1 else step
        count *= taken.length
    return Taken(start, count, step)


def _unflattened(numbers: Taken, dim: Sequence[int]) -> Box | None:
    """The box whose elements have these row-major numbers, if there is one."""
    if numbers == all_of(prod(dim)):
        return whole(tuple(dim))
    second = numbers.first + (numbers.step if numbers.length > 1 else 0)
    corners = [unravelled(number, tuple(dim)) for number in (numbers.first, second, numbers.last)]
    box = []
    for first, following, last, size in zip(*corners, dim, strict=True):
        is_inside = least(first) >= 0 and least(last - first) >= 0 and is_always_less(last, size)
        if not is_inside or least(step := max(1, following - first)) < 1:
            return None
        box.append(Taken.of(first, last + 1, step))
    return tuple(box) if _flattened(tuple(box), tuple(dim)) == numbers else None


def before_reshape(box: Box, source: Shape, result: Shape) -> tuple[Box, Box]:
    """A box of the result that holds `box`, and the box of the source that has the same elements."""
    larger: list[Taken] = []
    found: list[Taken] = []
    for before, after in _runs_of_axes(source, result):
        numbers = _flattened(box[after], result[after])
        own = _unflattened(numbers, source[before]) if numbers else None
        larger += whole(result[after]) if own is None else box[after]
        found += whole(source[before]) if own is None else own
    return tuple(larger), tuple(found)
