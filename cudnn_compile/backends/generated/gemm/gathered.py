"""Products that reach Hopper's tensor cores through dense copies of their operands.

A convolution's copy holds each patch of its image. A FLOAT operand's holds three BFLOAT16 parts that add up to it
exactly, and the six largest products of parts are summed: what the other three would add is below FLOAT's rounding.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from cudnn_compile.backends.generated.codegen.index import variable
from cudnn_compile.backends.generated.codegen.source import (
    KernelSource,
    filled,
)
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.hopper import HopperKernel
from cudnn_compile.backends.generated.gemm.hopper_tiling import tilings
from cudnn_compile.backends.generated.gemm.matrices import Matrix
from cudnn_compile.backends.generated.gemm.product import CHUNK, Operand, Product, product_of
from cudnn_compile.backends.generated.gemm.tma import Box, Coordinates, TmaOperand, TmaProduct, tma_product_of
from cudnn_compile.backends.generated.gemm.tma_matrices import tma_operand
from cudnn_compile.devices import Device
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Tensor, packed_strides
from cudnn_compile.ops.convolution import ConvDgrad, Convolution
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.plan.steps import KernelLaunch, TensorMap
from cudnn_compile.rounding import ceil_div, round_up
from cudnn_compile.sizes import typical

_THREADS = 256
_TERMS = 64  # in a step
_PLANES, _PAIRS = 4, 6  # of a split operand, and of the products of two: see gather.cu and split.cuh
_LEAST_SIDE = 32
_LEAST_SPLIT_SIDE = 96  # a thinner product is over before its operands are split
_LEAST_PRODUCTS = 2**26  # fewer do not repay the second launch
_LEAST_TURNED_ROWS = 8192  # of a product that repays turning its filters
_MOST_GROWTH = 10  # of the copies' bytes, over those of the product's own tensors


@dataclass(frozen=True)
class _Copy:
    """`tensor` has planes, batches, and rows that run along K or across it, as the operand's memory does."""

    name: str  # "a" or "b"
    product: Product
    operand: Operand
    dtype: DType
    planes: int

    @cached_property
    def tensor(self) -> Tensor:
        lines, k = self.operand.lines, self.product.k
        dim = (self.planes, self.product.batches, *((lines, k) if self.operand.along_k else (k, lines)))
        return Tensor(
            f"gathered_{self.name}", dim, packed_strides((*dim[:-1], round_up(dim[-1], 8))), self.dtype, "virtual"
        )

    @property
    def buffer(self) -> Tensor:
        """The last row's padding is written too."""
        return replace(self.tensor, dim=(*self.tensor.dim[:-1], self.tensor.stride[-2]))

    @property
    def blocks(self) -> int:
        return ceil_div(self.tensor.stride[0], 8 * _THREADS)

    def _reading(self, source: KernelSource) -> str:
        """Code that fills `values` with a chunk of the row `outer`: in one load, if the operand allows that."""
        product, operand = self.product, self.operand
        _, batches, rows, length = self.tensor.dim
        outer, inner = ("line", "k") if operand.along_k else ("k", "line")
        if length % CHUNK or operand.scale or not product.lies_in_chunks(operand, operand.along_k):
            element = product.element(source, operand, "float")
            inside = "true" if length % CHUNK == 0 else f"{inner} < {length}"
            place = f"const Index {outer} = outer, {inner} = chunk * {CHUNK} + e;"
            return f"FOR(e, {CHUNK}) {{ {place} values[e] = {inside} ? {element} : 0; }}"
        row, start = variable("outer", rows), variable("chunk", length // CHUNK) * CHUNK
        access = operand.at(variable("batch", batches), *((row, start) if operand.along_k else (start, row)))
        pack = f"Pack<{access.tensor.dtype.cuda}, {CHUNK}>"
        loading = f"const {pack} pack = {access.inside} ? load<{CHUNK}>({source.address(access)}) : {pack}{{}};"
        return f"{loading} FOR(e, {CHUNK}) values[e] = pack[e];"

    def call(self, source: KernelSource, thread: str) -> str:
        read = f"[&](Index batch, Index outer, Index chunk, float (&values)[{CHUNK}]) {{ {self._reading(source)} }}"
        sizes = ", ".join(map(str, self.tensor.dim[1:]))
        return f"gather({source.parameter(self.tensor, written=True)}, {sizes}, {thread}, {read});"

    def for_tma(self) -> TmaOperand | None:
        dim, stride = self.tensor.dim, self.tensor.stride
        line, k = (2, 3) if self.operand.along_k else (3, 2)
        whole = tma_operand(
            Matrix(self.tensor, (), (dim[line],), (stride[line],), stride[k], dim[:2], stride[:2]), dim[k]
        )
        if whole is None or self.planes == 1:
            return whole
        steps = ceil_div(self.product.k, _TERMS)

        def locate(box: Box) -> tuple[TensorMap, Coordinates]:
            plane = variable(f"plane_of_{self.name}({box.step // steps})", self.planes)
            return whole.locate(box._replace(batch=plane * self.product.batches + box.batch, step=box.step % steps))

        return replace(whole, locate=locate)


def _gather(a: _Copy | None, b: _Copy) -> KernelLaunch:
    source, a_blocks = KernelSource(), a.blocks if a else 0
    return source.launch(
        "gemm/gather",
        grid=a_blocks + b.blocks,
        block=_THREADS,
        type=b.dtype.cuda,
        planes=b.planes,
        a_blocks=a_blocks,
        a=a.call(source, "thread") if a else ";",
        b=b.call(source, f"thread - {a_blocks * _THREADS}"),
    )


def _through_copies(work: Contraction, product: Product, dtype: DType, *, split: bool) -> Iterator[Generated]:
    batches, m, n, k = map(typical, (product.batches, product.a.lines, product.b.lines, product.k))
    is_thin = min(m, n) < (_LEAST_SPLIT_SIDE if split else _LEAST_SIDE) or k < _LEAST_SIDE
    if is_thin or batches * m * n * k < _LEAST_PRODUCTS:
        return
    planes = _PLANES if split else 1
    a, b = _Copy("a", product, product.a, dtype, planes), _Copy("b", product, product.b, dtype, planes)
    own_bytes = product.a.tensor.nbytes + product.b.tensor.nbytes + work.result.nbytes
    left, right = a.for_tma(), b.for_tma()
    if not (left and right) or a.buffer.nbytes + b.buffer.nbytes > min(
        _MOST_GROWTH * own_bytes, work.device.memory // 16
    ):
        return
    steps = ceil_div(product.k, _TERMS)
    copied = TmaProduct(left, right, steps, product.batches, product.position)
    if split:
        copied = replace(copied, steps=_PAIRS * steps, chains=("SplitChains", filled("gemm/split.cuh", steps=steps)))
    yield from _after_copying(work, copied, a, b)


def _after_copying(work: Contraction, product: TmaProduct, a: _Copy | None, b: _Copy) -> Iterator[Generated]:
    gathering, copies = _gather(a, b), [copy.buffer for copy in (a, b) if copy]
    for tiling in tilings(work, [product])[:3]:
        multiplying = HopperKernel(work, [product], tiling).generate()
        yield Generated(multiplying.configuration, (gathering, *multiplying.launches), (*copies, *multiplying.buffers))


@family("split", slowdown=1.8, contractions=(Matmul, Convolution), needs=("wgmma",), reads_sizes=True)
def _split(region: Graph, device: Device) -> Iterator[Generated]:
    work = Contraction.of(region, device)
    product = product_of(work)
    if DType.FLOAT in (product.a.tensor.dtype, product.b.tensor.dtype) and work.sum_type == "float":
        yield from _through_copies(work, product, DType.BFLOAT16, split=True)


# A MATMUL's copies are a cut instead, after which cuDNN competes too.
@family("gathered", slowdown=2.6, contractions=(Convolution,), needs=("wgmma",), reads_sizes=True)
def _gathered(region: Graph, device: Device) -> Iterator[Generated]:
    work = Contraction.of(region, device)
    product = product_of(work)
    if work.is_16bit_product(product.a.tensor, product.b.tensor) and tma_product_of(work) is None:
        yield from _through_copies(work, product, product.a.tensor.dtype, split=False)


@family("gathered", slowdown=1.2, contractions=(ConvDgrad,), needs=("wgmma",), reads_sizes=True)
def _with_turned_filters(region: Graph, device: Device) -> Iterator[Generated]:
    """A data gradient reads its filters across K, in tiles of a multiple of 64 channels. A copy along K allows any."""
    work = Contraction.of(region, device)
    op, product, direct = work.node.op, product_of(work), tma_product_of(work)
    assert isinstance(op, ConvDgrad)
    if not (direct and direct.a.in_patches and direct.steps * _TERMS == product.k and op.math_mode != "CONVOLUTION"):
        return
    channels = direct.b.lines
    if (
        direct.b.tensor == product.b.tensor
        and channels > 256
        and channels % 128
        and typical(direct.a.lines) >= _LEAST_TURNED_ROWS
    ):
        copy = _Copy("b", product, replace(product.b, along_k=True), direct.b.tensor.dtype, planes=1)
        if filters := copy.for_tma():
            yield from _after_copying(work, replace(direct, b=filters), None, copy)
