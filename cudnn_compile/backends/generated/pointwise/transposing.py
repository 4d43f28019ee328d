"""Transposing in registers: a thread loads vectors along one tensor's innermost axis, and stores along another's."""

from cudnn_compile.backends.generated.codegen.index import variable
from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import KernelSource
from cudnn_compile.backends.generated.codegen.tile import ThreadTile, is_vector, vector_number
from cudnn_compile.backends.generated.codegen.values import Load
from cudnn_compile.backends.generated.pointwise.elementwise import Blocks, widest_vector
from cudnn_compile.rounding import ceil_div

THREADS = 128
_LANES_ACROSS = 4  # with vectors of 16 bytes, a warp then reads runs of 128 bytes, and writes runs of 64
_LEAST_SIDE = 4


def register_transpose(source: KernelSource, program: Program, crossing: int) -> Blocks | None:
    """Each thread takes `tall` rows of `width` columns. None unless both kinds of tensor can move in vectors."""
    split, domain = program.axes.index(crossing) + 1, program.domain
    down, across = program.axes[:split], program.axes[split:]
    rows, columns = program.size(down), program.size(across)
    tall, width = widest_vector(program, down), widest_vector(program, across)
    loads = (value for value in program.values if isinstance(value, Load))
    crossed = [load for load in loads if load.tensor.size > 1 and is_vector(load.tensor, domain, down, tall)]
    if min(tall, width) < _LEAST_SIDE or not crossed:
        return None

    warps_across = ceil_div(columns, _LANES_ACROSS * width)
    warps = ceil_div(rows, 32 // _LANES_ACROSS * tall) * warps_across
    blocks = ceil_div(32 * warps, THREADS)
    thread = variable("block", blocks) * THREADS + variable("threadIdx.x", THREADS)
    warp, lane = thread // 32, thread % 32
    row = (warp // warps_across * (32 // _LANES_ACROSS) + lane // _LANES_ACROSS) * tall
    column = (warp % warps_across * _LANES_ACROSS + lane % _LANES_ACROSS) * width

    # The same square of elements, as vectors down its columns and as vectors along its rows.
    by_columns = ThreadTile(source, domain, [(across, column + vector_number(width)), (down, row)], width, tall)
    by_rows = ThreadTile(source, domain, [(down, row + vector_number(tall)), (across, column)], tall, width)
    loading = by_columns.fetch(crossed)
    by_rows.known.update({load: by_columns.transposed(load) for load in crossed})
    code = f"if ({row.within(rows) & column.within(columns)}) {{\n{loading}\n{by_rows.run(program.stores)}\n}}"
    return Blocks(program, blocks, code, is_transposing=True)
