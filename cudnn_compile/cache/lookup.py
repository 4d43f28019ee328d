"""`PlanCache`: the lookup that never compiles. With a record of the graph file, it does not import the reader."""

import math
import os
import shlex
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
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
        if isinstance(graph, str | os.PathLike):
            with suppress(PlanError):  # the other way reports it
                if plan := self._by_record(Path(graph), params, round_up, target, device, options):
                    return plan
        return self._by_reading(graph, params, round_up, target, device, options)

    def _by_record(
        self,
        path: Path,
        params: Mapping[str, int],
        round_up: str | None,
        target: Target | None,
        device: int | None,
        options: Mapping[str, Any],
    ) -> Plan | None:
        """What `_by_reading` would return, if a record leads to a plan that needs no renaming."""
        point = self._records.find(path, params, overrides_in(options))
        if not point or round_up not in (None, *point.title.get("params", ())):
            return None
        query = Query(point.fingerprint, settings_in(options), Machine.of(find_device(target, device)[0]))
        entry = self._usable(query, on_gpu=target is None)
        if not entry or body_digest(entry.header["graph"]) != point.body:
            return None
        document = {**point.title, **untitled(entry.header["graph"])}
        return Plan(as_asked(entry.plan(), document, query), str(entry.path), _refuse)

    def _by_reading(
        self,
        graph: "GraphSource",
        params: Mapping[str, int],
        round_up: str | None,
        target: Target | None,
        device: int | None,
        options: Mapping[str, Any],
    ) -> Plan:
        from cudnn_compile.cache.nearest import explain
        from cudnn_compile.pipeline.building import CompileInput

        source = CompileInput(graph, **options)
        resolved = source.resolve(params)
        self._records.remember(source, resolved)
        if round_up is not None and not (isinstance(round_up, str) and round_up in resolved.params):
            raise UsageError(f"round_up is {round_up!r}, but must name one of the parameters of {source.file.path}")
        request = Request(resolved, source.settings, Machine.of(find_device(target, device)[0]))
        reason, found, on_gpu = None, None, target is None
        try:
            if entry := self._usable(request, on_gpu):
                found = entry, request
        except PlanError as error:
            reason = str(error)
        if not found and round_up:
            found = self._rounded(source, request, round_up, on_gpu)
        if not found:
            larger = f" or a larger {round_up}" if round_up else ""
            raise CacheMissError(
                f"{self.folder} has no plan for {request}{larger} on {request.machine}: "
                f"{reason or explain(self._store, request)}. "
                f"Build it on that GPU: cudnn-compile cache build {shlex.quote(source.file.path)} "
                f"--cache-dir {shlex.quote(str(self.folder))}, with these options and the parameters in its sweep"
            )
        return Plan(found[0].plan_for(found[1]), str(found[0].path), _refuse)

    def _usable(self, query: Query, on_gpu: bool) -> Entry | None:
        """Raises PlanError if there is an entry, but one that cannot serve."""
        if not (entry := self._store.find(query)):
            return None
        if entry.merit.level == OBSOLETE:
            raise PlanError(f"its entry is obsolete: {entry.plan().obsolete}")
        if entry.merit.level < (VERIFIED if on_gpu else UNVERIFIED):
            raise PlanError(f"its entry was built without a GPU and is {entry.merit}; {_REMEDY}")
        if on_gpu and (mismatch := _driver_mismatch(entry)):
            raise PlanError(f"its entry is too new for the driver: {mismatch}")
        return entry

    def _rounded(
        self, source: "CompileInput", request: Request, name: str, on_gpu: bool
    ) -> tuple[Entry, Request] | None:
        """The entry for the least larger value of the parameter `name`.

        The sweep's values are tried first. Then entries of sizes in between are read, for values that no sweep lists.
        """

        def at(value: int) -> tuple[Entry, Request] | None:
            with suppress(GraphError, PlanError):
                graph = source.resolve({**request.graph.params, name: value})
                larger = replace(request, graph=graph)
                if entry := self._usable(larger, on_gpu):
                    return entry, larger
            return None

        least, low = request.graph.params[name], request.size
        swept = sorted(value for value in source.file.sweep.get(name, ()) if value > least)
        found = next(filter(None, map(at, swept)), None)
        high = found[1].size if found else math.inf
        most = found[1].graph.params[name] if found else math.inf
        family, tried = request.family, set(swept)
        sizes = self._store.sizes(family)
        for index in range(bisect_left(sizes, (low + 1,)), bisect_left(sizes, (high,))):
            entry = self._store.peek(family, sizes[index][1])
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
