"""Building the plans that a cache lacks. The GPUs of this machine do it, or those of a cluster."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from cudnn_compile.cache.entries import to_build
from cudnn_compile.cache.key import Machine, Request
from cudnn_compile.cache.regions import Regions
from cudnn_compile.cache.store import Store
from cudnn_compile.diagnostics import Error, InstallationError, PlanError
from cudnn_compile.ir import Graph
from cudnn_compile.pipeline import building
from cudnn_compile.plan.plan_file import NewerFormatError, PlanFile
from cudnn_compile.tune.settings import Settings

if TYPE_CHECKING:
    from cudnn_compile.workers.pools import WorkerPools

Outcome = tuple[Request, PlanFile | Error]


class Builders(Protocol):
    machines: Sequence[Machine]
    on_gpu: bool

    def build(self, requests: Sequence[Request], store: Store) -> Generator[Outcome, None, None]:
        """An outcome for each request, as they come. The results of regions go to `store`; the plans do not."""


@dataclass
class Survey:
    """What a cache has of some points, and what it lacks. Points with one key count once."""

    held: int = 0
    lacking: list[Request] = field(default_factory=list)
    damaged: list[PlanError] = field(default_factory=list)  # their requests are among those lacking
    refused: list[tuple[Request, PlanError]] = field(default_factory=list)


def survey(store: Store, points: Iterable[tuple[Graph, Settings]], builders: Builders) -> Survey:
    found, seen = Survey(), set()
    for graph, settings in points:
        for machine in builders.machines:
            request, held = Request(graph, settings, machine), None
            if request.key in seen:
                continue
            seen.add(request.key)
            try:
                held = store.find(request)
            except NewerFormatError as error:
                found.refused.append((request, error))
                continue
            except PlanError as error:
                found.damaged.append(error)
            if wanted := to_build(request, held, on_gpu=builders.on_gpu):
                found.lacking.append(wanted)
            else:
                found.held += 1
    return found


def attempt(request: Request, pools: "WorkerPools", regions: Regions) -> PlanFile | Error:
    """The plan, or what is wrong with this one request."""
    try:
        return building.build(request.graph, pools, request.settings, regions)
    except building.FAULTS as error:
        return error


class LocalBuilders:
    """For `target`, on the GPU `ordinal`, or else on every visible GPU. GPUs of one model share their requests."""

    def __init__(self, target: building.Target | None, ordinal: int | None) -> None:
        self._devices = [building.find_device(target, ordinal)]
        self.on_gpu = target is None
        if self.on_gpu and ordinal is None:
            from cudnn_compile.cuda import driver

            self._devices = [(driver.describe(each), each) for each in range(driver.gpu_count())]
        self.machines: Sequence[Machine] = list(dict.fromkeys(Machine.of(device) for device, _ in self._devices))

    def build(self, requests: Sequence[Request], store: Store) -> Generator[Outcome, None, None]:
        waiting = {machine: deque(each for each in requests if each.machine == machine) for machine in self.machines}
        outcomes: queue.SimpleQueue[Outcome | Exception] = queue.SimpleQueue()

        def serve(pools: "WorkerPools", take: Callable[[], Request]) -> None:
            while True:
                try:
                    request = take()
                except IndexError:
                    return
                try:
                    outcomes.put((request, attempt(request, pools, Regions(request, store))))
                except Exception as error:
                    outcomes.put(error)

        # Several requests are under way on a GPU, so that some compile while one is timed.
        at_once = max(2, min(len(os.sched_getaffinity(0)) // len(self._devices), 16))
        with ExitStack() as opened:
            lines: list[tuple[WorkerPools, deque[Request]]] = []
            for device, ordinal in self._devices:
                line = waiting[Machine.of(device)]
                if sum(line is other for _, other in lines) < len(line):
                    lines.append((opened.enter_context(building.pools_for(device, ordinal)), line))
                    opened.callback(line.clear)
            for pools, line in lines * at_once:
                threading.Thread(target=serve, args=(pools, line.popleft), daemon=True).start()
            for _ in requests:
                if isinstance(outcome := outcomes.get(), Exception):
                    raise outcome
                yield outcome


def open_builders(
    target: building.Target | None, ordinal: int | None, scheduler: str | None, say: Callable[[str], object]
) -> AbstractContextManager[Builders]:
    if scheduler is None:
        return nullcontext(LocalBuilders(target, ordinal))
    try:
        from cudnn_compile.cache.cluster import connect
    except ImportError as error:
        raise InstallationError(f"--scheduler needs Dask ({error}): pip install 'cudnn-compile[cluster]'") from None
    return connect(scheduler, target, say)
