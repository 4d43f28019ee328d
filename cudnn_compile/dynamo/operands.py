"""Making tensors fit a plan. Nearly always they do already, and finding that out is most of the cost of a call."""

import math
from collections.abc import Callable, Sequence

import torch

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.dynamo.traced import Layout
from cudnn_compile.runtime.torch_arrays import checked_storage, likeness_test

ALIGNMENT = 16
_address = torch._C.TensorBase.data_ptr


class Operands:
    """The layouts that a plan's inputs were traced with.

    Dynamo's guards do not settle them: they leave out alignment and the results of PyTorch's own operators, and may
    miss a parameter whose `data` was replaced.
    """

    def __init__(self, names: Sequence[str], layouts: Sequence[Layout], device: torch.device) -> None:
        self._names, self._layouts, self._device = names, layouts, device
        self._are_alike: Callable[..., bool] | None = None  # to the last tensors that were checked, as they fitted
        self._copied: list[int] = []  # the positions of those that had needed a copy

    def fit(self, tensors: Sequence[torch.Tensor]) -> tuple[Sequence[torch.Tensor], list[int]]:
        """The same sequence, or one with copies of those that do not fit; and the addresses."""
        fitting = tensors
        if self._copied:
            fitting = list(tensors)
            for position in self._copied:
                fitting[position] = self._fitting(position, tensors[position])
        if self._are_alike and self._are_alike(*fitting):
            addresses = list(map(_address, fitting))
            if all(addresses) and not math.gcd(*addresses) % ALIGNMENT:
                return fitting, addresses
        fitting = [self._fitting(position, tensor) for position, tensor in enumerate(fitting)]
        self._copied = [position for position, tensor in enumerate(tensors) if fitting[position] is not tensor]
        self._are_alike = likeness_test(fitting)
        return fitting, list(map(_address, fitting))

    def _fitting(self, position: int, tensor: torch.Tensor) -> torch.Tensor:
        name, layout = self._names[position], self._layouts[position]
        if (tensor.dtype, tuple(tensor.shape)) != (layout.dtype, layout.dim):
            raise UsageError(
                f"`{name}` is {tensor.dtype} {list(tensor.shape)}, but was traced as {layout.dtype} "
                f"{list(layout.dim)}: after such a change to a parameter, call torch.compiler.reset()"
            )
        if tensor._is_zerotensor():  # autograd's zero gradient, which has no memory
            tensor = torch.zeros_like(tensor)
        checked_storage(name, tensor)
        is_in_place = tensor.device == self._device and not tensor.data_ptr() % ALIGNMENT
        if is_in_place and layout.has_strides(tensor.stride()) and not tensor.is_neg():
            return tensor
        copy = torch.empty_strided(layout.dim, layout.stride, dtype=layout.dtype, device=self._device)
        if tensor.numel() == 1 and tensor.is_cpu:  # a number, which need not wait for the GPU as a copy would
            return copy.fill_(tensor.item())
        distinct = tuple(slice(None) if step else slice(1) for step in layout.stride)
        copy[distinct].copy_(tensor.detach()[distinct])
        return copy
