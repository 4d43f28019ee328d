"""The preparation of weights: the work that depends on nothing else, and so is done once, not at each call."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node
from cudnn_compile.sizes import band_of


def has_weights(graph: Graph) -> bool:
    return any(tensor.weight for tensor in graph.tensors.values())


def is_preparation(region: Graph) -> bool:
    """Whether a region of a marked graph runs once."""
    return all(tensor.weight for tensor in region.having("output"))


def prepares(node: Node, graph: Graph) -> bool:
    """Whether a node of a marked graph runs once."""
    return all(graph.tensors[name].weight for name in node.outputs.values())


def _dequantizes(node: Node, graph: Graph) -> bool:
    """Whether it widens a quantized tensor. To keep the result would undo what the quantization saves."""
    operands = (graph.tensors[name] for name in node.inputs.values())
    narrow = [t for t in operands if t.dtype.size <= 1 and t.dtype is not DType.BOOLEAN and t.size > 1]
    results = [graph.tensors[name] for name in node.outputs.values()]
    is_wider = any(result.nbytes > operand.nbytes for result in results for operand in narrow)
    return is_wider and node.op.pattern != "view"


def _of_each_call(graph: Graph) -> set[str]:
    """The tensors that a call is given, must write or sizes, and those that depend on one or share its memory."""
    windows_on = defaultdict(list)
    for name, (base, _) in graph.windows.items():
        windows_on[base].append(name)
    waiting = [tensor.name for tensor in graph.having("input", "scalar", "output") if not tensor.weight]
    waiting += (name for node in graph.nodes if _dequantizes(node, graph) for name in node.outputs.values())
    if graph.band:
        varying = (node for node in graph.nodes if band_of((node.op, [graph.tensors[n] for n in node.inputs.values()])))
        waiting += (name for node in varying for name in node.outputs.values())
        waiting += (name for name, tensor in graph.tensors.items() if band_of((tensor, graph.windows.get(name))))
    found = set()
    while waiting:
        name = waiting.pop()
        if name in found:
            continue
        found.add(name)
        writer = [graph.producers[name]] if name in graph.producers else []
        waiting += (result for node in (*writer, *graph.consumers.get(name, ())) for result in node.outputs.values())
        waiting += [graph.windows[name][0]] if name in graph.windows else windows_on[name]
    return found


def mark_preparation(graph: Graph) -> Graph:
    """The graph with `weight` on each virtual tensor that is computed once. One without weights stays as it is."""
    if not has_weights(graph):
        return graph
    prepared = graph.producers.keys() - _of_each_call(graph)
    tensors = {name: replace(t, weight=True) if name in prepared else t for name, t in graph.tensors.items()}
    return replace(graph, tensors=tensors)


def calls_of(graph: Graph) -> Graph:
    """The nodes of a marked graph that run at each call. What is prepared for them has no writer here."""
    nodes = tuple(node for node in graph.nodes if not prepares(node, graph))
    return graph if len(nodes) == len(graph.nodes) else replace(graph, nodes=nodes)


def preparations_of(graph: Graph) -> Iterator[Graph]:
    """The other nodes, as connected parts whose outputs are what calls read. Equal layers so have equal parts."""
    positions = {id(node): position for position, node in enumerate(graph.nodes) if prepares(node, graph)}
    while positions:
        waiting, members = [graph.nodes[next(reversed(positions.values()))]], []
        while waiting:
            node = waiting.pop()
            if id(node) in positions:
                members.append(positions.pop(id(node)))
                waiting += (graph.producers[name] for name in node.inputs.values() if name in graph.producers)
                waiting += (reader for name in node.outputs.values() for reader in graph.consumers[name])
        nodes = tuple(graph.nodes[position] for position in sorted(members))
        if any(node.op.pattern != "view" for node in nodes):  # a view of a weight is a window on it
            yield _as_graph(graph, nodes)


def _as_graph(graph: Graph, nodes: tuple[Node, ...]) -> Graph:
    tensors = {name: graph.tensors[name] for node in nodes for name in (*node.inputs.values(), *node.outputs.values())}
    for name in (name for node in nodes for name in node.outputs.values()):
        if not all(prepares(reader, graph) for reader in graph.consumers[name]):
            tensors[name] = replace(tensors[name], role="output")
    return replace(graph, tensors=tensors, nodes=nodes)
