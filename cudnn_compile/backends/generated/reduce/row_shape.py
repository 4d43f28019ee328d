"""How threads and blocks share out the rows of a reduction."""

from dataclasses import dataclass, replace

from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import power_of_two_from
from cudnn_compile.backends.generated.codegen.values import Axes
from cudnn_compile.backends.generated.pointwise.elementwise import widest_vector
from cudnn_compile.devices import Device
from cudnn_compile.rounding import ceil_div, round_up
from cudnn_compile.sizes import most

_MOST_HELD = 32  # elements of a row that a thread keeps in registers


@dataclass(frozen=True)
class RowShape:
    """`parts` threads share a row, each taking `count` vectors of `width` at a time; a block has `group` rows.

    With `across`, a vector is of neighbouring rows instead, and `group` counts such vectors.
    With several `slices`, so many blocks share a row in a sweep, and each sums only its own part.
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
        notes = [f"{self.group}x{self.parts} threads", f"{self.count}x{self.width} elements"]
        if self.slices > 1:
            notes.append(f"{self.slices} slices")
        if self.spread:
            notes.append("spread")
        return ", ".join(notes)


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
    rows, columns = most(program.size(outer)), most(program.size(inner))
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
    needed = ceil_div(most(columns), shape.width * shape.parts)
    return replace(shape, count=needed) if needed * shape.width <= _MOST_HELD else shape


def can_spread(program: Program, summed: Axes, shape: RowShape, device: Device) -> bool:
    """Whether the rows are so few that one multiprocessor's rate of stores is what they wait for."""
    rows, columns = map(program.size, split_axes(program, summed))
    idle = shape.group == 1 and shape.count > 1 and rows * shape.count <= device.multiprocessors
    return idle and shape.reach >= columns and any(store.tensor.size == rows * columns for store in program.stores)
