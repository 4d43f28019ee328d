"""Operators that read or write at indices."""

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import grids, indexing, views
from cudnn_compile.importing.onnx.calls import Call, converts
from cudnn_compile.importing.values import Value, constant, known

_GRID_MODES: dict[str, grids.Mode] = {
    "nearest": "nearest",
    "linear": "linear",
    "cubic": "cubic",
    "bilinear": "linear",  # before opset 20
    "bicubic": "cubic",
}
_GRID_PADDINGS: dict[str, grids.Padding] = {"zeros": "zeros", "border": "border", "reflection": "reflection"}


@converts("Gather")
def gather(call: Call, x: Value, index: Value) -> Value:
    return indexing.take(x, index, call["axis"])


@converts("GatherElements")
def gather_elements(call: Call, x: Value, index: Value) -> Value:
    return indexing.take_along(x, index, call["axis"])


@converts("GatherND")
def gather_nd(call: Call, x: Value, index: Value) -> Value:
    batch = [views.iota(index.dim[:-1], axis) for axis in range(call.get("batch_dims", 0))]
    return indexing.take_nd(x, [*batch, *_coordinates(index)])


@converts("ScatterElements", "Scatter")
def scatter_elements(call: Call, x: Value, index: Value, updates: Value) -> Value:
    if call["reduction"] in ("max", "min"):
        largest = call["reduction"] == "max"
        extremes = indexing.put_extremes_along(x, index, updates, call["axis"], largest)
        return ew.maximum(x, extremes) if largest else ew.minimum(x, extremes)
    return indexing.put_along(x, index, updates, call["axis"], add=_adds(call))


@converts("ScatterND")
def scatter_nd(call: Call, x: Value, index: Value, updates: Value) -> Value:
    return indexing.put_nd(x, _coordinates(index), updates, add=_adds(call))


@converts("TensorScatter")
def update_cache(call: Call, cache: Value, update: Value, starts: Value | None = None) -> Value:
    axis = views.axis_of(call["axis"], cache.rank)
    rows = (update.dim[0], update.dim[axis])
    positions = views.iota(rows, 1) if starts is None else ew.add(views.iota(rows, 1), views.reshape(starts, (-1, 1)))
    if call.choice("mode", {"linear": False, "circular": True}):
        positions = ew.pointwise("FLOOR_MOD", positions, cache.dim[axis])
    cache, update = (views.move_axis(x, axis, 1) for x in (cache, update))
    return views.move_axis(indexing.put_nd(cache, [views.iota(rows, 0), positions], update), 1, axis)


@converts("GridSample")
def sample_grid(call: Call, x: Value, grid: Value) -> Value:
    mode, padding = call.choice("mode", _GRID_MODES), call.choice("padding_mode", _GRID_PADDINGS)
    return grids.sample(x, grid, mode, padding, bool(call["align_corners"]))


@converts("NonZero")
def nonzero(call: Call, x: Value) -> Value:
    return constant(np.array(np.nonzero(np.atleast_1d(known(x, "`X`, which sets the result's size,"))), np.int64))


@converts("OneHot")
def one_hot(call: Call, index: Value, depth: Value, values: Value) -> Value:
    classes, axis = int(call.number("depth", depth)), views.axis_of(call["axis"], index.rank + 1)
    index = views.unsqueeze(ew.cast(index, DType.INT64), [axis])
    if call.version >= 11:
        index = ew.where(ew.lt(index, 0), ew.add(index, classes), index)
    positions = views.iota(tuple(classes if other == axis else 1 for other in range(index.rank)), axis)
    return ew.where(ew.eq(index, positions), views.select(values, 0, 1), views.select(values, 0, 0))


@converts("ReverseSequence")
def reverse_sequences(call: Call, x: Value, lengths: Value) -> Value:
    lengths = views.reshape(lengths, [-1 if axis == call["batch_axis"] else 1 for axis in range(x.rank)])
    time = views.iota(x.dim, call["time_axis"])
    source = ew.where(ew.lt(time, lengths), ew.sub(ew.sub(lengths, 1), time), time)
    return indexing.take_along(x, source, call["time_axis"])


@converts("TopK")
def top_k(call: Call, x: Value, k: Value | None = None) -> tuple[Value, Value]:
    return indexing.top_k(x, call.number("k", k), call["axis"], bool(call.get("largest", 1)))


def _coordinates(index: Value) -> list[Value]:
    return [views.select(ew.cast(index, DType.INT64), -1, axis) for axis in range(index.dim[-1])]


def _adds(call: Call) -> bool:
    return call.choice("reduction", {None: False, "none": False, "add": True})
