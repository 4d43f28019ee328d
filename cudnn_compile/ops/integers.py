"""The integers that a port is verified and timed on. Ops state them in `passes.rules.integers_in_use`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Indices:
    """Positions from 0 to `count` - 1, in random order."""

    count: int
    distinct: bool = False  # none comes twice before all have come, as in a page table or a permutation
    # One dataset also holds indices that are negative or out of range. Only for a port that defines what those do.
    takes_strays: bool = False
    takes_repeats: bool = False  # that dataset also repeats some of the indices that are otherwise `distinct`
    group: int | None = None  # they are `distinct` only within each run of so many, which is at most `count`
    in_runs: bool = False  # not random: each in turn, equally often. Beside `distinct` ones, no pair then comes twice.


@dataclass(frozen=True)
class Offsets:
    """Where each part of `total` items starts: sorted in row-major order, and usually from 0.

    The values do not depend on the tensor's name, so ports that state the same parts get the same parts.
    """

    total: int
    closed: bool = False  # a last element holds the end of the last part, as cumulative sequence lengths do
    longest: int | None = None  # no part has more items. The parts end before `total` if they must.
    unit: int = 1  # each offset is multiplied by this, as one that counts elements and not tokens is
    takes_empty_parts: bool = False  # one dataset has very uneven parts, some of them empty
    takes_late_start: bool = False  # in another, the first item belongs to no part


Integers = Indices | Offsets
