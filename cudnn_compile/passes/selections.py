"""Which element of a tensor each position of a domain meets, followed backwards through views and broadcasts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cudnn_compile.ir import Shape, packed_strides
from cudnn_compile.ops.shapes import unravelled
from cudnn_compile.ops.views import View
from cudnn_compile.sizes import is_always_less, varies


def _dot(coordinates: Sequence[int], strides: Sequence[int]) -> int:
    return sum(coordinate * stride for coordinate, stride in zip(coordinates, strides, strict=True))


def _coordinates(number: int, dim: Shape) -> Shape:
    """As `unravelled`, but only a multiple of a size that varies carries over it: one step stays one where it is 1."""
    if not varies(*dim[1:]):
        return unravelled(number, dim)
    carried, last = (0, number) if varies(dim[-1]) and number % dim[-1] else divmod(number, dim[-1])
    return (*_coordinates(carried, dim[:-1]), last)


@dataclass(frozen=True)
class Selection:
    """The position `p` of `domain` meets the tensor's element at the coordinates `origin + sum(p[i] * steps[i])`."""

    domain: Shape
    origin: Shape
    steps: tuple[Shape, ...]  # all 0 for an axis of size 1, so that equal selections compare equal

    @classmethod
    def whole(cls, dim: Shape) -> "Selection":
        axes = range(len(dim))
        return cls(dim, (0,) * len(dim), tuple(tuple(int(i == j and dim[i] > 1) for j in axes) for i in axes))

    @property
    def end(self) -> Shape:
        """The coordinates that the domain's last position meets."""
        last = [size - 1 for size in self.domain]
        return tuple(start + _dot(last, [step[axis] for step in self.steps]) for axis, start in enumerate(self.origin))

    def locate(self, stride: Shape) -> tuple[Shape, int]:
        """The strides over the domain, and the offset, in the memory of a tensor that has these strides."""
        return tuple(_dot(step, stride) for step in self.steps), _dot(self.origin, stride)

    def part(self, axis: int, start: int, stop: int) -> "Selection":
        """That of a range along one of the domain's axes."""
        origin = tuple(first + start * step for first, step in zip(self.origin, self.steps[axis], strict=True))
        domain, steps = list(self.domain), list(self.steps)
        domain[axis] = stop - start
        if domain[axis] == 1:
            steps[axis] = (0,) * len(origin)
        return Selection(tuple(domain), origin, tuple(steps))

    def shifted(self, axis: int, by: int) -> "Selection":
        """The same, moved along one of the tensor's axes."""
        return replace(self, origin=tuple(first + by * (i == axis) for i, first in enumerate(self.origin)))

    def of_operand(self, dim: Shape) -> "Selection":
        """That of a tensor which broadcasts to this one."""

        def own(coordinates: Shape) -> Shape:
            aligned = ((0,) * len(dim) + coordinates)[len(coordinates) :]
            return tuple(coordinate if size > 1 else 0 for coordinate, size in zip(aligned, dim, strict=True))

        return Selection(self.domain, own(self.origin), tuple(map(own, self.steps)))

    def of_source(self, view: View, dim: Shape) -> "Selection | None":
        """That of the tensor, with these dims, which this one is a view of.

        None if an axis of the domain runs off the end of one of its axes into the next, as after a flattening.
        """
        located = view.locate(dim, packed_strides(dim))
        assert located, "a packed tensor has every view"
        strides, offset = self.locate(located[0])
        steps = tuple(_coordinates(stride, dim) for stride in strides)
        found = Selection(self.domain, _coordinates(located[1] + offset, dim), steps)
        return found if all(map(is_always_less, found.end, dim)) else None
