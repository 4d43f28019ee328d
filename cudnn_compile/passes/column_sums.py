"""Sums down the columns of a product, or over all but a convolution's channels, which its epilogue can start."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from cudnn_compile.dtypes import DType
from cudnn_compile.ir import Graph, Node
from cudnn_compile.ir.regions import ancestors, extract, inputs_of
from cudnn_compile.ops.convolution import ConvDgrad, ConvFprop
from cudnn_compile.ops.indexed import Indexed
from cudnn_compile.ops.matmul import Matmul
from cudnn_compile.ops.norm import LayerNormBprop, RmsNormBprop
from cudnn_compile.ops.reduction import Reduction
from cudnn_compile.ops.shapes import collapsed
from cudnn_compile.passes.rules import statistic_dim


class ColumnSums(NamedTuple):
    """A region as its `product` with the epilogue before the sums, and the `rest`. `axis` is that of the columns."""

    product: Graph
    rest: Graph
    axis: int


def sums_beside_a_norm(node: Node, earlier: Iterable[Node], graph: Graph) -> bool:
    """Whether it adds up the same columns as the gradient of a norm's SCALE does, in that norm's one pass."""
    if not (isinstance(node.op, Reduction) and node.op.mode == "ADD" and node.compute is DType.FLOAT):
        return False
    norm, *others = (each for each in earlier if each.op.pattern == "rows")
    if others or not isinstance(norm.op, LayerNormBprop | RmsNormBprop) or "DSCALE" not in norm.outputs:
        return False
    dims, own = graph.dims_at(norm), graph.dims_at(node)
    return (own["X"], own["Y"]) == (dims["X"], dims["DSCALE"]) and 1 < prod(own["Y"]) < prod(own["X"])


def column_sums(region: Graph) -> ColumnSums | None:
    """None unless the region is one product of tensors in memory, and sums of that kind over 16-bit results of it."""
    node, sums = region.contraction, [each for each in region.nodes if each.op.pattern == "rows"]
    if not (sums and node and isinstance(node.op, Matmul | ConvFprop | ConvDgrad) and len(region.contractions) == 1):
        return None
    (result,) = (region.tensors[name] for name in node.outputs.values())
    rank = len(result.dim)
    axis = -1 if isinstance(node.op, Matmul) else 1 - rank
    per_column = collapsed(result.dim, [each for each in range(rank) if each != rank + axis])
    has_lookups = any(isinstance(each.op, Indexed) for each in region.nodes)
    if has_lookups or region.producers.keys() & node.inputs.values():
        return None
    if any(
        region.dims_at(each).get("X") != result.dim or statistic_dim(each.op, each, region) != per_column
        for each in sums
    ):
        return None

    summed, early = set(map(id, ancestors(inputs_of(sums), region.producers))), {result.name}
    for each in region.nodes:
        if id(each) in summed and each.op.pattern == "elementwise" and early & set(each.inputs.values()):
            early.update(each.outputs.values())
    outputs = {tensor.name for tensor in region.having("output")}
    later = {name: each for name, each in region.producers.items() if name not in early}
    rest = set(map(id, ancestors(outputs, later)))
    rest_nodes = [each for each in region.nodes if id(each) in rest]
    stored = early & (outputs | inputs_of(rest_nodes))
    first = set(map(id, ancestors(stored, region.producers)))
    are_narrow = all(region.tensors[name].dtype.is_16bit and region.tensors[name].dim == result.dim for name in stored)
    if not (stored and are_narrow) or not first.isdisjoint(map(id, sums)):
        return None
    product = extract(region, [each for each in region.nodes if id(each) in first], stored)
    return ColumnSums(product, extract(region, rest_nodes, outputs), axis)
