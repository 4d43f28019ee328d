"""A merge sort of rows of keys, for any length. Each pass finds every key's rank, and writes it there."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any

from cudnn_compile.backends.generated.codegen.index import Index, variable
from cudnn_compile.backends.generated.codegen.source import KernelSource, power_of_two_from
from cudnn_compile.backends.generated.families import Generated
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import most

_THREADS = 256
_MOST_WAYS = 32

Emitter = Callable[[KernelSource], str]  # the code that stores the variable `key`, which is number `rank` of `row`


@dataclass(frozen=True)
class KeyFormat:
    """One of the structs of keys.cuh, and the bytes of its key."""

    name: str
    size: int

    def buffer(self, name: str, count: int) -> Tensor:
        """A temporary for so many keys."""
        return Tensor(name, (count * self.size,), (1,), DType.UINT8, "virtual")


LONG_KEYS = KeyFormat("LongKeys", 8)


def key_format(dtype: DType, length: int) -> KeyFormat:
    """The smallest keys for rows of this type and length."""
    spare_bits = DType.FLOAT.bits - dtype.bits if dtype.is_float else 0
    if length < 2**spare_bits:
        return KeyFormat(f"NarrowKeys<{spare_bits}>", 4)
    return KeyFormat("WideKeys", 16) if dtype.size == 8 else LONG_KEYS


def storing(buffer: Tensor, place: Index) -> Emitter:
    return lambda source: f"((Key*){source.parameter(buffer, written=True)})[{place}] = key;"


def _ways_to_merge(runs: int) -> int:
    """The fewest that take no more passes than the most would."""
    passes = 1
    while _MOST_WAYS**passes < runs:
        passes += 1
    return min(_MOST_WAYS, ceil(runs ** (1 / passes)))


def _merging(length: int, span: int, kept: int, ways: int) -> dict[str, Any]:
    """The settings of a pass that merges runs of `span` elements."""
    stored = min(span, kept)
    first_step = power_of_two_from(stored + 1) // 2  # of a binary search
    return {"runs": ceil_div(length, span), "span": span, "stored": stored, "ways": ways, "first_step": first_step}


def sort(
    keys: KeyFormat, rows: int, length: int, kept: int, key_at: Callable[[KernelSource], str], emit: Emitter
) -> Generated:
    """Emits the `kept` greatest keys of each row. `key_at` is the expression of the one at `row` and `position`.

    If `length` varies, the passes are those that its largest value needs.
    """
    span, ways = min(_THREADS, power_of_two_from(length)), 1  # each pass leaves runs that stand for `span` elements
    launches, buffers = [], list[Tensor]()
    while True:
        source, runs, stored = KernelSource(), ceil_div(length, span), min(span, kept)
        settings: dict[str, Any] = {"keys": keys.name, "rows": rows, "length": length, "kept": kept}
        if not buffers:
            template, threads = "ordering/sort_runs", rows * runs * span
            settings |= {"run": span, "runs": runs, "key_at": key_at(source)}
        else:
            template, threads = "ordering/merge_runs", buffers[-1].nbytes // keys.size
            settings |= _merging(length, span // ways, kept, ways) | {"sorted": source.parameter(buffers[-1])}
        emitter = emit
        if runs > 1:
            buffers.append(keys.buffer(f"runs{len(buffers)}", rows * runs * stored))
            place = (variable("row", rows) * runs + variable("run", runs)) * stored + variable("rank", stored)
            emitter = storing(buffers[-1], place)
        settings["emit"] = emitter(source)
        grid = ceil_div(threads, _THREADS)
        launches.append(source.launch(template, grid=grid, block=_THREADS, extent=threads, **settings))
        if runs == 1:
            return Generated("", tuple(launches), tuple(buffers))
        ways = _ways_to_merge(most(runs))
        span *= ways
