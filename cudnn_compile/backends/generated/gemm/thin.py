"""The product with few rows, as at decode time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd

from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import Generated, KernelSource, carveout_for, filled
from cudnn_compile.backends.generated.codegen.tile import ThreadTile
from cudnn_compile.backends.generated.codegen.values import Value
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Position
from cudnn_compile.backends.generated.gemm.matrices import Matrices, Side
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div, round_up

MOST_ROWS = 32


@dataclass(frozen=True)
class Share:
    """The settings of gemm_thin.cu."""

    warps: int
    lines: int
    deep: int
    resident: int  # blocks on a multiprocessor


def _runs_along(side: Side, k: int, run: int) -> bool:
    """Whether each line is whole, aligned runs of so many elements."""
    return (
        side.k_stride == 1
        and side.tensor.alignment >= 16
        and gcd(k, *side.line_strides, *side.batch_strides) % run == 0
    )


def _runs_across(side: Side, run: int) -> bool:
    dense = side.line_stride == 1 and side.tensor.alignment >= 16
    return dense and gcd(side.lines, side.k_stride, *side.batch_strides) % run == 0


def _step(b: Side, lines: int, deep: int) -> int:
    """The terms that a warp takes at a time."""
    run = 16 // b.tensor.dtype.size
    return deep * (4 * run if b.k_stride == 1 else 32 * run // lines)


def thin_gemm(work: Contraction, matrices: Matrices, share: Share) -> Generated:
    a, b, twin = matrices.a, matrices.b, work.twin_operand
    along, step = b.k_stride == 1, _step(b, share.lines, share.deep)
    tensor_cores = along and work.is_16bit_product(a.tensor, b.tensor)
    threads, lines = 32 * share.warps, share.lines // (2 if twin else 1)
    blocks = ceil_div(b.lines, lines) * matrices.batches
    at_once = work.device.multiprocessors * (1 if along else share.resident)
    slices = work.affordable(max(1, min(at_once // blocks, matrices.k // (2 * share.warps * step))))
    count = ceil_div(a.lines * lines, threads)
    gathered_rows = round_up(a.lines, 8 if tensor_cores else 1)
    gathered_bytes = (8 if work.sum_type == "double" else 4) * share.warps * gathered_rows * (share.lines + 1)
    shared_bytes = round_up(gathered_bytes, 16) + (work.prologue.held.nbytes if work.prologue else 0)
    walk = filled(
        "gemm/thin_along.cuh" if along else "gemm/thin_across.cuh",
        tensor_cores=int(tensor_cores),
        type=b.tensor.dtype.cuda,
        a_k_stride=a.k_stride,
        b_k_stride=b.k_stride,
        a_in_runs=_runs_along(a, matrices.k, share.deep),
    )

    def kernel(program: Program, result: Value, outer: Position) -> KernelLaunch:
        source, whole, declarations, prologue = KernelSource(), program, "", ""
        if work.prologue:
            declarations, prologue = work.prologue.code(source, share.warps)
            first = work.prologue.program
            whole = Program(first.stores + program.stores, quick=first.quick and program.quick)
        m, n = "(threadIdx.x + u * THREADS) / WIDE", "first_n + (threadIdx.x + u * THREADS) % WIDE"
        position = outer + matrices.position(f"({m} < M ? {m} : 0)", f"({n} < N ? {n} : 0)")
        known = {result: "results[0][u]", work.twin_result: "results[1][u]"}
        tile = ThreadTile(source, program.domain, position, count, 1, f"{m} < M && {n} < N", known)
        return source.launch(
            "gemm/thin",
            whole,
            grid=blocks * slices,
            block=threads,
            shared_bytes=shared_bytes,
            carveout=carveout_for(work.device, shared_bytes, share.resident),
            in_place=work.in_place(program),
            **vars(share),
            a_type=a.tensor.dtype.cuda,
            b_type=b.tensor.dtype.cuda,
            sum_type=work.sum_type,
            step=step,
            gathered_rows=gathered_rows,
            walk=walk,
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


def _forms(work: Contraction, matrices: Matrices) -> list[tuple[int, int]]:
    """The lines and depths to try."""
    a, b = matrices.a, matrices.b
    run, rows = 16 // b.tensor.dtype.size, a.lines
    along = _runs_along(a, matrices.k, run) and _runs_along(b, matrices.k, run)
    if along and work.is_16bit_product(a.tensor, b.tensor):
        return [(16, 4), (32, 2)] * (rows <= MOST_ROWS)
    # The ordinary arithmetic units keep up with memory for so many rows; with more, a thread has room for fewer loads.
    most = {2: 8, 4: 16, 8: 2}.get(run, 0)
    if work.twin_operand or work.sum_type not in ("float", "double") or not b.tensor.dtype.is_float:
        return []
    if along and rows <= 2 * most:
        return [(16, 4), (32, 2)] if 2 * rows <= most else [(16, 2), (32, 1)] if rows <= most else [(16, 2)]
    deep = 8 if rows * run <= 16 else 4
    return [(32 * run, deep), (8 * run, deep)] * (rows <= most and b.k_stride > 1 and _runs_across(b, run))


def thin_gemms(work: Contraction, matrices: Matrices) -> Iterator[Generated]:
    a, b = matrices.a, matrices.b
    crowded = not work.is_16bit_product(a.tensor, b.tensor) and a.lines * b.tensor.dtype.size > 64  # with sums
    for lines, deep in _forms(work, matrices):
        blocks = ceil_div(b.lines * (2 if work.twin_operand else 1), lines) * matrices.batches
        # A second wave that leaves most of the GPU idle costs more than smaller blocks that all fit in one.
        each = ceil_div(blocks, work.device.multiprocessors)
        for resident in dict.fromkeys((each if each <= 4 else 2, 2)):
            warps = min((8 if crowded else 16) // resident, ceil_div(matrices.k, _step(b, lines, deep)))
            found = thin_gemm(work, matrices, Share(warps, lines, deep, resident))
            if found.launches[0].shared_bytes <= work.device.shared_memory:
                yield found
