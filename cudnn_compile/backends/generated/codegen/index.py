"""Integer expressions with known ranges, for the positions and offsets in a kernel.

An `Index` is a sum of multiples of atoms, plus a constant. Because every atom has a range, the arithmetic simplifies
as it is written, drops the bounds checks that cannot fail, and picks 32 or 64 bits for itself:

    thread = variable("threadIdx.x", 128)
    (8 * thread + variable("e", 8)) // 64        # threadIdx.x / 8

Division and remainder round down, as Python's do. `str` gives CUDA source. A factor, a divisor or a bound may be a
size that varies. Only what holds at every size is then simplified away.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import gcd, is_always_less, least, most, varies

_INT32_LIMIT = 2**31


@dataclass(frozen=True)
class Variable:
    """Any integer from 0 to `high` that the kernel has at hand: a thread's number, a counter or a loaded value."""

    source: str
    high: int
    is_unrolled: bool = False  # the counter of an unrolled loop, and so a constant to the compiler

    def __str__(self) -> str:
        return self.source


@dataclass(frozen=True)
class Quotient:
    dividend: "Index"  # never negative, so that C's division agrees with Python's
    divisor: int

    @property
    def high(self) -> int:
        if not varies(self.divisor):
            return self.dividend.high // self.divisor
        count, rest = divmod(self.dividend.high + 1, self.divisor)
        return most(self.dividend.high) // max(least(self.divisor), 1) if rest else count - 1

    def __str__(self) -> str:
        return f"{self.dividend.as_factor()} / {self.divisor}"


@dataclass(frozen=True)
class Remainder:
    dividend: "Index"  # never negative
    divisor: int

    @property
    def high(self) -> int:
        return self.divisor - 1

    def __str__(self) -> str:
        return f"{self.dividend.as_factor()} % {self.divisor}"


@dataclass(frozen=True)
class Guarded:
    """`index` where `condition` holds, and 0 elsewhere."""

    index: "Index"
    condition: "Condition"
    high: int

    def __str__(self) -> str:
        return f"({self.condition} ? {self.index} : 0)"


@dataclass(frozen=True)
class Limited:
    """The number from 0 to `high` that is nearest to `index`."""

    index: "Index"
    high: int

    def __str__(self) -> str:
        return f"clamp_to<{'i64' if self.index.needs_64_bits else 'int'}>({self.index}, {self.high})"  # lookups.cuh


Atom = Variable | Quotient | Remainder | Guarded | Limited  # each lies between 0 and its `high`
Term = tuple[Atom, int]


@dataclass(frozen=True)
class Index:
    terms: tuple[Term, ...] = ()
    constant: int = 0

    @cached_property
    def low(self) -> int:
        return self.constant + sum(atom.high * factor for atom, factor in self.terms if factor <= 0)

    @cached_property
    def high(self) -> int:
        return self.constant + sum(atom.high * factor for atom, factor in self.terms if factor > 0)

    @property
    def needs_64_bits(self) -> bool:
        return most(self.high - self.low) + max(most(self.constant), -least(self.constant)) >= _INT32_LIMIT

    @property
    def may_be_negative(self) -> bool:
        return least(self.low) < 0

    def is_always_within(self, limit: int) -> bool:
        return not self.may_be_negative and is_always_less(self.high, limit)

    def __add__(self, other: "Index | int") -> "Index":
        other = other if isinstance(other, Index) else Index((), other)
        return _sum((*self.terms, *other.terms), self.constant + other.constant)

    __radd__ = __add__

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    def __mul__(self, factor: int) -> "Index":
        return _sum(((atom, own * factor) for atom, own in self.terms), self.constant * factor)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> "Index":
        whole, rest = self._without_multiples_of(divisor)
        if is_always_less(rest.high, divisor):
            return whole
        unit, units, _ = rest._in_units_that_divide(divisor)
        if unit > 1:
            return whole + units // (divisor // unit)
        if isinstance(inner := rest._lone_atom(), Quotient):
            return whole + inner.dividend // (inner.divisor * divisor)
        return whole + _of(Quotient(rest, divisor))

    def __mod__(self, divisor: int) -> "Index":
        _, rest = self._without_multiples_of(divisor)
        if is_always_less(rest.high, divisor):
            return rest
        unit, units, within_unit = rest._in_units_that_divide(divisor)
        if unit > 1:
            return units % (divisor // unit) * unit + within_unit
        if isinstance(inner := rest._lone_atom(), Remainder) and inner.divisor % divisor == 0:
            return inner.dividend % divisor
        return _of(Remainder(rest, divisor))

    def _lone_atom(self) -> Atom | None:
        if len(self.terms) == 1 and self.terms[0][1] == 1 and self.constant == 0:
            return self.terms[0][0]
        return None

    def _without_multiples_of(self, divisor: int) -> tuple["Index", "Index"]:
        """`whole` and `rest`, such that this is `whole * divisor + rest` and `rest` is never negative."""
        parts = ((atom, factor) for atom, factor in self.terms if least(factor) < 0 or factor % divisor == 0)
        divided = [(atom, _times_within(factor, divisor)) for atom, factor in parts]
        whole = _sum(divided, _times_within(self.constant, divisor))
        return whole, self - whole * divisor

    def _in_units_that_divide(self, divisor: int) -> tuple[int, "Index", "Index"]:
        """The largest `unit` dividing `divisor`, such that this is `units * unit + rest` with `0 <= rest < unit`."""
        unit = divisor
        for _, factor in sorted(self.terms, key=lambda term: -abs(most(term[1]))):
            unit = gcd(unit, factor)
            units, rest = self._without_multiples_of(unit)
            if is_always_less(rest.high, unit):
                return unit, units, rest
        return 1, self, ZERO

    def within(self, limit: int) -> "Condition":
        """Whether this lies in `range(limit)`."""
        if self.is_always_within(limit):
            return ALWAYS
        unit, units, _ = self._in_units_that_divide(limit)
        return Condition((Within(units, limit // unit),))

    def or_zero(self, condition: "Condition", limit: int | None = None) -> "Index":
        """This where `condition` holds, which must mean that it lies in `range(limit)`, and 0 elsewhere."""
        if condition == ALWAYS or self == ZERO:
            return self
        high = self.high if limit is None else min(self.high, limit - 1)
        if least(high) < 0:  # at such sizes the condition never holds
            high = limit - 1 if limit and varies(high) and least(limit) > 0 else max(most(high), 0)
        return _of(Guarded(self // self.alignment, condition, high // self.alignment)) * self.alignment

    def clamped(self, limit: int) -> "Index":
        """This where it lies in `range(limit)`, and 0 elsewhere: a position that is always safe to read."""
        return self.or_zero(self.within(limit), limit)

    def limited(self, limit: int) -> "Index":
        """The nearest position in `range(limit)`."""
        if self.is_always_within(limit):
            return self
        last = limit - 1 if varies(limit, self.high) else max(0, min(self.high, limit - 1))
        return _of(Limited(self, last))

    def assuming(self, condition: "Condition") -> "Index":
        """The same where `condition` holds, without the guards that it makes needless."""
        total = Index((), self.constant)
        for atom, factor in self.terms:
            if isinstance(atom, Guarded) and set(atom.condition.tests) <= set(condition.tests):
                total += atom.index * factor
            else:
                total += _of(atom) * factor
        return total

    def recombined(self) -> "Index":
        """The same, with the digits of a number joined where they still weigh what they did.

        `k % 3 + k / 3 % 16 * 3` is `k % 48`, which shows that neighbours in `k` are neighbours in memory.
        """
        for low, factor in self.terms:
            if not isinstance(low, Remainder):
                continue
            upper = low.dividend // low.divisor
            for high in (atom for atom, weight in self.terms if weight == factor * low.divisor):
                if _of(high) == upper:
                    joined = low.dividend
                elif isinstance(high, Remainder) and high.dividend == upper:
                    joined = low.dividend % (low.divisor * high.divisor)
                else:
                    continue
                return (self + (joined - _of(low) - _of(high) * low.divisor) * factor).recombined()
        return self

    def unrolled_part(self) -> "Index":
        """The terms that are constants to the compiler, once it has unrolled the loops."""
        terms = (term for term in self.terms if all(each.is_unrolled for each in _of(term[0]).variables()))
        return _sum((term for term in terms if term[1] > 0), 0)

    def part_in(self, variables: "Index") -> "Index":
        """The terms that have no other variables than these."""
        known = set(variables.variables())
        return _sum((term for term in self.terms if known.issuperset(_of(term[0]).variables())), 0)

    @property
    def alignment(self) -> int:
        """The largest number that is known to divide this. Any number divides the 0 that stands for `ZERO`."""
        return gcd(self.constant, *(factor for _, factor in self.terms))

    def variables(self) -> Iterator[Variable]:
        for atom, _ in self.terms:
            if isinstance(atom, Variable):
                yield atom
            elif isinstance(atom, Guarded):
                yield from atom.index.variables()
                yield from atom.condition.variables()
            elif isinstance(atom, Limited):
                yield from atom.index.variables()
            else:
                yield from atom.dividend.variables()

    @property
    def divides_at_run_time(self) -> bool:
        """Whether a divisor varies. A division by it is slow, and the compiler does not move it out of a loop."""
        divisions = (atom for atom, _ in self.terms if isinstance(atom, Quotient | Remainder))
        return any(varies(each.divisor) or each.dividend.divides_at_run_time for each in divisions)

    def as_factor(self) -> str:
        """The source, fit to stand on the left of `*`, `/` or `%`."""
        return str(self) if self._lone_atom() and not self.needs_64_bits else f"({self})"

    def __str__(self) -> str:
        """Additions come first, so a result that is not negative has no partial sum that wraps around."""

        def spelled(atom: Atom, factor: int) -> str:
            source = f"(u64)({atom})" if self.needs_64_bits else str(atom)
            return source if factor == 1 else f"{source} * {factor}"

        added = [spelled(atom, factor) for atom, factor in self.terms if factor > 0]
        subtracted = [spelled(atom, -factor) for atom, factor in self.terms if factor <= 0]
        if self.constant > 0:
            added.append(str(self.constant))
        elif self.constant:
            subtracted.append(str(-self.constant))
        return " - ".join([" + ".join(added) or "0", *subtracted])


ZERO = Index()


def _times_within(dividend: int, divisor: int) -> int:
    """A multiple of `divisor` that is not above `dividend`: the largest, unless that takes a division at run time."""
    if not varies(divisor) or dividend % divisor == 0:
        return dividend // divisor
    return 0 if least(dividend) >= 0 else -ceil_div(-least(dividend), max(least(divisor), 1))


def _of(atom: Atom) -> Index:
    return _sum([(atom, 1)], 0)


def _sum(terms: Iterable[Term], constant: int) -> Index:
    factors: dict[Atom, int] = {}
    for atom, factor in terms:
        factors[atom] = factors.get(atom, 0) + factor
    return Index(tuple((atom, factor) for atom, factor in factors.items() if factor and atom.high), constant)


def variable(source: str, size: int) -> Index:
    """The value of `source`, a name or an element of an array. It must lie in `range(size)` wherever it is used."""
    return _of(Variable(source, size - 1))


def unrolled(name: str, count: int) -> Index:
    """The counter of an unrolled loop."""
    return _of(Variable(name, count - 1, is_unrolled=True))


@dataclass(frozen=True)
class Within:
    index: Index
    limit: int

    def __str__(self) -> str:
        if not self.index.may_be_negative:
            return f"{self.index} < {self.limit}"
        # A negative index wraps around to beyond the highest value that it can have.
        limit = self.limit if varies(self.limit) else max(0, min(self.limit, most(self.index.high) + 1))
        return f"({'u64' if self.index.needs_64_bits else 'u32'})({self.index}) < {limit}"


@dataclass(frozen=True)
class Condition:
    """Holds where all its tests do. A test that is a string names one of the kernel's `bool` variables."""

    tests: tuple[Within | str, ...] = ()

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(tuple(dict.fromkeys((*self.tests, *other.tests))))

    def variables(self) -> Iterator[Variable]:
        for test in self.tests:
            if isinstance(test, Within):
                yield from test.index.variables()

    def __str__(self) -> str:
        return " && ".join(map(str, self.tests)) or "true"


ALWAYS = Condition()


def flag(name: str) -> Condition:
    return Condition((name,))


def depends_on(expression: Index | Condition, variables: Index) -> bool:
    """Whether `expression` has any variable that `variables` has."""
    return not set(variables.variables()).isdisjoint(expression.variables())


def merged_axes(sizes: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The (size, stride) of axes, outermost first, with size-1 axes dropped and neighbours merged where they can be."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if size > 1 and merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    return merged


def offset_of(index: Index, sizes: Sequence[int], strides: Sequence[int]) -> Index:
    """The offset of the element whose row-major index over `sizes` is `index`."""
    merged, offset = merged_axes(sizes, strides), ZERO
    for axis, (size, stride) in enumerate(merged):
        if stride:
            coordinate = index // prod(inner for inner, _ in merged[axis + 1 :])
            offset += (coordinate % size if axis else coordinate) * stride
    return offset


def coordinate_of(index: Index, dim: Sequence[int], axes: Sequence[int], axis: int) -> Index:
    """The coordinate on `axis` of the element whose row-major index over `axes` of `dim` is `index`."""
    return offset_of(index, [dim[each] for each in axes], [int(each == axis) for each in axes])
