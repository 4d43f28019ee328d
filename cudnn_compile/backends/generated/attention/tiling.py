"""How the forward kernels share out rows and keys, and the launches that join and finish their results."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import Any

from cudnn_compile.backends.generated.attention.problem import Problem, tile_count
from cudnn_compile.backends.generated.codegen.index import ZERO, variable
from cudnn_compile.backends.generated.codegen.source import (
    MOST_CLUSTERED,
    Access,
    KernelSource,
    carveout_for,
    filled,
)
from cudnn_compile.backends.generated.codegen.tile import Position
from cudnn_compile.backends.generated.families import Generated
from cudnn_compile.backends.generated.gemm.contraction import Epilogue
from cudnn_compile.ir import Tensor
from cudnn_compile.ops.attention_drafts import draft_port
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div, even_share
from cudnn_compile.sizes import at, most, typical

_MOST_SLICES = 128
_MERGING_THREADS, _AMAX_THREADS = 128, 1024
_STATISTICS = {"Stats": "top + log(total)", "Max": "top", "Sum_exp": "total"}
_MAXIMA = ("Amax_S", "Amax_O")


def shared_heads(problem: Problem) -> int:
    """How many neighbouring heads read the same K and V."""
    return gcd(*map(problem.sharing_heads, "KV"))


def typical_rows(problem: Problem) -> int:
    return problem.extents.queries.typical(problem.extents.batches) * shared_heads(problem)


def _keys_to_slice(problem: Problem) -> int:
    """The typical number of keys; but a length that the bands do not divide, such as a cache's, counts at its longest.

    An empty slice costs little, and too few slices leave most of the GPU idle.
    """
    band = problem.work.region.band
    setting = {r.name: r.typical if r.name in band.measure else r.high for r in band.ranges} if band else {}
    return max(1, min(at(problem.extents.keys.limits, setting)))


def statistics(problem: Problem, source: KernelSource, condition: str) -> Iterator[str]:
    """The stores of a row's statistics, from the variables `top` and `total`, by the thread that meets `condition`."""
    row = problem.row_coordinates(problem.tensors["O"])
    for port, value in _STATISTICS.items():
        if tensor := problem.tensors.get(port):
            target = source.address(Access.at(tensor, [*row, ZERO]), written=True)
            yield f"if ({condition}) *({target}) = narrow<{tensor.dtype.cuda}>({value});"


@dataclass(frozen=True)
class Tiling:
    """The work, in blocks of `bm` rows by `bn` keys. The keys are sliced until there are about `blocks` blocks."""

    problem: Problem
    bm: int
    bn: int
    blocks: int
    in_cluster: bool = False  # whether the slices are the blocks of a cluster, which join their own results

    @property
    def tiles_of_group(self) -> int:
        extents = self.problem.extents
        return tile_count(extents.queries, extents.batches, shared_heads(self.problem), self.bm)

    @property
    def row_tiles(self) -> int:
        batches, heads, _, _ = self.problem.tensors["Q"].dim
        return batches * heads // shared_heads(self.problem) * self.tiles_of_group

    @property
    def results(self) -> int:
        """The most elements of O in a tile."""
        _, _, queries, size = self.problem.tensors["O"].dim
        return min(self.bm, most(queries) * shared_heads(self.problem)) * size

    def _key_tiles(self, keys: int) -> int:
        op, queries = self.problem.op, most(self.problem.extents.queries.longest)
        if op.left_bound is not None and op.right_bound is not None:
            band = op.left_bound + op.right_bound + min(queries, self.bm) - 1
            keys = min(keys, band + 7)  # the first key is rounded down to a multiple of 8
        return ceil_div(keys, self.bn)

    @property
    def key_tiles(self) -> int:
        """The most that a block's rows see."""
        return self._key_tiles(most(self.problem.extents.keys.longest))

    @cached_property
    def slices(self) -> int:
        """Their number never varies. With fewer keys, some are empty."""
        wanted = min(self.blocks // typical(self.row_tiles), _MOST_SLICES)
        limit, key_tiles = self.problem.work.region.options.max_workspace, self._key_tiles(_keys_to_slice(self.problem))
        if self.in_cluster:
            wanted = min(wanted, MOST_CLUSTERED)
        elif limit is not None:
            wanted = min(wanted, limit // most(self._partial(1).nbytes))
        return 1 if self.problem.mends else even_share(key_tiles, max(1, wanted))

    def _partial(self, slices: int) -> Tensor:
        """For each row and slice: the sums for O, then the largest score, then the sum of the weights."""
        *rows, width = self.problem.tensors["O"].dim
        return self.problem.buffer("partial", (prod(rows), slices, width + 2))

    def _maxima(self, threads: int) -> Tensor | None:
        """Amax_S and Amax_O as each warp finds them, among so many threads."""
        is_wanted = not self.problem.tensors.keys().isdisjoint(_MAXIMA)
        return self.problem.buffer("maxima", (threads // 32, 2)) if is_wanted else None

    def _finish_partly(self, source: KernelSource) -> str:
        o, partial_sums = self.problem.tensors["O"], self._partial(self.slices)
        batch, head, row = self.problem.row_coordinates(o)
        place = [(batch * o.dim[1] + head) * o.dim[2] + row, variable("share.slice", self.slices), ZERO]
        part = f"Sum* part = {source.address(Access.at(partial_sums, place), written=True)};"
        code = f"{part}\npart[d] = sum;\nif (d == 0) part[DV] = top, part[DV + 1] = total;"
        return filled("attention/finish.cuh", finish=code, reports_maxima=False, maxima="nullptr")

    def _finish(self, source: KernelSource, epilogue: Epilogue, maxima: Tensor | None) -> str:
        problem, o = self.problem, self.problem.tensors["O"]
        row = problem.row_coordinates(o)
        position: Position = [((axis,), index) for axis, index in enumerate([*row, variable("d", o.dim[3])], -4)]
        lines = [
            "const Sum inverse = total == 0 ? 0 : 1 / total, unscaled = total == 0 ? 0 : sum * inverse;",
            "largest_weight = fmax(largest_weight, inverse), largest_result = fmax(largest_result, fabs(unscaled));",
            f"const Sum result = unscaled * {problem.product(source, ['Scale_O'])};",
            epilogue.tile(source, position, ["result"]).run(epilogue.program.stores),
            *statistics(problem, source, "d == 0"),
        ]
        return filled(
            "attention/finish.cuh",
            finish="\n".join(lines),
            reports_maxima=maxima is not None,
            maxima=source.parameter(maxima, written=True) if maxima else "nullptr",
        )

    def _accessors(self, source: KernelSource, finish: str) -> str:
        problem, tensors = self.problem, self.problem.tensors
        rows = [problem.row_accessor(source, f"{port.lower()}_at", port) for port in "QKV"]
        drafts = {port: tensors[draft_port(port)] for port in ("O", "Stats") if draft_port(port) in tensors}
        rows += (problem.row_accessor(source, f"draft_{port.lower()}_at", port, each) for port, each in drafts.items())
        own_rows = filled(
            "attention/forward_rows.cuh",
            draft_at="draft_o_at" if drafts else "q_at",  # without a draft the code is dead, but must compile
            draft_stats="*draft_stats_at(share.head(row), share.query(row), 0)" if "Stats" in drafts else "0",
            result_scale=problem.product(source, ["Scale_O"]),
            is_in_place=problem.is_in_place(source, drafts),
        )
        return "\n".join([problem.accessors(source, rows), finish, own_rows])

    @property
    def common(self) -> str:
        sizes = {"bm": self.bm, "bn": self.bn, "slices": self.slices, "tiles": self.tiles_of_group}
        return self.problem.common + filled("attention/forward.cuh", group=shared_heads(self.problem), **sizes)

    def _merge(self, epilogue: Epilogue, grid: int, maxima: Tensor | None) -> KernelLaunch:
        source = KernelSource()
        return source.launch(
            "attention/merge",
            [epilogue.program],
            grid=grid,
            block=_MERGING_THREADS,
            in_place=self.problem.work.in_place([epilogue]),
            common=self.common,
            finish=self._finish(source, epilogue, maxima),
            partial=source.parameter(self._partial(self.slices)),
            elements=self.problem.tensors["O"].size,
        )

    def _amax(self, maxima: Tensor) -> KernelLaunch:
        source = KernelSource()
        stores = [
            f"if (threadIdx.x == {thread}) *{source.parameter(tensor, written=True)} = "
            f"narrow<{tensor.dtype.cuda}>(largest);"
            for thread, port in enumerate(_MAXIMA)
            if (tensor := self.problem.tensors.get(port))
        ]
        return source.launch(
            "attention/amax",
            grid=1,
            block=_AMAX_THREADS,
            sum_type=self.problem.work.sum_type,
            count=maxima.size,
            maxima=source.parameter(maxima),
            stores="\n".join(stores),
        )

    def generate(
        self, configuration: str, name: str, threads: int, shared_bytes: int, copies: int = 1, **settings: Any
    ) -> Generated:
        """`copies` blocks take each share of the rows and keys. A launch that joins slices has the epilogue."""
        work, source = self.problem.work, KernelSource()
        epilogue, is_whole = work.epilogue(), self.slices == 1 or self.in_cluster
        grid, merging_grid = self.row_tiles * self.slices * copies, ceil_div(work["O"].size, _MERGING_THREADS)
        maxima = self._maxima(grid * threads if is_whole else merging_grid * _MERGING_THREADS)
        finish = self._finish(source, epilogue, maxima) if is_whole else self._finish_partly(source)
        launch = source.launch(
            name,
            [epilogue.program] if is_whole else [],
            grid=grid,
            block=threads,
            in_place=work.in_place([epilogue]) if is_whole else (),
            shared_bytes=shared_bytes,
            carveout=carveout_for(work.device, shared_bytes, ceil_div(most(grid), work.device.multiprocessors)),
            common=self.common,
            accessors=self._accessors(source, finish),
            room=shared_bytes,
            **settings,
        )
        launches, buffers = [launch], []
        if self.in_cluster:
            configuration += f", {self.slices} slices in a cluster"
        elif not is_whole:
            configuration = ", ".join(filter(None, [configuration, f"{self.slices} slices"]))
            launches.append(self._merge(epilogue, merging_grid, maxima))
            buffers.append(self._partial(self.slices))
        if maxima:
            launches.append(self._amax(maxima))
            buffers.append(maxima)
        return Generated(configuration, tuple(launches), tuple(buffers))
