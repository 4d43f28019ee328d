"""Interpolation as an operator of our own while a graph is traced.

PyTorch spells it out before autograd sees it: as a lookup for each corner, whose gradient is a scatter for each.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

from cudnn_compile.dynamo.whole_ops import are_ordinary, define, overriding

_NAMES = (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
)
_ours = torch.ops.cudnn_compile


def _settings(name: str, spatial: int, align_corners: bool, scales: Sequence[Any] | None) -> list[Any]:
    """The last arguments of PyTorch's operator, and of its gradient."""
    return [*([] if "nearest" in name else [align_corners]), *(scales or [None] * spatial)]


def _resize(x: Tensor, name: str, size: Sequence[int], *more: Any) -> Tensor:
    with torch._C._DisableAutocast():
        return getattr(torch.ops.aten, name).default(x, size, *_settings(name, len(size), *more))


def _empty_gradient(dy: Tensor, name: str, dim: Sequence[int], *_: Any) -> Tensor:
    return torch.empty(dim, dtype=dy.dtype, device=dy.device, memory_format=suggest_memory_format(dy))


def _resize_backward(dy: Tensor, name: str, dim: Sequence[int], *more: Any) -> Tensor:
    gradient = getattr(torch.ops.aten, f"{name}_backward")(dy, dy.shape[2:], dim, *_settings(name, len(dim) - 2, *more))
    return gradient.contiguous(memory_format=suggest_memory_format(dy))


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, name, _, *more = inputs
    ctx.arguments = name, x.shape, *more


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return _ours.resize_backward(dy, *ctx.arguments), None, None, None, None


_SIGNATURE = "(Tensor x, str name, SymInt[] size, bool align_corners, float[]? scales) -> Tensor"
define(f"resize{_SIGNATURE}", _resize, _resize)
define(f"resize_backward{_SIGNATURE}", _resize_backward, _empty_gradient)
torch.library.register_autograd(_ours.resize.default, _differentiate, setup_context=_save)


def _whole(name: str, spelled_out: Callable[..., Tensor], x: Tensor, size: Sequence[int] | None, *more: Any) -> Tensor:
    *align_corners, scales = more
    if not are_ordinary(x) or not all(isinstance(scale, float) for scale in scales or ()):
        return spelled_out(x, size, *more)
    return _ours.resize(x, name, upsample_compute_output_size(x.shape, size, scales), any(align_corners), scales)


@contextmanager
def in_place_of_pytorchs() -> Iterator[None]:
    """`F.interpolate` calls these overloads."""
    kernels = {}
    for name in _NAMES:
        operator = getattr(torch.ops.aten, name).vec
        for key in (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd):
            kernels[operator, key] = partial(_whole, name, operator.py_kernels[key])
    with overriding(kernels):
        yield
