"""The settings of a band at which a graph is validated, and a plan verified and timed."""

import itertools
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import isqrt

from cudnn_compile.sizes.bands import Band, Setting

_MOST_TRIES = 64  # values of one parameter, for a setting that meets an equality such as `T // 8 * 8 == T`
_STEPS = 97  # from the lowest setting to the highest


def distinct(settings: Iterable[Setting]) -> list[Setting]:
    return list({tuple(setting.items()): setting for setting in settings}.values())


def _furthest(band: Band, start: Setting, name: str, goal: int) -> Setting:
    """`start`, which is in the band, with one parameter moved as far towards `goal` as the band allows."""
    step = 1 if goal < start[name] else -1
    values = range(goal, start[name] + step, step)
    nearby = (value for value in values[:_MOST_TRIES] if {**start, name: value} in band)
    if (value := next(nearby, None)) is None:
        value = values[bisect_left(values, True, key=lambda each: {**start, name: each} in band)]
    return {**start, name: value}


def towards(band: Band, start: Setting, goal: Setting) -> Setting:
    """`goal` if it is in the band. Otherwise where each parameter gets to, from `start`, moving in turn."""
    if goal in band:
        return goal
    for name in (*goal, *goal):  # one that has moved may have made room for another
        start = _furthest(band, start, name, goal[name])
    return start


def corners(band: Band) -> list[Setting]:
    """The settings with each parameter at one of its bounds, or as near to that as the band allows."""
    names = [each.name for each in band.ranges]
    goals = itertools.product(*((each.low, each.high) for each in band.ranges))
    return distinct(towards(band, band.typical, dict(zip(names, goal, strict=True))) for goal in goals)


def odd_setting(band: Band) -> Setting:
    """One from the middle of the band at which nothing divides evenly, as far as the band allows."""
    goal = {name: min(isqrt(low * high) + 1 | 1, high) for name, low, high, _ in band.ranges}
    return towards(band, band.typical, goal)


def edges(band: Band) -> Iterator[Setting]:
    """The least setting, and for each parameter the largest one in which it goes as far as it can."""
    lowest = towards(band, band.typical, {each.name: each.low for each in band.ranges})
    yield lowest
    highs = {each.name: each.high for each in band.ranges}
    for name in highs:
        yield towards(band, _furthest(band, lowest, name, highs[name]), highs)


@lru_cache(64)
def spread(band: Band, count: int) -> tuple[Setting, ...]:
    """About so many settings at even ratios from one another, each in the middle of its share of the band."""

    def setting(step: int) -> Setting:
        share = step / _STEPS
        return {name: round(max(low, 1) ** (1 - share) * high**share) for name, low, high, _ in band.ranges}

    inside = distinct(each for each in map(setting, range(_STEPS + 1)) if each in band)
    stride = max(1, len(inside) // count)
    return tuple(inside[stride // 2 :: stride])
