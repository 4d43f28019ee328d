"""Attention, as one SDPA node."""

import functools
import math
from collections.abc import Sequence

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import layers, views
from cudnn_compile.importing.onnx.calls import Call, converts
from cudnn_compile.importing.onnx.loading import TYPE_NUMBERS
from cudnn_compile.importing.sizes import largest
from cudnn_compile.importing.values import Refused, Value


@converts("Attention")
def attention(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
) -> Sequence[Value | None]:
    if (past_k is None) != (past_v is None) or (past_k is not None and lengths is not None):
        raise Refused("`past_key` and `past_value` go together, and not with `nonpad_kv_seqlen`")
    needs_double = call["softmax_precision"] == TYPE_NUMBERS[DType.DOUBLE] and q.dtype is not DType.DOUBLE
    if call.wants(3) or needs_double or v.dtype is not q.dtype:  # the fourth output is the scores, which SDPA never has
        return call.expand()
    has_joined_heads = q.rank == 3
    if has_joined_heads:
        q = split_heads(q, call["q_num_heads"])
        k, v = (split_heads(x, call["kv_num_heads"]) for x in (k, v))
    past = 0
    if past_k is not None and past_v is not None:
        past = past_k.dim[2]
        k, v = views.concatenate([past_k, k], 2), views.concatenate([past_v, v], 2)
    is_top_left = bool(call["is_causal"]) and not past and lengths is None
    seen = _visible(call, (q.dim[2], k.dim[2]), past, lengths, bool(call["is_causal"]) and not is_top_left)
    if mask is not None:
        mask = _widened_mask(mask, k.dim[2], q.dtype)
        if seen is not None:
            seen = ew.logical_and(seen, mask) if mask.dtype is DType.BOOLEAN else ew.where(seen, mask, -math.inf)
    softcap = call["softcap"] if call["softcap"] > 0 else None
    y = layers.attention(
        q, k, v, mask=mask if seen is None else seen, scale=call["scale"], causal=is_top_left, softcap=softcap
    )
    return [join_heads(y) if has_joined_heads else y, k, v]


def join_heads(x: Value) -> Value:
    return views.reshape(views.transpose(x, (0, 2, 1, 3)), (x.dim[0], x.dim[2], -1))


def split_heads(x: Value, heads: int | None) -> Value:
    if heads is None:
        raise Refused("inputs of three axes need `q_num_heads` and `kv_num_heads`")
    return views.transpose(views.reshape(x, (*x.dim[:2], heads, -1)), (0, 2, 1, 3))


def _widened_mask(mask: Value, keys: int, dtype: DType) -> Value:
    """The mask over all keys: it hides those past its end."""
    is_boolean = mask.dtype is DType.BOOLEAN
    missing = [0] * (mask.rank - 1) + [largest(keys - mask.dim[-1], 0)]
    mask = mask if is_boolean else ew.cast(mask, dtype)
    return views.pad(mask, [0] * mask.rank, missing, value=False if is_boolean else -math.inf)


def _visible(call: Call, dim: tuple[int, int], past: int, lengths: Value | None, is_causal: bool) -> Value | None:
    """Which keys each query sees by their positions, or None for all."""
    key, conditions = views.iota(dim, 1), []
    if lengths is None:
        query = ew.add(views.iota(dim, 0), past)
    else:
        lengths = views.reshape(lengths, (-1, 1, 1, 1))
        query = ew.add(views.iota(dim, 0), ew.sub(lengths, dim[0]))
        conditions.append(ew.lt(views.iota((1, dim[1]), 1), lengths))
    if is_causal:
        conditions.append(ew.le(key, query))
    if (left := call.get("left_window_size", -1)) >= 0:
        conditions.append(ew.le(ew.sub(query, key), left))
    if (right := call.get("right_window_size", -1)) >= 0:
        conditions.append(ew.le(ew.sub(key, query), right))
    return functools.reduce(ew.logical_and, conditions) if conditions else None
