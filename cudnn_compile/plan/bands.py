"""The bands of a plan with ranges, and how they and their sizes are written in a plan's header."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cudnn_compile.plan.steps import Workspace
from cudnn_compile.sizes import Band, Range, Requirement, Size
from cudnn_compile.sizes.polynomials import Factor, Polynomial

_COLLECTIONS = frozenset({list, dict})


@dataclass(frozen=True)
class BandPlan:
    """What serves one band: the plan's steps from `first_step` up to `end_step`, and their workspace."""

    band: Band
    first_step: int
    end_step: int
    workspace: Workspace
    floor_us: float  # at the band's typical sizes
    placement: str | None


def _terms(polynomial: Polynomial) -> list[list[Any]]:
    """Each term is a coefficient and its factors: a parameter's name, or the two sides of a quotient."""
    return [
        [scale, *(list(map(_terms, factor.quotient)) if factor.quotient else factor.text for factor in monomial)]
        for monomial, scale in polynomial.terms
    ]


def _polynomial(terms: Sequence[Sequence[Any]]) -> Polynomial:
    total = Polynomial(())
    for scale, *factors in terms:
        term = Polynomial.number(scale)
        for factor in factors:
            is_name = isinstance(factor, str)
            term *= Polynomial.factor(Factor(factor)) if is_name else _polynomial(factor[0]) // _polynomial(factor[1])
        total += term
    return total


class SizeTable:
    """A header names each band and size by its position in a table, since a model repeats a few of them often.

    The key of such a reference starts with a tab, as no tensor's name can.
    """

    def __init__(self) -> None:
        self._bands: dict[Band, int] = {}
        self._sizes: dict[Size, int] = {}

    def __bool__(self) -> bool:
        return bool(self._bands)

    def reference(self, value: Band | Size) -> dict[str, int]:
        if isinstance(value, Band):
            return {"\tband": self._bands.setdefault(value, len(self._bands))}
        self.reference(value.band)
        return {"\tsize": self._sizes.setdefault(value, len(self._sizes))}

    def encoded(self) -> dict[str, Any]:
        def requirement(each: Requirement) -> list[Any]:
            return [_terms(each.left), each.relation, _terms(each.right)]

        return {
            "bands": [{**vars(band), "requires": list(map(requirement, band.requires))} for band in self._bands],
            "sizes": [[self._bands[size.band], _terms(size.polynomial)] for size in self._sizes],
        }


def _band(fields: Mapping[str, Any]) -> Band:
    requires = (Requirement(_polynomial(left), name, _polynomial(right)) for left, name, right in fields["requires"])
    ranges = tuple(Range(*each) for each in fields["ranges"])
    return Band(ranges, tuple(requires), tuple(fields["measure"]), fields["least_measure"], fields["most_measure"])


def with_sizes(part: Any, table: Mapping[str, Any]) -> Any:
    """A part of a header, with bands and sizes in place of its references to an encoded `SizeTable`."""
    bands = list(map(_band, table["bands"]))
    entries = {"\tband": bands, "\tsize": [Size.of(_polynomial(terms), bands[band]) for band, terms in table["sizes"]]}

    def resolved(value: Any) -> Any:
        """Of a list or a dict. Most hold neither, and stay as they are."""
        if type(value) is list:
            if _COLLECTIONS.isdisjoint(map(type, value)):
                return value
            return [resolved(each) if type(each) in _COLLECTIONS else each for each in value]
        if len(value) == 1 and (kind := next(iter(value))) in entries:
            return entries[kind][value[kind]]  # type: ignore[index]
        return value | {key: resolved(each) for key, each in value.items() if each and type(each) in _COLLECTIONS}

    return resolved(part)
