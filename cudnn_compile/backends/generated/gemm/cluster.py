"""Products and convolutions on Hopper that are small or shallow: a block takes one tile, or a cluster shares its K."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import lcm

from cudnn_compile.backends.generated.codegen.index import variable
from cudnn_compile.backends.generated.codegen.source import MOST_CLUSTERED, KernelSource, cluster_attribute, filled
from cudnn_compile.backends.generated.codegen.tile import vector_number
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.accumulators import row_to_read, within_domain
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Epilogue
from cudnn_compile.backends.generated.gemm.estimates import band_average
from cudnn_compile.backends.generated.gemm.hopper import ALIGNMENT, HopperKernel, tma_branches
from cudnn_compile.backends.generated.gemm.hopper_tiling import Tiling, promotes
from cudnn_compile.backends.generated.gemm.scheduler import usable_slices
from cudnn_compile.backends.generated.gemm.tma import BOX_LINES, LINE_BYTES, TmaProduct
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph
from cudnn_compile.ops.convolution import Convolution
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.passes.cost import expected_us
from cudnn_compile.rounding import ceil_div, round_up
from cudnn_compile.sizes import gcd, least, most, typical

_MOST_PRODUCTS = 2**31  # multiply-adds: about 5 µs of the tensor cores
_FEWEST_ROWS = 9  # fewer are streamed
_MOST_STAGES = 32
_MOST_HELD = 32  # results of a thread, whose other operands wait in registers
_PREFETCHED_BYTES = 128 << 10  # of each tile of B
_SHALLOW_STEPS = 3
_TRIED = 3
# Rates in a cycle, for the model. All the multiprocessors together get less from L2 than each would alone.
_BYTES_TO_ONE, _BYTES_TO_EACH, _BYTES_BETWEEN_BLOCKS, _PRODUCTS = 48, 36, 24, 2048
_CLUSTER_CYCLES = 700


@dataclass(frozen=True)
class _ClusterKernel(HopperKernel):
    @property
    def _shuffles_b(self) -> bool:
        return False

    @property
    def _width(self) -> int:
        return gcd(4, *(product.b.lines for product in self.branches))

    @property
    def _share(self) -> int:
        """The vectors of a tile that a block finishes."""
        return ceil_div(self._a_rows * self._columns // self._width, self.tiling.slices)

    @property
    def _count(self) -> int:
        return ceil_div(self._share, 128 * self.tiling.consumers)

    @property
    def is_sensible(self) -> bool:
        tiling, first = self.tiling, self._first
        sums = tiling.bn // 2 * (2 if promotes(self.work, first, tiling) else 1)
        held = self._count * self._width * first.sides
        has_room = held <= _MOST_HELD and sums + held <= (128 if tiling.consumers == 1 else 80)
        return (
            has_room and tiling.bm < first.a.lines + 64 and tiling.slices == usable_slices(first.steps, tiling.slices)
        )

    @cached_property
    def cycles(self) -> float:
        return band_average(self._cycles_at, self._scheduler.count, self._first.steps)

    @property
    def typical_cycles(self) -> float:
        return self._cycles_at(typical(self._scheduler.count), typical(self._first.steps))

    def _cycles_at(self, blocks: int, all_steps: int) -> float:
        tiling, multiprocessors = self.tiling, self.work.device.multiprocessors
        usable = multiprocessors if tiling.slices <= 2 else multiprocessors // 16 * 16 or multiprocessors
        waves, steps = ceil_div(blocks, usable), ceil_div(all_steps, tiling.slices)
        loading = self._stage_bytes * max(waves / _BYTES_TO_ONE, blocks / multiprocessors / _BYTES_TO_EACH)
        step = max(loading, waves * tiling.bm * max(tiling.bn, 32) * self._first.terms / _PRODUCTS)
        sums = self._a_rows * tiling.bn
        joining = _CLUSTER_CYCLES + 4 * sums / _BYTES_BETWEEN_BLOCKS if tiling.slices > 1 else 0
        return steps * step + waves * (joining + sums / 32 + sums / tiling.slices / 8)

    def _branch(self, source: KernelSource, branch: int, epilogue: Epilogue) -> str:
        """The epilogue's loads come before the main loop, which hides them."""
        product, scheduler, threads = self.branches[branch], self._scheduler, 128 * self.tiling.consumers
        across, count, width = self._columns // self._width, self._count, self._width
        own = variable("thread", threads) + vector_number(count) * threads
        number, vectors = scheduler.k_slice * self._share + own, self._a_rows * across
        is_own = own.within(self._share) & number.within(vectors)
        number = number.clamped(vectors)
        row, column = number // across, number % across * width
        m, n = scheduler.m * self.tiling.bm + row, scheduler.n(branch) * self._columns + column
        safe_m = row_to_read(m, product.a.lines, in_patches=product.a.in_patches)
        position = product.position(scheduler.batch, safe_m, n.clamped(product.b.lines))
        position, is_inside = within_domain(position, epilogue.program.domain)
        live = is_own & m.within(product.a.lines) & n.within(product.b.lines) & is_inside
        sums = [f"totals[{side}][u][e]" for side in range(product.sides)]
        tile = epilogue.tile(source, position, sums, count=count, width=width, live=live)
        fetch, store = tile.run_in_halves(epilogue.program.stores)
        return filled(
            "gemm/cluster_branch.cuh",
            fetch=fetch,
            store=store,
            sides=product.sides,
            count=count,
            width=width,
            columns=self._columns,
            place=row * (self.tiling.bn + 8) + column,
        )

    def generate(self) -> Generated:
        source, tiling, scheduler = KernelSource(), self.tiling, self._scheduler
        epilogues = [branch.epilogue() for branch in self.work.branches]
        barrier_bytes, unloaded_bytes = 16 * _MOST_STAGES, (tiling.bm - self._a_rows) * LINE_BYTES
        room = self.work.device.shared_memory // 2 - 1024 - ALIGNMENT - barrier_bytes - unloaded_bytes
        stages = min(ceil_div(most(scheduler.steps), tiling.slices), room // self._stage_bytes, _MOST_STAGES)
        used_bytes = max(stages * self._stage_bytes + unloaded_bytes, 4 * tiling.bm * (tiling.bn + 8))
        pipeline = self._pipeline_settings(source)
        launch = source.launch(
            "gemm/cluster",
            [epilogue.program for epilogue in epilogues],
            grid=scheduler.count,
            block=128 * tiling.consumers + 32,
            shared_bytes=ALIGNMENT + used_bytes + barrier_bytes,
            carveout=100,
            in_place=self.work.in_place(epilogues),
            **vars(tiling),
            cluster_attribute=cluster_attribute(tiling.slices),
            stages=stages,
            **pipeline,
            barriers_offset=used_bytes,
            tiles=scheduler.tiles_m * sum(scheduler.tiles_n),
            tiles_m=scheduler.tiles_m,
            branches=scheduler.by_branch([self._branch(source, *each) for each in enumerate(epilogues)]),
        )
        return Generated(f"{tiling}, {tiling.slices} slices" if tiling.slices > 1 else str(tiling), (launch,))


def _kernels(work: Contraction, branches: Sequence[TmaProduct], most_slices: int) -> Iterator[_ClusterKernel]:
    first = branches[0]
    granule = lcm(8 if first.b.along_k else BOX_LINES, *(product.b.run for product in branches)) * first.sides
    widest = round_up(max(most(product.b.lines) for product in branches) * first.sides, granule)
    for bn in sorted({min(round_up(each, granule), widest) for each in (16, 24, 32, 48, 64, 96, 128)}):
        prefetched = _PREFETCHED_BYTES // (bn * LINE_BYTES)
        for consumers in (1, 2):
            for slices in range(1, min(most_slices, least(first.steps)) + 1):
                tiling = Tiling(bn, consumers, slices=slices, prefetched_steps=prefetched)
                if (kernel := _ClusterKernel(work, branches, tiling)).is_sensible:
                    yield kernel


def _for_latency(work: Contraction, branches: Sequence[TmaProduct]) -> list[_ClusterKernel]:
    """None if K is so long that a cluster cannot share it out far enough."""
    best_by_slices: dict[int, _ClusterKernel] = {}  # the model is least sure of what a cluster costs
    for kernel in sorted(_kernels(work, branches, MOST_CLUSTERED), key=lambda each: each.cycles):
        best_by_slices.setdefault(kernel.tiling.slices, kernel)
    best = list(best_by_slices.values())[:_TRIED]
    hopeless = expected_us(work.region, work.device, 3) * work.device.clock_khz / 1000
    return [kernel for kernel in best if kernel.cycles <= 1.5 * best[0].cycles and kernel.typical_cycles <= hopeless]


@family(
    "cluster", slowdown=1.2, contractions=(Matmul, Convolution), fuses=("siblings",), needs=("wgmma",), reads_sizes=True
)
def _cluster(region: Graph, device: Device) -> Iterator[Generated]:
    work = Contraction.of(region, device)
    if not (branches := tma_branches(work)):
        return
    first, columns = branches[0], sum(product.b.lines * product.sides for product in branches)
    is_plain = first.a.tensor.dtype.is_16bit and not (first.a.scale or first.b.scale)
    if not is_plain or first.a.lines < _FEWEST_ROWS:
        return
    is_small = typical(first.batches * first.a.lines * columns * first.steps * first.terms) <= _MOST_PRODUCTS
    tiles = first.batches * ceil_div(first.a.lines, 128) * ceil_div(columns, 128)
    if is_small and typical(tiles) <= device.multiprocessors:
        yield from (kernel.generate() for kernel in _for_latency(work, branches))
    elif typical(first.steps) <= _SHALLOW_STEPS:
        # Its time is in the epilogue, for which many small blocks have more warps.
        whole = [each for each in _kernels(work, branches, most_slices=1) if each.tiling.bn <= 64]
        for consumers in (1, 2):
            alike = (each for each in whole if each.tiling.consumers == consumers)
            if best := min(alike, key=lambda each: each.cycles, default=None):
                yield replace(best.generate(), slowdown=1.4)
