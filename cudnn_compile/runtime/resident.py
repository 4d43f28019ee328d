"""A plan on one GPU."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from cudnn_compile.cuda import driver, fork
from cudnn_compile.diagnostics import UsageError
from cudnn_compile.ir import Tensor
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.steps import Executable, Workspace
from cudnn_compile.runtime import torch_arrays
from cudnn_compile.runtime.checks import Placed, scalar_value
from cudnn_compile.runtime.in_flight import InFlight, in_flight_on
from cudnn_compile.runtime.launcher import CallLayout, Launcher
from cudnn_compile.runtime.launches import Launches
from cudnn_compile.runtime.loaded import Loaded
from cudnn_compile.runtime.scalars import Scalar
from cudnn_compile.runtime.view import View
from cudnn_compile.sizes.bands import Setting

MAX_PREPARED_STREAMS = 64  # beyond this many, launches are prepared again

# A captured CUDA graph refers to a plan's kernels and workspace without owning them, so they stay until `close`.
_captured: set["Resident"] = set()


def stream_key(stream: int) -> Hashable:
    """Tells apart the streams that share the handle of the per-thread stream."""
    return (stream, threading.get_ident()) if stream == driver.PER_THREAD_STREAM else stream


class CallSizes(NamedTuple):
    """The number of the band that a call takes, and its varying parameters, in the order of the ranges."""

    band: int = 0
    values: tuple[int, ...] = ()


FIXED = CallSizes()


class Resident:
    """A plan's kernels and workspaces on one GPU. Threads take turns to launch, so their steps never interleave."""

    def __init__(
        self,
        ordinal: int,
        content: PlanFile,
        executables: Sequence[Executable],
        tensors: Sequence[Tensor],
        weights: Mapping[str, View] | None = None,
        borrowed: Sequence[Placed] = (),
    ) -> None:
        """`tensors` are what a call gives; its addresses come in the order of `names`. Each band has an executable.

        A model also has `weights`, prepared ones included. `borrowed` are those that are the caller's arrays.
        """
        self.tensors = tensors
        self.names = [tensor.name for tensor in tensors if tensor.role != "scalar"]
        self._scalar_tensors = [tensor for tensor in tensors if tensor.role == "scalar"]
        self._scalars = {tensor.name: Scalar(tensor.dtype) for tensor in self._scalar_tensors}
        self._launchers: dict[Hashable, Launcher] = {}  # by stream and band
        self._executables, self._bands = executables, [each.band for each in content.bands]
        self._parameters = list(content.ranges.typical) if content.ranges else []
        self.ordinal, self.context = ordinal, driver.context(ordinal)
        self.in_flight = in_flight_on(self.context)
        code = tuple(launch for executable in executables for launch in executable.launches)
        self.loaded: Loaded | None = Loaded(self.context, Executable(code, Workspace(0, {})))
        self.lock = threading.Lock()
        self.workspace_bytes = max(executable.workspace.size for executable in executables)
        self._workspaces: dict[Hashable, driver.Memory] = {}
        weights = weights or {}
        self._weight_addresses = {name: view.address for name, view in weights.items()}
        self.borrowed, self._borrowed_storages = borrowed, torch_arrays.storage_addresses(weights)
        self._kept_arrays: list[object] = list(weights.values())
        # Garbage collection may run in any thread, even during a stream capture, so it unloads as `close` does.
        held = self.loaded, self._workspaces, self._kept_arrays, self.in_flight
        self._unload = self.context.owning(self, _unload, held)

    def sizes_of(self, setting: Setting) -> CallSizes:
        """`setting` lies within the plan's ranges."""
        if not self._bands:
            return FIXED
        number = next(number for number, band in enumerate(self._bands) if setting in band)
        return CallSizes(number, tuple(setting[name] for name in self._parameters))

    def workspace(self, key: Hashable) -> int:
        """The address of the workspace for one stream or capture, which is allocated at its first use."""
        if self.workspace_bytes and key not in self._workspaces:
            self._workspaces[key] = driver.Memory(self.context, self.workspace_bytes)
        return self._workspaces[key].address if self.workspace_bytes else 0

    def in_turn(self, scalars: Mapping[str, Any], launch: Callable[..., int], *arguments: Any) -> None:
        """Calls `launch` under the lock, with the host scalars set and the context current.

        It returns the id of the capture that took its work, or 0.
        """
        if fork.inherited_driver:
            fork.check()
        for name, current_address, bound_address in self._borrowed_storages:
            if current_address() != bound_address:
                raise UsageError(f"the weight `{name}` had its storage freed or moved: call `with_weights` again")
        with self.lock:
            if self.loaded is None:
                raise UsageError("the plan has been closed")
            for tensor in self._scalar_tensors:
                if tensor.name not in scalars:
                    raise UsageError(f"host scalar `{tensor.name}` has no value")
                self._scalars[tensor.name].set(scalar_value(tensor, scalars[tensor.name]))
            if self.context.is_current():
                capture = launch(*arguments)
            else:
                with self.context:
                    capture = launch(*arguments)
        if self.in_flight.by_stream and not capture:
            self.in_flight.release_finished()

    def run(
        self, addresses: Sequence[int], workspace: int | None, stream: int, scalars: Mapping[str, Any], sizes: CallSizes
    ) -> None:
        """One call, on memory that is in order with `stream`. Without a `workspace`, it takes its own."""
        self.in_turn(scalars, self._launch_or_capture, addresses, workspace, stream, sizes)

    def run_part(self, part: Executable, named: Mapping[str, int], workspace: int, scalars: Mapping[str, Any]) -> None:
        """Some of the plan's launches, at fixed sizes and on the default stream: for looking between its steps."""

        def launch() -> int:
            assert self.loaded
            self.loaded.prepare({**self._weight_addresses, **named}, self._scalars, workspace, 0, part)()
            return 0

        self.in_turn(scalars, launch)

    def _launch_or_capture(self, addresses: Sequence[int], workspace: int | None, stream: int, sizes: CallSizes) -> int:
        if capture := driver.capture_id(stream):
            self.prepare(addresses, workspace, stream, sizes, capture)()
        else:
            self.launch(addresses, workspace, stream, sizes)
        return capture

    def launch(self, addresses: Sequence[int], workspace: int | None, stream: int, sizes: CallSizes) -> None:
        """Launches on a stream that is not being captured. It is called `in_turn`."""
        key = stream_key(stream)
        if (launcher := self._launchers.get((key, sizes.band))) is None:
            assert self.loaded
            if len(self._launchers) >= MAX_PREPARED_STREAMS:
                self._launchers.clear()
            call = CallLayout(self.names, self._parameters, self._weight_addresses)
            launcher = Launcher(self.loaded, self._executables[sizes.band], call, self._scalars, stream)
            self._launchers[key, sizes.band] = launcher
        launcher((*addresses, self.workspace(key) if workspace is None else workspace, *sizes.values))

    def prepare(
        self, addresses: Sequence[int], workspace: int | None, stream: int, sizes: CallSizes, capture: int = 0
    ) -> Launches:
        """The launches on these addresses for good, or for the capture with that id. It is called `in_turn`."""
        assert self.loaded
        if capture:
            for name in self._scalars:
                raise UsageError(
                    f"a CUDA graph would freeze the host scalar `{name}`: to capture this plan, "
                    "make it a one-element device tensor in place of `is_pass_by_value`"
                )
            self.keep_until_closed()
        if workspace is None:
            workspace = self.workspace(("capture", capture, stream) if capture else stream_key(stream))
        named = self._weight_addresses | dict(zip(self.names, addresses, strict=True))
        setting = dict(zip(self._parameters, sizes.values, strict=True))
        return self.loaded.prepare(named, self._scalars, workspace, stream, self._executables[sizes.band], setting)

    @cached_property
    def event(self) -> driver.Event:
        """For ordering streams. It is used under `lock`."""
        return driver.Event(self.context)

    def keep_until_closed(self, *owners: object) -> None:
        """Keeps the plan, and those arrays' memory, for a CUDA graph that captured them."""
        _captured.add(self)
        self._kept_arrays.extend(owners)

    def close(self) -> None:
        with self.lock:
            self.loaded = None
            self._launchers.clear()
        self._unload()
        self._borrowed_storages = []
        _captured.discard(self)


def _unload(held: tuple[Loaded, dict[Hashable, driver.Memory], list[object], InFlight]) -> None:
    loaded, workspaces, kept_arrays, in_flight = held
    loaded.close()
    while workspaces:
        workspaces.popitem()[1].close()
    kept_arrays.clear()
    in_flight.release_finished()
