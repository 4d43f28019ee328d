"""Turns attention's mask into SDPA's bounds, and the smallest Bias that says the rest."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import views
from cudnn_compile.importing.lines import Line
from cudnn_compile.importing.recognizing.choices import Choices, Condition, as_tensor
from cudnn_compile.importing.sizes import surely_at_least
from cudnn_compile.importing.values import Value
from cudnn_compile.importing.views import number

# Adding this hides a key as -inf does, while another is seen. It is what BERT adds, in BFLOAT16.
HIDING = -9984.0

_SIDES = {"right": {-2: 1, -1: -1}, "left": {-2: -1, -1: 1}}  # the slopes of each bound of a band


@dataclass(frozen=True)
class Band:
    """Query `i` sees key `j` if `i - left <= j <= i + right`. None is no bound."""

    left: int | None = None
    right: int | None = None

    def leaves_no_row_empty(self, queries: int, keys: int) -> bool:
        return self.left is None or surely_at_least(keys + self.left, queries)

    def attributes(self, queries: int, keys: int) -> dict[str, Any]:
        shift = keys - queries if self.right == keys - queries else 0
        right = None if self.right is None else self.right - shift
        found: dict[str, Any] = {
            **({"causal_mask": True} if right == 0 else {"right_bound": right}),
            "left_bound": None if self.left is None else self.left + shift + 1,
        }
        found = {key: each for key, each in found.items() if each is not None}
        if found and queries != keys:
            found["diagonal_alignment"] = "TOP_LEFT" if shift == 0 else "BOTTOM_RIGHT"
        return found


class Masks:
    def __init__(self) -> None:
        self._choices = Choices()

    def split(self, bias: Value, queries: int, keys: int, finds_band: bool = True) -> tuple[Band, Value | None]:
        """A band and a bias which together give each key the weight that `bias` gives it."""
        terms = bias.operands if bias.kind == "ADD" and not self._choices.of(bias) else [bias]
        for position, term in enumerate(terms):
            others = terms[:position] + terms[position + 1 :]
            if found := self._split_term(term, queries, keys, finds_band, is_alone=not others):
                rest = [each for each in (found[1], *others) if each is not None]
                return found[0], functools.reduce(ew.add, rest) if rest else None
        return Band(), bias

    def _split_term(
        self, term: Value, queries: int, keys: int, finds_band: bool, is_alone: bool
    ) -> tuple[Band, Value | None] | None:
        choice = self._choices.of(term)
        if choice and number(choice.inside) != 0:
            choice = choice.flipped()
        if choice is None or number(choice.inside) != 0:
            return None
        band, rest = _band(choice.conditions) if finds_band else (Band(), list(choice.conditions))
        outside = number(choice.outside) or 0
        # Where a finite number hides all of a row's keys, the row has weights for them all, even beyond the band.
        sees_a_key = is_alone and not rest and band.leaves_no_row_empty(queries, keys)
        if band != Band() and not (outside == -math.inf or (outside <= HIDING and sees_a_key)):
            return None
        if not rest:
            return band, None
        seen = functools.reduce(ew.logical_and, (as_tensor(each, term.dim) for each in rest))
        smaller = views.unexpanded(ew.where(seen, choice.inside, choice.outside))
        return (band, smaller) if band != Band() or smaller.size != term.size else None


def _band(conditions: tuple[Condition, ...]) -> tuple[Band, list[Condition]]:
    """A band that holds the diagonal, and the conditions that it does not stand for."""
    bounds: dict[str, int] = {}
    rest = []
    for condition in conditions:
        if isinstance(condition, Line) and condition.slopes in _SIDES.values() and surely_at_least(condition.offset, 0):
            side = "right" if condition.slopes == _SIDES["right"] else "left"
            if bounds.setdefault(side, condition.offset) == condition.offset:
                continue
        rest.append(condition)
    return Band(**bounds), rest
