"""One file of a cache: what it holds, how good it is, and its plan as the asking graph would have it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from cudnn_compile.cache.key import BOUND, Machine, Query, Request, node_digests, title
from cudnn_compile.cuda import nvrtc
from cudnn_compile.diagnostics import GraphError, InstallationError, PlanError
from cudnn_compile.ir import Options
from cudnn_compile.pipeline.options import settings_in
from cudnn_compile.plan import plan_file
from cudnn_compile.plan.obsolete import changed_result, release_numbers
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.steps import CudnnLaunch
from cudnn_compile.tune.settings import EFFORTS, Effort
from cudnn_compile.version import __version__

OBSOLETE, UNFINISHED, UNVERIFIED, VERIFIED = range(4)


class UnreadableError(PlanError):
    """An entry's file cannot be read, as for lack of permission. It may be undamaged."""


def level_of(effort: Effort) -> int:
    """The level of a plan that was built on a GPU."""
    return VERIFIED + EFFORTS.index(effort)


def cuda_major(version: str) -> int:
    return int(version.partition(".")[0])


def newest_cuda(*, on_gpu: bool) -> int | None:
    """The major version of CUDA that this process builds for: its NVRTC's, or its driver's if that is older.

    NVRTC is not in the key, since a plan's results were verified whichever made it. But newer code may not load.
    """
    versions = []
    with suppress(InstallationError):  # a hit needs no NVRTC
        versions.append(nvrtc.version())
    if on_gpu:
        from cudnn_compile.cuda import driver

        versions.append(driver.version())
    return min(map(cuda_major, versions), default=None)


class Merit(NamedTuple):
    """How good a plan is. Of two plans for one key, a cache keeps the one of greater merit."""

    level: int
    release: tuple[int, ...]
    reach: int  # minus its major version of CUDA: code from an older one loads under more drivers

    @classmethod
    def of(cls, plan: Mapping[str, Any], steps: Sequence[Mapping[str, Any]]) -> Self:
        """`plan` is a plan's fields, and `steps` has those of its steps."""
        release, finished = plan["libraries"]["cudnn_compile"], all(step["finished"] for step in steps)
        if changed_result(release, plan["graph"], [(step["kind"], step["nodes"]) for step in steps]):
            level = OBSOLETE
        elif plan["verified"]:
            level = level_of(plan["settings"]["effort"]) if plan["tuned"] else VERIFIED
        else:
            level = UNVERIFIED if finished else UNFINISHED
        return cls(level, release_numbers(release), -cuda_major(plan["libraries"].get("nvrtc", "0")))

    @classmethod
    def of_plan(cls, plan: PlanFile) -> Self:
        return cls.of(vars(plan), [vars(step) for step in plan.steps])

    @property
    def is_outdated(self) -> bool:
        return self.release < release_numbers(__version__)

    def needs_cuda_after(self, major: int | None) -> bool:
        return major is not None and -self.reach > major

    @property
    def effort(self) -> Effort:
        return EFFORTS[max(self.level - VERIFIED, 0)]

    def __str__(self) -> str:
        tuned = (f"tuned ({effort})" for effort in EFFORTS[1:])
        return ("obsolete", "unfinished", "unverified", "untuned", *tuned)[self.level]


@dataclass(frozen=True)
class Entry:
    """An undamaged file of a cache, under its own key. Only its header has been decoded."""

    path: Path
    data: bytes
    header: Mapping[str, Any]
    blobs: list[bytes]
    merit: Merit

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if there is no such file. Raises PlanError if it is damaged."""
        try:
            with open(path, "rb", buffering=0) as file:
                data = file.readall()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise UnreadableError(f"{path} cannot be read: {error.strerror}") from None
        header, blobs = plan_file.unpack(data, str(path))
        try:
            merit = Merit.of(header, header["steps"])
        except (ValueError, LookupError, TypeError) as error:
            raise PlanError(f"{path} is damaged: its header is malformed ({error!r})") from None
        if header.get("cache_key") != path.stem.rpartition("-")[2]:
            raise PlanError(f"{path} holds another plan than its name says")
        return cls(path, data, header, blobs, merit)

    @property
    def machine(self) -> Machine:
        return Machine(self.header["device"], self.header["cudnn_version"])

    @property
    def ranges(self) -> Mapping[str, Sequence[int]]:
        return dict(self.header["graph"].get("ranges", {}))

    @property
    def tuned_for(self) -> dict[str, int]:
        return {name: self.header["params"][name] for name in self.ranges}

    @property
    def is_region(self) -> bool:
        return self.path.suffix == ".region"

    def has_launch(self, kind: str) -> bool:
        return any(launch["kind"] == kind for step in self.header["steps"] for launch in step["launches"])

    @property
    def needs_cudnn(self) -> bool:
        return self.has_launch(CudnnLaunch.kind)

    @property
    def serves_any_cudnn(self) -> bool:
        """Whether it is a hit with another cuDNN, or none: a plan whose steps neither call cuDNN nor wait for it."""
        return not self.is_region and not self.needs_cudnn and all(step["finished"] for step in self.header["steps"])

    @property
    def requirements(self) -> str:
        """The machine that the entry serves, in words."""
        return f"{self.machine.gpu} with any cuDNN or none" if self.serves_any_cudnn else str(self.machine)

    def __str__(self) -> str:
        return title(self.header["name"], self.header["params"])

    def plan(self) -> PlanFile:
        return plan_file.from_header(self.header, self.blobs, str(self.path))

    def request(self) -> Request:
        """The request that this plan was built for."""
        from cudnn_compile import spec  # a lookup that has a record needs no reader

        try:
            graph = spec.load(self.header["graph"])
        except GraphError as error:
            raise PlanError(f"{self.path} holds an invalid graph: {error.diagnostics[0].message}") from None
        return Request(graph, settings_in(self.header["settings"]), self.machine)

    def plan_for(self, request: Request) -> PlanFile:
        """The plan under the names and parameters of a graph that has its key."""
        from cudnn_compile import spec

        plan, graph = self.plan(), request.graph
        document, steps, compiled = spec.to_document(graph), plan.steps, plan.compiled_graph
        if document["nodes"] != plan.graph["nodes"]:
            names = _node_names(self.request(), request)
            steps = tuple(replace(step, nodes=tuple(names.get(name, name) for name in step.nodes)) for step in steps)
            compiled = compiled or plan.graph
            nodes = [{**node, "name": names.get(node["name"], node["name"])} for node in compiled["nodes"]]
            compiled = None if nodes == document["nodes"] else {**compiled, "nodes": nodes}
        renamed = replace(plan, tensors=tuple(graph.having(*BOUND)), steps=steps, compiled_graph=compiled)
        return as_asked(renamed, document, request)


def as_asked(plan: PlanFile, document: Mapping[str, Any], query: Query) -> PlanFile:
    """A cache's plan with the document, name, parameters and settings of whoever asked for it."""
    settings = replace(query.settings, effort=plan.settings["effort"]) if plan.tuned else query.settings
    return replace(
        plan,
        name=document["name"],
        graph=document,
        params=dict(document.get("params", {})),
        settings={**asdict(Options(**query.fingerprint.options)), **settings.to_json()},
        cache_key=None,
    )


def _node_names(old: Request, new: Request) -> dict[str, str]:
    """For each node of the old graph, the name of the new graph's node that computes the same."""
    by_digest = defaultdict(list)
    for node, digest in zip(new.graph.nodes, node_digests(new.graph), strict=True):
        by_digest[digest].append(node.name)
    pairs = zip(old.graph.nodes, node_digests(old.graph), strict=True)
    return {node.name: by_digest[digest].pop() for node, digest in reversed(list(pairs)) if by_digest[digest]}


def to_build(request: Request, held: Entry | None, *, on_gpu: bool, cuda: int | None = None) -> Request | None:
    """What a builder should build in place of `held`, if it can do better. A refresh keeps the higher effort.

    `cuda` is the builder's `newest_cuda`.
    """
    if held is None:
        return request
    needs_refresh = held.merit.is_outdated or held.merit.needs_cuda_after(cuda)
    if not on_gpu:
        return request if held.merit.level < VERIFIED and needs_refresh else None
    if held.merit.level < level_of(request.settings.effort):
        return request
    if needs_refresh:
        return replace(request, settings=replace(request.settings, effort=held.merit.effort))
    return None
