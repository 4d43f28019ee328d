"""PyTorch tensors whose values are not what lies at their address, on the CPU or on a GPU."""

from functools import partial

import torch
from torch._subclasses import FakeTensorMode

from cudnn_compile.runtime import torch_arrays


def take_cpu_tensors_for_a_gpus(patch):
    """Plans on the emulator then take them, and allocate them."""
    library = torch_arrays.PYTORCH
    view_of = library.view_of
    patch.setattr(library, "view_of", lambda name, array: view_of(name, array)._replace(ordinal=0))
    patch.setattr(library, "stream_getter", lambda ordinal: lambda: 0)
    patch.setattr(library, "allocator", _on_the_cpu)
    patch.setattr(library, "allocate", lambda tensors, *_: [_on_the_cpu(tensor, 0)() for tensor in tensors])


def _on_the_cpu(tensor, ordinal):
    return partial(torch.empty_strided, tensor.dim, tensor.stride, dtype=getattr(torch, tensor.dtype.array_name))


class Wrapper(torch.Tensor):
    """A wrapper subclass, as DTensor is."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        return NotImplemented


def with_storage_of(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


def imaginary_part_of_conjugate(x):
    return torch.complex(x, x).conj().imag


_NO_MEMORY = "has no memory of its own: "
# By kind: how to make one from an 8 by 8 FLOAT tensor, and what its refusal says.
UNREADABLE = {
    "wrapper": (Wrapper, _NO_MEMORY + "it is a Wrapper"),
    "fake": (lambda x: FakeTensorMode().from_tensor(x), _NO_MEMORY + "it is a FakeTensor"),
    "meta": (lambda x: x.to("meta"), _NO_MEMORY + "it is on the meta device"),
    "sparse": (lambda x: x.to_sparse(), _NO_MEMORY + "its layout is torch.sparse_coo"),
    "compressed": (lambda x: x.to_sparse_csr(), _NO_MEMORY + "its layout is torch.sparse_csr"),
    "nested": (lambda x: torch.nested.nested_tensor([x, x]), _NO_MEMORY + "it is a nested tensor"),
    "lazy": (lambda x: torch.nn.UninitializedParameter(device=x.device), _NO_MEMORY + "it has not been initialized"),
    "freed": (lambda x: with_storage_of(x, 0), _NO_MEMORY + "its storage was freed"),
    "freed slice": (lambda x: with_storage_of(x.repeat(2, 1)[8:], 0), _NO_MEMORY + "its storage was freed"),
    "shrunk": (lambda x: with_storage_of(x, 252), "needs 256 bytes of its storage, which has only 252"),
    "shrunk slice": (lambda x: with_storage_of(x.repeat(1, 2)[:, 8:], 508), "needs 512 bytes"),
    "negated": (torch._neg_view, "is a negated view"),
    "conjugated": (imaginary_part_of_conjugate, "is a negated view"),
}
