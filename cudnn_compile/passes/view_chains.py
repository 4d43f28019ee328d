"""Shortening chains of views. PyTorch flattens a linear layer's rows and unflattens them, and most of that cancels."""

from dataclasses import replace

from cudnn_compile.ir import Graph, Node, Operation, Shape
from cudnn_compile.ops.views import Concatenate, Reshape, Slice, Transpose, View
from cudnn_compile.passes.editing import Editor


def _as_one(first: Operation, second: Operation) -> View | None:
    if isinstance(first, Reshape) and isinstance(second, Reshape):
        return second
    if isinstance(first, Transpose) and isinstance(second, Transpose):
        return Transpose(second.result_dim(first.permutation))
    return None


def _changes_nothing(op: Operation, dim: Shape) -> bool:
    if isinstance(op, Transpose):
        return op.permutation == tuple(range(len(dim)))
    return isinstance(op, Reshape | Slice) and op.result_dim(dim) == dim


def shorten_chains(graph: Graph) -> Graph:
    """Joins neighbouring reshapes and transposes, and drops those that do nothing. It leaves dead nodes behind."""
    editor, same, views = Editor(graph), dict[str, str](), dict[str, Node]()
    for node in graph.nodes:
        node = replace(node, inputs={port: same.get(name, name) for port, name in node.inputs.items()})
        if isinstance(node.op, View):
            earlier = views.get(node.inputs["X"])
            if earlier and (joined := _as_one(earlier.op, node.op)):
                node = replace(node, op=joined, inputs=earlier.inputs)
            x, y = graph.tensors[node.inputs["X"]], graph.tensors[node.outputs["Y"]]
            if y.role == "virtual" and _changes_nothing(node.op, x.dim):
                same[y.name] = x.name
                continue
            views[y.name] = node
        editor.add(node)
    return editor.result()


def nest_concatenations(graph: Graph) -> Graph:
    """One that adds a part to either end of an earlier one takes that as a part, as in a densely connected block.

    Each is then a window on the next, and no part is copied.
    """
    nodes, joined = [], dict[tuple[Operation, tuple[str, ...]], str]()
    for node in graph.nodes:
        if isinstance(node.op, Concatenate):
            parts = tuple(node.inputs.values())
            joined.setdefault((node.op, parts), node.outputs["Y"])
            if earlier := joined.get((node.op, parts[:-1])):
                node = replace(node, inputs={"0": earlier, "1": parts[-1]})
            elif earlier := joined.get((node.op, parts[1:])):
                node = replace(node, inputs={"0": parts[0], "1": earlier})
        nodes.append(node)
    return graph if tuple(nodes) == graph.nodes else replace(graph, nodes=tuple(nodes))
