"""What the runtime knows of a caller's array, and what it asks of the libraries that it works with directly."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from cudnn_compile.ir import Shape, Tensor

# Quickly, the addresses of arrays that differ from some earlier ones in nothing else. For any others, None.
Matcher = Callable[[Sequence[Any]], tuple[int, ...] | None]


class View(NamedTuple):
    """An array's address, layout, type and device."""

    address: int
    dim: Shape
    stride: Shape
    type_name: str
    ordinal: int | None  # None off the GPU
    owner: Any  # keeps the memory alive
    array: Any = None  # the caller's object; None for memory of our own
    library: "Library | None" = None  # None for an array that we know only through DLPack
    read_only_because: str | None = None


class Library(Protocol):
    """PyTorch or CuPy: a library that has a current stream, and allocates memory for one stream at a time."""

    def view_of(self, name: str, array: Any) -> View: ...

    def matcher(self, arrays: Sequence[Any], tensors: Sequence[Tensor]) -> Matcher | None:
        """For arrays that have passed the checks of those tensors. None if they are of no ordinary kind."""

    def allocator(self, tensor: Tensor, ordinal: int) -> Callable[[], Any]:
        """A quick call that gives an uninitialized array, for use on the current stream."""

    def address(self, array: Any) -> int:
        """The address of an array from an `allocator`."""

    def note_writes(self, arrays: Sequence[Any]) -> None:
        """Tells the library that a plan has written these arrays."""

    def current_ordinal(self) -> int: ...

    def stream_getter(self, ordinal: int) -> Callable[[], int]:
        """A quick call that gives the handle of the calling thread's current stream on that GPU."""

    def allocate(self, tensors: Sequence[Tensor], ordinal: int, stream: int | None) -> list[Any]:
        """Uninitialized arrays for use on `stream`, or on the current one."""

    def delay_reuse(self, view: View, stream: Any) -> bool:
        """Has the allocator wait for the caller's `stream` before it reuses this memory. False if it cannot."""
