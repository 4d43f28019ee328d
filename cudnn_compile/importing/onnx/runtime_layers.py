"""The fused activations, norms and products that onnxruntime's optimizers and quantizers put in published files."""

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, layers, reductions, views
from cudnn_compile.importing.onnx.calls import Call
from cudnn_compile.importing.onnx.extensions import extends
from cudnn_compile.importing.onnx.quantization import integer_matmul, quantize_to_fit
from cudnn_compile.importing.values import Refused, Value, constant, node


def plus(x: Value, other: Value | None) -> Value:
    return x if other is None else ew.add(x, other)


@extends("com.microsoft.Gelu")
@extends("com.microsoft.BiasGelu")
def gelu(_call: Call, x: Value, bias: Value | None = None) -> Value:
    return ew.pointwise("GELU_FWD", plus(x, bias))


@extends("com.microsoft.FastGelu")
def tanh_gelu(_call: Call, x: Value, bias: Value | None = None) -> Value:
    return ew.pointwise("GELU_APPROX_TANH_FWD", plus(x, bias))


@extends("com.microsoft.QuickGelu", alpha=1.702)
def sigmoid_gelu(call: Call, x: Value) -> Value:
    return ew.pointwise("SWISH_FWD", x, swish_beta=call["alpha"])


@extends("SimplifiedLayerNormalization", axis=-1, epsilon=1e-5, stash_type=1)
def rms_norm(call: Call, x: Value, scale: Value) -> Value:
    return ew.cast(layers.rms_norm(x, call["axis"], scale, call["epsilon"]), scale.dtype)


@extends("com.microsoft.SkipLayerNormalization", epsilon=1e-12)
def skip_layer_norm(
    call: Call, x: Value, skip: Value, scale: Value, shift: Value | None = None, bias: Value | None = None
) -> list[Value | None]:
    total = ew.add(plus(x, bias), skip)
    return [layers.layer_norm(total, -1, scale, shift, call["epsilon"]), None, None, total]


@extends("com.microsoft.SkipSimplifiedLayerNormalization", epsilon=1e-12)
def skip_rms_norm(call: Call, x: Value, skip: Value, scale: Value, bias: Value | None = None) -> list[Value | None]:
    total = ew.add(plus(x, bias), skip)
    return [layers.rms_norm(total, -1, scale, call["epsilon"]), None, None, total]


@extends("com.microsoft.EmbedLayerNormalization", epsilon=1e-12, mask_index_type=1)
def embed(
    call: Call,
    ids: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
) -> list[Value]:
    positions = positions or views.iota(ids.dim[1:], 0)
    total = ew.add(indexing.take(word_table, ids, 0), indexing.take(position_table, positions, 0))
    if segments and segment_table:
        total = ew.add(total, indexing.take(segment_table, segments, 0))
    used = ew.full(ids.dim, False, DType.BOOLEAN) if mask is None else ew.eq(mask, 1)
    lengths = reductions.reduce("ADD", ew.cast(used, DType.INT32), [1])
    return [layers.layer_norm(total, -1, scale, shift, call["epsilon"]), lengths, total]


@extends("com.microsoft.FusedMatMul", alpha=1.0, transA=0, transB=0)
def scaled_matmul(call: Call, a: Value, b: Value) -> Value:
    a, b = (
        views.move_axis(x, -1, -2) if call[flag] and x.rank > 1 else x for x, flag in ((a, "transA"), (b, "transB"))
    )
    product = layers.matmul(a, b)
    return product if call["alpha"] == 1 else ew.mul(product, call["alpha"])


@extends("com.microsoft.MatMulIntegerToFloat")
def dequantized_matmul(
    call: Call,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = ew.cast(integer_matmul(call, a, b, a_zero, b_zero), DType.FLOAT)
    return plus(ew.cast(ew.mul(sums, ew.widened(ew.mul(a_scale, b_scale))), a_scale.dtype), bias)


@extends("com.microsoft.DynamicQuantizeMatMul")
def quantizing_matmul(
    call: Call, a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    quantized, scale, zero = quantize_to_fit(call, a)
    return dequantized_matmul(call, quantized, b, scale, b_scale, zero, b_zero, bias)


@extends("com.microsoft.MatMulNBits", K=int, N=int, block_size=int, bits=4, accuracy_level=0)
def low_bit_matmul(
    call: Call,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    order: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """A weight is `(unsigned value - zero) * scale`, with a scale and a zero for each block along K."""
    bits, columns = call.choice("bits", {4: 4, 8: 8}), call["N"]
    if order is not None:
        raise Refused("`g_idx` is not supported")
    blocks = -(-call["K"] // call["block_size"])
    scales = views.reshape(scales, (columns, blocks, 1))
    weights = ew.apply("MUL", [_less_middle(views.reshape(packed, (columns, blocks, -1)), bits), scales], x.dtype)
    if zeros is not None:
        zeros = views.reshape(zeros, (columns, -1))
        centred = ew.sub(zeros, 2 ** (bits - 1)) if zeros.dtype.is_float else _less_middle(zeros, bits)
        centred = ew.apply("IDENTITY", [centred], x.dtype)
        weights = ew.sub(weights, ew.mul(views.unsqueeze(views.slice_axis(centred, 1, 0, blocks), [2]), scales))
    return plus(layers.linear(x, views.slice_axis(views.reshape(weights, (columns, -1)), 1, 0, call["K"])), bias)


def _less_middle(packed: Value, bits: int) -> Value:
    """Unsigned values less half their range, which makes them signed. The first of a pair is in the low bits."""
    if bits == 8:
        return ew.apply("SUB", [packed, constant(128)], DType.INT8)
    flipped = ew.apply("BITWISE_XOR", [packed, constant(0x88)], DType.UINT8)
    return node("UNPACK_INT4", {"X": flipped}, {"Y": DType.INT8})[0]
