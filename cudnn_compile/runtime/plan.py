"""The plan that users hold, and the model that it becomes with its weights."""

import operator
import os
import shlex
import threading
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

from cudnn_compile.cuda import fork
from cudnn_compile.diagnostics import DeviceError, InstallationError, PlanError, UsageError
from cudnn_compile.ir import Tensor
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.runtime.size_reader import SizeReader

if TYPE_CHECKING:
    from cudnn_compile.runtime.arguments import Arguments
    from cudnn_compile.runtime.binding import Binding
    from cudnn_compile.runtime.resident import Resident
    from cudnn_compile.runtime.shortcut import Shortcut

Finisher = Callable[[PlanFile, int], PlanFile]

_MOST_KINDS = 64  # of calls that have shortcuts
_MOST_SHORTCUTS = 8  # for one kind, as from several GPUs


def _rebuild_command(origin: str | None) -> str:
    path, folder = (shlex.quote(origin), shlex.quote(str(Path(origin).parent))) if origin else ("PLAN", "DIR")
    return f"cudnn-compile compile {path} -o {folder}"


def _check_driver(content: PlanFile, origin: str | None) -> None:
    from cudnn_compile.cuda import driver

    nvrtc_version = content.libraries.get("nvrtc")
    if mismatch := nvrtc_version and driver.nvrtc_mismatch(nvrtc_version):
        raise PlanError(
            f"{origin or content.name} is too new for the driver: {mismatch}; upgrade the driver, or rebuild the plan "
            f"with an NVRTC of the driver's CUDA version: {_rebuild_command(origin)}"
        )


def _check_cudnn(content: PlanFile, origin: str | None) -> None:
    from cudnn_compile.cuda import cudnn

    try:
        installed = cudnn.version()
    except InstallationError as error:
        raise InstallationError(f"{origin or content.name} calls cuDNN {content.cudnn_version}, but {error}") from None
    if installed != content.cudnn_version:
        raise PlanError(
            f"{origin or content.name} was made for {content.device} with cuDNN {content.cudnn_version}, but this "
            f"process has cuDNN {installed}; rebuild it here: {_rebuild_command(origin)}"
        )


def check_machine(content: PlanFile, ordinal: int, origin: str | None) -> None:
    """Refuses a plan that was made for another GPU model, or for another version of a library that it calls."""
    from cudnn_compile.cuda import driver

    if reason := content.obsolete:
        remedy = "compile its graph file again: cudnn-compile compile GRAPH -o DIR"
        raise PlanError(f"{origin or content.name} is obsolete: {reason}; {remedy}")
    if (model := driver.describe(ordinal).model) != content.device:
        raise PlanError(
            f"{origin or content.name} was made for {content.device}, but GPU {ordinal} is {model}; "
            f"rebuild it here: {_rebuild_command(origin)}"
        )
    if content.needs_cudnn:
        _check_cudnn(content, origin)
    if content.has_launch(KernelLaunch.kind):
        _check_driver(content, origin)


class Plan:
    """A compiled graph. It may be called from several threads and streams, and runs on the GPU of its tensors."""

    def __init__(self, content: PlanFile, origin: str | None = None, finish: Finisher | None = None) -> None:
        """`finish` completes a plan that was built without a GPU, when it first meets one."""
        self.content, self._origin, self._finish = content, origin, finish
        self.tensors: Mapping[str, Tensor] = MappingProxyType({t.name: t.as_passed for t in content.tensors})
        self._scalars = {tensor.name: tensor for tensor in content.tensors if tensor.role == "scalar"}
        self._outputs = {tensor.name: tensor for tensor in content.tensors if tensor.role == "output"}
        self._residents: dict[int, Resident] = {}
        self._shortcuts: dict[Hashable, list[Shortcut]] = {}  # by the method, and the names that it was given
        self._lock = threading.Lock()
        self._closed = False

    @property
    def name(self) -> str:
        return self.content.name

    @property
    def params(self) -> Mapping[str, int]:
        return MappingProxyType(self.content.params)

    @cached_property
    def _sizes(self) -> SizeReader | None:
        return SizeReader(self.content.ranges, self.tensors) if self.content.ranges else None

    @property
    def ranges(self) -> Mapping[str, tuple[int, int]]:
        """The least and the most of each parameter that a call reads from its inputs' shapes."""
        return {
            each.name: (each.low, each.high) for each in (self.content.ranges.ranges if self.content.ranges else ())
        }

    def tensors_at(self, **sizes: int) -> Mapping[str, Tensor]:
        """`tensors`, at these values of the parameters in `ranges`. One that is left out has its value in `params`."""
        for name in sizes.keys() - self.ranges.keys():
            raise UsageError(f"`{name}` is not among the plan's ranges: it has {', '.join(self.ranges) or 'none'}")
        if not (self._sizes and self.content.ranges):
            return self.tensors
        for name, value in sizes.items():
            if not isinstance(value, SupportsIndex):
                raise UsageError(f"`{name}` takes an integer, not {value!r}")
            sizes[name] = operator.index(value)
        if reason := self.content.ranges.why_outside(setting := self.content.ranges.typical | sizes):
            raise UsageError(reason)
        return MappingProxyType(self._sizes.tensors_at(setting))

    @property
    def workspace_bytes(self) -> int:
        return self.content.workspace.size

    @property
    def floor_us(self) -> float:
        """The least time that the plan's GPU could take for this graph."""
        return self.content.floor_us

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} for {self.content.device}>"

    def save(self, path: str | os.PathLike[str]) -> None:
        plan_file.write(self.content, path)

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, *, stream: Any = None, **named: Any
    ) -> dict[str, Any]:
        """Allocates the outputs, launches, and returns them. Inputs go by name, as keywords or in one mapping."""
        given = {**inputs, **named} if inputs else named
        kind = ("call", *given)
        for shortcut in self._shortcuts.get(kind, ()):
            if (outputs := shortcut(given, stream, None)) is not None:
                return outputs
        self._check_names({**self._outputs, **given})
        arguments = self._arguments(given, stream)
        resident = self.on_gpu(arguments.ordinal())
        if missing := [name for name in self._outputs if name not in given]:
            given |= arguments.allocate(missing, resident.ordinal)
        self._launch_checked(kind, arguments, resident, stream, None)
        return {name: given[name] for name in self._outputs}

    def execute(self, tensors: Mapping[str, Any], *, stream: Any = None, workspace: Any = None) -> None:
        """Launches on `tensors`, which holds every input, host scalar and output."""
        kind = ("execute" if workspace is None else "execute in a workspace", *tensors)
        for shortcut in self._shortcuts.get(kind, ()):
            if shortcut(tensors, stream, workspace) is not None:
                return
        self._check_names(tensors)
        arguments = self._arguments(tensors, stream)
        self._launch_checked(kind, arguments, self.on_gpu(arguments.ordinal()), stream, workspace)

    def _launch_checked(
        self, kind: Hashable, arguments: "Arguments", resident: "Resident", stream: Any, workspace: Any
    ) -> None:
        arguments.bind(resident, workspace, for_one_call=True)(stream=stream)
        if shortcut := arguments.shortcut(resident, workspace):
            if len(self._shortcuts) >= _MOST_KINDS:
                self._shortcuts.clear()
            self._shortcuts[kind] = [shortcut, *self._shortcuts.get(kind, ())][:_MOST_SHORTCUTS]

    def bind(self, tensors: Mapping[str, Any], *, workspace: Any = None) -> "Binding":
        """Checks the tensors once, and returns a call that launches on them. Host scalars here are its defaults."""
        self._check_names(tensors)
        arguments = self._arguments(tensors, None)
        return arguments.bind(self.on_gpu(arguments.ordinal()), workspace, for_one_call=False)

    def with_weights(self, source: str | os.PathLike[str] | Mapping[str, Any], *, device: int | None = None) -> "Model":
        """The plan with its weights on a GPU, and with whatever depends on them alone computed.

        `source` is a .safetensors file or a folder of shards, which go to GPU `device` (by default the current one), or
        a mapping of GPU arrays, which are used where they are. It may hold other tensors too.
        """
        from cudnn_compile.runtime.weights import open_source, resident_with_weights

        fork.check()
        weights = {tensor.name: tensor for tensor in self.content.tensors if tensor.weight}
        opened = open_source(source, weights, device)
        with self._lock:
            self._check_is_open()
            self._make_ready(opened.ordinal)
        return Model(self.content, resident_with_weights(self.content, weights, opened))

    def _arguments(self, given: Mapping[str, Any], stream: Any) -> "Arguments":
        from cudnn_compile.runtime.arguments import Arguments  # to describe a plan needs no CUDA packages

        return Arguments(self.tensors, given, stream, self._sizes)

    def _check_names(self, given: Mapping[str, Any]) -> None:
        if given.keys() == self.tensors.keys():
            return
        for name in given.keys() - self.tensors.keys():
            raise UsageError(f"the plan has no tensor `{name}`; it takes {', '.join(self.tensors)}")
        if missing := [name for name in self.tensors if name not in given and name not in self._scalars]:
            raise UsageError(f"no tensor was given for {', '.join(f'`{name}`' for name in missing)}")

    def on_gpu(self, ordinal: int) -> "Resident":
        """Loads the plan's kernels on a GPU, unless they are there. The first call would do so too."""
        fork.check()
        with self._lock:
            self._check_is_open()
            if ordinal not in self._residents:
                self._residents[ordinal] = self._load(ordinal)
            return self._residents[ordinal]

    def _check_is_open(self) -> None:
        if self._closed:
            raise UsageError("the plan has been closed")

    def _make_ready(self, ordinal: int) -> None:
        check_machine(self.content, ordinal, self._origin)
        if not self.content.verified:
            if self._finish is None:
                raise PlanError(f"{self.name} was built without a GPU: load it with cudnn_compile.load")
            self.content = self._finish(self.content, ordinal)

    def _load(self, ordinal: int) -> "Resident":
        from cudnn_compile.runtime.resident import Resident

        self._make_ready(ordinal)
        try:
            return Resident(ordinal, self.content, self.content.executables, self.content.tensors)
        except DeviceError:
            _check_driver(self.content, self._origin)  # some of cuDNN's plans hold code from NVRTC too
            raise

    def close(self) -> None:
        """Waits for the GPU and frees the plan's kernels and workspaces. CUDA graphs that captured it must be gone."""
        with self._lock:
            self._closed = True
            self._shortcuts.clear()
            while self._residents:
                self._residents.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Model(Plan):
    """A plan that holds its weights on one GPU, and is called without them. It does not depend on the first plan."""

    def __init__(self, content: PlanFile, resident: "Resident") -> None:
        super().__init__(content)
        self._weight_names = {tensor.name for tensor in content.tensors if tensor.weight}
        self.tensors = MappingProxyType({t.name: t.as_passed for t in content.tensors if not t.weight})
        self._resident = self._residents[resident.ordinal] = resident

    @property
    def workspace_bytes(self) -> int:
        return self._resident.workspace_bytes

    def _check_names(self, given: Mapping[str, Any]) -> None:
        for name in self._weight_names.intersection(given):
            raise UsageError(f"`{name}` is a weight, which the model holds: leave it out")
        super()._check_names(given)

    def _load(self, ordinal: int) -> "Resident":
        raise UsageError(f"the tensors are on device {ordinal}, but the weights are on device {self._resident.ordinal}")
