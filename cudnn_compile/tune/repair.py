"""Checking a plan as a whole, and replacing a step that passed alone but makes the whole wrong."""

import logging
from bisect import bisect_left
from dataclasses import dataclass, replace

from cudnn_compile.diagnostics import UnsupportedError
from cudnn_compile.ir import Graph
from cudnn_compile.ir.regions import Anonymous
from cudnn_compile.passes.assembly import compose, executable, protect_aliases
from cudnn_compile.plan.steps import Schedule, Trial
from cudnn_compile.tune.search import Search
from cudnn_compile.tune.settings import family_of
from cudnn_compile.workers.threads import in_parallel

Part = tuple[Anonymous, Schedule]

_log = logging.getLogger(__name__)


def _with_loser(schedule: Schedule, loser: Schedule, fault: str) -> Schedule:
    """`schedule`, with the reason that it stands in place of `loser` first on its record."""
    first, *rest = schedule.steps
    trial = Trial(loser.engine, lost=f"it passed alone, but made the whole plan wrong: {fault}")
    return replace(schedule, steps=(replace(first, trials=(trial, *first.trials)), *rest))


@dataclass(frozen=True)
class WholePlan:
    """`graph` is the simplified graph, and `placed` is that with its views placed."""

    graph: Graph
    placed: Graph
    search: Search

    def schedule(self, parts: list[Part]) -> Schedule:
        return protect_aliases(self.placed, compose(self.placed, parts), self.search.solve)

    def _fault(self, schedule: Schedule) -> str | None:
        return self.search.pools.fault(self.graph, self.placed, executable(schedule))

    def _on_plain_kernels(self, graph: Graph) -> Schedule:
        return self.search.pools.compile(self.search.pools.plain(graph))

    def _culprit(self, parts: list[Part]) -> Part | None:
        """The first part with which the plan is wrong when all later ones are plain. None if none is to blame."""
        plain = in_parallel(lambda part: (part[0], self._on_plain_kernels(part[0].region)), parts)

        def fails_with(count: int) -> bool:
            return self._fault(self.schedule(parts[:count] + plain[count:])) is not None

        count = bisect_left(range(len(parts)), True, key=fails_with)
        return parts[count - 1] if count else None

    def verified(self, parts: list[Part]) -> tuple[Schedule, list[Part] | None]:
        """A schedule that is right as a whole, and its parts, unless its steps are no longer winners of a search."""
        settings, pools = self.search.settings, self.search.pools
        excluded: dict[str, set[str]] = {}  # by the key of a region, since equal regions share their winner
        while fault := self._fault(schedule := self.schedule(parts)):
            culprit = self._culprit(parts)
            families = {family_of(step.engine) for step in culprit[1].steps} - {"plain"} if culprit else set()
            if culprit is None or not families:
                return self._last_resort(schedule, fault), None
            part, loser = culprit
            excluded.setdefault(part.key, set(settings.exclude_engines)).update(families)
            pins = tuple(name for name in settings.engines if name not in excluded[part.key])
            others = Search(pools, replace(settings, engines=pins, exclude_engines=tuple(sorted(excluded[part.key]))))
            winner = _with_loser(others.solve(part.region)[1], loser, fault)
            parts = [(each, winner if each.key == part.key else held) for each, held in parts]
            nodes = ", ".join(dict.fromkeys(part.node_names.values()))
            message = "%s: %s passed alone for %s, but made the whole plan wrong (%s), so %s takes its place"
            _log.warning(message, self.graph.name, loser.engine, nodes, fault, winner.engine)
        return schedule, parts

    def _last_resort(self, loser: Schedule, fault: str) -> Schedule:
        """No step is to blame, so the graph magnifies the differences between ways of cutting it."""
        plain = protect_aliases(self.placed, self._on_plain_kernels(self.graph), self.search.solve)
        if self.search.settings.excludes("generated", "plain") or self._fault(plain):
            raise UnsupportedError(f"its steps pass verification one by one, but not together: {fault}")
        message = "%s: its steps pass one by one, but not together (%s), so the plan is untuned and has plain kernels"
        _log.warning(message, self.graph.name, fault)
        return _with_loser(plain, loser, fault)
