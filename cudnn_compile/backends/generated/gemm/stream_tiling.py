"""The settings of stream.cu that are worth trying, by a model of how evenly they keep the GPU's memory busy."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product as combinations

from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.product import Operand, Product
from cudnn_compile.backends.generated.gemm.scheduler import Scheduler
from cudnn_compile.passes.cost import LAUNCH_US
from cudnn_compile.rounding import ceil_div, even_share
from cudnn_compile.sizes import most, typical

_STEP_BYTES = (256, 128)  # of each line of B
_MOST_WARPS = 16  # on a multiprocessor
_SHARED_SHARES = (0.7, 0.99)  # the rest stays L1, which holds the scales
_RESERVED_BYTES = 1280  # for each block, by the driver and for a table of rows
_LATENCY_US = 1.0  # of a load from a busy memory
_HEADROOM = 1.4  # a multiprocessor with 8 warps can go so much faster than its share of the memory's rate
_L2_COST = 0.3  # of a byte from L2, beside one from memory
_TRIED = 5


@dataclass(frozen=True)
class StreamTiling:
    warps: int
    slabs: int  # of each side, for each warp
    terms: int  # in a step
    slices: int
    stages: int
    resident: int  # blocks on a multiprocessor

    @property
    def lines(self) -> int:
        """Of each side, in a block."""
        return 16 * self.warps * self.slabs


@dataclass(frozen=True)
class StreamModel:
    work: Contraction
    branches: list[list[Product]]  # and in each, its sides

    @property
    def first(self) -> Product:
        return self.branches[0][0]

    @property
    def sides(self) -> int:
        return len(self.branches[0])

    @property
    def rows(self) -> int:
        """Those that a stage has room for."""
        return most(self.first.a.lines)

    def scheduler(self, lines: int, terms: int, slices: int) -> Scheduler:
        tiles_n = tuple(ceil_div(sides[0].b.lines, lines) for sides in self.branches)
        return Scheduler(1, tiles_n, self.first.batches, ceil_div(self.first.k, terms), slices, band=1)

    def stage_bytes(self, lines: int, terms: int) -> int:
        """As `StreamedOperand` pads it."""
        a, b = self.first.a, self.first.b
        return self.rows * _bytes(a, terms + 32) + self.sides * lines * _bytes(b, terms + 32)

    def _tilings(self, share: float) -> Iterator[StreamTiling]:
        device, first = self.work.device, self.first
        room = int(device.shared_memory * share)
        slab_counts = (1, 2) if self.sides == 1 else (1,)
        for warps, slabs, step_bytes in combinations(range(2, _MOST_WARPS + 1), slab_counts, _STEP_BYTES):
            lines, terms = 16 * warps * slabs, step_bytes * 8 // _bytes(first.b, 8)
            stage_bytes, steps = self.stage_bytes(lines, terms), ceil_div(first.k, terms)
            most_slices = self.work.affordable(max(1, min(steps // 4, 16)))
            for slices in sorted({even_share(steps, count) for count in range(1, most_slices + 1)}):
                each = ceil_div(typical(self.scheduler(lines, terms, slices).count), device.multiprocessors)
                resident = min(each, _MOST_WARPS // warps, room // (3 * stage_bytes + _RESERVED_BYTES))
                if resident and (self.rows * self.sides * slabs <= 64 or warps * resident <= 8):  # or sums spill
                    stages = min(8, (room // resident - _RESERVED_BYTES) // stage_bytes)
                    yield StreamTiling(warps, slabs, terms, slices, stages, resident)

    def _microseconds(self, tiling: StreamTiling) -> float:
        device, first = self.work.device, self.first
        scheduler, lines = self.scheduler(tiling.lines, tiling.terms, tiling.slices), tiling.lines * self.sides
        step_bytes, steps = lines * _bytes(first.b, tiling.terms), ceil_div(scheduler.steps, tiling.slices)
        blocks, results = typical(scheduler.count), typical(self.work.result.size)
        rate = device.bytes_per_second / 1e6
        a_share = typical(first.a.lines) * _bytes(first.a, tiling.terms) / step_bytes
        by_memory = blocks * steps * step_bytes * (1 + _L2_COST * a_share) / rate

        in_flight = tiling.resident * min(tiling.stages - 1, steps) * step_bytes
        issuing = _HEADROOM * rate / device.multiprocessors * min(1, tiling.warps * tiling.resident / 8)
        if tiling.slabs * self.sides == 1 and self.rows > 8:  # each fragment of A is read for only one of B
            issuing *= 0.8
        each = ceil_div(blocks, device.multiprocessors)
        by_busiest = each * steps * step_bytes / min(issuing, in_flight / _LATENCY_US)
        starts = ceil_div(each, tiling.resident) * _LATENCY_US / tiling.resident
        # A second launch adds up the partial sums, which are FLOATs that are written and then read.
        finishing = LAUNCH_US + 8 * tiling.slices * results * _L2_COST / rate if tiling.slices > 1 else 0
        return max(by_memory, by_busiest) + 0.25 * by_busiest + starts + finishing

    def best(self) -> list[StreamTiling]:
        """The most promising of each kind, so that the tuner can make up for what the model lacks."""
        kinds: dict[tuple[int, int, bool], StreamTiling] = {}
        modest, greedy = (sorted(self._tilings(share), key=self._microseconds) for share in _SHARED_SHARES)
        for tiling in modest:
            kinds.setdefault((tiling.terms, tiling.slabs, tiling.resident > 1), tiling)
        return list(dict.fromkeys([*list(kinds.values())[: _TRIED - 1], *greedy[:1]]))


def _bytes(operand: Operand, terms: int) -> int:
    return operand.tensor.dtype.bytes_of(terms)
