"""Elementwise work of several shapes in one launch: each shape has its own range of the blocks."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import dropwhile

from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import Generated, KernelSource
from cudnn_compile.backends.generated.codegen.values import Store
from cudnn_compile.backends.generated.pointwise import elementwise
from cudnn_compile.ir import Graph, Shape

_THREADS = 256


def side_by_side(region: Graph, whole: Program, engine: str) -> Generated | None:
    """None unless the region is elementwise and its outputs differ in shape."""
    by_shape: dict[Shape, list[Store]] = defaultdict(list)
    for store in whole.stores:
        by_shape[tuple(dropwhile(lambda size: size == 1, store.tensor.dim))].append(store)
    if len(by_shape) == 1 or any(node.op.pattern != "elementwise" for node in region.nodes):
        return None
    programs = [replace(whole, stores=tuple(stores), shapes=()) for stores in by_shape.values()]
    source, grid, branches = KernelSource(), 0, []
    for program in programs:
        block = f"(blockIdx.x - {grid})"
        if engine == "plain":
            blocks, body = elementwise.linear_blocks(source, program, 1, 1, _THREADS, block)
        elif (crossing := elementwise.crossing_axis(program)) is not None:
            blocks, body = elementwise.transposing_blocks(source, program, crossing, block)
        else:
            width = elementwise.widest_vector(program, program.axes, whole=False)
            blocks, body = elementwise.linear_blocks(source, program, width, max(1, 4 // width), _THREADS, block)
        grid += blocks
        branches.append(f"if (blockIdx.x < {grid}) {{\n{body}\n}}")
    readers = Counter(name for program in programs for name in {tensor.name for tensor in program.loaded})
    in_place = [pair for program in programs for pair in elementwise.in_place_pairs(program) if readers[pair[1]] == 1]
    launch = source.launch(
        "pointwise/map", whole, grid=grid, block=_THREADS, in_place=in_place, body=" else ".join(branches)
    )
    return Generated(engine, (launch,))
