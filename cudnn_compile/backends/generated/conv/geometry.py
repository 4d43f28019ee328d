"""The sizes of a convolution over one or two spatial axes, by name."""

from dataclasses import asdict, dataclass

from cudnn_compile.backends.generated.codegen.source import filled
from cudnn_compile.ir import Tensor
from cudnn_compile.ops.convolution import Convolution
from cudnn_compile.sizes import gcd, typical, with_each_size


@dataclass(frozen=True)
class Geometry:
    """X is images by c by h by w, DY images by k by p by q, and the filter r by s. One spatial axis counts as w."""

    images: int
    c: int
    h: int
    w: int
    k: int
    p: int
    q: int
    r: int
    s: int
    stride_h: int
    stride_w: int
    dilate_h: int
    dilate_w: int
    pad_h: int
    pad_w: int
    x_image: int
    x_channel: int
    x_row: int
    x_column: int
    dy_image: int
    dy_channel: int
    dy_row: int
    dy_column: int
    flipped: bool

    def declarations(self) -> str:
        """The same as constants of a kernel."""
        return filled("conv/geometry.cuh", **asdict(self), window=self.window)

    @property
    def typical(self) -> "Geometry":
        """With numbers in place of the sizes that vary, for choosing tiles."""
        return with_each_size(self, typical)

    @property
    def window(self) -> int:
        """The rows of DY that one row of X meets."""
        return (self.r - 1) * self.dilate_h // self.stride_h + 1

    def reach(self, tall: int) -> int:
        """The rows of X under `tall` rows of DY."""
        return (tall - 1) * self.stride_h + (self.r - 1) * self.dilate_h + 1

    def span(self, wide: int) -> int:
        """The columns of X under `wide` columns of DY."""
        return (wide - 1) * self.stride_w + (self.s - 1) * self.dilate_w + 1


def geometry_of(op: Convolution, x: Tensor, dy: Tensor, filters: Tensor) -> Geometry:
    def plane(values: tuple[int, ...], filler: int) -> tuple[int, int]:
        """The values for the rows and the columns."""
        return (filler, *values)[-2], values[-1]

    x_strides, dy_strides = x.strides_over(x.dim), dy.strides_over(dy.dim)
    return Geometry(
        x.dim[0],
        x.dim[1],
        *plane(x.dim[2:], 1),
        dy.dim[1],
        *plane(dy.dim[2:], 1),
        *plane(filters.dim[2:], 1),
        *plane(op.stride, 1),
        *plane(op.dilation, 1),
        *plane(op.pre_padding, 0),
        x_strides[0],
        x_strides[1],
        *plane(x_strides[2:], 0),
        dy_strides[0],
        dy_strides[1],
        *plane(dy_strides[2:], 0),
        flipped=op.math_mode == "CONVOLUTION",
    )


def is_aligned(tensor: Tensor, width: int) -> bool:
    """Whether each pixel's channels start at a multiple of `width` elements."""
    images, _, *spatial = tensor.strides_over(tensor.dim)
    return tensor.alignment >= min(16, width * tensor.dtype.size) and gcd(images, *spatial) % width == 0
