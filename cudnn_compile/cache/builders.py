"""What builds a cache's plans: the interface, and its implementation on the GPUs of this machine."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Protocol

from cudnn_compile.cache.entries import newest_cuda
from cudnn_compile.cache.key import Machine, Request
from cudnn_compile.cache.regions import Regions
from cudnn_compile.cache.store import Store
from cudnn_compile.diagnostics import Error
from cudnn_compile.pipeline import building
from cudnn_compile.pipeline.options import Target, find_device
from cudnn_compile.plan.plan_file import PlanFile

if TYPE_CHECKING:
    from cudnn_compile.workers.pools import WorkerPools

Outcome = tuple[Request, PlanFile | Error]


class Builders(Protocol):
    machines: Sequence[Machine]
    on_gpu: bool
    cuda: int | None  # their `newest_cuda`

    def build(self, requests: Sequence[Request], store: Store) -> Generator[Outcome, None, None]:
        """An outcome for each request, as they come. The results of regions go to `store`; the plans do not."""


def attempt(request: Request, pools: "WorkerPools", regions: Regions) -> PlanFile | Error:
    """The plan, or what is wrong with this one request."""
    try:
        return building.build(request.graph, pools, request.settings, regions)
    except building.FAULTS as error:
        return error


class LocalBuilders:
    """For `target`, on the GPU `ordinal`, or else on every visible GPU. GPUs of one model share their requests."""

    def __init__(self, target: Target | None, ordinal: int | None) -> None:
        self._devices = [find_device(target, ordinal)]
        self.on_gpu = target is None
        self.cuda = newest_cuda(on_gpu=self.on_gpu)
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
            served: list[tuple[WorkerPools, deque[Request]]] = []
            for device, ordinal in self._devices:
                requests_left = waiting[Machine.of(device)]
                gpus_on_them = sum(other is requests_left for _, other in served)
                if gpus_on_them < len(requests_left):
                    served.append((opened.enter_context(building.pools_for(device, ordinal)), requests_left))
                    opened.callback(requests_left.clear)
            for _ in range(at_once):
                for pools, requests_left in served:
                    threading.Thread(target=serve, args=(pools, requests_left.popleft), daemon=True).start()
            for _ in requests:
                if isinstance(outcome := outcomes.get(), Exception):
                    raise outcome
                yield outcome
