"""Converters of grouped products."""

from typing import Any

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import layers, views
from cudnn_compile.importing.aten.calls import Call, converts
from cudnn_compile.importing.aten.routes import route_of
from cudnn_compile.importing.values import Refused, Value, node


def _starts(call: Call, ends: Value) -> Value:
    """PyTorch gives where each group's rows end, and we take where they start."""
    if route := route_of(call, ends, "ends"):
        return route.starts
    starts = views.pad(ends, [1], [-1]) if ends.size > 1 else ew.full([1], 0, DType.INT32)
    return views.reshape(starts, [-1, 1, 1])


def _without_spare_rows(call: Call, rows: Value, ends: Value) -> Value:
    """Zeros past the last group, which would otherwise count as part of it."""
    if (route := route_of(call, ends, "ends")) and route.tokens.size == rows.dim[0]:
        return rows
    used = ew.lt(views.iota([rows.dim[0], 1], 0), ew.cast(views.select(ends, 0, -1), DType.INT64))
    return ew.where(used, rows, 0.0)


def _rows_times_experts(call: Call, rows: Value, weights: Value, ends: Value) -> Value:
    """Rows that are picked from tokens are read where they lie."""
    operands, mode = {"Token": rows, "Weight": weights, "FirstTokenOffset": _starts(call, ends)}, None
    source = rows.source
    if source and source.tag == "GATHER" and source.attributes == {"axis": 0} and source.inputs["X"].rank == 2:
        tokens, index = source.inputs["X"], source.inputs["INDEX"]
        if route := route_of(call, index, "tokens"):
            index = route.tokens
        else:
            index = ew.apply(
                "FLOOR_MOD", [views.reshape(index, [1, -1, 1]), ew.full([], tokens.dim[0], DType.INT64)], DType.INT32
            )
        operands, mode = {**operands, "Token": tokens, "TokenIndex": index}, "GATHER"
    return node("MOE_GROUPED_MATMUL", operands, {"Output": call.dtype}, mode=mode)[0]


def _weight_gradient(call: Call, rows: Value, dy: Value, ends: Value) -> Value:
    rows, dy = _without_spare_rows(call, rows, ends), _without_spare_rows(call, dy, ends)
    operands = {"DOutput": dy, "Token": rows, "FirstTokenOffset": _starts(call, ends)}
    return node("MOE_GROUPED_MATMUL_BWD", operands, {"DWeight": call.dtype})[0]


def _swapped(x: Value) -> Value:
    return views.move_axis(x, -1, -2)


@converts("_grouped_mm")
def grouped_matmul(call: Call, a: Value, b: Value, ends: Value | None, bias: Value | None, dtype: Any) -> Value:
    """PyTorch leaves the rows past the last group unwritten."""
    if bias is not None:
        raise Refused("a bias is not supported")
    if ends is None:
        return layers.matmul(a, b)
    if b.rank == 3:
        return _rows_times_experts(call, a, b, ends)
    if a.rank == 3:
        return _swapped(_rows_times_experts(call, _swapped(b), _swapped(a), ends))
    return _weight_gradient(call, _swapped(a), b, ends)


@converts("transformers::grouped_mm_fallback")
def grouped_matmul_of_transformers(call: Call, rows: Value, weights: Value, ends: Value) -> Value:
    return _without_spare_rows(call, _rows_times_experts(call, rows, weights, ends), ends)


@converts("transformers::grouped_mm_fallback_backward")
def grouped_gradients_of_transformers(call: Call, rows: Value, weights: Value, ends: Value, dy: Value) -> list[Value]:
    return [grouped_matmul_of_transformers(call, dy, _swapped(weights), ends), _weight_gradient(call, rows, dy, ends)]
