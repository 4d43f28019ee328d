"""Kernels for programs without sums."""

from collections.abc import Iterator
from math import prod

from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import KernelSource
from cudnn_compile.backends.generated.codegen.tile import ThreadTile, is_vector
from cudnn_compile.backends.generated.codegen.values import Axes, Random
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div


def widest_vector(program: Program, axes: Axes, *, whole: bool = True) -> int:
    """How many elements a thread moves at once along `axes`. With `whole`, the vectors must cover them exactly."""
    large = [t for t in program.tensors if t.size == program.main.size]
    drawn = any(isinstance(value, Random) for value in program.values)  # a counter gives eight elements
    width = 8 if drawn else min(8, 16 // min(t.dtype.size for t in large))
    while width > 1 and (
        program.size(axes) < width
        or (whole and program.size(axes) % width)
        or not any(is_vector(t, program.domain, axes, width) for t in large)
    ):
        width //= 2
    return width


def in_place_pairs(program: Program) -> Iterator[tuple[str, str]]:
    """The (written, read) tensors that may share memory, given that a thread loads its elements before it stores."""
    domain = program.domain
    for written in (store.tensor for store in program.stores if store.tensor.size == prod(domain)):
        for read in program.loaded:
            if (read.dtype.size, read.strides_over(domain)) == (written.dtype.size, written.strides_over(domain)):
                yield written.name, read.name


def linear_kernel(program: Program, width: int = 1, count: int = 1, threads: int = 256) -> KernelLaunch:
    source = KernelSource()
    grid, body = linear_blocks(source, program, width, count, threads)
    return source.launch(
        "pointwise/map", program, grid=grid, block=threads, in_place=in_place_pairs(program), body=body
    )


def linear_blocks(
    source: KernelSource, program: Program, width: int, count: int, threads: int, block: str = "blockIdx.x"
) -> tuple[int, str]:
    """The number of blocks, and the code of the one numbered `block`. Threads follow the main tensor's memory order."""
    total = prod(program.domain)
    vectors, rest = divmod(total, width)
    live = "true" if vectors % (threads * count) == 0 else f"(first + u * THREADS < {vectors})"
    position = f"({live} ? (first + u * THREADS) * {width} : 0)"
    tile = ThreadTile(source, program.domain, [(program.axes, position)], count, width, live)
    grid = ceil_div(vectors, threads * count)
    body = f"const Index first = (Index){block} * (THREADS * {count}) + threadIdx.x;\n{tile.run(program.stores)}"
    if rest:
        tail = ThreadTile(source, program.domain, [(program.axes, f"(Index){total - rest} + threadIdx.x")])
        body += f"\nif ({block} == 0 && threadIdx.x < {rest}) {{\n{tail.run(program.stores)}\n}}"
    return grid, body


def crossing_axis(program: Program) -> int | None:
    """The innermost axis of a large tensor whose layout disagrees with the main one's, if there is such a tensor."""
    for tensor in program.tensors:
        if tensor.size > 1 and 4 * tensor.size >= program.main.size:
            innermost = tensor.axis_order[-1] - len(tensor.dim)
            if innermost in program.axes and tensor.strides_over(program.domain)[program.axes[-1]] > 1:
                return innermost if innermost != program.axes[-1] else None
    return None


def transposing_kernel(program: Program, crossing: int) -> KernelLaunch:
    source = KernelSource()
    grid, body = transposing_blocks(source, program, crossing)
    return source.launch("pointwise/map", program, grid=grid, block=256, in_place=in_place_pairs(program), body=body)


def transposing_blocks(
    source: KernelSource, program: Program, crossing: int, block: str = "blockIdx.x"
) -> tuple[int, str]:
    """A block of 256 threads covers a patch of both tensors' innermost axes, so it uses every sector it touches."""
    split = program.axes.index(crossing) + 1
    down, across = program.axes[:split], program.axes[split:]
    rows, columns = program.size(down), program.size(across)
    width = widest_vector(program, across)
    lanes = 2 if width >= 4 else 8  # the threads of a block that lie side by side
    count = min(32 // (lanes * width) * 2, ceil_div(columns, lanes * width))
    tall, wide = 256 // lanes, lanes * width * count
    column = f"first + u * {lanes * width}"
    live = f"({column} < {columns})"
    tile = ThreadTile(source, program.domain, [(down, "row"), (across, f"({live} ? {column} : 0)")], count, width, live)
    patches = ceil_div(columns, wide)
    body = (
        f"const Index row = (Index)({block} / {patches}) * {tall} + threadIdx.x / {lanes};\n"
        f"const Index first = (Index)({block} % {patches}) * {wide} + threadIdx.x % {lanes} * {width};\n"
        f"if (row >= {rows}) return;\n{tile.run(program.stores)}"
    )
    return ceil_div(rows, tall) * patches, body
