"""The kernels for SDPA_BWD. They compute the weights again from Stats, once for dQ and once for dK and dV."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from math import prod
from typing import Any, NamedTuple

from cudnn_compile.backends.generated.attention.problem import PLAIN_KEYS, PLAIN_THREADS, Problem, tile_count
from cudnn_compile.backends.generated.codegen.index import ZERO, variable
from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import (
    Access,
    KernelSource,
    carveout_for,
    filled,
    power_of_two_from,
)
from cudnn_compile.backends.generated.codegen.tile import Position
from cudnn_compile.backends.generated.codegen.values import Store, Value
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Epilogue
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph, Tensor
from cudnn_compile.ops.attention import has_dense_rows
from cudnn_compile.ops.attention_backward import SdpaBackward
from cudnn_compile.ops.attention_drafts import SdpaBackwardMend, draft_port
from cudnn_compile.ops.attention_extents import side_of
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div, round_up
from cudnn_compile.sizes import most, typical

_OPERANDS = ("Q", "K", "V", "dO")
_DELTA_THREADS, _DELTA_LANES, _SINK_THREADS = 256, 8, 1024
_BIAS_TILE = 64
_MOST_SUMS = 256  # the columns of dK and dV that a warp's registers hold at once


class _Tile(NamedTuple):
    owned: int
    streamed: int


@dataclass(frozen=True)
class _Launches:
    problem: Problem

    @cached_property
    def delta(self) -> Tensor:
        """The dot product of O and dO."""
        return self.problem.buffer("delta", self.problem.tensors["Stats"].dim)

    def _accessors(self, source: KernelSource, ports: Sequence[str], more: Sequence[str] = ()) -> str:
        rows = [self.problem.row_accessor(source, f"{port.lower()}_at", port) for port in (*ports, "Stats")]
        rows.append(self.problem.row_accessor(source, "delta_at", "Stats", self.delta))
        return self.problem.accessors(source, [*rows, *more])

    def _mma_tiles(self) -> str:
        return filled("attention/mma_tiles.cuh", type=self.problem.tensors["Q"].dtype.cuda)

    def _row_bytes(self, port: str) -> int:
        """Of a `Matrix` in mma_tiles.cuh."""
        return 2 * (round_up(self.problem.tensors[port].dim[3], 16) + 8)

    def deltas(self) -> KernelLaunch:
        source, o, do = KernelSource(), self.problem.tensors["O"], self.problem.tensors["dO"]
        place = [*self.problem.row_coordinates(o), variable("d", o.dim[3])]
        is_dense = all(has_dense_rows(each) and each.dtype.is_16bit for each in (o, do))
        return source.launch(
            "attention/delta",
            grid=ceil_div(self.delta.size * _DELTA_LANES, _DELTA_THREADS),
            block=_DELTA_THREADS,
            extent=self.delta.size * _DELTA_LANES,
            sum_type=self.problem.work.sum_type,
            vector=8 if is_dense else 1,
            lines=self.delta.size,
            heads=o.dim[1],
            rows=o.dim[2],
            width=o.dim[3],
            o=source.address(Access.at(o, place)),
            do=source.address(Access.at(do, place)),
            delta=source.parameter(self.delta, written=True),
        )

    def _epilogue(self, port: str) -> Epilogue:
        """That of dQ has the region's other nodes. The other gradients are only stored."""
        if port == "dQ":
            return self.problem.work.epilogue()
        total = Value(self.problem.work.sum_type)
        return Epilogue(Program((Store(self.problem.tensors[port], total),)), (total,))

    def _store(self, source: KernelSource, port: str, vector: int) -> str:
        tensor, epilogue = self.problem.tensors[port], self._epilogue(port)
        row = self.problem.row_coordinates(tensor, self.problem.sharing_heads(port))
        column = variable("vector", tensor.dim[3] // vector) * vector
        position: Position = [((axis,), index) for axis, index in enumerate([*row, column], -4)]
        return epilogue.tile(source, position, ["values[e]"], width=vector).run(epilogue.program.stores)

    def _gradients(
        self, ports: Sequence[str], tile: _Tile, name: str, threads: int, room: int, copies: int = 1, **settings: Any
    ) -> KernelLaunch:
        """A launch that writes dQ, or one or both of dK and dV. `copies` blocks take each tile of rows."""
        problem, source, tensors = self.problem, KernelSource(), self.problem.tensors
        on_tensor_cores, owns_keys, group = name == "flash_backward", "dQ" not in ports, problem.sharing_heads(ports[0])
        vector, first = 2 if on_tensor_cores else 1, "dK" if owns_keys else "dQ"
        tiles = tile_count(problem.extents.of(side_of(first)), problem.extents.batches, 1, tile.owned)
        grid = prod(tensors[ports[0]].dim[:2]) * tiles * copies
        drafts = {port: f"draft_{port.lower()}" for port in ports if problem.mends}
        draft_rows = [problem.row_accessor(source, f"{drafts[p]}_at", p, tensors[draft_port(p)]) for p in drafts]
        sides = ("k", "v", "q", "do") if owns_keys else ("q", "do", "k", "v")
        own_rows = filled(
            "attention/backward_rows.cuh",
            vector=vector,
            writes_first=first in ports,
            writes_second="dV" in ports,
            store_first=self._store(source, first, vector) if first in ports else "",
            store_second=self._store(source, "dV", vector) if "dV" in ports else "",
            draft_first=drafts.get(first, "q"),  # without a draft the code is dead, but must compile
            draft_second=drafts.get("dV", "q"),
            is_in_place=problem.is_in_place(source, ports),
            **dict(zip(("own_first", "own_second", "streamed_first", "streamed_second"), sides, strict=True)),
        )
        sizes = {"bm": tile.owned, "bn": tile.streamed, "tiles": tiles}
        gradients = filled("attention/gradients.cuh", exp="quick_exp" if on_tensor_cores else "exp")
        device = problem.work.device
        return source.launch(
            f"attention/{name}",
            [self._epilogue(port).program for port in ports],
            grid=grid,
            block=threads,
            shared_bytes=room,
            carveout=carveout_for(device, room, ceil_div(most(grid), device.multiprocessors)),
            common=problem.common + filled("attention/backward.cuh", owns_keys=owns_keys, group=group, **sizes),
            accessors="\n".join([self._accessors(source, _OPERANDS, draft_rows), gradients, own_rows]),
            room=room,
            **settings,
        )

    def plain(self, port: str) -> KernelLaunch:
        width = self.problem.tensors[port].dim[3]
        longest = self.problem.extents.of(side_of(port)).longest
        tile = _Tile(16 * min(4, power_of_two_from(ceil_div(typical(longest), 16))), PLAIN_KEYS)
        tiles, room, copies = self.problem.plain_tiles(tile.owned, width)
        return self._gradients([port], tile, "plain_backward", PLAIN_THREADS, room, copies, tiles=tiles, width=width)

    def flash_bytes(self, tile: _Tile) -> int:
        return (tile.owned + 2 * tile.streamed) * (self._row_bytes("Q") + self._row_bytes("V")) + 16 * tile.streamed

    def flash(self, ports: Sequence[str], tile: _Tile) -> KernelLaunch:
        reads_pairs = not self.problem.tensors.keys().isdisjoint(("Bias", "Dropout_mask"))
        settings = {"tiles": self._mma_tiles(), "reads_pairs": reads_pairs}
        return self._gradients(ports, tile, "flash_backward", 2 * tile.owned, self.flash_bytes(tile), 1, **settings)

    def _bias_gradient(self, d_bias: Tensor, on_tensor_cores: bool) -> KernelLaunch:
        problem, source = self.problem, KernelSource()
        dim = (1, 1, 1, *d_bias.dim)[-4:]
        tiles, room, _ = problem.plain_tiles(_BIAS_TILE, 1)
        if on_tensor_cores:
            tiles, room = self._mma_tiles(), 2 * _BIAS_TILE * max(map(self._row_bytes, "QV"))
        room = max(room, _BIAS_TILE * (_BIAS_TILE + 1) * problem.sum_dtype.size)
        place = list(map(variable, ("bias_batch", "bias_head", "row", "column"), dim))
        gradients = filled("attention/gradients.cuh", exp="exp")
        return source.launch(
            "attention/bias_gradient",
            grid=dim[0] * dim[1] * ceil_div(dim[2], _BIAS_TILE) * ceil_div(dim[3], _BIAS_TILE),
            block=2 * _BIAS_TILE if on_tensor_cores else PLAIN_THREADS,
            shared_bytes=room,
            common=problem.common,
            tiles=tiles,
            accessors=f"{self._accessors(source, _OPERANDS)}\n{gradients}",
            target=source.address(Access.at(d_bias, place), written=True),
            bias_type=d_bias.dtype.cuda,
            room=room,
            bias_batches=dim[0],
            bias_heads=dim[1],
            bias_rows=dim[2],
            bias_columns=dim[3],
        )

    def _sink_gradient(self, d_sink: Tensor) -> KernelLaunch:
        source, extents = KernelSource(), self.problem.extents
        head = variable("head", extents.heads)
        place = [head] if len(d_sink.dim) == 1 else [ZERO, head, ZERO, ZERO]
        return source.launch(
            "attention/sink_gradient",
            grid=extents.heads,
            block=_SINK_THREADS,
            common=self.problem.common,
            lanes=max(1, _SINK_THREADS // power_of_two_from(extents.batches)),
            accessors=self._accessors(source, ()),
            target=source.address(Access.at(d_sink, place), written=True),
            sink_type=d_sink.dtype.cuda,
        )

    def generate(self, configuration: str, main: Sequence[KernelLaunch], *, on_tensor_cores: bool) -> Generated:
        """`main` writes dQ, dK and dV."""
        launches = [self.deltas(), *main]
        if d_bias := self.problem.tensors.get("dBias"):
            launches.append(self._bias_gradient(d_bias, on_tensor_cores))
        if d_sink := self.problem.tensors.get("DSINK_TOKEN"):
            launches.append(self._sink_gradient(d_sink))
        return Generated(configuration, tuple(launches), (self.delta,))


@family("plain", slowdown=60, contractions=(SdpaBackward,), reads_sizes=True)
def _plain(region: Graph, device: Device) -> Iterator[Generated]:
    launches = _Launches(Problem(Contraction.of(region, device, literal_types=True)))
    if launches.problem.is_computed:
        yield launches.generate("", [launches.plain(port) for port in ("dQ", "dK", "dV")], on_tensor_cores=False)


def _on_tensor_cores(problem: Problem) -> Iterator[Generated]:
    if not problem.suits_tensor_cores(_OPERANDS):
        return
    launches, k, v = _Launches(problem), problem.tensors["K"], problem.tensors["V"]
    if k.dim[1] != v.dim[1]:  # a block of keys keeps one head of each
        return
    is_joint = k.dim[3] + v.dim[3] <= _MOST_SUMS
    groups = [["dQ"], *([["dK", "dV"]] if is_joint else [["dK"], ["dV"]])]
    # Wide heads leave a thread the registers for fewer scores.
    streamed = 64 if k.dim[3] + v.dim[3] <= 192 else 32
    for tile in (_Tile(64, streamed), _Tile(128, streamed), _Tile(64, streamed // 2)):
        if launches.flash_bytes(tile) < problem.work.device.shared_memory:
            main = [launches.flash(ports, tile) for ports in groups]
            yield launches.generate(f"{tile.owned}x{tile.streamed}", main, on_tensor_cores=True)


@family("flash", slowdown=4.5, contractions=(SdpaBackward,), needs=("mma",), reads_sizes=True)
def _flash(region: Graph, device: Device) -> Iterator[Generated]:
    problem = Problem(Contraction.of(region, device))
    if not problem.mends:
        yield from _on_tensor_cores(problem)


@family("mend", slowdown=1, contractions=(SdpaBackwardMend,), needs=("mma",), reads_sizes=True)
def _mend(region: Graph, device: Device) -> Iterator[Generated]:
    yield from islice(_on_tensor_cores(Problem(Contraction.of(region, device))), 1)
