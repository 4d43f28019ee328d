"""Discrete Fourier transforms, as products with tables of sines and cosines. None divides by its length."""

import math

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import layers, views
from cudnn_compile.importing.values import Refused, Value

LONGEST = 4096  # a table then takes 64 MiB


def transform(real: Value, imaginary: Value, axis: int, length: int, count: int, inverse: bool) -> tuple[Value, Value]:
    """The first `count` results of the transform of `length` points. The signal is cut or padded to that many."""
    if length > LONGEST:
        raise Refused(f"its length is over the limit of {LONGEST:,} points")
    is_real, dtype = _is_zero(imaginary), real.dtype
    a, b = (
        ew.widened(views.move_axis(views.slice_axis(part, axis, 0, length), axis, -1)) for part in (real, imaginary)
    )
    cosines, sines = _tables(a.dim[-1], count, length, inverse, a.dtype)
    parts = layers.matmul(a, cosines), layers.matmul(a, sines)
    if not is_real:
        parts = ew.sub(parts[0], layers.matmul(b, sines)), ew.add(parts[1], layers.matmul(b, cosines))
    real, imaginary = (ew.cast(views.move_axis(part, -1, axis), dtype) for part in parts)
    return real, imaginary


def inverse_of_half(real: Value, imaginary: Value, axis: int, length: int) -> Value:
    """The real signal whose spectrum begins with these bins. Each but the two ends stands for its mirror image too."""
    axis = views.axis_of(axis, real.rank)
    real, imaginary = (views.slice_axis(part, axis, 0, length // 2 + 1) for part in (real, imaginary))
    bins = views.iota(views.with_size((1,) * real.rank, axis, real.dim[axis]), axis)
    is_end = ew.logical_or(ew.eq(bins, 0), ew.eq(ew.mul(bins, 2), length))
    copies = ew.cast(ew.where(is_end, 1, 2), real.dtype)
    return transform(ew.mul(real, copies), ew.mul(imaginary, copies), axis, length, length, inverse=True)[0]


def _is_zero(x: Value) -> bool:
    filler = views.unexpanded(x)
    return filler.size == 1 and filler.array is not None and not filler.array.any()


def _tables(rows: int, columns: int, length: int, inverse: bool, dtype: DType) -> tuple[Value, Value]:
    """Whole turns are taken off in integers, so that the angles stay exact."""
    steps = ew.pointwise("MOD", ew.mul(views.iota([rows, 1], 0), views.iota([1, columns], 1)), length)
    angles = ew.mul(ew.div(ew.cast(steps, DType.DOUBLE), length), math.tau if inverse else -math.tau)
    return ew.cast(ew.pointwise("COS", angles), dtype), ew.cast(ew.pointwise("SIN", angles), dtype)
