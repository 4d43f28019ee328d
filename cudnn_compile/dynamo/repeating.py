"""The nodes that every plan computes for itself, so that their results are neither saved nor passed between plans.

They are constants, and attention's masks. A plan that sees how a mask is made turns it into bounds, and so skips the
hidden tiles; one that is handed the mask reads all of it. Constants fold into the steps that read them.
"""

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.flop_counter import flop_registry

from cudnn_compile.dynamo.traced import owner_of, tensors_in, written_inputs
from cudnn_compile.dynamo.whole_ops import mask_of

_LONGEST_CHAIN = 100  # nodes, one after another: a piece gathers them by recursion


def repeated_nodes(graph: Graph) -> set[Node]:
    """None of them reads an input that the graph writes, since a later plan would find the new value there."""
    written = written_inputs(graph)
    constants: set[Node] = set()
    depths: dict[Node, int] = {}  # of the nodes that only broadcast and combine constants and smaller tensors
    for node in filter(_is_cheap, graph.nodes):
        operands = [each for each in node.all_input_nodes if tensors_in(each) and each.op != "get_attr"]
        others = [each for each in operands if each not in depths]
        depth = 1 + max((depths.get(each, 0) for each in operands), default=0)
        only_broadcasts = all(_is_smaller(each, node) and owner_of(each) not in written for each in others)
        if only_broadcasts and depth <= _LONGEST_CHAIN:
            depths[node] = depth
            if constants.issuperset(operands):
                constants.add(node)
    of_masks = {mask for node in graph.nodes if (mask := mask_of(node)) in depths}
    for node in reversed(depths):
        if node in of_masks:
            of_masks.update(each for each in node.all_input_nodes if each in depths)
    return constants | of_masks


def _is_cheap(node: Node) -> bool:
    """One of PyTorch's own operators that gives the same tensor each time, and is no product."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload) or not isinstance(node.meta.get("val"), torch.Tensor):
        return False
    is_pure = not target._schema.is_mutable and torch.Tag.nondeterministic_seeded not in target.tags
    return target.namespace in ("aten", "prims") and is_pure and target.overloadpacket not in flop_registry


def _is_smaller(operand: Node, result: Node) -> bool:
    """By its number of axes above 1, since comparing sizes that vary would add a guard."""

    def long_axes(node: Node) -> int:
        return sum(not statically_known_true(size == 1) for tensor in tensors_in(node) for size in tensor.shape)

    return long_axes(operand) < long_axes(result)
