"""Reads a mask as a choice between two numbers. It goes by the nodes where it can, so the answer holds at any size."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import views
from cudnn_compile.importing.lines import VIEWS, Line, line_of
from cudnn_compile.importing.values import Value, constant, known
from cudnn_compile.importing.views import number
from cudnn_compile.ir import Shape

Condition = Line | Value  # the first holds where it is not negative, and the second, a BOOLEAN, where it is true

_DEPTH = 32  # how many nodes back to look
_ELEMENTS = 2**26  # the most that are looked at one by one
_ONE = Line({}, 1)
# The sign of the first operand less the second, and by how much.
_ORDERINGS: dict[str | None, tuple[int, int]] = {
    "CMP_GE": (1, 0),
    "CMP_GT": (1, 1),
    "CMP_LE": (-1, 0),
    "CMP_LT": (-1, 1),
}


@dataclass(frozen=True)
class Choice:
    """`inside` where all the conditions hold, and else `outside`. Both are constants of rank 0."""

    conditions: tuple[Condition, ...]
    inside: Value
    outside: Value

    def is_truth(self, wanted: bool) -> bool:
        """Whether it is as wanted just where the conditions hold."""
        inside, outside = (bool(number(side)) for side in (self.inside, self.outside))
        return inside == wanted and (outside != wanted or not self.conditions)

    def within(self, dim: Shape) -> "Choice":
        """Without the conditions that hold everywhere in a tensor of these dims."""
        kept = (each for each in self.conditions if isinstance(each, Value) or not each.is_never_negative(dim))
        return replace(self, conditions=tuple(kept))

    def flipped(self) -> "Choice | None":
        """The same choice, by the opposite condition."""
        if len(self.conditions) != 1:
            return None
        (condition,) = self.conditions
        opposite = condition * -1 - _ONE if isinstance(condition, Line) else _negation(condition)
        return Choice((opposite,), self.outside, self.inside)


def as_tensor(condition: Condition, dim: Shape) -> Value:
    """The condition as a BOOLEAN that broadcasts to `dim`."""
    if isinstance(condition, Value):
        return condition
    terms = [ew.mul(views.iota(dim, axis), slope) for axis, slope in condition.slopes.items()]
    return views.unexpanded(ew.ge(functools.reduce(ew.add, terms, constant(condition.offset)), 0))


def _negation(flags: Value) -> Value:
    is_negated = flags.kind == "LOGICAL_NOT" and flags.operands[0].dtype is DType.BOOLEAN
    return flags.operands[0] if is_negated else ew.logical_not(flags)


def _truth(*conditions: Condition) -> Choice:
    return Choice(conditions, constant(True), constant(False))


class Choices:
    """It remembers its answers, since a model's layers share their mask."""

    def __init__(self) -> None:
        self._found: dict[Value, Choice | None] = {}

    def of(self, value: Value, depth: int = _DEPTH) -> Choice | None:
        if value not in self._found:
            found = self._by_nodes(value, depth - 1) if depth else None
            if found is None or any(isinstance(each, Value) for each in found.conditions):
                found = _by_elements(value) or found
            if found is None and value.dtype is DType.BOOLEAN:
                found = _truth(value)
            self._found[value] = found and found.within(value.dim)
        return self._found[value]

    def _by_nodes(self, value: Value, depth: int) -> Choice | None:
        if number(value) is not None:
            scalar = views.reshape(views.unexpanded(value), ())
            return Choice((), scalar, scalar)
        if value.unexpanded:
            return self.of(value.unexpanded, depth)
        if value.kind in VIEWS:
            return _viewed(self.of(value.operands[0], depth), value)
        if value.source is None or value.source.tag != "POINTWISE" or value.kind == "GEN_INDEX":
            return None
        if value.kind in _ORDERINGS and (a := line_of(value.operands[0])) and (b := line_of(value.operands[1])):
            sign, margin = _ORDERINGS[value.kind]
            return _truth((a - b) * sign - _ONE * margin)
        if value.kind in ("LOGICAL_AND", "LOGICAL_OR"):
            is_and = value.kind == "LOGICAL_AND"
            conditions = [each for operand in value.operands for each in self._when(operand, is_and, depth)]
            return Choice(tuple(conditions), constant(is_and), constant(not is_and))
        return self._of_one_condition(value, depth) or self._refilled(value, depth)

    def _when(self, flags: Value, wanted: bool, depth: int) -> tuple[Condition, ...]:
        """The conditions that all hold just where the flags are as wanted."""
        found = self.of(flags, depth)
        for choice in (found, found and found.flipped()):
            if choice and choice.is_truth(wanted):
                return choice.conditions
        flags = ew.cast(flags, DType.BOOLEAN)
        return (flags if wanted else _negation(flags),)

    def _of_one_condition(self, value: Value, depth: int) -> Choice | None:
        """A pointwise node, if its operands are constants or choose alike."""
        choices: list[Choice] = []
        conditions: tuple[Condition, ...] = ()
        for operand in value.operands:
            choice = self.of(operand, depth)
            if choice and choice.conditions:
                conditions = conditions or choice.conditions
                choice = choice if choice.conditions == conditions else choice.flipped()
            if choice is None or choice.conditions not in ((), conditions):
                return None
            choices.append(choice if choice.conditions else replace(choice, outside=choice.inside))
        attributes = {key: each for key, each in value.attributes.items() if key != "mode"}
        sides = ([choice.inside for choice in choices], [choice.outside for choice in choices])
        return Choice(conditions, *(ew.apply(str(value.kind), side, value.dtype, **attributes) for side in sides))

    def _refilled(self, value: Value, depth: int) -> Choice | None:
        """A mask in which more places are filled with what it has outside."""
        if value.kind != "BINARY_SELECT":
            return None
        if_true, if_false, flags = value.operands
        for kept, fill, wanted in ((if_true, if_false, True), (if_false, if_true, False)):
            found = self.of(kept, depth) if number(fill) is not None else None
            for choice in (found, found and found.flipped()):
                if choice and number(choice.outside) == number(fill):
                    return replace(choice, conditions=(*choice.conditions, *self._when(flags, wanted, depth)))
        return None


def _viewed(choice: Choice | None, view: Value) -> Choice | None:
    if choice is None:
        return None
    conditions: list[Condition] = []
    for condition in choice.conditions:
        if isinstance(condition, Line):
            if (line := condition.through(view)) is None:
                return None
            conditions.append(line)
        else:
            conditions.append(views.unexpanded(views.alike(view, views.expand(condition, view.operands[0].dim))))
    return replace(choice, conditions=tuple(conditions))


def _by_elements(value: Value) -> Choice | None:
    """A constant that is the same everywhere, or a constant or a weight that is a band along the diagonal."""
    is_weight = value.depends_on == "weights" and value.source is None
    if value.varies or value.size > _ELEMENTS or not (is_weight or value.depends_on == "constants"):
        return None
    elements = known(value)
    first = elements.flat[0]
    is_inside = elements == first
    if is_inside.all():  # another checkpoint's weight need not be so
        return None if is_weight else Choice((), constant(first, value.dtype), constant(first, value.dtype))
    outside = elements.flat[np.argmin(is_inside)]
    if value.rank < 2 or 1 in value.dim[-2:] or not (is_inside | (elements == outside)).all():
        return None
    matrix = is_inside.reshape(-1, *value.dim[-2:])[0]
    right, left = int(matrix[0].sum()) - 1, int(matrix[:, 0].sum()) - 1
    if not (is_inside == np.triu(np.tril(np.ones_like(matrix), right), -left)).all():
        return None
    band = (Line({-2: 1, -1: -1}, right), Line({-2: -1, -1: 1}, left))
    return Choice(band, constant(first, value.dtype), constant(outside, value.dtype))
