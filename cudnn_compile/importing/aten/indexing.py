"""Converters of the operators that read or write at computed positions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, reductions, views
from cudnn_compile.importing.aten import pointwise, routes
from cudnn_compile.importing.aten.calls import Call, Operand, before_widening, constant_elements, converts
from cudnn_compile.importing.sizes import present
from cudnn_compile.importing.values import Refused, Value, constant

Indices = Sequence[Value | None]


@converts("embedding")
def embedding(call: Call, table: Value, index: Value, *for_gradients: Any) -> Value:
    return indexing.take(table, index, 0)


@converts("embedding_dense_backward")
def embedding_backward(call: Call, dy: Value, index: Value, rows: int, padding: int, by_frequency: bool) -> Value:
    if by_frequency:
        counts = indexing.put(ew.full([rows], 0, DType.INT32), index, constant(1, DType.INT32), 0, add=True)
        dy = ew.apply("DIV", [dy, views.unsqueeze(indexing.take(counts, index, 0), [-1])], dy.dtype)
    if padding >= 0:  # An index out of range is skipped.
        index = ew.where(ew.eq(index, padding), rows, ew.cast(index, DType.INT64))
    return indexing.put(ew.full(call.dim, 0, dy.dtype), index, dy, 0, add=True)


@converts("index_select")
def index_select(call: Call, x: Value, axis: int, index: Value) -> Value:
    return views.reshape(indexing.take(views.with_rank(x, 1), views.with_rank(index, 1), axis), call.dim)


def _picked(x: Value, index: Value, axis: int) -> Value:
    """A loss picks a few of its log-probabilities. Those alone are computed, from the picked logits."""
    if x.kind == "SOFTMAX" and x.attributes.get("log") and x.attributes["axis"] == axis:
        logits = ew.widened(x.operands[0])
        shifted = ew.sub(logits, reductions.reduce("MAX", logits, [axis], keepdims=True))
        total = reductions.reduce("ADD", ew.pointwise("EXP", shifted), [axis], keepdims=True)
        return ew.cast(_picked(ew.sub(shifted, ew.pointwise("LOG", total)), index, axis), x.dtype)
    if x.kind == "SUB" and (x.operands[0].dim, x.operands[1].dim) == (x.dim, views.with_size(index.dim, axis, 1)):
        return ew.apply("SUB", [_picked(x.operands[0], index, axis), x.operands[1]], x.dtype)
    if x.kind == "IDENTITY" and x.operands[0].kind == "SUB":
        return ew.apply("IDENTITY", [_picked(x.operands[0], index, axis)], x.dtype)
    return ew.cast(indexing.take_along(before_widening(x), index, axis), x.dtype)


@converts("gather")
def gather(call: Call, x: Value, axis: int, index: Value, sparse_grad: bool) -> Value:
    x, index = views.with_rank(x, 1), views.with_rank(index, 1)
    pick = _picked if 0 < present(index.size) < present(x.size) else indexing.take_along
    return views.reshape(pick(x, index, views.axis_of(axis, x.rank)), call.dim)


def _scatter(call: Call, x: Value, axis: int, index: Value, source: Operand, add: bool) -> Value:
    """The source may be larger than the index, which then picks its first elements."""
    index, updates = views.with_rank(index, 1), views.with_rank(call.value(source), 1)
    if not isinstance(source, Value):
        updates = views.expand(updates, index.dim)
    for along, size in enumerate(index.dim):
        updates = views.slice_axis(updates, along, 0, size)
    return views.reshape(indexing.put_along(views.with_rank(x, 1), index, updates, axis, add=add), call.dim)


@converts("scatter.src", "scatter.value")
def scatter(call: Call, x: Value, axis: int, index: Value, source: Operand) -> Value:
    result = _scatter(call, x, axis, index, source, add=False)
    return routes.note_inverse(call, result, index, source) if isinstance(source, Value) else result


@converts("scatter_add")
def scatter_add(call: Call, x: Value, axis: int, index: Value, source: Value) -> Value:
    return _scatter(call, x, axis, index, source, add=True)


@converts("scatter_reduce.two")
def scatter_reduce(call: Call, x: Value, axis: int, index: Value, source: Value, how: str, include_self: bool) -> Value:
    if how == "prod":
        raise Refused("it combines by 'prod', which is not supported")
    if how in ("amax", "amin"):
        extremes = indexing.put_extremes_along(x, index, source, axis, largest=how == "amax")
        extreme = pointwise.maximum if how == "amax" else pointwise.minimum
        return extreme(call, x, extremes) if include_self else extremes
    total = scatter_add(call, x if include_self else scatter(call, x, axis, index, 0), axis, index, source)
    if how == "sum":
        return total
    ones = ew.full(views.with_rank(index, 1).dim, 1, DType.INT32)
    counts = indexing.put_along(ew.full(x.dim, int(include_self), DType.INT32), index, ones, axis, add=True)
    return pointwise.div(call, total, ew.maximum(counts, 1), None if x.dtype.is_float else "floor")


@converts("masked_scatter")
def masked_scatter(call: Call, x: Value, mask: Value, source: Value) -> Value:
    """Where the mask is the same along the last axes, as it is for a token's features, whole rows are counted."""
    x, mask = views.expand(x, call.dim), views.with_rank(views.unexpanded(mask), len(call.dim))
    if source.size == 0:
        return x
    outer = max((axis + 1 for axis, size in enumerate(mask.dim) if size != 1), default=0)
    rows, width = math.prod(call.dim[:outer]), math.prod(call.dim[outer:])
    mask = views.reshape(views.expand(views.reshape(mask, mask.dim[:outer]), call.dim[:outer]), [rows])
    whole_rows = views.pad(views.reshape(source, [-1]), [0], [-source.size % width])
    positions = ew.sub(reductions.cumsum(ew.cast(mask, DType.INT64), 0), 1)
    picked = indexing.take(views.reshape(whole_rows, [-1, width]), positions, 0)
    return views.reshape(ew.where(views.reshape(mask, [rows, 1]), picked, views.reshape(x, [rows, width])), call.dim)


@converts("slice_scatter")
def slice_scatter(
    call: Call, x: Value, source: Value, axis: int, start: int | None, stop: int | None, step: int
) -> Value:
    if source.size == 0:
        return x
    first, end = views.slice_ends(x.dim[axis], start, stop, step)
    if source.dim[axis] == x.dim[axis]:
        return call.value(source)
    if step == 1 and x.dtype.is_float and (fill := views.number(x)) is not None:  # the gradient of a slice
        return views.pad_axis(call.value(source), axis, first, x.dim[axis] - end, fill)
    return indexing.put(x, ew.arange(first, end, step), call.value(source), axis)


@converts("select_scatter")
def select_scatter(call: Call, x: Value, source: Value, axis: int, index: int) -> Value:
    index = index + x.dim[axis] if index < 0 else index
    return slice_scatter(call, x, views.unsqueeze(source, [axis]), axis, index, index + 1, 1)


@converts("index.Tensor", "_unsafe_index.Tensor")
def index(call: Call, x: Value, indices: Indices) -> Value:
    axes, picks = _picks(indices)
    if len(axes) == 1:
        return (axes == [0] and routes.in_token_order(call, x, picks[0])) or indexing.take(x, picks[0], axes[0])
    picked = indexing.take_nd(views.transpose(x, _leading(axes, x.rank)), picks)
    order = _leading(_result_axes(axes, picks), picked.rank)
    return views.transpose(picked, _inverse(order))


@converts("index_put", "_unsafe_index_put")
def index_put(call: Call, x: Value, indices: Indices, updates: Value, accumulate: bool) -> Value:
    updates = call.value(updates)
    given = [(axis, pick) for axis, pick in enumerate(indices) if pick is not None]
    if len(given) == 1 and _is_mask(given[0][1]):
        axis, mask = given[0]
        inner = x.rank - axis - mask.rank
        if all(size == 1 for size in updates.dim[: max(updates.rank - inner, 0)]):  # the same for every position
            updates = views.reshape(updates, updates.dim[max(updates.rank - inner, 0) :])
            mask = views.reshape(ew.cast(mask, DType.BOOLEAN), mask.dim + (1,) * inner)
            return ew.where(mask, ew.add(x, updates) if accumulate else updates, x)

    axes, picks = _picks(indices)
    picked_axes = _result_axes(axes, picks)
    dim = [size for axis, size in enumerate(x.dim) if axis not in axes]
    first = picked_axes[0] if picked_axes else 0
    dim[first:first] = views.broadcast_dims(*(pick.dim for pick in picks))
    updates = views.expand(views.reshape(updates, updates.dim[max(updates.rank - len(dim), 0) :]), dim)
    if len(axes) == 1:
        result = indexing.put(x, picks[0], updates, axes[0], add=accumulate)
        return result if accumulate else routes.note_inverse(call, result, picks[0], updates)
    order = _leading(axes, x.rank)
    updates = views.transpose(updates, _leading(picked_axes, updates.rank))
    return views.transpose(indexing.put_nd(views.transpose(x, order), picks, updates, add=accumulate), _inverse(order))


def _is_mask(pick: Value) -> bool:
    return pick.dtype in (DType.BOOLEAN, DType.UINT8)


def _true_positions(mask: Value) -> np.ndarray:
    return np.argwhere(constant_elements(mask, "how many elements a mask picks depends on its values"))


@converts("nonzero")
def nonzero(call: Call, x: Value) -> Value:
    return constant(_true_positions(x))


@converts("masked_select")
def masked_select(call: Call, x: Value, mask: Value) -> Value:
    dim = views.broadcast_dims(x.dim, mask.dim)
    return index(call, views.reshape(views.expand(x, dim), [-1]), [views.reshape(views.expand(mask, dim), [-1])])


def _picks(indices: Indices) -> tuple[list[int], list[Value]]:
    """The axes that are indexed, and an integer index for each. A mask stands for the positions where it is true."""
    expanded: list[Value | None] = []
    for pick in indices:
        if pick is None or not _is_mask(pick):
            expanded.append(pick)
        else:
            expanded += [constant(positions) for positions in _true_positions(pick).T]
    axes = [axis for axis, pick in enumerate(expanded) if pick is not None]
    return axes, [ew.cast(pick, DType.INT64) for pick in expanded if pick is not None]


def _result_axes(axes: Sequence[int], picks: Sequence[Value]) -> range:
    """Where the indices' own axes go: in place of the indexed ones if those are neighbours, and else first."""
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return range(first, first + max(pick.rank for pick in picks))


def _leading(axes: Sequence[int], rank: int) -> list[int]:
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
