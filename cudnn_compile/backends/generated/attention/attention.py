"""What the attention kernels share. None stores the scores: each keeps a running softmax over tiles of keys."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import Any

from cudnn_compile.backends.generated.codegen.index import ZERO, Index, variable
from cudnn_compile.backends.generated.codegen.source import (
    Access,
    KernelSource,
    carveout_for,
    filled,
    power_of_two_from,
)
from cudnn_compile.backends.generated.codegen.tile import Position
from cudnn_compile.backends.generated.codegen.values import literal
from cudnn_compile.backends.generated.families import Generated
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Epilogue
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Tensor, packed_strides
from cudnn_compile.ops.attention import LENGTHS, Sdpa
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div, even_share

_MOST_SLICES = 128
_MERGING_THREADS = 128


@dataclass(frozen=True)
class Attention:
    """The work, in blocks of `bm` rows by `bn` keys. The keys are sliced until there are about `blocks` blocks."""

    work: Contraction
    bm: int
    bn: int
    blocks: int

    @property
    def op(self) -> Sdpa:
        assert isinstance(self.work.node.op, Sdpa)
        return self.work.node.op

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return tensors_by_port(self.work)

    @property
    def row_tiles(self) -> int:
        batches, heads, queries, _ = self.work["Q"].dim
        group = heads_per_group(self.work)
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
        return Tensor("partial", dim, packed_strides(dim), sum_dtype(self.work), "virtual")

    @cached_property
    def _variables(self) -> dict[str, Index]:
        """The parameters of the functions in accessors.cuh."""
        batches, heads, queries, _ = self.work["Q"].dim
        keys, width = self.work["K"].dim[2], max(self.work[port].dim[3] for port in "QV")
        sizes = {"batch": batches, "head": heads, "query": queries, "key": keys, "d": width}
        return {name: variable(name, size) for name, size in sizes.items()}

    def _at(self, port: str, *names: str) -> Access:
        """An element, given the variables for the axes after its batch and head."""
        tensor, place = self.tensors[port], self._variables
        sharing_heads = self.work["Q"].dim[1] // tensor.dim[1] if port in ("K", "V") else 1
        rest = [place[name] for name in names] + [ZERO] * (2 - len(names))
        return Access.at(tensor, [place["batch"], place["head"] // sharing_heads, *rest])

    def _finish_partly(self, source: KernelSource) -> str:
        place, partial_sums = self._variables, self._partial(self.slices)
        _, heads, queries, _ = self.work["Q"].dim
        row = (place["batch"] * heads + place["head"]) * queries + place["query"]
        access = Access.at(partial_sums, [row, variable("share.slice", self.slices), ZERO])
        part = f"Sum* part = {source.address(access, written=True)};"
        return f"{part}\npart[d] = sum;\nif (d == 0) part[DV] = top, part[DV + 1] = total;"

    def _finish(self, source: KernelSource, epilogue: Epilogue) -> str:
        place = self._variables
        position: Position = [((axis,), place[name]) for axis, name in enumerate(("batch", "head", "query", "d"), -4)]
        code = "const Sum result = total == 0 ? 0 : sum * (1 / total);\n"
        code += epilogue.tile(source, position, ["result"]).run(epilogue.program.stores)
        if stats := self.tensors.get("Stats"):
            target = source.address(self._at("Stats", "query"), written=True)
            code += f"\nif (d == 0) *({target}) = narrow<{stats.dtype.cuda}>(top + log(total));"
        return code

    def _accessors(self, source: KernelSource) -> str:
        def value(port: str, default: str, *names: str) -> str:
            if (tensor := self.tensors.get(port)) is None:
                return default
            if tensor.size == 1 and tensor.role == "input":
                return source.read(Access(tensor, ZERO))
            if tensor.role == "input":
                return source.read(self._at(port, *names))
            given = source.parameter(tensor) if tensor.value is None else literal(tensor.value, "double")
            return f"widen(narrow<{tensor.dtype.cuda}>({given}))"

        query_length, key_length = LENGTHS
        return filled(
            "attention/accessors.cuh",
            q_at=source.address(self._at("Q", "query", "d")),
            k_at=source.address(self._at("K", "key", "d")),
            v_at=source.address(self._at("V", "key", "d")),
            bias=value("Bias", "0", "query", "key"),
            scale=value("Attn_scale", literal(self.op.attn_scale_value or 0.0, "Sum")),
            query_length=value(query_length, "QUERIES"),
            key_length=value(key_length, "KEYS"),
        )

    def _common(self) -> str:
        (_, heads, queries, d), (_, _, keys, dv) = self.work["Q"].dim, self.work["V"].dim
        return filled(
            "attention/attention.cuh",
            sum_type=self.work.sum_type,
            count_type="int" if max(keys, queries * heads) < 2**29 else "i64",
            queries=queries,
            keys=keys,
            heads=heads,
            group=heads_per_group(self.work),
            d=d,
            dv=dv,
            bm=self.bm,
            bn=self.bn,
            slices=self.slices,
            masked=self.op.right_bound is not None,
            bottom_right=self.op.is_bottom_right,
            right_bound=self.op.right_bound or 0,
        )

    def _merge(self, epilogue: Epilogue) -> KernelLaunch:
        source, elements = KernelSource(), self.work["O"].size
        return source.launch(
            "attention/merge",
            [epilogue.program],
            grid=ceil_div(elements, _MERGING_THREADS),
            block=_MERGING_THREADS,
            in_place=self.work.in_place([epilogue]),
            common=self._common(),
            finish=self._finish(source, epilogue),
            partial=source.parameter(self._partial(self.slices)),
            elements=elements,
        )

    def generate(
        self, configuration: str, name: str, threads: int, shared_bytes: int, copies: int = 1, **settings: Any
    ) -> Generated:
        """`copies` blocks take each share of the rows and keys. With slices, the epilogue is in the second launch."""
        source, device, epilogue = KernelSource(), self.work.device, self.work.epilogue()
        grid, is_whole = self.row_tiles * self.slices * copies, self.slices == 1
        launch = source.launch(
            name,
            [epilogue.program] if is_whole else [],
            grid=grid,
            block=threads,
            in_place=self.work.in_place([epilogue]) if is_whole else (),
            shared_bytes=shared_bytes,
            carveout=carveout_for(device, shared_bytes, ceil_div(grid, device.multiprocessors)),
            common=self._common(),
            accessors=self._accessors(source),
            finish=self._finish(source, epilogue) if is_whole else self._finish_partly(source),
            room=shared_bytes,
            **settings,
        )
        if is_whole:
            return Generated(configuration, (launch,))
        notes = ", ".join(filter(None, [configuration, f"{self.slices} slices"]))
        return Generated(notes, (launch, self._merge(epilogue)), (self._partial(self.slices),))


def tensors_by_port(work: Contraction) -> dict[str, Tensor]:
    return {port: work[port] for port in (*work.node.inputs, *work.node.outputs)}


def sum_dtype(work: Contraction) -> DType:
    return DType.DOUBLE if work.node.compute is DType.DOUBLE else DType.FLOAT


def heads_per_group(work: Contraction) -> int:
    """How many neighbouring heads read the same K and V."""
    return gcd(*(work["Q"].dim[1] // work[port].dim[1] for port in "KV"))


def row_warps(work: Contraction) -> int:
    """How many runs of 16 rows a block takes."""
    return min(4, power_of_two_from(ceil_div(work["Q"].dim[2] * heads_per_group(work), 16)))
