"""What the rules ask of a value."""

import math
from collections.abc import Iterator, Mapping

from cudnn_compile.dtypes import DType
from cudnn_compile.importing.values import Value
from cudnn_compile.importing.views import number

Readers = Mapping[Value, int]  # how many nodes and outputs read each value


def is_close(found: float, wanted: float, dtype: DType) -> bool:
    """Whether a constant is the wanted one, after a few roundings to `dtype`."""
    return math.isclose(found, wanted, rel_tol=(2 if dtype.is_16bit else 4) * dtype.roundoff)


def either_way(value: Value, kind: str) -> Iterator[tuple[Value, Value]]:
    """The operands of a commutative node of this kind, in both orders."""
    if value.kind == kind:
        first, second = value.operands
        yield from ((first, second), (second, first))


def is_harmless_cast(value: Value, dtype: DType) -> bool:
    """Whether it converts floats, and rounds no more than a result of `dtype` is rounded anyway."""
    if value.kind != "IDENTITY" or not value.operands[0].dtype.is_float or not value.dtype.is_float:
        return False
    return value.dtype is dtype or value.dtype.size > dtype.size


def uncast(value: Value, dtype: DType) -> Value:
    while is_harmless_cast(value, dtype):
        (value,) = value.operands
    return value


def unwidened(value: Value) -> Value:
    """The same numbers, before any conversion to a wider float."""
    while value.kind == "IDENTITY" and value.dtype.is_float and 2 <= value.operands[0].dtype.size < value.dtype.size:
        if not value.operands[0].dtype.is_float:
            break
        (value,) = value.operands
    return value


def scaled(value: Value) -> tuple[float, Value] | None:
    """The constant and the tensor, if the value is their product and has that tensor's dims."""
    pairs = [(number(constant), x) for constant, x in either_way(value, "MUL")]
    if value.kind == "DIV" and (divisor := number(value.operands[1])):
        pairs.append((1 / divisor, value.operands[0]))
    return next(((factor, x) for factor, x in pairs if factor is not None and x.dim == value.dim), None)


def unscaled(value: Value) -> tuple[float, Value]:
    """The same, for any number of constants."""
    factor = 1.0
    while found := scaled(value):
        factor, value = factor * found[0], found[1]
    return factor, value


def reduced(value: Value, mode: str) -> tuple[Value, tuple[int, ...]] | None:
    """The operand and the axes of a REDUCTION of this mode."""
    if value.kind == "REDUCTION" and value.attributes["mode"] == mode:
        return value.operands[0], tuple(value.attributes["axes"])
    return None
