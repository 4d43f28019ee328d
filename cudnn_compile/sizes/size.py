"""An integer that is known only at run time.

A `Size` stands wherever a dim, a stride or a count does, so that one body of code compiles fixed and varying shapes.
What that code asks of it is answered in the way that is safe most often:

| Question | Answer |
|---|---|
| `a == b`, `a % 8 == 0`, `not a` | True only if it is so at every setting |
| `a < 64`, `min(a, b)`, `sorted` | As at the largest sizes, so a limit that holds there holds everywhere |
| `range(a)`, `a / b`, `float(a)`, `math.gcd` | A TypeError: no number would be right |

Code that is right only from some size up must ask `least` or `is_always_less`. An estimate asks `typical`.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from cudnn_compile.sizes.bands import Band
from cudnn_compile.sizes.bounds import bounds_of, lower_bound
from cudnn_compile.sizes.polynomials import Factor, Polynomial

# To the type checker it is an int. If it were one, `range` and `math` would take some value of it without a word.
if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object

MOST_TERMS = 2048  # of a product of two sizes

_Operator = Callable[[Polynomial, Polynomial, Band], Polynomial]
Relation = Callable[[Any, Any], bool]


class TooManyTermsError(Exception):
    """A product of sizes would take too long to multiply out."""


def _product(left: Polynomial, right: Polynomial, band: Band) -> Polynomial:
    if len(left.terms) * len(right.terms) > MOST_TERMS:
        raise TooManyTermsError
    return left * right


def _quotient(dividend: Polynomial, divisor: Polynomial, band: Band) -> Polynomial:
    if divisor.is_number:  # a size that is known to fit a tile takes one tile
        low, high = (bound // divisor.offset for bound in bounds_of(dividend, band))
        return Polynomial.number(low) if low == high else dividend // divisor
    is_smaller = min(lower_bound(divisor - dividend, band) - 1, lower_bound(dividend, band)) >= 0
    return Polynomial(()) if is_smaller else dividend // divisor


def _remainder(dividend: Polynomial, divisor: Polynomial, band: Band) -> Polynomial:
    return dividend - _quotient(dividend, divisor, band) * divisor


def _arithmetic(combine: _Operator) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The method for an operator, and its reflected twin."""

    def forward(self: "Size", other: object) -> Any:
        return _combined(combine, self, other) if isinstance(other, int | Size) else NotImplemented

    def reflected(self: "Size", other: object) -> Any:
        return _combined(combine, other, self) if isinstance(other, int) else NotImplemented

    return forward, reflected


@lru_cache(1 << 16, typed=True)
def _combined(combine: _Operator, left: int, right: int) -> int:
    size = left if isinstance(left, Size) else right
    assert isinstance(size, Size)
    return size.of(combine(polynomial_of(left), polynomial_of(right), size.band), size.band)


class Comparison(NamedTuple):
    """`holds(difference, 0)` was given this answer, which need not be right at every setting."""

    difference: int
    holds: Relation
    answer: bool


_noted: ContextVar[dict[Comparison, None] | None] = ContextVar("comparisons", default=None)


@contextmanager
def noting_comparisons() -> Iterator[Collection[Comparison]]:
    """Collects the comparisons of sizes that are made inside it, in order, each once."""
    noted: dict[Comparison, None] = {}
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def _comparison(holds: Relation) -> Callable[..., Any]:
    def compare(self: "Size", other: object) -> Any:
        if not isinstance(other, int | float | Size):
            return NotImplemented
        answer = _at_the_largest(holds, self, other)
        if (noted := _noted.get()) is not None and not isinstance(other, float):
            noted[Comparison(self - other, holds, answer)] = None
        return answer

    return compare


def _at_the_largest(holds: Relation, size: "Size", other: float) -> bool:
    if not isinstance(other, Size):
        return holds(size.furthest, other)
    difference = size - other
    if least(difference) >= 0:  # `B * T` is above `T`, though they are equal where B is 1
        return holds(most(difference), 0)
    return holds(least(difference), 0) if most(difference) <= 0 else holds(size.furthest, other.furthest)


class Size(_Integer):
    """A polynomial over the parameters of `band`, which takes more than one value there: from `least` to `most`."""

    def __init__(self, polynomial: Polynomial, band: Band) -> None:
        self.polynomial, self.band = polynomial, band
        self.least, self.most = bounds_of(polynomial, band)
        self.furthest = self.most if self.most > 0 else self.least  # its value at the largest sizes, as `-T` has too
        self._hash = hash((polynomial, band))  # the bands of one graph share the caches here

    @classmethod
    def of(cls, polynomial: Polynomial, band: Band) -> int:
        """An int, if the polynomial has one value in the band."""
        size = _shared(cls, polynomial, band)  # type: ignore[arg-type]
        return size.most if size.least == size.most else size

    __add__, __radd__ = _arithmetic(lambda left, right, _: left + right)
    __sub__, __rsub__ = _arithmetic(lambda left, right, _: left - right)
    __mul__, __rmul__ = _arithmetic(_product)
    __floordiv__, __rfloordiv__ = _arithmetic(_quotient)
    __mod__, __rmod__ = _arithmetic(_remainder)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __divmod__(self, divisor: int) -> tuple[int, int]:
        return self // divisor, self % divisor

    def __rdivmod__(self, dividend: int) -> tuple[int, int]:
        return dividend // self, dividend % self

    def __neg__(self) -> int:
        return self.of(-self.polynomial, self.band)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Size):
            return False
        return self is other or (self.polynomial == other.polynomial and self.band == other.band)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.polynomial, self.band)  # the hash of a name differs between processes

    def __deepcopy__(self, memo: object) -> "Size":
        return self

    def __repr__(self) -> str:
        """As a graph file's expression."""
        return self._text

    @cached_property
    def _text(self) -> str:
        return str(self.polynomial)


@lru_cache(1 << 16)
def _shared(kind: Callable[[Polynomial, Band], Size], polynomial: Polynomial, band: Band) -> Size:
    """Equal sizes are mostly one object, which makes comparing them quick."""
    return kind(polynomial, band)


def polynomial_of(size: int) -> Polynomial:
    return size.polynomial if isinstance(size, Size) else Polynomial.number(int(size))


def parameters_of(band: Band) -> dict[str, int]:
    """Each parameter as a size; or as a number, if the band has one value of it."""
    return {each.name: Size.of(Polynomial.factor(Factor(each.name)), band) for each in band.ranges}


def varies(*sizes: object) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def least(size: int) -> int:
    """A number that it is never below."""
    return size.least if isinstance(size, Size) else size


def most(size: int) -> int:
    """A number that it is never above."""
    return size.most if isinstance(size, Size) else size


def typical(size: int) -> int:
    """Its value where kernels are timed."""
    return size.polynomial.evaluate(size.band.typical) if isinstance(size, Size) else size


def is_always_less(a: int, b: int) -> bool:
    return least(b - a) > 0


def gcd(*sizes: int) -> int:
    """The largest number that is known to divide them all."""
    try:
        return math.gcd(*sizes)
    except TypeError:
        return math.gcd(*(scale for size in sizes for _, scale in polynomial_of(size).terms))
