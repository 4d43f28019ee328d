"""Converters of reductions, softmax and running sums."""

import math
from collections.abc import Sequence
from typing import Any

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import reductions, views
from cudnn_compile.importing.aten import routes
from cudnn_compile.importing.aten.calls import Call, converts, converts_each
from cudnn_compile.importing.values import Value

Axes = int | Sequence[int] | None


def _axes(x: Value, axes: Axes) -> list[int]:
    """In PyTorch, an empty list means every axis, and a tensor of rank 0 takes the axes 0 and -1."""
    listed = [axes] if isinstance(axes, int) else list(axes or [])
    return listed if listed and x.rank else list(range(x.rank))


def _reduce(mode: str, x: Value, axes: Axes, call: Call) -> Value:
    x = views.with_rank(x, 1)
    return views.reshape(reductions.reduce(mode, x, _axes(x, axes), keepdims=True), call.dim)


def _in_result_type(mode: str, call: Call, x: Value, axes: Axes = None, *keepdim_and_dtype: Any) -> Value:
    x = call.value(x)
    if mode == "MUL" and x.dtype.kind in ("int", "uint") and x.size > 1:  # A SCAN wraps around, as PyTorch does.
        for axis in _axes(x, axes):
            x = views.slice_axis(reductions.scan(mode, x, axis), axis, -1)
    return _reduce(mode, x, axes, call)


def _whole(mode: str, call: Call, x: Value, dtype: Any = None) -> Value:
    return _in_result_type(mode, call, x)


def _position(mode: str, call: Call, x: Value, axis: int | None, keepdim: bool) -> Value:
    return _reduce(mode, ew.cast(x, DType.UINT8) if x.dtype is DType.BOOLEAN else x, axis, call)


def _extreme(mode: str, call: Call, x: Value, axis: int, keepdim: bool) -> list[Value]:
    return [_reduce(mode, x, axis, call), _position(f"ARG{mode}", call, x, axis, keepdim)]


def _truth(mode: str, call: Call, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    """Here alone, an empty list means no axis."""
    x = ew.cast(x, DType.BOOLEAN)
    return x if isinstance(axes, Sequence) and not axes else _reduce(mode, x, axes, call)


converts_each(
    _in_result_type, {"sum.dim_IntList": "ADD", "mean.dim": "AVG", "prod.dim_int": "MUL", "amax": "MAX", "amin": "MIN"}
)
converts_each(_whole, {"sum": "ADD", "mean": "AVG", "prod": "MUL", "max": "MAX", "min": "MIN"})
converts_each(_position, {"argmax": "ARGMAX", "argmin": "ARGMIN"})
converts_each(_extreme, {"max.dim": "MAX", "min.dim": "MIN"})
converts_each(_truth, {"any any.dim any.dims _is_any_true": "MAX", "all all.dim all.dims _is_all_true": "MIN"})


@converts("logsumexp")
def logsumexp(call: Call, x: Value, axes: Axes, keepdim: bool) -> Value:
    return reductions.logsumexp(call.value(x), _axes(x, axes), keepdim)


@converts("var.correction")
def variance(call: Call, x: Value, axes: Axes, correction: float | None, keepdim: bool) -> Value:
    return reductions.variance(ew.widened(x), _axes(x, axes), 1 if correction is None else correction, keepdim)


@converts("var_mean.correction")
def variance_and_mean(call: Call, x: Value, axes: Axes, correction: float | None, keepdim: bool) -> list[Value]:
    return [variance(call, x, axes, correction, keepdim), _reduce("AVG", x, axes, call)]


@converts("linalg_vector_norm")
def vector_norm(call: Call, x: Value, order: float, axes: Axes, keepdim: bool, dtype: Any) -> Value:
    x = call.value(x)
    modes = {1: "NORM1", 2: "NORM2", math.inf: "AMAX"}
    if order in modes:
        return _reduce(modes[order], x, axes, call)
    magnitudes = ew.pointwise("ABS", ew.widened(x))
    if order == -math.inf:
        return _reduce("MIN", magnitudes, axes, call)
    if order == 0:
        return _reduce("ADD", ew.cast(ew.ne(x, 0.0), DType.INT64), axes, call)
    return ew.power(_reduce("ADD", ew.power(magnitudes, order), axes, call), 1 / order)


@converts("_cdist_forward")
def distances(call: Call, a: Value, b: Value, order: float, how: Any) -> Value:
    return vector_norm(call, ew.sub(views.unsqueeze(a, [-2]), views.unsqueeze(b, [-3])), order, [-1], False, None)


def _running(mode: str, call: Call, x: Value, axis: int, dtype: Any) -> Value:
    return (mode == "ADD" and routes.summed_ends(call, x)) or reductions.scan(mode, call.value(x), axis)


def _running_extreme(mode: str, call: Call, x: Value, axis: int) -> list[Any]:
    """The index is that of the last element to equal it."""
    extremes = reductions.scan(mode, x, axis)

    def indices() -> Value:
        positions = views.iota(x.dim, axis) if x.rank else ew.full([], 0, DType.INT64)
        return reductions.scan("MAX", ew.where(ew.logical_or(ew.eq(x, extremes), ew.is_nan(x)), positions, 0), axis)

    return [extremes, indices]


@converts("logcumsumexp")
def running_logsumexp(call: Call, x: Value, axis: int) -> Value:
    """Each step doubles the elements that a sum covers. One shift for the whole axis would let early ones underflow."""
    sums = ew.widened(views.move_axis(views.with_rank(x, 1), axis, -1))
    none = [0] * (sums.rank - 1)
    for reach in (2**step for step in range((int(sums.dim[-1]) - 1).bit_length())):
        earlier = views.pad(sums, [*none, reach], [*none, -reach], value=-math.inf)
        larger, smaller = ew.maximum(sums, earlier), ew.minimum(sums, earlier)
        excess = ew.log1p(ew.pointwise("EXP", ew.sub(smaller, larger)))
        sums = ew.where(ew.is_inf(larger), larger, ew.add(larger, excess))
    return views.reshape(views.move_axis(sums, -1, axis), call.dim)


converts_each(_running, {"cumsum": "ADD", "cumprod": "MUL"})
converts_each(_running_extreme, {"cummax": "MAX", "cummin": "MIN"})


def _softmax(log: bool, call: Call, x: Value, axis: int, half_to_float: bool) -> Value:
    return views.reshape(reductions.softmax(views.with_rank(call.value(x), 1), axis, log=log), call.dim)


converts_each(_softmax, {"_softmax": False, "_log_softmax": True})


@converts("_softmax_backward_data")
def softmax_backward(call: Call, dy: Value, y: Value, axis: int, dtype: Any) -> Value:
    y = ew.widened(y)
    products = ew.apply("MUL", [dy, y], y.dtype)
    return ew.sub(products, ew.mul(y, reductions.reduce("ADD", products, [axis], keepdims=True)))


@converts("_log_softmax_backward_data")
def log_softmax_backward(call: Call, dy: Value, y: Value, axis: int, dtype: Any) -> Value:
    dy = ew.widened(dy)
    total = reductions.reduce("ADD", dy, [axis], keepdims=True)
    return ew.sub(dy, ew.mul(ew.apply("EXP", [y], dy.dtype), total))
