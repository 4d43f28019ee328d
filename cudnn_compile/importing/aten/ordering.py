"""Converters of the operators that sort, select by rank, search and count."""

import math
from typing import Any

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, reductions, views
from cudnn_compile.importing.aten import routes
from cudnn_compile.importing.aten.calls import Call, Operand, as_value, common_dtype, constant_elements, converts
from cudnn_compile.importing.values import Refused, Value, constant, node

_COMPARISONS_A_STEP = 2**20  # what a step of a search may do, since one launch takes about as long
_LEAST_RADIX = 8
BAG_MEAN, BAG_MAX = 1, 2  # PyTorch's codes


@converts("topk")
def top_k(call: Call, x: Value, k: int, axis: int, largest: bool, is_sorted: bool = True) -> list[Value]:
    return [views.reshape(each, call.dim) for each in indexing.top_k(views.with_rank(x, 1), k, axis, largest)]


def _sorted(x: Value, axis: int, descending: bool) -> list[Value]:
    """Stable. Negation would not tell NaN from infinity, so ascending floats are sorted from the far end."""
    x = views.with_rank(x, 1)
    size = x.dim[axis]
    if descending or not x.dtype.is_float:
        return list(indexing.top_k(x, size, axis, descending))
    values, order = (views.flip(each, [axis]) for each in indexing.top_k(views.flip(x, [axis]), size, axis))
    return [values, ew.sub(size - 1, order)]


@converts("sort")
def sort(call: Call, x: Value, axis: int, descending: bool) -> list[Value]:
    results = None if descending else routes.sorted_choices(call, x)
    values, order = (views.reshape(each, call.dim) for each in results or _sorted(x, axis, descending))
    return [values, order if descending else routes.note_inverse(call, order, x)]


@converts("sort.stable")
def stable_sort(call: Call, x: Value, stable: bool | None, axis: int, descending: bool) -> list[Value]:
    return sort(call, x, axis, descending)


@converts("kthvalue")
def kth_value(call: Call, x: Value, k: int, axis: int, keepdim: bool) -> list[Value]:
    return [views.reshape(views.slice_axis(each, axis, k - 1, k), call.dim) for each in _sorted(x, axis, False)]


@converts("median", "median.dim")
def median(call: Call, x: Value, axis: int | None = None, keepdim: bool = False) -> Value | list[Value]:
    """The lower of two middle elements; or NaN, which is sorted last, if there is one."""
    along = axis or 0
    results = _sorted(views.reshape(x, [x.size]) if axis is None else x, along, False)
    middle, has_nan = (results[0].dim[along] - 1) // 2, ew.is_nan(views.select(results[0], along, -1))
    chosen = [ew.where(has_nan, views.select(each, along, -1), views.select(each, along, middle)) for each in results]
    return chosen[0] if axis is None else [views.reshape(each, call.dim) for each in chosen]


def _count_below(sequence: Value, wanted: Value, inclusive: bool) -> Value:
    """Each step probes evenly spaced elements of the range that is left, and narrows it by that many."""
    size, batch_dims = sequence.dim[-1], sequence.rank - 1
    if size == 0 or wanted.size == 0:
        return ew.full(wanted.dim, 0, DType.INT64)
    steps = max(1, math.ceil(math.log(size + 1, max(_LEAST_RADIX, _COMPARISONS_A_STEP // wanted.size))))
    radix = math.ceil((size + 1) ** (1 / steps))
    radix += radix**steps <= size
    wanted = views.unsqueeze(wanted, [-1])

    def counted(probes: Value) -> Value:
        """NaN is past every number."""
        is_below = ew.logical_not((ew.gt if inclusive else ew.ge)(probes, wanted))
        if probes.dtype.is_float:
            is_below = ew.logical_and(is_below, ew.logical_or(ew.eq(probes, probes), ew.is_nan(wanted)))
        return reductions.reduce("ADD", ew.cast(is_below, DType.INT64), [-1], keepdims=True)

    if steps == 1:
        return views.squeeze(counted(views.unsqueeze(sequence, [-2]) if batch_dims else sequence), [-1])
    count = ew.full(wanted.dim, 0, DType.INT64)
    for spacing in (radix**power for power in reversed(range(steps))):
        positions = ew.minimum(ew.add(count, ew.arange(spacing - 1, (radix - 1) * spacing, spacing)), size - 1)
        operands = {"X": sequence, "INDEX": positions}
        (probes,) = node("GATHER", operands, {"Y": sequence.dtype}, axis=batch_dims, batch_dims=batch_dims or None)
        count = ew.add(count, ew.mul(counted(probes), spacing))
    return views.squeeze(ew.minimum(count, size), [-1])


@converts("searchsorted.Tensor", "searchsorted.Scalar")
def search_sorted(
    call: Call, sequence: Value, wanted: Operand, as_int32: bool, right: bool, side: str | None, order: Value | None
) -> Value:
    dtype, inclusive = common_dtype(sequence, wanted), right or side == "right"
    sequence = sequence if order is None else indexing.take_along(sequence, order, -1)
    sequence, wanted = as_value(sequence, dtype), as_value(wanted, dtype)
    if inclusive and (ends := routes.searched_ends(call, sequence, wanted)):
        return ends
    return ew.apply("IDENTITY", [_count_below(sequence, wanted, inclusive)], call.dtype)


@converts("bucketize.Tensor", "bucketize.Scalar")
def bucketize(call: Call, wanted: Operand, boundaries: Value, as_int32: bool, right: bool) -> Value:
    return search_sorted(call, boundaries, wanted, as_int32, right, None, None)


@converts("histc")
def histogram(call: Call, x: Value, bins: int, low: Any, high: Any) -> Value:
    if low == high:
        raise Refused("its range depends on the values: give `min` and `max`")
    if counts := routes.counts_of(call, x, bins, low, high):
        return counts
    x = views.reshape(x, [x.size])
    x = ew.widened(x) if x.dtype.is_float else ew.cast(x, DType.INT64)
    position = ew.cast(ew.div(ew.mul(ew.sub(x, low), bins), high - low), DType.INT64)
    inside = ew.cast(ew.logical_and(ew.ge(x, low), ew.le(x, high)), DType.INT32)
    return indexing.put(ew.full([bins], 0, DType.INT32), ew.clip(position, 0, bins - 1), inside, 0, add=True)


@converts("repeat_interleave.Tensor")
def repeated_positions(call: Call, counts: Value, total: int | None) -> Value:
    if total is None:
        total = constant_elements(counts, "its size depends on the values: give `output_size`").sum()
    ends = reductions.cumsum(ew.cast(views.with_rank(counts, 1), DType.INT64), 0)
    return _count_below(ends, ew.arange(0, total), inclusive=True)


@converts("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    call: Call,
    table: Value,
    index: Value,
    starts: Value,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    has_last_end: bool,
    padding: int,
) -> list[Value | None]:
    """The other results are for its gradient."""
    count, index = call.dim[0], ew.cast(index, DType.INT64)
    bags = ew.sub(_count_below(ew.cast(starts, DType.INT64), ew.arange(0, index.size), inclusive=True), 1)
    bags = bags if padding < 0 else ew.where(ew.eq(index, padding), count, bags)  # One out of range is skipped.
    rows = indexing.take(table, index, 0)
    rows = rows if weights is None else ew.mul(rows, views.unsqueeze(weights, [1]))
    zeros = ew.full(call.dim, 0, table.dtype)
    if mode == BAG_MAX:
        bags = views.expand(views.unsqueeze(bags, [1]), rows.dim)
        return [indexing.put_extremes_along(zeros, bags, rows, 0, largest=True), None, None, None]
    sums = indexing.put(zeros, bags, rows, 0, add=True)
    if mode == BAG_MEAN:
        sizes = indexing.put(ew.full([count, 1], 0, DType.INT32), bags, constant(1, DType.INT32), 0, add=True)
        sums = ew.apply("DIV", [sums, ew.maximum(sizes, 1)], sums.dtype)
    return [sums, None, None, None]
