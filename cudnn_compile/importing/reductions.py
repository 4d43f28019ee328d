"""Functions along axes. `axes` may count from the end, and None means all of them."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing.values import Refused, Value, node
from cudnn_compile.importing.views import axis_of, reshape, slice_axis, squeeze, with_rank

_OF_NOTHING = {"ADD": 0, "NORM1": 0, "NORM2": 0, "AMAX": 0, "MUL": 1, "MUL_NO_ZEROS": 1}


def _axes_of(x: Value, axes: Iterable[int] | None) -> list[int]:
    """As in PyTorch, a tensor of rank 0 takes the axes 0 and -1."""
    listed = range(x.rank) if axes is None else {axis_of(axis, max(x.rank, 1)) for axis in axes}
    return sorted(listed) if x.rank else []


def _of_nothing(mode: str, dtype: DType) -> float:
    if mode in _OF_NOTHING:
        return _OF_NOTHING[mode]
    if dtype.is_float and mode in ("MAX", "MIN", "AVG"):
        return {"MAX": -math.inf, "MIN": math.inf, "AVG": math.nan}[mode]
    if mode not in ("MAX", "MIN"):
        raise Refused(f"{mode} of no elements has no value")
    if dtype is DType.BOOLEAN:
        return mode == "MIN"
    limits = np.iinfo(dtype.array_name)
    return limits.min if mode == "MAX" else limits.max


def reduce(mode: str, x: Value, axes: Iterable[int] | None = None, keepdims: bool = False) -> Value:
    """Any mode of REDUCTION. The result has x's type, or is an INT64 index."""
    reduced = _axes_of(x, axes)
    dtype = DType.INT64 if mode in ("ARGMAX", "ARGMIN") else x.dtype
    dim = tuple(1 if axis in reduced else size for axis, size in enumerate(x.dim))
    if x.size == 0:
        result = ew.full(dim, 0 if 0 in dim else _of_nothing(mode, x.dtype), dtype)
    elif dim == x.dim and mode in ("ADD", "MUL", "MIN", "MAX", "AVG"):
        result = x
    elif mode == "MUL" and dtype.kind in ("int", "uint") and not x.is_literal:  # a REDUCTION would saturate
        result = x
        for axis in reduced:
            result = slice_axis(scan("MUL", result, axis), axis, -1)
    else:
        rows = x if reduced else reshape(x, (x.size, 1))
        # An integer result is truncated, or wraps around, where the node would round it or saturate.
        wide = dtype
        if dtype.kind in ("int", "uint") and mode not in ("MIN", "MAX"):
            wide = DType.DOUBLE if mode in ("AVG", "NORM2") else DType.INT64
        (result,) = node("REDUCTION", {"X": rows}, {"Y": wide}, mode=mode, axes=reduced or [1])
        result = reshape(ew.cast(result, dtype), dim)
    return result if keepdims else squeeze(result, reduced)


def variance(x: Value, axes: Iterable[int] | None, correction: float = 0, keepdims: bool = False) -> Value:
    """The sum of squares about the mean, over the count less `correction`."""
    reduced, wide = _axes_of(x, axes), ew.widened(x)
    centred = ew.sub(wide, reduce("AVG", wide, reduced, keepdims=True))
    squares = ew.mul(centred, centred)
    if correction == 0:
        return ew.cast(reduce("AVG", squares, reduced, keepdims), x.dtype)
    count = math.prod(x.dim[axis] for axis in reduced)
    return ew.cast(ew.div(reduce("ADD", squares, reduced, keepdims), max(0, count - correction)), x.dtype)


def logsumexp(x: Value, axes: Iterable[int] | None, keepdims: bool = False) -> Value:
    reduced, wide = _axes_of(x, axes), ew.widened(x)
    largest = reduce("MAX", wide, reduced, keepdims=True)
    shift = ew.where(ew.is_inf(largest), 0, largest)
    total = reduce("ADD", ew.pointwise("EXP", ew.sub(wide, shift)), reduced, keepdims=True)
    result = ew.cast(ew.add(ew.pointwise("LOG", total), shift), x.dtype)
    return result if keepdims else squeeze(result, reduced)


def scan(mode: str, x: Value, axis: int) -> Value:
    """Any mode of SCAN. An integer result wraps around."""
    if x.rank == 0 or x.size == 0:
        return x
    wide = DType.INT64 if mode in ("ADD", "MUL") and not x.dtype.is_float else x.dtype
    return ew.cast(node("SCAN", {"X": x}, {"Y": wide}, mode=mode, axis=axis_of(axis, x.rank))[0], x.dtype)


cumsum = partial(scan, "ADD")


def softmax(x: Value, axis: int, log: bool = False) -> Value:
    if x.size == 0:
        return x
    rows = with_rank(x, 1)
    (result,) = node("SOFTMAX", {"X": rows}, {"Y": x.dtype}, axis=axis_of(axis, rows.rank), log=log or None)
    return reshape(result, x.dim)
