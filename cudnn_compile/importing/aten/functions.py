"""Converters of mathematical functions and roundings: a pointwise mode, or a formula of several."""

import math
from collections.abc import Callable
from functools import partial

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import views
from cudnn_compile.importing.aten.calls import Call, Operand, as_value, converts, converts_each
from cudnn_compile.importing.values import Refused, Value


def _cosine_of(sine: Value) -> Value:
    return ew.pointwise("SQRT", ew.mul(ew.sub(1.0, sine), ew.add(1.0, sine)))


def _cosh(x: Value) -> Value:
    root = ew.pointwise("EXP", ew.mul(ew.pointwise("ABS", x), 0.5))  # exp(x) would overflow before cosh(x) does
    return ew.add(ew.mul(ew.mul(root, 0.5), root), ew.div(ew.div(0.5, root), root))


def _asinh(x: Value) -> Value:
    """log1p(|x| + x^2 / (1 + sqrt(1 + x^2))), in a form that does not overflow."""
    size = ew.pointwise("ABS", x)
    inverse = ew.div(1.0, size)
    excess = ew.div(size, ew.add(inverse, ew.pointwise("SQRT", ew.add(ew.mul(inverse, inverse), 1.0))))
    is_huge = ew.gt(size, 2.0**30)
    result = ew.where(is_huge, ew.add(ew.pointwise("LOG", size), math.log(2)), ew.log1p(ew.add(size, excess)))
    return ew.where(ew.lt(x, 0.0), ew.neg(result), result)


def _acosh(x: Value) -> Value:
    return _asinh(ew.mul(ew.pointwise("SQRT", ew.sub(x, 1.0)), ew.pointwise("SQRT", ew.add(x, 1.0))))


def _erfc(x: Value) -> Value:
    """1 - erf(x) would cancel in the tail. There it is twice the normal CDF, which is GELU over its argument."""
    t = ew.mul(ew.minimum(x, 30.0), -math.sqrt(2))
    tail = ew.mul(ew.div(ew.pointwise("GELU_FWD", t), t), 2.0)
    return ew.where(ew.gt(x, 0.5), tail, ew.sub(1.0, ew.pointwise("ERF", x)))


def _logarithm(base: int, x: Value) -> Value:
    """A power of the base must give an integer, since models take the floor. The quotient may be a rounding off."""
    quotient = ew.div(ew.pointwise("LOG", ew.cast(x, DType.DOUBLE)), math.log(base))
    if x.dtype is not DType.DOUBLE:
        return quotient
    nearest = ew.round_even(quotient)
    error, size = (ew.pointwise("ABS", each) for each in (ew.sub(quotient, nearest), nearest))
    return ew.where(ew.le(error, ew.mul(size, 2.0**-51)), nearest, quotient)


def _mode(mode: str, call: Call, x: Value) -> Value:
    return ew.pointwise(mode, call.value(x))


def _formula(formula: Callable[[Value], Value], call: Call, x: Value) -> Value:
    return formula(ew.widened(call.value(x)))


def _rounding(rounding: Callable[[Value], Value], call: Call, x: Value) -> Value:
    return rounding(x) if x.dtype.is_float else x


converts_each(
    _mode,
    {
        "cos": "COS",
        "erf": "ERF",
        "exp": "EXP",
        "log": "LOG",
        "reciprocal": "RECIPROCAL",
        "rsqrt": "RSQRT",
        "sigmoid": "SIGMOID_FWD",
        "silu": "SWISH_FWD",
        "sin": "SIN",
        "sqrt": "SQRT",
        "tan": "TAN",
        "tanh": "TANH_FWD",
    },
)
converts_each(
    _formula,
    {
        "acos": lambda x: ew.pointwise("ATAN2", _cosine_of(x), x),
        "acosh": _acosh,
        "asin": lambda x: ew.pointwise("ATAN2", x, _cosine_of(x)),
        "asinh": _asinh,
        "atan": lambda x: ew.pointwise("ATAN2", x, 1.0),
        "atanh": lambda x: ew.mul(ew.sub(ew.log1p(x), ew.log1p(ew.neg(x))), 0.5),
        "cosh": _cosh,
        "erfc": _erfc,
        "exp2": lambda x: ew.power(2.0, x),
        "expm1": ew.expm1,
        "log10": partial(_logarithm, 10),
        "log1p": ew.log1p,
        "log2": partial(_logarithm, 2),
        "sinh": lambda x: ew.mul(ew.pointwise("TANH_FWD", x), _cosh(x)),
    },
)
converts_each(
    _rounding,
    {
        "ceil": partial(ew.pointwise, "CEIL"),
        "floor": partial(ew.pointwise, "FLOOR"),
        "round": ew.round_even,
        "trunc": ew.trunc,
    },
)


@converts("hypot")
def hypotenuse(call: Call, a: Value, b: Value) -> Value:
    """The shorter side is divided by the longer, so that no square overflows."""
    a, b = (ew.pointwise("ABS", ew.widened(call.value(side))) for side in (a, b))
    longer = ew.maximum(a, b)
    ratio = ew.where(ew.eq(longer, 0.0), 0.0, ew.div(ew.minimum(a, b), longer))
    result = ew.mul(longer, ew.pointwise("SQRT", ew.add(ew.mul(ratio, ratio), 1.0)))
    return ew.where(ew.logical_or(ew.is_inf(a), ew.is_inf(b)), math.inf, result)


@converts("round.decimals")
def round_to_decimals(call: Call, x: Value, decimals: int) -> Value:
    up, down = (ew.mul, ew.div) if decimals >= 0 else (ew.div, ew.mul)
    factor = 10.0 ** abs(decimals)
    return down(ew.round_even(up(ew.widened(x), factor)), factor)


@converts("fake_quantize_per_tensor_affine_cachemask")
def fake_quantize(call: Call, x: Value, scale: Operand, zero: Operand, low: int, high: int) -> list[Value]:
    """The nearest value that the integers from `low` to `high` stand for, and where that needed no clipping."""
    inverse = ew.pointwise("RECIPROCAL", as_value(scale, DType.FLOAT))
    levels = ew.add(ew.round_even(ew.mul(ew.cast(x, DType.FLOAT), inverse)), zero)
    is_inside = ew.logical_and(ew.ge(levels, low), ew.le(levels, high))
    return [ew.mul(ew.sub(ew.clip(levels, low, high), zero), scale), is_inside]


@converts("fake_quantize_per_channel_affine_cachemask")
def fake_quantize_by_channel(call: Call, x: Value, scales: Value, zeros: Value, axis: int, *limits: int) -> list[Value]:
    if zeros.dtype.is_float:
        raise Refused("its zero points must be integers")
    dim = views.with_size((1,) * x.rank, views.axis_of(axis, x.rank), -1)
    scale, zero = (views.reshape(ew.cast(each, DType.FLOAT), dim) for each in (scales, zeros))
    return fake_quantize(call, x, scale, zero, *limits)
