"""How large the result of integer arithmetic can be, which decides whether INT32 holds it."""

from collections.abc import Mapping
from math import inf, prod

from cudnn_compile.ir import Operation, Shape, Tensor
from cudnn_compile.ops.convolution import Convolution
from cudnn_compile.ops.experts import MoeRoute
from cudnn_compile.ops.indexed import only_selects
from cudnn_compile.ops.indexing import Pad
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.reduction import Reduction
from cudnn_compile.ops.scan import Scan
from cudnn_compile.sizes import Size, least, most

_NO_LARGER_THAN_AN_OPERAND = {"IDENTITY", "MAX", "MIN", "MOD", "FLOOR_MOD", "CEIL", "FLOOR", "BINARY_SELECT"}


def largest_held(tensor: Tensor) -> float:
    """The largest magnitude of an integer tensor of which only the type, or a constant's value, is known."""
    if tensor.value is not None:
        return max(most(tensor.value), -least(tensor.value)) if isinstance(tensor.value, Size) else abs(tensor.value)
    is_signed = tensor.dtype.kind == "int"  # its lowest value is one further from 0 than its largest
    return tensor.dtype.largest + 1 if is_signed else tensor.dtype.largest


def selects(op: Operation) -> bool:
    """Whether any integer type that holds the operands holds the result."""
    if isinstance(op, Pointwise):
        return op.mode in _NO_LARGER_THAN_AN_OPERAND
    if only_selects(op):
        return not isinstance(op, Pad) or abs(op.value) < 2**31
    return op.pattern == "view" or (isinstance(op, Reduction) and op.mode in ("MIN", "MAX"))


def largest_result(op: Operation, largest: Mapping[str, float], dims: Mapping[str, Shape]) -> float:
    """A bound on the result's magnitude, given one for each input port. Infinity where none is known."""
    dims = {port: tuple(map(most, dim)) for port, dim in dims.items()}
    if isinstance(op, Pointwise):
        return _pointwise(op, largest["IN_0"], largest.get("IN_1", 0), dims["OUT_0"])
    if selects(op):
        return max(*largest.values(), abs(op.value) + 1 if isinstance(op, Pad) else 0)
    if isinstance(op, Matmul):
        return max(dims["A"][-1] * largest["A"] * largest["B"], abs(op.padding_value))
    if isinstance(op, Scan) and op.mode == "ADD":
        return largest["X"] * dims["X"][op.axis]
    if isinstance(op, MoeRoute):
        return prod(dims["Experts"])
    if isinstance(op, Convolution):
        first, second = largest.values()
        return op.terms(dims) * first * second
    if isinstance(op, Reduction) and op.mode in ("ADD", "NORM1", "AMAX"):
        return op.terms(dims) * largest["X"]
    if isinstance(op, Reduction) and op.finds_position:
        return prod(dims["X"]) // prod(dims["Y"]) - 1
    return inf


def _pointwise(op: Pointwise, a: float, b: float, dim: Shape) -> float:
    if selects(op):
        return max(a, b)
    if op.axis is not None:
        return dim[op.axis] - 1
    bounds = {"ADD": a + b, "SUB": a + b, "MUL": a * b, "ADD_SQUARE": a + b * b, "DIV": a, "ABS": a, "NEG": a}
    bounds |= {"SHIFT_RIGHT": a, **dict.fromkeys(("BITWISE_AND", "BITWISE_OR", "BITWISE_XOR"), 2 * max(a, b))}
    return bounds.get(op.mode, inf)
