"""Neighbouring regions that are one step together: twin products, and a norm with the thin product after it."""

from collections.abc import Callable
from math import prod

from cudnn_compile.backends.generated.gemm.prologue import prologue_of
from cudnn_compile.backends.generated.gemm.thin import MOST_ROWS
from cudnn_compile.ir import Graph
from cudnn_compile.ir.regions import extract
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.passes.assembly import owners


def _signature(region: Graph) -> object:
    """What twins must share. None unless the region is a 16-bit product and its epilogue."""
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


def _union(graph: Graph, first: Graph, second: Graph) -> Graph | None:
    """The two as one region, if `second` reads what `first` writes, and only under its own name."""
    passed = {tensor.name for tensor in first.having("output")} & second.tensors.keys()
    if not passed or _reads_a_view(graph, first, second):
        return None
    nodes = {id(node): node for node in (*first.nodes, *second.nodes)}
    private = {
        name
        for name in passed
        if graph.tensors[name].role == "virtual" and all(id(user) in nodes for user in graph.consumers[name])
    }
    outputs = {tensor.name for region in (first, second) for tensor in region.having("output")}
    return extract(graph, list(nodes.values()), outputs - private)


def _as_twins(graph: Graph, first: Graph, second: Graph) -> Graph | None:
    """Two products of one A that meet in an epilogue, as in a gated MLP: neither result is then stored."""
    if not ((signature := _signature(first)) and signature == _signature(second)):
        return None
    assert second.contraction
    independent = first.producers.keys().isdisjoint(second.contraction.inputs.values())
    return _union(graph, first, second) if independent else None


def _as_prologue(graph: Graph, first: Graph, second: Graph) -> Graph | None:
    """The work that makes a small A, and the products that stream their weights past it."""
    node = second.contraction
    if first.contraction or not (node and isinstance(node.op, Matmul)):
        return None
    a, b = (second.tensors[node.inputs[port]] for port in "AB")
    streams = a.dtype is b.dtype and a.dtype.is_16bit and b.stride[-2] == 1
    few = a.size <= MOST_ROWS * a.dim[-1] * prod(b.dim[:-2])
    # Every block reads the prologue's inputs, so writing over one of them would take a copy, and save no launch.
    in_place = any(graph.tensors[name].alias in first.tensors for name in (*first.producers, *second.producers))
    both = _union(graph, first, second) if streams and few and not in_place and a.name in first.producers else None
    prologue = both and prologue_of(both)
    return both if prologue and len(prologue.rest.nodes) == len(second.nodes) else None


def _joined(
    graph: Graph, regions: list[Graph], join: Callable[[Graph, Graph, Graph], Graph | None], most_nodes: int
) -> list[Graph]:
    joined: list[Graph] = []
    for region in regions:
        if joined and (both := join(graph, joined[-1], region)) and len(both.nodes) <= most_nodes:
            joined[-1] = both
        else:
            joined.append(region)
    return joined


def join_twins(graph: Graph, regions: list[Graph], most_nodes: int) -> list[Graph]:
    return _joined(graph, regions, _as_twins, most_nodes)


def join_prologues(graph: Graph, regions: list[Graph], most_nodes: int) -> list[Graph]:
    return _joined(graph, regions, _as_prologue, most_nodes)
