"""How `mma` brings an operand into shared memory: by cp.async where its index expression allows, else by registers."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cudnn_compile.backends.generated.codegen.index import Index, Within, unrolled, variable
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource
from cudnn_compile.backends.generated.gemm.product import CHUNK, Operand, Product
from cudnn_compile.rounding import ceil_div


class LoaderCode(NamedTuple):
    """What goes before the loop, such as its registers, and its parts of `fetch` and `deliver` in mma_loop.cuh."""

    registers: str
    fetch: str
    deliver: str


def _divisions_before_the_loop(access: Access, count: int) -> str:
    """Code that finds each chunk's pixel once, where that takes dividing by an image's height or width."""
    indices = [access.offset, *(test.index for test in access.inside.tests if isinstance(test, Within))]
    calls = " ".join(f"compute_now({index});" for index in indices if index.divides_at_run_time)
    return calls and f"FOR(i, {count}) {{ const int step = tile.first_step, e = 0; {calls} }}\n"


@dataclass(frozen=True)
class Loader:
    product: Product
    operand: Operand
    along_k: bool
    in_chunks: bool  # or else element by element

    @classmethod
    def of(cls, product: Product, operand: Operand) -> "Loader":
        for along_k in (operand.along_k, not operand.along_k):
            if product.lies_in_chunks(operand, along_k):
                return cls(product, operand, along_k, in_chunks=True)
        return cls(product, operand, operand.along_k, in_chunks=False)

    @property
    def is_async(self) -> bool:
        return self.in_chunks and self.operand.tensor.dtype.size == 2

    def code(
        self, source: KernelSource, stage: str, shape: tuple[int, int], threads: int, corner: tuple[Index, Index, Index]
    ) -> LoaderCode:
        """Fills the `StageOperand` `stage`, of `shape` lines by terms, from the batch, line and term of `corner` on."""
        (lines, terms), (batch, first_line, first_term) = shape, corner
        chunks, row_chunks = lines * terms // CHUNK, (terms if self.along_k else lines) // CHUNK
        count = ceil_div(chunks, threads)
        number = variable("threadIdx.x", threads) + unrolled("i", count) * threads
        row, start = number // row_chunks, number % row_chunks * CHUNK
        if not self.in_chunks:
            start += unrolled("e", CHUNK)
        line, term = (first_line + row, first_term + start) if self.along_k else (first_line + start, first_term + row)
        access = self.operand.at(batch, line, term)
        inside = line.within(self.operand.lines) & term.within(self.product.k) & access.inside
        access = replace(access, inside=inside)
        each, target = f"FOR(i, {count}) if ({number.within(chunks)})", f"{stage}.chunk({number})"
        early = _divisions_before_the_loop(access, count) if self.in_chunks or self.along_k else ""

        if self.is_async:
            place, length = (term, self.product.k) if self.along_k else (line, self.operand.lines)
            size = f"{place} + {CHUNK} > {length} ? {2 * (length % CHUNK)} : 16" if length % CHUNK else "16"
            return LoaderCode(
                early, f"{each} cp_async_start({target}, {source.address(access)}, {inside} ? ({size}) : 0);", ""
            )
        held, stored = source.variable(), access.tensor.dtype.cuda
        if self.in_chunks:
            pack = f"Pack<{stored}, {CHUNK}>"
            pairs = ", ".join(f"pair_of<T>({held}[i], {pair})" for pair in range(CHUNK // 2))
            return LoaderCode(
                f"{early}{pack} {held}[{count}];",
                f"{each} {held}[i] = {inside} ? load<{CHUNK}>({source.address(access)}) : {pack}{{}};",
                f"{each} *(Pack<T, {CHUNK}>*){target} = {{{{{pairs}}}}};",
            )
        element = source.stored(access) if stored == "i4" else f"load_if({inside}, {source.address(access)})"
        widening = f"float values[{CHUNK}]; FOR(e, {CHUNK}) values[e] = widen({held}[i][e]);"
        return LoaderCode(
            f"{early}{stored} {held}[{count}][{CHUNK}];",
            f"{each} FOR(e, {CHUNK}) {held}[i][e] = {element};",
            f"{each} {{ {widening} store((T*){target}, values); }}",
        )
