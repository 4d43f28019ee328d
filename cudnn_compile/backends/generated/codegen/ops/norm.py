"""The norms and their gradients."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from cudnn_compile.backends.generated.codegen.centred import SquaredDeviations
from cudnn_compile.backends.generated.codegen.program import Operands, express
from cudnn_compile.backends.generated.codegen.values import Axes, Sum, Value, apply, literal
from cudnn_compile.ops.norm import Norm, NormBackward, NormForward
from cudnn_compile.ops.shapes import collapsed_axes
from cudnn_compile.sizes import varies


@dataclass(frozen=True)
class Row:
    """The `count` elements that are normalized together."""

    axes: Axes
    count: int

    @classmethod
    def of(cls, op: Norm, operands: Operands) -> "Row":
        dim, axes = operands.tensors["X"].dim, op.axes({port: t.dim for port, t in operands.tensors.items()})
        return cls(tuple(axis - len(dim) for axis in axes), prod(dim[axis] for axis in axes))

    def sum(self, term: Value) -> Sum:
        return Sum(term.ctype, term, self.axes)

    def mean(self, total: Value) -> Value:
        """A true division: the mean of equal terms must be exactly that term, or centring would leave a rest."""
        return apply(total.ctype, f"{{0}} / {literal(self.count, total.ctype)}", total)

    def quick_mean(self, total: Value) -> Value:
        if varies(self.count):
            return self.mean(total)
        return apply(total.ctype, f"{{0}} * {literal(1 / self.count, total.ctype)}", total)


def plus(a: Value, b: Value) -> Value:
    return apply(a.ctype, "{0} + {1}", a, b)


def minus(a: Value, b: Value) -> Value:
    return apply(a.ctype, "{0} - {1}", a, b)


def times(a: Value, b: Value) -> Value:
    return apply(a.ctype, "{0} * {1}", a, b)


def _scaled(value: Value, operands: Operands) -> Value:
    return times(value, operands["SCALE"]) if "SCALE" in operands.values else value


def inverse_deviation(variance: Value, operands: Operands) -> Value:
    return apply(variance.ctype, "rsqrt({0} + {1})", variance, operands["EPSILON"])


def affine(deviation: Value, inverse: Value, operands: Operands) -> Value:
    y = _scaled(times(deviation, inverse), operands)
    return plus(y, operands["BIAS"]) if "BIAS" in operands.values else y


@express.register
def forward(op: NormForward, operands: Operands) -> Mapping[str, Value]:
    """The results include VARIANCE, which is no port."""
    x, row = operands["X"], Row.of(op, operands)
    mean = row.mean(row.sum(x))
    if op.centred:
        x = minus(x, mean)
        if x.ctype == "double":  # the mean's last bit depends on the order of its sum, and a constant row must give 0
            x = minus(x, row.mean(row.sum(x)))
        count = row.sum(apply(x.ctype, "1"))
        variance = row.quick_mean(SquaredDeviations(x.ctype, times(x, x), row.axes, count=count))
    else:
        variance = row.quick_mean(row.sum(times(x, x)))
    inverse = inverse_deviation(variance, operands)
    return {"Y": affine(x, inverse, operands), "MEAN": mean, "VARIANCE": variance, "INV_VARIANCE": inverse}


def _summed(term: Value, axes: Axes) -> Value:
    return Sum(term.ctype, term, axes) if axes else term


@express.register
def backward(op: NormBackward, operands: Operands) -> Mapping[str, Value]:
    dy, inverse, row, dim = operands["DY"], operands["INV_VARIANCE"], Row.of(op, operands), operands.tensors["X"].dim
    normal = times(minus(operands["X"], operands["MEAN"]) if op.centred else operands["X"], inverse)
    scale = operands.tensors.get("SCALE", operands.tensors["X"])
    shared = tuple(axis - len(dim) for axis in collapsed_axes(dim, scale.dim))  # where elements share a SCALE

    # If a row has one SCALE, as in a batch norm, the parameters' gradients are made of the row's own sums.
    has_one_scale = bool(row.axes) and set(row.axes) <= set(shared)
    scaled, factor = (dy, _scaled(inverse, operands)) if has_one_scale else (_scaled(dy, operands), inverse)
    total, along = row.sum(scaled), row.sum(times(scaled, normal))
    level = minus(scaled, row.mean(total)) if op.centred else scaled
    dx = apply(dy.ctype, "({0} - {1} * {2}) * {3}", level, normal, row.quick_mean(along), factor)
    if has_one_scale:
        others = tuple(axis for axis in shared if axis not in row.axes)
        return {"DX": dx, "DSCALE": _summed(along, others), "DBIAS": _summed(total, others)}
    return {"DX": dx, "DSCALE": _summed(times(dy, normal), shared), "DBIAS": _summed(dy, shared)}
