"""Computing an epilogue's small operands before its product, if the graph has them after it.

A diffusion model projects its time embedding after the convolution that it is added to. In that order, the sum would
be a pass of its own over the image.
"""

from collections import defaultdict
from dataclasses import replace

from cudnn_compile.ir import Graph, Node
from cudnn_compile.ir.regions import ancestors, last_needed
from cudnn_compile.ops.indexing import Update
from cudnn_compile.ops.pointwise import is_positionless


def _late_operands(graph: Graph) -> dict[int, list[str]]:
    """By a contraction's position, the small operands of its epilogue that need a later product or sum."""
    late: dict[int, list[str]] = defaultdict(list)
    last_heavy, epilogue_of = last_needed(graph, "contraction", "rows", "standalone"), dict[str, int]()
    for position, node in enumerate(graph.nodes):
        if node.op.pattern == "contraction":
            epilogue_of.update(dict.fromkeys(node.outputs.values(), position))
        elif is_positionless(node.op):
            result = graph.tensors[node.outputs["OUT_0"]]
            whole = [name for name in node.inputs.values() if graph.tensors[name].dim == result.dim]
            product = max((last_heavy[name] for name in whole), default=-1)
            if any(epilogue_of.get(name) == product for name in whole):
                epilogue_of[result.name] = product
                late[product] += (name for name in node.inputs.values() if last_heavy[name] > product)
    return {product: names for product, names in late.items() if names}


def compute_operands_early(graph: Graph) -> Graph:
    if not (late := _late_operands(graph)):
        return graph
    positions = {id(node): position for position, node in enumerate(graph.nodes)}
    waiting, nodes = dict(graph.producers), list[Node]()

    def take(node: Node) -> None:
        if any(name in waiting for name in node.outputs.values()):
            nodes.append(node)
            for name in node.outputs.values():
                del waiting[name]

    for position, node in enumerate(graph.nodes):
        for name in late.get(position, ()):
            needed = ancestors([name], waiting)
            # An update in place must stay behind the readers of what it overwrites.
            if not any(each is node or isinstance(each.op, Update) for each in needed):
                for each in sorted(needed, key=lambda each: positions[id(each)]):
                    take(each)
        take(node)
    return replace(graph, nodes=tuple(nodes))
