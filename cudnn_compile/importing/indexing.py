"""Reads and writes at computed positions. A negative index counts from the end."""

from collections.abc import Sequence
from math import prod

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing.lines import line_of
from cudnn_compile.importing.sizes import present, surely_at_least
from cudnn_compile.importing.values import Refused, Value, constant, empty, node
from cudnn_compile.importing.views import (
    axis_of,
    broadcast_dims,
    common_type,
    expand,
    flip,
    iota,
    move_axis,
    number,
    pad_axis,
    reshape,
    select,
    slice_axis,
    unexpanded,
    with_rank,
    with_size,
)


def _positions(index: Value) -> Value:
    if index.dtype.kind not in ("int", "uint"):
        raise Refused(f"an index must be an integer, not {index.dtype}")
    return index if index.dtype.size >= 4 else ew.cast(index, DType.INT32)


def take(x: Value, index: Value, axis: int) -> Value:
    """As NumPy's."""
    axis = axis_of(axis, x.rank)
    dim = (*x.dim[:axis], *index.dim, *x.dim[axis + 1 :])
    if 0 in dim:
        return empty(dim, x.dtype)
    if index.size == 1 and (fixed := index.array) is not None and -x.dim[axis] <= fixed.item() < x.dim[axis]:
        return reshape(select(x, axis, int(fixed.item())), dim)
    if view := _as_view(x, [index], axis):
        return view
    if index.unexpanded:
        return expand(take(x, with_rank(index.unexpanded, index.rank), axis), dim)
    return reshape(node("GATHER", {"X": x, "INDEX": _positions(index)}, {"Y": x.dtype}, axis=axis)[0], dim)


def _as_view(x: Value, indices: Sequence[Value], first_axis: int) -> Value | None:
    """`x[..., i, j]` as slices, if each index counts up along an axis of its own, as those of `arange` do."""
    dim = broadcast_dims(*(index.dim for index in indices))
    counted: list[int] = []
    for axis, index in enumerate(indices, first_axis):
        if (line := line_of(index)) is None or len(line.slopes) > 1:
            return None
        along, step = next(iter(line.slopes.items()), (None, 1))
        last = line.offset + (0 if along is None else step * (dim[along] - 1))
        is_forward = surely_at_least(line.offset, 0) and surely_at_least(step, 1)
        if not is_forward or present(last) >= present(x.dim[axis]) or (counted and along and along <= counted[-1]):
            return None
        counted += [] if along is None else [along]
        x = slice_axis(x, axis, line.offset, last + 1, step)
    own = [size if axis in counted else 1 for axis, size in enumerate(dim, -len(dim))]
    before, after = x.dim[:first_axis], x.dim[first_axis + len(indices) :]
    return expand(reshape(x, (*before, *own, *after)), (*before, *dim, *after))


def put(x: Value, index: Value, updates: Value, axis: int, add: bool = False) -> Value:
    """`x` with `updates` put, or added, where `take` would read them."""
    axis = axis_of(axis, x.rank)
    if index.size == 0 or x.size == 0:
        return x
    if index.rank == 0:
        updates = expand(updates, (*x.dim[:axis], *x.dim[axis + 1 :]))
        updates = reshape(updates, with_size(x.dim, axis, 1))
    return _as_padding(x, index, updates, axis) or _scatter(x, index, updates, axis, 0, add)


def _as_padding(x: Value, index: Value, updates: Value, axis: int) -> Value | None:
    """A run of positions that is put into zeros, as in the gradient of a position embedding."""
    if number(x) != 0 or updates.dtype != x.dtype or (line := line_of(index)) is None:
        return None
    is_a_run = list(line.slopes.values()) == [1] and index.dim[next(iter(line.slopes))] == index.size
    rest = x.dim[axis] - line.offset - index.size
    if not (is_a_run and surely_at_least(line.offset, 0) and surely_at_least(rest, 0)):
        return None
    run = expand(updates, (*x.dim[:axis], *index.dim, *x.dim[axis + 1 :]))
    return pad_axis(reshape(run, with_size(x.dim, axis, index.size)), axis, line.offset, rest)


def _scatter(x: Value, index: Value, updates: Value, axis: int, batch_dims: int, add: bool) -> Value:
    filler = unexpanded(x) if unexpanded(x).size == 1 != x.size else None  # the node broadcasts one element itself
    operands = {"X": filler or x, "INDEX": _positions(index), "UPDATES": updates}
    results, mode = {"Y": common_type([x, updates])}, "ADD" if add else "REPLACE"
    dim = x.dim if filler else None
    return node("SCATTER", operands, results, declared_dim=dim, axis=axis, batch_dims=batch_dims or None, mode=mode)[0]


def _cropped(x: Value, dim: Sequence[int], keep: int | None = None) -> Value:
    """The first elements of `x`, as many as `dim` says, on every axis but `keep`."""
    if x.rank != len(dim) or any(size > x.dim[axis] for axis, size in enumerate(dim) if axis != keep):
        raise Refused(f"indices of {list(dim)} do not fit a tensor of {list(x.dim)}")
    for axis, size in enumerate(dim):
        x = x if axis == keep else slice_axis(x, axis, 0, size)
    return x


def take_along(x: Value, index: Value, axis: int) -> Value:
    """As `torch.gather`: the result has `index`'s dims."""
    if index.size == 0:
        return empty(index.dim, x.dtype)
    dim, x, index = index.dim, with_rank(x, 1), with_rank(index, 1)
    axis, last = axis_of(axis, x.rank), x.rank - 1
    operands = {"X": move_axis(_cropped(x, index.dim, axis), axis, -1), "INDEX": move_axis(_positions(index), axis, -1)}
    (picked,) = node("GATHER", operands, {"Y": x.dtype}, axis=last, batch_dims=last)
    return reshape(move_axis(picked, -1, axis), dim)


def put_along(x: Value, index: Value, updates: Value, axis: int, add: bool = False) -> Value:
    """As `torch.scatter`. `updates` has one element, or is at least as large as `index`."""
    if index.size == 0:
        return x
    dim, x, index = x.dim, with_rank(x, 1), with_rank(index, 1)
    axis, last = axis_of(axis, x.rank), x.rank - 1
    updates = expand(reshape(updates, ()), index.dim) if updates.size == 1 else _cropped(updates, index.dim)
    if _cropped(x, index.dim, axis).dim != x.dim:
        indices = [index if each == axis else iota(index.dim, each) for each in range(x.rank)]
        return put_nd(x, indices, updates, add)
    x, index, updates = (move_axis(each, axis, -1) for each in (x, index, updates))
    return reshape(move_axis(_scatter(x, index, updates, last, last, add), -1, axis), dim)


def put_extremes_along(x: Value, index: Value, updates: Value, axis: int, largest: bool) -> Value:
    """As `put_along`, where the largest or smallest update of a position wins, or NaN. It is sorted to come last."""
    if index.size == 0:
        return x
    index = with_rank(index, 1)
    updates = _cropped(with_rank(updates, 1), index.dim)
    if updates.dtype.is_float:
        order = top_k(updates if largest else ew.neg(updates), index.dim[axis], axis)[1]
    else:
        order = top_k(updates, index.dim[axis], axis, largest)[1]
    index, updates = (take_along(each, flip(order, [axis]), axis) for each in (index, updates))
    return put_along(x, index, updates, axis)


def _flattened(x: Value, indices: Sequence[Value]) -> tuple[Value, Value]:
    """`x` with the indexed axes made one, and the index into that. It is out of range if any of `indices` is."""
    if not 0 < len(indices) <= x.rank:
        raise Refused(f"{len(indices)} indices do not fit a tensor of {list(x.dim)}")
    if len(indices) == 1:
        return x, indices[0]
    count = prod(x.dim[: len(indices)])
    flat, is_inside = constant(0), constant(True)
    for size, given in zip(x.dim, indices, strict=False):
        index = ew.cast(_positions(given), DType.INT64)
        is_inside = ew.logical_and(is_inside, ew.logical_and(ew.ge(index, -size), ew.lt(index, size)))
        flat = ew.add(ew.mul(flat, size), ew.pointwise("FLOOR_MOD", index, size))
    dim = broadcast_dims(*(index.dim for index in indices))
    return reshape(x, (count, *x.dim[len(indices) :])), expand(ew.where(is_inside, flat, count), dim)


def take_nd(x: Value, indices: Sequence[Value]) -> Value:
    """`x[i, j, ...]`, where the indices broadcast."""
    view = _as_view(x, indices, 0) if 0 < len(indices) <= x.rank and x.size else None
    return view or take(*_flattened(x, indices), 0)


def put_nd(x: Value, indices: Sequence[Value], updates: Value, add: bool = False) -> Value:
    """`x` after `x[i, j, ...] = updates`, or with them added."""
    return reshape(put(*_flattened(x, indices), updates, 0, add), x.dim)


def top_k(x: Value, k: int, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The elements in order, and their indices. Ties go to the lowest index, and NaN counts as the largest."""
    axis = axis_of(axis, x.rank)
    if k == 0 or x.size == 0:
        return empty(with_size(x.dim, axis, k), x.dtype), empty(with_size(x.dim, axis, k), DType.INT64)
    if largest:
        elements, index = node("TOP_K", {"X": x}, {"Y": x.dtype, "INDEX": DType.INT64}, k=k, axis=axis)
        return elements, index
    if x.dtype.is_float:
        reversed_order = ew.where(ew.is_nan(x), float("-inf"), ew.neg(x))
    else:
        reversed_order = ew.sub(-1, ew.cast(x, DType.INT64))
    (index,) = node("TOP_K", {"X": reversed_order}, {"INDEX": DType.INT64}, k=k, axis=axis)
    return take_along(x, index, axis), index


def triangle(x: Value, diagonal: int, upper: bool) -> Value:
    """`triu` or `tril` of the last two axes."""
    if x.rank < 2:
        raise Refused("a triangle needs two axes")
    offset = ew.sub(iota(x.dim[-2:], 1), iota(x.dim[-2:], 0))
    return ew.where(ew.ge(offset, diagonal) if upper else ew.le(offset, diagonal), x, 0)
