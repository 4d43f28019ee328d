"""The families of kernels for grouped products. They go by the names of those for MATMUL whose main loops they use."""

from collections.abc import Iterator
from dataclasses import replace

from cudnn_compile.backends.generated.codegen.source import power_of_two_from
from cudnn_compile.backends.generated.experts.grouped import GroupSums, RowTiles
from cudnn_compile.backends.generated.experts.hopper import hopper_kernels
from cudnn_compile.backends.generated.experts.hopper_wgrad import hopper_wgrad_kernels
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.mma import mma_kernels
from cudnn_compile.backends.generated.gemm.product import product_of
from cudnn_compile.backends.generated.gemm.simt import simt_gemm
from cudnn_compile.backends.generated.gemm.stream import MOST_ROWS, stream_kernels
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph
from cudnn_compile.ops.experts import GroupedMatmul, GroupedWgrad
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import typical


def _usual_rows(work: RowTiles) -> int:
    """Those of a group that has any, if the rows are spread evenly."""
    rows = typical(work.rows)
    return ceil_div(rows, min(rows, work["Offsets"].size))


def _work(region: Graph, device: Device, least: int, most: int, *, literal_types: bool = False) -> Contraction:
    """A tile has from `least` to `most` rows: if possible, enough for a group that is half as large again as usual."""
    if isinstance(region.contractions[0].op, GroupedWgrad):
        return GroupSums.of(region, device, literal_types=literal_types)
    work = RowTiles.of(region, device, literal_types=literal_types)
    wanted = power_of_two_from(min(work.rows, ceil_div(3 * _usual_rows(work), 2)))
    return replace(work, tile_rows=max(least, min(wanted, most)))


@family("plain", slowdown=40, contractions=(GroupedMatmul, GroupedWgrad), reads_sizes=True)
def _plain(region: Graph, device: Device) -> Iterator[Generated]:
    work = _work(region, device, 16, 64, literal_types=True)
    yield simt_gemm(work, product_of(work), 4, names_tile=False)


@family("gemm", slowdown=3, contractions=(GroupedMatmul, GroupedWgrad), reads_sizes=True)
def _simt(region: Graph, device: Device) -> Iterator[Generated]:
    most = 8 if Contraction.of(region, device).sum_type == "float" else 4
    work = _work(region, device, 16, 16 * most)
    wastes_tensor_cores = work.tensor_core_type(work["A"], work["B"]) is not None
    yield replace(simt_gemm(work, product_of(work), most), slowdown=12 if wastes_tensor_cores else None)


@family(
    "mma",
    slowdown=1.4,
    contractions=(GroupedMatmul, GroupedWgrad),
    fuses=("siblings",),
    needs=("mma",),
    reads_sizes=True,
)
def _mma(region: Graph, device: Device) -> Iterator[Generated]:
    return mma_kernels(_work(region, device, 16, 128))


@family("stream", slowdown=1.1, contractions=(GroupedMatmul,), fuses=("siblings",), needs=("mma",), reads_sizes=True)
def _stream(region: Graph, device: Device) -> Iterator[Generated]:
    usual = _usual_rows(RowTiles.of(region, device))
    if usual <= MOST_ROWS:
        for kernel in stream_kernels(_work(region, device, 8, MOST_ROWS)):
            yield replace(kernel, slowdown=1.4 if usual > 16 else None)


@family("hopper", slowdown=1.3, contractions=(GroupedMatmul,), fuses=("siblings",), needs=("wgmma",), reads_sizes=True)
def _hopper(region: Graph, device: Device) -> Iterator[Generated]:
    work = RowTiles.of(region, device)
    if len(work.branches) > 1:
        return
    if _usual_rows(work) > 32:
        yield from hopper_kernels(replace(work, tile_rows=128))
    if _usual_rows(work) <= 64:
        yield from hopper_kernels(replace(work, tile_rows=64))


@family("hopper", slowdown=1.3, contractions=(GroupedWgrad,), needs=("wgmma",), reads_sizes=True)
def _hopper_wgrad(region: Graph, device: Device) -> Iterator[Generated]:
    work = GroupSums.of(region, device)
    if isinstance(work.node.op, GroupedWgrad) and work.node.op.has_valid_routes:
        yield from hopper_wgrad_kernels(work)
