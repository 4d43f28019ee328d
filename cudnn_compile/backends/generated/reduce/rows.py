"""Kernels for programs that sum over rows and, optionally, over columns."""

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import KernelSource, filled, power_of_two_from
from cudnn_compile.backends.generated.codegen.tile import Names, ThreadTile
from cudnn_compile.backends.generated.codegen.values import Axes, Store, Sum, Value, sums_by_turn
from cudnn_compile.backends.generated.pointwise.elementwise import in_place_pairs, widest_vector
from cudnn_compile.devices import Device
from cudnn_compile.ir import Tensor
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div, round_up

_MOST_HELD = 32  # elements of a row that a thread keeps in registers


@dataclass(frozen=True)
class RowShape:
    """`parts` threads share a row, each taking `count` vectors of `width` at a time; a block has `group` rows.

    With `across`, a vector is of neighbouring rows instead, and `group` counts such vectors.
    With several `slices`, so many blocks share a row, and each sums only its own part.
    With `spread`, `count` blocks each sum the whole row and write a part of it, which suits a few short rows.
    """

    parts: int
    group: int
    count: int
    width: int = 1
    across: bool = False
    slices: int = 1
    spread: bool = False

    @property
    def reach(self) -> int:
        return self.parts * self.count * self.width // self.abreast

    @property
    def abreast(self) -> int:
        """The rows that a thread takes at once."""
        return self.width if self.across else 1

    def __str__(self) -> str:
        slices = f", {self.slices} slices" * (self.slices > 1)
        return (
            f"{self.group}x{self.parts} threads, {self.count}x{self.width} elements" + slices + ", spread" * self.spread
        )


def split_axes(program: Program, summed: Axes) -> tuple[Axes, Axes]:
    """The axes that number the rows, and those within a row."""
    return tuple(a for a in program.axes if a not in summed), tuple(a for a in program.axes if a in summed)


def row_shape(
    program: Program, summed: Axes, device: Device, count: int, *, vectors: bool = True, abreast: bool = False
) -> RowShape:
    """A shape in which a thread takes about `count` vectors, or as many as holding the row in registers needs.

    Rows that interleave in memory are read in vectors only with `abreast`.
    """
    outer, inner = split_axes(program, summed)
    rows, columns = program.size(outer), program.size(inner)
    if outer and program.axes[-1] == outer[-1]:
        width = widest_vector(program, outer) if abreast else 1
        rows //= width
        group = min(32, power_of_two_from(rows))
        if group == 32 and rows < 32 * device.multiprocessors and columns > 64:
            group = 16  # more blocks, each still reading whole sectors
        parts = min(1024 // group, power_of_two_from(ceil_div(columns, 4 * count)))
        while parts > 1 and rows * parts > 2048 * device.multiprocessors:  # more threads than run at once
            parts //= 2
        group = max(group, 128 // parts)
        return RowShape(
            parts, group, min(_MOST_HELD if width == 1 else 8, ceil_div(columns, parts)), width, across=True
        )
    width = widest_vector(program, inner) if vectors else 1
    count *= max(1, 4 // width)
    wanted = ceil_div(columns, width * count)
    parts = min(1024, power_of_two_from(wanted) if wanted <= 32 else round_up(wanted, 32))
    return holding(RowShape(parts, max(1, 128 // parts), count, width), columns)


def holding(shape: RowShape, columns: int) -> RowShape:
    """`shape` with the count that holds a whole row in registers, if they have room for it."""
    needed = ceil_div(columns, shape.width * shape.parts)
    return replace(shape, count=needed) if needed * shape.width <= _MOST_HELD else shape


def sliced_shape(shape: RowShape, rows: int, columns: int, device: Device) -> RowShape:
    """`shape` with smaller blocks, and as many slices as fill the GPU with them. It has one if the rows fill it."""
    rows //= shape.abreast
    group = min(32, power_of_two_from(rows)) if shape.across else 1
    count = max(4, 16 // shape.width)
    small = replace(shape, parts=256 // group, group=group, count=count)
    filling = 8 * device.multiprocessors // ceil_div(rows, group)
    return replace(small, slices=max(1, min(filling, columns // small.reach))) if filling >= 4 else shape


def can_spread(program: Program, summed: Axes, shape: RowShape, device: Device) -> bool:
    """Whether the rows are so few that one multiprocessor's rate of stores is what they wait for."""
    rows, columns = map(program.size, split_axes(program, summed))
    idle = shape.group == 1 and shape.count > 1 and rows * shape.count <= device.multiprocessors
    return idle and shape.reach >= columns and any(store.tensor.size == rows * columns for store in program.stores)


def in_slices(tensor: Tensor, slices: int) -> Tensor:
    """Copies of the tensor along a new first axis, if there is more than one."""
    return replace(tensor, dim=(slices, *tensor.dim), stride=(tensor.span, *tensor.stride)) if slices > 1 else tensor


class RowCode(NamedTuple):
    """What goes before a kernel and what goes in it, for so many blocks."""

    declarations: str
    body: str
    blocks: int


def row_kernel(
    program: Program,
    summed: Axes,
    shape: RowShape,
    partials: dict[Sum, Tensor] | None = None,
    blocks_per_sm: int = 1,
) -> KernelLaunch:
    """One kernel for the program's sums over `summed`, and its stores."""
    source = KernelSource()
    code = row_code(source, program, summed, shape, partials or {})
    return source.launch(
        "reduce/rows",
        program,
        grid=code.blocks,
        block=shape.parts * shape.group,
        in_place=() if shape.spread else in_place_pairs(program),
        spread=shape.spread,
        blocks_per_sm=blocks_per_sm,
        declarations=code.declarations,
        body=code.body,
    )


def row_code(
    source: KernelSource,
    program: Program,
    summed: Axes,
    shape: RowShape,
    partials: dict[Sum, Tensor],
    *,
    alone: bool = False,
) -> RowCode:
    """The code for the program's sums over `summed`, and its stores. A block that is `alone` takes every row.

    `partials` holds sums over the rows instead. For each it gives a tensor with a new first axis, one slice for each
    row that the grid works on at a time; the blocks then loop over the rows. This needs a row to fit in registers.

    If `shape` has slices, every store must be of a sum. It goes to a tensor like the store's, once for each slice.
    """
    domain, sliced = program.domain, shape.slices > 1
    outer, inner = split_axes(program, summed)
    rows, columns, abreast = program.size(outer) // shape.abreast, program.size(inner), shape.abreast
    slots = next((tensor.dim[0] for tensor in partials.values()), round_up(1 if alone else rows, shape.group))
    passes, held = ceil_div(rows, slots), shape.reach >= columns
    column = f"{'' if held else 'chunk + '}(part + u * PARTS) * {shape.width // abreast}"
    inside = "true" if columns % shape.reach == 0 else f"({column} < {columns})"
    columns_at = (inner, f"({inside} ? {column} : 0)")

    def tile(known: dict[Value, str], row: str = "row") -> ThreadTile:
        position = [columns_at, (outer, f"{row} * {abreast}")] if abreast > 1 else [(outer, row), columns_at]
        return ThreadTile(source, domain, position, shape.count, shape.width, f"real_row && {inside}", known)

    def sweep(code: str) -> str:
        first, step = f"slice * {shape.reach}" if sliced else 0, shape.reach * shape.slices
        return code if held else f"for (Index chunk = {first}; chunk < {columns}; chunk += {step}) {{\n{code}\n}}"

    stores = [store for store in program.stores if store.value not in partials]
    whole = [store for store in stores if store.tensor.size == prod(domain)]
    per_row = [store for store in stores if store not in whole]
    sums = [value for value in program.values if isinstance(value, Sum) and value not in partials]
    swept = [*(total.term for total in (*sums, *partials)), *(store.value for store in whole)]
    arrays = {total: source.variable() for total in sums}
    totals: dict[Value, str] = {total: f"{name}[e % {abreast}]" for total, name in arrays.items()}
    kept = tile(dict(totals))
    copies, writer = 1, kept
    if shape.spread:
        own = f"(part + slice * PARTS) * {shape.width}"
        place = [(outer, "row"), (inner, f"({own} < {columns} ? {own} : 0)")]
        copies, writer = (
            shape.count,
            ThreadTile(source, domain, place, 1, shape.width, f"{own} < {columns}", dict(totals)),
        )
    body = []
    if held:
        body += [
            kept.fetch([total.term for total in sums] if shape.spread else swept),
            writer.fetch(swept[len(sums) :]),
        ]
    if passes > 1 and not alone:
        body.append(tile(dict(totals), f"(wanted + {slots} < ROWS ? wanted + {slots} : row)").prefetch(swept))

    def accumulate(into: dict[Sum, str]) -> str:
        part, terms = kept if held else tile(dict(totals)), [total.term for total in into]

        def add(names: Names) -> str:
            calls = (f"combine<{total.combiner}>({name}, {names[total.term]});" for total, name in into.items())
            return f"if ({part.live}) {{ {' '.join(calls)} }}"

        return sweep(part.fetch(terms) + part.each(terms, add))

    for turn in sums_by_turn(sums):
        named = {total: totals[total] for total in turn}
        each = f"FOR(e, {abreast})"
        body += [
            f"{t.ctype} {arrays[t]}[{abreast}]; {each} {totals[t]} = neutral<{t.combiner}, {t.ctype}>();" for t in turn
        ]
        body += [accumulate(named), *(f"{each} {name} = row_sum<{t.combiner}>({name});" for t, name in named.items())]
    body += ["launch_dependents();"] * shape.spread
    blocks = slots // shape.group
    before, after = [f"const Index slice = blockIdx.x / {blocks};"] * (sliced or shape.spread), []
    for total, tensor in partials.items():
        name = source.variable()
        before.append(f"{total.ctype} {name}[{shape.count}][{shape.width}] = {{}};")
        body.append(accumulate({total: f"{name}[u][e]"}))
        position = [((-len(tensor.dim),), "slot"), columns_at]
        out = ThreadTile(source, tensor.dim, position, shape.count, shape.width, inside, {total: f"{name}[u][e]"})
        after.append(out.store([Store(tensor, total)]))
    if whole:
        body.append(sweep((writer if held else tile(dict(totals))).run(whole)))
    if per_row:
        place = [((-len(domain) - 1,), "slice")] * sliced + [(outer, f"row * {abreast}")]
        once = ThreadTile(source, (shape.slices,) * sliced + domain, place, width=abreast, known=dict(totals))
        per_row = [replace(store, tensor=in_slices(store.tensor, shape.slices)) for store in per_row]
        body.append(f"if (part == 0 && real_row) {{\n{once.run(per_row)}\n}}")
    declarations = filled(
        "reduce/rows.cuh", **vars(shape), rows=rows, reuses_sums=passes > 1 or len(sums) * abreast > 1
    )
    loop = filled(
        "reduce/rows_body.cuh",
        block_number="0" if alone else f"(blockIdx.x % {blocks})" if sliced or shape.spread else "blockIdx.x",
        slots=slots,
        passes=passes,
        whole=rows % slots == 0,
        before="\n".join(before),
        body="\n".join(body),
        after="\n".join(after),
    )
    return RowCode(declarations, loop, blocks * shape.slices * copies)
