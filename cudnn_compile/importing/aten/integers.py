"""Integer arithmetic as PyTorch has it: a result that its type cannot hold wraps around. A graph's would saturate."""

from math import inf
from weakref import WeakKeyDictionary

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing.sizes import present
from cudnn_compile.importing.values import Value, constant, known, upstream
from cudnn_compile.ops.indexed import position_ports
from cudnn_compile.ops.magnitudes import largest_result

_bounds: WeakKeyDictionary[Value, float] = WeakKeyDictionary()


def _bound(x: Value) -> float:
    """No element's magnitude is larger. That follows from the types, the constants and the sizes."""
    for each in upstream([x], stop=lambda value: value in _bounds or value.dtype.is_float):
        bound = inf
        if each.is_literal and each.size:
            elements = known(each)
            bound = max(map(abs, present(elements.ravel().tolist() if each.varies else _ends(elements))))
        elif each.source:
            (node,) = each.source.graph.nodes
            operands = {port: _bounds.get(value, inf) for port, value in each.source.inputs.items()}
            if each.port not in position_ports(node.op):
                bound = largest_result(node.op, operands, each.source.graph.dims_at(node))
        _bounds[each] = min(bound, each.dtype.largest + (each.dtype.kind == "int"))
    return _bounds[x]


def _ends(elements: np.ndarray) -> list[int]:
    return [int(elements.min()), int(elements.max())]


def narrowed(x: Value, dtype: DType) -> Value:
    """The low bits of an integer."""
    if x.dtype is dtype:
        return x
    if dtype.kind == "uint":
        return ew.apply("BITWISE_AND", [x, constant(2**dtype.bits - 1)], dtype)
    if _bound(x) < 2**dtype.bits or dtype is DType.INT64:
        return ew.apply("IDENTITY", [x], dtype)
    spare_bits = constant(64 - 8 * dtype.size)
    return ew.apply("SHIFT_RIGHT", [ew.apply("SHIFT_LEFT", [x, spare_bits], DType.INT64), spare_bits], dtype)


def arithmetic(mode: str, a: Value, b: Value, dtype: DType) -> Value:
    """ADD, SUB, MUL or POW. It is the ordinary node wherever that cannot overflow."""
    left, right = _bound(a), _bound(b)
    power = max(left, 1) ** right if mode == "POW" and right <= 64 and left < 2**15 else inf
    bound = {"ADD": left + right, "SUB": left + right, "MUL": left * right, "POW": power}[mode]
    if bound < 2**dtype.bits and dtype.kind == "int":
        return ew.apply(mode, [a, b], dtype)
    return narrowed(ew.apply(mode if bound < 2**63 else f"WRAPPING_{mode}", [a, b], DType.INT64), dtype)
