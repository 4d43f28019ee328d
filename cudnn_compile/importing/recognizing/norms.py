"""RMS, layer and group norms, with the scale and the bias after them."""

import math
from dataclasses import dataclass, replace

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import layers, views
from cudnn_compile.importing.recognizing.matching import (
    Readers,
    either_way,
    is_close,
    is_harmless_cast,
    reduced,
    uncast,
    unscaled,
    unwidened,
)
from cudnn_compile.importing.sizes import varies
from cudnn_compile.importing.values import Value, node
from cudnn_compile.importing.views import number
from cudnn_compile.ir import Shape

Factors = list[tuple[Value, float]]  # each with its exponent

_EXPONENTS: dict[str | None, tuple[float, ...]] = {
    "MUL": (1, 1),
    "DIV": (1, -1),
    "RECIPROCAL": (-1,),
    "SQRT": (0.5,),
    "RSQRT": (-0.5,),
}
_DEPTH = 8  # of the products that are taken apart


@dataclass(frozen=True)
class Norm:
    x: Value
    axes: tuple[int, ...]  # those that share a mean; with `groups`, all but the first, in that many parts
    epsilon: float
    is_centred: bool
    groups: int | None = None
    scale: Value | None = None
    bias: Value | None = None

    @property
    def parameter_dim(self) -> Shape:
        axes = (1,) if self.groups else self.axes
        return tuple(size if axis in axes else 1 for axis, size in enumerate(self.x.dim))

    def fits(self, parameter: Value) -> bool:
        return views.with_rank(parameter, self.x.rank).dim == self.parameter_dim

    def scaled_by(self, scale: Value) -> "Norm | None":
        forms = [self]
        if self.is_centred and self.axes == tuple(range(2, self.x.rank)):  # an instance norm has a scale a channel
            forms.append(replace(self, groups=self.x.dim[1]))
        return next((replace(form, scale=scale) for form in forms if not form.scale and form.fits(scale)), None)


def norm(value: Value, readers: Readers) -> Value | None:
    if value.kind not in ("ADD", "MUL", "DIV", "IDENTITY", "RESHAPE"):
        return None
    for rest, bias in either_way(value, "ADD"):
        found = _unbiased(rest, readers, value.dtype) if readers[rest] == 1 else None
        if found and found.scale and found.fits(bias):
            return _node(replace(found, bias=bias), value.dtype)
    found = _unbiased(value, readers, value.dtype)
    is_shorter = found and (found.scale or found.groups or value.kind in ("MUL", "DIV"))  # than the nodes that it is
    return _node(found, value.dtype) if found and is_shorter else None


def _node(found: Norm, dtype: DType) -> Value:
    x = unwidened(found.x)
    scale, bias = (each and unwidened(each) for each in (found.scale, found.bias))
    dim = (x.dim[1],) if found.groups else found.parameter_dim
    if scale is None and not found.groups:
        scale = ew.full(dim, 1, x.dtype)  # it says which axes to normalize
    operands = {"X": x, "SCALE": scale and views.reshape(scale, dim), "BIAS": bias and views.reshape(bias, dim)}
    tag = "GROUP_NORM" if found.groups else "LAYER_NORM" if found.is_centred else "RMS_NORM"
    epsilon = layers.epsilon_for(x, found.epsilon)
    return node(tag, {**operands, "EPSILON": epsilon}, {"Y": dtype}, forward_phase="INFERENCE", groups=found.groups)[0]


def _unbiased(value: Value, readers: Readers, dtype: DType, is_reshaped: bool = False) -> Norm | None:
    """The value as a normalized tensor, times at most one scale."""
    factors = _factors(value, readers, dtype)
    for position, (factor, exponent) in enumerate(factors):
        others = factors[:position] + factors[position + 1 :]
        if readers[factor] != 1 and factor is not value:
            continue
        if exponent == -0.5:
            found, others = _spelled_out(factor, others, readers, dtype)
        elif exponent != 1:
            continue
        elif factor.kind == "RESHAPE" and not is_reshaped:
            found = _between_reshapes(factor, readers, dtype)
        else:
            found = _one_node(factor)
        if found and found.x.dim == value.dim and [exponent for _, exponent in others] in ([], [1]):
            return found.scaled_by(others[0][0]) if others else found
    return None


def _factors(value: Value, readers: Readers, dtype: DType, exponent: float = 1, depth: int = 0) -> Factors:
    """Takes products and powers apart, as far as nothing else reads them."""
    powers = _powers(value, dtype) if depth == 0 or (depth <= _DEPTH and readers[value] == 1) else ()
    if not powers:
        return [] if number(value) == 1 else [(value, exponent)]
    parts = zip(value.operands, powers, strict=False)
    return [each for part, power in parts for each in _factors(part, readers, dtype, exponent * power, depth + 1)]


def _powers(value: Value, dtype: DType) -> tuple[float, ...]:
    """The exponent of each operand, if the node is a product of their powers."""
    if value.kind == "POW" and (power := number(value.operands[1])) in (0.5, -0.5, -1):
        return (power,)
    return (1,) if is_harmless_cast(value, dtype) else _EXPONENTS.get(value.kind, ())


def _spelled_out(spread: Value, others: Factors, readers: Readers, dtype: DType) -> tuple[Norm | None, Factors]:
    """The norm whose variance plus epsilon is `spread`, and the factors that are no part of it."""
    for variance, constant in either_way(spread, "ADD"):
        epsilon, mean = number(constant), _mean(variance, dtype)
        if epsilon is None or not epsilon >= 0 or mean is None or readers[variance] != 1:
            continue
        squares, axes = uncast(mean[0], dtype), mean[1]
        is_product = squares.kind == "MUL" and squares.operands[0] is squares.operands[1]
        if not (is_product or (squares.kind == "POW" and number(squares.operands[1]) == 2)):
            continue
        wanted = _centred(squares.operands[0], axes, dtype)
        for factor in others:
            if factor[1] == 1 and _centred(factor[0], axes, dtype) == wanted:
                others.remove(factor)
                return Norm(wanted[0], axes, epsilon, is_centred=wanted[1]), others
    return None, others


def _mean(value: Value, dtype: DType) -> tuple[Value, tuple[int, ...]] | None:
    factor, total = unscaled(uncast(value, dtype))
    if summed := reduced(total, "ADD"):
        count = math.prod(summed[0].dim[axis] for axis in summed[1])
        # In 16 bits, rounding could hide the difference between the count and the count less 1.
        return summed if not varies(count) and is_close(factor * count, 1, DType.FLOAT) else None
    return reduced(total, "AVG") if factor == 1 else None


def _centred(value: Value, axes: tuple[int, ...], dtype: DType) -> tuple[Value, bool]:
    """x and True if the value is x less its mean, and else the value and False."""
    value = uncast(value, dtype)
    if value.kind == "SUB" and (mean := _mean(value.operands[1], dtype)):
        x = uncast(value.operands[0], dtype)
        if (uncast(mean[0], dtype), mean[1]) == (x, axes):
            return x, True
    return value, False


def _between_reshapes(value: Value, readers: Readers, dtype: DType) -> Norm | None:
    (inner,) = value.operands
    found = _unbiased(inner, readers, dtype, is_reshaped=True) if readers[inner] == 1 else None
    return _reshaped(found, value.dim) if found and not (found.scale or found.groups) else None


def _one_node(value: Value) -> Norm | None:
    """A norm without a scale that is one node already."""
    if value.source is None or value.kind not in ("LAYER_NORM", "RMS_NORM", "GROUP_NORM"):
        return None
    ports, epsilon = value.source.inputs, number(value.source.inputs["EPSILON"])
    if value.attributes["forward_phase"] != "INFERENCE" or epsilon is None:
        return None
    if value.kind != "GROUP_NORM":
        axes = tuple(range(1, value.rank))
        return None if "SCALE" in ports else Norm(ports["X"], axes, epsilon, is_centred=value.kind == "LAYER_NORM")
    for port, neutral in (("SCALE", 1), ("BIAS", 0)):
        if port in ports and ((array := ports[port].array) is None or (array != neutral).any()):
            return None
    groups = value.attributes["groups"]
    return Norm(ports["X"], tuple(range(2, value.rank)), epsilon, True, None if groups == value.dim[1] else groups)


def _reshaped(found: Norm, dim: Shape) -> Norm | None:
    """The same norm on its operand with these dims."""
    first = found.x.rank - len(found.axes)
    if found.axes != tuple(range(first, found.x.rank)):
        return None
    rows = math.prod(found.x.dim[:first])
    for axis in reversed(range(len(dim))):
        if math.prod(dim[:axis]) == rows:
            return replace(found, x=views.reshape(found.x, dim), axes=tuple(range(axis, len(dim))))
    groups = rows // dim[0] if dim[1:] else 0
    if found.is_centred and groups and not varies(groups) and groups * dim[0] == rows and dim[1] % groups == 0:
        return replace(found, x=views.reshape(found.x, dim), axes=tuple(range(1, len(dim))), groups=groups)
    return None
