"""A depthwise convolution, forward or backward, as a filter that slides along the rows and the columns of an image."""

from dataclasses import dataclass
from math import prod

from cudnn_compile.backends.generated.codegen.index import ZERO, Index
from cudnn_compile.backends.generated.codegen.source import Access, template
from cudnn_compile.backends.generated.codegen.tile import Position
from cudnn_compile.backends.generated.conv.filtering import Filtering
from cudnn_compile.ir import Tensor
from cudnn_compile.rounding import ceil_div


@dataclass(frozen=True)
class Slide:
    """Element i of the image and tap t make a term of result o where i * up = o * down + t * dilation - padding.

    The stride is `down` in a forward convolution, and `up` in a data gradient, whose taps count from the last.
    """

    axis: int | None = None  # of the tensors, if they have it
    image: int = 1
    result: int = 1
    taps: int = 1
    up: int = 1
    down: int = 1
    dilation: int = 1
    padding: int = 0

    @classmethod
    def along(cls, axis: int, filtering: Filtering) -> "Slide":
        op, work = filtering.op, filtering.work
        stride, dilation, padding = (each[axis - 2] for each in (op.stride, op.dilation, op.pre_padding))
        image, result, taps = (tensor.dim[axis] for tensor in (filtering.image, work.result, work["W"]))
        if filtering.forward:
            return cls(axis, image, result, taps, 1, stride, dilation, padding)
        return cls(axis, image, result, taps, stride, 1, dilation, (taps - 1) * dilation - padding)

    @property
    def first(self) -> int:
        """The first element that result 0 may meet. It is negative in the padding."""
        return ceil_div(-self.padding, self.up)

    @property
    def _phase(self) -> int:
        return self.first * self.up + self.padding

    def span(self, results: int) -> int:
        """The elements under a run of results that starts at a multiple of `up`."""
        return max(1, ((results - 1) * self.down + (self.taps - 1) * self.dilation - self._phase) // self.up + 1)

    @property
    def lag(self) -> int:
        """A step takes `down` elements and finishes `up` results: those whose first terms came so many steps before."""
        return ceil_div(self.span(self.up), self.down) - 1

    def stride_in(self, tensor: Tensor) -> int:
        return 0 if self.axis is None else tensor.strides_over(tensor.dim)[self.axis]

    def declaration(self, name: str) -> str:
        settings = self.taps, self.up, self.down, self.dilation, self.first, self._phase
        return (
            f"struct {name} : Slide<{', '.join(map(str, settings))}> {{\n"
            f"  static INLINE int elements() {{ return {self.image}; }}\n"
            f"  static INLINE int results() {{ return {self.result}; }}\n}};\n"
        )


@dataclass(frozen=True)
class Depthwise:
    """A convolution with one channel a group, on one or two spatial axes."""

    filtering: Filtering
    rows: Slide
    columns: Slide

    @classmethod
    def of(cls, filtering: Filtering) -> "Depthwise | None":
        """A lone axis counts as the rows if the channels come last, and otherwise as the columns."""
        work, image = filtering.work, filtering.image
        is_short = filtering.op.longest_padded(work[filtering.op.roles.x].dim) < 2**29
        is_float = work.sum_type == "float" and image.dtype.is_float and image.dtype.size <= 4
        if filtering.channels_in * filtering.channels_out > 1 or len(image.dim) > 4 or not (is_short and is_float):
            return None
        slides = [Slide.along(axis, filtering) for axis in range(2, len(image.dim))]
        if len(slides) == 1:
            slides.insert(int(filtering.sums_channels_last), Slide())
        return cls(filtering, *slides)

    @property
    def images(self) -> int:
        return self.filtering.image.dim[0]

    @property
    def channels(self) -> int:
        return self.filtering.groups

    @property
    def taps(self) -> int:
        return prod(self.filtering.summed)

    def declarations(self) -> str:
        return template("conv/slides.cuh") + self.rows.declaration("Rows") + self.columns.declaration("Columns")

    def weight_at(self, channel: Index, tap: Index) -> Access:
        """The taps are in row-major order, as the slides count them."""
        return self.filtering.weight_at(channel, ZERO, tap if self.filtering.forward else self.taps - 1 - tap)

    def pixel(self, image: Index, row: Index, column: Index) -> Position:
        """In the result, but for the channel."""
        rank, places = len(self.filtering.image.dim), ((self.rows.axis, row), (self.columns.axis, column))
        return [((axis - rank,), index) for axis, index in ((0, image), *places) if axis is not None]

    def channel(self, number: Index) -> Position:
        return [((1 - len(self.filtering.image.dim),), number)]
