"""The settings of hopper.cu that are worth trying for a product, by a model of waves of tiles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import lcm

from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.estimates import band_average
from cudnn_compile.backends.generated.gemm.scheduler import usable_slices
from cudnn_compile.backends.generated.gemm.tma import BOX_LINES, TmaProduct
from cudnn_compile.dtypes import DType
from cudnn_compile.passes.cost import LAUNCH_US, floor_us
from cudnn_compile.rounding import ceil_div, even_share, round_up
from cudnn_compile.sizes import most, typical, varies

_MOST_ACCUMULATORS = 192  # in a thread's 232 registers
_MOST_CHAINED = 160  # columns of all slabs, where FLOAT totals take as many registers again as 16-bit sums


@dataclass(frozen=True)
class Tiling:
    """`shared_share` is the part of a multiprocessor's shared memory that a block takes."""

    bn: int
    consumers: int = 2
    slabs: int = 1
    ping_pong: bool = False
    stepwise: bool = False  # which of the loops of wgmma_loops.cuh
    cluster: int = 1
    slices: int = 1
    shared_share: float = 1.0
    prefetched_steps: int = 4

    @property
    def bm(self) -> int:
        return 64 * self.slabs * (1 if self.ping_pong else self.consumers)

    def __str__(self) -> str:
        notes = {
            "ping-pong": self.ping_pong,
            "stepwise": self.stepwise,
            "cluster of 2": self.cluster > 1,
            "half of shared memory": self.shared_share < 1,
        }
        return ", ".join([f"{self.bm}x{self.bn}", *(note for note, applies in notes.items() if applies)])


def chain_steps(work: Contraction, product: TmaProduct) -> int:
    """The most steps that the tensor cores may add up before their sums are promoted to FLOAT."""
    if product.is_fp8:  # they keep 14 bits, so each instruction may lose what rounding to 14 bits does
        is_coarse = all(tensor.dtype.roundoff >= DType.BFLOAT16.roundoff for tensor in work.region.having("output"))
        return 4 if is_coarse else 1
    return work.longest_chain(product.steps * product.terms) // product.terms


def promotes(work: Contraction, product: TmaProduct, tiling: Tiling) -> bool:
    is_long = product.steps > tiling.slices * chain_steps(work, product)
    return is_long or bool(product.chains or product.a.scale or product.b.scale)


def fits(work: Contraction, product: TmaProduct, tiling: Tiling) -> bool:
    """Whether a thread has the registers for its sums."""
    sums = tiling.bn // 2
    if not promotes(work, product, tiling):
        return sums * tiling.slabs + (16 if product.widens_a else 0) <= _MOST_ACCUMULATORS
    if not (tiling.stepwise or product.is_fp8):
        return tiling.bn * tiling.slabs <= _MOST_CHAINED
    scale = product.b.scale
    column_scales = tiling.bn // 4 if scale and scale.lines % tiling.bn else 0
    totals_and_sums = sums * (tiling.slabs + 1 if tiling.stepwise else 2 * tiling.slabs)
    return totals_and_sums + column_scales + (16 if product.widens_a else 0) <= _MOST_ACCUMULATORS


def _tiles(tiling: Tiling, batches: int, rows: int, *columns: int) -> int:
    """A cluster's count as one."""
    across = sum(ceil_div(each, tiling.bn) for each in columns)
    return ceil_div(rows, tiling.bm * tiling.cluster) * across * batches * tiling.slices


@dataclass(frozen=True)
class _Model:
    work: Contraction
    branches: Sequence[TmaProduct]

    @property
    def first(self) -> TmaProduct:
        return self.branches[0]

    @property
    def granule(self) -> int:
        """What a tile's width must be a multiple of."""
        runs = (product.b.run for product in self.branches)
        return lcm(8 if self.first.b.along_k else BOX_LINES, *runs) * self.first.sides

    @property
    def columns(self) -> int:
        return sum(product.b.lines * product.sides for product in self.branches)

    @property
    def _sizes(self) -> tuple[int, ...]:
        """The batches, the rows, and the columns of each branch."""
        return self.first.batches, self.first.a.lines, *(product.b.lines * product.sides for product in self.branches)

    def with_split_k(self, tiling: Tiling) -> Tiling:
        """Splits K where the tiles alone would leave most of the GPU idle."""
        room = self.work.device.multiprocessors // tiling.cluster // _tiles(tiling, *map(typical, self._sizes))
        slices = self.work.affordable(max(1, min(room, typical(self.first.steps) // 8)))
        return replace(tiling, slices=usable_slices(self.first.steps, slices))

    def cost(self, tiling: Tiling) -> float:
        """In units of one multiply-add of each of a step's terms."""
        loaded = tiling.bm / (2 if self.first.widens_a else 1) + tiling.bn / tiling.cluster
        step = max(tiling.bm * tiling.bn, 72 * loaded) + 16 * (tiling.bm + tiling.bn)
        ending = (1 if tiling.ping_pong else 3) * tiling.bm * tiling.bn
        second_launch = 2e5 if tiling.slices > 1 else 0

        def cost_at(steps: int, *sizes: int) -> float:
            waves = ceil_div(_tiles(tiling, *sizes), self.work.device.multiprocessors // tiling.cluster)
            return waves * (steps / tiling.slices * step + ending) + second_launch

        return band_average(cost_at, self.first.steps, *self._sizes)

    def _best_form(self, shape: Tiling) -> Tiling:
        has_even_boxes = self.first.sides % 2 == 0 or shape.bn % (2 * self.granule) == 0  # for two blocks to share out
        forms = [replace(shape, cluster=2), shape] if has_even_boxes and self.first.a.lines > shape.bm else [shape]
        whole = forms if varies(*self._sizes) else []  # slices that suit the typical size may not suit the others
        return min([*map(self.with_split_k, forms), *whole], key=self.cost)

    def best(self, shapes: Sequence[Tiling], count: int) -> list[Tiling]:
        forms = (self._best_form(shape) for shape in shapes if shape.bn % self.granule == 0)
        return sorted((form for form in forms if fits(self.work, self.first, form)), key=self.cost)[:count]

    def for_few_rows(self, *, stepwise: bool) -> list[Tiling]:
        """The product is bound by reading B: spread its lines evenly over the GPU, in as few waves as fit."""
        blocks = max(1, self.work.device.multiprocessors // typical(self.first.batches))
        per_block = even_share(ceil_div(typical(self.columns), blocks), 128 if stepwise else 192)
        even = round_up(max(16, per_block), self.granule)
        spread = Tiling(even, consumers=1, stepwise=stepwise, prefetched_steps=ceil_div(512, even))
        widest = min(round_up(most(self.columns), self.granule), max(round_up(128, self.granule), even))
        wide = replace(spread, bn=widest, prefetched_steps=4)
        shapes = (replace(spread, shared_share=0.48), spread, replace(wide, shared_share=0.48))
        return [self.with_split_k(shape) for shape in shapes if shape.bn <= 256]


def _shapes(sides: int, *, stepwise: bool = False) -> list[Tiling]:
    shapes = [Tiling(bn) for bn in range(256, 32, -32)] + [Tiling(bn, consumers=1) for bn in (128, 64, 32)]
    if not stepwise:
        shapes += [Tiling(bn, slabs=2, ping_pong=True) for bn in (160, 128, 64)]
    shapes += [Tiling(bn, slabs=2) for bn in (128, 64)]
    return [replace(shape, stepwise=stepwise) for shape in shapes if shape.bn % (32 * sides) == 0]


def _for_many_rows(model: _Model, *, has_scales: bool) -> list[Tiling]:
    """Only the stepwise loop applies block scales."""
    work, first = model.work, model.first
    if not (first.is_fp8 or has_scales):
        is_tiny = floor_us(work.region, work.device) < LAUNCH_US  # `cluster` is made for those
        return model.best(_shapes(first.sides), 2 if is_tiny else 5)
    stepwise = model.best(_shapes(first.sides, stepwise=True), 4)
    return stepwise if has_scales else sorted(model.best(_shapes(first.sides), 4) + stepwise, key=model.cost)


def tilings(work: Contraction, branches: Sequence[TmaProduct]) -> list[Tiling]:
    """The most promising first."""
    model, first = _Model(work, branches), branches[0]
    has_scales = bool(first.a.scale or first.b.scale)
    if first.widens_a:  # A is the weights, and B may have any number of lines, however few
        fitted = round_up(even_share(most(model.columns), 128 if has_scales else 256), model.granule)
        shapes = [Tiling(fitted, slabs=slabs, stepwise=True) for slabs in (1, 2)]
        shapes += (shape for shape in _shapes(first.sides, stepwise=True) if shape.bn < fitted)
        return model.best(shapes, 4)
    if typical(first.a.lines) > 64:
        return _for_many_rows(model, has_scales=has_scales)
    few = model.for_few_rows(stepwise=has_scales)
    if most(first.a.lines) <= 64:
        return few
    return sorted([*few, *_for_many_rows(model, has_scales=has_scales)[:3]], key=model.cost)
