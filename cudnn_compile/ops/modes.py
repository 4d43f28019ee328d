"""The pointwise modes, one row each. A mode's cuDNN name is `CUDNN_POINTWISE_` and its key.

`cuda` is a format string over the operands `a`, `b`, `c` and the node's attributes; the functions that it calls are
in `backends/generated/include/math.cuh`. `numpy` takes the module `reference.functions` as `m`, then the node's op
and the operands.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Mode:
    arity: int
    meaning: str
    cuda: str
    numpy: Callable[..., Any]
    attributes: tuple[str, ...] = ()
    integer: bool = False  # on integers alone it is exact, and stays integer
    boolean: bool = False  # its result is true or false
    takes_floats: bool = True
    sensitive: tuple[int, ...] = ()  # operands at which it jumps or has a pole, so that rounding can grow unbounded


_RELU = ("relu_lower_clip", "relu_upper_clip", "relu_lower_clip_slope")
_CLIPS = "{relu_lower_clip}, {relu_upper_clip}, {relu_lower_clip_slope}"


def _exact(arity: int, meaning: str, cuda: str, numpy: Callable[..., Any], *sensitive: int) -> Mode:
    return Mode(arity, meaning, cuda, numpy, integer=True, sensitive=sensitive)


def _real(arity: int, meaning: str, cuda: str, numpy: Callable[..., Any], *sensitive: int) -> Mode:
    return Mode(arity, meaning, cuda, numpy, sensitive=sensitive)


def _predicate(arity: int, meaning: str, cuda: str, numpy: Callable[..., Any], *sensitive: int) -> Mode:
    return Mode(arity, meaning, cuda, numpy, integer=True, boolean=True, sensitive=sensitive)


def _on_bits(meaning: str, cuda: str, numpy: Callable[..., Any]) -> Mode:
    return Mode(2, f"{meaning}; integers only", cuda, numpy, integer=True, takes_floats=False)


MODES: dict[str, Mode] = {
    "ADD": _exact(2, "a + b", "plus({a}, {b})", lambda m, op, a, b: m.plus(a, b)),
    "ADD_SQUARE": _exact(2, "a + b^2", "plus_square({a}, {b})", lambda m, op, a, b: m.plus_square(a, b)),
    "SUB": _exact(2, "a - b", "minus({a}, {b})", lambda m, op, a, b: m.minus(a, b)),
    "MUL": _exact(2, "a * b", "times({a}, {b})", lambda m, op, a, b: m.times(a, b)),
    "DIV": _exact(2, "a / b; integers truncate", "divide({a}, {b})", lambda m, op, a, b: m.divide(a, b), 1),
    "MOD": _exact(2, "C's fmod: the sign is a's", "modulo({a}, {b})", lambda m, op, a, b: m.modulo(a, b), 0, 1),
    "FLOOR_MOD": _exact(
        2, "Python's %: the sign is b's", "floor_modulo({a}, {b})", lambda m, op, a, b: m.floor_modulo(a, b), 0, 1
    ),
    "POW": _exact(2, "a to the power b", "power({a}, {b})", lambda m, op, a, b: m.power(a, b), 0),
    "MAX": _exact(2, "the larger; NaN if either is", "maximum({a}, {b})", lambda m, op, a, b: m.maximum(a, b)),
    "MIN": _exact(2, "the smaller; NaN if either is", "minimum({a}, {b})", lambda m, op, a, b: m.minimum(a, b)),
    "ATAN2": _real(2, "the angle of the point (b, a)", "atan2({a}, {b})", lambda m, op, a, b: m.arctan2(a, b), 0, 1),
    "IDENTITY": _exact(1, "a, in the output's type and layout", "{a}", lambda m, op, a: a),
    "ABS": _exact(1, "the magnitude of a", "magnitude({a})", lambda m, op, a: m.magnitude(a)),
    "NEG": _exact(1, "-a", "negated({a})", lambda m, op, a: m.negated(a)),
    "CEIL": _exact(1, "a rounded up", "round_up({a})", lambda m, op, a: m.ceil(a), 0),
    "FLOOR": _exact(1, "a rounded down", "round_down({a})", lambda m, op, a: m.floor(a), 0),
    "RECIPROCAL": _real(1, "1 / a", "1 / {a}", lambda m, op, a: 1 / a, 0),
    "SQRT": _real(1, "the square root of a", "sqrt({a})", lambda m, op, a: m.sqrt(a), 0),
    "RSQRT": _real(1, "1 / sqrt(a)", "rsqrt({a})", lambda m, op, a: 1 / m.sqrt(a), 0),
    "EXP": _real(1, "e to the power a", "exp({a})", lambda m, op, a: m.exp(a), 0),
    "LOG": _real(1, "the natural logarithm of a", "log({a})", lambda m, op, a: m.log(a), 0),
    "SIN": _real(1, "sin(a)", "sin({a})", lambda m, op, a: m.sin(a), 0),
    "COS": _real(1, "cos(a)", "cos({a})", lambda m, op, a: m.cos(a), 0),
    "TAN": _real(1, "tan(a)", "tan({a})", lambda m, op, a: m.tan(a), 0),
    "ERF": _real(1, "erf(a)", "erf({a})", lambda m, op, a: m.erf(a)),
    "RELU_FWD": Mode(
        1,
        "min(a, upper) above `lower`, else lower + slope * (a - lower)",
        f"relu({{a}}, {_CLIPS})",
        lambda m, op, a: m.relu(a, op.relu_lower_clip, op.relu_upper_clip, op.relu_lower_clip_slope),
        _RELU,
    ),
    "RELU_BWD": Mode(
        2,
        "a * slope where b <= lower, 0 where b >= upper, else a",
        f"relu_backward({{a}}, {{b}}, {_CLIPS})",
        lambda m, op, a, b: m.relu_backward(a, b, op.relu_lower_clip, op.relu_upper_clip, op.relu_lower_clip_slope),
        _RELU,
        sensitive=(1,),
    ),
    "TANH_FWD": _real(1, "tanh(a)", "tanh({a})", lambda m, op, a: m.tanh(a)),
    "TANH_BWD": _real(2, "a * tanh'(b)", "{a} * tanh_slope({b})", lambda m, op, a, b: a * 4 * m.sigmoid_slope(2 * b)),
    "SIGMOID_FWD": _real(1, "1 / (1 + exp(-a))", "sigmoid({a})", lambda m, op, a: m.sigmoid(a)),
    "SIGMOID_BWD": _real(2, "a * sigmoid'(b)", "{a} * sigmoid_slope({b})", lambda m, op, a, b: a * m.sigmoid_slope(b)),
    "ELU_FWD": Mode(
        1,
        "a above 0, else alpha * (exp(a) - 1)",
        "{a} > 0 ? {a} : {elu_alpha} * expm1({a})",
        lambda m, op, a: m.where(a > 0, a, op.elu_alpha * m.expm1(a)),
        ("elu_alpha",),
    ),
    "ELU_BWD": Mode(
        2,
        "a * elu'(b)",
        "{b} > 0 ? {a} : {a} * {elu_alpha} * exp({b})",
        lambda m, op, a, b: m.where(b > 0, a, a * op.elu_alpha * m.exp(b)),
        ("elu_alpha",),
        sensitive=(1,),
    ),
    "GELU_FWD": _real(1, "a * the normal CDF of a", "{a} * normal_cdf({a})", lambda m, op, a: a * m.normal_cdf(a)),
    "GELU_BWD": _real(
        2,
        "a * gelu'(b)",
        "{a} * (normal_cdf({b}) + {b} * normal_pdf({b}))",
        lambda m, op, a, b: a * (m.normal_cdf(b) + b * m.normal_pdf(b)),
    ),
    "GELU_APPROX_TANH_FWD": _real(1, "GELU's tanh form", "gelu_tanh({a})", lambda m, op, a: m.gelu_tanh(a)),
    "GELU_APPROX_TANH_BWD": _real(
        2, "a * the tanh form's slope at b", "{a} * gelu_tanh_slope({b})", lambda m, op, a, b: a * m.gelu_tanh_slope(b)
    ),
    "SOFTPLUS_FWD": Mode(
        1,
        "log(1 + exp(beta * a)) / beta",
        "softplus({softplus_beta} * {a}) / {softplus_beta}",
        lambda m, op, a: m.logaddexp(0, op.softplus_beta * a) / op.softplus_beta,
        ("softplus_beta",),
    ),
    "SOFTPLUS_BWD": Mode(
        2,
        "a * sigmoid(beta * b)",
        "{a} * sigmoid({softplus_beta} * {b})",
        lambda m, op, a, b: a * m.sigmoid(op.softplus_beta * b),
        ("softplus_beta",),
    ),
    "SWISH_FWD": Mode(
        1,
        "a * sigmoid(beta * a)",
        "{a} * sigmoid({swish_beta} * {a})",
        lambda m, op, a: a * m.sigmoid(op.swish_beta * a),
        ("swish_beta",),
    ),
    "SWISH_BWD": Mode(
        2,
        "a * swish'(b)",
        "{a} * swish_slope({swish_beta} * {b})",
        lambda m, op, a, b: a * m.swish_slope(op.swish_beta * b),
        ("swish_beta",),
    ),
    "CMP_EQ": _predicate(2, "a == b", "{a} == {b}", lambda m, op, a, b: a == b, 0, 1),
    "CMP_NEQ": _predicate(2, "a != b", "{a} != {b}", lambda m, op, a, b: a != b, 0, 1),
    "CMP_GT": _predicate(2, "a > b", "{a} > {b}", lambda m, op, a, b: a > b, 0, 1),
    "CMP_GE": _predicate(2, "a >= b", "{a} >= {b}", lambda m, op, a, b: a >= b, 0, 1),
    "CMP_LT": _predicate(2, "a < b", "{a} < {b}", lambda m, op, a, b: a < b, 0, 1),
    "CMP_LE": _predicate(2, "a <= b", "{a} <= {b}", lambda m, op, a, b: a <= b, 0, 1),
    "LOGICAL_AND": _predicate(2, "neither is 0", "{a} != 0 && {b} != 0", lambda m, op, a, b: (a != 0) & (b != 0)),
    "LOGICAL_OR": _predicate(2, "either is not 0", "{a} != 0 || {b} != 0", lambda m, op, a, b: (a != 0) | (b != 0)),
    "LOGICAL_NOT": _predicate(1, "a == 0", "{a} == 0", lambda m, op, a: a == 0),
    "BITWISE_AND": _on_bits("the bits that both have", "{a} & {b}", lambda m, op, a, b: a & b),
    "BITWISE_OR": _on_bits("the bits that either has", "{a} | {b}", lambda m, op, a, b: a | b),
    "BITWISE_XOR": _on_bits("the bits in which they differ", "{a} ^ {b}", lambda m, op, a, b: a ^ b),
    "SHIFT_LEFT": _on_bits("a << b", "shift_left({a}, {b})", lambda m, op, a, b: m.shift_left(a, b)),
    "SHIFT_RIGHT": _on_bits("a >> b, with a's sign", "shift_right({a}, {b})", lambda m, op, a, b: m.shift_right(a, b)),
    "WRAPPING_ADD": _on_bits("a + b modulo 2^64", "wrapping_plus({a}, {b})", lambda m, op, a, b: a + b),
    "WRAPPING_SUB": _on_bits("a - b modulo 2^64", "(i64)((u64){a} - {b})", lambda m, op, a, b: a - b),
    "WRAPPING_MUL": _on_bits("a * b modulo 2^64", "wrapping_times({a}, {b})", lambda m, op, a, b: a * b),
    "WRAPPING_POW": _on_bits(
        "a to the power b modulo 2^64", "power<i64, true>({a}, {b})", lambda m, op, a, b: m.wrapping_power(a, b)
    ),
    "BINARY_SELECT": _exact(
        3, "a where c is not 0, else b", "{c} != 0 ? {a} : {b}", lambda m, op, a, b, c: m.where(c != 0, a, b)
    ),
    # Only its operand's shape matters: `a` stands for the coordinate in the CUDA expression.
    "GEN_INDEX": Mode(
        1, "each element's index along `axis`", "{a}", lambda m, op, a: m.index_along(a, op.axis), ("axis",), True
    ),
}
FLOAT_MODES = {name: mode for name, mode in MODES.items() if mode.takes_floats}
