"""Where a model's weights come from: a checkpoint's files, or the caller's arrays. Both are checked as they open."""

import os
from collections.abc import Hashable, Mapping
from contextlib import closing
from typing import Any, Protocol
from weakref import WeakValueDictionary

from cudnn_compile.cuda import driver
from cudnn_compile.diagnostics import UsageError, check_weights
from cudnn_compile.ir import Tensor
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.preparation import shared_preparation
from cudnn_compile.plan.steps import Executable, Workspace, memory_used_by
from cudnn_compile.runtime import arrays, checks
from cudnn_compile.runtime.loaded import Loaded
from cudnn_compile.runtime.preparation import allocate, prepare_weights, view_in
from cudnn_compile.runtime.resident import Resident
from cudnn_compile.runtime.view import View

# The weights that some model holds as they were read, so that another which reads the same need not.
_on_gpus: WeakValueDictionary[Hashable, driver.Memory] = WeakValueDictionary()


class WeightSource(Protocol):
    ordinal: int  # the GPU that the weights are on, or go to

    def fetch(self, name: str) -> View:
        """The weight on the GPU, whose context is current, for work on the default stream."""


class _Checkpoint:
    def __init__(self, path: str | os.PathLike[str], weights: Mapping[str, Tensor], device: int | None) -> None:
        from cudnn_compile.arrays import StoredTensors  # only files need NumPy

        self._stored, self._weights = StoredTensors([path], list(weights.values())), weights
        self.ordinal = driver.chosen_ordinal(device)

    def fetch(self, name: str) -> View:
        from cudnn_compile.arrays import laid_out

        tensor = self._weights[name]
        key = self._stored.identity(name), self.ordinal, tensor.dtype, tensor.stride, tensor.alignment
        if (memory := _on_gpus.get(key)) is None:
            host = laid_out(tensor, self._stored[name])
            memory = allocate(driver.context(self.ordinal), tensor)
            driver.upload(view_in(memory, tensor).address, host.ctypes.data, host.nbytes)
            _on_gpus[key] = memory
        return view_in(memory, tensor.as_passed, self.ordinal)


class _GpuArrays:
    def __init__(self, given: Mapping[str, Any], weights: Mapping[str, Tensor], device: int | None) -> None:
        self._views: dict[str, View] = {}

        def add(name: str) -> None:
            self._views[name] = arrays.view_of(name, given[name])
            checks.check_array(weights[name].as_passed, self._views[name])

        check_weights("the mapping", weights, given, add)
        chosen = driver.chosen_ordinal(device)
        self.ordinal = checks.common_ordinal(self._views) if self._views else chosen
        if device is not None and chosen != self.ordinal:
            raise UsageError(f"`device` is {device}, but the weights are on device {self.ordinal}")

    def fetch(self, name: str) -> View:
        return self._views[name]


def open_source(source: object, weights: Mapping[str, Tensor], device: int | None) -> WeightSource:
    if isinstance(source, Mapping):
        return _GpuArrays(source, weights, device)
    if isinstance(source, str | os.PathLike):
        return _Checkpoint(source, weights, device)
    raise UsageError(
        f"weights come from a .safetensors file, a folder or a mapping of GPU arrays, not a {type(source).__name__}"
    )


def resident_with_weights(content: PlanFile, weights: Mapping[str, Tensor], source: WeightSource) -> Resident:
    """The plan's calls on the source's GPU, with all that they read of the weights, ready for any stream."""
    executable, calls = shared_preparation(content.executables)
    read = memory_used_by(calls)
    with driver.context(source.ordinal) as context, driver.capture_exempt():
        context.wait_until_idle()  # any stream may still be writing the caller's arrays
        with closing(Loaded(context, Executable(executable.preparation, Workspace(0, {})))) as loaded:
            try:
                held = prepare_weights(loaded, executable, weights, source.fetch, read, stream=0)
            except driver.OutOfMemoryError:
                held = None  # past this block, nothing refers to what was loaded
        if held is None:
            raise driver.OutOfMemoryError(
                f"the weights take {sum(tensor.nbytes for tensor in weights.values()) / 2**30:.1f} GiB, and "
                f"{context.device.name} has {driver.free_memory() / 2**30:.1f} GiB free"
            )
    borrowed = [(weights[name].as_passed, view.address) for name, view in held.items() if view.array is not None]
    given = [tensor for tensor in content.tensors if not tensor.weight]
    return Resident(source.ordinal, content, calls, given, held, borrowed)
