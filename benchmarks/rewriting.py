"""Finding runs of nodes in a graph, and replacing each by one node."""

from collections.abc import Callable
from dataclasses import replace

from cudnn_compile import ir
from cudnn_compile.ops.pointwise import Pointwise

Rule = Callable[[ir.Graph, ir.Node], ir.Node | None]  # the node that replaces a run that ends at this one, if any


def rewritten(graph: ir.Graph, *rules: Rule) -> ir.Graph:
    """Each node is replaced by the first rule that matches it. Nodes that are no longer read are dropped."""
    needed = {tensor.name for tensor in graph.having("output")}
    nodes = []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs.values()):
            replacements = (rule(graph, node) for rule in rules)
            nodes.append(next(filter(None, replacements), node))
            needed.update(nodes[-1].inputs.values())
    return replace(graph, nodes=tuple(reversed(nodes)))


def private_producer(graph: ir.Graph, name: str) -> ir.Node | None:
    """The node that writes a tensor, if that is no output and has one reader."""
    is_private = graph.tensors[name].role == "virtual" and len(graph.consumers[name]) == 1
    return graph.producers[name] if is_private else None


def feeders(graph: ir.Graph, node: ir.Node | None, mode: str) -> list[tuple[ir.Node, ir.Tensor]]:
    """If `node` is of this binary mode: the private producer of each full-sized operand, with the other operand."""
    if node is None or not isinstance(node.op, Pointwise) or node.op.mode != mode:
        return []
    a, b = (graph.tensors[name] for name in node.inputs.values())
    dim = graph.tensors[node.outputs["OUT_0"]].dim
    return [
        (producer, other)
        for operand, other in ((a, b), (b, a))
        if operand is not other and operand.dim == dim and (producer := private_producer(graph, operand.name))
    ]


def is_per_channel(tensor: ir.Tensor, image: ir.Tensor) -> bool:
    """Whether `tensor` has one value for each channel of `image`, whose dims are [N, C, spatial...]."""
    return tensor.dim == (1, image.dim[1], *[1] * (len(image.dim) - 2))
