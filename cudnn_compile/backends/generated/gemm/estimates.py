"""A cost model's estimate for a whole band of sizes.

A tiling that just fills its last wave at the typical size may waste most of one at the next. The tuner times only a few
sizes, so the tilings that it is offered must be those that do well throughout.
"""

from collections.abc import Callable
from functools import lru_cache
from statistics import geometric_mean

from cudnn_compile.sizes import at, band_of
from cudnn_compile.sizes.samples import spread

_SAMPLES = 12


@lru_cache(1024)
def _samples(sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
    band = band_of(sizes)
    return [at(sizes, setting) for setting in (band.typical, *spread(band, _SAMPLES))] if band else [sizes]


def band_average(estimate: Callable[..., float], *sizes: int) -> float:
    """The geometric mean of `estimate(*sizes)`, which is called with numbers and must be positive."""
    values = [estimate(*numbers) for numbers in _samples(sizes)]
    return geometric_mean(values) if len(values) > 1 else values[0]
