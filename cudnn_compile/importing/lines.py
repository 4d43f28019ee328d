"""Finds the integer tensors whose elements are a linear function of their coordinates, as those of `arange` are."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cudnn_compile.importing.sizes import surely_at_least, whole
from cudnn_compile.importing.values import Value, known
from cudnn_compile.importing.views import moved_axes
from cudnn_compile.ir import Shape

VIEWS = ("RESHAPE", "TRANSPOSE", "SLICE")
_DEPTH = 12  # how many nodes back to look


@dataclass(frozen=True)
class Line:
    """`offset`, plus each coordinate times its slope. Axes count from the end, so that a Line broadcasts."""

    slopes: Mapping[int, int]
    offset: int

    def __add__(self, other: "Line") -> "Line":
        slopes = {axis: self.slopes.get(axis, 0) + other.slopes.get(axis, 0) for axis in {*self.slopes, *other.slopes}}
        return Line({axis: slope for axis, slope in slopes.items() if slope != 0}, self.offset + other.offset)

    def __mul__(self, factor: int) -> "Line":
        return Line({axis: slope * factor for axis, slope in self.slopes.items() if factor != 0}, self.offset * factor)

    def __sub__(self, other: "Line") -> "Line":
        return self + other * -1

    def is_never_negative(self, dim: Shape) -> bool:
        falling = {axis: slope for axis, slope in self.slopes.items() if not surely_at_least(slope, 0)}
        lowest = self.offset + sum(slope * (dim[axis] - 1) for axis, slope in falling.items())
        return all(surely_at_least(0, slope) for slope in falling.values()) and surely_at_least(lowest, 0)

    def through(self, view: Value) -> "Line | None":
        """The Line of a view, given that of its operand."""
        before, offset = view.operands[0].graph_dim, self.offset
        slopes = {axis + len(before): slope for axis, slope in self.slopes.items()}
        if view.kind == "SLICE":
            steps = view.attributes.get("slice_strides", [1] * len(before))
            offset += sum(slope * view.attributes["slices"][axis][0] for axis, slope in slopes.items())
            slopes = {axis: slope * steps[axis] for axis, slope in slopes.items() if view.dim[axis] != 1}
        elif view.kind == "TRANSPOSE":
            slopes = {view.attributes["permutation"].index(axis): slope for axis, slope in slopes.items()}
        elif (moves := moved_axes(before, view.dim)) is not None:
            slopes = {moves[axis]: slope for axis, slope in slopes.items() if axis in moves}
        else:
            return None
        return Line({axis - view.rank: slope for axis, slope in slopes.items()}, offset)


def line_of(value: Value, depth: int = _DEPTH) -> Line | None:
    if value.depends_on != "constants" or value.dtype.kind != "int" or value.size == 0 or depth == 0:
        return None
    if value.is_literal:
        return _of_literal(value)
    if value.kind == "GEN_INDEX":
        return Line({value.attributes["axis"] - value.rank: 1}, 0)
    if value.unexpanded or value.kind == "IDENTITY":  # the builder converts only integers that fit
        return line_of(value.operands[0], depth - 1)
    if value.kind not in (*VIEWS, "NEG", "ADD", "SUB", "MUL") or not (a := line_of(value.operands[0], depth - 1)):
        return None
    if value.kind in VIEWS:
        return a.through(value)
    if value.kind == "NEG":
        return a * -1
    if not (b := line_of(value.operands[1], depth - 1)):
        return None
    if value.kind == "MUL":
        return None if a.slopes and b.slopes else a * b.offset if a.slopes else b * a.offset
    return a + b if value.kind == "ADD" else a - b


def _of_literal(value: Value) -> Line | None:
    elements = known(value).ravel()
    if value.size == 1:
        return Line({}, whole(elements[0]))
    if value.varies or value.size not in value.dim:
        return None
    first, slope = int(elements[0]), int(elements[1]) - int(elements[0])
    if max(abs(first), abs(slope)) >= 2**31 or not np.array_equal(elements, first + slope * np.arange(value.size)):
        return None
    return Line({value.dim.index(value.size) - value.rank: slope} if slope else {}, first)
