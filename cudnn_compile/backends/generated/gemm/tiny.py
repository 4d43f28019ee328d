"""Many products of a few elements each, with one thread for each element."""

from collections.abc import Iterator

from cudnn_compile.backends.generated.codegen.index import variable
from cudnn_compile.backends.generated.codegen.source import (
    KernelSource,
)
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.product import Product, product_of
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import typical

_THREADS = 256
_MOST_RESULTS = 64  # a quarter of the smallest tile
_MOST_TERMS = 64  # longer lines are better read by several threads
_LEAST_BATCHES = 1024  # fewer tiles than this all run at once


def tiny_gemm(work: Contraction, product: Product) -> Generated:
    source, epilogue, m, n = KernelSource(), work.epilogue(), product.a.lines, product.b.lines
    position = product.position(variable("batch", product.batches), variable("m", m), variable("n", n))
    launch = source.launch(
        "gemm/tiny",
        [epilogue.program],
        grid=ceil_div(product.batches * m * n, _THREADS),
        block=_THREADS,
        in_place=work.in_place([epilogue]),
        sum_type=work.sum_type,
        m=m,
        n=n,
        k=product.k,
        batches=product.batches,
        a_at=product.element(source, product.a, "Sum"),
        b_at=product.element(source, product.b, "Sum"),
        epilogue=epilogue.tile(source, position, ["sum"]).run(epilogue.program.stores),
    )
    return Generated("", (launch,))


@family("tiny", slowdown=1.04, contractions=(Matmul,), reads_sizes=True)
def _tiny(region: Graph, device: Device) -> Iterator[Generated]:
    work = Contraction.of(region, device)
    product = product_of(work)
    is_small = product.a.lines * product.b.lines <= _MOST_RESULTS and product.k <= _MOST_TERMS
    if is_small and typical(product.batches) >= _LEAST_BATCHES:
        yield tiny_gemm(work, product)
