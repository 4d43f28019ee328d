"""The contest between a plan's steps as separate launches, and runs of them inside the persistent kernel."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from cudnn_compile import progress
from cudnn_compile.backends.generated.persistent import FAMILY
from cudnn_compile.backends.generated.persistent.kernel import PersistentKernel
from cudnn_compile.backends.generated.persistent.members import BLOCK_SHAPES, BlockShape
from cudnn_compile.backends.generated.persistent.runs import Memory, spans
from cudnn_compile.diagnostics import DeviceError, UnsupportedError
from cudnn_compile.ir.regions import fresh_names
from cudnn_compile.passes.assembly import executable
from cudnn_compile.passes.weights import is_preparation
from cudnn_compile.plan.persistent import Persistent, Run, with_runs
from cudnn_compile.plan.steps import Executable, Schedule, Trial
from cudnn_compile.tune.members import Members, launch_count, time_of
from cudnn_compile.tune.repair import Part, WholePlan
from cudnn_compile.tune.settings import Settings
from cudnn_compile.workers.threads import in_parallel

SEPARATE = "separate launches"

_FEWEST_LAUNCHES = 6  # in a run that is not pinned. The run itself takes two.
_HOPED_US = 1.5  # the most that a launch is expected to gain
_LEAST_HOPE = 0.03  # of the plan's time. Less is not worth compiling for.
_LEAST_GAIN = 1.01  # a plan that reaches the power limit varies by this much
_PREFETCHES = {
    "weights a wave ahead": 1,
    "weights two waves ahead": 2,
    "weights while waiting": 0,
    "no more prefetches": None,
}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Entrant:
    engine: str
    separate: Schedule  # the same kernels, each with a launch of its own
    runs: tuple[Run, ...]
    executable: Executable


def _in_runs(parts: list[Part], members: Members, is_pinned: bool) -> tuple[list[Part], float]:
    """The parts, with members in place of the winners wherever a run may gain, and the most that it may."""
    chosen: list[Part] = []
    hoped_us = 0.0
    found = [(part, best, None if is_preparation(part.region) else members.of(part, best)) for part, best in parts]
    for _, group in groupby(found, lambda each: each[2] is not None or is_preparation(each[0].region)):
        stretch = list(group)
        pairs = [(winner, member) for _, winner, member in stretch if member]
        launches = sum(launch_count(member) for _, member in pairs)
        gain_us = _HOPED_US * (launches - 2) + sum(time_of(winner) - time_of(member) for winner, member in pairs)
        is_taken = launches > 1 if is_pinned else launches >= _FEWEST_LAUNCHES and gain_us > 0
        chosen += ((part, member if member and is_taken else winner) for part, winner, member in stretch)
        hoped_us += gain_us * is_taken
    return chosen, hoped_us


@dataclass
class _Contest:
    plan: WholePlan
    parts: list[Part]
    is_pinned: bool
    is_timed: bool

    def __post_init__(self) -> None:
        self.pools, self.trials = self.plan.search.pools, list[Trial]()
        self.estimate_us = sum(time_of(winner) for part, winner in self.parts if not is_preparation(part.region))

    def _entrant(
        self, engine: str, separate: Schedule, kernels: Sequence[PersistentKernel], ahead: int | None
    ) -> _Entrant:
        runs = [Run(k.span.first, k.span.end, (*k.span.copies, k.start(ahead), k.launch)) for k in kernels]
        steps = with_runs(separate.steps, runs)
        named = {name for step in steps for launch in step.launches for name in launch.tensors}
        buffers = {**separate.buffers, **{kernel.buffer: kernel.buffer_bytes for kernel in kernels}}
        windows = tuple(window for window in separate.windows if window[0] in named)
        launched = self.pools.compile(Schedule(steps, buffers, windows))
        compiled = (step.launches for step in launched.steps if step.engine == FAMILY)
        runs = [replace(run, launches=launches) for run, launches in zip(runs, compiled, strict=True)]
        return _Entrant(engine, separate, tuple(runs), executable(launched))

    def build(self, shape: BlockShape) -> list[_Entrant]:
        """The configurations with blocks of this shape. There are none if no run promises enough."""
        device, placed = self.pools.device, self.plan.placed
        parts, hoped_us = _in_runs(self.parts, Members(self.plan.search, shape, self.is_pinned), self.is_pinned)
        if not self.is_pinned and hoped_us < _LEAST_HOPE * self.estimate_us:
            return []
        schedule = self.plan.schedule(parts)
        memory, names = Memory(placed, schedule), fresh_names("run", {*placed.tensors, *schedule.buffers})
        kernels = [
            PersistentKernel(span, memory, shape, device, next(names))
            for span in spans(schedule, memory, shape, device)
            if len(span.members) > 1
        ]
        if not kernels:
            return []
        prefetches = list(_PREFETCHES.items())[: None if self.is_timed else 1]
        try:
            separate = self.pools.compile(schedule)
            return [self._entrant(f"{FAMILY} {shape}, {name}", separate, kernels, ahead) for name, ahead in prefetches]
        except DeviceError as error:
            self.trials.append(Trial(f"{FAMILY} {shape}", lost=str(error)))
            return []

    def right(self, entrants: list[_Entrant]) -> Iterator[_Entrant]:
        """Those of one shape that fit in the workspace, and agree with their kernels as separate launches."""
        graph, faults = self.plan.graph, list[str | None]([None] * len(entrants))
        if entrants and self.pools.ordinal is not None:
            trusted, plans = executable(entrants[0].separate), [entrant.executable for entrant in entrants]
            try:
                faults = self.pools.disagreements(graph, trusted, plans)
            except (DeviceError, UnsupportedError) as error:  # such as too little memory
                faults = [f"it failed to run: {error}"] * len(entrants)
        for entrant, fault in zip(entrants, faults, strict=True):
            size = max(entrant.executable.workspace.size, executable(entrant.separate).workspace.size)
            if graph.options.max_workspace is not None and size > graph.options.max_workspace:
                fault = f"it needs {size} bytes of workspace, past max_workspace"
            if fault:
                self.trials.append(Trial(entrant.engine, lost=fault))
            else:
                yield entrant

    def times_us(self, schedule: Schedule, entrants: list[_Entrant]) -> Sequence[float | None]:
        """Those of the separate launches, and then of the entrants."""
        if self.is_timed and entrants:
            plans = [executable(schedule), *(entrant.executable for entrant in entrants)]
            try:
                return self.pools.compare(self.plan.graph, plans, self.estimate_us)
            except DeviceError as error:  # such as too little memory
                self.trials.append(Trial(FAMILY, lost=f"it could not be timed: {error}"))
        return [None] * (1 + len(entrants))

    def fault_of_steps(self, entrant: _Entrant, verified: Schedule) -> str | None:
        """Where members stand in for winners, the plan has to be checked as a whole again."""
        plan = executable(entrant.separate)
        if self.pools.ordinal is None or plan == executable(verified):
            return None
        return self.pools.fault(self.plan.graph, self.plan.placed, plan)

    def decide(self, schedule: Schedule) -> tuple[Schedule, Persistent | None]:
        entrants: list[_Entrant] = []
        for built in in_parallel(self.build, BLOCK_SHAPES if self.is_timed else BLOCK_SHAPES[:1]):
            entrants += self.right(built)
        separate_us, *times_us = self.times_us(schedule, entrants)
        winner: tuple[_Entrant, float | None] | None = None
        for entrant, time_us in sorted(zip(entrants, times_us, strict=True), key=lambda pair: pair[1] or 0):
            is_faster = time_us is not None and separate_us is not None and _LEAST_GAIN * time_us < separate_us
            if winner or not (is_faster or self.is_pinned):
                why = "it was slower, or tied" if time_us else "it was not timed"
                self.trials.append(Trial(entrant.engine, time_us, why))
            elif fault := self.fault_of_steps(entrant, schedule):
                self.trials.append(Trial(entrant.engine, time_us, f"its steps make the whole plan wrong: {fault}"))
            else:
                winner = entrant, time_us
        if winner is None:
            return schedule, Persistent(SEPARATE, (), None, separate_us, tuple(self.trials)) if self.trials else None
        entrant, time_us = winner
        beaten = Trial(SEPARATE, separate_us, "the persistent kernel is pinned" if self.is_pinned else "it was slower")
        workspace, trials = entrant.executable.workspace, (beaten, *self.trials)
        return entrant.separate, Persistent(entrant.engine, entrant.runs, workspace, time_us, trials)


def for_regions(settings: Settings) -> Settings:
    """No region is offered the persistent kernel, so its pin means nothing to their search."""
    return replace(settings, engines=tuple(name for name in settings.engines if name != FAMILY))


def try_persistent(
    plan: WholePlan, parts: list[Part], schedule: Schedule, settings: Settings
) -> tuple[Schedule, Persistent | None]:
    """The plan's steps, some of which may have changed to fit in a run, and the outcome, if there was a contest.

    `schedule` is that of `parts`, and has been verified if there is a GPU.
    """
    is_pinned = FAMILY in settings.engines
    is_timed = plan.search.pools.ordinal is not None and settings.effort != "heuristic"
    if settings.excludes("generated", FAMILY) or not (is_pinned or is_timed):
        return schedule, None
    if not is_pinned and launch_count(schedule) < _FEWEST_LAUNCHES:
        return schedule, None
    with progress.stage(plan.graph.name, "trying the persistent kernel"):
        schedule, outcome = _Contest(plan, parts, is_pinned, is_timed).decide(schedule)
    if is_pinned and outcome and not outcome.runs:
        message = "%s: the persistent kernel is pinned, but %s, so the steps are separate launches"
        _log.warning(message, plan.graph.name, outcome.trials[0].lost)
    return schedule, outcome
