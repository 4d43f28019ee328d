"""Kernels for programs without sums."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from cudnn_compile.backends.generated.codegen.index import variable
from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import KernelSource, in_ranges
from cudnn_compile.backends.generated.codegen.tile import ThreadTile, is_vector, vector_number
from cudnn_compile.backends.generated.codegen.values import Axes, Random
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import gcd, least, most

TRANSPOSING_THREADS = 256


class Blocks(NamedTuple):
    """So many blocks run `program` by `code`, in which each finds its number in the variable `block`."""

    program: Program
    number: int
    code: str
    is_transposing: bool = False


def widest_vector(program: Program, axes: Axes, *, whole: bool = True) -> int:
    """How many elements a thread moves at once along `axes`. With `whole`, the vectors must cover them exactly."""
    large = [t for t in program.tensors if t.size == program.main.size]
    drawn = any(isinstance(value, Random) for value in program.values)  # a counter gives eight elements
    width = 8 if drawn else min(8, 16 // min(t.dtype.size for t in large))
    if program.looked_up:  # a vector can be looked up as one only if it stays on one axis
        width = gcd(width, program.size(axes[-1:]))
    while width > 1 and (
        least(program.size(axes)) < width
        or (whole and program.size(axes) % width)
        or not any(is_vector(t, program.domain, axes, width) for t in large)
    ):
        width //= 2
    return width


def in_place_pairs(program: Program) -> Iterator[tuple[str, str]]:
    """The (written, read) tensors that may share memory, given that a thread loads its elements before it stores."""
    domain = program.domain
    for written in (s.tensor for s in program.stores if s.tensor.size == prod(domain) and not s.placement):
        for read in (tensor for tensor in program.loaded if tensor.name not in program.looked_up):
            if (read.dtype.size, read.strides_over(domain)) == (written.dtype.size, written.strides_over(domain)):
                yield written.name, read.name


def in_place_pairs_of_all(programs: Sequence[Program]) -> list[tuple[str, str]]:
    """The same for programs that run in different blocks, none of which may overwrite what another reads."""
    readers = Counter(name for program in programs for name in program.looked_up.union(t.name for t in program.loaded))
    return [pair for program in programs for pair in in_place_pairs(program) if readers[pair[1]] == 1]


def map_kernel(source: KernelSource, parts: Sequence[Blocks], threads: int) -> KernelLaunch:
    """One launch, in which each part has its own range of the blocks."""
    programs = [part.program for part in parts]
    # Without a number of blocks, the compiler saves registers by keeping only half a transpose's loads in flight.
    launch_bounds = f"{threads}, 2" if any(part.is_transposing for part in parts) else threads
    return source.launch(
        "pointwise/map",
        programs,
        grid=sum(part.number for part in parts),
        block=threads,
        launch_bounds=launch_bounds,
        in_place=in_place_pairs_of_all(programs),
        body=in_ranges("blockIdx.x", "block", [(part.number, part.code) for part in parts]),
    )


def linear_blocks(source: KernelSource, program: Program, width: int, count: int, threads: int) -> Blocks:
    """Threads follow the main tensor's memory order, each with `count` vectors of `width` elements."""
    total = prod(program.domain)
    vectors, rest = divmod(total, width)
    blocks = ceil_div(vectors, threads * count)
    vector = (variable("block", blocks) * count + vector_number(count)) * threads + variable("threadIdx.x", threads)
    position = [(program.axes, vector.clamped(vectors) * width)]
    code = ThreadTile(source, program.domain, position, count, width, vector.within(vectors)).run(program.stores)
    if rest:
        tail = ThreadTile(source, program.domain, [(program.axes, vectors * width + variable("threadIdx.x", rest))])
        code += f"\nif (block == 0 && threadIdx.x < {rest}) {{\n{tail.run(program.stores)}\n}}"
    return Blocks(program, blocks, code)


def blocks_by_row(source: KernelSource, program: Program, width: int, count: int, threads: int) -> list[Blocks]:
    """For rows that start aligned but are no whole number of vectors: their vectors, and then their last elements."""
    outer, inner = program.axes[:-1], program.axes[-1:]
    rows, (vectors, rest) = program.size(outer), divmod(program.size(inner), width)

    def blocks(first: int, each: int, width: int, count: int) -> Blocks:
        """For `each` vectors of every row, from the column `first` on."""
        number = ceil_div(rows * each, threads * count)
        vector = (variable("block", number) * count + vector_number(count)) * threads + variable("threadIdx.x", threads)
        safe = vector.clamped(rows * each)
        position = [(outer, safe // each), (inner, first + safe % each * width)]
        tile = ThreadTile(source, program.domain, position, count, width, vector.within(rows * each))
        return Blocks(program, number, tile.run(program.stores))

    return [blocks(0, vectors, width, count), blocks(vectors * width, rest, 1, 1)]


def crossing_axis(program: Program) -> int | None:
    """The innermost axis of a large tensor whose layout disagrees with the main one's, if there is such a tensor."""
    for tensor in program.tensors:
        if tensor.size > 1 and 4 * tensor.size >= program.main.size:
            innermost = tensor.axis_order[-1] - len(tensor.dim)
            if innermost in program.axes and tensor.strides_over(program.domain)[program.axes[-1]] > 1:
                return innermost if innermost != program.axes[-1] else None
    return None


def transposing_blocks(source: KernelSource, program: Program, crossing: int) -> Blocks:
    """A block covers a patch of both tensors' innermost axes, so it uses every sector that it touches."""
    split = program.axes.index(crossing) + 1
    down, across = program.axes[:split], program.axes[split:]
    rows, columns = program.size(down), program.size(across)
    width = widest_vector(program, across)
    lanes = 2 if width >= 4 else 8  # the threads of a block that lie side by side
    count = min(32 // (lanes * width) * 2, ceil_div(most(columns), lanes * width))
    tall, wide = TRANSPOSING_THREADS // lanes, lanes * width * count
    patches_across = ceil_div(columns, wide)
    blocks = ceil_div(rows, tall) * patches_across
    block, thread = variable("block", blocks), variable("threadIdx.x", TRANSPOSING_THREADS)
    row = block // patches_across * tall + thread // lanes
    column = block % patches_across * wide + (vector_number(count) * lanes + thread % lanes) * width
    position = [(down, row), (across, column.clamped(columns))]
    tile = ThreadTile(source, program.domain, position, count, width, column.within(columns))
    return Blocks(program, blocks, f"if ({row.within(rows)}) {{\n{tile.run(program.stores)}\n}}", is_transposing=True)
