"""Compiling through the user's cache. A cache that cannot be read or written costs time, and never a plan."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from cudnn_compile import spec
from cudnn_compile.cache.entries import VERIFIED, Entry, Merit, newest_cuda, to_build
from cudnn_compile.cache.key import Machine, Request
from cudnn_compile.cache.records import Records
from cudnn_compile.cache.regions import Regions
from cudnn_compile.cache.store import Store
from cudnn_compile.diagnostics import PlanError, UsageError
from cudnn_compile.ir import Graph
from cudnn_compile.pipeline import building
from cudnn_compile.pipeline.options import Target, find_device, settings_in
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.tune.settings import Settings

if TYPE_CHECKING:
    from cudnn_compile.workers.pools import WorkerPools

_log = logging.getLogger(__name__)


class Compiler:
    """Compiles for `target`, or on the GPU `ordinal`. Threads may share it. Its workers start at the first miss.

    `cache` is True for the user's cache, a folder, or False.
    """

    def __init__(
        self,
        cache: bool | str | os.PathLike[str],
        target: Target | None = None,
        ordinal: int | None = None,
        warn: Callable[[str], object] = _log.warning,
    ) -> None:
        self._store = Store(None if cache is True else cache) if cache else None
        self._warn = warn
        self._device, self._ordinal = find_device(target, ordinal)
        self._machine = Machine.of(self._device)
        self._cuda = newest_cuda(on_gpu=self._ordinal is not None)
        self._pools: WorkerPools | None = None
        self._lock, self._opened = threading.Lock(), ExitStack()
        self._warned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._opened.close()

    @property
    def judged(self) -> int:
        """How many candidates have been tried so far, for a display of progress."""
        return self._pools.judged if self._pools else 0

    def compile(self, graph: Graph, settings: Settings) -> tuple[PlanFile, bool]:
        """The plan, and whether the cache had it."""
        request = Request(graph, settings, self._machine)
        held, plan = self._find(request)
        wanted = to_build(request, held, on_gpu=self._ordinal is not None, cuda=self._cuda)
        if plan and not wanted:
            return plan, True
        request = wanted or request
        plan = building.build(graph, self._open(), request.settings, Regions(request, self._store))
        return self._keep(request, plan), False

    def record(self, source: building.CompileInput, graph: Graph) -> None:
        """Notes what a graph file resolved to, for `PlanCache.get`."""
        if self._store:
            Records(self._store).add(source, graph)

    def finish(self, plan: PlanFile) -> PlanFile:
        """A plan that was built without a GPU, finished and verified: by this call, or by an earlier one."""
        request = Request(spec.load(plan.graph), settings_in(plan.settings), self._machine)
        held, finished = self._find(request)
        if held and finished and held.merit.level >= VERIFIED and held.merit.release >= Merit.of_plan(plan).release:
            return finished
        finished = building.finish(plan, self._open())
        # An entry records the version in its key. Only a plan that needs no cuDNN can have come with another.
        return self._keep(request, replace(finished, cudnn_version=self._machine.cudnn_version))

    def _open(self) -> "WorkerPools":
        with self._lock:
            if self._pools is None:
                self._pools = self._opened.enter_context(building.pools_for(self._device, self._ordinal))
            return self._pools

    def _find(self, request: Request) -> tuple[Entry | None, PlanFile | None]:
        """The cache's entry, and its plan unless that needs a newer CUDA than this process builds for."""
        try:
            if self._store and (held := self._store.find(request)):
                return held, None if held.merit.needs_cuda_after(self._cuda) else held.plan_for(request)
        except PlanError as error:
            self._warn(f"the cache's entry for {request} is passed over: {error}")
        return None, None

    def _keep(self, request: Request, plan: PlanFile) -> PlanFile:
        try:
            if self._store:
                self._store.add(request, plan)
        except UsageError as error:
            if not self._warned:
                self._warned = True
                self._warn(f"plans are not being cached: {error}")
        return plan
