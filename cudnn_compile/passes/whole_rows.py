"""Nodes that treat a tensor as rows along its last axis. Such a norm and such a view can swap places."""

from dataclasses import replace

from cudnn_compile.ir import Graph, Node, Operation
from cudnn_compile.ops.norm import LayerNorm, RmsNorm
from cudnn_compile.ops.views import Concatenate, Reshape, Slice, Transpose


def normalizes_rows(node: Node, graph: Graph) -> bool:
    """Whether it is a norm of the last axis alone, whose only result is a virtual Y."""
    if not (isinstance(node.op, LayerNorm | RmsNorm) and node.outputs.keys() == {"Y"}):
        return False
    dims = graph.dims_at(node)
    return node.op.axes(dims) == (len(dims["X"]) - 1,) and graph.tensors[node.outputs["Y"]].role == "virtual"


def moves_whole_rows(node: Node, graph: Graph) -> bool:
    """Whether it is a view or a concatenation that leaves the last axis as it is."""
    if isinstance(node.op, Transpose):
        return node.op.permutation[-1] == len(node.op.permutation) - 1
    if not isinstance(node.op, Reshape | Slice | Concatenate):
        return False
    return len({dim[-1] for dim in graph.dims_at(node).values()}) == 1 and len(graph.dims_at(node)["Y"]) > 1


def for_one_column(op: Operation) -> Operation:
    """The op of such a node, for tensors whose rows are one element each."""
    if isinstance(op, Reshape):
        return Reshape((*op.dim[:-1], 1))
    if isinstance(op, Slice):
        return replace(op, slices=(*op.slices[:-1], (0, 1)))
    return op
