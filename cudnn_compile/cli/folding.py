"""Showing once what the copies of a repeated block have alike. Their names differ only in an index: `layers.3.up`."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby
from typing import TypeVar

Item = TypeVar("Item")

_INDEX = re.compile(r"(?<=\.)(?:0|[1-9][0-9]{0,8})(?=\.)")


def without_indices(name: str) -> tuple[str, ...]:
    return tuple(_INDEX.split(name))


def folds(items: Sequence[Item], describe: Callable[[Item], tuple[Sequence[str], Hashable]]) -> list[list[int]]:
    """The items' positions in groups, in the order of each group's first.

    `describe` gives an item's names, and whatever else must be equal. Items whose names are equal stay apart.
    """
    groups: dict[Hashable, list[int]] = defaultdict(list)
    seen: Counter[Hashable] = Counter()
    for position, item in enumerate(items):
        names, rest = describe(item)
        seen[tuple(names), rest] += 1
        groups[tuple(map(without_indices, names)), rest, seen[tuple(names), rest]].append(position)
    return list(groups.values())


def _as_ranges(numbers: Iterable[int]) -> str:
    distinct = sorted(set(numbers))
    if len(distinct) == 1:
        return str(distinct[0])
    runs = ([number for _, number in run] for _, run in groupby(enumerate(distinct), lambda pair: pair[1] - pair[0]))
    return "[" + ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) + "]"


def joined(names: Sequence[str]) -> str:
    """One name for those of a group: `layers.[0-29].up`."""
    indices = zip(*(map(int, _INDEX.findall(name)) for name in names), strict=True)
    return _INDEX.sub(lambda _: _as_ranges(next(indices)), names[0])


def each_joined(names_of_items: Iterable[Sequence[str]]) -> list[str]:
    """The same for items that have several names each."""
    return [joined(names) for names in zip(*names_of_items, strict=True)]
