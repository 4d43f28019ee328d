"""The code that reads and writes a tensor at computed coordinates, with vectors wherever those allow it.

Every access is tested against the tensor's dims, unless the ranges of its coordinates show that it lies inside.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import NamedTuple

from cudnn_compile.backends.generated.codegen.index import (
    ALWAYS,
    ZERO,
    Condition,
    Index,
    depends_on,
    unrolled,
    variable,
)
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource, power_of_two_from
from cudnn_compile.backends.generated.codegen.values import Lookup, Placement, literal, register_type
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape, Tensor
from cudnn_compile.ops.indexing import AlongAxis
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import gcd, varies

_LONGEST_RUN = 128  # elements that one vector's loads may span


class Fetched(NamedTuple):
    """`loads` go first. After them, `element` is an expression for the vector `u` and the element `e`."""

    loads: str
    element: str


class _Run(NamedTuple):
    """Aligned pieces of `width` elements, from `start` on along `axis`. The wanted element is number `within`."""

    axis: int
    start: Index
    within: Index
    width: int


def inside(tensor: Tensor, coordinates: Sequence[Index]) -> Condition:
    condition = ALWAYS
    for coordinate, size in zip(coordinates, tensor.dim, strict=True):
        condition &= coordinate.within(size)
    return condition


def _run_of(tensor: Tensor, coordinates: Sequence[Index], varying: Index) -> _Run | None:
    """The vectors that hold the elements for all values of the variables in `varying`, if they lie in one line."""
    axis = tensor.axis_order[-1]
    others = [ZERO if number == axis else coordinate for number, coordinate in enumerate(coordinates)]
    moving = coordinates[axis].part_in(varying).unrolled_part()
    base = coordinates[axis] - moving
    is_short = not varies(moving.high) and moving.high < _LONGEST_RUN
    if tensor.stride[axis] != 1 or not is_short or any(depends_on(each, varying) for each in (*others, base)):
        return None
    widest = min(min(16, tensor.alignment) // tensor.dtype.size, power_of_two_from(moving.high + 1))
    alignments = (base - base.constant).alignment, Access.at(tensor, others).offset.alignment
    width = gcd(widest, tensor.dim[axis], *alignments)
    if tensor.dtype is DType.INT4:  # eight neighbours are its only vector
        width = 8 if width >= 8 else 1
    if varies(skew := base.constant % width):
        return None
    return _Run(axis, base - skew, moving + skew, width) if width > 1 else None


@dataclass(frozen=True)
class Vectors:
    """A thread's `count` vectors of `width` elements, indexed in the code by `u` and `e`."""

    source: KernelSource
    count: int = 1
    width: int = 1

    @property
    def element(self) -> Index:
        return unrolled("e", self.width)

    def each(self, statement: str) -> str:
        return f"FOR(u, {self.count}) FOR(e, {self.width}) {{ {statement} }}"

    def array(self, ctype: str) -> tuple[str, str]:
        """The declaration of a value for each element, and the expression of one."""
        name = self.source.variable()
        return f"{ctype} {name}[{self.count}][{self.width}];", f"{name}[u][e]"

    def fetch(
        self, tensor: Tensor, coordinates: Sequence[Index], ctype: str, fill: float = 0, varying: Index = ZERO
    ) -> Fetched:
        """The tensor's element, or `fill` outside it. `loads` cover every value of `e` and of those in `varying`."""
        source = self.source
        source.headers["lookups.cuh"] = None
        is_inside, dtype = inside(tensor, coordinates), tensor.dtype
        is_storable = repr(float(fill)) == "0.0" or (dtype.is_float and not dtype.is_fp8 and not math.isfinite(fill))
        stored_fill = f", {literal(float(fill), 'float')}" if is_storable and fill else ""

        def load(at: Sequence[Index], width: int) -> str:
            address, condition = source.address(Access.at(tensor, at)), inside(tensor, at)
            if condition == ALWAYS:
                return f"load<{width}>({address})"
            return f"load_or<{width}>({condition}, {address}{stored_fill})"

        loads = ""
        element = (
            f"{load(coordinates, 1)}[0]" if stored_fill else source.read(Access.at(tensor, coordinates, is_inside))
        )
        if dtype is not DType.INT4 and (run := _run_of(tensor, coordinates, self.element + varying)):
            name, pieces = source.variable(), ceil_div(run.within.high + 1, run.width)
            at = [*coordinates]
            at[run.axis] = run.start + unrolled("piece", pieces) * run.width
            loads = (
                f"Pack<{dtype.cuda}, {run.width}> {name}[{self.count}][{pieces}];\n"
                f"FOR(u, {self.count}) FOR(piece, {pieces}) {name}[u][piece] = {load(at, run.width)};"
            )
            element = f"{name}[u][{run.within // run.width}][{run.within % run.width}]"
        element = element if ctype == register_type(dtype) else f"({ctype}){element}"
        if is_storable or is_inside == ALWAYS:
            return Fetched(loads, element)
        return Fetched(loads, f"({is_inside} ? {element} : {literal(fill, ctype)})")

    def write(
        self, tensor: Tensor, coordinates: Sequence[Index], values: str, varying: Index = ZERO, *, adds: bool = False
    ) -> str:
        """Stores the array `values` of the vector `u`, or `adds` it atomically, wherever that is inside the tensor."""
        run = None if adds else _run_of(tensor, coordinates, self.element + varying)
        if run and (run.width, run.within) == (self.width, self.element):
            at = [run.start if axis == run.axis else coordinate for axis, coordinate in enumerate(coordinates)]
            start = self.source.address(Access.at(tensor, at), written=True)
            return f"if ({inside(tensor, at)}) store({start}, {values});"
        address = self.source.address(Access.at(tensor, coordinates), written=True)
        value = f"narrow<{tensor.dtype.cuda}>({values}[e])"
        statement = f"atomicAdd({address}, {value});" if adds else f"*({address}) = {value};"
        return f"FOR(e, {self.width}) if ({inside(tensor, coordinates)}) {statement}"


class Picked(NamedTuple):
    """The coordinates that an index picks, once `loads` have run. `varying` is what in them changes with `e`."""

    loads: str
    coordinates: list[Index]
    varying: Index


@dataclass(frozen=True, kw_only=True)
class Site(Vectors):
    """Vectors in a kernel's domain. `coordinate` gives an element's along an axis that counts from the end."""

    coordinate: Callable[[int], Index]

    def position(self, dim: Shape) -> list[Index]:
        """The element's coordinates in a tensor that broadcasts to the domain."""
        return [self.coordinate(axis - len(dim)) if size > 1 else ZERO for axis, size in enumerate(dim)]

    def picked(self, op: AlongAxis, dim: Shape, index: Tensor) -> Picked:
        """Where the element lies in a tensor of these dims. An index out of range gives a place just past its end."""
        position, count = self.position(op.picked_dim(dim, index.dim)), dim[op.axis]
        after = op.axis + len(index.dim) - op.batch_dims
        at = [*position[: op.batch_dims], *position[op.axis : after]]
        self.source.headers["lookups.cuh"] = None
        if index.value is not None:
            found = Fetched("", literal(index.value, "i64"))
        elif index.role == "scalar":
            found = Fetched("", self.source.parameter(index))
        else:
            found = self.fetch(index, at, "i64")
        ctype, by_element = "u32" if count < 2**31 else "u64", any(depends_on(each, self.element) for each in at)
        slots = self if by_element else Vectors(self.source, self.count)
        declaration, name = slots.array(ctype)
        resolving = slots.each(f"{name} = slot_of<{ctype}>({found.element}, {count});")
        slot = variable(name if by_element else name.replace("[e]", "[0]"), count + 1)
        coordinates = [*position[: op.axis], slot, *position[after:]]
        return Picked(f"{found.loads}\n{declaration}\n{resolving}", coordinates, slot if by_element else ZERO)

    def place(self, placement: Placement, values: str) -> Fetched:
        """The loads of the indices, and then the statement that stores the array `values` of the vector `u`."""
        target = placement.target
        loads, coordinates, varying = self.picked(placement.op, target.dim, placement.index)
        return Fetched(loads, self.write(target, coordinates, values, varying, adds=placement.op.mode == "ADD"))


@singledispatch
def look_up(value: Lookup, site: Site) -> Fetched:
    """The code for a lookup. Each kind registers its own."""
    raise NotImplementedError(type(value).__name__)
