"""PyTorch's tensors, streams and allocator. PyTorch is used only once the caller has imported it."""

import operator
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.ir import Shape, Tensor
from cudnn_compile.runtime.view import Matcher, View

_DEFAULT_STREAMS = (0, 1)  # two handles of the legacy stream


def _why_no_memory(array: Any) -> str:
    """Explains why a tensor's storage cannot be read, or has no address."""
    torch = sys.modules["torch"]
    if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        advice = "; pass its `to_local()`" if hasattr(array, "to_local") else ""
        return f"it is a {type(array).__name__}, a subclass that holds no data itself{advice}"
    if torch.nn.parameter.is_lazy(array):
        return "it has not been initialized"
    if array.is_nested:
        return "it is a nested tensor"
    if array.layout != torch.strided:
        return f"its layout is {array.layout}; pass its `to_dense()`"
    if array.is_meta:
        return "it is on the meta device"
    return "its storage was freed or never allocated, or it is a wrapper such as torch.func makes"


def checked_storage(name: str, array: Any) -> Any:
    """The tensor's storage. Refuses a tensor that has no memory, or too little."""
    try:
        storage = array.untyped_storage()
        start = storage.data_ptr()
        reach = array.nbytes if array.is_contiguous() else _strided_reach(array)
        has_memory = (start or not reach) and not array.is_nested
    except (RuntimeError, ValueError):
        has_memory = False
    if not has_memory:
        raise UsageError(f"`{name}` has no memory of its own: {_why_no_memory(array)}")
    needed = array.data_ptr() - start + reach
    if reach and needed > storage.nbytes():
        raise UsageError(f"`{name}` needs {needed} bytes of its storage, which has only {storage.nbytes()}")
    return storage


def _strided_reach(array: Any) -> int:
    """The bytes from the first element to the end of the last."""
    last = sum(map(operator.mul, array.shape, array.stride())) - sum(array.stride())
    return int((last + 1) * array.itemsize)


@cache
def _type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def likeness_test(arrays: Sequence[Any]) -> Callable[..., bool]:
    """A call that says whether its arguments have these tensors' classes, types, devices, shapes, strides and signs.

    It is Dynamo's guard, in C++. It also tells apart what need not matter, such as `requires_grad`. It must
    never see a nested tensor, which would abort the process.
    """
    guards = sys.modules["torch"]._C._dynamo.guards
    firsts: dict[int, int] = {}  # the guard fails a tensor that comes twice, as one that is written in place does
    repeats = [(i, first) for i, array in enumerate(arrays) if (first := firsts.setdefault(id(array), i)) != i]
    distinct = [arrays[i] for i in firsts.values()]
    check: Callable[..., bool] = guards.TensorGuards(
        *distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check

    def check_with_repeats(*others: Any) -> bool:
        return all(others[i] is others[first] for i, first in repeats) and check(*[others[i] for i in firsts.values()])

    return check_with_repeats if repeats else check


def allocator(dim: Shape, stride: Shape, dtype: Any, device: Any) -> Callable[[], Any]:
    """`torch.empty_strided` with those arguments. On the current GPU it takes Inductor's way, past the dispatcher."""
    torch = sys.modules["torch"]
    general = partial(torch.empty_strided, dim, stride, dtype=dtype, device=device)
    if device.type != "cuda":
        return general
    direct = partial(torch._C._dynamo.guards._empty_strided_cuda, tuple(dim), tuple(stride), dtype)
    current_ordinal, ordinal = torch._C._cuda_getDevice, device.index
    return lambda: direct() if current_ordinal() == ordinal else general()


def as_cuda_stream(stream: Any) -> Any:
    """A `torch.Stream` as a `torch.cuda.Stream`, which has the handle. None for any other object."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(stream, torch.Stream) or stream.device.type != "cuda":
        return None
    if isinstance(stream, torch.cuda.Stream):
        return stream
    return torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


class _PyTorch:
    """The `Library` protocol for PyTorch."""

    def view_of(self, name: str, array: Any) -> View:
        # The storage is the owner: a tensor can be pointed at other memory, and would then free this.
        storage = checked_storage(name, array)
        if array.is_neg():  # such as the imaginary part of a conjugate, which is itself of a type that no plan takes
            raise UsageError(f"`{name}` is a negated view, whose memory lacks the sign: pass its `resolve_neg()`")
        ordinal = array.get_device() if array.is_cuda else None
        type_name = _type_name(array.dtype)
        return View(array.data_ptr(), tuple(array.shape), array.stride(), type_name, ordinal, storage, array, self)

    def matcher(self, arrays: Sequence[Any], tensors: Sequence[Tensor]) -> Matcher | None:
        torch = sys.modules["torch"]
        if not all(type(array) in (torch.Tensor, torch.nn.Parameter) for array in arrays):
            return None
        are_alike, address = likeness_test(arrays), torch._C.TensorBase.data_ptr
        extents = [(tensor.nbytes, array.itemsize) for tensor, array in zip(tensors, arrays, strict=True)]

        def match(others: Sequence[Any]) -> tuple[int, ...] | None:
            for array in others:
                if getattr(array, "is_nested", True):
                    return None
            if not are_alike(*others):
                return None
            for array, (nbytes, itemsize) in zip(others, extents, strict=False):
                if array.untyped_storage().nbytes() < array.storage_offset() * itemsize + nbytes:
                    return None
            addresses = tuple(map(address, others))
            return addresses if all(addresses) else None

        return match

    def allocator(self, tensor: Tensor, ordinal: int) -> Callable[[], Any]:
        torch = sys.modules["torch"]
        return allocator(
            tensor.dim, tensor.stride, getattr(torch, tensor.dtype.array_name), torch.device("cuda", ordinal)
        )

    address = staticmethod(operator.methodcaller("data_ptr"))

    def note_writes(self, arrays: Sequence[Any]) -> None:
        sys.modules["torch"]._C._increment_version(arrays)

    def current_ordinal(self) -> int:
        return int(sys.modules["torch"].cuda.current_device())

    def stream_getter(self, ordinal: int) -> Callable[[], int]:
        return partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, ordinal)

    def allocate(self, tensors: Sequence[Tensor], ordinal: int, stream: int | None) -> list[Any]:
        torch = sys.modules["torch"]
        if stream is None or stream == self.stream_getter(ordinal)():
            device = torch.device("cuda", ordinal)
            return [
                torch.empty_strided(t.dim, t.stride, dtype=getattr(torch, t.dtype.array_name), device=device)
                for t in tensors
            ]
        if stream in _DEFAULT_STREAMS:  # ExternalStream(0) would be a new stream
            wrapped = torch.cuda.default_stream(ordinal)
        else:
            wrapped = torch.cuda.ExternalStream(stream, ordinal)
        with torch.cuda.stream(wrapped):
            return self.allocate(tensors, ordinal, None)

    def delay_reuse(self, view: View, stream: Any) -> bool:
        # The allocator uses a recorded stream when the tensor is freed, and only PyTorch's own are sure to last so
        # long. An external one has its handle for an id.
        known = as_cuda_stream(stream)
        if known is None or known.stream_id == known.cuda_stream != 0:
            return False
        # The allocator ignores memory that is borrowed, as from DLPack. Such a storage cannot be resized.
        if not view.owner.resizable() or view.array.untyped_storage() is not view.owner:
            return False
        view.array.record_stream(known)
        return True


PYTORCH = _PyTorch()


def version_bumper(views: Collection[View], written: Collection[int]) -> Callable[[], object] | None:
    """A call that tells autograd of a write to those addresses, or None if no tensor starts at one.

    An input that is written in place counts too: it may not share its version counter with the output.
    """
    changed = {id(view.array): view.array for view in views if view.library is PYTORCH and view.address in written}
    return partial(PYTORCH.note_writes, tuple(changed.values())) if changed else None


def storage_addresses(views: Mapping[str, View]) -> list[tuple[str, Callable[[], int], int]]:
    """For each storage: a tensor's name, a call that gives the storage's address, and that address now.

    A reference to a storage does not pin its memory, which `resize_` may free or move.
    """
    storages = {id(view.owner): (name, view.owner) for name, view in views.items() if view.library is PYTORCH}
    return [(name, storage.data_ptr, storage.data_ptr()) for name, storage in storages.values()]
