"""Recognizes the routing of a mixture of experts, as PyTorch programs spell it.

They sort the experts that `topk` chose, divide that order by `k` to find each row's token, search or count the sorted
experts for where each one's rows end, and at last undo the order. MOE_ROUTE and the grouped product's modes do it all.
Each function returns None where its operands are no part of a route.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch.fx import Node

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, views
from cudnn_compile.importing.aten.calls import Call, Operand
from cudnn_compile.importing.values import Value, node

Part = Literal["experts", "order", "tokens", "counts", "ends", "inverse order"]
_MOST_EXPERTS = 1024  # MOE_ROUTE reads all the choices once for each expert


@dataclass(frozen=True)
class Route:
    """The results of a MOE_ROUTE node."""

    starts: Value
    tokens: Value
    ks: Value
    top_k: int

    @property
    def ends(self) -> Value:
        return views.pad(views.reshape(self.starts, [-1]), [-1], [1], value=self.tokens.size)


@dataclass(frozen=True)
class _Mark:
    route: Route
    part: Part


def route_of(call: Call, value: Operand, part: Part) -> Route | None:
    """The route of which the value, or what it was cast from, is that part."""
    if not isinstance(value, Value):
        return None
    mark = call.walk.origins.get(value)
    if isinstance(mark, _Mark):
        return mark.route if mark.part == part else None
    return route_of(call, value.operands[0], part) if value.kind == "IDENTITY" and value.dtype.size >= 4 else None


def _marked(call: Call, value: Value, route: Route, part: Part) -> Value:
    call.walk.origins[value] = _Mark(route, part)
    return value


def _counts_up(x: Value, count: int) -> bool:
    return x.dim == (count,) and (
        x.kind == "GEN_INDEX" or (x.array is not None and np.array_equal(x.array, range(count)))
    )


def sorted_choices(call: Call, x: Value) -> list[Value] | None:
    """The values and the order of a stable ascending sort, if `x` is the flattened indices of a `topk`."""
    choices = x.operands[0] if x.kind == "RESHAPE" else x
    if (x.rank, choices.kind, choices.port) != (1, "TOP_K", "INDEX"):
        return None
    count, top_k = choices.operands[0].dim[-1], choices.dim[-1]
    if choices.attributes["axis"] != choices.rank - 1 or count > _MOST_EXPERTS:
        return None
    ports = dict.fromkeys(("FirstTokenOffset", "TokenIndex", "TokenKs"), DType.INT32)
    starts, tokens, ks = node("MOE_ROUTE", {"Experts": choices}, ports, experts=count)
    order = views.reshape(ew.add(ew.mul(ew.cast(tokens, DType.INT64), top_k), ew.cast(ks, DType.INT64)), x.dim)
    route = Route(starts, tokens, ks, top_k)
    return [_marked(call, indexing.take(x, order, 0), route, "experts"), _marked(call, order, route, "order")]


def tokens_of(call: Call, order: Operand, divisor: Operand) -> Value | None:
    """`order // divisor`."""
    route = route_of(call, order, "order")
    if route is None or not isinstance(divisor, int) or divisor != route.top_k or call.dtype.is_float:
        return None
    return _marked(call, views.reshape(call.value(route.tokens), [-1]), route, "tokens")


def searched_ends(call: Call, experts: Value, wanted: Value) -> Value | None:
    """How many of the sorted `experts` are at most each of `wanted`."""
    route = route_of(call, experts, "experts")
    if route is None or not _counts_up(wanted, route.starts.size):
        return None
    return _marked(call, call.value(route.ends), route, "ends")


def counts_of(call: Call, experts: Value, bins: int, low: float, high: float) -> Value | None:
    """The histogram with a bin for each expert."""
    route = route_of(call, experts, "experts")
    if route is None or (bins, low) != (route.starts.size, 0) or high not in (bins - 1, bins):
        return None
    return _marked(call, ew.apply("SUB", [route.ends, views.reshape(route.starts, [-1])], call.dtype), route, "counts")


def summed_ends(call: Call, counts: Value) -> Value | None:
    """The running sum of `counts`."""
    route = route_of(call, counts, "counts")
    return _marked(call, call.value(route.ends), route, "ends") if route else None


def is_past_the_experts(call: Call, experts: Value, number: Operand) -> bool:
    """Whether the sorted `experts` are all below the number."""
    route = route_of(call, experts.operands[0] if experts.kind == "RESHAPE" else experts, "experts")
    return route is not None and isinstance(number, int) and number >= route.starts.size


def note_inverse(call: Call, result: Value, order: Value, positions: Value | None = None) -> Value:
    """Marks the result of `argsort(order)`, or of putting `positions` at `order`, if that is the order's inverse."""
    route = route_of(call, order, "order")
    if route and result.dim == order.dim and (positions is None or _counts_up(positions, order.size)):
        return _marked(call, result, route, "inverse order")
    return result


def _has_one_reader_since_its_product(rows: Node) -> bool:
    """Otherwise the product would be needed in both orders, as it is in training."""
    shape = rows.meta["val"].shape
    earlier = (each for each in rows.all_input_nodes if getattr(each.meta.get("val"), "shape", None) == shape)
    is_product = "grouped_mm" in str(rows.target)
    return len(rows.users) == 1 and (is_product or any(map(_has_one_reader_since_its_product, earlier)))


def _unsorted(call: Call, rows: Value, route: Route, inverse: Value) -> Value:
    source = rows.source
    if source and rows.kind == "MOE_GROUPED_MATMUL" and not rows.attributes:
        if source.inputs["FirstTokenOffset"] is route.starts:
            operands = {**source.inputs, "TokenIndex": route.tokens, "TokenKs": route.ks}
            return node(source.tag, operands, {"Output": rows.dtype}, mode="SCATTER", top_k=route.top_k)[0]
    elif rows.kind == "GATHER" and rows.attributes == {"axis": 0} and rows.operands[1].rank == 1:
        table, index = rows.operands
        if route_of(call, index, "order") is route and table.dim == rows.dim:
            return table
        return indexing.take(table, _unsorted(call, index, route, inverse), 0)
    elif rows.kind == "RESHAPE" and rows.operands[0].dim[:1] == rows.dim[:1]:
        return views.reshape(_unsorted(call, rows.operands[0], route, inverse), rows.dim)
    elif rows.kind in ("IDENTITY", "ADD", "MUL", "MIN"):
        by_row = [each.rank == rows.rank and each.dim[0] == rows.dim[0] for each in rows.operands]
        operands_in_order = [
            _unsorted(call, each, route, inverse) if moves else each
            for each, moves in zip(rows.operands, by_row, strict=True)
        ]
        return ew.apply(rows.kind, operands_in_order, rows.dtype)
    return indexing.take(rows, inverse, 0)


def in_token_order(call: Call, rows: Value, index: Value) -> Value | None:
    """`rows[index]`. The product that makes them writes each where it belongs, and the work after it follows."""
    route = route_of(call, index, "inverse order")
    if (
        route is None
        or rows.dim[0] != index.size
        or not _has_one_reader_since_its_product(call.node.all_input_nodes[0])
    ):
        return None
    return _unsorted(call, rows, route, index)
