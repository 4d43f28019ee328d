"""Elementwise work that belongs with its readers, and not in the epilogue before it."""

from cudnn_compile.ir import Graph, Node, Tensor
from cudnn_compile.ops.indexed import indexed_inputs
from cudnn_compile.ops.pointwise import is_positionless


def _large_operands(node: Node, graph: Graph) -> list[Tensor]:
    size = max(graph.tensors[name].size for name in (*node.inputs.values(), *node.outputs.values()))
    operands = (graph.tensors[name] for name in dict.fromkeys(node.inputs.values()))
    return [operand for operand in operands if operand.size == size]


def _summed(graph: Graph) -> set[str]:
    """The tensors that lead to a sum through elementwise work of their own size."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op.pattern == "rows" or (is_positionless(node.op) and node.outputs["OUT_0"] in found):
            found.update(operand.name for operand in _large_operands(node, graph))
    return found


def _must_be_stored(tensor: Tensor, graph: Graph) -> bool:
    readers = graph.consumers[tensor.name]
    fuse = all(reader.op.pattern in ("elementwise", "rows") for reader in readers)
    return tensor.role != "virtual" or not fuse or tensor.name in indexed_inputs(readers)


def deferred_nodes(graph: Graph) -> set[int]:
    """The ids of the nodes whose results would cost more to store than to compute again from their operands.

    A loss widens the logits. A norm that is spelled out widens its input, or needs it as well as its square.
    """
    summed, deferred = _summed(graph), dict[str, int]()
    for node in (node for node in graph.nodes if is_positionless(node.op)):
        result, large = graph.tensors[node.outputs["OUT_0"]], _large_operands(node, graph)
        if not large or _must_be_stored(result, graph):
            continue
        widens = len(large) == 1 and large[0].dtype.size < result.dtype.size
        follows = all(operand.name in deferred for operand in large)
        # To read one more operand again is cheaper than to write the result and read it back.
        are_kept_anyway = len(large) <= 2 and all(
            t.role != "virtual" or len(graph.consumers[t.name]) > 1 for t in large
        )
        are_no_wider = all(operand.dtype.size <= result.dtype.size for operand in large)
        if widens or (result.name in summed and are_no_wider and (follows or are_kept_anyway)):
            deferred[result.name] = id(node)
    return set(deferred.values())
