"""Zeros that need not be stored: a PAD before a convolution, and the PADs that make up the gradient of slices."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from operator import add
from typing import NamedTuple

from cudnn_compile.ir import Graph, Node, Shape
from cudnn_compile.ops.convolution import ConvDgrad, Convolution
from cudnn_compile.ops.indexing import Pad
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.views import Concatenate, Slice
from cudnn_compile.passes.editing import Editor
from cudnn_compile.sizes import varies


class _Margins(NamedTuple):
    """The elements before and after each axis."""

    before: Shape
    after: Shape


def _keeps_type(node: Node, graph: Graph) -> bool:
    return graph.tensors[node.inputs["X"]].dtype is graph.tensors[node.outputs["Y"]].dtype


def _zeros_added(node: Node | None, graph: Graph) -> _Margins | None:
    """None unless the node only puts fixed numbers of zeros around its operand."""
    if not (node and isinstance(node.op, Pad) and node.op.value == 0 and _keeps_type(node, graph)):
        return None
    counts = (*node.op.pre_padding, *node.op.post_padding)
    return None if varies(*counts) or min(counts) < 0 else _Margins(node.op.pre_padding, node.op.post_padding)


def _cropped(node: Node, graph: Graph) -> _Margins | None:
    """None unless the node only takes fixed numbers of elements off the ends of its operand."""
    if isinstance(node.op, Pad):
        before, after = (tuple(-count for count in counts) for counts in (node.op.pre_padding, node.op.post_padding))
    elif isinstance(node.op, Slice) and set(node.op.slice_strides) == {1}:
        before = tuple(start for start, _ in node.op.slices)
        after = tuple(size - stop for size, (_, stop) in zip(graph.dims_at(node)["X"], node.op.slices, strict=True))
    else:
        return None
    is_crop = not varies(*before, *after) and min(*before, *after) >= 0 and _keeps_type(node, graph)
    return _Margins(before, after) if is_crop else None


def _with_more_padding(node: Node, margins: _Margins | None, graph: Graph) -> Convolution | None:
    """None if the margins are not spatial, or a filter could then lie wholly in padding, which fast engines refuse."""
    op = node.op
    if not (margins and isinstance(op, Convolution)) or any((*margins.before[:2], *margins.after[:2])):
        return None
    before = tuple(map(add, op.pre_padding, margins.before[2:]))
    after = tuple(map(add, op.post_padding, margins.after[2:]))
    reaches = op.reaches(graph.dims_at(node)[op.roles.w])
    fits = all(max(ends) < reach for *ends, reach in zip(before, after, reaches, strict=True))
    return replace(op, pre_padding=before, post_padding=after) if fits else None


def _folded(node: Node, graph: Graph) -> Node:
    """The convolution that does the work of this node and the one before it; or else the node."""
    if "X" not in node.inputs or (earlier := graph.producers.get(node.inputs["X"])) is None:
        return node
    if padded := _with_more_padding(node, _zeros_added(earlier, graph), graph):
        return replace(node, op=padded, inputs={**node.inputs, "X": earlier.inputs["X"]})
    uncropped = graph.tensors[node.inputs["X"]]
    is_private = uncropped.role == "virtual" and len(graph.consumers[uncropped.name]) == 1
    margins = _cropped(node, graph) if isinstance(earlier.op, ConvDgrad) and is_private else None
    if cropping := _with_more_padding(earlier, margins, graph):
        rounds = earlier.rounds_result or node.rounds_result
        return replace(earlier, op=cropping, outputs={"DX": node.outputs["Y"]}, rounds_result=rounds)
    return node


def fold_into_convolutions(graph: Graph) -> Graph:
    """Zeros around X, or a crop of DX, become the convolution's own padding. It leaves dead nodes behind."""
    return replace(graph, nodes=tuple(_folded(node, graph) for node in graph.nodes))


class _Part(NamedTuple):
    """A tensor that fills `start` to `stop` along `axis` of one that is otherwise zero."""

    axis: int
    start: int
    stop: int
    name: str


def _padded_part(node: Node, graph: Graph) -> list[_Part]:
    margins = _zeros_added(node, graph)
    axes = [axis for axis, ends in enumerate(zip(*margins, strict=True)) if any(ends)] if margins else []
    if not margins or len(axes) != 1:
        return []
    (axis,), x = axes, graph.tensors[node.inputs["X"]]
    start = margins.before[axis]
    return [] if varies(x.dim[axis]) else [_Part(axis, start, start + x.dim[axis], x.name)]


def _added_parts(node: Node, parts: Mapping[str, list[_Part]], graph: Graph) -> list[_Part]:
    """In order, the parts of both terms of a sum in which no two meet, so that it computes nothing."""
    if not (isinstance(node.op, Pointwise) and node.op == Pointwise("ADD")):
        return []
    terms, total = [graph.tensors[name] for name in node.inputs.values()], graph.tensors[node.outputs["OUT_0"]]
    if not all(parts.get(term.name) and (term.dim, term.dtype) == (total.dim, total.dtype) for term in terms):
        return []
    found = sorted(part for term in terms for part in parts[term.name])
    are_apart = all(first.axis == second.axis and first.stop <= second.start for first, second in pairwise(found))
    is_exact = total.dtype.is_float and node.compute.is_float and node.compute.size >= max(4, total.dtype.size)
    return found if are_apart and is_exact else []


def concatenate_padded_terms(graph: Graph) -> Graph:
    """A sum of padded tensors that tile it becomes their concatenation. It leaves dead nodes behind."""
    editor, parts = Editor(graph), dict[str, list[_Part]]()
    for node in graph.nodes:
        if not (found := _padded_part(node, graph) or _added_parts(node, parts, graph)):
            editor.add(node)
            continue
        (result,) = node.outputs.values()
        parts[result], axis = found, found[0].axis
        if sum(part.stop - part.start for part in found) == graph.tensors[result].dim[axis]:
            # All the readers of a part must see one rounding of it, as they did of the sum.
            names = [editor.copy(node, part.name) if node.rounds_result else part.name for part in found]
            inputs = {str(number): name for number, name in enumerate(names)}
            editor.add(Node(node.name, Concatenate(axis), inputs, {"Y": result}))
        else:
            editor.add(node)
    return editor.result()
