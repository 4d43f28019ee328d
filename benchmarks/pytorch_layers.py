"""Views and attention in PyTorch."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.pytorch_ops import Function, Ports, torch_type, translate
from cudnn_compile.ops.attention import Sdpa, half_type
from cudnn_compile.ops.views import Concatenate, Reshape, Slice, Transpose


@translate.register
def _reshape(op: Reshape, ports: Ports) -> Function:
    if op.reshape_mode == "LOGICAL":
        return lambda given: {"Y": given["X"].reshape(op.dim)}
    source, order = ports["X"].axis_order, ports["Y"].axis_order
    dim, back = [op.dim[axis] for axis in order], [order.index(axis) for axis in range(len(order))]
    return lambda given: {"Y": given["X"].permute(source).reshape(dim).permute(back)}


@translate.register
def _transpose(op: Transpose, ports: Ports) -> Function:
    return lambda given: {"Y": given["X"].permute(op.permutation)}


@translate.register
def _slice(op: Slice, ports: Ports) -> Function:
    index = tuple(slice(taken.start, taken.stop, taken.step) for taken in op.ranges)
    return lambda given: {"Y": given["X"][index]}


@translate.register
def _concatenate(op: Concatenate, ports: Ports) -> Function:
    parts = [port for port in ports if port != "Y"]
    return lambda given: {"Y": torch.cat([given[port] for port in parts], op.axis)}


@translate.register
def _attention(op: Sdpa, ports: Ports) -> Function:
    """F.scaled_dot_product_attention, with `is_causal` where that is the whole mask.

    Lengths become a mask. The timed peers have none: see `pytorch_folding`.
    """
    _, heads, queries, _ = ports["Q"].dim
    keys = ports["K"].dim[2]
    constant = ports["Attn_scale"].value if "Attn_scale" in ports else op.attn_scale_value
    is_masked = op.right_bound is not None and not (op.is_bottom_right and queries == 1)
    is_triangle = op.right_bound == 0 and (queries == keys or not op.is_bottom_right)
    is_causal = is_triangle and ports.keys().isdisjoint(("Bias", "SEQ_LEN_Q", "SEQ_LEN_KV"))
    is_grouped = heads > min(ports[port].dim[1] for port in "KV")
    narrow = half_type(ports)

    def mask(given: Mapping[str, Any]) -> Tensor | None:
        def index(*shape: int) -> Tensor:
            return torch.arange(prod(shape), device=q.device).view(shape)

        def used(port: str, most: int) -> Any:
            return given[port].reshape(-1, 1, 1, 1).clamp(0, most) if port in given else most

        q, axes = given["Q"], (("SEQ_LEN_Q", (queries, 1)), ("SEQ_LEN_KV", (1, keys)))
        tests = [index(*shape) < given[port].reshape(-1, 1, 1, 1) for port, shape in axes if port in given]
        if is_masked:
            shift = used("SEQ_LEN_KV", keys) - used("SEQ_LEN_Q", queries) if op.is_bottom_right else 0
            tests.append(index(1, keys) <= index(queries, 1) + op.right_bound + shift)
        visible = None
        for test in tests:
            visible = test if visible is None else visible & test
        if "Bias" not in given:
            return visible
        bias = given["Bias"].to(q.dtype).reshape((1, 1, 1, *given["Bias"].shape)[-4:])
        return bias if visible is None else torch.where(visible, bias, -torch.inf)

    def attention(given: Mapping[str, Any]) -> dict[str, Tensor]:
        q, k, v = (given[port] for port in "QKV")
        q, scale = (q * given["Attn_scale"].squeeze(), 1.0) if "Attn_scale" in given else (q, constant)
        rounds = narrow is not None and q.dtype is torch.float32  # as the reference does, at the declared types
        if not (rounds or "Stats" in ports):
            hidden = None if is_causal else mask(given)
            o = F.scaled_dot_product_attention(q, k, v, hidden, is_causal=is_causal, scale=scale, enable_gqa=is_grouped)
            return {"O": o}
        k, v = (each.repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
        scores = q @ k.mT * scale
        if (hidden := mask(given)) is not None:
            scores = torch.where(hidden, scores, -torch.inf) if hidden.dtype is torch.bool else scores + hidden
        weights = (scores - scores.amax(3, keepdim=True).nan_to_num(neginf=0)).exp()
        total = weights.sum(3, keepdim=True)
        weights = weights.to(torch_type(narrow)).to(q.dtype) if rounds else weights
        return {"O": torch.where(total == 0, 0, weights @ v / total), "Stats": scores.logsumexp(3, keepdim=True)}

    return attention
