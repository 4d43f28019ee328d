"""CuPy's arrays, streams and allocator. CuPy is used only once the caller has imported it."""

import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from cudnn_compile.ir import Tensor
from cudnn_compile.runtime import dlpack
from cudnn_compile.runtime.view import Matcher, View


def _wrap_stream(handle: int) -> Any:
    cuda = sys.modules["cupy"].cuda
    if hasattr(cuda.Stream, "from_external"):  # from CuPy 14, which deprecates the other way
        return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    return cuda.ExternalStream(handle)


def _empty(tensor: Tensor) -> Any:
    cupy = sys.modules["cupy"]
    strides = tuple(step * tensor.dtype.size for step in tensor.stride)
    return cupy.ndarray(tensor.dim, tensor.dtype.array_name, cupy.cuda.alloc(tensor.nbytes), strides)


def _kind(array: Any) -> object:
    if type(array) is not sys.modules["cupy"].ndarray:
        return None
    return array.dtype, array.shape, array.strides, array.data.device_id


class _CuPy:
    """The `Library` protocol for CuPy."""

    def view_of(self, name: str, array: Any) -> View:
        # The export orders no stream: each launch is ordered after the stream that is current in CuPy by then.
        return dlpack.view_of(name, array, lambda ordinal: None)._replace(library=self)

    def matcher(self, arrays: Sequence[Any], tensors: Sequence[Tensor]) -> Matcher | None:
        expected = list(map(_kind, arrays))

        def match(others: Sequence[Any]) -> tuple[int, ...] | None:
            return tuple(map(self.address, others)) if list(map(_kind, others)) == expected else None

        return None if None in expected else match

    def allocator(self, tensor: Tensor, ordinal: int) -> Callable[[], Any]:
        return lambda: self.allocate([tensor], ordinal, None)[0]

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def note_writes(self, arrays: Sequence[Any]) -> None:
        """CuPy keeps no count of them."""

    def current_ordinal(self) -> int:
        return int(sys.modules["cupy"].cuda.Device().id)

    def stream_getter(self, ordinal: int) -> Callable[[], int]:
        current_stream = sys.modules["cupy"].cuda.get_current_stream
        return lambda: int(current_stream(ordinal).ptr)

    def allocate(self, tensors: Sequence[Tensor], ordinal: int, stream: int | None) -> list[Any]:
        import ml_dtypes  # noqa: F401  (it teaches NumPy, and so CuPy, the names of the narrow floats)

        cuda = sys.modules["cupy"].cuda
        with cuda.Device(ordinal):
            if stream is None:
                return [_empty(tensor) for tensor in tensors]
            # Leaving a stream's `with` block would undo a `use()` of the caller's.
            previous = cuda.get_current_stream(ordinal)
            _wrap_stream(stream).use()
            try:
                return [_empty(tensor) for tensor in tensors]
            finally:
                previous.use()

    def delay_reuse(self, view: View, stream: Any) -> bool:
        return False


CUPY = _CuPy()
