"""A contraction as matrix products whose operands are read element by element, through index expressions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch

from cudnn_compile.backends.generated.codegen.index import ZERO, Index, variable
from cudnn_compile.backends.generated.codegen.source import (
    Access,
    KernelSource,
)
from cudnn_compile.backends.generated.codegen.tile import Position
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.ir import Operation, Tensor

Reader = Callable[[Index, Index, Index], Access]  # given the batch, the line and the term
Placer = Callable[[Index, Index, Index], Position]  # given the batch, the row and the column


@dataclass(frozen=True)
class BlockScale:
    """An operand's scales: one for each block of so many `lines` by so many `terms`."""

    at: Reader
    lines: int
    terms: int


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
        return f"{value} * {source.read(operand.scale.at(*place))}" if operand.scale else value


@singledispatch
def _as_product(op: Operation, work: Contraction) -> Product:
    raise NotImplementedError(op.tag)


register_product = _as_product.register


def product_of(work: Contraction) -> Product:
    return _as_product(work.node.op, work)
