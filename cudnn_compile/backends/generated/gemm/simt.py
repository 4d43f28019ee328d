"""The tiled product on the CUDA cores, for any types and strides."""

from collections.abc import Iterator
from dataclasses import replace

from cudnn_compile.backends.generated.codegen.index import variable
from cudnn_compile.backends.generated.codegen.source import (
    MOST_BLOCKS,
    KernelSource,
    power_of_two_from,
)
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Epilogue
from cudnn_compile.backends.generated.gemm.product import Product, product_of
from cudnn_compile.backends.generated.gemm.scheduler import Scheduler, usable_slices
from cudnn_compile.backends.generated.gemm.tiny import tiny_gemm
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph
from cudnn_compile.ops.convolution import Convolution
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import typical

_BK = 16
_THREADS_A_SIDE = 16


def simt_gemm(work: Contraction, product: Product, most: int, *, names_tile: bool = True) -> Generated:
    """A thread holds at most `most` by `most` sums."""
    m, n, steps = product.a.lines, product.b.lines, ceil_div(product.k, _BK)
    tm, tn = (min(most, power_of_two_from(ceil_div(size, _THREADS_A_SIDE))) for size in (m, n))
    tiles_m, tiles_n = ceil_div(m, _THREADS_A_SIDE * tm), ceil_div(n, _THREADS_A_SIDE * tn)
    wanted = (2 if tm * tn > 16 else 6) * work.device.multiprocessors
    tiles = typical(tiles_m * tiles_n * product.batches)
    slices = work.affordable(max(1, min(wanted // tiles, typical(product.k) // 128)))
    scheduler = Scheduler(tiles_m, (tiles_n,), product.batches, steps, usable_slices(steps, slices), band=tiles_m)
    width = min(4, tn) if n % min(4, tn) == 0 else 1
    position = product.position(scheduler.batch, variable("m", m), variable("n", n))

    def kernel(epilogues: list[Epilogue]) -> KernelLaunch:
        source, (epilogue,) = KernelSource(), epilogues
        tile = epilogue.tile(source, position, ["results[run + e]"], width=width, k_slice=scheduler.k_slice)
        return source.launch(
            "gemm/simt",
            [epilogue.program],
            grid=scheduler.count,
            block=_THREADS_A_SIDE**2,
            extent=product.k + _BK * scheduler.slices,
            in_place=work.in_place(epilogues),
            tile=work.declare_tile(source, scheduler, _BK),
            sum_type=work.sum_type,
            tm=tm,
            tn=tn,
            bk=_BK,
            m=m,
            n=n,
            k=product.k,
            unroll_depth='_Pragma("unroll 2")' if work.literal_types else "UNROLL",
            a_at=product.element(source, product.a, "Sum"),
            b_at=product.element(source, product.b, "Sum"),
            a_along_k=product.a.along_k,
            b_along_k=product.b.along_k,
            width=width,
            epilogue=tile.run(epilogue.program.stores),
        )

    configuration = f"{_THREADS_A_SIDE * tm}x{_THREADS_A_SIDE * tn}" if names_tile else ""
    return work.generate(configuration, scheduler.slices, position, kernel)


@family("plain", slowdown=40, contractions=(Matmul, Convolution), fuses=("offsets",), reads_sizes=True)
def _plain(region: Graph, device: Device) -> Iterator[Generated]:
    work = Contraction.of(region, device, literal_types=True)
    product = product_of(work)
    if product.batches > MOST_BLOCKS:  # a tile for each batch would not launch
        yield tiny_gemm(work, product)
    else:
        yield simt_gemm(work, product, 4, names_tile=False)


@family("gemm", slowdown=3, contractions=(Matmul, Convolution), fuses=("offsets",), reads_sizes=True)
def _fast(region: Graph, device: Device) -> Iterator[Generated]:
    work = Contraction.of(region, device)
    product = product_of(work)
    wastes_tensor_cores = work.tensor_core_type(product.a.tensor, product.b.tensor) is not None
    for most in (8, 4) if work.sum_type == "float" else (4,):
        yield replace(simt_gemm(work, product, most), slowdown=12 if wastes_tensor_cores else None)
