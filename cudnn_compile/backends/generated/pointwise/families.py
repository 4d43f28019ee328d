"""The candidates for regions without sums."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import prod

from cudnn_compile.backends.generated.codegen.program import Program, build_program
from cudnn_compile.backends.generated.codegen.source import KernelSource
from cudnn_compile.backends.generated.codegen.tile import is_vector
from cudnn_compile.backends.generated.codegen.values import Random, Store
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.pointwise import transposing
from cudnn_compile.backends.generated.pointwise.elementwise import (
    TRANSPOSING_THREADS,
    Blocks,
    blocks_by_row,
    crossing_axis,
    linear_blocks,
    map_kernel,
    transposing_blocks,
    widest_vector,
)
from cudnn_compile.backends.generated.pointwise.patches import patch_blocks, patch_of
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph, Shape
from cudnn_compile.ir.regions import extract
from cudnn_compile.ops.indexing import Update
from cudnn_compile.ops.shapes import trimmed
from cudnn_compile.passes.editing import Editor
from cudnn_compile.plan.steps import KernelLaunch

_THREADS = 128
_LARGE_COPY = 2**22  # elements. Blocks start at under one a nanosecond, so small ones cannot keep up with memory.
_MOST_TINY = 8192  # elements


def _by_shape(region: Graph, *, literal_types: bool = False) -> list[Program]:
    """A program for each shape among the region's outputs, or none if it has sums."""
    whole = build_program(region, literal_types=literal_types)
    if whole.sums:
        return []
    stores: dict[Shape, list[Store]] = defaultdict(list)
    for store in whole.stores:
        stores[trimmed(store.tensor.dim)].append(store)
    return [replace(whole, stores=tuple(each), shapes=()) for each in stores.values()]


def linear_map(program: Program, width: int, count: int) -> Generated:
    source = KernelSource()
    launch = map_kernel(source, [linear_blocks(source, program, width, count, _THREADS)], _THREADS)
    return Generated(f"{count}x{width} elements", (launch,))


def linear_maps(program: Program, device: Device) -> Iterator[Generated]:
    width = widest_vector(program, program.axes, whole=False)
    least = max(1, 4 // width)
    inner = program.axes[-1:]
    along_rows = widest_vector(program, inner, whole=False)
    is_whole, is_by_row = (is_vector(program.main, program.domain, axes, along_rows) for axes in (program.axes, inner))
    if is_by_row and not is_whole and program.size(inner) % along_rows:
        for count in (2, 1):
            source = KernelSource()
            launch = map_kernel(source, blocks_by_row(source, program, along_rows, count, _THREADS), _THREADS)
            yield Generated(f"{count}x{along_rows} elements of a row", (launch,))
    if prod(patch := patch_of(program)) > 1:
        source = KernelSource()
        launch = map_kernel(source, [patch_blocks(source, program, patch, width, _THREADS)], _THREADS)
        yield Generated(f"patches of {prod(patch)}x{width} elements", (launch,))
    if prod(program.domain) < 8192 * device.multiprocessors:
        multiples: tuple[int, ...] = (1,)
    elif any(isinstance(value, Random) for value in program.values):
        multiples = (2, 4)  # drawing is arithmetic, and a thread that draws more spreads the cost of its keys
    else:
        multiples = (1, 2)
    for multiple in multiples:
        yield linear_map(program, width, least * multiple)
    if program.lookups and width > 2:  # a window's loads are longer than its result, and several take many registers
        yield linear_map(program, width // 2, 1)
    large_tensors = (tensor for tensor in program.tensors if tensor.size == program.main.size)
    is_vectorized = all(is_vector(tensor, program.domain, program.axes, width) for tensor in large_tensors)
    if crossing_axis(program) is None and not is_vectorized:
        yield linear_map(program, 1, 8)  # neighbouring threads then still read neighbours


def transposing_maps(program: Program) -> Iterator[Generated]:
    if (crossing := crossing_axis(program)) is not None:
        source = KernelSource()
        if blocks := transposing.register_transpose(source, program, crossing):
            yield Generated("in registers", (map_kernel(source, [blocks], transposing.THREADS),))
        source = KernelSource()
        yield Generated("", (map_kernel(source, [transposing_blocks(source, program, crossing)], TRANSPOSING_THREADS),))


def _side_by_side(programs: list[Program]) -> Generated:
    source = KernelSource()
    is_tiny = sum(prod(program.domain) for program in programs) <= _MOST_TINY

    def blocks(program: Program) -> Blocks:
        if (crossing := crossing_axis(program)) is not None:
            return transposing_blocks(source, program, crossing)
        width = widest_vector(program, program.axes, whole=False)
        if is_tiny:  # the time is that of one thread's instructions, so each thread does little
            return linear_blocks(source, program, min(width, 2), 1, TRANSPOSING_THREADS)
        return linear_blocks(source, program, width, max(1, 4 // width), TRANSPOSING_THREADS)

    return Generated("side by side", (map_kernel(source, list(map(blocks, programs)), TRANSPOSING_THREADS),))


def scatter_copies(region: Graph) -> list[KernelLaunch]:
    """A copy of X to Y for each SCATTER. One that could be needless is marked as a plain copy."""
    copies = []
    for node in (node for node in region.nodes if isinstance(node.op, Update)):
        editor, x, y = Editor(region), region.tensors[node.inputs["X"]], region.tensors[node.outputs["Y"]]
        editor.pointwise(node, "IDENTITY", y.name, x.name)
        program = build_program(extract(editor.result(), editor.nodes, {y.name}), literal_types=True)
        width = widest_vector(program, program.axes, whole=False)
        count = max(1, 4 // width) * (4 if y.size >= _LARGE_COPY else 1)
        (copy,) = (next(transposing_maps(program), None) or linear_map(program, width, count)).launches
        copies.append(replace(copy, is_copy=x.dtype is y.dtype and copy.in_place == ((y.name, x.name),)))
    return copies


def after_copies(region: Graph, kernel: Generated) -> Generated:
    return replace(kernel, launches=(*scatter_copies(region), *kernel.launches))


@family("transpose", slowdown=1.04, reads_sizes=True)
def _transposes(region: Graph, device: Device) -> Iterator[Generated]:
    if len(programs := _by_shape(region)) == 1:
        yield from (after_copies(region, kernel) for kernel in transposing_maps(programs[0]))


@family("map", slowdown=1.05, reads_sizes=True)
def _maps(region: Graph, device: Device) -> Iterator[Generated]:
    programs = _by_shape(region)
    if len(programs) == 1:
        yield from (after_copies(region, kernel) for kernel in linear_maps(programs[0], device))
    elif programs:
        yield after_copies(region, _side_by_side(programs))


@family("plain", slowdown=3, reads_sizes=True)
def _plain(region: Graph, device: Device) -> Iterator[Generated]:
    if programs := _by_shape(region, literal_types=True):
        source = KernelSource()
        launch = map_kernel(source, [linear_blocks(source, each, 1, 1, 256) for each in programs], 256)
        yield after_copies(region, Generated("", (launch,)))
