"""RMS_NORM, LAYER_NORM and their gradients."""

from collections.abc import Mapping
from math import prod

from cudnn_compile.backends.generated.codegen.program import Operands, express
from cudnn_compile.backends.generated.codegen.values import Axes, Sum, Value, apply, literal
from cudnn_compile.ops.norm import NormBackward, NormForward, normalized_axes


def _axes(operands: Operands) -> tuple[Axes, Axes]:
    """The normalized axes, and the others of size above 1."""
    dim, inner = operands.tensors["X"].dim, normalized_axes({port: t.dim for port, t in operands.tensors.items()})
    outer = [axis for axis, size in enumerate(dim) if size > 1 and axis not in inner]
    return tuple(axis - len(dim) for axis in inner), tuple(axis - len(dim) for axis in outer)


def _mean(term: Value, operands: Operands) -> Value:
    """A true division: the mean of equal terms must be exactly that term, or centring would leave a rest."""
    axes = _axes(operands)[0]
    count = literal(prod(operands.tensors["X"].dim[axis] for axis in axes), term.ctype)
    return apply(term.ctype, f"{{0}} / {count}", Sum(term.ctype, term, axes))


def _mean_product(a: Value, b: Value, operands: Operands) -> Value:
    axes = _axes(operands)[0]
    share = literal(1 / prod(operands.tensors["X"].dim[axis] for axis in axes), a.ctype)
    return apply(a.ctype, f"{{0}} * {share}", Sum(a.ctype, _times(a, b), axes))


def _times(a: Value, b: Value) -> Value:
    return apply(a.ctype, "{0} * {1}", a, b)


def _minus(a: Value, b: Value) -> Value:
    return apply(a.ctype, "{0} - {1}", a, b)


def _scaled(value: Value, operands: Operands) -> Value:
    return _times(value, operands["SCALE"]) if "SCALE" in operands.values else value


@express.register
def _forward(op: NormForward, operands: Operands) -> Mapping[str, Value]:
    x = operands["X"]
    mean = _mean(x, operands)
    x = _minus(x, mean) if op.centred else x
    inverse = apply(x.ctype, "rsqrt({0} + {1})", _mean_product(x, x, operands), operands["EPSILON"])
    y = _scaled(_times(x, inverse), operands)
    if "BIAS" in operands.values:
        y = apply(x.ctype, "{0} + {1}", y, operands["BIAS"])
    return {"Y": y, "MEAN": mean, "INV_VARIANCE": inverse}


@express.register
def _backward(op: NormBackward, operands: Operands) -> Mapping[str, Value]:
    dy, inverse, outer = operands["DY"], operands["INV_VARIANCE"], _axes(operands)[1]
    normal = _times(_minus(operands["X"], operands["MEAN"]) if op.centred else operands["X"], inverse)
    scaled = _scaled(dy, operands)
    along = _mean_product(scaled, normal, operands)
    level = _minus(scaled, _mean(scaled, operands)) if op.centred else scaled

    def over_rows(term: Value) -> Value:
        return Sum(term.ctype, term, outer) if outer else term

    return {
        "DX": apply(dy.ctype, "({0} - {1} * {2}) * {3}", level, normal, along, inverse),
        "DSCALE": over_rows(_times(dy, normal)),
        "DBIAS": over_rows(dy),
    }
