"""In evaluation, `nn.TransformerEncoderLayer` is one operator of PyTorch's, which has no decomposition."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1  # PyTorch's code for a mask of [batch, keys]


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_scale: Tensor,
    first_bias: Tensor,
    second_scale: Tensor,
    second_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    visible = None if mask is None else mask == 0  # this operator takes any other number to hide a key
    if visible is not None and mask_type == _KEY_PADDING:
        visible = visible[:, None, None]

    def attend(x: Tensor) -> Tensor:
        q, k, v = functional.linear(x, qkv_weight, qkv_bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, visible)
        return functional.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, up_weight, up_bias)), down_weight, down_bias)

    for block, scale, bias in ((attend, first_scale, first_bias), (feed_forward, second_scale, second_bias)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, bias, eps)
    return x.contiguous()


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer}
