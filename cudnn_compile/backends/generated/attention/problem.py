"""An attention node as its kernels see it: the constants of attention.cuh, and the functions of accessors.cuh."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

from cudnn_compile.backends.generated.codegen.index import ZERO, Index, variable
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource, filled
from cudnn_compile.backends.generated.codegen.values import literal
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape, Tensor, packed_strides
from cudnn_compile.ops.attention import Attention, has_dense_rows
from cudnn_compile.ops.attention_drafts import LOWEST_TRUSTED_STATS, Draft, DraftInputs, Mend, draft_port
from cudnn_compile.ops.attention_extents import KEY_SIDE, PAGE_TABLES, QUERY_SIDE, Extent, Extents, side_of
from cudnn_compile.ops.attention_fp8 import SCORE_SCALES, VALUE_SCALES
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import most

PLAIN_THREADS, PLAIN_KEYS = 256, 64  # of a block that uses plain_tiles.cuh, and of its tiles
_LARGEST_HEAD = 256  # that a warp's registers hold


def tile_count(extent: Extent, batches: int, fold: int, tile: int) -> int:
    """The tiles of one padded sequence, or of all the packed ones: see `span_of_tile`."""
    if extent.packed_rows is None:
        return ceil_div(extent.longest * fold, tile)
    return extent.packed_rows * fold // tile + batches + 2


def _longest(extent: Extent) -> str:
    """Exactly, as source."""
    return reduce("min((Count){}, (Count){})".format, map(str, extent.limits))


@dataclass(frozen=True)
class Problem:
    work: Contraction

    @property
    def op(self) -> Attention:
        assert isinstance(self.work.node.op, Attention)
        return self.work.node.op

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By port."""
        return {port: self.work[port] for port in (*self.work.node.inputs, *self.work.node.outputs)}

    @cached_property
    def extents(self) -> Extents:
        return self.op.extents(self.work.region.dims_at(self.work.node))

    @property
    def sum_dtype(self) -> DType:
        return DType.DOUBLE if self.work.node.compute is DType.DOUBLE else DType.FLOAT

    @property
    def weight_dtype(self) -> DType:
        narrow = self.op.weight_type(self.tensors) if self.sum_dtype is DType.FLOAT else None
        return narrow or self.sum_dtype

    @property
    def mends(self) -> bool:
        return isinstance(self.op, Mend)

    @property
    def is_computed(self) -> bool:
        """Whether the node is attention that our kernels can compute: not cuDNN's draft, or that draft's inputs."""
        return not isinstance(self.op, Draft | DraftInputs)

    def sharing_heads(self, port: str) -> int:
        """How many neighbouring heads of Q go with each head of this tensor."""
        return self.extents.heads // self.tensors[port].dim[1]

    def suits_tensor_cores(self, ports: Iterable[str]) -> bool:
        operands = [self.tensors[port] for port in ports]
        is_narrow = self.weight_dtype.size <= 2
        return (
            self.is_computed
            and is_narrow
            and all(has_dense_rows(each) and each.dim[3] <= _LARGEST_HEAD for each in operands)
        )

    @property
    def suits_tf32_parts(self) -> bool:
        """Whether the forward kernel can split FLOAT operands for the tensor cores, in the registers that it has."""
        operands = [self.tensors[port] for port in "QKV"]
        are_floats = {self.weight_dtype, *(each.dtype for each in operands)} == {DType.FLOAT}
        are_small = all(each.dim[3] % 8 == 0 and each.dim[3] <= _LARGEST_HEAD // 2 for each in operands)
        return self.is_computed and are_floats and are_small and all(map(has_dense_rows, operands))

    def buffer(self, name: str, dim: Shape) -> Tensor:
        """A temporary tensor of sums."""
        return Tensor(name, dim, packed_strides(dim), self.sum_dtype, "virtual")

    def row_coordinates(self, tensor: Tensor, sharing_heads: int = 1) -> list[Index]:
        """The variables `batch`, `head` and `row`, as this tensor's first three coordinates."""
        head = variable("head", self.extents.heads) // sharing_heads
        return [variable("batch", tensor.dim[0]), head, variable("row", tensor.dim[2])]

    def row_accessor(self, source: KernelSource, name: str, port: str, tensor: Tensor | None = None) -> str:
        """Defines `name(head, query or key, d)`: an address in the tensor at `port`, or in one that has its rows."""
        tensor, side = tensor or self.tensors[port], "keys" if side_of(port) is KEY_SIDE else "queries"
        coordinates = self.row_coordinates(tensor, self.sharing_heads(port))
        steps = f"const Count row = sequence.{side}.first + index;"
        if table := self.tensors.get(PAGE_TABLES.get(port, "")):
            key, page_size = variable("(u32)index", self.extents.keys.longest), tensor.dim[2]
            entry = Access.at(table, [variable("batch", table.dim[0]), ZERO, key // page_size, ZERO])
            steps = f"const Count page = clamped({source.read(entry)}, {tensor.dim[0] - 1});"
            coordinates = [variable("page", tensor.dim[0]), coordinates[1], key % page_size]
        address = source.address(Access.at(tensor, [*coordinates, variable("d", tensor.dim[3])]))
        return f"const auto {name} = [&](Count head, Count index, int d) {{ {steps} return {address}; }};"

    def is_in_place(self, source: KernelSource, ports: Iterable[str]) -> str:
        """The condition that each of these outputs is in its draft's memory."""
        if not self.mends or len(self.work.region.nodes) > 1:
            return "false"
        pairs = ((self.tensors[port], self.tensors[draft_port(port)]) for port in ports if port in self.tensors)
        return " && ".join(f"(const void*){source.parameter(a)} == {source.parameter(b)}" for a, b in pairs)

    def value(self, source: KernelSource, port: str, default: str, coordinates: Sequence[Index] = ()) -> str:
        """An element of an optional input, which may also be a constant or a host scalar."""
        if (tensor := self.tensors.get(port)) is None:
            return default
        if tensor.role == "input":
            return source.read(Access(tensor, ZERO) if tensor.size == 1 else Access.at(tensor, coordinates))
        ctype = "double" if tensor.dtype.is_float else "i64"
        given = source.parameter(tensor) if tensor.value is None else literal(tensor.value, ctype)
        return f"widen(narrow<{tensor.dtype.cuda}>({given}))"

    def product(self, source: KernelSource, ports: Iterable[str], factor: float = 1.0) -> str:
        """Of `factor`, and of those of these one-element inputs that are connected."""
        given = (f"(Sum){self.value(source, port, '')}" for port in ports if port in self.tensors)
        return " * ".join([literal(factor, "Sum"), *given])

    def accessors(self, source: KernelSource, rows: Iterable[str]) -> str:
        """accessors.cuh, with these `row_accessor`s."""
        op, (batches, heads, _, _) = self.op, self.extents.scores
        pair = list(map(variable, ("batch", "head", "query", "key"), self.extents.scores))
        of_batch, of_number = (
            [variable(*each), ZERO, ZERO, ZERO] for each in (("batch", batches), ("number", batches + 1))
        )
        return filled(
            "attention/accessors.cuh",
            row_accessors="\n".join(rows),
            query_offset=self.value(source, QUERY_SIDE.offsets, "0", of_number),
            key_offset=self.value(source, KEY_SIDE.offsets, "0", of_number),
            has_query_offsets=QUERY_SIDE.offsets in self.tensors,
            has_key_offsets=KEY_SIDE.offsets in self.tensors,
            query_length=self.value(source, QUERY_SIDE.lengths, "QUERIES", of_batch),
            key_length=self.value(source, KEY_SIDE.lengths, "KEYS", of_batch),
            sink=self.value(source, "SINK_TOKEN", "-INFINITE", [ZERO, variable("head", heads), ZERO, ZERO]),
            bias=self.value(source, "Bias", "0", pair),
            dropout_mask=self.value(source, "Dropout_mask", "1", pair),
            scale=self.product(source, ("Attn_scale", *SCORE_SCALES), op.attn_scale_value or 1.0),
            dropout_scale=self.product(source, ["Dropout_scale"], 1 / op.keep_probability),
            value_scale=self.product(source, VALUE_SCALES),
            weight_scale=self.product(source, ["Scale_S"]),
            seed=self.value(source, "Seed", "0"),
            offset=self.value(source, "Offset", "0"),
            softcap=literal(op.softcap or 1.0, "Sum"),
            inverse_softcap=literal(1 / (op.softcap or 1.0), "Sum"),
        )

    @cached_property
    def common(self) -> str:
        """attention.cuh."""
        op, extents, tensors = self.op, self.extents, self.tensors
        batches, heads, queries, keys = extents.scores
        counted = (batches, keys, tensors["Q"].dim[2] * heads, *tensors["K"].dim, *tensors["V"].dim)
        return filled(
            "attention/attention.cuh",
            sum_type=self.work.sum_type,
            count_type="int" if max(counted) < 2**28 else "i64",
            batches=batches,
            heads=heads,
            queries=_longest(extents.queries),
            keys=_longest(extents.keys),
            query_rows=extents.queries.packed_rows or "QUERIES",
            key_rows=extents.keys.packed_rows or "KEYS",
            packed_queries=extents.queries.is_packed,
            packed_keys=extents.keys.is_packed,
            has_keys_in_eights=all(limit % 8 == 0 for limit in extents.keys.limits),
            d=tensors["Q"].dim[3],
            dv=tensors["V"].dim[3],
            has_right_bound=op.right_bound is not None,
            has_left_bound=op.left_bound is not None,
            bottom_right=op.is_bottom_right,
            right_bound=min(op.right_bound or 0, most(queries + keys)),
            left_bound=min(op.left_bound or 0, most(queries + keys)),
            has_bias="Bias" in tensors,
            has_sink="SINK_TOKEN" in tensors,
            alibi=op.alibi_mask,
            alibi_series=1 << (heads.bit_length() - 1),
            capped=op.softcap is not None,
            draws=op.keep_probability < 1,
            threshold=int(op.keep_probability * 2**64) % 2**64,
            mends=self.mends,
            lowest_trusted_stats=LOWEST_TRUSTED_STATS,
        )

    def plain_tiles(self, bm: int, width: int) -> tuple[str, int, int]:
        """plain_tiles.cuh for a result of this width, its shared bytes, and how many blocks share a row."""
        tv, narrow = min(8, ceil_div(width, 16)), self.weight_dtype
        code = filled("attention/plain_tiles.cuh", tv=tv, weight_type=narrow.cuda)
        elements = (16 + PLAIN_KEYS) * (bm + 4) + 16 * (PLAIN_KEYS + 4) + 256 * tv
        return code, elements * self.sum_dtype.size, ceil_div(width, 16 * tv)
