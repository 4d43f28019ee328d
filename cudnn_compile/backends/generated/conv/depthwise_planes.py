"""Depthwise forward convolutions and data gradients with channels first, or with filters too large for registers."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import lcm

from cudnn_compile.backends.generated.codegen.index import variable
from cudnn_compile.backends.generated.codegen.source import KernelSource
from cudnn_compile.backends.generated.codegen.tile import is_vector, vector_number
from cudnn_compile.backends.generated.conv.filtering import Filtering
from cudnn_compile.backends.generated.conv.slides import Depthwise
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph
from cudnn_compile.ops.convolution import ConvDgrad, ConvFprop
from cudnn_compile.rounding import ceil_div, even_share, round_up
from cudnn_compile.sizes import gcd, most, typical

_MOST_SHARED_BYTES = 64 << 10
_MOST_THREADS = 256
_MOST_SPAN = 128  # columns that a thread holds at once
_MOST_TAPS = 64 * 64
_LARGE_FILTER = 50  # taps, from which the arithmetic outweighs reading across the channels
_LONG_ROW = 12  # taps, from which longer runs save enough reads


def _pitch(floats: int) -> int:
    """An odd number of 16-byte vectors, so that neighbouring rows start in different banks."""
    return round_up(floats, 4) | 4


@dataclass(frozen=True)
class _Planes:
    """The settings of depthwise_planes.cu."""

    conv: Depthwise
    most_runs: int  # of a block
    wide: int

    @property
    def strips(self) -> int:
        rows, columns = typical(self.conv.rows.result), typical(self.conv.columns.result)
        return even_share(ceil_div(columns, self.wide), max(16, self.most_runs // rows))

    @property
    def tall(self) -> int:
        rows = typical(self.conv.rows.result)
        unit = lcm(min(2, rows), self.conv.rows.up)
        return unit * even_share(ceil_div(rows, unit), max(1, self.most_runs // (self.strips * unit)))

    @property
    def _patch(self) -> tuple[int, int]:
        rows, columns = self.conv.rows, self.conv.columns
        width = round_up(columns.first % 4 + columns.span(self.strips * self.wide), 4)
        return min(rows.span(self.tall), most(rows.image)), width

    @property
    def plane_bytes(self) -> int:
        rows, columns = self._patch
        return 4 * (rows * _pitch(columns) + self.conv.rows.taps * _pitch(self.conv.columns.taps))

    @property
    def planes(self) -> int:
        fitting = min(self.most_runs // (self.tall * self.strips), _MOST_SHARED_BYTES // self.plane_bytes)
        return max(1, min(fitting, most(self.conv.images) * self.conv.channels))

    @property
    def threads(self) -> int:
        return round_up(even_share(self.planes * self.tall * self.strips, _MOST_THREADS), 32)

    @property
    def fits(self) -> bool:
        is_held = self.conv.columns.span(self.wide) <= _MOST_SPAN and self.wide <= 32
        return is_held and self.plane_bytes <= _MOST_SHARED_BYTES

    @property
    def _vector(self) -> int:
        image, columns = self.conv.filtering.image, self.conv.columns
        if columns.axis is None or columns.stride_in(image) != 1:
            return 1
        return next(
            w for w in (4, 2, 1) if w == 1 or (columns.image % w == 0 and is_vector(image, image.dim, (-1,), w))
        )

    def generate(self) -> Generated:
        conv, source, image = self.conv, KernelSource(), self.conv.filtering.image
        work, rows, columns = conv.filtering.work, conv.rows, conv.columns
        epilogue, width, all_planes = work.epilogue(), gcd(columns.result, 8), conv.images * conv.channels
        strips, count, plane = ceil_div(columns.result, self.wide), self.wide // width, variable("plane", all_planes)
        column = variable("strip", strips) * self.wide + vector_number(count) * width
        pixel = conv.pixel(plane // conv.channels, variable("row", rows.result), column.clamped(columns.result))
        position, live = conv.channel(plane % conv.channels) + pixel, column.within(columns.result)
        tile = epilogue.tile(source, position, [f"sums[{width} * u + e]"], count=count, width=width, live=live)
        (patch_rows, patch_columns), shared_bytes = self._patch, self.planes * self.plane_bytes
        x_image, x_channel, *_ = image.strides_over(image.dim)
        launch = source.launch(
            "conv/depthwise_planes",
            [epilogue.program],
            grid=ceil_div(all_planes, self.planes) * ceil_div(rows.result, self.tall) * ceil_div(strips, self.strips),
            block=self.threads,
            shared_bytes=shared_bytes,
            in_place=work.in_place([epilogue]),
            slides=conv.declarations(),
            room=shared_bytes,
            type=image.dtype.cuda,
            planes=self.planes,
            tall=self.tall,
            strips=self.strips,
            wide=self.wide,
            span=columns.span(self.wide),
            patch_rows=patch_rows,
            patch_columns=patch_columns,
            pitch=_pitch(patch_columns),
            filter_pitch=_pitch(columns.taps),
            vector=self._vector,
            batch=even_share(ceil_div(self.planes * patch_rows * patch_columns // self._vector, self.threads), 8),
            channels_last=conv.filtering.sums_channels_last,
            channels=conv.channels,
            all_planes=all_planes,
            image=source.parameter(image),
            x_image=x_image,
            x_channel=x_channel,
            x_row=rows.stride_in(image),
            x_column=columns.stride_in(image),
            weight_at=source.address(conv.weight_at(variable("channel", conv.channels), variable("tap", conv.taps))),
            fetch=tile.fetch(store.value for store in epilogue.program.stores),
            store=tile.store(epilogue.program.stores),
        )
        return Generated(f"{self.planes} planes of {self.tall}x{self.strips} runs of {self.wide}", (launch,))


@family("depthwise", slowdown=1.6, contractions=(ConvFprop, ConvDgrad), reads_sizes=True)
def _propose(region: Graph, device: Device) -> Iterator[Generated]:
    conv = Depthwise.of(Filtering(Contraction.of(region, device)))
    if conv is None or conv.taps > _MOST_TAPS or (conv.filtering.sums_channels_last and conv.taps < _LARGE_FILTER):
        return
    wide = lcm(8, 4 * conv.columns.up)
    shapes = [_Planes(conv, runs, wide) for runs in ((1024, 512, 256) if conv.taps < _LARGE_FILTER else (512, 256))]
    if conv.columns.taps >= _LONG_ROW and conv.columns.result > wide:
        shapes.append(_Planes(conv, 256, 2 * wide))
    fitting = [shape for shape in shapes if shape.fits] or [_Planes(conv, 64, wide)]
    yield from (shape.generate() for shape in fitting if shape.fits)
