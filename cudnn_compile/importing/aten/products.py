"""Converters of matrix products, quantized ones included."""

from collections.abc import Sequence
from typing import Any

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import einsum, layers, views
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing.aten import pointwise
from cudnn_compile.importing.aten.calls import Call, Ints, Number, Operand, converts
from cudnn_compile.importing.values import Refused, Value, constant, node
from cudnn_compile.rounding import ceil_div

_LARGEST_INVERTED = 128  # rows: an inverse takes far more arithmetic than substitution, but in a few launches
_SCALE_BLOCK = 128  # the elements along an axis that share one of `_scaled_mm`'s block scales


@converts("mm", "bmm", "matmul", "mv", "dot")
def matmul(call: Call, a: Value, b: Value) -> Value:
    return layers.matmul(call.value(a), call.value(b))


@converts("mm.dtype", "bmm.dtype", "_int_mm")
def widening_matmul(call: Call, a: Value, b: Value, *dtype: Any) -> Value:
    return node("MATMUL", {"A": a, "B": b}, {"C": call.dtype})[0]


@converts("linear")
def linear(call: Call, x: Value, weight: Value, bias: Value | None) -> Value:
    return layers.linear(call.value(x), call.value(weight), None if bias is None else call.value(bias))


def _with_addend(call: Call, product: Value, addend: Value, beta: Number, alpha: Number) -> Operand:
    """With a beta of 0, not even a NaN in the addend counts."""
    scaled = pointwise.scaled(call, product, alpha)
    return scaled if beta == 0 else pointwise.add(call, scaled, addend, beta)


@converts("addmm", "addmv", "baddbmm")
def addmm(call: Call, addend: Value, a: Value, b: Value, beta: Number, alpha: Number) -> Operand:
    return _with_addend(call, matmul(call, a, b), addend, beta, alpha)


@converts("addmm.dtype", "baddbmm.dtype")
def widening_addmm(call: Call, addend: Value, a: Value, b: Value, dtype: Any, beta: Number, alpha: Number) -> Operand:
    return _with_addend(call, widening_matmul(call, a, b), addend, beta, alpha)


@converts("addbmm")
def addbmm(call: Call, addend: Value, a: Value, b: Value, beta: Number, alpha: Number) -> Operand:
    """The sum over the batch is part of one product's."""
    terms = b.dim[0] * b.dim[1]
    rows = views.reshape(views.move_axis(a, 0, 1), [a.dim[1], terms])
    return addmm(call, addend, rows, views.reshape(b, [terms, b.dim[2]]), beta, alpha)


@converts("_trilinear")
def trilinear(
    call: Call, a: Value, b: Value, c: Value, not_in_a: Ints, not_in_b: Ints, not_in_c: Ints, summed: Ints, unroll: int
) -> Value:
    """`nn.Bilinear` and its gradients: a product of three, each of which lacks some of the axes."""
    rank = a.rank + len(not_in_a)

    def labels_without(lacking: Ints) -> list[str]:
        return [str(axis) for axis in range(rank) if axis not in lacking and axis - rank not in lacking]

    labelled = [labels_without(lacking) for lacking in (not_in_a, not_in_b, not_in_c)]
    return einsum.contract([a, b, c], labelled, labels_without(summed))


@converts("linalg_solve_triangular")
def solve_triangular(call: Call, a: Value, b: Value, upper: bool, left: bool, has_unit_diagonal: bool) -> Value:
    """Inverts the blocks on the diagonal, which double at each step: the inverse of D + C is D' - D' C D'."""
    size = a.dim[-1]
    if size > _LARGEST_INVERTED:
        raise Refused(f"its matrix is over the limit of {_LARGEST_INVERTED} rows")
    rows, columns = (views.iota([size, size], axis) for axis in (0, 1))
    diagonal = ew.full([], 1, a.dtype) if has_unit_diagonal else ew.pointwise("RECIPROCAL", a)
    inverse = ew.where(ew.eq(rows, columns), diagonal, 0.0)
    earlier, later = (rows, columns) if upper else (columns, rows)
    for block in (2**step for step in range((size - 1).bit_length())):
        first, second = ew.div(earlier, block), ew.div(later, block)
        is_corner = ew.logical_and(ew.eq(ew.add(first, 1), second), ew.eq(ew.pointwise("MOD", first, 2), 0))
        inverse = ew.sub(inverse, layers.matmul(layers.matmul(inverse, ew.where(is_corner, a, 0.0)), inverse))
    return views.expand(layers.matmul(inverse, b) if left else layers.matmul(b, inverse), call.dim)


def _dequantized(x: Value, scale: Value) -> Value:
    """`scale` has, along each axis, one element, one for each of x's, or one for each block."""
    block = []
    for size, count in zip(x.dim, views.with_rank(scale, 2).dim, strict=True):
        if count not in (1, size, ceil_div(size, _SCALE_BLOCK)):
            raise Refused(f"scales of {list(scale.dim)} are not for blocks of {_SCALE_BLOCK} in {list(x.dim)}")
        block.append(size if count == 1 else 1 if count == size else _SCALE_BLOCK)
    operands = {"X": x, "scale": views.with_rank(scale, 2)}
    return node("BLOCK_SCALE_DEQUANTIZE", operands, {"Y": DType.FLOAT}, block_size=block)[0]


@converts("_scaled_mm")
def scaled_matmul(
    call: Call,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    bias: Value | None,
    result_scale: Value | None,
    *dtype_and_speed: Any,
) -> Value:
    if result_scale is not None and call.dtype.is_fp8:
        raise Refused("scale_result is not supported")
    if a_scale.dtype is not DType.FLOAT or b_scale.dtype is not DType.FLOAT or max(a_scale.rank, b_scale.rank) > 2:
        raise Refused("its scales must be float32, with at most two axes")
    dtype = call.dtype if bias is None else DType.FLOAT
    a_scale, b_scale = views.with_rank(a_scale, 2), views.with_rank(b_scale, 2)
    if a_scale.dim in ((1, 1), (a.dim[0], 1)) and b_scale.dim in ((1, 1), (1, b.dim[1])):
        (product,) = node("MATMUL_FP8", {"A": a, "B": b, "Descale_A": a_scale, "Descale_B": b_scale}, {"C": dtype})
    else:
        (product,) = node("MATMUL", {"A": _dequantized(a, a_scale), "B": _dequantized(b, b_scale)}, {"C": dtype})
    return product if bias is None else ew.apply("ADD", [product, bias], call.dtype)


@converts("_scaled_mm_v2")
def scaled_matmul_by_recipe(
    call: Call,
    a: Value,
    b: Value,
    a_scales: Sequence[Value],
    a_recipes: Ints,
    a_swizzles: Ints,
    b_scales: Sequence[Value],
    b_recipes: Ints,
    b_swizzles: Ints,
    bias: Value | None,
    dtype: Any,
    contracted: Ints,
    *speed: Any,
) -> Value:
    by_tensor_or_row = {0, 1}  # of torch.nn.functional.ScalingType
    if {*a_recipes, *b_recipes} - by_tensor_or_row or len(a_scales) != 1 or len(b_scales) != 1:
        raise Refused("only one scale for a tensor, or for each row, is supported")
    if any((*a_swizzles, *b_swizzles)) or list(contracted) not in ([], [1, 0], [-1, -2]):
        raise Refused("swizzled scales and contraction_dim are not supported")
    return scaled_matmul(call, a, b, a_scales[0], b_scales[0], bias, None)


@converts("_weight_int8pack_mm")
def int8_weight_matmul(call: Call, x: Value, weight: Value, scales: Value) -> Value:
    return layers.linear(x, ew.apply("MUL", [weight, views.reshape(scales, [-1, 1])], x.dtype))


def _int4_weights(words: Value, group: int) -> Value:
    """PyTorch's weights as INT4 [N, K / group, group]. It packs each value + 8, as `mma.sync` takes its operand B.

    `words` is [N / 8, K / (32 J), 32 lanes, J]. Lane t has row t / 4. Its nibble 4 p + q is column 8 q + 2 (t % 4) + p
    of the 32 that the word j covers.
    """
    tiles, blocks, _, count = words.dim
    words = views.transpose(views.reshape(words, [tiles, blocks, 8, 4, count, 1]), [0, 2, 1, 4, 5, 3])
    shifted = ew.apply("SHIFT_RIGHT", [words, views.reshape(ew.arange(0, 16, 4), [4, 1])], DType.INT32)
    low = ew.pointwise("BITWISE_AND", shifted, 0x0F)
    high = ew.pointwise("BITWISE_AND", ew.pointwise("SHIFT_RIGHT", shifted, 12), 0xF0)
    pairs = ew.apply("BITWISE_XOR", [ew.pointwise("BITWISE_OR", low, high), constant(0x88)], DType.UINT8)
    return node("UNPACK_INT4", {"X": views.reshape(pairs, [tiles * 8, -1, group // 2])}, {"Y": DType.INT8})[0]


@converts("_weight_int4pack_mm")
def int4_weight_matmul(call: Call, x: Value, words: Value, group: int, scales_and_offsets: Value) -> Value:
    """A weight is its value times its group's scale, plus its offset. Those are [K / group, N, 2]."""
    if words.rank != 4 or words.dim[2] != 32:
        raise Refused("its weights are not packed for a CUDA device")
    values = _int4_weights(words, group)
    interleaved = views.split(views.move_axis(scales_and_offsets, 0, 1), 2, [1, 1])
    scales, offsets = (ew.apply("IDENTITY", [each], each.dtype) for each in interleaved)  # copies without gaps
    scaled = ew.apply("MUL", [values, scales], x.dtype)
    return layers.linear(x, views.reshape(ew.add(scaled, offsets), [values.dim[0], -1]))
