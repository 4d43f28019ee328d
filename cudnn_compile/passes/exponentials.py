"""The denominator of a softmax or a logsumexp that is spelled out, as one node that reads a long row only once."""

from collections.abc import Mapping
from dataclasses import replace

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node
from cudnn_compile.ir.regions import last_needed
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.pointwise import Pointwise
from cudnn_compile.ops.reduction import Reduction
from cudnn_compile.ops.softmax import ExponentialSum
from cudnn_compile.passes.row_sums import SHORTEST_ROW

_LONGEST_HELD = 32768  # a row of up to so many elements stays in a block's registers


def _operands(name: str, mode: str, graph: Graph) -> list[str]:
    """Those of the node that makes this tensor, if it has that mode, and computes in FLOAT without rounding to less."""
    node = graph.producers.get(name)
    if not (node and isinstance(node.op, Pointwise | Reduction) and node.op.mode == mode):
        return []
    is_exact = node.compute is DType.FLOAT and graph.tensors[name].dtype in (DType.FLOAT, DType.BOOLEAN)
    return [node.inputs[port] for port in sorted(node.inputs)] if is_exact else []


def _unguarded(shift: str, graph: Graph) -> str:
    """The tensor t, if `shift` is 0 where |t| is infinite and t elsewhere. Otherwise `shift` itself."""
    match _operands(shift, "BINARY_SELECT", graph):
        case [zero, top, test] if graph.tensors[zero].value == 0 and (compared := _operands(test, "CMP_EQ", graph)):
            magnitude, limit = compared
            if graph.tensors[limit].value == float("inf") and _operands(magnitude, "ABS", graph) == [top]:
                return top
    return shift


def _as_one_pass(node: Node, graph: Graph, last_heavy: Mapping[str, int]) -> Node | None:
    if not (isinstance(node.op, Reduction) and _operands(node.outputs["Y"], "ADD", graph)):
        return None
    powers, total = graph.tensors[node.inputs["X"]], graph.tensors[node.outputs["Y"]]
    below = _operands(powers.name, "EXP", graph)
    if not (below and (terms := _operands(below[0], "SUB", graph))):
        return None
    x, shift = terms
    follows_a_product = last_heavy[x] >= 0 and isinstance(graph.nodes[last_heavy[x]].op, Matmul)
    suits_an_epilogue = follows_a_product and len(graph.consumers[powers.name]) == 1
    if powers.size <= (SHORTEST_ROW - 1 if suits_an_epilogue else _LONGEST_HELD) * total.size:
        return None
    top = _unguarded(shift, graph)
    has_its_rows = (graph.tensors[x].dim, graph.tensors[top].dim) == (powers.dim, total.dim)
    if not (has_its_rows and _operands(top, "MAX", graph) == [x] and isinstance(graph.producers[top].op, Reduction)):
        return None
    return replace(node, op=ExponentialSum(is_guarded=top != shift), inputs={"X": x, "TOP": top})


def sum_exponentials_at_once(graph: Graph) -> Graph:
    """It leaves dead nodes behind."""
    last_heavy = last_needed(graph, "contraction", "rows", "standalone")
    return replace(graph, nodes=tuple(_as_one_pass(node, graph, last_heavy) or node for node in graph.nodes))
