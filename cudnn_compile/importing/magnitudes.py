"""How large an integer tensor can be, which says whether arithmetic on it can overflow."""

from collections.abc import Sequence
from math import inf
from weakref import WeakKeyDictionary

import numpy as np

from cudnn_compile.importing.sizes import present, varies
from cudnn_compile.importing.values import Value, known, upstream
from cudnn_compile.ops.indexed import position_ports
from cudnn_compile.ops.magnitudes import largest_result

_LONG_AXIS = 2**24
_bounds: WeakKeyDictionary[Value, float] = WeakKeyDictionary()


def bound(x: Value) -> float:
    """No element's magnitude is larger. That follows from the types, the constants and the sizes."""
    for each in upstream([x], stop=lambda value: value in _bounds or value.dtype.is_float):
        largest = inf
        if each.is_literal and each.size:
            elements = known(each)
            largest = max(map(abs, _at_most(elements.ravel().tolist()) if each.varies else _ends(elements)))
        elif each.source:
            (node,) = each.source.graph.nodes
            operands = {port: _bounds.get(value, inf) for port, value in each.source.inputs.items()}
            if each.port not in position_ports(node.op):
                dims = {port: _at_most(value.graph_dim) for port, value in each.source.inputs.items()}
                dims[each.port] = _at_most(each.graph_dim)
                largest = largest_result(node.op, operands, {**each.source.graph.dims_at(node), **dims})
        _bounds[each] = min(largest, each.dtype.largest + (each.dtype.kind == "int"))
    return _bounds[x]


def _at_most(numbers: Sequence[int]) -> tuple[int, ...]:
    """The graph is used at other values of the named dimensions too."""
    return tuple(max(abs(present(each)), _LONG_AXIS) if varies(each) else each for each in numbers)


def _ends(elements: np.ndarray) -> list[int]:
    return [int(elements.min()), int(elements.max())]
