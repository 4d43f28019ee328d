"""The timing method, which docs/speed.md describes.

A small PyTorch kernel, the separator, follows every call. Without it, a kernel that uses programmatic dependent launch
would start, and prefetch, while the previous call was still running.
"""

import random
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from math import ceil
from typing import TypeVar

import torch

from benchmarks.buffers import copy_count, total_bytes
from cudnn_compile import ir

Call = Callable[[], object]
Reading = Callable[[], float]  # waits for the timed work, and gives its device time in microseconds
Key = TypeVar("Key", bound=Hashable)

DEVICE = "cuda"
_CALLS = 12
_SMALL_GRAPH_CALLS = 120
_SMALL_GRAPH_BYTES = 8_400_000
_FEWEST_ROUNDS = 5
_MOST_ROUNDS = 25
_HEAD_START_S = 0.005
_CYCLES_PER_S = 2e9  # about the highest clock: at a lower one, a delay is longer than was asked


@cache
def set_up_process() -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured


def start_timing(call: Call) -> Reading:
    """Queues `call` between two events."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()

    def microseconds() -> float:
        end.synchronize()
        return 1e3 * start.elapsed_time(end)

    return microseconds


def _delay_gpu(seconds: float) -> None:
    """Lets the host queue work ahead, so that the GPU never waits for it between two events."""
    torch.cuda._sleep(int(seconds * _CYCLES_PER_S))


def _new_separator() -> Call:
    return partial(torch.zeros(1, device=DEVICE).add_, 1)


class Loop(ABC):
    """`count` calls that rotate over `calls`, each followed by `separator`."""

    def __init__(self, calls: Sequence[Call], count: int, separator: Call | None) -> None:
        self.calls, self._count, self._separator = calls, count, separator
        # PyTorch allocates its outputs. Holding each until its turn comes again makes them rotate as the others' do.
        self._results: list[object] = [None] * len(calls)
        for call in calls:
            call()
        torch.cuda.synchronize()
        self._prepare()
        self.start()  # so that any fault shows here
        torch.cuda.synchronize()

    def _launch(self) -> None:
        for number in range(self._count):
            copy = number % len(self.calls)
            self._results[copy] = None
            self._results[copy] = self.calls[copy]()
            if self._separator:
                self._separator()

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def start(self) -> Reading:
        """Queues the whole loop once."""


class CapturedLoop(Loop):
    """Replayed from a CUDA graph."""

    def _prepare(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin()
        try:
            self._launch()
        finally:
            self._graph.capture_end()

    def start(self) -> Reading:
        return start_timing(self._graph.replay)


class _QueuedLoop(Loop):
    """Launched call by call while the GPU is held back. It is for plans with host scalars, which refuse capture."""

    def _prepare(self) -> None:
        start = time.perf_counter()
        self._launch()
        self._host_s = time.perf_counter() - start

    def start(self) -> Reading:
        _delay_gpu(3 * self._host_s)
        return start_timing(self._launch)


class Timer:
    """Times the entrants of one graph, on the current stream."""

    def __init__(self, graph: ir.Graph, *, back_to_back: bool = False) -> None:
        has_scalars = bool(graph.having("scalar"))
        self._loop_type = _QueuedLoop if has_scalars else CapturedLoop
        # A short loop of small calls is hard to time, but a long one that is not captured would fill the launch queue.
        is_small = total_bytes(graph) < _SMALL_GRAPH_BYTES and not has_scalars
        copies = copy_count(graph)
        self._count = ceil((_SMALL_GRAPH_CALLS if is_small else _CALLS) / copies) * copies
        self._separator: Call | None = None
        self._separators_alone: Loop | None = None
        if not back_to_back:
            self._separator = _new_separator()
            self._separators_alone = self._loop_type([self._separator], self._count, None)
        self.separator_us = 0.0  # in the latest `device_us`

    def loop(self, calls: Sequence[Call]) -> Loop:
        """`calls` has one call for each copy of the buffers."""
        return self._loop_type(calls, self._count, self._separator)

    def device_us(self, loops: Mapping[Key, Loop], seconds: float) -> dict[Key, float]:
        """The time of one call of each, without its separator. It takes about `seconds`, or else five rounds.

        No call counts as less than the separator, which is as small as a kernel can be. A launch that overlaps the
        separator's end could otherwise come out at almost nothing.
        """
        entered = list(loops.values())
        if self._separators_alone:
            entered.append(self._separators_alone)
        medians = median_us(entered, seconds)
        if self._separators_alone:
            self.separator_us = medians[self._separators_alone] / self._count
        return {
            key: max(medians[loop] / self._count - self.separator_us, self.separator_us) for key, loop in loops.items()
        }


def median_us(loops: Sequence[Loop], seconds: float) -> dict[Loop, float]:
    """The loops take turns in shuffled rounds, so that throttling slows all alike. The first round is a warm-up."""
    start = time.perf_counter()
    for loop in loops:
        loop.start()
    torch.cuda.synchronize()
    affordable = int(seconds / (time.perf_counter() - start))

    order, shuffler = list(loops), random.Random(0)
    readings: dict[Loop, list[Reading]] = {loop: [] for loop in loops}
    _delay_gpu(_HEAD_START_S)
    for _ in range(min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS)):
        shuffler.shuffle(order)
        for loop in order:
            readings[loop].append(loop.start())
    return {loop: statistics.median(read() for read in readings[loop]) for loop in loops}


def host_us(call: Call, batches: int = 7, calls: int = 50) -> float:
    """The host's time for one call. A batch is short enough that the launch queue never fills."""
    times = []
    for _ in range(batches):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return 1e6 * statistics.median(times) / calls
