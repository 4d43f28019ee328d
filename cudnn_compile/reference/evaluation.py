"""Evaluates a graph node by node."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cudnn_compile.diagnostics import UnsupportedError, UsageError
from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Operation, Shape, Tensor
from cudnn_compile.ops.precision import precision_of
from cudnn_compile.reference.conversion import Array, to_storage
from cudnn_compile.reference.packing import is_packed, unpacked


@dataclass(frozen=True)
class Ports:
    """A node's operands. Indexing by port gives one in the type that the node computes in."""

    stored: Mapping[str, Array]
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    compute: type[np.number[Any]]

    def __getitem__(self, port: str) -> Array:
        return self.stored[port].astype(self.compute, copy=False)

    def __contains__(self, port: str) -> bool:
        return port in self.stored

    @property
    def dims(self) -> dict[str, Shape]:
        return {port: value.shape for port, value in self.stored.items()} | {p: t.dim for p, t in self.outputs.items()}


@singledispatch
def apply(op: Operation, ports: Ports) -> Mapping[str, Array]:
    """A node's results by port, before they are converted to their tensors' types."""
    raise UnsupportedError(f"{op.tag} has no reference")


@singledispatch
def summed_terms(op: Operation, dims: Mapping[str, Shape]) -> int:
    """The length of a node's longest sum, given the dims at its ports."""
    return 1


def evaluate(graph: Graph, inputs: Mapping[str, ArrayLike], *, rounded: bool = False) -> dict[str, Array]:
    """The graph's outputs in logical shape: floats as float64, integers and BOOLEAN in their own types.

    `inputs` holds the inputs and host scalars, which are first converted to their declared types. By default the
    arithmetic is float64, and the only real conversions are those to FP8, integers and BOOLEAN, and those that
    `ops.precision` asks of every evaluation. With `rounded`, every tensor is rounded to its type and each node computes
    in its compute type, or in float32 where that is narrower.
    """
    outputs = {}
    for tensor, value in trace(graph, inputs, rounded=rounded):
        if tensor.role == "output":
            outputs[tensor.name] = np.array(value, np.float64 if tensor.dtype.is_float else None, order="C")
    return outputs


def trace(graph: Graph, inputs: Mapping[str, ArrayLike], *, rounded: bool = False) -> Iterator[tuple[Tensor, Array]]:
    """Each tensor and its value, in the order that `evaluate` finds them. It keeps only those still to be read.

    A weight is looked up at its first reader, so a model that stays in its files is never in memory whole.
    """
    values, always_rounded = {}, precision_of(graph).rounded
    for tensor in graph.having("input", "scalar", "constant"):
        if not tensor.weight:
            values[tensor.name] = _given(tensor, inputs)
            yield tensor, values[tensor.name]
    for node in graph.nodes:
        for name in node.inputs.values():
            if name not in values:
                values[name] = _given(graph.tensors[name], inputs)
                yield graph.tensors[name], values[name]
        operands = {port: values[name] for port, name in node.inputs.items()}
        read = {port: graph.tensors[name] for port, name in node.inputs.items()}
        outputs = {port: graph.tensors[name] for port, name in node.outputs.items()}
        ports = Ports(operands, read, outputs, _compute(node, rounded))
        with np.errstate(all="ignore"):
            results = apply(node.op, ports)
        for name in set(node.inputs.values()):
            if graph.consumers[name][-1] is node:
                del values[name]
        for port, tensor in outputs.items():
            converted = _convert(results[port], tensor.dtype, rounded or tensor.name in always_rounded)
            value = np.broadcast_to(converted, tensor.dim)
            if graph.consumers[tensor.name]:
                values[tensor.name] = value
            yield tensor, value


def _compute(node: Node, rounded: bool) -> type[np.number[Any]]:
    if node.compute is DType.INT64:
        return np.int64
    return np.float32 if rounded and node.compute is not DType.DOUBLE else np.float64


def _convert(value: Array, dtype: DType, rounded: bool) -> Array:
    if dtype.is_float and not dtype.is_fp8 and not rounded:
        return np.asarray(value, np.float64)
    return to_storage(value, dtype)


def _given(tensor: Tensor, inputs: Mapping[str, ArrayLike]) -> Array:
    source = tensor.value if tensor.role == "constant" else inputs.get(tensor.name)
    if source is None:
        raise UsageError(f"no value was given for {tensor.name!r}")
    value = np.asarray(source)
    if is_packed(tensor, value.shape, value.dtype):
        return unpacked(tensor, value)
    check_shape(tensor, value.shape)
    return to_storage(value, tensor.dtype).reshape(tensor.dim)


def check_shape(tensor: Tensor, shape: Shape) -> None:
    """Raises unless data of this shape is `tensor`'s. A single element may come at any rank."""
    is_single = all(size == 1 for size in (*shape, *tensor.dim))
    if shape != tensor.dim and not is_single:
        as_bytes = f", or {list(tensor.as_passed.dim)} as uint8 bytes" if tensor.dtype is DType.INT4 else ""
        raise UsageError(
            f"{tensor.name!r} has shape {list(shape)}, but the graph declares {list(tensor.dim)}{as_bytes}"
        )
