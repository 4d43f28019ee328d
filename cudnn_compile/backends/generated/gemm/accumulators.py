"""The epilogue and the block scales for a thread's tensor-core accumulators, whose layout is in fragments.cuh."""

from dataclasses import dataclass
from math import prod
from typing import Literal

from cudnn_compile.backends.generated.codegen.index import (
    ALWAYS,
    ZERO,
    Condition,
    Index,
    depends_on,
    merged_axes,
    offset_of,
    unrolled,
    variable,
)
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource
from cudnn_compile.backends.generated.codegen.tile import Names, Position, ThreadTile, is_vector, vector_number
from cudnn_compile.backends.generated.gemm.contraction import Epilogue
from cudnn_compile.backends.generated.gemm.product import BlockScale, Placer
from cudnn_compile.ir import Shape, Tensor
from cudnn_compile.rounding import even_share
from cudnn_compile.sizes import gcd, varies

_LANE = variable("lane", 32)
_BATCH_OF_ELEMENTS = 32  # for each row: so many are loaded, computed and stored at a time
# Past both of these, a whole batch would spill registers.
_MANY_ACCUMULATORS = 128  # of a thread
_MANY_BYTES = 8  # that the epilogue loads and stores for each element
_SLAB_ROWS = 16  # of a warp
_SHORTEST_RAGGED = 64  # columns: in shorter rows, the edges cost what the vectors save


def within_domain(position: Position, domain: Shape) -> tuple[Position, Condition]:
    """A position that is safe to read, and whether it is this one: a patch of pixels may overhang its image."""
    clamped, is_inside = [], ALWAYS
    for axes, index in position:
        size = prod(domain[axis] for axis in axes)
        clamped.append((axes, index.clamped(size)))
        is_inside &= index.within(size)
    return clamped, is_inside


def row_to_read(row: Index, rows: int, *, in_patches: bool) -> Index:
    """The row, or one that is safe to read if it lies past the last. A thread's rows share what they can of the work.

    A patch past the last needs no other, since `within_domain` finds it outside.
    """
    if not varies(rows):
        return row.clamped(rows)
    run = gcd(rows, _SLAB_ROWS)  # so many neighbours are all inside, or all outside
    return row if in_patches else (row // run).clamped(rows // run) * run + row % run


@dataclass(frozen=True)
class Accumulators:
    """`results[slab]` has 16 rows, `slab_step` after those of the slab before, by `columns` columns of each side.

    The tensor cores give a thread runs of 2 columns. For narrow types, whose stores would then be too short, they
    become runs of 8: by an exchange among four threads, unless B was loaded `shuffled` into the order that gives them.
    Rows that do not consist of whole, aligned runs of 8 are stored by ragged_rows.cuh.
    With `paired_rows`, a thread's two rows are neighbours, and its stores run along those.
    """

    m: int
    n: int
    position: Placer
    batch: Index
    first_row: Index  # of the warp
    first_column: Index
    slabs: int
    slab_step: int
    columns: int
    k_slice: Index
    order: Literal["natural", "shuffled", "paired_rows"] = "natural"
    may_overhang: bool = False  # whether a row's position may lie outside the result, as in a patch of pixels

    def _place(self, epilogue: Epilogue, row: Index, column: Index) -> tuple[Position, Condition]:
        """A position that is safe to read, and whether it is this row's and column's."""
        safe_row = row_to_read(row, self.m, in_patches=self.may_overhang)
        position, is_inside = self.position(self.batch, safe_row, column.clamped(self.n)), ALWAYS
        if self.may_overhang:
            position, is_inside = within_domain(position, epilogue.program.domain)
        return position, row.within(self.m) & column.within(self.n) & is_inside

    def _row(self, half: Index) -> Index:
        within = _LANE // 4 * 2 + half if self.order == "paired_rows" else _LANE // 4 + half * 8
        return self.first_row + unrolled("slab", self.slabs) * self.slab_step + within

    def _column(self, number: Index) -> Index:
        """That of the thread's accumulators, in either of its rows, with this number."""
        pair = number // 2
        if self.order == "shuffled":
            groups = self.columns // 32
            return self.first_column + pair % groups * 32 + _LANE % 4 * 8 + pair // groups * 2 + number % 2
        return self.first_column + pair * 8 + _LANE % 4 * 2 + number % 2

    def _sums(self, epilogue: Epilogue, accumulator: Index) -> list[str]:
        return [f"results[slab][{side * self.columns // 2 + accumulator}]" for side in range(len(epilogue.sums))]

    def _is_ragged(self, epilogue: Epilogue) -> bool:
        """Never for a subclass of `Epilogue`, which does more than store each result at its position."""
        program, is_plain = epilogue.program, type(epilogue) is Epilogue and self.order == "natural"
        if not is_plain or self.columns % 32 or self.n < _SHORTEST_RAGGED or self.m <= 64:
            return False
        domain, (axes, _), stores = program.domain, self.position(ZERO, ZERO, ZERO)[-1], program.stores
        strides = (store.tensor.strides_over(domain) for store in stores)
        rows = (merged_axes([domain[axis] for axis in axes], [each[axis] for axis in axes]) for each in strides)
        are_dense = all(row == [(self.n, 1)] for row in rows)
        are_narrow = all(s.tensor.dtype.is_16bit and s.value.ctype == "float" and not s.placement for s in stores)
        are_vectors = self.n % 8 == 0 and all(is_vector(store.tensor, domain, axes, 8) for store in stores)
        return are_dense and are_narrow and not are_vectors

    def _run_length(self, epilogue: Epilogue) -> int:
        program = epilogue.program
        if self._is_ragged(epilogue):
            return 2
        is_narrow = any(tensor.dtype.size < 4 for tensor in program.tensors if tensor.size == program.main.size)
        repays_exchange = is_narrow and self.columns % 32 == 0 and self.n % 8 == 0 and self.m > 64
        return 8 if self.order == "shuffled" or (self.order == "natural" and repays_exchange) else 2

    def _width(self, epilogue: Epilogue) -> int:
        if self._is_ragged(epilogue):
            return 1
        run = self._run_length(epilogue)
        return run if (self.m if self.order == "paired_rows" else self.n) % run == 0 else 1

    def _tile(self, source: KernelSource, epilogue: Epilogue, count: int) -> ThreadTile:
        """`count` of the thread's vectors, from the one numbered by the variable `first` on."""
        run, width = self._run_length(epilogue), self._width(epilogue)
        pieces = run // width  # vectors in a run
        vector = unrolled("first", self.columns // 2 // width - count + 1) + vector_number(count)
        element = unrolled("e", width)
        if self.order == "paired_rows":
            number, half = vector // pieces, vector % pieces
            row, column = self._row(half), self._column(number)
            accumulator = number // 2 * 4 + (half + element) * 2 + number % 2
        else:
            half, group, piece = vector % 2, vector // 2 // pieces, vector // 2 % pieces
            row, column = self._row(half), self.first_column + (group * 4 + _LANE % 4) * run + piece
            pair = (piece + element) // 2
            pair = pair * (self.columns // 32) + group if self.order == "shuffled" else group * (run // 2) + pair
            accumulator = pair * 4 + half * 2 + (piece + element) % 2
        position, live = self._place(epilogue, row, column)
        if self.order == "paired_rows":
            position[-2:] = reversed(position[-2:])
        sums = self._sums(epilogue, accumulator)
        return epilogue.tile(source, position, sums, count=count, width=width, live=live, k_slice=self.k_slice)

    def one_row(self, source: KernelSource, epilogue: Epilogue) -> tuple[ThreadTile, int]:
        """A batch of the thread's vectors in the row `half`, from `first` on; and how many it has in all.

        They are where the tensor cores left them, so this must come before `finish`. It is not for `paired_rows`.
        """
        width, half = 2 if self.n % 2 == 0 else 1, unrolled("half", 2)
        vectors = self.columns // 4 // width
        count = next(size for size in range(_BATCH_OF_ELEMENTS // width, 0, -1) if vectors % size == 0)
        start = (unrolled("first", vectors - count + 1) + vector_number(count)) * width
        number = start + unrolled("e", width)
        position, live = self._place(epilogue, self._row(half), self._column(start))
        sums = self._sums(epilogue, number // 2 * 4 + half * 2 + number % 2)
        return epilogue.tile(source, position, sums, count=count, width=width, live=live), vectors

    def place_of_row(self, epilogue: Epilogue) -> tuple[Position, Condition]:
        """The position of the row `half` on all axes but the columns', and whether there is such a row."""
        position, live = self._place(epilogue, self._row(unrolled("half", 2)), ZERO)
        return position[:-1], live

    def prefetch(self, source: KernelSource, epilogue: Epilogue) -> str:
        """Asks L2 for the large tensors that the epilogue reads."""
        if self._run_length(epilogue) < 8:
            return ""
        tile = self._tile(source, epilogue, self.columns // 2 // self._width(epilogue))
        code = tile.prefetch(store.value for store in epilogue.program.stores)
        return code and f"if (lane % 2 == 0) FOR(slab, {self.slabs}) {{\n{code}\n}}"

    def _ragged_rows(self, source: KernelSource, epilogue: Epilogue, name: str, tensor: Tensor) -> str:
        """Declares the `RaggedRow` of each of the thread's two rows."""
        row, domain = self._row(unrolled("half", 2)), epilogue.program.domain
        position, live = self._place(epilogue, row, self.first_column)
        strides = tensor.strides_over(domain)
        terms = (offset_of(index, [domain[a] for a in axes], [strides[a] for a in axes]) for axes, index in position)
        start = source.address(Access(tensor, sum(terms, ZERO)), written=True)
        length = f"{live} ? (int)min((Index)({self.n - self.first_column}), (Index){self.columns}) : 0"
        kind = f"RaggedRow<{tensor.dtype.cuda}, {int(is_vector(tensor, domain, position[-1][0], 8))}>"
        return f"{kind} {name}[2]; FOR(half, 2) {name}[half] = {{{start}, {length}}};"

    def _finish_ragged(self, source: KernelSource, epilogue: Epilogue) -> str:
        """The results of 32 columns are computed where they lie, and only then change threads."""
        source.headers["ragged_rows.cuh"] = None
        stores, tile = {source.variable(): store for store in epilogue.program.stores}, self._tile(source, epilogue, 16)
        values = [store.value for store in stores.values()]

        def hold(names: Names) -> str:
            return " ".join(f"{row}_held[u % 2][u / 2] = {names[s.value]};" for row, s in stores.items())

        lines = [
            f"FOR(slab, {self.slabs}) {{",
            *(self._ragged_rows(source, epilogue, row, store.tensor) for row, store in stores.items()),
            f"UNROLL for (int first = 0; first < {self.columns // 2}; first += 16) {{",
            *(f"float {row}_held[2][8];" for row in stores),
            tile.fetch(values),
            tile.each(values, hold),
            *(f"FOR(half, 2) {row}[half].add(2 * first, {row}_held[half]);" for row in stores),
            "}",
            *(f"FOR(half, 2) {row}[half].finish({self.columns});" for row in stores),
            "}",
        ]
        return "\n".join(lines)

    def _vectors_in_a_batch(self, epilogue: Epilogue, vectors: int) -> int:
        """Of a slab's `vectors`, in both rows. The last batch may have fewer."""
        accumulators = self.slabs * len(epilogue.sums) * self.columns // 2
        element_bytes = sum(tensor.dtype.size for tensor in epilogue.program.tensors if tensor.size > 1)
        would_spill = accumulators > _MANY_ACCUMULATORS and element_bytes > _MANY_BYTES
        elements = _BATCH_OF_ELEMENTS // 2 if would_spill else _BATCH_OF_ELEMENTS
        return 2 * even_share(vectors // 2, elements // self._width(epilogue))

    def finish(self, source: KernelSource, epilogue: Epilogue) -> str:
        if self._is_ragged(epilogue):
            return self._finish_ragged(source, epilogue)
        vectors = self.columns // 2 // self._width(epilogue)
        count = self._vectors_in_a_batch(epilogue, vectors)
        whole = vectors // count * count
        loops = [self._finish_vectors(source, epilogue, 0, whole, count)]
        if whole < vectors:
            loops.append(self._finish_vectors(source, epilogue, whole, vectors, vectors - whole))
        return "\n".join([f"FOR(slab, {self.slabs}) {{", *loops, "}"])

    def _finish_vectors(self, source: KernelSource, epilogue: Epilogue, start: int, end: int, count: int) -> str:
        """Those of a slab from `start` to `end`, in batches of `count`. Each batch waits for memory once."""
        code = self._tile(source, epilogue, count).run(epilogue.program.stores)
        if self.order == "natural" and self._run_length(epilogue) == 8:
            runs = f"results[slab] + side * {self.columns // 2} + 8 * first"
            code = f"FOR(side, {len(epilogue.sums)}) FOR(i, {count // 2}) exchange_runs({runs} + 16 * i);\n{code}"
        return f"UNROLL for (int first = {start}; first < {end}; first += {count}) {{\n{code}\n}}"

    def scales(self, source: KernelSource, of_a: BlockScale | None, of_b: BlockScale | None, k: Index) -> str:
        """The body of a function that returns the `BlockScales` for the term `k` and the variable `slab`."""
        rows = columns = "1"
        count = 1
        if of_a:
            rows = source.read(of_a.at(self.batch, self._row(unrolled("i", 2)).clamped(self.m), k))
        if of_b:
            number = unrolled("i", self.columns // 4)
            access = of_b.at(self.batch, self._column(number).clamped(self.n), k)
            columns, count = source.read(access), self.columns // 4 if depends_on(access.offset, number) else 1
        return (
            f"BlockScales<{count}> found;\nFOR(i, 2) found.rows[i] = {rows};\n"
            f"FOR(i, {count}) found.columns[i] = {columns};\nreturn found;"
        )
