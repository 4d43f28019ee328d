"""A cost model's estimate for a whole band of sizes.

A tiling that just fills its last wave at the typical size may waste most of one at the next. The tuner times only the
typical size, so the tilings that it is offered must be those that do well throughout.
"""

from collections.abc import Callable
from functools import lru_cache
from statistics import geometric_mean

from cudnn_compile.sizes import Band, at, band_of
from cudnn_compile.sizes.bands import Setting
from cudnn_compile.sizes.samples import distinct

_STEPS = 97  # from the lowest setting to the highest
_SAMPLES = 12


@lru_cache(64)
def _spread_settings(band: Band) -> list[Setting]:
    """The typical one, and others at even ratios from one another."""

    def setting(step: int) -> Setting:
        share = step / _STEPS
        return {name: round(max(low, 1) ** (1 - share) * high**share) for name, low, high, _ in band.ranges}

    inside = distinct(each for each in map(setting, range(_STEPS + 1)) if each in band)
    stride = max(1, len(inside) // _SAMPLES)
    return [band.typical, *inside[stride // 2 :: stride]]


@lru_cache(1024)
def _samples(sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
    band = band_of(sizes)
    return [at(sizes, setting) for setting in _spread_settings(band)] if band else [sizes]


def band_average(estimate: Callable[..., float], *sizes: int) -> float:
    """The geometric mean of `estimate(*sizes)`, which is called with numbers and must be positive."""
    values = [estimate(*numbers) for numbers in _samples(sizes)]
    return geometric_mean(values) if len(values) > 1 else values[0]
