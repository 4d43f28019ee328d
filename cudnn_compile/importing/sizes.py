"""Sizes that depend on a model's named dimensions, so that one translation gives a graph for all their values.

A Size is an int that remembers its expression, and translators compute with it as with any other.

- `==` asks whether two sizes are *always* equal. Code that tests for a special case, such as an axis of size 1, thus
  takes its general path, which must be right in the special case too. Where it is not, use `happen_equal`.
- `<` and its kin compare the present values, and record the answer as a condition of the graph, as PyTorch's guards do.
- `int`, `float` and `/` record that the size must keep its value.

C code, such as `range`, reads the value unseen. `parameters.py` finds that out by translating again at other sizes.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from cudnn_compile.sizes.polynomials import Factor, Polynomial

Relation = Literal[">=", "==", "!="]
_RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}


@dataclass
class Dimensions:
    """The values of the named dimensions in one translation, and what that translation assumed of them."""

    values: Mapping[str, int]
    conditions: set[tuple[Polynomial, Relation]] = field(default_factory=set)  # each compares a polynomial with 0
    compares_values: bool = False

    def sizes(self) -> dict[str, int]:
        return {name: self.size(Polynomial.factor(Factor(name))) for name in self.values}

    def size(self, expression: Polynomial) -> int:
        if expression.is_number:
            return expression.offset
        size = Size(expression.evaluate(self.values))
        size.expression, size.dimensions = expression, self
        return size

    def assume(self, expression: Polynomial, relation: Relation) -> None:
        one = Polynomial.number(1)
        if relation == ">=":  # rounding down loses no integer solution, and `x - 1 >= 0` says that x is positive
            steps = math.gcd(*(coefficient for monomial, coefficient in expression.terms if monomial))
            expression //= Polynomial.number(steps or 1)
            expression = (expression + one).without_positive_factors() - one if expression.offset == -1 else expression
        expression = expression.without_positive_factors()
        is_certain = expression.least() >= 0 if relation == ">=" else expression.is_number
        if not is_certain and not (relation == "!=" and max(expression.least(), (-expression).least()) > 0):
            self.conditions.add((expression, relation))

    def allow(self, values: Mapping[str, int]) -> bool:
        return all(_RELATIONS[relation](expression.evaluate(values), 0) for expression, relation in self.conditions)

    def narrowed(self, name: str, least: int, most: int) -> tuple[int, int]:
        """The part of that range which the linear bounds on this dimension alone leave."""
        for expression, relation in self.conditions:
            slope = dict(expression.terms).get((Factor(name),), 0)
            if relation == ">=" and slope and len(expression.terms) == 1 + bool(expression.offset):
                if slope > 0:
                    least = max(least, -(expression.offset // slope))
                else:
                    most = min(most, expression.offset // -slope)
        return least, most

    def requirements(self) -> list[str]:
        """The conditions as a graph file's `requires`, less those that follow from another."""
        bounds = [expression for expression, relation in self.conditions if relation == ">="]
        texts = set()
        for expression, relation in self.conditions:
            if relation == ">=" and any(bound != expression and (expression - bound).least() >= 0 for bound in bounds):
                continue
            if relation == "!=" and any(
                (side - bound).least() > 0 for bound in bounds for side in (expression, -expression)
            ):
                continue
            left, right = expression.sides()
            swapped = "<=" if relation == ">=" else relation
            texts.add(f"{right} {swapped} {left}" if left.is_number else f"{left} {relation} {right}")
        return sorted(texts)


def _expression(number: Any) -> Polynomial:
    return number.expression if isinstance(number, Size) else Polynomial.number(operator.index(number))


def _arithmetic(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """The method, and its reflection."""

    def compute(size: "Size", left: Any, right: Any) -> Any:
        if isinstance(left, int | np.integer) and isinstance(right, int | np.integer):
            operation(present(left), present(right))  # raises on a division by 0
            return size.dimensions.size(operation(_expression(left), _expression(right)))
        return operation(fixed(left), fixed(right))

    return (lambda size, other: compute(size, size, other)), (lambda size, other: compute(size, other, size))


def _comparison(compare: Callable[[Any, Any], bool], sign: int, margin: int) -> Any:
    """The method that is true where `sign * (size - other) >= margin`."""

    def method(size: "Size", other: Any) -> bool:
        if not isinstance(other, int | np.integer):
            return compare(fixed(size), other)
        slack = (size.expression - _expression(other)) * Polynomial.number(sign) - Polynomial.number(margin)
        holds = bool(compare(present(size), present(other)))
        size.dimensions.assume(slack if holds else Polynomial.number(-1) - slack, ">=")
        return holds

    return method


class Size(int):
    expression: Polynomial
    dimensions: Dimensions

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - a // b * b)
    __ge__, __gt__ = _comparison(operator.ge, 1, 0), _comparison(operator.gt, 1, 1)
    __le__, __lt__ = _comparison(operator.le, -1, 0), _comparison(operator.lt, -1, 1)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | np.integer):
            return isinstance(other, float) and fixed(self) == other
        if self.dimensions.compares_values or present(self) == present(other) == 0:  # nothing is general about 0
            return happen_equal(self, other)
        return self.expression == _expression(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.expression)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> int:
        return self.dimensions.size(-self.expression)

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __int__(self) -> int:
        return int(fixed(self))

    def __float__(self) -> float:
        return float(fixed(self))

    def __truediv__(self, other: Any) -> Any:
        return fixed(self) / fixed(other)

    def __rtruediv__(self, other: Any) -> Any:
        return other / fixed(self)


def whole(number: Any) -> int:
    """`int`, but a Size stays one."""
    return number if isinstance(number, Size) else int(number)


def _each(function: Callable[[Size], Any], item: Any) -> Any:
    if isinstance(item, Size):
        return function(item)
    if isinstance(item, list | tuple):
        return type(item)(_each(function, each) for each in item)
    return {key: _each(function, each) for key, each in item.items()} if isinstance(item, dict) else item


def present(item: Any) -> Any:
    """The item with plain ints for its Sizes, in lists, tuples and dicts too. Nothing is recorded."""
    return _each(int.__int__, item)


def fixed(item: Any) -> Any:
    """The same, on the condition that each keeps its value."""

    def fix(size: Size) -> Any:
        happen_equal(size, present(size))
        return present(size)

    return _each(fix, item)


def evaluated(item: Any, values: Mapping[str, int]) -> Any:
    """The same, at other values of the named dimensions."""
    return _each(lambda size: size.expression.evaluate(values), item)


def written(item: Any) -> Any:
    """The item as a graph file has it: with an expression for each Size."""
    return _each(lambda size: str(size.expression), item)


def varies(item: Any) -> bool:
    if isinstance(item, dict):
        return varies(list(item.values()))
    return any(map(varies, item)) if isinstance(item, list | tuple) else isinstance(item, Size)


def happen_equal(a: Any, b: Any) -> bool:
    """Whether two sizes are equal at present. The answer becomes a condition."""
    is_equal = bool(present(a) == present(b))
    if sizes := [each for each in (a, b) if isinstance(each, Size)]:
        sizes[0].dimensions.assume(_expression(a) - _expression(b), "==" if is_equal else "!=")
    return is_equal


def assume_at_least(a: int, b: int) -> None:
    if isinstance(difference := a - b, Size):
        difference.dimensions.assume(difference.expression, ">=")


def smallest(*sizes: int) -> int:
    """`min`, on a condition that also admits a tie."""
    least = sizes[0]
    for size in sizes[1:]:
        if surely_at_least(least, size) or (not surely_at_least(size, least) and present(size) < present(least)):
            least, size = size, least
        assume_at_least(size, least)
    return least


def largest(*sizes: int) -> int:
    return -smallest(*(-size for size in sizes))


def surely_at_least(a: int, b: int) -> bool:
    """Whether `a >= b` at all values of the named dimensions."""
    return (_expression(a) - _expression(b)).least() >= 0


@contextmanager
def comparing_values(*items: Any) -> Iterator[None]:
    """Makes `==` mean `happen_equal` in the items' translation, as a model's own tests of its sizes need."""
    found: list[Size] = []
    _each(found.append, items)
    dimensions = found[0].dimensions if found else Dimensions({})
    dimensions.compares_values = True
    try:
        yield
    finally:
        dimensions.compares_values = False
