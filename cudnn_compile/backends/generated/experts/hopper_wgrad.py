"""The gradient of the experts' weights on Hopper's tensor cores: `hopper`, with as many steps as a tile's group needs.

A group's last step has fewer rows than a box. So TMA sees an operand as a window of a box's height at each row, and the
box starts that much above its window: TMA then fills the difference with zeros, in both operands alike.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from cudnn_compile.backends.generated.codegen.index import ZERO, variable
from cudnn_compile.backends.generated.codegen.source import KernelSource
from cudnn_compile.backends.generated.experts import routes
from cudnn_compile.backends.generated.experts.grouped import GroupSums
from cudnn_compile.backends.generated.families import Generated
from cudnn_compile.backends.generated.gemm.hopper import HopperKernel
from cudnn_compile.backends.generated.gemm.hopper_tiling import fits, tilings
from cudnn_compile.backends.generated.gemm.product import product_of
from cudnn_compile.backends.generated.gemm.tma import Box, Coordinates, TmaOperand, TmaProduct, suits_wgmma
from cudnn_compile.ir import Tensor
from cudnn_compile.plan.steps import TensorMap
from cudnn_compile.rounding import ceil_div

_TERMS = 64  # in a step


@dataclass(frozen=True)
class _WgradKernel(HopperKernel):
    def _rows(self, source: KernelSource) -> str:
        """Declares `first_row` and `end_row` for a `tile`. The offsets rise, so it reads just its own two."""
        offsets, rows = self.work["Offsets"], self.work["A"].dim[-2]
        first, end = (routes.clamped(source, offsets, name, rows + 1) for name in ("tile.batch", "(tile.batch + 1)"))
        return f"const int first_row = {first}, end_row = tile.batch + 1 < {offsets.size} ? {end} : {rows};"

    def boxes_of_a(self, source: KernelSource) -> str:
        return f"{self._rows(source)}\n{super().boxes_of_a(source)}"

    def boxes_of_b(self, source: KernelSource, branch: int) -> str:
        return f"{self._rows(source)}\n{super().boxes_of_b(source, branch)}"

    def further_settings(self, source: KernelSource) -> dict[str, Any]:
        """An empty group takes a step of zeros."""
        steps = f"tile.steps = max(1, (end_row - first_row + {_TERMS - 1}) / {_TERMS});"
        return {"tile": f"[&](Tile tile) {{ {self._rows(source)} {steps} return tile; }}(scheduler.at(number, rank))"}


def _windows(tensor: Tensor) -> TmaOperand | None:
    """None unless the tensor's rows are dense, and start on 16-byte boundaries."""
    (rows, lines), pitch = tensor.dim[-2:], 2 * tensor.stride[-2]
    if tensor.stride[-1] != 1 or pitch == 0 or pitch % 16:
        return None
    row = variable(f"(first_row + step * {_TERMS})", rows + 1)
    missing = variable(f"max(0, {row} + {_TERMS} - end_row)", _TERMS + 1)

    def locate(box: Box) -> tuple[TensorMap, Coordinates]:
        tiling = TensorMap((lines, _TERMS, rows, 1), (pitch,) * 3, (box.lines, _TERMS, 1, 1), element_bytes=2)
        return tiling, (box.line, ZERO - missing, row, ZERO)

    return TmaOperand(tensor, lines, False, locate)


def hopper_wgrad_kernels(work: GroupSums) -> Iterator[Generated]:
    product = product_of(work)
    a, b = _windows(product.a.tensor), _windows(product.b.tensor)
    if not (a and b and suits_wgmma(work, a.tensor, b.tensor)):
        return
    longest = TmaProduct(a, b, ceil_div(product.k, _TERMS), product.batches, product.position)
    usual = replace(longest, steps=ceil_div(longest.steps, product.batches))
    for tiling in tilings(work, [usual]):
        if fits(work, longest, tiling):  # nothing is prefetched, since the offsets may not be written yet
            yield _WgradKernel(work, [longest], replace(tiling, prefetched_steps=0)).generate()
