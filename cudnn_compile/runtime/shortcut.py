"""Repeating a call that has passed every check, with other arrays of the same kinds."""

from collections.abc import Mapping, Sequence
from typing import Any

from cudnn_compile.cuda import driver, fork
from cudnn_compile.ir import Tensor
from cudnn_compile.runtime import checks
from cudnn_compile.runtime.arrays import stream_handle
from cudnn_compile.runtime.preparation import ALLOCATION_ALIGNMENT
from cudnn_compile.runtime.resident import Resident
from cudnn_compile.runtime.view import Library

_MOST_REMEMBERED = 256  # sets of addresses that are known not to overlap


class Shortcut:
    """For arrays of one library, on its current stream. It checks only what their signatures leave open: addresses."""

    def __init__(
        self,
        resident: Resident,
        library: Library,
        given: Sequence[tuple[Tensor, Any]],
        allocated: Sequence[Tensor],
    ) -> None:
        """`given` has the arrays that passed, with the caller's workspace if there was one."""
        self._resident, self._library, self._allocated = resident, library, allocated
        self._current_stream = library.stream_getter(resident.ordinal)
        self._expected = [(t.name, t.nbytes, library.signature(array, t.nbytes), t.alignment) for t, array in given]
        self._given = [tensor for tensor, _ in given]
        self._written = [position for position, tensor in enumerate(self._given) if tensor.role == "output"]
        positions = {tensor.name: position for position, tensor in enumerate((*self._given, *allocated))}
        self._order = [positions[name] for name in resident.names]
        self._workspace = positions.get(checks.WORKSPACE)
        self._outputs = [(t.name, positions[t.name]) for t in resident.tensors if t.role == "output"]
        self._apart: set[tuple[int, ...]] = set()

    @property
    def is_usable(self) -> bool:
        """The outputs that it allocates are not checked, so they may ask for no more than any allocator gives."""
        has_signatures = all(signature is not None for _, _, signature, _ in self._expected)
        return has_signatures and all(tensor.alignment <= ALLOCATION_ALIGNMENT for tensor in self._allocated)

    def __call__(self, given: Mapping[str, Any], stream: Any, workspace: Any) -> dict[str, Any] | None:
        """Launches, and returns the outputs. None if the call is of another kind: then it has done nothing."""
        fork.check()
        library, resident = self._library, self._resident
        arrays, addresses = [], []
        for name, nbytes, signature, alignment in self._expected:
            array = given[name] if name else workspace
            if library.signature(array, nbytes) != signature or (address := library.address(array)) % alignment:
                return None
            arrays.append(array)
            addresses.append(address)
        current = self._current_stream()
        if stream is not None and stream_handle(stream) != current:
            return None
        if self._written and (key := tuple(addresses)) not in self._apart:
            self._check_overlaps(key)
        if self._allocated:
            with driver.capture_exempt():  # the allocator may need more memory while another thread captures
                made = library.allocate(self._allocated, resident.ordinal, None)
            arrays += made
            addresses += map(library.address, made)
        scratch = None if self._workspace is None else addresses[self._workspace]
        resident.run([addresses[position] for position in self._order], scratch, current, given)
        if self._written:
            written = {addresses[position] for position in self._written}
            library.note_writes([array for array, at in zip(arrays, addresses, strict=True) if at in written])
        return {name: arrays[position] for name, position in self._outputs}

    def _check_overlaps(self, addresses: tuple[int, ...]) -> None:
        checks.check_overlaps([*zip(self._given, addresses, strict=True), *self._resident.borrowed])
        if len(self._apart) >= _MOST_REMEMBERED:
            self._apart.clear()
        self._apart.add(addresses)
