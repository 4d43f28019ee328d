"""Choosing, for each region, the kernels with which it would run inside the persistent kernel.

A winner may be cuDNN's, or need a cluster or TMA. Its contest has usually timed another candidate that does not.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from cudnn_compile.backends.generated.families import FAMILIES
from cudnn_compile.backends.generated.persistent.members import BlockShape, Member
from cudnn_compile.backends.generated.persistent.runs import can_be_in_a_run
from cudnn_compile.backends.generated.proposals import PLAIN, proposals
from cudnn_compile.diagnostics import UnsupportedError
from cudnn_compile.ir.regions import Anonymous
from cudnn_compile.passes.assembly import compose
from cudnn_compile.passes.cost import floor_us
from cudnn_compile.passes.partition import Cut, cuts
from cudnn_compile.passes.rules import is_provisional
from cudnn_compile.passes.weights import is_preparation
from cudnn_compile.plan.steps import KernelLaunch, Schedule, Trial
from cudnn_compile.tune.search import Search, in_place

_LONGEST_US = 50  # a longer step has little to gain, and loses the settings that suit it alone
_MOST_WAVES = 6  # of tickets. The GPU starts many short blocks faster than they could claim tickets.
_MOST_LOSS_US = 3  # a run that ends and starts again loses about this


def time_of(schedule: Schedule) -> float:
    return sum(step.time_us or 0 for step in schedule.steps)


def launch_count(schedule: Schedule) -> int:
    """Those of a call, without the copies that it leaves out when it works in place."""
    launches = (launch for step in schedule.steps if not step.once for launch in step.launches)
    return sum(not (isinstance(launch, KernelLaunch) and launch.is_copy) for launch in launches)


@dataclass(frozen=True)
class Members:
    """If the persistent kernel `is_pinned`, it takes every region that it can, however large."""

    search: Search
    shape: BlockShape
    is_pinned: bool
    _found: dict[str, Schedule | None] = field(default_factory=dict)

    def of(self, part: Anonymous, winner: Schedule) -> Schedule | None:
        """The region's fastest schedule that can run inside, as source. None if it had better stay outside."""
        if part.key not in self._found:
            self._found[part.key] = self._best(part, winner)
        return self._found[part.key]

    def _best(self, part: Anonymous, winner: Schedule) -> Schedule | None:
        if not self.is_pinned and time_of(winner) > _LONGEST_US:
            return None
        found = list(self._single_steps(part, winner))
        if len(winner.steps) > 1:
            found += self._cut_as(part, winner)
        if self.search.settings.pins_any(winner):
            found = list(filter(self.search.settings.pins_any, found))
        best = min(found, key=lambda each: (each.engine != winner.engine, time_of(each)), default=None)
        return best if best and (self.is_pinned or time_of(best) <= time_of(winner) + _MOST_LOSS_US) else None

    def _fits(self, schedule: Schedule) -> bool:
        device = self.search.pools.device
        if not all(can_be_in_a_run(step, self.shape, device) for step in schedule.steps):
            return False
        launches = (each for each in schedule.launches if isinstance(each, KernelLaunch) and not each.is_copy)
        tickets = max((Member.of(launch, self.shape, device, {}).tickets for launch in launches), default=0)
        return self.is_pinned or tickets <= _MOST_WAVES * self.shape.resident * device.multiprocessors

    def _single_steps(self, part: Anonymous, winner: Schedule) -> Iterator[Schedule]:
        """The winner, and the candidates that were right and timed. Where nothing was timed, those not found wrong."""
        device, settings, record = self.search.pools.device, self.search.settings, winner.steps[0]
        prefix = f"with the next {len(winner.steps) - 1}: "
        trials = {trial.engine.removeprefix(prefix): trial for trial in record.trials}
        allowed = (family for family in FAMILIES if not settings.excludes("generated", family.name))
        for family, _, schedule in proposals(part.region, device, allowed):
            (step,) = schedule.steps
            trial = trials.get(step.engine)
            if not self._fits(schedule):
                continue
            if step.engine == winner.engine:
                yield replace(schedule, steps=(replace(record, launches=step.launches),))
            elif (trial and trial.time_us) or (not trial and not time_of(winner) and family != PLAIN):
                beaten = Trial(winner.engine, time_of(winner) or None, "it cannot run inside the persistent kernel")
                others = (each for each in record.trials if each is not trial)
                time_us, floor = trial.time_us if trial else None, floor_us(part.region, device)
                yield replace(
                    schedule, steps=(replace(step, time_us=time_us, floor_us=floor, trials=(beaten, *others)),)
                )

    def _cut_as(self, part: Anonymous, winner: Schedule) -> Iterator[Schedule]:
        """The cut that the winner made, with a member for each of its parts."""

        def is_winners(cut: Cut) -> bool:
            groups = [{node.name for node in each.nodes} for each in cut.parts]
            has_drafts = any(is_provisional(each.nodes[0].op) for each in cut.parts)
            holds_steps = all(any(group.issuperset(step.nodes) for group in groups) for step in winner.steps)
            return holds_steps and len(groups) <= len(winner.steps) and not has_drafts

        if (cut := next(filter(is_winners, cuts(part.region)), None)) is None:
            return
        chosen = []
        for region in cut.parts:
            try:
                piece, best = self.search.solve(region)
            except UnsupportedError:
                return
            if (member := best if is_preparation(region) else self.of(piece, best)) is None:
                return
            chosen.append((piece, member))
        yield in_place(cut, compose(cut.graph, chosen))
