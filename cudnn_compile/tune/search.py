"""Finding the best schedule for a region: every engine and every cut competes, and the fastest right one wins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from cudnn_compile.backends import generated
from cudnn_compile.devices import Device
from cudnn_compile.diagnostics import UnsupportedError
from cudnn_compile.ir import Graph
from cudnn_compile.ir.regions import Anonymous, anonymize
from cudnn_compile.passes.assembly import compose, executable
from cudnn_compile.passes.cost import floor_us, moved_bytes
from cudnn_compile.passes.partition import Cut, cuts
from cudnn_compile.plan.steps import Schedule, Trial
from cudnn_compile.tune import candidates
from cudnn_compile.tune.candidates import Built
from cudnn_compile.tune.settings import Settings, family_of
from cudnn_compile.workers.pools import WorkerPools
from cudnn_compile.workers.threads import in_parallel, together

_AT_FLOOR = 1.03
_BULKY_HANDICAP = 1.03
_THIN_CREDIT = 0.985
_LAUNCH_US = 2.0  # what even an empty kernel takes
_BEHIND_CUDNN = ("gemm", "gathered", "split", "flash")  # the families that usually lose where it has an engine


@dataclass
class _Contest:
    """One region's candidates so far. Without a GPU, any candidate that builds is taken on trust."""

    region: Graph
    pools: WorkerPools
    settings: Settings
    best: Schedule | None = None
    time_us: float | None = None
    trials: dict[str, Trial] = field(default_factory=dict)

    def note(self, *trials: Trial) -> None:
        self.trials.update((trial.engine, trial) for trial in trials)

    def _affordable(self, entrant: Built) -> bool:
        limit = self.region.options.max_workspace
        if isinstance(entrant, Trial):
            self.note(entrant)
        elif limit is not None and (size := executable(entrant).workspace.size) > limit:
            self.note(Trial(entrant.engine, lost=f"it needs {size} bytes of workspace, past max_workspace"))
        else:
            return True
        return False

    def enter(self, entrants: Sequence[Built]) -> None:
        """Judges them. The leader runs again beside them, so that all are timed under the same conditions."""
        field = [each for each in entrants if self._affordable(each) and isinstance(each, Schedule)]
        if not field:
            return
        if self.pools.ordinal is None:
            self.best = self.best or field[0]
            return
        field = [*filter(None, [self.best]), *field]
        timed = self.settings.effort != "heuristic"
        verdicts = self.pools.judge(self.region, list(map(executable, field)), timed=timed)
        self.note(*(Trial(each.engine, v.time_us, v.fault) for each, v in zip(field, verdicts, strict=True)))
        right = [(each, v.time_us) for each, v in zip(field, verdicts, strict=True) if not v.fault]
        pinned = [entry for entry in right if self.settings.pins_any(entry[0])]
        self.best, self.time_us = min(pinned or right, key=self._score, default=(None, None))

    def _score(self, entry: tuple[Schedule, float | None]) -> float:
        """A workspace that outweighs the region's own tensors must buy more than the timer's noise.

        `thin` wins a near tie, since it overlaps with the steps beside it better than its rivals do.
        """
        schedule, time_us = entry
        bulky = executable(schedule).workspace.size > moved_bytes(self.region)
        thin = any(family_of(step.engine) == "thin" for step in schedule.steps)
        return (time_us or 0) * (_BULKY_HANDICAP if bulky else 1) * (_THIN_CREDIT if thin else 1)

    def _slower(self, trial: Trial) -> str:
        """The leader's time is that of its last round, by when the GPU may have run hotter."""
        earlier = (trial.time_us or 0) < (self.time_us or 0)
        return (
            "it was slower in an earlier round, or lost a near tie on workspace or overlap"
            if earlier
            else "it was slower"
        )

    def result(self) -> Schedule:
        """The winner, with the record of the contest on its first step."""
        if self.best is None:
            reasons = "; ".join(f"{trial.engine}: {trial.lost}" for trial in list(self.trials.values())[-4:])
            tags = ", ".join(getattr(node.op, "mode", node.op.tag) for node in self.region.nodes)
            raise UnsupportedError(f"no permitted engine runs its {tags} ({reasons or 'every engine is excluded'})")
        first, *rest = self.best.steps
        losers = [
            replace(t, lost=t.lost or self._slower(t)) for t in self.trials.values() if t.engine != self.best.engine
        ]
        losers.sort(key=lambda trial: (trial.time_us is None, trial.time_us))
        if rest:
            losers = [replace(trial, engine=f"with the next {len(rest)}: {trial.engine}") for trial in losers]
        else:
            first = replace(first, time_us=self.time_us, floor_us=floor_us(self.region, self.pools.device))
        return replace(self.best, steps=(replace(first, trials=(*first.trials, *losers)), *rest))


def _least_us(cut: Cut, device: Device) -> float:
    return sum(max(floor_us(part, device), _LAUNCH_US) for part in cut.parts)


class Results(Protocol):
    """Keeps the verified winners of one GPU and one `Settings`, by the key of the region."""

    def load(self, region: str) -> Schedule | None: ...

    def save(self, region: str, schedule: Schedule) -> None: ...


@dataclass(frozen=True)
class Search:
    pools: WorkerPools
    settings: Settings
    results: Results | None = None

    def solve(self, region: Graph) -> tuple[Anonymous, Schedule]:
        """Equal regions are searched once, within a graph and across the pools's graphs."""
        part = anonymize(region)
        return part, self.pools.once((self.settings, part.key), partial(self._recall, part))

    def _recall(self, part: Anonymous) -> Schedule:
        if self.results is None or self.pools.ordinal is None:  # without a GPU, nothing is verified
            return self._search(part.region)
        if (schedule := self.results.load(part.key)) is None:
            schedule = self._search(part.region)
            self.results.save(part.key, schedule)
        return schedule

    def _search(self, region: Graph) -> Schedule:
        contest = _Contest(region, self.pools, self.settings)
        fast, plain = candidates.generated_kernels(region, self.pools, self.settings)
        if self.settings.effort == "heuristic" or self.pools.ordinal is None:
            self._take_first(contest, fast, plain)
        else:
            self._measure(contest, fast, plain)
        if contest.best is None and not plain and not self.settings.excludes("plain"):
            contest.enter(self._compile([self.pools.plain(region)]))  # several steps, as the verifier evaluates it
        return contest.result()

    def _compile(self, schedules: Sequence[Schedule]) -> list[Built]:
        return in_parallel(partial(candidates.compile_generated, pools=self.pools), schedules)

    def _cuts(self, region: Graph) -> list[Cut]:
        return [] if self.settings.whole_graph else list(cuts(region))

    def _cut(self, cut: Cut) -> Built:
        try:
            return compose(cut.graph, in_parallel(self.solve, cut.parts))
        except UnsupportedError as error:
            return Trial(f"{len(cut.parts)} steps", lost=str(error))

    def _cudnn(self, contest: _Contest) -> list[Built]:
        offer = candidates.cudnn_offer(contest.region, self.pools, self.settings)
        if offer.lowered is None:
            return list(offer.refusals)
        build = partial(candidates.build_cudnn, contest.region, offer.lowered, pools=self.pools)
        return [*offer.refusals, *in_parallel(build, offer.engines)]

    def _measure(self, contest: _Contest, fast: list[Schedule], plain: list[Schedule]) -> None:
        """Generated kernels go first, being quick to build. The rest is tried only if they leave something to gain."""
        region, device = contest.region, self.pools.device
        first = fast + [each for each in plain if self.settings.pins(each.engine) or not (fast or region.contraction)]
        if first:
            contest.enter(together(partial(self._compile, first), partial(self.pools.verification, region))[0])
        leader = None if self.settings.effort == "thorough" or self.settings.engines else contest.time_us
        floor = floor_us(region, device)
        if leader is not None and leader <= max(_AT_FLOOR * floor, floor + _LAUNCH_US):
            return
        ways = [cut for cut in self._cuts(region) if leader is None or _least_us(cut, device) < leader]
        engines, _, *composed = together(
            partial(self._cudnn, contest),
            partial(self.pools.verification, region),
            *(partial(self._cut, cut) for cut in ways),
        )
        contest.enter([*engines, *composed])
        if contest.best is None:
            contest.enter(self._compile([each for each in plain if each not in first]))

    def _take_first(self, contest: _Contest, fast: list[Schedule], plain: list[Schedule]) -> None:
        """Takes the first right candidate, in the order in which they usually finish."""
        region = contest.region
        pinned = [each for each in (*fast, *plain) if self.settings.pins(each.engine)]
        strong = [each for each in fast if not each.engine.startswith(_BEHIND_CUDNN)]
        awaits_driver = False

        def engines() -> Iterator[Built]:
            nonlocal awaits_driver
            offer = candidates.cudnn_offer(region, self.pools, self.settings)
            contest.note(*offer.refusals)
            awaits_driver = offer.needs_driver
            for engine in sorted(offer.engines, key=lambda engine: not self.settings.pins(engine.label)):
                assert offer.lowered
                yield candidates.build_cudnn(region, offer.lowered, engine, self.pools)

        def in_order() -> Iterator[Built]:
            compile_one = partial(candidates.compile_generated, pools=self.pools)
            ways = self._cuts(region)
            needed = [cut for cut in ways if cut.repacks or not generated.can_generate(region)]
            yield from map(compile_one, pinned)
            yield from engines() if self.settings.may_pin_cudnn() else ()
            if self.settings.engines and not generated.can_generate(region):  # a pinned engine may run a part of it
                yield from (b for b in map(self._cut, needed) if isinstance(b, Schedule) and self.settings.pins_any(b))
            yield from map(compile_one, strong)
            yield from map(self._cut, needed)
            yield from () if self.settings.may_pin_cudnn() else engines()
            yield from (self._cut(cut) for cut in ways if cut not in needed)
            yield from (compile_one(each) for each in (*fast, *plain) if each not in strong)

        for built in in_order():
            contest.enter([built])
            if contest.best:
                break
        if awaits_driver and contest.best and len(contest.best.steps) == 1 and contest.best.steps[0].kind != "cudnn":
            contest.best = replace(contest.best, steps=(replace(contest.best.steps[0], finished=False),))
