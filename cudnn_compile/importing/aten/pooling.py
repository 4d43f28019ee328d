"""Converters of pooling and its gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, layers, reductions, views
from cudnn_compile.importing.aten.calls import Call, Ints, converts, converts_each, per_axis
from cudnn_compile.importing.aten.resizing import Taps, spread
from cudnn_compile.importing.values import Refused, Value, constant, node

MOST_BYTE_OFFSETS = 128  # the largest window whose Index is INT8


@dataclass(frozen=True)
class _Offsets:
    """Marks PyTorch's indices, which count within the image, as made from these, which count within each window."""

    value: Value


def _batched(x: Value, spatial: int) -> Value:
    """Pooling also takes an image with no batch axis."""
    return views.with_rank(x, spatial + 2)


def _pool(kind: str, spatial: int, x: Value, window: Ints, stride: Ints, padding: Ints, **more: Any) -> Value:
    window, stride, padding = (per_axis(values, spatial) for values in (window, stride or window, padding))
    return layers.pool(kind, _batched(x, spatial), window, stride=stride, before=padding, after=padding, **more)


def _gradient(pooled: Value, x: Value, dy: Value, offsets: Value | None = None) -> Value:
    """The gradient of the RESAMPLE node that made `pooled`, from x or from a padded x."""
    assert pooled.source
    image = pooled.source.inputs["X"]
    operands = {"DY": views.reshape(dy, pooled.dim), "Index": offsets and views.reshape(offsets, pooled.dim)}
    (dx,) = node("RESAMPLE_BWD", operands, {"DX": dy.dtype}, declared_dim=image.dim, **pooled.source.attributes)
    crops = [(size - padded) // 2 for size, padded in zip(_batched(x, image.rank - 2).dim, image.dim, strict=True)]
    return views.reshape(views.pad(dx, crops, crops), x.dim)


def _flat_images(x: Value, spatial: int) -> Value:
    return views.reshape(x, [*x.dim[:-spatial], math.prod(x.dim[-spatial:])])


def _search_windows(x: Value, positions: Sequence[np.ndarray]) -> Value:
    """The index of each window's first maximum. Each spatial axis has `positions` of [windows, taps], all inside x."""
    spatial = len(positions)
    flat: Any = 0
    for axis, along in enumerate(positions):
        others = [each for each in range(2 * spatial) if each % spatial != axis]
        flat = flat * x.dim[axis - spatial] + np.expand_dims(along, others)
    windows, taps = flat.shape[:spatial], math.prod(flat.shape[spatial:])
    tap = reductions.reduce(
        "ARGMAX", indexing.take(_flat_images(x, spatial), constant(flat.reshape(-1, taps)), -1), [-1]
    )
    indices = indexing.take(constant(flat.ravel()), ew.add(tap, ew.arange(0, flat.size, taps)), 0)
    return views.reshape(indices, [*x.dim[:-spatial], *windows])


@converts("cudnn_compile::image_indices")
def image_indices(call: Call, offsets: Value, image: Ints, window: Ints, stride: Ints, padding: Ints) -> Value:
    spatial, wide = len(image), ew.cast(offsets, DType.INT64)
    indices = ew.full([], 0, DType.INT64)
    for axis in range(spatial):
        tap = ew.pointwise("MOD", ew.div(wide, math.prod(window[axis + 1 :])), window[axis])
        first = ew.sub(ew.mul(views.iota(offsets.dim, axis - spatial), stride[axis]), padding[axis])
        indices = ew.add(ew.mul(indices, image[axis]), ew.add(first, tap))
    call.walk.origins[indices] = _Offsets(offsets)
    return indices


@converts("cudnn_compile::window_offsets")
def window_offsets(call: Call, indices: Value, *geometry: Ints) -> Value:
    origin = call.walk.origins.get(indices)
    if not isinstance(origin, _Offsets):
        raise Refused("the pooling that found its indices is not translated")
    return origin.value


def _max_pool(
    spatial: int, call: Call, x: Value, window: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> list[Value | None]:
    window, stride, padding, dilation = (per_axis(v, spatial) for v in (window, stride or window, padding, dilation))
    y = _pool("max", spatial, x, window, stride, padding, dilation=dilation, ceil_mode=ceil_mode)
    if not call.is_read(1):
        return [views.reshape(y, call.dim), None]
    if set(dilation) == {1}:
        assert y.source
        ports = {"Y": x.dtype, "Index": DType.INT8 if math.prod(window) <= MOST_BYTE_OFFSETS else DType.INT32}
        y, offsets = node("RESAMPLE", y.source.inputs, ports, **y.source.attributes)
        indices = image_indices(call, views.reshape(offsets, call.dim), x.dim[-spatial:], window, stride, padding)
        return [views.reshape(y, call.dim), indices]
    positions = []
    for size, count, taps, step, before, gap in zip(
        x.dim[-spatial:], y.dim[2:], window, stride, padding, dilation, strict=True
    ):
        along = np.arange(count)[:, None] * step - before + np.arange(taps) * gap
        first = along[:, :1] % gap
        positions.append(np.clip(along, first, first + (size - 1 - first) // gap * gap))  # the nearest tap inside
    return [views.reshape(y, call.dim), _search_windows(x, positions)]


def _to_maxima(spatial: int, call: Call, dy: Value, x: Value, indices: Value) -> Value:
    zeros = _flat_images(ew.full(x.dim, 0, dy.dtype), spatial)
    dx = indexing.put_along(zeros, _flat_images(indices, spatial), _flat_images(dy, spatial), -1, add=True)
    return views.reshape(dx, x.dim)


def _max_pool_backward(
    spatial: int,
    call: Call,
    dy: Value,
    x: Value,
    window: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    indices: Value,
) -> Value:
    origin = call.walk.origins.get(indices)
    if not isinstance(origin, _Offsets):
        return _to_maxima(spatial, call, dy, x, indices)
    return _gradient(_pool("max", spatial, x, window, stride, padding, ceil_mode=ceil_mode), x, dy, origin.value)


def _averaged(
    spatial: int,
    x: Value,
    window: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    counts: bool,
    divisor: int | None,
) -> tuple[Value, float]:
    """The pooled image, and its factor."""
    if divisor is not None and ceil_mode:
        raise Refused("divisor_override with ceil_mode is not supported")
    counts = counts or divisor is not None
    pooled = _pool("average", spatial, x, window, stride, padding, ceil_mode=ceil_mode, count_padding=counts)
    return pooled, 1.0 if divisor is None else math.prod(per_axis(window, spatial)) / divisor


def _average_pool(spatial: int, call: Call, x: Value, *settings: Any) -> Value:
    if not x.dtype.is_float:
        raise Refused(f"it takes floats, not {x.dtype}")
    pooled, factor = _averaged(spatial, x, *settings)
    return views.reshape(pooled if factor == 1 else ew.mul(pooled, factor), call.dim)


def _average_pool_backward(spatial: int, call: Call, dy: Value, x: Value, *settings: Any) -> Value:
    pooled, factor = _averaged(spatial, x, *settings)
    return _gradient(pooled, x, dy if factor == 1 else ew.mul(dy, factor))


def _adaptive_windows(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each window's positions, with its last one repeated to an equal length, and its own length."""
    index = np.arange(count)[:, None]
    start, stop = index * size // count, -(-(index + 1) * size // count)
    return np.minimum(start + np.arange((stop - start).max()), stop - 1), stop - start


@converts("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average(call: Call, x: Value, size: Ints) -> Value:
    return views.reshape(layers.adaptive_pool("average", _batched(x, len(size)), size), call.dim)


def _adaptive_average_backward(spatial: int, call: Call, dy: Value, x: Value) -> Value:
    axes = list(zip(x.dim[-spatial:], dy.dim[-spatial:], strict=True))
    if all(size % count == 0 for size, count in axes):
        return _average_pool_backward(spatial, call, dy, x, [s // c for s, c in axes], [], [0], False, True, None)
    taps = []
    for size, count in axes:
        positions, lengths = _adaptive_windows(size, count)
        taps.append(Taps(positions, (np.arange(positions.shape[1]) < lengths) / lengths))
    return spread(dy, taps, x.dim)


@converts("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max(call: Call, x: Value, size: Ints) -> list[Any]:
    def indices() -> Value:
        return _search_windows(x, [_adaptive_windows(*pair)[0] for pair in zip(x.dim[-len(size) :], size, strict=True)])

    return [views.reshape(layers.adaptive_pool("max", _batched(x, len(size)), size), call.dim), indices]


converts_each(_max_pool, {"max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3})
converts_each(_max_pool_backward, {"max_pool2d_with_indices_backward": 2, "max_pool3d_with_indices_backward": 3})
converts_each(_to_maxima, {"adaptive_max_pool2d_backward": 2, "adaptive_max_pool3d_backward": 3})
converts_each(_average_pool, {"avg_pool2d": 2, "avg_pool3d": 3})
converts_each(_average_pool_backward, {"avg_pool2d_backward": 2, "avg_pool3d_backward": 3})
converts_each(_adaptive_average_backward, {"_adaptive_avg_pool2d_backward": 2, "_adaptive_avg_pool3d_backward": 3})
