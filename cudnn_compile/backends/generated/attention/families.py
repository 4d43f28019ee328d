"""The candidates for SDPA."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudnn_compile.backends.generated.attention.attention import (
    Attention,
    heads_per_group,
    row_warps,
    sum_dtype,
    tensors_by_port,
)
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.devices import Device
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph
from cudnn_compile.ops.attention import Sdpa, half_type, has_dense_rows
from cudnn_compile.rounding import ceil_div, round_up

_LARGEST_HEAD = 256  # that a warp's registers hold
_MOST_DECODE_ROWS = 64


class _Shape(NamedTuple):
    row_warps: int
    key_warps: int
    keys: int  # of a warp, in a tile
    resident: int  # blocks on a multiprocessor


@family("plain", slowdown=40, contractions=(Sdpa,))
def _plain(region: Graph, device: Device) -> Iterator[Generated]:
    work = Contraction.of(region, device, literal_types=True)
    wide, width = sum_dtype(work), work["V"].dim[3]
    bm, bn, tv = 16 * row_warps(work), 64, min(8, ceil_div(width, 16))
    shared_bytes = wide.size * ((16 + bn) * (bm + 4) + 16 * (bn + 4) + 256 * tv)
    weight_type = (half_type(tensors_by_port(work)) if wide is DType.FLOAT else None) or wide
    attention, copies = Attention(work, bm, bn, 2 * device.multiprocessors), ceil_div(width, 16 * tv)
    yield attention.generate("", "attention/plain", 256, shared_bytes, copies, tv=tv, weight_type=weight_type.cuda)


def _on_tensor_cores(work: Contraction, shapes: Sequence[_Shape]) -> Iterator[Generated]:
    dtype, d, dv = half_type(tensors_by_port(work)), work["Q"].dim[3], work["V"].dim[3]
    is_dense = all(has_dense_rows(work[port]) for port in "QKV")
    if not (dtype and is_dense and work.sum_type == "float" and max(d, dv) <= _LARGEST_HEAD):
        return
    padded_d, padded_dv = round_up(d, 32), round_up(dv, 16)
    k_pitch, v_pitch = padded_d | 32, padded_dv + 8
    for shape in shapes:
        blocks = shape.resident * work.device.multiprocessors
        attention = Attention(work, 16 * shape.row_warps, shape.key_warps * shape.keys, blocks)
        stages = 1 if attention.slices == attention.key_tiles else 2
        joining_bytes = 4 * shape.key_warps * attention.bm * (padded_dv + 10) if shape.key_warps > 1 else 0
        shared_bytes = max(2 * stages * attention.bn * (k_pitch + v_pitch), joining_bytes)
        if shared_bytes <= work.device.shared_memory:
            yield attention.generate(
                f"{attention.bm}x{attention.bn}",
                "attention/flash",
                32 * shape.row_warps * shape.key_warps,
                shared_bytes,
                type=dtype.cuda,
                padded_d=padded_d,
                padded_dv=padded_dv,
                k_pitch=k_pitch,
                v_pitch=v_pitch,
                stages=stages,
            )


def _has_few_rows(work: Contraction) -> bool:
    return work["Q"].dim[2] * heads_per_group(work) <= _MOST_DECODE_ROWS


@family("decode", slowdown=1.2, contractions=(Sdpa,), needs=("mma",))
def _decode(region: Graph, device: Device) -> Iterator[Generated]:
    work = Contraction.of(region, device)
    if _has_few_rows(work):
        rows = row_warps(work)
        shapes = _Shape(rows, 8 // rows, 16, 1), _Shape(rows, 4 // rows, 16, 2), _Shape(rows, 1, 32, 4)
        yield from _on_tensor_cores(work, shapes)


@family("flash", slowdown=3, contractions=(Sdpa,), needs=("mma",))
def _flash(region: Graph, device: Device) -> Iterator[Generated]:
    work = Contraction.of(region, device)
    if not _has_few_rows(work):
        yield from _on_tensor_cores(work, (_Shape(4, 1, 64, 2), _Shape(8, 1, 64, 1), _Shape(4, 1, 32, 2)))
