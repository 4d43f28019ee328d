"""Converters of interpolation and its gradients. Where RESAMPLE has no such form, each axis is a weighted sum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import grids, indexing, layers, reductions, views
from cudnn_compile.importing.aten.calls import CONVERTERS, Call, Ints, converts, converts_each
from cudnn_compile.importing.values import Refused, Value, constant

Scales = Sequence[float | None]
_CUBIC, _ANTIALIASED_CUBIC = -0.75, -0.5  # PyTorch's parameters of the cubic kernel
_GRID_MODES: Sequence[grids.Mode] = ("linear", "nearest", "cubic")  # in the order of PyTorch's codes
_GRID_PADDINGS: Sequence[grids.Padding] = ("zeros", "border", "reflection")


@dataclass(frozen=True)
class Taps:
    """Along one axis, the positions that each result reads and their weights, both as [results, taps]."""

    positions: np.ndarray
    weights: np.ndarray


def _weights(taps: Taps, x: Value, axis: int) -> Value:
    """For a tensor in which the results and their taps stand in place of x's `axis`."""
    return constant(taps.weights.reshape(*taps.weights.shape, *[1] * (x.rank - axis - 1)), x.dtype)


def combine(x: Value, all_taps: Sequence[Taps]) -> Value:
    """The weighted sums along the last axes. A lone tap has a weight of 1."""
    for axis, taps in enumerate(all_taps, x.rank - len(all_taps)):
        if np.array_equal(taps.positions, np.arange(x.dim[axis])[:, None]):
            continue
        if taps.positions.shape[1] == 1:
            x = indexing.take(x, constant(taps.positions[:, 0]), axis)
        else:
            picked = ew.widened(indexing.take(x, constant(taps.positions), axis))
            weights = _weights(taps, views.select(picked, axis + 1, 0), axis)
            x = reductions.reduce("ADD", ew.mul(picked, weights), [axis + 1])
    return x


def spread(dy: Value, all_taps: Sequence[Taps], dim: Ints) -> Value:
    """The gradient of those sums. Each element sums over the taps that read it, so there are no atomics."""
    transposed = []
    for taps, size in zip(all_taps, dim[-len(all_taps) :], strict=True):
        readers, tap = np.nonzero(taps.weights)
        order = np.argsort(taps.positions[readers, tap], kind="stable")
        readers, tap = readers[order], tap[order]
        read = taps.positions[readers, tap]
        slot = np.arange(len(read)) - np.searchsorted(read, read)
        slots = max(slot.max() + 1, 2)
        positions, weights = np.zeros((size, slots), np.int64), np.zeros((size, slots))
        positions[read] = readers[:, None]  # A spare slot repeats a tap with a weight of 0.
        positions[read, slot], weights[read, slot] = readers, taps.weights[readers, tap]
        transposed.append(Taps(positions, weights))
    return combine(dy, transposed)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _taps(mode: str, size: int, count: int, scale: float | None, align_corners: bool, dtype: DType) -> Taps:
    """Positions are computed in the precision that PyTorch's kernels use, since they are then rounded down."""
    real: Any = np.float64 if dtype is DType.DOUBLE and not mode.startswith("nearest") else np.float32
    if align_corners:
        step = real(size - 1) / real(count - 1) if count > 1 else real(0)
    else:
        step = real(1 / scale) if scale else real(size) / real(count)
    index = np.arange(count, dtype=real)[:, None]
    if mode.startswith("nearest"):
        positions = (index + real(0.5 if mode == "nearest exact" else 0)) * step
        return Taps(np.minimum(positions.astype(np.int64), size - 1), np.ones((count, 1)))
    if mode.startswith("antialiased"):
        stretch, centre = max(step, 1), (index + real(0.5)) * step
        support = (2 if mode.endswith("cubic") else 1) * stretch
        start = np.maximum((centre - support + real(0.5)).astype(np.int64), 0)
        stop = np.minimum((centre + support + real(0.5)).astype(np.int64), size)
        positions = start + np.arange((stop - start).max())
        distance = abs(positions - centre + 0.5) / stretch
        weights = _cubic(distance, _ANTIALIASED_CUBIC) if mode.endswith("cubic") else np.maximum(1 - distance, 0)
        weights = weights * (positions < stop)
        return Taps(np.minimum(positions, stop - 1), weights / weights.sum(1, keepdims=True))
    centre = index * step if align_corners else (index + real(0.5)) * step - real(0.5)
    if mode == "linear":
        centre = np.maximum(centre, 0)
    positions = np.floor(centre).astype(np.int64) + (np.arange(2) if mode == "linear" else np.arange(-1, 3))
    distance = abs(positions - centre)
    return Taps(np.clip(positions, 0, size - 1), 1 - distance if mode == "linear" else _cubic(distance, _CUBIC))


def _all_taps(mode: str, before: Ints, after: Ints, scales: Scales, align_corners: bool, dtype: DType) -> list[Taps]:
    axes = list(zip(before[2:], after[2:], scales, strict=True))
    for size, count, scale in axes:
        if scale and size * scale != count and count in (size, 2 * size if mode == "nearest" else size):
            raise Refused("PyTorch's CPU and GPU kernels disagree at this scale_factor: give a size")
    return [_taps(mode, size, count, scale, align_corners, dtype) for size, count, scale in axes]


def _settings(mode: str, spatial: int, arguments: Sequence[Any]) -> tuple[Scales, bool]:
    """The scales, which come as one list or one by one, and `align_corners`, which comes before them."""
    align_corners, scales = (False, arguments) if mode.startswith("nearest") else (arguments[0], arguments[1:])
    if len(scales) == 1 and not isinstance(scales[0], int | float):
        scales = scales[0] or [None] * spatial
    return scales, align_corners


def _resize(mode: str, call: Call, x: Value, size: Ints | None, *arguments: Any) -> Value:
    if not (x.dtype.is_float or mode.startswith("nearest")):
        raise Refused(f"it takes floats, not {x.dtype}")
    scales, align_corners = _settings(mode, x.rank - 2, arguments)
    all_taps = _all_taps(mode, x.dim, call.dim, scales, align_corners, x.dtype)
    axes = list(zip(x.dim[2:], call.dim[2:], scales, all_taps, strict=True))
    if mode == "nearest":  # RESAMPLE's positions are exact, and PyTorch's are not always
        is_resample = all(np.array_equal(t.positions[:, 0], np.arange(new) * old // new) for old, new, _, t in axes)
    else:
        is_resample = mode == "linear" and all(align_corners or not s or old * s == new for old, new, s, _ in axes)
    return layers.resize(x, call.dim[2:], mode, align_corners) if is_resample else combine(x, all_taps)


def _resize_backward(mode: str, call: Call, dy: Value, size: Ints, dim: Ints, *arguments: Any) -> Value:
    scales, align_corners = _settings(mode, dy.rank - 2, arguments)
    return spread(dy, _all_taps(mode, dim, dy.dim, scales, align_corners, dy.dtype), dim)


converts_each(
    _resize,
    {
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d": "nearest",
        "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec": "nearest",
        "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": "nearest exact",
        "_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec": "nearest exact",
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": "linear",
        "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec": "linear",
        "upsample_bicubic2d upsample_bicubic2d.vec": "cubic",
        "_upsample_bilinear2d_aa _upsample_bilinear2d_aa.vec": "antialiased linear",
        "_upsample_bicubic2d_aa _upsample_bicubic2d_aa.vec": "antialiased cubic",
    },
)
converts_each(
    _resize_backward,
    {
        "upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward": "nearest",
        "_upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward": "nearest exact",
        "_upsample_nearest_exact3d_backward": "nearest exact",
        "upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward": "linear",
        "upsample_bicubic2d_backward": "cubic",
        "_upsample_bilinear2d_aa_backward": "antialiased linear",
        "_upsample_bicubic2d_aa_backward": "antialiased cubic",
    },
)


@converts("grid_sampler_2d", "grid_sampler_3d")
def sample_grid(call: Call, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    return grids.sample(x, grid, _GRID_MODES[mode], _GRID_PADDINGS[padding], align_corners)


@converts("cudnn_grid_sampler")
def sample_grid_as_cudnn(call: Call, x: Value, grid: Value) -> Value:
    return grids.sample(x, grid, "linear", "zeros", align_corners=True)


def _as_pytorchs(
    name: str, call: Call, x: Value, sizes: Sequence[Ints], align_corners: bool, scales: Scales | None
) -> Any:
    settings = [scales] if "nearest" in name else [align_corners, scales]
    return CONVERTERS[f"aten::{name}"](call, x, *sizes, *settings)


@converts("cudnn_compile::resize")
def own_resize(call: Call, x: Value, name: str, size: Ints, *settings: Any) -> Any:
    return _as_pytorchs(name, call, x, [size], *settings)


@converts("cudnn_compile::resize_backward")
def own_backward(call: Call, dy: Value, name: str, dim: Ints, *settings: Any) -> Any:
    return _as_pytorchs(f"{name}_backward", call, dy, [dy.dim[2:], dim], *settings)
