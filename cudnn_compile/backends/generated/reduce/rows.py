"""The kernel for programs that sum over rows and, optionally, over columns."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from cudnn_compile.backends.generated.codegen.index import Index, flag, variable
from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import KernelSource, filled, template
from cudnn_compile.backends.generated.codegen.tile import Names, ThreadTile, vector_number
from cudnn_compile.backends.generated.codegen.values import Axes, Load, Store, Sum, Value, in_order, sums_by_turn
from cudnn_compile.backends.generated.pointwise.elementwise import in_place_pairs
from cudnn_compile.backends.generated.reduce.row_shape import RowShape, split_axes
from cudnn_compile.ir import Shape, Tensor
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div, round_up


class RowCode(NamedTuple):
    """What goes before a kernel and what goes in it, for so many blocks."""

    declarations: str
    body: str
    blocks: int


def row_declarations(shape: RowShape, rows: int, *, reuses_sums: bool = False, merges: bool = False) -> str:
    """With `merges`, the functions that `merging` calls follow."""
    declarations = filled("reduce/rows.cuh", **vars(shape), rows=rows, reuses_sums=reuses_sums)
    return declarations + template("reduce/merging.cuh") if merges else declarations


def _layout(tensor: Tensor, program: Program) -> tuple[int, Shape]:
    return tensor.dtype.size, tensor.strides_over(program.domain)


def in_place_of_rows(program: Program) -> Iterator[tuple[str, str]]:
    """As `in_place_pairs`; and a row's result, such as a running mean, may replace what only such results read."""
    yield from in_place_pairs(program)
    per_row = [store for store in program.stores if store.tensor.size < prod(program.domain)]
    of_all_threads = [*(store.value for store in program.stores if store not in per_row), *program.sums]
    shared = program.looked_up | {value.tensor.name for value in in_order(of_all_threads) if isinstance(value, Load)}
    for written in (store.tensor for store in per_row):
        for read in (tensor for tensor in program.loaded if tensor.name not in shared):
            if _layout(read, program) == _layout(written, program):
                yield written.name, read.name


def row_kernel(
    program: Program,
    summed: Axes,
    shape: RowShape,
    partials: dict[Sum, Tensor] | None = None,
    blocks_per_sm: int = 1,
    *,
    merges: bool = False,
) -> KernelLaunch:
    """One kernel for the program's sums over `summed`, and its stores."""
    source = KernelSource()
    code = RowWriter(source, program, summed, shape, partials or {}).code(merges=merges)
    return source.launch(
        "reduce/rows",
        [program],
        grid=code.blocks,
        block=shape.parts * shape.group,
        in_place=() if shape.spread else in_place_of_rows(program),
        spread=shape.spread,
        blocks_per_sm=blocks_per_sm,
        declarations=code.declarations,
        body=code.body,
    )


class RowWriter:
    """Writes the code for the program's sums over `summed`, and its stores. A block that is `alone` takes every row.

    `partials` holds sums over the rows instead. For each it gives a tensor with a new first axis, and a sum in it for
    each row that the grid works on at a time; the blocks then loop over the rows. This needs a row to fit in registers.
    """

    def __init__(
        self,
        source: KernelSource,
        program: Program,
        summed: Axes,
        shape: RowShape,
        partials: dict[Sum, Tensor],
        *,
        alone: bool = False,
    ) -> None:
        self.source, self.program, self.shape, self.partials, self.alone = source, program, shape, partials, alone
        self.outer, self.inner = split_axes(program, summed)
        # The axes that the sums over rows keep come last, so that a block meets one sample's rows alone.
        self.batch_axes = tuple(a for a in self.outer if any(a not in total.axes for total in partials))
        self.outer = (*(axis for axis in self.outer if axis not in self.batch_axes), *self.batch_axes)
        self.rows, self.columns = program.size(self.outer) // shape.abreast, program.size(self.inner)
        at_once = round_up(1 if alone else self.rows, shape.group)
        self.slots = next((tensor.size // self.columns for tensor in partials.values()), at_once)
        self.passes = ceil_div(self.rows, self.slots) if partials or alone else 1
        self.fits_in_registers = shape.reach >= self.columns

        self.row, self.part = variable("row", self.rows), variable("part", shape.parts)
        last_chunk = 0 if self.fits_in_registers else round_up(self.columns, shape.reach) - shape.reach
        chunk = variable("chunk", last_chunk + 1)  # of `_over_the_row`
        self.column = chunk + (self.part + vector_number(shape.count) * shape.parts) * (shape.width // shape.abreast)
        self.sums = [total for total in program.sums if total not in partials]
        self.totals = {total: source.variable() for total in self.sums}  # each has one value for each row abreast
        self.held = self._tile(self.row)  # what stays in registers, if the row fits

    def _known(self) -> dict[Value, str]:
        return {total: f"{name}[e % {self.shape.abreast}]" for total, name in self.totals.items()}

    def _tile(self, row: Index) -> ThreadTile:
        shape = self.shape
        position = [(self.outer, row * shape.abreast), (self.inner, self.column.clamped(self.columns))]
        if shape.abreast > 1:  # vectors run across the rows
            position.reverse()
        live = flag("real_row") & self.column.within(self.columns)
        return ThreadTile(self.source, self.program.domain, position, shape.count, shape.width, live, self._known())

    def _tile_of_own_slice(self) -> ThreadTile:
        """The one vector that a thread writes, where a row is spread over several blocks."""
        shape = self.shape
        column = (self.part + variable("slice", shape.count) * shape.parts) * shape.width
        position = [(self.outer, self.row), (self.inner, column.clamped(self.columns))]
        live = column.within(self.columns)
        return ThreadTile(self.source, self.program.domain, position, 1, shape.width, live, self._known())

    def _over_the_row(self, code: str) -> str:
        if self.fits_in_registers:
            return code
        return f"for (Index chunk = 0; chunk < {self.columns}; chunk += {self.shape.reach}) {{\n{code}\n}}"

    def _accumulate(self, into: dict[Sum, str]) -> str:
        tile = self.held if self.fits_in_registers else self._tile(self.row)
        terms = [total.term for total in into]

        def add(names: Names) -> str:
            calls = (f"combine<{total.combiner}>({name}, {names[total.term]});" for total, name in into.items())
            return f"if ({tile.live}) {{ {' '.join(calls)} }}"

        return self._over_the_row(tile.fetch(terms) + tile.each(terms, add))

    def _reduce(self, turn: list[Sum]) -> list[str]:
        """Sums that do not depend on each other: each thread's share, and then the whole row's."""
        known, each = self._known(), f"FOR(e, {self.shape.abreast})"
        lines = []
        for total in turn:
            lines.append(f"{total.ctype} {self.totals[total]}[{self.shape.abreast}];")
            lines.append(f"{each} {known[total]} = neutral<{total.combiner}, {total.ctype}>();")
        lines.append(self._accumulate({total: known[total] for total in turn}))
        return lines + [f"{each} {known[total]} = row_sum<{total.combiner}>({known[total]});" for total in turn]

    def _column_sum(self, total: Sum, tensor: Tensor) -> tuple[str, str, str]:
        """The code before, in and after the loop over the rows."""
        shape, name = self.shape, self.source.variable()
        slot = variable("slot", self.slots)
        position = [((-len(tensor.dim), *self.batch_axes), slot), (self.inner, self.column.clamped(self.columns))]
        known: dict[Value, str] = {total: f"{name}[u][e]"}
        live = self.column.within(self.columns)
        tile = ThreadTile(self.source, tensor.dim, position, shape.count, shape.width, live, known)
        declaration = f"{total.ctype} {name}[{shape.count}][{shape.width}] = {{}};"
        return declaration, self._accumulate({total: known[total]}), tile.store([Store(tensor, total)])

    def _per_row(self, stores: list[Store]) -> tuple[str, str]:
        """The loads for these stores, which go before the sums so as to overlap with theirs; and the stores."""
        position = [(self.outer, self.row * self.shape.abreast)]
        tile = ThreadTile(self.source, self.program.domain, position, width=self.shape.abreast, known=self._known())
        loads = tile.fetch(
            value for value in in_order((s.value for s in stores), tile.known) if isinstance(value, Load)
        )
        return loads, f"if (part == 0 && real_row) {{\n{tile.run(stores)}\n}}"

    def code(self, *, merges: bool = False) -> RowCode:
        shape, before, body, after = self.shape, [], [], []
        stores = [store for store in self.program.stores if store.value not in self.partials]
        whole = [store for store in stores if store.tensor.size == prod(self.program.domain)]
        terms = [total.term for total in self.sums]
        results = [*(total.term for total in self.partials), *(store.value for store in whole)]
        writer = self._tile_of_own_slice() if shape.spread else self.held
        if self.fits_in_registers:
            body += [self.held.fetch(terms if shape.spread else terms + results), writer.fetch(results)]
        if self.passes > 1 and not self.alone:
            body.append(self._tile(variable("next_row", self.rows)).prefetch(terms + results))
        for turn in sums_by_turn(self.sums):
            body += self._reduce(turn)
        if shape.spread:
            body.append("launch_dependents();")
        for total, tensor in self.partials.items():
            declaration, accumulation, storing = self._column_sum(total, tensor)
            before.append(declaration)
            body.append(accumulation)
            after.append(storing)
        if whole:
            body.append(self._over_the_row((writer if self.fits_in_registers else self._tile(self.row)).run(whole)))
        if per_row := [store for store in stores if store not in whole]:
            loads, storing = self._per_row(per_row)
            body = [loads, *body, storing]

        reuses_sums = self.passes > 1 or len(self.sums) * shape.abreast > 1
        blocks, blocks_per_row = self.slots // shape.group, shape.count if shape.spread else 1
        block = variable("blockIdx.x", blocks * blocks_per_row)
        loop = filled(
            "reduce/rows_body.cuh",
            block_number=0 if self.alone else block % blocks,
            slice=block // blocks,
            slots=self.slots,
            passes=self.passes,
            whole=self.rows % self.slots == 0,
            before="\n".join(before),
            body="\n".join(body),
            after="\n".join(after),
        )
        declarations = row_declarations(shape, self.rows, reuses_sums=reuses_sums, merges=merges)
        return RowCode(declarations, loop, blocks * blocks_per_row)
