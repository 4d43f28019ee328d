"""How blocks share out rows that they sweep over."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cudnn_compile import sizes
from cudnn_compile.backends.generated.codegen.index import merged_axes
from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import power_of_two_from
from cudnn_compile.backends.generated.codegen.tile import is_vector
from cudnn_compile.backends.generated.codegen.values import Axes
from cudnn_compile.backends.generated.pointwise.elementwise import widest_vector
from cudnn_compile.backends.generated.reduce.row_shape import RowShape, split_axes
from cudnn_compile.devices import Device
from cudnn_compile.ir import Shape, Tensor
from cudnn_compile.rounding import ceil_div, even_share

_SECTOR, _LINE = 32, 128  # bytes
_SLICE_THREADS = 256
_SHORTEST_PEELED = 128  # elements of a row: below this, the edges cost what the vectors save
_FEWEST_ACROSS = 32  # runs of a row, from which the partial sums of each place in a run are small beside the data
_ONE_BLOCK_BYTES = 2**18  # what one block sweeps over in the time that a second launch takes


@dataclass(frozen=True)
class Sweep:
    """`rows` are numbered by the `outer` axes, in vectors if the shape is `across`. A pass runs along the `inner` ones.

    A `peeled` row starts anywhere in a vector, so its edges are taken one element at a time.
    With several slices, or if `inner` lacks some of the summed axes, a kernel finds only partial sums. The next kernel
    `collects` them in each of its blocks; or else a small one adds them up in between.
    """

    outer: Axes
    inner: Axes
    rows: int
    columns: int
    shape: RowShape
    threads_per_sm: int  # what the registers must leave room for
    peeled: bool = False
    is_partial: bool = False
    collects: bool = False

    @property
    def vectors(self) -> int:
        """Those of a row, which a peeled one has wherever it starts."""
        width = self.shape.width // self.shape.abreast
        return (self.columns - (width - 1 if self.peeled else 0)) // width

    @property
    def chunks(self) -> int:
        return ceil_div(self.vectors, self.shape.parts * self.shape.count)

    @property
    def row_blocks(self) -> int:
        return ceil_div(self.rows, self.shape.group)

    @property
    def blocks_per_sm(self) -> int:
        return max(1, min(8, self.threads_per_sm // (self.shape.parts * self.shape.group)))

    def with_shape(self, **changes: int) -> "Sweep":
        return replace(self, shape=replace(self.shape, **changes))  # type: ignore[arg-type]

    def with_threads(self, threads: int, group: int) -> "Sweep":
        """Blocks of this size, whose threads take no more vectors at once than a row has for them."""
        parts = threads // group
        count = min(self.shape.count, ceil_div(sizes.most(self.vectors), parts))
        return self.with_shape(parts=parts, group=group, count=count)

    def __str__(self) -> str:
        notes = {"peeled": self.peeled, "collected": self.collects}
        return ", ".join([str(self.shape), "swept", *(note for note, applies in notes.items() if applies)])


def shares_vectors(tensor: Tensor, model: Tensor, domain: Shape, width: int) -> bool:
    """Whether a vector that starts on a boundary in `model` is one in `tensor` too."""
    flat = replace(tensor, dim=(width,), stride=(1,))
    return tensor.strides_over(domain) == model.strides_over(domain) and is_vector(flat, (width,), (-1,), width)


def _large(program: Program, tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.size == program.main.size]


def _element_bytes(program: Program) -> int:
    return min(tensor.dtype.size for tensor in _large(program, program.tensors))


def _peeled_width(program: Program, inner: Axes) -> int:
    """The widest vectors that the rows have between their edges."""
    domain, main, width = program.domain, program.main, min(8, 16 // _element_bytes(program))
    runs = merged_axes([domain[axis] for axis in inner], [main.strides_over(domain)[axis] for axis in inner])
    is_long_run = len(runs) == 1 and sizes.least(runs[0][0]) >= _SHORTEST_PEELED and runs[0][1] == 1
    return width if is_long_run and shares_vectors(main, main, domain, width) else 1


def plain_sweep(program: Program, summed: Axes) -> Sweep:
    """The vectors that suit the layout, before any blocks are chosen."""
    outer, inner = split_axes(program, summed)
    across = bool(outer) and program.axes[-1] == outer[-1]
    width = widest_vector(program, outer if across else inner)
    peeled = not across and _peeled_width(program, inner) > width
    width = _peeled_width(program, inner) if peeled else width
    streams = len(_large(program, program.loaded))
    is_light = streams <= 2 and not (across and width > 2) and all(total.ctype != "double" for total in program.sums)
    count = max(4, 16 // width) if is_light or streams > 1 else 8
    shape = RowShape(1, 1, count, width, across)
    rows, columns = program.size(outer) // shape.abreast, program.size(inner)
    return Sweep(outer, inner, rows, columns, shape, 1024 if is_light else 512, peeled)


def sweep_across_runs(program: Program, summed: Axes) -> Sweep | None:
    """For rows of short or odd runs, as in a channels-last group norm: each place in a run is a row at first."""
    outer, inner = split_axes(program, summed)
    if not outer:
        return None
    run = program.axes[program.axes.index(outer[-1]) + 1 :]
    rest = tuple(axis for axis in inner if axis not in run)
    if not run or program.size(rest) < _FEWEST_ACROSS:
        return None
    sweep = plain_sweep(program, rest)
    is_better = program.size(run) * _element_bytes(program) < _LINE or sweep.shape.width > widest_vector(program, inner)
    return replace(sweep, is_partial=True) if is_better and sweep.shape.width > 1 else None


def _groups(program: Program, sweep: Sweep) -> list[int]:
    """The rows that a block may take side by side, most first. Fewer would read parts of sectors."""
    if not sweep.shape.across:
        return [1]
    most = min(32, power_of_two_from(sweep.rows))
    least = min(most, ceil_div(_SECTOR, sweep.shape.width * _element_bytes(program)))
    return [group for group in (32, 16, 8, 4, 2, 1) if least <= group <= most]


def whole_sweeps(program: Program, sweep: Sweep, device: Device) -> Iterator[Sweep]:
    """One launch, in which a block has its rows to itself; if they are enough to keep the GPU busy, or are short."""
    groups = _groups(program, sweep)
    group = next((each for each in groups if sizes.typical(sweep.rows) >= each * device.multiprocessors), groups[-1])
    block_bytes = group * sweep.shape.abreast * sweep.columns * _element_bytes(program)
    if 4 * sizes.typical(sweep.rows) < group * device.multiprocessors and block_bytes > 2 * _ONE_BLOCK_BYTES:
        return
    # Large blocks leave fewer rows under way at once, so that the second sweep finds more of them in L2.
    most = min(sweep.threads_per_sm, power_of_two_from(ceil_div(sweep.vectors, sweep.shape.count)) * group)
    for threads in dict.fromkeys(max(32, each) for each in (most, most // 2, most // 4)[: 3 if most > 512 else 2]):
        rows = 1 if sweep.shape.across else max(1, 128 // threads)
        yield sweep.with_threads(threads * rows, group * rows)


def _in_slices(sweep: Sweep, group: int, device: Device) -> Sweep:
    """As many slices as run at once. A thread takes fewer vectors at a time, if that makes up their number."""
    sweep = sweep.with_threads(_SLICE_THREADS, group)
    room = max(1, sweep.blocks_per_sm * device.multiprocessors // sizes.typical(sweep.row_blocks))
    count = min(sweep.shape.count, ceil_div(sizes.typical(sweep.vectors), sweep.shape.parts * room))
    sweep = sweep.with_shape(count=count)
    return replace(sweep.with_shape(slices=even_share(sizes.typical(sweep.chunks), room)), is_partial=True)


def sliced_sweeps(program: Program, sweep: Sweep, device: Device) -> Iterator[Sweep]:
    """Rows shared among blocks, if they are too few to fill the GPU."""
    choices = [_in_slices(sweep, group, device) for group in _groups(program, sweep)]
    if sweep.is_partial:
        yield choices[0]
        return
    choices = [each for each in choices if each.shape.slices > 1]
    if any(store.tensor.size == program.main.size for store in program.stores):
        # Narrow groups need fewer slices, so a thread collects only one or two partial sums.
        cheap = (each for each in choices if each.shape.slices <= each.shape.parts * (1 if each.shape.across else 2))
        if collected := next(cheap, None):
            yield replace(collected, collects=True)
    yield from choices[:1]


def is_few(program: Program, sweep: Sweep, device: Device) -> bool:
    """Whether blocks that had whole rows to themselves would leave much of the GPU idle for longer than a launch."""
    group = _groups(program, sweep)[-1]
    block_bytes = group * sweep.shape.abreast * sweep.columns * _element_bytes(program)
    return 3 * sizes.typical(sweep.rows) < 2 * group * device.multiprocessors and 2 * block_bytes >= _ONE_BLOCK_BYTES
