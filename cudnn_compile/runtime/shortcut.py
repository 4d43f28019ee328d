"""Repeating a call that has passed every check, with other arrays of the same kinds."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cudnn_compile.cuda import driver, fork
from cudnn_compile.ir import Tensor
from cudnn_compile.runtime import checks
from cudnn_compile.runtime.arrays import stream_handle
from cudnn_compile.runtime.resident import CallSizes, Resident
from cudnn_compile.runtime.view import Library, Matcher

_MOST_REMEMBERED = 256  # sets of addresses that have passed


def _picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """`operator.itemgetter`, but it always gives a tuple."""
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda items: tuple([items[key] for key in keys])


class Shortcut:
    """For arrays of one library, on its current stream. Those that `match` have only their addresses left to check."""

    def __init__(
        self,
        resident: Resident,
        sizes: CallSizes,
        library: Library,
        given: Sequence[Tensor],
        match: Matcher,
        allocated: Sequence[Tensor],
    ) -> None:
        """`given` ends with the caller's workspace, if there is one."""
        self._resident, self._library, self._given, self._match = resident, library, given, match
        self._sizes = sizes
        self._current_stream = library.stream_getter(resident.ordinal)
        self._allocators = [library.allocator(tensor, resident.ordinal) for tensor in allocated]
        self._arrays_in = _picker([tensor.name for tensor in given if tensor.name != checks.WORKSPACE])
        self._written = [position for position, tensor in enumerate(given) if tensor.role == "output"]
        positions = {tensor.name: position for position, tensor in enumerate((*given, *allocated))}
        self._in_order = _picker([positions[name] for name in resident.names])
        self._workspace = positions.get(checks.WORKSPACE)
        self._outputs = [(t.name, positions[t.name]) for t in resident.tensors if t.role == "output"]
        self._passed: dict[tuple[int, ...], Callable[[Any], tuple[Any, ...]]] = {}  # each picks the written arrays

    def __call__(self, given: Mapping[str, Any], stream: Any, workspace: Any) -> dict[str, Any] | None:
        """Launches, and returns the outputs. None if the call is of another kind: then it has done nothing."""
        arrays = self._arrays_in(given)
        if self._workspace is not None:
            arrays += (workspace,)
        if fork.inherited_driver or (addresses := self._match(arrays)) is None:
            return None
        current = self._current_stream()
        if stream is not None and stream_handle(stream) != current:
            return None
        if (written := self._passed.get(addresses) or self._check(addresses)) is None:
            return None
        if self._allocators:
            with driver.capture_exempt():  # the allocator may need more memory while another thread captures
                made = tuple(map(operator.call, self._allocators))
            arrays += made
            addresses += tuple(map(self._library.address, made))
        scratch = None if self._workspace is None else addresses[self._workspace]
        self._resident.run(self._in_order(addresses), scratch, current, given, self._sizes)
        if self._written:
            self._library.note_writes(written(arrays))
        return {name: arrays[position] for name, position in self._outputs}

    def _check(self, addresses: tuple[int, ...]) -> Callable[[Any], tuple[Any, ...]] | None:
        placed = list(zip(self._given, addresses, strict=True))
        if any(address % tensor.alignment for tensor, address in placed):
            return None
        if self._written:
            checks.check_overlaps([*placed, *self._resident.borrowed])
        if len(self._passed) >= _MOST_REMEMBERED:
            self._passed.clear()
        overwritten = {addresses[position] for position in self._written}
        written = _picker([position for position, address in enumerate(addresses) if address in overwritten])
        self._passed[addresses] = written
        return written
