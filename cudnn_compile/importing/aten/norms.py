"""Converters of norms, with their statistics and gradients. Each is one node."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import layers, reductions, views
from cudnn_compile.importing.aten.calls import Call, Ints, converts
from cudnn_compile.importing.values import Refused, Value, constant, node

Results = list[Any]  # see `converts`


def _statistics_type(x: Value) -> DType:
    return DType.DOUBLE if x.dtype is DType.DOUBLE else DType.FLOAT


def _number(x: Value, number: float) -> Value:
    return constant(float(number), _statistics_type(x))


def _checked(eps: float) -> float:
    if eps < 0:
        raise Refused("its eps is negative")
    return eps


def _shaped(call: Call, results: list[Value]) -> Results:
    """The results that are read, in the shapes that PyTorch gives them."""
    return [views.reshape(each, call.dim_of(i)) if call.is_read(i) else None for i, each in enumerate(results)]


def _parameters(x: Value, dim: Ints, scale: Value | None, bias: Value | None) -> dict[str, Value | None]:
    """The nodes take a BIAS only with a SCALE."""
    if scale is None and bias is not None:
        scale = ew.full(dim, 1, x.dtype)
    return {"SCALE": scale and views.reshape(scale, dim), "BIAS": bias and views.reshape(bias, dim)}


def _gradients(
    call: Call, tag: str, operands: Mapping[str, Value], scale: Value | None, dim: Ints, **more: Any
) -> Results:
    """DX, DSCALE and, if the operator has it, DBIAS."""
    x, ports = operands["X"], ("DSCALE", "DBIAS")[: len(call.node.meta["val"]) - 1]
    if scale is None and not call.is_read(1, 2):
        return _shaped(call, node(tag, operands, {"DX": x.dtype}, **more))
    scale = ew.full(dim, 1, x.dtype) if scale is None else views.reshape(scale, dim)
    types = {port: call.dtype_of(i) if call.is_read(i) else scale.dtype for i, port in enumerate(ports, 1)}
    return _shaped(call, node(tag, {**operands, "SCALE": scale}, {"DX": x.dtype, **types}, **more))


def _rows(x: Value, shape: Ints) -> Value:
    """x with the normalized axes as its last one, after at least one other."""
    if math.prod(shape) == 1:
        raise Refused("the statistics and gradients of a norm of one element are not supported")
    return views.reshape(x, [*(x.dim[: -len(shape)] or [1]), math.prod(shape)])


def _row_statistic(statistic: Value, rows: Value) -> Value:
    return views.reshape(ew.widened(statistic), [*rows.dim[:-1], 1])


def _training_row_norm(
    call: Call, tag: str, x: Value, shape: Ints, scale: Value | None, bias: Value | None, eps: float
) -> Results:
    rows = _rows(x, shape)
    if scale is None and bias is None:  # all but the first axis are then normalized
        rows = views.reshape(rows, [-1, rows.dim[-1]])
    parameters = _parameters(x, (1,) * (rows.rank - 1) + rows.dim[-1:], scale, bias)
    statistics = dict.fromkeys(["INV_VARIANCE"] if tag == "RMS_NORM" else ["MEAN", "INV_VARIANCE"], _statistics_type(x))
    operands = {"X": rows, **parameters, "EPSILON": _number(x, _checked(eps))}
    return _shaped(call, node(tag, operands, {"Y": x.dtype, **statistics}, forward_phase="TRAINING"))


def _row_gradients(
    call: Call, tag: str, dy: Value, x: Value, shape: Ints, scale: Value | None, **statistics: Value
) -> Results:
    rows = _rows(x, shape)
    operands = {"DY": _rows(dy, shape), "X": rows} | {port: _row_statistic(s, rows) for port, s in statistics.items()}
    return _gradients(call, tag, operands, scale, (1,) * (rows.rank - 1) + rows.dim[-1:])


@converts("layer_norm")
def layer_norm(
    call: Call, x: Value, shape: Ints, scale: Value | None, bias: Value | None, eps: float, *_: Any
) -> Value:
    return layers.layer_norm(x, x.rank - len(shape), scale, bias, _checked(eps))


@converts("native_layer_norm")
def native_layer_norm(
    call: Call, x: Value, shape: Ints, scale: Value | None, bias: Value | None, eps: float
) -> Results:
    if call.is_read(1, 2):
        return _training_row_norm(call, "LAYER_NORM", x, shape, scale, bias, eps)
    return [layer_norm(call, x, shape, scale, bias, eps)]


@converts("native_layer_norm_backward")
def layer_norm_backward(
    call: Call, dy: Value, x: Value, shape: Ints, mean: Value, inverse_deviation: Value, scale: Value | None, *_: Any
) -> Results:
    return _row_gradients(call, "LAYER_NORM_BPROP", dy, x, shape, scale, MEAN=mean, INV_VARIANCE=inverse_deviation)


def _rms_epsilon(x: Value, eps: float | None) -> float:
    return float(np.finfo(_statistics_type(x).array_name).eps) if eps is None else _checked(eps)


@converts("rms_norm")
def rms_norm(call: Call, x: Value, shape: Ints, scale: Value | None, eps: float | None) -> Value:
    return layers.rms_norm(x, x.rank - len(shape), scale, _rms_epsilon(x, eps))


@converts("_fused_rms_norm", "cudnn_compile::rms_norm")
def fused_rms_norm(call: Call, x: Value, shape: Ints, scale: Value | None, eps: float | None) -> Results:
    if call.is_read(1):
        return _training_row_norm(call, "RMS_NORM", x, shape, scale, None, _rms_epsilon(x, eps))
    return [rms_norm(call, x, shape, scale, eps)]


@converts("_fused_rms_norm_backward", "cudnn_compile::rms_norm_backward")
def rms_norm_backward(
    call: Call, dy: Value, x: Value, shape: Ints, inverse_root: Value, scale: Value | None, wanted: Any
) -> Results:
    return _row_gradients(call, "RMS_NORM_BPROP", dy, x, shape, scale, INV_VARIANCE=inverse_root)


def _channel_dim(x: Value) -> tuple[int, ...]:
    return views.with_size((1,) * x.rank, 1, x.dim[1])


@converts("group_norm")
def group_norm(
    call: Call, x: Value, groups: int, scale: Value | None, bias: Value | None, eps: float, *_: Any
) -> Value:
    return layers.group_norm(x, groups, scale, bias, _checked(eps))


@converts("native_group_norm")
def native_group_norm(
    call: Call, x: Value, scale: Value | None, bias: Value | None, n: int, c: int, pixels: int, groups: int, eps: float
) -> Results:
    if not call.is_read(1, 2):
        return [layers.group_norm(x, groups, scale, bias, _checked(eps))]
    operands = {"X": x, **_parameters(x, _channel_dim(x), scale, bias), "EPSILON": _number(x, _checked(eps))}
    results = {"Y": x.dtype, "MEAN": _statistics_type(x), "INV_VARIANCE": _statistics_type(x)}
    return _shaped(call, node("GROUP_NORM", operands, results, forward_phase="TRAINING", groups=groups))


@converts("native_group_norm_backward")
def group_norm_backward(
    call: Call, dy: Value, x: Value, mean: Value, inverse_deviation: Value, scale: Value | None, *_: Any
) -> Results:
    dim = (*mean.dim, *(1,) * (x.rank - 2))
    statistics = {"MEAN": mean, "INV_VARIANCE": inverse_deviation}
    operands = {"DY": dy, "X": x} | {port: views.reshape(ew.widened(s), dim) for port, s in statistics.items()}
    return _gradients(call, "GROUP_NORM_BPROP", operands, scale, _channel_dim(x), groups=mean.dim[1])


def _inverse_deviation(variance: Value, eps: float) -> Value:
    return ew.pointwise("RSQRT", ew.add(ew.widened(variance), eps))


@converts("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def inference_batch_norm(
    call: Call, x: Value, scale: Value | None, bias: Value | None, mean: Value, var: Value, momentum: float, eps: float
) -> Results:
    """The statistics are empty on the CPU."""
    statistics: Results = [call.unspecified(1), call.unspecified(2)]
    if call.dim_of(1) == mean.dim:
        statistics = [mean, lambda: _inverse_deviation(var, eps)]
    return [layers.batch_norm(x, mean, var, scale, bias, eps), *statistics, call.unspecified(3)]


def _training_batch_norm(
    x: Value, scale: Value | None, bias: Value | None, eps: float, *running: Value, momentum: float = 0
) -> list[Value]:
    """Y, the batch's statistics, and the next running ones, if there are any."""
    dim = _channel_dim(x)
    operands = {"X": x, **_parameters(x, dim, scale, bias), "EPSILON": _number(x, _checked(eps))}
    ports = {"Y": x.dtype, "MEAN": _statistics_type(x), "INV_VARIANCE": _statistics_type(x)}
    for name, statistic in zip(("MEAN", "VAR"), running, strict=False):
        operands |= {f"PREV_RUNNING_{name}": views.reshape(statistic, dim), "MOMENTUM": _number(x, momentum)}
        ports[f"NEXT_RUNNING_{name}"] = statistic.dtype
    y, *statistics = node("BATCHNORM", operands, ports)
    return [y, *(views.reshape(each, [-1]) for each in statistics)]


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_by_own_statistics(
    call: Call, x: Value, scale: Value | None, bias: Value | None, training: bool, momentum: float, eps: float
) -> list[Value]:
    """This is also instance norm, which PyTorch gives as a batch of one."""
    return _training_batch_norm(x, scale, bias, eps)


@converts("_native_batch_norm_legit_functional")
def batch_norm(
    call: Call,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value,
    var: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    if training:
        return [*_training_batch_norm(x, scale, bias, eps, mean, var, momentum=momentum)]
    return [*inference_batch_norm(call, x, scale, bias, mean, var, momentum, eps)[:3], mean, var]


@converts("native_batch_norm")
def batch_norm_in_place(
    call: Call,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value | None,
    var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    if mean is None or var is None:
        return [*_training_batch_norm(x, scale, bias, eps)]
    if training:
        raise Refused("it updates the running statistics in place, which a functional graph does not")
    return inference_batch_norm(call, x, scale, bias, mean, var, momentum, eps)


@converts("_batch_norm_with_update_functional")
def batch_norm_with_update(
    call: Call, x: Value, scale: Value | None, bias: Value | None, mean: Value, var: Value, momentum: float, eps: float
) -> Results:
    results = _training_batch_norm(x, scale, bias, eps, mean, var, momentum=momentum)
    return [*results[:3], call.unspecified(3), *results[3:]]


@converts("native_batch_norm_backward", "batch_norm_backward")
def batch_norm_backward(
    call: Call,
    dy: Value,
    x: Value,
    scale: Value | None,
    running_mean: Value,
    running_var: Value,
    mean: Value,
    inverse_deviation: Value,
    training: bool,
    eps: float,
    *_: Any,
) -> Results:
    dim = _channel_dim(x)
    if not training:
        mean, inverse_deviation = running_mean, _inverse_deviation(running_var, eps)
    mean, inverse_deviation = (views.reshape(ew.widened(each), dim) for each in (mean, inverse_deviation))
    if training:
        return _gradients(call, "DBN", {"DY": dy, "X": x, "MEAN": mean, "INV_VARIANCE": inverse_deviation}, scale, dim)
    dy, others = ew.widened(dy), [0, *range(2, x.rank)]
    factor = inverse_deviation if scale is None else ew.mul(inverse_deviation, views.reshape(ew.widened(scale), dim))
    normalized = ew.mul(ew.sub(ew.widened(x), mean), inverse_deviation)
    sums = (reductions.reduce("ADD", terms, others) for terms in (ew.mul(dy, normalized), dy))
    return [ew.mul(dy, factor), *sums]


@converts("_weight_norm_interface_backward")
def weight_norm_backward(call: Call, dw: Value, v: Value, gain: Value, norms: Value, axis: int) -> list[Value]:
    """The gradients of v and of the gain, where w = gain * v / norms."""
    dw, v, gain, norms = map(ew.widened, (dw, v, gain, norms))
    others = [each for each in range(v.rank) if each != axis]
    dgain = ew.div(reductions.reduce("ADD", ew.mul(dw, v), others, keepdims=True), norms)
    return [ew.mul(ew.div(gain, norms), ew.sub(dw, ew.mul(v, ew.div(dgain, norms)))), dgain]
