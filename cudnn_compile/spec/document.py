"""Writes a typed graph as a graph file."""

import dataclasses
import math
from typing import Any

from cudnn_compile.ir import Graph, Node, Tensor
from cudnn_compile.sizes import Band, Size
from cudnn_compile.sizes.reals import Real


def to_document(graph: Graph) -> dict[str, Any]:
    """Strict-JSON data that loads as an equal graph, with `dim`, `stride` and `data_type` on every tensor."""
    return {
        "name": graph.name,
        **({"params": dict(graph.params)} if graph.params else {}),
        **(_ranges(graph.band) if graph.band else {}),
        **_changed_fields(graph.options),
        "tensors": {name: _tensor(tensor) for name, tensor in graph.tensors.items()},
        "nodes": [_node(node) for node in graph.nodes],
        "outputs": [tensor.name for tensor in graph.having("output")],
    }


def _ranges(band: Band) -> dict[str, Any]:
    requires = {"requires": list(map(str, band.requires))} if band.requires else {}
    return {"ranges": {each.name: [each.low, each.high] for each in band.ranges}, **requires}


def _plain(value: Any) -> Any:
    if isinstance(value, Size | Real):
        return repr(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no number for it
    return list(map(_plain, value)) if isinstance(value, tuple) else value


def _changed_fields(instance: Any, skip: tuple[str, ...] = ()) -> dict[str, Any]:
    values = (
        (field, getattr(instance, field.name)) for field in dataclasses.fields(instance) if field.name not in skip
    )
    return {field.name: _plain(value) for field, value in values if value != field.default or _is_minus_zero(value)}


def _is_minus_zero(value: object) -> bool:
    """It equals a default of 0.0, but gives other results."""
    return isinstance(value, float) and repr(value) == "-0.0"


def _tensor(tensor: Tensor) -> dict[str, Any]:
    entry = {"dim": _plain(tensor.dim), "stride": _plain(tensor.stride), "data_type": tensor.dtype.name}
    scalar = {"is_pass_by_value": True} if tensor.role == "scalar" else {}
    return entry | _changed_fields(tensor, skip=("name", "dtype", "role")) | scalar


def _node(node: Node) -> dict[str, Any]:
    return {
        "tag": node.op.tag,
        "name": node.name,
        **_changed_fields(node.op),
        "compute_data_type": node.compute.name,
        "inputs": dict(node.inputs),
        "outputs": dict(node.outputs),
    }
