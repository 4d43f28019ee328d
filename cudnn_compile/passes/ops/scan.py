"""SCAN."""

from cudnn_compile.ir import Graph, Node
from cudnn_compile.ops.scan import Scan
from cudnn_compile.passes.editing import Editor
from cudnn_compile.passes.rules import expand, sum_length


@expand.register
def _scan(op: Scan, node: Node, editor: Editor) -> None:
    editor.keep(node, {"X": editor.in_memory(node, node.inputs["X"])})


@sum_length.register
def _length(op: Scan, node: Node, graph: Graph) -> int:
    return graph.dims_at(node)["X"][op.axis]
