"""Products whose epilogue also sums along their rows: a loss's maximum and exponentials, or an ARGMAX.

That saves a pass over the result, and storing it if nothing else reads it. The four threads that hold a row of a tile
sum it about their own centre, as `reduce/merging.py` describes, and a second launch merges the tiles' partial sums.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from cudnn_compile.backends.generated.codegen.index import ZERO
from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import KernelSource
from cudnn_compile.backends.generated.codegen.tile import ThreadTile
from cudnn_compile.backends.generated.codegen.values import Load, Random, Store, Sum, Value, substituted
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.accumulators import Accumulators
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Epilogue, SummedContraction
from cudnn_compile.backends.generated.gemm.hopper import HopperKernel, tma_branches
from cudnn_compile.backends.generated.gemm.hopper_tiling import tilings
from cudnn_compile.backends.generated.reduce.merging import accumulate, accumulations, merged, start_of, sums_by_pass
from cudnn_compile.backends.generated.reduce.partials import partial_tensor, plain_rows
from cudnn_compile.backends.generated.reduce.row_shape import RowShape
from cudnn_compile.backends.generated.reduce.rows import row_declarations
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph, Tensor
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.passes.cost import LAUNCH_US, floor_us
from cudnn_compile.passes.row_sums import ends_in_row_sums
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import typical

_QUAD = RowShape(parts=4, group=8, count=1)  # how a warp holds the rows of its accumulators
_FEWEST_ROWS = 65  # fewer are bound by reading B, and their result stays in L2
_SLOWDOWN = 1.25
_TRIED = 4


@dataclass(frozen=True)
class _WithoutSums(SummedContraction):
    """Its epilogue is `storing`, which has the stores that need no sum."""

    storing: Epilogue | None = None

    def epilogue(self, sums: Sequence[Value] = ()) -> Epilogue:
        assert self.storing
        return self.storing


def _sum_over_quad(tile: ThreadTile, total: Sum, into: str) -> str:
    return tile.each([total.term], lambda names: f"{into} = warp_sum<{total.combiner}>({names[total.term]});")


@dataclass(frozen=True)
class _SummingKernel(HopperKernel):
    partial_sums: Mapping[Sum, Tensor]  # each is [tile, rows..., 1]

    def _pipeline_settings(self, source: KernelSource) -> dict[str, Any]:
        settings = super()._pipeline_settings(source)
        return settings | {"declarations": f"{settings['declarations']}\n{row_declarations(_QUAD, 1, merges=True)}"}

    def _sum_own_columns(self, source: KernelSource, row: ThreadTile, vectors: int) -> list[str]:
        """Leaves the thread's sums in `row.known`."""
        steps, lines = accumulations(list(self.partial_sums)), []
        for value in (value for step in steps for value in step.state):
            row.known[value] = source.variable()
            lines.append(f"{value.ctype} {row.known[value]} = {start_of(value)};")
        return [
            *lines,
            *(step.call(step.before, row.known) for step in steps if step.before),
            f"UNROLL for (int first = 0; first < {vectors}; first += {row.count}) {{\n{accumulate(steps, row)}\n}}",
            *(step.call(step.after, row.known) for step in steps if step.after),
        ]

    def _publish(self, source: KernelSource, place: ThreadTile, own: Mapping[Value, str]) -> list[str]:
        """Merges the four threads' sums, and stores them at `place`."""
        of_threads = {total: Value(total.ctype) for total in self.partial_sums}
        place.known |= {part: own[total] for total, part in of_threads.items()}
        wholes, lines = merged(of_threads, ()), []
        for whole in wholes.values():
            name = source.variable()
            lines.append(f"{whole.ctype} {name};\n{_sum_over_quad(place, whole, name)}")
            place.known[whole] = name
        stores = [Store(tensor, wholes[total]) for total, tensor in self.partial_sums.items()]
        return [*lines, f"if (lane % 4 == 0) {{\n{place.store(stores)}\n}}"]

    def finish(self, source: KernelSource, accumulators: Accumulators, epilogue: Epilogue) -> str:
        """The sums come first, since storing may move the accumulators between threads."""
        row, vectors = accumulators.one_row(source, epilogue)
        position, is_real = accumulators.place_of_row(epilogue)
        dim = next(iter(self.partial_sums.values())).dim
        place = ThreadTile(source, dim, [((-len(dim),), self._scheduler.n(0)), *position], live=is_real)
        summing = "\n".join([*self._sum_own_columns(source, row, vectors), *self._publish(source, place, row.known)])
        storing = super().finish(source, accumulators, epilogue) if epilogue.program.stores else ""
        return f"FOR(slab, {accumulators.slabs}) FOR(half, 2) {{\n{summing}\n}}\n{storing}"


def _partial_sums(sums: Sequence[Sum], program: Program, tiles: int) -> dict[Sum, Tensor]:
    per_row = (*program.domain[:-1], 1)
    order = range(-len(per_row) - 1, 0)
    return {total: partial_tensor(f"partial{i}", tiles, per_row, order, total.ctype) for i, total in enumerate(sums)}


@family("hopper", slowdown=_SLOWDOWN, contractions=(Matmul,), fuses=("row sums",), needs=("wgmma",), reads_sizes=True)
def _hopper(region: Graph, device: Device) -> Iterator[Generated]:
    if not ends_in_row_sums(region):
        return
    whole = Contraction.of(region, device).epilogue()
    program = whole.program
    per_row = [store for store in program.stores if store.tensor.dim[-1] == 1]
    storing = replace(whole, program=program.keeping([store for store in program.stores if store not in per_row]))
    work = replace(_WithoutSums.of(region, device), storing=storing)
    passes, branches = sums_by_pass(store.value for store in per_row), tma_branches(work)
    if len(passes) != 1 or not branches or any(isinstance(value, Random) for value in program.values):
        return
    column_axes, _ = branches[0].position(ZERO, ZERO, ZERO)[-1]
    is_swapped = column_axes != (-1,)  # four threads would then hold a column
    if is_swapped or branches[0].widens_a or typical(branches[0].a.lines) < _FEWEST_ROWS:
        return
    tile_axis, one_launch_us = -len(program.domain) - 1, floor_us(region, device) + LAUNCH_US
    slowdown = _SLOWDOWN * (1 + LAUNCH_US / one_launch_us)  # a second launch merges the tiles' sums
    for tiling in islice(tilings(work, branches), _TRIED):
        partial_sums = _partial_sums(passes[0], program, ceil_div(program.domain[-1], tiling.bn))
        totals = merged({total: Load(total.ctype, tensor) for total, tensor in partial_sums.items()}, (tile_axis,))
        merging = Program(tuple(substituted(per_row, dict[Value, Value](totals.items()))), quick=program.quick)
        product = _SummingKernel(work, branches, tiling, partial_sums).generate()
        launches = (*product.launches, plain_rows(merging, (tile_axis,), device, merges=True))
        yield Generated(f"{product.configuration}, with sums", launches, tuple(partial_sums.values()), slowdown)
