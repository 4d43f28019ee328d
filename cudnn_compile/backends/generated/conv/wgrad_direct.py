"""Direct kernels for the weight gradients that make poor matrix products: depthwise ones, and those on few channels."""

from collections.abc import Iterator
from typing import Any

from cudnn_compile.backends.generated.codegen.source import KernelSource
from cudnn_compile.backends.generated.conv.geometry import Geometry, geometry_of, is_aligned
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph, Tensor
from cudnn_compile.ops.convolution import ConvWgrad
from cudnn_compile.plan.steps import KernelLaunch
from cudnn_compile.rounding import ceil_div, even_share, round_up
from cudnn_compile.sizes import gcd, least, most, typical, varies


def _channels_last_geometry(work: Contraction) -> Geometry | None:
    x, dy, op = work["X"], work["DY"], work.node.op
    assert isinstance(op, ConvWgrad)
    if len(x.dim) > 4 or work.sum_type != "float" or max(x.size, dy.size) >= 2**31:
        return None
    shape = geometry_of(op, x, dy, work.result)
    return shape if shape.dy_channel == 1 else None


def _suits_tensor_cores(work: Contraction, shape: Geometry) -> bool:
    return work.is_16bit_product(work["X"], work["DY"]) and shape.k % 8 == 0 and is_aligned(work["DY"], 8)


@family("depthwise", slowdown=1.1, contractions=(ConvWgrad,), needs=("mma",), reads_sizes=True)
def _propose_depthwise(region: Graph, device: Device) -> Iterator[Generated]:
    work = Contraction.of(region, device)
    shape = _channels_last_geometry(work)
    if not (shape and work.result.dim[1] == 1 and shape.k == shape.c and shape.x_channel == 1):
        return
    if (
        _suits_tensor_cores(work, shape)
        and is_aligned(work["X"], 8)
        and typical(shape.images) >= 4
        and typical(shape.p) >= 4
    ):
        yield from _banded(work, shape)
    for channels in (2, 1, 4):
        # Teams of one warp, or as wide as a pixel: then no lane idles, and a block reads whole rows of memory.
        vectors = shape.c // channels or 1
        for lanes in dict.fromkeys((even_share(vectors, 128), 32)):
            yield from _depthwise(work, shape, channels, lanes)


@family("narrow", slowdown=1.12, contractions=(ConvWgrad,), needs=("mma",), reads_sizes=True)
def _propose_narrow(region: Graph, device: Device) -> Iterator[Generated]:
    work = Contraction.of(region, device)
    shape = _channels_last_geometry(work)
    if not (shape and work.result.dim[1] == shape.c <= 16 and shape.r * shape.s * shape.c <= 768):
        return
    if _suits_tensor_cores(work, shape):
        for resident in (2, 3, 1):
            yield from _narrow(work, shape, resident)


def _sliced(
    work: Contraction, shape: Geometry, name: str, configuration: str, slices: int, **settings: Any
) -> Generated:
    def kernel(partial_sums: Tensor) -> KernelLaunch:
        source = KernelSource()
        return source.launch(
            name,
            x=source.parameter(work["X"]),
            dy=source.parameter(work["DY"]),
            partial=source.parameter(partial_sums, written=True),
            geometry=shape.declarations(),
            slices=slices,
            **settings,
        )

    rank = len(work.result.dim)
    return work.from_partial_sums(configuration, slices, [*range(2 - rank, 0), 1 - rank, -rank], kernel)


def _band_heights(shape: Geometry) -> list[int]:
    """The heights that cut DY's rows into even bands, tallest first."""
    rows = typical(shape.p)
    return list(dict.fromkeys(ceil_div(rows, bands) for bands in range(1, min(rows, 256) + 1)))


def _depthwise(work: Contraction, shape: Geometry, channels: int, lanes: int) -> Iterator[Generated]:
    x, dy = work["X"], work["DY"]
    if shape.c % channels or shape.c <= 32 * (channels - 1) or not all(is_aligned(t, channels) for t in (x, dy)):
        return
    window, taps, usual = shape.window, shape.r * shape.s, shape.typical

    def registers(wide: int) -> int:
        line = shape.stride_h * shape.span(wide)
        return channels * (taps + window * wide + line) + (line + wide) * ceil_div(channels * x.dtype.size, 4) + 24

    def work_per_row(wide: int) -> int:
        return ceil_div(usual.q, wide) * (channels * taps * wide + 3 * (shape.stride_h * shape.span(wide) + wide))

    fitting = [
        wide
        for wide in range(min(usual.q, 2 * channels, 4), 9)
        if registers(wide) <= 240 and window * taps * wide * channels <= 6000
    ]
    if not fitting:
        return
    wide = min(fitting, key=lambda wide: work_per_row(wide) * (1.15 if registers(wide) > 168 else 1))
    gathered = taps * lanes * channels * 4  # bytes for each team
    threads = min(512, 2048 // round_up(registers(wide), 8) // 4 * 128)
    teams = min(threads // lanes, work.device.shared_memory // gathered)
    groups = ceil_div(shape.c, lanes * channels)
    if not teams:
        return
    slices = work.affordable(max(1, work.device.multiprocessors // groups))
    strips = usual.images * ceil_div(usual.q, wide)

    def duration(tall: int) -> float:
        return ceil_div(strips * ceil_div(usual.p, tall), slices * teams) * (tall + window / 2 + 1)

    tall = min(_band_heights(shape), key=duration)
    yield _sliced(
        work,
        shape,
        "conv/wgrad_depthwise",
        f"{tall}x{wide} pixels, {lanes}x{channels} channels",
        slices,
        grid=slices * groups,
        block=lanes * teams,
        shared_bytes=teams * gathered,
        x_type=x.dtype.cuda,
        dy_type=dy.dtype.cuda,
        channels=channels,
        wide=wide,
        tall=tall,
        lanes=lanes,
        teams=teams,
        blocks_per_sm=1,
    )


def _banded(work: Contraction, shape: Geometry) -> Iterator[Generated]:
    window, widest = shape.window, min(8, (16 - shape.span(1)) // shape.stride_w + 1)
    registers = 16 * shape.r + 8 * window + 32 * shape.stride_h + 40
    if widest < 3 or registers > 255:
        return
    wide = even_share(typical(shape.q), widest)
    stage, diagonals = (shape.stride_h * shape.span(wide) + wide) * 1024, shape.r * shape.s * wide * 33 * 4
    groups, strips = ceil_div(shape.c, 32), ceil_div(shape.q, wide) * ceil_div(shape.images, 16)
    for resident in (1,) if registers > 128 else (2, 1):
        room = work.device.shared_memory // resident - 1024
        stages = min(6, room // stage)
        if stages < 2 or diagonals > room:
            continue
        at_once = resident * work.device.multiprocessors

        def duration(tall: int, at_once: int = at_once) -> float:
            """Memory is the limit, and two thirds of the multiprocessors can keep it busy."""
            full, rest = divmod(groups * typical(strips * ceil_div(shape.p, tall)), at_once)
            return (full + max(rest / at_once, 2 / 3 * (rest > 0))) * (tall + window / 2 + 3)

        for tall in sorted(_band_heights(shape), key=duration)[:2]:
            slices = strips * ceil_div(shape.p, tall)
            yield _sliced(
                work,
                shape,
                "conv/wgrad_banded",
                f"{tall}x{wide} pixels on tensor cores, {resident} resident",
                slices,
                grid=slices * groups,
                block=256,
                shared_bytes=max(stages * stage, diagonals),
                type=work["X"].dtype.cuda,
                wide=wide,
                tall=tall,
                stages=stages,
                blocks_per_sm=resident,
            )


def _narrow(work: Contraction, shape: Geometry, resident: int) -> Iterator[Generated]:
    """`resident` blocks share a multiprocessor, each with two stages."""
    x, fragments = work["X"], ceil_div(shape.r * shape.s * shape.c, 8)
    warps = 4 if fragments <= 20 else 8
    filters = min(64 if fragments <= 5 * warps else 32, round_up(shape.k, 16))
    if resident * warps > 16:
        return
    dense = (shape.c == 1 or shape.x_channel == 1) and shape.x_column == shape.c
    packed = dense and x.alignment >= 16 and gcd(shape.x_image, shape.x_row, shape.w * shape.c) % 8 == 0
    shift = -shape.pad_w * shape.c % 8 if packed else 0
    wide = round_up(even_share(typical(shape.q), 128), 16)
    pitch = round_up(shift + shape.span(wide) * shape.c, 8)

    def shared_bytes(tall: int) -> int:
        return 4 * (tall * wide * (filters + 8) + shape.reach(tall) * pitch)

    room = work.device.shared_memory // resident - 1024
    fitting = [tall for tall in range(1, min(typical(shape.p), 16) + 1) if shared_bytes(tall) <= room]
    if not fitting:
        return
    groups, strips = ceil_div(shape.k, filters), shape.images * ceil_div(shape.q, wide)
    slices = work.affordable(max(1, resident * work.device.multiprocessors // groups))
    tall = min(fitting, key=lambda tall: ceil_div(typical(strips * ceil_div(shape.p, tall)), slices) * (tall + 0.5))
    items = strips * ceil_div(shape.p, tall)
    slices = min(slices, most(items)) if varies(items) else even_share(items, slices)
    yield _sliced(
        work,
        shape,
        "conv/wgrad_narrow",
        f"{tall}x{wide} pixels, {resident} resident",
        slices,
        grid=slices * groups,
        block=32 * warps,
        shared_bytes=shared_bytes(tall),
        type=x.dtype.cuda,
        filters=filters,
        wide=wide,
        tall=tall,
        warps=warps,
        blocks_per_sm=resident,
        patch_rows=shape.reach(tall),
        pitch=pitch,
        may_idle=least(items) < slices,
        packed=packed,
        shift=shift,
    )
