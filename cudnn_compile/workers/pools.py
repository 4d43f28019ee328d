"""The worker pools that build, verify and time candidates. One set serves all the graphs of a command."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, TypeVar

from cudnn_compile import progress
from cudnn_compile.backends import generated
from cudnn_compile.cuda import cudnn
from cudnn_compile.devices import Device
from cudnn_compile.diagnostics import Error
from cudnn_compile.ir import Graph
from cudnn_compile.ir.regions import Anonymous, anonymize
from cudnn_compile.passes.assembly import compose, executable
from cudnn_compile.passes.partition import partition
from cudnn_compile.passes.placement import place_views
from cudnn_compile.passes.sections import Section, Sections, needs_sections
from cudnn_compile.plan.steps import Executable, KernelLaunch, Schedule, Workspace
from cudnn_compile.sizes import at
from cudnn_compile.sizes.bands import Setting, show_setting
from cudnn_compile.sizes.samples import distinct, edges, odd_setting
from cudnn_compile.verify.preparation import prepare_verification
from cudnn_compile.verify.tools_source import tools_source
from cudnn_compile.verify.verification import Verdict, Verification
from cudnn_compile.workers import jobs
from cudnn_compile.workers.pool import Pool, StoppedError, WorkerLostError
from cudnn_compile.workers.threads import Once, in_parallel, together

Result = TypeVar("Result")

_BUILD_SECONDS = 300
_RUN_SECONDS = 60  # for one candidate's turn on the GPU


class WorkerPools:
    """Works on the GPU `ordinal` or, where that is None, for a `device` that is not here."""

    def __init__(self, device: Device, ordinal: int | None) -> None:
        self.device, self.ordinal = device, ordinal
        self.judged = 0  # how many candidates have been verified, for the progress display
        self.once = Once()
        cores = len(os.sched_getaffinity(0))
        self._compilers = Pool(min(cores, 16))
        self._builders = Pool(max(1, min(cores // 2, 8)))  # each holds a CUDA context
        self._bench = Pool(1)
        if ordinal is not None:
            threading.Thread(target=self._warm_up, daemon=True).start()

    def _warm_up(self) -> None:
        with suppress(Error, StoppedError):  # the first real job reports it
            self._bench.run(jobs.start, self.ordinal, timeout=_BUILD_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pools = self._compilers, self._builders, self._bench
        for pool in pools:
            pool.kill()
        for pool in pools:
            pool.close()

    def _cubin(self, source: str) -> bytes:
        architecture = self.device.architecture
        return self.once(
            source, lambda: self._compilers.run(jobs.compile_kernel, source, architecture, timeout=_BUILD_SECONDS)
        )

    def compile(self, schedule: Schedule) -> Schedule:
        """The schedule with cubins in place of source."""
        kernels = [launch for launch in schedule.launches if isinstance(launch, KernelLaunch)]
        sources = list(dict.fromkeys(kernel.source for kernel in kernels if kernel.source))
        cubins = dict(zip(sources, in_parallel(self._cubin, sources), strict=True))

        def built(launch: Any) -> Any:
            return replace(launch, source="", cubin=cubins[launch.source]) if getattr(launch, "source", "") else launch

        steps = (replace(step, launches=tuple(map(built, step.launches))) for step in schedule.steps)
        return replace(schedule, steps=tuple(steps))

    def _with_cudnn(self, job: Callable[..., Result], description: cudnn.Description, *arguments: object) -> Result:
        where = self.device.properties if self.ordinal is None else self.ordinal
        return self._builders.run(job, description, where, *arguments, timeout=_BUILD_SECONDS)

    def cudnn_engines(self, description: cudnn.Description) -> tuple[list[cudnn.Engine], str | None]:
        return self.once(repr(description), lambda: self._with_cudnn(jobs.list_engines, description))

    def cudnn_plan(self, description: cudnn.Description, engine: cudnn.Engine) -> tuple[str, int]:
        return self._with_cudnn(jobs.build_engine, description, engine)

    def plain(self, graph: Graph) -> Schedule:
        """The graph on plain kernels alone, not yet compiled."""

        def schedule(part: Anonymous) -> Schedule:
            return self.once(("plain", part.key), lambda: generated.plain(part.region, self.device))

        placed = place_views(graph)
        return compose(placed, ((part, schedule(part)) for part in map(anonymize, partition(placed, ambitious=False))))

    def verification(self, graph: Graph) -> Verification:
        """The graph's input data, compiled reference evaluations and tolerances, at its typical sizes."""
        graph = graph.typical

        def build(rounded: Graph, exact: Graph) -> tuple[Executable, Executable, bytes]:
            rounded_executable, exact_executable, tools = together(
                lambda: executable(self.compile(self.plain(rounded))),
                lambda: executable(self.compile(self.plain(exact))),
                lambda: self._cubin(tools_source()),
            )
            return rounded_executable, exact_executable, tools

        return self.once(("verification", repr(graph)), lambda: prepare_verification(graph, build))

    def _data_for_timing(self, graph: Graph) -> Verification:
        """A verification without its reference evaluations, which for a whole model are many kernels to compile."""
        nothing, tools = Executable((), Workspace(0, {})), self._cubin(tools_source())
        return self.once(
            ("timing", repr(graph)), lambda: prepare_verification(graph, lambda *_: (nothing, nothing, tools))
        )

    def judge(
        self, graph: Graph, candidates: Sequence[Executable], *, timed: bool, proven_us: Sequence[float] = ()
    ) -> list[Verdict]:
        """Verifies the candidates and, if `timed`, times those that are right.

        `proven_us` has the times of the first few, if they have passed before. They are only timed again.
        """
        if graph.band:
            candidates, graph = at(candidates, graph.band.typical), graph.typical
        waiting = dict(enumerate(candidates))
        verdicts: dict[int, Verdict] = {}
        verification = self.verification(graph)
        while waiting:
            try:
                verdicts |= self._bench.run(
                    jobs.judge,
                    self.ordinal,
                    verification,
                    waiting,
                    timed,
                    dict(enumerate(proven_us)),
                    timeout=_RUN_SECONDS,
                )
                break
            except WorkerLostError as error:
                if not isinstance(error.note, int):
                    raise
                verdicts[error.note] = Verdict(fault=str(error))
                del waiting[error.note]
        self.judged += len(candidates)
        return [verdicts[number] for number in range(len(candidates))]

    def fault(self, graph: Graph, placed: Graph | None, plan: Executable) -> str | None:
        """What is wrong with a whole plan, if anything. Given `placed`, a model's plan is checked in sections.

        A plan whose sizes vary is checked at the edges of its band, and at odd sizes. At each, the reference is built
        for those sizes alone.
        """
        if graph.band is None:
            return self._fault(graph, placed, plan)

        def fault_at(setting: Setting) -> str | None:
            fault = self._fault(graph.at(setting), placed and placed.at(setting), at(plan, setting))
            return fault and f"{fault}, at {show_setting(setting)}"

        settings = distinct([*edges(graph.band), odd_setting(graph.band)])
        return next(filter(None, in_parallel(fault_at, settings)), None)

    def _fault(self, graph: Graph, placed: Graph | None, plan: Executable) -> str | None:
        if placed is None or not needs_sections(placed, len(plan.launches)):
            with progress.stage(graph.name, "verifying"):
                return self.judge(graph, [plan], timed=False)[0].fault
        sections = Sections(placed, plan)

        def faults(parts: list[Section], advance: Callable[[], None] = lambda: None) -> Iterator[tuple[Section, str]]:
            in_parallel(self.verification, (part.graph for part in parts))
            for part in parts:
                if fault := self.judge(part.graph, [part.executable], timed=False)[0].fault:
                    yield part, fault
                advance()

        whole = sections.whole()
        with progress.stage(graph.name, "verifying sections", len(whole)) as advance:
            for section, _ in faults(whole, advance):
                # On random weights, even a few layers can magnify two right roundings into different results.
                for pair, fault in faults(sections.pairs(section)):
                    return f"{fault}, in the steps up to `{pair.last_node}`"
        return None

    def disagreements(self, graph: Graph, trusted: Executable, plans: Sequence[Executable]) -> list[str | None]:
        """For plans that run the kernels of `trusted` in other ways: how their results differ, if at all."""
        verification = self._data_for_timing(graph)
        return self._bench.run(jobs.disagreements, self.ordinal, verification, trusted, plans, timeout=_RUN_SECONDS)

    def time(self, graph: Graph, whole: Executable, parts: Sequence[Executable]) -> list[float]:
        """The microseconds of `whole`, then of each of `parts`, which share its workspace."""
        with progress.stage(graph.name, "timing"):
            verification = self._data_for_timing(graph)
            return self._bench.run(jobs.time, self.ordinal, verification, whole, parts, timeout=_RUN_SECONDS)

    def compare(self, graph: Graph, plans: Sequence[Executable], estimate_us: float) -> list[float]:
        """The microseconds of each of these plans of the graph, timed in turns. Their steps must have been verified."""
        if graph.band:
            plans, graph = at(plans, graph.band.typical), graph.typical
        verification = self._data_for_timing(graph)
        return self._bench.run(jobs.compare, self.ordinal, verification, plans, estimate_us, timeout=_RUN_SECONDS)
