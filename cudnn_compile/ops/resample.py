"""RESAMPLE, and RESAMPLE_BWD for its pooling modes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from math import isfinite, prod
from typing import Annotated, Any, ClassVar, Literal, Self

from cudnn_compile.codes import Code
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Node, Shape, Tensor
from cudnn_compile.ops.base import FixedAxes, Inference, Port, Result, Use
from cudnn_compile.ops.indexed import Indexed, expect_positions, kept_type
from cudnn_compile.ops.reduction import Reduction
from cudnn_compile.ops.shapes import packed_like
from cudnn_compile.ops.windows import (
    LARGEST_DENOMINATOR,
    Pooling,
    Reals,
    Sampling,
    as_fraction,
    as_number,
    window_count,
)

PoolingMode = Literal["MAXPOOL", "AVGPOOL_INCLUDE_PADDING", "AVGPOOL_EXCLUDE_PADDING"]
Mode = Literal[PoolingMode, "NEAREST", "BILINEAR"]

GEOMETRY = ("window", "stride", "pre_padding", "post_padding")
# The one upsampling that cuDNN runs. cudnn-frontend's JSON keeps only the numerators.
DOUBLING = dict(zip(GEOMETRY, (2, 0.5, 0.5, 1), strict=True))
_LARGEST = 2**30  # of a window, a stride or a padding
_HALF = Fraction(1, 2)
_PADDING = Annotated[Reals, "Sets both paddings."]


@dataclass(frozen=True)
class Windowed(Indexed):
    """Windows that slide over the spatial axes of an image: the X of RESAMPLE, or the DX of its gradient."""

    position_ports = ("Index",)

    resample_mode: Annotated[Mode, "How the pixels of a window make one. BILINEAR is linear along every spatial axis."]
    padding_mode: Annotated[
        Literal["ZERO_PAD", "NEG_INF_PAD", "EDGE_VAL_PAD"] | None,
        "What the padding holds. By default NEG_INF_PAD for MAXPOOL, ZERO_PAD for averages, and else EDGE_VAL_PAD.",
        ("ZERO_PAD", "NEG_INF_PAD", "EDGE_VAL_PAD"),
    ] = None
    window: Annotated[Reals, "Its size along each spatial axis. For pooling, by default the whole image."] = ()
    stride: Annotated[Reals, "The window's step along each spatial axis; by default its size."] = ()
    pre_padding: Annotated[Reals, "Pixels before each spatial axis; 0 by default."] = ()
    post_padding: Annotated[Reals, "Pixels after each spatial axis; 0 by default."] = ()

    @property
    def is_pooling(self) -> bool:
        return self.resample_mode not in ("NEAREST", "BILINEAR")

    @property
    def is_costly(self) -> bool:
        return self.resample_mode != "NEAREST"

    @property
    def index_type(self) -> DType:
        return DType.INT8 if prod(self.window) <= 128 else DType.INT32

    def locates_maxima(self, node: Node) -> bool:
        """Whether the node finds where in X the maxima are: to write an Index, or for want of one."""
        lacks_index = "DY" in node.inputs and "Index" not in node.inputs
        return self.resample_mode == "MAXPOOL" and (lacks_index or "Index" in node.outputs)

    def result_size(self, image: Shape) -> Shape:
        """The number of windows along each spatial axis of an image with these dims."""
        geometry = (map(as_fraction, getattr(self, key)) for key in GEOMETRY)
        axes = zip(image[2:], *geometry, strict=True)
        return tuple(window_count(size, window, stride, pre + post) for size, window, stride, pre, post in axes)

    def poolings(self, image: Shape) -> list[Pooling]:
        """The stride of a lone window is its size."""
        axes = zip(image[2:], self.result_size(image), self.window, self.stride, self.pre_padding, strict=True)
        return [
            Pooling(size, count, int(taps), int(stride if count > 1 else taps), int(pre))
            for size, count, taps, stride, pre in axes
        ]

    def samplings(self, image: Shape) -> list[Sampling]:
        """Each window's centre. For NEAREST it is half a pixel further, so that rounding down gives the nearest."""
        shift = 0 if self.resample_mode == "NEAREST" else _HALF
        geometry = (map(as_fraction, each) for each in (self.window, self.stride, self.pre_padding))
        return [
            Sampling.of(size, count, stride, window / 2 - pre - shift)
            for size, count, window, stride, pre in zip(image[2:], self.result_size(image), *geometry, strict=True)
        ]

    def fixed_axes(self, use: Use) -> Iterable[FixedAxes]:
        follows_pixels = "size" in use.given or (self.is_pooling and not self.window)
        meaning = "the pixels that `size`, or a window of the whole image, is made for"
        return [FixedAxes(port, slice(2, None), meaning) for port in use.names if follows_pixels]

    def terms(self) -> int:
        """The most terms that make up an element of the result."""
        if self.is_pooling:
            return 1 if self.only_selects else int(prod(self.window))
        return 1 if self.only_selects else 2 ** len(self.window)

    def check(self, use: Use) -> None:
        for key in (*GEOMETRY, "padding"):
            if problem := self._problem_with(key, use.given.get(key, ())):
                use.fault(Code.INVALID_VALUE, key, f"`{key}` is {_shown(use.given[key])}, but {problem}")
        if use.given.get("padding") and (self.pre_padding or self.post_padding):
            message = "`padding` sets both `pre_padding` and `post_padding`, so neither may stand beside it"
            use.fault(Code.CONFLICTING_KEYS, "padding", message)
        if "Index" in use.names and self.resample_mode != "MAXPOOL":
            use.fault(
                Code.CONFLICTING_KEYS, "Index", f"only MAXPOOL has an Index, and the mode is {self.resample_mode}"
            )

    def _problem_with(self, key: str, numbers: Reals) -> str | None:
        if not all(isfinite(number) and abs(number) <= _LARGEST for number in numbers):
            return f"is over the limit of {_LARGEST}"
        if "padding" not in key and min(map(as_fraction, numbers), default=1) <= 0:
            return "must be above 0"
        if self.is_pooling and not all(number >= 0 and number == int(number) for number in numbers):
            return "pooling takes whole numbers, and no negative ones"
        if any(abs(as_fraction(number) - Fraction(number)) > abs(number) * 2**-48 for number in numbers):
            return f"must be ratios such as `1 / 3`, with denominators up to {LARGEST_DENOMINATOR}"
        return None

    def _completed(self, use: Use, image: Shape, subject: str) -> Self | None:
        """This op with every default filled in for an image of these dims; or None after a fault."""
        spatial = len(image) - 2
        if not 1 <= spatial <= 3:
            use.fault(Code.SHAPE_MISMATCH, None, f"{subject} must be [N, C] and one to three spatial axes")
            return None
        for key in (*GEOMETRY, "padding", "size"):
            if (numbers := use.given.get(key)) and len(numbers) != spatial:
                message = f"`{key}` is {_shown(numbers)}, but needs {spatial}: one for each spatial axis of {subject}"
                use.fault(Code.SHAPE_MISMATCH, key, message)
                return None
        padding = use.given.get("padding") or (0,) * spatial
        usual_window = image[2:] if self.is_pooling else (1 if self.resample_mode == "NEAREST" else 2,) * spatial
        window = self.window or usual_window
        geometry = window, self.stride or window, self.pre_padding or padding, self.post_padding or padding
        exact: list[Any] = [tuple(as_number(as_fraction(number)) for number in each) for each in geometry]
        usual_padding: Any = "ZERO_PAD" if self.is_pooling else "EDGE_VAL_PAD"
        mode = self.padding_mode or ("NEG_INF_PAD" if self.resample_mode == "MAXPOOL" else usual_padding)
        op = replace(self, padding_mode=mode, **dict(zip(GEOMETRY, exact, strict=True)))
        op._check_geometry(use, image, subject)
        return None if use.failed else op

    def _check_geometry(self, use: Use, image: Shape, subject: str) -> None:
        window, pre, post = _shown(self.window), _shown(self.pre_padding), _shown(self.post_padding)
        paddings = list(zip(self.window, self.pre_padding, self.post_padding, strict=True))
        if min(self.result_size(image)) < 1:
            message = f"the window {window} is larger than {subject} with padding {pre} and {post}"
            use.fault(Code.SHAPE_MISMATCH, "window", message)
        elif self.is_pooling and any(max(before, after) >= taps for taps, before, after in paddings):
            message = f"the padding {pre} and {post} must be less than the window {window}, so that each has a pixel"
            use.fault(Code.INVALID_VALUE, "window", message)
        elif prod(self.window) > _LARGEST:
            use.fault(Code.LIMIT, "window", f"the window {window} is over the limit of {_LARGEST} pixels")
        if not self.is_pooling and any(a.count * a.step + abs(a.start) >= 2**62 for a in self.samplings(image)):
            message = "the stride and the padding have so fine a common denominator that positions overflow 64 bits"
            use.fault(Code.LIMIT, "stride", message)
        adds_padding = self.resample_mode == "AVGPOOL_INCLUDE_PADDING" and any(self.pre_padding + self.post_padding)
        if self.padding_mode == "NEG_INF_PAD" and (adds_padding or not self.is_pooling):
            message = f"NEG_INF_PAD would make the edges of a {self.resample_mode} infinite"
            use.fault(Code.CONFLICTING_KEYS, "padding_mode", message, "use ZERO_PAD or EDGE_VAL_PAD")


def _shown(numbers: Reals) -> str:
    return f"[{', '.join(f'{number:.10g}' for number in numbers)}]"


@dataclass(frozen=True)
class Resample(Windowed):
    """Pooling or interpolation over one to three spatial axes. [Indexing](indexing.md#resample) has the details."""

    tag = "RESAMPLE"
    input_ports = (Port("X", "The image, [N, C, spatial...]."),)
    output_ports = (
        Port("Y", "[N, C, windows...], in X's axis order. MAXPOOL and NEAREST keep the type, as views do."),
        Port(
            "Index",
            "For MAXPOOL: the row-major position of the first maximum within its window. INT8 if that holds it.",
            optional=True,
        ),
    )
    shorthands: ClassVar[Mapping[str, object]] = {
        "padding": _PADDING,
        "size": Annotated[Shape, "For NEAREST and BILINEAR: Y's spatial sizes. It sets the rest as `F.interpolate`."],
        "align_corners": Annotated[bool, "With `size` and BILINEAR: the first and last pixels of X and Y coincide."],
        "generate_index": Annotated[bool, "Whether Index is connected."],
    }

    @classmethod
    def from_frontend(cls, node: dict[Any, Any], tensors: Mapping[str, dict[Any, Any]]) -> None:
        for port in ("Y", "Index"):
            if port in tensors and "stride" not in tensors[port]:
                tensors[port]["layout"] = "channels_last"
        x, y = (tensors.get(port, {}).get("dim") for port in "XY")
        if node.get("resample_mode") == "BILINEAR" and isinstance(x, list) and isinstance(y, list):
            spatial = len(x) - 2
            has_numerators = all(node.get(key) == [max(1, number)] * spatial for key, number in DOUBLING.items())
            if has_numerators and all(type(size) is int for size in x) and y[2:] == [2 * size for size in x[2:]]:
                node |= {key: [number] * spatial for key, number in DOUBLING.items()}

    @property
    def only_selects(self) -> bool:
        return self.resample_mode in ("MAXPOOL", "NEAREST")

    def exact_operands(self, use: Use) -> Sequence[Tensor] | None:
        return super().exact_operands(use) if self.only_selects else None

    def check(self, use: Use) -> None:
        super().check(use)
        given, has_index = use.given, "Index" in use.outputs
        if self.resample_mode == "MAXPOOL" and given.get("generate_index", has_index) != has_index:
            message = (
                f"`generate_index` is {str(not has_index).lower()}, but Index is {'not ' * (not has_index)}connected"
            )
            use.fault(Code.CONFLICTING_KEYS, "generate_index", message)
        if "size" in given and (self.is_pooling or any(key in given for key in (*GEOMETRY, "padding"))):
            message = "`size` is for NEAREST and BILINEAR, in place of the window, the stride and the padding"
            use.fault(Code.CONFLICTING_KEYS, "size", message)
        elif not all(1 <= size <= LARGEST_DENOMINATOR // 2 for size in given.get("size", ())):
            message = f"`size` is {list(given['size'])}, but each must be from 1 to {LARGEST_DENOMINATOR // 2}"
            use.fault(Code.INVALID_VALUE, "size", message)
        elif not (self.is_pooling or self.stride or given.get("size")):
            use.fault(Code.MISSING_KEY, None, f"{self.resample_mode} needs `size`, or else `stride`")
        if given.get("align_corners") and not (given.get("size") and self.resample_mode == "BILINEAR"):
            use.fault(Code.CONFLICTING_KEYS, "align_corners", "`align_corners` is for BILINEAR with `size`")

    def resized(self, image: Shape, size: Shape, *, align_corners: bool) -> Self:
        """The geometry that takes its samples where PyTorch's `interpolate` does."""
        window, axes = Fraction(1 if self.resample_mode == "NEAREST" else 2), []
        for old, new in zip(image[2:], size, strict=True):
            if align_corners:
                stride, pre = Fraction(old - 1, new - 1) if min(old, new) > 1 else Fraction(1), _HALF
            else:
                stride = Fraction(old, new)
                pre = _HALF if self.resample_mode == "NEAREST" else 1 - stride / 2
            axes.append([as_number(each) for each in (window, stride, pre, (new - 1) * stride + window - old - pre)])
        geometry: dict[str, Any] = dict(zip(GEOMETRY, zip(*axes, strict=True), strict=True))
        return replace(self, **geometry)

    def infer(self, use: Use) -> Inference | None:
        x, size, sized = use.inputs["X"], use.given.get("size"), self
        if size and len(size) == len(x.dim) - 2:
            sized = self.resized(x.dim, size, align_corners=use.given.get("align_corners", False))
        if (op := sized._completed(use, x.dim, use.show("X"))) is None:
            return None
        dim = (*x.dim[:2], *op.result_size(x.dim))
        stride = packed_like(x, dim)
        if op.only_selects:
            return op, {"Y": Result(dim, stride, kept_type(use)), "Index": Result(dim, stride, op.index_type)}
        return op, {"Y": Result(dim, stride)}


@dataclass(frozen=True)
class GlobalPooling(Reduction):
    """A RESAMPLE whose one window is the whole image. Generated kernels take it as the reduction that it is."""

    pooling: Resample | None = None


@dataclass(frozen=True)
class ResampleBwd(Windowed):
    """The gradient of a pooling RESAMPLE, with the same attributes, with respect to its X."""

    tag = "RESAMPLE_BWD"
    indexed_ports = ("DY", "Index", "X")
    input_ports = (
        Port("DY", "The gradient of Y, [N, C, windows...]."),
        Port("Index", "For MAXPOOL: as RESAMPLE wrote it.", True, DType.INT8, like="DY", data="integers"),
        Port("X", "RESAMPLE's X. It gives DX its dims, and MAXPOOL without Index finds the maxima in it.", True),
    )
    output_ports = (Port("DX", "[N, C, spatial...], in DY's axis order. Without X, its `dim` must be declared."),)
    shorthands: ClassVar[Mapping[str, object]] = {"padding": _PADDING}

    resample_mode: Annotated[PoolingMode, "As RESAMPLE's."]

    @property
    def only_selects(self) -> bool:
        return False

    def exact_operands(self, use: Use) -> None:
        return None

    def check(self, use: Use) -> None:
        super().check(use)
        if "X" not in use.names and (dx := use.outputs["DX"]).dim is None:
            help = f"add `{dx.name}: {{dim: [N, C, spatial sizes...]}}` under `tensors`, or connect X"
            use.fault(Code.MISSING_DIM, "DX", f"DX `{dx.name}` needs a `dim`: it cannot be inferred", help)
        if self.resample_mode == "MAXPOOL" and use.names.keys().isdisjoint(("Index", "X")):
            use.fault(Code.MISSING_PORT, None, "the gradient of MAXPOOL needs Index or X")

    def infer(self, use: Use) -> Inference | None:
        dy, dx = use.inputs["DY"], use.outputs["DX"]
        image = use.inputs["X"].dim if "X" in use.inputs else dx.dim or ()
        subject = use.show("X") if "X" in use.inputs else f"DX `{dx.name}` {list(image)}"
        if (op := self._completed(use, image, subject)) is None:
            return None
        use.expect_dim("DY", (*image[:2], *op.result_size(image)), f"which pooling {subject} gives")
        if "Index" in use.inputs:
            use.expect_dim("Index", dy.dim, "as DY is")
            expect_positions(use, "Index")
            if (dtype := use.inputs["Index"].dtype).largest < prod(op.window) - 1:
                message = f"{use.show('Index')} is {dtype}, which cannot number a window of {prod(op.window)} pixels"
                use.fault(Code.TYPE_MISMATCH, "Index", message, "give it `data_type: INT32`")
        return None if use.failed else (op, {"DX": Result(image, packed_like(dy, image))})
