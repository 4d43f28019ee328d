"""Products, norms and attention, each kept as one node."""

import math
from collections.abc import Sequence

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing.convolutions import adaptive_pool, conv, conv_transpose, pool, resize
from cudnn_compile.importing.magnitudes import bound
from cudnn_compile.importing.reductions import reduce
from cudnn_compile.importing.sizes import happen_equal, present, varies
from cudnn_compile.importing.values import Refused, Value, constant, node
from cudnn_compile.importing.views import (
    axis_of,
    broadcast_dims,
    common_type,
    expand,
    reshape,
    squeeze,
    transpose,
    unexpanded,
    unsqueeze,
    with_rank,
)

__all__ = [
    "adaptive_pool",
    "attention",
    "batch_norm",
    "conv",
    "conv_transpose",
    "group_norm",
    "layer_norm",
    "linear",
    "matmul",
    "pool",
    "resize",
    "rms_norm",
]


def matmul(a: Value, b: Value) -> Value:
    """As NumPy's."""
    dtype = common_type([a, b])
    if not (a.rank and b.rank) or not happen_equal(a.dim[-1], b.dim[-min(2, b.rank)]):
        raise Refused(f"{list(a.dim)} and {list(b.dim)} cannot be multiplied")
    dim = (*broadcast_dims(a.dim[:-2], b.dim[:-2]), *a.dim[-2:-1], *(b.dim[-1:] if b.rank > 1 else ()))
    if a.size == 0 or b.size == 0:
        return ew.full(dim, 0, dtype)
    operands = {"A": with_rank(a, 2), "B": b if b.rank > 1 else reshape(b, (-1, 1))}
    fits = dtype.is_float or (dtype is DType.INT32 and present(a.dim[-1]) * bound(a) * bound(b) < 2**31)
    wide = dtype if fits else DType.INT64  # an integer sum wraps around
    return reshape(ew.cast(node("MATMUL", operands, {"C": wide})[0], dtype), dim)


def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """`weight` is [out, in]."""
    product = matmul(x, transpose(weight, reversed(range(weight.rank))))
    return product if bias is None else ew.add(product, bias)


def epsilon_for(x: Value, epsilon: float) -> Value:
    return constant(epsilon, DType.DOUBLE if x.dtype is DType.DOUBLE else DType.FLOAT)


def _affine(x: Value, scale: Value | None, bias: Value | None) -> Value:
    x = x if scale is None else ew.mul(x, ew.cast(scale, x.dtype))
    return x if bias is None else ew.add(x, ew.cast(bias, x.dtype))


def _row_norm(tag: str, x: Value, first_axis: int, scale: Value | None, bias: Value | None, epsilon: float) -> Value:
    if x.size == 0:
        return x
    first_axis = axis_of(first_axis, x.rank)
    row = (1,) * first_axis + x.dim[first_axis:]
    if math.prod(row) == 1:  # the node takes the axes to normalize from the sizes that are not 1
        centred = x if tag == "RMS_NORM" else ew.sub(x, x)
        spread = ew.add(reduce("AVG", ew.mul(centred, centred), []), epsilon)
        return _affine(ew.mul(centred, ew.pointwise("RSQRT", spread)), scale, bias)
    if scale is not None and all(broadcast_dims(each.dim, row) == row for each in (scale, bias or scale)):
        operands = {"X": x, "SCALE": expand(scale, row), "BIAS": bias and expand(bias, row)}
        scale = bias = None
    else:
        operands = {"X": reshape(x, (-1, math.prod(row)))}
    (result,) = node(tag, {**operands, "EPSILON": epsilon_for(x, epsilon)}, {"Y": x.dtype}, forward_phase="INFERENCE")
    return _affine(reshape(result, x.dim), scale, bias)


def layer_norm(x: Value, first_axis: int, scale: Value | None, bias: Value | None, epsilon: float) -> Value:
    """Normalizes the axes from `first_axis` on. `scale` and `bias` broadcast to `x`."""
    return _row_norm("LAYER_NORM", x, first_axis, scale, bias, epsilon)


def rms_norm(x: Value, first_axis: int, scale: Value | None, epsilon: float) -> Value:
    return _row_norm("RMS_NORM", x, first_axis, scale, None, epsilon)


def group_norm(x: Value, groups: int, scale: Value | None, bias: Value | None, epsilon: float) -> Value:
    """`scale` and `bias` have an element for each channel."""
    scale, bias = (each and reshape(each, [-1]) for each in (scale, bias))
    operands = {"X": x, "SCALE": scale, "BIAS": scale and bias, "EPSILON": epsilon_for(x, epsilon)}
    (result,) = node("GROUP_NORM", operands, {"Y": x.dtype}, forward_phase="INFERENCE", groups=groups)
    return result if scale else _affine(result, None, bias and reshape(bias, (-1, *(1,) * (x.rank - 2))))


def batch_norm(
    x: Value, mean: Value, variance: Value, scale: Value | None, bias: Value | None, epsilon: float
) -> Value:
    """With the given statistics, as in inference."""
    operands = {
        "SCALE": scale or ew.full(mean.dim, 1, x.dtype),
        "BIAS": bias or ew.full(mean.dim, 0, x.dtype),
        "MEAN": ew.widened(mean),
        "INV_VARIANCE": ew.pointwise("RSQRT", ew.add(ew.widened(variance), epsilon)),
    }
    shaped = {port: reshape(value, [-1]) for port, value in operands.items()}
    return node("BATCHNORM_INFERENCE", {"X": x, **shaped}, {"Y": x.dtype})[0]


def _with_one_batch_axis(x: Value, batch: Sequence[int]) -> Value:
    """[batch..., heads, rows, columns] at rank 4."""
    x = with_rank(x, 3)
    return reshape(expand(x, (*batch, *x.dim[-3:])), (-1, *x.dim[-3:]))


def attention(
    q: Value,
    k: Value,
    v: Value,
    *,
    mask: Value | None = None,
    scale: float | None = None,
    causal: bool = False,
    softcap: float | None = None,
) -> Value:
    """Over [..., heads, rows, size]. `mask` is added, or is True where a key is seen. A row that sees none gives 0."""
    dtype, rank = common_type([q, k, v]), max(q.rank, k.rank, v.rank)
    if min(q.rank, k.rank, v.rank) < 2 or 0 in (q.size, k.size, v.size):
        raise Refused("attention needs operands with two axes or more, and with elements")
    if q.rank == k.rank == v.rank == 3 and varies(q.dim[0]):  # a batch may vary under `ranges`, and heads may not
        q, k, v = (unsqueeze(each, [1]) for each in (q, k, v))
        mask = unsqueeze(mask, [1]) if mask is not None and mask.rank == 3 else mask
        return squeeze(attention(q, k, v, mask=mask, scale=scale, causal=causal, softcap=softcap), [1])
    scale = 1 / math.sqrt(q.dim[-1]) if scale is None else scale
    if scale <= 0:
        q, scale = ew.mul(q, scale), 1.0
    batch = broadcast_dims(q.dim[:-3], k.dim[:-3], v.dim[:-3])
    q, k, v = (_with_one_batch_axis(each, batch) for each in (q, k, v))
    if q.dim[1] == 1:
        q = expand(q, (max(k.dim[1], v.dim[1]), 1, 1))
    if mask is not None:
        mask = unexpanded(mask)
        if mask.dtype is DType.BOOLEAN:
            mask = ew.where(mask, constant(0, dtype), -math.inf)
        if mask.size == 1 and mask.array is not None and mask.array.item() == 0:
            mask = None
        else:
            mask = _with_one_batch_axis(mask, batch if math.prod(mask.dim[:-3]) != 1 else ())
    (result,) = node(
        "SDPA",
        {"Q": q, "K": k, "V": v, "Bias": mask},
        {"O": dtype},
        attn_scale_value=scale,
        causal_mask=causal or None,
        diagonal_alignment="TOP_LEFT" if causal and q.dim[2] != k.dim[2] else None,
        softcap=softcap or None,
    )
    return reshape(result, (*batch, *result.dim[1:])[-rank:])
