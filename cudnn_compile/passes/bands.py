"""Cutting a graph's ranges into the bands that are each compiled and tuned.

Which kernels are fastest, and what is worth fusing, depends mostly on how many rows the tensors have. So the bands are
intervals of one measure: the product of the parameters that most of the graph's results grow with.
"""

from collections import Counter
from dataclasses import replace
from math import isqrt, prod

from cudnn_compile.ir import Graph, Tensor
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import Band, Range
from cudnn_compile.sizes.samples import towards
from cudnn_compile.sizes.size import polynomial_of

# The most of a band: one row, those of one MMA instruction, those of one tile, and then eight times as many each time.
_EDGES = (1, 16, *(128 * 8**power for power in range(10)))
_MOST_BANDS = 5
_STEPS = 64  # of the search for a band's typical setting


def _measure(graph: Graph, whole: Band) -> tuple[str, ...]:
    def growth(tensor: Tensor) -> tuple[str, ...]:
        names = polynomial_of(tensor.size).names
        return tuple(each.name for each in whole.ranges if each.name in names and each.low > 0)

    computed = (name for node in graph.nodes if node.op.pattern != "view" for name in node.outputs.values())
    for tensors in ([graph.tensors[name] for name in computed], graph.tensors.values()):
        if counts := Counter(filter(None, map(growth, tensors))):
            return counts.most_common(1)[0][0]
    return ()


def _typical(band: Band, whole: Band) -> dict[str, int] | None:
    """The user's own setting if it lies in the band, or else one from its middle. None if none is found."""
    if whole.typical in band:
        return whole.typical
    wanted, measured = isqrt(band.least_measure * band.most_measure), [r for r in band.ranges if r.name in band.measure]

    def setting(step: int) -> dict[str, int]:
        goal = {each.name: round(each.low * (each.high / each.low) ** (step / _STEPS)) for each in measured}
        return dict(towards(whole, whole.typical, whole.typical | goal))

    inside = (each for each in map(setting, range(_STEPS + 1)) if each in band)
    return min(inside, key=lambda each: abs(band.measure_at(each) - wanted), default=None)


def _part(whole: Band, measure: tuple[str, ...], least: int, most: int) -> Band | None:
    """The band of these values of the measure, with each range narrowed to what they allow."""

    def narrowed(own: Range) -> Range:
        if own.name not in measure:
            return own
        others = [each for each in whole.ranges if each.name in measure and each is not own]
        low = max(own.low, ceil_div(least, prod(each.high for each in others)))
        return own._replace(low=low, high=min(own.high, most // prod(each.low for each in others)))

    band = Band(tuple(map(narrowed, whole.ranges)), whole.requires, measure, least, most)
    if (typical := _typical(band, whole)) is None:
        return None
    return replace(band, ranges=tuple(each._replace(typical=typical[each.name]) for each in band.ranges))


def bands_of(graph: Graph) -> list[Band]:
    """Bands that hold each of the graph's settings once, from the smallest sizes to the largest."""
    whole = graph.band
    assert whole
    measure = _measure(graph, whole)
    least, most = (prod(getattr(r, end) for r in whole.ranges if r.name in measure) for end in ("low", "high"))
    # A band of one value would make a product of two sizes a number, which its factors no longer divide.
    edges = [edge for edge in _EDGES if (least < edge or edge == least == 1) and 3 * edge <= 2 * most]
    if len(edges) >= _MOST_BANDS and edges[0] == 1 < prod(whole.typical[name] for name in measure):
        del edges[0]
    edges = edges[: _MOST_BANDS - 1]  # the larger the sizes, the less their kernels differ
    bands: list[Band] = []
    for edge in (*edges, most):
        if band := _part(whole, measure, bands[-1].most_measure + 1 if bands else least, edge):
            bands.append(band)
    if bands[-1].most_measure < most:  # `requires` may leave little or nothing of the last intervals
        last = bands.pop()
        bands.append(_part(whole, measure, last.least_measure, most) or whole)
    return bands
