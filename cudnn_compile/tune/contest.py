"""One region's candidates so far: their times, why each lost, and who leads."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import NamedTuple

from cudnn_compile.backends.registry import BACKENDS
from cudnn_compile.diagnostics import DeviceError, UnsupportedError
from cudnn_compile.ir import Graph
from cudnn_compile.passes.assembly import executable
from cudnn_compile.passes.cost import floor_us, moved_bytes
from cudnn_compile.plan.steps import Schedule, Step, Trial
from cudnn_compile.sizes import Band, at
from cudnn_compile.sizes.samples import spread
from cudnn_compile.tune.settings import Settings, family_of
from cudnn_compile.workers.pools import WorkerPools

Built = Schedule | Trial  # or why it could not be

TIE = 1.005  # closer than this, the timer cannot tell two candidates apart
_NEAR_TIE = 1.03  # closer than this, the steps around them may decide
_CLOSE = 1.4  # another configuration of the same family may make up this much
_MOST_FINALISTS = 3
_BULKY_HANDICAP = 1.03
_MOST_OVER_THE_BAND, _WITHIN_REACH = (
    4,
    2,
)  # the candidates that are timed at further sizes: so many, and within this factor
_FURTHER_SIZES = 2


class _Entry(NamedTuple):
    schedule: Schedule
    time_us: float | None
    score: float


def _preference(schedule: Schedule) -> int:
    names = [backend.name for backend in BACKENDS]
    return min(names.index(step.kind) for step in schedule.steps)


def _with_remaining_time(entry: _Entry) -> tuple[Step, ...]:
    """The steps. Of those that could not be timed alone, the longest gets the time that the others leave."""
    steps = entry.schedule.steps
    untimed = [step for step in steps if step.time_us is None and not step.once]
    if entry.time_us is None or not untimed:
        return steps
    longest = max(untimed, key=lambda step: step.floor_us)
    left = max(entry.time_us - sum(step.time_us or 0 for step in steps), longest.floor_us)
    return tuple(replace(step, time_us=left) if step is longest else step for step in steps)


def _finalists(entries: list[_Entry]) -> list[_Entry]:
    """The winner, then those that nearly tie with it. Another family goes before another setting of the same one."""
    if not entries:
        return []
    entries = sorted(entries, key=lambda entry: entry.score)
    tied = [entry for entry in entries if entry.score <= TIE * entries[0].score]
    winner = min(tied, key=lambda entry: _preference(entry.schedule))
    near = [winner, *(each for each in entries if each is not winner and each.score < _NEAR_TIE * entries[0].score)]
    firsts, repeats, seen = [], [], set()
    for entry in near:
        families = tuple(family_of(step.engine) for step in entry.schedule.steps)
        if families in seen:
            repeats.append(entry)
        else:
            firsts.append(entry)
            seen.add(families)
    return [*firsts, *repeats][:_MOST_FINALISTS]


@dataclass
class Contest:
    """Without a GPU, any candidate that builds is taken on trust."""

    region: Graph
    pools: WorkerPools
    settings: Settings
    _leaders: list[_Entry] = field(default_factory=list)
    _trials: dict[str, Trial] = field(default_factory=dict)

    @property
    def has_winner(self) -> bool:
        return bool(self._leaders)

    @property
    def best_us(self) -> float | None:
        return self._leaders[0].time_us if self._leaders else None

    def note(self, *trials: Trial) -> None:
        self._trials.update((trial.engine, trial) for trial in trials)

    def has_tried(self, engine: str) -> bool:
        return engine in self._trials or any(entry.schedule.engine == engine for entry in self._leaders)

    def is_far_behind(self, family: str) -> bool:
        times = [t.time_us for t in self._trials.values() if t.time_us and family_of(t.engine) == family]
        return bool(times and self.best_us and min(times) > _CLOSE * self.best_us)

    def _admitted(self, entrants: Sequence[Built]) -> list[Schedule]:
        admitted, limit = [], self.region.options.max_workspace
        for entrant in entrants:
            if isinstance(entrant, Trial):
                self.note(entrant)
            elif limit is not None and (size := executable(entrant).workspace.size) > limit:
                self.note(Trial(entrant.engine, lost=f"it needs {size} bytes of workspace, past max_workspace"))
            else:
                admitted.append(entrant)
        return admitted

    def enter(self, entrants: Sequence[Built]) -> None:
        """Verifies and times them. The leaders run again beside them, so that all are timed in the same conditions."""
        admitted = self._admitted(entrants)
        if not admitted:
            return
        if self.pools.ordinal is None:
            self._leaders = self._leaders or [_Entry(admitted[0], None, 0.0)]
            return
        schedules = [*(entry.schedule for entry in self._leaders), *admitted]
        timed = self.settings.effort != "heuristic"
        proven_us = [entry.time_us or 0.0 for entry in self._leaders]
        verdicts = self.pools.judge(self.region, list(map(executable, schedules)), timed=timed, proven_us=proven_us)
        right = []
        for schedule, verdict in zip(schedules, verdicts, strict=True):
            self.note(Trial(schedule.engine, verdict.time_us, verdict.fault))
            if not verdict.fault:
                right.append(_Entry(schedule, verdict.time_us, self._score(schedule, verdict.time_us)))
        right = [entry for entry in right if self.settings.pins_any(entry.schedule)] or right
        self._leaders = _finalists(
            self._over_the_band(right, self.region.band) if self.region.band and timed else right
        )

    def _over_the_band(self, entries: list[_Entry], band: Band) -> list[_Entry]:
        """The best few, scored by their mean over several sizes.

        At any one size some tiling just fills its last wave, and an engine that is padded wastes less than at others.
        """
        entries = sorted(entries, key=lambda entry: entry.score)[:_MOST_OVER_THE_BAND]
        rivals = [entry for entry in entries if entry.score < _WITHIN_REACH * entries[0].score]
        if len(rivals) < 2:
            return entries
        plans, estimate_us = [executable(entry.schedule) for entry in rivals], rivals[0].time_us or 0
        times_us = []
        for setting in spread(band, _FURTHER_SIZES)[:_FURTHER_SIZES]:
            with suppress(DeviceError):  # the check of the whole plan finds what fails at other sizes
                times_us.append(self.pools.compare(self.region.at(setting), at(plans, setting), estimate_us))
        columns = zip(rivals, *times_us, strict=True)
        return [entry._replace(score=geometric_mean([entry.score, *others])) for entry, *others in columns]

    def _score(self, schedule: Schedule, time_us: float | None) -> float:
        """A workspace that outweighs the region's own tensors must buy more than the timer's noise."""
        is_bulky = executable(schedule).workspace.size > moved_bytes(self.region)
        return (time_us or 0) * (_BULKY_HANDICAP if is_bulky else 1)

    def _why_beaten(self, trial: Trial, winner: _Entry) -> str:
        if (trial.time_us or 0) >= (winner.time_us or 0):
            return "it was slower"
        if self.settings.pins_any(winner.schedule):
            return "a pinned engine was faster, or this one is not pinned"
        if winner is not self._leaders[0]:
            return "it was slower inside the plan"
        if self.region.band:
            return "it was no faster over the band's other sizes"
        return "it lost a tie, needed more workspace, or was slower in an earlier round"

    def _with_record(self, winner: _Entry) -> Schedule:
        first, *rest = _with_remaining_time(winner)
        others = (trial for trial in self._trials.values() if trial.engine != winner.schedule.engine)
        losers = [replace(trial, lost=trial.lost or self._why_beaten(trial, winner)) for trial in others]
        losers.sort(key=lambda trial: (trial.time_us is None, trial.time_us))
        if rest:
            losers = [replace(trial, engine=f"with the next {len(rest)}: {trial.engine}") for trial in losers]
        else:
            first = replace(first, time_us=winner.time_us, floor_us=floor_us(self.region, self.pools.device))
        return replace(winner.schedule, steps=(replace(first, trials=(*first.trials, *losers)), *rest))

    def finalists(self) -> tuple[Schedule, ...]:
        """The winner and its near ties, each with the record of the contest on its first step."""
        if not self._leaders:
            reasons = "; ".join(f"{trial.engine}: {trial.lost}" for trial in list(self._trials.values())[-4:])
            tags = ", ".join(getattr(node.op, "mode", node.op.tag) for node in self.region.nodes)
            raise UnsupportedError(f"no permitted engine runs its {tags} ({reasons})")
        return tuple(map(self._with_record, self._leaders))
