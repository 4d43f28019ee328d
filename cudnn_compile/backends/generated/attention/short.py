"""Attention with many queries and few keys, as in an image or text encoder, on Hopper's tensor cores."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from cudnn_compile.backends.generated.attention.problem import Problem
from cudnn_compile.backends.generated.attention.tiling import Tiling, shared_heads, statistics, typical_rows
from cudnn_compile.backends.generated.codegen.index import variable
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource
from cudnn_compile.backends.generated.codegen.tile import Position, is_vector, vector_number
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Epilogue
from cudnn_compile.backends.generated.gemm.hopper import ALIGNMENT
from cudnn_compile.backends.generated.gemm.wgmma import wgmma_atom
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph
from cudnn_compile.ops.attention import Sdpa
from cudnn_compile.ops.attention_extents import SIDES
from cudnn_compile.rounding import ceil_div, even_share, round_up
from cudnn_compile.sizes import least, most, typical, varies

_FEWEST_ROWS = 33  # fewer would leave most of a WGMMA empty
_LARGEST_HEAD = 128
_LEAST_KEY_BYTES = 256  # of shared memory, for a row of K and one of V
_MOST_TILES = 16  # of 64 rows, in a block
_SPARE_REGISTERS = 36
_LEAST_CHUNK = 48  # of keys, unless there are fewer
_CHUNK_OVERHEAD = 24  # what rescaling the sums costs, in keys
# A block's warpgroups, and a multiprocessor's blocks. The most promising come first.
_ONE_STAGE = ((1, 3), (2, 2), (3, 1), (4, 1), (1, 2), (2, 1), (1, 1))
_TWO_STAGES = ((2, 2), (3, 1), (1, 2), (4, 1), (2, 1))


@dataclass(frozen=True)
class _Short:
    """The settings of short.cu."""

    problem: Problem
    warpgroups: int
    resident: int
    stages: int

    @property
    def _keys(self) -> int:
        return self.problem.extents.keys.longest

    @property
    def _most_keys(self) -> int:
        return most(self._keys)

    @property
    def _keys_vary(self) -> bool:
        return varies(*self.problem.extents.keys.limits)

    def _size(self, port: str) -> int:
        return self.problem.tensors[port].dim[3]

    def _registers(self, chunk: int) -> int:
        """With one chunk, the sums take the place of the scores."""
        bias = self.problem.tensors.get("Bias")
        bias_rows = 0 if bias is None else 2 if bias.dim[2] > 1 or shared_heads(self.problem) > 1 else 1
        scoring = chunk // 2 + bias_rows * chunk // 8 * (1 if self._reads_pairs and bias and bias.dtype.is_16bit else 2)
        sums = round_up(self._size("V"), 64) // 2
        held = max(scoring, sums + chunk // 4) if chunk >= self._most_keys else scoring + sums
        return held + round_up(self._size("Q"), 16) // 4 + _SPARE_REGISTERS

    @cached_property
    def chunk(self) -> int:
        """The one that wastes least, over all the numbers of keys. 0 if none fits in the registers."""
        registers = min(255, 512 // (self.warpgroups * self.resident) // 8 * 8)
        shortest = min(_LEAST_CHUNK, self._most_keys)
        chunks = range(round_up(shortest, 16) if self._keys_vary else 16, 257, 16)
        fitting = (chunk for chunk in chunks if self._registers(chunk) <= registers)
        lengths = range(least(self._keys), self._most_keys + 1)

        def cost(chunk: int) -> int:
            return sum(ceil_div(keys, chunk) for keys in lengths) * (chunk + _CHUNK_OVERHEAD)

        best = min(fitting, key=cost, default=0)
        return best if best >= shortest else 0

    @property
    def _shared_bytes(self) -> int:
        panels = sum(ceil_div(self._size(port), 64) for port in "KV")
        return ALIGNMENT + self.stages * panels * round_up(self._most_keys, self.chunk) * 128

    @property
    def fits(self) -> bool:
        room = (self.problem.work.device.shared_memory + 1024) // self.resident - 1024
        tiles = ceil_div(typical_rows(self.problem), 64)
        is_balanced = 4 * round_up(tiles, self.warpgroups) <= 5 * tiles
        has_room = is_balanced and self.chunk > 0 and self._shared_bytes <= room
        return has_room and (self.stages == 1 or typical(self._tiling.row_tiles) > self._at_once)

    @property
    def _at_once(self) -> int:
        return self.resident * self.problem.work.device.multiprocessors

    @cached_property
    def _tiling(self) -> Tiling:
        """A head's rows are shared among blocks, each with a copy of its keys, only to fill the GPU."""
        problem, extents = self.problem, self.problem.extents
        turns = ceil_div(typical_rows(problem), 64 * self.warpgroups)
        blocks = max(1, self._at_once * shared_heads(problem) // (typical(extents.batches) * extents.heads))
        own_turns = even_share(turns, min(ceil_div(turns, blocks), _MOST_TILES // self.warpgroups))
        return Tiling(problem, 64 * self.warpgroups * own_turns, self.chunk, blocks=0)

    @property
    def _reads_pairs(self) -> bool:
        bias, scores = self.problem.tensors.get("Bias"), self.problem.extents.scores
        return bool(bias and bias.role == "input" and self._keys % 2 == 0 and is_vector(bias, scores, (-1,), 2))

    def _bias_pair(self, source: KernelSource) -> str:
        """That of the variables `head`, `query` and `key`, and that of the next key. They may lie past the last."""
        problem, scores = self.problem, self.problem.extents.scores
        row = list(map(variable, ("batch", "head", "query"), scores[:3]))
        key = variable("key", round_up(self._most_keys, self.chunk) - 1)
        if self._reads_pairs:
            bias = problem.tensors["Bias"]
            address = source.address(Access.at(bias, [*row, key]))
            return f"load_if({key.within(self._keys)}, (const Pack<{bias.dtype.cuda}, 2>*)({address}))"
        pair = (problem.value(source, "Bias", "0", [*row, (key + e).clamped(self._keys)]) for e in range(2))
        return "Pack<float, 2>{{{{(float){}, (float){}}}}}".format(*pair)

    def _finish(self, source: KernelSource, epilogue: Epilogue) -> str:
        problem, size = self.problem, self._size("V")
        row, count = problem.row_coordinates(problem.tensors["O"]), ceil_div(size, 32)
        column = vector_number(count) * 32 + variable("lane", 32) % 4 * 8
        position: Position = [((axis,), index) for axis, index in enumerate([*row, column.clamped(size)], -4)]
        tile = epilogue.tile(source, position, ["result(u, e)"], count=count, width=8, live=column.within(size))
        return "\n".join([tile.run(epilogue.program.stores), *statistics(problem, source, "lane % 4 == 0")])

    def generate(self) -> Generated:
        problem, source, tiling = self.problem, KernelSource(), self._tiling
        op, tensors, epilogue = problem.op, problem.tensors, problem.work.epilogue()
        dtype, ports = tensors["Q"].dtype, tensors.keys()
        has_lengths = not ports.isdisjoint(port for side in SIDES for port in (side.lengths, side.offsets))
        has_bounds = op.left_bound is not None or op.right_bound is not None
        launch = source.launch(
            "attention/short",
            [epilogue.program],
            grid=tiling.row_tiles if self.stages == 1 else self._at_once,
            block=128 * self.warpgroups,
            shared_bytes=self._shared_bytes,
            carveout=100,  # as the products beside it have
            in_place=problem.work.in_place([epilogue]),
            common=tiling.common,
            scoring_atom=wgmma_atom(self.chunk, dtype, dtype, a_in_registers=True, a_along_k=True, b_along_k=True),
            weighing_atom=wgmma_atom(64, dtype, dtype, a_in_registers=True, a_along_k=True, b_along_k=False),
            type=dtype.cuda,
            resident=self.resident,
            accessors=problem.accessors(source, [problem.row_accessor(source, f"{p.lower()}_at", p) for p in "QKV"]),
            bias_pair=self._bias_pair(source),
            finish=self._finish(source, epilogue),
            scales_late=ports.isdisjoint(["Bias", "Attn_scale"]),
            has_masks=has_lengths or has_bounds or self._keys_vary,
            shares=tiling.row_tiles,
            stages=self.stages,
            chunks=ceil_div(self._most_keys, self.chunk),
            may_lack_shares=self.stages > 1 and least(tiling.row_tiles) < self._at_once,
            may_lack_chunks=self._keys_vary,
        )
        blocks = f"{self.resident} of {self.warpgroups} warpgroups{', 2 stages' * (self.stages > 1)}"
        return Generated(f"{tiling.bm}x{self.chunk}, {blocks}", (launch,))


def _is_ordinary(problem: Problem) -> bool:
    """Whether the scores need only a scale, a bias and masks."""
    op, extras = problem.op, ("SINK_TOKEN", "Dropout_mask", "Dropout_scale", "RNG_DUMP")
    return op.keep_probability == 1 and not (op.softcap or op.alibi_mask) and problem.tensors.keys().isdisjoint(extras)


@family("short", slowdown=1.5, contractions=(Sdpa,), needs=("wgmma",), reads_sizes=True)
def _short(region: Graph, device: Device) -> Iterator[Generated]:
    problem = Problem(Contraction.of(region, device))
    if problem.mends or not problem.suits_tensor_cores("QKV") or not _is_ordinary(problem):
        return
    q, k, v = (problem.tensors[port] for port in "QKV")
    has_few_keys = problem.extents.keys.longest * _LEAST_KEY_BYTES <= device.shared_memory
    is_small = has_few_keys and max(q.dim[3], v.dim[3]) <= _LARGEST_HEAD
    if is_small and q.dtype.is_16bit and q.dtype is k.dtype is v.dtype and typical_rows(problem) >= _FEWEST_ROWS:
        single = [shape for shape in (_Short(problem, *each, stages=1) for each in _ONE_STAGE) if shape.fits]
        double = [shape for shape in (_Short(problem, *each, stages=2) for each in _TWO_STAGES) if shape.fits]
        yield from (shape.generate() for shape in (*double[:2], *single[: 1 if double else 2]))
