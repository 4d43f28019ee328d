"""SOFTMAX."""

from collections.abc import Mapping

from cudnn_compile.backends.generated.codegen.centred import Exponentials
from cudnn_compile.backends.generated.codegen.program import Operands, express
from cudnn_compile.backends.generated.codegen.values import Axes, Sum, Value, apply
from cudnn_compile.ops.shapes import collapsed_axes
from cudnn_compile.ops.softmax import ExponentialSum, Softmax


def _below_the_top(x: Value, axes: Axes) -> tuple[Value, Exponentials]:
    """x less its greatest value, and the sum of the exponentials of that."""
    # As part of a multiply-add, x - top would keep the product's rounding error, which is huge under a mask of -1e30.
    x = apply(x.ctype, "unfused({0})", x)
    below = apply(x.ctype, "{0} - {1}", x, Sum(x.ctype, x, axes, "GREATEST"))
    return below, Exponentials(x.ctype, apply(x.ctype, "exponential({0})", below), axes)


@express.register
def _exponential_sum(op: ExponentialSum, operands: Operands) -> Mapping[str, Value]:
    """The maximum that a sweep finds beside the sum is always finite, so TOP tells when that is not so."""
    x, dim = operands["X"], operands.tensors["X"].dim
    axes = tuple(axis - len(dim) for axis in collapsed_axes(dim, operands.tensors["Y"].dim))
    otherwise = "{0} < 0 ? 0 : {0}" if op.is_guarded else "NOT_A_NUMBER"
    _, total = _below_the_top(x, axes)
    return {"Y": apply(x.ctype, f"fabs({{0}}) < INFINITE ? {{1}} : {otherwise}", operands["TOP"], total)}


@express.register
def _softmax(op: Softmax, operands: Operands) -> Mapping[str, Value]:
    ctype, dim = operands.ctype, operands.tensors["X"].dim
    below, total = _below_the_top(operands["X"], (op.axis - len(dim),) if dim[op.axis] > 1 else ())
    if op.log:
        return {"Y": apply(ctype, "{0} - {1}", below, apply(ctype, "log({0})", total))}
    return {"Y": apply(ctype, "{0} * {1}", total.term, apply(ctype, "1 / {0}", total))}
