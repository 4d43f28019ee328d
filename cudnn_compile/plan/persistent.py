"""Runs of a plan's steps that a persistent kernel takes. The steps stay in the plan, to be shown, timed and checked."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from cudnn_compile.plan.decoding import from_fields
from cudnn_compile.plan.steps import Launch, Step, Trial, Workspace, decode_launch


@dataclass(frozen=True)
class Run:
    """Launches that take the place of the steps from `first` up to `end`, but for those that run once."""

    first: int
    end: int
    launches: tuple[Launch, ...]

    def step_count(self, steps: Sequence[Step]) -> int:
        return sum(not step.once for step in steps[self.first : self.end])


@dataclass(frozen=True)
class Persistent:
    """The outcome of the contest between separate launches and the persistent kernel. Its times are the whole plan's.

    There are no `runs` if the separate launches won. `workspace` is the layout for the launches that a call then makes.
    """

    engine: str
    runs: tuple[Run, ...]
    workspace: Workspace | None
    time_us: float | None = None
    trials: tuple[Trial, ...] = ()

    @classmethod
    def decode(cls, fields: Mapping[str, Any], blobs: Sequence[bytes]) -> Self:
        runs = tuple(
            from_fields(Run, run, launches=tuple(decode_launch(launch, blobs) for launch in run["launches"]))
            for run in fields["runs"]
        )
        trials = tuple(from_fields(Trial, trial) for trial in fields["trials"])
        workspace = fields["workspace"] and Workspace.decode(fields["workspace"])
        return from_fields(cls, fields, runs=runs, workspace=workspace, trials=trials)


def with_room_for(workspace: Workspace, persistent: Persistent | None) -> Workspace:
    """The separate launches' layout, in a size that does for the runs too: a plan states one size."""
    if not (persistent and persistent.workspace):
        return workspace
    return replace(workspace, size=max(workspace.size, persistent.workspace.size))


def with_runs(steps: Sequence[Step], runs: Iterable[Run]) -> tuple[Step, ...]:
    """The steps as they are launched: each run is one, after those among its own that run once."""
    launched: list[Step] = []
    position = 0
    for run in runs:
        launched += steps[position : run.first]
        launched += (step for step in steps[run.first : run.end] if step.once)
        launched.append(Step("generated", "persistent", (), run.launches))
        position = run.end
    return (*launched, *steps[position:])
