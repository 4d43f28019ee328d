"""The finalists of regions, kept for other graphs and processes.

A region is filed as a plan with the steps of all its finalists. Its settings say which steps and buffers each one has.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from cudnn_compile.cache.entries import Entry
from cudnn_compile.cache.key import Request, digest
from cudnn_compile.cache.store import Store
from cudnn_compile.cuda import nvrtc
from cudnn_compile.diagnostics import PlanError, UsageError
from cudnn_compile.plan.plan_file import PlanFile
from cudnn_compile.plan.steps import Schedule, Workspace
from cudnn_compile.version import __version__


class Regions:
    """The search's `Results` for one request. Without a store, new results go to `collect` and none are found."""

    def __init__(
        self, request: Request, store: Store | None, collect: Callable[[PlanFile], object] | None = None
    ) -> None:
        self._request, self._store, self._collect = request, store, collect
        self._libraries = {"cudnn_compile": __version__, "nvrtc": nvrtc.version()}

    def _key(self, region: str) -> str:
        return digest(ascii((region, self._request.settings, self._request.machine, self._libraries)))

    def load(self, region: str) -> tuple[Schedule, ...] | None:
        with suppress(PlanError, KeyError):  # a damaged one is searched again, and replaced
            if self._store and (entry := Entry.read(self._store.region_path(self._key(region)))):
                plan = entry.plan()
                steps = iter(plan.steps)
                return tuple(
                    Schedule(tuple(islice(steps, each["steps"])), each["buffers"], tuple(map(tuple, each["windows"])))
                    for each in plan.settings["finalists"]
                )
        return None

    def save(self, region: str, finalists: tuple[Schedule, ...]) -> None:
        request = self._request
        contents = [
            {"steps": len(each.steps), "buffers": dict(each.buffers), "windows": each.windows} for each in finalists
        ]
        packed = PlanFile(
            name=request.graph.name,
            graph={},
            params=dict(request.graph.params),
            settings={**request.settings.to_json(), "finalists": contents},
            device=request.machine.gpu,
            cudnn_version=request.machine.cudnn_version,
            libraries=self._libraries,
            tuned=request.settings.effort != "heuristic",
            verified=True,
            floor_us=sum(step.floor_us for step in finalists[0].steps),
            tensors=(),
            steps=tuple(step for each in finalists for step in each.steps),
            workspace=Workspace(0, {}),
            cache_key=self._key(region),
        )
        if self._collect:
            self._collect(packed)
        if self._store:
            with suppress(UsageError):  # the writing of the plan reports it
                self._store.add_region(packed)
