"""A plan bound to memory."""

from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from cudnn_compile.cuda import driver
from cudnn_compile.diagnostics import DeviceError, UsageError
from cudnn_compile.ir import Tensor
from cudnn_compile.runtime import torch_arrays
from cudnn_compile.runtime.arrays import stream_handle
from cudnn_compile.runtime.checks import WORKSPACE, scalar_value
from cudnn_compile.runtime.handover import Handover
from cudnn_compile.runtime.launches import Launches
from cudnn_compile.runtime.resident import MAX_PREPARED_STREAMS, CallSizes, Resident, stream_key
from cudnn_compile.runtime.view import View


class Binding:
    """A plan with its tensors checked and its launches prepared. Call it to launch."""

    def __init__(
        self,
        resident: Resident,
        sizes: CallSizes,
        views: Mapping[str, View],
        scalars: Mapping[str, Tensor],
        defaults: Mapping[str, Any],
        current_stream: Callable[[], int],
        *,
        overwritten: Collection[int],
        allocated: Collection[str],
        for_one_call: bool,
    ) -> None:
        """`views` has the tensors and, if the caller gave one, the workspace.

        `overwritten` has the addresses of the caller's arrays that the plan writes, and `allocated` the names of the
        outputs that it made itself. `for_one_call` says that the views were taken for the call that follows at once.
        """
        self._resident, self._views, self._allocated, self._for_one_call = resident, views, allocated, for_one_call
        self._sizes, self._scalar_tensors = sizes, scalars
        self._defaults = {name: scalar_value(scalars[name], value) for name, value in defaults.items()}
        self._addresses = [views[name].address for name in resident.names]
        self._workspace = views[WORKSPACE].address if WORKSPACE in views else None
        self._current_stream = current_stream
        libraries = {view.library for view in views.values()}
        self._has_one_library = len(libraries) == 1 and None not in libraries
        self._storages = [] if for_one_call else torch_arrays.storage_addresses(views)
        self._bump_versions = torch_arrays.version_bumper(views.values(), overwritten) if overwritten else None
        self._called_once: dict[Hashable, Launches] = {}  # by stream
        self._ready: dict[Hashable, Callable[[], None]] = {}  # by stream, from its second call

    def __call__(self, values: Mapping[str, Any] | None = None, /, *, stream: Any = None, **scalars: Any) -> None:
        """Launches on `stream`, or on the current one. Host scalars go by name, as keywords or in one mapping."""
        for name, current_address, bound_address in self._storages:
            if current_address() != bound_address:
                raise UsageError(f"`{name or 'workspace'}` had its storage freed or moved after `bind`: bind it again")
        given = self._defaults
        if scalars or values:
            given = {**given, **(values or {}), **scalars}
            for name in given.keys() - self._scalar_tensors.keys():
                raise UsageError(f"the plan has no host scalar `{name}`")
        self._resident.in_turn(given, self._launch, stream)
        if self._bump_versions:
            self._bump_versions()

    def _launch(self, stream: Any) -> int:
        """Returns the id of the capture that took the work, or 0."""
        current = self._current_stream()
        handle = current if stream is None else stream_handle(stream)
        if capture := driver.capture_id(handle):
            launches: Callable[[], None] = self._resident.prepare(
                self._addresses, self._workspace, handle, self._sizes, capture
            )
        elif self._for_one_call:
            launches = partial(self._resident.launch, self._addresses, self._workspace, handle, self._sizes)
        else:
            launches = self._ready.get(handle) or self._get_ready(handle)
        if self._has_one_library and handle == current:
            launches()
        else:
            self._handover.launch(launches, handle, capture, stream, exported=self._for_one_call)
        return capture

    @cached_property
    def _handover(self) -> Handover:
        return Handover(self._resident, self._views, self._allocated)

    def _get_ready(self, stream: int) -> Callable[[], None]:
        key = stream_key(stream)
        if key in self._ready:
            return self._ready[key]
        launches = self._called_once.pop(key, None)
        if launches is None:
            if len(self._called_once) + len(self._ready) >= MAX_PREPARED_STREAMS:
                self._called_once.clear()
                self._ready.clear()
            launches = self._called_once[key] = self._resident.prepare(
                self._addresses, self._workspace, stream, self._sizes
            )
            return launches
        if not self._scalar_tensors:  # a second call suggests a loop, where CUDA graphs repay their cost
            with suppress(DeviceError):  # direct launches do the same work
                launches = launches.as_graphs(self._resident.context, stream)
        self._ready[key] = launches.__call__  # a bound method is the quicker call
        return launches
