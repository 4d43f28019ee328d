"""The product with few rows whose weights are INT4, have 8 bits or have scales for blocks along K.

Beside such weights A is large, so a block takes far more lines of B than in `thin`, and keeps A in shared memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import gcd

from cudnn_compile.backends.generated.codegen.index import ZERO, Index, unrolled, variable
from cudnn_compile.backends.generated.codegen.source import KernelSource, carveout_for, filled
from cudnn_compile.backends.generated.codegen.tile import vector_number
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Epilogue
from cudnn_compile.backends.generated.gemm.product import Operand, Product, Reader, product_of
from cudnn_compile.backends.generated.gemm.scheduler import Scheduler
from cudnn_compile.backends.generated.gemm.stream_tiling import StreamModel, StreamTiling
from cudnn_compile.devices import Device
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import varies

MOST_ROWS = 32
_LANE = variable("lane", 32)


def _chunk_terms(operand: Operand) -> int:
    """The elements in 16 bytes."""
    return 16 * 8 // operand.tensor.dtype.bytes_of(8)


@dataclass(frozen=True)
class _StreamKernel:
    model: StreamModel
    dtype: DType
    tiling: StreamTiling

    @cached_property
    def _scheduler(self) -> Scheduler:
        return self.model.scheduler(self.tiling.lines, self.tiling.terms, self.tiling.slices)

    @property
    def _threads(self) -> int:
        return 32 * self.tiling.warps

    @property
    def _octets(self) -> int:
        return ceil_div(self.model.rows, 8)

    @cached_property
    def _group(self) -> int:
        """The terms that share their scales."""
        first = self.model.first
        scales = (operand.scale for operand in (first.a, first.b) if operand.scale)
        return gcd(self.tiling.terms, *(scale.terms for scale in scales if scale.terms < first.k))

    def _line(self, branch: int, slab: Index, half: Index) -> Index:
        """That of B which one of the thread's sums is for, within its side."""
        in_tile = (slab * self.tiling.warps + variable("warp", self.tiling.warps)) * 16 + half * 8 + _LANE // 4
        return self._scheduler.n(branch) * self.tiling.lines + in_tile

    def _row(self, octet: Index, second: Index) -> Index:
        return octet * 8 + _LANE % 4 * 2 + second

    def _copies(self, source: KernelSource, operand: Operand, into: str, first_line: Index, lines: range) -> str:
        """Starts a step's copies of the operand's lines from `first_line` on, to those `lines` of a stage."""
        terms = _chunk_terms(operand)
        row_chunks = self.tiling.terms // terms
        chunks = len(lines) * row_chunks
        count = ceil_div(chunks, self._threads)
        number = variable("threadIdx.x", self._threads) + unrolled("i", count) * self._threads
        line, term = first_line + number // row_chunks, self._scheduler.step * self.tiling.terms
        term += number % row_chunks * terms
        inside = line.within(operand.lines) & term.within(self.model.first.k)
        target = f"MainLoop::{into}(stage).chunk({number // row_chunks + lines.start}, {number % row_chunks})"
        address = source.address(operand.at(self._scheduler.batch, line, term))
        return f"FOR(i, {count}) if ({number.within(chunks)}) cp_async({target}, {address}, {inside});"

    def _scales(self, source: KernelSource, branch: int) -> dict[str, str]:
        """The settings of stream_branch.cuh that declare, load and apply the scales."""
        sides, slabs, groups = self.model.branches[branch], self.tiling.slabs, self.tiling.terms // self._group
        a, outer, inner = sides[0].a, unrolled("j", max(slabs, self._octets)), unrolled("h", 2)
        term = (self._scheduler.step * self.tiling.terms + unrolled("group", groups) * self._group).clamped(sides[0].k)
        members, loads, factors, offset = [], [], [], "0"

        def load(read: Reader, line: Index, member: str, first: int, count: int) -> None:
            scale = source.stored(read(self._scheduler.batch, line, term))
            loads.append(
                f"FOR(group, {groups}) FOR(j, {count}) FOR(h, 2) found.{member}[group][{first} + j][h] = {scale};"
            )

        if a.scale:
            members.append(f"{a.scale.tensor.dtype.cuda} a[{groups}][{self._octets}][2];")
            load(a.scale.at, self._row(outer, inner).clamped(a.lines), "a", 0, self._octets)
            factors.append("widen(scales.a[group][octet][i % 2])")
        if scale := sides[0].b.scale:
            members.append(f"{scale.tensor.dtype.cuda} b[{groups}][{len(sides) * slabs}][2];")
            for number, side in enumerate(sides):
                assert side.b.scale
                line = self._line(branch, unrolled("j", slabs), inner).clamped(side.b.lines)
                load(side.b.scale.at, line, "b", number * slabs, slabs)
                if side.b.scale.offset:
                    load(side.b.scale.offset, line, "offsets", number * slabs, slabs)
            factors.append("widen(scales.b[group][slab][i / 2])")
            if scale.offset:
                stored = scale.offset(ZERO, ZERO, ZERO).tensor.dtype
                members.append(f"{stored.cuda} offsets[{groups}][{len(sides) * slabs}][2];")
                offset = "(float)widen(scales.offsets[group][slab][i / 2])"
                offset = f"-{offset} * {factors[-1]}" if scale.is_zero_point else offset
        return {
            "scale_members": " ".join(members),
            "load_scales": "\n".join(loads),
            "factor": " * ".join(factors) or "1",
            "offset": offset,
        }

    def _prefetch(self, source: KernelSource, branch: int) -> str:
        """The blocks of the first wave ask for their first two steps."""
        scheduler, tiling, k = self._scheduler, self.tiling, self.model.first.k
        last_slice_terms = k - (tiling.slices - 1) * ceil_div(scheduler.steps, tiling.slices) * tiling.terms
        term = variable("tile.first_step", scheduler.steps) * tiling.terms
        line, requests = scheduler.n(branch) * tiling.lines + variable("threadIdx.x", self._threads), []
        for side in self.model.branches[branch]:
            size = side.b.tensor.dtype.bytes_of(min(last_slice_terms, 2 * tiling.terms))
            requests.append(f"prefetch_run({source.address(side.b.at(scheduler.batch, line, term))}, {size});")
        first_wave = tiling.resident * self.model.work.device.multiprocessors
        is_asking = f"blockIdx.x < {first_wave} && threadIdx.x < {tiling.lines} && {line.within(side.b.lines)}"
        return f"if ({is_asking}) {{ {' '.join(requests)} }}"

    def _epilogue(self, source: KernelSource, branch: int, epilogue: Epilogue) -> str:
        product, scheduler, slabs = self.model.branches[branch][0], self._scheduler, self.tiling.slabs
        count = slabs * self._octets * 4
        number = vector_number(count)
        slab, octet = number // (4 * self._octets), number // 4 % self._octets
        row, line = self._row(octet, number % 2), self._line(branch, slab, number // 2 % 2)
        position = product.position(scheduler.batch, row.clamped(product.a.lines), line.clamped(product.b.lines))
        live = row.within(product.a.lines) & line.within(product.b.lines)
        sums = [f"loop.totals[{slab + side * slabs}][{octet}][{number % 4}]" for side in range(self.model.sides)]
        tile = epilogue.tile(source, position, sums, count=count, live=live, k_slice=scheduler.k_slice)
        return tile.run(epilogue.program.stores)

    def _branch(self, source: KernelSource, branch: int, epilogue: Epilogue) -> str:
        sides, lines = self.model.branches[branch], self.tiling.lines
        copies = [self._copies(source, sides[0].a, "a_of", ZERO, range(self.model.rows))]
        for number, side in enumerate(sides):
            own = range(number * lines, (number + 1) * lines)
            copies.append(self._copies(source, side.b, "b_of", self._scheduler.n(branch) * lines, own))
        return filled(
            "gemm/stream_branch.cuh",
            fetch="\n".join(copies),
            **self._scales(source, branch),
            prefetch=self._prefetch(source, branch),
            epilogue=self._epilogue(source, branch, epilogue),
        )

    def _launch(self, epilogues: list[Epilogue]) -> KernelLaunch:
        source, work, first, tiling = KernelSource(), self.model.work, self.model.first, self.tiling
        types = (dtype.cuda for dtype in (self.dtype, first.a.tensor.dtype, first.b.tensor.dtype))
        sizes = self.model.rows, tiling.warps, tiling.slabs * self.model.sides, tiling.terms, self._group, tiling.stages
        has_offsets = bool(first.b.scale and first.b.scale.offset)
        shared_bytes = tiling.stages * self.model.stage_bytes(tiling.lines, tiling.terms)
        return source.launch(
            "gemm/stream",
            [epilogue.program for epilogue in epilogues],
            grid=self._scheduler.count,
            block=self._threads,
            shared_bytes=shared_bytes,
            carveout=carveout_for(work.device, shared_bytes + work.static_shared_bytes, tiling.resident),
            in_place=work.in_place(epilogues),
            main_loop=f"StreamLoop<{', '.join(map(str, (*types, *sizes, int(has_offsets))))}>",
            resident=tiling.resident,
            tile=work.declare_tile(source, self._scheduler, tiling.terms),
            branches=self._scheduler.by_branch([self._branch(source, *each) for each in enumerate(epilogues)]),
        )

    def generate(self) -> Generated:
        tiling, position = self.tiling, self.model.first.position(ZERO, ZERO, ZERO)
        configuration = f"{tiling.lines} lines, {tiling.warps} warps, {tiling.stages} stages of {tiling.terms} terms"
        return self.model.work.generate(configuration, tiling.slices, position, self._launch)


def _is_streamable(product: Product, operand: Operand) -> bool:
    terms = _chunk_terms(operand)
    return (
        not varies(product.k) and product.k % terms == 0 and product.lies_in_chunks(operand, along_k=True, chunk=terms)
    )


def stream_kernels(work: Contraction) -> Iterator[Generated]:
    branches = [[product_of(side) for side in branch.sides] for branch in work.branches]
    first = branches[0][0]
    dtype = work.tensor_core_type(first.a.tensor, first.b.tensor)
    if dtype is None or first.a.lines > MOST_ROWS or first.a.tensor.dtype is DType.INT4:
        return
    if _is_streamable(first, first.a) and all(_is_streamable(side, side.b) for sides in branches for side in sides):
        model = StreamModel(work, branches)
        yield from (_StreamKernel(model, dtype, tiling).generate() for tiling in model.best())


@family("stream", slowdown=1.1, contractions=(Matmul,), fuses=("siblings", "offsets"), needs=("mma",), reads_sizes=True)
def _stream(region: Graph, device: Device) -> Iterator[Generated]:
    work = Contraction.of(region, device)
    if product_of(work).b.tensor.dtype.size == 1:
        yield from stream_kernels(work)
