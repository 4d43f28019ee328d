"""Random indices and offsets. They are drawn on the host, since each value depends on the others."""

from functools import lru_cache
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, NDArray

from cudnn_compile.ir import Shape, Tensor
from cudnn_compile.ops.integers import Indices, Integers, Offsets
from cudnn_compile.rounding import ceil_div

_STRAY_PERIOD = 4  # one index in so many is a stray
_LIMITS = np.iinfo(np.int64)


def _indices(wanted: Indices, size: int, rng: np.random.Generator, awkward: bool) -> NDArray[np.int64]:
    count = wanted.count
    group = wanted.group or min(size, count)
    if wanted.in_runs:
        return np.arange(size) * count // size
    if not wanted.distinct or group == 1:
        values = rng.integers(count, size=size)
    else:
        values = np.concatenate([rng.choice(count, group, replace=False) for _ in range(ceil_div(size, group))])[:size]
    if awkward and wanted.takes_repeats:
        values[2::_STRAY_PERIOD] = rng.choice(values, values[2::_STRAY_PERIOD].size)
    if awkward and wanted.takes_strays:
        kept = values[1::_STRAY_PERIOD]  # the first index stays, or a single one would leave nothing to check
        # Adding 2^32 gives an index that looks right to a kernel that narrows it.
        strays: list[ArrayLike] = [kept - count, count, kept + 2**32, -count - 1, _LIMITS.max, _LIMITS.min]
        kept[...] = np.choose(np.arange(kept.size) % len(strays), np.broadcast_arrays(*strays))
    return values


def _offsets(wanted: Offsets, size: int, awkward: bool, late: bool) -> NDArray[np.int64]:
    parts, rng = size - wanted.closed, np.random.default_rng([size - wanted.closed, wanted.total])
    longest = wanted.total if wanted.longest is None else wanted.longest
    shares = rng.uniform(0.5, 1.5, parts)
    if awkward and wanted.takes_empty_parts:
        shares **= 4
        shares[1::3] = 0
    filled = int(np.count_nonzero(shares))
    total = min(wanted.total, longest * filled)
    lengths = (shares > 0).astype(np.int64) * (total >= filled)
    while left := total - lengths.sum():  # each round fills at least one part, or hands out all items
        open_shares = shares * (lengths < longest)
        ends = np.rint(np.cumsum(open_shares) / open_shares.sum() * left).astype(np.int64)
        lengths = np.minimum(lengths + np.diff(ends, prepend=0), longest)
    start = int(late and wanted.takes_late_start and parts > 0 and lengths[0] > 1)
    return np.concatenate([[start], np.cumsum(lengths)]).astype(np.int64)[:size] * wanted.unit


def draw_integers(
    wanted: Integers, dim: Shape, seed: int = 0, *, awkward: bool = False, late: bool = False
) -> NDArray[np.int64]:
    """Values of these dims. `awkward` adds the stray indices and empty parts that the port takes.

    `late` starts offsets at 1, if the port takes that.
    """
    if isinstance(wanted, Offsets):
        return _offsets(wanted, prod(dim), awkward, late).reshape(dim)
    return _indices(wanted, prod(dim), np.random.default_rng(seed), awkward).reshape(dim)


@lru_cache(maxsize=32)
def integer_memory(
    wanted: Integers, tensor: Tensor, seed: int = 0, *, awkward: bool = False, late: bool = False
) -> bytes:
    """The bytes of a tensor that holds `draw_integers`, as far as its type and its strides let it."""
    memory = np.zeros(tensor.span, tensor.dtype.array_name)
    stored = tuple(size if step else 1 for size, step in zip(tensor.dim, tensor.stride, strict=True))
    values, limits = draw_integers(wanted, stored, seed, awkward=awkward, late=late), np.iinfo(memory.dtype)
    elements = as_strided(memory, stored, [step * memory.itemsize for step in tensor.stride])
    elements[...] = np.clip(values, limits.min, limits.max)
    return memory.tobytes()
