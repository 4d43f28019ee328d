"""Rewrites AOTAutograd's joint graph before it is cut in two, so that the forward pass saves less for the backward.

Whatever it writes also runs in eager PyTorch, for the parts of a graph that stay there.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from cudnn_compile.importing.aten.calls import per_axis
from cudnn_compile.importing.aten.complex_numbers import rewrite_complex
from cudnn_compile.importing.aten.converters import LOSS_GRADIENTS
from cudnn_compile.importing.aten.editing import example_of, insert, replace
from cudnn_compile.importing.aten.pooling import MOST_BYTE_OFFSETS

aten = torch.ops.aten
_MEAN, _NO_REDUCTION = 1, 0  # PyTorch's codes for how a loss is reduced
_MAX_POOL_GRADIENTS = {
    aten.max_pool2d_with_indices_backward.default: 2,
    aten.max_pool3d_with_indices_backward.default: 3,
}
# These take the forward pass's input as their second operand, and read only its shape and layout.
_READ_ONLY_A_SHAPE = {
    *_MAX_POOL_GRADIENTS,
    aten.avg_pool2d_backward.default,
    aten.avg_pool3d_backward.default,
    aten._adaptive_avg_pool2d_backward.default,
    aten._adaptive_avg_pool3d_backward.default,
    aten.adaptive_max_pool2d_backward.default,
    aten.adaptive_max_pool3d_backward.default,
}


def rewrite_joint(module: GraphModule) -> None:
    """Changes the module in place."""
    for node in module.graph.find_nodes(op="call_function", target=aten.detach.default):
        if all(user.op != "output" for user in node.users):  # The partitioner would take it for work, and save it.
            replace(node, node.all_input_nodes[0])
    for node in list(module.graph.nodes):
        if node.target in LOSS_GRADIENTS:
            _rewrite_loss_gradient(node)
        if node.target in _MAX_POOL_GRADIENTS:
            _save_window_offsets(node)
        if node.target in _READ_ONLY_A_SHAPE:
            _forget_values(node)
        if node.target is aten.native_batch_norm_backward.default and node.args[7]:
            node.args = (*node.args[:3], None, None, *node.args[5:])  # In training, it reads no running statistics.
    rewrite_complex(module)
    module.graph.lint()
    module.recompile()


def _class_axis(rank: int) -> int:
    return 0 if rank == 1 else 1


def _loss_terms(
    grad: Tensor, scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> tuple[Tensor, Tensor]:
    """Where each row's target is, and the loss's gradient with respect to that row's negated log-probability."""
    axis, wide = _class_axis(scores.dim()), torch.promote_types(scores.dtype, torch.float32)
    target = target.reshape(*scores.shape[:axis], 1, *scores.shape[axis + 1 :])
    factor = grad.to(wide).reshape(target.shape if reduction == _NO_REDUCTION else ())
    if reduction == _MEAN:
        factor = factor / total.to(wide)
    if weight is not None:
        factor = factor * weight.to(wide)[torch.where(target == ignored, 0, target.long())]
    classes = torch.arange(scores.shape[axis], device=scores.device).reshape(-1, *[1] * (scores.dim() - axis - 1))
    return classes == target, torch.where(target == ignored, 0, factor)


def _loss_gradient(grad: Tensor, scores: Tensor, *more: Any) -> Tensor:
    is_target, factor = _loss_terms(grad, scores, *more)
    return torch.where(is_target, -factor, 0).to(scores.dtype)


def _log_softmax(logits: Tensor, axis: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """With each row's two statistics. They stay apart, since a large maximum would absorb the other."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    largest = wide.amax(axis, keepdim=True)
    shifted = wide - largest
    log_total = shifted.exp().sum(axis, keepdim=True).log()
    return (shifted - log_total).to(dtype), largest, log_total


def _cross_entropy_gradient(largest: Tensor, log_total: Tensor, grad: Tensor, logits: Tensor, *more: Any) -> Tensor:
    is_target, factor = _loss_terms(grad, logits, *more)
    probabilities = torch.exp(logits.to(largest.dtype) - largest - log_total)
    return (torch.where(is_target, probabilities - 1, probabilities) * factor).to(logits.dtype)


def _rewrite_loss_gradient(node: Node) -> None:
    """After a log-softmax, the gradient needs only the logits and two numbers a row, and has no sum."""
    grad, scores, *more = node.args
    reader, forward = next(iter(node.users), node), node.all_input_nodes[1]
    rank = example_of(scores).dim()
    is_cross_entropy = (
        len(node.users) == 1
        and reader.target is aten._log_softmax_backward_data.default
        and forward.target is aten._log_softmax.default
        and reader.args[1] is forward
        and forward.args[1] in (_class_axis(rank), _class_axis(rank) - rank)
    )
    if not is_cross_entropy:
        replace(node, insert(node, _loss_gradient, *node.args))
        return
    logits, axis, _ = forward.args
    log_probabilities, *statistics = insert(forward, _log_softmax, logits, axis, example_of(forward).dtype)
    replace(reader, insert(reader, _cross_entropy_gradient, *statistics, grad, logits, *more))
    node.graph.erase_node(node)
    replace(forward, log_probabilities)


def _window_starts(like: Tensor, axis: int, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    spatial = len(stride)
    windows = torch.arange(like.shape[axis - spatial], device=like.device).reshape(-1, *[1] * (spatial - axis - 1))
    return windows * stride[axis] - padding[axis]


@torch.library.custom_op("cudnn_compile::window_offsets", mutates_args=())  # type: ignore[untyped-decorator]
def window_offsets(
    indices: Tensor, image: list[int], window: list[int], stride: list[int], padding: list[int]
) -> Tensor:
    """Max pooling's indices, which count within the image, as bytes that count within each window."""
    offsets = torch.zeros_like(indices)
    for axis, size in enumerate(image):
        position = indices // math.prod(image[axis + 1 :]) % size
        offsets.mul_(window[axis]).add_(position - _window_starts(indices, axis, stride, padding))
    return offsets.to(torch.int8)


@torch.library.custom_op("cudnn_compile::image_indices", mutates_args=())  # type: ignore[untyped-decorator]
def image_indices(
    offsets: Tensor, image: list[int], window: list[int], stride: list[int], padding: list[int]
) -> Tensor:
    """The inverse of `window_offsets`."""
    indices = torch.zeros_like(offsets, dtype=torch.int64)
    for axis, size in enumerate(image):
        tap = offsets.long() // math.prod(window[axis + 1 :]) % window[axis]
        indices.mul_(size).add_(tap + _window_starts(offsets, axis, stride, padding))
    return indices


def _like(dtype: torch.dtype, x: Tensor, *geometry: Any) -> Tensor:
    return torch.empty_like(x, dtype=dtype)


window_offsets.register_fake(partial(_like, torch.int8))
image_indices.register_fake(partial(_like, torch.int64))


def _save_window_offsets(node: Node) -> None:
    """The partitioner cuts where the tensor is smallest: between the two conversions."""
    arguments: Sequence[Any] = node.args
    _, x, window, stride, padding, dilation, _, indices = arguments
    spatial = _MAX_POOL_GRADIENTS[node.target]
    geometry = [per_axis(each, spatial) for each in (window, stride or window, padding)]
    is_symbolic = any(isinstance(size, Node) for each in geometry for size in each)
    if is_symbolic or set(dilation) != {1} or math.prod(geometry[0]) > MOST_BYTE_OFFSETS:
        return

    def converted(convert: Callable[..., Tensor], positions: Tensor, x: Tensor) -> Tensor:
        return convert(positions, list(x.shape[-spatial:]), *geometry)

    offsets = insert(indices.next, converted, window_offsets, indices, x)
    node.update_arg(7, insert(node, converted, image_indices, offsets, x))


def _forget_values(node: Node) -> None:
    def of_same_layout(x: Tensor) -> Tensor:
        layout = torch._prims_common.suggest_memory_format(x)
        return torch.empty(x.shape, dtype=x.dtype, device=x.device, memory_format=layout)

    node.update_arg(1, insert(node, of_same_layout, node.args[1]))
