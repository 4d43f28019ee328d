"""Rearrangements, as NumPy has them. An axis may count from the end."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.importing.result_dims import broadcast
from cudnn_compile.importing.sizes import happen_equal, largest, present, smallest, varies, whole
from cudnn_compile.importing.values import Refused, Value, constant, empty, known, node
from cudnn_compile.ir import Shape

_ENDLESS = 2**31 - 1  # exporters write an open end as the largest INT32 or INT64


def axis_of(axis: int, rank: int) -> int:
    """The axis, counted from the first."""
    if not -rank <= axis < rank:
        raise Refused(f"a tensor of rank {rank} has no axis {axis}")
    return int(axis) % rank


def with_size(dim: Shape, axis: int, size: int) -> Shape:
    return (*dim[:axis], size, *dim[axis + 1 :])


def broadcast_dims(*dims: Sequence[int]) -> Shape:
    result = broadcast(*map(tuple, dims))
    if result is None or any(size < 0 for size in present(result)):
        raise Refused(f"{' and '.join(str(list(dim)) for dim in dims)} do not broadcast")
    return result


def common_type(values: Iterable[Value]) -> DType:
    types = list(dict.fromkeys(value.dtype for value in values))
    if len(types) != 1:
        raise Refused(f"the operands must have one type, but are {' and '.join(map(str, types))}")
    return types[0]


def reshape(x: Value, dim: Iterable[int]) -> Value:
    """One size may be -1."""
    wanted = tuple(map(whole, dim))
    rest = prod(size for size in wanted if size != -1)
    sizes = with_size(wanted, wanted.index(-1), x.size // rest) if -1 in wanted and rest else wanted
    if not happen_equal(prod(sizes), x.size) or any(size < 0 for size in present(sizes)):
        raise Refused(f"{list(x.dim)} cannot be reshaped to {list(wanted)}")
    while sizes != x.dim and _keeps_order(x):
        (x,) = x.operands
    if sizes == x.dim:
        return x
    if x.size == 0:
        return empty(sizes, x.dtype)
    if not varies(sizes) and (x.is_literal or (x.size == 1 and x.array is not None)):
        return constant(known(x).reshape(sizes), x.dtype)
    if x.unexpanded and (moves := moved_axes(x.dim, sizes)) is not None:
        own = _at_rank(x.unexpanded.dim, x.rank)
        kept = {new: own[old] for old, new in moves.items()}
        return expand(reshape(x.unexpanded, [kept.get(axis, 1) for axis in range(len(sizes))]), sizes)
    (result,) = node("RESHAPE", {"X": x}, {"Y": x.dtype}, dim=sizes or (1,))
    result.dim = sizes
    return result


def _keeps_order(x: Value) -> bool:
    """Whether it is a view that has its operand's elements in the same order."""
    if x.kind != "TRANSPOSE":
        return x.kind == "RESHAPE"
    moved = [axis for axis, size in zip(x.attributes["permutation"], x.dim, strict=True) if size != 1]
    return moved == sorted(moved)


def moved_axes(before: Shape, after: Shape) -> dict[int, int] | None:
    """Where a reshape moves each axis that is not of size 1. None if it splits or joins any."""
    old, new = ([axis for axis, size in enumerate(dim) if size != 1] for dim in (before, after))
    return dict(zip(old, new, strict=True)) if [before[i] for i in old] == [after[i] for i in new] else None


def _at_rank(dim: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(dim)) + dim


def with_rank(x: Value, rank: int) -> Value:
    """`x` after as many axes of size 1 as give it this rank."""
    return reshape(x, _at_rank(x.dim, rank))


def transpose(x: Value, permutation: Iterable[int]) -> Value:
    order = [axis_of(axis, x.rank) for axis in permutation]
    if sorted(order) != list(range(x.rank)):
        raise Refused(f"{order} is no permutation of {x.rank} axes")
    if x.kind == "TRANSPOSE":
        order = [x.attributes["permutation"][axis] for axis in order]
        (x,) = x.operands
    if order == sorted(order) or x.size == 0:
        return reshape(x, [x.dim[axis] for axis in order])
    if x.unexpanded:
        return expand(transpose(with_rank(x.unexpanded, x.rank), order), [x.dim[axis] for axis in order])
    return node("TRANSPOSE", {"X": x}, {"Y": x.dtype}, permutation=order)[0]


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(axis_of(destination, x.rank), order.pop(axis_of(source, x.rank)))
    return transpose(x, order)


def squeeze(x: Value, axes: Iterable[int] | None = None) -> Value:
    """Drops these axes, or else all of size 1."""
    tried = set(range(x.rank)) if axes is None else {axis_of(axis, x.rank) for axis in axes}
    ones = {axis for axis in tried if happen_equal(x.dim[axis], 1)}
    dropped = ones if axes is None else tried
    if not dropped <= ones:
        raise Refused(f"axis {min(dropped - ones)} of {list(x.dim)} is not of size 1")
    return reshape(x, [size for axis, size in enumerate(x.dim) if axis not in dropped])


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    """Adds axes of size 1, at these places in the result."""
    dim = list(x.dim)
    for axis in sorted(axis_of(axis, x.rank + len(axes)) for axis in axes):
        dim.insert(axis, 1)
    return reshape(x, dim)


def everywhere(dim: Shape) -> Value:
    """True at each element. It gives another node its dims, and takes no memory."""
    one = constant(np.ones((1,) * len(dim), bool))
    after = [size - 1 for size in dim]
    return node("PAD", {"X": one}, {"Y": DType.BOOLEAN}, fold=False, post_padding=after, value=1)[0]


def unexpanded(x: Value) -> Value:
    """What `x` was expanded from, for a reader that broadcasts."""
    return x.unexpanded or x


def number(value: Value) -> float | None:
    """The constant that every element is."""
    small = unexpanded(value)
    return float(small.array.item()) if small.size == 1 and small.array is not None else None


def expand(x: Value, dim: Iterable[int]) -> Value:
    """Broadcasts `x` and `dim` against each other."""
    sizes = broadcast_dims(x.dim, [whole(size) for size in dim])
    if 0 in sizes:
        return empty(sizes, x.dtype)
    if prod(sizes) == x.size:
        return reshape(x, sizes)
    small = unexpanded(x)
    own = _at_rank(small.dim, len(sizes))
    added = everywhere(tuple(size if had == 1 else 1 for size, had in zip(sizes, own, strict=True)))
    operands = {"IN_0": small, "IN_1": small, "IN_2": added}
    return node("POINTWISE", operands, {"OUT_0": x.dtype}, mode="BINARY_SELECT")[0]


def iota(dim: Iterable[int], axis: int) -> Value:
    """Each element's index along `axis`, as INT64."""
    sizes = tuple(map(whole, dim))
    axis = axis_of(axis, len(sizes))
    if 0 in sizes:
        return empty(sizes, DType.INT64)
    line = everywhere(with_size((1,) * len(sizes), axis, sizes[axis]))
    return expand(node("POINTWISE", {"IN_0": line}, {"OUT_0": DType.INT64}, mode="GEN_INDEX", axis=axis)[0], sizes)


def slice_axis(x: Value, axis: int, start: int | None = None, stop: int | None = None, step: int = 1) -> Value:
    """`x[start:stop:step]` along one axis, by Python's rules."""
    axis = axis_of(axis, x.rank)
    if step == 0:
        raise Refused("a slice's step cannot be 0")
    length = x.dim[axis]
    first, end = slice_ends(length, start, stop, step)
    count = -((first - end) // step) if step < 0 else (end - first - 1) // step + 1
    if present(count) <= 0 or x.size == 0:
        return empty(with_size(x.dim, axis, max(count, 0)), x.dtype)
    if step < 0:
        return flip(slice_axis(x, axis, first + (count - 1) * step, first + 1, -step), [axis])
    if count == length:
        return x
    if x.kind == "CONCATENATE" and x.attributes["axis"] == axis and step == 1:
        bounds = pairwise([0, *accumulate(part.dim[axis] for part in x.operands)])
        if part := dict(zip(bounds, x.operands, strict=True)).get((first, end)):
            return part
    if x.unexpanded:
        small = with_rank(x.unexpanded, x.rank)
        small = small if small.dim[axis] == 1 else slice_axis(small, axis, first, end, step)
        return expand(small, with_size(x.dim, axis, count))
    slices = [(first, end) if each == axis else (0, size) for each, size in enumerate(x.dim)]
    steps = with_size((1,) * x.rank, axis, step) if step > 1 else None
    return node("SLICE", {"X": x}, {"Y": x.dtype}, fold=False, slices=slices, slice_strides=steps)[0]


def slice_ends(length: int, start: int | None, stop: int | None, step: int) -> tuple[int, int]:
    """As `slice.indices` finds them. That would lose a Size's expression."""
    first = _position(start, length, step, 0 if step > 0 else length - 1)
    return first, _position(stop, length, step, length if step > 0 else -1)


def _position(given: int | None, length: int, step: int, default: int) -> int:
    if given is None:
        return default
    lowest, highest = (0, length) if step > 0 else (-1, length - 1)
    if varies(length) and abs(present(given)) >= _ENDLESS:
        return highest if given > 0 else lowest
    return largest(whole(given) + length, lowest) if given < 0 else smallest(whole(given), highest)


def alike(view: Value, x: Value) -> Value:
    """The RESHAPE, TRANSPOSE or SLICE that gives `view`, of another tensor with its operand's dims."""
    if view.kind == "TRANSPOSE":
        return transpose(x, view.attributes["permutation"])
    if view.kind == "RESHAPE":
        return reshape(x, view.dim)
    steps = view.attributes.get("slice_strides", [1] * x.rank)
    for axis, ((start, stop), step) in enumerate(zip(view.attributes["slices"], steps, strict=True)):
        x = slice_axis(x, axis, start, stop, step)
    return x


def select(x: Value, axis: int, index: int) -> Value:
    """`x[index]` along one axis, which is dropped."""
    size = x.dim[axis_of(axis, x.rank)]
    if not -size <= index < size:
        raise Refused(f"index {index} is outside an axis of size {size}")
    start = index + size if index < 0 else index
    return squeeze(slice_axis(x, axis, start, start + 1), [axis])


def flip(x: Value, axes: Iterable[int]) -> Value:
    for axis in [axis_of(axis, x.rank) for axis in axes]:
        if x.dim[axis] != 1 and x.size:
            from_end = _integers("SUB", -1, iota([x.dim[axis]], 0))
            (x,) = node("GATHER", {"X": x, "INDEX": from_end}, {"Y": x.dtype}, axis=axis)
    return x


def split(x: Value, axis: int, sizes: Iterable[int]) -> list[Value]:
    bounds = [0, *accumulate(map(whole, sizes))]
    if not happen_equal(bounds[-1], x.dim[axis_of(axis, x.rank)]) or present(bounds) != sorted(present(bounds)):
        raise Refused(f"the parts do not add up to axis {axis} of {list(x.dim)}")
    return [slice_axis(x, axis, start, stop) for start, stop in pairwise(bounds)]


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    dtype = common_type(parts)
    filled = [part for part in parts if part.size]
    if not filled:
        axis = axis_of(axis, parts[0].rank)
        return empty(with_size(parts[0].dim, axis, sum(part.dim[axis] for part in parts)), dtype)
    if len(filled) == 1:
        return filled[0]
    operands = {str(index): part for index, part in enumerate(filled)}
    return node("CONCATENATE", operands, {"Y": dtype}, axis=axis_of(axis, filled[0].rank))[0]


def tile(x: Value, repeats: Sequence[int]) -> Value:
    """As NumPy's."""
    x = with_rank(x, len(repeats))
    for axis, count in enumerate(repeats, x.rank - len(repeats)):
        if x.dim[axis] == 1:
            x = expand(x, with_size(x.dim, axis, count))
        elif count != 1:
            copies = expand(unsqueeze(x, [axis]), (*x.dim[:axis], count, *x.dim[axis:]))
            x = reshape(copies, with_size(x.dim, axis, x.dim[axis] * count))
    return x


def pad_axis(x: Value, axis: int, before: int, after: int, value: float = 0) -> Value:
    none, axis = (0,) * x.rank, axis_of(axis, x.rank)
    return pad(x, with_size(none, axis, before), with_size(none, axis, after), value=value)


def pad(x: Value, before: Sequence[int], after: Sequence[int], mode: str = "constant", value: float = 0) -> Value:
    """As NumPy's, with an amount for each axis. A negative amount crops."""
    if not len(before) == len(after) == x.rank:
        raise Refused(f"the padding does not have one amount for each of {x.rank} axes")
    if not any((*before, *after)):
        return x
    dim = tuple(whole(size + low + high) for size, low, high in zip(x.dim, before, after, strict=True))
    if min(present(dim)) < 0:
        raise Refused(f"the padding crops more than {list(x.dim)} has")
    if 0 in dim or (x.size == 0 and mode == "constant"):
        return expand(constant(value, x.dtype), dim)
    if mode == "constant" and varies(value):  # no attribute can
        is_inside = pad(everywhere(x.dim), before, after)
        operands = {"IN_0": pad(x, before, after), "IN_1": constant(value), "IN_2": is_inside}
        return node("POINTWISE", operands, {"OUT_0": x.dtype}, mode="BINARY_SELECT")[0]
    if mode == "constant":
        if x.dtype is DType.INT64 and float(value) != int(value):
            raise Refused(f"the padding value {value} has more than 53 bits")
        return node("PAD", {"X": x}, {"Y": x.dtype}, pre_padding=before, post_padding=after, value=float(value))[0]
    if mode not in ("reflect", "edge", "wrap") or x.size == 0 or any(amount < 0 for amount in (*before, *after)):
        raise Refused(f"padding of mode {mode} is supported only as reflect, edge or wrap, and without cropping")
    for axis, (low, high) in enumerate(zip(before, after, strict=True)):
        if low or high:
            positions = _folded_back(_integers("SUB", iota([dim[axis]], 0), low), x.dim[axis], mode)
            (x,) = node("GATHER", {"X": x, "INDEX": positions}, {"Y": x.dtype}, axis=axis)
    return x


def _folded_back(positions: Value, length: int, mode: str) -> Value:
    """The element of an axis that each position in its padding repeats."""
    last = length - 1
    if mode == "edge":
        return _integers("MIN", _integers("MAX", positions, 0), last)
    if mode == "wrap":
        return _integers("FLOOR_MOD", positions, length)
    from_last = _integers("SUB", _integers("FLOOR_MOD", positions, 2 * last), last)
    return _integers("SUB", last, _integers("ABS", from_last))


def _integers(mode: str, *operands: Value | int) -> Value:
    ports = {f"IN_{index}": each if isinstance(each, Value) else constant(each) for index, each in enumerate(operands)}
    return node("POINTWISE", ports, {"OUT_0": DType.INT64}, mode=mode)[0]
