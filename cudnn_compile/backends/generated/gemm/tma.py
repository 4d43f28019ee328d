"""A contraction as matrix products whose operands TMA loads, box by box."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch
from typing import NamedTuple

from cudnn_compile.backends.generated.codegen.index import Index
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.product import BlockScale, Placer
from cudnn_compile.ir import Operation, Tensor
from cudnn_compile.plan.steps import TensorMap

LINE_BYTES = 128  # of the swizzle, and so of what WGMMA reads of each line in a step
BOX_LINES = 64  # in a box of an operand that runs across K


class Box(NamedTuple):
    """So many `lines` from `line` on, by the `terms` of one `step` along K.

    With `shuffled_part`, from 0 to 3, the lines are instead two of every eight: `lines` in all, out of `4 * lines`.
    """

    lines: int
    terms: int
    batch: Index
    line: Index
    step: Index
    shuffled_part: Index | None = None


Coordinates = tuple[Index, ...]


@dataclass(frozen=True)
class TmaOperand:
    """Its `lines` each give a row or a column of the result. `locate` gives a box's descriptor and coordinates."""

    tensor: Tensor
    lines: int
    along_k: bool
    locate: Callable[[Box], tuple[TensorMap, Coordinates]]
    can_shuffle: bool = False
    in_patches: bool = False  # its boxes have BOX_LINES lines even along K
    scale: BlockScale | None = None
    run: int = 1  # its lines lie in runs of so many, with gaps between, and a box takes whole runs


@dataclass(frozen=True)
class TmaProduct:
    """`batches` products of `steps` steps. `other_sides` are further B's, which lie as the first does.

    A product with `chains` brings its own rule for promoting sums: the name of a type, and the code that declares it.
    """

    a: TmaOperand
    b: TmaOperand
    steps: int
    batches: int
    position: Placer
    other_sides: tuple[Tensor, ...] = ()
    chains: tuple[str, str] | None = None

    @property
    def sides(self) -> int:
        return 1 + len(self.other_sides)

    @property
    def terms(self) -> int:
        """In a step."""
        return LINE_BYTES // self.b.tensor.dtype.size

    @property
    def is_fp8(self) -> bool:
        return self.b.tensor.dtype.is_fp8

    @property
    def widens_a(self) -> bool:
        return self.a.tensor.dtype.size < self.b.tensor.dtype.size


def suits_wgmma(work: Contraction, a: Tensor, b: Tensor) -> bool:
    return work.is_16bit_product(a, b) and min(a.alignment, b.alignment) >= 16


@singledispatch
def _as_tma_product(op: Operation, work: Contraction) -> TmaProduct | None:
    raise NotImplementedError(op.tag)


register_tma_product = _as_tma_product.register


def tma_product_of(work: Contraction) -> TmaProduct | None:
    """That of one branch. None unless TMA can load the operands as they lie, and WGMMA can multiply them."""
    return _as_tma_product(work.node.op, work)
