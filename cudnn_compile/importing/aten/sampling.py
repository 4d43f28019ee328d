"""Converters of random operators. They draw from the graph's seed: PyTorch's distributions, but not its numbers."""

from typing import Any

from cudnn_compile.dtypes import DType
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import indexing, reductions, views
from cudnn_compile.importing.aten.calls import Call, Ints, Operand, converts, converts_each
from cudnn_compile.importing.values import Refused, Value, constant, empty, node

_MOST_INTEGERS = 2**40  # of which a DOUBLE's 53 random bits pick each about equally often


def _draw(call: Call, distribution: str, dim: Ints, dtype: DType, **attributes: Any) -> Value:
    if call.node.kwargs.get("generator") is not None:
        raise Refused("it draws from a generator of its own")
    seed, offset = call.walk.draw()
    if 0 in dim:
        return empty(dim, dtype)
    operands = {"Seed": seed, "Offset": constant(offset)}
    (drawn,) = node("RNG", operands, {"Y": dtype}, distribution=distribution, dim=list(dim) or [1], **attributes)
    return views.reshape(drawn, dim)


def _wide(call: Call, distribution: str, dim: Ints) -> Value:
    return _draw(call, distribution, dim, DType.DOUBLE if call.dtype is DType.DOUBLE else DType.FLOAT)


def _standard(distribution: str, call: Call, *arguments: Any) -> Value:
    return _draw(call, distribution, call.dim, call.dtype)


converts_each(_standard, {"rand rand.generator rand_like": "UNIFORM", "randn randn.generator randn_like": "NORMAL"})


@converts("uniform")
def uniform(call: Call, like: Value, low: float, high: float, generator: Any) -> Value:
    """What rounds up to `high` becomes `low`, as in PyTorch."""
    drawn = call.value(ew.add(ew.mul(_wide(call, "UNIFORM", call.dim), high - low), low))
    return ew.where(ew.eq(drawn, high), low, drawn)


@converts("normal.float_float", "normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor")
def normal(call: Call, mean: Operand, deviation: Operand, *more: Any) -> Value:
    drawn = _wide(call, "NORMAL", call.dim)
    mean, deviation = (ew.cast(each, drawn.dtype) if isinstance(each, Value) else each for each in (mean, deviation))
    return ew.add(ew.mul(drawn, deviation), mean)


@converts("normal_functional")
def normal_like(call: Call, like: Value, mean: float, deviation: float, generator: Any) -> Value:
    return normal(call, mean, deviation)


def _exponential(call: Call, dim: Ints) -> Value:
    """Never 0, since samplers divide by it."""
    drawn = _wide(call, "UNIFORM", dim)
    return ew.maximum(ew.neg(ew.pointwise("LOG", ew.sub(1.0, drawn))), drawn.dtype.roundoff / 2)


@converts("exponential")
def exponential(call: Call, like: Value, rate: float, generator: Any) -> Value:
    return ew.div(_exponential(call, call.dim), rate)


def _bernoulli(call: Call, probability: Operand, dim: Ints) -> Value:
    if not isinstance(probability, Value):
        return _draw(call, "BERNOULLI", dim, DType.BOOLEAN, bernoulli_probability=float(probability))
    probability = ew.widened(probability)
    return ew.lt(_draw(call, "UNIFORM", dim, probability.dtype), probability)


@converts("bernoulli")
def bernoulli(call: Call, probabilities: Value, generator: Any) -> Value:
    return _bernoulli(call, probabilities, call.dim)


@converts("bernoulli.p", "bernoulli.Tensor")
def bernoulli_like(call: Call, like: Value, probability: Operand, generator: Any) -> Value:
    return _bernoulli(call, probability, call.dim)


@converts("randint.low")
def integers(call: Call, low: int, high: int, *more: Any) -> Value:
    if high - low > _MOST_INTEGERS:
        raise Refused("its range is over the limit of 2^40")
    scaled = ew.pointwise("FLOOR", ew.mul(_draw(call, "UNIFORM", call.dim, DType.DOUBLE), high - low))
    return ew.add(ew.apply("IDENTITY", [scaled], DType.INT64), low)


@converts("randint")
def integers_from_zero(call: Call, high: int, *more: Any) -> Value:
    return integers(call, 0, high)


@converts("randint_like")
def integers_from_zero_like(call: Call, like: Value, high: int, *more: Any) -> Value:
    return integers(call, 0, high)


@converts("randint_like.low_dtype")
def integers_like(call: Call, like: Value, low: int, high: int, *more: Any) -> Value:
    return integers(call, low, high)


@converts("randperm")
def permutation(call: Call, count: int, *more: Any) -> Value:
    return indexing.top_k(_draw(call, "UNIFORM", [count], DType.DOUBLE), count)[1]


@converts("multinomial")
def multinomial(call: Call, weights: Value, count: int, replacement: bool, generator: Any) -> Value:
    """The largest of the weights over exponential variates are a sample without replacement."""
    if replacement and count > 1:
        raise Refused("several samples with replacement are not supported")
    keys = ew.div(ew.cast(weights, DType.FLOAT), _exponential(call, weights.dim))
    return reductions.reduce("ARGMAX", keys, [-1], keepdims=True) if count == 1 else indexing.top_k(keys, count)[1]


@converts("native_dropout")
def dropout(call: Call, x: Value, probability: float, train: bool | None) -> tuple[Value, Value]:
    if train is False or probability == 0:
        return x, ew.full(x.dim, True, DType.BOOLEAN)
    kept = _bernoulli(call, 1 - probability, x.dim)
    return dropout_backward(call, x, kept, 0 if probability == 1 else 1 / (1 - probability)), kept


@converts("native_dropout_backward")
def dropout_backward(call: Call, x: Value, kept: Value, scale: float) -> Value:
    return ew.mul(ew.apply("MUL", [x, kept], x.dtype), scale)
