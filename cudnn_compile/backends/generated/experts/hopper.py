"""The grouped product on Hopper's tensor cores, for groups of many rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from cudnn_compile.backends.generated.codegen.index import ZERO, variable
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource
from cudnn_compile.backends.generated.experts.grouped import RowTiles
from cudnn_compile.backends.generated.families import Generated
from cudnn_compile.backends.generated.gemm.estimates import band_average
from cudnn_compile.backends.generated.gemm.hopper import HopperKernel
from cudnn_compile.backends.generated.gemm.hopper_tiling import Tiling, fits
from cudnn_compile.backends.generated.gemm.matrices import Matrices, Matrix
from cudnn_compile.backends.generated.gemm.tma import TmaProduct
from cudnn_compile.backends.generated.gemm.tma_matrices import tma_matrices
from cudnn_compile.rounding import ceil_div

_TRIED = 2  # widths, for each height


@dataclass(frozen=True)
class _GroupedKernel(HopperKernel):
    template = "experts/hopper"

    work: RowTiles

    def boxes_of_a(self, source: KernelSource) -> str:
        return "" if self.work.op.mode == "GATHER" else super().boxes_of_a(source)

    def further_settings(self, source: KernelSource) -> dict[str, Any]:
        work, product = self.work, self.branches[0]
        tokens, k = work["A"].dim[-2:]
        term = variable("step", product.steps) * product.terms + variable("chunk", 8) * (product.terms // 8)
        is_gathered = work.op.mode == "GATHER"
        chunk = (
            source.address(Access.at(work["A"], [variable("sources[i]", tokens), term])) if is_gathered else "nullptr"
        )
        return {
            "routes": work.routes(source),
            "rows": work.rows,
            "gathered": is_gathered,
            "gathered_chunk": chunk,
            "chunk_exists": term.within(k),
        }


def _tma_product(work: RowTiles) -> TmaProduct | None:
    """None unless WGMMA takes both operands as they are stored, and A runs along K in whole chunks of 16 bytes."""
    a, b = work["A"], work["B"]
    (tokens, k), (experts, _, n) = a.dim[-2:], b.dim
    tokens_matrix = Matrix(a, (), (tokens,), a.stride[-2:-1], a.stride[-1], scale=work.scale("A"))
    expert_stride = b.strides_over(b.dim)[:1]
    weights = Matrix(b, (), (n,), b.stride[2:], b.stride[1], (experts,), expert_stride, work.scale("B"))
    whole = tma_matrices(work, Matrices(tokens_matrix, weights, k, ())) if a.dtype.size == b.dtype.size else None
    if whole is None or not whole.a.along_k or a.dtype.bytes_of(k) % 16 or work.has_scaled_siblings:
        return None
    first_row = variable("rows.first", work.rows)
    return TmaProduct(
        replace(
            whole.a,
            lines=work.tile_rows,
            locate=lambda box: whole.a.locate(box._replace(batch=ZERO, line=box.line + first_row)),
        ),
        replace(whole.b, locate=lambda box: whole.b.locate(box._replace(batch=work.expert))),
        whole.steps,
        work.most_tiles,
        work.position,
        other_sides=tuple(side["B"] for side in work.sides[1:]),
    )


def hopper_kernels(work: RowTiles) -> Iterator[Generated]:
    """`work` has one branch, and tiles of 64 or 128 rows."""
    if (product := _tma_product(work)) is None:
        return
    granule, columns = (32 if product.b.along_k else 64) * product.sides, product.b.lines * product.sides
    is_scaled = bool(product.a.scale or product.b.scale)
    shapes = (Tiling(bn, work.tile_rows // 64, stepwise=is_scaled) for bn in range(granule, 257, granule))

    def cost(tiling: Tiling) -> float:
        """A step takes as long as its loads do, or its WGMMAs."""
        waves = band_average(ceil_div, work.most_tiles * ceil_div(columns, tiling.bn), work.device.multiprocessors)
        return waves * max(tiling.bm * tiling.bn, 85 * (tiling.bm + tiling.bn))

    for tiling in sorted((shape for shape in shapes if fits(work, product, shape)), key=cost)[:_TRIED]:
        yield _GroupedKernel(work, [product], tiling).generate()
