"""A forward convolution or a data gradient as filters that slide over an image, element by element."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from cudnn_compile.backends.generated.codegen.index import ALWAYS, Index, coordinate_of
from cudnn_compile.backends.generated.codegen.source import (
    Access,
)
from cudnn_compile.backends.generated.codegen.tile import Position
from cudnn_compile.backends.generated.conv.geometry import Geometry, geometry_of
from cudnn_compile.backends.generated.gemm.contraction import Contraction
from cudnn_compile.backends.generated.gemm.product import Operand, Product, register_product
from cudnn_compile.ir import Shape, Tensor
from cudnn_compile.ops.convolution import ConvDgrad, ConvFprop

_MOST_NARROW = 8  # results a group, up to which a tile of the matrix product would be mostly empty


@dataclass(frozen=True)
class Filtering:
    """Each of a group's `channels_out` of the result sums over the taps and the `channels_in` of the image."""

    work: Contraction

    @property
    def op(self) -> ConvFprop | ConvDgrad:
        op = self.work.node.op
        assert isinstance(op, ConvFprop | ConvDgrad)
        return op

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
    def channels_in(self) -> int:
        return self.image.dim[1] // self.groups

    @property
    def channels_out(self) -> int:
        return self.work.result.dim[1] // self.groups

    @property
    def summed(self) -> Shape:
        """The sizes that the index `k` runs over: the channels in, then the taps."""
        return self.channels_in, *self.work["W"].dim[2:]

    @property
    def writes_channels_last(self) -> bool:
        return self.work.region.having("output")[0].axis_order[-1] == 1

    @property
    def sums_channels_last(self) -> bool:
        """Whether the channels come last in `k`, or the taps: whichever are neighbours in the image."""
        return self.image.stride[1] == 1

    @property
    def is_narrow(self) -> bool:
        return self.channels_out <= _MOST_NARROW

    def as_forward(self) -> Geometry | None:
        """With the image as X. At stride 1, a data gradient is a forward convolution of DY with the filters flipped."""
        shape = geometry_of(self.op, self.image, self.work.result, self.work["W"])
        if self.forward:
            return shape
        if max(self.op.stride) > 1:
            return None
        pad_h, pad_w = (shape.r - 1) * shape.dilate_h - shape.pad_h, (shape.s - 1) * shape.dilate_w - shape.pad_w
        return replace(shape, pad_h=pad_h, pad_w=pad_w, flipped=not shape.flipped)

    def _channel_and_taps(self, k: Index) -> list[Index]:
        spatial = range(1, len(self.summed))
        order = [*spatial, 0] if self.sums_channels_last else [0, *spatial]
        return [coordinate_of(k, self.summed, order, axis) for axis in range(len(self.summed))]

    def weight_at(self, group: Index, channel_out: Index, k: Index) -> Access:
        w = self.work["W"]
        channel_in, *taps = self._channel_and_taps(k)
        if self.op.math_mode == "CONVOLUTION":
            taps = [size - 1 - tap for size, tap in zip(w.dim[2:], taps, strict=True)]
        filter_, channel = (channel_out, channel_in) if self.forward else (channel_in, channel_out)
        return Access.at(w, [group * (w.dim[0] // self.groups) + filter_, channel, *taps])

    def image_at(self, group: Index, pixel: Sequence[Index], k: Index) -> Access:
        """The image's element for the result's `pixel`: the number of an image, then a place in it."""
        op, image = self.op, self.image
        channel, *taps = self._channel_and_taps(k)
        coordinates, inside = [pixel[0], group * self.channels_in + channel], ALWAYS
        axes = zip(pixel[1:], taps, image.dim[2:], op.stride, op.dilation, op.pre_padding, strict=True)
        for place, tap, size, stride, dilation, padding in axes:
            shift = tap * dilation - padding
            if self.forward:
                coordinates.append(place * stride + shift)
            else:
                coordinates.append((place - shift) // stride)
                inside &= ((place - shift) % stride).within(1)
            inside &= coordinates[-1].within(size)
        return Access.at(image, coordinates, inside)


@register_product
def _product(op: ConvFprop | ConvDgrad, work: Contraction) -> Product:
    """For each group, the result's pixels by its channels; or the other way round, if the result lies so."""
    filtering, dim = Filtering(work), work.result.dim
    rank, axes = len(dim), [0, *range(2, len(dim))]
    channels_last = filtering.writes_channels_last

    def image_at(group: Index, pixel: Index, k: Index) -> Access:
        return filtering.image_at(group, [coordinate_of(pixel, dim, axes, axis) for axis in axes], k)

    def position(group: Index, m: Index, n: Index) -> Position:
        pixel, channel = (m, n) if channels_last else (n, m)
        both = [(tuple(axis - rank for axis in axes), pixel), ((1 - rank,), group * filtering.channels_out + channel)]
        return both if channels_last else both[::-1]

    pixels = Operand(prod(dim) // dim[1], image_at, filtering.sums_channels_last)
    filters = Operand(filtering.channels_out, filtering.weight_at, filtering.forward or work["W"].stride[1] != 1)
    a, b = (pixels, filters) if channels_last else (filters, pixels)
    return Product(filtering.groups, a, b, prod(filtering.summed), position)
