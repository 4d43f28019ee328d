"""The method: calls that rotate over copies of the buffers, captured in a CUDA graph; the median replay counts."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from benchmarks.pytorch_ops import torch_type
from cudnn_compile import ir
from cudnn_compile.verify.preparation import input_data_for

Call = Callable[[], object]
Buffers = dict[str, Tensor]

_ROTATED_BYTES = 200_000_000  # four times an H100's L2 cache
_MOST_COPIES = 12
_FEWEST_CALLS = 12
_SHORT_CALLS = 120  # for small graphs, where the launch of the CUDA graph would otherwise be a share of the time


def _nbytes(graph: ir.Graph) -> int:
    return sum(tensor.nbytes for tensor in graph.having("input", "output"))


def random_buffers(graph: ir.Graph, device: str) -> Buffers:
    """The inputs and outputs in their declared layouts: standard normal floats, small integers, and full lengths."""
    buffers, input_data = {}, input_data_for(graph)
    for tensor in graph.having("input", "output"):
        if tensor.dtype.is_float:
            memory = torch.randn(tensor.span, device=device)
        elif tensor.role == "input" and input_data[tensor.name].kind == "length":
            memory = torch.full((tensor.span,), input_data[tensor.name].terms, device=device)
        else:
            memory = torch.randint(2 if tensor.dtype.kind == "bool" else 100, (tensor.span,), device=device)
        buffers[tensor.name] = memory.to(torch_type(tensor.dtype)).as_strided(tensor.dim, tensor.stride)
    return buffers


def rotation(graph: ir.Graph, device: str) -> list[Buffers]:
    return [random_buffers(graph, device) for _ in range(min(_MOST_COPIES, -(-_ROTATED_BYTES // _nbytes(graph))))]


class Captured:
    """`calls`, one for each copy of the buffers, repeated in a CUDA graph on the current stream."""

    def __init__(self, graph: ir.Graph, calls: Sequence[Call]) -> None:
        fewest = _SHORT_CALLS if _nbytes(graph) * _MOST_COPIES < _ROTATED_BYTES // 2 else _FEWEST_CALLS
        self.calls, self.count = calls, -(-fewest // len(calls)) * len(calls)
        for call in calls:
            call()
        torch.cuda.synchronize()
        # PyTorch allocates its outputs. Holding each until its turn comes again makes them rotate as the others' do.
        self._results: list[object] = [None] * len(calls)
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin()
        try:
            for turn in range(self.count):
                self._results[turn % len(calls)] = None
                self._results[turn % len(calls)] = calls[turn % len(calls)]()
        finally:
            self._graph.capture_end()
        self.replay()
        torch.cuda.synchronize()

    def replay(self) -> None:
        self._graph.replay()


def start_timing(call: Call) -> Callable[[], float]:
    """Queues `call`. The result waits for it, and gives its device time in microseconds."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()

    def microseconds() -> float:
        end.synchronize()
        return 1e3 * start.elapsed_time(end)

    return microseconds


def device_us(entries: Mapping[object, Captured], rounds: int) -> dict[object, float]:
    """The time of one call of each. They take turns in shuffled rounds, so that throttling slows all alike."""
    order, shuffler = list(entries), random.Random(0)
    timings: dict[object, list[Callable[[], float]]] = {name: [] for name in entries}
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            timings[name].append(start_timing(entries[name].replay))
    return {name: statistics.median(read() for read in timings[name]) / entries[name].count for name in entries}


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
