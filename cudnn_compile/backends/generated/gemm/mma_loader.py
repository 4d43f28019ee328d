"""How `mma` brings an operand into shared memory: by cp.async where its index expression allows, else by registers."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cudnn_compile.backends.generated.codegen.index import Index, unrolled, variable
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource
from cudnn_compile.backends.generated.gemm.product import Operand, Product
from cudnn_compile.rounding import ceil_div

_CHUNK = 8  # elements


def _is_contiguous(product: Product, operand: Operand, along_k: bool) -> bool:
    """Whether each chunk, along K or across it, is neighbours in memory that are aligned and all inside or outside."""
    length, others = (product.k, operand.lines) if along_k else (operand.lines, product.k)
    batch, other = variable("batch", product.batches), variable("other", others)
    start, element = variable("chunk", ceil_div(length, _CHUNK)) * _CHUNK, unrolled("e", _CHUNK)

    def at(place: Index) -> Access:
        return operand.at(batch, other, place) if along_k else operand.at(batch, place, other)

    first, later = at(start), at(start + element)
    size = first.tensor.dtype.size
    is_aligned = first.offset.alignment % _CHUNK == 0 and first.tensor.alignment >= _CHUNK * size
    can_end_early = size == 2 or length % _CHUNK == 0  # cp.async can copy a part of a chunk
    return later.offset - first.offset == element and later.inside == first.inside and is_aligned and can_end_early


class LoaderCode(NamedTuple):
    """The declaration of its registers, and its parts of `fetch` and `deliver` in mma_loop.cuh."""

    registers: str
    fetch: str
    deliver: str


@dataclass(frozen=True)
class Loader:
    product: Product
    operand: Operand
    along_k: bool
    in_chunks: bool  # or else element by element

    @classmethod
    def of(cls, product: Product, operand: Operand) -> "Loader":
        for along_k in (operand.along_k, not operand.along_k):
            if _is_contiguous(product, operand, along_k):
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
        chunks, row_chunks = lines * terms // _CHUNK, (terms if self.along_k else lines) // _CHUNK
        count = ceil_div(chunks, threads)
        number = variable("threadIdx.x", threads) + unrolled("i", count) * threads
        row, start = number // row_chunks, number % row_chunks * _CHUNK
        if not self.in_chunks:
            start += unrolled("e", _CHUNK)
        line, term = (first_line + row, first_term + start) if self.along_k else (first_line + start, first_term + row)
        access = self.operand.at(batch, line, term)
        inside = line.within(self.operand.lines) & term.within(self.product.k) & access.inside
        access = replace(access, inside=inside)
        each, target = f"FOR(i, {count}) if ({number.within(chunks)})", f"{stage}.chunk({number})"

        if self.is_async:
            place, length = (term, self.product.k) if self.along_k else (line, self.operand.lines)
            size = f"{place} + {_CHUNK} > {length} ? {2 * (length % _CHUNK)} : 16" if length % _CHUNK else "16"
            return LoaderCode(
                "", f"{each} cp_async_start({target}, {source.address(access)}, {inside} ? ({size}) : 0);", ""
            )
        held, stored = source.variable(), access.tensor.dtype.cuda
        if self.in_chunks:
            pack = f"Pack<{stored}, {_CHUNK}>"
            pairs = ", ".join(f"pair_of<T>({held}[i], {pair})" for pair in range(_CHUNK // 2))
            return LoaderCode(
                f"{pack} {held}[{count}];",
                f"{each} {held}[i] = {inside} ? load<{_CHUNK}>({source.address(access)}) : {pack}{{}};",
                f"{each} *(Pack<T, {_CHUNK}>*){target} = {{{{{pairs}}}}};",
            )
        widening = f"float values[{_CHUNK}]; FOR(e, {_CHUNK}) values[e] = widen({held}[i][e]);"
        return LoaderCode(
            f"{stored} {held}[{count}][{_CHUNK}];",
            f"{each} FOR(e, {_CHUNK}) {held}[i][e] = load_if({inside}, {source.address(access)});",
            f"{each} {{ {widening} store((T*){target}, values); }}",
        )
