"""The tiled product on the ordinary arithmetic units."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import Generated, KernelSource, power_of_two_from
from cudnn_compile.backends.generated.codegen.tile import ThreadTile
from cudnn_compile.backends.generated.codegen.values import Value
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Position
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div


@dataclass(frozen=True)
class Product:
    """A contraction as `batches` products of M by K and K by N.

    `a_at` and `b_at` write the body of a function of `batch`, `k` and `m` or `n`. `position` places the row and column
    with these expressions. `along_k` tells, for each operand, whether neighbours along K are neighbours in memory.
    `extent` is the largest index that the two functions work out and that no tensor accounts for.
    """

    batches: int
    m: int
    n: int
    k: int
    a_at: Callable[[KernelSource], str]
    b_at: Callable[[KernelSource], str]
    along_k: tuple[bool, bool]
    position: Callable[[str, str], Position]
    extent: int = 0


def gemm(work: Contraction, product: Product, engine: str, most: int) -> Generated:
    """A thread holds at most `most` by `most` sums."""
    tm, tn = (min(most, power_of_two_from(ceil_div(size, 16))) for size in (product.m, product.n))
    tiles = ceil_div(product.m, 16 * tm) * ceil_div(product.n, 16 * tn) * product.batches
    wanted = (2 if tm * tn > 16 else 6) * work.device.multiprocessors
    slices = work.affordable(max(1, min(wanted // tiles, product.k // 128)))
    width = min(4, tn) if product.n % min(4, tn) == 0 else 1
    position = product.position("m", "n")

    def kernel(program: Program, result: Value, outer: Position) -> KernelLaunch:
        source = KernelSource()
        tile = ThreadTile(source, program.domain, outer + position, width=width, known={result: "results[run + e]"})
        return source.launch(
            "gemm/simt",
            program,
            grid=tiles * slices,
            block=256,
            extent=max(product.extent, product.k + 16 * slices),
            in_place=work.in_place(program),
            sum_type=work.sum_type,
            tm=tm,
            tn=tn,
            bk=16,
            m=product.m,
            n=product.n,
            k=product.k,
            slices=slices,
            blocks_per_sm=2,
            unroll_depth='_Pragma("unroll 2")' if work.literal_types else "UNROLL",
            a_at=product.a_at(source),
            b_at=product.b_at(source),
            a_along_k=product.along_k[0],
            b_along_k=product.along_k[1],
            width=width,
            epilogue=tile.run(program.stores),
        )

    axes = tuple(axis for group, _ in position for axis in group)
    return work.tiled(engine.format(tile=f"{16 * tm}x{16 * tn}"), slices, axes, kernel)


def plain_gemm(work: Contraction, product: Product) -> Generated:
    return gemm(work, product, "plain", 4)


def fast_gemms(work: Contraction, product: Product) -> Iterator[Generated]:
    for most in (8, 4) if work.sum_type == "float" else (4,):
        yield gemm(work, product, "gemm {tile}", most)
