"""A chain of convolutions as one kernel, which keeps the tensors between them in shared memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from cudnn_compile.backends.generated.codegen.index import ZERO, Index, unrolled, variable
from cudnn_compile.backends.generated.codegen.source import Access, KernelSource
from cudnn_compile.backends.generated.codegen.tile import ThreadTile, vector_number
from cudnn_compile.backends.generated.codegen.values import Apply, Load
from cudnn_compile.backends.generated.conv.chain_shape import ChainShape, Sizes, chain_shapes
from cudnn_compile.backends.generated.conv.filtering import Filtering
from cudnn_compile.backends.generated.conv.geometry import is_aligned
from cudnn_compile.backends.generated.conv.slides import Depthwise
from cudnn_compile.backends.generated.families import Generated, family
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Epilogue
from cudnn_compile.devices import Device
from cudnn_compile.ir import Graph
from cudnn_compile.ops.convolution import ConvFprop
from cudnn_compile.passes.chains import is_depthwise, links_of
from cudnn_compile.passes.cost import expected_us
from cudnn_compile.rounding import ceil_div
from cudnn_compile.sizes import varies

_TRIED = 3
_LINK_SLOWDOWN = 1.3  # of a convolution that runs alone
_LANE = variable("lane", 32)


def _loads_by_channel(epilogue: Epilogue) -> list[Load]:
    """Those that are the same for every pixel."""
    program = epilogue.program
    loads = (value for value in program.values if isinstance(value, Load))
    return [load for load in loads if not any(load.tensor.strides_over(program.domain)[axis] for axis in (-4, -2, -1))]


def _is_by_channel(epilogue: Epilogue) -> bool:
    """Whether it does the same to every pixel."""
    known = {*epilogue.sums, *_loads_by_channel(epilogue)}
    return all(isinstance(value, Apply) or value in known for value in epilogue.program.values)


def _into_results(tile: ThreadTile, epilogue: Epilogue) -> str:
    (store,) = epilogue.program.stores
    return tile.each([store.value], lambda names: f"results[u][e] = {names[store.value]};")


@dataclass(frozen=True)
class _Chain:
    expanding: Contraction | None
    conv: Depthwise
    projecting: Contraction | None

    @property
    def links(self) -> list[Contraction]:
        return [link for link in (self.expanding, self.conv.filtering.work, self.projecting) if link]

    @cached_property
    def epilogues(self) -> list[Epilogue]:
        return [link.epilogue() for link in self.links]

    @property
    def sizes(self) -> Sizes:
        channels_in = self.expanding["W"].dim[1] if self.expanding else 0
        return Sizes(self.conv, channels_in, self.projecting["W"].dim[0] if self.projecting else 0)

    @property
    def suits_kernel(self) -> bool:
        x = self.links[0]["X"]
        matrices = [link["W"] for link in (self.expanding, self.projecting) if link]
        are_dense = all(w.stride[1] == 1 and is_aligned(w, 8) for w in matrices) and is_aligned(x, 8)
        have_one_type = all(link.is_16bit_product(x, link[port]) for link in self.links for port in "XW")
        keep_shape = all(
            each.program.domain == link.result.dim for link, each in zip(self.links, self.epilogues, strict=True)
        )
        is_fixed = not varies(*x.dim[1:])  # a block's window must lie inside the image
        return is_fixed and are_dense and have_one_type and keep_shape and all(map(_is_by_channel, self.epilogues[:-1]))

    def _chunk_start(self, shape: ChainShape) -> Index:
        return variable("chunk", ceil_div(self.conv.channels, shape.chunk)) * shape.chunk

    def _tile_corner(self, shape: ChainShape) -> tuple[Index, Index]:
        (tall, across), rows, columns = shape.tile, self.conv.rows.result, self.conv.columns.result
        return variable("tile_row", ceil_div(rows, tall)) * tall, variable(
            "tile_column", ceil_div(columns, across)
        ) * across

    def _result_tile(
        self, source: KernelSource, place: tuple[Index, ...], sums: str, count: int, width: int
    ) -> ThreadTile:
        """Of the last link's epilogue, at a row, a column and a channel that may lie past the end."""
        conv, (_, channels, rows, columns) = self.conv, self.links[-1].result.dim
        row, column, channel = place
        position = conv.pixel(variable("image", conv.images), row.clamped(rows), column.clamped(columns))
        position += conv.channel(channel.clamped(channels))
        live = row.within(rows) & column.within(columns) & channel.within(channels)
        return self.epilogues[-1].tile(source, position, [sums], count=count, width=width, live=live)

    def _expanding(self, source: KernelSource, shape: ChainShape) -> tuple[str, str]:
        """The epilogue's loads for a chunk, and its work on a pixel."""
        if not (self.expanding and shape.expansion):
            return "", ""
        (abreast, octets, _), epilogue = shape.expansion, self.epilogues[0]
        octet = variable("warp", shape.warps) % abreast * octets + vector_number(octets)
        channel = (self._chunk_start(shape) + octet * 8 + _LANE % 4 * 2).clamped(self.conv.channels)
        tile = epilogue.tile(source, self.conv.channel(channel), ["sums[u][2 * half + e]"], count=octets, width=2)
        return tile.fetch(_loads_by_channel(epilogue)), _into_results(tile, epilogue)

    def _filtering(self, source: KernelSource, shape: ChainShape) -> tuple[str, str]:
        """The epilogue's loads for a chunk, and its work on a row."""
        epilogue, sums = self.epilogues[int(bool(self.expanding))], "sums[row][u][e]"
        channel = self._chunk_start(shape) + variable("vector", shape.chunk // shape.width) * shape.width
        if self.projecting:
            position = self.conv.channel(channel.clamped(self.conv.channels))
            tile = epilogue.tile(source, position, [sums], count=shape.wide, width=shape.width)
            return tile.fetch(_loads_by_channel(epilogue)), _into_results(tile, epilogue)
        row, column = self._tile_corner(shape)
        row += variable("band", shape.bands) * shape.band + unrolled("row", shape.band)
        column += variable("strip", shape.strips) * shape.wide + vector_number(shape.wide)
        tile = self._result_tile(source, (row, column, channel), sums, shape.wide, shape.width)
        return tile.fetch(_loads_by_channel(epilogue)), tile.run(epilogue.program.stores)

    def _projecting(self, source: KernelSource, shape: ChainShape) -> tuple[str, str]:
        """The last epilogue's loads, and the rest of it."""
        if not self.projecting:
            return "", ""
        (abreast, octets, slabs), (tall, across), warp = shape.projection, shape.tile, variable("warp", shape.warps)
        width = 2 if self.sizes.channels_out % 2 == 0 else 1
        count = 4 * slabs * octets // width
        number = vector_number(count) * width  # of the thread's sums
        slab, octet, half, second = number // (4 * octets), number // 4 % octets, number // 2 % 2, number % 2
        pixel = (slab * (shape.warps // abreast) + warp // abreast) * 16 + half * 8 + _LANE // 4
        row, column = self._tile_corner(shape)
        channel = (warp % abreast * octets + octet) * 8 + _LANE % 4 * 2 + second
        place = row + pixel // across, column + pixel % across, channel
        tile = self._result_tile(source, place, f"projected[{slab}][{octet}][{number % 4} + e]", count, width)
        tile.live &= pixel.within(tall * across)
        stores = self.epilogues[-1].program.stores
        return tile.fetch(store.value for store in stores), tile.store(stores)

    def _matrix_at(self, source: KernelSource, link: Contraction | None) -> str:
        if link is None:
            return "pixels"  # the code is dead, but must compile
        w = link["W"]
        return source.address(Access.at(w, [variable("filter", w.dim[0]), variable("k", w.dim[1]), ZERO, ZERO]))

    def generate(self, shape: ChainShape, region: Graph) -> Generated:
        conv, source, x, last = self.conv, KernelSource(), self.links[0]["X"], self.links[-1]
        (fetch_first, after_expanding), (fetch_second, after_filtering) = (
            self._expanding(source, shape),
            self._filtering(source, shape),
        )
        fetch_last, after_projecting = self._projecting(source, shape)
        read_earlier = {name for link in self.links[:-1] for name in link.region.tensors}
        x_image, _, x_row, x_column = x.strides_over(x.dim)
        launch = source.launch(
            "conv/chain",
            [epilogue.program for epilogue in self.epilogues],
            grid=conv.images * shape.tiles * ceil_div(conv.channels, shape.own_chunks * shape.chunk),
            block=32 * shape.warps,
            shared_bytes=shape.shared_bytes,
            carveout=100,
            in_place=[pair for pair in last.in_place(self.epilogues[-1:]) if pair[1] not in read_earlier],
            **{
                name: getattr(shape, name)
                for name in ("chunk", "own_chunks", "width", "wide", "band", "strips", "bands")
            },
            slides=conv.declarations(),
            room=shape.shared_bytes,
            resident=shape.resident,
            type=x.dtype.cuda,
            expands=bool(self.expanding),
            projects=bool(self.projecting),
            channels_in=shape.sizes.channels_in,
            channels=conv.channels,
            channels_out=shape.sizes.channels_out,
            band_span=conv.rows.span(shape.band),
            span=conv.columns.span(shape.wide),
            patch_rows=shape.patch[0],
            patch_columns=shape.patch[1],
            window_rows=shape.window[0],
            window_columns=shape.window[1],
            expanding=shape.expansion,
            projecting=shape.projection,
            image=source.parameter(x),
            x_image=x_image,
            x_row=x_row,
            x_column=x_column,
            expanding_at=self._matrix_at(source, self.expanding),
            projecting_at=self._matrix_at(source, self.projecting),
            filter_at=source.address(conv.weight_at(variable("channel", conv.channels), variable("tap", conv.taps))),
            fetch_for_chunk=f"{fetch_first}\n{fetch_second}",
            after_expanding=after_expanding,
            after_filtering=after_filtering,
            fetch_for_projection=fetch_last,
            after_projecting=after_projecting,
        )
        slowdown = max(1.1, shape.time_us / expected_us(region, last.device, 1))
        threads = f"{shape.band}x{shape.wide}x{shape.width} a thread"
        return Generated(f"{shape.tile[0]}x{shape.tile[1]}x{shape.chunk}, {threads}", (launch,), slowdown=slowdown)


def _chain_of(region: Graph, device: Device) -> _Chain | None:
    links = [Contraction.of(link, device) for link in links_of(region)]
    at = next(number for number, link in enumerate(links) if is_depthwise(link.node, region))
    conv = Depthwise.of(Filtering(links[at]))
    return _Chain(links[0] if at else None, conv, links[-1] if at + 1 < len(links) else None) if conv else None


@family("chain", slowdown=2, contractions=(ConvFprop,), fuses=("chain",), needs=("mma",), reads_sizes=True)
def _propose(region: Graph, device: Device) -> Iterator[Generated]:
    chain = _chain_of(region, device) if len(region.contractions) > 1 else None
    if chain is None or not chain.suits_kernel:
        return
    best_of_kind: dict[tuple[int, int], ChainShape] = {}  # the model is least sure of what waiting costs
    for shape in chain_shapes(chain.sizes):
        best_of_kind.setdefault((shape.resident, shape.warps), shape)
    apart = sum(expected_us(link.region, device, _LINK_SLOWDOWN) for link in chain.links)
    for number, shape in enumerate(list(best_of_kind.values())[:_TRIED]):
        if number == 0 or shape.time_us < 0.75 * apart:  # only a clear winner is worth tuning
            yield chain.generate(shape, region)
