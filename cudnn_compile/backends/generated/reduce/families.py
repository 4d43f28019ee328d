"""The candidates for reductions and norms."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, product
from math import prod

from cudnn_compile.backends.generated.codegen.program import Program, build_program
from cudnn_compile.backends.generated.codegen.values import Axes, Load, Store, Sum, Value, substituted, sums_by_turn
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.pointwise.families import linear_maps, transposing_maps
from cudnn_compile.backends.generated.reduce.partials import SUM_TYPES, partial_tensor, plain_rows, total_of
from cudnn_compile.backends.generated.reduce.row_shape import (
    RowShape,
    can_spread,
    in_slices,
    row_shape,
    sliced_shape,
    split_axes,
)
from cudnn_compile.backends.generated.reduce.rows import row_kernel
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph, Tensor, packed_strides
from cudnn_compile.rounding import ceil_div, even_share

_LONG = 2**16  # elements for one block, from which sharing them out repays the launches that it adds


def _sums(program: Program) -> tuple[Axes, list[Store]]:
    """The axes of the sums along rows, and the stores that are sums the other way, as a norm's DSCALE is."""
    if not program.sums:
        return (), []
    stored = [store.value for store in program.stores]
    axes = min(program.sums, key=lambda total: total in stored).axes
    return axes, [store for store in program.stores if isinstance(store.value, Sum) and store.value.axes != axes]


def _apart(program: Program, columns: list[Store]) -> list[tuple[Program, Axes]]:
    """The sums down columns, then the rest, each with the axes that it sums over."""
    parts = [columns, [store for store in program.stores if store not in columns]]
    return [(part, _sums(part)[0]) for part in map(program.keeping, filter(None, parts))]


@family("plain", slowdown=3)
def _plain(region: Graph, device: Device) -> Iterator[Generated]:
    program = build_program(region, literal_types=True)
    if program.sums:
        parts = _apart(program, _sums(program)[1])
        yield Generated("", tuple(plain_rows(part, axes, device) for part, axes in parts))


@family("rows", slowdown=1.1)
def _fast(region: Graph, device: Device) -> Iterator[Generated]:
    program = build_program(region, literal_types=False)
    if not program.sums:
        return
    summed, columns = _sums(program)
    parts = _apart(program, columns)
    for count in (2, 4, 1):
        shape = row_shape(program, summed, device, count)
        if columns and shape.reach >= program.size(split_axes(program, summed)[1]):
            yield _rows_and_columns(program, summed, columns, shape, device)
            continue
        if not columns and can_spread(program, summed, shape, device):
            spread = replace(shape, spread=True)
            yield Generated(str(spread), (row_kernel(program, summed, spread),))
        for abreast, sharing in product((True, False), repeat=2):
            found = [
                _rows(part, axes, device, row_shape(part, axes, device, count, abreast=abreast), f"part{i}_", sharing)
                for i, (part, axes) in enumerate(parts)
            ]
            yield _in_turn(found)


def _in_turn(parts: Sequence[Generated]) -> Generated:
    launches = tuple(launch for part in parts for launch in part.launches)
    buffers = tuple(buffer for part in parts for buffer in part.buffers)
    return Generated(" then rows ".join(part.configuration for part in parts), launches, buffers)


def _rows(program: Program, summed: Axes, device: Device, shape: RowShape, prefix: str, sharing: bool) -> Generated:
    """With `sharing`, rows that are too few to fill the GPU, and long, are each shared among blocks."""
    rows, columns = map(program.size, split_axes(program, summed))
    if sharing and shape.group * shape.abreast * columns >= _LONG:
        shared = sliced_shape(shape, rows, columns, device)
        if shared.slices > 1:
            return _in_stages(program, summed, shared, device, prefix)
    return Generated(str(shape), (row_kernel(program, summed, shape),))


def _in_stages(program: Program, summed: Axes, shape: RowShape, device: Device, prefix: str) -> Generated:
    """For each turn of sums, one kernel sums slices of the rows and another adds those up. A map does the rest."""
    domain, outer = program.domain, split_axes(program, summed)[0]
    dim = tuple(size if axis - len(domain) in outer else 1 for axis, size in enumerate(domain))
    stride = packed_strides(dim, [*(axis for axis in range(-len(dim), 0) if axis not in outer), *outer])
    stores, launches, buffers = list(program.stores), [], list[Tensor]()

    def temporary(total: Sum, slices: int) -> Tensor:
        tensor = Tensor(f"{prefix}{len(buffers)}", dim, stride, SUM_TYPES[total.ctype], "virtual")
        buffers.append(in_slices(tensor, slices))
        return tensor

    while turns := sums_by_turn(store.value for store in stores):
        slices = [Store(temporary(total, shape.slices), total) for total in turns[0]]
        launches.append(row_kernel(replace(program, stores=tuple(slices), shapes=(domain,)), summed, shape))
        totals: dict[Value, Value] = {
            total: total_of(partial, total.combiner)
            for total, partial in zip(turns[0], buffers[-len(slices) :], strict=True)
        }
        ready = [store for store in stores if store.tensor.size < prod(domain)] if len(turns) == 1 else []
        stores = [store for store in stores if store not in ready]
        kept = {total: temporary(total, 1) for total in turns[0] if stores}
        finishes = substituted([*ready, *(Store(tensor, total) for total, tensor in kept.items())], totals)
        launches.append(plain_rows(Program(tuple(finishes), (dim,), program.quick), (-len(dim) - 1,), device))
        stores = substituted(stores, {total: Load(total.ctype, tensor) for total, tensor in kept.items()})
    if stores:
        rest = program.keeping(stores)
        launches += next(chain(transposing_maps(rest), linear_maps(rest, device))).launches
    return Generated(str(shape), tuple(launches), tuple(buffers))


def _rows_and_columns(
    program: Program, summed: Axes, columns: list[Store], shape: RowShape, device: Device
) -> Generated:
    """One pass for both: the blocks stay resident and keep the column sums in registers."""
    outer, inner = split_axes(program, summed)
    registers = 32 + shape.count * shape.width * (3 + len(columns))
    resident = max(1, min(65536 // registers, 1024) // (shape.parts * shape.group))
    needed = ceil_div(program.size(outer), shape.group)
    blocks = even_share(needed, resident * device.multiprocessors)
    dim = tuple(size if axis - len(program.domain) in inner else 1 for axis, size in enumerate(program.domain))
    partials: dict[Sum, Tensor] = {}
    finishes = []
    for i, store in enumerate(columns):
        assert isinstance(store.value, Sum)
        partial = partials[store.value] = partial_tensor(
            f"partial{i}", blocks * shape.group, dim, inner, store.value.ctype
        )
        finishes.append(replace(store, value=total_of(partial)))
    launches = (
        row_kernel(program, summed, shape, partials, resident),
        plain_rows(Program(tuple(finishes)), (-len(dim) - 1,), device),
    )
    return Generated(str(shape), launches, tuple(partials.values()))
