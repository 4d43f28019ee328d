"""Integer polynomials over named dimensions, and over quotients of such polynomials."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, order=True)
class Factor:
    """A named dimension, or a quotient that is rounded down."""

    text: str
    least: float = field(default=1, compare=False)
    quotient: "tuple[Polynomial, Polynomial] | None" = field(default=None, compare=False)


Monomial = tuple[Factor, ...]


@dataclass(frozen=True)
class Polynomial:
    """Equal polynomials have equal `terms`: each monomial and its coefficient, the highest degree first."""

    terms: tuple[tuple[Monomial, int], ...]

    @classmethod
    def of(cls, terms: Iterable[tuple[Monomial, int]]) -> "Polynomial":
        summed: Counter[Monomial] = Counter()
        for monomial, coefficient in terms:
            summed[tuple(sorted(monomial))] += coefficient
        return cls(tuple(sorted((term for term in summed.items() if term[1]), key=lambda term: (-len(term[0]), term))))

    @classmethod
    def number(cls, number: int) -> "Polynomial":
        return cls((((), number),) if number else ())

    @classmethod
    def factor(cls, factor: Factor) -> "Polynomial":
        return cls.of([((factor,), 1)])

    @property
    def offset(self) -> int:
        return dict(self.terms).get((), 0)

    @property
    def is_number(self) -> bool:
        return not any(monomial for monomial, _ in self.terms)

    @property
    def names(self) -> set[str]:
        """The dimensions that it depends on."""
        factors = {factor for monomial, _ in self.terms for factor in monomial}
        inner = (side.names for factor in factors for side in factor.quotient or ())
        return {factor.text for factor in factors if factor.quotient is None}.union(*inner)

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.of([*self.terms, *other.terms])

    def __neg__(self) -> "Polynomial":
        return self * Polynomial.number(-1)

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + -other

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        if other.terms and other.is_number:  # most products are such, and leave the terms in order
            return Polynomial(
                tuple((monomial, coefficient * other.terms[0][1]) for monomial, coefficient in self.terms)
            )
        return Polynomial.of((left + right, a * b) for left, a in self.terms for right, b in other.terms)

    def __floordiv__(self, divisor: "Polynomial") -> "Polynomial":
        if not divisor.is_number:
            return self._exact_quotient(divisor) or _quotient(self, divisor)
        if (count := divisor.offset) < 0:
            return -self // -divisor
        whole = Polynomial.of((monomial, coefficient // count) for monomial, coefficient in self.terms)
        rest = self - whole * divisor
        if rest.is_number:
            return whole
        common = math.gcd(count, *(coefficient for monomial, coefficient in rest.terms if monomial))
        rest, count = Polynomial.of((monomial, each // common) for monomial, each in rest.terms), count // common
        (monomial, coefficient), *others = (term for term in rest.terms if term[0])
        if not others and coefficient == len(monomial) == 1 and monomial[0].quotient:
            numerator, inner = monomial[0].quotient
            if inner.is_number:  # (a // b + c) // d is (a + b * c) // (b * d)
                return whole + (numerator + inner * Polynomial.number(rest.offset)) // (
                    inner * Polynomial.number(count)
                )
        return whole + _quotient(rest, Polynomial.number(count))

    def _exact_quotient(self, divisor: "Polynomial") -> "Polynomial | None":
        """Long division. None if it leaves a remainder."""
        quotient, rest = Polynomial(()), self
        leading, scale = divisor.terms[0]
        while rest.terms:
            monomial, coefficient = rest.terms[0]
            if coefficient % scale or Counter(leading) - Counter(monomial):
                return None
            step = Polynomial.of([(tuple((Counter(monomial) - Counter(leading)).elements()), coefficient // scale)])
            quotient, rest = quotient + step, rest - step * divisor
        return quotient

    def without_positive_factors(self) -> "Polynomial":
        """A polynomial that has the same sign everywhere."""
        if not self.terms:
            return self
        common = functools.reduce(operator.and_, (Counter(monomial) for monomial, _ in self.terms))
        positive = tuple(factor for factor in common.elements() if factor.least >= 1)
        return self // Polynomial.of([(positive, math.gcd(*(coefficient for _, coefficient in self.terms)))])

    def least(self) -> float:
        """A lower bound on its value, wherever each named dimension is 1 or more."""
        excess = Polynomial(())  # the same polynomial, over each factor's distance from its own bound
        for monomial, coefficient in self.terms:
            term = Polynomial.number(coefficient)
            for factor in monomial:
                if math.isinf(factor.least):
                    return -math.inf
                term *= Polynomial.factor(factor) + Polynomial.number(int(factor.least))
            excess += term
        return excess.offset if all(each > 0 for monomial, each in excess.terms if monomial) else -math.inf

    def evaluate(self, values: Mapping[str, int]) -> int:
        def value_of(factor: Factor) -> int:
            if factor.quotient is None:
                return values[factor.text]
            return factor.quotient[0].evaluate(values) // factor.quotient[1].evaluate(values)

        return sum(coefficient * math.prod(map(value_of, monomial)) for monomial, coefficient in self.terms)

    def with_number(self, factor: Factor, number: int) -> "Polynomial":
        """With a number in place of a factor, outside quotients."""
        return Polynomial.of(
            (tuple(each for each in monomial if each != factor), coefficient * number ** monomial.count(factor))
            for monomial, coefficient in self.terms
        )

    def sides(self) -> tuple["Polynomial", "Polynomial"]:
        """Two polynomials without negative terms, of which it is the difference."""
        positive = Polynomial.of(term for term in self.terms if term[1] > 0)
        return positive, positive - self

    def __str__(self) -> str:
        """As a graph file's expression."""
        positive, negative = ([_term_text(*term) for term in side.terms] for side in self.sides())
        return " - ".join([" + ".join(positive) or "0", *negative])


def _quotient(numerator: Polynomial, divisor: Polynomial) -> Polynomial:
    lowest = numerator.least()
    least = -math.inf
    if lowest >= 0 and divisor.least() >= 0:
        least = lowest // divisor.offset if divisor.is_number else 0
    text = " // ".join(f"({side})" if " " in str(side) else str(side) for side in (numerator, divisor))
    return Polynomial.factor(Factor(text, least, (numerator, divisor)))


def _term_text(monomial: Monomial, coefficient: int) -> str:
    is_alone = coefficient == len(monomial) == 1
    factors = [f"({factor.text})" if factor.quotient and not is_alone else factor.text for factor in monomial]
    return " * ".join(factors if factors and coefficient == 1 else [str(coefficient), *factors])
