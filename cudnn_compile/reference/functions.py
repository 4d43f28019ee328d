"""The functions that the rows of `ops.modes` call. Each keeps its operands' type: float32, float64 or int64."""

import math
from collections.abc import Callable

import numpy as np

from cudnn_compile.reference.conversion import Array

exp, expm1, log, logaddexp, sqrt = np.exp, np.expm1, np.log, np.logaddexp, np.sqrt
sin, cos, tan, tanh, arctan2 = np.sin, np.cos, np.tan, np.tanh, np.arctan2
maximum, minimum, modulo, floor_modulo, where = np.maximum, np.minimum, np.fmod, np.mod, np.where

# GELU's tanh form is a * sigmoid(_LINEAR * a + _CUBIC * a^3), which does not cancel for negative a.
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _is_integer(a: Array) -> bool:
    return a.dtype.kind == "i"


def saturated(wrapped: Array, estimate: Array) -> Array:
    """An int64 result, clamped to its range where it wrapped around. `estimate` is the same result in float64."""
    limits = np.iinfo(np.int64)
    fits = abs(estimate - wrapped) < 2.0**62
    return where(fits, wrapped, where(estimate < 0, limits.min, limits.max))


def _saturating(function: Callable[..., Array]) -> Callable[..., Array]:
    def apply(*operands: Array) -> Array:
        result = np.asarray(function(*operands))
        if not _is_integer(result):
            return result
        return saturated(result, function(*(operand.astype(np.float64) for operand in operands)))

    return apply


plus, minus, times, negated, magnitude = map(_saturating, (np.add, np.subtract, np.multiply, np.negative, np.abs))
plus_square = _saturating(lambda a, b: a + b * b)


def divide(a: Array, b: Array) -> Array:
    if not _is_integer(a):
        return np.asarray(a / b)
    return where(b == -1, negated(a), (a - modulo(a, b)) // b)


def power(a: Array, b: Array) -> Array:
    if not _is_integer(a):
        return np.asarray(np.power(a, b))
    exponent = where(b < 0, b & 1, b)
    # Past 2^53 a float64 exponent has lost its last bit, which gives the sign.
    estimate = where(exponent & 1, np.sign(a), 1) * np.power(abs(a.astype(np.float64)), exponent)
    return where((b < 0) & (abs(a) != 1), 0, saturated(np.power(a, exponent), estimate))


def wrapping_power(a: Array, b: Array) -> Array:
    return where((b < 0) & (abs(a) != 1), 0, np.power(a, where(b < 0, b & 1, b)))


def shift_left(a: Array, b: Array) -> Array:
    return where((b >= 0) & (b < 64), a << (b & 63), 0)


def shift_right(a: Array, b: Array) -> Array:
    return a >> where((b >= 0) & (b < 64), b, 63)


def ceil(a: Array) -> Array:
    return a if _is_integer(a) else np.ceil(a)


def floor(a: Array) -> Array:
    return a if _is_integer(a) else np.floor(a)


def _each(function: Callable[[float], float], a: Array) -> Array:
    """Applies a function that the C library has and NumPy lacks."""
    return np.fromiter(map(function, a.ravel().data), a.dtype, a.size).reshape(a.shape)


def erf(a: Array) -> Array:
    return _each(math.erf, a)


def normal_cdf(a: Array) -> Array:
    return _each(math.erfc, a * -math.sqrt(0.5)) / 2


def normal_pdf(a: Array) -> Array:
    return np.asarray(exp(a * a / -2) / math.sqrt(2 * math.pi))


def relu(a: Array, lower: float, upper: float, slope: float) -> Array:
    below = lower + slope * (a - lower) if slope else lower
    return where(a <= lower, below, minimum(a, upper))


def relu_backward(dy: Array, x: Array, lower: float, upper: float, slope: float) -> Array:
    return where(x <= lower, dy * slope if slope else 0, where((x >= upper) & (upper < np.inf), 0, dy))


def sigmoid(a: Array) -> Array:
    small = exp(-abs(a))
    return np.asarray(where(a >= 0, 1, small) / (1 + small))


def sigmoid_slope(a: Array) -> Array:
    small = exp(-abs(a))
    return np.asarray(small / (1 + small) ** 2)


def swish_slope(a: Array) -> Array:
    return np.asarray(sigmoid(a) + a * sigmoid_slope(a))


def gelu_tanh(a: Array) -> Array:
    return np.asarray(a * sigmoid(a * (_LINEAR + _CUBIC * a * a)))


def gelu_tanh_slope(a: Array) -> Array:
    inner = a * (_LINEAR + _CUBIC * a * a)
    return np.asarray(sigmoid(inner) + a * sigmoid_slope(inner) * (_LINEAR + 3 * _CUBIC * a * a))


def index_along(a: Array, axis: int) -> Array:
    """Each element's index along `axis`, as int64 in a shape that broadcasts to `a`'s."""
    return np.indices(a.shape, np.int64, sparse=True)[axis]
