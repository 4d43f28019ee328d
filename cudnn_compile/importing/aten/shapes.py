"""Converters of the operators that make, copy and rearrange tensors, and of those that ask about their sizes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, views
from cudnn_compile.importing.aten.calls import Call, Number, before_widening, constant_elements, converts, converts_each
from cudnn_compile.importing.aten.resizing import Taps, combine, spread
from cudnn_compile.importing.sizes import fixed, whole
from cudnn_compile.importing.values import Refused, Value


@converts("sym_size.int")
def size(call: Call, x: Value, axis: int) -> int:
    return x.dim[axis]


@converts("sym_numel")
def element_count(call: Call, x: Value) -> int:
    return x.size


@converts("_local_scalar_dense")
def item(call: Call, x: Value) -> Any:
    return constant_elements(x, "it turns a tensor's value into a Python number").item()


@converts("_assert_scalar")
def assert_on_sizes(call: Call, holds: bool, message: str) -> None:
    if not holds:
        raise Refused(f"the program does not hold at these sizes: {message}")


@converts("_assert_tensor_metadata", "_assert_async", "_assert_async.msg", "sym_constrain_range_for_size")
def unchecked_assertion(call: Call, *arguments: Any) -> None:
    """Tracing has checked types and shapes, and a plan has no way to raise an error about values."""


@converts("alias", "detach", "clone", "_to_copy", "lift_fresh", "lift_fresh_copy", "prims::convert_element_type")
def same_values(call: Call, x: Value, *placement: Any) -> Value:
    """A cast that undoes a widening gives what was widened."""
    narrow = before_widening(x)
    return narrow if narrow.dtype is call.dtype else call.value(x)


@converts("copy")
def copy(call: Call, destination: Value, source: Value, non_blocking: bool) -> Value:
    return views.expand(call.value(source), call.dim)


def _filled(call: Call, number: Number) -> Value:
    if not call.dtype.is_float:
        number = bool(number) if call.dtype is DType.BOOLEAN else whole(number)
    return ew.full(call.dim, number, call.dtype)


@converts("full", "full_like", "fill.Scalar")
def full(call: Call, shape: Any, number: Number, *placement: Any) -> Value:
    return _filled(call, number)


@converts("scalar_tensor")
def scalar_tensor(call: Call, number: Number, *placement: Any) -> Value:
    return _filled(call, number)


@converts("empty.memory_format", "empty_strided", "empty_permuted", "new_empty_strided", "_efficientzerotensor")
def empty(call: Call, *arguments: Any) -> Value:
    return _filled(call, 0)


@converts("arange.start_step")
def arange(call: Call, start: Number, stop: Number, step: Number, *placement: Any) -> Value:
    if (isinstance(start, int) and isinstance(step, int)) or not call.dtype.is_float:
        start, step = int(start), int(step)
        return ew.arange(start, start + call.dim[0] * step, step)
    return ew.add(ew.mul(ew.cast(views.iota(call.dim, 0), DType.DOUBLE), float(step)), float(start))


@converts("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
def reshape(call: Call, x: Value, *shape: Any) -> Value:
    return views.reshape(x, call.dim)


@converts("expand")
def expand(call: Call, x: Value, *shape: Any) -> Value:
    return views.expand(x, call.dim)


@converts("permute")
def permute(call: Call, x: Value, axes: Sequence[int]) -> Value:
    return views.transpose(x, axes)


@converts("slice.Tensor")
def slice_axis(call: Call, x: Value, axis: int, start: int | None, stop: int | None, step: int) -> Value:
    return views.slice_axis(x, axis, start, stop, step)


@converts("select.int")
def select(call: Call, x: Value, axis: int, index: int) -> Value:
    return views.select(x, axis, index)


@converts("split_with_sizes")
def split(call: Call, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    return views.split(x, axis, sizes)


@converts("cat")
def concatenate(call: Call, parts: Sequence[Value], axis: int) -> Value:
    """An empty vector may stand beside parts of any rank."""
    kept = [call.value(part) for part in parts if part.size]
    return views.concatenate(kept, axis) if kept else _filled(call, 0)


@converts("flip")
def flip(call: Call, x: Value, axes: Sequence[int]) -> Value:
    return views.flip(x, axes) if x.rank and axes else x


@converts("repeat")
def repeat(call: Call, x: Value, repeats: Sequence[int]) -> Value:
    return views.tile(views.reshape(x, (1,) * (len(repeats) - x.rank) + x.dim), repeats)


@converts("roll")
def roll(call: Call, x: Value, shifts: Sequence[int], axes: Sequence[int]) -> Value:
    if not axes:
        return views.reshape(roll(call, views.reshape(x, [x.size]), shifts, [0]), x.dim)
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.dim[axis]
        if x.size and (cut := -shift if -size < shift < size else -shift % size):  # a remainder could not vary
            x = views.concatenate([views.slice_axis(x, axis, cut), views.slice_axis(x, axis, 0, cut)], axis)
    return x


def _amounts(x: Value, pairs: Sequence[int]) -> tuple[list[int], list[int]]:
    """The padding before and after each axis. PyTorch lists it in pairs, from the last axis back."""
    pairs = [*pairs, *[0] * (2 * x.rank - len(pairs))]
    return pairs[0::2][::-1], pairs[1::2][::-1]


@converts("constant_pad_nd")
def pad(call: Call, x: Value, pairs: Sequence[int], value: Number) -> Value:
    filling = value if x.dtype.is_float else bool(value) if x.dtype is DType.BOOLEAN else int(value)
    return views.pad(x, *_amounts(x, pairs), value=filling)


def _border_taps(mode: str, x: Value, pairs: Sequence[int]) -> list[Taps]:
    """A negative amount crops, after the padding."""
    taps = []
    for size, before, after in list(zip(x.dim, *_amounts(x, pairs), strict=True))[-(len(pairs) // 2) :]:
        positions = np.arange(-fixed(before), fixed(size + after))[:, None]
        last = fixed(size - 1)
        inside = last - abs(last - abs(positions)) if mode == "reflect" else np.clip(positions, 0, last)
        taps.append(Taps(inside, np.ones(inside.shape)))
    return taps


def _pad_with_border(mode: str, call: Call, x: Value, pairs: Sequence[int]) -> Value:
    return combine(x, _border_taps(mode, x, pairs))


def _border_gradient(mode: str, call: Call, dy: Value, x: Value, pairs: Sequence[int]) -> Value:
    return spread(dy, _border_taps(mode, x, pairs), x.dim)


converts_each(
    _pad_with_border,
    {
        "reflection_pad1d reflection_pad2d reflection_pad3d": "reflect",
        "replication_pad1d replication_pad2d replication_pad3d": "edge",
    },
)
converts_each(
    _border_gradient,
    {"replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward": "edge"},
)


@converts("diagonal")
def diagonal(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    first, second = views.axis_of(first, x.rank), views.axis_of(second, x.rank)
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    rows, columns = x.dim[first], x.dim[second]
    flat = views.reshape(views.transpose(x, [*others, first, second]), [*call.dim[:-1], rows * columns])
    start = offset if offset >= 0 else -offset * columns
    return views.slice_axis(flat, -1, start, start + call.dim[-1] * (columns + 1), columns + 1)


@converts("diagonal_scatter")
def diagonal_scatter(call: Call, x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    if source.size == 0:
        return x
    first, second = views.axis_of(first, x.rank), views.axis_of(second, x.rank)
    order = [*(axis for axis in range(x.rank) if axis not in (first, second)), first, second]
    rows, columns = (views.iota([x.dim[first], x.dim[second]], axis) for axis in (0, 1))
    none, before = (0,) * (source.rank - 1), max(offset, 0)
    lines = views.pad(call.value(source), [*none, before], [*none, x.dim[second] - before - source.dim[-1]])
    result = ew.where(ew.eq(ew.sub(columns, rows), offset), views.unsqueeze(lines, [-2]), views.transpose(x, order))
    return views.transpose(result, [order.index(axis) for axis in range(x.rank)])


@converts("unfold")
def unfold(call: Call, x: Value, axis: int, window: int, step: int) -> Value:
    if x.rank == 0:
        return views.expand(x, call.dim)
    axis = views.axis_of(axis, x.rank)
    windows = indexing.take(x, _offsets([call.dim[axis], window], [step, 1], 0), axis)
    return views.move_axis(windows, axis + 1, -1)


def _memory(
    call: Call, x: Value, dim: Sequence[int], strides: Sequence[int], offset: int | None
) -> tuple[list[int], int, int]:
    """x's axes in the order that tracing laid them out, and the range of that memory which the strides reach."""
    traced = call.node.all_input_nodes[0].meta["val"]
    own_strides, own_offset = call.sizes.of(traced.stride()), call.sizes.one(traced.storage_offset())
    start = 0 if offset is None else offset - own_offset
    stop = start + 1 + sum((size - 1) * stride for size, stride in zip(dim, strides, strict=True))
    order = _packed_order(x.dim, own_strides)
    if order is None or start < 0 or stop > x.size:
        raise Refused("it reaches memory that is not its operand's own, or its operand is not packed")
    return order, start, stop


def _flattened(x: Value, order: Sequence[int]) -> Value:
    return views.reshape(views.transpose(x, order), [x.size])


def _unflattened(memory: Value, dim: Sequence[int], order: list[int]) -> Value:
    packed = views.reshape(memory, [dim[axis] for axis in order])
    return views.transpose(packed, [order.index(axis) for axis in range(len(dim))])


@converts("as_strided")
def as_strided(call: Call, x: Value, dim: Sequence[int], strides: Sequence[int], offset: int | None) -> Value:
    own_order, start, stop = _memory(call, x, dim, strides, offset)
    memory, order = _flattened(x, own_order), _packed_order(dim, strides)
    if order is None:
        return indexing.take(memory, _offsets(dim, strides, start), 0)
    return _unflattened(views.slice_axis(memory, 0, start, stop), dim, order)


@converts("as_strided_scatter")
def as_strided_scatter(
    call: Call, x: Value, source: Value, dim: Sequence[int], strides: Sequence[int], offset: int | None
) -> Value:
    own_order, start, _ = _memory(call, x, dim, strides, offset)
    order, source = _packed_order(dim, strides), call.value(source)
    if order is not None and source.size == x.size:
        return _unflattened(_flattened(source, order), x.dim, own_order)
    memory = indexing.put(_flattened(x, own_order), _offsets(dim, strides, start), source, 0)
    return _unflattened(memory, x.dim, own_order)


def _packed_order(dim: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The axes from the outermost in memory to the innermost, or None if there are gaps or overlaps."""
    order = list(range(len(dim)))
    moving = [axis for axis in order if dim[axis] != 1]  # the others keep their places
    for place, axis in zip(moving, sorted(moving, key=lambda axis: -strides[axis]), strict=True):
        order[place] = axis
    for position, axis in enumerate(order):
        if dim[axis] != 1 and strides[axis] != math.prod(dim[inner] for inner in order[position + 1 :]):
            return None
    return order


def _offsets(dim: Sequence[int], strides: Sequence[int], start: int) -> Value:
    offsets = ew.full(dim, start, DType.INT64)
    for axis, stride in enumerate(strides):
        offsets = ew.add(offsets, ew.mul(views.iota(dim, axis), stride))
    return offsets
