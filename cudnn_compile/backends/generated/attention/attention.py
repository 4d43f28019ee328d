"""SDPA. No kernel stores the scores: each keeps a running softmax over tiles of keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from cudnn_compile.backends.generated.codegen.source import (
    Generated,
    KernelSource,
    carveout_for,
    filled,
    power_of_two_from,
)
from cudnn_compile.backends.generated.codegen.values import literal
from cudnn_compile.backends.generated.gemm.contraction import Contraction, fast_contractions, plain_contraction
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor, packed_strides
from cudnn_compile.ops.attention import LENGTHS, Sdpa, half_type, has_dense_rows
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div, even_share, round_up

_MOST_SLICES = 128
_LARGEST_HEAD = 256  # that a warp's registers hold
_MERGING_THREADS = 128


@dataclass(frozen=True)
class _Attention:
    """The work, in blocks of `bm` rows by `bn` keys. The keys are sliced until there are about `blocks` blocks."""

    op: Sdpa
    work: Contraction
    bm: int
    bn: int
    blocks: int

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return _tensors(self.work)

    @property
    def row_tiles(self) -> int:
        batches, heads, queries, _ = self.work["Q"].dim
        group = _group(self.work)
        return batches * heads // group * ceil_div(queries * group, self.bm)

    @property
    def key_tiles(self) -> int:
        return ceil_div(self.work["K"].dim[2], self.bn)

    @cached_property
    def slices(self) -> int:
        wanted, limit = min(self.blocks // self.row_tiles, _MOST_SLICES), self.work.region.options.max_workspace
        if limit is not None:
            wanted = min(wanted, limit // self._partial(1).nbytes)
        return even_share(self.key_tiles, max(1, wanted))

    def _partial(self, slices: int) -> Tensor:
        """For each row and slice: the sums for O, then the largest score, then the sum of the weights."""
        *rows, width = self.work["O"].dim
        dim = (prod(rows), slices, width + 2)
        return Tensor("partial", dim, packed_strides(dim), _sum_type(self.work), "virtual")

    def _at(self, source: KernelSource, port: str, *indices: str) -> str:
        """The address of an element, given the names of its last three indices."""
        tensor, heads = self.tensors[port], self.work["Q"].dim[1]
        head = f"(head) / {heads // tensor.dim[1] if port in ('K', 'V') else 1}"
        steps = zip(("batch", head, *indices), tensor.strides_over(self.work["Q"].dim), strict=False)
        terms = (f" + (Index)({index}) * {step}" for index, step in steps if step)
        return source.parameter(tensor, written=port in self.work.node.outputs) + "".join(terms)

    def _finish(self, source: KernelSource, *, partly: bool) -> str:
        if partly:
            partial = source.parameter(self._partial(self.slices), written=True)
            row = "(((Index)batch * HEADS + (head)) * QUERIES + (query))"
            part = f"Sum* part = {partial} + ({row} * SLICES + share.first_key / BN) * (DV + 2);"
            return f"{part} part[d] = sum; if ((d) == 0) part[DV] = top, part[DV + 1] = total;"
        o, stats = self.tensors["O"], self.tensors.get("Stats")
        code = f"*({self._at(source, 'O', 'query', 'd')}) = narrow<{o.dtype.cuda}>(total == 0 ? 0 : sum * (1 / total));"
        if stats:
            target = self._at(source, "Stats", "query")
            code += f" if ((d) == 0) *({target}) = narrow<{stats.dtype.cuda}>(top + log(total));"
        return code

    def _reads(self, source: KernelSource) -> dict[str, str]:
        def value(port: str, default: str, *indices: str) -> str:
            if (tensor := self.tensors.get(port)) is None:
                return default
            if tensor.role == "input":
                return f"widen(*({self._at(source, port, *indices)}))"
            given = source.parameter(tensor) if tensor.value is None else literal(tensor.value, "double")
            return f"widen(narrow<{tensor.dtype.cuda}>({given}))"

        query_length, key_length = LENGTHS
        return {
            "q_at": self._at(source, "Q", "query", "d"),
            "k_at": self._at(source, "K", "key", "d"),
            "v_at": self._at(source, "V", "key", "d"),
            "bias": f"(Sum){value('Bias', '0', 'query', 'key')}",
            "scale": f"(Sum){value('Attn_scale', literal(self.op.attn_scale_value or 0.0, 'Sum'))}",
            "query_length": value(query_length, "QUERIES"),
            "key_length": value(key_length, "KEYS"),
        }

    def _common(self, source: KernelSource, *, merging: bool = False) -> str:
        """attention.cuh. The kernel that merges has none of the inputs among its parameters."""
        (_, heads, queries, d), (_, _, keys, dv) = self.work["Q"].dim, self.work["V"].dim
        return filled(
            "attention/attention.cuh",
            **self._reads(KernelSource() if merging else source),
            sum_type=self.work.sum_type,
            count_type="int" if max(keys, queries * heads) < 2**29 else "i64",
            queries=queries,
            keys=keys,
            heads=heads,
            group=_group(self.work),
            d=d,
            dv=dv,
            bm=self.bm,
            bn=self.bn,
            slices=self.slices,
            masked=int(self.op.right_bound is not None),
            bottom_right=int(self.op.is_bottom_right),
            right_bound=self.op.right_bound or 0,
            finish=self._finish(source, partly=self.slices > 1 and not merging),
        )

    def _merge(self) -> KernelLaunch:
        source, elements = KernelSource(), self.work["O"].size
        return source.launch(
            "attention/merge",
            None,
            grid=ceil_div(elements, _MERGING_THREADS),
            block=_MERGING_THREADS,
            common=self._common(source, merging=True),
            partial=source.parameter(self._partial(self.slices)),
            elements=elements,
        )

    def generate(self, engine: str, name: str, block: int, room: int, copies: int = 1, **settings: object) -> Generated:
        """`room` is a block's shared memory; `copies` blocks take each share of the rows and keys."""
        source, device = KernelSource(), self.work.device
        grid = self.row_tiles * self.slices * copies
        carveout = carveout_for(device, room, ceil_div(grid, device.multiprocessors))
        settings |= {"common": self._common(source), "room": room, "carveout": carveout}
        launch = source.launch(name, None, grid=grid, block=block, shared_bytes=room, **settings)  # type: ignore[arg-type]
        if self.slices == 1:
            return Generated(engine, (launch,))
        return Generated(f"{engine}, {self.slices} slices", (launch, self._merge()), (self._partial(self.slices),))


def _tensors(work: Contraction) -> dict[str, Tensor]:
    return {port: work[port] for port in (*work.node.inputs, *work.node.outputs)}


def _sum_type(work: Contraction) -> DType:
    return DType.DOUBLE if work.node.compute is DType.DOUBLE else DType.FLOAT


def _group(work: Contraction) -> int:
    """How many neighbouring heads read the same K and V."""
    return gcd(*(work["Q"].dim[1] // work[port].dim[1] for port in "KV"))


def _row_warps(work: Contraction) -> int:
    """How many runs of 16 rows a block takes."""
    return min(4, power_of_two_from(ceil_div(work["Q"].dim[2] * _group(work), 16)))


@plain_contraction.register
def _plain(op: Sdpa, work: Contraction) -> Generated:
    wide, width = _sum_type(work), work["V"].dim[3]
    bm, bn, tv = 16 * _row_warps(work), 64, min(8, ceil_div(width, 16))
    room = wide.size * ((16 + bn) * (bm + 4) + 16 * (bn + 4) + 256 * tv)
    weight_type = half_type(_tensors(work)) if wide is DType.FLOAT else None
    return _Attention(op, work, bm, bn, 2 * work.device.multiprocessors).generate(
        "plain", "attention/plain", 256, room, ceil_div(width, 16 * tv), tv=tv, weight_type=(weight_type or wide).cuda
    )


@fast_contractions.register
def _fast(op: Sdpa, work: Contraction) -> Iterator[Generated]:
    dtype, d, dv = half_type(_tensors(work)), work["Q"].dim[3], work["V"].dim[3]
    is_dense = all(has_dense_rows(work[port]) for port in "QKV")
    if not (dtype and is_dense and work.sum_type == "float" and max(d, dv) <= _LARGEST_HEAD):
        return
    padded_d, padded_dv, row_warps = round_up(d, 32), round_up(dv, 16), _row_warps(work)
    k_pitch, v_pitch = padded_d | 32, padded_dv + 8
    # Each shape is the warps along the rows and along the keys, a warp's keys, and the blocks for a multiprocessor.
    if work["Q"].dim[2] * _group(work) <= 64:
        family = "decode"
        shapes = [(row_warps, 8 // row_warps, 16, 1), (row_warps, 4 // row_warps, 16, 2), (row_warps, 1, 32, 4)]
    else:
        family, shapes = "flash", [(4, 1, 64, 2), (8, 1, 64, 1), (4, 1, 32, 2)]
    for down, across, span, crowd in shapes:
        attention = _Attention(op, work, 16 * down, across * span, crowd * work.device.multiprocessors)
        stages = 1 if attention.slices == attention.key_tiles else 2
        results = 4 * across * attention.bm * (padded_dv + 10) * (across > 1)
        room = max(2 * stages * attention.bn * (k_pitch + v_pitch), results)
        if room <= work.device.shared_memory:
            yield attention.generate(
                f"{family} {attention.bm}x{attention.bn}",
                "attention/flash",
                32 * down * across,
                room,
                type=dtype.cuda,
                padded_d=padded_d,
                padded_dv=padded_dv,
                k_pitch=k_pitch,
                v_pitch=v_pitch,
                stages=stages,
            )
