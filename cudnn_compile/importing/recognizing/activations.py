"""GELU in both forms, SiLU and softmax."""

import math
from collections import defaultdict

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import reductions
from cudnn_compile.importing.recognizing.matching import (
    Readers,
    either_way,
    is_close,
    is_harmless_cast,
    reduced,
    uncast,
)
from cudnn_compile.importing.values import Value
from cudnn_compile.importing.views import number

Terms = dict[tuple[int, int], float]  # a polynomial in x and a gate: the coefficient of each pair of powers

_ARITHMETIC = ("ADD", "MUL", "DIV", "POW", "IDENTITY")
_DEPTH = 6  # of the arithmetic on either side of the gate
_HALF_OF_ONE_PLUS_GATE = {(1, 0): 0.5, (1, 1): 0.5}
_TANH_SLOPE = math.sqrt(2 / math.pi)
# By the gate's mode: the activation's, and the gate's operand.
_GELUS: dict[str | None, tuple[str, Terms]] = {
    "ERF": ("GELU_FWD", {(1, 0): math.sqrt(0.5)}),
    "TANH_FWD": ("GELU_APPROX_TANH_FWD", {(1, 0): _TANH_SLOPE, (3, 0): 0.044715 * _TANH_SLOPE}),
}


def activation(value: Value, readers: Readers) -> Value | None:
    return _silu(value, readers) or _gelu(value, readers)


def _silu(value: Value, readers: Readers) -> Value | None:
    """x * sigmoid(beta * x), or x / (1 + exp(-beta * x))."""
    forms = [(x, gate, 1.0) for x, gate in either_way(value, "MUL") if gate.kind == "SIGMOID_FWD"]
    if value.kind == "DIV" and readers[value.operands[1]] == 1:
        sums = either_way(value.operands[1], "ADD")
        forms += [(value.operands[0], gate, -1.0) for one, gate in sums if number(one) == 1 and gate.kind == "EXP"]
    for x, gate, sign in forms:
        terms = _terms(gate.operands[0], x, None, value.dtype)
        if readers[gate] == 1 and terms and set(terms) == {(1, 0)} and math.isfinite(beta := sign * terms[1, 0]):
            return ew.pointwise("SWISH_FWD", x, swish_beta=None if beta == 1 else beta)
    return None


def _gelu(value: Value, readers: Readers) -> Value | None:
    """x * (1 + gate) / 2, however the products are ordered."""
    for gate in _nearby(value) if value.kind in ("MUL", "DIV", "ADD") else ():
        if gate.kind in _GELUS and readers[gate] == 1:
            mode, argument = _GELUS[gate.kind]
            for x in _nearby(gate.operands[0]):
                sides = ((gate.operands[0], argument), (value, _HALF_OF_ONE_PLUS_GATE))
                if all(_agree(_terms(side, x, gate, value.dtype), terms, value.dtype) for side, terms in sides):
                    return ew.pointwise(mode, x)
    return None


def _nearby(value: Value) -> list[Value]:
    """The value and the tensors that a little arithmetic makes it from, the nearest first."""
    found, level = {value: None}, [value]
    for _ in range(_DEPTH):
        level = [each for one in level if one.kind in _ARITHMETIC for each in one.operands if each not in found]
        found |= dict.fromkeys(level)
    return [each for each in found if each.dtype.is_float and not each.is_literal]


def _terms(value: Value, x: Value, gate: Value | None, dtype: DType, depth: int = _DEPTH) -> Terms | None:
    """The value as a polynomial, if it is one."""
    if value is x or value is gate:
        return {(int(value is x), int(value is gate)): 1.0}
    if (constant := number(value)) is not None:
        return {(0, 0): constant}
    if depth == 0 or not (value.kind in ("ADD", "MUL", "DIV", "POW", "NEG") or is_harmless_cast(value, dtype)):
        return None
    operands = []
    for operand in value.operands:
        if (terms := _terms(operand, x, gate, dtype, depth - 1)) is None:
            return None
        operands.append(terms)
    a, b, constant = operands[0], operands[-1], number(value.operands[-1])
    if value.kind == "ADD":
        return {powers: a.get(powers, 0) + b.get(powers, 0) for powers in a | b}
    if value.kind == "DIV":
        return _product(a, {(0, 0): 1 / constant}) if constant else None
    if value.kind == "POW":
        return _product(a, a) if constant == 2 else _product(a, _product(a, a)) if constant == 3 else None
    return _product(a, b if value.kind == "MUL" else {(0, 0): -1 if value.kind == "NEG" else 1})


def _product(a: Terms, b: Terms) -> Terms:
    product: Terms = defaultdict(float)
    for (x_left, gate_left), left in a.items():
        for (x_right, gate_right), right in b.items():
            product[x_left + x_right, gate_left + gate_right] += left * right
    return dict(product)


def _agree(found: Terms | None, wanted: Terms, dtype: DType) -> bool:
    if found is None or set(found) != set(wanted):
        return False
    return all(is_close(found[powers], wanted[powers], dtype) for powers in wanted)


def softmax(value: Value, readers: Readers) -> Value | None:
    """Softmax or its logarithm, if the model subtracts the maximum. Otherwise it overflows, unlike SOFTMAX."""
    is_log = value.kind == "SUB"
    if is_log and value.operands[1].kind == "LOG" and readers[value.operands[1]] == 1:
        forms = [(value.operands[0], value.operands[1].operands[0])]
    elif value.kind == "DIV":
        forms = [(value.operands[0], value.operands[1])]
    else:
        forms = [(top, each.operands[0]) for top, each in either_way(value, "MUL") if each.kind == "RECIPROCAL"]
    for top, total in forms:
        if not (summed := reduced(uncast(total, value.dtype), "ADD")) or readers[total] != 1:
            continue
        powers, axes = uncast(summed[0], value.dtype), summed[1]
        if powers.kind != "EXP" or len(axes) != 1 or readers[powers] > (1 if is_log else 2):
            continue
        shifted = powers.operands[0]
        if uncast(top, value.dtype) is (shifted if is_log else powers) and (x := less_maximum(shifted, axes[0])):
            return reductions.softmax(x, axes[0], log=is_log)
    return None


def less_maximum(value: Value, axis: int) -> Value | None:
    """x, if the value is x less its maximum along the axis."""
    is_shifted = value.kind == "SUB" and reduced(value.operands[1], "MAX") == (value.operands[0], (axis,))
    return value.operands[0] if is_shifted else None
