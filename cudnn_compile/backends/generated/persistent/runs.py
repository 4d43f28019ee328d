"""Finding the runs of a plan's steps that one launch can take, and what must wait for what within them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from cudnn_compile.backends.generated.persistent.members import BlockShape, can_be_member
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph
from cudnn_compile.plan.steps import KernelLaunch, Launch, Schedule, Step

_MOST_PARAMETERS = 511  # with the run's own buffer they fill 4 KB, which is all that drivers before CUDA 12.1 take
_MOST_LAUNCHES, _MOST_ARGUMENTS = 255, 2048  # their tables take up to 20 KB of shared memory


class Memory:
    """Where a schedule's tensors lie. An *owner* is a tensor or buffer that is no window on another."""

    def __init__(self, graph: Graph, schedule: Schedule) -> None:
        self.buffers = schedule.buffers
        self._places = {name: (base, offset) for name, base, offset in schedule.windows}
        self._aliases = {tensor.name: tensor.alias for tensor in graph.having("output") if tensor.alias}
        self.uses = Counter(self.owner(name) for launch in schedule.launches for name in launch.tensors)
        calls = [launch for step in schedule.steps if not step.once for launch in step.launches]
        written = self.shared_by(name for launch in calls for name in launch.writes)
        sizes = {tensor.name: tensor.nbytes for tensor in graph.having("input") if tensor.alignment >= 16}
        self.unwritten_bytes = {name: size for name, size in {**sizes, **self.buffers}.items() if name not in written}

    def place(self, name: str) -> tuple[str, int]:
        """The tensor's owner, and its offset there."""
        return self._places.get(name, (name, 0))

    def owner(self, name: str) -> str:
        return self.place(name)[0]

    def shared_by(self, names: Iterable[str]) -> set[str]:
        """The memory of these tensors, if every output that may be written in place is."""
        return {self._aliases.get(owner, owner) for owner in map(self.owner, names)}

    def conflict(self, launch: Launch, others: Iterable[Launch]) -> bool:
        """Whether the launch writes what any of the others uses, or the other way round."""
        used, written = self.shared_by(launch.tensors), self.shared_by(launch.writes)
        return any(used & self.shared_by(other.writes) or written & self.shared_by(other.tensors) for other in others)

    def may_be_skipped(self, launch: KernelLaunch) -> bool:
        """Whether it is a copy that a call in place leaves out."""
        return launch.is_copy and len(self.shared_by(launch.in_place[0])) == 1


@dataclass
class Span:
    """Neighbouring steps. `members` run inside the persistent kernel, and `copies` before it.

    Steps that run once may lie among them. They read only weights, so they can go first.
    """

    first: int
    end: int = 0
    copies: list[KernelLaunch] = field(default_factory=list)
    members: list[KernelLaunch] = field(default_factory=list)
    floors_us: list[float] = field(default_factory=list)  # of each member's step
    owners: Counter[str] = field(default_factory=Counter)  # how often the members name each

    def take(self, number: int, step: Step, memory: Memory) -> bool:
        """Adds the step, unless the kernel has no room for it, or one of its copies could not go first."""
        copies, members = [], []
        for launch in step.launches:
            assert isinstance(launch, KernelLaunch)
            if not memory.may_be_skipped(launch):
                members.append(launch)
            elif memory.conflict(launch, [*self.members, *members]):
                return False
            else:
                copies.append(launch)
        owners = self.owners + Counter(memory.owner(name) for launch in members for name in launch.tensors)
        parameters = sum(not _is_private(owner, count, memory) for owner, count in owners.items())
        launches = len(self.members) + len(members)
        if parameters > _MOST_PARAMETERS or owners.total() > _MOST_ARGUMENTS or launches > _MOST_LAUNCHES:
            return False
        self.copies += copies
        self.members += members
        self.floors_us += [step.floor_us] * len(members)
        self.owners, self.end = owners, number + 1
        return True

    def private_buffers(self, memory: Memory) -> Mapping[str, int]:
        """The bytes of those that nothing but the members uses."""
        return {name: memory.buffers[name] for name, count in self.owners.items() if _is_private(name, count, memory)}

    def phases(self, memory: Memory) -> list[list[KernelLaunch]]:
        """The members in order, in groups that can run at the same time."""
        phases: list[list[KernelLaunch]] = []
        for launch in self.members:
            if not phases or memory.conflict(launch, phases[-1]):
                phases.append([])
            phases[-1].append(launch)
        return phases


def _is_private(owner: str, uses: int, memory: Memory) -> bool:
    return owner in memory.buffers and uses == memory.uses[owner]


def can_be_in_a_run(step: Step, shape: BlockShape, device: Device) -> bool:
    """The step must still have its source."""
    return all(can_be_member(launch, shape, device) for launch in step.launches)


def spans(schedule: Schedule, memory: Memory, shape: BlockShape, device: Device) -> Iterator[Span]:
    """Each is as long as it can be."""
    span: Span | None = None
    for number, step in enumerate(schedule.steps):
        if step.once:
            continue
        is_able = can_be_in_a_run(step, shape, device)
        if span and is_able and span.take(number, step, memory):
            continue
        if span:
            yield span
        span = Span(number)
        if not (is_able and span.take(number, step, memory)):
            span = None
    if span:
        yield span
