"""Work on a small A that a product can do for itself, in each of its blocks, to save a launch."""

from math import prod

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node, Tensor
from cudnn_compile.ir.regions import ancestors
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.shapes import trimmed
from cudnn_compile.passes.rules import statistic_dim

MOST_RECOMPUTED = 12288  # elements of A: past this, repeating the work costs more than a launch
_MOST_ROWS = 32  # past this, a product no longer waits for its weights alone


def _works_by_rows(node: Node, a: Tensor, region: Graph) -> bool:
    """Whether the node sums along A's rows if at all, and any output has one value for each element or each row."""
    whole, per_row = trimmed(a.dim), trimmed((*a.dim[:-1], 1))
    results = (region.tensors[name] for name in node.outputs.values())
    if any(tensor.role == "output" and trimmed(tensor.dim) not in (whole, per_row) for tensor in results):
        return False
    if node.op.pattern != "rows":
        return node.op.pattern == "elementwise"
    if (statistic := statistic_dim(node.op, node, region)) is None:
        return False
    return (trimmed(region.tensors[node.inputs["X"]].dim), trimmed(statistic)) == (whole, per_row)


def recomputable_prologue(region: Graph) -> list[Node]:
    """The nodes that make A, if the region is those, products of that A and their epilogue; and otherwise none."""
    if not (region.contraction and isinstance(region.contraction.op, Matmul)):
        return []
    a = region.tensors[region.contraction.inputs["A"]]
    inside = set(map(id, ancestors([a.name], region.producers)))
    prologue = [node for node in region.nodes if id(node) in inside]
    if a.size > MOST_RECOMPUTED or not all(_works_by_rows(node, a, region) for node in prologue):
        return []
    made = {name for node in prologue for name in node.outputs.values()}
    for node in (node for node in region.nodes if id(node) not in inside):
        if node.op.pattern == "contraction":
            is_apart = region.producers.keys().isdisjoint(name for port, name in node.inputs.items() if port != "A")
        else:
            is_apart = node.op.pattern in ("elementwise", "view") and made.isdisjoint(node.inputs.values())
        if not is_apart:
            return []
    return prologue


def streams_its_weights(node: Node, region: Graph) -> bool:
    """Whether the node is a product that has few rows and reads B along K, as a linear layer at decode time does."""
    if type(node.op) is not Matmul:
        return False
    a, b = (region.tensors[node.inputs[port]] for port in "AB")
    has_few_rows = a.size <= _MOST_ROWS * a.dim[-1] * prod(b.dim[:-2])
    is_8bit = b.dtype.size == 1 and b.dtype is not DType.INT4
    return has_few_rows and a.dtype.is_16bit and (b.dtype is a.dtype or is_8bit) and b.stride[-2] == 1
