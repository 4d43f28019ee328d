"""`PlanCache`: the lookup that never compiles. With a record of the graph file, it does not import the reader."""

import math
import os
import shlex
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cudnn_compile.cache.entries import OBSOLETE, UNVERIFIED, VERIFIED, Entry, as_asked
from cudnn_compile.cache.key import Machine, Query, Request
from cudnn_compile.cache.records import Records, body_digest, untitled
from cudnn_compile.cache.store import Store
from cudnn_compile.diagnostics import CacheMissError, GraphError, PlanError, UsageError
from cudnn_compile.pipeline.options import Target, find_device, given_in, overrides_in, settings_in
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.runtime.plan import Plan

if TYPE_CHECKING:
    from cudnn_compile.pipeline.building import CompileInput
    from cudnn_compile.spec import GraphSource

_REMEDY = "`cache build` on a GPU finishes it"


class PlanCache:
    """The plans in `folder`, by default the user's cache. It only reads, so the folder may be read-only."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self._store = Store(folder)
        self._records = Records(self._store)

    @property
    def folder(self) -> Path:
        return self._store.folder

    def __repr__(self) -> str:
        return f"PlanCache({str(self.folder)!r})"

    def get(
        self,
        graph: "GraphSource",
        /,
        *,
        params: Mapping[str, int] | None = None,
        round_up: str | None = None,
        target: Target | None = None,
        device: int | None = None,
        engines: Iterable[str] | None = None,
        exclude_engines: Iterable[str] | None = None,
        whole_graph: bool | None = None,
        allow_tf32: bool | None = None,
        deterministic: bool | None = None,
        max_workspace: int | None = None,
        **named: int,
    ) -> Plan:
        """The plan of a graph for GPU `device` (by default the current one) or for `target`, or a CacheMissError.

        Parameters go as keywords or in `params`. The one that `round_up` names is raised to the least value that has a
        plan, which `plan.params` then gives. The other options are those that the plan was built with.

        A parameter with a range may have any value in it. The plan's `params` give the value that it is tuned most for.

        A plan that no GPU has verified never runs from here, since verifying it would compile. It is a miss, unless
        `target` asks for it, to describe or save it.
        """
        options = given_in(
            {
                "engines": engines,
                "exclude_engines": exclude_engines,
                "whole_graph": whole_graph,
                "allow_tf32": allow_tf32,
                "deterministic": deterministic,
                "max_workspace": max_workspace,
            }
        )
        settings = settings_in(options).to_json()
        options |= {name: settings[name] for name in options.keys() & settings}  # an iterator can be read only once
        params = {**(params or {}), **named}
        lookup = _Lookup(self._store.for_one_lookup(), self._records, params, round_up, target, device, options)
        if isinstance(graph, str | os.PathLike):
            with suppress(PlanError):  # the other way reports it
                if plan := lookup.by_record(Path(graph)):
                    return plan
        return lookup.by_reading(graph)


@dataclass(frozen=True)
class _Lookup:
    """One call of `get`."""

    store: Store
    records: Records
    params: Mapping[str, int]
    round_up: str | None
    target: Target | None
    device: int | None
    options: Mapping[str, Any]

    @cached_property
    def _machine(self) -> Machine:
        return Machine.of(find_device(self.target, self.device)[0])

    def by_record(self, path: Path) -> Plan | None:
        """What `by_reading` would return, if a record leads to a plan that needs no renaming."""
        if not (point := self.records.find(path, self.params, overrides_in(self.options))):
            return None
        asked = point.fingerprint.tuned_for
        if self.round_up not in (None, *(name for name in point.title.get("params", ()) if name not in asked)):
            return None
        query = Query(point.fingerprint, settings_in(self.options), self._machine)
        entry = self._covering(query)
        if not entry or body_digest(entry.header["graph"]) != point.body:
            return None
        document = {**point.title, **untitled(entry.header["graph"])}
        if asked:
            document["params"] = {**document["params"], **entry.tuned_for}
        content = as_asked(entry.plan(), document, query)
        if content.ranges and asked not in content.ranges:
            return None
        return Plan(content, str(entry.path), _refuse)

    def by_reading(self, graph: "GraphSource") -> Plan:
        from cudnn_compile.cache.nearest import explain
        from cudnn_compile.pipeline.building import CompileInput

        source, round_up, folder = CompileInput(graph, **self.options), self.round_up, self.store.folder
        resolved = source.resolve(self.params)
        self.records.remember(source, resolved)
        if round_up is not None and not (isinstance(round_up, str) and round_up in resolved.params):
            raise UsageError(f"round_up is {round_up!r}, but must name one of the parameters of {source.file.path}")
        if round_up in source.file.ranges:
            raise UsageError(f"`{round_up}` has a range, so the plan takes it as it is: leave out round_up")
        request = Request(resolved, source.settings, self._machine)
        reason, found = None, None
        try:
            found = self._found(source, request)
        except PlanError as error:
            reason = str(error)
        if not found and round_up:
            found = self._rounded(source, request, round_up)
        if not found:
            larger = f" or a larger {round_up}" if round_up else ""
            raise CacheMissError(
                f"{folder} has no plan for {request}{larger} on {request.machine}: "
                f"{reason or explain(self.store, request)}. "
                f"Build it on that GPU: cudnn-compile cache build {shlex.quote(source.file.path)} "
                f"--cache-dir {shlex.quote(str(folder))}, with these options and the parameters in its sweep"
            )
        return Plan(found[0].plan_for(found[1]), str(found[0].path), _refuse)

    def _found(self, source: "CompileInput", request: Request) -> tuple[Entry, Request] | None:
        """An entry that serves the request, and the request that has that entry's key."""
        if not (entry := self._covering(request)):
            return None
        if entry.tuned_for != request.fingerprint.tuned_for:
            request = replace(request, graph=source.resolve({**request.graph.params, **entry.tuned_for}))
        return entry, request

    def _covering(self, query: Query) -> Entry | None:
        """The query's own entry or, of those with the same ranges, the one that is tuned for the nearest sizes."""
        errors = []
        for each in self._alternatives(query):
            try:
                if entry := self._usable(each):
                    return entry
            except PlanError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return None

    def _alternatives(self, query: Query) -> Iterator[Query]:
        def distance(other: Query) -> float:
            return sum(abs(math.log1p(other.fingerprint.tuned_for[name]) - math.log1p(asked[name])) for name in asked)

        yield query
        if (asked := query.fingerprint.tuned_for) and min(asked.values()) >= 0:
            others = (query.tuned_for(label.tuned_for) for label in self.store.labels_beside(query))
            yield from sorted({other.key: other for other in others}.values(), key=distance)

    def _usable(self, query: Query) -> Entry | None:
        """Raises PlanError if there is an entry, but one that cannot serve."""
        if not (entry := self.store.find(query)):
            return None
        if entry.merit.level == OBSOLETE:
            raise PlanError(f"its entry is obsolete: {entry.plan().obsolete}")
        if entry.merit.level < (VERIFIED if self.target is None else UNVERIFIED):
            raise PlanError(f"its entry was built without a GPU and is {entry.merit}; {_REMEDY}")
        if self.target is None and (mismatch := _driver_mismatch(entry)):
            raise PlanError(f"its entry is too new for the driver: {mismatch}")
        return entry

    def _rounded(self, source: "CompileInput", request: Request, name: str) -> tuple[Entry, Request] | None:
        """The entry for the least larger value of the parameter `name`.

        The sweep's values are tried first. Then entries of sizes in between are read, for values that no sweep lists.
        """

        def at(value: int) -> tuple[Entry, Request] | None:
            with suppress(GraphError, PlanError):
                graph = source.resolve({**request.graph.params, name: value})
                return self._found(source, replace(request, graph=graph))
            return None

        least, low = request.graph.params[name], request.size
        swept = sorted(value for value in source.file.sweep.get(name, ()) if value > least)
        found = next(filter(None, map(at, swept)), None)
        high = found[1].size if found else math.inf
        most = found[1].graph.params[name] if found else math.inf
        family, tried = request.family, set(swept)
        sizes = self.store.sizes(family)
        for index in range(bisect_left(sizes, (low + 1,)), bisect_left(sizes, (high,))):
            entry = self.store.peek(family, sizes[index][1])
            value = entry.header["params"].get(name, least) if entry else least
            if least < value < most and value not in tried:
                tried.add(value)
                if nearer := at(value):
                    return nearer
        return found


def _driver_mismatch(entry: Entry) -> str | None:
    from cudnn_compile.cuda import driver

    nvrtc_version = entry.header["libraries"].get("nvrtc")
    return driver.nvrtc_mismatch(nvrtc_version) if nvrtc_version and entry.has_launch(KernelLaunch.kind) else None


def _refuse(content: PlanFile, ordinal: int) -> PlanFile:
    raise PlanError(f"{content.name} was built without a GPU and is unverified, so it does not run; {_REMEDY}")
