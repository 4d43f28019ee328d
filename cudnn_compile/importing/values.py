"""The values that translators compute with. Each knows the node that writes it, so together they are the graph."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cudnn_compile import reference, spec
from cudnn_compile.diagnostics import GraphError
from cudnn_compile.dtypes import DType
from cudnn_compile.importing import shape_arithmetic, sizes
from cudnn_compile.importing.result_dims import result_dim
from cudnn_compile.ir import Graph, Shape
from cudnn_compile.reference.conversion import Array, storage_type, to_storage

FOLDED_ELEMENTS = 2**28  # the most that a constant may have when it is computed on the host
_TYPES = {dtype.array_name: dtype for dtype in DType if dtype is not DType.INT4}


class Refused(Exception):
    """An operator, or this use of it, cannot be translated. The message says why."""


@dataclass(eq=False)
class Source:
    """A node. `graph` is that node alone, with its ports' names for its tensors'."""

    tag: str
    attributes: Mapping[str, Any]
    inputs: Mapping[str, "Value"] = field(repr=False)
    graph: Graph = field(repr=False)
    declares_dim: bool = False  # the op cannot infer its result's dims


@dataclass(eq=False)
class Value:
    """A tensor of the model. Unlike a graph's, it may have rank 0 or no elements.

    With a `source`, it is that node's result at `port`. Otherwise it is an input, or has `data`.
    """

    dim: Shape
    dtype: DType
    depends_on: Literal["constants", "weights", "inputs"]
    source: Source | None = field(default=None, repr=False)
    port: str = ""
    data: Array | None = field(default=None, repr=False)  # with a source, it is filled in when it is first needed
    name: str | None = None
    module: str | None = None  # the part of the model that computes it, unless the model has a name for it alone
    varies: bool = False  # it, or what it is computed from, depends on a named dimension: see `sizes.py`

    @property
    def rank(self) -> int:
        return len(self.dim)

    @property
    def size(self) -> int:
        return prod(self.dim)

    @property
    def graph_dim(self) -> Shape:
        return self.dim or (1,)

    @property
    def is_literal(self) -> bool:
        """A constant that no node writes."""
        return self.source is None and self.depends_on == "constants"

    @property
    def array(self) -> Array | None:
        """Its elements, if it depends on no input, weight or named dimension."""
        return known(self) if self.depends_on == "constants" and not self.varies else None

    @property
    def kind(self) -> str | None:
        """The tag of the node that writes it, or the mode of a POINTWISE one."""
        if self.source is None:
            return None
        return str(self.attributes["mode"]) if self.source.tag == "POINTWISE" else self.source.tag

    @property
    def operands(self) -> list["Value"]:
        return list(self.source.inputs.values()) if self.source else []

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self.source.attributes if self.source else {}

    @property
    def unexpanded(self) -> "Value | None":
        """The smaller value that `views.expand` broadcast to this one."""
        return self.operands[0] if self.kind == "BINARY_SELECT" and self.operands[0] is self.operands[1] else None


def dtype_of(dtype: DTypeLike) -> DType:
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in _TYPES:
        raise Refused(f"graphs have no type {name}")
    return _TYPES[name]


def constant(data: ArrayLike, dtype: DType | None = None) -> Value:
    """Without `dtype`, an array keeps its type, a Python int is INT64 and a Python float is FLOAT."""
    if sizes.varies(data) or (isinstance(data, np.ndarray) and data.dtype == object):
        return _of_sizes(np.array(data, object), dtype or DType.INT64)
    array = np.asarray(data)
    if dtype is None:
        is_python_float = array.dtype == np.float64 and not isinstance(data, np.ndarray | np.generic)
        dtype = DType.FLOAT if is_python_float else dtype_of(array.dtype)
    return Value(array.shape, dtype, "constants", data=to_storage(array, dtype))


def _of_sizes(elements: Array, dtype: DType) -> Value:
    """A literal of Python's integers, among which Sizes stay as they are."""
    listed = elements.ravel().tolist()
    if dtype is DType.BOOLEAN:
        listed = [not sizes.happen_equal(each, 0) for each in listed]
    if sizes.varies(listed) and dtype.size >= 4:
        return Value(elements.shape, dtype, "constants", data=elements, varies=True)
    return constant(np.array(sizes.fixed(listed)).reshape(elements.shape), dtype)


def empty(dim: Iterable[int], dtype: DType) -> Value:
    """The value with these dims, of which one is 0."""
    shape = tuple(dim)
    return Value(shape, dtype, "constants", data=np.empty(sizes.present(shape), storage_type(dtype)))


def upstream(results: Iterable[Value], stop: Callable[[Value], bool] = lambda value: False) -> list[Value]:
    """`results` and all that they are computed from, operands first. The walk leaves out where `stop` is true."""
    order, seen = [], set()
    stack = [(value, False) for value in reversed(list(results))]
    while stack:
        value, is_ready = stack.pop()
        if is_ready:
            order.append(value)
        elif value not in seen and not stop(value):
            seen.add(value)
            stack.append((value, True))
            stack += ((operand, False) for operand in reversed(value.operands))
    return order


def label(value: Value, name: str | None, module: str | None) -> None:
    """Names a result, and its intermediates after it. Values that have a name keep it."""
    for each in upstream([value] if name else [], stop=lambda other: other.name is not None):
        each.name = name if each is value else f"{name}.{(each.kind or 'constant').lower()}"
        each.module = module


def known(value: Value, what: str = "the operand") -> Array:
    """The elements of a value that depends on no input. Those of a literal may be Sizes."""
    if value.depends_on == "inputs":
        raise Refused(f"{what} must be a constant, but depends on an input")
    for each in upstream([value], stop=lambda other: other.data is not None):
        assert each.source
        dim = sizes.fixed(each.dim)
        if prod(dim) > FOLDED_ELEMENTS:
            raise Refused(f"{what} needs a constant of {each.size:,} elements, over the limit of {FOLDED_ELEMENTS:,}")
        sizes.fixed(dict(each.attributes))
        operands = {port: numbers_in(operand) for port, operand in each.source.inputs.items()}
        result = reference.evaluate(each.source.graph, operands)[_result_name(each.port)]
        each.data = to_storage(result, each.dtype).reshape(dim)
    assert value.data is not None
    return value.data


def numbers_in(value: Value) -> Array:
    """Its elements as a graph holds them. A Size among them must keep its value."""
    data = known(value)
    return (np.array(sizes.fixed(data.tolist())) if data.dtype == object else data).reshape(data.shape or 1)


def node(
    tag: str,
    inputs: Mapping[str, Value | None],
    outputs: Mapping[str, DType],
    *,
    declared_dim: Shape | None = None,
    fold: bool = True,
    **attributes: Any,
) -> list[Value]:
    """A node's results, in the order of `outputs`. Ports and attributes that are None are left out.

    `declared_dim` is for an op that cannot infer its result. Work on literals gives literals, unless `fold` is off:
    a result whose size follows the model's dimensions is better left as a node.
    """
    operands = {port: value for port, value in inputs.items() if value is not None}
    if any(value.size == 0 for value in operands.values()):
        raise Refused(f"{tag} cannot take a tensor with no elements")
    attributes = {key: _plain(value) for key, value in attributes.items() if value is not None}
    if DType.DOUBLE in (*outputs.values(), *(value.dtype for value in operands.values())):
        attributes["compute_data_type"] = "DOUBLE"
    graph = _infer(tag, operands, outputs, attributes, declared_dim)
    source = Source(tag, attributes, operands, graph, declares_dim=declared_dim is not None)
    origins = {value.depends_on for value in operands.values()}
    origin: Literal["constants", "weights", "inputs"] = "constants"
    if "inputs" in origins or tag == "RNG":
        origin = "inputs"
    elif "weights" in origins:
        origin = "weights"
    varies = any(value.varies for value in operands.values()) or sizes.varies([attributes, declared_dim])
    results = [
        Value(graph.tensors[_result_name(port)].dim, dtype, origin, source, port) for port, dtype in outputs.items()
    ]
    if varies:
        dims = {port: value.graph_dim for port, value in operands.items()}
        for result in results:
            result.dim = tuple(declared_dim or result_dim(tag, result.port, dims, attributes, result.dim))
            result.varies = True
            for size in result.dim:
                sizes.assume_at_least(size, 1)
        return [_as_shape(result) or result for result in results]
    folds = fold and all(value.is_literal for value in operands.values())
    return [
        constant(known(result)) if origin == "constants" and (folds or result.size == 1) else result
        for result in results
    ]


def _as_shape(result: Value) -> Value | None:
    """The result as a literal, if its node is arithmetic on shapes."""
    source = result.source
    assert source
    if result.depends_on != "constants" or sizes.varies(source.attributes):
        return None
    for each in (result, *result.operands):
        if sizes.varies(each.dim) or each.size > shape_arithmetic.ELEMENTS or each.dtype.is_float:
            return None
    if any(each.varies and not each.is_literal for each in result.operands):
        return None
    operands = {port: known(each).astype(object).reshape(each.graph_dim) for port, each in source.inputs.items()}
    folded = shape_arithmetic.fold(source.tag, operands, source.attributes)
    return None if folded is None else constant(folded, result.dtype)


def _result_name(port: str) -> str:
    return f"result {port}"


def _plain(attribute: Any) -> Any:
    """An attribute as YAML holds it: lists and Python's own numbers."""
    if isinstance(attribute, list | tuple | range):
        return [_plain(each) for each in attribute]
    return attribute.tolist() if isinstance(attribute, np.ndarray | np.generic) else attribute


def _infer(
    tag: str,
    operands: Mapping[str, Value],
    outputs: Mapping[str, DType],
    attributes: Mapping[str, Any],
    declared_dim: Shape | None,
) -> Graph:
    tensors: dict[str, dict[str, Any]] = {
        port: {"dim": list(value.graph_dim), "data_type": value.dtype.name} for port, value in operands.items()
    }
    results = {port: _result_name(port) for port in outputs}
    for port, dtype in outputs.items():
        tensors[results[port]] = {"dim": _plain(declared_dim), "data_type": dtype.name}
    entry = {"tag": tag, "name": tag, **attributes, "inputs": {port: port for port in operands}, "outputs": results}
    return _load(json.dumps({"tensors": tensors, "nodes": [entry], "outputs": list(results.values())}))


@functools.lru_cache(maxsize=1024)  # a model's layers repeat
def _load(document: str) -> Graph:
    try:
        return spec.load(json.loads(document))
    except GraphError as error:
        raise Refused("; ".join(each.message for each in error.diagnostics)) from None
