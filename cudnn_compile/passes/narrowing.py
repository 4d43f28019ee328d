"""Computing only the part of a tensor that is read: a slice moves up through the nodes before it.

A prefill that predicts from its last token so runs its last layer's attention and MLP for that token alone.
"""

from dataclasses import replace
from math import prod

from cudnn_compile.ir import Graph, Node
from cudnn_compile.ops.shapes import packed_like
from cudnn_compile.ops.views import Reshape, Slice
from cudnn_compile.passes.boxes import Box, around, dim_of, whole, within
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.rules import Narrowed, narrowed


def _plan(graph: Graph) -> dict[int, Narrowed]:
    """By a node's id, the least of it that its readers need, if they all were narrowed too."""
    needed = {tensor.name: whole(tensor.dim) for tensor in graph.having("output")}
    found = {}
    for node in reversed(graph.nodes):
        result, *others = (graph.tensors[name] for name in node.outputs.values())
        box = needed.get(result.name, whole(result.dim))
        part = None if others else narrowed(node.op, node, graph, box)
        if part and (node.op.pattern in ("elementwise", "view") or 2 * prod(dim_of(part.result)) <= result.size):
            found[id(node)] = part
        for port, name in node.inputs.items():
            read = found[id(node)].inputs[port] if id(node) in found else whole(graph.tensors[name].dim)
            needed[name] = around(needed.get(name, read), read, graph.tensors[name].dim)
    return found


class _Narrower(Editor):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.parts: dict[str, tuple[str, Box]] = {}  # for a tensor that is computed in part: where, and which

    def _operand(self, node: Node, name: str, box: Box) -> str:
        name, held = self.parts.get(name) or (name, whole(self.tensors[name].dim))
        return name if box == held else self.view(node, within(box, held), name)

    def narrow(self, node: Node, part: Narrowed) -> None:
        ((port, name),) = node.outputs.items()
        result, dim = self.tensors[name], dim_of(part.result)
        if dim != result.dim:
            name = self.tensor_like(name, dim=dim, stride=packed_like(result, dim))
            self.parts[result.name] = name, part.result
        inputs = {each: self._operand(node, read, part.inputs[each]) for each, read in node.inputs.items()}
        op = Reshape(dim) if isinstance(part.op, Slice | Reshape) else part.op  # the operand is already sliced
        self.add(replace(node, op=op, inputs=inputs, outputs={port: name}))


def narrow(graph: Graph) -> Graph:
    """Narrowing starts at products and sums. Elementwise work on whole tensors stays whole, since it costs little."""
    if not any(isinstance(node.op, Slice) for node in graph.nodes):
        return graph
    plan, narrower = _plan(graph), _Narrower(graph)
    for node in graph.nodes:
        part = plan.get(id(node))
        is_heavy = node.op.pattern not in ("elementwise", "view")
        if part and (is_heavy or not narrower.parts.keys().isdisjoint(node.inputs.values())):
            narrower.narrow(node, part)
        else:
            narrower.add(node)
    return narrower.result()
