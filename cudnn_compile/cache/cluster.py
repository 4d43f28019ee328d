"""Building on a Dask cluster. Requests and plans travel over the wire: no disk is shared."""

import gc
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from distributed import Client, KilledWorker, as_completed

from cudnn_compile.cache.builders import Outcome, attempt
from cudnn_compile.cache.entries import newest_cuda
from cudnn_compile.cache.key import Machine, Request
from cudnn_compile.cache.regions import Regions
from cudnn_compile.cache.store import Store
from cudnn_compile.cuda import cudnn
from cudnn_compile.devices import Device, load_target
from cudnn_compile.diagnostics import DeviceError, Error, InstallationError, UsageError
from cudnn_compile.pipeline import building
from cudnn_compile.pipeline.options import Target, find_device
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.version import __version__

if TYPE_CHECKING:
    from cudnn_compile.workers.pools import WorkerPools

_IDLE_SECONDS = 30


class _SharedPools:
    """The pools that a Dask worker's jobs share for one device, so that timings never overlap. Closed when idle."""

    def __init__(self, device: Device, ordinal: int | None) -> None:
        self._where, self._lock, self._opened = (device, ordinal), threading.Lock(), ExitStack()
        self._pools: WorkerPools | None = None
        self._users = 0
        self._timer: threading.Timer | None = None

    @contextmanager
    def use(self) -> Iterator["WorkerPools"]:
        with self._lock:
            pools = self._pools = self._pools or self._opened.enter_context(building.pools_for(*self._where))
            self._users += 1
        try:
            yield pools
        finally:
            with self._lock:
                self._users -= 1
                if self._timer:
                    self._timer.cancel()
                self._timer = threading.Timer(_IDLE_SECONDS, self._close_if_idle)
                self._timer.daemon = True
                self._timer.start()

    def _close_if_idle(self) -> None:
        with self._lock:
            if not self._users:
                self._pools = None
                self._opened.close()


_pools_by_device: dict[tuple[Device, int | None], _SharedPools] = {}


def _where(target: Device | None) -> tuple[Device, int | None]:
    return (target, None) if target else find_device(None, 0)


def _identify(target: Device | None, release: str) -> Machine:
    """On a worker: the machine that it builds for."""
    if release != __version__:
        raise InstallationError(f"it has cudnn-compile {__version__}, not {release}")
    cudnn.version()  # raises if the worker lacks cuDNN
    return Machine.of(_where(target)[0])


def _build(request: Request, target: Device | None, release: str) -> tuple[PlanFile | Error, list[PlanFile]]:
    """On a worker: the outcome, and the results of the regions that were searched for it."""
    regions: list[PlanFile] = []
    if (machine := _identify(target, release)) != request.machine:
        return DeviceError(f"it reached a worker that has {machine}; build again"), regions
    where = _where(target)
    with _pools_by_device.setdefault(where, _SharedPools(*where)).use() as pools:
        return attempt(request, pools, Regions(request, None, regions.append)), regions


class ClusterBuilders:
    """The workers say which machines they are, so the client needs neither a GPU nor cuDNN."""

    def __init__(self, client: Any, target: Device | None) -> None:
        self._client, self._target = client, target
        self.on_gpu = target is None
        self._workers: dict[Machine, list[str]] = {}
        answers = client.run(_identify, target, __version__, on_error="return")
        for address, answer in sorted(answers.items()):
            if isinstance(answer, Machine):
                self._workers.setdefault(answer, []).append(address)
            elif not isinstance(answer, OSError):  # else it has just left
                raise InstallationError(f"the worker {address} cannot build: {answer}")
        if not self._workers:
            raise InstallationError("no worker of the cluster answers")
        self.machines: Sequence[Machine] = sorted(self._workers)
        # Any worker may get a request, so what the newest of them builds has to count as up to date.
        versions = client.run(newest_cuda, on_gpu=self.on_gpu, on_error="ignore").values()
        self.cuda: int | None = max(filter(None, versions), default=None)

    def build(self, requests: Sequence[Request], store: Store) -> Generator[Outcome, None, None]:
        asked: dict[Any, Request] = {}
        for machine, workers in self._workers.items():
            # Other workers are allowed, so that a request outlives those that were there at the start.
            place = {"workers": workers, "allow_other_workers": True} if len(self._workers) > 1 else {}
            own = [request for request in requests if request.machine == machine]
            futures = self._client.map(_build, own, target=self._target, release=__version__, pure=False, **place)
            asked.update(zip(futures, own, strict=True))
        for future in as_completed(list(asked), loop=self._client.loop):
            try:
                outcome, regions = future.result()
            except KilledWorker:
                outcome, regions = DeviceError("each worker that took it died"), []
            except (CancelledError, OSError) as error:
                raise UsageError(f"the scheduler was lost ({error}); build again to resume") from None
            future.release()
            for region in regions:
                store.add_region(region)
            yield asked.pop(future), outcome


def _client(address: str) -> Any:
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        reason = str(error)
    gc.collect()  # a half-made client that is left until exit waits a minute there for a thread that is gone
    raise UsageError(f"cannot reach the scheduler at {address}: {reason}")


@contextmanager
def connect(address: str, target: Target | None, say: Callable[[str], object]) -> Iterator[ClusterBuilders]:
    device = None if target is None else load_target(str(target))
    with _client(address) as client:
        if not client.nthreads():
            say(f"Waiting for a worker to join {address}")
            client.wait_for_workers(1)
        yield ClusterBuilders(client, device)
