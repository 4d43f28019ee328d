"""Converters of convolutions and their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import layers, reductions, views
from cudnn_compile.importing.aten.calls import Call, Ints, converts, per_axis
from cudnn_compile.importing.convolutions import conv_attributes
from cudnn_compile.importing.values import Value, node


def _own_tf32(x: Value) -> bool | None:
    """By default PyTorch allows TF32 in convolutions but not in other products, which the graph's option cannot say."""
    settings = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    return True if x.dtype is DType.FLOAT and settings[0] == "tf32" != settings[1] else None


@converts("convolution", "_convolution")
def convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *engine_settings: Any,
) -> Value:
    stride, padding, dilation, extra = (per_axis(v, x.rank - 2) for v in (stride, padding, dilation, output_padding))
    convolve = partial(layers.conv_transpose, output_padding=extra, groups=groups) if transposed else layers.conv
    return convolve(
        x, weight, bias, stride=stride, before=padding, after=padding, dilation=dilation, allow_tf32=_own_tf32(x)
    )


@converts("convolution_backward")
def convolution_backward(
    call: Call,
    dy: Value,
    x: Value,
    weight: Value,
    bias_dim: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> list[Callable[[], Value]]:
    """A transposed convolution is the data gradient of an ordinary one, in which x and dy exchange their roles."""
    stride, before, dilation, extra = (per_axis(v, x.rank - 2) for v in (stride, padding, dilation, output_padding))
    after, image, result = before, x, dy
    if transposed:
        ends = [amount - added for amount, added in zip(before, extra, strict=True)]
        after, result = [max(0, amount) for amount in ends], x
        image = views.pad(dy, [0] * dy.rank, [0, 0, *(min(0, amount) for amount in ends)])
    attributes = conv_attributes(stride, before, after, dilation)
    attributes["allow_tf32"] = _own_tf32(x)

    def data_gradient() -> Value:
        if transposed:
            return layers.conv(
                image, weight, stride=stride, before=before, after=after, dilation=dilation, allow_tf32=_own_tf32(x)
            )
        return node("CONV_DGRAD", {"DY": dy, "W": weight}, {"DX": x.dtype}, declared_dim=x.dim, **attributes)[0]

    def weight_gradient() -> Value:
        operands = {"X": image, "DY": result}
        return node("CONV_WGRAD", operands, {"DW": weight.dtype}, declared_dim=weight.dim, **attributes)[0]

    return [data_gradient, weight_gradient, partial(reductions.reduce, "ADD", dy, [0, *range(2, dy.rank)])]
