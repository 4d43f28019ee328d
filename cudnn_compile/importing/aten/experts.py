"""Converters of grouped products, and the routing of a mixture of experts as PyTorch programs spell it.

They sort the experts that `topk` chose, divide that order by `k` to find each row's token, and search or count the
sorted experts for where each one's rows end. One MOE_ROUTE node gives all three.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, layers, views
from cudnn_compile.importing.aten.calls import Call, Operand, converts
from cudnn_compile.importing.values import Refused, Value, node

_MOST_EXPERTS = 1024  # MOE_ROUTE reads all the choices once for each expert


@dataclass(frozen=True)
class _Routed:
    """Marks a value as the `part` of a route: its sorted `experts`, `order`, `tokens`, `counts` or `ends`."""

    part: str
    starts: Value
    tokens: Value
    top_k: int


def _route_of(call: Call, value: Operand, part: str) -> _Routed | None:
    while (
        isinstance(value, Value)
        and value.kind == "IDENTITY"
        and value.dtype.size >= 4
        and value not in call.walk.origins
    ):
        (value,) = value.operands
    route = call.walk.origins.get(value) if isinstance(value, Value) else None
    return route if isinstance(route, _Routed) and route.part == part else None


def _marked(call: Call, value: Value, part: str, route: _Routed) -> Value:
    call.walk.origins[value] = _Routed(part, route.starts, route.tokens, route.top_k)
    return value


def sorted_choices(call: Call, x: Value) -> list[Value] | None:
    """The values and the order of a stable ascending sort, if `x` is the flattened indices of a `topk`."""
    choices = x.source.inputs["X"] if x.source and x.source.tag == "RESHAPE" else x
    if not (x.rank == 1 and choices.source and choices.source.tag == "TOP_K" and choices.port == "INDEX"):
        return None
    count, top_k = choices.source.inputs["X"].dim[-1], choices.dim[-1]
    if choices.source.attributes["axis"] != choices.rank - 1 or count > _MOST_EXPERTS:
        return None
    ports = dict.fromkeys(("FirstTokenOffset", "TokenIndex", "TokenKs"), DType.INT32)
    starts, tokens, ks = node("MOE_ROUTE", {"Experts": choices}, ports, experts=count)
    order = views.reshape(ew.add(ew.mul(ew.cast(tokens, DType.INT64), top_k), ew.cast(ks, DType.INT64)), x.dim)
    route = _Routed("", starts, tokens, top_k)
    return [_marked(call, indexing.take(x, order, 0), "experts", route), _marked(call, order, "order", route)]


def routed_tokens(call: Call, order: Operand, divisor: Operand) -> Value | None:
    """`order // divisor`, if a route has it."""
    route = _route_of(call, order, "order")
    if route is None or not isinstance(divisor, int) or divisor != route.top_k:
        return None
    return _marked(call, views.reshape(call.value(route.tokens), [-1]), "tokens", route)


def routed_ends(call: Call, experts: Value, wanted: Value) -> Value | None:
    """How many of the sorted `experts` are at most each of `wanted`, if a route has it."""
    route = _route_of(call, experts, "experts")
    if route is None or wanted.array is None or not np.array_equal(wanted.array, range(route.starts.size)):
        return None
    return _marked(call, call.value(_ends(route)), "ends", route)


def _ends(route: _Routed) -> Value:
    return views.pad(views.reshape(route.starts, [-1]), [-1], [1], value=route.tokens.size)


def is_past_routed_experts(call: Call, experts: Value, number: Operand) -> bool:
    """Whether a route's sorted experts are all below the number."""
    route = _route_of(call, experts.operands[0] if experts.kind == "RESHAPE" else experts, "experts")
    return route is not None and isinstance(number, int) and number >= route.starts.size


def routed_counts(call: Call, experts: Value, bins: int, low: float, high: float) -> Value | None:
    """The histogram with a bin for each expert, if a route has it."""
    route = _route_of(call, experts, "experts")
    if route is None or (bins, low) != (route.starts.size, 0) or high not in (bins - 1, bins):
        return None
    counts = ew.apply("SUB", [_ends(route), views.reshape(route.starts, [-1])], call.dtype)
    return _marked(call, counts, "counts", route)


def routed_sums(call: Call, counts: Value) -> Value | None:
    """The running sum of a route's counts."""
    route = _route_of(call, counts, "counts")
    return _marked(call, call.value(_ends(route)), "ends", route) if route else None


def _starts(call: Call, ends: Value) -> Value:
    """PyTorch gives where each group's rows end, and we take where they start."""
    if route := _route_of(call, ends, "ends"):
        return route.starts
    starts = views.pad(ends, [1], [-1]) if ends.size > 1 else ew.full([1], 0, DType.INT32)
    return views.reshape(starts, [-1, 1, 1])


def _without_spare_rows(call: Call, rows: Value, ends: Value) -> Value:
    """Zeros past the last group, which would otherwise count as part of it."""
    if (route := _route_of(call, ends, "ends")) and route.tokens.size == rows.dim[0]:
        return rows
    used = ew.lt(views.iota([rows.dim[0], 1], 0), ew.cast(views.select(ends, 0, -1), DType.INT64))
    return ew.where(used, rows, 0.0)


def _rows_times_experts(call: Call, rows: Value, weights: Value, ends: Value) -> Value:
    """Rows that are picked from tokens are read where they lie."""
    operands, mode = {"Token": rows, "Weight": weights, "FirstTokenOffset": _starts(call, ends)}, None
    source = rows.source
    if source and source.tag == "GATHER" and source.attributes == {"axis": 0} and source.inputs["X"].rank == 2:
        tokens, index = source.inputs["X"], source.inputs["INDEX"]
        if route := _route_of(call, index, "tokens"):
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
