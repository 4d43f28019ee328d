"""The product with few rows, as at decode time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import lcm

from cudnn_compile.backends.generated.codegen.index import ZERO, variable
from cudnn_compile.backends.generated.codegen.source import (
    KernelSource,
    carveout_for,
    filled,
    in_ranges,
)
from cudnn_compile.backends.generated.codegen.tile import vector_number
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Epilogue
from cudnn_compile.backends.generated.gemm.matrices import Matrices, Matrix, matrices_of
from cudnn_compile.devices import Device
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph
from cudnn_compile.ops.matmul import BlockScaledMatmul, Matmul
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div, round_up
from cudnn_compile.sizes import gcd, least, most, typical

_MOST_ROWS = 32
# The CUDA cores keep up with memory for so many rows, by the bytes of B's elements.
_MOST_SCALAR_ROWS = {8: 8, 4: 16, 2: 2}


@dataclass(frozen=True)
class Share:
    """The settings of thin.cu."""

    warps: int
    lines: int  # of B, of all its sides together, that a block takes
    deep: int  # the 16-byte loads that a thread has in flight on each line
    resident: int  # blocks on a multiprocessor
    at_once: bool = False  # whether its main loop is thin_few.cuh


def _runs_along(matrix: Matrix, k: int, run: int) -> bool:
    """Whether each line is whole, aligned runs of so many elements."""
    is_whole = gcd(k, *matrix.line_strides, *matrix.batch_strides) % run == 0
    return matrix.k_stride == 1 and matrix.tensor.alignment >= 16 and is_whole


def _runs_across(matrix: Matrix, run: int) -> bool:
    dense = matrix.line_stride == 1 and matrix.tensor.alignment >= 16
    return dense and gcd(matrix.lines, matrix.k_stride, *matrix.batch_strides) % run == 0


@dataclass(frozen=True)
class _Thin:
    work: Contraction
    branches: list[list[Matrices]]  # and in each, its sides

    @property
    def first(self) -> Matrices:
        return self.branches[0][0]

    @property
    def sides(self) -> int:
        return len(self.branches[0])

    @property
    def run(self) -> int:
        """B's elements in a 16-byte load."""
        return 16 // self.first.b.tensor.dtype.size

    @property
    def tensor_core_type(self) -> DType | None:
        a, b = self.first.a, self.first.b
        return self.work.tensor_core_type(a.tensor, b.tensor) if b.k_stride == 1 else None

    def _step(self, lines: int, deep: int) -> int:
        """The terms that a warp takes at a time."""
        return deep * (4 * self.run if self.first.b.k_stride == 1 else 32 * self.run // lines)

    def _blocks(self, lines: int) -> list[int]:
        """For each branch, in one batch."""
        return [ceil_div(sides[0].b.lines, lines // self.sides) for sides in self.branches]

    def _forms(self) -> list[tuple[int, int]]:
        """The lines and depths to try."""
        a, b, k, run = self.first.a, self.first.b, self.first.k, self.run
        operands = [a, *(side.b for sides in self.branches for side in sides)]
        along = all(_runs_along(operand, k, run) for operand in operands)
        if along and self.tensor_core_type:
            if a.lines > _MOST_ROWS:
                return []
            return [(16, 4), (32, 2)] if self.sides <= 2 else [(lcm(16, 8 * self.sides), 1)]
        row_limit = _MOST_SCALAR_ROWS.get(b.tensor.dtype.size, 0)
        if self.work.has_siblings or self.work.sum_type not in ("float", "double") or not b.tensor.dtype.is_float:
            return []
        if along and a.lines <= 2 * row_limit:  # with more rows, a thread has room for fewer loads
            if 2 * a.lines <= row_limit:
                return [(16, 4), (32, 2)]
            return [(16, 2), (32, 1)] if a.lines <= row_limit else [(16, 2)]
        if a.lines <= row_limit and b.k_stride > 1 and _runs_across(b, run):
            deep = 8 if a.lines * run <= 16 else 4
            return [(32 * run, deep), (8 * run, deep)]
        return []

    def shares(self) -> Iterator[Share]:
        a, b, k = self.first.a, self.first.b, typical(self.first.k)
        has_many_sums = not self.tensor_core_type and a.lines * b.tensor.dtype.size > 64
        for lines, deep in self._forms():
            # A second wave that leaves most of the GPU idle costs more than smaller blocks that all fit in one.
            each = ceil_div(typical(sum(self._blocks(lines)) * self.first.batches), self.work.device.multiprocessors)
            for resident in dict.fromkeys((each if each <= 4 else 2, 2)):
                warps = min((8 if has_many_sums else 16) // resident, ceil_div(k, self._step(lines, deep)))
                yield Share(warps, lines, deep, resident)
                is_short = k <= 2 * warps * self._step(lines, deep)  # so its time is mostly latency
                if is_short and self.tensor_core_type and a.lines <= 8 and b.tensor.dtype.is_16bit:
                    yield Share(warps, lines, deep, resident, at_once=True)

    def _b_line(self, source: KernelSource, share: Share) -> str:
        """The body of a function that gives the address of the block's `line` of B."""
        wide, batch = share.lines // self.sides, variable("batch", self.first.batches)
        ranges = []
        for blocks, sides in zip(self._blocks(share.lines), self.branches, strict=True):
            n = (variable("tile_n", blocks) * wide + variable("line", share.lines) % wide).clamped(sides[0].b.lines)
            *earlier, last = (source.address(side.b.at(batch, n)) for side in sides)
            choices = [f"line < {number * wide} ? {address} : " for number, address in enumerate(earlier, 1)]
            ranges.append((blocks, f"return {''.join(choices)}{last};"))
        return in_ranges("column_block", "tile_n", ranges)

    def _epilogue(
        self, source: KernelSource, share: Share, slices: int, count: int, epilogues: list[Epilogue]
    ) -> tuple[str, str]:
        """The code before the main loop, and after it. Each branch's operands are loaded early, in every block."""
        wide, threads, rows = share.lines // self.sides, 32 * share.warps, self.first.a.lines
        place = variable("threadIdx.x", threads) + vector_number(count) * threads
        sums = [f"results[{side}][u]" for side in range(self.sides)]
        early, ranges, first = "", [], 0
        column_block = variable("column_block", sum(self._blocks(share.lines)))
        for blocks, (matrices, *_), epilogue in zip(self._blocks(share.lines), self.branches, epilogues, strict=True):
            block, first = (column_block - first).clamped(blocks), first + blocks
            m, n, columns = place // wide, block * wide + place % wide, matrices.b.lines
            position = matrices.position(variable("batch", matrices.batches), m.clamped(rows), n.clamped(columns))
            live = m.within(rows) & n.within(columns)
            tile = epilogue.tile(source, position, sums, count=count, live=live, k_slice=variable("slice", slices))
            loads, rest = tile.run_in_halves(epilogue.program.stores)
            early += loads
            ranges.append((blocks, rest))
        return early, in_ranges("column_block", "tile_n", ranges)

    def generate(self, share: Share) -> Generated:
        work, first, tensor_core_type = self.work, self.first, self.tensor_core_type
        a, b, along = first.a, first.b, first.b.k_stride == 1
        step, threads, wide = self._step(share.lines, share.deep), 32 * share.warps, share.lines // self.sides
        column_blocks = sum(self._blocks(share.lines))
        blocks = column_blocks * first.batches
        at_once = work.device.multiprocessors * (1 if along else share.resident)
        slices = work.affordable(max(1, min(at_once // typical(blocks), typical(first.k) // (2 * share.warps * step))))
        count = ceil_div(most(a.lines) * wide, threads)
        gathered_rows = round_up(most(a.lines), 8 if tensor_core_type else 1)
        gathered_bytes = (8 if work.sum_type == "double" else 4) * share.warps * gathered_rows * (share.lines + 1)
        shared_bytes = round_up(gathered_bytes, 16) + (most(work.prologue.held.nbytes) if work.prologue else 0)
        main_loop = filled(
            "gemm/thin_few.cuh" if share.at_once else "gemm/thin_along.cuh" if along else "gemm/thin_across.cuh",
            tensor_cores=int(bool(tensor_core_type)),
            type=(tensor_core_type or b.tensor.dtype).cuda,
            a_is_held=bool(work.prologue),
            n=b.lines,
            a_k_stride=a.k_stride,
            b_k_stride=b.k_stride,
            a_in_runs=_runs_along(a, first.k, share.deep),
        )

        def kernel(epilogues: list[Epilogue]) -> KernelLaunch:
            source, programs = KernelSource(), [epilogue.program for epilogue in epilogues]
            declarations = prologue = ""
            if work.prologue:
                declarations, prologue = work.prologue.code(source, share.warps)
                programs.append(work.prologue.program)
            early_loads, epilogue = self._epilogue(source, share, slices, count, epilogues)
            return source.launch(
                "gemm/thin",
                programs,
                grid=blocks * slices,
                block=threads,
                shared_bytes=shared_bytes,
                carveout=carveout_for(work.device, shared_bytes, share.resident),
                in_place=work.in_place(epilogues),
                **vars(share),
                a_type=a.tensor.dtype.cuda,
                b_type=b.tensor.dtype.cuda,
                sum_type=work.sum_type,
                step=step,
                gathered_rows=gathered_rows,
                main_loop=main_loop,
                m=a.lines,
                most_m=most(a.lines),
                k=first.k,
                column_blocks=column_blocks,
                slices=slices,
                count=count,
                first_wave=share.resident * work.device.multiprocessors,
                a_line=source.address(a.at(variable("batch", first.batches), variable("m", a.lines))),
                b_line=self._b_line(source, share),
                wide=wide,
                always_fetches=share.at_once and slices == 1 and least(first.k) > (share.warps - 1) * step,
                declarations=declarations,
                prologue=prologue,
                early_loads=early_loads,
                epilogue=epilogue,
            )

        configuration = f"{wide} lines, {share.warps} warps, {share.deep} deep{', loaded at once' * share.at_once}"
        return work.generate(configuration, slices, first.position(ZERO, ZERO, ZERO), kernel)


@family("thin", slowdown=1.05, contractions=(Matmul,), fuses=("prologue", "siblings"), reads_sizes=True)
def _thin(region: Graph, device: Device) -> Iterator[Generated]:
    work = Contraction.of(region, device)
    if isinstance(work.node.op, BlockScaledMatmul) or DType.INT4 in (work["A"].dtype, work["B"].dtype):
        return
    thin = _Thin(work, [[matrices_of(side) for side in branch.sides] for branch in work.branches])
    for share in thin.shares():
        found = thin.generate(share)
        if found.launches[0].shared_bytes <= device.shared_memory:
            yield replace(found, slowdown=1.2 if thin.first.a.lines > 16 else None)
