"""A forward convolution or a data gradient as filters that slide over an image, element by element."""

from dataclasses import dataclass, replace
from math import gcd, prod

from cudnn_compile.backends.generated.codegen.source import Generated, KernelSource, coordinate_of
from cudnn_compile.backends.generated.codegen.tile import ThreadTile
from cudnn_compile.backends.generated.codegen.values import Value
from cudnn_compile.backends.generated.conv.geometry import Geometry, geometry_of
from cudnn_compile.backends.generated.gemm.contraction import Contraction, Position
from cudnn_compile.backends.generated.gemm.simt import Product
from cudnn_compile.ir import Shape, Tensor
from cudnn_compile.ops.convolution import ConvDgrad, ConvFprop
from cudnn_compile.rounding import ceil_div, even_share

_MOST_NARROW = 8  # results a group, up to which a tile of the matrix product would be mostly empty
_MOST_UNROLLED = 80  # terms of a sum


@dataclass(frozen=True)
class Filtering:
    """Each of a group's `makes` channels of the result sums over the taps and the `takes` channels of the image."""

    op: ConvFprop | ConvDgrad
    work: Contraction

    @property
    def forward(self) -> bool:
        return isinstance(self.op, ConvFprop)

    @property
    def image(self) -> Tensor:
        return self.work["X" if self.forward else "DY"]

    @property
    def groups(self) -> int:
        return self.work[self.op.roles.x].dim[1] // self.work["W"].dim[1]

    @property
    def takes(self) -> int:
        return self.image.dim[1] // self.groups

    @property
    def makes(self) -> int:
        return self.work.result.dim[1] // self.groups

    @property
    def summed(self) -> Shape:
        """The sizes that the index `k` runs over: the channels taken, then the taps."""
        return self.takes, *self.work["W"].dim[2:]

    @property
    def extent(self) -> int:
        return self.op.longest_padded(self.work[self.op.roles.x].dim)

    @property
    def writes_channels_last(self) -> bool:
        return self.work.region.having("output")[0].axis_order[-1] == 1

    @property
    def sums_channels_last(self) -> bool:
        """Whether the channels come last in `k`, or the taps: whichever are neighbours in the image."""
        return self.image.stride[1] == 1

    def as_forward(self) -> Geometry | None:
        """At stride 1, a data gradient is a forward convolution of DY with the filters flipped."""
        x, w, y = map(self.work.__getitem__, self.op.roles)
        shape = geometry_of(self.op, x, y, w)
        if self.forward:
            return shape
        if max(self.op.stride) > 1:
            return None
        pad_h, pad_w = (shape.r - 1) * shape.dilate_h - shape.pad_h, (shape.s - 1) * shape.dilate_w - shape.pad_w
        return replace(shape, p=shape.h, q=shape.w, pad_h=pad_h, pad_w=pad_w, flipped=not shape.flipped)

    def _term(self, axis: int) -> str:
        """One of the coordinates in `summed`."""
        spatial = range(1, len(self.summed))
        return coordinate_of("k", self.summed, [*spatial, 0] if self.sums_channels_last else [0, *spatial], axis)

    def weight_at(self, source: KernelSource, made: str) -> str:
        """The body of a function of `batch`, the group, and `k`: the weight for the group's channel `made`."""
        w = self.work["W"]
        filters, channel = (made, self._term(0)) if self.forward else (self._term(0), made)
        place = [f"(batch * {w.dim[0] // self.groups} + {filters})", channel]
        for axis, taps in enumerate(w.dim[2:], 1):
            flipped = self.op.math_mode == "CONVOLUTION"
            place.append(f"({taps - 1} - {self._term(axis)})" if flipped else self._term(axis))
        return f"return {_element(source, w, place)};"

    def image_at(self, source: KernelSource, pixel: list[str]) -> str:
        """Likewise, the image's element for the result's `pixel`: the number of an image, then a place in it."""
        op, image = self.op, self.image
        place, lines, inside = [pixel[0], f"(batch * {self.takes} + {self._term(0)})"], [], []
        for axis, (stride, dilation, padding) in enumerate(zip(op.stride, op.dilation, op.pre_padding, strict=True), 1):
            # Unsigned, so that a place before the image wraps to beyond its end.
            at, shift, size = f"at{axis}", f"((Index){self._term(axis)} * {dilation} - {padding})", image.dim[axis + 1]
            if self.forward:
                lines.append(f"const Index {at} = {pixel[axis]} * {stride} + {shift};")
                inside.append(f"{at} < {size}")
                place.append(at)
            else:
                lines.append(f"const Index {at} = {pixel[axis]} - {shift};")
                inside.append(f"{at} <= {(size - 1) * stride} && {at} % {stride} == 0")
                place.append(f"{at} / {stride}")
        return " ".join([*lines, f"return {' && '.join(inside)} ? {_element(source, image, place)} : 0;"])

    def product(self) -> Product:
        """For each group, the result's pixels by its channels; or the other way round, if the result lies so."""
        dim = self.work.result.dim
        rank, axes = len(dim), [0, *range(2, len(dim))]
        channels_last = self.writes_channels_last
        pixel, made = "mn" if channels_last else "nm"
        coordinates = [coordinate_of(pixel, dim, axes, axis) for axis in axes]
        w_strides = self.work["W"].stride
        sides = [
            (prod(dim) // dim[1], lambda source: self.image_at(source, coordinates), self.sums_channels_last),
            (self.makes, lambda source: self.weight_at(source, made), self.forward or w_strides[1] != 1),
        ]
        (m, a_at, a_along_k), (n, b_at, b_along_k) = sides if channels_last else sides[::-1]
        along_k = a_along_k, b_along_k

        def position(*indices: str) -> Position:
            pixel, made = indices if channels_last else indices[::-1]
            both = [(tuple(axis - rank for axis in axes), pixel), ((1 - rank,), f"batch * {self.makes} + {made}")]
            return both if channels_last else both[::-1]

        return Product(self.groups, m, n, prod(self.summed), a_at, b_at, along_k, position, self.extent)

    @property
    def is_narrow(self) -> bool:
        return self.makes <= _MOST_NARROW

    def direct(self, count: int) -> Generated:
        """A thread sums a few channels of a group for `count` pixels in a line, which share weights and taps."""
        work, source, result = self.work, KernelSource(), Value(self.work.sum_type)
        program, dim, width = work.epilogue(result), work.result.dim, gcd(self.makes, 4)
        rank = len(dim)
        order = self.image.axis_order
        along = next((axis for axis in order if axis > 1 and dim[axis] > 1), 2)
        count = even_share(dim[along], count)
        shares = tuple(ceil_div(size, {1: width, along: count}.get(axis, 1)) for axis, size in enumerate(dim))
        place = [coordinate_of("thread", shares, order, axis) for axis in range(rank)]
        place[1], place[along] = f"{place[1]} * {width}", f"({place[along]} * {count} + u)"
        pixel = [place[0], *place[2:]]
        live = "true" if dim[along] % count == 0 else f"({place[along]} < {dim[along]})"
        inside = {**dict(enumerate(place)), along: f"({live} ? {place[along]} : 0)"}
        position = [((axis - rank,), inside[axis]) for axis in (0, *range(2, rank), 1)]
        tile = ThreadTile(source, program.domain, position, count, width, live, {result: "sums[u][e]"})
        terms = prod(self.summed)
        launch = source.launch(
            "conv/direct",
            program,
            grid=ceil_div(prod(shares), 128),
            block=128,
            extent=max(terms, self.extent),
            in_place=work.in_place(program),
            sum_type=work.sum_type,
            count=count,
            width=width,
            shares=prod(shares),
            terms=terms,
            makes=self.makes,
            channel=place[1],
            unroll="UNROLL" if terms <= _MOST_UNROLLED else '_Pragma("unroll 4")',
            image_at=self.image_at(source, pixel),
            weight_at=self.weight_at(source, "made"),
            epilogue=tile.run(program.stores),
        )
        return Generated(f"direct {count}x{width} elements", (launch,))


def _element(source: KernelSource, tensor: Tensor, place: list[str]) -> str:
    terms = (f"{index} * {stride}" for index, stride in zip(place, tensor.strides_over(tensor.dim), strict=True))
    return f"widen({source.parameter(tensor)}[{' + '.join(terms)}])"
