"""Compiled work as plain data: launches, the steps that they make up, and the schedule of a region or a graph.

Launches name their tensors. Addresses come when a schedule is bound.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from cudnn_compile.plan.decoding import from_fields

Window = tuple[str, str, int]  # a tensor, the one whose memory it lies in, and its offset there in bytes


@dataclass(frozen=True)
class TensorMap:
    """How TMA tiles a tensor, swizzled by rows of the box. `dim` and `box` count elements, innermost axis first."""

    dim: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of every axis but the innermost
    box: tuple[int, ...]
    steps: tuple[int, ...] = (1, 1, 1, 1)  # the driver's elementStrides: every n-th element of a box is copied
    element_bytes: int = 2  # 1, 2 or 4


@dataclass(frozen=True)
class KernelLaunch:
    """A generated kernel. Its parameters are `maps`, `pointers`, `scalars` as double or i64, and `sizes` as int.

    In a plan with ranges, `grid`, `sizes` and the maps' dims and strides may vary. Its grid is never 0.
    """

    kind: str = field(default="kernel", init=False)
    entry: str
    grid: int
    block: int
    pointers: tuple[str, ...]
    writes: tuple[str, ...]
    scalars: tuple[str, ...] = ()
    maps: tuple[tuple[str, TensorMap], ...] = ()
    sizes: tuple[int, ...] = ()
    shared_bytes: int = 0
    carveout: int | None = None  # the percentage of a multiprocessor's shared memory to set aside; L1 has the rest
    in_place: tuple[tuple[str, str], ...] = ()  # (written, read) pairs that may share memory
    is_copy: bool = False  # it only copies its one `in_place` pair, so it is not run where they do share memory
    source: str = field(default="", repr=False)  # CUDA C++; replaced by `cubin` once compiled
    cubin: bytes = field(default=b"", repr=False)

    @classmethod
    def decode(cls, fields: Mapping[str, Any], blobs: Sequence[bytes]) -> "KernelLaunch":
        maps = tuple((name, from_fields(TensorMap, tiling)) for name, tiling in fields["maps"])
        return from_fields(cls, fields, cubin=blobs[fields["cubin"]], maps=maps)

    @property
    def tensors(self) -> tuple[str, ...]:
        return (*(name for name, _ in self.maps), *self.pointers, *self.scalars)

    def renamed(self, names: Mapping[str, str]) -> "KernelLaunch":
        return replace(
            self,
            pointers=_rename(self.pointers, names),
            writes=_rename(self.writes, names),
            scalars=_rename(self.scalars, names),
            maps=tuple((names.get(name, name), tiling) for name, tiling in self.maps),
            in_place=tuple((names.get(a, a), names.get(b, b)) for a, b in self.in_place),
        )


@dataclass(frozen=True)
class CudnnLaunch:
    """A serialized cuDNN execution plan. `uids[i]` is what the plan calls `operands[i]`."""

    kind: str = field(default="cudnn", init=False)
    uids: tuple[int, ...]
    operands: tuple[str, ...]
    writes: tuple[str, ...]
    constants: tuple[tuple[int, bytes], ...]
    scratch: str | None  # the buffer that is cuDNN's workspace
    plan: bytes = field(repr=False)

    @classmethod
    def decode(cls, fields: Mapping[str, Any], blobs: Sequence[bytes]) -> "CudnnLaunch":
        constants = tuple((uid, blobs[position]) for uid, position in fields["constants"])
        return from_fields(cls, fields, plan=blobs[fields["plan"]], constants=constants)

    @property
    def tensors(self) -> tuple[str, ...]:
        return self.operands if self.scratch is None else (*self.operands, self.scratch)

    def renamed(self, names: Mapping[str, str]) -> "CudnnLaunch":
        return replace(
            self,
            operands=_rename(self.operands, names),
            writes=_rename(self.writes, names),
            scratch=self.scratch and names.get(self.scratch, self.scratch),
        )


Launch = KernelLaunch | CudnnLaunch
_LAUNCH_TYPES: Mapping[str, type[Launch]] = {launch_type.kind: launch_type for launch_type in get_args(Launch)}


def decode_launch(entry: Mapping[str, Any], blobs: Sequence[bytes]) -> Launch:
    """A launch from its entry in a plan's header, which gives each of its byte strings as a position in `blobs`."""
    fields = dict(entry)
    return _LAUNCH_TYPES[fields.pop("kind")].decode(fields, blobs)


def _rename(old: tuple[str, ...], names: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(names.get(name, name) for name in old)


@dataclass(frozen=True)
class Trial:
    """What became of one candidate: its time, the reason that it lost, or both."""

    engine: str
    time_us: float | None = None
    lost: str | None = None


@dataclass(frozen=True)
class Step:
    """The launches that compute some nodes.

    A step is not `finished` if it was built without the driver that cuDNN needs to list its engines. It then holds a
    generated kernel as a fallback. A step that runs `once` prepares weights: a model's calls leave it out.
    """

    kind: Literal["cudnn", "generated"]
    engine: str
    nodes: tuple[str, ...]
    launches: tuple[Launch, ...]
    finished: bool = True
    floor_us: float = 0.0
    time_us: float | None = None
    trials: tuple[Trial, ...] = ()
    once: bool = False


@dataclass(frozen=True)
class Schedule:
    """Steps in order, and the bytes of each temporary buffer that they use."""

    steps: tuple[Step, ...]
    buffers: Mapping[str, int] = field(default_factory=dict)
    windows: tuple[Window, ...] = ()

    @property
    def launches(self) -> Iterator[Launch]:
        return (launch for step in self.steps for launch in step.launches)

    @property
    def engine(self) -> str:
        return " + ".join(step.engine for step in self.steps)

    def renamed(self, names: Mapping[str, str]) -> "Schedule":
        steps = (replace(s, launches=tuple(launch.renamed(names) for launch in s.launches)) for s in self.steps)
        return Schedule(
            tuple(steps),
            {names.get(name, name): size for name, size in self.buffers.items()},
            tuple((names.get(name, name), names.get(base, base), offset) for name, base, offset in self.windows),
        )


@dataclass(frozen=True)
class Workspace:
    """Where each temporary buffer lies in the one allocation that a schedule's steps share, and each window.

    Where the steps that run once are run apart, their buffers are allocations of their own, of the sizes in `prepared`,
    and the other steps' lie in the workspace `of_calls`, which is no larger than this one.
    """

    size: int
    offsets: Mapping[str, int]
    windows: tuple[Window, ...] = ()
    prepared: Mapping[str, int] = field(default_factory=dict)
    of_calls: "Workspace | None" = None

    @classmethod
    def decode(cls, fields: Mapping[str, Any]) -> "Workspace":
        return from_fields(cls, fields, of_calls=fields.get("of_calls") and cls.decode(fields["of_calls"]))

    def locate(self, addresses: Mapping[str, int], start: int) -> dict[str, int]:
        """The address of every tensor, given those of the inputs and outputs, and where the workspace starts."""
        located = {**addresses, **{name: start + offset for name, offset in self.offsets.items()}}
        return located | {name: located[base] + offset for name, base, offset in self.windows}


@dataclass(frozen=True)
class Executable:
    """A compiled schedule, ready to load. `once` has the positions of the launches that prepare weights."""

    launches: tuple[Launch, ...]
    workspace: Workspace
    once: frozenset[int] = frozenset()

    @classmethod
    def of(cls, steps: Iterable[Step], workspace: Workspace) -> "Executable":
        launches = [(launch, step.once) for step in steps for launch in step.launches]
        once = frozenset(position for position, (_, is_once) in enumerate(launches) if is_once)
        return cls(tuple(launch for launch, _ in launches), workspace, once)

    @property
    def preparation(self) -> tuple[Launch, ...]:
        return tuple(self.launches[position] for position in sorted(self.once))

    @property
    def calls(self) -> "Executable":
        """The other launches, to which the prepared buffers are inputs."""
        launches = tuple(launch for position, launch in enumerate(self.launches) if position not in self.once)
        return Executable(launches, self.workspace.of_calls or self.workspace)


def memory_uses(launches: Iterable[Launch], windows: Iterable[Window]) -> list[list[str]]:
    """The tensor or buffer behind each tensor of each launch."""
    bases = {name: base for name, base, _ in windows}
    return [[bases.get(name, name) for name in launch.tensors] for launch in launches]


def memory_used_by(executables: Iterable[Executable]) -> dict[str, None]:
    """The tensors and buffers behind the launches of any of these, in order."""
    uses = (names for each in executables for names in memory_uses(each.launches, each.workspace.windows))
    return dict.fromkeys(name for names in uses for name in names)
