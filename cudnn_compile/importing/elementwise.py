"""Functions of each element, with NumPy's broadcasting. Nothing is promoted: each source has rules of its own."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.importing.magnitudes import bound
from cudnn_compile.importing.sizes import Size, present, whole
from cudnn_compile.importing.values import Refused, Value, constant, empty, node
from cudnn_compile.importing.views import broadcast_dims, common_type, expand, iota, reshape, unexpanded
from cudnn_compile.ops.modes import MODES

Operand = Value | bool | int | float

_MAY_OVERFLOW = ("ADD", "ADD_SQUARE", "SUB", "MUL", "DIV", "POW", "NEG", "ABS")


def apply(mode: str, operands: Iterable[Value], dtype: DType, **attributes: Any) -> Value:
    """One node, whose operands may differ in type. Those that were expanded are read as they were before."""
    values = list(operands)
    dim = broadcast_dims(*(value.dim for value in values))
    if 0 in dim:
        return empty(dim, dtype)
    ports = {f"IN_{index}": unexpanded(value) for index, value in enumerate(values)}
    (result,) = node("POINTWISE", ports, {"OUT_0": dtype}, mode=mode, **attributes)
    return expand(result, dim) if dim else reshape(result, ())


def _type_of(operands: Iterable[Operand]) -> DType:
    listed = list(operands)
    values = [each for each in listed if isinstance(each, Value)]
    return common_type(values) if values else constant(listed).dtype  # type: ignore[arg-type]


def _beside(operand: Operand, dtype: DType, rounded: bool) -> Value:
    """A number as an operand beside tensors of `dtype`. Unless `rounded`, it keeps the bits that arithmetic has."""
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Size):
        return cast(constant(operand), dtype) if dtype.is_float and (rounded or dtype.size >= 4) else constant(operand)
    if dtype.is_float:
        return constant(float(operand), dtype if rounded or dtype is DType.DOUBLE else DType.FLOAT)
    if not (math.isfinite(operand) and operand == int(operand) and -(2**63) <= int(operand) < 2**63):
        raise Refused(f"{operand} is no value of {dtype}")
    return constant(int(operand))


def pointwise(mode: str, *operands: Operand, **attributes: Any) -> Value:
    """Any mode of POINTWISE. The result has the operands' type, or is BOOLEAN."""
    if mode == "BINARY_SELECT":
        return where(operands[2], operands[0], operands[1])
    dtype = _type_of(operands)
    if not (dtype.is_float or MODES[mode].integer):
        raise Refused(f"{mode} takes floats, not {dtype}")
    values = [_beside(each, dtype, rounded=MODES[mode].boolean) for each in operands]
    if MODES[mode].boolean:
        return apply(mode, values, DType.BOOLEAN, **attributes)
    if dtype in (DType.INT8, DType.UINT8) and mode in _MAY_OVERFLOW:
        return cast(apply(mode, values, DType.INT64), dtype)
    return apply(mode, values, dtype, **attributes)


add, sub, mul, div = (partial(pointwise, mode) for mode in ("ADD", "SUB", "MUL", "DIV"))
maximum, minimum, power, neg = (partial(pointwise, mode) for mode in ("MAX", "MIN", "POW", "NEG"))
eq, ne, lt, le, gt, ge = (partial(pointwise, f"CMP_{name}") for name in ("EQ", "NEQ", "LT", "LE", "GT", "GE"))
logical_and, logical_or, logical_not = (partial(pointwise, f"LOGICAL_{name}") for name in ("AND", "OR", "NOT"))


def logical_xor(a: Operand, b: Operand) -> Value:
    return ne(ne(a, 0), ne(b, 0))


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    dtype = _type_of([a, b])
    chooser = cast(condition, DType.BOOLEAN) if isinstance(condition, Value) else constant(bool(condition))
    choices = [_beside(each, dtype, rounded=True) for each in (a, b)]
    choices = [cast(each, dtype) for each in choices]
    if unexpanded(chooser).size == 1 and (fixed := unexpanded(chooser).array) is not None:
        dim = broadcast_dims(chooser.dim, *(each.dim for each in choices))
        return expand(choices[0 if fixed.item() else 1], dim)
    return apply("BINARY_SELECT", [*choices, chooser], dtype)


def cast(x: Value, dtype: DType) -> Value:
    """As in C: a float is truncated to an integer, and an integer wraps around in a narrower type."""
    if x.dtype is dtype:
        return x
    if dtype.kind not in ("int", "uint") or x.dtype is DType.BOOLEAN:
        return apply("IDENTITY", [x], dtype)
    if x.dtype.is_float:
        x = apply("IDENTITY", [trunc(x)], DType.INT64 if dtype.size == 1 else dtype)
    return narrowed(x, dtype)


def narrowed(x: Value, dtype: DType) -> Value:
    """The low bits of an integer."""
    if x.dtype is dtype:
        return x
    if dtype.kind == "uint":
        return apply("BITWISE_AND", [x, constant(2**dtype.bits - 1)], dtype)
    if dtype is DType.INT64 or bound(x) < 2**dtype.bits:
        return apply("IDENTITY", [x], dtype)
    spare_bits = constant(64 - 8 * dtype.size)
    return apply("SHIFT_RIGHT", [apply("SHIFT_LEFT", [x, spare_bits], DType.INT64), spare_bits], dtype)


def wrapping(mode: str, a: Value, b: Value, dtype: DType) -> Value:
    """ADD, SUB, MUL or POW of integers, as models have them: they wrap around, where a graph's would saturate.

    It is the ordinary node wherever that cannot overflow.
    """
    neutral = 1 if mode in ("MUL", "POW") else 0
    if a.dtype is dtype and b.size == 1 and b.array is not None and b.array.item() == neutral:
        return expand(a, b.dim)
    left, right = bound(a), bound(b)
    largest_power = max(left, 1) ** right if mode == "POW" and right <= 64 and left < 2**15 else math.inf
    largest = {"ADD": left + right, "SUB": left + right, "MUL": left * right, "POW": largest_power}[mode]
    if largest < 2**dtype.bits and dtype.kind == "int":
        return apply(mode, [a, b], dtype)
    return narrowed(apply(mode if largest < 2**63 else f"WRAPPING_{mode}", [a, b], DType.INT64), dtype)


def clip(x: Value, low: Operand | None, high: Operand | None) -> Value:
    """Where `low` is above `high`, the result is `high`."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def trunc(x: Value) -> Value:
    return where(lt(x, 0), pointwise("CEIL", x), pointwise("FLOOR", x)) if x.dtype.is_float else x


def widened(x: Value) -> Value:
    """A narrow float as FLOAT, so that a function of several steps rounds only once."""
    return cast(x, DType.FLOAT) if x.dtype.is_float and x.dtype.size < 4 else x


def round_even(x: Value) -> Value:
    """To the nearest whole number, ties to even."""
    if not x.dtype.is_float:
        return x
    wide = widened(x)
    below = pointwise("FLOOR", wide)
    fraction = sub(wide, below)
    is_odd_tie = logical_and(eq(fraction, 0.5), ne(pointwise("MOD", below, 2), 0))
    return cast(where(logical_or(gt(fraction, 0.5), is_odd_tie), pointwise("CEIL", wide), below), x.dtype)


def sign(x: Value) -> Value:
    """NaN stays NaN, as in NumPy."""
    return where(gt(x, 0), 1, x if x.dtype.kind in ("uint", "bool") else where(lt(x, 0), -1, x))


def is_nan(x: Value) -> Value:
    return ne(x, x)


def is_inf(x: Value) -> Value:
    if not x.dtype.is_float:
        return full(x.dim, False, DType.BOOLEAN)
    return eq(pointwise("ABS", widened(x)), math.inf)


def expm1(x: Value) -> Value:
    """exp(x) - 1. Near 0 it is tanh(x / 2) * (exp(x) + 1), which does not cancel."""
    wide = widened(x)
    grown = pointwise("EXP", wide)
    near_zero = mul(pointwise("TANH_FWD", mul(wide, 0.5)), add(grown, 1))
    return cast(where(lt(pointwise("ABS", wide), 1), near_zero, sub(grown, 1)), x.dtype)


def log1p(x: Value) -> Value:
    """log(1 + x). Near 0 it is the series of 2 atanh(x / (2 + x)), since 1 + x would lose x's low bits."""
    wide = widened(x)
    ratio = div(wide, add(wide, 2))
    square = mul(ratio, ratio)
    series: Operand = 0.0
    for exponent in range(17 if x.dtype is DType.DOUBLE else 7, 1, -2):
        series = mul(square, add(series, 2 / exponent) if isinstance(series, Value) else 2 / exponent)
    near_zero = mul(ratio, add(series, 2))
    return cast(where(lt(pointwise("ABS", wide), 0.2), near_zero, pointwise("LOG", add(wide, 1))), x.dtype)


def floor_divide(a: Operand, b: Operand) -> Value:
    """Python's `a // b`."""
    dtype = _type_of([a, b])
    a, b = (widened(each) if isinstance(each, Value) else each for each in (a, b))
    remainder = pointwise("MOD", a, b)
    toward_zero = round_even(div(sub(a, remainder), b)) if dtype.is_float else div(a, b)
    is_negative = lt(b, 0) if isinstance(b, Value) else b < 0
    is_rounded_up = logical_and(ne(remainder, 0), ne(lt(remainder, 0), is_negative))
    quotient = where(is_rounded_up, sub(toward_zero, 1), toward_zero)
    return cast(where(eq(b, 0), div(a, b), quotient) if dtype.is_float else quotient, dtype)


def full(dim: Iterable[int], number: float, dtype: DType) -> Value:
    if isinstance(number, Size):
        return expand(cast(constant(number), dtype), dim)
    return expand(constant(number if dtype.kind not in ("int", "uint") else int(number), dtype), dim)


def arange(start: float, stop: float, step: float = 1, dtype: DType = DType.INT64) -> Value:
    """As NumPy's. With fractions it is computed in DOUBLE, and then converted."""
    if step == 0 or not all(map(math.isfinite, present((start, stop, step)))):
        raise Refused(f"there is no range from {start} to {stop} in steps of {step}")
    if all(isinstance(each, int | np.integer) for each in (start, stop, step)):
        count = -((whole(start) - whole(stop)) // whole(step))
        steps = iota([count if count >= 0 else 0], 0)
    else:
        steps = cast(iota([max(0, math.ceil((stop - start) / step))], 0), DType.DOUBLE)
    steps = steps if step == 1 else mul(steps, step)
    return cast(steps if start == 0 else add(steps, start), dtype)
