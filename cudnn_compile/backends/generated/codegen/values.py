"""What a fused kernel computes for one element, as a graph of values.

Axes count from the last one, as negative numbers, so that tensors of different ranks broadcast as in NumPy.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Shape, Tensor
from cudnn_compile.ops.indexing import Scatter
from cudnn_compile.sizes import varies
from cudnn_compile.sizes.reals import Real

Axes = tuple[int, ...]
Combiner = Literal["SUM", "PRODUCT", "LEAST", "GREATEST"]  # as in reduce/rows.cuh


def register_type(dtype: DType) -> str:
    """The CUDA type that holds a value of `dtype` between its load and its store."""
    if dtype.is_float:
        return "double" if dtype is DType.DOUBLE else "float"
    return "i64" if dtype is DType.INT64 else "int"


@dataclass(frozen=True, eq=False)
class Value:
    ctype: str

    @property
    def operands(self) -> tuple["Value", ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Load(Value):
    """An element of a tensor in memory, or a host scalar."""

    tensor: Tensor


@dataclass(frozen=True, eq=False)
class Apply(Value):
    """`expression` is a format string over the arguments, `{0}` and so on."""

    expression: str
    arguments: tuple[Value, ...] = ()

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Coordinate(Value):
    axis: int


@dataclass(frozen=True, eq=False)
class Random(Value):
    """An element of a random tensor of shape `dim`. `function` is in philox.cuh, and takes `extra` last."""

    function: str
    extra: str
    dim: Shape
    seed: Value
    offset: Value


@dataclass(frozen=True, eq=False)
class Sum(Value):
    """The sum of `term` over `axes`; or its product, least or greatest value."""

    term: Value
    axes: Axes
    combiner: Combiner = "SUM"

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.term,)


@dataclass(frozen=True, eq=False)
class Lookup(Value):
    """A value from elements of `tensors` at other positions than its own. Each kind registers its code in `look_up`.

    `layout` is a stand-in that is not in memory: it has the value's dims, in the axis order that is best to read it in.
    """

    tensors: tuple[Tensor, ...]
    layout: Tensor

    @property
    def patch(self) -> Mapping[int, int]:
        """By axis, how many neighbouring elements share loads, and so are best computed by one thread."""
        return {}


@dataclass(frozen=True)
class Placement:
    """The elements of `target` that `index` picks."""

    op: Scatter
    target: Tensor
    index: Tensor


@dataclass(frozen=True)
class Store:
    """With a `placement`, the value goes there, and `tensor` is only a stand-in with the value's dims."""

    tensor: Tensor
    value: Value
    placement: Placement | None = None


@dataclass(frozen=True, eq=False)
class Stored(Value):
    """A node's result that is written by a store of its own, and that only a later kernel can read."""

    store: Store


def literal(number: float, ctype: str) -> str:
    """`number` in CUDA source, exactly."""
    if varies(number):
        return f"({ctype}){number}"
    if isinstance(number, Real):
        operands = [literal(each, "double") for each in number.operands]
        form = {"sqrt": "sqrt({})", "//": "floor({} / {})"}.get(number.function, f"{{}} {number.function} {{}}")
        return f"({ctype})({form.format(*operands)})"
    if isinstance(number, int) and -(2**63) <= number < 2**64:
        return f"({ctype})(i64){number % 2**64}ull"
    if math.isnan(number):
        return f"({ctype})NOT_A_NUMBER"
    if math.isinf(number):
        return f"({ctype})({'-' if number < 0 else ''}INFINITE)"
    return f"({ctype})({float(number).hex()})"


def apply(ctype: str, expression: str, *arguments: Value) -> Value:
    return Apply(ctype, expression, arguments)


def cast(value: Value, ctype: str) -> Value:
    return value if value.ctype == ctype else apply(ctype, f"({ctype}){{0}}", value)


def rounded(value: Value, dtype: DType) -> Value:
    """`value` as it would read back from a tensor of `dtype`."""
    if dtype in (DType.FLOAT, DType.DOUBLE):
        return cast(value, register_type(dtype))
    return apply(register_type(dtype), f"widen(narrow<{dtype.cuda}>({{0}}))", value)


def unfused(value: Value, dtype: DType) -> Value:
    """A `value` of `dtype` that the compiler may not fold into a reader's multiply-add, unrounded."""
    return apply(value.ctype, "unfused({0})", value) if dtype in (DType.FLOAT, DType.DOUBLE) else value


def in_order(roots: Iterable[Value], known: Iterable[Value] = ()) -> list[Value]:
    """The values that `roots` need, operands first, without looking at or behind those that are `known`."""
    seen, ordered = set(known), []
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            ordered.append(value)
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            stack.extend((operand, False) for operand in reversed(value.operands))
    return ordered


def substituted(stores: Sequence[Store], replacements: Mapping[Value, Value]) -> list[Store]:
    """The stores, with other values in place of some that they need."""
    new = dict(replacements)
    for value in in_order((store.value for store in stores), replacements):
        if not any(operand in new for operand in value.operands):
            continue
        operands = tuple(new.get(operand, operand) for operand in value.operands)
        assert isinstance(value, Apply | Sum)
        new[value] = replace(value, term=operands[0]) if isinstance(value, Sum) else replace(value, arguments=operands)
    return [replace(store, value=new.get(store.value, store.value)) for store in stores]


def sums_by_turn(roots: Iterable[Value]) -> list[list[Sum]]:
    """The sums that `roots` need, in lists such that each sum needs only those of earlier lists."""
    turns: list[list[Sum]] = []
    after: dict[Value, int] = {}
    for value in in_order(roots):
        turn = max((after[operand] for operand in value.operands), default=0)
        after[value] = turn + isinstance(value, Sum)
        if isinstance(value, Sum):
            if turn == len(turns):
                turns.append([])
            turns[turn].append(value)
    return turns
