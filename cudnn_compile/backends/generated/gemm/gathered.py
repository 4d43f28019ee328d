"""Products that reach Hopper's tensor cores through dense copies of their operands.

A convolution's copy holds each patch of its image. A FLOAT operand's holds three BFLOAT16 parts that add up to it
exactly, and the six largest products of parts are summed: what the other three would add is below FLOAT's rounding.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from cudnn_compile.backends.generated.codegen.source import Generated, KernelSource
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.hopper import PAIRS, STEP, Operand, TmaProduct, hopper_gemm, tilings
from cudnn_compile.backends.generated.gemm.matrices import Side
from cudnn_compile.backends.generated.gemm.simt import Product
from cudnn_compile.backends.generated.gemm.tma_matrices import tma_operand
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor, packed_strides
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div, round_up

_THREADS = 256
_LEAST_SIDE = 32
_LEAST_SPLIT_SIDE = 96  # a thinner product is over before its operands are split
_LEAST_PRODUCTS = 2**26  # fewer do not repay the second launch
_MOST_GROWTH = 10  # of the copies' bytes, over those of the product's own tensors


@dataclass(frozen=True)
class _Copy:
    """`tensor` has planes, batches, and rows that run along K or across it, as the operand's memory does."""

    tensor: Tensor
    along_k: bool
    line: str  # the name of the index that is not `k`
    at: Callable[[KernelSource], str]

    @property
    def blocks(self) -> int:
        return ceil_div(self.tensor.stride[0], 8 * _THREADS)

    def call(self, source: KernelSource, thread: str) -> str:
        outer, inner = (self.line, "k") if self.along_k else ("k", self.line)
        at = f"[&](Index batch, Index {outer}, Index {inner}) -> float {{ {self.at(source)} }}"
        sizes = ", ".join(map(str, self.tensor.dim[1:]))
        return f"gather<{sizes}>({source.parameter(self.tensor, written=True)}, {thread}, {at});"

    def operand(self) -> Operand | None:
        dim, stride = self.tensor.dim, self.tensor.stride
        line, k = (2, 3) if self.along_k else (3, 2)
        return tma_operand(Side(self.tensor, (), (dim[line],), (stride[line],), stride[k], stride[:2]), dim[k], dim[:2])


def _copies(product: Product, dtype: DType, planes: int) -> Iterator[_Copy]:
    sides = zip("mn", (product.m, product.n), product.along_k, (product.a_at, product.b_at), strict=True)
    for line, lines, along_k, at in sides:
        dim = (planes, product.batches, *((lines, product.k) if along_k else (product.k, lines)))
        stride = packed_strides((*dim[:-1], round_up(dim[-1], 8)))
        yield _Copy(Tensor(f"gathered_{line}", dim, stride, dtype, "virtual"), along_k, line, at)


def _gather(product: Product, a: _Copy, b: _Copy) -> KernelLaunch:
    source = KernelSource()
    return source.launch(
        "gemm/gather",
        None,
        grid=a.blocks + b.blocks,
        block=_THREADS,
        extent=product.extent,
        type=a.tensor.dtype.cuda,
        planes=a.tensor.dim[0],
        a_blocks=a.blocks,
        a=a.call(source, "thread"),
        b=b.call(source, f"thread - {a.blocks * _THREADS}"),
    )


def gathered_gemms(work: Contraction, product: Product) -> Iterator[Generated]:
    first, second = (work[port] for port in work.node.inputs)
    split = DType.FLOAT in (first.dtype, second.dtype) and work.sum_type == "float"
    if work.device.capability != 90 or not (split or work.is_16bit_product(first, second)):
        return
    thin = min(product.m, product.n) < (_LEAST_SPLIT_SIDE if split else _LEAST_SIDE) or product.k < _LEAST_SIDE
    if thin or product.batches * product.m * product.n * product.k < _LEAST_PRODUCTS:
        return
    a, b = _copies(product, DType.BFLOAT16 if split else first.dtype, 4 if split else 1)
    # The last row's padding is written too.
    buffers = tuple(replace(c.tensor, dim=(*c.tensor.dim[:-1], c.tensor.stride[-2])) for c in (a, b))
    room = min(_MOST_GROWTH * (first.nbytes + second.nbytes + work.result.nbytes), work.device.memory // 16)
    left, right = a.operand(), b.operand()
    if not (left and right) or sum(tensor.nbytes for tensor in buffers) > room:
        return
    depth = ceil_div(product.k, STEP) * (PAIRS if split else 1)
    boxed = TmaProduct(left, right, depth, product.batches, product.position, split=split)
    gathering = _gather(product, a, b)
    for tiling in tilings(work, boxed)[:3]:
        multiplying = hopper_gemm(work, boxed, tiling)
        engine = multiplying.engine.replace("hopper", "split" if split else "gathered")
        yield Generated(engine, (gathering, *multiplying.launches), (*buffers, *multiplying.buffers))
