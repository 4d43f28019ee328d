"""The caller's arrays and streams, whatever their library."""

import sys
from collections.abc import Callable
from typing import Any

from cudnn_compile.diagnostics import UsageError
from cudnn_compile.runtime import dlpack, torch_arrays
from cudnn_compile.runtime.cupy_arrays import CUPY
from cudnn_compile.runtime.torch_arrays import PYTORCH
from cudnn_compile.runtime.view import Library, View

_LIBRARIES: tuple[tuple[str, str, Library], ...] = (("torch", "Tensor", PYTORCH), ("cupy", "ndarray", CUPY))


def library_of(array: object) -> Library | None:
    for module, array_type, library in _LIBRARIES:
        if isinstance(array, getattr(sys.modules.get(module), array_type, ())):
            return library
    return None


def imported_library() -> Library | None:
    return next((library for module, _, library in _LIBRARIES if sys.modules.get(module)), None)


def stream_getter(library: Library | None, ordinal: int) -> Callable[[], int]:
    """Gives the library's current stream or, without a library, the default stream."""
    return library.stream_getter(ordinal) if library else lambda: 0


def view_of(name: str, array: Any, stream_on: Callable[[int], int | None] = lambda ordinal: 0) -> View:
    """`stream_on` gives, for a GPU's ordinal, the stream that a DLPack producer must make wait for the array."""
    if isinstance(array, View):
        return array
    if library := library_of(array):
        return library.view_of(name, array)
    if not hasattr(array, "__dlpack__"):
        raise UsageError(f"`{name}` is a {type(array).__name__}, not a PyTorch, CuPy or DLPack array")
    return dlpack.view_of(name, array, stream_on)


def stream_handle(stream: Any) -> int:
    """A stream's handle, from the handle itself or a library's stream object."""
    if type(stream) is int and 0 <= stream < 2**64:
        return stream
    if (from_pytorch := torch_arrays.as_cuda_stream(stream)) is not None:
        return int(from_pytorch.cuda_stream)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):  # cuda-python's
        return int(stream)
    raise UsageError(f"`stream` is {stream!r}, not a CUDA stream or its handle")
