"""Bounds on a polynomial within a band. They always hold, and are tight for the sums and quotients that shapes have.

No factor is ever negative: parameters are not, and a quotient keeps its negative terms outside.
"""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from math import prod

from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes.bands import Band
from cudnn_compile.sizes.polynomials import Factor, Monomial, Polynomial

Relaxed = tuple[int, Polynomial]  # a scale, and a polynomial that is at most so many times another

_MOST_TIGHT_TERMS = 1024  # that a polynomial may expand to, for its bounds to be worth tightening
_MOST_REQUIREMENTS = 8  # that bounds make use of
_LONGEST_CHAIN = 2  # of requirements, as `T <= PAST` and `PAST <= CACHE` are


def bounds_of(polynomial: Polynomial, band: Band) -> tuple[int, int]:
    """The least and the most, given what the band `requires`.

    They meet only where the ranges alone make them. Otherwise `A + B` could be a number, and `C * (A + B)` not its
    multiple.
    """
    if band.requires:
        low, high = _as_required(polynomial, band, _LONGEST_CHAIN), -_as_required(-polynomial, band, _LONGEST_CHAIN)
        if low < high:
            return low, high
    return lower_bound(polynomial, band), upper_bound(polynomial, band)


@lru_cache(1 << 14)
def _as_required(polynomial: Polynomial, band: Band, chain: int) -> int:
    """A lower bound that also uses so many requirements."""
    bounds = [lower_bound(polynomial, band)]
    if chain and _is_small(polynomial):
        for scale, rest in _without_a_quotient(polynomial):
            bounds.append(ceil_div(_as_required(rest, band, chain), scale))
        for scale, rest in _without_slack(polynomial, band) if len(bounds) == 1 else ():
            bounds.append(ceil_div(_as_required(rest, band, chain - 1), scale))
    return max(bounds)


def _without_slack(polynomial: Polynomial, band: Band) -> Iterator[Relaxed]:
    """Takes away a multiple of what a requirement keeps at 0 or more, in each way that cancels terms."""
    for slack in [slack for each in band.requires[:_MOST_REQUIREMENTS] for slack in each.slacks]:
        for factors, scale in slack.terms:
            times = Polynomial.of(
                (tuple((Counter(monomial) - Counter(factors)).elements()), abs(own))
                for monomial, own in polynomial.terms
                if factors and own * scale > 0 and Counter(factors) <= Counter(monomial)
            )
            if times.terms:
                yield abs(scale), polynomial * Polynomial.number(abs(scale)) - times * slack


def upper_bound(polynomial: Polynomial, band: Band) -> int:
    return -lower_bound(-polynomial, band)


@lru_cache(1 << 14)
def lower_bound(polynomial: Polynomial, band: Band) -> int:
    """Where terms of both signs rise together, as in `B * T - T` or `T - T // 8 * 8`, each one's own bound is loose."""
    bounds = [sum(scale * _monomial_bounds(monomial, band)[scale < 0] for monomial, scale in polynomial.terms)]
    has_both_signs = len({scale > 0 for monomial, scale in polynomial.terms if monomial}) > 1
    if has_both_signs and _is_small(polynomial):
        bounds.append(_from_lowest_corner(polynomial, band))
        relaxed = [ceil_div(lower_bound(rest, band), scale) for scale, rest in _without_a_quotient(polynomial)]
        bounds += relaxed or _at_either_end(polynomial, band)
    return max(bounds)


def _is_small(polynomial: Polynomial) -> bool:
    return sum(1 << len(monomial) for monomial, _ in polynomial.terms) <= _MOST_TIGHT_TERMS


def _factor_bounds(factor: Factor, band: Band) -> tuple[int, int]:
    if factor.quotient is None:
        return next((each.low, each.high) for each in band.ranges if each.name == factor.text)
    numerator, divisor = factor.quotient
    low = lower_bound(numerator, band) // max(upper_bound(divisor, band), 1)
    return max(low, 0), upper_bound(numerator, band) // max(lower_bound(divisor, band), 1)


def _monomial_bounds(monomial: Monomial, band: Band) -> tuple[int, int]:
    bounds = [_factor_bounds(factor, band) for factor in monomial]
    low, high = prod(low for low, _ in bounds), prod(high for _, high in bounds)
    measure = Counter(map(Factor, band.measure))
    if len(measure) < 2 or measure - Counter(monomial):
        return low, high
    rest_low, rest_high = _monomial_bounds(tuple((Counter(monomial) - measure).elements()), band)
    return max(low, band.least_measure * rest_low), min(high, band.most_measure * rest_high)


def _from_lowest_corner(polynomial: Polynomial, band: Band) -> int:
    """Writes the polynomial over each factor's distance from its own lower bound, where rising terms cancel."""
    factors = list({factor for monomial, _ in polynomial.terms for factor in monomial})
    bounds = [_factor_bounds(factor, band) for factor in factors]
    moved: Counter[tuple[int, ...]] = Counter()  # by the numbers of a monomial's factors
    for monomial, scale in polynomial.terms:
        terms: list[tuple[tuple[int, ...], int]] = [((), scale)]
        for number in map(factors.index, monomial):
            low = bounds[number][0]
            terms = [((*own, number), each) for own, each in terms] + [(own, each * low) for own, each in terms if low]
        for own, each in terms:
            moved[own] += each
    falling = ((own, scale) for own, scale in moved.items() if own and scale < 0)
    return moved[()] + sum(scale * prod(bounds[i][1] - bounds[i][0] for i in own) for own, scale in falling)


def _at_either_end(polynomial: Polynomial, band: Band) -> list[int]:
    """Uses that `B * (64 - T)` is linear in B, and so is least at one of B's bounds."""
    monomials = [monomial for monomial, _ in polynomial.terms]
    quotients = Polynomial.of(((factor,), 1) for monomial in monomials for factor in monomial if factor.quotient)
    for name, low, high, _ in band.ranges:
        own = Factor(name)
        is_linear = name not in quotients.names and all(monomial.count(own) <= 1 for monomial in monomials)
        if is_linear and any(own in monomial and len(monomial) > 1 for monomial in monomials):
            return [min(lower_bound(polynomial.with_number(own, end), band) for end in (low, high))]
    return []


def _without_a_quotient(polynomial: Polynomial) -> Iterator[Relaxed]:
    """Uses that `d * (n // d)` lies from `n - d + 1` to `n`, for the first such quotient by a number."""
    for monomial, scale in polynomial.terms:
        for position, factor in enumerate(monomial):
            if factor.quotient and factor.quotient[1].is_number:
                numerator, divisor = factor.quotient
                cofactor = Polynomial.of([(monomial[:position] + monomial[position + 1 :], scale)])
                lost = Polynomial.number(divisor.offset - 1 if scale > 0 else 0)
                others = polynomial - Polynomial.of([(monomial, scale)])
                yield divisor.offset, others * divisor + cofactor * (numerator - lost)
                return
