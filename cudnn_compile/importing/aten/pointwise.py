"""Converters of arithmetic, comparisons and logic. Operands are promoted to the type of PyTorch's result."""

from collections.abc import Callable
from functools import partial

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing.aten import routes
from cudnn_compile.importing.aten.calls import Call, Number, Operand, as_value, common_dtype, converts, converts_each
from cudnn_compile.importing.values import Value


def _comparison(compare: Callable[[Value, Value], Value], call: Call, a: Value, b: Operand) -> Value:
    if compare in (ew.ge, ew.eq) and routes.is_past_the_experts(call, a, b):
        return ew.full(a.dim, False, DType.BOOLEAN)
    dtype = common_dtype(a, b)
    return compare(as_value(a, dtype), as_value(b, dtype))


def _logic(combine: Callable[..., Value], call: Call, a: Operand, b: Operand) -> Value:
    return combine(as_value(a, DType.BOOLEAN), as_value(b, DType.BOOLEAN))


def _bitwise(mode: str, call: Call, a: Operand, b: Operand) -> Value:
    if call.dtype is DType.BOOLEAN:
        return _logic(ew.logical_xor if mode == "XOR" else partial(ew.pointwise, f"LOGICAL_{mode}"), call, a, b)
    return ew.apply(f"BITWISE_{mode}", [call.value(a), call.value(b)], call.dtype)


def _shift(direction: str, call: Call, a: Operand, b: Operand) -> Value:
    operands = [call.value(a), call.value(b)]
    if direction == "RIGHT":
        return ew.apply("SHIFT_RIGHT", operands, call.dtype)
    return ew.narrowed(ew.apply("SHIFT_LEFT", operands, DType.INT64), call.dtype)


converts_each(
    _comparison,
    {
        "eq.Tensor eq.Scalar": ew.eq,
        "ne.Tensor ne.Scalar": ew.ne,
        "lt.Tensor lt.Scalar": ew.lt,
        "le.Tensor le.Scalar": ew.le,
        "gt.Tensor gt.Scalar": ew.gt,
        "ge.Tensor ge.Scalar": ew.ge,
    },
)
converts_each(_logic, {"logical_and": ew.logical_and, "logical_or": ew.logical_or, "logical_xor": ew.logical_xor})
converts_each(
    _bitwise,
    {
        "bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor": "AND",
        "bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor": "OR",
        "bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor": "XOR",
    },
)
converts_each(
    _shift,
    {
        "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_left_shift.Scalar_Tensor": "LEFT",
        "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar bitwise_right_shift.Scalar_Tensor": "RIGHT",
        "__lshift__.Tensor __lshift__.Scalar": "LEFT",
        "__rshift__.Tensor __rshift__.Scalar": "RIGHT",
    },
)


def _operands(call: Call, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """Both in the result's type, and at least one of them a Value."""
    return call.promoted(a) if isinstance(b, Value) else call.value(a), call.promoted(b)


def _float_arithmetic(mode: str, call: Call, a: Operand, b: Operand) -> Value:
    """A CPU tensor of rank 0 is a number to PyTorch's kernels, so it too keeps FLOAT's precision beside 16 bits."""
    if not (call.dtype.is_16bit and call.reads_a_wider_number):
        return ew.pointwise(mode, *_operands(call, a, b))
    is_number = [not isinstance(each, Value) or each.rank == 0 for each in (a, b)]
    types = (DType.FLOAT if number else call.dtype for number in is_number)
    return ew.apply(mode, map(as_value, (a, b), types), call.dtype)


def _arithmetic(mode: str, call: Call, a: Operand, b: Operand) -> Value:
    if call.dtype is DType.BOOLEAN:
        return _logic(ew.logical_or if mode == "ADD" else ew.logical_and, call, a, b)
    if call.dtype.is_float:
        return _float_arithmetic(mode, call, a, b)
    return ew.wrapping(mode, call.value(a), call.value(b), call.dtype)


def scaled(call: Call, x: Operand, factor: Number) -> Operand:
    return x if factor == 1 else mul(call, x, factor)


@converts("add.Tensor", "add.Scalar")
def add(call: Call, a: Operand, b: Operand, alpha: Number = 1) -> Value:
    return _arithmetic("ADD", call, a, scaled(call, b, alpha))


@converts("sub.Tensor", "sub.Scalar")
def sub(call: Call, a: Operand, b: Operand, alpha: Number) -> Value:
    return _arithmetic("SUB", call, a, scaled(call, b, alpha))


@converts("mul.Tensor", "mul.Scalar")
def mul(call: Call, a: Operand, b: Operand) -> Value:
    return _arithmetic("MUL", call, a, b)


@converts("prims::fma")
def multiply_add(call: Call, a: Operand, b: Operand, addend: Operand) -> Value:
    """Dynamo writes it for an optimizer's updates."""
    return add(call, mul(call, a, b), addend)


@converts("neg")
def negative(call: Call, x: Value) -> Value:
    return ew.neg(x) if x.dtype.is_float else _arithmetic("SUB", call, 0, x)


@converts("abs")
def magnitude(call: Call, x: Value) -> Value:
    if x.dtype.kind == "int":  # The lowest value stays as it is.
        return ew.maximum(x, negative(call, x))
    return ew.pointwise("ABS", x) if x.dtype.is_float else x


@converts("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def div(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode and (tokens := routes.tokens_of(call, a, b)):
        return tokens
    if rounding_mode is None:
        return _float_arithmetic("DIV", call, a, b)
    a, b = _operands(call, a, b)
    if rounding_mode == "floor":
        return ew.floor_divide(a, b)
    quotient = ew.div(a, b)
    return ew.trunc(quotient) if call.dtype.is_float else quotient


@converts("floor_divide", "floor_divide.Scalar")
def floor_divide(call: Call, a: Operand, b: Operand) -> Value:
    return div(call, a, b, "floor")


@converts("fmod.Tensor", "fmod.Scalar")
def fmod(call: Call, a: Value, b: Operand) -> Value:
    return ew.pointwise("MOD", call.value(a), call.value(b))


@converts("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
def remainder(call: Call, a: Operand, b: Operand) -> Value:
    return ew.pointwise("FLOOR_MOD", call.value(a), call.value(b))


@converts("pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar")
def power(call: Call, a: Operand, b: Operand) -> Value:
    if not isinstance(b, Value) and b in (0.5, -0.5):  # As in PyTorch, -inf then gives NaN.
        return ew.pointwise("SQRT" if b == 0.5 else "RSQRT", call.value(a))
    if not isinstance(b, Value) and b in (1, 2, 3) and call.dtype.is_float:  # A power costs dozens of products.
        base = result = call.value(a)
        for count in range(2, int(b) + 1):
            result = ew.apply("MUL", [result, base], base.dtype if count == b or base.dtype.size > 2 else DType.FLOAT)
        return result
    if not isinstance(b, Value) and b in (-1, -2) and call.dtype.is_float:
        return ew.pointwise("RECIPROCAL", call.value(power(call, a, -b)))
    if call.dtype is DType.BOOLEAN:
        return ew.logical_or(call.value(a), ew.logical_not(call.value(b)))
    return _arithmetic("POW", call, a, b)


@converts("atan2")
def atan2(call: Call, a: Value, b: Value) -> Value:
    return ew.pointwise("ATAN2", call.value(a), call.value(b))


@converts("maximum")
def maximum(call: Call, a: Value, b: Value) -> Value:
    return (ew.logical_or if call.dtype is DType.BOOLEAN else ew.maximum)(call.value(a), call.value(b))


@converts("minimum")
def minimum(call: Call, a: Value, b: Value) -> Value:
    return (ew.logical_and if call.dtype is DType.BOOLEAN else ew.minimum)(call.value(a), call.value(b))


@converts("clamp", "clamp.Tensor")
def clamp(call: Call, x: Value, low: Operand | None, high: Operand | None) -> Value:
    return ew.clip(call.value(x), *(None if bound is None else call.promoted(bound) for bound in (low, high)))


@converts("where.self")
def where(call: Call, condition: Value, a: Value, b: Value) -> Value:
    return ew.where(ew.cast(condition, DType.BOOLEAN), call.value(a), call.value(b))


@converts("logical_not")
def logical_not(call: Call, x: Value) -> Value:
    return ew.logical_not(ew.cast(x, DType.BOOLEAN))


@converts("bitwise_not")
def bitwise_not(call: Call, x: Value) -> Value:
    return ew.logical_not(x) if x.dtype is DType.BOOLEAN else _bitwise("XOR", call, x, -1)


@converts("sign")
def sign(call: Call, x: Value) -> Value:
    """NaN gives 0."""
    if x.dtype is DType.BOOLEAN:
        return x
    return ew.sub(call.value(ew.gt(x, 0)), call.value(ew.lt(x, 0)))


@converts("isnan")
def is_nan(call: Call, x: Value) -> Value:
    return ew.is_nan(x) if x.dtype.is_float else ew.full(x.dim, False, DType.BOOLEAN)


@converts("isinf")
def is_inf(call: Call, x: Value) -> Value:
    return ew.is_inf(x) if x.dtype.is_float else ew.full(x.dim, False, DType.BOOLEAN)


@converts("signbit")
def sign_bit(call: Call, x: Value) -> Value:
    """It is set in -0, whose reciprocal is negative. A graph does not keep the sign of a NaN."""
    if not x.dtype.is_float:
        return ew.lt(x, 0)
    return ew.logical_or(ew.lt(x, 0.0), ew.lt(ew.pointwise("RECIPROCAL", x), 0.0))


@converts("copysign.Tensor", "copysign.Scalar")
def copy_sign(call: Call, a: Value, b: Operand) -> Value:
    size = ew.pointwise("ABS", call.value(a))
    return ew.where(sign_bit(call, call.value(b)), ew.neg(size), size)


def _ignoring_nan(extreme: Callable[[Call, Value, Value], Value], call: Call, a: Value, b: Value) -> Value:
    a, b = call.value(a), call.value(b)
    return ew.where(ew.is_nan(a), b, ew.where(ew.is_nan(b), a, extreme(call, a, b)))


converts_each(_ignoring_nan, {"fmax": maximum, "fmin": minimum})
