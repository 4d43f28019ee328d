"""Chains of convolutions: a depthwise one, with a 1x1 convolution before it, after it, or both, as in a MobileNet.

The tensors between them are the largest of such a network, and one kernel can keep them on chip. Each convolution,
with its epilogue, is a *link* of the chain.
"""

from collections.abc import Iterator, Sequence
from math import prod

from cudnn_compile.ir import Graph, Node
from cudnn_compile.ir.regions import ancestors, extract
from cudnn_compile.ops.convolution import ConvFprop

_MOST_TAPS = 25  # a larger filter is bound by its arithmetic, not by memory


def is_chain(region: Graph) -> bool:
    return len(region.contractions) > 1 and all(isinstance(node.op, ConvFprop) for node in region.contractions)


def is_depthwise(node: Node, graph: Graph) -> bool:
    x, w = (graph.tensors[node.inputs[port]] for port in "XW")
    return w.dim[:2] == (x.dim[1], 1) and prod(w.dim[2:]) <= _MOST_TAPS


def _is_1x1(node: Node, graph: Graph) -> bool:
    assert isinstance(node.op, ConvFprop)
    x, w = (graph.tensors[node.inputs[port]] for port in "XW")
    is_dense = {*w.dim[2:], *node.op.stride} == {1} and not any((*node.op.pre_padding, *node.op.post_padding))
    return is_dense and w.dim[1] == x.dim[1]


def _convolution_of(region: Graph) -> Node | None:
    """If the region could be a link: one 16-bit convolution on an image with channels last, and elementwise work."""
    node = region.contraction
    if node is None or not isinstance(node.op, ConvFprop):
        return None
    x, w = (region.tensors[node.inputs[port]] for port in "XW")
    suits = len(x.dim) == 4 and x.stride[1] == 1 and x.dim[1] % 8 == 0 and x.dtype is w.dtype and x.dtype.is_16bit
    has_epilogue_only = x.role == w.role == "input" and all(
        n is node or n.op.pattern == "elementwise" for n in region.nodes
    )
    return node if suits and has_epilogue_only else None


def _feeds(graph: Graph, first: Graph, second: Node) -> bool:
    """Whether all that `first` writes is the image of `second`, which nothing else needs."""
    x = graph.tensors[second.inputs["X"]]
    is_private = x.role == "virtual" and len(graph.consumers[x.name]) == 1 and x.name not in graph.windows
    return is_private and [tensor.name for tensor in first.having("output")] == [x.name]


def joined_links(graph: Graph, links: Sequence[Graph]) -> Graph:
    nodes = {id(node): node for link in links for node in link.nodes}
    return extract(graph, list(nodes.values()), {tensor.name for tensor in links[-1].having("output")})


def join_chains(graph: Graph, regions: list[Graph], most_nodes: int) -> list[Graph]:
    groups: list[list[Graph]] = []
    for region in regions:
        links = groups[-1] if groups else []
        earlier, node = list(map(_convolution_of, links)), _convolution_of(region)
        last = earlier[-1] if earlier else None
        if not (node and last and _feeds(graph, links[-1], node)):
            joins = False
        elif is_depthwise(node, graph):
            joins = len(links) == 1 and _is_1x1(last, graph)
        else:
            joins = is_depthwise(last, graph) and _is_1x1(node, graph)
        if joins and sum(len(each.nodes) for each in (*links, region)) <= most_nodes:
            links.append(region)
        else:
            groups.append([region])
    return [joined_links(graph, links) if len(links) > 1 else links[0] for links in groups]


def links_of(chain: Graph) -> list[Graph]:
    """Small work that several links need is in each of them."""
    images = [node.inputs["X"] for node in chain.contractions]
    outputs = [*([name] for name in images[1:]), [tensor.name for tensor in chain.having("output")]]

    def link(image: str, results: list[str]) -> Graph:
        members = set(map(id, ancestors(results, {name: n for name, n in chain.producers.items() if name != image})))
        return extract(chain, [node for node in chain.nodes if id(node) in members], results)

    return list(map(link, images, outputs))


def chain_parts(chain: Graph) -> Iterator[list[Graph]]:
    """Each link alone; and the last apart from the others, whose blocks can then share out the channels."""
    *earlier, last = links = links_of(chain)
    yield links
    if len(earlier) > 1:
        yield [joined_links(chain, earlier), last]
