"""Reductions, softmax and running sums."""

import math
from collections.abc import Callable, Sequence

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import reductions, views
from cudnn_compile.importing.onnx.calls import Call, as_real, converts
from cudnn_compile.importing.values import Value

Reduction = Callable[[Value, Sequence[int], bool], Value]


def _mode(mode: str) -> Reduction:
    return lambda x, axes, keepdims: reductions.reduce(mode, x, axes, keepdims)


def _real_mode(mode: str) -> Reduction:
    return lambda x, axes, keepdims: reductions.reduce(mode, x if x.dtype.is_float else as_real(x), axes, keepdims)


def _norm(reduction: Reduction) -> Reduction:
    return lambda x, axes, keepdims: reduction(x, axes, keepdims) if axes else ew.pointwise("ABS", x)


def _sum_of_squares(x: Value, axes: Sequence[int], keepdims: bool) -> Value:
    x = ew.widened(x)
    return reductions.reduce(
        "ADD", ew.mul(x, x) if x.dtype.is_float else ew.wrapping("MUL", x, x, x.dtype), axes, keepdims
    )


def _reducing(reduction: Reduction) -> Callable[..., Value]:
    def convert(call: Call, x: Value, operand: Value | None = None) -> Value:
        axes = call.numbers("axes", operand) or ([] if call["noop_with_empty_axes"] else list(range(x.rank)))
        return ew.cast(reduction(x, axes, bool(call["keepdims"])), x.dtype)

    return convert


REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": _norm(_mode("NORM1")),
    "ReduceL2": _norm(_real_mode("NORM2")),
    "ReduceLogSum": lambda x, *how: ew.pointwise("LOG", reductions.reduce("ADD", as_real(x), *how)),
    "ReduceLogSumExp": lambda x, *how: reductions.logsumexp(as_real(x), *how),
    "ReduceMax": _mode("MAX"),
    "ReduceMean": _real_mode("AVG"),
    "ReduceMin": _mode("MIN"),
    "ReduceProd": _mode("MUL"),
    "ReduceSum": _mode("ADD"),
    "ReduceSumSquare": _sum_of_squares,
}
for _operator, _reduction in REDUCTIONS.items():
    converts(_operator)(_reducing(_reduction))


@converts("ArgMax")
def argmax(call: Call, x: Value) -> Value:
    return _position(call, "ARGMAX", x)


@converts("ArgMin")
def argmin(call: Call, x: Value) -> Value:
    return _position(call, "ARGMIN", x)


def _position(call: Call, mode: str, x: Value) -> Value:
    axis, keepdims = call["axis"], bool(call["keepdims"])
    if call["select_last_index"]:
        return ew.sub(x.dim[axis] - 1, reductions.reduce(mode, views.flip(x, [axis]), [axis], keepdims))
    return reductions.reduce(mode, x, [axis], keepdims)


@converts("Softmax")
def softmax(call: Call, x: Value) -> Value:
    return _along_rows(call, x, reductions.softmax)


@converts("LogSoftmax")
def log_softmax(call: Call, x: Value) -> Value:
    if x.dtype is DType.DOUBLE:
        return _along_rows(call, x, _precise_log_softmax)
    return _along_rows(call, x, lambda rows, axis: reductions.softmax(rows, axis, log=True))


def _precise_log_softmax(x: Value, axis: int) -> Value:
    """Keeps the largest term, 1, out of the sum, so that a probability within rounding of 1 has its logarithm."""
    shifted = ew.sub(x, reductions.reduce("MAX", x, [axis], True))
    is_largest = ew.eq(views.iota(x.dim, axis), reductions.reduce("ARGMAX", x, [axis], True))
    others = reductions.reduce("ADD", ew.where(is_largest, shifted, ew.pointwise("EXP", shifted)), [axis], True)
    return ew.sub(shifted, ew.log1p(others))


@converts("Hardmax")
def hardmax(call: Call, x: Value) -> Value:
    def mark(rows: Value, axis: int) -> Value:
        return ew.cast(ew.eq(views.iota(rows.dim, axis), reductions.reduce("ARGMAX", rows, [axis], True)), x.dtype)

    return _along_rows(call, x, mark)


def _along_rows(call: Call, x: Value, function: Callable[[Value, int], Value]) -> Value:
    """Before opset 13, a row is all the axes from `axis` on."""
    axis = views.axis_of(call["axis"], x.rank)
    if call.version >= 13 or axis == x.rank - 1:
        return function(x, axis)
    return views.reshape(function(views.reshape(x, (*x.dim[:axis], math.prod(x.dim[axis:]))), axis), x.dim)


@converts("CumSum")
def running_sum(call: Call, x: Value, axis: Value) -> Value:
    return _running("ADD", call, x, call.number("axis", axis))


@converts("CumProd")
def running_product(call: Call, x: Value, axis: Value) -> Value:
    return _running("MUL", call, x, call.number("axis", axis))


def _running(mode: str, call: Call, x: Value, axis: int) -> Value:
    axis = views.axis_of(axis, x.rank)
    if call["reverse"]:
        x = views.flip(x, [axis])
    if call["exclusive"]:
        shift = [int(other == axis) for other in range(x.rank)]
        x = views.slice_axis(views.pad(x, shift, [0] * x.rank, value=int(mode == "MUL")), axis, 0, -1)
    totals = reductions.scan(mode, x, axis)
    return views.flip(totals, [axis]) if call["reverse"] else totals
