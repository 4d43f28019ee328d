"""MATMUL. Its overrides are rewritten into masks before it gets here."""

from collections.abc import Iterator

from cudnn_compile.backends.generated.codegen.source import MOST_BLOCKS, Generated
from cudnn_compile.backends.generated.gemm.contraction import Contraction, fast_contractions, plain_contraction
from cudnn_compile.backends.generated.gemm.gathered import gathered_gemms
from cudnn_compile.backends.generated.gemm.hopper import hopper_gemms
from cudnn_compile.backends.generated.gemm.matrices import Matrices, matrices_of
from cudnn_compile.backends.generated.gemm.simt import Product, fast_gemms, plain_gemm
from cudnn_compile.backends.generated.gemm.thin import thin_gemms
from cudnn_compile.backends.generated.gemm.tiny import is_tiny, tiny_gemm
from cudnn_compile.backends.generated.gemm.tma_matrices import tma_matrices
from cudnn_compile.ops.matmul import Matmul


def _product(matrices: Matrices) -> Product:
    a, b = matrices.a, matrices.b
    return Product(
        matrices.batches,
        a.lines,
        b.lines,
        matrices.k,
        lambda source: a.element(source, "m", matrices.batch_dim),
        lambda source: b.element(source, "n", matrices.batch_dim),
        (a.k_stride == 1, b.k_stride == 1),
        matrices.position,
    )


@plain_contraction.register
def _plain(op: Matmul, work: Contraction) -> Generated:
    product = _product(matrices_of(work))
    if product.batches > MOST_BLOCKS:  # a tile for each batch would not launch
        return tiny_gemm(work, product, "plain")
    return plain_gemm(work, product)


@fast_contractions.register
def _fast(op: Matmul, work: Contraction) -> Iterator[Generated]:
    matrices = matrices_of(work)
    if (work.region.twin or work.prologue) and matrices.b.axes != (-1,):  # the sides have swapped
        return iter(())
    if work.prologue:
        return thin_gemms(work, matrices)
    boxed = tma_matrices(work, matrices)
    families = [thin_gemms(work, matrices), hopper_gemms(work, boxed) if boxed else iter(())]
    found = [each for family in families[:: 1 if matrices.a.lines <= 16 else -1] for each in family]
    if work.region.twin:
        return iter(found)
    product = _product(matrices)
    tiny = [tiny_gemm(work, product, "tiny")] if is_tiny(product) else []
    if work.is_16bit_product(work["A"], work["B"]):  # copies of its operands are a cut, after which cuDNN competes too
        return iter([*found, *tiny] if found else [*tiny, *fast_gemms(work, product)])
    return iter([*found, *tiny, *gathered_gemms(work, product), *fast_gemms(work, product)])
