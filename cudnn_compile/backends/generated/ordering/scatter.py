"""The candidates for the parts of SCATTER that deal with repeated indices."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isqrt, prod

from cudnn_compile.backends.generated.codegen.index import Index, coordinate_of, variable
from cudnn_compile.backends.generated.codegen.lookups import Fetched, Vectors
from cudnn_compile.backends.generated.codegen.program import build_program
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource, power_of_two_from
from cudnn_compile.backends.generated.codegen.values import register_type
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.ordering.sorting import LONG_KEYS, sort, storing
from cudnn_compile.backends.generated.pointwise.families import after_copies, linear_map
from cudnn_compile.backends.generated.reduce.partials import SUM_TYPES
from cudnn_compile.devices import Device
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Shape, Tensor, packed_strides
from cudnn_compile.ops.indexing import LastIndices, Update
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div, round_up
from cudnn_compile.sizes import gcd, least, most

_THREADS = 128
_MOST_IN_ONE_BLOCK = 8192  # indices
_LONGEST_WITHOUT_SEGMENTS = 256  # indices: no run can then be long


def _unflattened(number: Index, dim: Shape) -> list[Index]:
    return [coordinate_of(number, dim, range(len(dim)), axis) for axis in range(len(dim))]


def _index_at(index: Tensor, batch_dims: int, batch: str) -> list[Index]:
    """The coordinates in INDEX of the variable `position` in the batch that the variable `batch` numbers."""
    batches, rest = index.dim[:batch_dims], index.dim[batch_dims:]
    return _unflattened(variable(batch, prod(batches)), batches) + _unflattened(variable("position", prod(rest)), rest)


@family("plain", slowdown=3, standalone=(LastIndices,), reads_sizes=True)
@family("scatter", slowdown=2, standalone=(LastIndices,), reads_sizes=True)
def _last_indices(region: Graph, device: Device) -> Iterator[Generated]:
    (node,) = region.nodes
    op, index, result = node.op, region.tensors[node.inputs["INDEX"]], region.tensors[node.outputs["Y"]]
    assert isinstance(op, LastIndices)
    length, at = op.indices_in_batch(index.dim), _index_at(index, op.batch_dims, "batch")
    owners = Tensor("owners", (index.size // length * op.count,), (1,), DType.INT32, "virtual")
    is_short, threads = length <= _MOST_IN_ONE_BLOCK, min(1024, round_up(most(length), 32))
    blocks = 1 if is_short else ceil_div(length, threads)

    def launch(first_phase: int, last_phase: int) -> KernelLaunch:
        source = KernelSource()
        return source.launch(
            "ordering/last_indices",
            grid=index.size // length * blocks,
            block=threads,
            blocks=blocks,
            length=length,
            count=op.count,
            first_phase=first_phase,
            last_phase=last_phase,
            owners=source.parameter(owners, written=True),
            index_at=source.read(Access.at(index, at)),
            result_at=source.address(Access.at(result, at), written=True),
        )

    phases = [(0, 2)] if is_short else [(phase, phase) for phase in range(3)]
    yield Generated("last indices", tuple(launch(*each) for each in phases), (owners,))


@dataclass(frozen=True)
class _SortedSums:
    """An ADD, for which each batch's indices have been sorted into `keys`."""

    op: Update
    y: Tensor
    index: Tensor
    updates: Tensor
    sum_type: str

    @property
    def length(self) -> int:
        return self.op.indices_in_batch(self.index.dim)

    @property
    def batches(self) -> int:
        return self.index.size // self.length

    @property
    def slice_axes(self) -> list[int]:
        """Y's axes within a picked slice, from the outermost."""
        return [axis for axis in self.y.axis_order if axis >= self.op.batch_dims and axis != self.op.axis]

    @property
    def slice_size(self) -> int:
        return prod(self.y.dim[axis] for axis in self.slice_axes)

    @property
    def width(self) -> int:
        if not self.slice_axes or self.y.stride[self.slice_axes[-1]] != 1:
            return 1
        return gcd(8, 16 // self.y.dtype.size, self.y.dim[self.slice_axes[-1]])

    @property
    def segment(self) -> int:
        """The root of the length makes the longest chain of additions shortest. Without segments, no run fills one."""
        return power_of_two_from(isqrt(most(self.length))) if self.has_segments else most(self.length) + 1

    @property
    def has_segments(self) -> bool:
        return self.length > _LONGEST_WITHOUT_SEGMENTS

    @property
    def segment_count(self) -> int:
        """The whole ones. If a batch may have none, the last one counts too, so that no launch is empty."""
        is_long = least(self.length) >= self.segment
        return self.length // self.segment if is_long else ceil_div(self.length, self.segment)

    @property
    def keys(self) -> Tensor:
        return LONG_KEYS.buffer("keys", self.index.size)

    @property
    def partial_sums(self) -> Tensor:
        dim = (self.batches, self.segment_count, self.slice_size)
        return Tensor("segments", dim, packed_strides(dim), SUM_TYPES[self.sum_type], "virtual")

    def sorting(self) -> Generated:
        def key_at(source: KernelSource) -> str:
            source.headers["lookups.cuh"] = None
            index = source.read(Access.at(self.index, _index_at(self.index, self.op.batch_dims, "row")))
            return f"Keys::make(slot_of<u32>({index}, {self.y.dim[self.op.axis]}), position)"

        place = variable("row", self.batches) * self.length + variable("rank", self.length)
        return sort(LONG_KEYS, self.batches, self.length, most(self.length), key_at, storing(self.keys, place))

    def launch(self, *, segments: bool) -> KernelLaunch:
        """The kernel that sums whole segments, or the one that sums runs into Y."""
        op, y, source = self.op, self.y, KernelSource()
        thread, vectors = Vectors(source, width=self.width), self.slice_size // self.width
        batch, element = variable("batch", self.batches), variable("vector", vectors) * self.width + thread.element
        in_index = _index_at(self.index, op.batch_dims, "batch")
        in_y = [coordinate_of(element, y.dim, self.slice_axes, axis) for axis in range(len(y.dim))]
        in_y[: op.batch_dims], in_y[op.axis] = in_index[: op.batch_dims], variable("slot", y.dim[op.axis])
        picked = op.picked_dim(y.dim, self.index.dim)
        updates = replace(self.updates, dim=picked, stride=self.updates.strides_over(picked))
        in_updates = [*in_y[: op.axis], *in_index[op.batch_dims :], *in_y[op.axis + 1 :]]

        def adding(found: Fetched) -> str:
            return f"{found.loads}\n{thread.each(f'add(sums[e], {found.element});')}"

        load_old, add_segment = "", ""
        starts = self.segment_count if segments else self.length
        if segments:
            finish = thread.write(
                self.partial_sums, [batch, variable(f"(start / {self.segment})", starts), element], "sums"
            )
        else:
            storing_sums, old = thread.write(y, in_y, "sums"), thread.fetch(y, in_y, self.sum_type)
            load_old, finish = old.loads, f"{adding(Fetched('', old.element))}\n{storing_sums}"
            if self.has_segments:
                in_sums = [batch, variable("segment", self.segment_count), element]
                add_segment = adding(thread.fetch(self.partial_sums, in_sums, self.sum_type))
        return source.launch(
            "ordering/scatter_add",
            grid=ceil_div(self.batches * starts * vectors, _THREADS),
            block=_THREADS,
            extent=self.batches * starts * vectors,
            sum_type=self.sum_type,
            width=self.width,
            vectors=vectors,
            batches=self.batches,
            length=self.length,
            count=y.dim[op.axis],
            segment=self.segment,
            segments=segments,
            starts=starts,
            sorted=source.parameter(self.keys),
            add_update=adding(thread.fetch(updates, in_updates, self.sum_type)),
            load_old=load_old,
            add_segment=add_segment,
            finish=finish,
        )


def _sorted_sums(region: Graph) -> Generated:
    (node,) = region.nodes
    assert isinstance(node.op, Update)
    y, index, updates = (
        region.tensors[name] for name in (node.outputs["Y"], node.inputs["INDEX"], node.inputs["UPDATES"])
    )
    sums = _SortedSums(node.op, y, index, updates, register_type(node.compute))
    sorting = sums.sorting()
    launches, buffers = list(sorting.launches), [*sorting.buffers, sums.keys]
    if sums.has_segments:
        launches.append(sums.launch(segments=True))
        buffers.append(sums.partial_sums)
    return Generated("", (*launches, sums.launch(segments=False)), tuple(buffers))


@family("plain", slowdown=3, standalone=(Update,), reads_sizes=True)
def _plain(region: Graph, device: Device) -> Iterator[Generated]:
    yield after_copies(region, _sorted_sums(region))


@family("scatter", slowdown=1.5, standalone=(Update,), reads_sizes=True)
def _fast(region: Graph, device: Device) -> Iterator[Generated]:
    """Atomic additions need no sort, but come in any order, and each rounds to Y's type."""
    (node,) = region.nodes
    dtype = region.tensors[node.outputs["Y"]].dtype
    if dtype is node.compute and dtype in (DType.FLOAT, DType.DOUBLE) and not region.options.deterministic:
        adding = linear_map(build_program(region, literal_types=False), width=1, count=4)
        yield after_copies(region, replace(adding, configuration="atomic"))
    yield after_copies(region, replace(_sorted_sums(region), configuration="sorted"))
