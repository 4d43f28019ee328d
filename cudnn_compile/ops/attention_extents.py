"""How attention's sequences lie in its tensors: padded to one length, packed end to end, or in pages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from cudnn_compile.ir import Shape
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import least, typical


class Side(NamedTuple):
    """The ports that describe the queries, or the keys."""

    lengths: str
    offsets: str
    tensors: tuple[str, ...]  # those with a row for each query, or each key


QUERY_SIDE = Side("SEQ_LEN_Q", "CU_SEQ_LEN_Q", ("Q", "O", "Stats", "Max", "Sum_exp", "dO", "dQ"))
KEY_SIDE = Side("SEQ_LEN_KV", "CU_SEQ_LEN_KV", ("K", "V", "dK", "dV"))
SIDES = (QUERY_SIDE, KEY_SIDE)
LENGTH_PORTS = frozenset(port for side in SIDES for port in (side.lengths, side.offsets))
PAGE_TABLES = {"K": "Page_table_K", "V": "Page_table_V"}


@dataclass(frozen=True)
class Extent:
    """The queries, or the keys, of all the sequences."""

    limits: tuple[int, ...]  # on a sequence's length. There are several only if the sizes decide which is the least.
    packed_rows: int | None = None  # in all, if the sequences lie end to end

    @property
    def longest(self) -> int:
        """The most that a sequence may use. With several limits, it is only a bound on that."""
        return min(self.limits)

    @property
    def is_packed(self) -> bool:
        return self.packed_rows is not None

    def typical(self, batches: int) -> int:
        """The length of a sequence, if all the rows are in use and shared evenly."""
        longest = min(map(typical, self.limits))
        return min(longest, ceil_div(typical(self.packed_rows), typical(batches))) if self.packed_rows else longest


@dataclass(frozen=True)
class Extents:
    batches: int
    heads: int
    queries: Extent
    keys: Extent

    @property
    def scores(self) -> Shape:
        """The dims that a bias or a dropout mask broadcasts to."""
        return self.batches, self.heads, self.queries.longest, self.keys.longest

    def of(self, side: Side) -> Extent:
        return self.queries if side is QUERY_SIDE else self.keys


def side_of(port: str) -> Side:
    return next(side for side in SIDES if port in (side.lengths, side.offsets, *side.tensors))


def capacity(dims: Mapping[str, Shape], port: str) -> int:
    """The most keys that K or V can hold for one sequence."""
    table = dims.get(PAGE_TABLES[port])
    return dims[port][2] * (prod(table[1:]) if table else 1)


def _tightest(limits: Iterable[int]) -> tuple[int, ...]:
    """Those that are the least at some setting."""
    given = dict.fromkeys(limits)
    return tuple(own for own in given if not any(other != own and least(own - other) >= 0 for other in given))


def extents_of(dims: Mapping[str, Shape], most_queries: int | None, most_keys: int | None) -> Extents:
    """`dims` has the dims at each input port. A side is packed if it has offsets, and its tensors a batch of 1."""

    def extent(side: Side, rows: Sequence[int], limit: int | None, is_paged: bool = False) -> Extent:
        is_packed = side.offsets in dims and dims[side.tensors[0]][0] == 1 and not is_paged
        limits = (*rows, limit) if limit and (is_packed or is_paged) else rows
        return Extent(_tightest(limits), min(rows) if is_packed else None)

    is_paged = not dims.keys().isdisjoint(PAGE_TABLES.values())
    queries = extent(QUERY_SIDE, [dims["Q"][2]], most_queries)
    keys = extent(KEY_SIDE, [capacity(dims, port) for port in "KV"], most_keys, is_paged)
    batches = prod(dims[QUERY_SIDE.offsets]) - 1 if queries.is_packed else dims["Q"][0]
    return Extents(batches, dims["Q"][1], queries, keys)
