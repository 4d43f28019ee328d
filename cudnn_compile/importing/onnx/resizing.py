"""Resize: a RESAMPLE node where that means the same, and else weighted sums of gathered pixels, axis by axis."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, layers, reductions, views
from cudnn_compile.importing.onnx.calls import Call, converts
from cudnn_compile.importing.sizes import fixed, present
from cudnn_compile.importing.values import Refused, Value, constant
from cudnn_compile.reference.conversion import Array

LENGTH = 2**24  # the most pixels along an axis

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class Axis:
    index: int
    size: int
    resized: int
    scale: float  # `resized` is `size` times this, rounded
    region: tuple[float, float]


@converts("Upsample")
def upsample(call: Call, x: Value, scales: Value | None = None) -> Value:
    factors = call.numbers("scales", scales)
    if min(factors) < 1:
        raise Refused("before opset 11, ONNX does not define where a smaller image is sampled")
    implied = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    call = replace(call, attributes={**call.attributes, **implied}, version=11)
    return resize(call, x, None, constant(np.array(factors, np.float32)))


@converts("Resize")
def resize(
    call: Call, x: Value, region: Value | None = None, scales: Value | None = None, sizes: Value | None = None
) -> Value:
    if call.version < 11:
        return upsample(call, x, region)  # its second input is the scales
    mode = call.choice("mode", {mode: mode for mode in ("nearest", "linear", "cubic")})
    if mode != "nearest" and not x.dtype.is_float:
        raise Refused("integers cannot be interpolated")
    is_cropped = call["coordinate_transformation_mode"] == "tf_crop_and_resize"
    axes = _axes(call, x, call.numbers("roi", region) if is_cropped else None, scales, sizes)
    axes = [axis for axis in axes if axis.scale != 1 or axis.resized != axis.size or axis.region != (0, 1)]
    if (whole := _as_resample(call, x, axes)) is not None:
        return whole
    y = x if mode == "nearest" else ew.widened(x)
    for axis in axes:
        if mode == "nearest":
            y = indexing.take(y, constant(_nearest(call, axis)), axis.index)
        else:
            y = _interpolated(call, y, axis)
    for axis in axes if is_cropped else []:
        positions = _positions(call, axis)
        outside = ((positions < 0) | (positions > axis.size - 1)).reshape(-1, *[1] * (x.rank - axis.index - 1))
        y = ew.where(constant(outside), ew.cast(constant(call["extrapolation_value"]), y.dtype), y)
    return ew.cast(y, x.dtype)


def _axes(call: Call, x: Value, region: list[float] | None, scales: Value | None, sizes: Value | None) -> list[Axis]:
    indices = [views.axis_of(axis, x.rank) for axis in call["axes"] or range(x.rank)]
    old = [x.dim[index] for index in indices]
    if new := call.numbers("sizes", sizes):
        factors = [resized / size for resized, size in zip(present(new), present(old), strict=True)]
        policies = {None: None, "stretch": None, "not_larger": min, "not_smaller": max}
        if policy := call.choice("keep_aspect_ratio_policy", policies):
            factors = [policy(resized / size for resized, size in zip(new, old, strict=True))] * len(old)
            new = [math.floor(factors[0] * size + 0.5) for size in fixed(old)]
    else:
        factors = call.numbers("scales", scales) or []
        new = [_scaled(size, factor) for factor, size in zip(factors, old, strict=True)]
    if not all(1 <= size <= LENGTH for size in present((*old, *new))):
        raise Refused(f"an axis must have 1 to {LENGTH:,} pixels")
    ends = region or [0] * len(old) + [1] * len(old)
    regions = zip(ends[: len(old)], ends[len(old) :], strict=True)
    return [Axis(*fields) for fields in zip(indices, old, new, factors, regions, strict=True)]


def _scaled(size: int, factor: float) -> int:
    """A whole factor keeps the expression of a named dimension."""
    return size * int(factor) if factor == int(factor) else math.floor(np.float32(factor) * np.float32(fixed(size)))


def _positions(call: Call, axis: Axis) -> Array:
    """Where in the input each pixel of the result lies."""
    axis = replace(axis, size=fixed(axis.size), resized=fixed(axis.resized))
    pixels, length = np.arange(axis.resized, dtype=np.float64), axis.size * axis.scale
    centres = (pixels + 0.5) / axis.scale - 0.5
    corners = pixels * (axis.size - 1) / (axis.resized - 1) if axis.resized > 1 else pixels
    start, end = axis.region
    cropped = start * (axis.size - 1) + corners * (end - start)
    transformations = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + axis.size / 2 * (1 - axis.resized / length),
        "pytorch_half_pixel": centres if axis.resized > 1 else pixels,
        "tf_half_pixel_for_nn": centres + 0.5,
        "align_corners": corners,
        "asymmetric": pixels / axis.scale,
        "tf_crop_and_resize": cropped if axis.resized > 1 else pixels + (start + end) / 2 * (axis.size - 1),
    }
    # A position that is exactly a pixel, or halfway between two, must not move by the rounding of a ratio.
    return np.round(call.choice("coordinate_transformation_mode", transformations), 9)


def _nearest(call: Call, axis: Axis) -> Array:
    return np.clip(call.choice("nearest_mode", _NEAREST)(_positions(call, axis)), 0, axis.size - 1).astype(np.int32)


def _as_resample(call: Call, x: Value, axes: list[Axis]) -> Value | None:
    """The result as one node, if it samples where `F.interpolate` does."""
    if not axes or not x.dtype.is_float or x.rank > 5 or any(a.index < 2 or a.region != (0, 1) for a in axes):
        return None
    resized = {axis.index: axis.resized for axis in axes}
    size = [resized.get(index, x.dim[index]) for index in range(2, x.rank)]
    is_exact = all(present(a.resized) / present(a.size) == a.scale for a in axes)
    if call["mode"] == "nearest":
        is_pytorchs = (call["coordinate_transformation_mode"], call["nearest_mode"]) == ("asymmetric", "floor")
        is_same = (is_exact and is_pytorchs) or all(
            np.array_equal(_nearest(call, a), np.arange(a.resized) * a.size // a.resized) for a in axes
        )
        return layers.resize(x, size, "nearest") if is_same else None
    if call["mode"] == "linear" and not call["antialias"] and is_exact and all(a.resized > 1 for a in axes):
        corners = {"half_pixel": False, "pytorch_half_pixel": False, "align_corners": True}
        if (align_corners := corners.get(call["coordinate_transformation_mode"])) is not None:
            return layers.resize(x, size, "linear", align_corners)
    return None


def _interpolated(call: Call, x: Value, axis: Axis) -> Value:
    is_cubic = call["mode"] == "cubic"
    narrowing = min(axis.scale, 1) if call["antialias"] else 1
    reach = math.ceil((2 if is_cubic else 1) / narrowing)
    positions = _positions(call, axis)[:, None]
    taps = np.floor(positions) + np.arange(1 - reach, reach + 1)
    distances = np.abs(taps - positions) * narrowing
    weights = _cubic(distances, call["cubic_coeff_a"]) if is_cubic else np.maximum(1 - distances, 0)
    if call["exclude_outside"]:
        weights = weights * ((taps >= 0) & (taps < axis.size))
    totals = weights.sum(1, keepdims=True)
    weights = (weights / np.where(totals == 0, 1, totals)).reshape(*taps.shape, *[1] * (x.rank - axis.index - 1))
    pixels = indexing.take(x, constant(np.clip(taps, 0, axis.size - 1).astype(np.int32)), axis.index)
    return reductions.reduce("ADD", ew.mul(pixels, ew.cast(constant(weights), x.dtype)), [axis.index + 1])


def _cubic(distances: Array, a: float) -> Array:
    """Keys' kernel."""
    polynomial = functools.partial(np.polyval, x=distances)
    near, far = polynomial([a + 2, -(a + 3), 0, 1]), polynomial([a, -5 * a, 8 * a, -4 * a])
    return np.where(distances <= 1, near, np.where(distances < 2, far, 0))
