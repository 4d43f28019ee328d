"""POINTWISE."""

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node
from cudnn_compile.ops.pointwise import Pointwise, is_positionless
from cudnn_compile.passes.boxes import Box
from cudnn_compile.passes.rules import Narrowed, broadcasting, narrowed


@narrowed.register
def _narrowed(op: Pointwise, node: Node, graph: Graph, box: Box) -> Narrowed | None:
    reads_int4 = any(graph.tensors[name].dtype is DType.INT4 for name in node.inputs.values())  # two share a byte
    return broadcasting(node, graph, box) if is_positionless(op) and not reads_int4 else None
