"""Products on Hopper's tensor cores: TMA loaders, a WGMMA main loop, a persistent scheduler, and any epilogue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import lcm
from typing import Any, ClassVar

from cudnn_compile.backends.generated.codegen.index import ZERO, variable
from cudnn_compile.backends.generated.codegen.source import (
    KernelSource,
    cluster_attribute,
)
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.accumulators import Accumulators
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Epilogue
from cudnn_compile.backends.generated.gemm.hopper_tiling import Tiling, chain_steps, promotes, tilings
from cudnn_compile.backends.generated.gemm.scheduler import Scheduler
from cudnn_compile.backends.generated.gemm.tma import (
    BOX_LINES,
    LINE_BYTES,
    Box,
    Coordinates,
    TmaProduct,
    tma_product_of,
)
from cudnn_compile.backends.generated.gemm.wgmma import wgmma_atom
from cudnn_compile.devices import Device
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph
from cudnn_compile.ops.convolution import Convolution
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.plan.steps import KernelLaunch, TensorMap
from cudnn_compile.rounding import ceil_div, round_up
from cudnn_compile.sizes import least, most

ALIGNMENT = 1024  # of a stage, for the swizzle
_BAND_ROWS = 2048


@dataclass(frozen=True)
class HopperKernel:
    template: ClassVar[str] = "gemm/hopper"

    work: Contraction
    branches: Sequence[TmaProduct]
    tiling: Tiling

    @property
    def _first(self) -> TmaProduct:
        return self.branches[0]

    @property
    def _columns(self) -> int:
        """Of each side, in a tile."""
        return self.tiling.bn // self._first.sides

    @cached_property
    def _scheduler(self) -> Scheduler:
        first, tiling = self._first, self.tiling
        rows = tiling.bm * tiling.cluster
        tiles_n = tuple(ceil_div(product.b.lines, self._columns) for product in self.branches)
        tiles_m, band = ceil_div(first.a.lines, rows), max(1, _BAND_ROWS // rows)
        return Scheduler(tiles_m, tiles_n, first.batches, first.steps, tiling.slices, band, tiling.cluster)

    @property
    def _shuffles_b(self) -> bool:
        """Whether B's lines are loaded in the order that leaves each thread with runs of eight neighbouring columns."""
        can_shuffle = all(product.b.can_shuffle for product in self.branches) and self._columns % 32 == 0
        return can_shuffle and self._first.a.lines > 64 and not self._first.widens_a

    @property
    def _a_is_one_box(self) -> bool:
        return self._first.a.along_k and not self._first.a.in_patches

    @property
    def _a_rows(self) -> int:
        """A short A is loaded only as far as it goes. The rest of its slab feeds sums that nobody reads."""
        bm = self.tiling.bm
        return (
            min(bm, round_up(most(self._first.a.lines), 8)) if self._a_is_one_box and not self._first.widens_a else bm
        )

    @property
    def _a_line_bytes(self) -> int:
        return self._first.a.tensor.dtype.bytes_of(self._first.terms)

    @property
    def _stage_bytes(self) -> int:
        return self._a_rows * self._a_line_bytes + self.tiling.bn * LINE_BYTES

    def _boxes_of_a(self) -> tuple[int, int, TensorMap, Coordinates]:
        """How many there are, and the lines, descriptor and corner of the one numbered `box`."""
        a, scheduler = self._first.a, self._scheduler
        lines = self._a_rows if self._a_is_one_box else BOX_LINES
        count = self._a_rows // lines
        line = scheduler.m * self.tiling.bm + variable("box", count) * lines
        return count, lines, *a.locate(Box(lines, self._first.terms, scheduler.batch, line, scheduler.step))

    def boxes_of_a(self, source: KernelSource) -> str:
        count, lines, tiling, corner = self._boxes_of_a()
        place = f"box * {lines * self._a_line_bytes}, {', '.join(map(str, corner))}"
        return f"FOR(box, {count}) visit({source.tensor_map(self._first.a.tensor, tiling)}, {place});"

    def boxes_of_b(self, source: KernelSource, branch: int) -> str:
        """The blocks of a cluster each load a share of the boxes, for all of them."""
        product, scheduler, cluster = self.branches[branch], self._scheduler, self.tiling.cluster
        if self._shuffles_b:
            per_side = 4
        elif product.b.along_k:
            per_side = lcm(cluster, product.sides) // product.sides
        else:
            per_side = self._columns // BOX_LINES
        lines, own = self._columns // per_side, per_side * product.sides // cluster
        number = variable("rank", cluster) * own + variable("box", own)
        box = Box(lines, product.terms, scheduler.batch, scheduler.n(branch) * self._columns, scheduler.step)
        if self._shuffles_b:
            box = box._replace(shuffled_part=number % per_side)
        else:
            box = box._replace(line=box.line + number % per_side * lines)
        tiling, corner = product.b.locate(box)
        *earlier, last = (source.tensor_map(tensor, tiling) for tensor in (product.b.tensor, *product.other_sides))
        choices = "".join(f"{number // per_side} == {side} ? {name} : " for side, name in enumerate(earlier))
        offset = self._a_rows * self._a_line_bytes + number * lines * LINE_BYTES
        return f"FOR(box, {own}) visit({choices}{last}, {offset}, {', '.join(map(str, corner))});"

    def _main_loop(self) -> tuple[str, str]:
        """Its type, and the declarations that it needs."""
        product, tiling = self._first, self.tiling
        a, b = product.a, product.b
        a_type, b_type = b.tensor.dtype if product.widens_a else a.tensor.dtype, b.tensor.dtype
        declarations = wgmma_atom(
            tiling.bn, a_type, b_type, a_in_registers=product.widens_a, a_along_k=a.along_k, b_along_k=b.along_k
        )
        a_operand, b_operand = (f"SharedOperand<{int(each.along_k)}>" for each in (a, b))
        if a.tensor.dtype is DType.INT4:
            a_operand, declarations = f"UnpackedOperand<{a_type.cuda}>", f'#include "wgmma_int4.cuh"\n{declarations}'
        elif product.widens_a:
            a_operand = f"WidenedOperand<{a_type.cuda}, {a.tensor.dtype.cuda}, {int(a.along_k)}>"
        common = f"Atom, {a_operand}, {b_operand}, {self._a_rows * self._a_line_bytes}, SLABS"
        is_promoted = promotes(self.work, product, tiling)
        if tiling.stepwise:
            return f"StepwiseLoop<{common}, {int(is_promoted)}>", declarations
        if product.chains:
            return f"PipelinedLoop<{common}, {product.chains[0]}>", declarations + product.chains[1]
        chains = f"EvenChains<{chain_steps(self.work, product)}>" if is_promoted else "OneChain"
        return f"PipelinedLoop<{common}, {chains}>", declarations

    def _pipeline_settings(self, source: KernelSource) -> dict[str, Any]:
        """Those of the loaders and the main loop."""
        (main_loop, declarations), branches = self._main_loop(), range(len(self.branches))
        return {
            "scheduler": self._scheduler,
            "stage_bytes": self._stage_bytes,
            "main_loop": main_loop,
            "declarations": declarations,
            "boxes_of_a": self.boxes_of_a(source),
            "a_divides": any(coordinate.divides_at_run_time for coordinate in self._boxes_of_a()[-1]),
            "boxes_of_b": self._scheduler.by_branch([self.boxes_of_b(source, branch) for branch in branches]),
            "prefetch_descriptors": " ".join(f"tma_prefetch_descriptor({name});" for name in source.tensor_maps),
        }

    def _accumulators(self, branch: int) -> Accumulators:
        product, tiling, scheduler = self.branches[branch], self.tiling, self._scheduler
        warpgroup_row = variable("first_slab", tiling.bm // 64 - tiling.slabs + 1) * 64
        return Accumulators(
            m=product.a.lines,
            n=product.b.lines,
            position=product.position,
            batch=scheduler.batch,
            first_row=scheduler.m * tiling.bm + warpgroup_row + variable("warp_in_group", 4) * 16,
            first_column=scheduler.n(branch) * self._columns,
            slabs=tiling.slabs,
            slab_step=64,
            columns=self._columns,
            k_slice=scheduler.k_slice,
            order="paired_rows" if product.widens_a else "shuffled" if self._shuffles_b else "natural",
            may_overhang=product.a.in_patches,
        )

    def further_settings(self, source: KernelSource) -> dict[str, Any]:
        """Those that a subclass, or its template, has otherwise."""
        return {"tile": "scheduler.at(number, rank)"}

    def finish(self, source: KernelSource, accumulators: Accumulators, epilogue: Epilogue) -> str:
        """What a consumer does with the finished sums of a tile."""
        return accumulators.finish(source, epilogue)

    def _launch(self, epilogues: list[Epilogue]) -> KernelLaunch:
        source, first, tiling, scheduler = KernelSource(), self._first, self.tiling, self._scheduler
        spare_bytes = ALIGNMENT + (tiling.bm - self._a_rows) * LINE_BYTES
        room = int(self.work.device.shared_memory * tiling.shared_share) - 1024 - spare_bytes
        stages = max(2, min(room // self._stage_bytes, 32))
        pipeline = self._pipeline_settings(source)
        endings = [(self._accumulators(branch), epilogue) for branch, epilogue in enumerate(epilogues)]
        scales = endings[0][0].scales(source, first.a.scale, first.b.scale, scheduler.step * first.terms)
        clusters = min(scheduler.count, self.work.device.multiprocessors // tiling.cluster)
        return source.launch(
            self.template,
            [epilogue.program for epilogue in epilogues],
            grid=clusters * tiling.cluster,
            block=128 * (tiling.consumers + 1),
            shared_bytes=stages * self._stage_bytes + spare_bytes,
            in_place=self.work.in_place(epilogues),
            **vars(tiling),
            **self.further_settings(source),
            cluster_attribute=cluster_attribute(tiling.cluster),
            may_idle=least(scheduler.count - clusters) < 0,
            stages=stages,
            **pipeline,
            weights="a" if first.widens_a else "b",
            scales=f"const u32 tile_n = tile.n;\n{scales}",
            prefetch=scheduler.by_branch([sums.prefetch(source, epilogue) for sums, epilogue in endings]),
            epilogue=scheduler.by_branch([self.finish(source, sums, epilogue) for sums, epilogue in endings]),
        )

    def generate(self) -> Generated:
        position = self._first.position(ZERO, ZERO, ZERO)
        if self._first.widens_a:  # partial sums lie along the rows too
            position[-2:] = reversed(position[-2:])
        return self.work.generate(str(self.tiling), self.tiling.slices, position, self._launch)


def tma_branches(work: Contraction) -> list[TmaProduct]:
    """The product of each branch, if one main loop can take them all."""
    branches = [] if work.has_scaled_siblings else list(filter(None, map(tma_product_of, work.branches)))
    are_alike = len(branches) == len(work.branches) and len({product.b.along_k for product in branches}) == 1
    return branches if are_alike else []


def hopper_kernels(work: Contraction) -> Iterator[Generated]:
    if branches := tma_branches(work):
        for tiling in tilings(work, branches):
            yield HopperKernel(work, branches, tiling).generate()


@family(
    "hopper", slowdown=1.15, contractions=(Matmul, Convolution), fuses=("siblings",), needs=("wgmma",), reads_sizes=True
)
def _hopper(region: Graph, device: Device) -> Iterator[Generated]:
    return hopper_kernels(Contraction.of(region, device))
