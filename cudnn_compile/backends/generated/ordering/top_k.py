"""The candidates for TOP_K."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cudnn_compile.backends.generated.codegen.index import ZERO, Index, coordinate_of, variable
from cudnn_compile.backends.generated.codegen.lookups import Vectors
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource, power_of_two_from
from cudnn_compile.backends.generated.codegen.tile import vector_number
from cudnn_compile.backends.generated.codegen.values import register_type
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.ordering.sorting import Emitter, KeyFormat, key_format, sort, storing
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph, Tensor
from cudnn_compile.ops.top_k import TopK
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import gcd, most

_LANES_THREADS = 128
_MOST_HELD = 32  # keys in a lane's registers
_MOST_TURNS = 64  # past this k, taking one key at a time is too slow
_CHUNK = 4096  # keys: all may be candidates, in shared memory
_MOST_CHUNKED = 512  # a larger k leaves a chunk too many keys


@dataclass(frozen=True)
class _Rows:
    """A TOP_K node as rows to choose from."""

    x: Tensor
    outputs: dict[str, Tensor]
    axis: int
    k: int

    @classmethod
    def of(cls, region: Graph) -> "_Rows":
        (node,) = region.nodes
        assert isinstance(node.op, TopK)
        outputs = {port: region.tensors[name] for port, name in node.outputs.items()}
        return cls(region.tensors[node.inputs["X"]], outputs, node.op.axis, node.op.k)

    @property
    def length(self) -> int:
        return self.x.dim[self.axis]

    @property
    def count(self) -> int:
        return self.x.size // self.length

    @property
    def keys(self) -> KeyFormat:
        return key_format(self.x.dtype, self.length)

    def vector_width(self, widest: int) -> int:
        return gcd(widest, 16 // self.x.dtype.size, 8, self.length) if self.x.stride[self.axis] == 1 else 1

    def at(self, position: Index) -> list[Index]:
        """The coordinates of a place in the row that the variable `row` numbers."""
        row, others = variable("row", self.count), [axis for axis in self.x.axis_order if axis != self.axis]
        axes = range(len(self.x.dim))
        return [position if axis == self.axis else coordinate_of(row, self.x.dim, others, axis) for axis in axes]

    def element(self, source: KernelSource) -> str:
        """X at the variable `position`."""
        return source.read(Access.at(self.x, self.at(variable("position", self.length))))

    def load(self, source: KernelSource, first: Index, lanes: int, held: int, width: int) -> str:
        """Fills the array `keys` with the thread's share of the `lanes * held` elements from `first` on."""
        vectors = Vectors(source, held // width, width)
        position = first + (vector_number(vectors.count) * lanes + variable("lane", lanes)) * width + vectors.element
        loads, value = vectors.fetch(self.x, self.at(position), register_type(self.x.dtype))
        key = f"keys[u * {width} + e] = Keys::make(ordered({value}), {position});"
        return f"{loads}\n{vectors.each(f'if ({position.within(self.length)}) {key}')}"

    def emit(self, source: KernelSource) -> str:
        """Y is read from X again, since a key keeps neither the sign of a zero nor the bits of a NaN."""
        lines = ["const u32 position = Keys::position(key);"]
        for port, tensor in self.outputs.items():
            address = source.address(Access.at(tensor, self.at(variable("rank", self.k))), written=True)
            value = self.element(source) if port == "Y" else "(int)position"
            lines.append(f"*({address}) = narrow<{tensor.dtype.cuda}>({value});")
        return "\n".join(lines)


@family("plain", slowdown=30, standalone=(TopK,), reads_sizes=True)
@family("top_k", slowdown=10, standalone=(TopK,), reads_sizes=True)
def _sorted(region: Graph, device: Device) -> Iterator[Generated]:
    rows = _Rows.of(region)

    def key_at(source: KernelSource) -> str:
        return f"Keys::make(ordered({rows.element(source)}), position)"

    yield replace(sort(rows.keys, rows.count, rows.length, rows.k, key_at, rows.emit), configuration="sorted")


def _in_lanes(rows: _Rows, lanes: int) -> Generated:
    source, held = KernelSource(), power_of_two_from(ceil_div(rows.length, lanes))
    launch = source.launch(
        "ordering/top_k_lanes",
        grid=ceil_div(rows.count * lanes, _LANES_THREADS),
        block=_LANES_THREADS,
        extent=rows.count * lanes,
        keys=rows.keys.name,
        rows=rows.count,
        lanes=lanes,
        held=held,
        k=rows.k,
        load=rows.load(source, ZERO, lanes, held, rows.vector_width(held)),
        emit=rows.emit(source),
    )
    return Generated(f"{lanes} lanes", (launch,))


@family("top_k", slowdown=1.5, standalone=(TopK,), reads_sizes=True)
def _short_rows(region: Graph, device: Device) -> Iterator[Generated]:
    """More lanes shorten a row's wait, and fewer save shuffles."""
    rows = _Rows.of(region)
    if rows.keys.size <= 8 and rows.length <= 32 * _MOST_HELD and rows.k <= _MOST_TURNS:
        fills_device = rows.count * rows.length >= 4096 * device.multiprocessors
        shares = (16, 8) if fills_device else (4, 8, 16)
        for lanes in dict.fromkeys(min(32, power_of_two_from(ceil_div(rows.length, held))) for held in shares):
            yield _in_lanes(rows, lanes)


def _in_chunks(rows: _Rows, threads: int) -> Generated:
    """Each launch leaves k keys of each chunk, until a row is one chunk."""
    length, launches, buffers = rows.length, [], list[Tensor]()
    while True:
        source = KernelSource()
        width = 1 if buffers else rows.vector_width(_CHUNK // threads)
        held = ceil_div(most(length), ceil_div(most(length), _CHUNK) * threads * width) * width
        chunks = ceil_div(length, held * threads)
        row, chunk = variable("row", rows.count), variable("chunk", chunks)
        if buffers:
            place = (chunk * held + vector_number(held)) * threads + variable("lane", threads)
            key = f"((const Key*){source.parameter(buffers[-1])})[{row * length + place}]"
            load = f"FOR(u, {held}) if ({place.within(length)}) keys[u] = {key};"
        else:
            load = rows.load(source, chunk * held * threads, threads, held, width)
        length = chunks * rows.k
        emit: Emitter = rows.emit
        if chunks > 1:  # by rank, so that the next launch's threads each get keys of every rank
            buffers.append(rows.keys.buffer(f"keys{len(buffers)}", rows.count * length))
            emit = storing(buffers[-1], row * length + variable("rank", rows.k) * chunks + chunk)
        launches.append(
            source.launch(
                "ordering/top_k_chunks",
                grid=rows.count * chunks,
                block=threads,
                keys=rows.keys.name,
                held=held,
                chunks=chunks,
                k=rows.k,
                load=load,
                emit=emit(source),
            )
        )
        if chunks == 1:
            return Generated(f"{threads} threads", tuple(launches), tuple(buffers))


@family("top_k", slowdown=2, standalone=(TopK,), reads_sizes=True)
def _long_rows(region: Graph, device: Device) -> Iterator[Generated]:
    rows = _Rows.of(region)
    if rows.keys.size <= 8 and rows.length > 256 and rows.k <= _MOST_CHUNKED:
        threads = max(256, power_of_two_from(2 * rows.k))
        yield _in_chunks(rows, threads)
        if threads == 256 and rows.length > _CHUNK:
            yield _in_chunks(rows, 512)
