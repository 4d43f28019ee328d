"""The forward convolutions that make poor matrix products: those with few channels a group, as in a first layer."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from math import gcd
from typing import Any

from cudnn_compile.backends.generated.codegen.program import Program
from cudnn_compile.backends.generated.codegen.source import Generated, KernelSource
from cudnn_compile.backends.generated.codegen.tile import ThreadTile
from cudnn_compile.backends.generated.codegen.values import Value
from cudnn_compile.backends.generated.conv.filtering import Filtering
from cudnn_compile.backends.generated.conv.geometry import Geometry, geometry_of, is_aligned
from cudnn_compile.rounding import ceil_div, even_share, round_up

_WARPS = 4
_MOST_OCTETS = 8  # of channels, that a block makes


@dataclass(frozen=True)
class _Narrow:
    """The settings of conv_narrow.cu. A warp takes `slabs` runs of 16 pixels."""

    filtering: Filtering
    shape: Geometry
    slabs: int

    @property
    def filters(self) -> int:
        makes = self.filtering.makes
        return makes if makes <= 8 * _MOST_OCTETS else round_up(even_share(makes, 8 * _MOST_OCTETS), 8)

    @property
    def groups(self) -> int:
        most = _MOST_OCTETS // ceil_div(self.filters, 8) if self.filters == self.filtering.makes else 1
        return next(count for count in range(most, 0, -1) if self.filtering.groups % count == 0)

    @property
    def quads(self) -> int:
        return ceil_div(self.filtering.takes, 4)

    @property
    def pitch(self) -> int:
        """The quads between pixels of the patch, which keep a warp's reads in different banks."""
        used = self.groups * self.quads
        return used if used <= 4 else round_up(used, 8) + (2 if self.quads % 4 else 4)

    @property
    def steps(self) -> int:
        return ceil_div(self.shape.r * self.shape.s * self.quads, 4)

    @cached_property
    def tile(self) -> tuple[int, int]:
        """The height and width that spend least on pixels past the edges, and on staging patches that overlap."""
        shape, pixels = self.shape, 16 * _WARPS * self.slabs
        unit = 1 if self.filtering.writes_channels_last else gcd(shape.q, 16)
        widths = range(unit, min(shape.q, pixels) + 1, unit)

        def cost(tile: tuple[int, int]) -> float:
            tall, wide = tile
            staging = shape.reach(tall) * (shape.span(wide) + 4) * self.quads
            return ceil_div(shape.p, tall) * ceil_div(shape.q, wide) * (pixels * self.steps + 2 * staging)

        return min(((even_share(shape.p, pixels // wide), wide) for wide in widths), key=cost)

    @property
    def result_steps(self) -> tuple[int, int, int]:
        """Between a slab's pixels and between its channels, and the floats that it takes."""
        channels = self.groups * self.filters
        pitch = round_up(channels, 16) + 8
        return (pitch, 1, 16 * pitch) if self.filtering.writes_channels_last else (1, 20, 20 * channels)

    @property
    def room(self) -> int:
        tall, wide = self.tile
        weights = self.steps * self.groups * ceil_div(self.filters, 8) * 32
        patch = self.shape.reach(tall) * self.shape.span(wide) * self.pitch
        return 4 * _WARPS * self.result_steps[2] + 8 * round_up(weights + patch, 2)

    def _epilogue(self, source: KernelSource, program: Program, result: Value) -> dict[str, Any]:
        filtering, channels = self.filtering, self.groups * self.filters
        rank = len(filtering.image.dim)
        plane, made = [((-2,), "rows[u]"), ((-1,), "columns[u]")][2 - rank :], ((1 - rank,), "channels[u]")
        if filtering.writes_channels_last:
            position, width = [*plane, made], gcd(4, channels, self.groups * filtering.makes)
        else:
            position, width = [made, *plane], gcd(4, self.tile[1], self.shape.q)
        count = ceil_div(16 * channels, 32 * width)
        known = {result: "results[u][e]"}
        tile = ThreadTile(source, program.domain, [((-rank,), "image"), *position], count, width, "live[u]", known)
        return {"width": width, "count": count, "epilogue": tile.run(program.stores)}

    def generate(self, resident: int) -> Generated:
        filtering, shape, source, result = self.filtering, self.shape, KernelSource(), Value("float")
        work, image, (tall, wide) = filtering.work, filtering.image, self.tile
        program, read = work.epilogue(result), geometry_of(filtering.op, image, work.result, work["W"])
        shares = filtering.groups // self.groups * ceil_div(filtering.makes, self.filters)
        tiles = shape.images * ceil_div(shape.p, tall) * ceil_div(shape.q, wide)
        turns = ceil_div(tiles, max(1, resident * work.device.multiprocessors // shares))
        whole_runs = filtering.takes % 4 == 0 and self.groups * self.quads % 2 == 0
        pixel_step, channel_step, slab_floats = self.result_steps
        settings = asdict(shape) | self._epilogue(source, program, result)
        launch = source.launch(
            "conv/narrow",
            program,
            grid=shares * ceil_div(tiles, turns),
            block=32 * _WARPS,
            shared_bytes=self.room,
            in_place=work.in_place(program),
            **settings,
            room=self.room,
            resident=resident,
            type=image.dtype.cuda,
            tall=tall,
            wide=wide,
            slabs=self.slabs,
            groups=self.groups,
            filters=self.filters,
            takes=filtering.takes,
            makes=filtering.makes,
            shares=shares,
            patch_rows=shape.reach(tall),
            patch_columns=shape.span(wide),
            pitch=self.pitch,
            unrolled=self.steps if self.steps * self.groups <= 24 else 2,
            image=source.parameter(image),
            image_h=read.h,
            image_w=read.w,
            image_step=read.x_image,
            row_step=read.x_row,
            column_step=read.x_column,
            taken_step=read.x_channel,
            packed=whole_runs and read.x_channel == 1 and is_aligned(image, 8),
            taps_first=filtering.sums_channels_last,
            reversed=not filtering.forward,
            weight_at=filtering.weight_at(source, "made"),
            channels_last=filtering.writes_channels_last,
            pixel_step=pixel_step,
            channel_step=channel_step,
            slab_floats=slab_floats,
        )
        return Generated(f"narrow {tall}x{wide} pixels, {resident} resident", (launch,))


def narrow_filterings(filtering: Filtering) -> Iterator[Generated]:
    work, image, takes = filtering.work, filtering.image, filtering.takes
    few = 1 < takes <= 16 if filtering.groups > 1 else takes <= 16 or filtering.is_narrow
    small = max(image.size, work.result.size, filtering.extent) < 2**30
    if not (few and small and len(image.dim) <= 4 and work.is_16bit_product(image, work["W"])):
        return
    if shape := filtering.as_forward():
        for slabs, most in ((2, 3), (2, 4), (4, 2), (1, 5)):
            narrow = _Narrow(filtering, shape, slabs)
            if (resident := min(most, work.device.shared_memory // (narrow.room + 1024))) > 1:
                yield narrow.generate(resident)
