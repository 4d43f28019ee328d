"""Many products of a few elements each, with one thread for each element."""

from cudnn_compile.backends.generated.codegen.source import Generated, KernelSource
from cudnn_compile.backends.generated.codegen.tile import ThreadTile
from cudnn_compile.backends.generated.codegen.values import Value
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.simt import Product
from cudnn_compile.rounding import ceil_div

_THREADS = 256
_MOST_RESULTS = 64  # a quarter of the smallest tile
_MOST_TERMS = 64  # longer lines are better read by several threads
_LEAST_BATCHES = 1024  # fewer tiles than this all run at once


def is_tiny(product: Product) -> bool:
    return product.m * product.n <= _MOST_RESULTS and product.k <= _MOST_TERMS and product.batches >= _LEAST_BATCHES


def tiny_gemm(work: Contraction, product: Product, engine: str) -> Generated:
    source, result = KernelSource(), Value(work.sum_type)
    program = work.epilogue(result)
    launch = source.launch(
        "gemm/tiny",
        program,
        grid=ceil_div(product.batches * product.m * product.n, _THREADS),
        block=_THREADS,
        extent=product.extent,
        in_place=work.in_place(program),
        sum_type=work.sum_type,
        m=product.m,
        n=product.n,
        k=product.k,
        batches=product.batches,
        a_at=product.a_at(source),
        b_at=product.b_at(source),
        epilogue=ThreadTile(source, program.domain, product.position("m", "n"), known={result: "sum"}).run(
            program.stores
        ),
    )
    return Generated(engine, (launch,))
