"""Finding the best schedule for a region: every backend and every cut competes, and the fastest right one wins."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from itertools import chain
from math import inf
from typing import Protocol

from cudnn_compile.backends.interface import Backend, Candidate, Offer, Priority
from cudnn_compile.backends.registry import BACKENDS
from cudnn_compile.diagnostics import DeviceError, UnsupportedError
from cudnn_compile.ir import Graph
from cudnn_compile.ir.regions import Anonymous, anonymize
from cudnn_compile.passes.assembly import compose
from cudnn_compile.passes.cost import LAUNCH_US, expected_us, floor_us
from cudnn_compile.passes.padding import handicap
from cudnn_compile.passes.partition import Cut, cuts
from cudnn_compile.passes.rules import is_provisional
from cudnn_compile.passes.weights import is_preparation
from cudnn_compile.plan.steps import KernelLaunch, Launch, Schedule, Trial
from cudnn_compile.tune.contest import Built, Contest
from cudnn_compile.tune.settings import Settings
from cudnn_compile.workers.pools import WorkerPools
from cudnn_compile.workers.threads import in_parallel, together

_AT_FLOOR = 1.03
_PADDED_SLOWDOWN = (
    1.14  # cuDNN's at its best. Padding costs a whole further search, so it must promise more than a cut.
)
_PROVISIONAL_PRIORITIES = {
    "heuristic": Priority.ALWAYS,
    "default": Priority.UNLESS_AT_FLOOR,
    "thorough": Priority.LAST_RESORT,
}


class Results(Protocol):
    """Keeps the verified finalists of one GPU and one `Settings`, by the key of the region."""

    def load(self, region: str) -> tuple[Schedule, ...] | None: ...

    def save(self, region: str, finalists: tuple[Schedule, ...]) -> None: ...


class _Pinned(IntEnum):
    """How much of a region a pinned engine would run."""

    WHOLE = 0
    PART = 1
    NONE = 2


@dataclass(frozen=True, order=True)
class _Way:
    """A way to run a region, in the order in which an untuned plan tries them."""

    pinned: _Pinned
    estimated_us: float
    number: int
    how: Candidate | Cut = field(compare=False)
    is_lower_bound: bool = field(default=False, compare=False)  # of a cut whose parts have not been looked at


def _is_provisional(region: Graph) -> bool:
    return is_provisional(region.nodes[0].op)


def in_place(cut: Cut, schedule: Schedule) -> Schedule:
    """A tensor between the parts that has an `alias` lies in that tensor's memory, and needs no buffer.

    The cut's `copies` are marked as such, so that a plan whose tensors can share memory leaves them out.
    """

    def marked(launch: Launch) -> Launch:
        pairs = tuple(pair for pair in cut.copies if launch.writes == pair[:1])
        return replace(launch, in_place=pairs, is_copy=True) if pairs and isinstance(launch, KernelLaunch) else launch

    steps = tuple(replace(step, launches=tuple(map(marked, step.launches))) for step in schedule.steps)
    aliases = {tensor.name: tensor.alias for tensor in cut.graph.having("virtual") if tensor.alias}
    buffers = {name: size for name, size in schedule.buffers.items() if name not in aliases}
    return replace(schedule, steps=steps, buffers=buffers).renamed(aliases)


def _build(candidate: Candidate) -> Built:
    try:
        return candidate.build()
    except DeviceError as error:
        return Trial(candidate.engine, lost=str(error))


@dataclass(frozen=True)
class Search:
    pools: WorkerPools
    settings: Settings
    results: Results | None = None

    def solve(self, region: Graph) -> tuple[Anonymous, Schedule]:
        part = anonymize(region)
        return part, self.finalists(part)[0]

    def finalists(self, part: Anonymous) -> tuple[Schedule, ...]:
        """The winner, then its near ties. Equal regions are searched once, within a graph and across graphs."""
        return self.pools.once(("finalists", self.settings, part.key), partial(self._recall, part))

    def offer(self, backend: Backend, region: Graph) -> Offer:
        if self.settings.excludes(backend.name):
            return Offer(refusals=[Trial(backend.name, lost="it is excluded")])
        return backend.offer(region, self.pools, lambda family: not self.settings.excludes(backend.name, family))

    def _recall(self, part: Anonymous) -> tuple[Schedule, ...]:
        if self.results is None or self.pools.ordinal is None:  # without a GPU, nothing is verified
            return self._search(part.region)
        if (finalists := self.results.load(part.key)) is None:
            finalists = self._search(part.region)
            self.results.save(part.key, finalists)
        return finalists

    def _search(self, region: Graph) -> tuple[Schedule, ...]:
        contest = Contest(region, self.pools, self.settings)
        is_untuned = self.settings.effort == "heuristic" or self.pools.ordinal is None or is_preparation(region)
        offers = self._offers(region) if is_untuned else self._measure(contest)
        contest.note(*(trial for offer in offers for trial in offer.refusals))
        deferred = set() if contest.has_winner else self._take_first(contest, offers)
        if not contest.has_winner and not self.settings.excludes("generated", "plain"):
            contest.enter([self.pools.compile(self.pools.plain(region))])  # as the verifier evaluates it, in steps
        for backend, offer in zip(BACKENDS, offers, strict=True):
            if offer.candidates and not any(contest.has_tried(each.engine) for each in offer.candidates):
                why = "another engine is pinned, or" if self.settings.engines else "the winner"
                contest.note(Trial(backend.name, lost=f"it was not tried: {why} is usually faster on this GPU"))
        winner, *others = contest.finalists()
        if deferred - {step.kind for step in winner.steps}:  # the winner only stands in, until the plan meets its GPU
            winner = replace(winner, steps=(replace(winner.steps[0], finished=False), *winner.steps[1:]))
        return winner, *others

    def _offers(self, region: Graph, backends: Sequence[Backend] = BACKENDS) -> list[Offer]:
        return in_parallel(partial(self.offer, region=region), backends)

    def _cuts(self, region: Graph) -> list[Cut]:
        return [] if self.settings.whole_graph else list(cuts(region))

    def _handicap(self, cut: Cut, region: Graph) -> float:
        return handicap(region, self.pools.device) if cut.is_padded else 1.0

    def _solve_cut(self, cut: Cut) -> list[Built]:
        """The cut with its parts' winners; then with each near tie of its longest part, which its neighbours decide.

        A provisional part has no winner yet, so it takes the longest one's place, with each of its candidates.
        """
        parts = list(map(anonymize, cut.parts))
        try:
            choices = in_parallel(self._choices, parts)
        except UnsupportedError as error:
            return [Trial(f"{len(cut.parts)} steps", lost=str(error))]

        def rank(number: int) -> tuple[bool, float]:
            is_open = _is_provisional(parts[number].region) and len(choices[number]) > 1
            return is_open, sum(step.time_us or 0 for step in choices[number][0].steps)

        varied, winners = max(range(len(parts)), key=rank), [first for first, *_ in choices]
        variants = ([*winners[:varied], choice, *winners[varied + 1 :]] for choice in choices[varied])
        return [in_place(cut, compose(cut.graph, zip(parts, variant, strict=True))) for variant in variants]

    def _choices(self, part: Anonymous) -> tuple[Schedule, ...]:
        """A part's finalists. If it is provisional, its candidates: they are verified and timed only in the cut."""
        if not _is_provisional(part.region):
            return self.finalists(part)
        offers, floor = self._offers(part.region), floor_us(part.region, self.pools.device)
        built = self._build_all(offers, _PROVISIONAL_PRIORITIES[self.settings.effort])
        schedules = [each for each in built if isinstance(each, Schedule)]
        if not schedules:
            trials = [*built, *(trial for offer in offers for trial in offer.refusals)]
            raise UnsupportedError(next((t.lost for t in trials if isinstance(t, Trial)), "its engines are excluded"))
        return tuple(replace(each, steps=(replace(each.steps[0], floor_us=floor),)) for each in schedules)

    def _build_all(self, offers: Iterable[Offer], priority: Priority) -> list[Built]:
        """The candidates up to that priority, and those whose family is pinned."""
        candidates = (candidate for offer in offers for candidate in offer.candidates)
        wanted = [each for each in candidates if each.priority <= priority or each.family in self.settings.engines]
        return in_parallel(_build, wanted)

    def _measure(self, contest: Contest) -> list[Offer]:
        """The backends that build quickly go first. The rest is tried as far as they leave something to gain."""
        region, device = contest.region, self.pools.device
        is_thorough = self.settings.effort == "thorough"
        priority = Priority.LAST_RESORT if is_thorough else Priority.UNLESS_AT_FLOOR
        quick = [backend for backend in BACKENDS if backend.builds_quickly]
        slow = [backend for backend in BACKENDS if not backend.builds_quickly]

        def first_round() -> list[Offer]:
            offers = self._offers(region, quick)
            contest.enter(self._build_all(offers, priority))
            return offers

        earlier, later, _ = together(
            first_round, partial(self._offers, region, slow), partial(self.pools.verification, region)
        )

        to_beat = inf if is_thorough or self.settings.engines else contest.best_us or inf
        floor = floor_us(region, device)
        if to_beat <= max(_AT_FLOOR * floor, floor + LAUNCH_US):
            priority, to_beat = Priority.ALWAYS, 0

        def may_win(cut: Cut) -> bool:
            if cut.is_padded:
                hoped_us = sum(expected_us(part, device, _PADDED_SLOWDOWN) for part in cut.parts)
                return hoped_us * self._handicap(cut, region) < to_beat
            return sum(max(floor_us(part, device), LAUNCH_US) for part in cut.timed_parts) < to_beat

        waiting = (
            each for offer in earlier for each in offer.candidates if each.priority is Priority.IF_FAMILY_IS_CLOSE
        )
        close = [
            each
            for each in waiting
            if to_beat and not (contest.has_tried(each.engine) or contest.is_far_behind(each.family))
        ]
        built = together(
            partial(self._build_all, later, priority),
            partial(in_parallel, _build, close),
            *(partial(self._solve_cut, cut) for cut in filter(may_win, self._cuts(region))),
        )
        contest.enter(list(chain.from_iterable(built)))
        offers = dict(zip([*quick, *slow], [*earlier, *later], strict=True))
        return [offers[backend] for backend in BACKENDS]

    def _ways(self, region: Graph, offers: Sequence[Offer]) -> Iterator[_Way]:
        """The most promising first. A cut's parts are looked at only once it could be the next."""
        candidates = (candidate for offer in offers for candidate in offer.candidates)
        waiting = []
        for number, candidate in enumerate(candidates):
            pinned = _Pinned.WHOLE if self.settings.pins(candidate.backend, candidate.family) else _Pinned.NONE
            waiting.append(_Way(pinned, candidate.estimated_us, number, candidate))
        for number, cut in enumerate(self._cuts(region), len(waiting)):
            least = sum(expected_us(part, self.pools.device, 1) for part in cut.timed_parts)
            pinned = _Pinned.PART if self.settings.engines else _Pinned.NONE
            waiting.append(_Way(pinned, least, number, cut, is_lower_bound=True))
        heapq.heapify(waiting)
        while waiting:
            way = heapq.heappop(waiting)
            if not (way.is_lower_bound and isinstance(way.how, Cut)):
                yield way
                continue
            parts = in_parallel(self._best_way, way.how.timed_parts)
            estimate = sum(part.estimated_us if part else inf for part in parts) * self._handicap(way.how, region)
            pinned = _Pinned.PART if any(part and part.pinned < _Pinned.NONE for part in parts) else _Pinned.NONE
            heapq.heappush(waiting, _Way(pinned, estimate, way.number, way.how))

    def _best_way(self, region: Graph) -> _Way | None:
        part = anonymize(region)
        return self.pools.once(
            ("best way", self.settings, part.key),
            lambda: next(self._ways(part.region, self._offers(part.region)), None),
        )

    def _take_first(self, contest: Contest, offers: Sequence[Offer]) -> set[str]:
        """Takes the first right way. Returns the backends whose better ways could not be built without their GPU."""
        deferred, postponed = set[str](), []
        for way in self._ways(contest.region, offers):
            if isinstance(way.how, Cut) and deferred:  # its estimate counts on the same backends
                postponed.append(way.how)
            elif isinstance(way.how, Cut):
                contest.enter(self._solve_cut(way.how))
                if not contest.has_winner and self.pools.ordinal is None:
                    ways = map(self._best_way, filter(_is_provisional, way.how.parts))
                    deferred.update(each.how.backend for each in ways if each and isinstance(each.how, Candidate))
            elif not contest.has_tried(way.how.engine):
                built = _build(way.how)
                if isinstance(built, Trial) and self.pools.ordinal is None:
                    deferred.add(way.how.backend)
                contest.enter([built])
            if contest.has_winner:
                return deferred
        for cut in postponed:
            if not contest.has_winner:
                contest.enter(self._solve_cut(cut))
        return deferred
