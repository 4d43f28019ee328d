"""Converters of the activations that are a pointwise mode, and of their gradients."""

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing.aten.calls import Call, Number, Operand, converts
from cudnn_compile.importing.aten.pointwise import clamp, scaled
from cudnn_compile.importing.values import Value


def _backward(mode: str, call: Call, dy: Value, x: Value, **attributes: float) -> Value:
    return ew.pointwise(mode, call.value(dy), call.value(x), **attributes)


@converts("relu")
def relu(call: Call, x: Value) -> Value:
    return ew.pointwise("RELU_FWD", x) if x.dtype.is_float else ew.maximum(x, 0)


@converts("threshold_backward")
def threshold_backward(call: Call, dy: Value, x: Value, threshold: Number) -> Value:
    if threshold == 0 and call.dtype.is_float:
        return _backward("RELU_BWD", call, dy, x)
    return ew.where(ew.le(x, threshold), 0, call.value(dy))


@converts("leaky_relu")
def leaky_relu(call: Call, x: Value, slope: float) -> Value:
    return ew.pointwise("RELU_FWD", x, relu_lower_clip_slope=float(slope))


@converts("leaky_relu_backward")
def leaky_relu_backward(call: Call, dy: Value, x: Value, slope: float, is_result: bool) -> Value:
    return _backward("RELU_BWD", call, dy, x, relu_lower_clip_slope=float(slope))


@converts("hardtanh")
def hardtanh(call: Call, x: Value, low: Number, high: Number) -> Value:
    if not x.dtype.is_float:
        return clamp(call, x, low, high)
    return ew.pointwise("RELU_FWD", x, relu_lower_clip=float(min(low, high)), relu_upper_clip=float(high))


@converts("hardtanh_backward")
def hardtanh_backward(call: Call, dy: Value, x: Value, low: Number, high: Number) -> Value:
    return _backward("RELU_BWD", call, dy, x, relu_lower_clip=float(min(low, high)), relu_upper_clip=float(high))


def _gelu(approximate: str) -> str:
    return "GELU_APPROX_TANH" if approximate == "tanh" else "GELU"


@converts("gelu")
def gelu(call: Call, x: Value, approximate: str) -> Value:
    return ew.pointwise(f"{_gelu(approximate)}_FWD", x)


@converts("gelu_backward")
def gelu_backward(call: Call, dy: Value, x: Value, approximate: str) -> Value:
    return _backward(f"{_gelu(approximate)}_BWD", call, dy, x)


@converts("silu_backward")
def silu_backward(call: Call, dy: Value, x: Value) -> Value:
    return _backward("SWISH_BWD", call, dy, x)


@converts("elu")
def elu(call: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Operand:
    if input_scale == 1:
        return scaled(call, ew.pointwise("ELU_FWD", x, elu_alpha=float(alpha)), scale)
    x = ew.widened(x)
    return ew.mul(ew.where(ew.gt(x, 0.0), x, ew.mul(ew.expm1(ew.mul(x, input_scale)), alpha)), scale)


@converts("softplus")
def softplus(call: Call, x: Value, beta: float, threshold: float) -> Value:
    smooth = ew.pointwise("SOFTPLUS_FWD", x, softplus_beta=float(beta))
    if threshold >= 20 and x.dtype is not DType.DOUBLE:  # Past there, it rounds to x anyway.
        return smooth
    return ew.where(ew.gt(ew.mul(ew.widened(x), beta), threshold), x, smooth)
