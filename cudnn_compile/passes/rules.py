"""What the passes ask of each op. The modules of `passes.ops` register the answers."""

from collections.abc import Iterator, Mapping
from functools import singledispatch
from typing import NamedTuple

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Operation, Shape
from cudnn_compile.ops.integers import Integers
from cudnn_compile.passes.boxes import Box, of_operand
from cudnn_compile.passes.editing import Editor


@singledispatch
def expand(op: Operation, node: Node, editor: Editor) -> None:
    """Adds the node to `editor`, as simpler nodes where the kernels need that."""
    editor.keep(node)


@singledispatch
def repackings(op: Operation, node: Node, region: Graph) -> Iterator[Editor]:
    """Ways to copy a contraction's tensors into the types and layouts that fast engines need.

    Each editor holds the copies and the contraction. None is offered for a contraction that is already in such a form.
    """
    return iter(())


class Narrowed(NamedTuple):
    """`op` makes the box `result` of a node's only output from these boxes of its inputs, by port."""

    op: Operation
    result: Box
    inputs: Mapping[str, Box]


@singledispatch
def narrowed(op: Operation, node: Node, graph: Graph, box: Box) -> Narrowed | None:
    """How to compute `box` of the node's only output, or a box that holds it. None if only the whole can be."""
    return None


def broadcasting(node: Node, graph: Graph, box: Box) -> Narrowed:
    """That for a node whose inputs all broadcast to its output."""
    inputs = {port: of_operand(box, graph.tensors[name].dim) for port, name in node.inputs.items()}
    return Narrowed(node.op, box, inputs)


@singledispatch
def is_provisional(op: Operation) -> bool:
    """Whether a repacking's node makes sense only among the others, so that it is verified and timed only with them."""
    return False


@singledispatch
def sum_length(op: Operation, node: Node, graph: Graph) -> int:
    """The most terms that the node adds up for one result."""
    return 1


@singledispatch
def multiplications(op: Operation, node: Node, graph: Graph) -> int:
    """The fewest multiplications that a contraction needs."""
    return sum(graph.tensors[name].size for name in node.outputs.values()) * sum_length(op, node, graph)


@singledispatch
def lengths_in_use(op: Operation, node: Node, port: str, graph: Graph) -> tuple[int, int]:
    """The shortest and longest sequence lengths that a `length` port is timed on."""
    raise NotImplementedError(op.tag)


@singledispatch
def integers_in_use(op: Operation, node: Node, port: str, graph: Graph) -> Integers:
    """The indices or offsets that an `integers` port is verified and timed on."""
    raise NotImplementedError(op.tag)


@singledispatch
def softmax_roundoff(op: Operation, node: Node, graph: Graph) -> float:
    """The relative error that the node's softmax may add; 0 if it has none."""
    return 0.0


@singledispatch
def share_read(op: Operation, node: Node, graph: Graph, port: str) -> float:
    """The share of an input's elements that the node must read."""
    return 1.0


@singledispatch
def statistic_dim(op: Operation, node: Node, graph: Graph) -> Shape | None:
    """The dims of a per-row result, for a node that sums along rows only. Nodes over the same rows may fuse."""
    return None


@singledispatch
def reshaped(op: Operation, dims: Mapping[str, Shape], new: Mapping[str, Shape]) -> Operation | None:
    """For a node that sums: the op that does the same once a reshape of X has changed the `dims` at its ports."""
    return None


def common_16bit_type(a: DType, b: DType) -> DType | None:
    """A tensor-core type that holds every value of both, if their product is not one of integers."""
    wide = {dtype for dtype in (a, b) if dtype.size > 1}
    if not wide:
        return DType.HALF if a.is_float or b.is_float else None
    return wide.pop() if len(wide) == 1 and all(dtype.is_16bit for dtype in wide) else None
