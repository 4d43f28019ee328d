"""Lists cuDNN's engines for a graph, builds them into plans, and runs plans. It knows nothing of ops."""

import json
import re
import textwrap
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from ctypes import byref, c_void_p
from dataclasses import dataclass
from typing import Any, Self

from cudnn_compile.cuda.cudnn_backend import (
    Attributes,
    CudnnError,
    Descriptor,
    Resource,
    check,
    library,
    library_path,
    take_last_reason,
    version,
)
from cudnn_compile.diagnostics import InstallationError, UsageError

__all__ = [
    "NEEDS_DRIVER",
    "CudnnError",
    "Description",
    "Engine",
    "ExecutionPlan",
    "Handle",
    "OperationGraph",
    "VariantPack",
    "device_properties",
    "installed_version",
    "library_path",
    "version",
]

# A graph as plain data: descriptors, each {"type": TYPE, "attributes": {NAME: [KIND, [VALUE, ...]]}}, in cuDNN's
# names without their prefixes. A BACKEND_DESCRIPTOR value is the position of an earlier descriptor in the list.
Description = Sequence[Mapping[str, Any]]

NEEDS_DRIVER = "cuDNN has no precompiled engine for it, and lists the others only where there is a CUDA driver"
_HEURISTICS = ("A", "B", "FALLBACK")
_LONGEST_REASON = 240
_MOST_MEMBERS = 64  # more than cuDNN has kinds of knob or of note


def installed_version() -> str | None:
    """`version()`, or None where no usable cuDNN is installed."""
    try:
        return version()
    except InstallationError:
        return None


def device_properties(ordinal: int) -> dict[str, Any]:
    """cuDNN's description of a local GPU, from which it can choose engines on a machine that lacks that GPU."""
    with Descriptor("DEVICEPROP", {"DEVICEPROP_DEVICE_ID": ("INT32", [ordinal])}) as properties:
        return dict(json.loads(properties.text("DEVICEPROP_JSON_REPRESENTATION")))


def _properties_descriptor(properties: Mapping[str, Any]) -> Descriptor:
    try:
        return Descriptor("DEVICEPROP", {"DEVICEPROP_JSON_REPRESENTATION": ("CHAR", json.dumps(properties).encode())})
    except CudnnError as error:
        if error.status != "BAD_PARAM":
            raise
        raise UsageError(
            f"cuDNN {version()} does not accept the target file, which lacks a property or has one of the wrong type "
            f"({error.reason}); write it again with `cudnn-compile doctor --save-target FILE`"
        ) from None


class Handle(Resource):
    """cuDNN's state for the CUDA context that is current. Threads may share it: their launches take turns."""

    def __init__(self) -> None:
        pointer = c_void_p()
        check(library().cudnnCreate(byref(pointer)), "create a handle")
        super().__init__(pointer, library().cudnnDestroy)
        self.lock = threading.Lock()
        self.stream = 0


@dataclass(frozen=True)
class Engine:
    """An engine with its knob settings. `notes` are its numerical and behaviour notes, such as NONDETERMINISTIC."""

    index: int
    knobs: tuple[tuple[str, int], ...] = ()
    notes: frozenset[str] = frozenset()

    @property
    def label(self) -> str:
        return " ".join([f"cudnn:{self.index}", *(f"{name}={value}" for name, value in self.knobs)])


class OperationGraph:
    """A lowered graph on a device: the one behind a handle, or one that cuDNN's device properties describe.

    A graph that cuDNN turns down is no error: it has no engines, and `refusal` says why.
    """

    def __init__(self, description: Description, where: Handle | Mapping[str, Any]) -> None:
        self.refusal: str | None = None
        self._graph: Descriptor | None = None
        self._properties: Descriptor | None = None
        self._handle = where if isinstance(where, Handle) else None
        with ExitStack() as owned:
            if not isinstance(where, Handle):
                self._properties = owned.enter_context(_properties_descriptor(where))
            try:
                self._graph = self._finalize(description, owned)
            except CudnnError as error:
                if error.status.startswith("SUBLIBRARY"):
                    raise InstallationError(f"{library_path()} is incomplete or mixes versions: {error}") from error
                self.refusal = str(error)
            self._owned = owned.pop_all()

    def _finalize(self, description: Description, owned: ExitStack) -> Descriptor:
        made: list[Descriptor] = []
        for entry in description:
            attributes = {
                name: (kind, [made[position] for position in values] if kind == "BACKEND_DESCRIPTOR" else values)
                for name, (kind, values) in entry["attributes"].items()
            }
            made.append(owned.enter_context(Descriptor(entry["type"], attributes)))
        operations = [d for d, entry in zip(made, description, strict=True) if entry["type"].startswith("OPERATION_")]
        attributes = {"OPERATIONGRAPH_OPS": ("BACKEND_DESCRIPTOR", operations)}
        if self._handle:
            attributes["OPERATIONGRAPH_HANDLE"] = ("HANDLE", [self._handle])
        return owned.enter_context(Descriptor("OPERATIONGRAPH", attributes))

    def _on_device(self, kind: str) -> Attributes:
        """What ties a descriptor of type `kind` to this graph and its device."""
        attributes = {f"{kind}_OPERATION_GRAPH": ("BACKEND_DESCRIPTOR", [self._graph])}
        if self._properties:
            attributes[f"{kind}_DEVICEPROP"] = ("BACKEND_DESCRIPTOR", [self._properties])
        return attributes

    def engines(self) -> list[Engine]:
        """What heuristics A, B and FALLBACK offer, in that order, each once."""
        if self._graph is None:
            return []
        found: list[Engine] = []
        reason = ""
        take_last_reason()
        for mode in _HEURISTICS:
            try:
                found += self._offered(mode)
                reason = reason or take_last_reason()
            except CudnnError as error:
                reason = reason or str(error)
        if not found:
            self.refusal = _explain(reason)
        return list(dict.fromkeys(found))

    def _offered(self, mode: str) -> list[Engine]:
        attributes = {**self._on_device("ENGINEHEUR"), "ENGINEHEUR_MODE": ("HEUR_MODE", [mode])}
        with Descriptor("ENGINEHEUR", attributes) as heuristic:
            count = heuristic.count("ENGINEHEUR_RESULTS", "BACKEND_DESCRIPTOR")
            return [_read_engine(c) for c in heuristic.descriptors("ENGINEHEUR_RESULTS", "ENGINECFG", count)]

    def build(self, engine: Engine) -> tuple[str, int]:
        """Compiles an engine, and returns the plan's JSON and the bytes of workspace that it needs."""
        if self._graph is None:
            raise CudnnError(f"build {engine.label}", "NOT_SUPPORTED", self.refusal or "the graph is closed")
        with ExitStack() as owned:

            def make(kind: str, attributes: Attributes) -> Descriptor:
                return owned.enter_context(Descriptor(kind, attributes))

            chosen = make("ENGINE", {**self._on_device("ENGINE"), "ENGINE_GLOBAL_INDEX": ("INT64", [engine.index])})
            knobs = [
                make(
                    "KNOB_CHOICE",
                    {"KNOB_CHOICE_KNOB_TYPE": ("KNOB_TYPE", [name]), "KNOB_CHOICE_KNOB_VALUE": ("INT64", [value])},
                )
                for name, value in engine.knobs
            ]
            config = make(
                "ENGINECFG",
                {
                    "ENGINECFG_ENGINE": ("BACKEND_DESCRIPTOR", [chosen]),
                    "ENGINECFG_KNOB_CHOICES": ("BACKEND_DESCRIPTOR", knobs),
                },
            )
            plan = make("EXECUTION_PLAN", {"EXECUTION_PLAN_ENGINE_CONFIG": ("BACKEND_DESCRIPTOR", [config])})
            (workspace,) = plan.values("EXECUTION_PLAN_WORKSPACE_SIZE", "INT64")
            return plan.text("EXECUTION_PLAN_JSON_REPRESENTATION"), workspace

    def close(self) -> None:
        self._graph = self._properties = self._handle = None
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _explain(log: str) -> str:
    """Cuts the log of a heuristic that found nothing, a chain of failed checks for each engine, to the first causes."""
    if "libcuda == nullptr" in log:
        return NEEDS_DRIVER
    causes = re.findall(r"\} \w+: \w+; Reason: (.*?) ?(?=Warning:|Error:|\{\"|$)", log) or [log]
    detail = textwrap.shorten("; ".join(dict.fromkeys(causes)), _LONGEST_REASON)
    return "cuDNN has no engine for it" + (f" ({detail})" if detail else "")


def _read_engine(config: Descriptor) -> Engine:
    (engine,) = config.descriptors("ENGINECFG_ENGINE", "ENGINE")
    knobs = [
        (knob.values("KNOB_CHOICE_KNOB_TYPE", "KNOB_TYPE")[0], knob.values("KNOB_CHOICE_KNOB_VALUE", "INT64")[0])
        for knob in config.descriptors("ENGINECFG_KNOB_CHOICES", "KNOB_CHOICE", _MOST_MEMBERS)
    ]
    notes = [
        n for kind in ("NUMERICAL_NOTE", "BEHAVIOR_NOTE") for n in engine.values(f"ENGINE_{kind}", kind, _MOST_MEMBERS)
    ]
    return Engine(engine.values("ENGINE_GLOBAL_INDEX", "INT64")[0], tuple(sorted(knobs)), frozenset(notes))


class VariantPack(Descriptor):
    """The addresses that a plan runs on. It owns none of that memory."""

    def __init__(self, pointers: Mapping[int, int], workspace: int) -> None:
        attributes = {
            "VARIANT_PACK_UNIQUE_IDS": ("INT64", list(pointers)),
            "VARIANT_PACK_DATA_POINTERS": ("VOID_PTR", list(pointers.values())),
            "VARIANT_PACK_WORKSPACE": ("VOID_PTR", [workspace]),
        }
        super().__init__("VARIANT_PACK", attributes)


class ExecutionPlan(Descriptor):
    """A plan loaded from its JSON. Closing it unloads its kernels, so it must outlive CUDA graphs that captured it."""

    def __init__(self, handle: Handle, plan_json: str) -> None:
        attributes: Attributes = {
            "EXECUTION_PLAN_JSON_REPRESENTATION": ("CHAR", plan_json.encode() + b"\0"),
            "EXECUTION_PLAN_HANDLE": ("HANDLE", [handle]),
        }
        super().__init__("EXECUTION_PLAN", attributes)
        self._execute = library().cudnnBackendExecute

    def bind(self, pointers: Mapping[int, int], workspace: int) -> VariantPack:
        """`pointers` has an address for each uid. A by-value tensor's is on the host, and is read by `execute`."""
        return VariantPack(pointers, workspace)

    def execute(self, handle: Handle, pack: VariantPack, stream: int) -> None:
        """Launches the plan on `stream`. The handle's CUDA context must be current."""
        with handle.lock:
            if stream != handle.stream:
                check(library().cudnnSetStream(handle.pointer, stream), "set the stream")
                handle.stream = stream
            if status := self._execute(handle.pointer, self.pointer, pack.pointer):
                check(status, "run the plan")
