"""The kernel for rows that do not stay in registers: it sweeps over them once for the sums, and once to write."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from cudnn_compile.backends.generated.codegen.index import ALWAYS, Condition, Index, flag, offset_of, variable
from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import KernelSource
from cudnn_compile.backends.generated.codegen.tile import Position, ThreadTile, vector_number
from cudnn_compile.backends.generated.codegen.values import Load, Store, Sum, Value, in_order, sums_by_turn
from cudnn_compile.backends.generated.reduce.merging import Accumulation, accumulate, accumulations, merged, start_of
from cudnn_compile.backends.generated.reduce.rows import in_place_of_rows, row_declarations
from cudnn_compile.backends.generated.reduce.sweep_shape import Sweep, shares_vectors
from cudnn_compile.ir import Shape, Tensor
from cudnn_compile.plan.steps import KernelLaunch

_ROLLED = '_Pragma("unroll 1")'  # a chunk already has enough loads in flight


@dataclass
class _PeeledTile(ThreadTile):
    """Vectors that start on a boundary in `model`'s memory, though the rows do not."""

    model: Tensor | None = None

    def _is_vector(self, tensor: Tensor) -> bool:
        return self.model is not None and shares_vectors(tensor, self.model, self.domain, self.width)

    def _step(self, strides: Shape) -> int | None:
        return None if any(strides[axis] for axis in self.position[-1][0]) else 0


class SweepWriter:
    """Writes one kernel, phase by phase. `program` is the whole that it is a part of."""

    def __init__(self, program: Program, sweep: Sweep) -> None:
        self.program, self.sweep, self.source = program, sweep, KernelSource()
        self.abreast = sweep.shape.abreast
        self.row, self.part = variable("row", sweep.rows), variable("part", sweep.shape.parts)
        self.known: dict[Value, str] = {}  # what has one value for each of the thread's rows, in registers
        self.stores: list[Store] = []
        self.lines: list[str] = []
        if sweep.peeled:
            strides = program.main.strides_over(program.domain)
            start = offset_of(self.row, [program.domain[a] for a in sweep.outer], [strides[a] for a in sweep.outer])
            width = sweep.shape.width
            self.lines.append(f"const u32 head = ({width} - ({start % width})) % {width};")

    def _register(self, value: Value, initial: str = "0") -> str:
        """Declares the registers for a value of each row, and returns their array."""
        name = self.source.variable()
        self.lines.append(f"{value.ctype} {name}[ABREAST]; FOR(e, ABREAST) {name}[e] = {initial};")
        self.known[value] = f"{name}[e % ABREAST]"
        return name

    def _row_tile(self, slice_number: Index | None = None) -> ThreadTile:
        """One element of each of the thread's rows; with `slice_number`, in a tensor of partial sums."""
        domain = self.program.domain
        position: Position = [(self.sweep.outer, self.row * self.abreast)]
        if slice_number is not None:
            domain = (self.sweep.shape.slices, *domain)
            position.insert(0, ((-len(domain),), slice_number))
        return ThreadTile(self.source, domain, position, width=self.abreast, known=dict(self.known))

    def _hoist(self, roots: Iterable[Value]) -> None:
        """Loads what is the same all along a row. The compiler would not move a load out of a loop that stores."""
        for load in in_order(roots, self.known):
            if isinstance(load, Load):
                strides = load.tensor.strides_over(self.program.domain)
                if not any(strides[axis] for axis in self.sweep.inner):
                    self._assign(load, load, self._row_tile())

    def _assign(self, target: Value, value: Value, tile: ThreadTile) -> str:
        name = self._register(target)
        self.lines.append(tile.fetch([value]) + tile.each([value], lambda names: f"{name}[e] = {names[value]};"))
        return name

    def _chunk_tile(self, live: Condition) -> ThreadTile:
        sweep, shape, domain = self.sweep, self.sweep.shape, self.program.domain
        vector = (variable("chunk", sweep.chunks) * shape.count + vector_number(shape.count)) * shape.parts + self.part
        column = vector.clamped(sweep.vectors) * (shape.width // self.abreast)
        position = [(sweep.outer, self.row * self.abreast), (sweep.inner, column)]
        if self.abreast > 1:  # vectors run across the rows
            position.reverse()
        rest = shape.count, shape.width, live & vector.within(sweep.vectors), dict(self.known)
        if not sweep.peeled:
            return ThreadTile(self.source, domain, position, *rest)
        position[1] = sweep.inner, column + variable("head", shape.width)
        return _PeeledTile(self.source, domain, position, *rest, model=self.program.main)

    def _over_the_row(self, code: Callable[[ThreadTile], str], *, writes: bool) -> None:
        """Writing starts from the end, which is what the caches still hold of the sweep before."""
        sweep, live = self.sweep, flag("real_row") if writes else ALWAYS
        chunk = f"{sweep.chunks - 1} - step" if writes else "step"
        loop = f"for (Index step = slice; step < {sweep.chunks}; step += {sweep.shape.slices})"
        self.lines.append(f"{_ROLLED} {loop} {{\nconst Index chunk = {chunk};\n{code(self._chunk_tile(live))}\n}}")
        if sweep.peeled:  # the elements before the first vector and after the last
            in_vectors = sweep.vectors * sweep.shape.width
            position = [(sweep.outer, self.row), (sweep.inner, variable("edge", sweep.columns))]
            tile = ThreadTile(self.source, self.program.domain, position, live=live, known=dict(self.known))
            edge = f"const Index edge = part < head ? part : part + {in_vectors};"
            self.lines.append(f"if (slice == 0 && part < {sweep.columns - in_vectors}) {{\n{edge}\n{code(tile)}\n}}")

    def _start(self, steps: Sequence[Accumulation]) -> dict[Value, str]:
        """Declares the states, and returns the array of each."""
        arrays = {}
        for step in steps:
            for value in step.state:
                arrays[value] = self._register(value, start_of(value))
        self.lines += (f"FOR(e, ABREAST) {step.call(step.before, self.known)}" for step in steps if step.before)
        return arrays

    def _share(self, total: Sum, array: str) -> None:
        self.lines.append(f"row_sums<{total.combiner}>({array}, of_warps, of_rows);")

    def sum(self, sums: Sequence[Sum]) -> None:
        """One pass. Afterwards each thread has the sums over its block's slice of the row."""
        steps = accumulations(sums)
        self._hoist(term for step in steps for term in step.terms)
        self._start(steps)
        self._over_the_row(lambda tile: accumulate(steps, tile), writes=False)
        self.lines += (f"FOR(e, ABREAST) {step.call(step.after, self.known)}" for step in steps if step.after)
        of_threads = {total: Value(total.ctype) for total in sums}
        self.known |= {part: self.known[total] for total, part in of_threads.items()}
        for total, whole in merged(of_threads, ()).items():
            self._share(whole, self._assign(whole, whole.term, self._row_tile()))
            self.known[total] = self.known[whole]

    def publish(self, partials: Mapping[Sum, Tensor]) -> None:
        """Stores this slice's sums, for a later kernel."""
        tile = self._row_tile(variable("slice", self.sweep.shape.slices))
        stores = [Store(tensor, total) for total, tensor in partials.items()]
        self.lines.append(f"if (part == 0 && real_row) {{\n{tile.store(stores)}\n}}")

    def collect(self, wholes: Mapping[Sum, Sum]) -> None:
        """Finds each sum from what the slices published. `wholes` has it as a sum over those."""
        slices = self.sweep.shape.slices
        for turn in sums_by_turn(wholes.values()):
            steps = accumulations(turn)
            arrays = self._start(steps)
            adding = accumulate(steps, self._row_tile(variable("other", slices)))
            self.lines.append(f"for (Index other = part; other < {slices}; other += PARTS) {{\n{adding}\n}}")
            for whole in turn:
                self._share(whole, arrays[whole])
        self.known |= {total: self.known[whole] for total, whole in wholes.items()}

    def write(self, stores: Sequence[Store]) -> None:
        """Stores the results, whose sums must all be at hand."""
        self.stores += stores
        whole = [store for store in stores if store.tensor.size == prod(self.program.domain)]
        if per_row := [store for store in stores if store not in whole]:
            self.lines.append(f"if (slice == 0 && part == 0 && real_row) {{\n{self._row_tile().run(per_row)}\n}}")
        if whole:
            self._hoist(store.value for store in whole)
            self._over_the_row(lambda tile: tile.run(whole), writes=True)

    def launch(self) -> KernelLaunch:
        sweep, shape = self.sweep, self.sweep.shape
        block = variable("blockIdx.x", sweep.row_blocks * shape.slices)
        is_wide = any(total.ctype in ("double", "i64") for total in self.program.sums)
        return self.source.launch(
            "reduce/sweep",
            [self.program],
            grid=sweep.row_blocks * shape.slices,
            block=shape.parts * shape.group,
            in_place=in_place_of_rows(self.program.keeping(self.stores)) if self.stores else (),
            blocks_per_sm=sweep.blocks_per_sm,
            declarations=row_declarations(shape, sweep.rows, merges=True),
            abreast=self.abreast,
            widest_sum="u64" if is_wide else "u32",
            block_number=block % sweep.row_blocks,
            slice=block // sweep.row_blocks,
            body="\n".join(self.lines),
        )
