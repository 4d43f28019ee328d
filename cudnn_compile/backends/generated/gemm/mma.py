"""Products and convolutions on mma.sync, which every GPU from Ampere on has."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from cudnn_compile.backends.generated.codegen.index import ZERO, variable
from cudnn_compile.backends.generated.codegen.source import (
    KernelSource,
    filled,
    power_of_two_from,
)
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.accumulators import Accumulators
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Epilogue
from cudnn_compile.backends.generated.gemm.estimates import band_average
from cudnn_compile.backends.generated.gemm.mma_loader import Loader
from cudnn_compile.backends.generated.gemm.product import Product, product_of
from cudnn_compile.backends.generated.gemm.scheduler import Scheduler, usable_slices
from cudnn_compile.devices import Device
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph
from cudnn_compile.ops.convolution import Convolution
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.passes.cost import LAUNCH_US, floor_us
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div, round_up
from cudnn_compile.sizes import gcd, typical

_SLOWDOWN = 1.4  # over the floor, where mma.sync has the GPU's full rate

# A block's rows and columns, and its warps along each.
_SHAPES = (
    (128, 256, 2, 4),
    (256, 128, 4, 2),
    (128, 128, 2, 2),
    (128, 128, 2, 4),
    (256, 64, 4, 1),
    (128, 64, 2, 2),
    (64, 128, 2, 2),
    (64, 64, 2, 2),
    (128, 32, 4, 1),
    (32, 128, 1, 4),
    (32, 64, 2, 2),
    (128, 16, 4, 1),
    (16, 128, 1, 4),
)
_BAND_ROWS = 1024
_REGISTERS = 65536  # of a multiprocessor
_TRIED = 3


@dataclass(frozen=True)
class _Tiling:
    bm: int
    columns: int  # of each side
    warps_m: int
    warps_n: int
    bk: int
    stages: int
    resident: int  # blocks on a multiprocessor
    slices: int = 1

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n


@dataclass(frozen=True)
class _MmaKernel:
    work: Contraction
    branches: list[list[Product]]  # and in each, its sides
    dtype: DType

    @property
    def _first(self) -> Product:
        return self.branches[0][0]

    @property
    def _sides(self) -> int:
        return len(self.branches[0])

    @cached_property
    def _a_loader(self) -> Loader:
        return Loader.of(self._first, self._first.a)

    @cached_property
    def _b_loaders(self) -> list[list[Loader]]:
        return [[Loader.of(product, product.b) for product in sides] for sides in self.branches]

    @property
    def loaders(self) -> list[Loader]:
        return [self._a_loader, *(loader for sides in self._b_loaders for loader in sides)]

    @cached_property
    def _chain(self) -> int:
        """The terms after which sums are promoted to FLOAT totals, or 0 for never."""
        first = self._first
        lengths = [operand.scale.terms for operand in (first.a, first.b) if operand.scale]
        if (longest := self.work.longest_chain(first.k)) < first.k:
            lengths.append(longest)
        # A scale for all of K may have any length, but a chain is whole steps.
        return gcd(*(length if length < first.k else round_up(length, 64) for length in lengths))

    def _scheduler(self, tiling: _Tiling) -> Scheduler:
        first, steps = self._first, ceil_div(self._first.k, tiling.bk)
        tiles_n = tuple(ceil_div(sides[0].b.lines, tiling.columns) for sides in self.branches)
        tiles_m = ceil_div(first.a.lines, tiling.bm)
        return Scheduler(tiles_m, tiles_n, first.batches, steps, tiling.slices, _BAND_ROWS // tiling.bm)

    def _stage_bytes(self, bm: int, columns: int, bk: int) -> int:
        return 2 * bk * (bm + columns * self._sides)

    def _tiling(self, bm: int, bn: int, warps_m: int, warps_n: int) -> _Tiling | None:
        device, threads, columns = self.work.device, 32 * warps_m * warps_n, bn // power_of_two_from(self._sides)
        accumulators = bm * columns * self._sides // threads * (2 if self._chain else 1)
        in_chunks = all(loader.in_chunks for loader in self.loaders)
        most_accumulators = 128 if in_chunks or self._chain else 64
        if columns < 16 * warps_n or accumulators > most_accumulators:
            return None
        bk = 64 if in_chunks and self._first.k > 32 and self._chain % 64 == 0 else 32
        if 3 * self._stage_bytes(bm, columns, bk) > device.shared_memory - self.work.static_shared_bytes:
            bk = 32
        stage_bytes = self._stage_bytes(bm, columns, bk)
        registers = 256 if accumulators > 64 or not in_chunks else 168 if accumulators > 32 else 128
        resident = max(1, min(_REGISTERS // (registers * threads), device.shared_memory // (3 * stage_bytes + 1024)))
        room = device.shared_memory // resident - (1024 if resident > 1 else 0) - self.work.static_shared_bytes
        stages = min(4, room // stage_bytes)
        tiling = _Tiling(bm, columns, warps_m, warps_n, bk, stages, resident)
        scheduler = self._scheduler(tiling)
        at_once = min(resident, 2) * device.multiprocessors // typical(scheduler.count)
        slices = self.work.affordable(max(1, min(at_once, typical(self._first.k) // 512)))
        return replace(tiling, slices=usable_slices(scheduler.steps, slices))

    def _cost(self, tiling: _Tiling) -> float:
        return band_average(partial(self._cost_at, tiling), self._scheduler(tiling).count, self._first.k)

    def _cost_at(self, tiling: _Tiling, tiles: int, k: int) -> float:
        """In units of one multiply-add. A multiprocessor's tiles take turns on its tensor cores."""
        bm, bn = tiling.bm, tiling.columns * self._sides
        tiles_each = ceil_div(tiles, self.work.device.multiprocessors)
        from_shared_memory = 16 * (bm * tiling.warps_n + bn * tiling.warps_m)
        per_term: float = bm * bn + from_shared_memory + 32 * (bm + bn)
        if min(tiles_each, tiling.resident) * tiling.threads < 256:  # too few warps to hide each other's waits
            per_term *= 1.3
        second_launch = 4e6 if tiling.slices > 1 else 0
        return tiles_each * (k / tiling.slices * per_term + 200 * bm * bn) + second_launch

    def slowdown(self) -> float:
        first, features = self._first, self.work.device.features
        slowdown = _SLOWDOWN
        if "tma" in features and floor_us(self.work.region, self.work.device) >= LAUNCH_US:
            slowdown = 2.0  # from Hopper on, mma.sync cannot reach the full rate, which tiny products do not need
        if first.a.tensor.dtype.size == first.b.tensor.dtype.size == 1:
            slowdown *= 3.5 if "fp8_mma" in features else 1.7  # it widens both, and the floor may have FP8's rate
        if not all(loader.in_chunks for loader in self.loaders):
            slowdown *= 2.5
            if first.batches > 1:  # the groups of a depthwise convolution fill one column of each tile
                slowdown *= max(1, 4 / min(typical(first.a.lines), typical(first.b.lines)))
        return slowdown

    def tilings(self) -> list[_Tiling]:
        return sorted(filter(None, (self._tiling(*shape) for shape in _SHAPES)), key=self._cost)[:_TRIED]

    def _branch(self, source: KernelSource, tiling: _Tiling, branch: int, epilogue: Epilogue) -> str:
        scheduler, product, b_loaders = self._scheduler(tiling), self.branches[branch][0], self._b_loaders[branch]
        tile_row, tile_column = scheduler.m * tiling.bm, scheduler.n(branch) * tiling.columns
        term, threads = scheduler.step * tiling.bk, tiling.threads
        a_corner, b_corner = (scheduler.batch, tile_row, term), (scheduler.batch, tile_column, term)
        loads = [self._a_loader.code(source, "MainLoop::a_of(stage)", (tiling.bm, tiling.bk), threads, a_corner)]
        for side, loader in enumerate(b_loaders):
            stage = f"MainLoop::b_of(stage, {side})"
            loads.append(loader.code(source, stage, (tiling.columns, tiling.bk), threads, b_corner))

        rows, columns = tiling.bm // tiling.warps_m, tiling.columns // tiling.warps_n
        warp = variable("warp", tiling.warps_m * tiling.warps_n)
        warp_row, warp_column = warp // tiling.warps_n * rows, warp % tiling.warps_n * columns
        accumulators = Accumulators(
            m=product.a.lines,
            n=product.b.lines,
            position=product.position,
            batch=scheduler.batch,
            first_row=tile_row + warp_row,
            first_column=tile_column + warp_column,
            slabs=rows // 16,
            slab_step=16,
            columns=columns,
            k_slice=scheduler.k_slice,
        )
        a = f"StageOperand<{tiling.bm}, {tiling.bk}, {int(self._a_loader.along_k)}>"
        b = f"StageOperand<{tiling.columns}, {tiling.bk}, {int(b_loaders[0].along_k)}>"
        settings = tiling.bk, tiling.stages, rows // 16, columns, self._sides, self._chain // tiling.bk
        return filled(
            "gemm/mma_branch.cuh",
            main_loop=f"MmaLoop<T, {a}, {b}, {', '.join(map(str, settings))}>",
            registers="\n".join(load.registers for load in loads),
            fetch="\n".join(load.fetch for load in loads),
            deliver="\n".join(load.deliver for load in loads),
            scales=accumulators.scales(source, product.a.scale, product.b.scale, term),
            first_row=warp_row,
            first_column=warp_column,
            epilogue=accumulators.finish(source, epilogue),
        )

    def generate(self, tiling: _Tiling) -> Generated:
        scheduler = self._scheduler(tiling)

        def kernel(epilogues: list[Epilogue]) -> KernelLaunch:
            source = KernelSource()
            branches = [self._branch(source, tiling, number, epilogue) for number, epilogue in enumerate(epilogues)]
            return source.launch(
                "gemm/mma",
                [epilogue.program for epilogue in epilogues],
                grid=scheduler.count,
                block=tiling.threads,
                shared_bytes=tiling.stages * self._stage_bytes(tiling.bm, tiling.columns, tiling.bk),
                in_place=self.work.in_place(epilogues),
                type=self.dtype.cuda,
                resident=tiling.resident,
                tile=self.work.declare_tile(source, scheduler, tiling.bk),
                branches=scheduler.by_branch(branches),
            )

        configuration = f"{tiling.bm}x{tiling.columns * self._sides}x{tiling.bk}, {tiling.threads // 32} warps"
        return self.work.generate(configuration, tiling.slices, self._first.position(ZERO, ZERO, ZERO), kernel)


def mma_kernels(work: Contraction) -> Iterator[Generated]:
    branches = [[product_of(side) for side in branch.sides] for branch in work.branches]
    first = branches[0][0]
    if (dtype := work.tensor_core_type(first.a.tensor, first.b.tensor)) and not work.has_scaled_siblings:
        kernel = _MmaKernel(work, branches, dtype)
        slowdown = kernel.slowdown()
        for tiling in kernel.tilings():
            yield replace(kernel.generate(tiling), slowdown=slowdown)


@family(
    "mma", slowdown=_SLOWDOWN, contractions=(Matmul, Convolution), fuses=("siblings",), needs=("mma",), reads_sizes=True
)
def _mma(region: Graph, device: Device) -> Iterator[Generated]:
    return mma_kernels(Contraction.of(region, device))
