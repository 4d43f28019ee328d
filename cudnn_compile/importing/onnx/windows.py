"""Convolution and pooling."""

import math
from collections.abc import Sequence
from typing import Any

from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import layers, reductions
from cudnn_compile.importing.onnx.calls import Call, converts
from cudnn_compile.importing.values import Refused, Value

# Whether `auto_pad` keeps the size, up to the stride.
_SAME = {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}


@converts("Conv")
def convolution(call: Call, x: Value, w: Value, bias: Value | None = None) -> Value:
    if x.dim[1] != w.dim[1] * call["group"]:
        raise Refused(f"{call['group']} groups of {w.dim[1]} channels are not the input's {x.dim[1]}")
    return layers.conv(x, w, bias, **_geometry(call, x, w.dim[2:]))


@converts("ConvTranspose")
def transposed_convolution(call: Call, x: Value, w: Value, bias: Value | None = None) -> Value:
    geometry = _geometry(call, x, w.dim[2:])
    extra = call["output_padding"] or [0] * (x.rank - 2)
    if call["output_shape"] or call.choice("auto_pad", _SAME):
        stride, spans = geometry["stride"], _spans(w.dim[2:], geometry["dilation"])
        wanted = call["output_shape"] or [size * step for size, step in zip(x.dim[2:], stride, strict=True)]
        totals = [
            step * (size - 1) + more + span - result
            for size, step, more, span, result in zip(x.dim[2:], stride, extra, spans, wanted, strict=True)
        ]
        extra = [more - min(total, 0) for more, total in zip(extra, totals, strict=True)]
        geometry |= _halved(call, totals)
    return layers.conv_transpose(x, w, bias, **geometry, output_padding=extra, groups=call["group"])


@converts("MaxPool")
def max_pool(call: Call, x: Value) -> Value:
    if call.wants(1):
        raise Refused("the output `Indices` is not supported")
    return layers.pool("max", x, call["kernel_shape"], **_pooling(call, x))


@converts("AveragePool")
def average_pool(call: Call, x: Value) -> Value:
    count_padding, window, geometry = bool(call["count_include_pad"]), call["kernel_shape"], _pooling(call, x)
    y = layers.pool("average", x, window, **geometry, count_padding=count_padding)
    if count_padding and geometry["ceil_mode"] and set(geometry["dilation"]) != {1}:
        whole_windows = layers.pool("average", x, window, **_geometry(call, x, window))
        if whole_windows.dim != y.dim:
            raise Refused(
                "ONNX and onnxruntime disagree on what `count_include_pad` counts in a dilated, partial window"
            )
    return y


@converts("LpPool")
def norm_pool(call: Call, x: Value) -> Value:
    if call["ceil_mode"]:
        raise Refused("`ceil_mode` is not supported")
    window = call["kernel_shape"]
    mean = layers.pool("average", _powers(x, call["p"]), window, **_pooling(call, x), count_padding=True)
    return ew.cast(ew.power(ew.mul(mean, math.prod(window)), 1 / call["p"]), x.dtype)


@converts("GlobalAveragePool")
def global_average_pool(_call: Call, x: Value) -> Value:
    return reductions.reduce("AVG", x, range(2, x.rank), True)


@converts("GlobalMaxPool")
def global_max_pool(_call: Call, x: Value) -> Value:
    return reductions.reduce("MAX", x, range(2, x.rank), True)


@converts("GlobalLpPool")
def global_norm_pool(call: Call, x: Value) -> Value:
    return ew.cast(
        ew.power(reductions.reduce("ADD", _powers(x, call["p"]), range(2, x.rank), True), 1 / call["p"]), x.dtype
    )


def _powers(x: Value, exponent: float) -> Value:
    return ew.power(ew.pointwise("ABS", ew.widened(x)), exponent)


def _pooling(call: Call, x: Value) -> dict[str, Any]:
    # With `auto_pad`, the result's size does not depend on `ceil_mode`.
    ceil_mode = bool(call["ceil_mode"]) and call["auto_pad"] == "NOTSET"
    return _geometry(call, x, call["kernel_shape"]) | {"ceil_mode": ceil_mode}


def _geometry(call: Call, x: Value, window: Sequence[int]) -> dict[str, Any]:
    """The stride, dilation and padding, as `layers` takes them."""
    axes = len(window)
    stride, dilation = call["strides"] or [1] * axes, call["dilations"] or [1] * axes
    pads = call["pads"] if call["pads"] and call["auto_pad"] == "NOTSET" else [0] * 2 * axes
    geometry = {"stride": stride, "dilation": dilation, "before": pads[:axes], "after": pads[axes:]}
    if call.choice("auto_pad", _SAME):
        lengths = zip(x.dim[2:], stride, _spans(window, dilation), strict=True)
        geometry |= _halved(call, [(size - 1) // step * step + span - size for size, step, span in lengths])
    return geometry


def _spans(window: Sequence[int], dilation: Sequence[int]) -> list[int]:
    return [(size - 1) * spacing + 1 for size, spacing in zip(window, dilation, strict=True)]


def _halved(call: Call, totals: Sequence[int]) -> dict[str, list[int]]:
    """Each axis's padding on its two sides. SAME_UPPER puts an odd element at the end."""
    less = [max(total, 0) // 2 for total in totals]
    more = [max(total + 1, 0) // 2 for total in totals]
    return {"before": less, "after": more} if call["auto_pad"] == "SAME_UPPER" else {"before": more, "after": less}
