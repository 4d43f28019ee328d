"""Forward convolutions and data gradients whose groups write few channels, on the CUDA cores."""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd, prod

from cudnn_compile.backends.generated.codegen.index import coordinate_of, unrolled, variable
from cudnn_compile.backends.generated.codegen.source import (
    KernelSource,
)
from cudnn_compile.backends.generated.codegen.tile import Position, vector_number
from cudnn_compile.backends.generated.conv.filtering import Filtering
from cudnn_compile.backends.generated.conv.slides import Depthwise
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph
from cudnn_compile.ops.convolution import ConvDgrad, ConvFprop
from cudnn_compile.rounding import ceil_div, even_share
from cudnn_compile.sizes import typical

_THREADS = 128
_SUPERSEDED_SLOWDOWN = 8  # so far behind `depthwise` that it is timed only on request
_MOST_UNROLLED = 80  # terms of a sum


def _direct(filtering: Filtering, most_pixels: int) -> Generated:
    """A thread sums a few channels of a group for some pixels in a line, which share weights and taps."""
    work, source, channels_out = filtering.work, KernelSource(), filtering.channels_out
    epilogue, dim, width = work.epilogue(), work.result.dim, gcd(channels_out, 4)
    rank, order, terms = len(dim), filtering.image.axis_order, prod(filtering.summed)
    along = next((axis for axis in order if axis > 1 and dim[axis] > 1), 2)
    count = even_share(typical(dim[along]), most_pixels)
    shares = tuple(ceil_div(size, {1: width, along: count}.get(axis, 1)) for axis, size in enumerate(dim))
    place = [coordinate_of(variable("thread", prod(shares)), shares, order, axis) for axis in range(rank)]
    channel, stepping = place[1] * width, place[along] * count + vector_number(count)
    group = channel // channels_out
    k = unrolled("k", terms) if terms <= _MOST_UNROLLED else variable("k", terms)
    pixel = [stepping if axis == along else place[axis] for axis in (0, *range(2, rank))]
    stored = {**dict(enumerate(place)), 1: channel, along: stepping.clamped(dim[along])}
    position: Position = [((axis - rank,), stored[axis]) for axis in (0, *range(2, rank), 1)]
    tile = epilogue.tile(source, position, ["sums[u][e]"], count=count, width=width, live=stepping.within(dim[along]))
    launch = source.launch(
        "conv/direct",
        [epilogue.program],
        grid=ceil_div(prod(shares), _THREADS),
        block=_THREADS,
        extent=terms,
        in_place=work.in_place([epilogue]),
        sum_type=work.sum_type,
        count=count,
        width=width,
        shares=prod(shares),
        terms=terms,
        unroll="UNROLL" if terms <= _MOST_UNROLLED else '_Pragma("unroll 4")',
        image_at=source.read(filtering.image_at(group, pixel, k)),
        weight_at=source.read(filtering.weight_at(group, channel % channels_out + unrolled("e", width), k)),
        epilogue=tile.run(epilogue.program.stores),
    )
    return Generated(f"{count}x{width} elements", (launch,))


@family("direct", slowdown=2.2, contractions=(ConvFprop, ConvDgrad), reads_sizes=True)
def _propose(region: Graph, device: Device) -> Iterator[Generated]:
    filtering = Filtering(Contraction.of(region, device))
    if filtering.is_narrow and filtering.groups > 1:
        is_superseded = Depthwise.of(filtering) is not None and max(filtering.op.dilation) == 1
        for most_pixels in (8, 4):
            yield replace(_direct(filtering, most_pixels), slowdown=_SUPERSEDED_SLOWDOWN if is_superseded else None)
