"""onnxruntime's own operators for attention and the rotary embedding."""

import math

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, layers, views
from cudnn_compile.importing.onnx.attention import join_heads, split_heads
from cudnn_compile.importing.onnx.calls import Call
from cudnn_compile.importing.onnx.extensions import extends
from cudnn_compile.importing.onnx.runtime_layers import plus
from cudnn_compile.importing.sizes import largest
from cudnn_compile.importing.values import Refused, Value, constant, node

_MASKING = {"num_heads": int, "scale": 0.0, "unidirectional": 0, "mask_filter_value": -10000.0}


@extends("com.microsoft.Attention", **_MASKING, qkv_hidden_sizes=[])
def projected_attention(
    call: Call,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
) -> list[Value]:
    joined = plus(layers.matmul(x, weights), bias)
    q, k, v = views.split(joined, -1, call["qkv_hidden_sizes"] or [joined.dim[-1] // 3] * 3)
    past_k, past_v = (past and views.select(past, 0, half) for half in (0, 1))
    y, k, v = attention(call, q, k, v, None, mask, score_bias, past_k, past_v)
    return [y, views.concatenate([views.unsqueeze(k, [0]), views.unsqueeze(v, [0])], 0)] if call.wants(1) else [y]


@extends("com.microsoft.MultiHeadAttention", **_MASKING)
def attention(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
) -> list[Value]:
    if q.rank != 3 or k.rank not in (3, 4) or (bias and k.rank == 4):
        raise Refused("only a separate query, key and value are supported, and no bias beside split heads")
    if bias:
        q, k, v = map(ew.add, (q, k, v), views.split(bias, 0, [each.dim[-1] for each in (q, k, v)]))
    q, k, v = (x if x.rank == 4 else split_heads(x, call["num_heads"]) for x in (q, k, v))
    if past_k and past_v:
        k, v = views.concatenate([past_k, k], 2), views.concatenate([past_v, v], 2)
    scores = q.dim[2], k.dim[2]
    if mask is not None:
        hidden = constant(call["mask_filter_value"], q.dtype)
        score_bias = plus(ew.where(_seen(mask, q.dim[0], scores), 0, hidden), score_bias)
    if call["unidirectional"]:
        is_past = ew.le(views.iota(scores, 1), ew.add(views.iota(scores, 0), past_k.dim[2] if past_k else 0))
        score_bias = plus(ew.where(is_past, constant(0, q.dtype), -math.inf), score_bias)
    return [join_heads(layers.attention(q, k, v, mask=score_bias, scale=call["scale"] or None)), k, v]


def _seen(mask: Value, batch: int, scores: tuple[int, int]) -> Value:
    """A mask is each sequence's length, a flag for each key, or one for each query and key."""
    if mask.dim == (batch,):
        return ew.lt(views.iota(scores[1:], 0), views.reshape(ew.cast(mask, DType.INT64), (batch, 1, 1, 1)))
    if mask.rank not in (2, 3):
        raise Refused(f"a mask of {list(mask.dim)} is not supported")
    return ew.gt(views.unsqueeze(mask, [1, 2] if mask.rank == 2 else [1]), 0)


@extends("com.microsoft.RotaryEmbedding", interleaved=0, num_heads=0, rotary_embedding_dim=0, scale=1.0)
def rotary_embedding(call: Call, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    if call["scale"] != 1:
        raise Refused("`scale` is not supported")
    heads = x if x.rank == 4 else split_heads(x, call["num_heads"] or x.dim[-1] // (2 * cos.dim[-1]))
    if positions.rank < 2:  # the position of the first token
        positions = ew.add(positions, views.iota((1, heads.dim[2]), 1))
    half = call["rotary_embedding_dim"] // 2 or heads.dim[-1] // 2
    cos, sin = (views.slice_axis(table, 1, 0, half) for table in (cos, sin))
    turned = _rotated(heads, positions, cos, sin, call["interleaved"])
    return turned if x.rank == 4 else join_heads(turned)


def _rotated(x: Value, positions: Value, cos: Value, sin: Value, is_interleaved: bool) -> Value:
    """Turns the first channels of [B, H, S, D]: two for each column of the tables."""
    half = cos.dim[-1]
    cos, sin = (views.unsqueeze(indexing.take(table, positions, 0), [1]) for table in (cos, sin))
    bounds = [(0, 2 * half, 2), (1, 2 * half, 2)] if is_interleaved else [(0, half, 1), (half, 2 * half, 1)]
    a, b = (views.slice_axis(x, -1, *each) for each in bounds)
    parts = [ew.sub(ew.mul(a, cos), ew.mul(b, sin)), ew.add(ew.mul(b, cos), ew.mul(a, sin))]
    if is_interleaved:
        pairs = views.concatenate([views.unsqueeze(part, [-1]) for part in parts], -1)
        parts = [views.reshape(pairs, (*x.dim[:-1], 2 * half))]
    return views.concatenate([*parts, views.slice_axis(x, -1, 2 * half)], -1)


@extends(
    "com.microsoft.GroupQueryAttention",
    num_heads=int,
    kv_num_heads=int,
    scale=0.0,
    softcap=0.0,
    local_window_size=-1,
    do_rotary=0,
    rotary_interleaved=0,
    smooth_softmax=-1,
    causal=1,
)
def grouped_attention(
    call: Call,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    last_keys: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
) -> list[Value]:
    """Causal attention that puts the new keys after each sequence's own in the cache. `last_keys` is where they end."""
    if call["smooth_softmax"] == 1 or not call["causal"]:
        raise Refused("only the ordinary causal softmax is supported")
    heads, shared = call["num_heads"], call["kv_num_heads"]
    if k is None or v is None:
        q, k, v = views.split(split_heads(q, heads + 2 * shared), 1, [heads, shared, shared])
    else:
        q, k, v = split_heads(q, heads), split_heads(k, shared), split_heads(v, shared)
    batch, _, tokens, size = q.dim
    # A prompt that is padded on the right has fewer keys than tokens.
    lengths = ew.maximum(ew.add(ew.cast(views.reshape(last_keys, (batch, 1)), DType.INT64), 1), tokens)
    rows = ew.add(ew.sub(lengths, tokens), views.iota((1, tokens), 1))
    if call["do_rotary"] and cos and sin:
        q, k = (_rotated(x, positions or rows, cos, sin, call["rotary_interleaved"]) for x in (q, k))
    length = call.number("total_sequence_length", total)
    k, v = (_cached(past, new, rows, length) for past, new in ((past_k, k), (past_v, v)))
    (y,) = node(
        "SDPA",
        {"Q": q, "K": k, "V": v, "SEQ_LEN_KV": ew.apply("IDENTITY", [views.reshape(lengths, [batch])], DType.INT32)},
        {"O": q.dtype},
        attn_scale_value=call["scale"] or 1 / math.sqrt(size),
        causal_mask=True,
        left_bound=call["local_window_size"] if call["local_window_size"] > 0 else None,
        diagonal_alignment="BOTTOM_RIGHT",
        softcap=call["softcap"] or None,
    )
    return [join_heads(y), k, v]


def _cached(past: Value | None, new: Value, rows: Value, length: int) -> Value:
    """The cache, lengthened to `length` if it is shorter, with the new rows in it."""
    if past is None:
        return new
    grown = views.pad(past, [0] * 4, [0, 0, largest(length, past.dim[2]) - past.dim[2], 0])
    operands = {"X": grown, "INDEX": views.expand(views.unsqueeze(rows, [1]), new.dim[:3]), "UPDATES": new}
    return node("SCATTER", operands, {"Y": new.dtype}, axis=2, batch_dims=2, mode="REPLACE")[0]
