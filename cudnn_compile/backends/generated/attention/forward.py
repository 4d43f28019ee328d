"""The kernels for SDPA and SDPA_FP8_FWD. None stores the scores: each keeps a running softmax over tiles of keys."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from cudnn_compile.backends.generated.attention.problem import PLAIN_KEYS, PLAIN_THREADS, Problem
from cudnn_compile.backends.generated.attention.tiling import Tiling, typical_rows
from cudnn_compile.backends.generated.codegen.source import (
    MOST_CLUSTERED,
    cluster_attribute,
    power_of_two_from,
)
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.devices import Device
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph
from cudnn_compile.ops.attention import Sdpa
from cudnn_compile.ops.attention_drafts import SdpaFp8Mend, SdpaMend
from cudnn_compile.ops.attention_extents import PAGE_TABLES
from cudnn_compile.rounding import ceil_div, round_up

_MOST_DECODE_ROWS = 64


def _row_warps(problem: Problem) -> int:
    """How many runs of 16 rows a block takes."""
    return min(4, power_of_two_from(ceil_div(typical_rows(problem), 16)))


@family("plain", slowdown=40, contractions=(Sdpa,), reads_sizes=True)
def _plain(region: Graph, device: Device) -> Iterator[Generated]:
    problem = Problem(Contraction.of(region, device, literal_types=True))
    if problem.is_computed:
        tiling = Tiling(problem, 16 * _row_warps(problem), PLAIN_KEYS, 2 * device.multiprocessors)
        tiles, shared_bytes, copies = problem.plain_tiles(tiling.bm, problem.tensors["V"].dim[3])
        yield tiling.generate("", "attention/plain", PLAIN_THREADS, shared_bytes, copies, tiles=tiles)


class _Shape(NamedTuple):
    row_warps: int
    key_warps: int
    keys: int  # of a warp, in a tile
    resident: int  # blocks on a multiprocessor


def _tilings(problem: Problem, shapes: Sequence[_Shape]) -> Iterator[tuple[_Shape, Tiling]]:
    """Each shape; and then in a cluster, if that has about enough slices and a thread for each result."""
    device = problem.work.device
    pairs = [
        (each, Tiling(problem, 16 * each.row_warps, each.key_warps * each.keys, each.resident * device.multiprocessors))
        for each in shapes
    ]
    yield from pairs
    for shape, apart in pairs:
        together, threads = replace(apart, in_cluster=True), 32 * shape.row_warps * shape.key_warps
        can_join = "tma" in device.features and shape.key_warps > 1 and apart.tiles_of_group == 1
        if can_join and 1 < apart.slices <= 2 * MOST_CLUSTERED and together.results <= together.slices * threads:
            yield shape, together


def _on_tensor_cores(problem: Problem, shapes: Sequence[_Shape]) -> Iterator[Generated]:
    if not (problem.suits_tensor_cores("QKV") or problem.suits_tf32_parts):
        return
    stored, device, extents = problem.tensors["Q"].dtype, problem.work.device, problem.extents
    piece = 16 // stored.size
    padded_d, padded_dv = round_up(problem.tensors["Q"].dim[3], 32), round_up(problem.tensors["V"].dim[3], 2 * piece)
    k_pitch, v_pitch = padded_d + piece if stored is DType.FLOAT else padded_d | 32, padded_dv + piece
    # Whether the first tile's address is known before anything is read.
    is_paged = not problem.tensors.keys().isdisjoint(PAGE_TABLES.values())
    is_fixed = not (is_paged or extents.queries.is_packed or extents.keys.is_packed or problem.op.left_bound)
    for shape, tiling in _tilings(problem, shapes):
        bn, stages = tiling.bn, 1 if tiling.slices == tiling.key_tiles else 2
        joining_bytes = 4 * shape.key_warps * tiling.bm * (padded_dv + 10) if shape.key_warps > 1 else 0
        joining_bytes += 16 * tiling.results if tiling.in_cluster else 0
        shared_bytes = max(stored.size * stages * bn * (k_pitch + v_pitch), joining_bytes)
        if shared_bytes < device.shared_memory:
            yield tiling.generate(
                f"{tiling.bm}x{bn}",
                "attention/flash",
                32 * shape.row_warps * shape.key_warps,
                shared_bytes,
                stored_type=stored.cuda,
                type=(DType.HALF if stored.is_fp8 else stored).cuda,
                padded_d=padded_d,
                padded_dv=padded_dv,
                k_pitch=k_pitch,
                v_pitch=v_pitch,
                stages=stages,
                in_cluster=tiling.in_cluster,
                most_elements=tiling.results,
                cluster_attribute=cluster_attribute(tiling.slices if tiling.in_cluster else 1),
                prefetches=is_fixed and tiling.slices > 1,
            )


@family("decode", slowdown=1.2, contractions=(Sdpa,), needs=("mma",), reads_sizes=True)
def _decode(region: Graph, device: Device) -> Iterator[Generated]:
    problem = Problem(Contraction.of(region, device))
    if not problem.mends and typical_rows(problem) <= _MOST_DECODE_ROWS:
        rows = _row_warps(problem)
        shapes = _Shape(rows, 8 // rows, 16, 1), _Shape(rows, 4 // rows, 16, 2), _Shape(rows, 1, 32, 4)
        yield from _on_tensor_cores(problem, shapes)


@family("flash", slowdown=3, contractions=(Sdpa,), needs=("mma",), reads_sizes=True)
def _flash(region: Graph, device: Device) -> Iterator[Generated]:
    problem = Problem(Contraction.of(region, device))
    if not problem.mends and typical_rows(problem) > _MOST_DECODE_ROWS:
        yield from _on_tensor_cores(problem, (_Shape(4, 1, 64, 2), _Shape(8, 1, 64, 1), _Shape(4, 1, 32, 2)))


@family("mend", slowdown=1, contractions=(SdpaMend, SdpaFp8Mend), needs=("mma",), reads_sizes=True)
def _mend(region: Graph, device: Device) -> Iterator[Generated]:
    """`flash`, in the shape of which most blocks fit on a multiprocessor: nearly all of them only check the draft."""
    yield from _on_tensor_cores(Problem(Contraction.of(region, device)), [_Shape(4, 1, 32, 2)])
