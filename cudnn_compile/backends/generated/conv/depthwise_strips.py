"""Depthwise forward convolutions and data gradients with channels last, whose filters fit in registers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cudnn_compile.backends.generated.codegen.index import flag, variable
from cudnn_compile.backends.generated.codegen.source import KernelSource
from cudnn_compile.backends.generated.codegen.tile import vector_number
from cudnn_compile.backends.generated.codegen.values import Load
from cudnn_compile.backends.generated.conv.filtering import Filtering
from cudnn_compile.backends.generated.conv.geometry import is_aligned
from cudnn_compile.backends.generated.conv.slides import Depthwise
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Epilogue
from cudnn_compile.backends.generated.gemm.estimates import band_average
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph
from cudnn_compile.ops.convolution import ConvDgrad, ConvFprop
from cudnn_compile.rounding import ceil_div, even_share, round_up
from cudnn_compile.sizes import typical

_THREADS = 128
_REGISTERS = 65536  # of a multiprocessor
_SPARE_REGISTERS = 18  # of a thread, for addresses and counters
_MOST_BAND = 128
_FAR_STEPS = 4


@dataclass(frozen=True)
class _Strips:
    """The settings of depthwise_strips.cu."""

    conv: Depthwise
    width: int
    wide: int
    depth: int = 1

    @property
    def _span(self) -> int:
        return self.conv.columns.span(self.wide)

    @cached_property
    def resident(self) -> int:
        """The blocks that a multiprocessor has the registers for."""
        conv, rows = self.conv, self.conv.rows
        packed = ceil_div(self.width * conv.filtering.image.dtype.size, 4)
        ahead = self.depth * rows.down * self._span * (packed + self.width)
        weights_and_sums = self.width * (conv.taps + (rows.lag + 1) * rows.up * self.wide)
        registers = weights_and_sums + ahead + _SPARE_REGISTERS
        return min(6, _REGISTERS // (_THREADS * round_up(registers, 8)))

    @cached_property
    def _lanes(self) -> int:
        """A divisor of a pixel's vectors if there is a good one: at best, whole lines of the cache."""
        vectors, size = self.conv.channels // self.width, self.width * self.conv.filtering.image.dtype.size
        most = min(64, 256 // self.width)
        even = [lanes for lanes in range(1, most + 1) if vectors % lanes == 0 and lanes * size >= 64]
        ranked = sorted(even, key=lambda lanes: (lanes * size % 128 > 0, lanes * size % 32 > 0, lanes))
        return ranked[0] if ranked else even_share(vectors, 32)

    @property
    def _terms(self) -> int:
        """A thread's multiply-adds in a step."""
        return self.conv.taps * self.wide * self.width // self.conv.columns.up

    def _blocks(self, band: int) -> int:
        conv = self.conv
        places = conv.images * ceil_div(conv.rows.result, band * conv.rows.up)
        places *= ceil_div(conv.columns.result, self.wide)
        return ceil_div(places * self._lanes, _THREADS) * ceil_div(conv.channels, self._lanes * self.width)

    def _cost_with(self, band: int) -> float:
        """The instructions that the busiest scheduler issues. One or two warps alone do not keep it busy."""
        conv, rows = self.conv, self.conv.rows
        loading = rows.down * self._span * (3 + self.width)
        storing = rows.up * self.wide * (3 + 4 * self.width)
        steps = min(band + rows.lag, ceil_div(typical(rows.image), rows.down))
        staging = 300 + conv.taps * (1 + 5 * self._lanes * self.width / _THREADS)
        of_a_warp = staging + steps * (self._terms + loading + 20) + band * storing

        def cost_at(blocks: int) -> float:
            warps = ceil_div(blocks, conv.filtering.work.device.multiprocessors)
            return of_a_warp * warps * (1 + 1 / min(warps, self.resident))

        return band_average(cost_at, self._blocks(band))

    @cached_property
    def _band(self) -> int:
        steps = ceil_div(typical(self.conv.rows.result), self.conv.rows.up)
        return min(sorted({even_share(steps, most) for most in range(1, _MOST_BAND + 1)}), key=self._cost_with)

    @property
    def cost(self) -> float:
        return self._cost_with(self._band)

    def _ending(self, source: KernelSource, epilogue: Epilogue) -> dict[str, Any]:
        """The epilogue's parts. The compiler would not move the loads that all rows share out of a loop that stores."""
        conv, rows, columns = self.conv, self.conv.rows, self.conv.columns
        count = rows.up * self.wide
        column = variable("strip", ceil_div(columns.result, self.wide)) * self.wide + vector_number(count) % self.wide
        row = variable(f"rows[u / {self.wide}]", rows.result)
        position = conv.pixel(variable("image", conv.images), row, column.clamped(columns.result))
        position += conv.channel(variable("vector", conv.channels // self.width) * self.width)
        live = flag(f"live[u / {self.wide}]") & column.within(columns.result)
        sums = [f"sums[u / {self.wide}][u % {self.wide}][e]"]
        tile = epilogue.tile(source, position, sums, count=count, width=self.width, live=live)
        program, row_axis = epilogue.program, (rows.axis or 0) - len(conv.filtering.image.dim)
        loads = (value for value in program.values if isinstance(value, Load))
        shared = tile.fetch(load for load in loads if not load.tensor.strides_over(program.domain)[row_axis])
        fetch = tile.fetch(store.value for store in program.stores)
        return {"fetch_for_all_rows": shared, "fetch": fetch, "store": tile.store(program.stores)}

    def generate(self) -> Generated:
        conv, source, image = self.conv, KernelSource(), self.conv.filtering.image
        work, epilogue = conv.filtering.work, conv.filtering.work.epilogue()
        blocks = self._blocks(self._band)
        launch = source.launch(
            "conv/depthwise_strips",
            [epilogue.program],
            grid=blocks,
            block=_THREADS,
            extent=blocks * _THREADS,
            in_place=work.in_place([epilogue]),
            **self._ending(source, epilogue),
            slides=conv.declarations(),
            type=image.dtype.cuda,
            width=self.width,
            wide=self.wide,
            span=self._span,
            lanes=self._lanes,
            depth=self.depth,
            far=_FAR_STEPS if self.depth == 1 else 0,
            band=self._band,
            lag=conv.rows.lag,
            resident=self.resident,
            images=conv.images,
            channels=conv.channels,
            image=source.parameter(image),
            x_image=image.strides_over(image.dim)[0],
            x_row=conv.rows.stride_in(image),
            x_column=conv.columns.stride_in(image),
            weight_at=source.address(conv.weight_at(variable("channel", conv.channels), variable("tap", conv.taps))),
        )
        tall = self._band * conv.rows.up
        return Generated(f"strips of {tall}x{self.wide}, {self.width} channels, depth {self.depth}", (launch,))


@family("depthwise", slowdown=1.25, contractions=(ConvFprop, ConvDgrad), reads_sizes=True)
def _propose(region: Graph, device: Device) -> Iterator[Generated]:
    conv = Depthwise.of(Filtering(Contraction.of(region, device)))
    if conv is None or not conv.filtering.sums_channels_last:
        return
    image, columns = conv.filtering.image, conv.columns
    widths = [w for w in (8, 4, 2, 1) if w * image.dtype.size <= 16 and conv.channels % w == 0 and is_aligned(image, w)]
    wides = sorted({round_up(even_share(typical(columns.result), most), columns.up) for most in (2, 4, 8)})
    for depth, tried in ((1, 2), (2, 1)):
        shapes = (_Strips(conv, width, wide, depth) for width in widths for wide in wides)
        fitting = sorted((shape for shape in shapes if shape.resident >= 2), key=lambda shape: shape.cost)
        yield from (shape.generate() for shape in fitting[:tried])
