"""Sizes that a kernel reads at run time.

The families are given a region whose sizes are `KernelSize`s. In source, the band's n-th parameter is `sizeN()`, a
function that any device code may call. A template takes such a size wherever it needs no constant expression.
"""

import re

from cudnn_compile.ir import Graph
from cudnn_compile.sizes import Size, with_each_size
from cudnn_compile.sizes.bounds import upper_bound
from cudnn_compile.sizes.polynomials import Factor, Monomial, Polynomial

_CALL = re.compile(r"\bsize(\d)\(\)")


class KernelSize(Size):
    """`str` gives CUDA source. Like a literal, it is an int if it fits one, and otherwise has 64 bits."""

    def __str__(self) -> str:
        source = self._spelled(self.polynomial)
        return f"((int){source})" if "i64" in source and max(self.most, -self.least) < 2**31 else source

    def _spelled(self, polynomial: Polynomial) -> str:
        sides = polynomial.sides()
        is_wide = any(upper_bound(side, self.band) >= 2**31 for side in sides)
        added, subtracted = ([self._term(*term, is_wide) for term in side.terms] for side in sides)
        return f"({' - '.join([' + '.join(added) or '0', *subtracted])})"

    def _term(self, monomial: Monomial, scale: int, is_wide: bool) -> str:
        factors = [*map(self._factor, monomial), *([str(scale)] if scale > 1 or not monomial else [])]
        return "(i64)" * is_wide + " * ".join(factors)

    def _factor(self, factor: Factor) -> str:
        if factor.quotient:  # neither side is ever negative, so C's division rounds down
            return f"({' / '.join(map(self._spelled, factor.quotient))})"
        return f"size{[each.name for each in self.band.ranges].index(factor.text)}()"


def for_kernels(region: Graph) -> Graph:
    """The region with sizes that print as source, in which no name of the user's appears."""
    return with_each_size(region, lambda size: KernelSize.of(size.polynomial, size.band)) if region.band else region


def sizes_called(source: str) -> list[int]:
    """The numbers of the parameters that this source reads."""
    return sorted(set(map(int, _CALL.findall(source))))


def size_functions(numbers: list[int], entry: str, first_position: int) -> list[str]:
    """The lines that define those functions, for a kernel that takes the parameters from that position on."""
    lines = (f"SIZE_PARAMETER(size{number}, {entry}, {at})" for at, number in enumerate(numbers, first_position))
    return ['#include "sizes.cuh"', *lines] if numbers else []
