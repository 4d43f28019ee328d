"""The settings of chain.cu that are worth trying, by a model of the instructions and the shared memory that it uses."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from math import sqrt
from typing import NamedTuple

from cudnn_compile.backends.generated.conv.slides import Depthwise
from cudnn_compile.rounding import ceil_div, even_share, round_up
from cudnn_compile.sizes import typical

_REGISTERS_OF_A_SCHEDULER = 16384
_SPARE_REGISTERS = 34
_MOST_HELD_WEIGHTS = 48  # registers, of the expansion's
_FEWEST_THREADS, _MOST_THREADS = 96, 512
_EPILOGUE = 4  # instructions an element, as for a scale, a shift, a clamp and the rounding
_MMA_CYCLES = 1.65
_START_CYCLES, _BARRIER_CYCLES = 2500, 500  # that a block waits: for its pixels, and in each chunk


class Sizes(NamedTuple):
    """A 1x1 convolution that the chain lacks has 0 channels."""

    conv: Depthwise
    channels_in: int
    channels_out: int


class WarpTiles(NamedTuple):
    """As in chain.cu."""

    abreast: int = 1
    octets: int = 1
    slabs: int = 0

    def __str__(self) -> str:
        return f"{self.abreast}, {self.octets}"


@cache
def _wavefronts(lanes: int, width: int, strip_words: int) -> float:
    """The mean for a warp's access of `width` 16-bit elements, whose threads take `lanes` vectors of each strip."""
    words = width // 2
    at_once = 32 // words
    starts = [thread // lanes * strip_words + thread % lanes * words for thread in range(192)]
    groups = (starts[first : first + at_once] for first in range(0, len(starts), at_once))
    return sum(max(Counter(start % 32 for start in group).values()) for group in groups) / (len(starts) // 32)


@dataclass(frozen=True)
class ChainShape:
    sizes: Sizes
    chunk: int
    width: int
    wide: int
    strips: int
    band: int
    bands: int

    @property
    def units(self) -> int:
        """The threads that filter."""
        return self.chunk // self.width * self.strips * self.bands

    @cached_property
    def warps(self) -> int:
        return ceil_div(self.units, 32)

    @cached_property
    def tile(self) -> tuple[int, int]:
        return self.band * self.bands, self.wide * self.strips

    @cached_property
    def patch(self) -> tuple[int, int]:
        return self.sizes.conv.rows.span(self.tile[0]), self.sizes.conv.columns.span(self.tile[1])

    @cached_property
    def window(self) -> tuple[int, int]:
        return min(self.patch[0], self.sizes.conv.rows.image), min(self.patch[1], self.sizes.conv.columns.image)

    @property
    def _steps(self) -> int:
        return ceil_div(self.sizes.channels_in, 16)

    def _tilings(self, plane: tuple[int, int], octets: int) -> Iterator[WarpTiles]:
        slabs = ceil_div(plane[0] * plane[1], 16)
        for abreast in (count for count in range(1, min(self.warps, octets) + 1) if self.warps % count == 0):
            yield WarpTiles(abreast, ceil_div(octets, abreast), ceil_div(slabs, self.warps // abreast))

    @cached_property
    def expansion(self) -> WarpTiles | None:
        """None if no warp could hold its weights."""
        if not self.sizes.channels_in:
            return WarpTiles()
        even = (
            each for each in self._tilings(self.window, self.chunk // 8) if each.abreast * each.octets * 8 == self.chunk
        )
        held = (
            each for each in even if each.octets in (2, 4, 6) and 2 * each.octets * self._steps <= _MOST_HELD_WEIGHTS
        )
        return min(held, key=lambda each: each.slabs * (each.octets + 1), default=None)

    @cached_property
    def projection(self) -> WarpTiles:
        tilings = self._tilings(self.tile, ceil_div(self.sizes.channels_out, 8))
        return min(tilings, key=lambda each: (each.slabs + 1) * (each.octets + 2), default=WarpTiles())

    @cached_property
    def shared_bytes(self) -> int:
        x_rows = round_up(self.window[0] * self.window[1], 16) + self.chunk if self.sizes.channels_in else 2
        weight_rows = (self.projection.abreast * self.projection.octets + 1) * 8
        projecting_rows = round_up(self.tile[0] * self.tile[1], 16) + weight_rows if self.sizes.channels_out else 2
        rows = self.patch[0] * self.patch[1] + 1 + projecting_rows
        elements = x_rows * (16 * self._steps + 8) + rows * (self.chunk + 8)
        return 2 * elements + 4 * self.sizes.conv.taps * (self.chunk + 4)

    @cached_property
    def resident(self) -> int:
        """0 if a block does not fit."""
        conv, expansion, projection = self.sizes.conv, self.expansion, self.projection
        if expansion is None:
            return 0
        open_rows = min(self.band, conv.rows.lag + 1)
        filtering = self.width * (conv.taps + open_rows * self.wide + conv.columns.span(self.wide))
        expanding = expansion.octets * (2 * self._steps + 8) + 4
        kept = 2 * expansion.slabs + 4 * projection.slabs * projection.octets + 2 * self.width
        registers = round_up(kept + max(filtering, expanding) + _SPARE_REGISTERS, 8)
        warps = 4 * (_REGISTERS_OF_A_SCHEDULER // (32 * registers)) if registers <= 255 else 0
        room = conv.filtering.work.device.shared_memory + 1024
        return min(warps // self.warps, room // (self.shared_bytes + 1024), 4)

    @property
    def tiles(self) -> int:
        """Of one image."""
        conv = self.sizes.conv
        return ceil_div(conv.rows.result, self.tile[0]) * ceil_div(conv.columns.result, self.tile[1])

    @cached_property
    def _chunk_cycles(self) -> float:
        """Shared memory and the tensor cores work partly in the shadow of the instructions."""
        conv, expansion, projection, pitch = self.sizes.conv, self.expansion, self.projection, self.chunk + 8
        assert expansion
        seen, made = conv.rows.span(self.band) * conv.columns.span(self.wide), self.band * self.wide
        lanes, strip_words = self.chunk // self.width, self.wide * pitch // 2
        accesses = seen * _wavefronts(lanes, self.width, strip_words * conv.columns.down)
        accesses += made * _wavefronts(lanes, self.width, strip_words) + conv.taps * self.width
        accesses += 2 * expansion.slabs * expansion.octets
        fragments = self._steps * (expansion.slabs + expansion.octets / 2)
        fragments += self.chunk // 16 * (projection.slabs + projection.octets / 2)
        mmas = (
            self._steps * expansion.slabs * expansion.octets + self.chunk // 16 * projection.slabs * projection.octets
        )
        staged = self.chunk * (self.sizes.channels_in + self.sizes.channels_out) / 8
        staged += 0 if self.sizes.channels_in else self.patch[0] * self.patch[1] * self.chunk / 8
        instructions = seen * (1 + self.width) + made * self.width * (conv.taps + _EPILOGUE) + fragments + mmas + 100
        instructions += 4 * _EPILOGUE * expansion.slabs * expansion.octets
        of_a_warp = instructions / 4 + (accesses + 4 * fragments + _MMA_CYCLES * mmas) / 2
        return self.warps * of_a_warp + staged / 6

    def _cycles_with(self, own_chunks: int) -> float:
        conv = self.sizes.conv
        blocks = typical(conv.images) * self.tiles * ceil_div(conv.channels, own_chunks * self.chunk)
        turns = ceil_div(blocks, conv.filtering.work.device.multiprocessors)
        together = min(turns, self.resident)
        ends = self.window[0] * self.window[1] * (self._steps / 2 + 0.5)
        ends += self.warps * (40 + 10 * self.projection.slabs * self.projection.octets)
        working = (ends + own_chunks * self._chunk_cycles) * (1 + 5 / (together * self.warps))
        return turns * (working + (_START_CYCLES + own_chunks * _BARRIER_CYCLES) / (together * sqrt(together)))

    @cached_property
    def own_chunks(self) -> int:
        chunks = ceil_div(self.sizes.conv.channels, self.chunk)
        shares = {even_share(chunks, most) for most in (1, 2, 3, 4, 6, 8, chunks)}
        return chunks if self.sizes.channels_out else min(sorted(shares), key=self._cycles_with)

    @cached_property
    def cycles(self) -> float:
        return self._cycles_with(self.own_chunks)

    @property
    def time_us(self) -> float:
        return 1000 * self.cycles / self.sizes.conv.filtering.work.device.clock_khz


def _cuts(size: int, most_each: tuple[int, ...], most_parts: int) -> list[tuple[int, int]]:
    """Ways to cover an axis with tiles: what a thread takes of it, and how many threads."""
    eaches = (even_share(size, most) for most in most_each)
    return sorted({(e, even_share(ceil_div(size, e), parts)) for e in eaches for parts in range(1, most_parts + 1)})


def chain_shapes(sizes: Sizes) -> list[ChainShape]:
    """The most promising first."""
    conv = sizes.conv
    chunks = sorted({min(chunk, round_up(conv.channels, 16)) for chunk in (32, 48, 64, 96)})
    choices = product(chunks, (2, 4), _cuts(conv.columns.result, (2, 4), 8), _cuts(conv.rows.result, (2, 4, 7), 4))
    shapes = [ChainShape(sizes, chunk, width, *columns, *rows) for chunk, width, columns, rows in choices]
    fewest = min(_FEWEST_THREADS, max(shape.units for shape in shapes))
    fitting = (shape for shape in shapes if fewest <= shape.units <= _MOST_THREADS and shape.resident)
    return sorted(fitting, key=lambda shape: shape.cycles)
