"""Linear quantization, and products of quantized operands."""

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, layers, reductions, views
from cudnn_compile.importing.onnx.arithmetic import check_saturates
from cudnn_compile.importing.onnx.calls import Call, converts
from cudnn_compile.importing.onnx.loading import element_type
from cudnn_compile.importing.onnx.windows import convolution
from cudnn_compile.importing.values import Value


@converts("QuantizeLinear")
def quantize(call: Call, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = _chosen_type(call, "output_dtype", DType.UINT8) if zero is None else zero.dtype
    check_saturates(call, dtype)
    precision = _chosen_type(call, "precision", scale.dtype if scale.dtype.is_float else DType.DOUBLE)
    ratio = ew.div(ew.cast(x, precision), ew.cast(_spread(call, scale, x), precision))
    return _quantized(ratio, None if zero is None else _spread(call, zero, x), dtype)


@converts("DynamicQuantizeLinear")
def quantize_to_fit(_call: Call, x: Value) -> list[Value]:
    """To UINT8, over a range that holds all of x, and 0. Gives the scale and the zero point too."""
    low, high = ew.minimum(reductions.reduce("MIN", x), 0), ew.maximum(reductions.reduce("MAX", x), 0)
    scale = ew.where(ew.eq(low, high), 1, ew.div(ew.sub(high, low), 255))
    zero = _quantized(ew.div(ew.neg(low), scale), None, DType.UINT8)
    return [_quantized(ew.div(x, scale), zero, DType.UINT8), scale, zero]


@converts("DequantizeLinear")
def dequantize(call: Call, x: Value, scale: Value, zero: Value | None = None) -> Value:
    centred = _centred(x, None if zero is None else _spread(call, zero, x), DType.FLOAT)
    product = ew.mul(centred, ew.cast(_spread(call, scale, x), DType.FLOAT))
    return ew.cast(product, _chosen_type(call, "output_dtype", scale.dtype))


@converts("MatMulInteger")
def integer_matmul(_call: Call, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    a_zero = None if a_zero is None else _for_rows(a_zero)
    return layers.matmul(_centred(a, a_zero, DType.INT32), _centred(b, b_zero, DType.INT32))


@converts("ConvInteger")
def integer_convolution(
    call: Call, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    w_zero = None if w_zero is None else _along(w_zero, 0, w.rank)
    return convolution(call, _centred(x, x_zero, DType.INT32), _centred(w, w_zero, DType.INT32))


@converts("QLinearMatMul")
def quantized_matmul(_call: Call, *operands: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    exact = DType.FLOAT if a.dtype.is_float or b.dtype.is_float else DType.INT32
    sums = layers.matmul(_centred(a, _for_rows(a_zero), exact), _centred(b, b_zero, exact))
    return _requantized(sums, ew.div(ew.mul(_for_rows(a_scale), b_scale), y_scale), y_zero)


@converts("QLinearConv")
def quantized_convolution(call: Call, *operands: Value) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = operands
    sums = convolution(
        call, _centred(x, x_zero, DType.INT32), _centred(w, _along(w_zero, 0, w.rank), DType.INT32), *bias
    )
    return _requantized(sums, ew.div(ew.mul(x_scale, _along(w_scale, 1, x.rank)), y_scale), y_zero)


def _chosen_type(call: Call, name: str, default: DType) -> DType:
    return element_type(call[name]) if call[name] else default


def _centred(x: Value, zero: Value | None, dtype: DType) -> Value:
    if zero is None:
        return ew.cast(x, dtype)
    return ew.sub(ew.cast(x, dtype), ew.cast(zero, dtype)) if x.dtype.is_float else ew.apply("SUB", [x, zero], dtype)


def _requantized(sums: Value, factor: Value, zero: Value) -> Value:
    return _quantized(ew.mul(ew.cast(sums, DType.FLOAT), ew.cast(factor, DType.FLOAT)), zero, zero.dtype)


def _quantized(ratio: Value, zero: Value | None, dtype: DType) -> Value:
    """A graph's own conversion to an integer is ONNX's here: to nearest, ties to even, and then saturated."""
    if dtype.is_float:
        shifted = ew.cast(ratio, DType.FLOAT)
        return ew.cast(shifted if zero is None else ew.add(shifted, ew.cast(zero, DType.FLOAT)), dtype)
    ratio = ew.apply("IDENTITY", [ratio], ratio.dtype)  # rounded to its own type first, which decides what is a tie
    if zero is None:
        return ew.apply("IDENTITY", [ratio], dtype)
    return ew.apply("ADD", [ew.apply("IDENTITY", [ratio], DType.INT32), zero], dtype)


def _spread(call: Call, parameter: Value, x: Value) -> Value:
    """A scale or zero point for the whole tensor, for each index of `axis` or for each block, as it broadcasts to x."""
    if parameter.size == 1:
        return views.reshape(parameter, ())
    axis = views.axis_of(call.get("axis", 1), x.rank)
    if call["block_size"]:
        return indexing.take(parameter, ew.div(ew.arange(0, x.dim[axis]), call["block_size"]), axis)
    return _along(parameter, axis, x.rank)


def _along(vector: Value, axis: int, rank: int) -> Value:
    return views.reshape(vector, [vector.size if other == axis else 1 for other in range(rank)])


def _for_rows(parameter: Value) -> Value:
    return views.unsqueeze(parameter, [1]) if parameter.rank == 1 and parameter.size > 1 else parameter
