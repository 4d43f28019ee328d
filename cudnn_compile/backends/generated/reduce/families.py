"""The candidates for reductions and norms."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import lcm

from cudnn_compile.backends.generated.codegen.centred import Centred
from cudnn_compile.backends.generated.codegen.program import Program, build_program
from cudnn_compile.backends.generated.codegen.values import Apply, Axes, Load, Store, Sum
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.reduce.partials import partial_tensor, per_row_tensor, plain_rows, total_of
from cudnn_compile.backends.generated.reduce.row_shape import RowShape, can_spread, row_shape, split_axes
from cudnn_compile.backends.generated.reduce.rows import row_kernel
from cudnn_compile.backends.generated.reduce.stages import swept
from cudnn_compile.backends.generated.reduce.sweep_shape import (
    Sweep,
    is_few,
    plain_sweep,
    sliced_sweeps,
    sweep_across_runs,
    whole_sweeps,
)
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph, Tensor
from cudnn_compile.rounding import ceil_div, even_share
from cudnn_compile.sizes import typical, varies

_LONG = 2**14  # elements for one block, from which sharing them out may repay the launch that it adds
_LARGE_BYTES = 2**24
_SUPERSEDED_SLOWDOWN = 8  # so far behind that it is timed only on request


def _sums(program: Program) -> tuple[Axes, list[Store]]:
    """The axes of the sums along rows, and the stores that are sums the other way, as a norm's DSCALE is."""
    if not program.sums:
        return (), []
    stored = [store.value for store in program.stores]
    axes = min(program.sums, key=lambda total: total in stored).axes
    return axes, [store for store in program.stores if isinstance(store.value, Sum) and store.value.axes != axes]


def _with_bare_sums(program: Program) -> Program:
    """A REDUCTION beside a norm's gradient stores its sum as it is, as that node does those down its columns."""

    def bare(store: Store) -> Store:
        is_copy = isinstance(store.value, Apply) and store.value.expression == "{0}"
        total = store.value.operands[0] if is_copy else None
        return replace(store, value=total) if isinstance(total, Sum) else store

    sums_both_ways = len({total.axes for total in program.sums}) > 1
    return program.keeping(list(map(bare, program.stores))) if sums_both_ways else program


def _follow_the_rows(program: Program, columns: list[Store]) -> bool:
    """Whether these sums down the columns need the rows' own, as that of a norm's DX does. They cannot run apart."""
    return len(program.keeping(columns).sums) > len(columns)


def _apart(program: Program, columns: list[Store]) -> list[tuple[Program, Axes]]:
    """The sums down columns, then the rest, each with the axes that it sums over."""
    parts = [columns, [store for store in program.stores if store not in columns]]
    return [(part, _sums(part)[0]) for part in map(program.keeping, filter(None, parts))]


def _sum_of_sums(store: Store) -> tuple[Sum, Sum] | None:
    """The outer and the inner sum, if the store adds up the rows' own sums, as an instance norm's DSCALE does."""
    total = store.value
    return (total, total.term) if isinstance(total, Sum) and isinstance(total.term, Sum) and total.axes else None


def _as_one_sum(store: Store) -> Store:
    if (sums := _sum_of_sums(store)) is None:
        return store
    total, of_row = sums
    return replace(store, value=replace(of_row, axes=(*total.axes, *of_row.axes)))


def _without_sums_of_sums(program: Program, device: Device) -> tuple[Program, Generated]:
    """The program with each row's sum stored in place of a sum of those, and the kernel that adds them up."""
    stores, finishes, buffers = [], [], list[Tensor]()
    for store in program.stores:
        if sums := _sum_of_sums(store):
            total, of_row = sums
            buffers.append(per_row_tensor(f"row_sums{len(buffers)}", program, of_row.axes, total.ctype))
            stores.append(Store(buffers[-1], of_row))
            finishes.append(replace(store, value=replace(total, term=Load(total.ctype, buffers[-1]))))
        else:
            stores.append(store)
    finishing = Program(tuple(finishes))
    launches = (plain_rows(finishing, finishing.sums[0].axes, device),) if finishes else ()
    return program.keeping(stores), Generated("", launches, tuple(buffers))


def _in_turn(parts: Sequence[Generated]) -> Generated:
    launches = tuple(launch for part in parts for launch in part.launches)
    buffers = tuple(buffer for part in parts for buffer in part.buffers)
    configuration = " then rows ".join(part.configuration for part in parts if part.configuration)
    return Generated(configuration, launches, buffers, max(part.slowdown or 0 for part in parts) or None)


@family("plain", slowdown=3, reads_sizes=True)
def _plain(region: Graph, device: Device) -> Iterator[Generated]:
    program = build_program(region, literal_types=True)
    if program.sums:
        program = program.keeping(
            list(map(_as_one_sum, _with_bare_sums(program).stores))
        )  # so that it needs no workspace
        if not _follow_the_rows(program, columns := _sums(program)[1]):
            yield Generated("", tuple(plain_rows(part, axes, device) for part, axes in _apart(program, columns)))


@family("rows", slowdown=1.1, reads_sizes=True)
def _fast(region: Graph, device: Device) -> Iterator[Generated]:
    program = build_program(region, literal_types=False)
    if program.sums:
        program, finish = _without_sums_of_sums(_with_bare_sums(program), device)
        for kernels in _candidates(program, device):
            yield _in_turn([kernels, finish])


def _candidates(program: Program, device: Device) -> Iterator[Generated]:
    summed, columns = _sums(program)
    outer, inner = split_axes(program, summed)
    if columns and all(set(total.axes) <= set(outer) for total in program.sums if total.axes != summed):
        shapes = [row_shape(program, summed, device, count) for count in (2, 4, 1)]
        has_fixed_batch = not varies(program.size(_batch_axes(outer, columns)))  # the grid is a multiple of it
        fitting = [shape for shape in shapes if has_fixed_batch and shape.reach >= program.size(inner)]
        yield from (_rows_and_columns(program, summed, columns, shape, device) for shape in fitting)
        if fitting == shapes:
            return
    if _follow_the_rows(program, columns):
        return
    parts = _apart(program, columns)
    choices = [_for_rows(part, axes, device, f"part{i}_") for i, (part, axes) in enumerate(parts)]
    for number in range(max(map(len, choices))):  # the second choice of each part, then the third, and so on
        yield _in_turn([each[number] if number < len(each) else each[0] for each in choices])


def _for_rows(program: Program, summed: Axes, device: Device, prefix: str) -> list[Generated]:
    """The kernels for sums over one kind of row, the most promising first."""
    columns = program.size(split_axes(program, summed)[1])
    held: dict[RowShape, None] = {}
    for count in (2, 4, 1):
        shape = row_shape(program, summed, device, count)
        if can_spread(program, summed, shape, device):
            held[replace(shape, spread=True)] = None
        held |= dict.fromkeys([row_shape(program, summed, device, count, abreast=True), shape])
    sweep = plain_sweep(program, summed)
    is_long = max(shape.group * shape.abreast for shape in held) * columns >= _LONG
    is_held = next(iter(held)).reach >= columns
    # A row that is not held is read again for each sum, one element at a time if it is odd, and by one block alone.
    is_centred = any(isinstance(total, Centred) for total in program.sums)
    is_superseded = not is_held and (is_centred or sweep.peeled or (is_long and is_few(program, sweep, device)))
    sweeps = _sweeps(program, summed, sweep, device, is_long=is_long, is_held=is_held) if program.sums else []
    sweeping = [swept(program, summed, each, device, prefix) for each in sweeps]
    holding = (Generated(str(shape), (row_kernel(program, summed, shape),)) for shape in held)
    if is_superseded and sweeping:
        return [*sweeping, replace(next(holding), slowdown=_SUPERSEDED_SLOWDOWN)]
    return [*sweeping, *holding] if is_long and not is_held else [*holding, *sweeping]


def _sweeps(
    program: Program, summed: Axes, sweep: Sweep, device: Device, *, is_long: bool, is_held: bool
) -> list[Sweep]:
    """Those that may beat a kernel which holds its rows in registers, the most promising first."""
    whole = list(whole_sweeps(program, sweep, device)) if sweep.peeled or not is_held else []
    sliced = list(sliced_sweeps(program, sweep, device)) if is_long else []
    if program.main.size >= _LONG and (across_runs := sweep_across_runs(program, summed)):
        return [*sliced_sweeps(program, across_runs, device), *sliced[:1], *whole[:1]]
    if sweep.shape.across and program.main.nbytes >= _LARGE_BYTES:  # whole lines of memory matter more than launches
        return [*reversed(sliced), *whole]
    if is_long and is_few(program, sweep, device):
        return [*sliced, *whole[:1]]
    return [*whole, *sliced[:1]]


def _batch_axes(outer: Axes, columns: list[Store]) -> Axes:
    """The axes of the rows along which each sample has column sums of its own."""
    total = columns[0].value
    assert isinstance(total, Sum)
    return tuple(axis for axis in outer if axis not in total.axes)


def _rows_and_columns(
    program: Program, summed: Axes, columns: list[Store], shape: RowShape, device: Device
) -> Generated:
    """One pass for both: the blocks stay resident and keep the column sums in registers."""
    (outer, inner), domain = split_axes(program, summed), program.domain
    sums = [store.value for store in columns if isinstance(store.value, Sum)]
    batch_axes = _batch_axes(outer, columns)
    batch = program.size(batch_axes)
    registers = 32 + shape.count * shape.width * (3 + len(columns))
    resident = max(1, min(65536 // registers, 1024) // (shape.parts * shape.group))
    step = lcm(batch, shape.group)  # the rows that the grid works on at a time are a multiple of this
    room = max(1, resident * device.multiprocessors * shape.group // step)
    slots = even_share(ceil_div(typical(program.size(outer)), step), room) * step
    dim = tuple(size if axis - len(domain) in (*batch_axes, *inner) else 1 for axis, size in enumerate(domain))
    partials = {
        total: partial_tensor(f"partial{i}", slots // batch, dim, (*batch_axes, *inner), total.ctype)
        for i, total in enumerate(sums)
    }
    finishes = [replace(store, value=total_of(partials[total])) for store, total in zip(columns, sums, strict=True)]
    launches = (
        row_kernel(program, summed, shape, partials, resident),
        plain_rows(Program(tuple(finishes)), (-len(dim) - 1,), device),
    )
    return Generated(str(shape), launches, tuple(partials.values()))
