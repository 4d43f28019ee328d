"""softmax(Q K^T * scale + mask) V, and the masks and repeated heads of any SDPA node."""

import math
from dataclasses import dataclass, field

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import layers, reductions, views
from cudnn_compile.importing.recognizing.activations import less_maximum
from cudnn_compile.importing.recognizing.masks import HIDING, Masks
from cudnn_compile.importing.recognizing.matching import (
    Readers,
    either_way,
    is_harmless_cast,
    scaled,
    unscaled,
    unwidened,
)
from cudnn_compile.importing.values import Refused, Value, constant, known, label, upstream
from cudnn_compile.importing.views import number
from cudnn_compile.ir import Shape

_LARGEST_HEAD = 256  # past it, two products are faster than the kernels that take such a head
_ABSORBING = -(2.0**100)  # a score that is added to this leaves no trace, in FLOAT or DOUBLE
_DEPTH = 16  # the most nodes between the first product and the softmax
_BOUNDS = ("causal_mask", "right_bound", "left_bound", "diagonal_alignment")


@dataclass
class Step:
    """A mask as the model applies it, to scores with these dims that are then multiplied by `factor`."""

    mask: Value
    dim: Shape
    factor: float
    fill: float | None = None  # without it the mask is added; with it, it is true where the scores stay


@dataclass
class Scores:
    product: Value
    scale: float = 1.0
    softcap: float | None = None
    steps: list[Step] = field(default_factory=list)  # in the order that they are applied
    dims: list[Shape] = field(default_factory=list)  # of each tensor on the way


def spelled_out(value: Value, readers: Readers, masks: Masks) -> Value | None:
    if value.kind != "MATMUL" or value.operands[1].depends_on != "inputs":
        return None
    weights, v = value.operands
    softmax, zeroes_empty_rows = _softmax(weights, readers, value.dtype)
    scores = softmax and _scores(softmax.operands[0], readers, value.dtype)
    if not scores or weights.dim[:-2] != value.dim[:-2]:
        return None
    dim = max([weights.dim, *scores.dims], key=len)  # models fold the heads into the batch for some steps
    q_factor, q = _operand(scores.product.operands[0], scores.product.dim, dim, value.dtype)
    k_factor, k = _operand(scores.product.operands[1], scores.product.dim, dim, value.dtype, is_transposed=True)
    v = _batched(v, value.dim, dim)
    scale = scores.scale * q_factor * k_factor
    if not 0 < scale < math.inf or k.depends_on != "inputs" or q.dim[-1] > _LARGEST_HEAD or v.dim[-1] > _LARGEST_HEAD:
        return None
    bias = _bias(scores.steps, dim, value.dtype)
    q = views.expand(q, (*dim[:-1], 1))
    result = layers.attention(q, k, v, mask=bias, scale=scale, softcap=scores.softcap)
    if bias and not zeroes_empty_rows and _may_hide_a_row(bias, dim, masks):
        # The model's softmax gives such a row NaN, and SDPA gives it 0.
        result = ew.add(result, ew.cast(ew.mul(reductions.reduce("MAX", bias, [-1], keepdims=True), 0), result.dtype))
    return views.reshape(result, value.dim)


def _passes_rows_on(value: Value, dtype: DType) -> bool:
    return is_harmless_cast(value, dtype) or (value.kind == "RESHAPE" and value.dim[-2:] == value.operands[0].dim[-2:])


def _softmax(value: Value, readers: Readers, dtype: DType) -> tuple[Value | None, bool]:
    """The softmax that gives these weights, and whether its NaNs are made 0, as exports of PyTorch's attention do."""
    expected, is_zeroed = 1, False
    while readers[value] == expected:
        if value.kind == "SOFTMAX":
            is_over_keys = value.attributes["axis"] == value.rank - 1 and "log" not in value.attributes
            return value if is_over_keys else None, is_zeroed
        if _passes_rows_on(value, dtype):
            expected, (value,) = 1, value.operands
        elif value.kind == "BINARY_SELECT" and number(value.operands[0]) == 0 and _tests_for_nan(*value.operands[1:]):
            expected, is_zeroed, value = 2, True, value.operands[1]
        else:
            break
    return None, False


def _tests_for_nan(x: Value, flags: Value) -> bool:
    return flags.kind == "CMP_NEQ" and all(unwidened(each) is unwidened(x) for each in flags.operands)


def _scores(value: Value, readers: Readers, dtype: DType, factor: float = 1.0, depth: int = 0) -> Scores | None:
    """How a product leads to `value`, which is multiplied by `factor` on its way to the softmax."""
    if depth == 0 and readers[value] == 1 and (x := less_maximum(value, value.rank - 1)) and readers[x] == 2:
        value = x
    elif readers[value] != 1 or depth > _DEPTH or not 0 < factor < math.inf:
        return None

    def before(operand: Value, times: float = 1.0) -> Scores | None:
        fits = operand.dim == value.dim or value.kind == "RESHAPE"
        return _scores(operand, readers, dtype, factor * times, depth + 1) if fits else None

    found = None
    if value.kind == "MATMUL":
        found = Scores(value, factor)
    elif _passes_rows_on(value, dtype):
        found = before(value.operands[0])
    elif product := scaled(value):
        found = before(product[1], product[0])
    elif value.kind == "TANH_FWD":  # factor * tanh(s) is the cap of factor * s
        if (found := before(value.operands[0])) and (found.steps or found.softcap):
            return None
        if found:
            found.softcap = factor
    for operand, mask, fill in _maskings(value):
        if found is None and (found := before(operand)):
            found.steps.append(Step(mask, value.dim, factor, fill))
    if found:
        found.dims.append(value.dim)
    return found


def _maskings(value: Value) -> list[tuple[Value, Value, float | None]]:
    """Each way to read the value as scores, a mask, and what takes the place of a hidden score."""
    if value.kind == "BINARY_SELECT":
        if_true, if_false, flags = value.operands
        if (fill := number(if_false)) is not None:
            return [(if_true, flags, fill)]
        if (fill := number(if_true)) is not None:
            return [(if_false, ew.logical_not(flags), fill)]
    return [(scores, mask, None) for scores, mask in either_way(value, "ADD")]


def _batched(x: Value, used_in: Shape, dim: Shape) -> Value:
    """x broadcasts to the batch axes of `used_in`. The result does to those of `dim`."""
    if used_in[:-2] == dim[:-2] or math.prod(x.dim[:-2]) == 1:
        return x if x.rank <= len(dim) else views.reshape(x, x.dim[-2:])
    x = views.with_rank(x, 2)
    return views.reshape(views.expand(x, (*used_in[:-2], 1, 1)), (*dim[:-2], *x.dim[-2:]))


def _operand(x: Value, used_in: Shape, dim: Shape, dtype: DType, is_transposed: bool = False) -> tuple[float, Value]:
    """Q or K, and the constant that the model multiplies it by."""
    outer, x = unscaled(x)
    middle, x = unscaled(_batched(x, used_in, dim))
    inner, x = unscaled(_transposed(x) if is_transposed else x)
    return outer * middle * inner, unwidened(x) if x.dtype is not dtype else x


def _transposed(x: Value) -> Value:
    """x with its last two axes swapped. An exporter may have done that with the heads folded into the batch."""
    if x.kind == "RESHAPE" and x.operands[0].kind == "TRANSPOSE" and x.operands[0].dim[-2:] == x.dim[-2:]:
        return views.reshape(views.move_axis(x.operands[0], -1, -2), (*x.dim[:-2], x.dim[-1], x.dim[-2]))
    return views.move_axis(x, -1, -2)


def _bias(steps: list[Step], dim: Shape, dtype: DType) -> Value | None:
    """One tensor to add to the scaled scores, in place of the steps."""
    bias = None
    for step in steps:
        mask = _batched(step.mask, step.dim, dim)
        if step.fill is None:
            mask = mask if step.factor == 1 else ew.mul(ew.widened(mask), step.factor)
            bias = mask if bias is None else ew.add(*_in_one_type(bias, mask))
            continue
        fill = step.fill * step.factor
        if not fill <= _ABSORBING:
            if len(steps) > 1 or not fill <= HIDING:
                raise Refused("the scores' fill is too small to stand for a mask")
            fill = _ABSORBING  # as in the model, the scores of a row that is all hidden are equal
        wide = DType.FLOAT if dtype is DType.HALF and fill != -math.inf else dtype
        bias = ew.where(mask, *_in_one_type(bias or constant(0, wide), constant(fill, wide)))
    return bias


def _in_one_type(a: Value, b: Value) -> tuple[Value, Value]:
    wide = a.dtype if a.dtype is b.dtype else DType.DOUBLE if DType.DOUBLE in (a.dtype, b.dtype) else DType.FLOAT
    return ew.cast(a, wide), ew.cast(b, wide)


def _may_hide_a_row(bias: Value, dim: Shape, masks: Masks) -> bool:
    """Whether the bias may be -inf for all of a query's keys. A product or a weight is taken to be finite."""
    band, rest = masks.split(views.with_rank(bias, 2), dim[-2], dim[-1])
    if not band.leaves_no_row_empty(*dim[-2:]):
        return True
    for each in upstream([rest] if rest else [], stop=lambda other: not other.dtype.is_float or other.kind == "MATMUL"):
        if each.kind == "LOG" or (each.source is None and each.depends_on == "inputs"):
            return True
        if each.source is None and not each.varies and np.isinf(known(each).astype(np.float64)).any():
            return True
    return False


def simplify(value: Value, masks: Masks) -> None:
    """Gives an SDPA node, or its gradient, K and V before their heads are repeated, and bounds in place of a mask."""
    source = value.source
    assert source
    ports, attributes = dict(source.inputs), dict(source.attributes)
    if value.kind == "SDPA":
        ports |= {port: _distinct_heads(ports[port]) for port in "KV"}
    is_plain = not any("SEQ_LEN" in port or "Page" in port for port in ports)
    if "Bias" in ports and is_plain and "dBias" not in source.graph.nodes[0].outputs:
        lengths = ports["Q"].dim[2], ports["K"].dim[2]
        band, bias = masks.split(ports.pop("Bias"), *lengths, finds_band=not any(key in attributes for key in _BOUNDS))
        if bias is not None:
            ports["Bias"] = views.with_rank(bias, 4)
        attributes |= band.attributes(*lengths)
    for port, operand in ports.items():
        label(operand, value.name and f"{value.name}.{port.lower()}", value.module)
    source.inputs, source.attributes = ports, attributes


def _distinct_heads(x: Value) -> Value:
    """[B, H, S, D] without the copies of each head that lie next to it."""
    copies = x.operands[0] if x.kind == "RESHAPE" else x
    if copies.unexpanded is None or copies.rank < 4 or (copies.dim[0], *copies.dim[-2:]) != (x.dim[0], *x.dim[2:]):
        return x
    small = views.with_rank(copies.unexpanded, copies.rank)
    if small.dim != views.with_size(copies.dim, copies.rank - 3, 1):
        return x
    return views.reshape(small, views.with_size(x.dim, 1, -1))
