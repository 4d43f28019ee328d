"""Attention and RMS norm as operators of our own, which take the place of PyTorch's while a graph is traced.

PyTorch traces each as whichever kernel it would pick for the device, type and sizes, or else spells it out. These stay
whole, and are the same everywhere. Their bodies run only in a graph, or a part of one, that is left to PyTorch.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, is_concrete_int, statically_known_true
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from cudnn_compile.dynamo import gpu

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_library = torch.library.Library("cudnn_compile", "FRAGMENT")
_ours = torch.ops.cudnn_compile


def define(schema: str, body: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> None:
    name = _library.define(schema, tags=tags)
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cudnn_compile::{name}", fake, lib=_library)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _attention_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Heads lie side by side in the output, as the projection after it wants them."""
    batch, heads, rows, _ = q.shape
    output = q.new_empty(batch, rows, heads, v.shape[-1]).transpose(1, 2)
    return output, q.new_empty(batch, heads, rows, 1, dtype=_wide(q))


def _attention_gradients(do: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> list[Tensor]:
    dmask = torch.empty_like(mask) if mask is not None and rest[-1] else q.new_empty(0)
    return [torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), dmask]


def _for_each_head(q: Tensor, shared: Tensor) -> Tensor:
    return shared.to(_wide(q)).repeat_interleave(q.shape[1] // shared.shape[1], 1)


def _scores(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = q.to(_wide(q)) @ _for_each_head(q, k).mT * scale
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is None:
        return scores
    return scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask


def _probabilities(scores: Tensor, stats: Tensor) -> Tensor:
    return (scores - stats).exp().masked_fill(scores.isneginf(), 0)


def _scale(q: Tensor, given: float | None) -> float:
    return q.shape[-1] ** -0.5 if given is None else given


def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    q, k, v, mask, _, _, causal, scale = arguments
    output, stats = _attention_results(q, k, v)
    scores = _scores(q, k, mask, causal, _scale(q, scale))
    stats.copy_(scores.logsumexp(-1, keepdim=True))
    return output.copy_(_probabilities(scores, stats) @ _for_each_head(q, v)), stats


def _attention_backward(*arguments: Any) -> list[Tensor]:
    do, q, k, v, mask, _, output, stats, _, causal, scale, mask_gradient = arguments
    dq, dk, dv, dmask = _attention_gradients(*arguments)
    do, scale = do.to(_wide(q)), _scale(q, scale)
    probabilities = _probabilities(_scores(q, k, mask, causal, scale), stats)
    dscores = probabilities * (do @ _for_each_head(q, v).mT - (do * output).sum(-1, keepdim=True))
    dq.copy_(dscores @ _for_each_head(q, k) * scale)
    dk.copy_((dscores.mT @ q.to(do.dtype) * scale).unflatten(1, (k.shape[1], -1)).sum(2))
    dv.copy_((probabilities.mT @ do).unflatten(1, (v.shape[1], -1)).sum(2))
    return [dq, dk, dv, dmask.copy_(dscores.sum_to_size(mask.shape)) if mask_gradient else dmask]


def needs_our_kernels(node: Node) -> bool:
    """Attention with dropout, whose two passes must draw the same mask: the bodies above have none."""
    if node.target is _ours.attention.default:
        return node.args[4] is not None
    return node.target is _ours.attention_backward.default and node.args[5] is not None


def mask_of(node: Node) -> Any:
    """None unless the node is attention with a mask, or its gradient."""
    position = {_ours.attention.default: 3, _ours.attention_backward.default: 4}.get(node.target)
    return None if position is None else node.args[position]


def _save_attention(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.settings = inputs[5:]


def _differentiate_attention(ctx: Any, do: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    mask_gradient = ctx.needs_input_grad[3]
    dq, dk, dv, dmask = _ours.attention_backward(do, *ctx.saved_tensors, *ctx.settings, mask_gradient)
    return dq, dk, dv, dmask if mask_gradient else None, None, None, None, None


def _last_axes(shape: Sequence[int]) -> list[int]:
    return list(range(-len(shape), 0))


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
    wide = x.to(_wide(x))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = (wide.square().mean(_last_axes(shape), keepdim=True) + eps).rsqrt()
    y = wide * rstd if weight is None else wide * rstd * weight
    return y.to(x.dtype).contiguous(), rstd.contiguous()


def _rms_norm_backward(
    dy: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Tensor | None, _: Any
) -> tuple[Tensor, Tensor]:
    dy, normalized = dy.to(rstd.dtype), x * rstd
    scaled = dy if weight is None else dy * weight
    dx = rstd * (scaled - normalized * (scaled * normalized).mean(_last_axes(shape), keepdim=True))
    dweight = x.new_empty(0) if weight is None else (dy * normalized).sum_to_size(shape).to(weight.dtype)
    return dx.to(x.dtype).contiguous(), dweight.contiguous()


def _save_rms_norm(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(inputs[0], inputs[2], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.shape = inputs[1]


def _differentiate_rms_norm(ctx: Any, dy: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    x, weight, rstd = ctx.saved_tensors
    wanted = [x.requires_grad, weight is not None and weight.requires_grad]
    dx, dweight = _ours.rms_norm_backward(dy, x, ctx.shape, rstd, weight, wanted)
    return dx if wanted[0] else None, None, dweight if wanted[1] else None, None


def _empty_seed(device: torch.device) -> Tensor:
    return torch.empty(1, dtype=torch.int64, device=device)


def draw_seed(device: torch.device) -> Tensor:
    """It comes from PyTorch's generator, so it follows `torch.manual_seed`, and changes when a CUDA graph replays."""
    return _empty_seed(device).random_()


define("seed(*, Device device) -> Tensor", draw_seed, _empty_seed, torch.Tag.nondeterministic_seeded)
define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, float dropout, bool causal, float? scale)"
    " -> (Tensor, Tensor)",
    _attention,
    _attention_results,
)
define(
    "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, Tensor o, Tensor stats,"
    " float dropout, bool causal, float? scale, bool mask_gradient) -> (Tensor, Tensor, Tensor, Tensor)",
    _attention_backward,
    _attention_gradients,
)
define("rms_norm(Tensor x, SymInt[] shape, Tensor? weight, float? eps) -> (Tensor, Tensor)", _rms_norm, _rms_norm)
define(
    "rms_norm_backward(Tensor grad, Tensor x, SymInt[] shape, Tensor rstd, Tensor? weight, bool[2] mask)"
    " -> (Tensor, Tensor)",
    _rms_norm_backward,
    _rms_norm_backward,
)
torch.library.register_autograd(_ours.attention.default, _differentiate_attention, setup_context=_save_attention)
torch.library.register_autograd(_ours.rms_norm.default, _differentiate_rms_norm, setup_context=_save_rms_norm)


def are_ordinary(x: Tensor, *others: Tensor | None) -> bool:
    """Our operators have no rules for subclasses such as DTensor, or for the transforms of `torch.func`."""
    is_transformed = torch._C._functorch.peek_interpreter_stack() is not None
    if x.dtype not in _FLOATS or not gpu.is_gpu(x.device) or is_transformed:
        return False
    tensors = [tensor for tensor in (x, *others) if tensor is not None]
    if any(is_traceable_wrapper_subclass(t) or t.is_nested or free_unbacked_symbols(t) for t in tensors):
        return False
    return not any(statically_known_true(tensor.numel() == 0) for tensor in tensors)


def _with_rank_four(x: Tensor, batch: Sequence[int]) -> Tensor:
    """The axes ahead of the heads become one. An operand that has none of `batch` stays broadcast along it."""
    x = x[(None,) * (len(batch) + 3 - x.ndim)]
    if len(batch) > 1 and any(size != 1 for size in x.shape[:-3]):
        x = x.expand(*batch, *x.shape[-3:])
    return x.flatten(0, -4)


def whole_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not are_ordinary(q, k, v, mask) or not q.ndim == k.ndim == v.ndim >= (2 if mask is None else mask.ndim):
        return NotImplemented
    if q.shape[:-3] != k.shape[:-3] or k.shape[:-2] != v.shape[:-2] or (causal and mask is not None) or dropout >= 1:
        return NotImplemented
    if q.ndim > 2 and q.shape[-3] % k.shape[-3]:
        return NotImplemented
    if q.ndim == 3 and not is_concrete_int(q.shape[0]) and q.shape[0] == k.shape[0]:
        # A batch may vary within one plan, and heads may not.
        q, k, v, mask = (x.unsqueeze(1) if x is not None and x.ndim == 3 else x for x in (q, k, v, mask))
        return whole_attention(q, k, v, mask, dropout, causal, scale=scale).squeeze(1)
    batch = q.shape[:-3] or (1,)
    operands = [None if x is None else _with_rank_four(x, batch) for x in (q, k, v, mask)]
    seed = _ours.seed(device=q.device) if dropout > 0 else None
    output, _ = _ours.attention(*operands, seed, dropout, causal, scale)
    return output if q.ndim == 4 else output.reshape(*q.shape[:-1], v.shape[-1])


def _whole_rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    return _ours.rms_norm(x, shape, weight, eps)[0] if are_ordinary(x, weight) else NotImplemented


def _replaced(operator: Any, replacement: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    result = replacement(*arguments, **named)
    return operator._op_dk(_COMPOSITE, *arguments, **named) if result is NotImplemented else result


@contextmanager
def overriding(kernels: Mapping[tuple[Any, DispatchKey], Callable[..., Any]]) -> Iterator[None]:
    """Sets kernels, by operator and key, in the Python dispatcher, which only tracing uses."""
    before = {operator: dict(operator.py_kernels) for operator, _ in kernels}
    for (operator, key), kernel in kernels.items():
        operator.py_kernels[key] = kernel
        operator._dispatch_cache.clear()
    try:
        yield
    finally:
        for operator, own in before.items():
            operator.py_kernels.clear()
            operator.py_kernels.update(own)
            operator._dispatch_cache.clear()


def in_place_of_pytorchs() -> AbstractContextManager[None]:
    """Overrides two composite operators. Autocast comes first."""
    aten = torch.ops.aten
    replacements: dict[Any, Callable[..., Any]] = {
        aten.scaled_dot_product_attention.default: whole_attention,
        aten.rms_norm.default: _whole_rms_norm,
    }
    return overriding({(each, _COMPOSITE): partial(_replaced, each, ours) for each, ours in replacements.items()})


def keep_layouts(graph: torch.fx.Graph) -> None:
    """Gives the results of those two, in Dynamo's graph, the layouts that the model's own views may count on."""
    replaced = (torch._C._nn.scaled_dot_product_attention, torch.rms_norm, torch.nn.functional.rms_norm)
    for node in list(graph.nodes):
        example = node.meta.get("example_value")
        if node.op != "call_function" or node.target not in replaced or not are_ordinary(example):
            continue
        if node.target is replaced[0] and example.ndim == 4 and all(map(joins_heads, node.users)):
            continue
        with graph.inserting_after(node):
            order = torch._prims_common.compute_elementwise_output_logical_to_physical_perm(example)[0]
            laid_out = graph.call_function(_in_order, (node, order))
        node.replace_all_uses_with(laid_out, lambda user, laid_out=laid_out: user is not laid_out)


def joins_heads(user: Node) -> bool:
    """Such a result of our attention is contiguous, which allows any view."""
    return user.target in ("transpose", torch.transpose) and set(user.args[1:]) in ({1, 2}, {-3, -2})


def _in_order(x: Tensor, order: list[int]) -> Tensor:
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])
