"""The plan file: a fixed prefix, a JSON header, and blobs of GPU code. docs/plans.md describes the format."""

import hashlib
import json
import os
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from cudnn_compile import sizes
from cudnn_compile.diagnostics import PlanError, UsageError
from cudnn_compile.dtypes import DType
from cudnn_compile.files import check_output, first_bytes, refuse_model, write_atomically
from cudnn_compile.ir import Tensor
from cudnn_compile.plan.bands import BandPlan, SizeTable, with_sizes
from cudnn_compile.plan.decoding import from_fields
from cudnn_compile.plan.migrations import FORMAT_VERSION, migrate
from cudnn_compile.plan.obsolete import changed_result
from cudnn_compile.plan.persistent import Persistent, with_runs
from cudnn_compile.plan.steps import CudnnLaunch, Executable, Step, Trial, Workspace, decode_launch
from cudnn_compile.sizes import Band, Size

MAGIC = b"\x89CUDNNPLAN\r\n"
_PREFIX = struct.Struct(f"<{len(MAGIC)}sIQQ32s")  # magic, version, header bytes, blob bytes, SHA-256 of both
_KEYS_WITH_SIZES = ("settings", "tensors", "steps", "ranges", "bands", "band")
_REBUILD = "compile its graph again: cudnn-compile compile GRAPH -o DIR"


class NewerFormatError(PlanError):
    """The plan is from a later release, which may well find it whole."""


@dataclass(frozen=True)
class PlanFile:
    """All that a plan holds. `graph` is a graph file's content, from which the plan can be built again.

    With `ranges`, `steps` has those of every band, and `workspace` only the size that suffices for them all. `at` gives
    the plan of one setting.
    """

    name: str
    graph: Mapping[str, Any]
    params: Mapping[str, int]
    settings: Mapping[str, Any]  # those of `compile`: effort, engines, and the graph's three options
    device: str
    cudnn_version: str
    libraries: Mapping[str, str]  # the versions of the other software that made it
    tuned: bool
    verified: bool
    floor_us: float
    tensors: tuple[Tensor, ...]  # inputs, host scalars and outputs
    steps: tuple[Step, ...]
    workspace: Workspace
    placement: str | None = None  # the digest of the placed graph whose tensors the launches name
    # A cache also serves a plan to a graph whose virtual tensors have other names, or whose nodes have another order.
    # The launches then follow this graph: the one that was compiled, under the node names of `graph`.
    compiled_graph: Mapping[str, Any] | None = None
    cache_key: str | None = None  # in a cache: the digest that it is filed under
    ranges: Band | None = None  # every setting that it serves
    bands: tuple[BandPlan, ...] = ()  # each setting lies in one of them
    band: Band | None = None  # in a result of `at`: the band that its steps were compiled for
    persistent: Persistent | None = None  # if the persistent kernel was tried
    format_version: int = field(default=FORMAT_VERSION, compare=False)  # of the file that it was read from

    @property
    def executable(self) -> Executable:
        """The launches of a call. Their offsets are those of its own `workspace`, which may not be the plan's."""
        assert not self.bands, "a plan with ranges has one for each band"
        if self.persistent and self.persistent.workspace:
            return Executable.of(with_runs(self.steps, self.persistent.runs), self.persistent.workspace)
        return Executable.of(self.steps, self.workspace)

    @property
    def has_runs(self) -> bool:
        """Whether the persistent kernel takes some of its steps."""
        return bool(self.persistent and self.persistent.runs)

    @property
    def separately(self) -> "PlanFile":
        """The same steps, each with launches of its own."""
        return replace(self, persistent=None)

    @property
    def executables(self) -> list[Executable]:
        """One for each band. A plan without ranges has one."""
        own = [Executable.of(self.steps[each.first_step : each.end_step], each.workspace) for each in self.bands]
        return own or [self.executable]

    def at(self, setting: Mapping[str, int] | None = None) -> "PlanFile":
        """The plan with fixed sizes, at these values of its varying parameters or else at those of `params`."""
        if self.ranges is None:
            return self
        setting = {name: (setting or {}).get(name, value) for name, value in self.ranges.typical.items()}
        if reason := self.ranges.why_outside(setting):
            raise UsageError(f"{self.name}: {reason}")
        chosen = next(each for each in self.bands if setting in each.band)
        own = self.tensors, self.steps[chosen.first_step : chosen.end_step], chosen.workspace
        tensors, steps, workspace = sizes.at(own, setting)
        fixed = replace(self, tensors=tensors, steps=steps, workspace=workspace, ranges=None, bands=())
        params = {**self.params, **setting}
        return replace(fixed, params=params, floor_us=chosen.floor_us, placement=chosen.placement, band=chosen.band)

    def has_launch(self, kind: str) -> bool:
        return any(launch.kind == kind for step in self.steps for launch in step.launches)

    @property
    def needs_cudnn(self) -> bool:
        """If not, the plan runs with any cuDNN or none, and `cudnn_version` only records how it was built."""
        return self.has_launch(CudnnLaunch.kind)

    @property
    def obsolete(self) -> str | None:
        """Why the plan must not run: the release that made it had other rules for its numbers."""
        steps = [(step.kind, step.nodes) for step in self.steps]
        return changed_result(self.libraries["cudnn_compile"], self.graph, steps)

    def refuse_if_obsolete(self) -> None:
        if reason := self.obsolete:
            raise PlanError(f"{self.name} is obsolete: {reason}; compile its graph file again")


def has_plan_suffix(path: Path) -> bool:
    return path.suffix.lower() == ".plan"


def is_plan(path: Path) -> bool:
    """By its name or, since `Plan.save` takes any name, by its first bytes. A pipe is not read."""
    try:
        return has_plan_suffix(path) or (path.is_file() and first_bytes(path, len(MAGIC)) == MAGIC)
    except OSError:
        return False  # whatever reads it next says why it cannot


def encode(plan: PlanFile) -> bytes:
    blobs: dict[bytes, int] = {}
    size_table = SizeTable()

    def plain(value: object) -> object:
        if isinstance(value, bytes):
            return blobs.setdefault(value, len(blobs))
        if isinstance(value, DType):
            return value.name
        if isinstance(value, Band | Size):
            return size_table.reference(value)
        if is_dataclass(value):
            return {each.name: getattr(value, each.name) for each in fields(value)}
        raise TypeError(type(value))

    content = json.loads(json.dumps(plan, default=plain))
    if size_table:
        content["size_table"] = size_table.encoded()
    content["format_version"] = FORMAT_VERSION  # as in the prefix, which the checksum does not cover
    header = json.dumps({**content, "blobs": [len(blob) for blob in blobs]}, separators=(",", ":")).encode()
    body = b"".join([header, *blobs])
    prefix = _PREFIX.pack(MAGIC, FORMAT_VERSION, len(header), len(body) - len(header), hashlib.sha256(body).digest())
    return prefix + body


def unpack(data: bytes, origin: str) -> tuple[dict[str, Any], list[bytes]]:
    """The checked header, as plain data in the current format, and the blobs. `origin` names the data in errors."""
    if not data or data[: len(MAGIC)] != MAGIC[: len(data)]:
        raise PlanError(f"{origin} is {'not a plan file' if data else 'empty'}; {_REBUILD}")
    if len(data) < _PREFIX.size:
        raise PlanError(f"{origin} is truncated; {_REBUILD}")
    _, version, header_bytes, blob_bytes, digest = _PREFIX.unpack_from(data)
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{origin} has format version {version}, newer than this release's {FORMAT_VERSION}; "
            f"upgrade cudnn-compile, or {_REBUILD}"
        )
    body = memoryview(data)[_PREFIX.size :]
    if len(body) < header_bytes + blob_bytes:
        raise PlanError(f"{origin} is truncated: {header_bytes + blob_bytes - len(body)} bytes are missing; {_REBUILD}")
    if version < 1 or len(body) != header_bytes + blob_bytes or hashlib.sha256(body).digest() != digest:
        raise PlanError(f"{origin} is damaged or was altered: its checksum does not match; {_REBUILD}")
    try:
        header = json.loads(bytes(body[:header_bytes]))
        if header.setdefault("format_version", version) != version:  # formats 1 and 2 do not repeat it
            raise PlanError(f"{origin} is damaged or was altered: it gives two format versions; {_REBUILD}")
        migrate(header, version)
        ends = list(accumulate(header.pop("blobs"), initial=header_bytes))
        return header, [bytes(body[start:end]) for start, end in pairwise(ends)]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _malformed(origin, error) from None


def decode(data: bytes, origin: str) -> PlanFile:
    return from_header(*unpack(data, origin), origin)


def from_header(header: Mapping[str, Any], blobs: list[bytes], origin: str) -> PlanFile:
    """The plan that `unpack` gave these parts of."""
    try:
        return _plan(header, blobs)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _malformed(origin, error) from None


def _malformed(origin: str, error: Exception) -> PlanError:
    return PlanError(f"{origin} is damaged: its header is malformed ({error!r}); {_REBUILD}")


def _step(entry: Mapping[str, Any], blobs: list[bytes]) -> Step:
    launches = tuple(decode_launch(launch, blobs) for launch in entry["launches"])
    trials = tuple(from_fields(Trial, trial) for trial in entry["trials"])
    return from_fields(Step, entry, launches=launches, trials=trials)


def _plan(header: Mapping[str, Any], blobs: list[bytes]) -> PlanFile:
    if "size_table" in header:
        resolved = with_sizes({key: header[key] for key in _KEYS_WITH_SIZES}, header["size_table"])
        header = {key: value for key, value in header.items() if key != "size_table"} | resolved
    bands = header.get("bands", ())
    return from_fields(
        PlanFile,
        header,
        bands=tuple(from_fields(BandPlan, each, workspace=Workspace.decode(each["workspace"])) for each in bands),
        tensors=tuple(from_fields(Tensor, tensor, dtype=DType[tensor["dtype"]]) for tensor in header["tensors"]),
        steps=tuple(_step(step, blobs) for step in header["steps"]),
        workspace=Workspace.decode(header["workspace"]),
        persistent=header.get("persistent") and Persistent.decode(header["persistent"], blobs),
    )


def read(path: str | os.PathLike[str]) -> PlanFile:
    try:
        with Path(path).open("rb") as file:
            start = file.read(len(MAGIC))  # some other file may be huge
            if start != MAGIC:
                refuse_model(Path(path))
            return decode(start + file.read() if start == MAGIC else start, str(path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _looks_like_plan(path: Path) -> bool:
    """True of a plan file, even one that is truncated or whose magic number a copy in text mode has changed."""
    start = first_bytes(path, len(MAGIC) + 4)
    return MAGIC.startswith(start) or b"CUDNNPLAN" in start


def check_destination(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuses to replace a file that is not a plan of ours: TensorRT, for one, writes NAME.plan too."""
    check_output(path, "a cudnn-compile plan", _looks_like_plan, inputs)


def write(plan: PlanFile, path: str | os.PathLike[str]) -> None:
    check_destination(Path(path))
    write_atomically(path, encode(plan))
