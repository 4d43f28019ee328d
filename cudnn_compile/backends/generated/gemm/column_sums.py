"""Products whose epilogue also sums down their columns: a batch norm's statistics or gradients, or a bias's gradient.

That saves a pass over the result. One launch clears the partial sums, the product adds to them, a third adds them up,
and a last one writes whatever needs the totals. Each warp of the persistent kernel has a row of partial sums to
itself, so its atomic additions always come in the same order.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from math import prod
from typing import Any

from cudnn_compile.backends.generated.codegen.centred import SquaredDeviations
from cudnn_compile.backends.generated.codegen.index import variable
from cudnn_compile.backends.generated.codegen.program import Program, build_program
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource
from cudnn_compile.backends.generated.codegen.tile import Names, Position, ThreadTile
from cudnn_compile.backends.generated.codegen.values import (
    Apply,
    Axes,
    Load,
    Random,
    Store,
    Sum,
    Value,
    apply,
    cast,
    in_order,
    rounded,
    substituted,
)
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Epilogue, SummedContraction
from cudnn_compile.backends.generated.gemm.hopper import hopper_kernels
from cudnn_compile.backends.generated.pointwise.elementwise import linear_blocks, map_kernel, widest_vector
from cudnn_compile.backends.generated.pointwise.families import linear_map
from cudnn_compile.backends.generated.reduce.partials import plain_rows
from cudnn_compile.devices import Device
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Tensor, packed_strides
from cudnn_compile.ops.convolution import ConvDgrad, ConvFprop
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.passes.column_sums import ColumnSums, column_sums
from cudnn_compile.passes.cost import LAUNCH_US, floor_us
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.sizes import typical, varies

_WARPS = 8  # of a block of `hopper` that run its epilogue, at most. They follow the four of its producer.
_WIDTH = 8
_LEAST_SAVING = 3  # the result's bytes over those of the partial sums
_TRIED = 3
_THREADS = 128


class _UnsuitedError(Exception):
    """A thread's results are not in runs of eight columns."""


@dataclass
class _SummingTile(ThreadTile):
    """As `Accumulators` lays them out, vectors 2g and 2g + 1 have the same columns, and so have lanes four apart."""

    terms: Sequence[Value] = ()
    partial_sums: Tensor | None = None  # [term, warp, column]

    def prefetch(self, values: Iterable[Value]) -> str:
        return super().prefetch([*values, *self.terms])

    def run(self, stores: Sequence[Store]) -> str:
        assert self.partial_sums
        source, name = self.source, self.source.variable()
        count, warps, _ = self.partial_sums.dim
        warp = variable("blockIdx.x", warps // _WARPS) * _WARPS + variable("threadIdx.x", 384) // 32 % _WARPS
        column = self.position[-1][1] + variable("lane", 32) // 4
        target = source.address(Access.at(self.partial_sums, [variable("term", count), warp, column]), written=True)

        def add(names: Names) -> str:
            additions = (f"{name}[{number}][u / 2][e] += {names[term]};" for number, term in enumerate(self.terms))
            return f"if ({self.live}) {{ {' '.join(additions)} }}"

        source.headers["column_sums.cuh"] = None
        pieces = (
            f"{self.fetch(self.terms)}\n{super().run(stores)}",
            f"float {name}[{count}][{self.count // 2}][{_WIDTH}] = {{}};\n{self.each(self.terms, add)}",
            f"FOR(term, {count}) FOR(u, {self.count}) if (u % 2 == 0)",
            f"  atomicAdd({target}, sum_down_columns({name}[term][u / 2]));",
        )
        return "\n".join(pieces)


@dataclass(frozen=True)
class _SummingEpilogue(Epilogue):
    terms: Sequence[Value] = ()
    partial_sums: Tensor | None = None
    columns: Axes = ()

    def tile(self, source: KernelSource, position: Position, sums: Sequence[str], **rest: Any) -> ThreadTile:
        tile = super().tile(source, position, sums, **rest)
        if tile.width != _WIDTH or tile.count % 2 or position[-1][0] != self.columns:
            raise _UnsuitedError
        return _SummingTile(**tile.arguments, terms=self.terms, partial_sums=self.partial_sums)


@dataclass(frozen=True)
class _Summing(SummedContraction):
    """`terms` load the region's outputs, for which the epilogue has the values at hand."""

    terms: Sequence[Value] = ()
    partial_sums: Tensor | None = None
    columns: Axes = ()

    def epilogue(self, sums: Sequence[Value] = ()) -> Epilogue:
        whole = super().epilogue(sums)
        stored = {store.tensor.name: rounded(store.value, store.tensor.dtype) for store in whole.program.stores}
        loads = (value for value in in_order(self.terms) if isinstance(value, Load) and value.tensor.name in stored)
        at_hand: dict[Value, Value] = {load: stored[load.tensor.name] for load in loads}
        terms = [store.value for store in substituted([Store(self.result, term) for term in self.terms], at_hand)]
        return _SummingEpilogue(whole.program, whole.sums, False, terms, self.partial_sums, self.columns)


def _term(total: Sum) -> Value | None:
    """What the epilogue adds up for this sum. None if that needs another sum.

    A variance is taken from the squares. Those of 16-bit values are exact in FLOAT, and the totals are DOUBLE, so
    the error of subtracting the mean stays below the variance of the values' own rounding.
    """
    term = total.term
    if isinstance(total, SquaredDeviations):
        x = total.centre.term
        term = apply(x.ctype, "{0} * {0}", x) if isinstance(x, Load) and x.tensor.dtype.is_16bit else term
    is_plain = total.combiner == "SUM" and total.ctype == "float"
    return term if is_plain and not any(isinstance(each, Sum | Random) for each in in_order([term])) else None


@dataclass(frozen=True)
class _AfterTheProduct:
    """The launches around the product, for the `program` of the nodes from the sums on."""

    program: Program
    axis: int  # of the columns
    device: Device

    @property
    def _columns(self) -> int:
        return self.program.domain[self.axis]

    def _per_column(self, name: str, *outer: int) -> Tensor:
        dim = (*outer, *(size if axis == self.axis else 1 for axis, size in self._axes))
        return Tensor(name, dim, packed_strides(dim), DType.FLOAT, "virtual")

    @property
    def _axes(self) -> Iterator[tuple[int, int]]:
        return enumerate(self.program.domain, -len(self.program.domain))

    @property
    def partial_sums(self) -> Tensor:
        dim = len(self.program.sums), _WARPS * self.device.multiprocessors, self._columns
        return Tensor("partial", dim, packed_strides(dim), DType.FLOAT, "virtual")

    def clearing(self) -> KernelLaunch:
        (launch,) = linear_map(Program((Store(self.partial_sums, apply("float", "0")),)), 4, 2).launches
        return launch

    def _totals(self) -> Mapping[Value, Value]:
        """Each sum, from the partial sums. All lie in one buffer, so each loads a window on it."""
        warps, rows = self.partial_sums.dim[1], prod(self.program.domain) // self._columns
        wide: dict[Value, Value] = {}
        for number, total in enumerate(self.program.sums):
            part = Load("float", self._per_column(f"partial{number}", warps))
            wide[total] = Sum("double", cast(part, "double"), (-len(part.tensor.dim),))
            if isinstance(total, SquaredDeviations):
                wide[total] = apply(
                    "double", f"maximum({{0}} - {{1}} * {{1}} / {rows}, 0.)", wide[total], wide[total.centre]
                )
        return {total: cast(value, "float") for total, value in wide.items()}

    def _coefficients(self, stores: Sequence[Store]) -> list[Value]:
        """The last values on the way from the sums to these stores that are the same for a whole column."""
        per_column, summed, found = set[Value](), set[Value](), dict[Value, None]()
        for value in in_order((store.value for store in stores), self.program.sums):
            operands = set(value.operands)
            if isinstance(value, Load) and value.tensor.size <= self._columns:
                strides = value.tensor.strides_over(self.program.domain)
                per_column |= set() if any(strides[axis] for axis, _ in self._axes if axis != self.axis) else {value}
            elif isinstance(value, Apply) and value.ctype == "float" and operands <= {*per_column, *self.program.sums}:
                per_column.add(value)
                summed |= {value} if operands & {*summed, *self.program.sums} else set()
            else:
                found |= dict.fromkeys(each for each in value.operands if each in summed or each in self.program.sums)
        roots = (store.value for store in stores if store.value in summed or store.value in self.program.sums)
        return [*found, *(root for root in roots if root not in found)]

    def finish(self) -> Generated:
        """Adds up the partial sums, and then writes the large results, from the end that is still in L2."""
        large = [store for store in self.program.stores if store.tensor.size > self._columns]
        kept = {value: self._per_column(f"coefficient{i}") for i, value in enumerate(self._coefficients(large))}
        small = [
            *(store for store in self.program.stores if store not in large),
            *(Store(t, v) for v, t in kept.items()),
        ]
        finishing = Program(tuple(substituted(small, self._totals())))
        launches = [plain_rows(finishing, finishing.sums[0].axes, self.device)]
        if large:
            loads: dict[Value, Value] = {value: Load("float", tensor) for value, tensor in kept.items()}
            writing, source = self.program.keeping(substituted(large, loads)), KernelSource()
            blocks = linear_blocks(source, writing, widest_vector(writing, writing.axes, whole=False), 2, _THREADS)
            backwards = f"const u32 from_the_end = {blocks.number - 1} - block;\n{{\nconst u32 block = from_the_end;"
            launches.append(map_kernel(source, [blocks._replace(code=f"{backwards}\n{blocks.code}\n}}")], _THREADS))
        return Generated("", tuple(launches), tuple(kept.values()))


def _kernels(region: Graph, parts: ColumnSums, device: Device) -> Iterator[Generated]:
    program = build_program(parts.rest, literal_types=False)
    after, terms = _AfterTheProduct(program, parts.axis, device), list(filter(None, map(_term, program.sums)))
    stored, partial_sums = parts.product.having("output"), after.partial_sums
    is_worthwhile = not varies(partial_sums.size) and _LEAST_SAVING * partial_sums.nbytes <= typical(stored[0].nbytes)
    if len(terms) < len(program.sums) or not terms or not is_worthwhile:
        return
    work = replace(_Summing.of(parts.product, device), terms=terms, partial_sums=partial_sums, columns=(parts.axis,))
    finish, each = after.finish(), partial_sums.nbytes // len(terms)
    buffers = (partial_sums, *finish.buffers, *(t for t in stored if region.tensors[t.name].role == "virtual"))
    windows = tuple((f"partial{number}", partial_sums.name, number * each) for number in range(len(terms)))
    expected = 1.15 * (floor_us(parts.product, device) + floor_us(parts.rest, device) + 4 * LAUNCH_US)
    slowdown = expected / (floor_us(region, device) + LAUNCH_US)
    for kernel in islice(hopper_kernels(work), _TRIED):
        launches = (after.clearing(), *kernel.launches, *finish.launches)
        yield Generated(f"{kernel.configuration}, with sums", launches, buffers, slowdown, windows)


@family(
    "hopper",
    slowdown=1.15,
    contractions=(Matmul, ConvFprop, ConvDgrad),
    fuses=("column sums",),
    needs=("wgmma",),
    reads_sizes=True,
)
def _hopper(region: Graph, device: Device) -> Iterator[Generated]:
    if parts := column_sums(region):
        with suppress(_UnsuitedError):
            yield from _kernels(region, parts, device)
