"""Two products of one A that meet in an epilogue, as in a gated MLP, can be one step: neither result is then stored."""

from cudnn_compile.ir import Graph
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.passes.assembly import owners
from cudnn_compile.regions import extract


def _signature(region: Graph) -> object:
    """What two regions must share. None unless the region is a 16-bit product and its epilogue."""
    node = region.contraction
    if not (node and isinstance(node.op, Matmul)) or sum(each.op.pattern != "elementwise" for each in region.nodes) > 1:
        return None
    a, b = (region.tensors[node.inputs[port]] for port in "AB")
    plain = a.role == b.role == "input" and a.dtype is b.dtype and a.dtype.is_16bit
    return (a.name, b.dim, b.stride, b.alignment, node.compute) if plain else None


def _reads_a_view(graph: Graph, first: Graph, second: Graph) -> bool:
    """Whether `second` reads memory that `first` writes, under another name: those elements are another thread's."""
    written = {tensor.name for tensor in first.having("output")}
    others = {tensor.name for tensor in second.having("input")} - written
    return not set(owners(graph, written)).isdisjoint(owners(graph, others))


def _joined(graph: Graph, first: Graph, second: Graph, most_nodes: int) -> Graph | None:
    passed = {tensor.name for tensor in first.having("output")} & second.tensors.keys()
    nodes = {id(node): node for node in (*first.nodes, *second.nodes)}
    if not (passed and (signature := _signature(first)) and signature == _signature(second)) or len(nodes) > most_nodes:
        return None
    assert second.contraction
    if not passed.isdisjoint(second.contraction.inputs.values()) or _reads_a_view(graph, first, second):
        return None
    private = {
        name
        for name in passed
        if graph.tensors[name].role == "virtual" and all(id(user) in nodes for user in graph.consumers[name])
    }
    outputs = {tensor.name for region in (first, second) for tensor in region.having("output")}
    return extract(graph, list(nodes.values()), outputs - private)


def join_twins(graph: Graph, regions: list[Graph], most_nodes: int) -> list[Graph]:
    joined: list[Graph] = []
    for region in regions:
        if joined and (both := _joined(graph, joined[-1], region, most_nodes)):
            joined[-1] = both
        else:
            joined.append(region)
    return joined
