"""Converters of attention and its gradient: the backend's own operators, and those of each of PyTorch's kernels."""

import math
from dataclasses import dataclass
from typing import Any

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import layers, views
from cudnn_compile.importing.aten.calls import Call, converts
from cudnn_compile.importing.values import Refused, Value, constant, node


@dataclass(frozen=True)
class _Attention:
    """Over [B, H, rows, D]. The dropout mask depends on `seed` alone, so that the gradient draws it again."""

    q: Value
    k: Value
    v: Value
    mask: Value | None
    dropout: float
    causal: bool
    scale: float | None
    seed: Value | None = None
    alignment: str = "TOP_LEFT"

    def _operands_and_attributes(self, keeps_mask: bool = False) -> tuple[dict[str, Value | None], dict[str, Any]]:
        scale = 1 / math.sqrt(self.q.dim[-1]) if self.scale is None else self.scale
        if self.q.rank != 4 or scale <= 0 or self.dropout >= 1:
            raise Refused("it needs four axes, a scale above 0 and a dropout probability below 1")
        if self.dropout and self.seed is None:
            raise Refused("its dropout mask is one that only PyTorch's own kernel can draw")
        bias = self.mask if keeps_mask or self.mask is None else views.unexpanded(self.mask)
        if bias is not None and bias.dtype is DType.BOOLEAN:
            bias = ew.where(bias, constant(0, self.q.dtype), -math.inf)
        operands = {"Q": self.q, "K": self.k, "V": self.v, "Bias": bias and views.with_rank(bias, 4)}
        attributes = {"causal_mask": True, "diagonal_alignment": self.alignment} if self.causal else {}
        if self.dropout:
            operands |= {"Seed": self.seed, "Offset": constant(0)}
        return operands, {"attn_scale_value": scale, "dropout_probability": self.dropout or None, **attributes}

    def forward(self, call: Call) -> list[Any]:
        """The result, the log of each softmax's sum, and whatever else the operator has for its gradient's kernel."""
        operands, attributes = self._operands_and_attributes()
        others = [call.unspecified(position) for position in range(2, len(call.node.meta["val"]))]
        if not call.is_read(1) or 0 in call.dim_of(1):
            return [*node("SDPA", operands, {"O": self.q.dtype}, **attributes), call.unspecified(1), *others]
        o, stats = node("SDPA", operands, {"O": self.q.dtype, "Stats": call.dtype_of(1)}, **attributes)
        spare_rows = call.dim_of(1)[2] - stats.dim[2]
        return [o, views.reshape(views.pad(stats, [0] * 4, [0, 0, spare_rows, 0]), call.dim_of(1)), *others]

    def backward(self, do: Value, o: Value, stats: Value, has_mask_gradient: bool = False) -> list[Value]:
        operands, attributes = self._operands_and_attributes(keeps_mask=has_mask_gradient)
        stats = views.reshape(views.slice_axis(stats, 2, 0, o.dim[2]), [*o.dim[:3], 1])
        ports = {"dQ": self.q.dtype, "dK": self.k.dtype, "dV": self.v.dtype}
        if has_mask_gradient and self.mask:
            ports["dBias"] = self.mask.dtype
        return node("SDPA_BWD", {**operands, "O": o, "dO": do, "Stats": stats}, ports, **attributes)


@converts("scaled_dot_product_attention")
def attention(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    *_: Any,
) -> Value:
    if dropout != 0:
        raise Refused("dropout is random: export the model after calling its eval()")
    return layers.attention(q, k, v, mask=mask, scale=scale, causal=causal)


@converts("cudnn_compile::seed")
def fresh_seed(call: Call, device: Any) -> Value:
    seed, draw = call.walk.draw()
    return ew.add(seed, draw)


@converts("cudnn_compile::attention")
def own_attention(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    seed: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> list[Any]:
    return _Attention(q, k, v, mask, dropout, causal, scale, seed).forward(call)


@converts("cudnn_compile::attention_backward")
def own_backward(
    call: Call,
    do: Value,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    seed: Value | None,
    o: Value,
    stats: Value,
    dropout: float,
    causal: bool,
    scale: float | None,
    has_mask_gradient: bool,
) -> list[Any]:
    gradients = _Attention(q, k, v, mask, dropout, causal, scale, seed).backward(do, o, stats, has_mask_gradient)
    return gradients if len(gradients) == 4 else [*gradients, call.unspecified(3)]


@converts("_scaled_dot_product_flash_attention")
def flash(
    call: Call, q: Value, k: Value, v: Value, dropout: float, causal: bool, debug: bool, scale: float | None
) -> list[Any]:
    """FlashAttention alone aligns a causal mask with the last query and key."""
    if debug:
        raise Refused("return_debug_mask is not supported")
    return _Attention(q, k, v, None, dropout, causal, scale, alignment="BOTTOM_RIGHT").forward(call)


@converts("_scaled_dot_product_flash_attention_backward")
def flash_backward(
    call: Call, do: Value, q: Value, k: Value, v: Value, o: Value, stats: Value, *more: Any
) -> list[Value]:
    *_lengths, dropout, causal, _seed, _offset, scale = more
    return _Attention(q, k, v, None, dropout, causal, scale, alignment="BOTTOM_RIGHT").backward(do, o, stats)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def flash_for_cpu(
    call: Call, q: Value, k: Value, v: Value, dropout: float, causal: bool, mask: Value | None, scale: float | None
) -> list[Any]:
    return _Attention(q, k, v, mask, dropout, causal, scale).forward(call)


@converts("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_for_cpu_backward(
    call: Call, do: Value, q: Value, k: Value, v: Value, o: Value, stats: Value, *more: Any
) -> list[Value]:
    dropout, causal, mask, scale = more
    return _Attention(q, k, v, mask, dropout, causal, scale).backward(do, o, stats)


@converts("_scaled_dot_product_efficient_attention")
def efficient(call: Call, q: Value, k: Value, v: Value, mask: Value | None, has_stats: bool, *more: Any) -> list[Any]:
    dropout, causal, scale = more
    return _Attention(q, k, v, mask, dropout, causal, scale).forward(call)


@converts("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(
    call: Call, do: Value, q: Value, k: Value, v: Value, mask: Value | None, o: Value, stats: Value, *more: Any
) -> list[Value]:
    _seed, _offset, dropout, _wanted, causal, scale = more
    return _Attention(q, k, v, mask, dropout, causal, scale).backward(do, o, stats, call.is_read(3))


@converts("_scaled_dot_product_cudnn_attention")
def cudnn(call: Call, q: Value, k: Value, v: Value, mask: Value | None, has_stats: bool, *more: Any) -> list[Any]:
    dropout, causal, debug, scale = more
    if debug:
        raise Refused("return_debug_mask is not supported")
    return _Attention(q, k, v, mask, dropout, causal, scale).forward(call)


@converts("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(
    call: Call, do: Value, q: Value, k: Value, v: Value, o: Value, stats: Value, *more: Any
) -> list[Value]:
    _seed, _offset, mask, *_lengths, dropout, causal, scale = more
    return _Attention(q, k, v, mask, dropout, causal, scale).backward(do, o, stats)
