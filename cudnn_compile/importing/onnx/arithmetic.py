"""Operators that work on each element."""

import functools
import math
from collections.abc import Callable

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing.magnitudes import bound
from cudnn_compile.importing.onnx.calls import Call, as_real, converts
from cudnn_compile.importing.onnx.loading import element_type
from cudnn_compile.importing.values import Refused, Value, constant
from cudnn_compile.importing.views import common_type, expand


def _mode(mode: str) -> Callable[..., Value]:
    return functools.partial(ew.pointwise, mode)


def _wrapping(mode: str) -> Callable[[Value, Value], Value]:
    def compute(a: Value, b: Value) -> Value:
        dtype = common_type([a, b])
        return ew.pointwise(mode, a, b) if dtype.is_float else ew.wrapping(mode, a, b, dtype)

    return compute


def _negated(x: Value) -> Value:
    return ew.neg(x) if x.dtype.is_float else ew.wrapping("SUB", constant(0), x, x.dtype)


def _magnitude(x: Value) -> Value:
    """The lowest integer is its own."""
    if x.dtype.kind != "int" or bound(x) < 2**x.dtype.bits:
        return ew.pointwise("ABS", x)
    return ew.where(ew.lt(x, 0), _negated(x), x)


def _on_bits(mode: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: ew.apply(f"BITWISE_{mode}", [a, b], common_type([a, b]))


def _plain(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda _call, *operands: function(*operands)


def _in_reals(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: ew.cast(function(as_real(x)), x.dtype)


def _folded(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda *operands: functools.reduce(function, operands)


def _other_leg(x: Value) -> Value:
    """sqrt(1 - x^2), without cancellation near 1."""
    return ew.pointwise("SQRT", ew.mul(ew.sub(1.0, x), ew.add(1.0, x)))


def _half_exp(x: Value) -> Value:
    """exp(x) / 2, which is finite a little further than exp(x)."""
    root = ew.pointwise("EXP", ew.mul(x, 0.5))
    return ew.mul(ew.mul(root, 0.5), root)


def _cosh(x: Value) -> Value:
    return ew.add(_half_exp(x), _half_exp(ew.neg(x)))


def _asinh(x: Value) -> Value:
    size = ew.pointwise("ABS", x)
    square = ew.mul(size, size)
    near = ew.log1p(ew.add(size, ew.div(square, ew.add(1.0, ew.pointwise("SQRT", ew.add(square, 1.0))))))
    return ew.mul(ew.sign(x), _logarithmic_tail(size, near))


def _acosh(x: Value) -> Value:
    excess = ew.sub(x, 1.0)
    root = ew.mul(ew.pointwise("SQRT", excess), ew.pointwise("SQRT", ew.add(x, 1.0)))
    return _logarithmic_tail(x, ew.log1p(ew.add(excess, root)))


def _logarithmic_tail(x: Value, near: Value) -> Value:
    """log(2x) where x is so large that asinh and acosh equal it, and their formulas could overflow."""
    return ew.where(ew.gt(x, 1e9), ew.add(ew.pointwise("LOG", x), math.log(2)), near)


WITHOUT_ATTRIBUTES: dict[str, Callable[..., Value]] = {
    "Abs": _magnitude,
    "Acos": _in_reals(lambda x: ew.pointwise("ATAN2", _other_leg(x), x)),
    "Acosh": _in_reals(_acosh),
    "Add": _wrapping("ADD"),
    "And": ew.logical_and,
    "Asin": _in_reals(lambda x: ew.pointwise("ATAN2", x, _other_leg(x))),
    "Asinh": _in_reals(_asinh),
    "Atan": lambda x: ew.pointwise("ATAN2", x, 1.0),
    "Atanh": _in_reals(lambda x: ew.mul(ew.sub(ew.log1p(x), ew.log1p(ew.neg(x))), 0.5)),
    "BitwiseAnd": _on_bits("AND"),
    "BitwiseNot": lambda x: ew.apply("BITWISE_XOR", [x, constant(255 if x.dtype is DType.UINT8 else -1)], x.dtype),
    "BitwiseOr": _on_bits("OR"),
    "BitwiseXor": _on_bits("XOR"),
    "Ceil": _mode("CEIL"),
    "Cos": _mode("COS"),
    "Cosh": _in_reals(_cosh),
    "Div": ew.div,
    "Equal": ew.eq,
    "Erf": lambda x: ew.pointwise("ERF", x) if x.dtype.is_float else _in_reals(_mode("ERF"))(x),
    "Exp": _mode("EXP"),
    "Expm1": _in_reals(ew.expm1),
    "Floor": _mode("FLOOR"),
    "Greater": ew.gt,
    "GreaterOrEqual": ew.ge,
    "Identity": lambda x: x,
    "IsNaN": lambda x: ew.is_nan(ew.widened(x)),
    "Less": ew.lt,
    "LessOrEqual": ew.le,
    "Log": _mode("LOG"),
    "Log1p": _in_reals(ew.log1p),
    "Max": _folded(ew.maximum),
    "Mean": lambda *parts: ew.div(functools.reduce(ew.add, parts), len(parts)),
    "Min": _folded(ew.minimum),
    "Mul": _wrapping("MUL"),
    "Neg": _negated,
    "Not": ew.logical_not,
    "Or": ew.logical_or,
    "Reciprocal": _mode("RECIPROCAL"),
    "Relu": lambda x: ew.pointwise("RELU_FWD", x) if x.dtype.is_float else ew.maximum(x, 0),
    "Round": ew.round_even,
    "Sigmoid": _mode("SIGMOID_FWD"),
    "Sign": ew.sign,
    "Sin": _mode("SIN"),
    "Sinh": _in_reals(lambda x: ew.mul(ew.pointwise("TANH_FWD", x), _cosh(x))),
    "Softplus": _mode("SOFTPLUS_FWD"),
    "Sqrt": _mode("SQRT"),
    "Sub": _wrapping("SUB"),
    "Sum": _folded(ew.add),
    "Tan": _mode("TAN"),
    "Tanh": _mode("TANH_FWD"),
    "Where": ew.where,
    "Xor": ew.logical_xor,
}
for _operator, _function in WITHOUT_ATTRIBUTES.items():
    converts(_operator)(_plain(_function))


@converts("Pow")
def power(_call: Call, base: Value, exponent: Value) -> Value:
    if not base.dtype.is_float and not exponent.dtype.is_float:
        return ew.wrapping("POW", base, exponent, base.dtype)
    if base.dtype.is_float and exponent.size == 1 and exponent.array is not None and exponent.array.item() == 2:
        return expand(ew.mul(base, base), exponent.dim)
    if base.dtype is exponent.dtype:
        return ew.power(base, exponent)
    is_narrow = base.dtype.is_float and exponent.dtype is not DType.DOUBLE
    common = ew.widened(base).dtype if is_narrow else DType.DOUBLE
    return ew.cast(ew.power(ew.cast(base, common), ew.cast(exponent, common)), base.dtype)


@converts("BitShift")
def shift(call: Call, x: Value, count: Value) -> Value:
    mode = call.choice("direction", {"LEFT": "SHIFT_LEFT", "RIGHT": "SHIFT_RIGHT"})
    return ew.narrowed(ew.apply(mode, [x, count], DType.INT64), x.dtype)


@converts("Mod")
def remainder(call: Call, a: Value, b: Value) -> Value:
    return ew.pointwise("MOD" if call["fmod"] else "FLOOR_MOD", a, b)


@converts("Clip")
def clip(call: Call, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    return ew.clip(x, call.get("min", low), call.get("max", high))


@converts("IsInf")
def is_infinite(call: Call, x: Value) -> Value:
    x = ew.widened(x)
    ends = [end for end, side in ((-math.inf, "detect_negative"), (math.inf, "detect_positive")) if call[side]]
    tests = [ew.eq(x, end) for end in ends]
    return functools.reduce(ew.logical_or, tests) if tests else ew.full(x.dim, False, DType.BOOLEAN)


@converts("Cast", "CastLike")
def cast(call: Call, x: Value, like: Value | None = None) -> Value:
    dtype = element_type(call["to"]) if like is None else like.dtype
    check_saturates(call, dtype)
    return ew.cast(x, dtype)


def check_saturates(call: Call, dtype: DType) -> None:
    if dtype.is_fp8 and not call.get("saturate", 1):
        raise Refused("a conversion to FP8 always saturates")


@converts("Elu")
def elu(call: Call, x: Value) -> Value:
    return ew.pointwise("ELU_FWD", x, elu_alpha=call["alpha"])


@converts("Selu")
def selu(call: Call, x: Value) -> Value:
    return ew.mul(ew.pointwise("ELU_FWD", x, elu_alpha=call["alpha"]), call["gamma"])


@converts("LeakyRelu")
def leaky_relu(call: Call, x: Value) -> Value:
    return ew.pointwise("RELU_FWD", x, relu_lower_clip_slope=call["alpha"])


@converts("PRelu")
def parametric_relu(_call: Call, x: Value, slope: Value) -> Value:
    return ew.where(ew.lt(x, 0), ew.mul(x, slope), x)


@converts("HardSigmoid")
def hard_sigmoid(call: Call, x: Value) -> Value:
    return ew.clip(ew.add(ew.mul(x, call["alpha"]), call["beta"]), 0.0, 1.0)


@converts("Gelu")
def gelu(call: Call, x: Value) -> Value:
    return ew.pointwise(call.choice("approximate", {"none": "GELU_FWD", "tanh": "GELU_APPROX_TANH_FWD"}), x)


@converts("Swish")
def swish(call: Call, x: Value) -> Value:
    return ew.pointwise("SWISH_FWD", x, swish_beta=call["alpha"])


@converts("Dropout")
def dropout(call: Call, x: Value, ratio: Value | None = None, training: Value | None = None) -> list[Value]:
    if call.number("training_mode", training) and call.number("ratio", ratio) != 0:
        raise Refused("training mode is not supported")
    return [x, ew.full(x.dim, True, DType.BOOLEAN if call.version >= 10 else x.dtype)]
