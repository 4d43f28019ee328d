"""Where a plan's time goes: by kind of step, by block and by step. A *loss* is a time less its floor."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from cudnn_compile import spec
from cudnn_compile.cli import folding
from cudnn_compile.cli.attribution import Attributed, Scope, attribute
from cudnn_compile.cli.reports import plural
from cudnn_compile.plan.plan_file import PlanFile

Item = TypeVar("Item")

_LEAST_SHARE = 0.02  # of the time, for a block to be shown as text
_SHOWN_STEPS = 12


@dataclass(frozen=True)
class Total:
    """Some steps, and for a block, the blocks inside it."""

    name: str
    members: Sequence[Attributed]
    parts: Sequence["Total"] = ()

    @property
    def time_us(self) -> float:
        return sum(each.step.time_us or 0.0 for each in self.members)

    @property
    def floor_us(self) -> float:
        return sum(each.step.floor_us for each in self.members)

    @property
    def loss_us(self) -> float:
        return self.time_us - self.floor_us

    def without(self, others: Iterable["Total"], name: str) -> "Total":
        taken = {each.number for other in others for each in other.members}
        return Total(name, [each for each in self.members if each.number not in taken])

    def to_json(self) -> dict[str, Any]:
        figures = {key: getattr(self, key) for key in ("name", "time_us", "floor_us", "loss_us")}
        parts = {"blocks": [part.to_json() for part in self.parts]} if self.parts else {}
        return {**figures, "steps": [each.number for each in self.members], **parts}


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _largest_loss_first(totals: Iterable[Total]) -> list[Total]:
    return sorted(totals, key=lambda total: -total.loss_us)


def _dotted(scope: Scope) -> str:
    """Folding takes a number for an index only between dots."""
    return ".".join(["", *scope, ""])


def _joined(scopes: Iterable[Scope]) -> str:
    return folding.joined(list(map(_dotted, scopes)))[1:-1]


def _blocks(members: Sequence[Attributed], depth: int = 0) -> list[Total]:
    """The blocks at that depth. Copies are one block if they do the same matrix work, whatever is fused around it."""

    def likeness(copy: list[Attributed]) -> Hashable:
        matrix_work = frozenset((each.kind, each.dim) for each in copy if each.kind.is_matrix_work)
        return folding.without_indices(_dotted(copy[0].scope[depth : depth + 1])), matrix_work

    blocks = []
    copies = _grouped((each for each in members if len(each.scope) > depth), lambda each: each.scope[depth])
    for alike in _grouped(copies, likeness):
        inside = sorted((each for copy in alike for each in copy), key=lambda each: each.number)
        parts = _blocks(inside, depth + 1)
        is_only_a_prefix = len(parts) == 1 and len(parts[0].members) == len(inside)
        name = _joined(each.scope[: depth + 1] for each in inside)
        blocks.append(parts[0] if is_only_a_prefix else Total(name, inside, parts))
    return _largest_loss_first(blocks)


def _alike_steps(members: Sequence[Attributed]) -> list[Total]:
    def likeness(each: Attributed) -> Hashable:
        return folding.without_indices(_dotted(each.scope)), each.work, each.dim, each.step.engine, each.step.floor_us

    def total(alike: list[Attributed]) -> Total:
        first, block = alike[0], _joined(each.scope for each in alike)
        return Total(f"{block}{': ' * bool(block)}{first.work} {list(first.dim)} on {first.step.engine}", alike)

    return _largest_loss_first(map(total, _grouped(members, likeness)))


class Profile:
    """Of a plan with fixed sizes, whose steps have times."""

    def __init__(self, plan: PlanFile) -> None:
        members = attribute(spec.load(plan.graph).at(plan.params), plan.steps)
        self.whole = Total("all steps, each timed alone", members, _blocks(members))
        kinds = _grouped(members, lambda each: each.kind)
        self.kinds = _largest_loss_first(Total(str(alike[0].kind), alike) for alike in kinds)
        self.steps = _alike_steps(members)

    def to_json(self) -> dict[str, Any]:
        tables = {"by_kind": self.kinds, "by_block": self.whole.parts, "by_step": self.steps}
        return {key: [total.to_json() for total in totals] for key, totals in tables.items()}

    def lines(self) -> Iterator[str]:
        yield from self._heading("kind")
        yield from (self._row(total, total.name) for total in (*self.kinds, self.whole))
        if rows := list(self._rows_inside(self.whole, 0)):
            yield from (*self._heading("block"), *rows)
        yield from self._heading("step")
        yield from (self._row(total, total.name) for total in self.steps[:_SHOWN_STEPS])
        if others := self.steps[_SHOWN_STEPS:]:
            yield self._row(self.whole.without(self.steps[:_SHOWN_STEPS], ""), plural(len(others), "other"))

    def _heading(self, title: str) -> list[str]:
        return ["", f"  {'loss us':>9} {'time us':>9} {'floor us':>9} {'time':>5} {'steps':>6}  by {title}"]

    def _share(self, total: Total) -> float:
        return total.time_us / (self.whole.time_us or 1)

    def _row(self, total: Total, label: str) -> str:
        figures = f"{total.loss_us:9.1f} {total.time_us:9.1f} {total.floor_us:9.1f} {self._share(total):5.0%}"
        return f"  {figures} {len(total.members):6}  {label}"

    def _rows_inside(self, block: Total, depth: int) -> Iterator[str]:
        shown = [part for part in block.parts if self._share(part) >= _LEAST_SHARE]
        if shown and (rest := block.without(shown, "(the rest)")).members:
            shown.append(rest)
        for part in _largest_loss_first(shown):
            own_name = part.name.split(".", block.name.count(".") + 1)[-1] if depth else part.name
            yield self._row(part, "  " * depth + own_name)
            yield from self._rows_inside(part, depth + 1)
