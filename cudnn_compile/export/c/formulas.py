"""The arithmetic of a plan with ranges, as C functions of its parameters."""

from collections.abc import Sequence

from cudnn_compile.export.c.text import braces, string
from cudnn_compile.sizes import Band, Size
from cudnn_compile.sizes.polynomials import Factor, Monomial, Polynomial

# Every size is computed at each setting, though another band's may then divide by zero.
_QUOTIENT = """\
__attribute__((unused)) static int64_t quotient(int64_t dividend, int64_t divisor) {
  return divisor ? dividend / divisor - (dividend % divisor && (dividend < 0) != (divisor < 0)) : 0;
}"""


class Formulas:
    """Numbers the sizes that vary, as the tables meet them. A parameter is `params[N]`, never its name."""

    def __init__(self, ranges: Band | None, bands: Sequence[Band]) -> None:
        self._ranges, self._bands = ranges, bands
        self.params = list(ranges.ranges) if ranges else []
        self._indices: dict[Polynomial, int] = {}
        self._largest: list[int] = []

    def size(self, size: int) -> str:
        """As a table holds it."""
        if not isinstance(size, Size):
            assert size >= 0
            return str(size)
        index = self._indices.setdefault(size.polynomial, len(self._indices))
        if index == len(self._largest):
            self._largest.append(size.most)
        self._largest[index] = max(self._largest[index], size.most)
        return f"COMPUTED({index})"

    def definitions(self) -> str:
        """They define FORMULAS, for all the sizes so far."""
        if self._ranges is None:
            return "static const Formulas FORMULAS = {0, NULL, NULL, NULL, NULL};"
        sizes = [f"computed[{index}] = {self._sum(polynomial)};" for polynomial, index in self._indices.items()]
        requirements = [
            f"if (!({self._sum(each.left)} {each.relation} {self._sum(each.right)})) return {string(str(each))};"
            for each in self._ranges.requires
        ]
        bands = [f"if ({self._is_within(band)}) return {index};" for index, band in enumerate(self._bands)]
        formulas = [len(self._indices), "LARGEST", "compute", "unmet_requirement", "band_at"]
        return "\n\n".join(
            [
                _QUOTIENT,
                _function("void compute(const int64_t *params, int64_t *computed)", sizes),
                _function("const char *unmet_requirement(const int64_t *params)", [*requirements, "return NULL;"]),
                _function("int band_at(const int64_t *params)", [*bands, "return -1;"]),
                f"static const int64_t LARGEST[] = {braces(self._largest)};",
                f"static const Formulas FORMULAS = {braces(formulas)};",
            ]
        )

    def _is_within(self, band: Band) -> str:
        bounds = [(self._factor(Factor(each.name)), each.low, each.high) for each in band.ranges]
        if band.measure:
            bounds.append((self._term(tuple(map(Factor, band.measure)), 1), band.least_measure, band.most_measure))
        return " && ".join(f"{low} <= {value} && {value} <= {high}" for value, low, high in dict.fromkeys(bounds))

    def _sum(self, polynomial: Polynomial) -> str:
        added, subtracted = ([self._term(*term) for term in side.terms] for side in polynomial.sides())
        return " - ".join([" + ".join(added) or "0", *subtracted])

    def _term(self, monomial: Monomial, scale: int) -> str:
        return " * ".join([*map(self._factor, monomial), *([str(scale)] if scale > 1 or not monomial else [])])

    def _factor(self, factor: Factor) -> str:
        if factor.quotient:
            return f"quotient({', '.join(map(self._sum, factor.quotient))})"
        return f"params[{[each.name for each in self.params].index(factor.text)}]"


def _function(signature: str, statements: Sequence[str]) -> str:
    unread = [] if any("params" in statement for statement in statements) else ["(void)params;"]
    body = "".join(f"  {statement}\n" for statement in [*unread, *statements])
    return f"static {signature} {{\n{body}}}"
