"""The forward convolutions that make poor matrix products: those with few channels a group, as in a first layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

from cudnn_compile.backends.generated.codegen.index import flag, variable
from cudnn_compile.backends.generated.codegen.source import (
    KernelSource,
)
from cudnn_compile.backends.generated.codegen.tile import Position
from cudnn_compile.backends.generated.conv.filtering import Filtering
from cudnn_compile.backends.generated.conv.geometry import Geometry, is_aligned
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Epilogue
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph
from cudnn_compile.ops.convolution import ConvDgrad, ConvFprop
from cudnn_compile.rounding import ceil_div, even_share, round_up
from cudnn_compile.sizes import gcd

_WARPS = 4
_MOST_OCTETS = 8  # of channels, that a block makes


@dataclass(frozen=True)
class _Narrow:
    """The settings of narrow.cu. A warp takes `slabs` runs of 16 pixels."""

    filtering: Filtering
    shape: Geometry
    slabs: int

    @property
    def filters(self) -> int:
        """Of each group, that a block takes."""
        channels = self.filtering.channels_out
        return channels if channels <= 8 * _MOST_OCTETS else round_up(even_share(channels, 8 * _MOST_OCTETS), 8)

    @property
    def groups(self) -> int:
        most = _MOST_OCTETS // ceil_div(self.filters, 8) if self.filters == self.filtering.channels_out else 1
        return next(count for count in range(most, 0, -1) if self.filtering.groups % count == 0)

    @property
    def quads(self) -> int:
        return ceil_div(self.filtering.channels_in, 4)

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
        shape, pixels = self.shape.typical, 16 * _WARPS * self.slabs
        unit = 1 if self.filtering.writes_channels_last else gcd(self.shape.q, 16)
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
    def shared_bytes(self) -> int:
        tall, wide = self.tile
        weights = self.steps * self.groups * ceil_div(self.filters, 8) * 32
        patch = self.shape.reach(tall) * self.shape.span(wide) * self.pitch
        return 4 * _WARPS * self.result_steps[2] + 8 * round_up(weights + patch, 2)

    def _ending(self, source: KernelSource, epilogue: Epilogue) -> dict[str, Any]:
        """The settings of the epilogue."""
        filtering, shape, channels = self.filtering, self.shape, self.groups * self.filters
        rank = len(filtering.image.dim)
        plane: Position = [((-2,), variable("rows[u]", shape.p)), ((-1,), variable("columns[u]", shape.q))]
        plane, channel = plane[2 - rank :], ((1 - rank,), variable("channels[u]", shape.k))
        if filtering.writes_channels_last:
            position, width = [*plane, channel], gcd(4, channels, self.groups * filtering.channels_out)
        else:
            position, width = [channel, *plane], gcd(4, self.tile[1], shape.q)
        count = ceil_div(16 * channels, 32 * width)
        position.insert(0, ((-rank,), variable("image", shape.images)))
        tile = epilogue.tile(source, position, ["results[u][e]"], count=count, width=width, live=flag("live[u]"))
        return {"width": width, "count": count, "epilogue": tile.run(epilogue.program.stores)}

    def generate(self, resident: int) -> Generated:
        filtering, shape, source = self.filtering, self.shape, KernelSource()
        work, image, (tall, wide) = filtering.work, filtering.image, self.tile
        epilogue = work.epilogue()
        shares = filtering.groups // self.groups * ceil_div(filtering.channels_out, self.filters)
        tiles = shape.images * ceil_div(shape.p, tall) * ceil_div(shape.q, wide)
        turns = ceil_div(tiles, max(1, resident * work.device.multiprocessors // shares))
        whole_runs = filtering.channels_in % 4 == 0 and self.groups * self.quads % 2 == 0
        pixel_step, channel_step, slab_floats = self.result_steps
        weight = filtering.weight_at(
            variable("batch", filtering.groups),
            variable("filter", filtering.channels_out),
            variable("k", prod(filtering.summed)),
        )
        launch = source.launch(
            "conv/narrow",
            [epilogue.program],
            grid=shares * ceil_div(tiles, turns),
            block=32 * _WARPS,
            shared_bytes=self.shared_bytes,
            in_place=work.in_place([epilogue]),
            **self._ending(source, epilogue),
            geometry=shape.declarations(),
            room=self.shared_bytes,
            resident=resident,
            type=image.dtype.cuda,
            tall=tall,
            wide=wide,
            slabs=self.slabs,
            groups=self.groups,
            filters=self.filters,
            channels_in=filtering.channels_in,
            channels_out=filtering.channels_out,
            shares=shares,
            patch_rows=shape.reach(tall),
            patch_columns=shape.span(wide),
            pitch=self.pitch,
            unrolled=self.steps if self.steps * self.groups <= 24 else 2,
            image=source.parameter(image),
            packed=whole_runs and shape.x_channel == 1 and is_aligned(image, 8),
            taps_first=filtering.sums_channels_last,
            reversed=not filtering.forward,
            weight_at=source.read(weight),
            channels_last=filtering.writes_channels_last,
            pixel_step=pixel_step,
            channel_step=channel_step,
            slab_floats=slab_floats,
        )
        slowdown = 1.1 if filtering.is_narrow else None
        return Generated(f"{tall}x{wide} pixels, {resident} resident", (launch,), slowdown=slowdown)


@family("narrow", slowdown=1.3, contractions=(ConvFprop, ConvDgrad), needs=("mma",), reads_sizes=True)
def _propose(region: Graph, device: Device) -> Iterator[Generated]:
    work = Contraction.of(region, device)
    filtering = Filtering(work)
    image, channels = filtering.image, filtering.channels_in
    has_few_channels = 1 < channels <= 16 if filtering.groups > 1 else channels <= 16 or filtering.is_narrow
    padded = filtering.op.longest_padded(work[filtering.op.roles.x].dim)
    is_small = max(image.size, work.result.size, padded) < 2**30
    if not (has_few_channels and is_small and len(image.dim) <= 4 and work.is_16bit_product(image, work["W"])):
        return
    if shape := filtering.as_forward():
        for slabs, most_resident in ((2, 3), (2, 4), (4, 2), (1, 5)):
            narrow = _Narrow(filtering, shape, slabs)
            if (resident := min(most_resident, device.shared_memory // (narrow.shared_bytes + 1024))) > 1:
                yield narrow.generate(resident)
