"""Settings at which a comparison of sizes has another answer than the one it was given.

Validation compares sizes as they are at their largest, and then checks the corners of the ranges. A quotient may fail
between those: the slice from `T // 8 * 8` to `T` is empty wherever 8 divides T.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from cudnn_compile.sizes.bands import Band, Setting
from cudnn_compile.sizes.bounds import upper_bound
from cudnn_compile.sizes.size import Comparison, Size, least, most, polynomial_of

_MOST_PARTS = 200  # of a band, that are searched for one comparison
_MOST_SEARCHES = 50


def _is_wrong_at(comparison: Comparison, setting: Setting) -> bool:
    return comparison.holds(polynomial_of(comparison.difference).evaluate(setting), 0) != comparison.answer


def _is_right_for(comparison: Comparison, difference: int) -> bool:
    return all(comparison.holds(bound(difference), 0) == comparison.answer for bound in (least, most))


def _halves(band: Band, names: set[str]) -> list[Band]:
    """The band, cut along the widest range among those named. Empty if each has one value."""
    widest = max((each for each in band.ranges if each.name in names), key=lambda each: each.high - each.low)
    middle = (widest.low + widest.high) // 2
    halves = (widest._replace(high=middle), widest._replace(low=middle + 1)) if widest.low < widest.high else ()
    return [replace(band, ranges=tuple(half if each is widest else each for each in band.ranges)) for half in halves]


def _search(comparison: Comparison, band: Band) -> Setting | None:
    """Branch and bound, from the least sizes up."""
    polynomial = polynomial_of(comparison.difference)
    names = polynomial.names.union(*(each.left.names | each.right.names for each in band.requires))
    waiting = [band]
    for _ in range(_MOST_PARTS):
        if not waiting:
            break
        part = waiting.pop()
        is_empty = any(upper_bound(slack, part) < 0 for each in band.requires for slack in each.slacks)
        if is_empty or _is_right_for(comparison, Size.of(polynomial, part)):
            continue
        lowest = {each.name: each.low for each in part.ranges}
        if lowest in band and _is_wrong_at(comparison, lowest):
            return lowest
        waiting += reversed(_halves(part, names))
    return None


def counterexamples(comparisons: Iterable[Comparison], band: Band, known: Sequence[Setting]) -> list[Setting]:
    """Further settings, for the comparisons that are right at all the `known` ones. The search for each is bounded."""
    found: list[Setting] = []
    searches = 0
    for comparison in (each for each in comparisons if not _is_right_for(each, each.difference)):
        if searches < _MOST_SEARCHES and not any(_is_wrong_at(comparison, each) for each in (*known, *found)):
            searches += 1
            found += filter(None, [_search(comparison, band)])
    return found
