"""Samples images at the points of a grid, as `grid_sample` does, with any number of spatial axes."""

import functools
import itertools
from dataclasses import dataclass
from typing import Literal

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import views
from cudnn_compile.importing.values import Refused, Value, node

Mode = Literal["nearest", "linear", "cubic"]
Padding = Literal["zeros", "border", "reflection"]
_CUBIC = -0.75  # the cubic kernel's parameter


@dataclass(frozen=True)
class _Tap:
    """Along one axis, a pixel that each point reads. `is_inside` is false where that is a zero of the padding."""

    index: Value
    weight: Value | None
    is_inside: Value


def sample(x: Value, grid: Value, mode: Mode, padding: Padding, align_corners: bool) -> Value:
    """x is [N, C, ..., H, W]. The grid's last axis has each point's coordinates, from -1 to 1, with W's first."""
    if grid.rank != x.rank or grid.dim[-1] != x.rank - 2:
        raise Refused(f"a grid of {list(grid.dim)} does not fit an image of {list(x.dim)}")
    if not x.dtype.is_float and mode != "nearest":
        raise Refused(f"it interpolates floats, not {x.dtype}")
    sizes, pixels = x.dim[2:], views.reshape(x, [*x.dim[:2], -1])
    points = ew.widened(views.reshape(grid, [grid.dim[0], -1, len(sizes)]))
    taps = [
        _taps(views.select(points, -1, -1 - axis), size, mode, padding, align_corners)
        for axis, size in enumerate(sizes)
    ]
    terms = []
    for corner in itertools.product(*taps):
        index = corner[0].index
        for tap, size in zip(corner[1:], sizes[1:], strict=True):
            index = ew.add(ew.mul(index, size), tap.index)
        term = ew.widened(node("GATHER", {"X": pixels, "INDEX": index}, {"Y": x.dtype}, axis=2, batch_dims=1)[0])
        if weights := [tap.weight for tap in corner if tap.weight is not None]:
            term = ew.mul(term, views.unsqueeze(ew.cast(functools.reduce(ew.mul, weights), term.dtype), [1]))
        if padding == "zeros":
            is_inside = functools.reduce(ew.logical_and, (tap.is_inside for tap in corner))
            term = ew.where(views.unsqueeze(is_inside, [1]), term, 0)
        terms.append(term)
    return views.reshape(ew.cast(functools.reduce(ew.add, terms), x.dtype), [*x.dim[:2], *grid.dim[1:-1]])


def _taps(coordinate: Value, size: int, mode: Mode, padding: Padding, align_corners: bool) -> list[_Tap]:
    def tap(position: Value, weight: Value | None) -> _Tap:
        inside = ew.clip(position, 0, size - 1)
        return _Tap(ew.apply("IDENTITY", [inside], DType.INT64), weight, ew.eq(inside, position))

    if align_corners:
        centre = ew.mul(ew.div(ew.add(coordinate, 1), 2), size - 1)
    else:
        centre = ew.div(ew.sub(ew.mul(ew.add(coordinate, 1), size), 1), 2)
    if mode != "cubic":  # which pads each of its taps instead
        centre = _padded(centre, size, padding, align_corners)
    if mode == "nearest":
        return [tap(ew.round_even(centre), None)]
    below = ew.pointwise("FLOOR", centre)
    fraction = ew.sub(centre, below)
    if mode == "linear":
        return [tap(below, ew.sub(1, fraction)), tap(ew.add(below, 1), fraction)]
    return [
        tap(_padded(ew.add(below, offset), size, padding, align_corners), weight)
        for offset, weight in enumerate(_cubic_weights(fraction), -1)
    ]


def _padded(position: Value, size: int, padding: Padding, align_corners: bool) -> Value:
    """The position inside the image that the padding repeats. With zeros, there is none."""
    if padding == "reflection" and size != 1:
        first, span = (0.0, size - 1) if align_corners else (-0.5, size)  # where the mirrors are
        within_period = ew.pointwise("MOD", ew.pointwise("ABS", ew.sub(position, first)), 2 * span)
        position = ew.add(ew.minimum(within_period, ew.sub(2 * span, within_period)), first)
    return position if padding == "zeros" else ew.clip(position, 0, size - 1)


def _cubic_weights(fraction: Value) -> list[Value]:
    rest = ew.sub(1, fraction)

    def inner(distance: Value) -> Value:
        return ew.add(ew.mul(ew.mul(ew.sub(ew.mul(distance, _CUBIC + 2), _CUBIC + 3), distance), distance), 1)

    outer = ew.mul(ew.mul(fraction, rest), _CUBIC)
    return [ew.mul(outer, rest), inner(fraction), inner(rest), ew.mul(outer, fraction)]
