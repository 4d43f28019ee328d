"""Convolutions, pooling and interpolation of [N, C, spatial...]. A list has an integer for each spatial axis."""

from collections.abc import Sequence
from typing import Any

from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing.reductions import reduce
from cudnn_compile.importing.sizes import happen_equal, whole
from cudnn_compile.importing.values import Refused, Value, node
from cudnn_compile.importing.views import common_type, concatenate, pad, reshape, slice_axis

Sizes = Sequence[int] | None


def _per_axis(x: Value, given: Sizes, default: int) -> list[int]:
    sizes = [default] * (x.rank - 2) if given is None else [whole(each) for each in given]
    if len(sizes) != x.rank - 2 or not sizes:
        raise Refused(f"{sizes} does not have a size for each spatial axis of {list(x.dim)}")
    return sizes


def _geometry(x: Value, stride: Sizes, before: Sizes, after: Sizes, dilation: Sizes) -> list[list[int]]:
    steps, spacing = _per_axis(x, stride, 1), _per_axis(x, dilation, 1)
    if min(*steps, *spacing) < 1:
        raise Refused("strides and dilations must be 1 or more")
    return [steps, _per_axis(x, before, 0), _per_axis(x, after, 0), spacing]


def conv_attributes(stride: list[int], before: list[int], after: list[int], dilation: list[int]) -> dict[str, Any]:
    """Those that are not a convolution's defaults."""
    padding = {"padding": before} if before == after else {"pre_padding": before, "post_padding": after}
    steps = {key: sizes for key, sizes in (("stride", stride), ("dilation", dilation)) if set(sizes) != {1}}
    return {**steps, **{key: sizes for key, sizes in padding.items() if any(sizes)}}


def per_channel(vector: Value, x: Value) -> Value:
    """`vector` as [1, C, 1, ...], with x's rank."""
    return reshape(vector, (1, -1, *(1,) * (x.rank - 2)))


def _with_bias(y: Value, bias: Value | None) -> Value:
    return y if bias is None else ew.add(y, per_channel(bias, y))


def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    stride: Sizes = None,
    before: Sizes = None,
    after: Sizes = None,
    dilation: Sizes = None,
    allow_tf32: bool | None = None,
) -> Value:
    """`w` is [K, C / groups, filter...]."""
    attributes = conv_attributes(*_geometry(x, stride, before, after, dilation))
    results = {"Y": common_type([x, w])}
    return _with_bias(node("CONV_FPROP", {"X": x, "W": w}, results, **attributes, allow_tf32=allow_tf32)[0], bias)


def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    stride: Sizes = None,
    before: Sizes = None,
    after: Sizes = None,
    dilation: Sizes = None,
    output_padding: Sizes = None,
    groups: int = 1,
    allow_tf32: bool | None = None,
) -> Value:
    """`w` is [C, K / groups, filter...]. `before` and `after` crop the result, and `output_padding` lengthens it."""
    stride, before, after, dilation = _geometry(x, stride, before, after, dilation)
    after = [crop - added for crop, added in zip(after, _per_axis(x, output_padding, 0), strict=True)]
    # The node crops. What lengthens the result is padding of zeros.
    crops = [[max(0, amount) for amount in side] for side in (before, after)]
    zeros = [[0, 0, *(max(0, -amount) for amount in side)] for side in (before, after)]
    axes = zip(x.dim[2:], _per_axis(x, w.dim[2:], 1), stride, dilation, *crops, strict=True)
    sizes = [(size - 1) * step + (taps - 1) * gap + 1 - low - high for size, taps, step, gap, low, high in axes]
    (y,) = node(
        "CONV_DGRAD",
        {"DY": x, "W": w},
        {"DX": common_type([x, w])},
        declared_dim=(x.dim[0], w.dim[1] * groups, *sizes),
        **conv_attributes(stride, crops[0], crops[1], dilation),
        allow_tf32=allow_tf32,
    )
    return _with_bias(pad(y, zeros[0], zeros[1]), bias)


def pool(
    kind: str,
    x: Value,
    window: Sequence[int],
    *,
    stride: Sizes = None,
    before: Sizes = None,
    after: Sizes = None,
    dilation: Sizes = None,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Value:
    """`kind` is `max` or `average`. `ceil_mode` adds a last, partial window, unless it would start in the padding."""
    stride, before, after, dilation = _geometry(x, stride, before, after, dilation)
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(_per_axis(x, window, 1), dilation, strict=True)]
    overhang = []
    for size, span, step, low, high in zip(x.dim[2:], spans, stride, before, after, strict=True):
        missing = -(size + low + high - span) % step
        overhang.append(missing if ceil_mode and high + missing < span else 0)
    is_dilated = set(dilation) != {1}
    if kind == "average" and count_padding and (any(overhang) or is_dilated):  # the overhang never counts
        x, before, after = pad(x, [0, 0, *before], [0, 0, *after]), [0] * len(spans), [0] * len(spans)
        count_padding = False
    after = [high + more for high, more in zip(after, overhang, strict=True)]
    if is_dilated:
        return _dilated_pool(kind, x, spans, stride, before, after, dilation)
    mode = "MAXPOOL" if kind == "max" else f"AVGPOOL_{'INCLUDE' if count_padding else 'EXCLUDE'}_PADDING"
    attributes: dict[str, Any] = {"window": spans, "stride": stride, "pre_padding": before, "post_padding": after}
    return node("RESAMPLE", {"X": x}, {"Y": x.dtype}, resample_mode=mode, **attributes)[0]


def _dilated_pool(
    kind: str, x: Value, spans: list[int], stride: list[int], before: list[int], after: list[int], dilation: list[int]
) -> Value:
    """RESAMPLE has no dilation, so each axis in turn combines one slice for each tap."""

    def combined(image: Value, mode: str, padding: float) -> Value:
        image = pad(image, [0, 0, *before], [0, 0, *after], value=padding)
        for axis, (span, step, gap) in enumerate(zip(spans, stride, dilation, strict=True), 2):
            starts = image.dim[axis] - span + 1
            if starts < 1:
                raise Refused("the window is larger than the padded image")
            image, *taps = (slice_axis(image, axis, tap, tap + starts, step) for tap in range(0, span, gap))
            for tap in taps:
                image = ew.pointwise(mode, image, tap)
        return image

    if not x.dtype.is_float:
        raise Refused(f"dilated pooling takes floats, not {x.dtype}")
    if kind == "max":
        return combined(x, "MAX", float("-inf"))
    wide = ew.widened(x)
    counts = combined(ew.full((1, 1, *x.dim[2:]), 1, wide.dtype), "ADD", 0)
    return ew.cast(ew.div(combined(wide, "ADD", 0), counts), x.dtype)


def adaptive_pool(kind: str, x: Value, size: Sequence[int]) -> Value:
    """As PyTorch's adaptive pooling."""
    counts, mode = _per_axis(x, size, 1), "MAX" if kind == "max" else "AVG"
    if set(counts) == {1}:
        return reduce(mode, x, range(2, x.rank), keepdims=True)
    if min(counts) < 1:
        raise Refused("adaptive pooling needs sizes of 1 or more")
    if all(happen_equal(length % count, 0) for length, count in zip(x.dim[2:], counts, strict=True)):
        window = [length // count for length, count in zip(x.dim[2:], counts, strict=True)]
        return pool(kind, x, window, stride=window)
    for axis, count in enumerate(counts, 2):
        length = x.dim[axis]
        windows = [slice_axis(x, axis, i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
        x = concatenate([reduce(mode, each, [axis], keepdims=True) for each in windows], axis)
    return x


def resize(x: Value, size: Sequence[int], mode: str, align_corners: bool = False) -> Value:
    """As `F.interpolate` with `size`. `mode` is `nearest` or `linear`."""
    if mode not in ("nearest", "linear"):
        raise Refused(f"interpolation of mode {mode} is not supported")
    name = "NEAREST" if mode == "nearest" else "BILINEAR"
    corners = align_corners or None
    return node("RESAMPLE", {"X": x}, {"Y": x.dtype}, resample_mode=name, size=size, align_corners=corners)[0]
