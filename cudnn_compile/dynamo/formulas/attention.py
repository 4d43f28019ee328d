"""`softmax(Q @ K^T) @ V`, with constant scales, then masks that are added or filled in, and dropout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from cudnn_compile.dynamo import whole_ops
from cudnn_compile.dynamo.formulas import nodes
from cudnn_compile.dynamo.formulas.nodes import argument, example, operator_name
from cudnn_compile.importing.recognizing.masks import HIDING

_PRODUCTS = ("matmul", "bmm")
_LARGEST_HEAD = 256
_ABSORBED_SCORE = 32  # a mask whose rounding is this coarse leaves nothing of the scores

# A tensor; the number that is filled in where it is true, or None if it is added; and the scores' type after that.
Mask = tuple[Any, float | None, torch.dtype]


@dataclass
class _Scores:
    product: Node
    scale: float = 1.0
    masks: list[Mask] = field(default_factory=list)


def replace(graph: Graph) -> None:
    for node in list(graph.nodes):
        if operator_name(node) != "softmax" or not nodes.is_trained(node) or not node.args:
            continue
        if argument(node, 1, "dim") not in (-1, example(node).ndim - 1):
            continue
        scores, weighted = _scores(node.args[0]), _weighted_sum(node)
        if scores and weighted:
            result, dropout = weighted
            operands, dtype = (*scores.product.args, result.args[1]), example(result).dtype
            if dtype == example(scores.product).dtype and _fit(operands, scores.masks):
                is_joined = example(result).ndim == 4 and all(map(whole_ops.joins_heads, result.users))
                settings = dtype, scores.scale, dropout, is_joined
                nodes.put_in_place_of(result, _attention, *operands, scores.masks, *settings)


def _is_product(node: Node) -> bool:
    return operator_name(node) in _PRODUCTS and len(node.args) == 2 and not node.kwargs


def _scores(node: Any) -> _Scores | None:
    if not nodes.is_trained(node) or len(node.users) > 1:
        return None
    if _is_product(node):
        return _Scores(node)
    if nodes.is_cast(node):
        return _scores(node.args[0])
    name, args = operator_name(node), node.args
    if node.kwargs or len(args) != (3 if name == "masked_fill" else 2):
        return None
    for inner, other in [args[:2], *([args[::-1]] if name in ("add", "mul") else [])]:
        if name not in ("add", "mul", "div", "truediv", "masked_fill") or inner is other:
            break
        if not (found := _scores(inner)) or example(inner).shape != example(node).shape:
            continue
        if found.masks and found.masks[-1][1] not in (None, -math.inf):  # it would show in a row that is all filled in
            return None
        if name == "add" and nodes.is_narrow_float(other):
            found.masks.append((other, None, example(node).dtype))
        elif name == "masked_fill" and isinstance(args[2], int | float) and args[2] <= HIDING:
            found.masks.append((other, args[2], example(node).dtype))
        elif name not in ("add", "masked_fill") and isinstance(other, int | float) and other > 0 and not found.masks:
            found.scale *= other if name == "mul" else 1 / other
        else:
            return None
        return found
    return None


def _weighted_sum(node: Node) -> tuple[Node, float] | None:
    """The product of the probabilities with V, and the dropout before it."""
    dropout = 0.0
    while (user := nodes.only_user(node)) and user.args[:1] == (node,) and node not in user.args[1:]:
        if _is_product(user):
            return user, dropout
        if user.target is torch.nn.functional.dropout and not dropout:
            dropout = argument(user, 1, "p", 0.5) if argument(user, 2, "training", True) else 0.0
            if not isinstance(dropout, int | float) or dropout >= 1:
                break
        elif not nodes.is_cast(user):
            break
        node = user
    return None


def _fit(operands: Sequence[Any], masks: Sequence[Mask]) -> bool:
    tensors = [*operands, *(mask for mask, *_ in masks)]
    if not all(map(nodes.is_constant_in_time, tensors)) or not whole_ops.are_ordinary(*map(example, tensors)):
        return False
    q, transposed_k, v = map(example, operands)
    if not 3 <= q.ndim == transposed_k.ndim == v.ndim or any(example(each).device != q.device for each in tensors):
        return False
    is_small = all(0 < nodes.fixed_size(each.shape[-1]) <= _LARGEST_HEAD for each in (q, v))
    return is_small and bool(q.shape[:-2] == transposed_k.shape[:-2] == v.shape[:-2])


def _attention(q: Tensor, transposed_k: Tensor, v: Tensor, masks: Sequence[Mask], *settings: Any) -> Tensor:
    dtype, scale, dropout, is_joined = settings
    bias = None
    for mask, filling, masked_type in masks:
        if filling is None:
            bias = mask.to(masked_type) if bias is None else bias.to(masked_type) + mask
        else:
            bias = torch.where(mask, filling, (q.new_zeros(()) if bias is None else bias).to(masked_type))
    if bias is not None and any(filling != -math.inf for _, filling, _ in masks):
        q, bias = _level_hidden_rows(q, bias, masks)
    with torch._C._DisableAutocast():
        k = transposed_k.to(dtype).mT
        result: Tensor = whole_ops.whole_attention(q.to(dtype), k, v.to(dtype), bias, float(dropout), scale=scale)
    return result if is_joined else result.contiguous()


def _level_hidden_rows(q: Tensor, bias: Tensor, masks: Sequence[Mask]) -> tuple[Tensor, Tensor]:
    """A query whose keys are all hidden by a finite number gets the mean of their values.

    Its scores become 0, and so does its bias, which would absorb the logarithm that the backward pass reads.
    """
    bias = torch.atleast_1d(bias)
    top = bias.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(bias.dtype).min)
    filled = [filling for _, filling, _ in masks if filling is not None]
    is_hidden = top <= max([-_ABSORBED_SCORE / torch.finfo(bias.dtype).eps, *filled])
    return q.masked_fill(is_hidden, 0), bias - torch.where(top <= HIDING, top, 0)
