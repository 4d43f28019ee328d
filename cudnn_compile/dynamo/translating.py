"""A piece of a traced graph as a graph document, whose inputs and outputs have PyTorch's strides."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch.fx import Graph, Node

from cudnn_compile.dtypes import DType
from cudnn_compile.dynamo import naming
from cudnn_compile.dynamo.partition import Piece
from cudnn_compile.dynamo.traced import Layout, Traced
from cudnn_compile.importing import elementwise as ew
from cudnn_compile.importing import views
from cudnn_compile.importing.aten import graphs
from cudnn_compile.importing.aten.calls import array_of, our_dtype
from cudnn_compile.importing.aten.sizes import Sizes
from cudnn_compile.importing.builder import Builder
from cudnn_compile.importing.sizes import written
from cudnn_compile.importing.values import Value, constant, empty
from cudnn_compile.ir import packed_strides
from cudnn_compile.reference.conversion import Array
from cudnn_compile.spec.limits import NAME_LENGTH

_LONGEST_NAME = NAME_LENGTH // 2


@dataclass(frozen=True)
class Translation:
    """A document, and the names of its tensors.

    `inputs` has only those that the plan reads, and `outputs` those that have elements. `updates` is by input.
    """

    document: dict[str, Any]
    inputs: Mapping[Node, str]
    outputs: Mapping[Node, str]
    updates: Mapping[Node, str]
    constants: Mapping[str, Array]
    seed: str | None

    @property
    def operands(self) -> Mapping[Node, str]:
        """The inputs that it reads, and then those that it only overwrites."""
        return {**self.inputs, **{node: name for node, name in self.updates.items() if node not in self.inputs}}


class NodesRefused(Exception):
    def __init__(self, reasons: Mapping[Node, str]) -> None:
        self.reasons = reasons


def translate(piece: Piece, traced: Traced, sizes: Sizes, frozen: Collection[Node]) -> Translation | None:
    """The inputs that are `frozen` become weights. None if the piece writes no element."""
    builder, names = Builder(), _names(piece, traced)
    layouts = {node: Layout.of(node, sizes) for node in (*piece.inputs, *piece.outputs)}
    graph, copies = _graph_of(piece)
    given = {copies[node]: _input(builder, names[node], layouts[node]) for node in piece.inputs}
    for node in piece.nodes:
        if node.op == "get_attr":
            given[copies[node]] = constant(array_of(attrgetter(node.target)(traced.module)))
    seed, refused = builder.input("random seed", [1], DType.INT64), dict[Node, str]()
    results = graphs.convert(graph, given, builder, sizes, seed, refused)
    if refused:
        raise NodesRefused({node: refused[copy] for node, copy in copies.items() if copy in refused})

    stored = []
    for node, result in zip((*piece.updates, *piece.outputs), results, strict=True):
        if 0 not in layouts[node].dim:
            value = views.expand(ew.cast(result, our_dtype(layouts[node].dtype)), layouts[node].dim)
            alias = names[node] if node in piece.updates else None
            builder.output(f"{alias}.updated" if alias else names[node], value, alias)
            stored.append(node)
    if not stored:
        return None
    imported = builder.finish(allow_tf32=graphs.allows_tf32(graph))
    document = {"name": traced.name, **imported.document, "nodes": naming.named_nodes(imported)}
    tensors = document["tensors"]
    inputs = {node: names[node] for node in piece.inputs if names[node] in tensors}
    outputs = dict(zip(stored, imported.outputs, strict=True))
    for node, name in inputs.items():
        if not layouts[node].has_strides(packed_strides(layouts[node].dim)):
            tensors[name]["stride"] = written(_strides(layouts[node]))
        if node in frozen:
            tensors[name]["weight"] = True
    for node, name in outputs.items():
        tensors.setdefault(name, {}).update(
            written({"dim": list(layouts[node].dim or [1]), "stride": _strides(layouts[node])})
        )
    updates = {node: outputs.pop(node) for node in piece.updates if node in outputs}
    return Translation(
        document, inputs, outputs, updates, imported.weights, seed.name if seed.name in tensors else None
    )


def _names(piece: Piece, traced: Traced) -> dict[Node, str]:
    """A distinct name for each input and output: the user's, where there is one."""
    names, taken = {}, {node.name for node in (*piece.inputs, *piece.outputs)}
    for node in (*piece.inputs, *piece.outputs):
        name = traced.names.get(node.name, node.name)
        names[node] = node.name if name in taken or len(name) > _LONGEST_NAME else name
        taken.add(names[node])
    return names


def _graph_of(piece: Piece) -> tuple[Graph, dict[Node, Node]]:
    """The piece alone. It returns the new values of its inputs, and then its outputs."""
    graph, copies = Graph(), {}
    for node in piece.inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = node.meta
    for node in piece.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta["nn_module_stack"] = naming.module_stack(node)
    graph.output([copies[node] for node in (*piece.updates.values(), *piece.outputs)])
    return graph, copies


def _input(builder: Builder, name: str, layout: Layout) -> Value:
    dtype = our_dtype(layout.dtype)
    return empty(layout.dim, dtype) if 0 in layout.dim else builder.input(name, layout.dim, dtype)


def _strides(layout: Layout) -> list[int]:
    """PyTorch's strides for axes of size 1 are arbitrary, and would make equal graphs differ."""
    packed = packed_strides(layout.dim)
    if layout.has_strides(packed):
        return list(packed or [1])
    return [step if size > 1 else layout.span for size, step in zip(layout.dim, layout.stride, strict=True)]
