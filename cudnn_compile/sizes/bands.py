"""The settings of a graph's varying parameters: all of them, or the band that one set of kernels serves."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from cudnn_compile.sizes.polynomials import Polynomial

Setting = Mapping[str, int]  # a value for each varying parameter

RELATIONS: Mapping[str, Callable[[int, int], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}


class Range(NamedTuple):
    """Both bounds are included. Kernels are timed at `typical`."""

    name: str
    low: int
    high: int
    typical: int


class Requirement(NamedTuple):
    """A comparison under `requires`, with numbers in place of the parameters that do not vary."""

    left: Polynomial
    relation: str
    right: Polynomial

    def holds(self, setting: Setting) -> bool:
        return RELATIONS[self.relation](self.left.evaluate(setting), self.right.evaluate(setting))

    @property
    def slacks(self) -> list[Polynomial]:
        """Polynomials that are 0 or more wherever it holds."""
        excess, one = self.left - self.right, Polynomial.number(1)
        forms = {">=": [excess], "<=": [-excess], "==": [excess, -excess], ">": [excess - one], "<": [-excess - one]}
        return forms.get(self.relation, [])

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


@dataclass(frozen=True)
class Band:
    """The settings within `ranges` that meet `requires`, and at which the product of `measure` is within its bounds."""

    ranges: tuple[Range, ...]
    requires: tuple[Requirement, ...] = ()
    measure: tuple[str, ...] = ()  # such as the batch and the length, whose product counts the tokens
    least_measure: int = 1
    most_measure: int = 1

    @property
    def typical(self) -> dict[str, int]:
        return {each.name: each.typical for each in self.ranges}

    def measure_at(self, setting: Setting) -> int:
        return prod(setting[name] for name in self.measure)

    def why_outside(self, setting: Setting) -> str | None:
        """What keeps a setting out of the band. None if it is inside."""
        for name, low, high, _ in self.ranges:
            if not low <= setting[name] <= high:
                return f"{name} is {setting[name]}, but its range is {low} to {high}"
        for requirement in self.requires:
            if not requirement.holds(setting):
                return f"the graph requires {requirement}, but has {show_setting(setting)}"
        if not self.least_measure <= (measure := self.measure_at(setting)) <= self.most_measure:
            return f"{' * '.join(self.measure)} is {measure}, not {self.least_measure} to {self.most_measure}"
        return None

    def __contains__(self, setting: Setting) -> bool:
        return self.why_outside(setting) is None

    def __str__(self) -> str:
        bounds = [(name, low, high) for name, low, high, _ in self.ranges]
        if len(self.measure) > 1:
            others = (each for each in bounds if each[0] not in self.measure)
            bounds = [(" * ".join(self.measure), self.least_measure, self.most_measure), *others]
        return ", ".join(f"{name} = {low}" + (f" to {high}" if high > low else "") for name, low, high in bounds)


def show_setting(setting: Setting) -> str:
    return ", ".join(f"{name}={value}" for name, value in setting.items())
