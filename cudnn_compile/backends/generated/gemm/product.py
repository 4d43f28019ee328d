"""A contraction as matrix products whose operands are read element by element, through index expressions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch

from cudnn_compile.backends.generated.codegen.index import ZERO, Index, unrolled, variable
from cudnn_compile.backends.generated.codegen.source import (
    Access,
    KernelSource,
)
from cudnn_compile.backends.generated.codegen.tile import Position
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.ir import Operation, Tensor
from cudnn_compile.rounding import ceil_div

CHUNK = 8  # the elements that a loader moves at once

Reader = Callable[[Index, Index, Index], Access]  # given the batch, the line and the term
Placer = Callable[[Index, Index, Index], Position]  # given the batch, the row and the column


@dataclass(frozen=True)
class BlockScale:
    """An operand's scales: one for each block of so many `lines` by so many `terms`.

    A block's `offset` is added after the scaling or, if it `is_zero_point`, subtracted before it.
    """

    at: Reader
    lines: int
    terms: int
    offset: Reader | None = None
    is_zero_point: bool = False

    @property
    def tensor(self) -> Tensor:
        return self.at(ZERO, ZERO, ZERO).tensor


@dataclass(frozen=True)
class Operand:
    """Each of its `lines` runs along K, and gives one row or column of the result.

    `along_k` tells whether neighbours along K are neighbours in memory, rather than neighbouring lines.
    """

    lines: int
    at: Reader
    along_k: bool
    scale: BlockScale | None = None

    @property
    def tensor(self) -> Tensor:
        return self.at(ZERO, ZERO, ZERO).tensor


@dataclass(frozen=True)
class Product:
    """`batches` products, each of which sums `k` terms."""

    batches: int
    a: Operand
    b: Operand
    k: int
    position: Placer

    def element(self, source: KernelSource, operand: Operand, ctype: str) -> str:
        """The operand's element, scaled, at the variables `batch`, `line` and `k`, which must be in range."""
        place = variable("batch", self.batches), variable("line", operand.lines), variable("k", self.k)
        value = f"({ctype}){source.read(operand.at(*place))}"
        if not operand.scale:
            return value
        scale = source.read(operand.scale.at(*place))
        if not operand.scale.offset:
            return f"{value} * {scale}"
        offset = f"({ctype}){source.read(operand.scale.offset(*place))}"
        return f"({value} - {offset}) * {scale}" if operand.scale.is_zero_point else f"({value} * {scale} + {offset})"

    def lies_in_chunks(self, operand: Operand, along_k: bool, chunk: int = CHUNK) -> bool:
        """Whether each chunk, along K or across it, is aligned neighbours in memory, and all inside or all outside."""
        length, others = (self.k, operand.lines) if along_k else (operand.lines, self.k)
        batch, other = variable("batch", self.batches), variable("other", others)
        start, element = variable("chunk", ceil_div(length, chunk)) * chunk, unrolled("e", chunk)

        def at(place: Index) -> Access:
            return operand.at(batch, other, place) if along_k else operand.at(batch, place, other)

        first, later = at(start), at(start + element)
        dtype = first.tensor.dtype
        is_aligned = first.offset.alignment % chunk == 0 and first.tensor.alignment >= min(16, dtype.bytes_of(chunk))
        can_end_early = dtype.size == 2 or length % chunk == 0  # cp.async can copy a part of a chunk
        return later.offset - first.offset == element and later.inside == first.inside and is_aligned and can_end_early


@singledispatch
def _as_product(op: Operation, work: Contraction) -> Product:
    raise NotImplementedError(op.tag)


register_product = _as_product.register


def product_of(work: Contraction) -> Product:
    return _as_product(work.node.op, work)
