"""The 16-bit product with few rows, as at decode time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd

from cudnn_compile.kernels.contraction import Contraction, Position
from cudnn_compile.kernels.matrices import Matrices, Side
from cudnn_compile.kernels.program import Program
from cudnn_compile.kernels.source import Generated, Source, carveout_for
from cudnn_compile.kernels.tile import Tile
from cudnn_compile.kernels.values import Value
from cudnn_compile.rounding import ceil_div, round_up
from cudnn_compile.steps import KernelLaunch

_MOST_ROWS = 32


@dataclass(frozen=True)
class Share:
    """The settings of gemm_thin.cu."""

    warps: int
    groups: int
    deep: int
    resident: int  # blocks on a multiprocessor


def _streams(side: Side) -> bool:
    return side.k_stride == 1 and side.tensor.alignment >= 16 and gcd(*side.line_strides, *side.batch_strides) % 8 == 0


def thin_gemm(work: Contraction, matrices: Matrices, share: Share) -> Generated:
    a, b, twin = matrices.a, matrices.b, work.twin_operand
    threads, lines = 32 * share.warps, 16 * share.groups // (2 if twin else 1)
    blocks = ceil_div(b.lines, lines) * matrices.batches
    slices = work.affordable(
        max(1, min(work.device.multiprocessors // blocks, matrices.k // (2 * threads * share.deep)))
    )
    count = ceil_div(a.lines * lines, threads)
    gathered_bytes = 4 * share.warps * round_up(a.lines, 8) * (16 * share.groups + 1)
    shared_bytes = gathered_bytes + (work.prologue.held.nbytes if work.prologue else 0)

    def kernel(program: Program, result: Value, outer: Position) -> KernelLaunch:
        source, whole, declarations, prologue = Source(), program, "", ""
        if work.prologue:
            declarations, prologue = work.prologue.code(source, share.warps)
            first = work.prologue.program
            whole = Program(first.stores + program.stores, quick=first.quick and program.quick)
        m, n = "(threadIdx.x + u * THREADS) / WIDE", "first_n + threadIdx.x % WIDE"
        position = outer + matrices.position(f"({m} < M ? {m} : 0)", f"({n} < N ? {n} : 0)")
        known = {result: "results[0][u]", work.twin_result: "results[1][u]"}
        tile = Tile(source, program.domain, position, count, 1, f"{m} < M && {n} < N", known)
        return source.launch(
            "gemm_thin",
            whole,
            grid=blocks * slices,
            block=threads,
            shared_bytes=shared_bytes,
            carveout=carveout_for(work.device, shared_bytes, share.resident),
            in_place=work.in_place(program),
            **vars(share),
            type=a.tensor.dtype.cuda,
            m=a.lines,
            n=b.lines,
            k=matrices.k,
            slices=slices,
            count=count,
            first_wave=share.resident * work.device.multiprocessors,
            a_line=a.line(source, "m", matrices.batch_dim),
            b_line=b.line(source, "n", matrices.batch_dim),
            twin_line=replace(b, tensor=twin or b.tensor).line(source, "n", matrices.batch_dim),
            wide=lines,
            declarations=declarations,
            prologue=prologue,
            fetch=tile.fetch(store.value for store in program.stores),
            epilogue=tile.store(program.stores),
        )

    engine = f"thin {lines} lines, {share.warps} warps, {share.deep} deep"
    return work.tiled(engine, slices, matrices.batch_axes + a.axes + b.axes, kernel)


def thin_gemms(work: Contraction, matrices: Matrices) -> Iterator[Generated]:
    a, b = matrices.a, matrices.b
    alike = work.is_16bit_product(a.tensor, b.tensor)
    if alike and a.lines <= _MOST_ROWS and matrices.k % 8 == 0 and _streams(a) and _streams(b):
        lines = b.lines * (2 if work.twin_operand else 1)
        for groups, deep in ((1, 4), (2, 2)):
            # A second wave that leaves most of the GPU idle costs more than smaller blocks that all fit in one.
            each = ceil_div(ceil_div(lines, 16 * groups) * matrices.batches, work.device.multiprocessors)
            for resident in dict.fromkeys((each if each <= 4 else 2, 2)):
                warps = min(16 // resident, ceil_div(matrices.k, 32 * deep))
                yield thin_gemm(work, matrices, Share(warps, groups, deep, resident))
